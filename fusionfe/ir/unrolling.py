"""Unroll and jam: writes a nest out for each point of a small tile.

Equal expressions are one object, so whatever the points have in common is loaded and computed once. That
serves windows, whose points share loads at different taps, which no hoisting out of loops could find.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fusionfe.ir.expr import (
    Clamped,
    Expr,
    Field,
    Holds,
    Literal,
    Load,
    Mask,
    Move,
    Op,
    Position,
    Reduced,
    decided,
    literal,
)
from fusionfe.ir.index import Axis, Index, Loaded, at, open_conditions
from fusionfe.ir.nest import TAP, Nest, Store
from fusionfe.ir.sizes import ceil_div, exact_quotient
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

Point = tuple[int, ...]


def can_unroll(nest: Nest, axis: Axis, factor: int) -> bool:
    """A reduction can leave out the points past a ragged end only if it has a value that changes nothing."""
    kinds = (REDUCTION_KINDS[r.kind] for r in nest.reductions if axis in r.over)
    return exact_quotient(axis.extent, factor) is not None or all(kind.combine for kind in kinds)


@functools.lru_cache(maxsize=4096)
def _lowest_terms(condition: Index) -> Index:
    """So that the elements of an aligned vector have one mask."""
    sizes = [condition.constant, *condition.terms.values()]
    if not condition.terms or not all(isinstance(size, int) for size in sizes):
        return condition
    common = math.gcd(*map(int, sizes[1:]))
    return Index({atom: c // common for atom, c in condition.terms.items()}, condition.constant // common)


def _simplified(e: Expr) -> Expr:
    match e := decided(e):
        case Load() | Holds():
            mask = tuple(dict.fromkeys(map(_lowest_terms, e.mask)))
            return Load(e.dtype, e.buffer, e.offset, mask) if isinstance(e, Load) else Holds(e.dtype, mask)
        case Op(name="cast", inputs=(Literal(value=0) as zero,)):
            return literal(zero.value, e.dtype)
        case Op(inputs=(Literal(value=0), _, total)) if e.name == TAP:  # between the steps of a stride
            return total
    return e


def _added(kind: str, total: Expr, term: Expr) -> Expr:
    match term:
        case Op(inputs=(a, b, Literal(value=0))) if term.name == TAP and kind == "sum":
            return Op(term.dtype, TAP, (a, b, total))
    return Op(term.dtype, str(REDUCTION_KINDS[kind].combine), (total, term))


class _Unroller:
    def __init__(self, nest: Nest, factors: Mapping[Axis, int], is_spread: bool) -> None:
        self.factors, self.is_spread = factors, is_spread
        self.tiles = {axis: Axis(ceil_div(axis.extent, factor)) for axis, factor in factors.items()}
        self.copies: dict[tuple[Expr, Point], Expr] = {}
        self.guarded: dict[Expr, tuple[Point, Expr]] = {}
        self.along = functools.cache(self._along)
        self.places = functools.cache(self._places)
        self.axes_of = functools.cache(lambda index: Position(torch.int64, index).axes)
        self.moved = functools.cache(self._moved)
        self.guard = functools.cache(self._guard)
        for e in nest.exprs:
            for point in self.points(e.axes):
                self.copies[e, point] = self._copy(e, point)

    def points(self, axes: frozenset[Axis]) -> list[Point]:
        """Those at which a value with these axes differs."""
        return list(itertools.product(*(range(f if a in axes else 1) for a, f in self.factors.items())))

    def _along(self, axes: frozenset[Axis], point: Point) -> Point:
        """The first point at which a value with these axes is the same."""
        return tuple(i if axis in axes else 0 for axis, i in zip(self.factors, point))

    def at(self, e: Expr, point: Point) -> Expr:
        return self.copies[e, self.along(e.axes, point)]

    def _place(self, axis: Axis, i: int) -> Index:
        tile = self.tiles[axis]
        return at(tile) + tile.extent * i if self.is_spread else at(tile) * self.factors[axis] + i

    def _places(self, point: Point) -> dict[Axis, Index]:
        return {axis: self._place(axis, i) for axis, i in zip(self.factors, point)}

    def _moved(self, index: Index, point: Point) -> Index:
        return index.substitute(self.places(point), lambda x: Loaded(self.at(x.value, point), x.extent))

    def mover(self, point: Point) -> Move:
        """Most conditions of a mask have two of the axes, and so are moved once for many points."""
        return lambda index: self.moved(index, self.along(self.axes_of(index), point))

    def _guard(self, point: Point) -> Mask:
        """Fails past a ragged end."""
        inside = (
            _lowest_terms(self._place(axis, i) * -1 + (axis.extent - 1))
            for (axis, factor), i in zip(self.factors.items(), point)
            if i and exact_quotient(axis.extent, factor) is None
        )
        return tuple(inside)

    def _copy(self, e: Expr, point: Point) -> Expr:
        if isinstance(e, Reduced):
            return self._reduced(e, point)
        if isinstance(e, Field) and not isinstance(total := self.at(e.state, point), Reduced):
            return total
        new = _simplified(e.rebuild(lambda operand: self.at(operand, point), self.mover(point)))
        if isinstance(new, Load):
            # The guard of an earlier point holds wherever this one's does.
            first, load = self.guarded.get(new, (point, None))
            if load is None or any(a > b for a, b in zip(first, point)):
                load = _simplified(Load(new.dtype, new.buffer, new.offset, new.mask + self.guard(point)))
                self.guarded[new] = point, load
            return load
        if isinstance(new, Clamped):
            return Clamped(new.dtype, new.value, new.extent, new.mask + self.guard(point))
        return new

    def _reduced(self, e: Reduced, point: Point) -> Expr:
        kind, terms = REDUCTION_KINDS[e.kind], []
        for step in self.points(e.over):
            inputs = [self.at(x, tuple(map(sum, zip(point, step)))) for x in e.inputs]
            if guard := self.guard(step):
                inputs = [self._where(guard, inputs[0], literal(kind.identity(e.dtype), e.dtype))]
            terms.append(inputs)
        over = frozenset(self.tiles.get(axis, axis) for axis in e.over) - self.whole
        if not kind.combine:
            return Reduced(e.dtype, e.kind, tuple(itertools.chain(*terms)), over)
        total = functools.reduce(functools.partial(_added, e.kind), (term for (term,) in terms))
        if not over and e.kind == "sum":  # A sum of -0.0 is 0.0.
            return Op(e.dtype, "add", (total, literal(0, e.dtype)))
        return Reduced(e.dtype, e.kind, (total,), over) if over else total

    @staticmethod
    def _where(guard: Mask, value: Expr, otherwise: Expr) -> Expr:
        return Op(value.dtype, "where", (Holds(torch.bool, guard), value, otherwise))

    @property
    def whole(self) -> set[Axis]:
        """The new axes that have one point left."""
        return {tile for tile in self.tiles.values() if not at(tile).terms}

    def store(self, store: Store, point: Point) -> list[Store]:
        move = self.mover(point)
        mask = open_conditions([*map(_lowest_terms, map(move, store.mask)), *self.guard(point)])
        if mask is None:
            return []
        value = self.at(store.value, point)
        return [replace(store, offset=move(store.offset), value=value, mask=mask, entry=move(store.entry))]


def unrolled(
    nest: Nest, factors: Mapping[Axis, int], order: Sequence[Axis] = (), is_spread: bool = False
) -> Nest:
    """Each axis with a factor becomes one that counts its tiles. `order` is that of the axes in the result.

    The points of a tile are neighbours, unless it `is_spread`: then neighbouring tiles have those.
    A reduction whose kind cannot join two values gets the inputs of all its points, one after the other.
    """
    unroller = _Unroller(nest, {axis: factor for axis, factor in factors.items() if factor > 1}, is_spread)
    stores = [
        s for store in nest.stores for p in unroller.points(store.axes) for s in unroller.store(store, p)
    ]
    axes = (unroller.tiles.get(axis, axis) for axis in order or nest.axes)
    return Nest(tuple(axis for axis in axes if axis not in unroller.whole), tuple(stores), is_unrolled=True)
