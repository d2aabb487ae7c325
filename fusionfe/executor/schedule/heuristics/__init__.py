"""Proposes schedules, best first. All tuned numbers are in this package, each beside its measurement.

Times are microseconds on an H100 with bf16 data, from `python -m benchmarks.sweep`. Sizes may be symbols,
and each look at one is a guard, so a rule looks at a size only in the branch that needs it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fusionfe.executor.schedule.fixed_order import fixed_order
from fusionfe.executor.schedule.heuristics.attention import attention
from fusionfe.executor.schedule.heuristics.columns import as_columns, persistent_columns, streaming_columns
from fusionfe.executor.schedule.heuristics.elementwise import elementwise, folds
from fusionfe.executor.schedule.heuristics.gemms import gemm_bytes, gemms
from fusionfe.executor.schedule.heuristics.invariant import in_fixed_order
from fusionfe.executor.schedule.heuristics.matrix import Matrix
from fusionfe.executor.schedule.heuristics.pairs import pair_bytes, pair_tile, pairs
from fusionfe.executor.schedule.heuristics.products import products
from fusionfe.executor.schedule.heuristics.quantising import quantising
from fusionfe.executor.schedule.heuristics.row_ops import row_ops, short_scan_tile
from fusionfe.executor.schedule.heuristics.rows import persistent_rows, rows_and_columns, streaming_rows
from fusionfe.executor.schedule.heuristics.transposes import (
    transposed_rows,
    transposed_tiles,
    with_whole_pairs,
)
from fusionfe.executor.schedule.heuristics.windows import check_window, window_tile, windows
from fusionfe.executor.schedule.moves import with_moves_as_bits
from fusionfe.executor.schedule.online import with_online_softmax
from fusionfe.executor.schedule.schedule import WARP, Infeasible, Schedule
from fusionfe.executor.schedule.work import deferrable, is_quantising
from fusionfe.ir.index import Axis
from fusionfe.ir.nest import Nest
from fusionfe.options import CompilerOptions

__all__ = ["check_window", "gemm_bytes", "pair_bytes", "prepared", "rows_of", "schedules", "tiled"]

_DIFFERENT_AXES = "they reduce over different axes"


def prepared(nest: Nest) -> Nest:
    """With softmax in one sweep, unless its rows are short and persist anyway: then rescaling costs more."""
    nest = with_moves_as_bits(nest)
    online = with_online_softmax(nest)
    if online is nest or nest.row_ops or nest.products or nest.gemms or nest.attentions:
        return nest
    rows = rows_of(online)
    return nest if len(rows.work.sweeps) > 1 and rows.elements <= 256 else online


def tiled(nest: Nest, options: CompilerOptions) -> Nest:
    """The nest that a schedule is for: prepared, and unrolled where neighbours have much in common."""
    nest = prepared(nest)
    if nest.gemms or nest.attentions:
        return nest
    if nest.row_ops:
        return short_scan_tile(nest, options) or nest
    return (window_tile(nest) if nest.taps else pair_tile(nest, options)) or nest


def rows_of(nest: Nest) -> Matrix:
    """A row has the axes of all reductions that one launch must finish. Any other runs across the rows."""
    overs = list(dict.fromkeys(reduction.over for reduction in nest.reductions))
    row = overs[0]
    if len(overs) > 1:
        needed = [r.over for r in nest.reductions if r not in deferrable(nest)]
        along = [over for over in overs if nest.order[-1] in over]
        if not needed and not along:
            raise Infeasible(_DIFFERENT_AXES)
        row = frozenset().union(*needed) if needed else min(along, key=len)

    def among(axes: set[Axis] | frozenset[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in nest.order if axis in axes)

    others = set(nest.axes) - row
    across = [over - row for over in overs if over - row]
    crossed = others.intersection(*across)
    swept = min((over & row for over in overs if not over.isdisjoint(among(row)[-1:])), key=len)
    if across and crossed != others and any(0 < len(over & row) < len(row) for over in overs):
        # Group norm's backward: a sample's partial sums are few, so blocks need not carry them.
        crossed = others - crossed
    return Matrix(
        nest, among(crossed), among(swept), samples=among(others - crossed), outer=among(row - swept)
    )


def schedules(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    """The last of them needs nothing of the device, unless the nest reduces over different axes."""
    if nest.gemms:
        yield from gemms(nest, options)
        return
    if nest.attentions:
        yield from attention(nest, options)
        return
    if nest.is_unrolled and not nest.row_ops:
        yield from (windows if nest.taps else pairs)(nest, options)
        return
    if nest.products:
        yield from products(nest, options)
        return
    if order := fixed_order(nest, options):
        yield from in_fixed_order(nest, order, options)
        return
    if nest.row_ops:
        yield from row_ops(nest, options)
        return
    if nest.folds:
        yield from folds(nest, options)
        return
    stand_in = with_whole_pairs(nest) if nest.is_elementwise else nest
    is_transposed = any(map(stand_in.is_transposed, stand_in.large))
    are_totals = all(r.over == set(nest.axes) for r in nest.reductions)
    # Fetching a tile's instructions would take longest: 6.9 for the weights of 240 windows of 5x5.
    is_tiny = nest.is_elementwise and nest.nbytes < options.launch_bytes // 32
    if is_transposed and are_totals and deferrable(nest) == set(nest.reductions) and not is_tiny:
        yield from transposed_tiles(stand_in)
    if not nest.reductions:
        yield from elementwise(nest, options)
        return
    rows = rows_of(nest)
    if is_quantising(nest):
        yield from quantising(rows, options)
    if is_transposed:
        with contextlib.suppress(Infeasible):
            yield from transposed_rows(rows, options)
    if any(r.over.issuperset(rows.kept) for r in rows.work.deferred) and not rows.outer:
        if nest.order[-1] not in rows.swept:
            raise Infeasible(_DIFFERENT_AXES)
        yield from rows_and_columns(rows, options)
        return
    columns = as_columns(rows)
    matrix = columns or rows
    rules = (streaming_columns, persistent_columns) if columns else (streaming_rows, persistent_rows)
    if rows.outer or rows.work.deferred:
        if not columns and nest.order[-1] not in rows.swept:
            raise Infeasible(_DIFFERENT_AXES)
        yield from rules[len(matrix.work.sweeps) > 1](matrix, options)
        return
    with contextlib.suppress(Infeasible):
        yield from rules[len(matrix.work.sweeps) > 1](matrix, options)
    if columns and columns.fold == 1:
        yield columns.reducing(1, 8, WARP)
    yield rows.reducing(1, 128, batch=1)
