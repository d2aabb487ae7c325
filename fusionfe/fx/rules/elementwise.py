"""Element-wise ops and conversions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.traced import Number, same, widened
from fusionfe.fx.values import Operand, Value
from fusionfe.records.table import OPS, Tag


def _promoted(out: Result, operands: tuple[Any, ...], dtype: torch.dtype, rounded: bool) -> list[Any]:
    """The operands as eager computes with them when their common dtype is `dtype`."""
    if not any(isinstance(x, Value) for x in operands):
        return [out.recorder.full([], x, dtype).wide() for x in operands]
    if rounded:
        return [x.rounded().to(dtype).wide() if isinstance(x, Value) else x for x in operands]
    return [x.to(widened(dtype)) if isinstance(x, Value) else x for x in operands]


def pointwise(names: str, *, rounded: bool = False, **options: Any) -> Callable[[Any], Any]:
    """Register a function of operands that have been converted to the result's dtype."""

    def register(compute: Callable[..., Value]) -> Callable[..., Value]:
        @rule(names, **options)
        def lower(out: Result, *operands: Any, **keywords: Any) -> Value:
            return compute(*_promoted(out, operands, out.dtype, rounded), **keywords)

        return compute

    return register


def _map(op: str, *operands: Operand) -> Value:
    return next(x for x in operands if isinstance(x, Value)).recorder.map(op, *operands)


def _both(name: str) -> str:
    return f"aten.{name} prims.{name}"


_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cos cosh erf
    erfc erfinv exp exp2 expm1 fmod gcd lgamma log log10 log1p log2 maximum minimum mul neg reciprocal relu
    remainder rsqrt sigmoid sign sin sinh sqrt tan tanh
"""
_RENAMED = {
    "prims.erf_inv": "erfinv",
    "aten.bitwise_left_shift aten.__lshift__ prims.shift_left": "bitwise_left_shift",
    "aten.bitwise_right_shift aten.__rshift__ prims.shift_right_arithmetic": "bitwise_right_shift",
}
for _names, _op in ({_both(name): name for name in _SAME_NAME.split()} | _RENAMED).items():
    pointwise(_names, rounded=Tag.STEPPED in OPS[_op].tags)(functools.partial(_map, _op))


@rule(_both("abs"))
def _abs(out: Result, x: Value) -> Value:
    return x.map("abs")


@rule("aten.angle")
def _angle(out: Result, x: Value) -> Value:
    if x.dtype.is_complex:
        return x.map("imag").map("atan2", x.map("real"))
    x = x.rounded().to(widened(out.dtype))
    return x.ne(x).where(x, (x < 0).to(x.dtype) * math.pi)


@rule("aten.complex")
def _complex(out: Result, real: Value, imaginary: Value) -> Value:
    return real.map("complex", imaginary)


@rule("aten.polar")
def _polar(out: Result, size: Value, angle: Value) -> Value:
    return (size * angle.map("cos")).map("complex", size * angle.map("sin"))


@rule("aten._conj_physical aten.conj_physical")
def _conj_physical(out: Result, x: Value) -> Value:
    return x.conj()


def _to_whole(op: str, x: Value) -> Value:
    return x.map(op) if x.dtype.is_floating_point else x


for _op in ("ceil", "floor", "round", "trunc"):
    pointwise(f"aten.{_op}.default prims.{_op}", rounded=True)(functools.partial(_to_whole, _op))


def _common_dtype(*operands: Any) -> torch.dtype:
    stand_ins: dict[type, Any] = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}
    return torch.result_type(
        *(x.traced if isinstance(x, Value) else stand_ins.get(type(x), x) for x in operands)
    )


def _compare(op: str, out: Result, a: Operand, b: Operand) -> Value:
    dtype = _common_dtype(a, b)
    operands = _promoted(out, (a, b), dtype, rounded=True)
    if widened(dtype) != dtype:  # A number is rounded to 16 bits too.
        operands = [x if isinstance(x, Value) else out.recorder.full([], x, dtype) for x in operands]
    return out.recorder.map(op, *operands)


for _op in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(_both(_op))(functools.partial(_compare, _op))


def _classify(op: str, out: Result, x: Value) -> Value:
    return x.rounded().map(op)


for _op in ("isfinite", "isinf", "isnan", "signbit", "logical_not"):
    rule(_both(_op))(functools.partial(_classify, _op))
for _op in ("and", "or", "xor"):
    pointwise(f"aten.logical_{_op}", rounded=True)(functools.partial(_map, f"bitwise_{_op}"))


def _scaled(x: Any, alpha: Number) -> Any:
    if same(alpha, 1):
        return x
    return x & bool(alpha) if isinstance(x, Value) and x.dtype == torch.bool else x * alpha


@pointwise("aten.add prims.add")
def _add(a: Any, b: Any, alpha: Number = 1) -> Value:
    return a + _scaled(b, alpha)


@pointwise("aten.sub prims.sub")
def _sub(a: Any, b: Any, alpha: Number = 1) -> Value:
    return a - _scaled(b, alpha)


@pointwise("aten.rsub")
def _rsub(a: Any, b: Any, alpha: Number = 1) -> Value:
    return b - _scaled(a, alpha)


@pointwise("prims.fma")
def _fma(a: Any, b: Any, c: Any) -> Value:
    return a * b + c


@rule("aten.div aten.true_divide prims.div")
def _div(out: Result, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    operands = _promoted(out, (a, b), out.dtype, rounded=rounding_mode is not None)
    if rounding_mode == "floor":
        return out.recorder.map("floordiv", *operands)
    if (
        out.traced.is_cuda
        and out.dtype.is_floating_point
        and not rounding_mode
        and isinstance(b, (int, float))
        and b
    ):
        return operands[0] * (1 / b)  # as eager does there
    quotient = out.recorder.map("div", *operands)
    return _to_whole("trunc", quotient.to(out.dtype)) if rounding_mode else quotient


@rule("aten.floor_divide")
def _floor_divide(out: Result, a: Operand, b: Operand) -> Value:
    return _div(out, a, b, "floor")


# The powers for which eager, too, avoids the general function.
_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.map("sqrt"),
    -0.5: lambda x: x.map("rsqrt"),
    -1: lambda x: x.map("reciprocal"),
    -2: lambda x: (x * x).map("reciprocal"),
}


@pointwise("aten.pow prims.pow")
def _pow(base: Any, exponent: Any) -> Value:
    if isinstance(exponent, (int, float)) and exponent in _POWERS:
        return _POWERS[exponent](base)
    return _map("pow", base, exponent)


@pointwise("prims.cbrt")
def _cbrt(x: Value) -> Value:
    return _copysign(x.map("abs").map("pow", 1 / 3), x)


@pointwise("aten.special_ndtri prims.ndtri")
def _ndtri(p: Value) -> Value:
    return (p * 2).map("erfcinv") * -math.sqrt(2)


@pointwise("aten.copysign")
def _copysign(x: Value, sign: Any) -> Value:
    if not isinstance(sign, Value):
        sign = x.recorder.full([], sign, x.dtype)
    return sign.map("signbit").where(x.map("abs").map("neg"), x.map("abs"))


@pointwise(_both("hypot"))
def _hypot(a: Value, b: Value) -> Value:
    a, b = a.map("abs"), b.map("abs")
    large = a.map("maximum", b)
    ratio = large.eq(0).where(0.0, a.map("minimum", b) / large)
    return (a.map("isinf") | b.map("isinf")).where(math.inf, large * (ratio * ratio + 1).map("sqrt"))


def _ignoring_nan(op: str, a: Value, b: Value) -> Value:
    return a.ne(a).where(b, b.ne(b).where(a, a.map(op, b)))


pointwise(_both("fmax"))(functools.partial(_ignoring_nan, "maximum"))
pointwise(_both("fmin"))(functools.partial(_ignoring_nan, "minimum"))


def _has_16_bits(*operands: Any) -> str | None:
    narrow = any(isinstance(x, torch.Tensor) and x.element_size() < 4 for x in operands)
    return "it is fused for float32 and float64 only" if narrow else None


pointwise(_both("nextafter"), unless=_has_16_bits)(functools.partial(_map, "nextafter"))


@pointwise("aten.clamp aten.clamp_min")
def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else x.map("maximum", low)
    return x if high is None else x.map("minimum", high)


@pointwise("aten.clamp_max")
def _clamp_max(x: Value, high: Operand) -> Value:
    return x.map("minimum", high)


@pointwise("aten.threshold_backward")
def _threshold_backward(grad: Value, x: Value, threshold: Number) -> Value:
    return (x <= threshold).where(0, grad)


@rule("aten.where.self prims.where")
def _where(out: Result, condition: Value, *choices: Operand) -> Value:
    return condition.to(torch.bool).where(*_promoted(out, choices, out.dtype, rounded=False))


@rule("aten._to_copy prims.convert_element_type prims.device_put")
def _convert(out: Result, x: Operand, *_: Any, **__: Any) -> Value:
    """Under `vmap`, a number that meets a 0-d tensor is converted too."""
    return x.rounded().to(out.dtype) if isinstance(x, Value) else out.recorder.full([], x, out.dtype)


@rule("aten.copy")
def _copy(out: Result, _: Value, source: Operand, *__: Any) -> Value:
    return _convert(out, source)


@rule("aten.clone aten.lift_fresh_copy prims.clone prims.copy_strided")
def _clone(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return x
