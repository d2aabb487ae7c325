"""Unpacks weights two at a time, in the 16-bit arithmetic that tensor cores take them from.

That gives the bits of the float32 form, in under half of its instructions. A word here is an int32 with two
16-bit floats, and its ops are in product.cuh.
"""

from __future__ import annotations

import functools
import operator

import torch

from fusionfe.ir.expr import Expr, Literal, Load, Op, Position, literal

WORD = torch.int32
WORD_OPS = ("word_of_floats", "word_of_bytes", "word_in_mantissa", "add_words", "sub_words", "mul_words")
"""Each takes a zero of the 16-bit dtype first, which names it."""

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_MANTISSA = {torch.bfloat16: 128, torch.float16: 1024}  # From here to twice as much, the last place is 1.


def _is_integer(e: Expr) -> bool:
    return not e.dtype.is_floating_point and not e.dtype.is_complex and e.dtype != torch.bool


@functools.lru_cache(maxsize=4096)
def _bounds(e: Expr) -> tuple[int, int]:
    """The least and the greatest value of an integer."""
    whole = torch.iinfo(e.dtype)
    low, high = whole.min, whole.max
    match e:
        case Literal(value=int(value)):
            low = high = value
        case Position(index=index) if not index.terms and isinstance(index.constant, int):
            low = high = index.constant
        case Op(name="cast", inputs=(x,)) if _is_integer(x):
            low, high = _bounds(x)
        case Op(name="bitwise_and", inputs=inputs):
            if masks := [most for least, most in map(_bounds, inputs) if least >= 0]:
                low, high = 0, min(masks)
        case Op(name="bitwise_right_shift", inputs=(x, count)) if (by := _known(count)) in range(64):
            low, high = (end >> by for end in _bounds(x))
        case Op(inputs=(a, b)) if e.name in _ARITHMETIC:
            ends = [_ARITHMETIC[e.name](x, y) for x in _bounds(a) for y in _bounds(b)]
            low, high = min(ends), max(ends)
    return (low, high) if whole.min <= low and high <= whole.max else (whole.min, whole.max)


def _known(e: Expr) -> int:
    """The integer's value, or -1."""
    low, high = _bounds(e)
    return low if low == high else -1


def _field(e: Expr) -> tuple[Load, int, int] | None:
    """If its low bits are those of an aligned word in memory: that, their first place and their count."""
    match e:
        case Load(dtype=torch.int32):
            return e, 0, 32
        case Load(dtype=torch.uint8 | torch.int8) if e.buffer.alignment >= 4:
            byte = e.offset % 4
            if not byte.terms and isinstance(byte.constant, int):
                return Load(WORD, e.buffer, e.offset // 4, e.mask), 8 * byte.constant, 8
        case Op(name="cast", inputs=(x,)) if _is_integer(x) and _bounds(x) == _bounds(e):
            return _field(x)
        case Op(name="bitwise_and" | "bitwise_right_shift", inputs=(x, by)) if found := _field(x):
            (word, first, count), n = found, _known(by)
            if e.name == "bitwise_right_shift" and 0 <= n < count:
                return word, first + n, count - n
            if e.name == "bitwise_and" and n > 0 and (n + 1).bit_count() == 1 and n.bit_length() <= count:
                return word, first, n.bit_length()
    return None


def _side_by_side(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """A word with the low byte of each integer in its half, and the mask of the bits that count."""

    def op(name: str, x: Expr, y: Expr | int) -> Expr:
        return Op(WORD, f"bitwise_{name}", (x, literal(y, WORD) if isinstance(y, int) else y))

    if (low := _field(a)) and _field(b) == (low[0], low[1] + 16, low[2]):
        word, first, count = low
        if count == 8 or (count < 8 and min(_bounds(a)[0], _bounds(b)[0]) >= 0):
            return op("right_shift", word, first), literal((2**count - 1) * 0x10001, WORD)
    x, y = (op("and", e if e.dtype == WORD else Op(WORD, "cast", (e,)), 255) for e in (a, b))
    return op("or", x, op("left_shift", y, 16)), literal(0x00FF00FF, WORD)


def _integer_in(e: Expr, dtype: torch.dtype) -> Expr | None:
    """The integer of at most a byte whose value this float has."""
    while isinstance(e, Op) and e.name == "cast" and e.dtype in (dtype, torch.float32):
        e = e.inputs[0]
    if not _is_integer(e):
        return None
    low, high = _bounds(e)
    return e if (low >= 0 and high < 256) or (low >= -128 and high < 128) else None


class _Words:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def _op(self, name: str, *inputs: Expr) -> Expr:
        return Op(WORD, name, (literal(0, self.dtype), *inputs))

    def _constant(self, value: float) -> Expr:
        return self._op("word_of_floats", *[literal(value, torch.float32)] * 2)

    def _integers(self, a: Expr, b: Expr, offset: float = 0) -> Expr | None:
        """Of two whole numbers, less an offset that keeps them within a byte."""
        x, y = (_integer_in(e, self.dtype) for e in (a, b))
        if x is None or y is None:
            return None
        low, high = min(_bounds(x)[0], _bounds(y)[0]), max(_bounds(x)[1], _bounds(y)[1])
        if low >= 0 and high < 128:
            bias = self._constant(_MANTISSA[self.dtype] + offset)
            return self._op("sub_words", self._op("word_in_mantissa", *_side_by_side(x, y)), bias)
        if low < 0 and (high >= 128 or offset):
            return None
        word = self._op("word_of_bytes", *_side_by_side(x, y), literal(low < 0, torch.bool))
        return self._op("sub_words", word, self._constant(offset)) if offset else word

    def exact(self, a: Expr, b: Expr) -> Expr | None:
        """Of two values that the 16-bit dtype holds exactly, if they are known to be such."""
        if word := self._integers(a, b):
            return word
        match a, b:
            case Op(name="sub", inputs=(x, Literal(value=float(n)) as c)), Op(name="sub", inputs=(y, d)):
                return self._integers(x, y, n) if c is d and n.is_integer() and 0 <= n <= 128 else None
            case Op(name="cast", inputs=(x,)), Op(name="cast", inputs=(y,)) if x.dtype == y.dtype:
                if x.dtype == self.dtype:
                    return self.exact(x, y)
                return self._rounded(x, y) if a.dtype == self.dtype and x.dtype == torch.float32 else None
            case Load(), Load() if a.dtype == self.dtype:
                return self._op("word_of_floats", a, b)
        return None

    def _rounded(self, a: Expr, b: Expr) -> Expr | None:
        """To round first to float32 changes nothing, since that has over twice the digits."""
        if word := self.exact(a, b):
            return word
        if not (isinstance(a, Op) and isinstance(b, Op) and a.name == b.name and a.name in _ARITHMETIC):
            return None
        left, right = map(self.exact, a.inputs, b.inputs)
        return left and right and self._op(f"{a.name}_words", left, right)


def as_word(a: Expr, b: Expr) -> Expr | None:
    """Two 16-bit floats side by side, if they are made from whole numbers by such arithmetic."""
    return None if isinstance(a, Load) else _Words(a.dtype).exact(a, b)
