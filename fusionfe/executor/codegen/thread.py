"""Where a thread works: a variable for each factor of the schedule, and the loops and guards around them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property

from fusionfe.executor.codegen.builder import Builder, below, variable
from fusionfe.executor.codegen.frame import Frame, Meanings
from fusionfe.executor.codegen.kernel_ir import Define, Loop
from fusionfe.executor.schedule.geometry import Geometry, ItemRange
from fusionfe.executor.schedule.schedule import Grid
from fusionfe.executor.schedule.space import Peeling
from fusionfe.ir.expr import Mask
from fusionfe.ir.index import ZERO, Axis, Div, Index, Mod, at, flatten
from fusionfe.ir.sizes import Size, exact_quotient, product, same


def digits(number: Index, extents: list[Size]) -> list[Index]:
    """Row-major, for a number that is in range. Unlike `unflatten`, this asks nothing of symbolic extents."""
    found = []
    for place, extent in enumerate(extents):
        lower, higher = product(extents[place + 1 :]), product(extents[:place])
        digit = number if same(lower, 1) else at(Div(number, lower))
        found.append(ZERO if same(extent, 1) else digit if same(higher, 1) else at(Mod(digit, extent)))
    return found


class Thread:
    """Making one defines the variables that all tiles share. Lists have an entry for each dimension."""

    def __init__(self, geometry: Geometry, builder: Builder, thread: Axis, block: Index) -> None:
        self.geometry, self.builder, self.number = geometry, builder, variable(thread)
        dims, used = geometry.dims, geometry.schedule.threads
        self.is_working = [below(self.number, used)] if used < geometry.threads else []
        """Fails in the threads that only fill up the last warp. They repeat the place of another."""
        inside = at(Mod(self.number, used)) if self.is_working else self.number
        self.threads = self._defined("thread", inside, [dim.threads for dim in dims])
        # A cluster's blocks are neighbours. Otherwise blocks that start together read neighbouring memory.
        order = sorted(range(len(dims)), key=lambda d: dims[d].tiling.grid == Grid.CLUSTER)
        blocks = dict(zip(order, self._defined("block", block, [dims[d].blocks for d in order], order)))
        self.blocks = [blocks[d] for d in range(len(dims))]
        self.lane = Axis(geometry.schedule.vector, "k")
        self.item = Axis(max((items.first + items.count for items in geometry.ranges), key=_rough), "item")
        self.steps = [
            self.item if d == geometry.swept else Axis(dim.serial, "r") for d, dim in enumerate(dims)
        ]
        """The variables of the serial factors."""

    def _defined(
        self, stem: str, number: Index, extents: list[Size], dims: list[int] | None = None
    ) -> list[Index]:
        parts = zip(dims or range(len(extents)), extents, digits(number, extents))
        return [self.builder.define(f"{stem}{d}", extent, digit) for d, extent, digit in parts]

    def step(self, d: int) -> Index:
        return variable(self.item) if d == self.geometry.swept else at(self.steps[d])

    @property
    def tile_dims(self) -> list[int]:
        """Those that make the register tile."""
        dims, swept = self.geometry.dims, self.geometry.swept
        return [d for d, dim in enumerate(dims) if d != swept and not same(dim.serial, 1)]

    def flat_steps(self, dims: Collection[int]) -> Index:
        return flatten([self.step(d) for d in dims], [self.geometry.dims[d].serial for d in dims])

    def position(self, d: int, tile: Index, step: Index, thread: Index) -> Index:
        """In vectors. `tile` is the block's number where blocks cover the dimension together."""
        dim, run = self.geometry.dims[d], self.geometry.run if d == self.geometry.swept else 1
        if run > 1:  # A tile has one run for each thread.
            blocks = 1 if dim.tiling.grid.is_tiled else dim.blocks
            return ((step // run * blocks + tile) * dim.threads + thread) * run + step % run
        if dim.tiling.grid.is_tiled:
            return (tile * dim.serial + step) * dim.threads + thread
        return (step * dim.blocks + tile) * dim.threads + thread


def _rough(size: Size) -> int:
    return size if isinstance(size, int) else 1 << 62


class Tile:
    """A thread's place in one tile of the strided dimension, or in its block's only tile.

    With `ignores_rows`, the thread has the items that it has in every tile, whether or not this one is whole.
    Making one defines its variables.
    """

    def __init__(
        self, thread: Thread, meanings: Meanings, number: Index | None = None, ignores_rows: bool = False
    ) -> None:
        self.thread, self.meanings = thread, meanings
        self.geometry, self.builder = geometry, builder = thread.geometry, thread.builder
        self.tiles = [
            number if number is not None and d == geometry.strided else block
            for d, block in enumerate(thread.blocks)
        ]
        last = len(geometry.dims) - 1
        names = ("j" if d == geometry.swept else "column" if d == last else "row" for d in range(last + 1))
        self._axes = [Axis(dim.vectors, name) for dim, name in zip(geometry.dims, names)]
        self._defines: dict[int, Define] = {}
        self._inside: dict[int, Index] = {}  # the conditions of the dimensions that may have idle threads
        for d, dim in enumerate(geometry.dims):
            if d == geometry.swept:
                continue
            position = thread.position(d, self.tiles[d], thread.step(d), thread.threads[d])
            covered = dim.serial * dim.threads
            is_tiled = dim.tiling.grid.is_tiled
            is_whole = (
                exact_quotient(dim.vectors, covered) if is_tiled else same(covered * dim.blocks, dim.vectors)
            )
            self._defines[d] = Define(self._axes[d], position, clamped=not is_whole)
            if not is_whole and not (ignores_rows and d == geometry.strided):
                self._inside[d] = below(position, dim.vectors)
        self.active = [*thread.is_working, *(c for d, c in self._inside.items() if d not in thread.tile_dims)]
        """Fails in a thread that has nothing to do in this tile, but to take part in combines."""
        builder.emit(
            *(self._defines[d] for d in self._defines if d not in thread.tile_dims and self._moves(d))
        )
        self._peeled = _PeeledRuns(self) if geometry.peel else None

    def _moves(self, d: int) -> bool:
        return not same(self._axes[d].extent, 1)

    @property
    def outer_positions(self) -> list[Index]:
        """Along all dimensions but the last."""
        return [at(axis) for axis in self._axes[:-1]]

    @property
    def idle_mask(self) -> Mask:
        return (*self.thread.is_working, *self._inside.values())

    @cached_property
    def _frame(self) -> Frame:
        lane = self.thread.lane
        positions = [*self.outer_positions, at(self._axes[-1]) * lane.extent + at(lane)]
        return Frame(self.meanings, self.geometry.space, positions, lane, self.idle_mask)

    def frame(self, items: ItemRange | None = None) -> Frame:
        return self._peeled.frames[bool(items and items.is_edge)] if self._peeled else self._frame

    @contextmanager
    def item(self, items: ItemRange, number: Index, exists: Mask = ()) -> Iterator[Frame]:
        """The scope of a range's item, entered only if the thread has it."""
        thread, builder, swept = self.thread, self.builder, self.geometry.swept
        dim, item = self.geometry.dims[swept], number + items.first
        axis = self._peeled.counters[items.is_edge] if self._peeled else self._axes[swept]
        position = thread.position(swept, self.tiles[swept], item, thread.threads[swept])
        if items.is_edge:  # There are few, so the first blocks have them all.
            blocks = 1 if dim.tiling.grid.is_tiled else dim.blocks
            position = (item * blocks + self.tiles[swept]) * dim.threads + thread.threads[swept]
        limit, certain = self._peeled.limits(items) if self._peeled else (ZERO + axis.extent, axis.extent)
        inside: tuple[Index, ...] = (below(position, limit),)
        if isinstance(certain, int) and not items.is_edge and isinstance(dim.blocks, int):
            # All threads have the first items. In an unrolled loop, saying so leaves them without a test.
            if dim.tiling.grid.is_tiled:
                certain -= (dim.blocks - 1) * int(dim.serial) * dim.threads
            count = certain // (dim.threads * (1 if dim.tiling.grid.is_tiled else dim.blocks))
            count -= count % self.geometry.run
            if same(items.first + items.count, count) or (count > items.first and items.space != "global"):
                is_all = isinstance(items.count, int) and count >= items.first + items.count
                inside = (
                    ()
                    if is_all and (items.space != "global" or not exists)
                    else (below(item, count), *inside)
                )
        with builder.when(*exists, *self.active, *([inside] if inside else [])):
            builder.emit(Define(thread.item, item), Define(axis, position))
            with self._peeled.entered(items) if self._peeled else nullcontext():
                yield self.frame(items)

    @contextmanager
    def register_tile(self, dims: Collection[int] | None = None) -> Iterator[None]:
        """Loops over the given dimensions of the register tile, or all."""
        with ExitStack() as stack:
            for d in self.thread.tile_dims if dims is None else dims:
                stack.enter_context(self.builder.loop(self.thread.steps[d], Loop.TILE))
                self.builder.emit(*[self._defines[d]] if self._moves(d) else [])
                stack.enter_context(self.builder.when(*[self._inside[d]] if d in self._inside else []))
            yield

    def varying_dims(self, axes: Collection[Axis]) -> tuple[int, ...]:
        """Those of the register tile along which a value with these variables differs."""
        return tuple(
            d for d in self.thread.tile_dims if self._axes[d] in axes or self.thread.steps[d] in axes
        )

    @contextmanager
    def lanes(self, frame: Frame) -> Iterator[None]:
        with self.builder.loop(frame.lane, Loop.LANES, frame.peeling) if frame.width > 1 else nullcontext():
            yield


class _PeeledRuns:
    """A run has a `head` of single elements, then aligned vectors, then a tail. Both ends are edge items."""

    def __init__(self, tile: Tile) -> None:
        assert tile.geometry.peel
        self.builder, self.peel, lane = tile.builder, tile.geometry.peel, tile.thread.lane
        peel, self.width = self.peel, int(lane.extent)
        self.is_single = same(peel.runs, 1)
        self.end = 2 * (self.width - 1)  # the most elements at either end
        self.counters = [Axis(peel.runs * peel.vectors, "j"), Axis(peel.runs * 2 * self.end, "j")]
        self.run, self.head, self.count = (
            Axis(peel.runs, "run"),
            Axis(self.end + 1, "head"),
            Axis(peel.vectors + 1, "n"),
        )
        self.vector = self.counters[0] if self.is_single else Axis(peel.vectors, "j")
        self.element = Axis(peel.length, "e")

        outer = [*tile.outer_positions, at(self.run)]
        self.start = peel.start.substitute(dict(zip(peel.space.axes, outer)))
        position = at(self.head) + variable(self.vector) * self.width
        peeling = Peeling(self.start, position)
        self.frames = [
            Frame(tile.meanings, peel.space, [*outer, position + at(lane)], lane, tile.idle_mask, peeling),
            Frame(tile.meanings, peel.space, [*outer, at(self.element)], Axis(1, "k"), tile.idle_mask),
        ]
        self.runs_differ = self.run in (self.start % self.width).atoms()
        if not self.runs_differ:
            self._define_head()

    def _define_head(self) -> None:
        """Vectors are aligned, and stay a vector less one from both ends of the run."""
        width = self.width
        head = (self.start % width * -1 + (width + 1)) % width + (width - 1)
        count = at(Div(at(self.head) * -1 + (self.peel.length - (width - 1)), width))
        self.builder.emit(Define(self.head, head), Define(self.count, count))

    def limits(self, items: ItemRange) -> tuple[Index, Size]:
        """Of the positions of a range's items: the end, and how many there are at least."""
        extent = self.counters[items.is_edge].extent
        if self.is_single and not items.is_edge:
            return at(self.count), extent - 1  # A long head leaves one fewer.
        return ZERO + extent, extent

    @contextmanager
    def entered(self, items: ItemRange) -> Iterator[None]:
        builder, peel = self.builder, self.peel
        counter = variable(self.counters[items.is_edge])
        run, place = digits(counter, [peel.runs, 2 * self.end if items.is_edge else peel.vectors])
        if not self.is_single:
            builder.emit(Define(self.run, run))
        if self.runs_differ:
            self._define_head()
        if items.is_edge:
            element = place + place // self.end * (peel.length - 2 * self.end)
            tail = at(self.head) + at(self.count) * self.width
            with builder.when((below(element, at(self.head)), element - tail)):
                builder.emit(Define(self.element, element))
                yield
        elif self.is_single:
            yield
        else:
            with builder.when(below(place, at(self.count))):
                builder.emit(Define(self.vector, place))
                yield
