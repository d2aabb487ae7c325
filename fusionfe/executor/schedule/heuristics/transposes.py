"""Schedules for work whose large accesses are contiguous along two different axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusionfe.executor.schedule.geometry import bucket
from fusionfe.executor.schedule.heuristics.common import clamp, power_below, widest_vector
from fusionfe.executor.schedule.heuristics.matrix import Axes, Matrix, team_of
from fusionfe.executor.schedule.schedule import ALL, WARP, Schedule, Staging
from fusionfe.executor.schedule.space import heaviest
from fusionfe.executor.schedule.work import is_quantising
from fusionfe.ir.expr import Expr, Load
from fusionfe.ir.index import Axis, at
from fusionfe.ir.nest import Access, Nest, points, stride, traffic
from fusionfe.ir.sizes import same
from fusionfe.options import CompilerOptions

_NARROWEST = 16  # points along each side of a tile; fewer do not repay it
_LARGEST_TILE = 64 << 10  # bytes


def contiguous_along(nest: Nest) -> dict[Axis, list[Access]]:
    """The large accesses that could pass through a tile, by the axis along which they are contiguous."""
    found: dict[Axis, list[Access]] = {}
    for access in nest.large:
        if not access.mask and not access.operands:
            for axis in [axis for axis in nest.axes if stride(access, axis) == 1][:1]:
                found.setdefault(axis, []).append(access)
    return found


def with_whole_pairs(nest: Nest) -> Nest:
    """A stand-in whose loads go on along an innermost pair, where the nest's each take one element of it.

    Both parts of a complex product need both parts of an operand, which a thread reads as one contiguous run.
    """
    pairs = [axis for axis in nest.axes if same(axis.extent, 2)]

    def whole(e: Expr) -> Expr:
        if not isinstance(e, Load) or set(nest.axes) - e.axes != set(pairs):
            return e
        if not isinstance(e.offset.constant, int) or all(stride(e, axis) != 2 for axis in e.axes):
            return e
        return Load(e.dtype, e.buffer, e.offset - e.offset.constant % 2 + at(pairs[0]), e.mask)

    return (
        nest.rewritten(nest.axes, {}, whole)
        if len(pairs) == 1 and any(whole(e) is not e for e in nest.loads)
        else nest
    )


def _weight(accesses: Sequence[Access]) -> int:
    return sum(map(traffic, accesses))


def _ordered(axes: Sequence[Axis], access: Access) -> Axes:
    """As they lie in an access, outermost first."""
    return tuple(sorted(axes, key=lambda axis: -stride(access, axis) or -(1 << 62)))


def _run(access: Access, axes: Sequence[Axis]) -> Axes:
    """Those of the axes that the access walks contiguously, outermost first."""
    run: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: stride(access, axis)):
        if stride(access, axis) == points(run):
            run.insert(0, axis)
    return tuple(run)


def transposed_tiles(nest: Nest) -> Iterator[Schedule]:
    """Element-wise work in the order of most of its bytes. The other accesses pass through tiles."""
    sides = contiguous_along(nest)
    fastest = nest.order[-1]
    if not (
        others := [axis for axis in sides if axis is not fastest and stride(sides[axis][0], fastest) > 1]
    ):
        return
    other, order = max(others, key=lambda axis: _weight(sides[axis])), nest.order
    direct = [access for access in nest.large if stride(access, fastest) == 1]
    if fastest in sides and _weight(sides[other]) > 1.2 * _weight(direct):
        fastest, other = other, fastest
        order = _ordered(order, max(sides[fastest], key=traffic))
    swept = _run(max(sides[other], key=traffic), [axis for axis in order if axis is not fastest])
    run = [fastest]
    if same(fastest.extent, 2) and fastest in sides:  # Interleaved pairs go on along the next axis.
        run = list(_run(max(sides[fastest], key=traffic), [axis for axis in order if axis not in swept]))
    narrowest = min(points(swept), points(run))
    if narrowest < _NARROWEST:
        return
    matrix = Matrix(nest, tuple(axis for axis in order if axis not in swept), swept, columns=True)
    vector = matrix.space.aligned_vector(widest_vector(nest), heaviest(sides.get(fastest, ())))
    staging = Staging(transposed=True)
    # x + y.t(), 8192x8192: 129 with tiles of 128x128, 134 with 64x64.
    if vector >= 4 and narrowest >= 1024:
        per_sm = (
            2 if len(nest.large) > 6 and is_quantising(nest) else 3
        )  # So many values need more registers.
        yield matrix.pointwise(vector, 16, 16, 8, batch=4, staging=staging, blocks_per_sm=per_sm)
    width = min(64 // vector, WARP)
    yield matrix.pointwise(vector, 256 // width, width, width // 4, batch=width // 4, staging=staging)


def transposed_rows(rows: Matrix, options: CompilerOptions) -> Iterator[Schedule]:
    """Short rows, of which a block takes so many that accesses across them fill whole sectors."""
    nest, sides = rows.nest, contiguous_along(rows.nest)
    reduced = rows.outer + rows.swept
    along = [axis for axis in sides if axis in rows.swept]
    if not along or len(sides) != 2:
        return
    fastest = max(along, key=lambda axis: _weight(sides[axis]))
    (other,) = (axis for axis in sides if axis is not fastest)
    lead, crossing = heaviest(sides[fastest]), sides[other]
    if lead is None or other in rows.samples:
        return
    if other in reduced:  # A block of elements with one scale, say: the row itself is the tile.
        outer = _ordered(rows.outer, crossing[0]) or _run(
            crossing[0], [a for a in reduced if a is not fastest]
        )
        matrix = replace(rows, outer=outer, swept=_ordered([a for a in reduced if a not in outer], lead))
    else:
        matrix = replace(rows, kept=_ordered(rows.kept, crossing[0]), swept=_ordered(rows.swept, lead))
    vector = matrix.space.aligned_vector(widest_vector(nest), lead)
    itemsizes = [access.buffer.dtype.itemsize for access in crossing]
    largest = min(_LARGEST_TILE, options.target.shared_per_block // 2)
    if matrix.elements * sum(itemsizes) > largest or points(_run(crossing[0], nest.axes)) < _NARROWEST:
        return
    vectors, staging = bucket(matrix.elements // vector), Staging(registers=ALL)
    if other in reduced:
        schedule = matrix.reducing(
            vector, clamp(team_of(vectors / 8), WARP, 512), 1, 8, staging, blocks_per_sm=2
        )
        if (
            matrix.outer
            and matrix.work.persistent_bytes == 2
            and schedule.threads <= 256
            and is_quantising(nest)
        ):
            # fp8 by 128 both ways, 16384x4096: 104 with three blocks an SM, and 108 with two in registers.
            yield replace(schedule, staging=Staging(shared=ALL, transposed=True), blocks_per_sm=3)
        yield schedule.staged(transposed=True)
        return
    threads = team_of(vectors / 4) if vectors <= 4 * WARP else team_of(vectors / 2)
    count = min(128 // min(itemsizes), power_below(largest / (vectors * vector * sum(itemsizes))))
    if count * min(itemsizes) >= 32 and not matrix.outer and threads <= 512:
        width = clamp(power_below(256 / threads), 1, max(count, WARP))
        schedule = matrix.reducing(
            vector, threads, width, 4, staging, blocks_per_sm=2 if count > width else 4
        )
        yield schedule.tiled(matrix.kept_dim, serial=max(count // width, 1)).staged(transposed=True)
