"""The second launch of a deferred reduction, which adds up the partial results that the blocks have left."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusionfe.executor.schedule.combine import Combine
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.ir.expr import Expr, Field, Load, Reduced
from fusionfe.ir.index import Axis, Index, at, flatten
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.nest import Nest
from fusionfe.ir.sizes import product, same


@dataclass(frozen=True)
class Partials:
    """A buffer for each reduction of a combine, with a row of results for each block."""

    buffers: tuple[Buffer, ...]
    block: Axis
    kept: tuple[Axis, ...]

    def offset(self, block: Index, place: Callable[[Index], Index] = lambda index: index) -> Index:
        """`place` rewrites an index over the kept axes."""
        extents = [axis.extent for axis in self.kept]
        return block * product(extents) + place(flatten([at(axis) for axis in self.kept], extents))


def partials_of(geometry: Geometry) -> dict[Combine, Partials]:
    found = {}
    for combine in (combine for phase, combine in geometry.combines if phase is None):
        dims = (dim for d, dim in enumerate(geometry.dims) if d not in combine.reduced)
        kept = tuple(axis for dim in dims for axis in dim.tiling.axes)
        layout = Layout.dense((combine.blocks, product(axis.extent for axis in kept)))
        buffers = tuple(Buffer(reduction.dtype, layout) for reduction in combine.reductions)
        found[combine] = Partials(buffers, Axis(combine.blocks), kept)
    return found


def finishing_nest(geometry: Geometry, combine: Combine, partials: Partials) -> Nest:
    """It makes the stores that need these reductions."""
    is_alone = same(partials.block.extent, 1)
    new: dict[Expr, Expr] = {}
    for reduction, buffer in zip(combine.reductions, partials.buffers):
        dtype = reduction.dtype
        total: Expr = Load(dtype, buffer, partials.offset(at(partials.block)), ())
        if not is_alone:
            total = Field(
                dtype, Reduced(dtype, reduction.kind, (total,), frozenset([partials.block])), "value"
            )
        new[Field(dtype, reduction, "value")] = total
    stores = tuple(store for store in geometry.work.finishing_stores if store.axes == set(partials.kept))
    axes = partials.kept if is_alone else (partials.block, *partials.kept)
    return Nest(geometry.nest.axes, stores).rewritten(axes, {}, lambda e: new.get(e, e))
