"""A schedule: the free choices in laying a nest over a GPU."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Any

from fusionfe.ir.index import Axis

WARP = 32

ALL = 1024
"""As a count of items: as many as there are, or as fit."""


class Infeasible(Exception):
    """Why a schedule cannot run a nest on a device, as a clause that can follow "because"."""


class Grid(enum.Enum):
    """How blocks share out a dimension."""

    TILES = "tiles"  # There is a block for each tile.
    STRIDED = "strided"  # As many blocks as are resident take the tiles in turn.
    SPLIT = "split"  # A fixed number of blocks cover the length together, and meet through global memory.
    CLUSTER = "cluster"  # The same, but they are a cluster and meet through shared memory.

    @property
    def is_tiled(self) -> bool:
        """Its blocks never meet, so a reduction along it leaves partial results for a second launch."""
        return self in (Grid.TILES, Grid.STRIDED)


@dataclass(frozen=True)
class Tiling:
    """One dimension of a kernel: some of the nest's axes, flattened in this order, and its factors.

    From the outermost, a tiled dimension is tile x serial x threads x vector, and there are as many tiles as
    it takes. Any other is serial x blocks x threads x vector, and the serial factor is as long as it takes.
    """

    axes: tuple[Axis, ...]
    grid: Grid = Grid.TILES
    blocks: int = 1
    serial: int = 1
    threads: int = 1
    vector: int = 1


@dataclass(frozen=True)
class Staging:
    """Where operands and values wait on the chip. Counts are wishes, which `Geometry` trims to what fits.

    Between two sweeps a thread's first items persist in registers and the next in shared memory. The rest are
    read again.
    """

    registers: int = 0
    shared: int = 0
    depth: int = 1  # With a strided dimension: so many tiles are in flight, through asynchronous copies.
    early: bool = False  # Also load at once what only a later sweep, or every tile, needs.
    transposed: bool = False  # Accesses that run along another dimension pass through shared memory.


@dataclass(frozen=True)
class Schedule:
    """Threads are numbered with the last tiling fastest, and only that one has vectors.

    The serial factor of the `swept` tiling is a loop over a thread's *items*, and a kernel is a series of
    such sweeps with combines between them. All other serial factors are unrolled inside an item, as a
    register tile.
    """

    tilings: tuple[Tiling, ...]
    swept: int
    batch: int = 4  # items whose loads are issued together
    staging: Staging = Staging()
    blocks_per_sm: int = 1  # that registers and shared memory must leave room for
    store_hint: str = "CACHED"  # See `Hint` in types.cuh.
    band: int = 0  # Only for large products: so many rows of tiles are taken together.

    @property
    def sweep(self) -> Tiling:
        return self.tilings[self.swept]

    @property
    def vector(self) -> int:
        return self.tilings[-1].vector

    @property
    def threads(self) -> int:
        """That have work. A block has these, rounded up to whole warps."""
        count = 1
        for tiling in self.tilings:
            count *= tiling.threads
        return count

    def tiled(self, dim: int, **factors: Any) -> Schedule:
        tilings = list(self.tilings)
        tilings[dim] = replace(tilings[dim], **factors)
        return replace(self, tilings=tuple(tilings))

    def split(self, blocks: int, cluster: bool = False) -> Schedule:
        """With so many blocks sharing each sweep."""
        grid = Grid.CLUSTER if cluster and blocks > 1 else Grid.SPLIT
        return self.tiled(self.swept, blocks=blocks, grid=grid)

    def staged(self, **choices: Any) -> Schedule:
        return replace(self, staging=replace(self.staging, **choices))
