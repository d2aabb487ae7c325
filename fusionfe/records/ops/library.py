"""Ops that run as calls into torch: matrix products, attention and any ATen op."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from fusionfe.records import attention, scaled_products
from fusionfe.records.arguments import (
    atomic_call,
    check_sizes,
    constant,
    integer,
    plain_number,
    sequence,
)
from fusionfe.records.dtypes import (
    FP4,
    TORCH_DTYPES,
    DataType,
    to_data_type,
)
from fusionfe.records.handles import ScalarLike, SizeLike, Tensor, Val
from fusionfe.records.ops.indexing import check_index
from fusionfe.records.ops.ordering import OrderingOps
from fusionfe.records.ops.views import made_dim
from fusionfe.records.program import Dim, Ref, Type
from fusionfe.records.promotion import broadcast_dims
from fusionfe.records.shapes import Shape, Shapes, check_same
from fusionfe.records.table import Tag, op
from fusionfe.torch_private import is_op_overload, mutates_arguments

AtenResult = tuple[torch.dtype, Sequence[SizeLike], Sequence[SizeLike]] | None

_ATEN_CONSTANTS = (str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_SCALE_DTYPES = {
    torch.float8_e4m3fn: (torch.float32, torch.float8_e8m0fnu),
    torch.float8_e5m2: (torch.float32, torch.float8_e8m0fnu),
    FP4: (torch.float8_e4m3fn, torch.float8_e8m0fnu),
}


def _check_one_dtype(*tensors: Tensor | None) -> None:
    dtypes = [x.dtype() for x in tensors if x is not None]
    if len({TORCH_DTYPES[dtype] for dtype in dtypes}) > 1:
        raise RuntimeError(f"the operands must have the same dtype, got {dtypes}")


def _grouped_dims(mat1: Tensor, mat2: Tensor, offsets: Tensor) -> tuple[Dim, ...]:
    check_index(offsets)
    if (mat1.ndim, mat2.ndim) not in ((2, 2), (2, 3), (3, 2)) or offsets.ndim != 1:
        raise RuntimeError("the matrices must have 2 and 2, 2 and 3, or 3 and 2 dims, and offsets one")
    groups = offsets.type.dims if mat1.ndim == mat2.ndim else ()
    return (*groups, mat1.type.dims[-2], mat2.type.dims[-1])


# Shape rules


def _matmul_shape(shapes: Shapes, left: Ref, right: Ref) -> Shape:
    a, b = shapes.of(left), shapes.of(right)
    check_same("the contracted sizes", a[-1:], b[-2:][:1])
    batch = shapes.broadcast([shapes.dims(left)[:-2], shapes.dims(right)[:-2]])
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _linear_shape(shapes: Shapes, x: Ref, weight: Ref, bias: Ref | None) -> Shape:
    check_same("the contracted sizes", shapes.of(x)[-1:], shapes.of(weight)[1:])
    if bias is not None and shapes.of(bias)[0] != 1:
        check_same("the sizes of the bias and of the weight's rows", shapes.of(bias), shapes.of(weight)[:1])
    return shapes.of(x)[:-1] + shapes.of(weight)[:1]


def _grouped_mm_shape(shapes: Shapes, left: Ref, right: Ref, offsets: Ref) -> Shape:
    a, b = shapes.of(left), shapes.of(right)
    check_same("the contracted sizes", a[-1:], b[-2:-1])
    check_same("the numbers of groups", a[:-2] + b[:-2], shapes.of(offsets))
    return (shapes.of(offsets) if len(a) == len(b) else ()) + (a[-2], b[-1])


def _scaled_shape(
    shapes: Shapes, left: Ref, right: Ref, _: Ref, __: Ref, offsets: Ref | None, *___: Any
) -> Shape:
    return (
        _matmul_shape(shapes, left, right)
        if offsets is None
        else _grouped_mm_shape(shapes, left, right, offsets)
    )


def _attention_shapes(shapes: Shapes, query: Ref, key: Ref, value: Ref, *_: Any) -> list[Shape]:
    q, k, v = shapes.of(query), shapes.of(key), shapes.of(value)
    check_same("the batch and head sizes of query and key", q[:-2] + q[-1:], k[:-2] + k[-1:])
    check_same("the leading sizes of key and value", k[:-1], v[:-1])
    return [q[:-1] + v[-1:], q[:-1], (2,), ()]


def _attention_gradient_shapes(
    shapes: Shapes, grad: Ref, query: Ref, key: Ref, value: Ref, output: Ref, *_: Any
) -> list[Shape]:
    expected = _attention_shapes(shapes, query, key, value)[0]
    for x in (grad, output):
        check_same("the sizes of the output, its gradient and the forward result", shapes.of(x), expected)
    return [shapes.of(query), shapes.of(key), shapes.of(value)]


def _declared_shapes(shapes: Shapes, overload: Any, args: Any, kwargs: Any, results: Any) -> list[Shape]:
    return [shapes.new(entry[1]) for entry in results if entry]


# References


def _grouped_mm(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    groups = [slice(start, end) for start, end in itertools.pairwise([0, *offsets.tolist()])]
    result = a.new_zeros((len(groups),) * (a.ndim == b.ndim) + (a.shape[-2], b.shape[-1]))
    for i, group in enumerate(groups):
        if b.ndim == 3:
            result[group] = a[group] @ b[i]
        elif a.ndim == 3:
            result[:, group] = a[i] @ b[:, group]
        else:
            result[i] = a[:, group] @ b[group]
    return result


def _scaled_product(*args: Any) -> torch.Tensor:
    return scaled_products.product(*args[:-1], dtype=TORCH_DTYPES[args[-1]])  # type: ignore[misc]


class LibraryOps(OrderingOps):
    @op(Tag.LIBRARY, Tag.PRODUCT, shape=_matmul_shape, reference=torch.matmul)
    def matmul(self, arg1: Tensor, arg2: Tensor) -> Tensor:
        """As `torch.matmul`, on operands of one dtype, which the result keeps."""
        operands = self._recorder.tensor(arg1), self._recorder.tensor(arg2)
        _check_one_dtype(arg1, arg2)
        a, b = arg1.type.dims, arg2.type.dims
        if not a or not b:
            raise RuntimeError(f"both operands must have at least one dim, got {len(a)} and {len(b)}")
        dims = broadcast_dims([a[:-2], b[:-2]]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())
        return self._recorder.record("matmul", operands, arg1.type.with_dims(dims).dense())

    @op(Tag.LIBRARY, Tag.PRODUCT, shape=_linear_shape, reference=torch.nn.functional.linear)
    def linear(self, arg1: Tensor, arg2: Tensor, bias: Tensor | None = None) -> Tensor:
        """As `torch.nn.functional.linear`, on operands of one dtype, which the result keeps.

        The output features may span several dims of the weight and the bias.
        """
        recorder = self._recorder
        operands = recorder.tensor(arg1), recorder.tensor(arg2), recorder.optional_tensor(bias, "bias")
        _check_one_dtype(arg1, arg2, bias)
        if arg1.ndim < 1 or arg2.ndim < 2 or (bias is not None and bias.ndim != arg2.ndim - 1):
            raise RuntimeError("the input needs at least one dim, the weight two, and the bias one fewer")
        if arg2.ndim > 2:
            *features, width = arg2.shape()
            count = functools.reduce(self.mul, features)
            weight = self.reshape(arg2, [count, width])
            flat = self.linear(arg1, weight, None if bias is None else self.reshape(bias, [count]))
            return self.reshape(flat, [*arg1.shape()[:-1], *features])
        type = arg1.type.with_dims(arg1.type.dims[:-1] + arg2.type.dims[:1]).dense()
        return recorder.record("linear", operands, type)

    @op(Tag.LIBRARY, Tag.PRODUCT, shape=_grouped_mm_shape, reference=_grouped_mm, unrecorded="scales options")
    def grouped_mm(self, mat1: Tensor, mat2: Tensor, offsets: Tensor, *scales: Any, **options: Any) -> Any:
        """One product for each group, where `offsets` holds the groups' ends.

        [m, k] x [g, k, n] splits m and [g, m, k] x [k, n] splits n, into an [m, n] result.
        [m, k] x [k, n] splits k, into [g, m, n]. The arguments of `scaled_mm` from `scale1` on may follow,
        and then it returns what that does.
        """
        if scales or options:
            return self._scaled(mat1, mat2, offsets, *scales, **options)
        operands = tuple(map(self._recorder.tensor, (mat1, mat2, offsets)))
        _check_one_dtype(mat1, mat2)
        type = mat1.type.with_dims(_grouped_dims(mat1, mat2, offsets)).dense()
        return self._recorder.record("grouped_mm", operands, type)

    @op(Tag.LIBRARY, Tag.PRODUCT, shape=_scaled_shape, reference=_scaled_product)
    def scaled_product(
        self,
        mat1: Tensor,
        mat2: Tensor,
        scale1: Tensor,
        scale2: Tensor,
        offsets: Tensor | None = None,
        dtype: DataType | torch.dtype = DataType.BFloat16,
    ) -> Tensor:
        """The call into torch behind `scaled_mm` and the scaled `grouped_mm`, which lay out its operands."""
        recorder, dtype = self._recorder, to_data_type(dtype)
        operands = (
            *map(recorder.tensor, (mat1, mat2, scale1, scale2)),
            recorder.optional_tensor(offsets, "offsets"),
        )
        _check_one_dtype(scale1, scale2)
        for x in (mat1, mat2):
            if x.type.dtype not in _SCALE_DTYPES or (x.type.dtype is FP4) != (mat1.type.dtype is FP4):
                raise RuntimeError(
                    f"the matrices must both be fp8 or both fp4, got {mat1.dtype()} and {mat2.dtype()}"
                )
            if scale1.type.dtype not in _SCALE_DTYPES[x.type.dtype]:
                raise RuntimeError(f"a matrix of {x.dtype()} cannot have scales of {scale1.dtype()}")
        if dtype not in (DataType.BFloat16, DataType.Half, DataType.Float):
            raise RuntimeError(f"the result must be BFloat16, Half or Float, got {dtype}")
        if offsets is None and (mat1.ndim, mat2.ndim) != (2, 2):
            raise RuntimeError(f"the matrices must have 2 dims, got {mat1.ndim} and {mat2.ndim}")
        dims = (
            (mat1.type.dims[0], mat2.type.dims[1]) if offsets is None else _grouped_dims(mat1, mat2, offsets)
        )
        return recorder.record("scaled_product", (*operands, dtype), Type(TORCH_DTYPES[dtype], dims).dense())

    @atomic_call
    def scaled_mm(
        self,
        mat1: Tensor,
        mat2: Tensor,
        scale1: Tensor,
        scale2: Tensor,
        alpha: Tensor | None = None,
        bias: Tensor | None = None,
        beta: Tensor | None = None,
        dtype: DataType | torch.dtype = DataType.BFloat16,
        output_block_scale_size: int = 0,
        output_block_scale_dtype: DataType = DataType.BFloat16,
        output_gamma: bool = False,
    ) -> tuple[Tensor, None, None]:
        """`alpha * (mat1 @ mat2) + beta * bias` of scaled fp8 or fp4 matrices, followed by two `None`s.

        The result has no scales of its own.
        """
        output = output_block_scale_size, output_block_scale_dtype, output_gamma
        return self._scaled(mat1, mat2, None, scale1, scale2, alpha, bias, beta, dtype, *output)

    def _scaled(
        self,
        mat1: Tensor,
        mat2: Tensor,
        offsets: Tensor | None,
        scale1: Tensor,
        scale2: Tensor,
        alpha: Tensor | None = None,
        bias: Tensor | None = None,
        beta: Tensor | None = None,
        dtype: DataType | torch.dtype = DataType.BFloat16,
        output_block_scale_size: int = 0,
        output_block_scale_dtype: DataType = DataType.BFloat16,
        output_gamma: bool = False,
    ) -> tuple[Tensor, None, None]:
        if output_block_scale_size or output_gamma:
            raise NotImplementedError("fusionfe does not scale a product's result; see nv_block_quantize")
        if beta is not None and bias is None:
            raise RuntimeError("beta scales the bias, and there is none")
        for x in (mat1, mat2):
            self._recorder.tensor(x, "a matrix")
        if mat1.ndim >= 2 and mat2.ndim >= 2:  # The contracted dim must be innermost in both.
            mat1 = self.stride_order(mat1, [])
            mat2 = self.stride_order(mat2, [*range(mat2.ndim - 1, 1, -1), 0, 1])
        if offsets is not None and any(isinstance(x, Tensor) and x.ndim for x in (alpha, beta)):
            raise NotImplementedError("fusionfe takes one alpha and one beta for all groups")
        if alpha is None and bias is None:
            return self.scaled_product(mat1, mat2, scale1, scale2, offsets, dtype), None, None
        result = self.scaled_product(mat1, mat2, scale1, scale2, offsets, DataType.Float)
        if alpha is not None:
            result = self.mul(result, alpha)
        if bias is not None:
            result = self.add(result, bias if beta is None else self.mul(bias, beta))
        return self.cast(result, dtype), None, None

    def _attention_operands(self, *tensors: Tensor) -> list[Any]:
        operands = [self._recorder.tensor(x) for x in tensors]
        _check_one_dtype(*tensors)
        if not tensors[0].type.dtype.is_floating_point:
            raise RuntimeError(f"attention needs a floating dtype, got {tensors[0].dtype()}")
        if tensors[0].ndim < 4 or any(x.ndim != tensors[0].ndim for x in tensors):
            raise RuntimeError(f"the operands need one rank of at least 4, got {[x.ndim for x in tensors]}")
        return operands

    @op(Tag.LIBRARY, Tag.PRODUCT, shape=_attention_shapes, reference=attention.forward)
    def sdpfa_fwd(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        dropout_p: ScalarLike | None = None,
        is_causal: ScalarLike | None = None,
        scale: ScalarLike | None = None,
    ) -> tuple[Tensor, ...]:
        """Attention: the output, the log-sum-exp of the scores, and the seed and offset for `sdpfa_bwd`.

        `bias` is added to the scores, and `mask` is true where a query may attend.
        """
        recorder = self._recorder
        args = self._attention_operands(query, key, value)
        args += recorder.optional_tensor(bias, "bias"), recorder.optional_tensor(mask, "mask")
        args += [recorder.optional_scalar(x, "an option") for x in (dropout_p, is_causal, scale)]
        if any(x is not None and x.ndim != query.ndim for x in (bias, mask)):
            raise RuntimeError("bias and mask must have the rank of the query")
        if mask is not None and mask.type.dtype is not torch.bool:
            raise RuntimeError(f"mask must be of DataType.Bool, got {mask.dtype()}")
        rows = query.type.dense().dims[:-1]
        types = (
            query.type.with_dims(rows + value.type.dense().dims[-1:]),
            Type(torch.float32, rows),
            Type(torch.uint64, (Dim(2),)),
            Type(torch.uint64),
        )
        return tuple(recorder.record_many("sdpfa_fwd", tuple(args), types))

    @op(Tag.LIBRARY, Tag.PRODUCT, shape=_attention_gradient_shapes, reference=attention.backward)
    def sdpfa_bwd(
        self,
        grad_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        dropout_p: ScalarLike | None,
        is_causal: ScalarLike | None,
        philox_seed: Tensor,
        philox_offset: Tensor,
        scale: ScalarLike | None,
    ) -> tuple[Tensor, ...]:
        """The gradients of query, key and value, given the results of `sdpfa_fwd`."""
        recorder = self._recorder
        args = (
            *self._attention_operands(grad_output, query, key, value, output),
            recorder.tensor(logsumexp, "logsumexp"),
            recorder.optional_scalar(dropout_p, "dropout_p"),
            recorder.optional_scalar(is_causal, "is_causal"),
            recorder.tensor(philox_seed, "philox_seed"),
            recorder.tensor(philox_offset, "philox_offset"),
            recorder.optional_scalar(scale, "scale"),
        )
        return tuple(recorder.record_many("sdpfa_bwd", args, [x.type.dense() for x in (query, key, value)]))

    @op(
        Tag.LIBRARY,
        shape=_declared_shapes,
        reference=lambda overload, args, kwargs, _: overload(*args, **dict(kwargs)),
    )
    def aten(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[AtenResult]
    ) -> list[Tensor | None]:
        """Calls an overload such as `torch.ops.aten.mm.default`, which must not change its arguments.

        Handles may appear anywhere in `args` and `kwargs`. `results` has an entry for each flattened result:
        `(dtype, shape, strides)`, or None if it is not a tensor or not wanted. Results get storage of their
        own, with those strides.
        """
        if not is_op_overload(op):
            raise TypeError(f"op must be an overload such as torch.ops.aten.mm.default, got {op!r}")
        if mutates_arguments(op):
            raise RuntimeError(f"{op} changes its arguments; use its functional form and copy_to")
        if not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, got {kwargs!r}")
        layouts = tuple(entry and self._aten_result(*entry) for entry in sequence(results, "results"))
        types = [Type(entry[0], tuple(map(made_dim, entry[1]))) for entry in layouts if entry]
        named = tuple((str(name), self._aten_argument(kwargs[name])) for name in sorted(kwargs))
        record_args = (op, self._aten_argument(sequence(args, "args")), named, layouts)
        handles = iter(self._recorder.record_many("aten", record_args, types))
        return [next(handles) if entry else None for entry in layouts]

    def _aten_result(self, dtype: torch.dtype, shape: Any, strides: Any) -> tuple[Any, ...]:
        shape, strides = self._recorder.sizes(shape, "shape"), self._recorder.sizes(strides, "strides")
        check_sizes(shape, least=0)
        if len(shape) != len(strides):
            raise RuntimeError(f"a result has {len(shape)} sizes but {len(strides)} strides")
        return TORCH_DTYPES[to_data_type(dtype)], shape, strides

    def _aten_argument(self, arg: Any) -> Any:
        if isinstance(arg, Val):
            return self._recorder.value(arg).operand
        arg = arg.tolist() if isinstance(arg, numpy.ndarray) else plain_number(arg)
        if isinstance(arg, (list, tuple, range)):
            return tuple(map(self._aten_argument, arg))
        if arg is None or isinstance(arg, _ATEN_CONSTANTS):
            return arg
        return constant(arg) if type(arg) is not int or arg >= 2**63 else integer(arg, "an argument")
