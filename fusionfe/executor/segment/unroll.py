"""Makes a nest take several neighbouring elements at each point, so that one which packs them can join it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from fusionfe.ir.expr import Expr, Op, Ordered, Reduced, rewrite
from fusionfe.ir.index import Axis, at
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Nest, points, stride
from fusionfe.ir.sizes import exact_quotient, value_of
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

_COUNTS = (2, 4, 8)


def _packed_axis(first: Nest, second: Nest) -> tuple[Axis, int] | None:
    """An axis of `first` of which `second` reads a run of neighbours at each point, and their number."""
    count, rest = divmod(points(first.axes), points(second.axes))
    if rest or count not in _COUNTS:
        return None
    for access in first.large:
        steps = {axis: stride(access, axis) for axis in access.axes}
        axis = min(steps, key=steps.__getitem__, default=None)
        places = sorted({load.offset.evaluate({}) for load in second.loads if load.buffer is access.buffer})
        if axis and places == [access.offset.evaluate({}) + k * steps[axis] for k in range(count)]:
            return axis, count
    return None


def unrolled_for(first: Nest, second: Nest, needed: Callable[[Buffer], bool]) -> Nest:
    """`first`, with as few points as `second` has if that packs its elements: two fp4 values to a byte, say.

    A result along that axis would be stored with gaps, so only `second` may need one.
    """
    if (
        not second.is_elementwise
        or first.row_ops
        or first.folds
        or not (found := _packed_axis(first, second))
    ):
        return first
    axis, count = found
    extent = exact_quotient(axis.extent, count)
    if (
        extent is None
        or value_of(extent) == 1
        or any(axis in store.axes and needed(store.buffer) for store in first.stores)
        or any(isinstance(r, Ordered) for r in first.reductions)
        or any(axis in r.over and not REDUCTION_KINDS[r.kind].combine for r in first.reductions)
    ):
        return first
    outer = Axis(extent)
    mappings = [{axis: at(outer) * count + k} for k in range(count)]
    whole: dict[Expr, Expr] = {}  # for the reduction of every `count`th element, that of all

    def completed(e: Expr) -> Expr:
        return whole.get(e, e)

    for reduction in (r for r in first.reductions if axis in r.over):
        parts = [rewrite([reduction], mapping, completed)[reduction] for mapping in mappings]
        combine, dtype = str(REDUCTION_KINDS[reduction.kind].combine), reduction.dtype
        value = functools.reduce(
            lambda a, b: Op(dtype, combine, (a, b)), (part.operands[0] for part in parts)
        )
        whole |= dict.fromkeys(
            parts, Reduced(dtype, reduction.kind, (value,), reduction.over - {axis} | {outer})
        )
    axes = [outer if old is axis else old for old in first.axes]
    stores = (store for mapping in mappings for store in first.rewritten(axes, mapping, completed).stores)
    return Nest(tuple(axes), tuple(dict.fromkeys(stores)))
