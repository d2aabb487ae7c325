"""Reductions. Each record's args start with the tensor and its sorted dims, which are never empty."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionfe.records.arguments import Method, flag, integer, integers, plain_number, wrap_dims
from fusionfe.records.dtypes import (
    Category,
    DataType,
    category,
    compute_dtype,
    convert_tensor,
    for_accumulating,
    real_dtype,
    to_data_type,
)
from fusionfe.records.handles import Tensor
from fusionfe.records.ops.views import ViewOps
from fusionfe.records.program import ONE, Type
from fusionfe.records.reduction_kinds import (
    ARGMAX,
    ARGMIN,
    MAX,
    MIN,
    PROD,
    REDUCTION_KINDS,
    SUM,
    WELFORD,
    ReductionKind,
)
from fusionfe.records.shapes import Shape, Shapes, show
from fusionfe.records.table import OpContext, Tag, named, op

Dims = Sequence[int] | int | None


def check_ordered(x: Tensor) -> None:
    if x.type.dtype.is_complex or x.type.dtype is torch.uint64:
        raise RuntimeError(f"values of {x.dtype()} cannot be ordered")


def either_dims(dims: Any, dim: int | None) -> Any:
    if dims is not None and dim is not None:
        raise TypeError("give either dims or dim")
    return dim if dims is None else dims


def _correction(correction: int) -> int:
    if integer(correction, "correction") < 0:
        raise RuntimeError(f"correction must be non-negative, got {correction}")
    return int(correction)


@functools.lru_cache(maxsize=1024)
def _reduced(type: Type, dims: tuple[int, ...], keepdim: bool) -> tuple[tuple[int, ...], Type]:
    reduced = tuple(sorted(wrap_dims(dims, type.rank)))
    if keepdim:
        kept = [ONE if i in reduced else dim for i, dim in enumerate(type.dims)]
    else:
        kept = [dim for i, dim in enumerate(type.dims) if i not in reduced]
    return reduced, Type(type.dtype, tuple(kept), True, False, not kept)


@functools.lru_cache(maxsize=1024)
def _welford_types(type: Type) -> tuple[Type, Type]:
    """Of a variance and of a mean."""
    dtype = type.dtype if category(type.dtype) >= Category.FLOATING else torch.float64
    return type._replace(dtype=real_dtype(dtype)), type._replace(dtype=dtype)


def reduction(
    kind: ReductionKind, of_rows: Callable[..., Any], unrecorded: str = ""
) -> Callable[[Method], Method]:
    """Makes a method the entry of a reduction. All have one shape rule.

    `of_rows` is the reference. It takes the context, a tensor whose last dim has the reduced elements, and
    the args after `dims`.
    """

    def reference(out: OpContext, x: torch.Tensor, dims: Sequence[int], *options: Any) -> list[torch.Tensor]:
        results = of_rows(
            out, x.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims)), *options
        )
        return [y.reshape(out.shape) for y in ([results] if isinstance(results, torch.Tensor) else results)]

    def decorate(method: Method) -> Method:
        def shape(shapes: Shapes, *args: Any) -> Shape:
            given = named(method.__name__, args)
            sizes, dims, keepdim = shapes.of(given["arg"]), given["dims"], given.get("keepdim")
            if "index" in kind.fields and any(sizes[dim] == 0 for dim in dims):
                raise RuntimeError(f"there is no element to choose in dims {list(dims)} of {show(sizes)}")
            return tuple(1 if i in dims else size for i, size in enumerate(sizes) if keepdim or i not in dims)

        return op(Tag.REDUCTION, kind=kind, shape=shape, reference=reference, unrecorded=unrecorded)(method)

    return decorate


def _accumulated(accumulate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda out, rows, *_: accumulate(for_accumulating(convert_tensor(rows, out.dtype)), -1)


def _selected(kind: ReductionKind, select: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def of_rows(out: OpContext, rows: torch.Tensor, keepdim: bool) -> torch.Tensor:
        rows = for_accumulating(rows)
        return (
            select(rows, -1) if rows.shape[-1] else rows.new_full(rows.shape[:-1], kind.identity(out.dtype))
        )

    return of_rows


def _welford(out: OpContext, rows: torch.Tensor) -> list[torch.Tensor]:
    rows = convert_tensor(rows, torch.complex128 if rows.is_complex() else torch.float64)
    mean = rows.mean(-1)
    squares = (rows - mean[..., None]).abs().square().sum(-1)
    return [mean, squares, torch.full_like(squares, rows.shape[-1], dtype=torch.int64)]


def _var_mean(out: OpContext, rows: torch.Tensor, correction: int, keepdim: bool) -> list[torch.Tensor]:
    mean, squares, _ = _welford(out, rows)
    return [squares / max(rows.shape[-1] - correction, 0), mean]


class ReductionOps(ViewOps):
    def _reduction(self, arg: Tensor, dims: Dims, keepdim: bool) -> tuple[tuple[Any, ...], bool, Type]:
        """The args that name the operand and its dims, `keepdim`, and the result's type in arg's dtype."""
        self._recorder.tensor(arg)
        keepdim = flag(keepdim, "keepdim")
        if not isinstance(dims, (list, tuple)):
            one = plain_number(dims)
            dims = range(arg.ndim) if dims is None else [one] if isinstance(one, int) else dims
        dims = integers(dims, "dims")
        if not dims:
            raise RuntimeError("No reduction axis specified")
        if not arg.type.dims:  # As in nvFuser, any dims will do.
            arg, dims, keepdim = self.broadcast(arg, [True]), (0,), False
        reduced, type = _reduced(arg.type, dims, keepdim)
        return (arg.operand, reduced), keepdim, type

    def _accumulate(self, name: str, arg: Tensor, dims: Any, keepdim: bool, dtype: Any) -> Tensor:
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        args, keepdim, type = self._reduction(arg, dims, keepdim)
        if dtype is not DataType.Null and dtype is not None:
            dtype = to_data_type(dtype)
            type = type.with_data_type(dtype)._replace(is_reduced=type.is_reduced)
        else:
            dtype = DataType.Null
            if category(type.dtype) < Category.FLOATING:
                type = type._replace(dtype=torch.int64)
        return self._recorder.record(name, (*args, keepdim, dtype), type)

    @reduction(SUM, _accumulated(torch.sum), unrecorded="dim")
    def sum(
        self,
        arg: Tensor,
        dims: Dims | DataType = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> Tensor:
        """The sum over `dims`, or over all. `arg` is first cast to `dtype`; Bool and integers to Int."""
        return self._accumulate("sum", arg, either_dims(dims, dim), keepdim, dtype)

    @reduction(PROD, _accumulated(torch.prod), unrecorded="dim")
    def prod(
        self,
        arg: Tensor,
        dims: Dims | DataType = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> Tensor:
        """The product over `dims`, or over all. `arg` is first cast to `dtype`; Bool and integers to Int."""
        return self._accumulate("prod", arg, either_dims(dims, dim), keepdim, dtype)

    def _extreme(self, name: str, arg: Tensor, dims: Any, keepdim: bool, dtype: DataType) -> Tensor:
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        if dtype is not DataType.Null:
            raise RuntimeError(f"a dtype other than DataType.Null is not supported, got {dtype}")
        args, keepdim, type = self._reduction(arg, dims, keepdim)
        check_ordered(arg)
        if "index" in REDUCTION_KINDS[name].fields:
            type = type._replace(dtype=torch.int64)
        return self._recorder.record(name, (*args, keepdim), type)

    @reduction(MAX, _selected(MAX, torch.amax), unrecorded="dtype dim")
    def max(
        self,
        arg: Tensor,
        dims: Dims | DataType = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> Tensor:
        """The greatest value over `dims`, or over all. NaN propagates; of no values it is the least one."""
        return self._extreme("max", arg, either_dims(dims, dim), keepdim, dtype)

    @reduction(MIN, _selected(MIN, torch.amin), unrecorded="dtype dim")
    def min(
        self,
        arg: Tensor,
        dims: Dims | DataType = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> Tensor:
        """The least value over `dims`, or over all. NaN propagates; of no values it is the greatest one."""
        return self._extreme("min", arg, either_dims(dims, dim), keepdim, dtype)

    @reduction(ARGMAX, _selected(ARGMAX, torch.argmax))
    def argmax(self, arg: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        """The row-major index within `dims` of the first NaN, or else of the first greatest value."""
        return self._extreme("argmax", arg, dims, keepdim, DataType.Null)

    @reduction(ARGMIN, _selected(ARGMIN, torch.argmin))
    def argmin(self, arg: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        """The row-major index within `dims` of the first NaN, or else of the first least value."""
        return self._extreme("argmin", arg, dims, keepdim, DataType.Null)

    @reduction(WELFORD, lambda *args: _var_mean(*args)[0])
    def var(self, arg: Tensor, dims: Dims, correction: int = 1, keepdim: bool = False) -> Tensor:
        """The sum of squared deviations over max(N - correction, 0). At least Float; Double for integers."""
        args, keepdim, type = self._reduction(arg, dims, keepdim)
        type = type._replace(dtype=compute_dtype(_welford_types(type)[0].dtype))
        return self._recorder.record("var", (*args, _correction(correction), keepdim), type)

    @reduction(WELFORD, _var_mean)
    def var_mean(
        self, arg: Tensor, dims: Dims, correction: int = 1, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The variance and the mean, in the dtype of `arg`, or Double for integers."""
        args, keepdim, type = self._reduction(arg, dims, keepdim)
        args = (*args, _correction(correction), keepdim)
        var, mean = self._recorder.record_many("var_mean", args, _welford_types(type))
        return var, mean

    @reduction(WELFORD, _welford)
    def welford(self, arg: Tensor, dims: Dims) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the sum of squared deviations from it, and the count."""
        args, _, type = self._reduction(arg, dims, False)
        types = (*reversed(_welford_types(type)), type._replace(dtype=torch.int64, is_index=True))
        mean, squares, count = self._recorder.record_many("welford", args, types)
        return mean, squares, count
