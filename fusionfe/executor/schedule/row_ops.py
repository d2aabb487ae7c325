"""How the rows of scans and sorts lie on a block's threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fusionfe.executor.schedule.schedule import WARP, Grid, Infeasible, Schedule
from fusionfe.ir.expr import Ranking, RowOp
from fusionfe.ir.index import at, flatten
from fusionfe.ir.nest import Nest

_FEWEST_LOOKING = 8  # lanes that look back for one column
_MOST_ELEMENTS = 64  # of a thread


def state_bytes(op: RowOp) -> int:
    """At least the size of the C++ struct for one element."""
    dtypes = [x.dtype for x in op.inputs]
    if isinstance(op.how, Ranking):
        is_short = dtypes[0] == torch.bfloat16 and op.how.has_small_indices
        return 4 if is_short else 8 if dtypes[0].itemsize <= 4 else 16
    word = max(4, *(dtype.itemsize for dtype in dtypes))
    return word * len(dtypes)


def only_sorts(nest: Nest) -> bool:
    return all(isinstance(op.how, Ranking) for op in nest.row_ops)


def kept_keys(ranking: Ranking) -> int:
    """A power of two. It is far too many for a count that is a symbol, which then needs no guard."""
    return 1 << (ranking.count - 1).bit_length() if isinstance(ranking.count, int) else 1 << 20


@dataclass(frozen=True)
class RowLayout:
    """A block has `teams` x `along` x `stride` threads, each with `steps` x `run` x `columns` elements.

    A row goes through the steps, within each through the threads `along` it, and within each through its run.
    The threads along a sorted row may be all those of a cluster.
    """

    threads: int
    teams: int
    along: int
    stride: int
    steps: int
    run: int
    columns: int
    looks_back: (
        bool  # Each block has one tile of a row, and gets the total of the earlier ones from their blocks.
    )
    most_in_warp: int = WARP

    @property
    def elements(self) -> tuple[int, int, int]:
        return self.steps, self.run, self.columns

    @property
    def in_warp(self) -> int:
        """How many of a row's threads exchange by shuffles."""
        span = self.along * self.stride
        is_regular = WARP % self.stride == 0 and (span % WARP == 0 or WARP % span == 0)
        return min(self.along, WARP // self.stride, self.most_in_warp) if is_regular else 1

    @property
    def groups(self) -> int:
        return self.teams * self.stride * self.columns

    def cells(self, op: RowOp) -> int:
        """The states that it needs in shared memory."""
        if isinstance(op.how, Ranking):
            return self.threads * min(self.run, kept_keys(op.how)) * (self.along > WARP)
        warps = self.along // self.in_warp
        return (1 + self.steps * warps) * self.groups if warps > 1 or self.looks_back else 0


def row_layout(nest: Nest, schedule: Schedule) -> RowLayout:
    tilings, sweep, batch, vector = schedule.tilings, schedule.sweep, schedule.batch, schedule.vector
    position = flatten([at(axis) for axis in sweep.axes], [axis.extent for axis in sweep.axes])
    if any(op.position != position for op in nest.row_ops):
        raise Infeasible("they run along different axes, or in different directions")
    if any(r.over != set(sweep.axes) for r in nest.reductions):
        raise Infeasible("a reduction runs across the rows of a scan or a sort")
    teams, stride = (
        math.prod(t.threads for t in side)
        for side in (tilings[: schedule.swept], tilings[schedule.swept + 1 :])
    )
    sorts, is_last = any(isinstance(op.how, Ranking) for op in nest.row_ops), sweep is tilings[-1]
    elements = (1, batch * vector, 1) if sorts else (batch, vector, 1) if is_last else (1, batch, vector)
    threads = -(-schedule.threads // WARP) * WARP
    along = sweep.threads * sweep.blocks
    layout = RowLayout(threads, teams, along, stride, *elements, sweep.grid == Grid.TILES)
    if sweep.blocks > 1 and sweep.grid == Grid.CLUSTER:
        if nest.reductions or not only_sorts(nest) or sweep.threads != threads:
            raise Infeasible("a row in a cluster can only be sorted, and by whole blocks")
    elif sweep.blocks > 1 or sweep.grid == Grid.CLUSTER:
        raise Infeasible("a scan or a sort keeps a row in the registers of one block")
    if batch * vector > _MOST_ELEMENTS:
        raise Infeasible("a thread cannot hold so much of a row")
    if sorts and (not is_last or layout.looks_back or (along * layout.run).bit_count() != 1):
        raise Infeasible("a sort needs a power of two of neighbouring threads, and of keys in each")
    if layout.looks_back and (
        nest.reductions or sweep.serial != batch or threads < _FEWEST_LOOKING * layout.groups
    ):
        raise Infeasible("a scan over several blocks takes one batch of few columns, and no reduction")
    return layout
