"""Goes through a nest's schedules for those that can run, and says what the best one costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.heuristics import (
    check_window,
    gemm_bytes,
    pair_bytes,
    prepared,
    schedules,
    tiled,
)
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.ir.nest import Access, Nest, Store, points, traffic
from fusionfe.ir.sizes import value_of
from fusionfe.options import CompilerOptions

_SCATTER_PENALTY = 4
_SCATTERED_BYTE = (
    8  # A byte that is stored alone takes a whole sector of L2, so it counts this many times more.
)


def geometries(nest: Nest, options: CompilerOptions) -> Iterator[Geometry]:
    """Best first. If there is none, or a forced schedule cannot run, `Infeasible` says why."""
    nest = tiled(nest, options)
    if options.force and (forced := options.force(nest, next(_proposed(nest, options)).schedule)):
        yield Geometry(nest, forced, options)
    else:
        yield from _proposed(nest, options)


def _proposed(nest: Nest, options: CompilerOptions) -> Iterator[Geometry]:
    refusal: Infeasible | None = Infeasible("no schedule keeps their sums on the chip")
    try:
        for schedule in schedules(nest, options):
            try:
                geometry = Geometry(nest, schedule, options)
                refusal = None
                yield geometry
                # The same with twice the registers for a block, unless all these blocks must be resident.
                if schedule.blocks_per_sm > 1 and (geometry.strided is not None or not geometry.cooperative):
                    yield Geometry(
                        nest, replace(schedule, blocks_per_sm=schedule.blocks_per_sm // 2), options
                    )
            except Infeasible as error:
                refusal = refusal and error
    except Infeasible as error:  # The rules have no more to propose.
        refusal = refusal and error
    if refusal:
        raise refusal


def is_promising(geometry: Geometry) -> bool:
    """Spares a search the schedules that are sure to spill, to leave the GPU idle or not to be resident."""
    schedule, target, blocks = geometry.schedule, geometry.options.target, value_of(geometry.blocks)
    items = sum(value_of(items.count) for items in geometry.ranges if items.space == "registers")
    registers = items * geometry.register_tile * schedule.vector * geometry.work.persistent_bytes // 4 + 16
    threads = geometry.threads * schedule.blocks_per_sm
    return (
        (geometry.nest.nbytes <= 16 << 20 or blocks >= 0.8 * target.sms)
        and (not geometry.cooperative or blocks <= target.sms * schedule.blocks_per_sm)
        and threads <= target.threads_per_sm
        and min(target.registers_per_sm // threads, 200) >= registers
    )


def _stores_bytes(access: Access) -> bool:
    return isinstance(access, Store) and access.buffer.dtype.itemsize == 1


def scattered_bytes(nest: Nest, geometry: Geometry | None = None) -> int:
    """Of the accesses that walk memory in another order than the threads do, and pass through no tile."""
    if nest.products or nest.attentions or (geometry and geometry.transposed):
        return 0
    direct = (access for access in nest.accesses if not nest.is_elementwise or isinstance(access, Store))
    return sum(
        traffic(access) * (_SCATTERED_BYTE if access in nest.large and _stores_bytes(access) else 1)
        for access in direct
        if nest.is_transposed(access)
    )


def cost(nest: Nest, options: CompilerOptions) -> int:
    """The nest's time, counted in bytes. `Infeasible` says why it cannot be one kernel."""
    if nest.gemms:
        return gemm_bytes(next(_proposed(prepared(nest), options)))
    if nest.attentions:
        next(_proposed(nest, options))
        return options.launch_bytes + nest.nbytes
    if nest.taps:
        check_window(nest)
        return options.launch_bytes + nest.nbytes
    scattered, launches, partials = scattered_bytes(nest), 1, 0
    sets = len({reduction.over for reduction in nest.reductions})
    is_restricted = options.shared_gpu or options.batch_invariant
    if scattered or sets > 1 or (sets and is_restricted) or nest.row_ops or nest.folds or nest.products:
        geometry = next(_proposed(prepared(nest), replace(options, shared_gpu=False)))
        if geometry.cooperative and options.shared_gpu:
            raise Infeasible("one kernel would need the whole GPU at once, and the GPU is shared")
        scattered = scattered_bytes(nest, geometry)
        for phase, combine in geometry.combines:
            if phase is None:
                results = points(set(nest.axes) - combine.reductions[0].over)
                launches += 1
                partials += 2 * value_of(combine.blocks) * results * combine.state_bytes
    # Partial results stay in L2 if they are few. Where they rival the operands, they count.
    moved = nest.nbytes + (partials if 4 * partials > nest.nbytes > options.launch_bytes else 0)
    moved += pair_bytes(prepared(nest), options) if nest.reductions and not nest.large else 0
    return launches * options.launch_bytes + moved + (_SCATTER_PENALTY - 1) * scattered
