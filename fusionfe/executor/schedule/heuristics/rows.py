"""Schedules for reductions along the fastest axis."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from fusionfe.executor.schedule.geometry import bucket
from fusionfe.executor.schedule.heuristics.common import (
    FINE,
    THREADS_PER_SM,
    batch_for,
    capped,
    clamp,
    filled,
    in_clusters,
    is_copied,
    item_bytes,
    on_the_grid,
    power_below,
    row_vectors,
)
from fusionfe.executor.schedule.heuristics.matrix import Matrix, power_above, team_of
from fusionfe.executor.schedule.schedule import WARP, Infeasible, Schedule, Staging
from fusionfe.executor.schedule.space import length
from fusionfe.executor.schedule.work import is_quantising
from fusionfe.options import CompilerOptions


def streaming_rows(matrix: Matrix, options: CompilerOptions) -> Iterator[Schedule]:
    """One sweep."""
    nest, filling = matrix.nest, THREADS_PER_SM * options.target.sms
    vector, count, peeled = row_vectors(matrix)
    vectors, rows, batch = capped(count, 1 << 22), capped(matrix.groups, filling), batch_for(nest, vector)
    # Two batches a thread and at most 256 threads: cross-entropy, 8192x50257, takes 264, and 261 at best.
    threads = clamp(power_below(vectors / (2 * batch)), min(power_above(vectors / batch), WARP), 256)
    threads = max(threads, min(power_above(filling / rows), power_above(vectors), 512), WARP if peeled else 1)
    # Few rows are split down to one batch a thread: 16x151936 takes 11.2 in 8 parts and 13.5 in 4.
    blocks = max(min(filling // (threads * rows), vectors // (threads * batch)), 1) if vectors > 4096 else 1
    # Blocks take time to start: means of 524288x49 take 21.6 with 256 threads, and 24.1 with 128.
    width = max((256 if threads <= 8 else 128) // threads, 1) if blocks == 1 else 1
    if vectors >= 2 * threads * batch * blocks and vector > 1 and not peeled:
        batch = batch_for(nest, vector, 128)  # Sums of rows, 16384x8192: 88.1 so, and 89.1 with half.
    yield filled(matrix.reducing(vector, threads, width, batch).split(blocks))


def _short_rows(matrix: Matrix, options: CompilerOptions) -> Schedule | None:
    """Rows that up to 512 threads hold at three or four vectors each."""
    nest, work = matrix.nest, matrix.work
    vector, count, peeled = row_vectors(matrix)
    item = item_bytes(work, vector)
    # Layer norm, 65536x768: 65 with 3 items, 73 with 2. With dropout, 16384x4096: 130 with 3, 159 with 1.
    # Quantising takes more registers for each. RMS norm to fp4, 16384x4096: 62 with 2 items, 76 with 3.
    quantises = is_quantising(nest)
    items = max(64 // item, 96 // item if item > 16 and not quantises else 0, 1)
    if count > 512 * items:
        return None
    vectors = bucket(count, 1 if peeled or vector == 1 else 2)
    while (
        isinstance(count, int)
        and items > 1
        and vectors <= 256 * items
        and matrix.groups * vectors < items * 256 * options.target.sms
    ):
        items //= 2  # Few rows want more threads: 1x4096 takes 4.4 with 512 and 4.6 with 256.
    # Fewer threads work out a scale less often. GELU to fp8 by 128, 16384x3072: 73 with 4, and 78 with 8.
    threads = max(
        team_of(vectors / items), WARP if peeled else min(power_below(vectors), 4 if quantises else 8)
    )
    if item <= 4:  # Stores must fill sectors: softmax on rows of 77 takes 60 with 16 threads, and 104 with 8.
        threads = max(threads, min(team_of(vectors / 7), WARP))
    if WARP < threads <= 2 * WARP and vectors * item <= 128 * WARP and not (quantises and work.successors):
        threads = WARP  # One warp needs no barrier: causal softmax on 1024 takes 172, and 187 with two.
    items, batch = -(-vectors // threads), batch_for(nest, vector, 128)
    staging = Staging(registers=items, early=items <= 3 and item <= 16)
    # Layer norm, 16384x4099: 92 in shared memory, 106 in registers. Softmax, 8192x5120: 53 and 56.
    if is_copied(matrix, vector) and (peeled or (threads > WARP and threads % (2 * WARP))):
        staging, batch = Staging(shared=items), 1 if peeled else 2
    return filled(matrix.reducing(vector, threads, max(128 // threads, 1), batch, staging))


def persistent_rows(matrix: Matrix, options: CompilerOptions) -> Iterator[Schedule]:
    """Several sweeps, between which a row stays on the chip as far as it fits."""
    if schedule := _short_rows(matrix, options):
        yield schedule
    work, target = matrix.work, options.target
    vector, count, _ = row_vectors(matrix)
    vectors, rows = capped(count, 1 << 24, FINE), capped(matrix.groups, 32 * target.sms)
    item, batch = item_bytes(work, vector), batch_for(matrix.nest, vector)
    row_bytes, chip = vectors * vector * work.persistent_bytes, target.sms * target.shared_per_sm

    # Three blocks of 256 threads an SM overlap their phases: softmax on 32768 and 131072 is at the floor.
    per_block = target.shared_per_sm // 3.5
    blocks, threads, registers = power_above(row_bytes / per_block), 256, 0
    per_sm = clamp(target.shared_per_sm // (row_bytes // blocks + 2048), 2, 4)
    if rows * row_bytes <= 4 * chip and row_bytes > per_block // 2:
        # A few waves do better with fewer and larger blocks, and some items in registers.
        # Batch norm backward, NCHW 256x256x14x14: 30 so, and 33 as above.
        threads, registers, per_sm = 512, 64 // item, 2
        blocks = power_above(row_bytes / (target.shared_per_sm // 2.1 + 512 * 32))
    schedule = matrix.reducing(vector, threads, 1, batch, Staging(registers), blocks_per_sm=per_sm)
    # Few rows are split further. Batch norm, NCHW 8x24x113x113: 11.5 in 10 parts of 512, 18 in 8 of 256.
    spread = min(2 * target.sms // rows, vectors // (threads * 4))
    if max(blocks, spread) > min(target.max_cluster, 8):
        registers, per_sm = 0, min(3, target.threads_per_sm // 512)
        if (
            rows * row_bytes <= 1.4 * chip
        ):  # With registers, one wave: softmax on 16x1048576 takes 26, not 28.
            registers, per_sm = (64 if rows * row_bytes < chip // 2 else 128) // item, 2
        else:
            batch = min(batch, 2 if vector > 1 else 4)
        for threads in (512, 256):
            grid = matrix.reducing(vector, threads, 1, batch, Staging(registers), blocks_per_sm=per_sm)
            with suppress(Infeasible):
                yield on_the_grid(matrix, grid, options, rows, vectors)
    most = power_below(capped(length(matrix.swept) // vector, 1 << 20) / WARP) if matrix.outer else 16
    blocks = min(max(blocks, power_below(spread)), most)
    fits_four = row_bytes <= blocks * (target.shared_per_sm // 4 + 256 * 64)  # with what registers hold
    if schedule.threads == 512 and blocks >= 4 and fits_four:
        # Clusters of small blocks fill the SMs better. Softmax, float32 32x128256: 16 so, and 18 with 512.
        schedule = replace(schedule.tiled(schedule.swept, threads=256), blocks_per_sm=4)
    yield from in_clusters(schedule, blocks, options)


def rows_and_columns(matrix: Matrix, options: CompilerOptions) -> Iterator[Schedule]:
    """Resident blocks stride over the rows, and carry the reductions across them in registers."""
    nest, target = matrix.nest, options.target
    vector, count, peeled = row_vectors(matrix)
    vectors = capped(count, 1 << 20)
    by_column = [r for r in matrix.work.deferred if r.over.isdisjoint(matrix.swept)]
    sums = max(sum(max(r.dtype.itemsize // 4, 1) for r in by_column), 1) * vector  # registers an item
    most = clamp(48 // sums, 1, 6)
    # Two blocks to a row wait for each other, so sums may take the registers of the weights.
    # Layer norm backward, 4096x16384: 168 so, and 171 in a cluster.
    crowded = 512 * most < vectors <= 512 * (64 // sums) and not peeled
    most = 64 // sums if crowded else most
    blocks = power_above(vectors / (512 * most))
    if blocks > min(target.max_cluster, 2):
        return
    vectors = -(-vectors // blocks)

    # Layer norm backward, 65536x768: 104 with a warp to a row, 114 with three.
    def waste(items: int) -> tuple[bool, int, bool, int]:
        team = team_of(vectors / items)
        return team > 512, team * items, team > WARP, items if team <= WARP else abs(items - 2)

    items = min(range(1, most + 1), key=waste)
    threads = max(team_of(vectors / items), WARP if peeled else 1)
    width = 1 if peeled or blocks > 1 else max((128 if items > 1 else 256) // threads, 1)
    # As few blocks as keep 32 KB in flight an SM, since each leaves a row of partial sums.
    # The same: 104 with one block an SM, 107 with two. On 8192x5120: 89 and 93.
    row_bytes = threads * width * items * sum(e.dtype.itemsize * vector for e in nest.large_loads)
    # With one item a thread, rows wait longer for their combines, and registers allow more blocks.
    # On 32768x1280: 99 with four, and 103 with three.
    flight, per_sm_threads = (48 << 10, 768) if items == 1 and width == 1 else (32 << 10, 512)
    per_sm = clamp(
        math.ceil(flight / (3 * max(row_bytes, 1))), 1, max(per_sm_threads // (threads * width), 1)
    )
    if peeled:  # A second block hides the wait for each row's ends, which are not copied ahead.
        # On 16384x4099: 175, and 226 with one.
        per_sm = max(per_sm, min(512 // threads, 2))
    if per_sm > 1 and matrix.groups < 8 * width * target.sms:
        per_sm = 1  # On 512x1600: 11.1, and 12.3 with two.

    def strided(threads: int, width: int, staging: Staging) -> Schedule:
        schedule = matrix.reducing(vector, threads, width, items, staging, blocks_per_sm=per_sm)
        return matrix.strided(schedule.split(blocks, cluster=True))

    if all(load.dtype.itemsize * vector >= 4 for load in nest.large_loads):  # They can be copied ahead.
        each = -(-vectors // WARP)
        if len(matrix.work.sweeps) > 2 and threads > WARP and each * sums <= 80 and each <= 6 and not peeled:
            # With two combines a row, barriers cost more than a warp's many registers do. Layer norm backward
            # that works out its statistics again, 32x1024x1152: 86 with a warp to a row, and 122 with five.
            staging = Staging(shared=each, depth=2, early=True)
            yield matrix.strided(matrix.reducing(vector, WARP, 4, each, staging, blocks_per_sm=2))
        for depth in (4, 3, 2) if row_bytes < 32 << 10 else (3, 2):
            yield strided(threads, width, Staging(shared=items, depth=depth, early=not crowded))
    yield replace(strided(threads, width, Staging(items)), blocks_per_sm=max(512 // (threads * width), 1))
    if width > 1:  # With one row a block, no sums pass through shared memory.
        yield strided(max(threads, WARP), 1, Staging(items))
