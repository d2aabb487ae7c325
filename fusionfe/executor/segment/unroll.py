"""Makes a nest take several neighbouring elements at each point, so that one which packs them can join it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fusionfe.ir.expr import Ordered
from fusionfe.ir.index import Axis
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Nest, points, stride
from fusionfe.ir.sizes import exact_quotient, value_of
from fusionfe.ir.unrolling import unrolled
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
    return replace(unrolled(first, {axis: count}), is_unrolled=False)  # It is scheduled as any other.
