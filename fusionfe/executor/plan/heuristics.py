"""Chooses plans, best first. All tuned numbers are here, each beside the measurement behind it.

Times are microseconds on an H100 with bf16 data, from `python -m benchmarks.sweep`. Sizes may be symbols,
and each look at one is a guard, so a rule looks at a size only in the branch that needs it.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.nest import Nest, points, traffic
from fusionfe.executor.plan.geometry import WARP, Geometry, aligned_vector, bucket, peeled_start
from fusionfe.executor.plan.online import with_online_softmax
from fusionfe.executor.plan.plan import Infeasible, Plan
from fusionfe.executor.plan.space import Form, Space, packed_frame
from fusionfe.executor.plan.work import Work, held_dtype
from fusionfe.executor.runtime.interface import Target
from fusionfe.ir.expr import Load
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.sizes import Size, exact_quotient, product

ALL = 1024  # As a count of items: as many as there are, or as fit.

# Left to itself the compiler trades occupancy for registers, so plans ask for blocks that leave each
# thread 64. Causal softmax with dropout, 98304x1024: 172 with that limit, 182 without.
_THREADS_PER_SM = 1024

# Buckets an octave where a size decides what fits on the chip. With two, channels-last batch norm on
# 256x2048x7x7 took 50 in a kernel that takes its sizes as arguments, and 43 in one that knows them.
_FINE = 3


def _power_above(n: float) -> int:
    return 1 << max(math.ceil(n) - 1, 0).bit_length()


def _power_below(n: float) -> int:
    return 1 << max(int(n).bit_length() - 1, 0)


def _clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def _capped(size: Size, cap: int, per_octave: int = 2) -> int:
    """A size as an int, where all values from `cap` on lead to the same plan."""
    return cap if size >= cap else min(bucket(size, per_octave), cap)


def _team(threads: float) -> int:
    """A number of threads that can share a row: a power of two within a warp, or whole warps."""
    return _power_above(threads) if threads <= WARP else math.ceil(threads / WARP) * WARP


def _full(plan: Plan) -> Plan:
    return replace(plan, blocks_per_sm=_clamp(_THREADS_PER_SM // _team(plan.along * plan.across), 1, 8))


def widest_vector(work: Work) -> int:
    """16 bytes, and at most 8 elements, of the widest dtype that carries a fair share of the traffic."""
    accesses = work.large or work.nest.accesses
    total = sum(map(traffic, accesses))
    shares: dict[int, int] = {}
    for access in accesses:
        shares[access.buffer.dtype.itemsize] = shares.get(access.buffer.dtype.itemsize, 0) + traffic(access)
    fair = (size for size, share in shares.items() if 5 * share >= total)
    return min(VECTOR_BYTES // max(fair), 8)


def _batch(work: Work, vector: int, nbytes: int = 64) -> int:
    """Items whose loads add up to `nbytes` a thread."""
    loaded = sum(max(load.dtype.itemsize * vector, 4) for load in work.large_loads)
    # Single elements need more: column sums of 16384x4099 take 54 with 16, 58 with 8 and 78 with 4.
    return _clamp(_power_below(nbytes / max(loaded, 1)), 1, 16 if vector == 1 else 8)


def _item_bytes(work: Work, vector: int) -> int:
    """Of registers, for what one item keeps between sweeps."""
    return sum(max(held_dtype(e).itemsize * vector, 4) for e in work.held) or VECTOR_BYTES


def _is_tiny(space: Space) -> bool:
    """Then time goes into fetching instructions, of which a state for each lane makes many."""
    return space.group.extent * space.element.extent <= 8192


def _column_vector(space: Space) -> int:
    return aligned_vector(space, 1 if _is_tiny(space) else widest_vector(space.work))


def _row_packs(space: Space) -> tuple[int, Size, bool]:
    """The vector, the packs in a row, and whether rows are peeled."""
    widest = widest_vector(space.work)
    if peeled_start(space, widest) is not None:
        return widest, (space.element.extent - 2 * (widest - 1)) // widest, True
    vector = aligned_vector(space, widest)
    return vector, space.element.extent // vector, False


def _stripe(space: Space, vector: int, wish: int) -> int:
    """Packs side by side: about `wish`, whole groups, and if possible a divisor of all there are.

    Stripes should start on 64 bytes, the unit of DRAM. Channels-last batch norm, 128x288x35x35: 101 in
    stripes of 192 bytes, and 188 of 144.
    """
    unit = math.lcm(space.fold, vector) // vector
    packs = space.group.extent // vector
    if packs < 2 * wish:
        return max(bucket(packs) // unit, 1) * unit
    widths = range(unit, 2 * wish, unit) if isinstance(packs, int) else ()
    fits = [n for n in widths if 2 * n > wish and packs % n == 0]
    return min(fits, key=lambda n: (-math.gcd(n, 4), abs(n - wish)), default=-(-wish // unit) * unit)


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


def _elementwise(work: Work, columns: Space | None, target: Target) -> Iterator[Plan]:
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
            across = _stripe(columns, vector, 32)
            rounds = 2 if columns.element.extent * columns.group.extent >= target.sms << 17 else 1
            yield Plan(True, vector, 256 // across or 1, across, batch=_batch(work, vector), rounds=rounds)
    # Anything from 128 to 512 threads with 32 to 64 bytes in flight is within 1% on large tensors.
    # Small ones want more blocks: cross-entropy backward, 16x151936, takes 6.2 with one item, 6.9 with four.
    rows = Space(work, columns=False)
    vector, packs, peeled = _row_packs(rows)
    nbytes = 64
    if not peeled and (narrower := _gathering_vector(rows, vector)) < vector:
        vector, packs, nbytes = narrower, rows.element.extent // narrower, 128
    many = rows.group.extent * rows.element.extent >= 4096 * target.sms * vector
    # Scattered elements take a register each: joining 16384x1001 and 16384x2048 takes 66 so, and 73 in pairs.
    batch = _batch(work, vector, 32 if vector > 2 and _scattered(rows, vector) else nbytes)
    batch = batch if many else 1 + 3 * (vector == 1)
    along = 512 if many and batch == 1 else 256
    if rows.kept:  # Blocks share out each ragged row evenly, so that few threads are idle.
        packs = _capped(packs, 16 * along * batch)
        along = max(_team(packs / (batch * -(-packs // (along * batch)))), 2 * WARP)
    yield _full(Plan(False, vector, along, batch=batch))


def _streaming_rows(space: Space, target: Target) -> Iterator[Plan]:
    vector, length, peeled = _row_packs(space)
    packs, rows = _capped(length, 1 << 22), _capped(space.group.extent, _THREADS_PER_SM * target.sms)
    batch = _batch(space.work, vector)
    # Two batches a thread and at most 256 threads: cross-entropy, 8192x50257, takes 264, and 261 at best.
    along = _clamp(_power_below(packs / (2 * batch)), min(_power_above(packs / batch), WARP), 256)
    filling = _power_above(_THREADS_PER_SM * target.sms / rows)
    along = max(along, min(filling, _power_above(packs), 512), WARP if peeled else 1)
    # Few rows are split down to one batch a thread: 16x151936 takes 11.2 in 8 parts and 13.5 in 4.
    split = max(min(_THREADS_PER_SM * target.sms // (along * rows), packs // (along * batch)), 1)
    split = split if packs > 4096 else 1
    # Blocks take time to start: means of 524288x49 take 21.6 with 256 threads, and 24.1 with 128.
    across = max((256 if along <= 8 else 128) // along, 1) if split == 1 else 1
    if packs >= 2 * along * batch * split and vector > 1 and not peeled:
        batch = _batch(space.work, vector, 128)  # Sums of rows, 16384x8192: 88.1 so, and 89.1 with half.
    yield _full(Plan(False, vector, along, across, split, batch=batch))


def _streaming_columns(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector = _column_vector(space)
    rows, packs = _capped(space.element.extent, 1 << 22), _capped(space.group.extent // vector, 1 << 20)
    batch = _batch(work, vector)
    # GELU backward with its bias gradient, 16384x3072: 104 in stripes of 256 bytes, 107 of 128, 119 of 64.
    # Plain sums gain less (16384x8192: 91, and 93 in 128), so narrow ones prefer fewer partial results.
    wish = min((128 if work.sweeps[0].stores or packs >= 512 else 64) // vector, WARP)
    if space.fold == 1 and packs >= (64 if rows <= 16 else _THREADS_PER_SM) * target.sms:
        # A thread for each column needs no combine. Sum over 4096x3x1024: 17, and 33 with four threads.
        yield _full(Plan(True, vector, 1, 128, batch=batch))
    if rows <= 1024 and rows * packs <= 4096 * target.sms:
        # Small work, such as a second launch's, is one batch of loads in narrow stripes with no split.
        across = _stripe(space, vector, _clamp(_power_above(packs / (2 * target.sms)), 2, max(wish, 16)))
        along = _clamp(_power_above(rows / batch), max(WARP // across, 1), max(512 // across, 1))
        yield Plan(True, vector, along, across, batch=_batch(work, vector, 128))
    across = _stripe(space, vector, wish)
    along = _clamp(_power_below(rows / batch), max(WARP // across, 1), max(256 // across, 1))
    # Exactly one wave of blocks: that GELU backward takes 104 with 528 of 256 threads, 121 with 240 of 512.
    wave = target.sms * (_THREADS_PER_SM // 256) // -(-packs // across)
    split = max(min(wave, rows // (along * batch * 2)), 1)
    if split > 64 and across <= 256:  # One block adds up all the partial results, so there must be few.
        yield _full(Plan(True, vector, _THREADS_PER_SM // across, across, split // 4, batch=batch))
    yield _full(Plan(True, vector, along, across, split, batch=batch))


def _on_the_grid(space: Space, plan: Plan, target: Target, tiles: int, length: int) -> Plan:
    """Spreads as many groups over the whole device as fit on its chip at once, and loops over the rest.

    Batch norm backward, NCHW 256x64x56x56: 110 so, 124 in clusters of 16, 162 reading the excess again.
    """
    plan = replace(plan, in_shared=ALL)
    blocks = target.sms * plan.blocks_per_sm
    items = max(Geometry(space, replace(plan, stages=1), target).room(), 1) + plan.in_registers
    fitting = blocks // -(-length // (items * plan.along))
    waves = -(-tiles // max(fitting, 1))
    if tiles <= blocks and (space.work.sweeps[-1].reductions or (space.columns and not fitting)):
        waves = 1  # A loop cannot end on a combine over the grid, and a lone stripe is too narrow to stream.
    split = _clamp(blocks // -(-tiles // waves), 1, max(length // (2 * plan.along), 1))
    return replace(plan, split=split, stages=int(waves > 1))


def _in_clusters(plan: Plan, split: int, target: Target) -> Iterator[Plan]:
    """Smaller clusters follow, for devices on which the first cannot be resident."""
    split = min(split, target.max_cluster)
    while split:
        yield replace(plan, split=split, cluster=split > 1, in_shared=ALL)
        split //= 2


def _short_rows(space: Space, target: Target) -> Plan | None:
    """Rows that up to 512 threads hold at three or four items each."""
    work = space.work
    vector, length, peeled = _row_packs(space)
    item = _item_bytes(work, vector)
    # Layer norm, 65536x768: 65 with 3 items, 73 with 2. With dropout, 16384x4096: 130 with 3, 159 with 1.
    items = max(64 // item, 96 // item if item > 16 else 0, 1)
    if length > 512 * items:
        return None
    packs = bucket(length, 1 if peeled or vector == 1 else 2)
    literal = isinstance(length, int)
    while (
        literal
        and items > 1
        and packs <= 256 * items
        and space.group.extent * packs < items * 256 * target.sms
    ):
        items //= 2  # Few rows want more threads: 1x4096 takes 4.4 with 512 and 4.6 with 256.
    along = max(_team(packs / items), WARP if peeled else min(_power_below(packs), 8))
    if item <= 4:  # Stores must fill sectors: softmax on rows of 77 takes 60 with 16 threads, and 104 with 8.
        along = max(along, min(_team(packs / 7), WARP))
    if WARP < along <= 2 * WARP and packs * item <= 128 * WARP:
        along = WARP  # One warp needs no barrier: causal softmax on 1024 takes 172, and 187 with two.
    items = -(-packs // along)
    plan = _full(Plan(False, vector, along, max(128 // along, 1), batch=_batch(work, vector, 128)))
    # Layer norm, 16384x4099: 92 in shared memory, 106 in registers. Softmax, 8192x5120: 53 and 56.
    copied = all(e in work.large for e in work.held) and vector * work.held_bytes == item
    if copied and (peeled or (along > WARP and along % (2 * WARP))):
        return replace(plan, in_shared=items, batch=1 if peeled else 2)
    return replace(plan, in_registers=items, early=items <= 3 and item <= 16)


def _resident_rows(space: Space, target: Target) -> Iterator[Plan]:
    if plan := _short_rows(space, target):
        yield plan
    work = space.work
    vector, length, _ = _row_packs(space)
    packs, rows = _capped(length, 1 << 24, _FINE), _capped(space.group.extent, 32 * target.sms)
    item, batch = _item_bytes(work, vector), _batch(work, vector)
    row_bytes, chip = packs * vector * work.held_bytes, target.sms * target.shared_per_sm

    # Three blocks of 256 threads an SM overlap their phases: softmax on 32768 and 131072 is at the floor.
    per_block = target.shared_per_sm // 3.5
    split = _power_above(row_bytes / per_block)
    per_sm = _clamp(target.shared_per_sm // (row_bytes // split + 2048), 2, 4)
    plan = Plan(False, vector, 256, batch=batch, blocks_per_sm=per_sm)
    if rows * row_bytes <= 4 * chip and row_bytes > per_block // 2:
        # A few waves do better with fewer and larger blocks, and some items in registers.
        # Batch norm backward, NCHW 256x256x14x14: 30 so, and 33 as above.
        plan = Plan(False, vector, 512, in_registers=64 // item, batch=batch, blocks_per_sm=2)
        split = _power_above(row_bytes / (target.shared_per_sm // 2.1 + 512 * 32))
    # Few rows are split further. Batch norm, NCHW 8x24x113x113: 11.5 in 10 parts of 512, 18 in 8 of 256.
    spread = min(2 * target.sms // rows, packs // (plan.along * 4))
    if max(split, spread) > min(target.max_cluster, 8):
        grid = Plan(False, vector, 512, batch=min(batch, 2 if vector > 1 else 4))
        grid = replace(grid, blocks_per_sm=min(3, target.threads_per_sm // 512))
        # With registers, one wave: softmax on 16x1048576 takes 26, not 28.
        if rows * row_bytes <= 1.4 * chip:
            grid = replace(grid, in_registers=(64 if rows * row_bytes < chip // 2 else 128) // item)
            grid = replace(grid, batch=batch, blocks_per_sm=2)
        for choice in (grid, replace(grid, along=256)):
            yield _on_the_grid(space, choice, target, rows, packs)
    yield from _in_clusters(plan, max(split, _power_below(spread)), target)


def _resident_columns(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector = _column_vector(space)
    rows, packs = (
        _capped(space.element.extent, 1 << 22, _FINE),
        _capped(space.group.extent // vector, 1 << 20),
    )
    # Channels-last batch norm, 256x64x56x56: 101 in stripes of 128 bytes, 108 of 64.
    wish = 128 if space.fold == 1 and rows <= 8 else _clamp(64 // vector, 8, WARP)
    while wish > 2 and packs < wish * target.sms and rows * wish <= 4096:
        wish //= 2
    across = _stripe(space, vector, wish)
    tiles, item = -(-packs // across), _item_bytes(work, vector)
    # The same, for the bytes in flight a thread: 120 with 16, 108 with 32, 101 with 64.
    plan = Plan(True, vector, max(256 // across, 1), across, batch=_batch(work, vector, 128), blocks_per_sm=2)
    if rows * item <= 128 * plan.along:
        along = _clamp(_power_above(rows * item / 64), max(WARP // across, 1), plan.along)
        yield replace(plan, along=along, in_registers=ALL, blocks_per_sm=1)

    stripe_bytes, sm_bytes = rows * across * item, target.shared_per_sm
    large = replace(plan, along=max(512 // across, 1), blocks_per_sm=1)
    if tiles >= target.sms and stripe_bytes <= sm_bytes:
        # Combining columns is dear, so a stripe stays in one block if it can.
        # Batch norm backward, NCHW 64x2048x7x7: 23 so, and 38 in clusters of 4.
        halves = 2 * stripe_bytes <= sm_bytes
        alone = plan if halves else replace(large, stages=1)
        yield replace(alone, in_registers=64 // item, in_shared=ALL)
    split = _power_above(stripe_bytes / (sm_bytes // 3.5))
    if split > target.max_cluster or tiles * split < 8 * target.sms * (space.fold == 1) + 2 * target.sms:
        grid = _on_the_grid(space, large, target, tiles, rows)
        if grid.split > 32 and across == 8 and space.fold == 1 and grid.split * sm_bytes > 1.1 * stripe_bytes:
            # Each block reads all blocks' partial results, and narrower stripes have a quarter of them.
            # Batch norm backward, 256x256x14x14: 34.1, and 35.9 in full stripes.
            grid = _on_the_grid(space, replace(large, along=128, across=4), target, 2 * tiles, rows)
        # Stores should not push what is read again out of L2. That gains 1%, and loses 5% if all fits there.
        overflows = not grid.stages and tiles * stripe_bytes > 3 * target.sms * sm_bytes
        yield replace(grid, store_hint="LAST_USE") if overflows else grid
    # A thread with one state fits three blocks an SM: group norm, 32x512x64x64, takes 98, and 106 with two.
    yield from _in_clusters(replace(plan, blocks_per_sm=2 + (space.fold % vector == 0)), split, target)


def _both_ways(space: Space, target: Target) -> Iterator[Plan]:
    work = space.work
    vector, length, peeled = _row_packs(space)
    packs = _capped(length, 1 << 20)
    sums = sum(max(side.dtype.itemsize // 4, 1) for side in work.sides) * vector  # registers an item
    most = _clamp(48 // sums, 1, 6)
    # Two blocks to a row wait for each other, so sums may take the registers of the weights.
    # Layer norm backward, 4096x16384: 168 so, and 171 in a cluster.
    crowded = 512 * most < packs <= 512 * (64 // sums) and not peeled
    most = 64 // sums if crowded else most
    split = _power_above(packs / (512 * most))
    if split > min(target.max_cluster, 2):
        return
    packs = -(-packs // split)

    # Layer norm backward, 65536x768: 104 with a warp to a row, 114 with three.
    def waste(items: int) -> tuple[bool, int, bool, int]:
        team = _team(packs / items)
        return team > 512, team * items, team > WARP, items if team <= WARP else abs(items - 2)

    items = min(range(1, most + 1), key=waste)
    along = max(_team(packs / items), WARP if peeled else 1)
    across = 1 if peeled or split > 1 else max((128 if items > 1 else 256) // along, 1)
    # As few blocks as keep 32 KB in flight an SM, since each leaves a row of partial sums.
    # The same: 104 with one block an SM, 107 with two. On 8192x5120: 89 and 93.
    row_bytes = along * across * items * sum(e.dtype.itemsize * vector for e in work.large_loads)
    # With one item a thread, rows wait longer for their combines, and registers allow more blocks.
    # On 32768x1280: 99 with four, and 103 with three.
    flight, threads = (48 << 10, 768) if items == 1 and across == 1 else (32 << 10, 512)
    per_sm = _clamp(math.ceil(flight / (3 * max(row_bytes, 1))), 1, max(threads // (along * across), 1))
    if peeled:  # A second block hides the wait for each row's ends, which are not copied ahead.
        # On 16384x4099: 175, and 226 with one.
        per_sm = max(per_sm, min(512 // along, 2))
    if per_sm > 1 and space.group.extent < 8 * across * target.sms:
        per_sm = 1  # On 512x1600: 11.1, and 12.3 with two.
    plan = Plan(False, vector, along, across, split, split > 1, batch=items, blocks_per_sm=per_sm)
    plan = replace(plan, early=not crowded)
    if all(load.dtype.itemsize * vector >= 4 for load in work.large_loads):  # They can be copied ahead.
        for stages in (4, 3, 2) if row_bytes < 32 << 10 else (3, 2):
            yield replace(plan, in_shared=items, stages=stages)
    plan = replace(plan, in_registers=items, stages=1, early=False)
    yield replace(plan, blocks_per_sm=max(512 // (along * across), 1))
    if across > 1:  # With one row a block, no sums pass through shared memory.
        yield replace(plan, along=max(along, WARP), across=1)


def _columns(work: Work) -> Space | None:
    """The columns layout, if it suits the work."""
    try:
        columns = Space(work, columns=True)
    except Infeasible:
        return None
    vector, run = widest_vector(work), columns.folded
    # Runs that are long and take half a vector do better as rows: NCHW 14x14 images do, and 7x7 do not.
    if run > 64 * vector or (run >= 16 * vector and run % max(vector // 2, 1) == 0):
        return None
    folds = math.lcm(columns.fold, vector) <= 64 * vector and aligned_vector(columns, vector) == vector
    return columns if columns.fold == 1 or (folds and not _is_tiny(columns)) else None


def work_of(nest: Nest) -> Work:
    """With softmax in one sweep, unless its rows are short and held anyway: then rescaling costs more."""
    online = with_online_softmax(nest)
    work = Work(online)
    if online is not nest and len(work.sweeps) > 1 and product(axis.extent for axis in work.over) <= 256:
        return Work(nest)
    return work


def plans(work: Work, target: Target) -> Iterator[Plan]:
    """The last of them needs nothing of the device, unless the work has side sums."""
    columns = _columns(work)
    if not work.over:
        yield from _elementwise(work, columns, target)
        return
    space = columns or Space(work, columns=False)
    if work.sides:
        yield from _both_ways(space, target)
        return
    rules = (_streaming_columns, _resident_columns) if columns else (_streaming_rows, _resident_rows)
    with contextlib.suppress(Infeasible):
        yield from rules[len(work.sweeps) > 1](space, target)
    if columns and columns.fold == 1:
        yield Plan(True, 1, 8, WARP)
    yield Plan(False, 1, 128, batch=1)


def unplannable(nest: Nest, target: Target) -> str | None:
    """Why no plan exists for a nest, if none does."""
    work = Work(nest)
    if conflict := work.conflict():
        return conflict
    if work.sides and next(plans(work, target), None) is None:
        return "the rows are too wide for their column sums to stay in registers"
    return None
