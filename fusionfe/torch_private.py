"""Every use of a private torch API. Importing this module must stay cheap."""

import torch


def raw_stream(device_index: int) -> int:
    """The current stream's handle; `torch.cuda.current_stream()` takes 40 times as long."""
    return torch._C._cuda_getCurrentRawStream(device_index)
