"""Plans for reductions that keep the fastest axis, and the choice of that layout."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.plan.geometry import WARP, aligned_vector
from fusionfe.executor.plan.heuristics.common import (
    ALL,
    FINE,
    THREADS_PER_SM,
    batch_for,
    capped,
    clamp,
    filled,
    in_clusters,
    item_bytes,
    on_the_grid,
    power_above,
    power_below,
    stripe,
    widest_vector,
)
from fusionfe.executor.plan.plan import Infeasible, Plan
from fusionfe.executor.plan.space import Space
from fusionfe.executor.plan.work import Work
from fusionfe.executor.runtime.interface import Target


def _is_tiny(space: Space) -> bool:
    """Then time goes into fetching instructions, of which a state for each lane makes many."""
    return space.group.extent * space.element.extent <= 8192


def _column_vector(space: Space) -> int:
    return aligned_vector(space, 1 if _is_tiny(space) else widest_vector(space.work))


def columns_of(work: Work) -> Space | None:
    """The columns layout, if it suits the work."""
    try:
        columns = Space(work, columns=True)
    except Infeasible:
        return None
    vector, run = widest_vector(work), columns.folded
    # Runs that are long and take half a vector do better as rows: NCHW 14x14 images do, and 7x7 do not.
    if run > 64 * vector or (run >= 16 * vector and run % max(vector // 2, 1) == 0):
        return None
    folds = math.lcm(columns.fold, vector) <= 64 * vector and aligned_vector(columns, vector) == vector
    return columns if columns.fold == 1 or (folds and not _is_tiny(columns)) else None


def streaming_columns(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector = _column_vector(space)
    rows, packs = capped(space.element.extent, 1 << 22), capped(space.group.extent // vector, 1 << 20)
    batch = batch_for(work, vector)
    # GELU backward with its bias gradient, 16384x3072: 104 in stripes of 256 bytes, 107 of 128, 119 of 64.
    # Plain sums gain less (16384x8192: 91, and 93 in 128), so narrow ones prefer fewer partial results.
    wish = min((128 if work.sweeps[0].stores or packs >= 512 else 64) // vector, WARP)
    if space.fold == 1 and packs >= (64 if rows <= 16 else THREADS_PER_SM) * target.sms:
        # A thread for each column needs no combine. Sum over 4096x3x1024: 17, and 33 with four threads.
        yield filled(Plan(True, vector, 1, 128, batch=batch))
    if rows <= 1024 and rows * packs <= 4096 * target.sms:
        # Small work, such as a second launch's, is one batch of loads in narrow stripes with no split.
        across = stripe(space, vector, clamp(power_above(packs / (2 * target.sms)), 2, max(wish, 16)))
        along = clamp(power_above(rows / batch), max(WARP // across, 1), max(512 // across, 1))
        yield Plan(True, vector, along, across, batch=batch_for(work, vector, 128))
    across = stripe(space, vector, wish)
    along = clamp(power_below(rows / batch), max(WARP // across, 1), max(256 // across, 1))
    # Exactly one wave of blocks: that GELU backward takes 104 with 528 of 256 threads, 121 with 240 of 512.
    wave = target.sms * (THREADS_PER_SM // 256) // -(-packs // across)
    split = max(min(wave, rows // (along * batch * 2)), 1)
    if split > 64 and across <= 256:  # One block adds up all the partial results, so there must be few.
        yield filled(Plan(True, vector, THREADS_PER_SM // across, across, split // 4, batch=batch))
    yield filled(Plan(True, vector, along, across, split, batch=batch))


def resident_columns(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector = _column_vector(space)
    rows, packs = (
        capped(space.element.extent, 1 << 22, FINE),
        capped(space.group.extent // vector, 1 << 20),
    )
    # Channels-last batch norm, 256x64x56x56: 101 in stripes of 128 bytes, 108 of 64.
    wish = 128 if space.fold == 1 and rows <= 8 else clamp(64 // vector, 8, WARP)
    while wish > 2 and packs < wish * target.sms and rows * wish <= 4096:
        wish //= 2
    across = stripe(space, vector, wish)
    tiles, item = -(-packs // across), item_bytes(work, vector)
    # The same, for the bytes in flight a thread: 120 with 16, 108 with 32, 101 with 64.
    plan = Plan(
        True, vector, max(256 // across, 1), across, batch=batch_for(work, vector, 128), blocks_per_sm=2
    )
    if rows * item <= 128 * plan.along:
        along = clamp(power_above(rows * item / 64), max(WARP // across, 1), plan.along)
        yield replace(plan, along=along, in_registers=ALL, blocks_per_sm=1)

    stripe_bytes, sm_bytes = rows * across * item, target.shared_per_sm
    large = replace(plan, along=max(512 // across, 1), blocks_per_sm=1)
    if tiles >= target.sms and stripe_bytes <= sm_bytes:
        # Combining columns is dear, so a stripe stays in one block if it can.
        # Batch norm backward, NCHW 64x2048x7x7: 23 so, and 38 in clusters of 4.
        halves = 2 * stripe_bytes <= sm_bytes
        alone = plan if halves else replace(large, stages=1)
        yield replace(alone, in_registers=64 // item, in_shared=ALL)
    split = power_above(stripe_bytes / (sm_bytes // 3.5))
    if split > target.max_cluster or tiles * split < 8 * target.sms * (space.fold == 1) + 2 * target.sms:
        grid = on_the_grid(space, large, target, tiles, rows)
        if grid.split > 32 and across == 8 and space.fold == 1 and grid.split * sm_bytes > 1.1 * stripe_bytes:
            # Each block reads all blocks' partial results, and narrower stripes have a quarter of them.
            # Batch norm backward, 256x256x14x14: 34.1, and 35.9 in full stripes.
            grid = on_the_grid(space, replace(large, along=128, across=4), target, 2 * tiles, rows)
        # Stores should not push what is read again out of L2. That gains 1%, and loses 5% if all fits there.
        overflows = not grid.stages and tiles * stripe_bytes > 3 * target.sms * sm_bytes
        yield replace(grid, store_hint="LAST_USE") if overflows else grid
    # A thread with one state fits three blocks an SM: group norm, 32x512x64x64, takes 98, and 106 with two.
    yield from in_clusters(replace(plan, blocks_per_sm=2 + (space.fold % vector == 0)), split, target)
