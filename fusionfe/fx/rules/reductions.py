"""Reductions."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.traced import Number
from fusionfe.fx.values import Value

Dims = int | Sequence[int] | None


def _dims(x: Value, dims: Dims) -> list[int]:
    """ATen's convention: no dims means all of them, and a 0-d tensor has a dim 0."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in listed) if x.ndim else []


def _summand(out: Result, x: Value) -> Value:
    x = x if x.traced.dtype == out.dtype else x.rounded().to(out.dtype)
    return x if x.dtype.is_floating_point or x.dtype.is_complex else x.to(torch.int64)


def _accumulate(op: str, out: Result, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    return _summand(out, x).reduce(op, _dims(x, dims), keepdim)


def _extreme(op: str, out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return x.reduce(op, _dims(x, dims), keepdim)


def _prim(op: str, out: Result, x: Value, dims: Sequence[int] | None, **_: Any) -> Value:
    if dims is not None and not dims:
        return x
    return (_accumulate if op in ("sum", "prod") else _extreme)(op, out, x, dims)


def _position(op: str, out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    dims = _dims(x, dim)
    if not dims:
        return out.recorder.full([], 0, torch.int64)
    handle = getattr(out.recorder.ops, f"arg{op}")(x.rounded().wide().handle, dims, keepdim)
    return Value(out.recorder, handle, x.reduced_shape(dims, keepdim), torch.int64)


def _extreme_and_position(op: str, *args: Any) -> tuple[Value, Value]:
    return _extreme(op, *args), _position(op, *args)


for _op in ("sum", "prod"):
    rule(f"aten.{_op}")(functools.partial(_accumulate, _op))
    rule(f"prims.{_op}")(functools.partial(_prim, _op))
for _op in ("max", "min"):
    rule(f"aten.a{_op} aten.{_op}.default")(functools.partial(_extreme, _op))
    rule(f"prims.a{_op}")(functools.partial(_prim, _op))
    rule(f"aten.arg{_op}")(functools.partial(_position, _op))
    rule(f"aten.{_op}.dim")(functools.partial(_extreme_and_position, _op))


@rule("aten.mean")
def _mean(out: Result, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    return _accumulate("sum", out, x, dims, keepdim) / x.count(_dims(x, dims))


@rule("aten.any")
def _any(out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    truth = x.rounded().to(torch.bool)
    if dims is not None and not isinstance(dims, int) and not dims:
        return truth
    return truth.reduce("max", _dims(x, dims), keepdim)


@rule("aten.var_mean.correction")
def _var_mean(
    out: Result, x: Value, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Value, Value]:
    if x.ndim == 0:
        x, keepdim = x.reshape([1]), False
    dims = _dims(x, dims)
    correction = 1 if correction is None else correction
    if isinstance(correction, (int, float)) and correction >= 0 and float(correction).is_integer():
        return x.var_mean(dims, keepdim, int(correction))
    var, mean = x.var_mean(dims, keepdim)
    count = x.count(dims)
    return var * count / torch.sym_max(count - correction, 0.0), mean


@rule("aten.var.correction")
def _var(*args: Any, **keywords: Any) -> Value:
    return _var_mean(*args, **keywords)[0]


@rule("prims.var")
def _prim_var(
    out: Result, x: Value, dims: Sequence[int] | None, correction: Number | None = 1, **_: Any
) -> Value:
    if dims is not None and not dims:
        x, dims = x.unsqueeze(0), [0]
    return _var(out, x, dims, correction=correction)
