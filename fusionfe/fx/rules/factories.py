"""Ops that make tensors from numbers, random ones included."""

import math
from typing import Any

import torch

from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.traced import Number, same
from fusionfe.fx.values import Operand, Value
from fusionfe.records.dtypes import DATA_TYPES


@rule("aten.full.default aten.full_like aten.fill prims.full prims.full_like prims.fill")
def _full(out: Result, _: Any, fill: Operand, **__: Any) -> Value:
    return fill.to(out.dtype) if isinstance(fill, Value) else out.recorder.full(out.shape, fill, out.dtype)


@rule("aten.scalar_tensor prims.scalar_tensor")
def _scalar_tensor(out: Result, fill: Number, **_: Any) -> Value:
    return out.recorder.full([], fill, out.dtype)


@rule(
    """aten.empty aten.empty_like aten.empty_permuted aten.empty_strided aten.new_empty aten.new_empty_strided
    aten._efficientzerotensor aten.zero aten.zeros aten.zeros_like aten.new_zeros
    prims.empty prims.empty_permuted prims.empty_strided"""
)
def _zeros(out: Result, *_: Any, **__: Any) -> Value:
    return out.recorder.full(out.shape, 0, out.dtype)


@rule("prims.iota")
def _iota(out: Result, *_: Any, start: Any = 0, step: Any = 1, **__: Any) -> Value:
    x = out.recorder.iota(out.shape[0])
    if not out.dtype.is_floating_point:
        start, step = torch.sym_int(start), torch.sym_int(step)
    elif isinstance(start + step, (float, torch.SymFloat)):
        x = x.to(torch.float64)
    x = x if same(step, 1) else x * step
    return (x if same(start, 0) else x + start).to(out.dtype)


@rule("aten.arange")
def _arange(out: Result, *bounds: Number, **_: Any) -> Value:
    return _iota(out, start=bounds[0] if len(bounds) > 1 else 0, step=bounds[2] if len(bounds) > 2 else 1)


def _draw(op: str, out: Result, a: Number, b: Number) -> Value:
    recorder = out.recorder
    bounds = recorder.scalars([torch.sym_float(a), torch.sym_float(b)])
    draw = getattr(recorder.ops, op)
    handle = draw(*bounds, recorder.scalars(out.shape), dtype=DATA_TYPES[out.dtype])
    return Value(recorder, handle, out.shape, out.dtype)


def _has_generator(*_: Any, generator: Any = None, **__: Any) -> str | None:
    return None if generator is None else "it draws from a generator of its own"


@rule("aten.rand aten.rand_like", unless=_has_generator)
def _rand(out: Result, *_: Any, **__: Any) -> Value:
    return _draw("uniform", out, 0, 1)


@rule("aten.uniform prims.uniform", unless=_has_generator)
def _uniform(out: Result, _: Any, low: Number = 0, high: Number = 1, **__: Any) -> Value:
    return _draw("uniform", out, low, high)


@rule("aten.randn aten.randn_like", unless=_has_generator)
def _randn(out: Result, *_: Any, **__: Any) -> Value:
    return _draw("normal", out, 0, 1)


@rule("aten.normal_functional prims.normal", unless=_has_generator)
def _normal(out: Result, _: Any, mean: Number = 0, std: Number = 1, **__: Any) -> Value:
    return _draw("normal", out, mean, std)


# The constants of the SplitMix64 generator, as signed integers.
_GAMMA, _MIXERS = -0x61C8864680B583EB, ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15))


@rule()
def rand_from_seed(out: Result, seed: Value, *_sizes: Any) -> Value:
    """float32 `rand` as a function of a float64 in [0, 1), so that a backward can draw the same values again.

    The DSL's random ops take no seed from a tensor, and a seed from the host would freeze in a CUDA graph.
    """
    counter = out.recorder.iota(math.prod(out.shape)).reshape(out.shape)
    bits = counter * _GAMMA + (seed * 2.0**62).to(torch.int64)
    for shift, factor in _MIXERS:
        bits = bits.map("bitwise_xor", bits.map("logical_right_shift", shift)) * factor
    return bits.map("logical_right_shift", 40).to(torch.int32).to(torch.float32) * 2.0**-24
