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


def is_op_overload(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def mutates_arguments(op: "torch._ops.OpOverload") -> bool:
    return op._schema.is_mutable


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float,
) -> tuple[torch.Tensor, ...]:
    """The output, the log-sum-exp and the two tensors of random state, for 4-d CUDA operands."""
    results = torch.ops.aten._scaled_dot_product_flash_attention(
        query, key, value, dropout_p, is_causal, scale=scale
    )
    return results[0], results[1], results[6], results[7]


def flash_attention_backward(
    tensors: list[torch.Tensor], dropout_p: float, is_causal: bool, state: list[torch.Tensor], scale: float
) -> tuple[torch.Tensor, ...]:
    """`tensors` are the output's gradient, query, key, value, output and log-sum-exp."""
    lengths = tensors[1].shape[2], tensors[2].shape[2]
    return torch.ops.aten._scaled_dot_product_flash_attention_backward(
        *tensors, None, None, *lengths, dropout_p, is_causal, *state, scale=scale
    )
