"""Scans, sorting and scatters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionfe.records.arguments import (
    Method,
    check_sizes,
    flag,
    sequence,
    wrap_dim,
)
from fusionfe.records.combining import check_combine, record_combine, scanned
from fusionfe.records.dtypes import (
    Number,
    convert_number,
    convert_tensor,
    for_accumulating,
)
from fusionfe.records.elementwise import ELEMENTWISE
from fusionfe.records.handles import ScalarLike, SizeLike, Tensor, ValLike
from fusionfe.records.ops.indexing import check_index, check_within
from fusionfe.records.ops.reductions import check_ordered
from fusionfe.records.ops.views import ViewOps, made_dim
from fusionfe.records.program import Operand, Program, Ref, SizeEntry, Type
from fusionfe.records.reduction_kinds import MAX, MIN, PROD, SUM, ReductionKind
from fusionfe.records.shapes import Shape, Shapes, check_same, like_operand, replace_dim
from fusionfe.records.table import OPS, Tag, op

SCATTER_KINDS = {"sum": SUM, "prod": PROD, "mean": SUM, "amax": MAX, "amin": MIN}


# Shape rules


def _topk_shape(shapes: Shapes, x: Ref, k: SizeEntry, dim: int, *_: Any) -> Shape:
    count, size = shapes.value(k), shapes.of(x)[dim]
    if count < 0 or count > size:
        raise RuntimeError(f"k must be between 0 and the size {int(size)}, got {int(count)}")
    return replace_dim(shapes.of(x), dim, count)


def _scatter_shape(shapes: Shapes, x: Ref, index: Ref, source: Operand, dim: int) -> Shape:
    check_within(shapes.of(index), shapes.of(x), dim)
    check_within(shapes.of(index), shapes.of(source), None)
    return shapes.of(x)


def _index_put_shape(shapes: Shapes, x: Ref, index: Ref, value: Ref) -> Shape:
    check_same("the sizes of value and of the rows", shapes.of(value), shapes.of(index) + shapes.of(x)[1:])
    return shapes.of(x)


def _common_shape(shapes: Shapes, _: Program, operands: Sequence[Ref], *__: Any) -> Shape:
    for x in operands[1:]:
        check_same("the sizes of the operands", shapes.of(x), shapes.of(operands[0]))
    return shapes.of(operands[0])


# References


def _for_aten(x: torch.Tensor) -> torch.Tensor:
    """It lacks sorts and scatters of bools and 8-bit floats on some devices."""
    if x.dtype is torch.bool:
        return x.to(torch.uint8)
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x


def _sort(x: torch.Tensor, dim: int, descending: bool, stable: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = torch.sort(_for_aten(x), dim=dim, descending=descending, stable=stable)
    return values.to(x.dtype), indices


def _topk(
    x: torch.Tensor, k: int, dim: int, largest: bool, is_sorted: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = torch.topk(_for_aten(x), k, dim, largest, is_sorted)
    return values.to(x.dtype), indices


def _scatter(x: torch.Tensor, index: torch.Tensor, source: torch.Tensor | Number, dim: int) -> torch.Tensor:
    if isinstance(source, torch.Tensor):
        values = _for_aten(convert_tensor(source, x.dtype))
        return torch.scatter(_for_aten(x), dim, index.long(), values).to(x.dtype)
    return torch.scatter(_for_aten(x), dim, index.long(), convert_number(source, x.dtype)).to(x.dtype)


def _index_put_accumulate(x: torch.Tensor, index: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    wide, values = for_accumulating(x), for_accumulating(convert_tensor(value, x.dtype))
    return convert_tensor(torch.index_put(wide, (index.long(),), values, accumulate=True), x.dtype)


def _scatter_reduce(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, reduce: str, include_self: bool
) -> torch.Tensor:
    wide, values = for_accumulating(x), for_accumulating(convert_tensor(source, x.dtype))
    return convert_tensor(
        wide.scatter_reduce(dim, index.long(), values, reduce, include_self=include_self), x.dtype
    )


def _scan(kind: ReductionKind, scan: Callable[..., torch.Tensor]) -> Callable[[Method], Method]:
    def reference(x: torch.Tensor, dim: int, init: Number | None) -> torch.Tensor:
        result = scan(for_accumulating(x), dim)
        if init is not None:
            assert kind.combine is not None
            start = result.new_full((), convert_number(init, x.dtype))
            result = ELEMENTWISE[kind.combine].reference(result, start)
        return convert_tensor(result, x.dtype)

    return op(Tag.LIBRARY, Tag.SCAN, kind=kind, shape=like_operand, reference=reference)


class OrderingOps(ViewOps):
    def _record_scan(self, name: str, arg: Tensor, dim: int, init: ScalarLike | None) -> Tensor:
        x = self._recorder.tensor(arg)
        if (kind := OPS[name].kind) and kind.selects:
            check_ordered(arg)
        args = (x, wrap_dim(dim, arg.ndim), self._recorder.optional_scalar(init, "init"))
        return self._recorder.record(name, args, arg.type.dense())

    @_scan(SUM, torch.cumsum)
    def cumsum(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Running sums along `dim`, from `init`, in the dtype of `arg`."""
        return self._record_scan("cumsum", arg, dim, init)

    @_scan(PROD, torch.cumprod)
    def cumprod(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Running products along `dim`, from `init`, in the dtype of `arg`."""
        return self._record_scan("cumprod", arg, dim, init)

    @_scan(MAX, lambda x, dim: torch.cummax(x, dim).values)
    def cummax(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Running maxima along `dim`, from `init`."""
        return self._record_scan("cummax", arg, dim, init)

    @_scan(MIN, lambda x, dim: torch.cummin(x, dim).values)
    def cummin(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Running minima along `dim`, from `init`."""
        return self._record_scan("cummin", arg, dim, init)

    @op(Tag.LIBRARY, shape=_common_shape, reference=scanned)
    def associative_scan(
        self,
        combine: Callable[[Any, Any], Any],
        operands: Tensor | Sequence[Tensor],
        dim: int,
        reverse: bool = False,
    ) -> Any:
        """Running combinations along `dim`, of one tensor or of a tuple of tensors of one shape.

        `combine(earlier, later)` takes two such elements and gives one, with element-wise ops. It must be
        associative. 16-bit operands reach it as float32. With `reverse`, the scan starts at the end.
        """
        is_single = isinstance(operands, Tensor)
        tensors = [operands] if isinstance(operands, Tensor) else sequence(operands, "operands")
        refs = tuple(self._recorder.tensor(x, "each operand") for x in tensors)
        if len({x.ndim for x in tensors}) != 1:
            raise RuntimeError("the operands must be one or more tensors of one rank")
        dim, dtypes = wrap_dim(dim, tensors[0].ndim), [x.type.dtype for x in tensors]
        if isinstance(combine, Program):
            check_combine(program := combine, dtypes)
        elif not callable(combine):
            raise TypeError(f"combine must be a function, got {type(combine).__name__}")
        elif is_single:
            program = record_combine(self._recorder, lambda a, b: [combine(a[0], b[0])], dtypes)
        else:
            program = record_combine(
                self._recorder,
                lambda a, b: sequence(combine(tuple(a), tuple(b)), "the result of combine"),
                dtypes,
            )
        args = program, refs, dim, flag(reverse, "reverse")
        results = self._recorder.record_many("associative_scan", args, [x.type.dense() for x in tensors])
        return results[0] if is_single else tuple(results)

    @op(Tag.LIBRARY, shape=like_operand, reference=_sort)
    def sort(
        self, arg: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The sorted values of `dim`, and their indices. NaN counts as greatest."""
        x, dim = self._recorder.tensor(arg), wrap_dim(dim, arg.ndim or 1)
        check_ordered(arg)
        args = (x, dim, flag(descending, "descending"), flag(stable, "stable"))
        types = arg.type.dense(), Type(torch.int64, arg.type.dims).dense()
        values, indices = self._recorder.record_many("sort", args, types)
        return values, indices

    @op(Tag.LIBRARY, shape=like_operand, reference=lambda *args: _sort(*args)[1])
    def argsort(self, arg: Tensor, dim: int, descending: bool = False, stable: bool = False) -> Tensor:
        """The indices that sort `dim`."""
        x, dim = self._recorder.tensor(arg), wrap_dim(dim, arg.ndim or 1)
        check_ordered(arg)
        args = (x, dim, flag(descending, "descending"), flag(stable, "stable"))
        return self._recorder.record("argsort", args, Type(torch.int64, arg.type.dims).dense())

    @op(Tag.LIBRARY, shape=_topk_shape, reference=_topk)
    def topk(
        self, arg: Tensor, k: SizeLike, dim: int = -1, largest: bool = True, sorted: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The `k` greatest or least values of `dim`, and their indices."""
        x, dim = self._recorder.tensor(arg), wrap_dim(dim, arg.ndim)
        check_ordered(arg)
        count = self._recorder.size_entry(k, "k")
        check_sizes([count], least=0)
        dims = list(arg.type.dense().dims)
        dims[dim] = made_dim(count)
        args = (x, count, dim, flag(largest, "largest"), flag(sorted, "sorted"))
        types = arg.type.with_dims(dims), Type(torch.int64, tuple(dims))
        values, indices = self._recorder.record_many("topk", args, types)
        return values, indices

    @op(Tag.LIBRARY, Tag.SCATTER, shape=_scatter_shape, reference=_scatter)
    def scatter(self, arg: Tensor, index: Tensor, src: ValLike, dim: int) -> Tensor:
        """As `torch.scatter`: a copy of `arg` with `src`, a tensor or a scalar, written at `index`."""
        operands = self._recorder.tensor(arg), self._recorder.tensor(index, "index")
        source, dim = self._recorder.value(src), wrap_dim(dim, arg.ndim)
        check_index(index)
        if index.ndim != arg.ndim or (isinstance(source, Tensor) and source.ndim != arg.ndim):
            raise RuntimeError("the input, index and src must have one rank")
        return self._recorder.record("scatter", (*operands, source.operand, dim), arg.type.dense())

    @op(
        Tag.LIBRARY,
        Tag.SCATTER,
        shape=lambda shapes, x, dim, index, source, *_: _scatter_shape(shapes, x, index, source, dim),
        reference=_scatter_reduce,
    )
    def scatter_reduce(
        self, arg: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
    ) -> Tensor:
        """As `torch.scatter_reduce`, where `reduce` is "sum", "prod", "mean", "amax" or "amin"."""
        x, places, source = map(self._recorder.tensor, (arg, index, src))
        check_index(index)
        if not arg.ndim or index.ndim != arg.ndim or src.ndim != arg.ndim:
            raise RuntimeError("the input, index and src must have one rank of at least 1")
        if reduce not in SCATTER_KINDS:
            raise RuntimeError(f"reduce must be one of {', '.join(SCATTER_KINDS)}, got {reduce!r}")
        if SCATTER_KINDS[reduce].selects:
            check_ordered(arg)
        args = x, wrap_dim(dim, arg.ndim), places, source, str(reduce), flag(include_self, "include_self")
        return self._recorder.record("scatter_reduce", args, arg.type.dense())

    @op(Tag.LIBRARY, Tag.SCATTER, shape=_index_put_shape, reference=_index_put_accumulate)
    def index_put_accumulate(self, acc: Tensor, index: Tensor, value: Tensor) -> Tensor:
        """A copy of `acc` with the rows of `value` added to its rows at a 1-d `index`."""
        operands = tuple(map(self._recorder.tensor, (acc, index, value)))
        check_index(index)
        if index.ndim != 1 or not acc.ndim or value.ndim != acc.ndim:
            raise RuntimeError("index must have one dim, and acc and value one rank of at least 1")
        return self._recorder.record("index_put_accumulate", operands, acc.type.dense())
