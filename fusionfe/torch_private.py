"""Every use of a private torch API. Importing this module must stay cheap."""

from collections.abc import Callable

import torch


def is_capturing() -> bool:
    """Whether the current device's current stream is being captured into a CUDA graph."""
    return torch._C._cuda_isCurrentStreamCapturing()


def cuda_entry_points() -> tuple[Callable[[], int], Callable[[int], int], Callable[..., torch.Tensor]]:
    """The C functions that every launch calls, unwrapped. Only CUDA builds of torch have them.

    They give the current device's index; the handle of a device's current stream (40 times as fast as
    `torch.cuda.current_stream()`); and an unwritten tensor on the current device, from a tuple of sizes,
    a tuple of strides and a dtype.
    """
    return (
        torch._C._cuda_getDevice,
        torch._C._cuda_getCurrentRawStream,
        torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
    )
