"""Ops whose result shares its operand's storage."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.traced import Size, is_dense, is_static, memory_order, shape_of
from fusionfe.fx.values import Value, replaced

# Views that are known by their strides alone; see `restrided`.
BY_STRIDES = {"aten.as_strided", "aten.diagonal", "aten.unfold"}
_REINTERPRETING = "aten.view.dtype aten.view_as_real.default aten.view_as_complex.default aten._conj.default"


@rule(
    """aten.view.default aten._unsafe_view aten._reshape_alias aten.squeeze aten.alias aten.detach
    aten.lift_fresh prims.collapse_view prims.split_dim prims.squeeze prims.view_of""",
    is_view=True,
)
def _view(out: Result, x: Value, *_: Any) -> Value:
    return x.reshape(out.shape)


@rule("prims.reshape prims.collapse")
def _reshaped_copy(out: Result, x: Value, *_: Any) -> Value:
    return x.reshape(out.shape)


@rule("aten.unsqueeze", is_view=True)
def _unsqueeze(out: Result, x: Value, dim: int) -> Value:
    return x.unsqueeze(dim % (x.ndim + 1))


@rule("aten.permute prims.transpose", is_view=True)
def _permute(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([dim % x.ndim for dim in dims])


@rule("aten.transpose.int", is_view=True)
def _transpose(out: Result, x: Value, a: int, b: int) -> Value:
    return x.permute(replaced(replaced(range(x.ndim), a, b % x.ndim), b, a % x.ndim)) if x.ndim else x


@rule("aten.t", is_view=True)
def _t(out: Result, x: Value) -> Value:
    return x.permute(range(x.ndim)[::-1])


@rule("aten.expand", is_view=True)
def _expand(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return x.expand(out.shape)


@rule("prims.broadcast_in_dim", is_view=True)
def _broadcast_in_dim(out: Result, x: Value, _: Any, dims: Sequence[int]) -> Value:
    return x.broadcast(out.shape, dims)


def reinterprets(node: Node) -> bool:
    """Whether it is a view that gives the same bits other values."""
    return str(node.target) in _REINTERPRETING.split()


@rule("aten.view.dtype", is_view=True)
def _view_as_dtype(out: Result, x: Value, *_: Any) -> Value:
    return x.rounded().bitcast(out.dtype, out.shape)


@rule("aten.view_as_real.default", is_view=True)
def _view_as_real(out: Result, x: Value) -> Value:
    return x.unsqueeze(x.ndim).bitcast(out.dtype, out.shape)


@rule("aten.view_as_complex.default", is_view=True)
def _view_as_complex(out: Result, x: Value) -> Value:
    return x.bitcast(out.dtype, [*out.shape, 1]).reshape(out.shape)


@rule("aten._conj.default", is_view=True)
def _conj(out: Result, x: Value) -> Value:
    """As in torch it changes nothing. An op that reads such a view conjugates what it has read."""
    return x


def slice_start(start: Size | None, size: Size) -> Size:
    if start is None:
        return 0
    return torch.sym_max(start + size, 0) if start < 0 else start


@rule("aten.slice.Tensor", is_view=True)
def _slice(
    out: Result, x: Value, dim: int = 0, start: Size | None = None, _: Any = None, step: Size = 1
) -> Value:
    return x.narrow(dim, slice_start(start, x.shape[dim]), out.shape[dim], step)


@rule("aten.select.int", is_view=True)
def _select(out: Result, x: Value, dim: int, index: Size) -> Value:
    return x.narrow(dim, slice_start(index, x.shape[dim]), 1).reshape(out.shape)


@rule("aten.split.Tensor aten.split_with_sizes aten.unsafe_split aten.unsafe_split_with_sizes", is_view=True)
def _split(out: Result, x: Value, _: Any, dim: int = 0) -> list[Value]:
    lengths = [shape_of(part)[dim] for part in out.traced]
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(dim, start, length) for start, length in zip(starts, lengths)]


def lies_within(base: torch.Tensor, view: torch.Tensor) -> bool:
    """Whether `restrided` can find the view's elements among those of the base."""
    layout = [*base.shape, *view.shape, *view.stride(), view.storage_offset(), base.storage_offset()]
    if not is_static(layout) or not is_dense(base) or view.numel() == 0:
        return False
    first = view.storage_offset() - base.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride()))
    return first >= 0 and last < base.numel()


def restrided(base: Value, view: torch.Tensor) -> Value:
    """The elements that `view`, a fake tensor on the storage of `base.traced`, selects."""
    total = int(base.traced.numel())
    flat = base.permute(memory_order(base.traced)).reshape([total])
    shape, strides = [int(size) for size in view.shape], [int(stride) for stride in view.stride()]
    offset = int(view.storage_offset() - base.traced.storage_offset())
    moving = [dim for dim in memory_order(view) if shape[dim] > 1 and strides[dim] > 0]

    # Where each stride divides the one outside it, the view is a slice of the memory cut at those strides.
    steps = [total, *(strides[dim] for dim in moving), 1]
    extents = [outer // inner for outer, inner in itertools.pairwise(steps)]
    starts = [offset % outer // inner for outer, inner in itertools.pairwise(steps)]
    lengths = [*(shape[dim] for dim in moving), 1]
    if math.prod(extents) == total and all(s + n <= e for s, n, e in zip(starts, lengths, extents)):
        part = flat.reshape(extents)
        for axis, (start, length) in enumerate(zip(starts, lengths)):
            part = part.narrow(axis, start, length)
        part = part.reshape(lengths[:-1]).permute([moving.index(dim) for dim in sorted(moving)])
        return part.broadcast(shape, sorted(moving))

    index = base.recorder.full([], offset, torch.int64)
    for dim in moving:
        index = index + base.recorder.iota(shape[dim]).along(dim, len(shape)) * strides[dim]
    return flat.take(0, index).expand(shape)
