"""Register tiles and schedules for sums over all pairs, in which each operand lacks some axis of the result.

Such work is bound by instructions and by L1, so the tile is chosen by an estimate of both.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from fusionfe.executor.schedule.heuristics.common import capped, clamp, or_else, power_below
from fusionfe.executor.schedule.heuristics.matrix import Matrix, power_above
from fusionfe.executor.schedule.schedule import WARP, Schedule
from fusionfe.executor.schedule.space import length
from fusionfe.executor.schedule.work import work_of
from fusionfe.ir.expr import Expr, Op
from fusionfe.ir.index import Axis
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Access, Nest, instructions, points, stride
from fusionfe.ir.sizes import exact_quotient, value_of
from fusionfe.ir.unrolling import unrolled
from fusionfe.options import CompilerOptions
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

_LONGEST_UNROLLED = 32
_MOST_SUMS = 32
_MOST_HELD = 72  # values that stay in registers through the loop: sums, and operands that do not move with it
_MOST_EXPRESSIONS = 1200
_CLOCK = 1.7e9
_UNTILED_LOAD = 4  # cycles, where nothing has chosen the order for it
_LINE = 128  # bytes that L1 serves in a cycle, in which an SM issues four instructions


def _is_short(nest: Nest, options: CompilerOptions) -> bool:
    """It takes less time than its launch."""
    return 4 * points(nest.axes) * max(nest.instructions, 2) < options.launch_bytes


def _is_all_pairs(nest: Nest, options: CompilerOptions) -> bool:
    if options.batch_invariant:  # Tiles change the order of a sum.
        return False
    overs = {reduction.over for reduction in nest.reductions}
    if len(overs) != 1 or nest.row_ops or nest.folds or nest.products or _is_short(nest, options):
        return False
    (over,), kept = overs, set(nest.axes).difference(*overs)
    swept = [load for load in nest.loads if not over.isdisjoint(load.axes)]
    if not swept or any(kept <= load.axes or load.operands for load in swept):
        return False
    return (
        all(over.isdisjoint(store.axes) for store in nest.stores) and len(work_of(nest, over, ()).sweeps) == 1
    )


def with_short_sums_unrolled(nest: Nest, options: CompilerOptions) -> Nest:
    """Then it is element-wise, and can join a reduction over the pairs, as distances join their `argmin`."""
    if not _is_all_pairs(nest, options) or not all(REDUCTION_KINDS[r.kind].combine for r in nest.reductions):
        return nest
    over = nest.reductions[0].over
    if not all(isinstance(axis.extent, int) for axis in over) or points(over) > _LONGEST_UNROLLED:
        return nest
    return unrolled(nest, {axis: int(axis.extent) for axis in nest.axes if axis in over})


class _Estimate:
    """Of the cycles of an SM, for a warp whose lanes lie along `lead`."""

    def __init__(self, nest: Nest, options: CompilerOptions) -> None:
        self.nest, self.over, self.filling = nest, nest.reductions[0].over, 8 * options.target.sms
        self.strides = {(a, axis): stride(a, axis) for a in nest.accesses for axis in a.axes}
        self.costs: dict[frozenset[Axis], list[int]] = {}  # by axes: how many values, and their instructions
        for e in nest.exprs:
            entry = self.costs.setdefault(e.axes, [0, 0])
            entry[0] += 1
            entry[1] += instructions(e.name) if isinstance(e, Op) else 0
        moving = [e for e in nest.exprs if not self.over.isdisjoint(e.axes)]
        self.held: list[Expr] = list(
            dict.fromkeys(x for e in moving for x in e.operands if x.axes and not x.axes & self.over)
        )

    def _access(
        self, access: Access, factors: dict[Axis, int], lead: Axis, lanes: int
    ) -> tuple[float, float]:
        """The instructions and the cycles of L1, for one tile."""
        size = access.buffer.dtype.itemsize
        along = (
            f for axis, f in factors.items() if self.strides.get((access, axis)) == 1 and f.bit_count() == 1
        )
        vector = min(max(along, default=1), VECTOR_BYTES // size)
        count = _copies(access.axes, factors) / vector
        apart = self.strides.get((access, lead), 0) * factors.get(lead, 1) * size
        lines = clamp(math.ceil(lanes * apart / _LINE), 1, lanes) * (WARP // lanes if lanes < WARP else 1)
        return count, count * lines

    def cycles(self, factors: dict[Axis, int], lead: Axis) -> float:
        nest, over = self.nest, self.over
        sums = sum(_copies(reduction.axes, factors) for reduction in nest.reductions)
        held = sums + sum(_copies(e.axes, factors) for e in self.held)
        size = sum(count * _copies(axes, factors) for axes, (count, _) in self.costs.items())
        if sums > _MOST_SUMS or (
            (held > _MOST_HELD or size > _MOST_EXPRESSIONS) and max(factors.values()) > 1
        ):
            return math.inf
        tiles = {axis: -(-value_of(axis.extent) // factors.get(axis, 1)) for axis in nest.axes}
        lanes = min(power_above(tiles[lead]), WARP)
        steps = math.prod(tiles[axis] for axis in over)
        warps = math.prod(tiles.values()) / steps / WARP
        issued, once = sums * 2.0 + 4, 20.0
        if lead in over:
            steps, warps = -(-steps // lanes), warps * lanes
            once += 3 * sums * math.log2(lanes)
        served = served_once = 0.0
        for axes, (_, cost) in self.costs.items():
            issued += cost * _copies(axes, factors) * (not over.isdisjoint(axes))
        for access in nest.accesses:
            count, lines = self._access(access, factors, lead, lanes)
            if over.isdisjoint(access.axes):
                served_once += lines
            else:
                issued, served = issued + 2 * count, served + lines
        # Too few warps wait for their loads, unless several can share a long sum.
        idle = max(self.filling / (warps * clamp(steps // 16, 1, 8)), 1)
        return warps * idle * (steps * max(issued / 4, served) + max(once / 4, served_once))


def _copies(axes: frozenset[Axis], factors: dict[Axis, int]) -> int:
    return math.prod(factor for axis, factor in factors.items() if axis in axes)


def _factors(axis: Axis, is_reduced: bool) -> list[int]:
    if is_reduced:
        return [n for n in (1, 4, 8) if exact_quotient(axis.extent, n) is not None]
    extent = capped(axis.extent, 16)
    return [1, *(n for n in (2, 4, 8) if n < extent), *[extent] * (1 < extent <= 8)]


@functools.lru_cache(maxsize=64)
def _best(nest: Nest, options: CompilerOptions) -> tuple[float, dict[Axis, int], Axis] | None:
    """The cycles, the factors of the tile, and the axis for a warp's lanes."""
    if not _is_all_pairs(nest, options):
        return None
    over, estimate = nest.reductions[0].over, _Estimate(nest, options)
    swept = [load for load in nest.loads if not over.isdisjoint(load.axes)]
    contiguous = [axis for axis in nest.order if any(stride(access, axis) == 1 for access in swept)]
    shared = [axis for axis in nest.order if axis not in over and any(axis not in e.axes for e in swept)]
    axes = [*shared[-3:], *[axis for axis in contiguous if axis in over][-1:]]
    tiles = [dict(zip(axes, tile)) for tile in itertools.product(*(_factors(a, a in over) for a in axes))]
    leads = dict.fromkeys([*contiguous, *axes, *[axis for axis in nest.order if axis in over][-1:]])
    choices = [(t, lead) for t in tiles for lead in leads if 2 * t.get(lead, 1) <= value_of(lead.extent)]
    best = min(((estimate.cycles(*c), *c) for c in choices), key=lambda found: found[0], default=None)
    return best if best and math.isfinite(best[0]) else None


def pair_tile(nest: Nest, options: CompilerOptions) -> Nest | None:
    """The unrolled nest, whose last axis is the one for a warp's lanes."""
    if not (best := _best(nest, options)):
        return None
    _, factors, lead = best
    return unrolled(nest, factors, [*(axis for axis in nest.order if axis is not lead), lead])


def pair_bytes(nest: Nest, options: CompilerOptions) -> int:
    """The time for arithmetic and L1, in bytes that memory moves meanwhile. Other work waits for memory."""
    if nest.large or nest.products or _is_short(nest, options):
        return 0
    best = _best(nest, options)
    singly = points(nest.axes) / WARP * (nest.instructions / 4 + _UNTILED_LOAD * len(nest.loads))
    return int((best[0] if best else singly) / options.target.sms / _CLOCK * options.target.bandwidth)


def pairs(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    """For an unrolled nest."""
    over = nest.reductions[0].over if nest.reductions else frozenset()
    kept, swept = (tuple(axis for axis in nest.axes if (axis in over) == side) for side in (False, True))
    if not swept:
        yield Matrix(nest, (), kept).pointwise(1, 128, 1, 1, batch=1, blocks_per_sm=4)
        return
    filling, matrix = 512 * options.target.sms, Matrix(nest, kept, swept, columns=nest.axes[-1] not in over)
    steps, groups = capped(length(swept), 1 << 22), capped(matrix.groups, filling)
    sharing = max(min(power_above(filling / groups), power_below(steps / 8)), 1)
    if matrix.columns:
        threads = min(sharing, 8)
        width = max(128 // threads, WARP)
    else:
        threads = clamp(sharing, min(power_above(capped(nest.axes[-1].extent, WARP)), WARP), 256)
        if groups * threads < 2 * filling and steps >= 128 * threads:
            threads *= 2  # More warps hide the loads: densities of 20000x5000 take 75 so, and 84 with half.
        width = max(128 // threads, 1)
    schedule = matrix.reducing(1, threads, width, batch=2, blocks_per_sm=max(512 // (threads * width), 1))
    schedule = schedule.split(clamp(sharing // (2 * threads), 1, 32))
    yield from or_else(nest, options, schedule, matrix.reducing(1, 1, WARP, batch=1))
