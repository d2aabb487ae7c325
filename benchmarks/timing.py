"""Device time of a call, and the bandwidth that sets its floor."""

import functools

import torch

from fusionfe.executor.runtime.timing import REPEATS, device_us

__all__ = ["REPEATS", "copy_bandwidth", "device_us", "floor_us", "synchronize"]

_COPY_BYTES = 1 << 30
# What cuBLAS reaches on a large bf16 product on an H100.
_PRODUCT_FLOPS = 790e12


def copy_bandwidth() -> float:
    """Bytes read plus bytes written a second by a large device-to-device copy."""
    source = torch.randn(_COPY_BYTES // 4, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    copy()
    return 2 * _COPY_BYTES / device_us(copy) * 1e6


def floor_us(moved_bytes: int, bandwidth: float, flops: int = 0) -> float:
    return max(moved_bytes / bandwidth, flops / _PRODUCT_FLOPS) * 1e6


def synchronize() -> None:
    """Waits for the GPU, if this process uses one."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
