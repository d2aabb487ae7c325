"""The view that the rules take of a nest: a matrix of kept by swept points."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusionfe.executor.schedule.geometry import MOST_UNROLLED, bucket
from fusionfe.executor.schedule.schedule import ALL, WARP, Grid, Infeasible, Schedule, Staging, Tiling
from fusionfe.executor.schedule.space import Dims, Space, length, space_of
from fusionfe.executor.schedule.work import Work, work_of
from fusionfe.ir.index import Axis
from fusionfe.ir.nest import Nest
from fusionfe.ir.sizes import Size

Axes = tuple[Axis, ...]


def power_above(n: float) -> int:
    return 1 << max(int(-(-n // 1)) - 1, 0).bit_length()


def team_of(threads: float) -> int:
    """A number of threads that can share a row: a power of two within a warp, or whole warps."""
    return power_above(threads) if threads <= WARP else int(-(-threads // WARP)) * WARP


@dataclass(frozen=True)
class Matrix:
    """Vectors run along the swept axes (rows), or along the kept ones (`columns`).

    Where reductions differ in their axes, `samples` are kept axes with a dimension of their own, and `outer`
    are the axes of a row that some of its reductions keep: the channels of one group, in group norm's
    backward.
    """

    nest: Nest
    kept: Axes
    swept: Axes
    columns: bool = False
    samples: Axes = ()
    outer: Axes = ()
    folded: Size = 1
    """Columns that make one result. Reduced axes that are faster than all kept ones can count as kept, which
    gives full vectors to channels-last group norm, and to batch norm on 7x7 images."""

    @cached_property
    def dims(self) -> Dims:
        dims = [self.swept, self.kept] if self.columns else [self.kept, self.swept]
        if self.outer:
            dims.insert(1, self.outer)
        return (self.samples, *dims) if self.samples else tuple(dims)

    @property
    def kept_dim(self) -> int:
        return len(self.dims) - 1 if self.columns else int(bool(self.samples))

    @property
    def space(self) -> Space:
        return space_of(self.nest, self.dims)

    @cached_property
    def work(self) -> Work:
        tiled = [self.samples, self.kept] if self.samples else [self.kept]
        return work_of(self.nest, frozenset(self.swept), tuple(map(frozenset, tiled)))

    @property
    def groups(self) -> Size:
        return length(self.samples + self.kept)

    @property
    def elements(self) -> Size:
        return length(self.outer + self.swept)

    @property
    def fold(self) -> int:
        return int(self.folded)

    def _schedule(self, kept: Tiling, swept: Tiling, outer: Tiling | None, **choices: Any) -> Schedule:
        tilings = [swept, kept] if self.columns else [kept, outer, swept]
        chosen = tuple(filter(None, [Tiling(self.samples) if self.samples else None, *tilings]))
        return Schedule(chosen, len(chosen) - 1 - self.columns, **choices)

    def pointwise(
        self, vector: int, swept_threads: int, kept_threads: int, items: int, **choices: Any
    ) -> Schedule:
        kept = Tiling(self.kept, threads=kept_threads, vector=vector if self.columns else 1)
        swept = Tiling(self.swept, serial=items, threads=swept_threads, vector=1 if self.columns else vector)
        return self._schedule(kept, swept, None, **choices)

    def reducing(
        self,
        vector: int,
        reduction_threads: int,
        iteration_threads: int = 1,
        batch: int = 4,
        staging: Staging = Staging(),  # noqa: B008 (It is frozen.)
        **choices: Any,
    ) -> Schedule:
        """In one block. `batch` and the counts of `staging` are in vectors."""
        outer = None
        if self.outer:
            count, vectors = bucket(length(self.outer)), bucket(length(self.swept) // vector)
            whole = (staging.registers + staging.shared) * reduction_threads >= count * vectors
            # A warp or less for each point of `outer`, so that the reductions which keep it need no barrier.
            inner = min(team_of(vectors), WARP, reduction_threads)
            tile = -(-count // max(reduction_threads // inner, 1))
            if tile > MOST_UNROLLED:
                raise Infeasible("the rows are too long to stay on the chip in parts")
            outer = Tiling(self.outer, Grid.SPLIT, threads=-(-count // tile))
            reduction_threads = max(min(team_of(reduction_threads // outer.threads), team_of(vectors)), inner)
            team = outer.threads * reduction_threads
            iteration_threads = iteration_threads if team == team_of(team) else 1
            batch, registers = (
                max(batch // tile, 1),
                ALL if whole and staging.registers else staging.registers // tile,
            )
            staging = Staging(registers, staging.shared and ALL, early=staging.early and tile == 1)
        kept = Tiling(self.kept, threads=iteration_threads, vector=vector if self.columns else 1)
        swept = Tiling(
            self.swept, Grid.SPLIT, threads=reduction_threads, vector=1 if self.columns else vector
        )
        return self._schedule(kept, swept, outer, batch=batch, staging=staging, **choices)

    def strided(self, schedule: Schedule) -> Schedule:
        """With resident blocks that take the kept tiles in turn."""
        return schedule.tiled(self.kept_dim, grid=Grid.STRIDED)
