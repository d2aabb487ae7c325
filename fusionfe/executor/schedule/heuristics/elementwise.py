"""Schedules for work without a reduction."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusionfe.executor.schedule.heuristics.common import (
    batch_for,
    capped,
    clamp,
    filled,
    power_below,
    row_vectors,
    stripe,
    widest_vector,
)
from fusionfe.executor.schedule.heuristics.matrix import Matrix, team_of
from fusionfe.executor.schedule.schedule import WARP, Schedule
from fusionfe.executor.schedule.space import Form, length
from fusionfe.ir.expr import Expr, Load, Op, Position
from fusionfe.ir.index import Axis
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Nest, instructions, points, stride, traffic
from fusionfe.ir.sizes import exact_quotient
from fusionfe.options import CompilerOptions

_FEWEST_SWEPT = 16  # Fewer points do not repay values hoisted out of the sweep.
_FEW_HOISTED = 16  # instructions
_LONG_ROW = 2048  # elements


def _matrix(nest: Nest, swept: set[Axis], columns: bool) -> Matrix:
    kept = tuple(axis for axis in nest.order if axis not in swept)
    return Matrix(nest, kept, tuple(axis for axis in nest.order if axis in swept), columns)


def _ragged_run(nest: Nest) -> set[Axis]:
    """Long rows that vectors do not divide. Swept one by one, no vector straddles two of them."""
    run = list(nest.order[-1:])
    for axis in reversed(nest.order[:-1]):
        if any(stride(a, axis) != stride(a, run[0]) * points(run) for a in nest.accesses):
            return set(run) if exact_quotient(length(run), 8) is None and length(run) >= _LONG_ROW else set()
        run.append(axis)
    return set()


def _broadcast_axes(nest: Nest, operands: Sequence[Expr]) -> set[Axis]:
    """Axes along which small operands, such as a channel's scale, stay the same."""
    swept = set(nest.order[:-1])
    for operand in sorted(operands, key=lambda e: not e.axes.issuperset(nest.order[-1:])):
        if points(swept - operand.axes) >= _FEWEST_SWEPT:
            swept -= operand.axes
    return swept


def _scattered(matrix: Matrix, vector: int) -> list[Load]:
    """The large loads that take each lane's element by itself."""
    fastest = matrix.nest.order[-1:]
    return [
        load
        for load in matrix.nest.large_loads
        if (matrix.space.form(load, vector) == Form.SCATTERED and not matrix.space.has_window(load, vector))
        or any(index.axes.issuperset(fastest) for index in load.operands)
    ]


def _repeats(matrix: Matrix, load: Load, vector: int) -> bool:
    offset, along = matrix.space.flat(load.offset), matrix.space.axes[-1]
    elements = {offset.evaluate({along: vector + lane}) for lane in range(vector)}
    return not load.operands and len(elements) <= vector // 2 + 1


def _gathering_vector(matrix: Matrix, vector: int) -> int:
    """Narrower vectors may lie whole within slices, and keep a warp's single loads to fewer cache lines."""
    if vector <= 2 or not (loads := _scattered(matrix, vector)):
        return vector
    if not _scattered(matrix, vector // 2):
        return vector // 2  # RoPE, 8x16x2048x72: 26, and 34 in vectors of 8.
    # Lanes that read the same elements share the loads, as in an enlarged image.
    if max(Counter(e.buffer for e in loads if not _repeats(matrix, e, vector)).values(), default=0) >= 3:
        return 2  # 3x3 max pooling, NCHW 64x64x112x112: 53, and 118 in vectors of 8.
    # Lanes in one row share its masks. Padding those images to 114x114: 75, and 108 in vectors of 8.
    row = matrix.nest.order[-1].extent
    fitting = (n for n in (vector, vector // 2, 2) if exact_quotient(row, n) is not None)
    return next(fitting, vector) if any(load.mask for load in loads) and row > 2 * vector else vector


def _is_stencil(nest: Nest, vector: int) -> bool:
    """One operand is read at several places, whose values fit 32 registers, and little is done with them."""
    loads = nest.large_loads
    is_light = len(loads) * vector <= 28 and nest.instructions <= 4 * len(loads)
    return is_light and len(loads) >= 4 and len({load.buffer for load in loads}) == 1


def _stripes(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    """They keep a column's operands in registers.

    One bias does not repay that: bias and GELU, 16384x4096, takes 88 flat and 91 in stripes.
    """
    if not (swept := _broadcast_axes(nest, nest.loads)):
        return
    matrix, widest = _matrix(nest, swept, columns=True), widest_vector(nest)
    hoisted = [e for e in nest.loads if nest.order[-1] in e.axes and e.axes.isdisjoint(swept)]
    repays = sum(e.dtype.itemsize for e in hoisted) >= 8 and matrix.elements >= 256
    if repays and matrix.space.aligned_vector(widest) == widest:
        vector = _gathering_vector(matrix, widest)
        width, batch = stripe(matrix, vector, 32), batch_for(nest, vector)
        rounds = 2 if matrix.elements * matrix.groups >= options.target.sms << 17 else 1
        yield matrix.pointwise(vector, 256 // width or 1, width, batch * rounds, batch=batch)


def _computed_stripes(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    """They compute once what depends on the position alone, such as the weights of a resize."""
    if not (positions := [e for e in nest.exprs if isinstance(e, Position) and e.axes]):
        return
    swept = _broadcast_axes(nest, positions)
    ops = [e for e in nest.exprs if isinstance(e, Op)]
    hoisted = [e for e in ops if nest.order[-1] in e.axes and e.axes.isdisjoint(swept)]
    matrix, widest = _matrix(nest, swept, columns=True), widest_vector(nest)
    if len(hoisted) >= max(len(ops) // 5, 6) and matrix.elements >= 64:
        vector = _gathering_vector(matrix, matrix.space.aligned_vector(widest))
        width, batch = stripe(matrix, vector, 128), batch_for(nest, vector, 128)
        if matrix.elements * matrix.groups >= options.target.sms * 8192 * vector:
            # Where little is computed, more and shorter blocks gain. Bilinear by 2, 32x128x64x64: 66 so,
            # and 70 with 16 items. Bicubic on half as many takes 74 with 4 items, and 71 with 16.
            is_light = batch > 1 and sum(instructions(e.name) for e in hoisted) <= _FEW_HOISTED
            items, per_sm = (4, 8) if is_light else (16, 1)
            yield matrix.pointwise(
                vector, 128 // width or 1, width, items, batch=min(batch, 4), blocks_per_sm=per_sm
            )


def folds(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    """A thread loops over a range for one vector, and only many threads hide the latency of that."""
    matrix = _matrix(nest, set(nest.axes), columns=False)
    along = [load.dtype.itemsize for load in nest.loads if load.axes.issuperset(nest.order[-1:])]
    vector, written = min(VECTOR_BYTES // min(along, default=4), 8), sum(map(traffic, nest.stores))
    are_short = nest.nbytes <= 5 * written  # the ranges, on average
    if not are_short:  # Partial sums in float32, 1024x2048: 6.5 with one store a thread, and 9.2 with two.
        vector = min(vector, VECTOR_BYTES // max(store.buffer.dtype.itemsize for store in nest.stores))
    ranges = frozenset().union(*(fold.count.axes for fold in nest.folds))
    shared = length(itertools.takewhile(lambda axis: axis not in ranges, reversed(nest.order)))
    while exact_quotient(shared, vector) is None:
        vector //= 2
    # Blocks with short ranges end too soon. An embedding's gradient, 32000x2048: 101 with four items, and 124
    # with one. But a thread that meets four long ranges takes 55, which only so large a result hides.
    items = clamp(power_below(written / (options.target.sms * (224 << 10))), 1, 4) if are_short else 1
    per_sm = min(9 if items > 1 else 8, options.target.threads_per_sm // 128)
    yield matrix.pointwise(vector, 128, 1, items, batch=1, blocks_per_sm=per_sm)


def elementwise(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    if not any(nest.is_transposed(e) and not e.mask and not e.operands for e in nest.large_loads):
        yield from _stripes(nest, options)
        yield from _computed_stripes(nest, options)
    # Anything from 128 to 512 threads with 32 to 64 bytes in flight is within 1% on large tensors.
    # Small ones want more blocks: cross-entropy backward, 16x151936, takes 6.2 with one item, 6.9 with four.
    rows = _matrix(nest, _ragged_run(nest) or set(nest.axes), columns=False)
    vector, vectors, peeled = row_vectors(rows)
    nbytes = 64
    if not peeled and (narrower := _gathering_vector(rows, vector)) < vector:
        vector, vectors, nbytes = narrower, rows.elements // narrower, 128
    many = rows.groups * rows.elements >= 4096 * options.target.sms * vector
    # Scattered elements take a register each: joining 16384x1001 and 16384x2048 takes 66 so, and 73 in pairs.
    batch = batch_for(nest, vector, 32 if vector > 2 and _scattered(rows, vector) else nbytes)
    batch = batch if many else 4 if vector == 1 else 1
    threads = 512 if many and batch == 1 else 256
    if rows.kept:  # Blocks share out each ragged row evenly, so that few threads are idle.
        vectors = capped(vectors, 16 * threads * batch)
        threads = max(team_of(vectors / (batch * -(-vectors // (threads * batch)))), 2 * WARP)
    schedule = filled(rows.pointwise(vector, threads, 1, batch, batch=batch))
    if many and batch == 1 and _is_stencil(nest, vector):
        # Most loads wait for a cache, which more threads hide. Seven points on 384^3: 160, and 167 with half.
        schedule = replace(schedule, blocks_per_sm=max(options.target.threads_per_sm // threads, 1))
    yield schedule
