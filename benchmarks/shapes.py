"""What changing shapes cost: compilations, host time, memory, and the speed of kernels that take sizes."""

import functools
import importlib
import random
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

import fusionfe
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.signature import Signature

from . import timing
from .checking import Checker
from .implementations import OURS
from .workloads import Workload
from .workloads.row_norms import LayerNorm

LARGEST = (8192, 8192)
_STALL_SECONDS = 0.05  # No compiler is this quick, and no warm call this slow.


def random_shapes(count: int, seed: int = 0, largest: tuple[int, int] = LARGEST) -> list[tuple[int, int]]:
    """From 1 row and 64 columns. In every other shape the columns are a multiple of 8."""
    draw = random.Random(seed).randint
    return [
        (draw(1, largest[0]), draw(64, largest[1]) if i % 2 else 8 * draw(8, largest[1] // 8))
        for i in range(count)
    ]


def layer_norm_inputs(shapes: Sequence[tuple[int, int]], device: str) -> Iterator[list[Tensor]]:
    memory = torch.randn(max(rows * columns for rows, columns in shapes), device=device).bfloat16()
    weight, bias = LayerNorm((1, max(columns for _, columns in shapes))).inputs(device)[1:]
    for rows, columns in shapes:
        # Detached, they are not views, whose bases dynamo would guard.
        yield [
            x.detach() for x in (memory[: rows * columns].view(rows, -1), weight[:columns], bias[:columns])
        ]


def _layer_norm(name: str, device: str) -> Callable[[list[Tensor]], object]:
    workload = LayerNorm((8, 256))
    if name == "inductor":
        compiled = torch.compile(workload.eager, fullgraph=True)
        return lambda inputs: compiled(*inputs)
    dsl = fusionfe if name == OURS else importlib.import_module("nvfuser_direct")
    return workload.record(workload.inputs(device), dsl).execute


def _seconds(call: Callable[[list[Tensor]], object], inputs: list[Tensor]) -> float:
    timing.synchronize()
    began = time.perf_counter()
    call(inputs)
    return time.perf_counter() - began


def _loaded_kernels() -> int:
    stats = fusionfe.stats()
    return stats.compilations + stats.disk_cache_hits + stats.memory_cache_hits


def compilations(
    name: str, shapes: Sequence[tuple[int, int]], device: str, deadline: float
) -> dict[str, float]:
    """One layer norm on each shape, with empty caches. A peer's compilations are told by their time."""
    call, times = _layer_norm(name, device), []
    before = fusionfe.stats().compilations
    for inputs in layer_norm_inputs(shapes, device):
        if times and name != OURS and time.time() > deadline:
            break
        times.append(_seconds(call, inputs))
    stalls = sum(seconds > _STALL_SECONDS for seconds in times)
    quick = [seconds for seconds in times if seconds <= _STALL_SECONDS] or times
    return {
        "shapes": len(times),
        "compilations": fusionfe.stats().compilations - before if name == OURS else stalls,
        "seconds": sum(times),
        "other_calls_us": statistics.median(quick) * 1e6,
    }


def _memory_mib(device: str) -> tuple[float, float]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
    return pages * resource.getpagesize() / 2**20, on_gpu / 2**20


def many_shapes(shapes: Sequence[tuple[int, int]], device: str) -> dict[str, float]:
    """The host time of new shapes that needed no planning, and the growth of memory over the second half."""
    call, times, seen = _layer_norm(OURS, device), [], set()
    for number, inputs in enumerate(layer_norm_inputs(shapes, device)):
        if number == len(shapes) // 2:
            halfway = _memory_mib(device)
        before = _loaded_kernels()
        seconds = _seconds(call, inputs)
        if _loaded_kernels() == before and inputs[0].shape not in seen:
            times.append(seconds)
        seen.add(inputs[0].shape)
        if number == len(shapes) - 1:
            end = _memory_mib(device)
    return {
        "shapes": len(shapes),
        "within_guards": len(times),
        "new_shape_us": statistics.median(times) * 1e6,
        "host_growth_mib": end[0] - halfway[0],
        "gpu_growth_mib": end[1] - halfway[1],
    }


def general_executor(workload: Workload, inputs: Sequence[Tensor]) -> Executor:
    """One that has seen every size vary, so that its kernels take them all as arguments."""
    executor = Executor(workload.record(inputs).program)
    sizes = Signature(inputs, inputs[0].device, (), [], executor.options.literal_shapes).seen
    executor.history = [{code: size + 1 for code, size in sizes.items()}] * executor.options.literal_shapes
    return executor


def specialised_and_general_us(workload: Workload, device: str) -> list[float]:
    checker = Checker(workload, workload.inputs(device))
    general = general_executor(workload, checker.inputs)
    times = []
    for executor in (Executor(general.program), general):
        call = functools.partial(executor.run, checker.inputs)
        checker.check(call)
        times.append(timing.device_us(call))
    return times
