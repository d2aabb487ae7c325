"""Schedules for products with a few rows."""

from __future__ import annotations

from collections.abc import Iterator

from fusionfe.executor.schedule.heuristics.common import capped, clamp, or_else, power_below
from fusionfe.executor.schedule.heuristics.matrix import power_above
from fusionfe.executor.schedule.products import GROUPS, QUAD, product_axes
from fusionfe.executor.schedule.schedule import WARP, Grid, Schedule, Tiling
from fusionfe.executor.schedule.space import length
from fusionfe.ir.expr import Load, walk
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Nest, points, stride, traffic
from fusionfe.ir.products import MOST_ROWS, RUN
from fusionfe.ir.sizes import Size, exact_quotient
from fusionfe.options import CompilerOptions

_SHORT = 64  # steps, which eight warps can have in flight at once


def _side_by_side(weights: Load, columns: Size, count: int, sms: int) -> int:
    """A thread's columns, where those are neighbours in memory."""
    widest = min(VECTOR_BYTES // weights.dtype.itemsize, 8)
    each = clamp(clamp(power_below(capped(columns, 64 * sms) / (GROUPS * sms)), 4, widest) // count, 2, 8)
    while exact_quotient(columns, each) is None:
        each //= 2
    return each


def _streaming(steps: float, count: int) -> tuple[int, int]:
    """The warps and the batch for long work, where many threads with few loads each keep the memory busiest.

    The warps follow from the contraction alone, so that products of one input can share a launch. On an H100
    a layer of Llama 3 8B takes 154 so in bf16, and 162 with half the threads and four times the loads.
    """
    if steps <= _SHORT:
        return 8, 1
    # Ragged rounds cost a choice for each word.
    return next((n for n in (16, 15, 14) if steps % (2 * n) == 0), 16), 2 if count == 1 else 1


def products(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    """Times are on an H200, where four layers of Llama 3 8B are timed in a CUDA graph."""
    rows, columns, depth = product_axes(nest)
    sms, total = options.target.sms, capped(length(columns), 512 * options.target.sms)
    # The order of a sum must then follow from the weights alone. Which products share a nest does not.
    count, height = (1, MOST_ROWS) if options.batch_invariant else (len(nest.products), length(rows))
    loads = [e for e in walk([nest.products[0].inputs[1]]) if isinstance(e, Load) and not e.operands]
    weights = max(loads, key=traffic, default=None)
    bits = max(8 * traffic(weights) // points((*columns, *depth)), 1) if weights else 16
    is_across = weights and columns and stride(weights, columns[-1]) == 1
    each = _side_by_side(weights, length(columns), count, sms) if weights and is_across else 1

    across, run = each > 1, RUN
    if not across:
        while run * bits < 8 * VECTOR_BYTES and run < 32 and exact_quotient(length(depth), 2 * run):
            run *= 2
        # More columns share a read of the rows. Four gated layers with 16 rows: 263 so, and 308 with two.
        has_many_rows = height > (GROUPS if bits > 4 else GROUPS // 2)
        has_many_rows = has_many_rows and total >= (12 if length(depth) <= 8192 else 30) * sms
        each = 4 if count <= 2 and has_many_rows else 2
    blocks = -(-total // (GROUPS * each))

    # A thread has 8 loads of 16 bytes in flight, and 64 registers. But blocks that are all resident at once
    # do better with half the threads and twice of both: the layers take 495 so, and 526 otherwise.
    is_deep = not across and (blocks <= 2 * sms or each * count > 2)
    elements = min(1024 / bits, 128) * (1 + is_deep)
    steps = capped(length(depth) // run, 1 << 14) / QUAD
    batch = min(clamp(power_below(elements / (each * run * count)), 1, 8), power_above(steps))
    most = 16 if blocks <= sms and (across or each > 2) else 8
    warps = min(
        clamp(power_above((12 if is_deep else 16) * sms / blocks), 4, most), power_above(steps / batch)
    )
    is_gate = count == 2 and blocks > 2 * sms and steps >= _SHORT / 2
    is_streamed = blocks < 12 * sms and (steps > _SHORT or is_gate)
    if is_streamed and not across and each == 2 and count <= 2 and height <= GROUPS:
        is_deep, (warps, batch) = False, _streaming(steps, count)

    def schedule(warps: int) -> Schedule:
        first = Tiling(rows, serial=MOST_ROWS) if length(rows) > MOST_ROWS else Tiling(rows, Grid.SPLIT)
        kept = Tiling(columns, serial=1 if across else each, threads=GROUPS, vector=each if across else 1)
        swept = Tiling(depth, Grid.SPLIT, threads=QUAD * warps, vector=1 if across else run)
        per_sm = clamp((512 if is_deep else 1024) // (WARP * warps), 1, 8)
        return Schedule(
            (first, swept, kept) if across else (first, kept, swept), 2 - across, batch, blocks_per_sm=per_sm
        )

    yield from or_else(nest, options, schedule(warps), schedule(1))
