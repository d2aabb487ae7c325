"""Plans for reductions along the fastest axis."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.plan.geometry import WARP, bucket
from fusionfe.executor.plan.heuristics.common import (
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
    row_packs,
    team_of,
)
from fusionfe.executor.plan.plan import Plan
from fusionfe.executor.plan.space import Space
from fusionfe.executor.runtime.interface import Target


def streaming_rows(space: Space, target: Target) -> Iterator[Plan]:
    vector, length, peeled = row_packs(space)
    packs, rows = capped(length, 1 << 22), capped(space.group.extent, THREADS_PER_SM * target.sms)
    batch = batch_for(space.work, vector)
    # Two batches a thread and at most 256 threads: cross-entropy, 8192x50257, takes 264, and 261 at best.
    along = clamp(power_below(packs / (2 * batch)), min(power_above(packs / batch), WARP), 256)
    filling = power_above(THREADS_PER_SM * target.sms / rows)
    along = max(along, min(filling, power_above(packs), 512), WARP if peeled else 1)
    # Few rows are split down to one batch a thread: 16x151936 takes 11.2 in 8 parts and 13.5 in 4.
    split = max(min(THREADS_PER_SM * target.sms // (along * rows), packs // (along * batch)), 1)
    split = split if packs > 4096 else 1
    # Blocks take time to start: means of 524288x49 take 21.6 with 256 threads, and 24.1 with 128.
    across = max((256 if along <= 8 else 128) // along, 1) if split == 1 else 1
    if packs >= 2 * along * batch * split and vector > 1 and not peeled:
        batch = batch_for(space.work, vector, 128)  # Sums of rows, 16384x8192: 88.1 so, and 89.1 with half.
    yield filled(Plan(False, vector, along, across, split, batch=batch))


def _short_rows(space: Space, target: Target) -> Plan | None:
    """Rows that up to 512 threads hold at three or four items each."""
    work = space.work
    vector, length, peeled = row_packs(space)
    item = item_bytes(work, vector)
    # Layer norm, 65536x768: 65 with 3 items, 73 with 2. With dropout, 16384x4096: 130 with 3, 159 with 1.
    items = max(64 // item, 96 // item if item > 16 else 0, 1)
    if length > 512 * items:
        return None
    packs = bucket(length, 1 if peeled or vector == 1 else 2)
    literal = isinstance(length, int)
    while (
        literal
        and items > 1
        and packs <= 256 * items
        and space.group.extent * packs < items * 256 * target.sms
    ):
        items //= 2  # Few rows want more threads: 1x4096 takes 4.4 with 512 and 4.6 with 256.
    along = max(team_of(packs / items), WARP if peeled else min(power_below(packs), 8))
    if item <= 4:  # Stores must fill sectors: softmax on rows of 77 takes 60 with 16 threads, and 104 with 8.
        along = max(along, min(team_of(packs / 7), WARP))
    if WARP < along <= 2 * WARP and packs * item <= 128 * WARP:
        along = WARP  # One warp needs no barrier: causal softmax on 1024 takes 172, and 187 with two.
    items = -(-packs // along)
    plan = filled(Plan(False, vector, along, max(128 // along, 1), batch=batch_for(work, vector, 128)))
    # Layer norm, 16384x4099: 92 in shared memory, 106 in registers. Softmax, 8192x5120: 53 and 56.
    copied = all(e in work.large for e in work.held) and vector * work.held_bytes == item
    if copied and (peeled or (along > WARP and along % (2 * WARP))):
        return replace(plan, in_shared=items, batch=1 if peeled else 2)
    return replace(plan, in_registers=items, early=items <= 3 and item <= 16)


def resident_rows(space: Space, target: Target) -> Iterator[Plan]:
    if plan := _short_rows(space, target):
        yield plan
    work = space.work
    vector, length, _ = row_packs(space)
    packs, rows = capped(length, 1 << 24, FINE), capped(space.group.extent, 32 * target.sms)
    item, batch = item_bytes(work, vector), batch_for(work, vector)
    row_bytes, chip = packs * vector * work.held_bytes, target.sms * target.shared_per_sm

    # Three blocks of 256 threads an SM overlap their phases: softmax on 32768 and 131072 is at the floor.
    per_block = target.shared_per_sm // 3.5
    split = power_above(row_bytes / per_block)
    per_sm = clamp(target.shared_per_sm // (row_bytes // split + 2048), 2, 4)
    plan = Plan(False, vector, 256, batch=batch, blocks_per_sm=per_sm)
    if rows * row_bytes <= 4 * chip and row_bytes > per_block // 2:
        # A few waves do better with fewer and larger blocks, and some items in registers.
        # Batch norm backward, NCHW 256x256x14x14: 30 so, and 33 as above.
        plan = Plan(False, vector, 512, in_registers=64 // item, batch=batch, blocks_per_sm=2)
        split = power_above(row_bytes / (target.shared_per_sm // 2.1 + 512 * 32))
    # Few rows are split further. Batch norm, NCHW 8x24x113x113: 11.5 in 10 parts of 512, 18 in 8 of 256.
    spread = min(2 * target.sms // rows, packs // (plan.along * 4))
    if max(split, spread) > min(target.max_cluster, 8):
        grid = Plan(False, vector, 512, batch=min(batch, 2 if vector > 1 else 4))
        grid = replace(grid, blocks_per_sm=min(3, target.threads_per_sm // 512))
        # With registers, one wave: softmax on 16x1048576 takes 26, not 28.
        if rows * row_bytes <= 1.4 * chip:
            grid = replace(grid, in_registers=(64 if rows * row_bytes < chip // 2 else 128) // item)
            grid = replace(grid, batch=batch, blocks_per_sm=2)
        for choice in (grid, replace(grid, along=256)):
            yield on_the_grid(space, choice, target, rows, packs)
    yield from in_clusters(plan, max(split, power_below(spread)), target)


def both_ways(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector, length, peeled = row_packs(space)
    packs = capped(length, 1 << 20)
    sums = sum(max(side.dtype.itemsize // 4, 1) for side in work.sides) * vector  # registers an item
    most = clamp(48 // sums, 1, 6)
    # Two blocks to a row wait for each other, so sums may take the registers of the weights.
    # Layer norm backward, 4096x16384: 168 so, and 171 in a cluster.
    crowded = 512 * most < packs <= 512 * (64 // sums) and not peeled
    most = 64 // sums if crowded else most
    split = power_above(packs / (512 * most))
    if split > min(target.max_cluster, 2):
        return
    packs = -(-packs // split)

    # Layer norm backward, 65536x768: 104 with a warp to a row, 114 with three.
    def waste(items: int) -> tuple[bool, int, bool, int]:
        team = team_of(packs / items)
        return team > 512, team * items, team > WARP, items if team <= WARP else abs(items - 2)

    items = min(range(1, most + 1), key=waste)
    along = max(team_of(packs / items), WARP if peeled else 1)
    across = 1 if peeled or split > 1 else max((128 if items > 1 else 256) // along, 1)
    # As few blocks as keep 32 KB in flight an SM, since each leaves a row of partial sums.
    # The same: 104 with one block an SM, 107 with two. On 8192x5120: 89 and 93.
    row_bytes = along * across * items * sum(e.dtype.itemsize * vector for e in work.large_loads)
    # With one item a thread, rows wait longer for their combines, and registers allow more blocks.
    # On 32768x1280: 99 with four, and 103 with three.
    flight, threads = (48 << 10, 768) if items == 1 and across == 1 else (32 << 10, 512)
    per_sm = clamp(math.ceil(flight / (3 * max(row_bytes, 1))), 1, max(threads // (along * across), 1))
    if peeled:  # A second block hides the wait for each row's ends, which are not copied ahead.
        # On 16384x4099: 175, and 226 with one.
        per_sm = max(per_sm, min(512 // along, 2))
    if per_sm > 1 and space.group.extent < 8 * across * target.sms:
        per_sm = 1  # On 512x1600: 11.1, and 12.3 with two.
    plan = Plan(False, vector, along, across, split, split > 1, batch=items, blocks_per_sm=per_sm)
    plan = replace(plan, early=not crowded)
    if all(load.dtype.itemsize * vector >= 4 for load in work.large_loads):  # They can be copied ahead.
        for stages in (4, 3, 2) if row_bytes < 32 << 10 else (3, 2):
            yield replace(plan, in_shared=items, stages=stages)
    plan = replace(plan, in_registers=items, stages=1, early=False)
    yield replace(plan, blocks_per_sm=max(512 // (along * across), 1))
    if across > 1:  # With one row a block, no sums pass through shared memory.
        yield replace(plan, along=max(along, WARP), across=1)
