"""Schedules for reductions that keep the fastest axis, and the choice of that layout."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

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
    stripe,
    widest_vector,
)
from fusionfe.executor.schedule.heuristics.matrix import Matrix, power_above
from fusionfe.executor.schedule.schedule import ALL, WARP, Grid, Schedule, Staging
from fusionfe.executor.schedule.space import length
from fusionfe.options import CompilerOptions


def _is_tiny(matrix: Matrix) -> bool:
    """Then time goes into fetching instructions, of which a state for each lane makes many."""
    return matrix.groups * matrix.elements <= 8192


def _column_vector(matrix: Matrix) -> int:
    return matrix.space.aligned_vector(1 if _is_tiny(matrix) else widest_vector(matrix.nest))


def as_columns(rows: Matrix) -> Matrix | None:
    """The same matrix with vectors along its kept axes, if that suits the work."""
    nest, reduced = rows.nest, {*rows.outer, *rows.swept}
    order = [axis for axis in nest.order if axis not in rows.samples]
    last_kept = max((place for place, axis in enumerate(order) if axis not in reduced), default=-1)
    folded = order[last_kept + 1 :]
    swept = tuple(axis for axis in order if axis in reduced and axis not in folded)
    if not swept or not rows.kept or nest.order[-1] in rows.samples:
        return None
    kept = tuple(axis for axis in order if axis not in swept)
    columns = Matrix(nest, kept, swept, columns=True, samples=rows.samples, folded=length(folded))
    vector, run = widest_vector(nest), columns.folded
    # Runs that are long and take half a vector do better as rows: NCHW 14x14 images do, and 7x7 do not.
    if run > 64 * vector or (run >= 16 * vector and run % max(vector // 2, 1) == 0):
        return None
    folds = math.lcm(columns.fold, vector) <= 64 * vector and columns.space.aligned_vector(vector) == vector
    return columns if columns.fold == 1 or (folds and not _is_tiny(columns)) else None


def streaming_columns(matrix: Matrix, options: CompilerOptions) -> Iterator[Schedule]:
    """One sweep."""
    nest, sms, vector = matrix.nest, options.target.sms, _column_vector(matrix)
    rows, vectors = capped(matrix.elements, 1 << 22), capped(matrix.groups // vector, 1 << 20)
    batch = batch_for(nest, vector)
    # GELU backward with its bias gradient, 16384x3072: 104 in stripes of 256 bytes, 107 of 128, 119 of 64.
    # Plain sums gain less (16384x8192: 91, and 93 in 128), so narrow ones prefer fewer partial results.
    wish = min((128 if matrix.work.swept_stores or vectors >= 512 else 64) // vector, WARP)
    if matrix.fold == 1 and vectors >= (64 if rows <= 16 else THREADS_PER_SM) * sms:
        # A thread for each column needs no combine. Sum over 4096x3x1024: 17, and 33 with four threads.
        yield filled(matrix.reducing(vector, 1, 128, batch))
    if rows <= 1024 and rows * vectors <= 4096 * sms:
        # Small work, such as a second launch's, is one batch of loads in narrow stripes with no split.
        width = stripe(matrix, vector, clamp(power_above(vectors / (2 * sms)), 2, max(wish, 16)))
        threads = clamp(power_above(rows / batch), max(WARP // width, 1), max(512 // width, 1))
        yield matrix.reducing(vector, threads, width, batch_for(nest, vector, 128))
    width = stripe(matrix, vector, wish)
    threads = clamp(power_below(rows / batch), max(WARP // width, 1), max(256 // width, 1))
    # Exactly one wave of blocks: that GELU backward takes 104 with 528 of 256 threads, 121 with 240 of 512.
    wave = sms * (THREADS_PER_SM // 256) // -(-vectors // width)
    blocks = max(min(wave, rows // (threads * batch * 2)), 1)
    if blocks > 64 and width <= 256:  # One block adds up all the partial results, so there must be few.
        yield filled(matrix.reducing(vector, THREADS_PER_SM // width, width, batch).split(blocks // 4))
    yield filled(matrix.reducing(vector, threads, width, batch).split(blocks))


def persistent_columns(matrix: Matrix, options: CompilerOptions) -> Iterator[Schedule]:
    """Several sweeps, between which a stripe stays on the chip as far as it fits."""
    target, vector = options.target, _column_vector(matrix)
    rows, vectors = capped(matrix.elements, 1 << 22, FINE), capped(matrix.groups // vector, 1 << 20)
    # Channels-last batch norm, 256x64x56x56: 101 in stripes of 128 bytes, 108 of 64.
    wish = 128 if matrix.fold == 1 and rows <= 8 else clamp(64 // vector, 8, WARP)
    while wish > 2 and vectors < wish * target.sms and rows * wish <= 4096:
        wish //= 2
    width = stripe(matrix, vector, wish)
    tiles, item, threads = -(-vectors // width), item_bytes(matrix.work, vector), max(256 // width, 1)
    # The same, for the bytes in flight a thread: 120 with 16, 108 with 32, 101 with 64.
    batch = batch_for(matrix.nest, vector, 128)
    if rows * item <= 128 * threads:
        few = clamp(power_above(rows * item / 64), max(WARP // width, 1), threads)
        if rows * item > 64 * threads and tiles >= 8 * target.sms and is_copied(matrix, vector):
            # Shared memory holds more stripes an SM, and fewer threads combine less.
            # Layer norm over the channels of 64x192x56x56: 49 so, and 56 in registers.
            half = max(few // 2, WARP // width, 1)
            yield matrix.reducing(vector, half, width, 32, Staging(shared=ALL), blocks_per_sm=2)
        yield matrix.reducing(vector, few, width, batch, Staging(registers=ALL))

    stripe_bytes, sm_bytes = rows * width * item, target.shared_per_sm
    small = matrix.reducing(vector, threads, width, batch, blocks_per_sm=2)
    large = matrix.reducing(vector, max(512 // width, 1), width, batch)
    if tiles >= target.sms and stripe_bytes <= sm_bytes:
        # Combining columns is dear, so a stripe stays in one block if it can.
        # Batch norm backward, NCHW 64x2048x7x7: 23 so, and 38 in clusters of 4.
        # Folded columns are dearer still. Batch norm, NCHW 256x2048x7x7: 42 with 245 threads, 45 with 490.
        lone = large if matrix.fold == 1 else replace(small, blocks_per_sm=1)
        alone = small if 2 * stripe_bytes <= sm_bytes else matrix.strided(lone)
        yield alone.staged(registers=64 // item, shared=ALL)
    blocks = power_above(stripe_bytes / (sm_bytes // 3.5))
    if blocks > target.max_cluster or tiles * blocks < (10 if matrix.fold == 1 else 2) * target.sms:
        grid = on_the_grid(matrix, large, options, tiles, rows)
        split = grid.sweep.blocks
        if split > 32 and width == 8 and matrix.fold == 1 and split * sm_bytes > 1.1 * stripe_bytes:
            # Each block reads all blocks' partial results, and narrower stripes have a quarter of them.
            # Batch norm backward, 256x256x14x14: 34.1, and 35.9 in full stripes.
            grid = on_the_grid(matrix, matrix.reducing(vector, 128, 4, batch), options, 2 * tiles, rows)
        is_one_wave = grid.tilings[-1].grid != Grid.STRIDED
        chips = tiles * stripe_bytes / (target.sms * sm_bytes)
        if is_one_wave and chips <= 1 and item <= 16:
            # All stays on the chip, and fewer threads meet sooner. Batch norm, 256x256x14x14: 22.6, and 23.6.
            grid = grid.tiled(grid.swept, threads=max(grid.sweep.threads // 2, 1))
        # Stores should not push what is read again out of L2. That gains 1%, and loses 5% if all fits there.
        yield replace(grid, store_hint="LAST_USE") if is_one_wave and chips > 3 else grid
    # A thread with one state fits three blocks an SM: group norm, 32x512x64x64, takes 98, and 106 with two.
    one_state = matrix.fold % vector == 0 and len({r.over for r in matrix.nest.reductions}) == 1
    yield from in_clusters(replace(small, blocks_per_sm=3 if one_state else 2), blocks, options)
