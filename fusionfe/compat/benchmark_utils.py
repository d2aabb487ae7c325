"""`nvfuser.benchmark_utils`: clocks for pytest-benchmark, which reads one before and after each round."""

from typing import Any

import torch

from fusionfe.compat.profiling import get_fusion_profile


class Timer:
    """A clock in seconds that advances only by what was measured between two readings."""

    def __init__(self) -> None:
        self.current_time = 0.0
        self.is_running = False

    def __call__(self) -> float:
        self.is_running = not self.is_running
        if self.is_running:
            self._start()
        else:
            self.current_time += self._stop()
        return self.current_time

    def _start(self) -> None:
        pass

    def _stop(self) -> float:
        raise NotImplementedError("a subclass of Timer says what is measured")

    def cleanup(self) -> None:
        self.is_running = False


class CuptiProfiler:
    """Kernels' own times, from CUPTI through torch's profiler."""

    def __init__(self) -> None:
        self._profiler: Any = None

    def start(self) -> None:
        self.teardown_cupti()
        self._profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profiler.start()

    def stop(self) -> list[tuple[str, float]]:
        """The name and the seconds of each kernel since `start`."""
        profiler = self._profiler
        torch.cuda.synchronize()
        self.teardown_cupti()
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        kernels = [event for event in events if not event.name.startswith(("Memcpy", "Memset"))]
        return [(kernel.name, kernel.time_range.elapsed_us() / 1e6) for kernel in kernels]

    def teardown_cupti(self) -> None:
        if self._profiler:
            self._profiler.stop()
            self._profiler = None


class CuptiTimer(Timer):
    """Advances by the time spent in kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.cupti_profiler = CuptiProfiler()

    def _start(self) -> None:
        torch.cuda.synchronize()
        self.cupti_profiler.start()

    def _stop(self) -> float:
        return sum(seconds for _, seconds in self.cupti_profiler.stop())

    def cleanup(self) -> None:
        super().cleanup()
        self.cupti_profiler.teardown_cupti()


class FusionProfileTimer(Timer):
    """Advances by the host time of the latest profiled `execute`."""

    fd: Any = None

    def set_fd(self, fd: Any) -> None:
        self.fd = fd

    def _stop(self) -> float:
        return get_fusion_profile().host_time_ms / 1e3
