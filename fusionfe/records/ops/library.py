"""Ops that run as calls into torch: scans, sorting, scatters, matrix products, attention and any ATen op."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from fusionfe.records.arguments import (
    atomic_call,
    check_sizes,
    constant,
    flag,
    integer,
    plain_number,
    sequence,
    wrap_dim,
)
from fusionfe.records.dtypes import TORCH_DTYPES, to_data_type
from fusionfe.records.handles import ScalarLike, SizeLike, Tensor, Val, Value
from fusionfe.records.ops.indexing import check_index
from fusionfe.records.ops.reductions import check_ordered
from fusionfe.records.ops.views import ViewOps, made_dim
from fusionfe.records.program import Dim, Type
from fusionfe.records.promotion import broadcast_dims
from fusionfe.torch_private import is_op_overload, mutates_arguments

AtenResult = tuple[torch.dtype, Sequence[SizeLike], Sequence[SizeLike]] | None

_ATEN_CONSTANTS = (str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def _check_one_dtype(*tensors: Tensor | None) -> None:
    dtypes = [x.dtype() for x in tensors if x is not None]
    if len({TORCH_DTYPES[dtype] for dtype in dtypes}) > 1:
        raise RuntimeError(f"the operands must have the same dtype, got {dtypes}")


class LibraryOps(ViewOps):
    def _scan(self, op: str, arg: Tensor, dim: int, init: ScalarLike | None) -> Tensor:
        x = self._recorder.tensor(arg)
        if op in ("cummax", "cummin"):
            check_ordered(arg)
        args = (x, wrap_dim(dim, arg.ndim), self._recorder.optional_scalar(init, "init"))
        return self._recorder.record(op, args, arg.type.dense())

    @atomic_call
    def cumsum(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Running sums along `dim`, from `init`, in the dtype of `arg`."""
        return self._scan("cumsum", arg, dim, init)

    @atomic_call
    def cumprod(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Running products along `dim`, from `init`, in the dtype of `arg`."""
        return self._scan("cumprod", arg, dim, init)

    @atomic_call
    def cummax(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Running maxima along `dim`, from `init`."""
        return self._scan("cummax", arg, dim, init)

    @atomic_call
    def cummin(self, arg: Tensor, dim: int, init: ScalarLike | None = None) -> Tensor:
        """Running minima along `dim`, from `init`."""
        return self._scan("cummin", arg, dim, init)

    @atomic_call
    def argsort(self, arg: Tensor, dim: int, descending: bool = False, stable: bool = False) -> Tensor:
        """The indices that sort `dim`."""
        x, dim = self._recorder.tensor(arg), wrap_dim(dim, arg.ndim or 1)
        check_ordered(arg)
        args = (x, dim, flag(descending, "descending"), flag(stable, "stable"))
        return self._recorder.record("argsort", args, Type(torch.int64, arg.type.dims).dense())

    @atomic_call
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

    @atomic_call
    def scatter(self, arg: Tensor, index: Tensor, src: Value, dim: int) -> Tensor:
        """As `torch.scatter`: a copy of `arg` with `src`, a tensor or a scalar, written at `index`."""
        operands = self._recorder.tensor(arg), self._recorder.tensor(index, "index")
        source, dim = self._recorder.value(src), wrap_dim(dim, arg.ndim)
        check_index(index)
        if index.ndim != arg.ndim or (isinstance(source, Tensor) and source.ndim != arg.ndim):
            raise RuntimeError("the input, index and src must have one rank")
        return self._recorder.record("scatter", (*operands, source.operand, dim), arg.type.dense())

    @atomic_call
    def index_put_accumulate(self, acc: Tensor, index: Tensor, value: Tensor) -> Tensor:
        """A copy of `acc` with the rows of `value` added to its rows at a 1-d `index`."""
        operands = tuple(map(self._recorder.tensor, (acc, index, value)))
        check_index(index)
        if index.ndim != 1 or not acc.ndim or value.ndim != acc.ndim:
            raise RuntimeError("index must have one dim, and acc and value one rank of at least 1")
        return self._recorder.record("index_put_accumulate", operands, acc.type.dense())

    @atomic_call
    def matmul(self, arg1: Tensor, arg2: Tensor) -> Tensor:
        """As `torch.matmul`, on operands of one dtype, which the result keeps."""
        operands = self._recorder.tensor(arg1), self._recorder.tensor(arg2)
        _check_one_dtype(arg1, arg2)
        a, b = arg1.type.dims, arg2.type.dims
        if not a or not b:
            raise RuntimeError(f"both operands must have at least one dim, got {len(a)} and {len(b)}")
        dims = broadcast_dims([a[:-2], b[:-2]]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())
        return self._recorder.record("matmul", operands, arg1.type.with_dims(dims).dense())

    @atomic_call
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
            flat = self.linear(arg1, self.reshape(arg2, [count, width]), bias and self.reshape(bias, [count]))
            return self.reshape(flat, [*arg1.shape()[:-1], *features])
        type = arg1.type.with_dims(arg1.type.dims[:-1] + arg2.type.dims[:1]).dense()
        return recorder.record("linear", operands, type)

    @atomic_call
    def grouped_mm(self, mat1: Tensor, mat2: Tensor, offsets: Tensor, *scales: Any, **options: Any) -> Tensor:
        """One product for each group, where `offsets` holds the groups' ends.

        [m, k] x [g, k, n] splits m and [g, m, k] x [k, n] splits n, into an [m, n] result.
        [m, k] x [k, n] splits k, into [g, m, n].
        """
        if scales or options:
            raise NotImplementedError("fusionfe does not support the scaled form of grouped_mm")
        operands = tuple(map(self._recorder.tensor, (mat1, mat2, offsets)))
        _check_one_dtype(mat1, mat2)
        check_index(offsets)
        if (mat1.ndim, mat2.ndim) not in ((2, 2), (2, 3), (3, 2)) or offsets.ndim != 1:
            raise RuntimeError("the matrices must have 2 and 2, 2 and 3, or 3 and 2 dims, and offsets one")
        groups = offsets.type.dims if mat1.ndim == mat2.ndim else ()
        type = mat1.type.with_dims((*groups, mat1.type.dims[-2], mat2.type.dims[-1])).dense()
        return self._recorder.record("grouped_mm", operands, type)

    def _attention_operands(self, *tensors: Tensor) -> list[Any]:
        operands = [self._recorder.tensor(x) for x in tensors]
        _check_one_dtype(*tensors)
        if not tensors[0].type.dtype.is_floating_point:
            raise RuntimeError(f"attention needs a floating dtype, got {tensors[0].dtype()}")
        if tensors[0].ndim < 4 or any(x.ndim != tensors[0].ndim for x in tensors):
            raise RuntimeError(f"the operands need one rank of at least 4, got {[x.ndim for x in tensors]}")
        return operands

    @atomic_call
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

    @atomic_call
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

    @atomic_call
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
