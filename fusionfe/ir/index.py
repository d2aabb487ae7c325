"""The index algebra: sums of bounded variables, quotients, remainders, clamps and loaded values.

The numerator of a `Div` or `Mod` is never negative, so generated code can divide unsigned.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fusionfe.ir.dag import Interned
from fusionfe.ir.sizes import (
    Shape,
    Size,
    assume_less,
    ceil_div,
    exact_quotient,
    product,
    same,
    split_multiple,
    value_of,
)

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Axis:
    """A variable in `range(extent)`. Two are equal only if they are one object."""

    extent: Size
    name: str = "a"
    serial: int = field(default_factory=lambda: next(_serials))

    def __repr__(self) -> str:
        return f"{self.name}{self.serial}"


class _Dimension(Axis, metaclass=Interned):
    """Stands for one dim of all tensors that have this size there."""


@dataclass(frozen=True)
class Div:
    of: Index
    by: Size

    def __repr__(self) -> str:
        return f"({self.of}) // {self.by}"


@dataclass(frozen=True)
class Mod:
    of: Index
    by: Size

    def __repr__(self) -> str:
        return f"({self.of}) % {self.by}"


@dataclass(frozen=True)
class Clamp:
    of: Index
    low: Size
    high: Size

    def __repr__(self) -> str:
        return f"clamp({self.of}, {self.low}, {self.high})"


@dataclass(frozen=True)
class Loaded:
    """An index in `range(extent)` that comes from data: a graph node, or later a scalar expression."""

    value: Any
    extent: Size


Atom: TypeAlias = Axis | Div | Mod | Clamp | Loaded


class Index:
    """`constant + sum(coefficient * atom)`."""

    __slots__ = ("_atoms", "_bounds", "_hash", "constant", "terms")

    def __init__(self, terms: Mapping[Atom, Size], constant: Size = 0) -> None:
        self.terms = {atom: c for atom, c in terms.items() if type(c) is not int or c}
        self.constant = constant
        self._hash = 0
        self._bounds: tuple[Size, Size] | None = None
        self._atoms: tuple[Atom, ...] | None = None

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Index)
            and hash(self) == hash(other)
            and same(self.constant, other.constant)
            and self.terms == other.terms
        )

    def __repr__(self) -> str:
        return " + ".join([f"{c} * {atom}" for atom, c in self.terms.items()] + [str(self.constant)])

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        return weighted_sum((self, other), (1, 1))

    def __sub__(self, other: Index | Size) -> Index:
        return weighted_sum((self, other), (1, -1)) if isinstance(other, Index) else self + -other

    def __mul__(self, factor: Size) -> Index:
        return Index({atom: c * factor for atom, c in self.terms.items()}, self.constant * factor)

    def __floordiv__(self, divisor: Size) -> Index:
        return _divmod(self, divisor)[0]

    def __mod__(self, divisor: Size) -> Index:
        return _divmod(self, divisor)[1]

    @property
    def bounds(self) -> tuple[Size, Size]:
        """The least and the greatest value."""
        if self._bounds is None:
            low = high = self.constant
            for atom, c in self.terms.items():
                least, most = _bounds(atom)
                if c < 0:
                    least, most = most, least
                low, high = low + c * least, high + c * most
            self._bounds = low, high
        return self._bounds

    def atoms(self) -> tuple[Atom, ...]:
        """All atoms, nested ones too."""
        if self._atoms is None:
            found: list[Atom] = []
            for atom in self.terms:
                found += (atom, *atom.of.atoms()) if isinstance(atom, Div | Mod | Clamp) else (atom,)
            self._atoms = tuple(dict.fromkeys(found))
        return self._atoms

    def is_multiple(self, of: Size) -> bool:
        return all(exact_quotient(c, of) is not None for c in (self.constant, *self.terms.values()))

    def substitute(
        self, axes: Mapping[Axis, Index], loaded: Callable[[Loaded], Loaded] | None = None
    ) -> Index:
        """Replaces all the given axes at once, and simplifies."""
        if not self.terms:
            return self
        if len(self.terms) == 1 and type(self.constant) is int and not self.constant:
            ((atom, c),) = self.terms.items()
            if isinstance(atom, Axis) and type(c) is int and c == 1:  # Most indices are a bare axis.
                return _rejoin(axes[atom]) if atom in axes else at(atom)
        parts = []
        for atom in self.terms:
            if isinstance(atom, Axis):
                parts.append(axes[atom] if atom in axes else at(atom))
            elif isinstance(atom, Loaded):
                parts.append(at(loaded(atom) if loaded else atom))
            elif isinstance(atom, Clamp):
                parts.append(clamp(atom.of.substitute(axes, loaded), atom.low, atom.high))
            else:
                parts.append(_divmod(atom.of.substitute(axes, loaded), atom.by)[isinstance(atom, Mod)])
        return _rejoin(weighted_sum(parts, self.terms.values(), self.constant))

    def evaluate(self, point: Mapping[Axis, int]) -> int:
        """The value for the present sizes, with other axes and loaded values at zero."""
        total = value_of(self.constant)
        for atom, c in self.terms.items():
            if isinstance(atom, Axis):
                total += value_of(c) * point.get(atom, 0)
            elif isinstance(atom, Clamp):
                inner = max(atom.of.evaluate(point), value_of(atom.low))
                total += value_of(c) * min(inner, value_of(atom.high))
            elif not isinstance(atom, Loaded):
                total += (
                    value_of(c) * divmod(atom.of.evaluate(point), value_of(atom.by))[isinstance(atom, Mod)]
                )
        return total


ZERO = Index({})


def at(atom: Atom) -> Index:
    return ZERO if isinstance(atom, Axis) and same(atom.extent, 1) else Index({atom: 1})


@functools.lru_cache(maxsize=1024)
def dimensions(shape: Shape) -> tuple[Axis, ...]:
    """The axes that stand for a tensor's own dims. Equal shapes get equal ones, so equal views are equal."""
    return tuple(_Dimension(size, "d", ~dim) for dim, size in enumerate(shape))


def axes_over(shape: Shape) -> list[Axis]:
    """New axes. A symbolic size that is 1 becomes the literal, so that its axis appears in no index."""
    return [Axis(1 if size == 1 else size) for size in shape]


def weighted_sum(indices: Iterable[Index], weights: Iterable[Size], constant: Size = 0) -> Index:
    terms: dict[Atom, Size] = {}
    for index, weight in zip(indices, weights):
        constant = constant + index.constant * weight
        for atom, c in index.terms.items():
            terms[atom] = terms.get(atom, 0) + c * weight
    return Index(terms, constant)


def offset(indices: Iterable[Index], strides: Iterable[Size], start: Size = 0) -> Index:
    return _rejoin(weighted_sum(indices, strides, start))


def flatten(indices: Sequence[Index], shape: Sequence[Size]) -> Index:
    return offset(indices, (product(shape[dim + 1 :]) for dim in range(len(shape))))


def unflatten(flat: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
    """Row-major digits. The first is not wrapped."""
    digits = []
    for size in reversed(shape[1:]):
        flat, digit = _divmod(flat, size)
        digits.append(digit)
    return (flat, *reversed(digits)) if shape else ()


def open_conditions(conditions: Iterable[Index]) -> tuple[Index, ...] | None:
    """Of conditions `index >= 0`, those that bounds leave open; None if one can never hold."""
    remaining: dict[Index, None] = {}
    for condition in conditions:
        low, high = condition.bounds
        if assume_less(high, 0):
            return None
        if not assume_less(-1, low):
            remaining[condition] = None
    return tuple(remaining)


def clamp(index: Index, low: Size, high: Size) -> Index:
    """`low` must not be above `high`."""
    least, most = index.bounds
    if assume_less(most, low + 1) or assume_less(high - 1, least):
        return ZERO + (low if most <= low else high)
    if assume_less(low - 1, least) and assume_less(most, high + 1):
        return index
    match list(index.terms.items()):
        case [(Clamp() as inner, int(1))] if least <= high and low <= most:
            return at(Clamp(inner.of + index.constant, max(low, least), min(high, most)))
    return at(Clamp(index, low, high))


def _bounds(atom: Atom) -> tuple[Size, Size]:
    if isinstance(atom, Clamp):
        return atom.low, atom.high
    if isinstance(atom, Div):
        low, high = atom.of.bounds
        whole = exact_quotient(high + 1, atom.by)
        return low // atom.by, high // atom.by if whole is None else whole - 1
    return 0, (atom.by if isinstance(atom, Mod) else atom.extent) - 1


def _separate(index: Index, divisor: Size) -> tuple[Index, Index]:
    """`(q, r)` with `index = q * divisor + r`, where `q` takes the terms that divide."""
    whole: dict[Atom, Size] = {}
    rest: dict[Atom, Size] = {}
    for atom, c in index.terms.items():
        quotient = exact_quotient(c, divisor)
        if quotient is None:
            rest[atom] = c
        else:
            whole[atom] = quotient
    multiple, left = split_multiple(index.constant, divisor)
    q, r = Index(whole, multiple), Index(rest, left)
    low = r.bounds[0]
    if low < 0:
        borrowed = ceil_div(-low, divisor)
        return q - borrowed, r + borrowed * divisor
    return q, r


@functools.lru_cache(maxsize=4096)
def _divmod(index: Index, divisor: Size) -> tuple[Index, Index]:
    if same(divisor, 1):
        return index, ZERO
    whole, rest = _separate(index, divisor)
    if assume_less(rest.bounds[1], divisor):
        return whole, rest
    if not rest.terms:
        return whole + rest.constant // divisor, ZERO + rest.constant % divisor

    # (8a + b) // 32 is a // 4 when b stays under 8.
    for step in sorted(rest.terms.values(), key=value_of, reverse=True):
        if isinstance(step, int) and isinstance(divisor, int):
            step = math.gcd(step, divisor)
        smaller = exact_quotient(divisor, step)
        if smaller is not None and value_of(step) > 1:
            coarse, fine = _separate(rest, step)
            if assume_less(fine.bounds[1], step):
                q, r = _divmod(coarse, smaller)
                return whole + q, r * step + fine

    (atom, c), *others = rest.terms.items()
    if not others and same(c, 1):
        if isinstance(atom, Clamp):
            low, high = ((edge + rest.constant) // divisor for edge in (atom.low, atom.high))
            return whole + clamp((atom.of + rest.constant) // divisor, low, high), at(Mod(rest, divisor))
        if isinstance(atom, Div):
            quotient = (atom.of + rest.constant * atom.by) // (atom.by * divisor)
            return whole + quotient, at(Mod(rest, divisor))
        if isinstance(atom, Mod) and same(rest.constant, 0):
            count = exact_quotient(atom.by, divisor)
            if count is not None:
                q, r = _divmod(atom.of, divisor)
                return whole + q % count, r
    return whole + at(Div(rest, divisor)), at(Mod(rest, divisor))


def _rejoin(index: Index) -> Index:
    """Puts neighbouring digits of one number together again: `x // n * n + x % n` is `x`."""
    for _ in range(len(index.terms) - 1 if Mod in map(type, index.terms) else 0):
        joined = next(filter(None, (_join(index, a) for a in index.terms if isinstance(a, Mod))), None)
        if joined is None:
            break
        index = joined
    return index


def _join(index: Index, digit: Mod) -> Index | None:
    c, above = index.terms[digit], digit.of // digit.by
    candidates = [(above, digit.of)]
    for other in index.terms:
        if isinstance(other, Mod) and other.of == above:
            candidates.append((at(other), digit.of % (digit.by * other.by)))
    for higher, joined in candidates:
        if higher.terms and all(
            same(index.terms.get(a, 0), k * c * digit.by) for a, k in higher.terms.items()
        ):
            return weighted_sum((index, at(digit), higher, joined), (1, -c, -c * digit.by, c))
    return None
