"""Joins two nests into one, by splitting and pairing their axes until their common accesses agree."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fusionfe.executor.segment.unroll import unrolled_for
from fusionfe.ir.expr import Expr, Load
from fusionfe.ir.graph import CallerMemory, Initial
from fusionfe.ir.index import Axis, Index, at, flatten
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Access, Nest, traffic
from fusionfe.ir.sizes import Size, exact_quotient, same, value_of


class Refusal(Exception):
    """Why two steps cannot share a kernel, as a clause that can follow "because"."""


@dataclass(frozen=True)
class _Pairing:
    mapping: dict[Axis, Index]  # the axes of both nests, in terms of the three lists below
    common: tuple[Axis, ...]
    left: tuple[Axis, ...]  # in the first nest alone
    right: tuple[Axis, ...]

    def aligned(self, first: Index, second: Index, may_flip: bool = False) -> _Pairing | None:
        """A finer pairing under which the two offsets differ by a constant at most."""
        pairing = self
        while terms := (first.substitute(pairing.mapping) - second.substitute(pairing.mapping)).terms:
            left = [axis for axis in pairing.left if axis in terms]
            right = [axis for axis in pairing.right if axis in terms]
            if not left or not right or len(left) + len(right) < len(terms):
                return None
            a, b = (min(side, key=lambda axis: abs(value_of(terms[axis]))) for side in (left, right))
            is_flipped = may_flip and terms[a] == terms[b] and a.extent == b.extent
            if terms[a] != -terms[b] and not is_flipped:
                return None
            if a.extent == b.extent:
                partner = at(a) * -1 + (a.extent - 1) if is_flipped else at(a)
                joined = pairing._replaced(b, partner, ())._replaced(a, at(a), ())
                pairing = _Pairing(joined.mapping, (*joined.common, a), joined.left, joined.right)
            elif finer := pairing._split(a, b.extent) or pairing._split(b, a.extent):
                pairing = finer
            else:
                return None
        return pairing

    def _split(self, axis: Axis, inner: Size) -> _Pairing | None:
        outer = exact_quotient(axis.extent, inner)
        if outer is None or same(outer, 1):
            return None
        high, low = Axis(outer), Axis(inner)
        return self._replaced(axis, at(high) * inner + at(low), (high, low))

    def _replaced(self, axis: Axis, index: Index, by: tuple[Axis, ...]) -> _Pairing:
        def swap(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
            return tuple(new for old in axes for new in (by if old is axis else (old,)))

        mapping = {old: new.substitute({axis: index}) for old, new in self.mapping.items()}
        if index != at(axis):
            mapping[axis] = index
        return _Pairing(mapping, self.common, swap(self.left), swap(self.right))


def memory_of(buffer: Buffer) -> Buffer | int:
    """Equal for buffers that have the same address."""
    if isinstance(buffer, Initial):
        return buffer.target
    return buffer.slot if isinstance(buffer, CallerMemory) else buffer


def _links(first: Nest, second: Nest) -> Iterator[tuple[Access, Access]]:
    """Accesses to the same memory: what flows from one nest to the other, then the rest by size."""
    accesses: dict[object, Access] = {memory_of(a.buffer): a for a in first.accesses}
    pairs = [(accesses[key], b) for b in second.accesses if (key := memory_of(b.buffer)) in accesses]
    made = {store.buffer for store in first.stores}
    return iter(sorted(pairs, key=lambda pair: (pair[1].buffer not in made, -traffic(pair[1]))))


def _flat(axes: tuple[Axis, ...]) -> Index:
    return flatten([at(axis) for axis in axes], [axis.extent for axis in axes])


def merge(
    first: Nest,
    second: Nest,
    needed: Callable[[Buffer], bool],
    may_nest: bool = False,
    may_repeat: bool = False,
) -> Nest:
    """`second` may read what `first` stores. Of those buffers, only the `needed` ones are still stored.

    With `may_nest`, `second` may reduce the results of `first` further. With `may_repeat`, the reductions of
    `first` are made again along the other's extra axes.
    """
    first = unrolled_for(first, second, needed)
    pairing = _Pairing({}, (), first.order, second.order)
    for a, b in _links(first, second):
        if pairing.left and pairing.right:
            pairing = pairing.aligned(a.offset, b.offset, may_flip=bool(first.row_ops)) or pairing
    if pairing.left and pairing.right:
        rest = pairing.aligned(_flat(pairing.left), _flat(pairing.right))
        if rest is None:
            raise Refusal("they loop over different shapes")
        pairing = rest
    nests = may_nest and any(r.over == set(pairing.left) for r in first.reductions)
    if (pairing.left and not second.is_elementwise and not nests) or (
        pairing.right and not first.is_elementwise and not may_repeat
    ):
        raise Refusal("a reduction would be repeated along the other's extra axes")

    axes = pairing.left + pairing.right + pairing.common
    if not pairing.mapping.keys().isdisjoint(first.axes):
        first = first.rewritten(axes, pairing.mapping)
    made = {store.buffer for store in first.stores}
    values = {(store.buffer, store.offset): store.value for store in first.stores if not store.mask}

    def forward(e: Expr) -> Expr:
        if not isinstance(e, Load) or e.buffer not in made:
            return e
        if (e.buffer, e.offset) not in values:
            raise Refusal("a result is read at other positions than those at which it is made")
        return values[e.buffer, e.offset]

    second = second.rewritten(axes, pairing.mapping, forward)
    return Nest(axes, (*(store for store in first.stores if needed(store.buffer)), *second.stores))
