"""ATen references of the element-wise ops that are not simply one torch function.

All operands have one dtype.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def _by_parts(op: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    # torch multiplies b by alpha = 1+0j, which turns an infinite part into NaN.
    return torch.complex(op(a.real, b.real), op(a.imag, b.imag)) if a.is_complex() else op(a, b)


def add(a: Tensor, b: Tensor) -> Tensor:
    return _by_parts(torch.add, a, b)


def sub(a: Tensor, b: Tensor) -> Tensor:
    return _by_parts(torch.sub, a, b)


def _is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _integer_divisor(b: Tensor) -> tuple[Tensor, Tensor]:
    """A divisor that cannot trap, and where it stands in for b. That is where b is 0 or -1."""
    replaced = (b == 0) | (b == -1) if b.is_signed() else b == 0
    return torch.where(replaced, 1, b), replaced


def _integer_quotient(a: Tensor, b: Tensor, rounding_mode: str) -> Tensor:
    divisor, replaced = _integer_divisor(b)
    return torch.where(replaced, a * b, torch.div(a, divisor, rounding_mode=rounding_mode))


def div(a: Tensor, b: Tensor) -> Tensor:
    """An integer divided by zero, for which torch has no value, is 0; so is the remainder."""
    return _integer_quotient(a, b, "trunc") if _is_integer(a) else a / b


def floordiv(a: Tensor, b: Tensor) -> Tensor:
    return _integer_quotient(a, b, "floor") if _is_integer(a) else torch.floor_divide(a, b)


def fmod(a: Tensor, b: Tensor) -> Tensor:
    if _is_integer(a):
        return torch.fmod(a, _integer_divisor(b)[0])
    # torch's vectorised float32 fmod gives NaN where the quotient overflows.
    return torch.fmod(a.double(), b.double()).to(a.dtype)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def gcd(a: Tensor, b: Tensor) -> Tensor:
    # Euclid's first step leaves no operand at the least integer, whose magnitude overflows and can trap.
    rest = fmod(a, b)
    return torch.where(b == 0, a.abs(), torch.where(rest == 0, b.abs(), torch.gcd(rest, fmod(b, rest))))


def logical_right_shift(a: Tensor, b: Tensor) -> Tensor:
    bits = 8 * a.element_size()
    if not a.is_signed():
        return a >> b
    halved = (a >> 1) & torch.iinfo(a.dtype).max
    return torch.where(b == 0, a, torch.where((b < 0) | (b >= bits), 0, halved >> (b - 1)))


def erfcinv(x: Tensor) -> Tensor:
    return (0.0 - torch.special.ndtri(x.double() / 2) / math.sqrt(2)).to(x.dtype)


def frac(x: Tensor) -> Tensor:
    return x - torch.trunc(x)


def silu(x: Tensor) -> Tensor:
    return x / (1 + torch.exp(-x))


def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    if _is_integer(start):
        return start + weight * (end - start)
    return torch.where(weight.abs() < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def threshold(x: Tensor, limit: Tensor, value: Tensor) -> Tensor:
    return torch.where(x <= limit, value, x)


def clamp(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(x, low), high)


def add_alpha(a: Tensor, b: Tensor, alpha: Tensor) -> Tensor:
    return add(a, b * alpha)


def sub_alpha(a: Tensor, b: Tensor, alpha: Tensor) -> Tensor:
    return sub(a, b * alpha)


def addcmul(a: Tensor, b: Tensor, c: Tensor, alpha: Tensor) -> Tensor:
    return add(a, b * c * alpha)
