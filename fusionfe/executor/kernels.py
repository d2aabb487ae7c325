"""Turns nests into launches: each gets the best of its plans that the device runs well."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace

from fusionfe.executor.emit import Launch, emit
from fusionfe.executor.nest import Bundle, Nest
from fusionfe.executor.plan.geometry import Geometry
from fusionfe.executor.plan.heuristics import plans, work_of
from fusionfe.executor.plan.plan import Infeasible, Plan
from fusionfe.executor.plan.space import Space
from fusionfe.executor.plan.work import Work
from fusionfe.executor.runtime.interface import LoadedKernel, Runtime, Target
from fusionfe.ir.expr import Expr, Field, Load, Reduced
from fusionfe.ir.index import Axis, at, flatten
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import same

_TOLERATED_SPILL = 64  # bytes; sin and cos alone need a small stack frame

Chooser = Callable[[Work, Plan], Plan | None]
_chooser: ContextVar[Chooser | None] = ContextVar("chooser", default=None)


@contextmanager
def forcing(chooser: Chooser) -> Iterator[None]:
    """For sweeps and tests: programs compiled inside use `chooser(work, default plan)`, unless it gives None.

    A forced plan that cannot run raises `Infeasible`.
    """
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def _finishing_nest(geometry: Geometry, partials: list[Buffer]) -> Nest:
    """Adds up the blocks' partial side sums, and makes the stores that need them."""
    swept, work = geometry.space.swept, geometry.work
    block = Axis(partials[0].layout.shape[0])
    axes = (block, *swept)
    place = flatten([at(axis) for axis in axes], [axis.extent for axis in axes])
    new: dict[Expr, Expr] = {}
    for side, buffer in zip(work.sides, partials):
        total: Expr = Load(side.dtype, buffer, place, ())
        if not same(block.extent, 1):
            total = Field(side.dtype, Reduced(side.dtype, "sum", (total,), frozenset([block])), "value")
        new[Field(side.dtype, side, "value")] = total
    nest = Nest(work.nest.axes, tuple(work.finishing_stores))
    return nest.rewritten(swept if same(block.extent, 1) else axes, {}, lambda e: new.get(e, e))


def _launches(geometry: Geometry) -> list[Launch]:
    if not geometry.work.sides:
        return [emit([geometry])]
    layout = Layout.dense((geometry.teams, geometry.space.element.extent))
    partials = [Buffer(side.dtype, layout) for side in geometry.work.sides]
    finish = candidates(_finishing_nest(geometry, partials), geometry.target)
    return [emit([geometry], partials), *next(finish)]


def _nest_candidates(nest: Nest, target: Target) -> Iterator[list[Launch]]:
    work = work_of(nest)
    chooser = _chooser.get()
    if chooser and (forced := chooser(work, next(plans(work, target)))):
        yield _launches(Geometry(Space(work, forced.columns), forced, target))
        return
    for plan in plans(work, target):
        with suppress(Infeasible):
            geometry = Geometry(Space(work, plan.columns), plan, target)
            yield _launches(geometry)
            # The same with twice the registers for a block, unless all these blocks must be resident.
            if plan.blocks_per_sm > 1 and (plan.stages or not geometry.cooperative):
                roomy = replace(plan, blocks_per_sm=plan.blocks_per_sm // 2)
                yield _launches(Geometry(geometry.space, roomy, target))


def candidates(step: Nest | Bundle, target: Target) -> Iterator[list[Launch]]:
    """The launches of each feasible plan, best first."""
    if isinstance(step, Nest):
        yield from _nest_candidates(step, target)
        return
    apart = [launch for nest in step.nests for launch in next(_nest_candidates(nest, target))]
    by_threads: dict[int, list[Geometry]] = {}
    for launch in apart:
        by_threads.setdefault(launch.kernel.threads, []).extend(launch.geometries)
    with suppress(Infeasible):
        yield [emit(geometries) for geometries in by_threads.values()]
    yield apart


def _can_run(launch: Launch, loaded: LoadedKernel) -> bool:
    if launch.kernel.cooperative:
        return launch.blocks <= loaded.resident_blocks
    return launch.kernel.cluster == 1 or loaded.resident_blocks > 0


Loaded = list[tuple[Launch, LoadedKernel]]


def load_best(steps: Sequence[Nest | Bundle], runtime: Runtime, target: Target) -> list[Loaded]:
    """Compiles all first plans together, then the next plans of those that spill or cannot be resident."""
    pending = {number: candidates(step, target) for number, step in enumerate(steps)}
    best: dict[int, tuple[int, Loaded]] = {}
    while tried := {
        number: launches for number, options in pending.items() if (launches := next(options, None))
    }:
        kernels = iter(runtime.load([launch.kernel for launch in itertools.chain(*tried.values())]))
        pending = {number: pending[number] for number in tried}
        for number, launches in tried.items():
            loaded = [(launch, next(kernels)) for launch in launches]
            if all(_can_run(*pair) for pair in loaded):
                spilled = max(kernel.spilled_bytes for _, kernel in loaded)
                if number not in best or 2 * spilled < best[number][0]:
                    best[number] = spilled, loaded
                if spilled <= _TOLERATED_SPILL:
                    del pending[number]
    if len(best) < len(steps):
        raise Infeasible("no plan can run on this device")
    return [best[number][1] for number in range(len(steps))]
