"""Schedules for products with a few rows."""

from __future__ import annotations

from collections.abc import Iterator

from fusionfe.executor.schedule.heuristics.common import capped, clamp, power_below
from fusionfe.executor.schedule.heuristics.matrix import power_above
from fusionfe.executor.schedule.products import GROUPS, QUAD, product_axes
from fusionfe.executor.schedule.schedule import WARP, Grid, Schedule, Tiling
from fusionfe.executor.schedule.space import length
from fusionfe.ir.expr import Load, walk
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Nest, points, stride, traffic
from fusionfe.ir.products import MOST_ROWS, RUN
from fusionfe.ir.sizes import exact_quotient
from fusionfe.options import CompilerOptions


def products(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    """The order of a sum follows from the weights alone, so a row has the same bits beside any others."""
    rows, columns, depth = product_axes(nest)
    # Which products share a nest can depend on the rows.
    sms, count = options.target.sms, 1 if options.batch_invariant else len(nest.products)
    many = Tiling(rows, serial=MOST_ROWS) if length(rows) > MOST_ROWS else None
    loads = [e for e in walk([nest.products[0].inputs[1]]) if isinstance(e, Load) and not e.operands]
    weights = max(loads, key=traffic, default=None)
    across = bool(weights and columns and stride(weights, columns[-1]) == 1)
    bits = max(8 * traffic(weights) // points((*columns, *depth)), 1) if weights else 16
    total = capped(length(columns), 512 * sms)

    each, run = 2, RUN
    if across and weights:
        each = clamp(power_below(total / (GROUPS * sms)), 4, min(VECTOR_BYTES // weights.dtype.itemsize, 8))
        each = clamp(each // count, 2, 8)
        while each > 1 and exact_quotient(length(columns), each) is None:
            each //= 2
        across, each = each > 1, max(each, 2)
    while (
        not across and run * bits < 8 * VECTOR_BYTES and exact_quotient(length(depth), 2 * run) and run < 32
    ):
        run *= 2
    # Eight loads of 16 bytes in flight a thread, or fewer of packed weights, whose values take registers too.
    batch = clamp(power_below(min(1024 / bits, 128) / (each * run * count)), 1, 4)
    blocks, steps = -(-total // (GROUPS * each)), capped(length(depth) // run, 1 << 14) / QUAD
    batch = min(batch, power_above(steps))
    warps = clamp(power_above(16 * sms / blocks), 4, 16)
    warps = min(warps, power_above(steps / batch))

    for team in dict.fromkeys([warps, 1]):
        kept = Tiling(columns, serial=1 if across else each, threads=GROUPS, vector=each if across else 1)
        swept = Tiling(depth, Grid.SPLIT, threads=QUAD * team, vector=1 if across else run)
        tilings = (many or Tiling(rows, Grid.SPLIT), *((swept, kept) if across else (kept, swept)))
        yield Schedule(tilings, 2 - across, batch, blocks_per_sm=clamp(1024 // (WARP * team), 1, 8))
