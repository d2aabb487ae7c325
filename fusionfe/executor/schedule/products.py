"""How a product with a few rows lies on a warp's tensor cores."""

from __future__ import annotations

from dataclasses import dataclass

from fusionfe.executor.schedule.schedule import WARP, Grid, Infeasible, Schedule, Staging
from fusionfe.executor.schedule.space import length
from fusionfe.ir.expr import Load, Reduced, walk
from fusionfe.ir.index import Axis
from fusionfe.ir.nest import Nest, memory_order
from fusionfe.ir.products import MOST_ROWS, RUN
from fusionfe.ir.sizes import exact_quotient
from fusionfe.target import Target

GROUPS, QUAD = 8, 4
"""A warp's lanes are eight groups of four. A group has a row and some columns, and shares their length."""

Axes = tuple[Axis, ...]


def product_axes(nest: Nest) -> tuple[Axes, Axes, Axes]:
    """Those of the results' rows, of their columns, and of the contraction. Each has the outermost first."""
    products, depth = nest.products, nest.products[0].over
    rows = frozenset().union(*(p.inputs[0].axes for p in products)) - depth
    if any(p.over != depth or not rows.isdisjoint(p.inputs[1].axes) for p in products):
        raise Infeasible("the products have different shapes")
    # Packed weights do not move along the fastest axis of the contraction, but the rows do.
    along_rows = memory_order(nest.axes, [e for e in walk([products[0].inputs[0]]) if isinstance(e, Load)])
    return (
        tuple(axis for axis in nest.order if axis in rows),
        tuple(axis for axis in nest.order if axis not in rows | depth),
        tuple(axis for axis in along_rows if axis in depth),
    )


@dataclass(frozen=True)
class ProductLayout:
    """A block takes `GROUPS * columns` columns. Its warps share their length, `batch` steps at a time each.

    In a step, a thread has a `run` of neighbours along the contraction: of one row in each eight, and of each
    of its columns. Those are neighbours too if the weights lie `across` the contraction in memory.
    """

    warps: int
    columns: int
    run: int
    batch: int
    across: bool
    statistics: tuple[Reduced, ...]  # of the rows, as a norm has. Each block works them out again.

    @property
    def tile(self) -> int:
        return GROUPS * self.columns


def product_layout(nest: Nest, schedule: Schedule, target: Target) -> ProductLayout:
    rows, columns, depth = map(set, product_axes(nest))
    products = nest.products
    before = walk(p.inputs[0] for p in products)
    statistics = tuple(r for r in nest.reductions if r not in products)
    inside = [*before, *walk(p.inputs[1] for p in products)]
    if nest.row_ops or nest.folds or not set(products).isdisjoint(inside):
        raise Infeasible("a product takes only element-wise work, and a norm of its rows")
    if any(r.over != depth or r not in before for r in statistics):
        raise Infeasible("a product takes only element-wise work, and a norm of its rows")
    if any(store.axes != rows | columns for store in nest.stores):
        raise Infeasible("a product stores nothing but values for each of its results")

    across = schedule.swept == 1
    dims = [rows, depth, columns] if across else [rows, columns, depth]
    if [set(tiling.axes) for tiling in schedule.tilings] != dims or schedule.swept == 0:
        raise Infeasible("a product has a dimension each for its rows, its columns and its contraction")
    first, sweep, kept = schedule.tilings[0], schedule.sweep, schedule.tilings[3 - schedule.swept]
    layout = ProductLayout(
        sweep.threads // QUAD,
        kept.serial * kept.vector,
        RUN if across else sweep.vector,
        schedule.batch,
        across,
        statistics,
    )
    grids = [(tiling.grid, tiling.blocks) for tiling in (first, sweep, kept)]
    is_tiled = first.grid == Grid.TILES and first.serial in (GROUPS, MOST_ROWS) and not statistics
    wanted = [(Grid.TILES if is_tiled else Grid.SPLIT, 1), (Grid.SPLIT, 1), (Grid.TILES, 1)]
    if grids != wanted or schedule.staging != Staging():
        raise Infeasible("a block of a product takes some columns whole")
    is_fragment = first.threads == 1 and kept.threads == GROUPS and schedule.threads % WARP == 0
    if not is_fragment or layout.columns not in (2, 4, 8) or layout.run % RUN or (across and kept.serial > 1):
        raise Infeasible("tensor cores take their operands in a fixed layout")
    if exact_quotient(length(depth), layout.run) is None:
        raise Infeasible("runs do not divide the contraction")
    if layout.batch * layout.run * layout.columns * len(products) > 512:
        raise Infeasible("a register tile is too large")
    if (
        4 * layout.warps * MOST_ROWS * (layout.tile * len(products) + 8 * len(statistics))
        > target.shared_per_block
    ):
        raise Infeasible("it needs more shared memory than a block can have")
    return layout
