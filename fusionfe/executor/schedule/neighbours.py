"""The schedules that lie one step from another, for searches. Most of them cannot run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.schedule.schedule import ALL, WARP, Grid, Schedule


def _scaled(n: int) -> list[int]:
    return [2 * n, max(n // 2, 1)]


def _refactored(schedule: Schedule) -> Iterator[Schedule]:
    for d, tiling in enumerate(schedule.tilings):
        factor = "serial" if tiling.grid.is_tiled else "blocks"
        for threads, per_sm in zip(_scaled(tiling.threads), reversed(_scaled(schedule.blocks_per_sm))):
            yield schedule.tiled(d, threads=threads)
            yield replace(schedule.tiled(d, threads=threads), blocks_per_sm=per_sm)
        if tiling.threads % WARP == 0:
            yield from (schedule.tiled(d, threads=max(tiling.threads + n, WARP)) for n in (-WARP, WARP))
        for count, threads in zip(_scaled(getattr(tiling, factor)), reversed(_scaled(tiling.threads))):
            yield schedule.tiled(d, **{factor: count})
            yield schedule.tiled(d, threads=threads, **{factor: count})
        other = {Grid.TILES: Grid.STRIDED, Grid.STRIDED: Grid.TILES, Grid.SPLIT: Grid.CLUSTER}
        if tiling.grid.is_tiled or tiling.blocks > 1:
            yield schedule.tiled(d, grid=other.get(tiling.grid, Grid.SPLIT))
    for (a, more), (b, fewer) in itertools.permutations(enumerate(schedule.tilings), 2):
        if fewer.threads % 2 == 0:
            yield schedule.tiled(a, threads=2 * more.threads).tiled(b, threads=fewer.threads // 2)
    for vector in _scaled(schedule.vector):
        yield schedule.tiled(-1, vector=min(vector, 8))


def _restaged(schedule: Schedule) -> Iterator[Schedule]:
    staging = schedule.staging
    if schedule.sweep.grid.is_tiled:
        return
    yield schedule.staged(early=not staging.early)
    yield schedule.staged(registers=ALL, shared=0, depth=1)
    yield schedule.staged(registers=0, shared=ALL)
    for step in (-4, -1, 1, 4):
        yield schedule.staged(registers=max(min(staging.registers, 16) + step, 0), shared=ALL)
    for depth in (staging.depth + 1, max(staging.depth - 1, 1)):
        yield schedule.staged(registers=0, shared=ALL, depth=depth)


def _repipelined(schedule: Schedule) -> Iterator[Schedule]:
    """For a large product. A tile of another size needs another number of stages."""
    _, rows, columns = schedule.tilings
    tiles = [
        schedule.tiled(1, threads=threads, serial=serial).tiled(2, serial=chunks)
        for threads in (16, 32)
        for serial in (4, 8)
        for chunks in (columns.serial, *_scaled(columns.serial))
    ]
    yield from (tile.staged(depth=depth) for tile in tiles for depth in (4, 6))
    yield from (schedule.staged(depth=schedule.staging.depth + step) for step in (-1, 1))
    yield from (replace(schedule, band=band) for band in _scaled(schedule.band))
    yield schedule.tiled(1, blocks=3 - rows.blocks)


def neighbours(schedule: Schedule) -> list[Schedule]:
    per_sm = schedule.blocks_per_sm
    if schedule.band:
        found = list(_repipelined(schedule))
    else:
        found = [
            *_refactored(schedule),
            *_restaged(schedule),
            *(replace(schedule, batch=batch) for batch in _scaled(schedule.batch)),
            *(replace(schedule, blocks_per_sm=n) for n in (*_scaled(per_sm), per_sm + 1, max(per_sm - 1, 1))),
        ]
    found += (replace(schedule, store_hint=hint) for hint in ("CACHED", "LAST_USE"))
    return [other for other in dict.fromkeys(found) if other != schedule]
