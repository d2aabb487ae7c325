"""Extents and strides: ints, or polynomials over symbols that compute like ints.

A `Sym` carries its present value. Every comparison answers from that value and records a guard, so
whatever was decided with it stays right for all later values that pass the guards.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias


class Guards:
    """Python conditions over symbol names, in the order in which they may be evaluated."""

    def __init__(self) -> None:
        self.conditions: dict[str, None] = {}

    def add(self, condition: str) -> None:
        self.conditions[condition] = None

    def symbol(self, name: str, value: int) -> Sym:
        """`name` is Python that computes it."""
        return Sym({(_Factor(name, value, self),): 1}, value, self)


class _Factor(NamedTuple):
    """A symbol, or a quotient that does not divide out."""

    text: str
    value: int
    guards: Guards


_Terms: TypeAlias = dict[tuple[_Factor, ...], int]


class Sym:
    __slots__ = ("_hash", "guards", "terms", "value")

    def __init__(self, terms: _Terms, value: int, guards: Guards) -> None:
        self.terms, self.value, self.guards = terms, value, guards
        self._hash = 0

    def __repr__(self) -> str:
        products = [
            "*".join([str(c)] * (c != 1 or not m) + [f.text for f in m])
            for m, c in sorted(self.terms.items())
        ]
        return products[0] if len(products) == 1 else f"({' + '.join(products)})"

    def __hash__(self) -> int:
        # By structure, so that dicts compare, and guard, only sizes that are written alike.
        self._hash = self._hash or hash(frozenset(self.terms.items()))
        return self._hash

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, Size):
            return NotImplemented
        if same(other, 0):
            return self
        terms = dict(self.terms)
        for monomial, c in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + c
        return _size(terms, self.value + value_of(other))

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Size):
            return NotImplemented
        if same(other, 1):
            return self
        terms: _Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right)) if right else left
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _size(terms, self.value * value_of(other))

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other, self.guards)

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_divide(other, self, self.guards)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | Sym):
            return NotImplemented
        return _decide(self - other, "==", "!=", self.value == value_of(other))

    def __lt__(self, other: Size) -> bool:
        return _decide(self - other, "<", ">=", self.value < value_of(other))

    def __le__(self, other: Size) -> bool:
        return _decide(self - other, "<=", ">", self.value <= value_of(other))

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        """Specialises on the present value."""
        self.guards.add(f"{self} == {self.value}")
        return self.value


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Sym) else {(): size} if size else {}


def _size(terms: _Terms, value: int) -> Size:
    terms = {monomial: c for monomial, c in terms.items() if c}
    for monomial in terms:
        if monomial:
            return Sym(terms, value, monomial[0].guards)
    return value


def _decide(difference: Size, relation: str, opposite: str, outcome: bool) -> bool:
    if isinstance(difference, Sym):
        difference.guards.add(f"{difference} {relation if outcome else opposite} 0")
    return outcome


def _floor_divide(a: Size, b: Size, guards: Guards) -> Size:
    if b == 0:
        raise ZeroDivisionError("a size is divided by zero")
    whole, rest = split_multiple(a, b)
    if isinstance(rest, int) and (isinstance(b, int) or rest == 0):
        return whole + (rest // b if isinstance(b, int) else 0)
    return whole + guards.symbol(f"({rest} // ({b}))", value_of(rest) // value_of(b))


def split_multiple(a: Size, b: Size) -> tuple[Size, Size]:
    """`(q, r)` with `a = q * b + r`, where `q` takes the terms that `b` divides whatever the symbols are."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    divisor, terms = _terms(b), _terms(a)
    leading = max(divisor, key=lambda monomial: (len(monomial), monomial))
    quotient: _Terms = {}
    for monomial, c in terms.items():
        if c % divisor[leading] == 0 and all(monomial.count(f) >= leading.count(f) for f in leading):
            rest = list(monomial)
            for factor in leading:
                rest.remove(factor)
            quotient[tuple(rest)] = c // divisor[leading]
    whole = _size(quotient, sum(c * math.prod(f.value for f in m) for m, c in quotient.items()))
    remainder = a - whole * b
    return (whole, remainder) if len(divisor) == 1 or same(remainder, 0) else (0, a)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if it is whole whatever the symbols are. Records no guard."""
    whole, rest = split_multiple(a, b)
    return whole if same(rest, 0) else None


def same(a: Size, b: Size) -> bool:
    """Equal whatever the symbols are. Records no guard."""
    if isinstance(a, Sym):
        return isinstance(b, Sym) and a.terms == b.terms
    return not isinstance(b, Sym) and a == b


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def assume_less(a: Size, b: Size) -> bool:
    """`a < b` for a caller who is right either way after a no, so that only a yes needs a guard."""
    return value_of(a) < value_of(b) and a < b


def value_of(size: Size) -> int:
    """The present value, without a guard: for estimates, which cannot make a result wrong."""
    return size.value if isinstance(size, Sym) else size


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b
