"""The layouts of results: what each view does to strides, and the memory order that other ops choose."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusionfe.ir.layout import Layout
from fusionfe.ir.sizes import Shape, Size
from fusionfe.records.layout import complete_order, memory_order
from fusionfe.records.shapes import slice_range
from fusionfe.records.table import VIEWS


class Copy(NamedTuple):
    """In place of a layout: the strides allow no view, so the elements are copied into this memory order."""

    order: Sequence[int] | None = None  # row-major


ViewLowering = Callable[..., Layout | Copy]
"""Takes the operand's layout, the result's shape, and the record's other args with values for sizes."""

VIEW_LOWERINGS: dict[str, ViewLowering] = {}


def lowers_view(*names: str) -> Callable[[ViewLowering], ViewLowering]:
    def register(lowering: ViewLowering) -> ViewLowering:
        assert all(name in VIEWS for name in names), f"{names} are not all tagged as views"
        VIEW_LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def placed(layout: Layout, shape: Shape, places: Sequence[int]) -> Layout:
    """The layout's dims at `places` of `shape`. New and stretched dims have stride 0."""
    strides: list[Size] = [0] * len(shape)
    for place, size, stride in zip(places, layout.shape, layout.strides):
        strides[place] = 0 if size == 1 and shape[place] != 1 else stride
    return Layout(shape, tuple(strides), layout.offset)


def expanded(layout: Layout, shape: Shape) -> Layout:
    return placed(layout, shape, range(len(shape) - len(layout.shape), len(shape)))


@lowers_view("set")
def _set(x: Layout, shape: Shape) -> Layout:
    return x


@lowers_view("broadcast")
def _broadcast(x: Layout, shape: Shape, is_new: Sequence[bool]) -> Layout:
    return placed(x, shape, [dim for dim, new in enumerate(is_new) if not new])


@lowers_view("broadcast_in_dim")
def _broadcast_in_dim(x: Layout, shape: Shape, _: Shape, places: Sequence[int]) -> Layout:
    return placed(x, shape, places)


@lowers_view("expand")
def _expand(x: Layout, shape: Shape, _: Shape) -> Layout:
    return expanded(x, shape)


@lowers_view("reshape")
def _reshape(x: Layout, shape: Shape, _: Shape) -> Layout | Copy:
    return x.reshaped(shape) or Copy()


@lowers_view("permute")
def _permute(x: Layout, shape: Shape, dims: Sequence[int]) -> Layout:
    return Layout(shape, tuple(x.strides[dim] for dim in dims), x.offset)


@lowers_view("squeeze")
def _squeeze(x: Layout, shape: Shape, dims: Sequence[int], _: bool) -> Layout:
    return Layout(shape, tuple(stride for dim, stride in enumerate(x.strides) if dim not in dims), x.offset)


@lowers_view("select")
def _select(x: Layout, shape: Shape, index: Size, dim: int) -> Layout:
    return Layout(shape, x.strides[:dim] + x.strides[dim + 1 :], x.offset + x.strides[dim] * index)


@lowers_view("slice", "strided_slice")
def _slice(x: Layout, shape: Shape, starts: Shape, ends: Shape, steps: Shape) -> Layout:
    skips = (slice_range(*bounds)[0] for bounds in zip(x.shape, starts, ends, steps))
    start = sum((skip * stride for skip, stride in zip(skips, x.strides)), x.offset)
    return Layout(shape, tuple(stride * step for stride, step in zip(x.strides, steps)), start)


@lowers_view("stride_order")
def _stride_order(x: Layout, shape: Shape, stride_order: Sequence[int]) -> Layout | Copy:
    order = memory_order(stride_order)
    dense = Layout(shape, Layout.dense(shape, order).strides, x.offset)
    return dense if x.numel == 0 or dense.matches(x) else Copy(order)


def common_order(operands: Sequence[Layout], rank: int) -> list[int]:
    """The memory order of the operands that have most dims, or row-major if those disagree."""
    orders = {tuple(dim + rank - len(x.shape) for dim in x.moving_dims()) for x in operands}
    most = max(map(len, orders), default=0)
    leaders = [order for order in orders if len(order) == most]
    return complete_order(leaders[0] if len(leaders) == 1 else (), rank)


def reduced_order(operand: Layout, dims: Sequence[int], rank: int) -> list[int]:
    kept = [dim for dim in range(len(operand.shape)) if dim not in dims or rank == len(operand.shape)]
    return complete_order([kept.index(dim) for dim in operand.moving_dims() if dim not in dims], rank)
