"""A nest's axes as a matrix of kept by swept points, and how each access looks to a vector in it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fusionfe.executor.nest import Access, points, stride, traffic
from fusionfe.executor.plan.plan import Infeasible
from fusionfe.executor.plan.work import Work
from fusionfe.ir.expr import Load, Mask
from fusionfe.ir.index import Axis, Index, at, open_conditions, unflatten
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.sizes import Size, exact_quotient, product

_FEWEST_SWEPT = 16  # Fewer points do not repay a tile, or values hoisted out of the sweep.
_LONG_ROW = 2048  # elements


def _length(axes: Sequence[Axis]) -> Size:
    return product(axis.extent for axis in axes)


class Space:
    """In a columns layout, reduced axes that are faster than all kept ones count as kept.

    Threads then accumulate each of those `fold` columns apart, and the combine folds them into one group.
    This gives full vectors to channels-last group norm, and to batch norm on 7x7 images.
    """

    def __init__(self, work: Work, columns: bool) -> None:
        self.work = work
        self.columns = columns
        order = work.nest.order
        swept = set(work.over or order)
        folded: list[Axis] = []
        if columns and work.over:
            while order[-1 - len(folded)] in swept and len(folded) < len(order) - 1:
                folded.append(order[-1 - len(folded)])
            swept.difference_update(folded)
        elif columns:
            swept = self._transposed_run() or self._broadcast_axes()
        elif not work.over:
            swept = self._ragged_run() or swept
        self.kept = tuple(axis for axis in order if axis not in swept)
        self.swept = tuple(axis for axis in order if axis in swept)
        if columns and not work.over and self.transposed:
            self.swept = tuple(sorted(self.swept, key=lambda axis: -stride(self.transposed[0], axis)))
        if columns and (work.sides or not self.swept or len(folded) == len(self.kept)):
            raise Infeasible("the nest has no columns")
        self.folded = _length(folded)
        self.group = Axis(_length(self.kept), "group")
        self.element = Axis(_length(self.swept), "element")
        self._digits = {
            axis: digit
            for axes, flat in ((self.kept, self.group), (self.swept, self.element))
            for axis, digit in zip(axes, unflatten(at(flat), [a.extent for a in axes]))
        }
        self._flat: dict[Index, Index] = {}

    @property
    def fold(self) -> int:
        """A kernel that folds is specialised on how many columns make a group."""
        return int(self.folded)

    @cached_property
    def transposed(self) -> list[Load]:
        """Large loads that are contiguous along one and the same other axis than the nest's fastest."""
        nest = self.work.nest
        loads = [e for e in self.work.large_loads if nest.is_transposed(e) and not e.mask and not e.operands]
        if self.work.over or not loads:
            return []
        fastest = next(axis for axis in nest.axes if stride(max(loads, key=traffic), axis) == 1)
        return [load for load in loads if stride(load, fastest) == 1]

    def _transposed_run(self) -> set[Axis]:
        run: list[Axis] = []
        order = self.work.nest.order
        for axis in (
            sorted(order[:-1], key=lambda a: stride(self.transposed[0], a)) if self.transposed else ()
        ):
            if stride(self.transposed[0], axis) == points(run):
                run.append(axis)
        return set(run)

    def _ragged_run(self) -> set[Axis]:
        """Long rows that vectors do not divide. Swept one by one, no pack straddles two of them."""
        nest = self.work.nest
        run = list(nest.order[-1:])
        for axis in reversed(nest.order[:-1]):
            if any(stride(a, axis) != stride(a, run[0]) * points(run) for a in nest.accesses):
                length = _length(run)
                return set(run) if exact_quotient(length, 8) is None and length >= _LONG_ROW else set()
            run.append(axis)
        return set()

    def _broadcast_axes(self) -> set[Axis]:
        """Axes along which small operands, such as a channel's scale, stay the same."""
        nest = self.work.nest
        swept = set(nest.order[:-1])
        for load in sorted(nest.loads, key=lambda e: not e.axes.issuperset(nest.order[-1:])):
            if points(swept - load.axes) >= _FEWEST_SWEPT:
                swept -= load.axes
        return swept

    @property
    def vectorised(self) -> Axis:
        return self.group if self.columns else self.element

    def flat(self, index: Index) -> Index:
        """In terms of `group` and `element`."""
        if index not in self._flat:
            self._flat[index] = index.substitute(self._digits)
        return self._flat[index]

    def row_start(self, access: Access) -> Index | None:
        """The offset of the first swept element, if the access walks the whole sweep contiguously."""
        start = self.flat(access.offset) - at(self.element)
        indirect = isinstance(access, Load) and (access.mask or access.operands)
        return None if indirect or self.element in start.atoms() else start


class Form(enum.Enum):
    SCALAR = enum.auto()  # one element serves all lanes
    ALIGNED = enum.auto()
    UNALIGNED = enum.auto()  # contiguous, with room to read past both ends
    SCATTERED = enum.auto()


@dataclass(frozen=True)
class Frame:
    """The point of the space that a thread works on, in variables of the kernel."""

    space: Space
    group: Index
    element: Index
    lane: Axis
    aligned_start: Index | None = None  # In peeled rows: packs are aligned for accesses that start here.

    @property
    def width(self) -> int:
        return int(self.lane.extent)

    def place(self, index: Index) -> Index:
        space = self.space
        return space.flat(index).substitute({space.group: self.group, space.element: self.element})

    def conditions(self, mask: Mask) -> Mask | None:
        """Open conditions, free of the lane where a pack is all in or all out; None if they cannot hold."""
        placed = [self.place(condition) for condition in mask]
        coarse = [condition // self.width for condition in placed]
        return open_conditions(
            c if self.has_lane(p) and not self.has_lane(c) else p for p, c in zip(placed, coarse)
        )

    def has_lane(self, *indices: Index) -> bool:
        return any(self.lane in index.atoms() for index in indices)

    def starts_on_multiple(self, index: Index, count: int) -> bool:
        """Whether an index counts along a peeled row, with each pack starting on a multiple of `count`."""
        if self.aligned_start is None or self.width % count:
            return False
        start = self.space.flat(index) - at(self.space.element)
        return self.space.element not in start.atoms() and (start - self.aligned_start).is_multiple(count)

    def form(self, access: Access) -> Form:
        """For an access whose loaded indices, if any, are the same in all lanes."""
        offset = self.place(access.offset)
        if not self.has_lane(offset):
            return Form.SCALAR
        first = offset - at(self.lane)
        if self.has_lane(first):
            return Form.SCATTERED
        itemsize = access.buffer.dtype.itemsize
        piece = min(self.width * itemsize, VECTOR_BYTES)
        start = None if self.aligned_start is None else self.space.row_start(access)
        if start is not None and self.aligned_start is not None:
            first = start - self.aligned_start
        if access.buffer.alignment >= piece and first.is_multiple(piece // itemsize):
            return Form.ALIGNED
        return Form.SCATTERED if start is None else Form.UNALIGNED


def packed_frame(space: Space, vector: int, packs: Size) -> tuple[Frame, Axis, Axis]:
    """A frame of whole packs, with its variables for the kept and the swept position."""
    lane = Axis(vector, "k")
    if space.columns:
        kept, swept = Axis(packs, "column"), Axis(space.element.extent, "j")
        return Frame(space, at(kept) * vector + at(lane), at(swept), lane), kept, swept
    kept, swept = Axis(space.group.extent, "row"), Axis(packs, "j")
    return Frame(space, at(kept), at(swept) * vector + at(lane), lane), kept, swept
