"""Register tiles and schedules for depthwise convolutions and their gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fusionfe.executor.schedule.heuristics.common import capped, clamp, or_else, power_below, stripe
from fusionfe.executor.schedule.heuristics.matrix import Matrix, power_above
from fusionfe.executor.schedule.schedule import WARP, Infeasible, Schedule
from fusionfe.executor.schedule.space import length
from fusionfe.executor.schedule.work import work_of
from fusionfe.ir.expr import Load, walk
from fusionfe.ir.index import Axis, Div, Mod
from fusionfe.ir.nest import MOST_TAPS, Nest, points, stride
from fusionfe.ir.sizes import Size, exact_quotient
from fusionfe.ir.unrolling import can_unroll, unrolled
from fusionfe.options import CompilerOptions

_MANY_TAPS = 25  # With more, the weights or their sums take most of the registers.
_FEW_TAPS = 9  # With so few, memory is the limit, and with more, arithmetic.


def _shifted(nest: Nest) -> list[Load]:
    return [e for e in walk(tap.inputs[0] for tap in nest.taps) if isinstance(e, Load)]


def _tap_axes(nest: Nest) -> list[Axis]:
    """In a weight's gradient, those of the window."""
    if len(nest.taps) > 1:
        return []
    shifted, other, _ = nest.taps[0].inputs
    return [axis for axis in nest.order if axis in shifted.axes - other.axes]


def check_window(nest: Nest) -> None:
    """Raises unless a register tile can serve the nest."""
    if not _shifted(nest):
        raise Infeasible("the window lies wholly in the padding")
    overs = {reduction.over for reduction in nest.reductions}
    if nest.row_ops or nest.folds or nest.products or len(overs) > 1 or len(nest.taps) > MOST_TAPS:
        raise Infeasible("a convolution takes only element-wise work, and one sum over its pixels")
    if any(map(nest.is_transposed, (a for a in nest.large if len(nest.taps) > 1))):
        raise Infeasible("they walk memory in different orders")
    if any(tap.axes != set(nest.axes) for tap in nest.taps):
        raise Infeasible("a convolution would be repeated along the other's extra axes")
    for over in overs:
        is_gradient = len(nest.taps) == 1
        stores_pixels = any(not over.isdisjoint(store.axes) for store in nest.stores)
        if len(work_of(nest, over, ()).sweeps) > 1 or (is_gradient and stores_pixels):
            raise Infeasible("a convolution cannot wait in registers for a second sweep")
        if len(nest.taps) > _MANY_TAPS:
            raise Infeasible("a large window leaves no registers for a sum")
        if not is_gradient and not over.issuperset(_pixel_axes(nest)):
            raise Infeasible("a convolution takes only element-wise work, and one sum over its pixels")


def _phases(nest: Nest) -> dict[Axis, int]:
    """In an input's gradient, the axes that the stride divides, each with that stride."""
    atoms = (atom for load in _shifted(nest) for index in load.indices for atom in index.atoms())
    divided = (atom for atom in atoms if isinstance(atom, Div | Mod) and isinstance(atom.by, int))
    return {a: int(d.by) for d in divided for a in d.of.terms if isinstance(a, Axis) and d.by <= 4}


def _pixel_axes(nest: Nest) -> list[Axis]:
    """Those along which neighbouring points share loads, with the fastest last."""
    loads, taps = _shifted(nest), _tap_axes(nest)
    first = loads[0].offset.evaluate({})
    shifts = {abs(load.offset.evaluate({}) - first) for load in loads}
    shifts |= {stride(loads[0], axis) * n for axis in taps for n in range(1, int(axis.extent))}
    steps = {axis: stride(loads[0], axis) for axis in nest.order if axis not in taps}
    weights = frozenset() if taps else nest.taps[0].inputs[1].axes
    return [
        axis
        for axis, step in steps.items()
        if axis not in weights
        and (axis in _phases(nest) or (step and any(step * n in shifts for n in (1, 2, 3, 4))))
    ]


def _factor(nest: Nest, axis: Axis, wish: int, phase: int = 1) -> int:
    """About `wish`, and if possible a divisor."""
    extent: Size = axis.extent
    near = sorted(range(max(wish // 2, 2), wish + wish // 4 + 1), key=lambda n: (n != wish, -n))
    whole = (n for n in near if n % phase == 0 and exact_quotient(extent, n) is not None)
    found = next(whole, 0) or math.lcm(min(wish, capped(extent, wish)), phase)
    return found if can_unroll(nest, axis, found) else 1


def _is_channels_last(nest: Nest) -> bool:
    taps = _tap_axes(nest)
    channels = (
        nest.taps[0].axes.difference(*(r.over for r in nest.reductions))
        if taps
        else nest.taps[0].inputs[1].axes
    )
    return channels.issuperset([axis for axis in nest.order if axis not in taps][-1:])


def _tile(taps: int, is_channels_last: bool, is_strided: bool, has_sums: bool) -> tuple[int, int]:
    """Rows and columns of pixels. Times are on an H200."""
    if not is_channels_last:  # 3x3 on 64x128x56x56: 29 so, and 34 with one row.
        return 2 if taps > _FEW_TAPS or is_strided else 4, 8
    if taps <= _FEW_TAPS:  # 3x3 on 128x144x56x56: 66 so, and 77 with twice the channels and half the rows.
        return 4, 4
    # On an H100, both gradients of 5x5 on 128x240x28x28 take 141 so, and 157 with the sums' tile turned.
    return (2, 4) if is_strided else (7, 2) if has_sums and taps <= _MANY_TAPS else (2, 7)


def _lanes(nest: Nest) -> int:
    """Of an unrolled nest: the channels that a thread takes together, if they lie side by side."""
    loads = _shifted(nest)
    if any(stride(load, nest.order[-1]) != 1 for load in loads) or len(nest.reductions) > _MANY_TAPS:
        return 1
    return 2 if loads[0].dtype.itemsize == 2 or len(nest.taps) <= 16 * _FEW_TAPS else 1


def _widest_store(axis: Axis) -> int:
    """A thread's stores along a row each touch all of its warp's lines, so they must be few.

    On an H100, 4 taps on 16x2048x2049 take 110 with three of them, and 758 with 16.
    """
    return next(n for n in (8, 4, 2, 1) if exact_quotient(axis.extent, n) is not None)


def window_tile(nest: Nest) -> Nest | None:
    try:
        check_window(nest)
    except Infeasible:
        return None
    factors = {axis: int(axis.extent) for axis in _tap_axes(nest)}
    taps, phases, loads = math.prod(factors.values()) * len(nest.taps), _phases(nest), _shifted(nest)
    is_last = _is_channels_last(nest)
    inner = {axis: int(axis.extent) for axis, period in phases.items() if axis.extent == period}
    pixels = [axis for axis in _pixel_axes(nest) if axis not in inner]
    is_strided = bool(inner) or loads[0].buffer.nbytes > 1.9 * _result_bytes(nest, loads[0], factors)
    wishes = _tile(taps, is_last, is_strided, bool(nest.reductions))
    for axis, wish in zip(pixels[::-1], wishes[::-1]):
        if inner and (taps <= _FEW_TAPS or not is_last):  # Each point is then a pixel for each phase.
            wish = max(wish // max(inner.values()), 2)
        wish *= 2 if len(pixels) == 1 else 1
        if axis is nest.order[-1] and len(nest.taps) > 1 and axis.extent > 16:
            wish = min(wish, _widest_store(axis) * max(taps // 3, 3))
        factors[axis] = _factor(nest, axis, wish, phases.get(axis, 1))
    if is_last and not nest.reductions and loads[0].dtype.itemsize == 2:
        # As lanes, two channels would be computed one after the other, while all their loads wait in
        # registers. On an H100, 7x7 on 64x96x56x56 takes 69 so, and 82 with half as many blocks an SM.
        channel = nest.order[-1]
        is_even = exact_quotient(channel.extent, 2) is not None
        if is_even and channel not in factors and can_unroll(nest, channel, 2):
            factors[channel] = 2
    tiled = unrolled(nest, factors | inner, nest.order)
    return tiled if tiled.axes else None


def _result_bytes(nest: Nest, load: Load, taps: dict[Axis, int]) -> int:
    return load.dtype.itemsize * points(axis for axis in nest.axes if axis not in taps)


def windows(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    """For an unrolled nest."""
    lanes, sms = _lanes(nest), options.target.sms
    if not nest.reductions:
        matrix = Matrix(nest, (), nest.order)
        vector = matrix.space.aligned_vector(lanes)
        per_sm = 4 if len(nest.taps) * vector > 1000 else 6  # With more, the tile would spill.
        yield matrix.pointwise(vector, 128, 1, 1, batch=1, blocks_per_sm=per_sm)
        return
    over = nest.reductions[0].over
    kept, swept = (tuple(axis for axis in nest.order if (axis in over) == side) for side in (False, True))
    matrix = Matrix(nest, kept, swept, columns=nest.order[-1] not in over)
    tiles = capped(length(swept), 1 << 20)
    if matrix.columns:
        vector = matrix.space.aligned_vector(lanes)
        width = stripe(matrix, vector, 32 // vector)
        threads, groups = clamp(128 // width, 1, power_above(tiles)), capped(matrix.groups // vector, 1 << 20)
    else:
        vector, groups = 1, capped(matrix.groups, 1 << 20)
        threads = clamp(power_below(tiles / 4), min(power_above(tiles), 8), 128 if groups < 8 * sms else WARP)
        width = 128 // threads
    schedule = matrix.reducing(vector, threads, width, batch=1, blocks_per_sm=3)
    # A weight's gradient comes in parts already, and its many sums would make blocks slow to meet.
    if len(nest.reductions) <= 4:
        schedule = schedule.split(clamp(3 * sms // -(-groups // width), 1, max(tiles // threads, 1)))
    yield from or_else(nest, options, schedule, matrix.reducing(1, 1, WARP, batch=1))
