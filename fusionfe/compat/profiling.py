"""nvFuser's profile records, measured by running a copy of the program with a clock around each step."""

import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

import torch

from fusionfe import torch_private
from fusionfe.compat.pytorch_utils import get_device_properties
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.executable import Step
from fusionfe.executor.keys import BACKEND_VARIABLE
from fusionfe.executor.runtime import LoadedKernel, emulator_available
from fusionfe.ir.graph import Call
from fusionfe.options import CompilerOptions
from fusionfe.records.inputs import Outline, check_inputs, outlines
from fusionfe.records.program import Program

# The GPU spins while the host queues the steps, or else each one's time would include its launch.
_SPIN_CYCLES_A_STEP = 400_000


@dataclass
class KernelProfile:
    """One segment. If it has two launches, the times add up and the rest describes the first."""

    name: str
    segment_id: int
    scheduler: str
    input_bytes: int
    output_bytes: int
    grid_str: str = ""
    block_str: str = ""
    cluster_str: str = ""
    shared_mem_str: str = ""
    registers: int = 0
    device: int = -1
    stream: int = 0
    correlation_id: int = 0
    compile_time_ms: float = 0.0  # A fusion's kernels compile side by side, so each has the whole time.
    time_ms: float = 0.0
    effective_bandwidth_gbs: float = 0.0
    percentage_peak_bandwidth: float = 0.0


@dataclass
class FusionProfile:
    fusion_id: int = -1
    segments: int = 0
    cuda_evt_time_ms: float = 0.0
    host_time_ms: float = 0.0
    compile_time_ms: float = 0.0
    kernel_time_ms: float = 0.0
    effective_bandwidth_gbs: float = 0.0
    percentage_peak_bandwith: float = 0.0  # nvFuser spells it so.
    input_bytes: int = 0
    output_bytes: int = 0
    verbose: bool = False
    kernel_profiles: list[KernelProfile] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"fusion {self.fusion_id}: kernels {self.kernel_time_ms:.3f} ms, "
            f"{self.effective_bandwidth_gbs:.1f} GB/s, host {self.host_time_ms:.3f} ms, "
            f"compilation {self.compile_time_ms:.0f} ms"
        ]
        for k in self.kernel_profiles:
            lines.append(
                f"  {k.name} ({k.scheduler}): {k.time_ms:.3f} ms, {k.effective_bandwidth_gbs:.1f} GB/s"
            )
            if self.verbose and k.grid_str:
                lines.append(f"    grid {k.grid_str}, block {k.block_str}, {k.registers} registers")
        return "\n".join(lines)


state = SimpleNamespace(profilers=0, latest=None)


def get_fusion_profile() -> FusionProfile:
    """The record of the latest profiled `execute`."""
    if state.latest is None:
        raise RuntimeError("there is no profile: call execute inside `with PythonProfiler():` first")
    return state.latest


def reset_profiler() -> None:
    state.latest = None


class PythonProfiler:
    """Inside its `with` block, each `execute` is measured and replaces `profile`."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        pass

    def __enter__(self) -> Self:
        state.profilers += 1
        return self

    def __exit__(self, *exception: object) -> None:
        state.profilers -= 1

    @property
    def profile(self) -> FusionProfile:
        return get_fusion_profile()


def _describe(step: Step, loaded: LoadedKernel | None) -> KernelProfile:
    number, launch = step.segment, step.work
    if isinstance(launch, Call):
        read, written = (
            sum(view.buffer.nbytes for view in launch.views),
            sum(x.nbytes for x in launch.results),
        )
        return KernelProfile(launch.name, number, "expr_eval", read, written)
    assert loaded is not None
    kernel, geometry = launch.kernel, launch.geometries[0]
    if geometry.work.deferred and len(geometry.combines) > 1:
        scheduler = "inner_outer_persistent"
    elif len(geometry.work.sweeps) > 1:
        scheduler = "inner_persistent" if geometry.swept == len(geometry.dims) - 1 else "outer_persistent"
    else:
        scheduler = "reduction" if geometry.combines else "pointwise"
    nests = [part.nest for part in launch.geometries]
    read = sum(count for nest in nests for count in nest.reads.values())
    profile = KernelProfile(kernel.name, number, scheduler, read, sum(nest.nbytes for nest in nests) - read)
    profile.grid_str, profile.block_str, profile.cluster_str = (
        f"[{size}, 1, 1]" for size in (int(launch.blocks), kernel.threads, kernel.cluster)
    )
    profile.shared_mem_str, profile.registers = f"[{kernel.shared_bytes}, 0]", loaded.registers
    return profile


class _Stopwatch:
    """Runs one program on one layout of inputs, and marks the start and the end of each step."""

    def __init__(self, program: Program, device: torch.device, options: CompilerOptions) -> None:
        self.executor = Executor(program, options, self._watch)
        self.device = device
        self.lock = threading.Lock()
        self.compiled_at, self.segments = 0.0, 0
        self.marks: list[tuple[KernelProfile, Any, Any]] = []

    def _watch(
        self, step: Step, loaded: LoadedKernel | None, function: Callable[..., Any]
    ) -> Callable[..., Any]:
        self.compiled_at, self.segments = time.perf_counter(), step.segment + 1
        segment = _describe(step, loaded)

        def call(*args: Any) -> Any:
            if self.device.type == "cuda" and not self.marks:
                torch_private.keep_gpu_busy(_SPIN_CYCLES_A_STEP * self.segments)
            start, result = self._now(), function(*args)
            self.marks.append((segment, start, self._now()))
            return result

        return call

    def _now(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def milliseconds(self, start: Any, end: Any) -> float:
        if self.device.type != "cuda":
            return (end - start) * 1e3
        end.synchronize()
        return start.elapsed_time(end)


@functools.lru_cache(maxsize=256)
def _stopwatch(
    program: Program, device: torch.device, options: CompilerOptions, layouts: tuple[Outline, ...]
) -> _Stopwatch:
    return _Stopwatch(program, device, options)


@functools.cache
def _peak_gbs(device: torch.device) -> float:
    if device.type != "cuda":
        return 0.0
    with torch.cuda.device(device):
        return get_device_properties()["gpu_peak_bandwidth_gbps"]


def _bandwidth(nbytes: int, milliseconds: float, device: torch.device) -> tuple[float, float]:
    """In GB/s, and as a percentage of the peak."""
    gbs, peak = nbytes / milliseconds / 1e6 if milliseconds else 0.0, _peak_gbs(device)
    return gbs, 100 * gbs / peak if peak else 0.0


def run_profiled(
    program: Program,
    inputs: Sequence[Any],
    backend: str | None,
    wanted: torch.device | None,
    options: CompilerOptions,
) -> tuple[list[torch.Tensor], FusionProfile]:
    device = check_inputs(program, inputs, wanted)
    if device.type == "cpu" and not (backend or os.environ.get(BACKEND_VARIABLE)) and emulator_available():
        backend = "emulator"  # The reference evaluator has no kernels to measure.
    watch = _stopwatch(program, device, options, tuple(x for x in outlines(inputs) if isinstance(x, Outline)))
    with watch.lock:
        marks = watch.marks = []
        began = time.perf_counter()
        outputs = watch.executor.run(inputs, backend, wanted)
        ended, ready = time.perf_counter(), max(began, watch.compiled_at)

    profile = FusionProfile(host_time_ms=(ended - ready) * 1e3, compile_time_ms=(ready - began) * 1e3)
    kernels: dict[int, KernelProfile] = {}
    for segment, start, end in marks:
        kernel = kernels.setdefault(segment.segment_id, dataclasses.replace(segment))
        kernel.time_ms += watch.milliseconds(start, end)
    for kernel in kernels.values():
        kernel.effective_bandwidth_gbs, kernel.percentage_peak_bandwidth = _bandwidth(
            kernel.input_bytes + kernel.output_bytes, kernel.time_ms, device
        )
        kernel.compile_time_ms = profile.compile_time_ms if kernel.grid_str else 0.0
        if device.type == "cuda":
            kernel.device, kernel.stream = device.index, torch.cuda.current_stream(device).cuda_stream
    profile.segments, profile.kernel_profiles = len(kernels), list(kernels.values())
    profile.kernel_time_ms = sum(kernel.time_ms for kernel in kernels.values())
    profile.cuda_evt_time_ms = watch.milliseconds(marks[0][1], marks[-1][2]) if marks else 0.0
    profile.input_bytes = sum(x.nbytes for x in inputs if isinstance(x, torch.Tensor))
    profile.output_bytes = sum(x.nbytes for x in outputs)
    profile.effective_bandwidth_gbs, profile.percentage_peak_bandwith = _bandwidth(
        profile.input_bytes + profile.output_bytes, profile.kernel_time_ms, device
    )
    state.latest = profile
    return outputs, profile
