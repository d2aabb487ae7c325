"""Plans for work without a reduction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from fusionfe.executor.nest import points
from fusionfe.executor.plan.geometry import WARP, aligned_vector
from fusionfe.executor.plan.heuristics.common import (
    batch_for,
    capped,
    filled,
    row_packs,
    stripe,
    team_of,
    widest_vector,
)
from fusionfe.executor.plan.plan import Plan
from fusionfe.executor.plan.space import Form, Space, packed_frame
from fusionfe.executor.plan.work import Work
from fusionfe.executor.runtime.interface import Target
from fusionfe.ir.expr import Load
from fusionfe.ir.sizes import exact_quotient


def _scattered(space: Space, vector: int) -> list[Load]:
    """The large loads that take each lane's element by itself."""
    frame = packed_frame(space, vector, space.vectorised.extent // vector)[0]
    fastest = space.work.nest.order[-1:]
    return [
        load
        for load in space.work.large_loads
        if frame.form(load) == Form.SCATTERED
        or any(index.axes.issuperset(fastest) for index in load.operands)
    ]


def _gathering_vector(space: Space, vector: int) -> int:
    """Narrower packs may lie whole within slices, and keep a warp's single loads to fewer cache lines."""
    if vector <= 2 or not (loads := _scattered(space, vector)):
        return vector
    if not _scattered(space, vector // 2):
        return vector // 2  # RoPE, 8x16x2048x72: 26, and 34 in packs of 8.
    if max(Counter(load.buffer for load in loads).values()) >= 3:
        return 2  # 3x3 max pooling, NCHW 64x64x112x112: 53, and 118 in packs of 8.
    # Lanes in one row share its masks. Padding those images to 114x114: 75, and 108 in packs of 8.
    row = space.work.nest.order[-1].extent
    fitting = (n for n in (vector, vector // 2, 2) if exact_quotient(row, n) is not None)
    return next(fitting, vector) if any(load.mask for load in loads) and row > 2 * vector else vector


def elementwise_plans(work: Work, columns: Space | None, target: Target) -> Iterator[Plan]:
    nest, widest = work.nest, widest_vector(work)
    if columns and columns.transposed and min(points(columns.swept), points(nest.order[-1:])) >= 16:
        vector = aligned_vector(columns, widest)
        # x + y.t(), 8192x8192: 129 with tiles of 128x128, 134 with 64x64.
        if vector >= 4 and min(points(columns.swept), points(nest.order[-1:])) >= 1024:
            yield Plan(True, vector, 16, 16, batch=4, rounds=2, blocks_per_sm=3)
        across = min(64 // vector, WARP)
        yield Plan(True, vector, 256 // across, across, batch=across // 4)
    elif columns and not columns.transposed:
        # Stripes keep a column's operands in registers. One bias does not repay that: bias and GELU,
        # 16384x4096, takes 88 flat and 91 in stripes.
        hoisted = [e for e in nest.loads if nest.order[-1] in e.axes and e.axes.isdisjoint(columns.swept)]
        repays = sum(e.dtype.itemsize for e in hoisted) >= 8 and columns.element.extent >= 256
        if repays and aligned_vector(columns, widest) == widest:
            vector = _gathering_vector(columns, widest)
            across = stripe(columns, vector, 32)
            rounds = 2 if columns.element.extent * columns.group.extent >= target.sms << 17 else 1
            yield Plan(True, vector, 256 // across or 1, across, batch=batch_for(work, vector), rounds=rounds)
    # Anything from 128 to 512 threads with 32 to 64 bytes in flight is within 1% on large tensors.
    # Small ones want more blocks: cross-entropy backward, 16x151936, takes 6.2 with one item, 6.9 with four.
    rows = Space(work, columns=False)
    vector, packs, peeled = row_packs(rows)
    nbytes = 64
    if not peeled and (narrower := _gathering_vector(rows, vector)) < vector:
        vector, packs, nbytes = narrower, rows.element.extent // narrower, 128
    many = rows.group.extent * rows.element.extent >= 4096 * target.sms * vector
    # Scattered elements take a register each: joining 16384x1001 and 16384x2048 takes 66 so, and 73 in pairs.
    batch = batch_for(work, vector, 32 if vector > 2 and _scattered(rows, vector) else nbytes)
    batch = batch if many else 1 + 3 * (vector == 1)
    along = 512 if many and batch == 1 else 256
    if rows.kept:  # Blocks share out each ragged row evenly, so that few threads are idle.
        packs = capped(packs, 16 * along * batch)
        along = max(team_of(packs / (batch * -(-packs // (along * batch)))), 2 * WARP)
    yield filled(Plan(False, vector, along, batch=batch))
