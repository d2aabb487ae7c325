"""A loop nest: the stores that one kernel makes, as scalar expressions over shared axes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusionfe.ir.expr import Expr, Folded, Gemm, Load, Mask, Op, Reduced, RowOp, rewrite, walk
from fusionfe.ir.index import ZERO, Axis, Index, Loaded
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import value_of
from fusionfe.records.reduction_kinds import ATTEND, DOT
from fusionfe.records.table import OPS

TAP = "fma"
"""The op that adds one product of a convolution to its total. Nothing else makes it."""

MOST_TAPS = 64


def instructions(op: str) -> int:
    """Roughly, for one element."""
    return OPS[op].cost if op in OPS else 1


@dataclass(frozen=True)
class Store:
    """`value` goes to `offset`, which may have loaded values, where the mask holds."""

    buffer: Buffer
    offset: Index
    value: Expr
    mask: Mask = ()
    combine: str | None = None  # the kind of reduction that joins the value with what is there
    is_atomic: bool = False
    entry: Index = ZERO  # Numbers a scatter's values: two of them count twice, even if all else is equal.

    @cached_property
    def address(self) -> Load:
        """The element that is written, as if it were read."""
        return Load(self.buffer.dtype, self.buffer, self.offset, self.mask)

    @property
    def axes(self) -> frozenset[Axis]:
        if not self.entry.terms:
            return self.address.axes
        return self.address.axes.union(atom for atom in self.entry.atoms() if isinstance(atom, Axis))

    @property
    def operands(self) -> tuple[Expr, ...]:
        """The loaded values in the offset and the mask."""
        return self.address.operands

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.value, *self.address.operands)


Access = Load | Store


def points(axes: Iterable[Axis]) -> int:
    """How many points the axes span at their present sizes: an estimate, with no guard."""
    count = 1
    for axis in axes:
        count *= axis.extent if type(axis.extent) is int else value_of(axis.extent)
    return count


def traffic(access: Access) -> int:
    """Bytes that an access moves if caches serve all repeats."""
    return min(points(access.axes) * access.buffer.dtype.itemsize, access.buffer.nbytes)


def stride(access: Access, axis: Axis) -> int:
    """The first step along an axis, in elements: an estimate, with no guard."""
    return abs(access.offset.evaluate({axis: 1}) - access.offset.evaluate({}))


def _loaded_steps(access: Access) -> Iterator[tuple[Axis, int]]:
    """The axes along which a loaded index changes, each with the elements that one of its units moves."""
    for atom, coefficient in access.offset.terms.items():
        if isinstance(atom, Loaded):
            yield from ((axis, abs(value_of(coefficient))) for axis in atom.value.axes)


def memory_order(
    axes: Sequence[Axis], accesses: Iterable[Access], store_weight: float = 1
) -> tuple[Axis, ...]:
    """Outermost first. Heavier accesses decide first. An axis that picks rows stays outside them."""
    order: list[Axis] = []
    within: dict[Axis, list[Axis]] = {axis: [] for axis in axes}
    accesses = sorted(accesses, key=lambda a: -traffic(a) * (store_weight if isinstance(a, Store) else 1))
    for access in accesses:
        if len(order) == len(axes):
            break
        steps = {axis: stride(access, axis) for axis in axes}
        place = len(order)
        for axis in sorted((a for a in axes if steps[a]), key=steps.__getitem__):
            if axis in order:
                place = order.index(axis)
            else:
                place = min((place, *map(order.index, within[axis])))
                order.insert(place, axis)
        for axis, step in _loaded_steps(access):
            if axis in within:
                within[axis] += (a for a in axes if 0 < steps[a] < step)
    rest = [axis for axis in axes if axis not in order]
    if rest and order and points(rest) == 2 == stride(accesses[0], order[-1]):
        return (*order, *rest)  # The two parts of a complex number, of which each needs both.
    return (*rest, *order)


@dataclass(frozen=True, eq=False)
class Nest:
    """Each reduction names its own axes. A store that lacks some axes is made where those are zero."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    is_unrolled: bool = False  # Each point stands for a tile, which is written out.

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk(root for store in self.stores for root in store.roots)

    @cached_property
    def loads(self) -> list[Load]:
        return [e for e in self.exprs if isinstance(e, Load)]

    @cached_property
    def reductions(self) -> list[Reduced]:
        return [e for e in self.exprs if isinstance(e, Reduced)]

    @cached_property
    def products(self) -> list[Reduced]:
        return [e for e in self.reductions if e.kind == DOT.name]

    @cached_property
    def attentions(self) -> list[Reduced]:
        return [e for e in self.reductions if e.kind == ATTEND.name]

    @cached_property
    def gemms(self) -> list[Gemm]:
        return [e for e in self.exprs if isinstance(e, Gemm)]

    @cached_property
    def taps(self) -> list[Op]:
        return [e for e in self.exprs if isinstance(e, Op) and e.name == TAP]

    @cached_property
    def row_ops(self) -> list[RowOp]:
        return [e for e in self.exprs if isinstance(e, RowOp)]

    @cached_property
    def folds(self) -> list[Folded]:
        return [e for e in self.exprs if isinstance(e, Folded)]

    @property
    def is_elementwise(self) -> bool:
        return not (self.reductions or self.row_ops or self.folds or self.gemms)

    @property
    def accesses(self) -> list[Access]:
        """Those that threads make. TMA copies the operands of large products."""
        if not self.gemms:
            return [*self.loads, *self.stores]
        return [*(load for load in self.loads if load.axes.issubset(self.axes)), *self.stores]

    @cached_property
    def order(self) -> tuple[Axis, ...]:
        """A scattered store costs more than a load, and far more than one that goes through a tile."""
        return memory_order(
            self.axes, self.accesses, store_weight=1.5 if self.reductions or self.row_ops else 32
        )

    @cached_property
    def reads(self) -> dict[Buffer, int]:
        """Bytes read of each buffer."""
        total: dict[Buffer, int] = {}
        for load in self.loads:
            total[load.buffer] = min(total.get(load.buffer, 0) + traffic(load), load.buffer.nbytes)
        return total

    @cached_property
    def nbytes(self) -> int:
        return sum(self.reads.values()) + sum(map(traffic, self.stores))

    @cached_property
    def instructions(self) -> int:
        return sum(instructions(e.name) for e in self.exprs if isinstance(e, Op))

    @cached_property
    def large(self) -> list[Access]:
        """The accesses that make the memory traffic: few points share an element, so no cache serves them."""
        total = points(self.axes)
        return [access for access in self.accesses if 4 * points(access.axes) > total]

    @property
    def large_loads(self) -> list[Load]:
        return [access for access in self.large if isinstance(access, Load)]

    def is_transposed(self, access: Access) -> bool:
        """Contiguous along another axis than the nest's fastest."""
        return (
            len(self.axes) > 1
            and stride(access, self.order[-1]) > 1
            and any(stride(access, axis) == 1 for axis in self.axes)
        )

    def rewritten(
        self,
        axes: Sequence[Axis],
        mapping: Mapping[Axis, Index],
        replace: Callable[[Expr], Expr] = lambda e: e,
    ) -> Nest:
        new = rewrite((root for store in self.stores for root in store.roots), mapping, replace)

        def move(index: Index) -> Index:
            return index.substitute(mapping, lambda atom: Loaded(new[atom.value], atom.extent))

        stores = (
            Store(
                s.buffer,
                move(s.offset),
                new[s.value],
                tuple(map(move, s.mask)),
                s.combine,
                s.is_atomic,
                move(s.entry),
            )
            for s in self.stores
        )
        return Nest(tuple(axes), tuple(stores))


@dataclass(frozen=True)
class HorizontalFusion:
    """Unrelated nests that may run at the same time, and so can share a launch."""

    nests: tuple[Nest, ...]

    @property
    def stores(self) -> list[Store]:
        return [store for nest in self.nests for store in nest.stores]

    @property
    def reads(self) -> dict[Buffer, int]:
        return sum((Counter(nest.reads) for nest in self.nests), Counter())
