"""How the states of a reduction meet. That follows from the factors which the reduced axes hold."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusionfe.executor.schedule.schedule import WARP, Grid, Infeasible, Tiling
from fusionfe.executor.schedule.space import length
from fusionfe.ir.expr import Reduced
from fusionfe.ir.sizes import Size, product, same
from fusionfe.records.reduction_kinds import REDUCTION_KINDS


@dataclass(frozen=True)
class Dimension:
    """A tiling with all its factors worked out."""

    tiling: Tiling
    vectors: Size  # positions along it, of which a thread takes one at a time
    tiles: Size  # or, where blocks cover the length together, their number
    blocks: Size
    serial: Size

    @property
    def threads(self) -> int:
        return self.tiling.threads


class Meeting(enum.Enum):
    """Of the blocks that share a reduction."""

    NONE = "in one block"
    CLUSTER = "in a cluster"
    BARRIER = "at a grid barrier"
    LAST_BLOCK = "in the last block to finish"
    LAUNCH = "in a second launch"


@dataclass(frozen=True)
class Combine:
    """Reductions of one phase over the same axes. They share one struct, shuffles and barriers.

    A block's threads that share a result are neighbours (by rows), or lie `iteration_threads` apart (by
    columns).
    """

    reductions: tuple[Reduced, ...]
    reduced: tuple[int, ...]  # the dimensions that it reduces whole
    unrolled: tuple[int, ...]  # kept dimensions for each of whose serial steps a thread has its own states
    lanes: int  # states that a thread has for one vector
    fold: int  # So many neighbouring states of the last dimension make one result.
    by_rows: bool
    reduction_threads: int
    iteration_threads: int
    first_only: (
        bool  # The inputs are the same all along the swept dimension, and only its first thread adds them.
    )
    meeting: Meeting
    spanned: tuple[int, ...]  # the reduced dimensions that have several blocks
    blocks: Size  # along those

    @property
    def groups(self) -> int:
        """Results in a block, for one serial step."""
        return self.iteration_threads * self.lanes // self.fold

    @property
    def meets_blocks(self) -> bool:
        return self.meeting not in (Meeting.NONE, Meeting.LAUNCH)

    @property
    def is_local(self) -> bool:
        """Each thread has its totals already."""
        return self.reduction_threads == self.fold == 1 and not self.meets_blocks

    @property
    def state_bytes(self) -> int:
        """At least the size of the C++ struct."""
        kinds = [REDUCTION_KINDS[reduction.kind] for reduction in self.reductions]
        words = [kind.word_bytes(reduction.dtype) for kind, reduction in zip(kinds, self.reductions)]
        sizes = (len(kind.fields) * word for kind, word in zip(kinds, words))
        return sum(-(-size // max(words)) * max(words) for size in sizes)

    def scratch(self, threads: int, steps: int) -> dict[str, int]:
        """The states in each piece of shared memory, for a block of so many threads and serial steps."""
        if self.is_local:
            return {}
        pieces = {}
        if not self.by_rows:
            shuffles = WARP % self.iteration_threads == 0
            rows = threads // WARP if shuffles else self.reduction_threads
            pieces["cells"] = rows * self.iteration_threads * self.lanes
        elif self.reduction_threads > WARP:
            pieces["slots"] = steps * threads // WARP
        groups = self.groups * (steps if self.meets_blocks else 1)
        if not self.by_rows or (self.meets_blocks and (groups > 1 or self.meeting != Meeting.CLUSTER)):
            pieces["totals"] = groups
        if self.meeting == Meeting.CLUSTER:
            pieces["inbox"] = groups * int(self.blocks)
        return pieces


def combine_for(
    reductions: Sequence[Reduced], dims: Sequence[Dimension], absent: int | None, is_deferred: bool
) -> Combine:
    """`absent` is the swept dimension, for reductions that are made outside the sweeps."""
    over, last = reductions[0].over, len(dims) - 1
    reduced = tuple(d for d, dim in enumerate(dims) if dim.tiling.axes and over.issuperset(dim.tiling.axes))
    kept = [d for d in range(len(dims)) if d not in reduced and d != absent]
    folded = over.difference(*(dims[d].tiling.axes for d in reduced))
    if folded and (is_deferred or set(dims[last].tiling.axes[-len(folded) :]) != folded):
        raise Infeasible("they reduce over different axes")
    # A kernel that folds is specialised on how many columns make a result.
    fold, vector = int(length(folded)), dims[last].tiling.vector
    lanes = vector if last in kept and fold % vector else 1
    if last in kept and lanes == 1:
        fold //= vector
    if dims[last].threads * lanes % fold:
        raise Infeasible("a stripe cuts through a group")

    def threads(chosen: Sequence[int]) -> int:
        return math.prod(dims[d].threads for d in chosen)

    spanned = tuple(d for d in reduced if not same(dims[d].blocks, 1))
    meeting = Meeting.LAUNCH if is_deferred else _meeting([dims[d].tiling.grid for d in spanned])
    busy = [d for d in kept if dims[d].threads > 1 or (d == last and lanes * fold > 1)]
    sharing = [d for d in reduced if dims[d].threads > 1]
    total = threads(range(len(dims)))
    row = range(max(busy, default=-1) + 1, len(dims))
    column = range(min(busy, default=len(dims)))
    is_warps = threads(row) % WARP == 0 or WARP % threads(row) == 0
    if not sharing and fold == 1 and meeting in (Meeting.NONE, Meeting.LAUNCH):
        by_rows, together, others = True, range(0), total
    elif lanes == fold == 1 and set(sharing) <= set(row) and (is_warps or not busy) and (row or not busy):
        by_rows, together, others = True, row, total // threads(row)
    elif set(sharing) <= set(column):
        by_rows, together, others = False, column, total // threads(column)
    else:
        raise Infeasible("the threads of a reduction must be whole warps, or the slowest of the block")
    count = threads(together)
    if by_rows and (WARP % count or (others == 1 and meeting == Meeting.CLUSTER)):
        count = -(-count // WARP) * WARP  # Spare threads hold the identity, and get the total.
    return Combine(
        tuple(reductions),
        reduced,
        tuple(d for d in kept if not same(dims[d].serial, 1)),
        lanes,
        fold,
        by_rows,
        count,
        others,
        absent is not None and absent in together,
        meeting,
        spanned,
        product(dims[d].blocks for d in spanned),
    )


def _meeting(grids: list[Grid]) -> Meeting:
    if Grid.CLUSTER in grids and len(grids) > 1:
        raise Infeasible("a reduction spans a cluster and more")
    return Meeting.NONE if not grids else Meeting.CLUSTER if Grid.CLUSTER in grids else Meeting.BARRIER
