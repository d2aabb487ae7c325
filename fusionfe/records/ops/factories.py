"""Ops that make a tensor out of scalars."""

import cmath
import math
from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.records.arguments import atomic_call, check_sizes
from fusionfe.records.dtypes import (
    TORCH_DTYPES,
    Category,
    DataType,
    Number,
    category,
    compute_dtype,
    to_data_type,
)
from fusionfe.records.handles import ScalarLike, SizeLike, Tensor
from fusionfe.records.ops.views import ViewOps, made_dim
from fusionfe.records.program import SCALAR_TYPES, Const, Operand, SizeEntry, Type
from fusionfe.records.shapes import Shape, Shapes
from fusionfe.records.table import LONG, OpContext, Tag, op


def _tensor_type(sizes: Sequence[SizeEntry], dtype: DataType) -> Type:
    check_sizes(sizes, least=0)
    return SCALAR_TYPES[dtype].with_dims(map(made_dim, sizes))


def _random_shape(shapes: Shapes, a: Operand, b: Operand, entries: Sequence[SizeEntry], *_: Any) -> Shape:
    return shapes.new(entries)


def _iota(out: OpContext, length: int, start: Number, step: Number, _: DataType) -> torch.Tensor:
    wide = compute_dtype(out.dtype) if category(out.dtype) >= Category.FLOATING else torch.int64
    return out.scalar(start, wide) + torch.arange(length, device=out.device).to(wide) * out.scalar(step, wide)


def _uniform(
    out: OpContext,
    a: Number,
    b: Number,
    shape: Sequence[int],
    seed: int | None,
    offset: int | None,
    _: DataType,
) -> torch.Tensor:
    wide = compute_dtype(out.dtype)
    low, high = out.scalar(a, wide), out.scalar(b, wide)
    x = out.draw("uniform", seed, offset, math.prod(shape), wide).view(shape) * (high - low) + low
    return torch.where(x.to(out.dtype).to(wide) == high.to(out.dtype).to(wide), low, x)


def _normal(
    out: OpContext,
    mean: Number,
    std: Number,
    shape: Sequence[int],
    seed: int | None,
    offset: int | None,
    _: DataType,
) -> torch.Tensor:
    wide = compute_dtype(out.dtype)
    z = out.draw("normal", seed, offset, math.prod(shape), wide).view(shape)
    return z * out.scalar(std, wide) + out.scalar(mean, wide)


class FactoryOps(ViewOps):
    @op(
        shape=lambda shapes, sizes, *_: shapes.new(sizes),
        reference=lambda out, _, value, __: out.scalar(value),
    )
    def full(self, shape: Sequence[SizeLike], fill_value: ScalarLike, dtype: DataType) -> Tensor:
        """A tensor of `fill_value` cast to `dtype`."""
        sizes, dtype = self._recorder.sizes(shape, "shape"), to_data_type(dtype)
        value = self._recorder.scalar(fill_value, "fill_value").operand
        return self._recorder.record("full", (sizes, value, dtype), _tensor_type(sizes, dtype))

    @op(shape=lambda shapes, length, *_: shapes.new([length]), reference=_iota)
    def iota(
        self,
        length: SizeLike,
        start: ScalarLike | None = None,
        step: ScalarLike | None = None,
        dtype: DataType = DataType.Int,
    ) -> Tensor:
        """The `length` values start + i * step, by default 0, 1, 2..."""
        dtype = to_data_type(dtype)
        size = self._recorder.size_entry(self._recorder.scalar(length, "length"), "length")
        first = self._recorder.scalar(0 if start is None else start, "start")
        stride = self._recorder.scalar(1 if step is None else step, "step")
        for value in (first, stride):
            if category(value.type.dtype) > category(TORCH_DTYPES[dtype]):
                raise RuntimeError(f"a start or step of {value.dtype()} does not suit the dtype {dtype}")
            if isinstance(value.operand, Const) and not cmath.isfinite(value.operand.value):
                raise RuntimeError("iota: length, start, step must be finite numbers")
        if isinstance(stride.operand, Const) and stride.operand.value == 0:
            raise RuntimeError("iota: step value must not equal zero")
        args = (size, first.operand, stride.operand, dtype)
        return self._recorder.record("iota", args, _tensor_type([size], dtype))

    def _random(
        self,
        name: str,
        a: ScalarLike,
        b: ScalarLike,
        shape: Sequence[SizeLike],
        seed: SizeLike | None,
        offset: SizeLike | None,
        dtype: DataType,
    ) -> Tensor:
        recorder = self._recorder
        sizes, dtype = recorder.sizes(shape, "shape"), to_data_type(dtype)
        if not TORCH_DTYPES[dtype].is_floating_point:
            raise RuntimeError(f"Random distributions only create floating point types, got {dtype}")
        if (seed is None) != (offset is None):
            raise RuntimeError("rng_seed and rng_offset must be provided together")
        parameters = [recorder.scalar(x, "a parameter of the distribution").operand for x in (a, b)]
        state = [recorder.scalar(x, "rng_seed and rng_offset") for x in (seed, offset) if x is not None]
        if any(category(x.type.dtype) is not Category.INTEGER for x in state):
            raise RuntimeError("rng_seed and rng_offset must be integers")
        args = (*parameters, sizes, *([x.operand for x in state] or (None, None)), dtype)
        return recorder.record(name, args, _tensor_type(sizes, dtype))

    @op(Tag.RANDOM, shape=_random_shape, reference=_uniform, cost=LONG)
    def uniform(
        self,
        minval: ScalarLike,
        maxval: ScalarLike,
        shape: Sequence[SizeLike],
        *,
        rng_seed: SizeLike | None = None,
        rng_offset: SizeLike | None = None,
        dtype: DataType = DataType.Float,
    ) -> Tensor:
        """Random values in [minval, maxval). Without a seed and an offset they follow torch's generator."""
        return self._random("uniform", minval, maxval, shape, rng_seed, rng_offset, dtype)

    @op(Tag.RANDOM, shape=_random_shape, reference=_normal, cost=LONG)
    def normal(
        self,
        mean: ScalarLike,
        std: ScalarLike,
        shape: Sequence[SizeLike],
        *,
        rng_seed: SizeLike | None = None,
        rng_offset: SizeLike | None = None,
        dtype: DataType = DataType.Float,
    ) -> Tensor:
        """Normally distributed values. Without a seed and an offset they follow torch's generator."""
        return self._random("normal", mean, std, shape, rng_seed, rng_offset, dtype)

    @atomic_call
    def rand_like(
        self, arg: Tensor, *, rng_seed: SizeLike | None = None, rng_offset: SizeLike | None = None
    ) -> Tensor:
        """`uniform` in [0, 1) with the shape and dtype of `arg`."""
        return self._random("uniform", 0.0, 1.0, self._recorder.shape(arg), rng_seed, rng_offset, arg.dtype())

    @atomic_call
    def randn_like(
        self, arg: Tensor, *, rng_seed: SizeLike | None = None, rng_offset: SizeLike | None = None
    ) -> Tensor:
        """Standard `normal` with the shape and dtype of `arg`."""
        return self._random("normal", 0.0, 1.0, self._recorder.shape(arg), rng_seed, rng_offset, arg.dtype())
