"""Turns nests into launches: each gets the best of its schedules that the device runs well."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from fusionfe.executor import winners
from fusionfe.executor.codegen import Launch, generate
from fusionfe.executor.runtime.interface import Kernel, LoadedKernel, Runtime
from fusionfe.executor.schedule.finish import finishing_nest, partials_of
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.heuristics import tiled
from fusionfe.executor.schedule.pieces import pieces_of
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.executor.schedule.search import geometries
from fusionfe.ir.expr import literal
from fusionfe.ir.index import Axis, at
from fusionfe.ir.nest import HorizontalFusion, Nest, Store
from fusionfe.ir.verify import verify_nest
from fusionfe.options import CompilerOptions

TOLERATED_SPILL = 64  # bytes; sin and cos alone need a small stack frame


def launches_of(geometry: Geometry) -> list[Launch]:
    """The kernel, after one that clears its workspace and before those that finish its reductions."""
    partials = partials_of(geometry)
    launches = [generate([geometry], partials)]
    if zeroed := launches[0].function.zeroed:
        axis = Axis(zeroed.layout.numel)
        fill = Nest((axis,), (Store(zeroed, at(axis), literal(0, zeroed.dtype)),))
        launches[:0] = next(candidates(fill, geometry.options))
    for combine, buffers in partials.items():
        launches += next(candidates(finishing_nest(geometry, combine, buffers), geometry.options))
    return launches


def _nest_candidates(nest: Nest, options: CompilerOptions) -> Iterator[list[Launch]]:
    if options.verify:
        verify_nest(nest)
    refusal: Infeasible | bool = True
    for geometry in geometries(nest, options):
        try:
            launches, refusal = launches_of(geometry), False
        except Infeasible as error:
            refusal = refusal and error
        else:
            yield launches
    if isinstance(refusal, Infeasible):
        raise refusal


def _side_by_side(nests: Sequence[Nest], options: CompilerOptions) -> Iterator[list[Launch]]:
    """One launch for all that have blocks of one size, if they can share a launch."""
    firsts = [next(geometries(nest, options)) for nest in nests]
    by_threads: dict[int, list[Geometry]] = {}
    for geometry in firsts:
        by_threads.setdefault(geometry.threads, []).append(geometry)
    if not any(geometry.work.deferred for geometry in firsts):
        with suppress(Infeasible):
            yield [generate(alike, {}) for alike in by_threads.values()]


def candidates(step: Nest | HorizontalFusion, options: CompilerOptions) -> Iterator[list[Launch]]:
    """The launches of each feasible schedule, best first."""
    if isinstance(step, HorizontalFusion):
        yield from _side_by_side(step.nests, options)
        yield [launch for nest in step.nests for launch in next(_nest_candidates(nest, options))]
        return
    proposed = _proposed(step, options)
    if options.autotune:
        yield from _winner_and_default(step, next(proposed), options)
    yield from proposed


def _proposed(nest: Nest, options: CompilerOptions) -> Iterator[list[Launch]]:
    if pieces := pieces_of(nest, options):
        yield from (launches for launches in _side_by_side(pieces, options) if len(launches) == 1)
    yield from _nest_candidates(nest, options)


def _winner_and_default(
    nest: Nest, default: list[Launch], options: CompilerOptions
) -> Iterator[list[Launch]]:
    winner = winners.find(winners.key_of(nest, default, options))
    if winner and winner.tuning.has_winner:
        nest = tiled(nest, options)
        with suppress(Infeasible):
            geometry = Geometry(nest, winner.schedule_for(nest), options)
            yield winners.marked(launches_of(geometry), winner.tuning)
    elif winner:
        default = winners.marked(default, winner.tuning)
    yield default


def can_run(launch: Launch, loaded: LoadedKernel) -> bool:
    if not launch.kernel.cooperative and launch.kernel.cluster == 1:
        return True
    resident = loaded.resident_blocks
    return launch.blocks <= resident if launch.kernel.cooperative else resident > 0


def load_best(
    steps: Sequence[Nest | HorizontalFusion], runtime: Runtime, options: CompilerOptions
) -> list[dict[Launch, LoadedKernel]]:
    """Compiles all first schedules together, then the next ones of those that spill or cannot be resident."""
    pending = {number: candidates(step, options) for number, step in enumerate(steps)}
    best: dict[int, tuple[int, dict[Launch, LoadedKernel]]] = {}
    tried: dict[int, list[Launch]] = {}

    def next_kernels() -> Iterator[Kernel]:
        """Made one by one, so that the compiler works beside this thread."""
        tried.clear()
        for number, rest in pending.items():
            if launches := next(rest, None):
                tried[number] = launches
                yield from (launch.kernel for launch in launches)

    while pending:
        kernels = iter(runtime.load(next_kernels()))
        pending = {number: pending[number] for number in tried}
        for number, launches in tried.items():
            loaded = {launch: next(kernels) for launch in launches}
            if all(map(can_run, loaded, loaded.values())):
                spilled = max(kernel.spilled_bytes for kernel in loaded.values())
                if number not in best or 2 * spilled < best[number][0]:
                    best[number] = spilled, loaded
                if spilled <= TOLERATED_SPILL:
                    del pending[number]
    if len(best) < len(steps):
        raise Infeasible("no schedule can run on this device")
    return [best[number][1] for number in range(len(steps))]
