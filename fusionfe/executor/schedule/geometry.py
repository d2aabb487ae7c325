"""All that follows from a schedule: every factor, each thread's items, the combines, and shared memory.

Making a `Geometry` is also what verifies a schedule: one that cannot run raises `Infeasible`.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from fusionfe.executor.runtime.interface import COUNTERS
from fusionfe.executor.schedule.attention import attention_layout
from fusionfe.executor.schedule.combine import Combine, Dimension, Meeting, combine_for
from fusionfe.executor.schedule.fixed_order import fixed_order
from fusionfe.executor.schedule.gemms import THREADS, gemm_combines, gemm_layout
from fusionfe.executor.schedule.products import product_layout
from fusionfe.executor.schedule.row_ops import RowLayout, row_layout, state_bytes
from fusionfe.executor.schedule.schedule import WARP, Grid, Infeasible, Schedule, Tiling
from fusionfe.executor.schedule.space import Peel, Space, space_of
from fusionfe.executor.schedule.work import Phase, narrowest_dtype, work_of
from fusionfe.ir.expr import Expr, Load, Ranking, Reduced, RowOp
from fusionfe.ir.index import Axis
from fusionfe.ir.nest import Access, Nest, stride
from fusionfe.ir.sizes import Size, Sym, ceil_div, exact_quotient, product, same
from fusionfe.options import CompilerOptions

MOST_THREADS = 1024
MOST_UNROLLED = 16  # items, or elements of a register tile
_STEPS = {1: (1,), 2: (1, 1.5), 3: (1, 1.26, 1.59)}


@dataclass(frozen=True)
class ItemRange:
    """Some of a thread's items, and the memory space in which they wait between sweeps."""

    space: Literal["registers", "shared", "global"]
    first: int
    count: Size
    is_edge: bool = False  # Its items are single elements from the ends of peeled runs.


def bucket(size: Size, per_octave: int = 2) -> int:
    """The size if it is literal, else the next of a few fixed bounds, which guards keep it under."""
    if not isinstance(size, Sym):
        return size
    bounds = (math.ceil(step * 2**power) for power in itertools.count() for step in _STEPS[per_octave])
    return next(bound for bound in bounds if size <= bound)


def aligned16(nbytes: int) -> int:
    return -(-nbytes // 16) * 16


def usable_peel(space: Space, vector: int) -> Peel | None:
    """Where a reduction keeps the peeled axes, a thread must meet the same columns in all its rows."""
    peel, axes = space.peel(vector), set(space.dims[-1])
    keeping = (r for r in space.nest.reductions if not axes.isdisjoint(r.axes))
    if (
        peel
        and any(keeping)
        and not (same(peel.runs, 1) and all(isinstance(a, Axis) for a in peel.start.terms))
    ):
        return None
    return peel


def _refuse(problem: str, present: object) -> None:
    if present:
        raise Infeasible(problem)


class Geometry:
    def __init__(self, nest: Nest, schedule: Schedule, options: CompilerOptions) -> None:
        self.nest, self.schedule, self.options = nest, schedule, options
        self.gemm = gemm_layout(nest, schedule, options) if nest.gemms else None
        self._check_schedule()
        self.attention = attention_layout(nest, schedule, options.target) if nest.attentions else None
        self.product = product_layout(nest, schedule, options.target) if nest.products else None
        self.has_own_loop = bool(self.product or self.attention)
        """It is lowered as a whole, without sweeps and combines."""
        self.order = None if self.has_own_loop else fixed_order(nest, options)
        self.run = self.order.items_in_a_run(schedule) if self.order else 1
        """So many neighbouring positions of the swept dimension are items of one thread."""
        self.looks_back = bool(nest.row_ops) and schedule.sweep.grid.is_tiled
        if nest.row_ops and self.row_layout.steps == 1:
            self.run = schedule.batch
        tilings, self.swept = schedule.tilings, schedule.swept
        self.space = space_of(nest, tuple(tiling.axes for tiling in tilings))
        tiled = tuple(frozenset(tiling.axes) for tiling in tilings if tiling.grid.is_tiled)
        self.work = work_of(nest, frozenset(schedule.sweep.axes), tiled)
        self.threads = THREADS if self.gemm else -(-schedule.threads // WARP) * WARP
        self.strided = next((d for d, tiling in enumerate(tilings) if tiling.grid == Grid.STRIDED), None)
        self.keeps_items = [r for r in nest.reductions if not r.axes.isdisjoint(schedule.sweep.axes)]
        """Reductions with states for each item."""
        self.peel = self._peel()
        self.dims = [self._dimension(d) for d in range(len(tilings))]
        if not self.gemm:
            self._count_blocks()
        self.combines: list[tuple[Phase | None, Combine]] = []
        self.ranges: list[ItemRange] = []
        if self.gemm:
            combines = gemm_combines(nest.reductions, self.work.deferred, self.space.dims, self.gemm)
            self.combines = [(None, combine) for combine in combines]
        elif not self.has_own_loop:
            self.combines = self._combines()
            self.ranges = self._ranges()
            self._check()

    @cached_property
    def row_layout(self) -> RowLayout:
        layout = row_layout(self.nest, self.schedule)
        return self.order.scan_layout(layout) if self.order else layout

    def _check_schedule(self) -> None:
        schedule, tilings = self.schedule, self.schedule.tilings
        axes = [axis for tiling in tilings for axis in tiling.axes]
        grids = [tiling.grid for tiling in tilings]
        assert len(axes) == len(self.nest.axes) and set(axes) == set(self.nest.axes), (
            "each axis needs one place"
        )
        _refuse("a block has too many threads", schedule.threads > MOST_THREADS)
        _refuse("only the last dimension has vectors", any(tiling.vector > 1 for tiling in tilings[:-1]))
        _refuse("only one dimension can be strided", grids.count(Grid.STRIDED) > 1)
        _refuse("only one dimension can lie in a cluster", grids.count(Grid.CLUSTER) > 1)
        _refuse("the swept dimension cannot be strided", schedule.sweep.grid == Grid.STRIDED)
        _refuse(
            "a pipeline needs a strided dimension", schedule.staging.depth > 1 and Grid.STRIDED not in grids
        )
        _refuse("the device has no such cluster", self.cluster > self.options.target.max_cluster)

    def _peel(self) -> Peel | None:
        schedule, sweep = self.schedule, self.schedule.sweep
        has_tile = any(
            tiling.serial > 1 if tiling.grid.is_tiled else product(a.extent for a in tiling.axes) > covered
            for tiling in schedule.tilings[:-1]
            for covered in [tiling.blocks * tiling.threads]
        )
        if (
            sweep is not schedule.tilings[-1]
            or sweep.threads < WARP
            or schedule.staging.transposed
            or has_tile
            or self.nest.row_ops
            or self.order
            or self.has_own_loop
            or self.nest.is_unrolled
        ):
            return None
        peel = usable_peel(self.space, sweep.vector)
        return None if peel and sweep.grid.is_tiled and not same(peel.runs, 1) else peel

    def _dimension(self, d: int) -> Dimension:
        tiling = self.schedule.tilings[d]
        vectors = exact_quotient(self.space.axes[d].extent, tiling.vector)
        if self.peel and d == self.swept:
            vectors = self.peel.runs * self.peel.vectors
        if vectors is None:
            raise Infeasible("vectors do not divide the work")
        if tiling.grid.is_tiled:
            tiles = ceil_div(vectors, tiling.serial * tiling.threads)
            return Dimension(tiling, vectors, tiles, tiles, tiling.serial)
        serial = ceil_div(vectors, tiling.blocks * tiling.threads)
        if d == self.swept and any(isinstance(op.how, Ranking) for op in self.nest.row_ops):
            _refuse("a sort needs its whole row at once", serial > self.schedule.batch)
            serial = self.schedule.batch
        elif d == self.swept and (self.nest.row_ops or self.order):
            serial = ceil_div(vectors, tiling.blocks * tiling.threads * self.run) * self.run
        elif d != self.swept:
            _refuse("a register tile is too large", serial > MOST_UNROLLED)
            _refuse(
                "a block would have no work",
                tiling.blocks > 1 and (tiling.blocks - 1) * tiling.threads >= vectors,
            )
            serial = bucket(serial)
        elif self.keeps_items or self.schedule.staging.transposed:  # Arrays have a place for each item.
            _refuse("the rows are too wide for their columns to stay on the chip", serial > MOST_UNROLLED)
            wish = self.schedule.staging.registers + self.schedule.staging.shared
            serial = wish if isinstance(serial, Sym) and wish // 2 < serial <= wish else bucket(serial)
        return Dimension(tiling, vectors, tiling.blocks, tiling.blocks, serial)

    def _count_blocks(self) -> None:
        dims, options = self.dims, self.options
        # A reduction of broadcast operands, such as all distances between points, can outgrow any grid.
        tiled = [d for d, dim in enumerate(dims) if dim.tiling.grid == Grid.TILES and d != self.swept]
        if (
            self.nest.reductions
            and not self.nest.row_ops
            and not self.has_own_loop
            and self.strided is None
            and tiled
            and self.blocks > options.most_blocks
        ):
            self.strided = tiled[-1]
        if self.strided is not None:
            others = bucket(product(dim.blocks for d, dim in enumerate(dims) if d != self.strided))
            blocks = max(options.target.sms * self.schedule.blocks_per_sm // others, 1)
            if self.keeps_items and self.peel:
                # All of a block's rows are then peeled alike, so each thread stays with its columns.
                blocks = max(blocks // self.schedule.vector, 1) * self.schedule.vector
            dims[self.strided] = replace(dims[self.strided], blocks=min(dims[self.strided].tiles, blocks))

    def _combines(self) -> list[tuple[Phase | None, Combine]]:
        """In order, each with the phase that it ends. Deferred ones come after all tiles."""
        work = self.work
        found: list[tuple[Phase | None, Combine]] = []
        for phase in (*work.phases, None):
            own = work.deferred if phase is None else [r for r in phase.reductions if r not in work.deferred]
            absent = None if phase is None or phase.is_sweep else self.swept
            alike: dict[frozenset[Axis], list[Reduced]] = {}
            for reduction in own:
                alike.setdefault(reduction.over, []).append(reduction)
            combines = [combine_for(rs, self.dims, absent, phase is None) for rs in alike.values()]
            found += [(phase, c) for c in sorted(combines, key=lambda c: c.meeting == Meeting.BARRIER)]
        if found and found[-1][0] is work.phases[-1] and self.strided is None:
            # If only stores of its results remain, no block has to wait: the last one to come makes them.
            phase, last = found[-1]
            axes = {axis for d in last.spanned for axis in self.dims[d].tiling.axes}
            if last.meeting == Meeting.BARRIER and all(axes.isdisjoint(s.axes) for s in work.final_stores):
                found[-1] = phase, replace(last, meeting=Meeting.LAST_BLOCK)
        return found

    def _ranges(self) -> list[ItemRange]:
        staging, sweep = self.schedule.staging, self.schedule.sweep
        items, done = self.dims[self.swept].serial, 0
        ranges = []
        if self.peel:
            ends = ceil_div(self.peel.runs * 4 * (sweep.vector - 1), sweep.threads * sweep.blocks)
            few = ends <= MOST_UNROLLED
            ranges.append(ItemRange("registers" if few else "global", 0, bucket(ends) if few else ends, True))
        if self.persistent or self.work.deferred or self.strided is not None:
            shared = min(staging.shared, self.room)
            most = staging.registers + shared
            if isinstance(items, int) or not most // 2 < items <= most:
                most = bucket(items)
            elif shared < staging.shared:  # The schedule left the count open.
                most = min(most, bucket(items, 3))
            if done := min(staging.registers, most):
                ranges.append(ItemRange("registers", 0, done))
            if count := min(shared, most - done):
                ranges.append(ItemRange("shared", done, count))
                done += count
            items = done if done == most else items
        if not same(items, done):
            ranges.append(ItemRange("global", done, items - done))
        return ranges

    def _check(self) -> None:
        spaces = {items.space for items in self.ranges if not items.is_edge}
        _refuse("a register tile is too large", self.register_tile > MOST_UNROLLED)
        _refuse(
            "a pipeline runs through shared memory", self.schedule.staging.depth > 1 and spaces != {"shared"}
        )
        if self.nest.row_ops:
            staging = self.schedule.staging
            is_plain = self.register_tile == 1 and self.strided is None and not staging.transposed
            _refuse(
                "a scan or a sort takes its items in order",
                not is_plain or len(self.ranges) > 1 or "shared" in spaces,
            )
        _refuse(
            "a loop of unknown length stands alone",
            self.nest.folds and (self.nest.reductions or self.nest.row_ops),
        )
        for _, combine in self.combines:
            keeps_items = combine.reductions[0] in self.keeps_items
            if combine.meeting == Meeting.LAUNCH:
                is_carried = self.strided is None or self.strided in combine.reduced
                _refuse("they reduce over different axes", not is_carried)
                _refuse(
                    "they reduce over different axes", not all(map(self.work.is_swept, combine.reductions))
                )
            elif combine.meeting in (Meeting.BARRIER, Meeting.LAST_BLOCK):
                _refuse("too many groups are split", self.teams(combine) > COUNTERS // 2)
            if self.swept not in combine.reduced:
                _refuse(
                    "they reduce over different axes",
                    not combine.reductions[0].over.isdisjoint(self.work.swept),
                )
            if keeps_items and self.peel:
                _refuse("rows of a block are peeled differently", not combine.is_local)
                _refuse("rows of a block are peeled differently", combine.meeting != Meeting.LAUNCH)
        deferred = sum(self._scratch_bytes(combine) for phase, combine in self.combines if not phase)
        target, least = self.options.target, max(self._reserved, deferred)
        _refuse("it needs more shared memory than a block can have", least > target.shared_per_block)
        if self.cooperative and least > target.shared_for(self.schedule.blocks_per_sm):
            _refuse("its blocks cannot all be resident", self.blocks > target.sms * target.blocks_with(least))
        _refuse("it needs the whole GPU at once", self.options.shared_gpu and self.cooperative)

    @property
    def blocks(self) -> Size:
        if self.gemm:
            return self.gemm.blocks(self.options.target.sms)
        return product(dim.blocks for dim in self.dims)

    @property
    def cluster(self) -> int:
        if self.gemm:
            return self.gemm.cluster
        return next((tiling.blocks for tiling in self.schedule.tilings if tiling.grid == Grid.CLUSTER), 1)

    @property
    def cooperative(self) -> bool:
        return any(combine.meeting == Meeting.BARRIER for _, combine in self.combines)

    @property
    def register_tile(self) -> int:
        """Vectors in one item."""
        return math.prod(int(dim.serial) for d, dim in enumerate(self.dims) if d != self.swept)

    def steps(self, combine: Combine) -> int:
        """The serial steps for which a thread has states of their own."""
        return math.prod(int(self.dims[d].serial) for d in combine.unrolled)

    def teams(self, combine: Combine) -> Size:
        """How many sets of blocks meet for a combine, over all tiles."""
        return product(dim.tiles for d, dim in enumerate(self.dims) if d not in combine.spanned)

    def alternates(self, combine: Combine, piece: str) -> bool:
        """A loop over tiles takes turns between two copies of this scratch, which saves a barrier."""
        return self.strided is not None and combine.meeting != Meeting.LAUNCH and piece != "cells"

    @cached_property
    def transposed(self) -> dict[Access, int]:
        """The accesses that pass through a tile in shared memory, with the dimension that they run along."""
        if not self.schedule.staging.transposed:
            return {}
        *others, last = (tiling.axes[-1:] for tiling in self.schedule.tilings)
        in_sweeps = {access for sweep in self.work.sweeps for access in (*sweep.exprs, *sweep.stores)}
        return {
            access: d
            for access in self.nest.large
            if access in in_sweeps and not access.mask and not access.operands
            if len(access.axes) == len(self.nest.axes)
            or (isinstance(access, Load) and self.work.is_swept(access))
            if last and stride(access, last[0]) > 1
            for d, fastest in enumerate(others)
            if fastest and stride(access, fastest[0]) == 1
        }

    def tile_extent(self, d: int) -> int:
        """Elements of a dimension that one block has at a time."""
        tiling: Tiling = self.dims[d].tiling
        return int(self.dims[d].serial) * tiling.threads * tiling.vector

    @property
    def persistent(self) -> list[Expr]:
        """What each item keeps between sweeps. A transposed load waits in its tile anyway."""
        return [e for e in self.work.persistent if e not in self.transposed]

    @property
    def prefetched(self) -> list[Expr]:
        """What a pipeline copies ahead for each item."""
        loads = (load for load in self.nest.large_loads if self._differs_by_tile(load))
        return list(dict.fromkeys([*self.persistent, *(e for e in loads if e not in self.transposed)]))

    @property
    def row_scalars(self) -> list[Load]:
        """What a pipeline copies ahead once for each tile."""
        if self.swept != len(self.dims) - 1 or self.register_tile > 1:
            return []
        loads = (e for sweep in self.work.sweeps for e in sweep.exprs if isinstance(e, Load))
        direct = (e for e in loads if not e.mask and not e.operands and e.dtype.itemsize >= 4)
        return list(
            dict.fromkeys(e for e in direct if self._differs_by_tile(e) and not self.work.is_swept(e))
        )

    def _differs_by_tile(self, e: Expr) -> bool:
        return self.strided is not None and not e.axes.isdisjoint(self.dims[self.strided].tiling.axes)

    def _scratch_bytes(self, combine: Combine) -> int:
        pieces = combine.scratch(self.threads, self.steps(combine)).items()
        sizes = (
            count * combine.state_bytes * (1 + self.alternates(combine, piece)) for piece, count in pieces
        )
        return sum(map(aligned16, sizes)) + 16 * (combine.meeting in (Meeting.BARRIER, Meeting.LAST_BLOCK))

    @cached_property
    def _reserved(self) -> int:
        """Bytes of shared memory that items cannot have. Deferred combines reuse all of it."""
        depth = self.schedule.staging.depth
        total = sum(self._scratch_bytes(combine) for phase, combine in self.combines if phase)
        for access in self.transposed:
            elements = math.prod(map(self.tile_extent, range(len(self.dims))))
            total += aligned16(elements * access.buffer.dtype.itemsize)
        for sweep in self.work.sweeps if self.nest.row_ops else ():
            ops = (e for e in sweep.exprs if isinstance(e, RowOp))
            total += (
                sum(aligned16(self.row_layout.cells(op) * state_bytes(op)) for op in ops)
                + 16 * self.looks_back
            )
        if depth > 1:
            total += depth * self.threads * sum(load.dtype.itemsize for load in self.row_scalars)
        return total

    @cached_property
    def room(self) -> int:
        """How many items a thread can keep in shared memory."""
        schedule, depth = self.schedule, self.schedule.staging.depth
        free = self.options.target.shared_for(schedule.blocks_per_sm) - self._reserved
        values = self.prefetched if depth > 1 else self.persistent
        item = schedule.vector * self.register_tile * sum(narrowest_dtype(e).itemsize for e in values)
        return max(free // max(self.threads * item * depth, 1), 0)
