"""Schedules for reductions whose results scale values that are then stored in a byte or less.

So few bytes leave few instructions for each element, and make short runs in memory.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusionfe.executor.schedule.geometry import bucket
from fusionfe.executor.schedule.heuristics.common import filled, is_copied, row_vectors, widest_vector
from fusionfe.executor.schedule.heuristics.matrix import Axes, Matrix, power_above
from fusionfe.executor.schedule.schedule import ALL, WARP, Grid, Schedule, Staging, Tiling
from fusionfe.executor.schedule.space import heaviest, length, space_of
from fusionfe.ir.expr import Load
from fusionfe.ir.nest import points, stride
from fusionfe.options import CompilerOptions

_LONGEST_BLOCK = 256  # elements to a scale


def _normalised_rows(rows: Matrix, options: CompilerOptions) -> Iterator[Schedule]:
    """More items a thread share the two combines and the scale's arithmetic, and no thread is idle.

    RMS norm to fp8, 16384x7168: 116 with 128 threads, and 127 with 224. Layer norm, 65536x1152: 79 with 16
    threads, and 90 with a warp and registers.
    """
    vector, count, peeled = row_vectors(rows)
    if (
        peeled
        or not is_copied(rows, vector)
        or not 64 <= count <= 4096
        or rows.groups < 8 * options.target.sms
    ):
        return
    vectors = bucket(count, 3)
    teams = (1 << power for power in range(4, 10) if 3 << power < vectors <= 9 << power)
    threads = min(teams, key=lambda threads: (-vectors % threads, -threads))
    yield filled(
        rows.reducing(vector, threads, max(64 // threads, 1), 4, Staging(shared=-(-vectors // threads)))
    )


def _in_order_of(load: Load, axes: Axes, first: int) -> tuple[Axes, Axes]:
    """The axes along which the load goes on contiguously after `first` elements, and before them the rest."""
    run: Axes = ()
    ordered = sorted(axes, key=lambda axis: stride(load, axis))
    for axis in ordered:
        if stride(load, axis) == first * points(run):
            run = (axis, *run)
    return tuple(axis for axis in reversed(ordered) if axis not in run), run


def _blocks_of_columns(rows: Matrix, load: Load) -> Iterator[Schedule]:
    """Threads follow the operand, and only the narrow result passes through a tile.

    MXFP8 down the columns of 16384x4096: 86 so, and 195 with the operand in the tile.
    """
    others, columns = _in_order_of(load, rows.kept, 1)
    if points(columns) >= 2 * WARP and 8 <= rows.elements <= _LONGEST_BLOCK:
        matrix = Matrix(rows.nest, columns, rows.swept, columns=True, samples=others)
        vector = matrix.space.aligned_vector(widest_vector(rows.nest), load)
        threads = max(power_above(bucket(rows.elements) / 8), 8)
        width = max(128 // threads, 64 // vector)
        yield matrix.reducing(
            vector,
            threads,
            width,
            8,
            Staging(ALL, transposed=True),
            blocks_per_sm=max(896 // (threads * width), 1),
        )


def _small_tiles(rows: Matrix, load: Load) -> Iterator[Schedule]:
    """Scales both ways: a block takes tiles side by side, so that a warp reads a whole run.

    MXFP8 of 8192x8192: 113 with eight tiles, and 168 with one.
    """
    reduced = rows.outer + rows.swept
    down, along = _in_order_of(load, reduced, 1)
    others, across = _in_order_of(load, rows.kept, points(along))
    if not (
        down
        and across
        and isinstance(width := length(along), int)
        and 8 <= width <= 64
        and length(down) <= 64
    ):
        return
    vector = space_of(rows.nest, (others, down, across, along)).aligned_vector(widest_vector(rows.nest), load)
    lanes = min(power_above(width / vector), WARP)
    tilings = (
        Tiling(others),
        Tiling(down, Grid.SPLIT, threads=8),
        Tiling(across, threads=WARP // lanes),
        Tiling(along, Grid.SPLIT, threads=lanes, vector=vector),
    )
    yield Schedule(tilings, 3, 2, Staging(ALL, transposed=True), blocks_per_sm=4 if length(down) <= 32 else 2)


def quantising(rows: Matrix, options: CompilerOptions) -> Iterator[Schedule]:
    """Those that do better than the general rules. There may be none."""
    nest, load = rows.nest, heaviest(rows.nest.large_loads)
    if rows.samples or rows.work.deferred or not isinstance(load, Load):
        return
    if not any(map(nest.is_transposed, nest.large)):
        if not rows.outer and len(rows.work.sweeps) > 2 and nest.order[-1] in rows.swept:
            yield from _normalised_rows(rows, options)
    elif rows.outer:
        yield from _small_tiles(rows, load)
    elif all(
        any(stride(store, axis) == 1 for axis in rows.swept) for store in nest.stores if store in nest.large
    ):
        yield from _blocks_of_columns(rows, load)
