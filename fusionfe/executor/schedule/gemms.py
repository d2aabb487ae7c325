"""How large products and their epilogue lie on sm_90's warpgroups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusionfe.executor.schedule.combine import Combine, Meeting
from fusionfe.executor.schedule.schedule import Grid, Infeasible, Schedule, Tiling
from fusionfe.executor.schedule.space import Form, Space, length, space_of
from fusionfe.ir.expr import Expr, Gemm, Load, Reduced, walk
from fusionfe.ir.index import Axis
from fusionfe.ir.layout import VECTOR_BYTES, Buffer
from fusionfe.ir.nest import Nest, stride
from fusionfe.ir.sizes import Size, ceil_div, exact_quotient, product, same
from fusionfe.options import CompilerOptions

BATCH, ROWS, COLUMNS = range(3)
"""The dimensions of the schedule."""

SLAB = 64
"""The rows of one `wgmma`, the length of a step along the contraction, and the columns of a chunk."""

WARPGROUP = 128
THREADS = 3 * WARPGROUP  # The first warpgroup copies.
VECTOR, LANES_IN_A_ROW, ROWS_AT_ONCE = 8, 8, 4
"""In the epilogue, a warp goes through its 16 rows of a chunk in four steps."""

_MOST_SUMS = 128  # of a thread
_MOST_COORDINATE = 2**31 - 1024  # A box may start past the end.

Axes = tuple[Axis, ...]


def gemm_axes(nest: Nest) -> tuple[Axes, Axes, Axes]:
    """Those of each dimension, the outermost first. The columns are where the epilogue's memory is dense."""
    first = nest.gemms[0]
    own = [operand.axes - {first.axis} for operand in (first.left, first.right)]
    if nest.large and nest.order[-1] in own[0]:
        own.reverse()
    batch = own[0] & own[1]
    if any(gemm.left.axes | gemm.right.axes != {*nest.axes, first.axis} for gemm in nest.gemms):
        raise Infeasible("a product's results would be computed several times")
    if batch in own:
        raise Infeasible("the product has a single row or column")

    def ordered(axes: frozenset[Axis]) -> Axes:
        load = next(x for x in (first.left, first.right) if axes <= x.axes)
        assert isinstance(load, Load)
        return tuple(sorted(axes, key=lambda axis: -stride(load, axis)))

    return ordered(batch), ordered(own[0] - batch), ordered(own[1] - batch)


@dataclass(frozen=True, eq=False)
class Factor:
    """An operand of a product, as TMA sees it: three dims, of which the first is contiguous."""

    buffer: Buffer
    start: Size
    sizes: tuple[Size, Size, Size]
    strides: tuple[Size, Size]
    is_across: bool  # The contraction is its second dim, not its first.


def _factor(load: Expr, space: Space, dim: int, depth: Axis) -> Factor:
    assert isinstance(load, Load)
    offset, (batch, own) = space.flat(load.offset), (space.axes[d] for d in (BATCH, dim))
    if offset.terms.keys() - {batch} != {own, depth}:
        raise Infeasible("the work after a product does not take its rows and columns at even steps")
    is_across = not same(offset.terms[depth], 1)
    inner, outer = (own, depth) if is_across else (depth, own)
    sizes = inner.extent, outer.extent, batch.extent if batch in offset.terms else 1
    strides = offset.terms[outer], offset.terms.get(batch, offset.terms[outer])
    is_aligned = all(exact_quotient(n, VECTOR) is not None for n in (offset.constant, *strides))
    if not same(offset.terms[inner], 1) or not is_aligned or load.buffer.alignment < VECTOR_BYTES:
        raise Infeasible("TMA needs operands whose rows are contiguous and aligned to 16 bytes")
    if any(step < 0 for step in strides) or any(size > _MOST_COORDINATE for size in sizes):
        raise Infeasible("TMA cannot take an operand backwards, or one so long")
    return Factor(load.buffer, offset.constant, sizes, strides, is_across)


@dataclass(frozen=True, eq=False)
class GemmLayout:
    """A block's tile has `height` rows, and `width` columns of each product. Its peer's lies below it.

    Its two multiplying warpgroups each take half of the rows, or whole tiles `in_turns`.
    """

    left: Factor
    rights: tuple[Factor, ...]  # one for each of the nest's products
    steps: Size  # along the contraction
    height: int
    width: int
    in_turns: bool
    cluster: int
    stages: int
    tiles: tuple[Size, Size, Size]  # of a cluster, in each dimension

    @property
    def warps(self) -> int:
        """That share a tile."""
        return 4 if self.in_turns else 8

    @property
    def slabs(self) -> int:
        """Of rows, for a warpgroup."""
        return self.height // (16 * self.warps)

    @property
    def pieces(self) -> int:
        """Of a tile, for a warpgroup: slabs of chunks, which the epilogue takes one at a time."""
        return self.slabs * (self.width // SLAB)

    @property
    def total_width(self) -> int:
        return self.width * len(self.rights)

    @property
    def shared_bytes(self) -> int:
        """As `Pipeline` of gemm.cuh lays them out, with room to align them."""
        stage = 2 * SLAB * (self.height + self.total_width)
        return 1024 + self.stages * (stage + 16) + 8 * 2048 + 16

    def parts(self, dim: int) -> Size:
        """How many partial results a reduction along a dimension leaves."""
        return self.tiles[dim] * (1, self.cluster * self.warps, self.width // SLAB)[dim]

    def blocks(self, sms: int) -> Size:
        return min(product(self.tiles), sms // self.cluster) * self.cluster


def tilings(nest: Nest, height: int, total_width: int, in_turns: bool, cluster: int) -> tuple[Tiling, ...]:
    """They say how the epilogue's threads lie on a tile."""
    (batch, rows, columns), threads = gemm_axes(nest), WARPGROUP // LANES_IN_A_ROW * (1 if in_turns else 2)
    chunks = max(total_width // len(nest.gemms) // SLAB, 1)
    return (
        Tiling(batch),
        Tiling(rows, blocks=cluster, serial=height // threads, threads=threads),
        Tiling(columns, Grid.STRIDED, serial=chunks, threads=LANES_IN_A_ROW, vector=VECTOR),
    )


def _check_epilogue(nest: Nest, space: Space) -> None:
    if nest.row_ops or nest.folds or nest.products or nest.taps or any(s.combine for s in nest.stores):
        raise Infeasible("a large product takes only element-wise work, and sums of that")
    indices = (x for access in (*nest.loads, *(s.address for s in nest.stores)) for x in access.operands)
    if any(isinstance(e, Gemm) for e in walk(indices)):
        raise Infeasible("a large product's results cannot be indices")
    if exact_quotient(space.axes[COLUMNS].extent, VECTOR) is None:
        raise Infeasible(f"the product's columns are no multiple of {VECTOR}")
    if any(space.form(access, VECTOR) == Form.SCATTERED for access in nest.large):
        raise Infeasible("they walk memory in different orders")


def gemm_layout(nest: Nest, schedule: Schedule, options: CompilerOptions) -> GemmLayout:
    _, rows, columns = schedule.tilings
    height, width = rows.serial * rows.threads, columns.serial * SLAB
    total_width, in_turns = width * len(nest.gemms), rows.threads * LANES_IN_A_ROW == WARPGROUP
    if (
        schedule.tilings != tilings(nest, height, total_width, in_turns, rows.blocks)
        or schedule.swept != ROWS
    ):
        raise Infeasible("tensor cores give their results in a fixed layout")
    space = space_of(nest, gemm_axes(nest))
    _check_epilogue(nest, space)

    pairs = [(x.left, x.right) if rows.axes[0] in x.left.axes else (x.right, x.left) for x in nest.gemms]
    if len({left for left, _ in pairs}) > 1:
        raise Infeasible("the products have no operand in common")
    depth = nest.gemms[0].axis
    rights = tuple(_factor(right, space, COLUMNS, depth) for _, right in pairs)
    if len({right.is_across for right in rights}) > 1:
        raise Infeasible("the products' weights lie in different orders")
    extents = (length(tiling.axes) for tiling in schedule.tilings)
    batch, down, across = map(ceil_div, extents, (1, height * rows.blocks, width))
    layout = GemmLayout(
        _factor(pairs[0][0], space, ROWS, depth),
        rights,
        ceil_div(depth.extent, SLAB),
        height,
        width,
        in_turns,
        rows.blocks,
        schedule.staging.depth,
        (batch, down, across),
    )
    sums = layout.slabs * total_width // 2
    if total_width not in (128, 256) or rows.serial % ROWS_AT_ONCE or sums > _MOST_SUMS:
        raise Infeasible("the products do not fit in a warpgroup's registers")
    if rows.blocks > min(2, options.target.sms) or schedule.blocks_per_sm > 1:
        raise Infeasible("a block of a large product has an SM to itself, and at most one peer")
    if layout.stages < 2 or schedule.band < 1:
        raise Infeasible("a large product needs two stages, and an order of tiles")
    if layout.shared_bytes > options.target.shared_per_block:
        raise Infeasible("it needs more shared memory than a block can have")
    return layout


def gemm_combines(
    reductions: Sequence[Reduced], deferred: Sequence[Reduced], dims: Sequence[Axes], layout: GemmLayout
) -> list[Combine]:
    """Each warp leaves its partial results, and a second launch finishes them."""
    alike: dict[frozenset[Axis], list[Reduced]] = {}
    for reduction in reductions:
        alike.setdefault(reduction.over, []).append(reduction)
    combines = []
    for over, members in alike.items():
        reduced = tuple(d for d, axes in enumerate(dims) if axes and over.issuperset(axes))
        is_whole = over == {axis for d in reduced for axis in dims[d]} and members[0] in deferred
        if not is_whole or max(reduced, default=BATCH) == BATCH:
            raise Infeasible("after a large product, a reduction must take whole rows or columns")
        by_rows = COLUMNS in reduced
        threads = (LANES_IN_A_ROW if by_rows else 1) * (ROWS_AT_ONCE if ROWS in reduced else 1)
        combines.append(
            Combine(
                tuple(members),
                reduced,
                unrolled=() if ROWS in reduced else (ROWS,),
                lanes=1 if by_rows else VECTOR,
                fold=1,
                by_rows=by_rows,
                reduction_threads=threads,
                iteration_threads=LANES_IN_A_ROW * ROWS_AT_ONCE // threads,
                first_only=False,
                meeting=Meeting.LAUNCH,
                spanned=reduced,
                blocks=product(map(layout.parts, reduced)),
            )
        )
    return combines
