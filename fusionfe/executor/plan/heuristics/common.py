"""What the rules share: rounding, the sizes of vectors and batches, and splits over blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.nest import traffic
from fusionfe.executor.plan.geometry import WARP, Geometry, aligned_vector, bucket, peeled_start
from fusionfe.executor.plan.plan import Plan
from fusionfe.executor.plan.space import Space
from fusionfe.executor.plan.work import Work, held_dtype
from fusionfe.executor.runtime.interface import Target
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.sizes import Size

ALL = 1024  # As a count of items: as many as there are, or as fit.

# Left to itself the compiler trades occupancy for registers, so plans ask for blocks that leave each
# thread 64. Causal softmax with dropout, 98304x1024: 172 with that limit, 182 without.
THREADS_PER_SM = 1024

# Buckets an octave where a size decides what fits on the chip. With two, channels-last batch norm on
# 256x2048x7x7 took 50 in a kernel that takes its sizes as arguments, and 43 in one that knows them.
FINE = 3


def power_above(n: float) -> int:
    return 1 << max(math.ceil(n) - 1, 0).bit_length()


def power_below(n: float) -> int:
    return 1 << max(int(n).bit_length() - 1, 0)


def clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def capped(size: Size, cap: int, per_octave: int = 2) -> int:
    """A size as an int, where all values from `cap` on lead to the same plan."""
    return cap if size >= cap else min(bucket(size, per_octave), cap)


def team_of(threads: float) -> int:
    """A number of threads that can share a row: a power of two within a warp, or whole warps."""
    return power_above(threads) if threads <= WARP else math.ceil(threads / WARP) * WARP


def filled(plan: Plan) -> Plan:
    return replace(plan, blocks_per_sm=clamp(THREADS_PER_SM // team_of(plan.along * plan.across), 1, 8))


def widest_vector(work: Work) -> int:
    """16 bytes, and at most 8 elements, of the widest dtype that carries a fair share of the traffic."""
    accesses = work.large or work.nest.accesses
    total = sum(map(traffic, accesses))
    shares: dict[int, int] = {}
    for access in accesses:
        shares[access.buffer.dtype.itemsize] = shares.get(access.buffer.dtype.itemsize, 0) + traffic(access)
    fair = (size for size, share in shares.items() if 5 * share >= total)
    return min(VECTOR_BYTES // max(fair), 8)


def batch_for(work: Work, vector: int, nbytes: int = 64) -> int:
    """Items whose loads add up to `nbytes` a thread."""
    loaded = sum(max(load.dtype.itemsize * vector, 4) for load in work.large_loads)
    # Single elements need more: column sums of 16384x4099 take 54 with 16, 58 with 8 and 78 with 4.
    return clamp(power_below(nbytes / max(loaded, 1)), 1, 16 if vector == 1 else 8)


def item_bytes(work: Work, vector: int) -> int:
    """Of registers, for what one item keeps between sweeps."""
    return sum(max(held_dtype(e).itemsize * vector, 4) for e in work.held) or VECTOR_BYTES


def row_packs(space: Space) -> tuple[int, Size, bool]:
    """The vector, the packs in a row, and whether rows are peeled."""
    widest = widest_vector(space.work)
    if peeled_start(space, widest) is not None:
        return widest, (space.element.extent - 2 * (widest - 1)) // widest, True
    vector = aligned_vector(space, widest)
    return vector, space.element.extent // vector, False


def stripe(space: Space, vector: int, wish: int) -> int:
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


def on_the_grid(space: Space, plan: Plan, target: Target, tiles: int, length: int) -> Plan:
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
    split = clamp(blocks // -(-tiles // waves), 1, max(length // (2 * plan.along), 1))
    return replace(plan, split=split, stages=int(waves > 1))


def in_clusters(plan: Plan, split: int, target: Target) -> Iterator[Plan]:
    """Smaller clusters follow, for devices on which the first cannot be resident."""
    split = min(split, target.max_cluster)
    while split:
        yield replace(plan, split=split, cluster=split > 1, in_shared=ALL)
        split //= 2
