"""Schedules that keep to a fixed order, for batch invariance. Their numbers come from the other rules."""

from __future__ import annotations

from collections.abc import Iterator

from fusionfe.executor.runtime.interface import COUNTERS
from fusionfe.executor.schedule.fixed_order import SCAN_COLUMNS, SCAN_LANES, FixedOrder
from fusionfe.executor.schedule.geometry import MOST_THREADS
from fusionfe.executor.schedule.heuristics.common import (
    batch_for,
    capped,
    clamp,
    filled,
    item_bytes,
    widest_vector,
)
from fusionfe.executor.schedule.heuristics.matrix import Matrix, power_above
from fusionfe.executor.schedule.schedule import ALL, WARP, Infeasible, Schedule, Staging
from fusionfe.executor.schedule.space import length
from fusionfe.ir.nest import Nest
from fusionfe.options import CompilerOptions

_REGISTER_BYTES = 128  # that a thread keeps between sweeps


def in_fixed_order(nest: Nest, order: FixedOrder, options: CompilerOptions) -> Iterator[Schedule]:
    """Rows come last in any case, since they need least of the device."""
    kept = tuple(axis for axis in nest.order if axis not in order.axes)
    if order.threads > MOST_THREADS and length(kept) > COUNTERS // 2:  # The blocks of each share a counter.
        raise RuntimeError(
            f"with batch_invariant, a reduction of over 2^20 elements can have at most {COUNTERS // 2:,} "
            "rows; split the batch, which changes no result"
        )
    layouts = (True, False) if nest.order[-1] in kept else (False,)
    for matrix in (Matrix(nest, kept, order.axes, columns) for columns in layouts):
        if order.is_scan:
            yield _scan(matrix, order)
        elif len(matrix.work.sweeps) == 1:
            yield from _streaming(matrix, order, options)
        else:
            yield from _persistent(matrix, order, options)


def _vector(matrix: Matrix, order: FixedOrder) -> int:
    widest = widest_vector(matrix.nest)
    if not matrix.columns:
        return matrix.space.aligned_vector(min(widest if order.is_scan else 2 * widest, order.run))
    return matrix.space.aligned_vector(min(widest, SCAN_COLUMNS) if order.is_scan else widest)


def _width(matrix: Matrix, vector: int, threads: int, stripe: int) -> int:
    """Threads side by side. They fill a block, and for columns at least `stripe` vectors."""
    if not matrix.columns:
        return max(128 // threads, 1)
    there_are = power_above(capped(matrix.groups // vector, 256, 1))
    return max(min(max(256 // threads, stripe), there_are), WARP // threads, 1)


def _streaming(matrix: Matrix, order: FixedOrder, options: CompilerOptions) -> Iterator[Schedule]:
    vector, sms = _vector(matrix, order), options.target.sms
    batch = batch_for(matrix.nest, vector, 128)
    is_few = matrix.groups < (8 * vector if matrix.columns else 1) * 2 * sms
    split = min(order.threads, (32 if matrix.columns else 256) if is_few else MOST_THREADS)
    for threads in dict.fromkeys([split, min(order.threads, MOST_THREADS)]):
        width = _width(matrix, vector, threads, clamp(MOST_THREADS // threads, 1, 8))
        yield filled(matrix.reducing(vector, threads, width, batch).split(order.threads // threads))


def _persistent(matrix: Matrix, order: FixedOrder, options: CompilerOptions) -> Iterator[Schedule]:
    if order.threads > MOST_THREADS:
        raise Infeasible("rows so long are split over blocks, and for batch invariance they do not wait")
    vector = _vector(matrix, order)
    batch, item = batch_for(matrix.nest, vector, 128), item_bytes(matrix.work, vector)
    most = _REGISTER_BYTES // item * order.threads * (1 if matrix.columns else vector)
    staging = Staging(registers=ALL) if matrix.elements <= most else Staging(shared=ALL)
    cluster = clamp(order.threads // (64 if matrix.columns else 256), 1, min(options.target.max_cluster, 8))
    for blocks in dict.fromkeys([cluster, 1]):
        threads = order.threads // blocks
        width = _width(matrix, vector, threads, clamp(512 // threads, 1, 4))
        # Long rows get three blocks of 256 threads an SM. Columns need registers for a state in each lane.
        per_sm = clamp((768 if staging.shared and not matrix.columns else 512) // (threads * width), 1, 4)
        schedule = matrix.reducing(vector, threads, width, batch, staging, blocks_per_sm=per_sm)
        yield schedule.split(blocks, cluster=True)


def _scan(matrix: Matrix, order: FixedOrder) -> Schedule:
    vector, threads = _vector(matrix, order), order.threads
    batch = order.run if matrix.columns else order.run // vector
    width = _width(matrix, vector, threads, 512 // threads)
    if matrix.columns and threads > 1:
        width = min(width, WARP // min(threads, SCAN_LANES))
    if order.is_tiled:
        return matrix.pointwise(vector, threads, width, batch, batch=batch)
    return matrix.reducing(vector, threads, width, batch, blocks_per_sm=clamp(512 // (threads * width), 1, 4))
