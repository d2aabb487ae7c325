"""A loop nest: the stores that one kernel makes, as scalar expressions over shared axes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusionfe.ir.expr import DRAWS, Expr, Load, Op, Reduced, rewrite, walk
from fusionfe.ir.index import Axis, Index
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import value_of

LAUNCH_BYTES = 8 << 20
"""A launch costs about as much time as moving this."""

# Rough instruction counts. All other ops count as one.
_LONG_OPS = "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh pow erf erfc erfinv erfcinv lgamma"
_MEDIUM_OPS = "div truediv reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p tanh sigmoid silu"
OP_COSTS = dict.fromkeys([*_LONG_OPS.split(), *DRAWS], 25) | dict.fromkeys(_MEDIUM_OPS.split(), 6)


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Index
    value: Expr

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(a for a in self.offset.atoms() if isinstance(a, Axis))


Access = Load | Store


def points(axes: Iterable[Axis]) -> int:
    """How many points the axes span at their present sizes: an estimate, with no guard."""
    return math.prod(value_of(axis.extent) for axis in axes)


def traffic(access: Access) -> int:
    """Bytes that an access moves if caches serve all repeats."""
    return min(points(access.axes) * access.buffer.dtype.itemsize, access.buffer.nbytes)


def stride(access: Access, axis: Axis) -> int:
    """The first step along an axis, in elements: an estimate, with no guard."""
    return abs(access.offset.evaluate({axis: 1}) - access.offset.evaluate({}))


def memory_order(
    axes: Sequence[Axis], accesses: Iterable[Access], store_weight: float = 1
) -> tuple[Axis, ...]:
    """Outermost first. Heavier accesses decide first."""
    order: list[Axis] = []
    for access in sorted(accesses, key=lambda a: -traffic(a) * (store_weight if isinstance(a, Store) else 1)):
        if len(order) == len(axes):
            break
        steps = {axis: stride(access, axis) for axis in axes}
        place = len(order)
        for axis in sorted((a for a in axes if steps[a]), key=steps.__getitem__):
            if axis in order:
                place = order.index(axis)
            else:
                order.insert(place, axis)
    return (*(axis for axis in axes if axis not in order), *order)


@dataclass(frozen=True, eq=False)
class Nest:
    """Each reduction spans all the axes. A store that lacks some is made where those are zero."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[Load]:
        return [e for e in self.exprs if isinstance(e, Load)]

    @cached_property
    def reductions(self) -> list[Reduced]:
        return [e for e in self.exprs if isinstance(e, Reduced)]

    @property
    def accesses(self) -> list[Access]:
        return [*self.loads, *self.stores]

    @cached_property
    def order(self) -> tuple[Axis, ...]:
        """A scattered store costs more than a load, and far more than one that goes through a tile."""
        return memory_order(self.axes, self.accesses, store_weight=1.5 if self.reductions else 32)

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
        return sum(OP_COSTS.get(e.name, 1) for e in self.exprs if isinstance(e, Op))

    def is_large(self, access: Access) -> bool:
        """Few points share an element, so caches do not serve it."""
        return 4 * points(access.axes) > points(self.axes)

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
        new = rewrite((store.value for store in self.stores), mapping, replace)
        stores = (Store(s.buffer, s.offset.substitute(mapping), new[s.value]) for s in self.stores)
        return Nest(tuple(axes), tuple(stores))


@dataclass(frozen=True)
class Bundle:
    """Nests that may run at the same time."""

    nests: tuple[Nest, ...]

    @property
    def stores(self) -> list[Store]:
        return [store for nest in self.nests for store in nest.stores]

    @property
    def reads(self) -> dict[Buffer, int]:
        return sum((Counter(nest.reads) for nest in self.nests), Counter())
