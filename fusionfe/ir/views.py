"""The layouts of results: what each view does to strides, and the memory order that other ops choose."""

from collections.abc import Sequence

from fusionfe.ir.layout import Layout
from fusionfe.ir.sizes import Shape, Size
from fusionfe.records.layout import complete_order, memory_order
from fusionfe.records.program import Record
from fusionfe.records.shapes import Shapes, slice_range

VIEWS = (
    *("set", "broadcast", "broadcast_in_dim", "expand", "reshape", "permute", "squeeze"),
    *("slice", "strided_slice", "select", "stride_order"),
)


def placed(layout: Layout, shape: Shape, places: Sequence[int]) -> Layout:
    """The layout's dims at `places` of `shape`. New and stretched dims have stride 0."""
    strides: list[Size] = [0] * len(shape)
    for place, size, stride in zip(places, layout.shape, layout.strides):
        strides[place] = 0 if size == 1 and shape[place] != 1 else stride
    return Layout(shape, tuple(strides), layout.offset)


def expanded(layout: Layout, shape: Shape) -> Layout:
    return placed(layout, shape, range(len(shape) - len(layout.shape), len(shape)))


def view_layout(record: Record, layout: Layout, shapes: Shapes) -> Layout | None:
    """None if the result cannot be a view."""
    op, args, shape = record.op, record.args[1:], shapes.of(record.results[0])
    if op == "broadcast":
        return placed(layout, shape, [dim for dim, is_new in enumerate(args[0]) if not is_new])
    if op == "broadcast_in_dim":
        return placed(layout, shape, sorted(args[1]))
    if op == "expand":
        return expanded(layout, shape)
    if op == "reshape":
        return layout.reshaped(shape)
    if op == "permute":
        return Layout(shape, tuple(layout.strides[dim] for dim in args[0]), layout.offset)
    if op == "squeeze":
        return Layout(
            shape, tuple(s for dim, s in enumerate(layout.strides) if dim not in args[0]), layout.offset
        )
    if op == "select":
        strides = list(layout.strides)
        skipped = strides.pop(args[1]) * shapes.value(args[0])
        return Layout(shape, tuple(strides), layout.offset + skipped)
    if op in ("slice", "strided_slice"):
        starts, ends, steps = map(shapes.values, args)
        skips = (slice_range(*bounds)[0] for bounds in zip(layout.shape, starts, ends, steps))
        start = sum((skip * stride for skip, stride in zip(skips, layout.strides)), layout.offset)
        return Layout(shape, tuple(stride * step for stride, step in zip(layout.strides, steps)), start)
    if op == "stride_order":
        dense = Layout(shape, Layout.dense(shape, memory_order(args[0])).strides, layout.offset)
        return dense if layout.numel == 0 or dense.matches(layout) else None
    return layout


def common_order(operands: Sequence[Layout], rank: int) -> list[int]:
    """The memory order of the operands that have most dims, or row-major if those disagree."""
    orders = {tuple(dim + rank - len(x.shape) for dim in x.moving_dims()) for x in operands}
    most = max(map(len, orders), default=0)
    leaders = [order for order in orders if len(order) == most]
    return complete_order(leaders[0] if len(leaders) == 1 else (), rank)


def reduced_order(operand: Layout, dims: Sequence[int], rank: int) -> list[int]:
    kept = [dim for dim in range(len(operand.shape)) if dim not in dims or rank == len(operand.shape)]
    return complete_order([kept.index(dim) for dim in operand.moving_dims() if dim not in dims], rank)
