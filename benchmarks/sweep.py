"""Searches each workload's plans on the GPU, to find and to check the numbers in the heuristics.

    python -m benchmarks.sweep [filter ...] [--set second] [--rounds 4] [--tries 24] [--out DIR]

The first round tries random plans beside the default, and each later one tries changes to the best so far.
Worker processes compile into the disk cache while this one times.
"""

import argparse
import dataclasses
import itertools
import json
import math
import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fusionfe.executor.dispatch import Executor
from fusionfe.executor.kernels import forcing
from fusionfe.executor.plan.geometry import Geometry
from fusionfe.executor.plan.heuristics import widest_vector
from fusionfe.executor.plan.plan import Infeasible, Plan
from fusionfe.executor.plan.space import Space
from fusionfe.executor.plan.work import Work
from fusionfe.executor.runtime import Target, compile_cubin, cuda_runtime
from fusionfe.ir.sizes import value_of

from . import timing, workloads

_ALL = 1024  # as many items as there are, or as fit
_HINTS = {"load_hint": ("ONCE", "CACHED", "LAST_USE"), "store_hint": ("CACHED", "LAST_USE")}


def _forced(kernel: int, plan: Plan) -> Any:
    numbers = itertools.count()
    return forcing(lambda work, default: plan if next(numbers) == kernel else None)


def _random_plan(work: Work, default: Plan, target: Target, rng: random.Random) -> Plan:
    pick = rng.choice
    columns = default.columns if rng.random() < 0.75 else not default.columns
    space = Space(work, columns)
    if space.fold > 512:
        raise Infeasible("a stripe would be too wide")
    vector = default.vector if columns == default.columns else widest_vector(work)
    threads = pick((128, 256, 256, 512, 512) if columns else (128, 256, 256, 512, 512, 1024))
    length = value_of(space.element.extent) // (1 if columns else vector)
    across = 1
    if columns:
        unit = math.lcm(space.fold, vector) // vector
        across = min(-(-pick((4, 8, 8, 16, 32)) // unit) * unit, value_of(space.group.extent) // vector)
    elif work.over and length <= 2048:
        along = length / pick((1, 2, 3, 4, 6, 8))
        along = math.ceil(along / 32) * 32 if along > 16 else 1 << int(along).bit_length() >> 1 or 1
        across = max(pick((64, 128, 256)) // along, 1)
        threads = along * across
    along = max(threads // across, 1)
    hungry = work.sides or (columns and len(work.sweeps) > 1)  # These need 80 registers a thread or more.
    per_sm = max(pick((512, 512, 768) if hungry else (512, 768, 1024, 1024, 1536, 2048)) // threads, 1)
    plan = Plan(columns, vector, along, across, batch=pick((1, 2, 4, 4, 8)), blocks_per_sm=per_sm)
    plan = dataclasses.replace(plan, **{name: pick(values) for name, values in _HINTS.items()})
    if not work.over:
        return dataclasses.replace(plan, rounds=pick((1, 1, 2, 4)))
    if work.sides:
        return dataclasses.replace(plan, in_shared=_ALL, stages=pick((2, 3, 4)), early=True)
    tiles = -(-value_of(space.group.extent) // (across * vector if columns else across))
    grid = max(target.sms * per_sm // tiles, 1)
    if len(work.sweeps) == 1:
        return dataclasses.replace(plan, split=grid * pick((1, 1, 2)) if grid > 1 else pick((1, 1, 2)))
    item = vector * work.held_bytes
    if length * item <= 128 * along:
        return dataclasses.replace(
            plan, **{pick(("in_registers",) * 2 + ("in_shared",)): _ALL}, early=pick((True, False))
        )
    plan = dataclasses.replace(plan, in_shared=_ALL, in_registers=pick((0, 0, 64 // item, 128 // item)))
    if rng.random() < 0.3:  # Resident blocks loop over the tiles, as few at once as fit on the chip.
        fitting = target.sms * target.shared_per_sm * pick((0.9, 0.9, 1.3, 2, 4)) / (length * across * item)
        teams = -(-tiles // math.ceil(tiles / max(fitting, 1)))
        return dataclasses.replace(plan, split=max(target.sms * per_sm // teams, 1), stages=1)
    if grid > 1 and rng.random() < 0.4:
        return dataclasses.replace(plan, split=grid)
    split = min(math.ceil(length * across * item / (target.shared_per_sm * 0.9 / per_sm)), target.max_cluster)
    split = pick((split, 1 << (split - 1).bit_length()))
    return dataclasses.replace(plan, split=split, cluster=split > 1)


def _changed_plan(plan: Plan, rng: random.Random) -> Plan:
    up = rng.random() < 0.5

    def scaled(n: int, up: bool = up) -> int:
        return n * 2 if up else max(n // 2, 1)

    def stepped(n: int, least: int = 1) -> int:
        return max(n + (1 if up else -1), least)

    resized = {"along": scaled(plan.along), "blocks_per_sm": scaled(plan.blocks_per_sm, not up)}
    moves: list[dict[str, Any]] = [
        *({name: scaled(getattr(plan, name))} for name in ("along", "across", "batch", "split", "rounds")),
        *({name: rng.choice(values)} for name, values in _HINTS.items()),
        {"blocks_per_sm": stepped(plan.blocks_per_sm)},
        {"blocks_per_sm": scaled(plan.blocks_per_sm)},
        {"vector": min(scaled(plan.vector), 8)},
        {"early": not plan.early},
        {"stages": int(not plan.stages)},
        {"stages": stepped(plan.stages or 3, 2), "in_shared": _ALL, "in_registers": 0},
        {"in_registers": max(min(plan.in_registers, 16) + (4 if up else -4), 0), "in_shared": _ALL},
        {"split": scaled(plan.split), "blocks_per_sm": scaled(plan.blocks_per_sm)},
        {"across": scaled(plan.across), "along": scaled(plan.along, not up), "split": scaled(plan.split)},
        {"across": scaled(plan.across), "along": scaled(plan.along, not up)},
        resized,
        resized | {"split": scaled(plan.split, not up)},
    ]
    return dataclasses.replace(plan, **rng.choice(moves))


def _precompile(
    workload: workloads.Workload, kernel: int, plan: Plan, target: Target
) -> dict[str, Any] | None:
    fd, inputs = workload.fusion("meta", 0)
    try:
        with _forced(kernel, plan):
            kernels = fd.explain(inputs, target).kernels
    except Infeasible:
        return None
    cubins = [compile_cubin(k.source, target.arch) for k in kernels]
    if any(cubin.spilled_bytes > 64 for cubin in cubins):
        return None
    return {
        "plan": dataclasses.asdict(plan),
        "words": kernels[kernel].plan,
        "registers": cubins[kernel].registers,
    }


class _Search:
    def __init__(self, workload: workloads.Workload, kernel: int, target: Target) -> None:
        self.workload, self.kernel, self.target = workload, kernel, target
        self.rng = random.Random(f"{workload.name} {time.time()}")
        self.fd, self.inputs = workload.fusion("meta", 0)
        seen: list[tuple[Work, Plan]] = []
        with forcing(lambda work, default: seen.append((work, default))):
            self.fd.explain(self.inputs, target)
        self.work, self.default = seen[kernel]
        self.floor_bytes = workload.floor_bytes(self.inputs)
        self.tried: set[Plan] = set()
        self.results: list[dict[str, Any]] = []

    def proposals(self, count: int) -> Iterator[Plan]:
        best = [Plan(**result["plan"]) for result in sorted(self.results, key=lambda r: r["us"])[:4]]
        for attempt in range(4 * count):
            try:
                if best:
                    plan = _changed_plan(self.rng.choice([best[0], *best]), self.rng)
                else:
                    plan = (
                        _random_plan(self.work, self.default, self.target, self.rng)
                        if attempt
                        else self.default
                    )
                geometry = Geometry(Space(self.work, plan.columns), plan, self.target)
            except Infeasible:
                continue
            held = (
                sum(s.count for s in geometry.stretches if s.home == "registers")
                * plan.vector
                * self.work.held_bytes
            )
            too_many = geometry.threads * plan.blocks_per_sm > self.target.threads_per_sm
            unlikely = (
                held > 320
                or too_many
                or (geometry.cooperative and geometry.blocks > self.target.sms * plan.blocks_per_sm)
            )
            if plan not in self.tried and not unlikely:
                self.tried.add(plan)
                yield plan

    def measure(self, compiled: Iterator[dict[str, Any] | None]) -> None:
        inputs = self.workload.inputs("cuda", 0)
        torch.manual_seed(0)
        expected = self.fd.execute(inputs)
        for result in filter(None, compiled):
            executor = Executor(self.fd.program)
            torch.manual_seed(0)
            try:
                with _forced(self.kernel, Plan(**result["plan"])):
                    outputs = executor.run(inputs, None, None)
            except Infeasible:
                continue
            if not all((got - want).norm() <= 0.01 * want.norm() for got, want in zip(outputs, expected)):
                print(f"WRONG {self.workload.name} {result['plan']}", flush=True)
                continue
            del outputs
            result["us"] = timing.device_us(lambda: executor.run(inputs, None, None), repeats=7)  # noqa: B023
            self.results.append(result | {"default": result["plan"] == dataclasses.asdict(self.default)})

    def summary(self, bandwidth: float) -> str:
        floor = timing.floor_us(self.floor_bytes, bandwidth)
        default = next((r["us"] for r in self.results if r["default"]), math.nan)
        best = min(self.results, key=lambda r: r["us"], default={"us": math.nan, "plan": {}})
        choices = " ".join(str(value) for value in best["plan"].values())
        return f"{self.workload.name}: default {floor / default:.0%}, best {floor / best['us']:.0%} {choices}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("filters", nargs="*")
    parser.add_argument("--set", default="main", choices=["main", "second", "all"])
    parser.add_argument("--kernel", type=int, default=0, help="which of a workload's launches to vary")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tries", type=int, default=24, help="plans for each workload in a round")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no round after this long")
    parser.add_argument("--out", type=Path, default=Path("build"))
    options = parser.parse_args()
    began = time.monotonic()
    with ProcessPoolExecutor(max((os.cpu_count() or 2) - 1, 1), multiprocessing.get_context("spawn")) as pool:
        target, bandwidth = cuda_runtime(0).target, timing.copy_bandwidth()
        searches = [
            _Search(w, options.kernel, target) for w in workloads.select(options.filters, options.set)
        ]

        def submit(search: _Search) -> list[Any]:
            plans = itertools.islice(search.proposals(options.tries), options.tries)
            return [pool.submit(_precompile, search.workload, options.kernel, plan, target) for plan in plans]

        jobs = {search: submit(search) for search in searches}
        for remaining in reversed(range(options.rounds)):
            for search in searches:
                search.measure(job.result() for job in jobs[search])
                jobs[search] = (
                    submit(search) if remaining and time.monotonic() - began < options.seconds else []
                )
            options.out.mkdir(parents=True, exist_ok=True)
            report = {
                s.workload.name: {"floor_us": timing.floor_us(s.floor_bytes, bandwidth), "results": s.results}
                for s in searches
            }
            (options.out / f"sweep{options.kernel}.json").write_text(json.dumps(report))
            print(
                f"{sum(len(s.results) for s in searches)} plans timed in {time.monotonic() - began:.0f} s",
                flush=True,
            )
            if not any(jobs.values()):
                break
    print(*(search.summary(bandwidth) for search in searches), sep="\n")


if __name__ == "__main__":
    main()
