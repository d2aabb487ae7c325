"""Searches each workload's schedules on the GPU, to find and to check the numbers in the heuristics.

    python -m benchmarks.sweep [filter ...] [--set second] [--tries 100] [--seconds 300] [--out FILE]

A search tries the heuristics' own schedules, and then neighbours of the best so far. Processes search
different workloads at once, since compiling takes most of the time, and take turns to time.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fusionfe import FusionDefinition
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import Target, compile_cubin, cuda_runtime
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.heuristics import schedules
from fusionfe.executor.schedule.neighbours import neighbours
from fusionfe.executor.schedule.schedule import Infeasible, Schedule
from fusionfe.executor.schedule.search import is_promising
from fusionfe.fx.host import Fused
from fusionfe.ir.index import Axis
from fusionfe.ir.nest import Nest
from fusionfe.options import CompilerOptions

from . import implementations, timing, workloads


def _forcing(kernel: int, schedule: Schedule, axes: tuple[Axis, ...]) -> CompilerOptions:
    """Each planning makes new axes, so the schedule's are matched by their places in `axes`."""
    numbers = itertools.count()

    def force(nest: Nest, default: Schedule) -> Schedule | None:
        if next(numbers) != kernel:
            return None
        new = dict(zip(axes, nest.axes)).__getitem__
        tilings = (dataclasses.replace(t, axes=tuple(map(new, t.axes))) for t in schedule.tilings)
        return dataclasses.replace(schedule, tilings=tuple(tilings))

    return CompilerOptions(force=force)


def _choices(schedule: Schedule) -> str:
    factors = (f"{t.grid.value} {t.blocks}x{t.serial}x{t.threads}x{t.vector}" for t in schedule.tilings)
    rest = f"batch {schedule.batch}, {schedule.blocks_per_sm} an SM, {schedule.store_hint}"
    return f"{' | '.join(factors)}, {rest}, {schedule.staging}"


def _is_close(got: torch.Tensor, want: torch.Tensor) -> bool:
    return bool((got.float() - want.float()).norm() <= 0.01 * want.float().norm())


def definition_of(workload: workloads.Workload, device: str) -> tuple[FusionDefinition, list[Any]]:
    """With its inputs. For a torch function, it is the longest definition that tracing makes."""
    if not isinstance(workload, workloads.TorchFunction):
        return workload.fusion(device, 0)
    calls, run = [], Fused.__call__

    def note(fused: Fused, inputs: list[Any]) -> list[torch.Tensor]:
        calls.append((fused.definition, list(inputs)))
        return run(fused, inputs)

    with mock.patch.object(Fused, "__call__", note):
        implementations.prepare(implementations.OURS, workload, workload.inputs(device, 0))()
    return max(calls, key=lambda call: len(call[0].program.records))


class _Search:
    def __init__(self, workload: workloads.Workload, rank: int, target: Target) -> None:
        self.workload, self.options = workload, CompilerOptions().resolved(target)
        self.fd, self.inputs = definition_of(workload, "cuda")
        seen: list[Nest] = []
        self.fd.explain(self.inputs, options=CompilerOptions(force=lambda nest, _: seen.append(nest)))
        self.kernel, self.nest = sorted(enumerate(seen), key=lambda entry: -entry[1].nbytes)[rank]
        self.times: dict[Schedule, float] = {}

    def proposals(self) -> Iterator[Schedule]:
        rng, tried = random.Random(), set()
        own = list(schedules(self.nest, self.options))
        for attempt in range(5000):
            best = sorted(self.times, key=self.times.__getitem__)[:5] or own
            schedule = own[attempt] if attempt < len(own) else rng.choice([best[0], *best])
            for _ in range(rng.choice([1, 1, 2, 4]) * (attempt >= len(own))):
                schedule = rng.choice(neighbours(schedule))
            try:
                if schedule not in tried and is_promising(Geometry(self.nest, schedule, self.options)):
                    tried.add(schedule)
                    yield schedule
            except Infeasible:
                continue

    def results(self, turn: Any) -> Iterator[dict[str, Any]]:
        inputs, expected = self.inputs, None
        for schedule in self.proposals():
            forcing = functools.partial(_forcing, self.kernel, schedule, self.nest.axes)
            executor = Executor(self.fd.program, forcing())
            torch.manual_seed(0)
            try:
                kernel = self.fd.explain(inputs, options=forcing()).kernels[self.kernel]
                cubin = compile_cubin(kernel.source, self.options.target.arch)
                if cubin.spilled_bytes > 64:
                    continue
                outputs = executor.run(inputs)
            except Infeasible:
                continue
            expected = expected or outputs
            with turn:
                right = all(map(_is_close, outputs, expected))
                del outputs
                us = timing.device_us(functools.partial(executor.run, inputs), repeats=7)
            if right:
                self.times[schedule] = us
            facts = {"words": kernel.plan, "registers": cubin.registers, "right": right, "us": us}
            yield {"name": self.workload.name, "schedule": _choices(schedule)} | facts


_turn = multiprocessing.Lock()  # Forked workers inherit it.


def _search(workload: workloads.Workload, options: argparse.Namespace) -> None:
    """Appends each result to the file at once, so that a fault or the deadline loses nothing."""
    began = time.monotonic()
    try:
        search = _Search(workload, options.kernel, cuda_runtime(0).target)
        for result in itertools.islice(search.results(_turn), options.tries):
            with options.out.open("a") as file:
                file.write(json.dumps(result) + "\n")
            if time.monotonic() - began > options.each:
                break
        torch.cuda.empty_cache()
    except Exception as error:
        print(f"{workload.name}: {error!r:.300}", flush=True)
        os._exit(1)  # A fault leaves the CUDA context useless, and the pool starts another worker.


def _summary(path: Path) -> Iterator[str]:
    results: dict[str, list[dict[str, Any]]] = {}
    for result in map(json.loads, path.read_text().splitlines()):
        results.setdefault(result["name"], []).append(result)
    for name, tried in results.items():
        best, wrong = min(tried, key=lambda result: result["us"]), sum(not r["right"] for r in tried)
        count = f"{len(tried)}{f', {wrong} WRONG' * bool(wrong)}"
        times = f"default {tried[0]['us']:.1f} us, best {best['us']:.1f} us"
        yield f"{name} ({count}): {times}: {best['schedule']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("filters", nargs="*")
    parser.add_argument("--set", default="main", choices=workloads.SETS)
    parser.add_argument("--kernel", type=int, default=0, help="which launch to vary; 0 moves the most bytes")
    parser.add_argument("--tries", type=int, default=100, help="the most schedules for a workload")
    parser.add_argument("--each", type=float, default=math.inf, help="the most seconds for a workload")
    parser.add_argument("--seconds", type=float, default=3600, help="the most seconds in all")
    parser.add_argument("--out", type=Path, default=Path("sweep.jsonl"), help="where all results go")
    options = parser.parse_args()
    options.out.write_text("")
    chosen = workloads.select(options.filters, options.set)
    with multiprocessing.get_context("fork").Pool(max((os.cpu_count() or 2) - 1, 1)) as pool:
        # The later workloads have the slowest kernels to compile, so they start first.
        pool.starmap_async(_search, [(w, options) for w in reversed(chosen)], chunksize=1).wait(
            options.seconds
        )
    print(*_summary(options.out), sep="\n")


if __name__ == "__main__":
    main()
