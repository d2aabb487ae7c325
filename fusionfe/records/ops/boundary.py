"""The calls that declare a definition's inputs and outputs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from fusionfe.records.arguments import check_sizes, constant, dsl_call, flag, integer, integers, sequence
from fusionfe.records.dtypes import DataType, Number, convert_number, to_data_type
from fusionfe.records.handles import Scalar, Tensor
from fusionfe.records.layout import check_stride_order, compute_tensor_descriptor, memory_order
from fusionfe.records.ops.views import check_written
from fusionfe.records.program import SCALAR_TYPES, Const, Dim, Ref, Type
from fusionfe.records.recorder import Recorder
from fusionfe.records.shapes import Shapes
from fusionfe.records.table import OpDef, Tag, op, register

_BOOLS = (bool, numpy.bool_)


def _check_update(shapes: Shapes, output: Ref, alias_input: Ref | None) -> None:
    if alias_input is not None:
        check_written(shapes, alias_input, output)


def _in_pairs(sizes: tuple[int, ...], stride_order: Sequence[int]) -> tuple[int, ...]:
    """Sizes that count single fp4 values, as sizes of the tensor that holds them."""
    inner = check_stride_order(stride_order, len(sizes)).index(0) if sizes else None
    if inner is None or (sizes[inner] != -1 and sizes[inner] % 2):
        raise RuntimeError(f"the innermost size of fp4 values must be even, got {list(sizes)}")
    return tuple(size // 2 if dim == inner else size for dim, size in enumerate(sizes))


class Boundary:
    """The part of a definition that needs only its recorder."""

    _recorder: Recorder

    @dsl_call
    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """Declares the next input, in one of two forms.

        define_tensor(shape, contiguity=False, dtype=DataType.Float, is_cpu=False, stride_order=[])
            A size of -1 is known only at run time, and a size of 1 broadcasts. `stride_order[i]` is the
            rank of dim i in memory, with 0 innermost. `contiguity` is one bool, or a flag for each dim in
            memory order, where None marks an expanded dim.

        define_tensor(sizes, strides, dtype=DataType.Float, static_sizes=False, is_cpu=False)
            Takes the layout from an example. Sizes other than 1 may change unless `static_sizes`.
        """
        second: Sequence[Any] = ()
        if len(args) > 1 and not isinstance(args[1], _BOOLS):
            second = sequence(args[1], "contiguity")
            args = (args[0], second, *args[2:])
        has_strides = bool(second) and all(x is not None and not isinstance(x, _BOOLS) for x in second)
        if has_strides or "strides" in kwargs or "static_sizes" in kwargs:
            return self._tensor_like(*args, **kwargs)
        return self._tensor(*args, **kwargs)

    @dsl_call
    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        """Declares the next input, with the dtype and layout of `tensor`."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout is not torch.strided:
            raise RuntimeError(f"{'nested' if tensor.is_nested else tensor.layout} tensors are not supported")
        sizes, static_sizes = tensor.shape, static_sizes is not False and flag(static_sizes, "static_sizes")
        args, declared = _declare_like(
            sizes, tensor.stride(), static_sizes, tensor.dtype, not sizes and tensor.is_cpu
        )
        return self._recorder.record("define_tensor", args, declared)

    def _tensor(
        self,
        shape: Sequence[int],
        contiguity: Sequence[bool | None] | bool = False,
        dtype: DataType | torch.dtype = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] | None = (),
    ) -> Tensor:
        if isinstance(contiguity, _BOOLS):
            contiguity = bool(contiguity)
        else:
            contiguity = tuple(
                [x if x is None else flag(x, "contiguity") for x in sequence(contiguity, "contiguity")]
            )
        order = () if stride_order is None else integers(stride_order, "stride_order")
        sizes = integers(shape, "shape")
        if dtype is DataType.Float4_e2m1fn:
            sizes = _in_pairs(sizes, order)
        args, type = _declare(sizes, contiguity, to_data_type(dtype), flag(is_cpu, "is_cpu"), order)
        return self._recorder.record("define_tensor", args, type)

    def _tensor_like(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType | torch.dtype = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> Tensor:
        example = integers(sizes, "sizes"), integers(strides, "strides"), flag(static_sizes, "static_sizes")
        args, type = _declare_like(*example, to_data_type(dtype), flag(is_cpu, "is_cpu"))
        return self._recorder.record("define_tensor", args, type)

    @dsl_call
    def define_scalar(
        self,
        value: Number | DataType | torch.dtype | None = None,
        dtype: DataType | torch.dtype | None = None,
    ) -> Scalar:
        """Given a number, a constant. Given only a dtype (by default Double), the next input."""
        if isinstance(value, (DataType, torch.dtype)) and dtype is None:
            value, dtype = None, value
        if value is None:
            dtype = to_data_type(DataType.Double if dtype is None else dtype)
            return self._recorder.record("define_scalar", (dtype,), SCALAR_TYPES[dtype])
        if dtype is None or dtype is DataType.Null:
            number = constant(value)
        else:
            type = SCALAR_TYPES[to_data_type(dtype)]
            number = Const(
                convert_number(value if isinstance(value, int) else constant(value).value, type.dtype), type
            )
        return self._recorder.handle(number)

    @dsl_call
    def define_vector(self, size: int) -> list[Scalar]:
        """Declares `size` Int inputs, which `execute` takes as one list."""
        if integer(size, "size") < 0:
            raise RuntimeError(f"the size of a vector must not be negative, got {size}")
        return [self.define_scalar(DataType.Int) for _ in range(size)]

    @op(Tag.BOUNDARY, shape=_check_update)
    def add_output(self, output: Tensor, alias_input: Tensor | None = None) -> None:
        """Makes `execute` return `output`, or else write it into `alias_input` after all else is read."""
        self._recorder.output(output, alias_input)


# These two take several forms. Their records have the parameters of one.
register(OpDef(name="define_tensor", method=Boundary._tensor, tags=frozenset([Tag.BOUNDARY])))
register(
    OpDef(
        name="define_scalar",
        method=Boundary.define_scalar,
        tags=frozenset([Tag.BOUNDARY]),
        unrecorded="value",
    )
)


@functools.lru_cache(maxsize=1024)
def _declare(
    shape: tuple[int, ...],
    contiguity: tuple[bool | None, ...] | bool,
    dtype: DataType,
    is_cpu: bool,
    stride_order: tuple[int, ...],
) -> tuple[tuple[Any, ...], Type]:
    """The args and the type of a define_tensor record."""
    check_sizes(shape)
    if is_cpu and shape:
        raise RuntimeError(f"only a 0-d tensor can be declared with is_cpu=True, got {len(shape)} dims")
    flags = (contiguity,) * len(shape) if isinstance(contiguity, bool) else contiguity
    if len(flags) != len(shape):
        raise RuntimeError(f"Length of contiguity argument must be {len(shape)}, got {list(flags)}")
    stride_order = check_stride_order(stride_order, len(shape))
    by_dim = {dim: None if shape[dim] == 1 else x for dim, x in zip(memory_order(stride_order), flags)}
    dims = [Dim.made(size, expanded=True) if by_dim[i] is None else Dim(size) for i, size in enumerate(shape)]
    return (shape, tuple(by_dim.values()), dtype, is_cpu, stride_order), SCALAR_TYPES[dtype].with_dims(dims)


@functools.lru_cache(maxsize=1024)
def _declare_like(
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    static_sizes: bool,
    dtype: DataType | torch.dtype,
    is_cpu: bool,
) -> tuple[tuple[Any, ...], Type]:
    check_sizes(sizes, least=0)
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = tuple(size if static_sizes or size == 1 else -1 for size in sizes)
    return _declare(shape, tuple(contiguity), to_data_type(dtype), is_cpu, tuple(stride_order))
