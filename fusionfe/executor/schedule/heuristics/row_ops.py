"""Schedules for scans and sorts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.schedule.geometry import bucket
from fusionfe.executor.schedule.heuristics.common import (
    THREADS_PER_SM,
    capped,
    clamp,
    filled,
    power_below,
    stripe,
    widest_vector,
)
from fusionfe.executor.schedule.heuristics.matrix import Matrix, power_above
from fusionfe.executor.schedule.row_ops import kept_keys, state_bytes
from fusionfe.executor.schedule.schedule import ALL, WARP, Infeasible, Schedule, Staging
from fusionfe.ir.expr import Ranking
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Nest
from fusionfe.ir.sizes import value_of
from fusionfe.ir.sorts import FEW, largest_cluster, longest_in_block
from fusionfe.ir.unrolling import unrolled
from fusionfe.options import CompilerOptions

_STATE_BYTES = 128  # of a thread's elements


def short_scan_tile(nest: Nest, options: CompilerOptions) -> Nest | None:
    """Rows that fill no vector have a thread for each element, which takes four rows to keep loads in flight.

    With a thread for each row, 2M rows of 7 take 76 on an H200, and 65 with four rows to a thread.
    """
    along, size = nest.row_ops[0].along, nest.order[-1].extent
    are_scans = not any(isinstance(op.how, Ranking) or op.along != nest.order[-1:] for op in nest.row_ops)
    if not are_scans or len(nest.axes) < 2 or nest.reductions or nest.folds or options.batch_invariant:
        return None
    is_short = isinstance(size, int) and 2 < size < 16 and size % 4 and nest.nbytes >= options.launch_bytes
    rows = max((axis for axis in nest.axes if axis not in along), key=lambda axis: value_of(axis.extent))
    return unrolled(nest, {rows: 4}, nest.order, is_spread=True) if is_short else None


def row_ops(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    along = nest.row_ops[0].along
    kept = tuple(axis for axis in nest.order if axis not in along)
    rows, columns = Matrix(nest, kept, along), Matrix(nest, kept, along, columns=True)
    if rankings := [op.how for op in nest.row_ops if isinstance(op.how, Ranking)]:
        yield from _sorted_rows(rows, max(map(kept_keys, rankings)), options)
        return
    if nest.is_unrolled:
        threads = power_above(int(rows.elements))
        yield filled(rows.reducing(1, threads, 256 // threads, 1, _staging(True)))
    most = max(power_below(_STATE_BYTES // sum(map(state_bytes, nest.row_ops))), 2)
    # A few elements that fill no vector are best left to one thread.
    is_tiny = kept and rows.elements < 16 and rows.space.aligned_vector(4) < 4
    if nest.order[-1] in along and not is_tiny:
        yield from _scanned_rows(rows, most, options)
    else:
        yield from _scanned_columns(columns, most, options)
    yield rows.reducing(1, WARP, 1, batch=1)


def _staging(is_one_batch: bool) -> Staging:
    return Staging(registers=ALL * is_one_batch)


def _sorted_rows(matrix: Matrix, kept: int, options: CompilerOptions) -> Iterator[Schedule]:
    length, filling = bucket(matrix.elements, 1), 512 * options.target.sms
    length, rows = power_above(length), capped(matrix.groups, filling)
    # Exchanges within a thread are cheapest, until there are too few threads.
    each = 2 * FEW if kept <= FEW < length else 8
    each = min(
        each, 256 // max(map(state_bytes, matrix.nest.row_ops)) // 2 * (1 + (rows * length >= 64 * filling))
    )
    while each > max(4, kept * (kept <= FEW)) and rows * length < each * filling // 2:
        each //= 2
    keys = max((op.inputs[0].dtype for op in matrix.nest.row_ops), key=lambda dtype: dtype.itemsize)
    needed = blocks = max(length // longest_in_block(keys, options), 1)
    # Few rows are spread further, since a step takes as long as the keys of one SM do.
    while kept > FEW and length > 1024 * blocks and 2 * rows * blocks <= options.target.sms:
        blocks *= 2
    counts = [clamp(blocks, needed, largest_cluster(options)), needed]
    # Larger clusters must find room at once. 6x32000: 39 in 16 blocks, and 45 in 8. 8x20000: 50 and 46.
    if min(blocks, options.target.max_cluster) >= 16 and 22 * rows <= options.target.sms:
        counts.insert(0, 16)
    for count in dict.fromkeys(counts):
        part, most_threads = length // count, 256 if count == 16 else 512
        own = clamp(min(each, part // WARP) if count > 1 else each, part // most_threads, part)
        vector = matrix.space.aligned_vector(min(VECTOR_BYTES // keys.itemsize, 8, own))
        threads = part // own
        teams = max(128 // threads, 1) if count == 1 else 1
        schedule = matrix.reducing(vector, threads, teams, own // vector, _staging(True))
        yield schedule.split(count, cluster=True)


def _is_starved(matrix: Matrix, blocks: int, rounds: int, options: CompilerOptions) -> bool:
    """Whether so few blocks would have so much to do that rows must be shared."""
    is_starved = 2 * blocks <= options.target.sms and rounds > 3
    if is_starved and matrix.nest.reductions and rounds > 16:
        raise Infeasible(
            "a long scan spreads over many blocks, which a reduction in its kernel would prevent"
        )
    return is_starved and not matrix.nest.reductions


def _scanned_rows(matrix: Matrix, most: int, options: CompilerOptions) -> Iterator[Schedule]:
    filling = THREADS_PER_SM * options.target.sms
    vector = matrix.space.aligned_vector(min(widest_vector(matrix.nest), most))
    vectors, rows = capped(matrix.elements // vector, 1 << 24), capped(matrix.groups, filling)
    batch = clamp(most // vector, 1, 8 if vector == 1 else 4)
    threads = clamp(
        power_above(vectors / batch), min(power_above(vectors), 8), WARP if vectors <= 64 * batch else 256
    )
    threads = max(threads, min(power_above(filling / (2 * rows)), power_above(vectors), 512))
    rounds = -(-vectors // (threads * batch))
    if _is_starved(matrix, rows // 2, rounds, options):
        if rows * vectors >= 32 * filling:
            # Each tile waits for the earlier ones once. 2^26 floats: 230 with 1024 threads, and 253 with 256.
            more = min(2 * batch, most // vector)
            yield replace(matrix.pointwise(vector, 1024, 1, more, batch=more), store_hint="LAST_USE")
        yield filled(matrix.pointwise(vector, 256, 1, batch, batch=batch))
    batch = min(batch, -(-vectors // threads))
    yield filled(matrix.reducing(vector, threads, max(128 // threads, 1), batch, _staging(rounds == 1)))


def _scanned_columns(matrix: Matrix, most: int, options: CompilerOptions) -> Iterator[Schedule]:
    sms, length = options.target.sms, capped(matrix.elements, 1 << 24)
    vector = matrix.space.aligned_vector(min(widest_vector(matrix.nest), max(most // 4, 1)))
    vectors, batch = (
        capped(matrix.groups // vector, 1 << 20),
        clamp(most // vector, 1, 8 if vector > 1 else 16),
    )
    if length <= batch or (vectors >= 384 * sms and matrix.nest.large_loads):
        # A thread for each column needs no exchange. But small operands are not loaded ahead, and it would
        # wait for each in turn.
        yield matrix.reducing(vector, 1, 128, min(batch, length), _staging(length <= batch), blocks_per_sm=4)
    # With only stores, more and narrower blocks: segment sums take 67 so on an H200, and 87 otherwise.
    only_stores = not matrix.nest.large_loads
    wish = clamp(power_below(vectors / (1.5 * sms)), max(16 // vector, 4), 16 if only_stores else WARP)
    width = stripe(matrix, vector, wish)
    threads = clamp(
        power_above(length / batch),
        max(WARP // width, 1),
        max((512 if vectors <= sms * width else 128 if only_stores else 256) // width, 1),
    )
    rounds = -(-length // (threads * batch))
    if _is_starved(matrix, -(-vectors // width), rounds, options):
        narrow = min(power_above(vectors), max(32 // vector, 1))
        yield matrix.pointwise(vector, 256 // narrow, narrow, batch, batch=batch, blocks_per_sm=3)
    if rounds >= 16 and vector == 8:  # Down 16x4096x1024: 128 with 8 vectors at a time, and 137 with 4.
        batch = min(2 * batch, 8)
    yield matrix.reducing(
        vector, threads, width, batch, _staging(rounds == 1), blocks_per_sm=max(512 // (threads * width), 1)
    )
