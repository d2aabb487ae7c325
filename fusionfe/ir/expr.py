"""Scalar expressions: one element of a tensor, as a function of axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch

from fusionfe.ir.dag import Interned, post_order
from fusionfe.ir.index import Axis, Index, Loaded, open_conditions
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import Size, value_of
from fusionfe.records.dtypes import Number, convert_number

Mask = tuple[Index, ...]
"""Conditions `index >= 0` that must all hold."""

Rename = Callable[["Expr"], "Expr"]
Move = Callable[[Index], Index]


@dataclass(frozen=True, eq=False, repr=False)
class Expr(metaclass=Interned):
    dtype: torch.dtype
    operands: tuple[Expr, ...] = field(init=False)  # the arguments, and the loaded values in the indices
    axes: frozenset[Axis] = field(init=False)  # what the value varies with

    def __post_init__(self) -> None:
        operands = self.arguments
        axes: frozenset[Axis] = frozenset()
        bound = self.bound
        if indices := self.indices:
            atoms = [atom for index in indices for atom in index.atoms()]
            operands += tuple(atom.value for atom in atoms if isinstance(atom, Loaded))
            axes = frozenset(atom for atom in atoms if isinstance(atom, Axis))
        for operand in operands:
            if not (more := operand.axes) <= axes:
                axes = more if axes <= more else axes | more
        self.__dict__.update(operands=operands, axes=axes - bound if bound else axes)

    @property
    def bound(self) -> frozenset[Axis] | None:
        """The axes that it runs over, and so does not vary with."""
        return None

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Expr):
    value: Number
    text: str  # tells -0.0 from 0.0


def literal(value: Number, dtype: torch.dtype) -> Literal:
    value = convert_number(value, dtype)
    return Literal(dtype, value, repr(value))


@dataclass(frozen=True, eq=False, repr=False)
class Parameter(Expr):
    """The number passed as input `slot`, or its "real" or "imag" part."""

    slot: int
    part: str


@dataclass(frozen=True, eq=False, repr=False)
class GeneratorState(Expr):
    """The "seed" or "offset" that this call took from torch's generator."""

    field: str


@dataclass(frozen=True, eq=False, repr=False)
class Position(Expr):
    """An index as a value."""

    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return Position(self.dtype, move(self.index))


@dataclass(frozen=True, eq=False, repr=False)
class Holds(Expr):
    mask: Mask

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.mask

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return Holds(self.dtype, tuple(map(move, self.mask)))


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """An element of a buffer. Where the mask fails nothing is read, and the value does not matter."""

    buffer: Buffer
    offset: Index
    mask: Mask

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *self.mask)

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return Load(self.dtype, self.buffer, move(self.offset), tuple(map(move, self.mask)))


@dataclass(frozen=True, eq=False, repr=False)
class Clamped(Expr):
    """A user's index forced into `range(extent)`. One outside it, where the mask holds, is reported."""

    value: Expr
    extent: Size
    mask: Mask

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (self.value,)

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.mask

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return Clamped(self.dtype, rename(self.value), self.extent, tuple(map(move, self.mask)))


@dataclass(frozen=True, eq=False, repr=False)
class Op(Expr):
    """An op of the element-wise table, "cast", or a random draw of (seed, offset, position)."""

    name: str
    inputs: tuple[Expr, ...]

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.inputs

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return Op(self.dtype, self.name, tuple(map(rename, self.inputs)))


DRAWS = ("uniform", "normal")


@dataclass(frozen=True, eq=False, repr=False)
class Reduced(Expr):
    """The state of a reduction over the axes of `over`. Only a `Field` reads it."""

    kind: str
    inputs: tuple[Expr, ...]
    over: frozenset[Axis]

    @property
    def bound(self) -> frozenset[Axis]:
        return self.over

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.inputs

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        moved = (move(Index({axis: 1})) for axis in self.over)
        over = frozenset(a for index in moved for a in index.atoms() if isinstance(a, Axis))
        return Reduced(self.dtype, self.kind, tuple(map(rename, self.inputs)), over)


@dataclass(frozen=True, eq=False, repr=False)
class Ordered(Reduced):
    """A batch-invariant reduction. `position` numbers its elements, however its axes are split."""

    position: Index

    @property
    def along(self) -> tuple[Axis, ...]:
        return outermost_first(self.position)

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        position = move(self.position)
        over = frozenset(a for a in position.atoms() if isinstance(a, Axis))
        return Ordered(self.dtype, self.kind, tuple(map(rename, self.inputs)), over, position)


def outermost_first(position: Index) -> tuple[Axis, ...]:
    terms = position.terms
    return tuple(sorted((a for a in terms if isinstance(a, Axis)), key=lambda a: -value_of(terms[a])))


@dataclass(frozen=True, eq=False, repr=False)
class Field(Expr):
    state: Expr
    name: str

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (self.state,)

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return Field(self.dtype, rename(self.state), self.name)


@dataclass(frozen=True, eq=False, repr=False)
class Folded(Expr):
    """A reduction of `value` over the first `count` points of an axis of its own, which no nest has."""

    kind: str
    value: Expr
    axis: Axis
    count: Expr

    @property
    def bound(self) -> frozenset[Axis]:
        return frozenset([self.axis])

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.value, self.count

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return Folded(self.dtype, self.kind, rename(self.value), self.axis, rename(self.count))


@dataclass(frozen=True, eq=False, repr=False)
class Gemm(Expr):
    """An element of a large matrix product, over an axis of its own, which no nest has.

    The products of two loads are added up in float32, with the bias, and then rounded.
    """

    left: Expr
    right: Expr
    bias: Expr | None
    axis: Axis
    result: Buffer  # of the library call that it replaces

    @property
    def bound(self) -> frozenset[Axis]:
        return frozenset([self.axis])

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (self.left, self.right, *filter(None, [self.bias]))

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        bias = self.bias and rename(self.bias)
        return Gemm(self.dtype, rename(self.left), rename(self.right), bias, self.axis, self.result)


@dataclass(frozen=True, eq=False, repr=False)
class Placeholder(Expr):
    """In a scan's combining function: one of the values of the earlier or the later element."""

    is_later: bool
    number: int


@dataclass(frozen=True)
class Ranking:
    """How a sort orders (value, index) pairs, of which the first `count` are wanted."""

    descending: bool
    count: Size
    has_small_indices: bool  # under 2^15


@dataclass(frozen=True, eq=False, repr=False)
class RowOp(Expr):
    """A scan or a sort, which gives each `position` of a row results that depend on the others' inputs.

    `how` is the scan's combining function, with an expression for each input, or the sort's order.
    """

    inputs: tuple[Expr, ...]
    position: Index
    how: tuple[Expr, ...] | Ranking

    @property
    def along(self) -> tuple[Axis, ...]:
        return outermost_first(self.position)

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.inputs

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.position,)

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return RowOp(self.dtype, tuple(map(rename, self.inputs)), move(self.position), self.how)


@dataclass(frozen=True, eq=False, repr=False)
class RowResult(Expr):
    """What a `RowOp` has made of one of its inputs."""

    state: Expr
    number: int

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (self.state,)

    def rebuild(self, rename: Rename, move: Move) -> Expr:
        return RowResult(self.dtype, rename(self.state), self.number)


def decided(e: Expr) -> Expr:
    """Without the conditions that bounds decide."""
    match e:
        case Holds():
            mask = open_conditions(e.mask)
            return Holds(e.dtype, mask) if mask else literal(mask is not None, torch.bool)
        case Load():
            mask = open_conditions(e.mask)
            return literal(0, e.dtype) if mask is None else Load(e.dtype, e.buffer, e.offset, mask)
        case Op(name="where", inputs=(Literal(value=holds), chosen, other)):
            return chosen if holds else other
    return e


_operands = attrgetter("operands")


def walk(roots: Iterable[Expr], stop: Callable[[Expr], Any] | None = None) -> list[Expr]:
    """Operands first. Where `stop` holds, the expression is listed and its operands are not."""
    return post_order(roots, _operands, stop)


def rewrite(
    roots: Iterable[Expr], axes: Mapping[Axis, Index], replace: Callable[[Expr], Expr] = lambda e: e
) -> dict[Expr, Expr]:
    """Old to new, for all under `roots`: substitutes the axes, then offers each result to `replace`."""
    new: dict[Expr, Expr] = {}
    moved = frozenset(axes)

    def loaded(atom: Loaded) -> Loaded:
        return Loaded(new[atom.value], atom.extent)

    moves: dict[Index, Index] = {}

    def move(index: Index) -> Index:
        return moves.get(index) or moves.setdefault(index, index.substitute(axes, loaded))

    for e in walk(roots):
        changes = not moved.isdisjoint(e.over | e.axes if isinstance(e, Reduced) else e.axes)
        if changes or any(new[operand] is not operand for operand in e.operands):
            new[e] = replace(e.rebuild(new.__getitem__, move))
        else:
            new[e] = replace(e)
    return new
