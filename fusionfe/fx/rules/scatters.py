"""Ops that put values where an index says."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.fx.rules.indexing import as_vector, is_empty, merged_index, positions
from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.traced import Number, Size, example, same_shape
from fusionfe.fx.values import Operand, Value, replaced

# Choosing one element of each row passes over all of them. From this length a store of that element, which
# touches one 32-byte sector a row, moves far less.
_LONG_ROW = 256
_MASKS = (torch.bool, torch.uint8)


def _indexes_nothing(x: torch.Tensor, *args: Any, **_: Any) -> str | None:
    return is_empty(x) or next((is_empty(arg) for arg in args if isinstance(arg, torch.Tensor)), None)


def _scattered(
    x: Value, dim: int, index: Value, source: Operand, reduce: str | None, include_self: bool = True
) -> Value:
    """The three have one rank."""
    recorder, x = x.recorder, x.rounded() if x.traced is not None else x
    if isinstance(source, Value):
        values = (source.rounded() if source.traced is not None else source).to(x.dtype).handle
    else:
        values = recorder.full(index.shape, source, x.dtype).handle if reduce else recorder.scalar(source)
    if reduce:
        return x.copied("scatter_reduce", x.shape, dim, index.handle, values, reduce, include_self)
    return x.copied("scatter", x.shape, index.handle, values, dim)


def is_selection(shape: Sequence[Size], dim: int, index_shape: Sequence[Size], is_input: bool) -> bool:
    """Whether a scatter is best done element by element, where it fuses with anything."""
    if not shape or not same_shape(index_shape, replaced(shape, dim, 1)):
        return False
    return not is_input or (example(shape[dim]) or 0) < _LONG_ROW


def _selected(x: Value, dim: int, index: Value, source: Operand, accumulate: bool) -> Value:
    # Looking the index up in an iota reports one that is out of range, which no position would match.
    chosen = positions(x, dim).eq(x.recorder.iota(x.shape[dim]).take(0, index))
    if isinstance(source, Value):
        for axis, length in enumerate(index.shape):
            source = source.narrow(axis, 0, length)
    else:
        source = x.recorder.full([], source, x.traced.dtype)
    return chosen.where(x + source if accumulate else source, x)


def _scatter(
    out: Result,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce or "", reduce)
    if (
        reduce in (None, "sum")
        and include_self
        and is_selection(x.shape, dim, index.shape, x.recorder.is_input(x))
    ):
        return _selected(x, dim, index, source, accumulate=reduce is not None)
    source = as_vector(source) if isinstance(source, Value) else source
    return _scattered(as_vector(x), dim, as_vector(index), source, reduce, include_self).reshape(out.shape)


rule("aten.scatter aten.scatter_reduce.two", unless=_indexes_nothing)(_scatter)
rule("aten.scatter_add.default", unless=_indexes_nothing)(functools.partial(_scatter, reduce="sum"))


def _along(
    out: Result,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    """Whole slices of `dim`, at a vector of indices."""
    x, index = as_vector(x), as_vector(index)
    shape = replaced(x.shape, dim, index.shape[0])
    source = source.reshape(shape) if isinstance(source, Value) else source
    return _scattered(x, dim, index.broadcast(shape, [dim % x.ndim]), source, reduce, include_self).reshape(
        out.shape
    )


rule("aten.index_copy.default aten.index_reduce.default", unless=_indexes_nothing)(_along)


@rule("aten.index_add.default", unless=_indexes_nothing)
def _index_add(out: Result, x: Value, dim: int, index: Value, source: Value, alpha: Number = 1) -> Value:
    return _along(
        out, x, dim, index, source if isinstance(alpha, int) and alpha == 1 else source * alpha, "sum"
    )


@rule("aten.index_fill.int_Scalar aten.index_fill.int_Tensor", unless=_indexes_nothing)
def _index_fill(out: Result, x: Value, dim: int, index: Value, value: Operand) -> Value:
    shape = as_vector(x).shape
    if isinstance(value, Value):
        value = value.expand(replaced(shape, dim, as_vector(index).shape[0]))
    return _along(out, x, dim, (index < 0).where(index + shape[dim], index), value)


def _is_masked_fill(indices: Sequence[Any], value: Any) -> bool:
    masks = [index for index in indices if index is not None]
    return len(masks) == 1 and masks[0].dtype == torch.bool and value.ndim == 0


def _has_mask(x: torch.Tensor, indices: Sequence[Any], value: torch.Tensor, *_: Any) -> str | None:
    given = [index for index in indices if index is not None]
    if _is_masked_fill(indices, value):
        return None
    if not given or any(index.dtype in _MASKS for index in given):
        return "it indexes with a mask"
    return next(filter(None, map(is_empty, (x, *given))), None)


@rule("aten.index_put.default aten._unsafe_index_put.default", unless=_has_mask)
def _index_put(
    out: Result, x: Value, indices: Sequence[Value | None], value: Value, accumulate: bool = False
) -> Value:
    if _is_masked_fill(indices, value):
        ((first, mask),) = [(dim, index) for dim, index in enumerate(indices) if index is not None]
        mask = mask.broadcast(x.shape, range(first, first + mask.ndim))
        return mask.where(x + value if accumulate else value, x)
    flat, dims, first = merged_index(x, indices)
    others = [dim for dim in range(x.ndim) if dim not in dims]
    rest, count = [x.shape[dim] for dim in others], math.prod(flat.shape)
    moved = x.rounded().permute([*dims, *others])
    rows = moved.reshape([math.prod(moved.shape[: len(dims)]), *rest])

    # The value broadcasts to what indexing would give.
    shape = [*rest[:first], *flat.shape, *rest[first:]]
    value = (
        value.rounded().to(rows.dtype).reshape(value.shape[max(value.ndim - len(shape), 0) :]).expand(shape)
    )
    order = [*range(first, first + flat.ndim), *range(first), *range(first + flat.ndim, len(shape))]
    value, flat = value.permute(order).reshape([count, *rest]), flat.reshape([count])
    if accumulate:  # This op would wrap a negative index a second time.
        flat = (flat < 0).where(rows.shape[0], flat)
        rows = rows.copied("index_put_accumulate", rows.shape, flat.handle, value.handle)
    else:
        rows = _scattered(rows, 0, flat.broadcast(value.shape, [0]), value, None)
    return rows.reshape(moved.shape).permute([[*dims, *others].index(dim) for dim in range(x.ndim)])


def _counts_or_is_empty(
    grad: torch.Tensor, index: torch.Tensor, rows: Size, padding: Size, by_frequency: bool
) -> str | None:
    return "it scales by frequency" if by_frequency else is_empty(grad)


@rule("aten.embedding_dense_backward.default", unless=_counts_or_is_empty)
def _embedding_backward(out: Result, grad: Value, index: Value, rows: Size, padding: Size, _: bool) -> Value:
    index = index.reshape([math.prod(index.shape)])
    grad = grad.rounded().reshape([index.shape[0], out.shape[1]])
    total = out.recorder.full(out.shape, 0, grad.dtype).copied(
        "index_put_accumulate", out.shape, index.handle, grad.handle
    )
    return (
        total if isinstance(padding, int) and padding < 0 else positions(total, 0).ne(padding).where(total, 0)
    )
