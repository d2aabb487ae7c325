"""torch's softmax, norms, GELU and cross-entropy, each recorded as its best spelling in simpler ops.

The compiler sees only the parts, so it needs no rule for these, and fuses them as it would the spelling.
"""

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy
import torch

from fusionfe.records.arguments import Method, atomic_call, flag, plain_number, sequence, wrap_dims
from fusionfe.records.dtypes import Category, DataType, category, compute_dtype, to_data_type
from fusionfe.records.handles import Scalar, ScalarLike, SizeLike, Tensor, Val
from fusionfe.records.ops.indexing import IndexingOps
from fusionfe.records.ops.reductions import Dims, either_dims
from fusionfe.records.program import Const, Record, substitute
from fusionfe.records.recorder import Recorder
from fusionfe.records.table import COMPOSITES, OpDef


def composite(method: Method) -> Method:
    """The method's records remember its call, which is what is printed and stored. It gives one tensor."""
    name, signature = method.__name__, inspect.signature(method)
    COMPOSITES[name] = OpDef(name=name, method=method)

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        recorder, bound = self._recorder, signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = {key: _as_arg(recorder, x) for key, x in bound.arguments.items() if x is not self}
        start = len(recorder.records)
        try:
            result = method(self, **{key: substitute(x, recorder.handle) for key, x in given.items()})
        except (TypeError, RuntimeError) as error:  # It is this call that failed, not one of its parts.
            reason = str(error).partition("\n  in ")[0]
            error.args = (reason.removeprefix("incompatible function arguments: "),)
            raise
        parts = recorder.records[start:]
        whole = Record(name, tuple(given.values()), (result.operand,), (result.type,), parts[0].origin)
        for record in parts:
            record.part_of = whole
        return result

    return atomic_call(cast(Method, call))


def _as_arg(recorder: Recorder, x: Any) -> Any:
    if isinstance(x, Val):
        return recorder.value(x).operand
    if isinstance(x, torch.dtype):
        return to_data_type(x)
    if isinstance(x := plain_number(x), (Sequence, Iterator, numpy.ndarray)) and not isinstance(x, str):
        return tuple(_as_arg(recorder, item) for item in sequence(x, "a list of dims or sizes"))
    return x


def _as_list(entries: Any) -> list[Any]:
    return list(entries) if isinstance(entries, (list, tuple)) else [entries]


class CompositeOps(IndexingOps):
    def _floating(self, x: Tensor, what: str = "the operand", dtype: DataType | None = None) -> Tensor:
        """In the dtype that is computed in, after a cast to `dtype`."""
        self._recorder.tensor(x, what)
        if dtype is not None and dtype is not DataType.Null:
            x = self.cast(x, dtype)
        if x.type.dtype.is_complex:
            raise RuntimeError(f"{what} must be real, got {x.dtype()}")
        is_wide = x.type.dtype in (torch.float32, torch.float64)
        return x if is_wide else self.cast(x, DataType.Float)

    def _narrowed(self, x: Tensor, dtype: DataType | None) -> Tensor:
        if dtype is None or dtype is DataType.Null:
            return x
        x = x if x.dtype() is dtype else self.cast(x, dtype)
        if category(x.type.dtype) < Category.FLOATING:
            raise RuntimeError(f"dtype must be a floating one, got {dtype}")
        return x

    def _mean(self, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
        total = self.sum(x, range(x.ndim or 1) if dims is None else dims, keepdim)
        reduced = self._recorder.producer(total).args[1] if x.ndim else ()
        count = functools.reduce(self.mul, map(x.size, reduced), self._recorder.value(1.0))
        return total * self.reciprocal(count)

    def _shifted(self, x: Tensor, dims: Dims) -> tuple[Tensor, Tensor, Tensor]:
        """The maximum, x less that, and its exponential. One sweep gives the maximum and the last's sum."""
        if dims is None:
            raise TypeError("give the dim, or a list of dims, to normalise over")
        top = self.max(x, dims, True)
        shifted = x - top
        return top, shifted, self.exp(shifted)

    def _log_softmax(self, x: Tensor, dims: Dims) -> Tensor:
        _, shifted, exp = self._shifted(x, dims)
        return shifted - self.log(self.sum(exp, dims, True))

    @composite
    def mean(
        self,
        arg: Tensor,
        dims: Dims = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> Tensor:
        """The mean over `dims`, or over all. At least Float, and Double for integers, or else of `dtype`."""
        self._recorder.tensor(arg)
        x = arg if dtype is None or dtype is DataType.Null else self.cast(arg, dtype)
        is_exact = category(x.type.dtype) < Category.FLOATING
        wide = torch.float64 if is_exact else compute_dtype(x.type.dtype)
        x = x if x.type.dtype is wide else self.cast(x, wide)
        return self._narrowed(self._mean(x, either_dims(dims, dim), keepdim), dtype)

    @composite
    def softmax(
        self, arg: Tensor, dims: Dims = None, dtype: DataType = DataType.Null, *, dim: int | None = None
    ) -> Tensor:
        """exp(arg) over its sum along `dims`. At least Float, or else of `dtype`."""
        dims = either_dims(dims, dim)
        _, _, exp = self._shifted(self._floating(arg, dtype=dtype), dims)
        return self._narrowed(exp * self.reciprocal(self.sum(exp, dims, True)), dtype)

    @composite
    def log_softmax(
        self, arg: Tensor, dims: Dims = None, dtype: DataType = DataType.Null, *, dim: int | None = None
    ) -> Tensor:
        """The logarithm of `softmax`, which stays finite where that is 0."""
        return self._narrowed(
            self._log_softmax(self._floating(arg, dtype=dtype), either_dims(dims, dim)), dtype
        )

    @composite
    def logsumexp(
        self, arg: Tensor, dims: Dims = None, keepdim: bool = False, *, dim: int | None = None
    ) -> Tensor:
        """log(sum(exp(arg))) over `dims`, or over all, without overflow. At least Float."""
        x, dims = self._floating(arg), either_dims(dims, dim)
        dims = list(range(x.ndim or 1)) if dims is None else dims
        top, _, exp = self._shifted(x, dims)
        result = self.where(self.isinf(top), top, self.log(self.sum(exp, dims, True)) + top)
        if flag(keepdim, "keepdim") or not x.ndim:
            return result
        return self.squeeze(result, _as_list(dims))

    def _to_normalise(self, arg: Tensor, shape: Any, dims: Dims) -> tuple[Tensor, list[int]]:
        x = self._floating(arg)
        if (shape is None) == (dims is None):
            raise TypeError("give either normalized_shape or dims")
        if shape is None:
            return x, sorted(wrap_dims(_as_list(dims), x.ndim))
        sizes = _as_list(shape)
        if not 0 < len(sizes) <= x.ndim:
            raise RuntimeError(f"normalized_shape must have 1 to {x.ndim} entries, got {len(sizes)}")
        last = list(range(x.ndim - len(sizes), x.ndim))
        numbers = [n + x.ndim if n < 0 else n for n in sizes if isinstance(n, int)]
        if sorted(numbers) == last or numbers == [x.ndim - 1] * len(sizes):  # those dims, or all -1
            return x, last
        for size, known in zip(sizes, x.type.sizes[last[0] :]):
            if isinstance(size, int) and (size < -1 or (size != known and -1 not in (size, known))):
                raise RuntimeError(
                    f"normalized_shape {sizes} must be the last sizes of {list(x.type.sizes)}; "
                    "other dims are given as dims="
                )
        return self.expand(x, [-1] * last[0] + sizes), last  # This checks the sizes on each call.

    def _along(self, x: Tensor, dims: Sequence[int], rank: int, what: str) -> Tensor:
        x = self._floating(x, what)
        if x.ndim != len(dims):
            raise RuntimeError(f"{what} must have {len(dims)} dims, got {x.ndim}")
        return self.broadcast(x, [dim not in dims for dim in range(rank)])

    @composite
    def rms_norm(
        self,
        arg: Tensor,
        normalized_shape: Sequence[SizeLike] | int | None = None,
        weight: Tensor | None = None,
        eps: ScalarLike | None = None,
        *,
        dims: Dims = None,
    ) -> Tensor:
        """`arg` over its root mean square, times `weight`. At least Float, and `eps` is that dtype's.

        `normalized_shape` has the last sizes, with -1 for any, or names the last dims. `dims` names any.
        """
        x, dims = self._to_normalise(arg, normalized_shape, dims)
        small = self._recorder.scalar(torch.finfo(x.type.dtype).eps if eps is None else eps, "eps")
        y = x * self.rsqrt(self._mean(x * x, dims, True) + small)
        return y if weight is None else y * self._along(weight, dims, x.ndim, "weight")

    @composite
    def layer_norm(
        self,
        arg: Tensor,
        normalized_shape: Sequence[SizeLike] | int | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: ScalarLike = 1e-5,
        *,
        dims: Dims = None,
    ) -> Tensor:
        """`arg` with mean 0 and variance 1, times `weight`, plus `bias`. Dims and dtype as in `rms_norm`."""
        x, dims = self._to_normalise(arg, normalized_shape, dims)
        var, mean = self.var_mean(x, dims, 0, True)
        y = (x - mean) * self.rsqrt(var + self._recorder.scalar(eps, "eps"))
        if weight is not None:
            y = y * self._along(weight, dims, x.ndim, "weight")
        return y if bias is None else y + self._along(bias, dims, x.ndim, "bias")

    @composite
    def gelu(self, arg: Tensor, approximate: str = "none") -> Tensor:
        """`arg` times the normal distribution function, or its "tanh" approximation. At least Float."""
        x = self._floating(arg)
        if approximate == "none":
            step = self.erf(x * math.sqrt(0.5))
        elif approximate == "tanh":
            step = self.tanh(x * math.sqrt(2 / math.pi) * (x * x * 0.044715 + 1.0))
        else:
            raise RuntimeError(f'approximate must be "none" or "tanh", got {approximate!r}')
        return x * 0.5 * (step + 1.0)

    @composite
    def cross_entropy(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        *,
        ignore_index: SizeLike = -100,
        reduction: str = "mean",
        label_smoothing: ScalarLike = 0.0,
    ) -> Tensor:
        """As torch's: logits with the classes in dim 1, against indices or probabilities. At least Float."""
        x, recorder = self._floating(input, "input"), self._recorder
        recorder.tensor(target, "target")
        if reduction not in ("none", "mean", "sum"):
            raise RuntimeError(f'reduction must be "none", "mean" or "sum", got {reduction!r}')
        if not x.ndim:
            raise RuntimeError("input must have a dim of classes")
        amount = recorder.scalar(label_smoothing, "label_smoothing")
        fixed = amount.operand.value.real if isinstance(amount.operand, Const) else None
        if fixed is not None and not 0 <= fixed <= 1:
            raise RuntimeError(f"label_smoothing must be between 0 and 1, got {fixed}")
        smoothing, dim = None if fixed == 0 else amount * 1.0, min(1, x.ndim - 1)
        weights = None if weight is None else self._along(weight, [dim], x.ndim, "weight")

        counts = None
        if target.type.dtype.is_floating_point and target.ndim == x.ndim:
            losses = self._loss_of_probabilities(x, self._floating(target), weights, smoothing, dim)
        elif category(target.type.dtype) is Category.INTEGER and target.ndim == x.ndim - 1:
            ignored = recorder.scalar(ignore_index, "ignore_index")
            losses, counts = self._loss_of_indices(x, target, weights, smoothing, dim, ignored)
        else:
            raise RuntimeError(
                f"target must be integers with {x.ndim - 1} dims or floats with {x.ndim}, "
                f"got {target.dtype()} with {target.ndim}"
            )
        if reduction == "none":
            return losses
        dims = list(range(losses.ndim or 1))
        if reduction == "sum":
            return self.sum(losses, dims)
        return (
            self._mean(losses, dims, False)
            if counts is None
            else self.sum(losses, dims) / self.sum(counts, dims)
        )

    def _loss_of_probabilities(
        self, x: Tensor, target: Tensor, weights: Tensor | None, smoothing: Scalar | None, dim: int
    ) -> Tensor:
        if smoothing is not None:
            target = target * (1.0 - smoothing) + smoothing / x.size(dim)
        if weights is not None:
            target = target * weights
        return -self.sum(self._log_softmax(x, [dim]) * target, [dim])

    def _loss_of_indices(
        self,
        x: Tensor,
        target: Tensor,
        weights: Tensor | None,
        smoothing: Scalar | None,
        dim: int,
        ignored: Val,
    ) -> tuple[Tensor, Tensor]:
        """For each sample its loss, and what it adds to the divisor of the mean."""
        target = self.broadcast(self.cast(target, DataType.Int), [i == dim for i in range(x.ndim)])
        is_counted = self.ne(target, ignored)
        index = self.where(is_counted, target, 0)
        top, shifted, exp = self._shifted(x, [dim])
        log_total = self.log(self.sum(exp, [dim], True))
        losses = log_total - (self.take_along_axis(x, index, dim) - top)
        counts = self.cast(is_counted, x.dtype())
        if weights is not None:
            picked = self.take_along_axis(weights, index, dim)
            losses, counts = losses * picked, counts * picked
        if smoothing is not None:
            if weights is None:  # A plain sum joins the sweep that finds the maximum.
                uniform = log_total - (self._mean(x, [dim], True) - top)
            else:
                uniform = self._mean((log_total - shifted) * weights, [dim], True)
            losses = losses * (1.0 - smoothing) + uniform * smoothing
        return self.squeeze(self.where(is_counted, losses, 0.0), [dim]), self.squeeze(counts, [dim])
