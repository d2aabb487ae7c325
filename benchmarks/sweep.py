"""Searches each workload's plans on the GPU, to find and to check the numbers in the heuristics.

    python -m benchmarks.sweep [filter ...] [--set second] [--tries 100] [--seconds 300] [--out FILE]

A search tries the heuristics' own plans, random ones, and changes to the best so far. Processes search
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

import torch

from fusionfe.executor.dispatch import Executor
from fusionfe.executor.kernels import forcing
from fusionfe.executor.plan.geometry import Geometry
from fusionfe.executor.plan.heuristics import ALL, plans, widest_vector
from fusionfe.executor.plan.plan import Infeasible, Plan
from fusionfe.executor.plan.space import Space
from fusionfe.executor.plan.work import Work
from fusionfe.executor.runtime import Target, compile_cubin, cuda_runtime
from fusionfe.ir.sizes import value_of

from . import timing, workloads

_HINTS = {"store_hint": ("CACHED", "LAST_USE")}


def _forced(kernel: int, plan: Plan) -> Any:
    numbers = itertools.count()
    return forcing(lambda work, default: plan if next(numbers) == kernel else None)


def _random_plan(work: Work, default: Plan, target: Target, rng: random.Random) -> Plan:
    pick = rng.choice
    either = not work.over or work.nest.order[-1] in work.over
    columns = not default.columns if either and rng.random() < 0.25 else default.columns
    space = Space(work, columns)
    if space.fold > 512 or (default.columns and not columns and not work.over):
        raise Infeasible("this layout has no chance")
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
        return dataclasses.replace(plan, in_shared=ALL, stages=pick((2, 3, 4)), early=True)
    tiles = -(-value_of(space.group.extent) // (across * vector if columns else across))
    grid = max(target.sms * per_sm // tiles, 1)
    if len(work.sweeps) == 1:
        return dataclasses.replace(plan, split=grid * pick((1, 1, 2)) if grid > 1 else pick((1, 1, 2)))
    item = vector * work.held_bytes
    if length * item <= 128 * along:
        return dataclasses.replace(
            plan, **{pick(("in_registers",) * 2 + ("in_shared",)): ALL}, early=pick((True, False))
        )
    plan = dataclasses.replace(plan, in_shared=ALL, in_registers=pick((0, 0, 64 // item, 128 // item)))
    if rng.random() < 0.3:  # Resident blocks loop over the tiles, as few at once as fit on the chip.
        fitting = target.sms * target.shared_per_sm * pick((0.9, 0.9, 1.3, 2, 4)) / (length * across * item)
        teams = -(-tiles // math.ceil(tiles / max(fitting, 1)))
        return dataclasses.replace(plan, split=max(target.sms * per_sm // teams, 1), stages=1)
    if grid > 1 and rng.random() < 0.6:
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
        {"stages": stepped(plan.stages or 3, 2), "in_shared": ALL, "in_registers": 0},
        {"in_registers": max(min(plan.in_registers, 16) + (4 if up else -4), 0), "in_shared": ALL},
        {"split": scaled(plan.split), "blocks_per_sm": scaled(plan.blocks_per_sm)},
        {"across": scaled(plan.across), "along": scaled(plan.along, not up), "split": scaled(plan.split)},
        {"across": scaled(plan.across), "along": scaled(plan.along, not up)},
        resized,
        resized | {"split": scaled(plan.split, not up)},
    ]
    return dataclasses.replace(plan, **rng.choice(moves))


def _likely(work: Work, plan: Plan, target: Target) -> bool:
    """Spares the compiler plans that are sure to spill, to leave the GPU idle or not to be resident."""
    geometry = Geometry(Space(work, plan.columns), plan, target)
    items = sum(value_of(stretch.count) for stretch in geometry.stretches if stretch.home == "registers")
    registers = items * plan.vector * work.held_bytes // 4 + 16 + 5 * geometry.states * (len(work.sweeps) - 1)
    if work.nest.nbytes > 16 << 20 and geometry.blocks < 0.8 * target.sms:
        return False
    threads = geometry.threads * plan.blocks_per_sm
    resident = not geometry.cooperative or geometry.blocks <= target.sms * plan.blocks_per_sm
    return (
        resident
        and threads <= target.threads_per_sm
        and min(target.registers_per_sm // threads, 200) >= registers
    )


class _Search:
    def __init__(self, workload: workloads.Workload, kernel: int, target: Target) -> None:
        self.workload, self.kernel, self.target = workload, kernel, target
        self.fd, inputs = workload.fusion("meta", 0)
        seen: list[Work] = []
        with forcing(lambda work, default: seen.append(work)):
            self.fd.explain(inputs, target)
        self.work = seen[kernel]
        self.floor_bytes = workload.floor_bytes(inputs)
        self.times: dict[Plan, float] = {}

    def proposals(self) -> Iterator[Plan]:
        rng, tried = random.Random(), set()
        own = list(plans(self.work, self.target))[:2]
        for attempt in range(5000):
            best = sorted(self.times, key=self.times.__getitem__)[:5]
            try:
                if attempt < len(own):
                    plan = own[attempt]
                elif len(best) < 5 or rng.random() < 20 / (10 + len(tried)):
                    plan = _random_plan(self.work, own[0], self.target, rng)
                else:
                    plan = _changed_plan(rng.choice([best[0], *best]), rng)
                if plan not in tried and _likely(self.work, plan, self.target):
                    tried.add(plan)
                    yield plan
            except Infeasible:
                continue

    def results(self, turn: Any) -> Iterator[dict[str, Any]]:
        with turn:
            inputs = self.workload.inputs("cuda", 0)
        expected = None
        for plan in self.proposals():
            executor = Executor(self.fd.program)
            torch.manual_seed(0)
            try:
                with _forced(self.kernel, plan):
                    kernel = self.fd.explain(inputs).kernels[self.kernel]
                cubin = compile_cubin(kernel.source, self.target.arch)
                if cubin.spilled_bytes > 64:
                    continue
                with _forced(self.kernel, plan):
                    outputs = executor.run(inputs)
            except Infeasible:
                continue
            expected = expected or outputs
            with turn:
                right = all((got - want).norm() <= 0.01 * want.norm() for got, want in zip(outputs, expected))
                del outputs
                us = timing.device_us(functools.partial(executor.run, inputs), repeats=7)
            if right:
                self.times[plan] = us
            facts = {"words": kernel.plan, "registers": cubin.registers, "right": right, "us": us}
            yield {
                "name": self.workload.name,
                "bytes": self.floor_bytes,
                "plan": dataclasses.asdict(plan),
            } | facts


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
        choices = " ".join(str(value) for value in best["plan"].values())
        count = f"{len(tried)}{f', {wrong} WRONG' * bool(wrong)}"
        yield f"{name} ({count}): default {tried[0]['us']:.1f} us, best {best['us']:.1f} us: {choices}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("filters", nargs="*")
    parser.add_argument("--set", default="main", choices=["main", "second", "all"])
    parser.add_argument("--kernel", type=int, default=0, help="which of a workload's launches to vary")
    parser.add_argument("--tries", type=int, default=100, help="the most plans for a workload")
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
