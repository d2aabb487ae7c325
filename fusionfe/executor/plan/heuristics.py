"""Chooses plans, best first. All tuned numbers are here, each beside the measurement behind it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.nest import Nest, points, traffic
from fusionfe.executor.plan.geometry import WARP, aligned_vector, bucket, peeled_start
from fusionfe.executor.plan.plan import Infeasible, Plan
from fusionfe.executor.plan.space import Space
from fusionfe.executor.plan.work import Work
from fusionfe.executor.runtime.interface import Target
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.sizes import Size


def _power_above(n: float) -> int:
    return 1 << max(math.ceil(n) - 1, 0).bit_length()


def _power_below(n: float) -> int:
    return 1 << max(int(n).bit_length() - 1, 0)


def _clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def _capped(size: Size, cap: int) -> int:
    """A size as an int, where all values from `cap` on lead to the same plan."""
    return cap if size >= cap else min(bucket(size), cap)


def _team(threads: float) -> int:
    """A number of threads that can share a row: a power of two within a warp, or whole warps."""
    return _power_above(threads) if threads <= WARP else math.ceil(threads / WARP) * WARP


def widest_vector(work: Work) -> int:
    """16 bytes of the widest dtype that carries a fair share of the traffic."""
    accesses = work.large or work.nest.accesses
    total = sum(map(traffic, accesses))
    shares: dict[int, int] = {}
    for access in accesses:
        shares[access.buffer.dtype.itemsize] = shares.get(access.buffer.dtype.itemsize, 0) + traffic(access)
    return min(VECTOR_BYTES // max(size for size, share in shares.items() if 5 * share >= total), 8)


def _loaded_bytes(work: Work) -> int:
    """For each element."""
    return max(sum(load.dtype.itemsize for load in work.large_loads), 1)


def _batch(work: Work, vector: int, nbytes: int = 64) -> int:
    return _clamp(_power_below(nbytes / (_loaded_bytes(work) * vector)), 1, 8)


def _columns(work: Work) -> Space | None:
    try:
        return Space(work, columns=True)
    except Infeasible:
        return None


def _row_vector(space: Space) -> tuple[int, bool]:
    """And whether rows are peeled for it."""
    widest = widest_vector(space.work)
    if peeled_start(space, widest) is not None:
        return widest, True
    return aligned_vector(space, widest), False


def _stripe(space: Space, vector: int, wish: int) -> int:
    """Packs side by side: about `wish`, whole groups, and if possible a divisor of all there are."""
    unit = math.lcm(space.fold, vector) // vector
    packs = space.group.extent // vector
    if packs < 2 * wish:
        return max(bucket(packs) // unit, 1) * unit
    fits = [
        n
        for n in range(unit, 2 * wish, unit)
        if isinstance(packs, int) and packs % n == 0 and 4 * n > 2 * wish
    ]
    return min(fits, key=lambda n: abs(n - wish), default=-(-wish // unit) * unit)


def _elementwise(work: Work, target: Target) -> Iterator[Plan]:
    nest, columns = work.nest, _columns(work)
    if columns and columns.transposed and min(points(columns.swept), points(nest.order[-1:])) >= 16:
        vector = aligned_vector(columns, widest_vector(work))
        across = min(64 // vector, WARP)
        yield Plan(True, vector, 256 // across, across, batch=64 * across // 256)
    elif columns and not columns.transposed and columns.element.extent >= 256:
        hoisted = [e for e in nest.loads if nest.order[-1] in e.axes and e.axes.isdisjoint(columns.swept)]
        vector = aligned_vector(columns, widest_vector(work))
        if sum(e.dtype.itemsize for e in hoisted) >= 8 and vector == widest_vector(work):
            across = _stripe(columns, vector, 32)
            rounds = 2 if columns.element.extent * columns.group.extent >= target.sms << 17 else 1
            yield Plan(True, vector, max(256 // across, 1), across, batch=_batch(work, vector), rounds=rounds)
    rows = Space(work, columns=False)
    vector, _ = _row_vector(rows)
    batch = _batch(work, vector)
    while batch > 1 and rows.group.extent * rows.element.extent < 4 * target.sms * 128 * batch * vector:
        batch //= 2
    yield Plan(False, vector, 128, batch=batch)


def _streaming_rows(space: Space, target: Target) -> Iterator[Plan]:
    vector, peeled = _row_vector(space)
    batch = _batch(space.work, vector)
    packs = _capped(space.element.extent // vector, 1 << 22)
    rows = _capped(space.group.extent, 1024 * target.sms)
    fill = _power_above(1024 * target.sms / rows)  # threads a row that keep the device busy
    along = _clamp(_power_below(packs / (2 * batch)), min(_power_above(packs / batch), WARP), 256)
    along = max(along, min(fill, _power_above(packs), 512), WARP if peeled else 1)
    split = _clamp(
        min(2 * target.sms * 512 // (along * rows), packs // (along * batch * 2)), 1, 2 * target.sms
    )
    yield Plan(False, vector, along, max(128 // along, 1) if split == 1 else 1, split, batch=batch)


def _resident_rows(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector, peeled = _row_vector(space)
    packs = _capped((space.element.extent - 2 * (vector - 1) * peeled) // vector, 1 << 24)
    rows = _capped(space.group.extent, 16 * target.sms)
    item = sum(max(e.dtype.itemsize * vector, 4) for e in work.held) or 16
    batch = _batch(work, vector)

    items = max(64 // item, 1)
    while items > 1 and rows * packs < items * 512 * target.sms and packs <= 256 * items:
        items //= 2
    along = max(_team(packs / items), WARP if peeled else 1)
    if along <= 512:
        items = -(-packs // along)
        yield Plan(
            False, vector, along, max(128 // along, 1), in_registers=items, batch=batch, early=items <= 2
        )

    row_bytes, sm_bytes = packs * item, target.shared_per_sm
    split = max(
        _power_above(row_bytes / (sm_bytes // 3.5)),
        min(_power_below(2 * target.sms / rows), _power_below(packs / 512)),
    )
    if rows * 2 <= target.sms and (
        split > target.max_cluster
        or (rows * target.max_cluster < target.sms * 3 // 4 and packs > 4096 * target.max_cluster)
    ):
        yield Plan(False, vector, 512, 1, target.sms // rows, in_shared=1024, batch=batch)
    split = min(split, target.max_cluster)
    while split:
        per_sm = _clamp(sm_bytes // (row_bytes // split + 2048), 2, 4)
        yield Plan(
            False,
            vector,
            256 if per_sm > 2 else 512,
            1,
            split,
            split > 1,
            in_shared=1024,
            batch=batch,
            blocks_per_sm=per_sm,
        )
        split //= 2


def _both_ways(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector, peeled = _row_vector(space)
    packs = _capped((space.element.extent - 2 * (vector - 1) * peeled) // vector, 1 << 20)
    sums = sum(max(side.dtype.itemsize // 4, 1) for side in work.sides) * vector  # registers an item
    most = _clamp(48 // sums, 1, 6)
    split = _power_above(packs / (512 * most))
    if split > min(target.max_cluster, 2):
        return
    packs = -(-packs // split)
    items = min(range(1, most + 1), key=lambda n: (_team(packs / n) > 512, _team(packs / n) * n, abs(n - 2)))
    along = max(_team(packs / items), WARP if peeled else 1)
    across = 1 if peeled or split > 1 else max(128 // along, 1)
    threads = along * across
    per_sm = _clamp(target.registers_per_sm // (threads * (56 + items * (sums + 6))), 1, 8)
    plan = Plan(False, vector, along, across, split, split > 1, batch=items, blocks_per_sm=per_sm, early=True)
    for stages in (3, 2) if vector * _loaded_bytes(work) >= 4 * len(work.large_loads) else ():
        yield replace(plan, in_shared=items, stages=stages)
    plan = replace(plan, in_registers=items, stages=1, blocks_per_sm=1, early=False)
    yield plan
    if across > 1:  # With one row a block, no sums pass through shared memory.
        yield replace(plan, along=max(along, WARP), across=1)


def _column_stripes(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector = aligned_vector(space, widest_vector(work))
    batch = _batch(work, vector)
    rows = _capped(space.element.extent, 1 << 22)
    packs = _capped(space.group.extent // vector, 1 << 20)
    resident = len(work.sweeps) > 1
    wish = _clamp(64 // vector, 8, WARP)
    if rows <= 16 or packs >= 1024 * target.sms:
        wish = 128 if space.fold == 1 else wish
    while wish > 2 and packs < wish * target.sms and rows * wish <= 512 * 8:
        wish //= 2
    across = _stripe(space, vector, wish)
    tiles = -(-packs // across)
    if across > 256:
        return

    def along(threads: int, items: int) -> int:
        return _clamp(_power_above(rows / items), max(WARP // across, 1), threads // across)

    if not resident:
        team = along(512 if tiles < target.sms else 256, batch)
        split = _clamp(min(2 * target.sms // tiles, rows // (team * batch * 2)), 1, target.sms)
        yield Plan(True, vector, team, across, split, batch=batch)
        return
    item = sum(max(e.dtype.itemsize * vector, 4) for e in work.held) or 16
    items = max(128 // item, 1)
    if rows <= items * (256 // across):
        yield Plan(True, vector, along(256, items // 2 or 1), across, in_registers=items, batch=batch)
    split = max(_power_above(rows * across * item / (target.shared_per_sm // 3.5)), 1)
    if tiles * 2 <= target.sms and (split > target.max_cluster or tiles * split < 2 * target.sms):
        blocks = _clamp(rows // (512 // across * 2), 1, target.sms // tiles)
        yield Plan(True, vector, 512 // across, across, blocks, in_shared=1024, batch=batch)
    split = min(split, target.max_cluster)
    while split:
        yield Plan(
            True,
            vector,
            256 // across,
            across,
            split,
            split > 1,
            in_shared=1024,
            batch=batch,
            blocks_per_sm=2,
        )
        split //= 2


def _prefers_columns(work: Work, columns: Space) -> bool:
    vector = widest_vector(work)
    if columns.folded > 64 * vector or (
        columns.folded >= 16 * vector and columns.folded % (vector // 2 or 1) == 0
    ):
        return False
    return columns.fold == 1 or (
        math.lcm(columns.fold, vector) <= 64 * vector and aligned_vector(columns, vector) == vector
    )


def plans(work: Work, target: Target) -> Iterator[Plan]:
    """The last of them needs nothing of the device, unless the work has side sums."""
    if not work.over:
        yield from _elementwise(work, target)
        return
    rows = Space(work, columns=False)
    if work.sides:
        yield from _both_ways(rows, target)
        return
    columns = _columns(work)
    if columns and _prefers_columns(work, columns):
        yield from _column_stripes(columns, target)
        yield Plan(True, 1, 8, math.lcm(columns.fold, WARP) if columns.fold <= 4 else columns.fold)
    elif len(work.sweeps) > 1:
        yield from _resident_rows(rows, target)
    else:
        yield from _streaming_rows(rows, target)
    yield Plan(False, 1, 128, batch=1)


def unplannable(nest: Nest, target: Target) -> str | None:
    """Why no plan exists for a nest, if none does."""
    work = Work(nest)
    if conflict := work.conflict():
        return conflict
    if work.sides and next(plans(work, target), None) is None:
        return "the rows are too wide for their column sums to stay in registers"
    return None
