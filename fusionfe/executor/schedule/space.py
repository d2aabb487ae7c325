"""A nest's axes flattened into a few dimensions, and how each access looks to a vector along the last."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass

from fusionfe.ir.expr import Load
from fusionfe.ir.graph import CallerMemory
from fusionfe.ir.index import ZERO, Axis, Index, at, unflatten
from fusionfe.ir.layout import VECTOR_BYTES, Buffer
from fusionfe.ir.nest import Access, Nest, Store, traffic
from fusionfe.ir.sizes import Size, exact_quotient, product, same

Dims = tuple[tuple[Axis, ...], ...]

_SHORTEST_PEELED = 32  # vectors in a row; shorter rows get narrower vectors instead
_SHORTEST_PEELED_RUN = 12  # The same where a row has many runs, whose ends share the threads.


def length(axes: Iterable[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def heaviest(accesses: Iterable[Access]) -> Access | None:
    """The access whose alignment matters most."""
    return max(accesses, key=lambda access: (isinstance(access, Store), traffic(access)), default=None)


class Form(enum.Enum):
    SCALAR = enum.auto()  # one element serves all lanes
    ALIGNED = enum.auto()
    UNALIGNED = enum.auto()  # contiguous, with room to read past both ends
    SCATTERED = enum.auto()


@dataclass(frozen=True)
class Peeling:
    """What is known of a vector in a peeled run, and the index algebra cannot tell.

    It lies at `position` in its run, at least a vector less one from both ends, and `start + position` is a
    multiple of its width.
    """

    start: Index
    position: Index


def form_of(access: Load, lane: Axis, peeling: Peeling | None = None) -> Form:
    """For an access that is written in the variables of a kernel."""
    if any(lane in operand.axes for operand in access.operands):
        return Form.SCATTERED
    if lane not in access.offset.atoms():
        return Form.SCALAR
    first = access.offset - at(lane)
    if lane in first.atoms():
        return Form.SCATTERED
    if _is_aligned(access.buffer, first, int(lane.extent)):
        return Form.ALIGNED
    if peeling is None or not set(peeling.position.terms).isdisjoint((first - peeling.position).atoms()):
        return Form.SCATTERED
    if _is_aligned(access.buffer, first - peeling.position - peeling.start, int(lane.extent)):
        return Form.ALIGNED
    return Form.SCATTERED if access.mask or access.operands else Form.UNALIGNED


def window_of(access: Load, lane: Axis) -> tuple[Index, int] | None:
    """An aligned run of memory that has the elements of all lanes, as its first offset and its length.

    That serves lanes which take every other element, or each element twice. It lies wholly in the buffer.
    """
    if access.operands or lane not in access.offset.atoms():
        return None
    first = access.offset.substitute({lane: ZERO})
    within = access.offset - first
    if any(isinstance(atom, Axis) and atom is not lane for atom in within.atoms()):
        return None
    layout, (low, high) = access.buffer.layout, within.bounds
    if not (isinstance(low, int) and isinstance(high, int) and isinstance(first.constant, int)) or low < 0:
        return None
    length = 1 << high.bit_length()
    skipped, itemsize = first.constant % length, access.dtype.itemsize
    first -= skipped
    is_dense = length * itemsize <= min(int(lane.extent), 4) * VECTOR_BYTES and length <= 8 * int(lane.extent)
    if not is_dense or skipped + high >= length or not _is_aligned(access.buffer, first, length):
        return None
    if not isinstance(access.buffer, CallerMemory) and not same(
        layout.span, layout.without_expansion().numel
    ):
        return None  # Its gaps have never been written.
    return (first, length) if first.bounds[0] >= 0 and first.bounds[1] + length <= layout.span else None


def _is_aligned(buffer: Buffer, first: Index, width: int) -> bool:
    piece = min(width * buffer.dtype.itemsize, VECTOR_BYTES)
    return buffer.alignment >= piece and first.is_multiple(piece // buffer.dtype.itemsize)


@dataclass(frozen=True)
class Peel:
    """The last dimension as runs that are contiguous in memory. Each has aligned vectors between two ends."""

    space: Space  # with one more dimension: the last two count the runs, and the elements of one
    start: Index  # the offset of a run's first element in the heaviest access
    vectors: Size  # the most in a run

    @property
    def runs(self) -> Size:
        return self.space.axes[-2].extent

    @property
    def length(self) -> Size:
        return self.space.axes[-1].extent


class Space:
    def __init__(self, nest: Nest, dims: Dims) -> None:
        self.nest, self.dims = nest, dims
        self.axes = tuple(Axis(length(axes), "dim") for axes in dims)
        self._digits = {
            axis: digit
            for axes, flat in zip(dims, self.axes)
            for axis, digit in zip(axes, unflatten(at(flat), [a.extent for a in axes]))
        }
        self._flat: dict[Index, Index] = {}
        self._peels: dict[int, Peel | None] = {}

    def flat(self, index: Index) -> Index:
        """In terms of `axes`."""
        if index not in self._flat:
            self._flat[index] = index.substitute(self._digits)
        return self._flat[index]

    def _by_lane(self, access: Access, vector: int, dim: int) -> tuple[Index, Axis]:
        axis, lane = self.axes[dim], Axis(vector)
        position = at(Axis(axis.extent // vector)) * vector + at(lane)
        return self.flat(access.offset).substitute({axis: position}), lane

    def has_window(self, load: Access, vector: int, dim: int = -1) -> bool:
        """For vectors that divide the dimension. Masked loads do better in the batches of scattered ones."""
        if isinstance(load, Store) or load.operands or load.mask or dim != -1:
            return False
        offset, lane = self._by_lane(load, vector, dim)
        return window_of(Load(load.dtype, load.buffer, offset, ()), lane) is not None

    def form(self, access: Access, vector: int, dim: int = -1) -> Form:
        """For vectors that divide the dimension. Loaded values in the offset count as uniform."""
        offset, lane = self._by_lane(access, vector, dim)
        if lane not in offset.atoms():
            return Form.SCALAR
        if same(offset.terms.get(lane, 0), -1):  # The vectorising pass turns it round.
            offset = offset.substitute({lane: at(lane) * -1 + (vector - 1)})
        first = offset - at(lane)
        whole = lane not in first.atoms() and _is_aligned(access.buffer, first, vector)
        return Form.ALIGNED if whole else Form.SCATTERED

    def aligned_vector(self, widest: int, lead: Access | None = None, dim: int = -1) -> int:
        """The widest vector in which an access, by default the heaviest, is whole and aligned."""
        lead, vector = lead or heaviest(self.nest.large), widest
        while vector > 1 and (
            exact_quotient(self.axes[dim].extent, vector) is None
            or (
                lead
                and self.form(lead, vector, dim) == Form.SCATTERED
                and not self.has_window(lead, vector, dim)
            )
        ):
            vector //= 2
        return vector

    def peel(self, vector: int) -> Peel | None:
        """How the last dimension can be read in such vectors, if it takes peeling and that is possible."""
        if vector not in self._peels:
            self._peels[vector] = self._find_peel(vector) if vector > 1 and self.dims[-1] else None
        return self._peels[vector]

    def _find_peel(self, vector: int) -> Peel | None:
        *others, axes = self.dims
        for cut in range(len(axes)):
            space = space_of(self.nest, (*others, axes[:cut], axes[cut:]))
            if starts := space._run_starts():
                break
        else:
            return None
        run = space.axes[-1].extent
        aligned = {
            access: start for access, start in starts.items() if access.buffer.alignment == VECTOR_BYTES
        }
        whole = exact_quotient(run, vector) is not None
        if whole and len(aligned) == len(starts) and all(s.is_multiple(vector) for s in starts.values()):
            return None
        if run < (_SHORTEST_PEELED_RUN if cut else _SHORTEST_PEELED) * vector:
            return None
        lead = heaviest(aligned)
        # The margins let `load_unaligned` read past both ends of any vector.
        return Peel(space, aligned[lead] if lead else ZERO, (run - 2 * (vector - 1)) // vector)

    def run_start(self, access: Access) -> Index | None:
        """The first offset of an access that walks the whole last dimension contiguously."""
        if access.mask or access.operands:
            return None
        start = self.flat(access.offset) - at(self.axes[-1])
        return None if self.axes[-1] in start.atoms() else start

    def _run_starts(self) -> dict[Access, Index]:
        return {access: start for access in self.nest.large if (start := self.run_start(access)) is not None}


space_of = functools.lru_cache(maxsize=64)(Space)
