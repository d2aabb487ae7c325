"""For batch invariance: the order in which a row's elements are combined. Only its length decides that.

A schedule is free in all else, such as vectors, staging, and whether threads run along rows or columns.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusionfe.executor.schedule.row_ops import RowLayout
from fusionfe.executor.schedule.schedule import WARP, Infeasible, Schedule
from fusionfe.executor.schedule.space import length
from fusionfe.ir.expr import Ordered, Ranking, RowOp
from fusionfe.ir.index import Axis, at, flatten
from fusionfe.ir.nest import Nest
from fusionfe.ir.sizes import Size
from fusionfe.options import CompilerOptions

RUN = 8
SCAN_LANES = 4
"""Threads of a scan that exchange by shuffles. A warp that spans 8 columns has no more for each."""

SCAN_COLUMNS = 4
"""The most that a thread may have. With more, `scan_cells` would give each column fewer lanes."""

# A row gets more threads, up to the first number, while each would have more elements than the second.
_REDUCTION_THREADS = ((256, 32), (1024, 128), (1 << 16, 1024))
_SCAN_THREADS = ((128, RUN),)
_LONGEST_UNTILED = 1 << 15


@dataclass(frozen=True)
class FixedOrder:
    """A row is cut into runs, which are dealt out to its threads in turn.

    In a reduction, each thread adds its elements one by one, and then neighbouring threads merge in pairs,
    those pairs in pairs, and so on. That tree is the same wherever warps and blocks end.
    """

    axes: tuple[Axis, ...]  # outermost first
    run: int
    threads: int  # a power of two
    is_scan: bool = False
    is_tiled: bool = False  # Each block takes one round of a scan.

    def items_in_a_run(self, schedule: Schedule) -> int:
        """Raises `Infeasible` if the schedule would combine in another order."""
        sweep = schedule.sweep
        if (
            sweep.axes != self.axes
            or sweep.grid.is_tiled != self.is_tiled
            or sweep.threads * sweep.blocks != self.threads
            or self.run % sweep.vector
            or schedule.threads.bit_count() != 1
            or schedule.threads < WARP
            or schedule.staging.transposed
            or (self.is_scan and schedule.batch * sweep.vector != self.run)
        ):
            raise Infeasible("it would combine a row in another order than other batches do")
        return self.run // sweep.vector

    def scan_layout(self, usual: RowLayout) -> RowLayout:
        layout = replace(usual, steps=1, run=self.run, most_in_warp=SCAN_LANES)
        if layout.columns > SCAN_COLUMNS or layout.in_warp != min(self.threads, SCAN_LANES):
            raise Infeasible("it would scan a row in another order than other batches do")
        return layout


def _threads(elements: Size, ladder: tuple[tuple[int, int], ...]) -> int:
    threads = 1
    for most, each in ladder:
        while threads < most and elements > threads * each:
            threads *= 2
    return threads


def _axes(work: list[Ordered] | list[RowOp]) -> tuple[Axis, ...]:
    axes = work[0].along
    position = flatten([at(axis) for axis in axes], [axis.extent for axis in axes])
    if any(each.position != position for each in work):
        raise Infeasible("they run along different axes, and each must keep its order for batch invariance")
    return axes


def fixed_order(nest: Nest, options: CompilerOptions) -> FixedOrder | None:
    """None if any order will do."""
    if not options.batch_invariant:
        return None
    if nest.reductions and nest.row_ops:
        raise Infeasible(
            "a reduction must keep its order for batch invariance, and a scan or sort has another"
        )
    if nest.reductions:
        ordered = [r for r in nest.reductions if isinstance(r, Ordered)]
        assert len(ordered) == len(nest.reductions), "a reduction has lost its order"
        elements = length(axes := _axes(ordered))
        # Runs that divide the row can be loaded as vectors.
        run = next(n for n in (RUN, 4, 2, 1) if elements % n == 0)
        return FixedOrder(axes, run, _threads(elements, _REDUCTION_THREADS))
    scans = [op for op in nest.row_ops if not isinstance(op.how, Ranking)]
    if not scans:
        return None
    if len(scans) < len(nest.row_ops):
        raise Infeasible("a scan must keep its order for batch invariance, and a sort has another")
    elements = length(axes := _axes(scans))
    if elements > _LONGEST_UNTILED:
        return FixedOrder(axes, RUN, 256, is_scan=True, is_tiled=True)
    return FixedOrder(axes, RUN, _threads(elements, _SCAN_THREADS), is_scan=True)
