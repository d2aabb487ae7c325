"""What the rules share: rounding, the sizes of vectors and batches, and splits over blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from fusionfe.executor.schedule.geometry import Geometry, bucket, usable_peel
from fusionfe.executor.schedule.heuristics.matrix import Matrix, team_of
from fusionfe.executor.schedule.schedule import ALL, Infeasible, Schedule
from fusionfe.executor.schedule.space import length
from fusionfe.executor.schedule.work import Work, narrowest_dtype
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Nest, traffic
from fusionfe.ir.sizes import Size, exact_quotient, same
from fusionfe.options import CompilerOptions

# Left to itself the compiler trades occupancy for registers, so schedules ask for blocks that leave each
# thread 64. Causal softmax with dropout, 98304x1024: 172 with that limit, 182 without.
THREADS_PER_SM = 1024

# Buckets an octave where a size decides what fits on the chip. With two, channels-last batch norm on
# 256x2048x7x7 took 50 in a kernel that takes its sizes as arguments, and 43 in one that knows them.
FINE = 3


def power_below(n: float) -> int:
    return 1 << max(int(n).bit_length() - 1, 0)


def clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def capped(size: Size, cap: int, per_octave: int = 2) -> int:
    """A size as an int, where all values from `cap` on lead to the same schedule."""
    return cap if size >= cap else min(bucket(size, per_octave), cap)


def filled(schedule: Schedule) -> Schedule:
    return replace(schedule, blocks_per_sm=clamp(THREADS_PER_SM // team_of(schedule.threads), 1, 8))


def or_else(nest: Nest, options: CompilerOptions, schedule: Schedule, last: Schedule) -> Iterator[Schedule]:
    """`last` is so slow that it must never be preferred for spilling less, and only serves small devices."""
    try:
        Geometry(nest, schedule, options)
    except Infeasible:
        schedule = last
    yield schedule


def widest_vector(nest: Nest) -> int:
    """16 bytes, and at most 8 elements, of the widest dtype that carries a fair share of the traffic."""
    accesses = nest.large or nest.accesses
    # A wider one is two atomics, each on half of every sector. 1M rows of 16 take 42 on an H200, and 57 so.
    atomics = [store.buffer.dtype.itemsize for store in nest.stores if store.is_atomic and store in accesses]
    if atomics:
        return VECTOR_BYTES // max(atomics)
    total = sum(map(traffic, accesses))
    shares: dict[int, int] = {}
    for access in accesses:
        shares[access.buffer.dtype.itemsize] = shares.get(access.buffer.dtype.itemsize, 0) + traffic(access)
    fair = (size for size, share in shares.items() if 5 * share >= total)
    return min(VECTOR_BYTES // max(fair), 8)


def batch_for(nest: Nest, vector: int, nbytes: int = 64) -> int:
    """Items whose loads add up to `nbytes` a thread."""
    loaded = sum(max(load.dtype.itemsize * vector, 4) for load in nest.large_loads)
    # Single elements need more: column sums of 16384x4099 take 54 with 16, 58 with 8 and 78 with 4.
    return clamp(power_below(nbytes / max(loaded, 1)), 1, 16 if vector == 1 else 8)


def item_bytes(work: Work, vector: int) -> int:
    """Of registers, for what one vector keeps between sweeps."""
    return sum(max(narrowest_dtype(e).itemsize * vector, 4) for e in work.persistent) or VECTOR_BYTES


def is_copied(matrix: Matrix, vector: int) -> bool:
    """Whether all that persists is operands as they lie in memory, which need not pass through registers."""
    work = matrix.work
    are_loads = all(e in matrix.nest.large for e in work.persistent)
    return are_loads and vector * work.persistent_bytes == item_bytes(work, vector)


def row_vectors(matrix: Matrix) -> tuple[int, Size, bool]:
    """The width of a vector, how many a row has, and whether it is peeled."""
    widest = widest_vector(matrix.nest)
    peel = None if matrix.outer else usable_peel(matrix.space, widest)
    if peel and same(peel.runs, 1):
        return widest, peel.vectors, True
    vector = matrix.space.aligned_vector(widest)
    if peel and matrix.nest.reductions and 2 * vector < widest:  # Half a vector does as well: 14x14 images.
        return widest, peel.runs * peel.vectors, True
    return vector, matrix.elements // vector, False


def stripe(matrix: Matrix, vector: int, wish: int) -> int:
    """Vectors side by side: about `wish`, whole groups, and if possible a divisor of all there are.

    Stripes should start on 64 bytes, the unit of DRAM. Channels-last batch norm, 128x288x35x35: 101 in
    stripes of 192 bytes, and 188 of 144.
    """
    unit = math.lcm(matrix.fold, vector) // vector
    vectors = length(matrix.kept) // vector
    if vectors < 2 * wish:
        return max(bucket(vectors) // unit, 1) * unit
    # A stripe should not straddle two samples. Squeeze-excite backward, channels-last 128x144x56x56: 127 in
    # stripes of a sample's 18 vectors, and 147 of 16.
    run = exact_quotient(
        length(itertools.takewhile(matrix.kept.__contains__, matrix.nest.order[::-1])), vector
    )
    if isinstance(run, int) and wish < 2 * run < 4 * wish and run % unit == 0:
        return run
    widths = range(unit, 2 * wish, unit) if isinstance(vectors, int) else ()
    fits = [n for n in widths if 2 * n > wish and vectors % n == 0]
    return min(fits, key=lambda n: (-math.gcd(n, 4), abs(n - wish)), default=-(-wish // unit) * unit)


def on_the_grid(
    matrix: Matrix, schedule: Schedule, options: CompilerOptions, tiles: int, vectors: int
) -> Schedule:
    """Spreads as many groups over the whole device as fit on its chip at once, and loops over the rest.

    Batch norm backward, NCHW 256x64x56x56: 110 so, 124 in clusters of 16, 162 reading the excess again.
    """
    schedule = schedule.staged(shared=ALL)
    can_loop = not matrix.work.sweeps[-1].reductions and not matrix.work.deferred
    geometry = Geometry(matrix.nest, matrix.strided(schedule) if can_loop else schedule, options)
    blocks = options.target.sms * schedule.blocks_per_sm
    step = schedule.threads // schedule.tilings[matrix.kept_dim].threads * geometry.register_tile
    fitting = blocks // -(-vectors // ((max(geometry.room, 1) + schedule.staging.registers) * step))
    waves = -(-tiles // max(fitting, 1))
    if tiles <= blocks and (not can_loop or (matrix.columns and not fitting)):
        waves = 1  # A lone stripe is too narrow to stream.
    schedule = schedule.split(clamp(blocks // -(-tiles // waves), 1, max(vectors // (2 * step), 1)))
    return matrix.strided(schedule) if waves > 1 else schedule


def in_clusters(schedule: Schedule, blocks: int, options: CompilerOptions) -> Iterator[Schedule]:
    """Smaller clusters follow, for devices on which the first cannot be resident."""
    blocks = min(blocks, options.target.max_cluster)
    while blocks:
        yield schedule.split(blocks, cluster=True).staged(shared=ALL)
        blocks //= 2
