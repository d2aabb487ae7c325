"""Device time of a call, with a cold L2 cache and without the host's share."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from fusionfe import torch_private

REPEATS = 21
_FLUSH_BYTES = 256 << 20
# The GPU spins for twice the call's host time at 2 GHz, and for 0.15 to 10 ms.
_SPIN_CYCLES_PER_HOST_SECOND = 4e9
_MIN_SPIN_CYCLES, _MAX_SPIN_CYCLES = 300_000, 20_000_000


class Stopwatch:
    """Times what functions put on the current stream."""

    def __init__(self) -> None:
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._events.append((start, end))
            start.record()
            result = function(*arguments)
            end.record()
            return result

        return call

    def median_us(self, last: int) -> float:
        """Of the `last` calls."""
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in self._events[-last:]) * 1e3


def device_us(function: Callable[[], object], repeats: int = REPEATS) -> float:
    """The median in microseconds. The function must have been called before, to compile."""
    began = time.perf_counter()
    function()
    spin = int((time.perf_counter() - began) * _SPIN_CYCLES_PER_HOST_SECOND)
    spin = min(max(spin, _MIN_SPIN_CYCLES), _MAX_SPIN_CYCLES)
    stopwatch = Stopwatch()
    timed = stopwatch.timed(function)
    filler = torch.ones(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    for _ in range(repeats):
        filler.sum()  # This empties L2. Writing would leave dirty lines for the timed kernel to write back.
        # While the GPU spins, the host queues all of the call's launches, so no gap between them is timed.
        torch_private.keep_gpu_busy(spin)
        timed()
    return stopwatch.median_us(repeats)
