"""Device time of a call, with a cold L2 cache and without the host's share."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

REPEATS = 21
_FLUSH_BYTES = 256 << 20
_COPY_BYTES = 1 << 30
# The GPU spins for twice the call's host time at 2 GHz, and for 0.15 to 10 ms.
_SPIN_CYCLES_PER_HOST_SECOND = 4e9
_MIN_SPIN_CYCLES, _MAX_SPIN_CYCLES = 300_000, 20_000_000


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.ones(_FLUSH_BYTES // 4, device="cuda")


def flush() -> None:
    """Empties L2 by reading. Writing would leave dirty lines for the timed kernel to write back."""
    _flush_buffer().sum()


def device_us(fn: Callable[[], object], repeats: int = REPEATS) -> float:
    """The median device time of `fn` in microseconds. It must have been called before, to compile."""
    began = time.perf_counter()
    fn()
    spin = int((time.perf_counter() - began) * _SPIN_CYCLES_PER_HOST_SECOND)
    spin = min(max(spin, _MIN_SPIN_CYCLES), _MAX_SPIN_CYCLES)
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in pairs:
        flush()
        # While the GPU spins, the host queues all of the call's launches, so no gap between them is timed.
        torch.cuda._sleep(spin)
        start.record()
        fn()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3


def copy_bandwidth() -> float:
    """Bytes read plus bytes written a second by a large device-to-device copy."""
    source = torch.randn(_COPY_BYTES // 4, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    copy()
    return 2 * _COPY_BYTES / device_us(copy) * 1e6


def floor_us(moved_bytes: int, bandwidth: float) -> float:
    return moved_bytes / bandwidth * 1e6


def synchronize() -> None:
    """Waits for the GPU, if this process uses one."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
