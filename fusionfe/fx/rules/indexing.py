"""Ops that move elements: joins, pads, gathers, and the scatters that can be written as gathers."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.rules.views import slice_start
from fusionfe.fx.traced import Number, Size, is_dense, is_static, memory_order, same
from fusionfe.fx.values import Value, replaced


def positions(x: Value, dim: int) -> Value:
    return x.recorder.iota(x.shape[dim]).along(dim % x.ndim, x.ndim)


def repeat_each(x: Value, dim: int, times: Size) -> Value:
    """Every element `times` times in a row."""
    spread = x.unsqueeze(dim + 1)
    spread = spread.expand(replaced(spread.shape, dim + 1, times))
    return spread.reshape(replaced(x.shape, dim, x.shape[dim] * times))


@rule("aten.cat prims.cat")
def _cat(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    # ATen skips an empty vector whatever the other parts' rank.
    parts = [x for x in parts if x.ndim == len(out.shape) and not same(x.shape[dim], 0)]
    if not parts:
        return out.recorder.full(out.shape, 0, out.dtype)
    parts = [x.to(out.dtype) for x in parts]
    if len(parts) == 1:
        return parts[0]
    handle = out.recorder.ops.cat([x.handle for x in parts], dim)
    return Value(out.recorder, handle, out.shape, out.dtype)


@rule("aten.constant_pad_nd")
def _pad(out: Result, x: Value, widths: Sequence[Size], fill: Number = 0) -> Value:
    pairs = zip(widths[::2], widths[1::2])
    return x.rounded().pad(dict(zip(reversed(range(x.ndim)), pairs)), fill)


@rule("aten.flip prims.rev")
def _flip(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return x.copied("flip", x.shape, [dim % x.ndim for dim in dims]) if dims and x.ndim else x


@rule("aten.repeat")
def _repeat(out: Result, x: Value, counts: Sequence[Size]) -> Value:
    sizes = [1] * (len(counts) - x.ndim) + list(x.shape)
    tiled = [size for pair in zip(counts, sizes) for size in pair]
    return x.reshape(sizes).broadcast(tiled, range(1, len(tiled), 2)).reshape(out.shape)


@rule("aten.slice_scatter")
def _slice_scatter(
    out: Result, x: Value, part: Value, dim: int = 0, start: Size | None = None, _: Any = None, step: Size = 1
) -> Value:
    dim %= x.ndim
    if same(part.shape[dim], 0):
        return x
    if same(part.shape[dim], x.shape[dim]):
        return part
    start, span = slice_start(start, x.shape[dim]), part.shape[dim] * step
    position = positions(x, dim)
    inside = (position >= start) & (position < start + span)
    if not same(step, 1):
        part, inside = repeat_each(part, dim, step), inside & ((position - start) % step).eq(0)
    return inside.where(part.to(out.dtype).pad({dim: (start, x.shape[dim] - start - span)}), x)


@rule("aten.select_scatter")
def _select_scatter(out: Result, x: Value, part: Value, dim: int, index: Size) -> Value:
    chosen = positions(x, dim).eq(slice_start(index, x.shape[dim]))
    return chosen.where(part.to(out.dtype).unsqueeze(dim % x.ndim), x)


@rule("aten.diagonal_scatter")
def _diagonal_scatter(
    out: Result, x: Value, part: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    if same(part.shape[-1], 0):
        return x
    dim1, dim2 = dim1 % x.ndim, dim2 % x.ndim
    # The diagonal starts at 0 in one of the two dims. It lies along that one, repeated along the other.
    along, other = (dim1, dim2) if offset >= 0 else (dim2, dim1)
    line = part.to(out.dtype).pad({part.ndim - 1: (0, x.shape[along] - part.shape[-1])}).unsqueeze(part.ndim)
    order = [*(dim for dim in range(x.ndim) if dim not in (dim1, dim2)), along, other]
    chosen = (positions(x, dim2) - positions(x, dim1)).eq(offset)
    return chosen.where(line.permute([order.index(dim) for dim in range(x.ndim)]), x)


def _leaves_some(
    x: torch.Tensor, source: torch.Tensor, size: Any, strides: Any, offset: Any = None
) -> str | None:
    layout = [*x.shape, *size, *strides, x.storage_offset(), offset or 0]
    fits = is_static(layout) and not (offset or x.storage_offset()) and source.numel() == x.numel()
    if fits and is_dense(x) and is_dense(torch.empty_strided(size, strides, device="meta")):
        return None
    return "it is fused only where it replaces all of a tensor"


@rule("aten.as_strided_scatter prims.as_strided_scatter", unless=_leaves_some)
def _replace_all(out: Result, x: Value, source: Value, size: Any, strides: Any, *_: Any) -> Value:
    """The backward of a pooling to 1x1 in channels-last has this."""
    order = memory_order(x.traced)
    in_memory = source.permute(sorted(range(source.ndim), key=lambda dim: -strides[dim]))
    return in_memory.reshape([x.shape[dim] for dim in order]).permute([order.index(d) for d in range(x.ndim)])


def is_empty(x: torch.Tensor, *_: Any, **__: Any) -> str | None:
    return "it indexes an empty tensor" if any(same(size, 0) for size in x.shape) else None


def as_vector(x: Value) -> Value:
    return x if x.ndim else x.reshape([1])


@rule("aten.gather", unless=is_empty)
def _gather(out: Result, x: Value, dim: int, index: Value, **_: Any) -> Value:
    if any(same(size, 0) for size in out.shape):
        return out.recorder.full(out.shape, 0, out.dtype)
    x, index = as_vector(x), as_vector(index).to(torch.int64)
    return x.copied("gather", index.shape, index.handle, dim).reshape(out.shape)


@rule()
def gather_ahead(out: Result, x: Value, dim: int, index: Value) -> Value:
    """It is stored before its readers run, so that their kernel may overwrite x."""
    return _gather(out, x, dim, index).copied("segment_set", out.shape)


@rule("aten.index_select", unless=is_empty)
def _index_select(out: Result, x: Value, dim: int, index: Value) -> Value:
    x = as_vector(x)
    return x.take(dim % x.ndim, index).reshape(out.shape)


@rule("aten.embedding", unless=is_empty)
def _embedding(out: Result, weight: Value, index: Value, *_: Any) -> Value:
    return weight.take(0, index)


def _has_mask(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> str | None:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return "it indexes with a mask"
    return is_empty(x)


def merged_index(x: Value, indices: Sequence[Value | None]) -> tuple[Value, list[int], int]:
    """An index into the indexed dims taken as one, those dims, and where its own stand in a result."""
    given = {dim: index.to(torch.int64) for dim, index in enumerate(indices) if index is not None}
    wrapped = {dim: (index < 0).where(index + x.shape[dim], index) for dim, index in given.items()}
    dims = list(given)
    flat = wrapped[dims[0]]
    for dim in dims[1:]:
        # An index out of range must stay so when it is merged with the others.
        valid = (wrapped[dim] >= 0) & (wrapped[dim] < x.shape[dim])
        flat = valid.where(flat * x.shape[dim] + wrapped[dim], -1)
    # The index's dims take the place of adjacent dims, and otherwise come first.
    return flat, dims, dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0


@rule("aten.index.Tensor aten._unsafe_index.Tensor", unless=_has_mask)
def _index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    flat, dims, first = merged_index(x, indices)
    others = [dim for dim in range(x.ndim) if dim not in dims]
    x = x.permute([*others[:first], *dims, *others[first:]])
    merged = math.prod(x.shape[first : first + len(dims)])
    return x.reshape([*x.shape[:first], merged, *x.shape[first + len(dims) :]]).take(first, flat)
