"""How values wait on the chip: each has a *slot* in an array, which is filled and later read.

Rows that persist between sweeps, batches of loads, tiles that are copied ahead and transposed accesses differ
only in the array's memory space, its layout, and the loop in which it is filled.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch

from fusionfe.executor.codegen.builder import below, element
from fusionfe.executor.codegen.frame import Frame
from fusionfe.executor.codegen.kernel_ir import Array, Copy, Define, Loop
from fusionfe.executor.codegen.precision import unrounded
from fusionfe.executor.codegen.thread import Tile
from fusionfe.executor.schedule.space import Form
from fusionfe.executor.schedule.work import narrowest_dtype
from fusionfe.ir.expr import Expr, Load
from fusionfe.ir.index import ZERO, Axis, Index, at, flatten, unflatten
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Access, Store
from fusionfe.ir.sizes import product
from fusionfe.records.dtypes import is_narrow

Slots = dict[Expr, Load]
"""For a value of the nest: the element that holds it, in terms of the thread's variables."""


def new_slot(
    tile: Tile,
    frame: Frame,
    e: Expr,
    name: str,
    shared: bool,
    place: Index,
    count: int,
    persists: bool = False,
) -> Load:
    """Allocates `count` places for a value, each for a whole register tile, and gives that at `place`."""
    thread, builder = tile.thread, tile.builder
    dims, width = tile.varying_dims(frame[e].axes), frame.width_of(e)
    steps = int(product(tile.geometry.dims[d].serial for d in dims))
    place, count = place * steps + thread.flat_steps(dims), count * steps
    lane = at(frame.lane) if width > 1 else ZERO
    dtype = narrowest_dtype(e)
    if shared:  # Neighbouring threads have neighbouring vectors.
        threads = tile.geometry.threads
        array = builder.shared(name, dtype, count * threads * width, width=width)
        return element(array, (place * threads + thread.number) * width + lane)
    # A batch of gathered elements is used at once, so packing it would be wasted.
    is_packed = persists or can_copy(frame, e, shared=False)
    stays_packed = persists and dtype.itemsize < 4
    array = builder.registers(name, dtype, count * width, width=width * is_packed, stays_packed=stays_packed)
    return element(array, place * width + lane)


def can_copy(frame: Frame, e: Expr, shared: bool) -> bool:
    """Whether a value can go to its slot as it lies in memory: for shared memory, by an asynchronous copy."""
    if not isinstance(e, Load):
        return False
    form = frame.form(e)
    if not shared:
        return form != Form.SCATTERED
    return form in (Form.ALIGNED, Form.SCALAR) and not e.mask and frame.width_of(e) * e.dtype.itemsize >= 4


def is_shared(slot: Load) -> bool:
    return isinstance(slot.buffer, Array) and slot.buffer.start is not None


def sources_of(frame: Frame, slots: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    return dict(zip(frame.place(slots), slots.values()))


def saving(frame: Frame, e: Expr, slot: Load) -> Store:
    """The store that puts a computed value in its slot."""
    is_packed = isinstance(slot.buffer, Array) and slot.buffer.width
    return Store(slot.buffer, slot.offset, unrounded(frame[e]) if is_packed else frame[e])


def fill(tile: Tile, frame: Frame, slots: Mapping[Expr, Load], known: Mapping[Expr, Load]) -> None:
    """Loads into their slots, for one item. `known` values may serve as their indices."""
    builder, sources = tile.builder, sources_of(frame, known)
    copies: dict[tuple[tuple[int, ...], bool], list[Copy]] = {}
    gathered: Slots = {}
    for e, slot in slots.items():
        if can_copy(frame, e, is_shared(slot)):
            load = frame[e]
            assert isinstance(load, Load)
            key = tile.varying_dims(load.axes), frame.width_of(e) > 1
            copies.setdefault(key, []).append(Copy(slot, load, asynchronous=is_shared(slot)))
        else:
            gathered[e] = slot
    for (dims, has_lanes), alike in copies.items():
        with tile.register_tile(dims), tile.lanes(frame) if has_lanes else nullcontext():
            builder.evaluate((index for copy in alike for index in copy.source.operands), sources)
            builder.emit(*alike)
    if gathered:
        copied = {e: slot for e, slot in slots.items() if e not in gathered and not is_shared(slot)}
        stores = [saving(frame, e, slot) for e, slot in gathered.items()]
        with tile.register_tile(), tile.lanes(frame):
            builder.evaluate((store.value for store in stores), sources | sources_of(frame, copied))
            builder.emit(*stores)


class Transpose:
    """A block's whole tile of one access, in shared memory.

    The sweeps read or write its rows, in vectors. Threads move its columns from or to global memory, in
    *runs* along the dimension in which the access is contiguous.
    """

    def __init__(self, tile: Tile, access: Access) -> None:
        self.tile, self.address = tile, access.address if isinstance(access, Store) else access
        geometry, thread, dtype = tile.geometry, tile.thread, self.address.dtype
        self.along, last = geometry.transposed[access], len(geometry.dims) - 1
        self.order = [*(d for d in range(last) if d != self.along), self.along, last]
        self.extents = [geometry.tile_extent(d) for d in range(last + 1)]
        dim = geometry.dims[self.along]
        together = self.extents[self.along] if dim.tiling.grid.is_tiled or dim.blocks == 1 else dim.threads
        widest = math.gcd(VECTOR_BYTES // dtype.itemsize, together)
        self.run = geometry.space.aligned_vector(widest, access, self.along)
        self.array = tile.builder.shared("tile", dtype, math.prod(self.extents), width=1, exchanged=True)
        local = [thread.step(d) * dim.threads + thread.threads[d] for d, dim in enumerate(geometry.dims)]
        local[last] = local[last] * thread.lane.extent + at(thread.lane)
        self.slot = self._element(local)

    def _element(self, local: list[Index]) -> Load:
        """Rows are rotated by their run's number, so that a column's runs lie in different banks."""
        *outer, last = self.order
        width = self.tile.geometry.schedule.vector
        row = flatten([local[d] for d in outer], [self.extents[d] for d in outer])
        vector = (local[last] // width + local[self.along] // self.run) % (self.extents[last] // width)
        return element(self.array, row * self.extents[last] + vector * width + local[last] % width)

    @property
    def _steps(self) -> int:
        return -(-math.prod(self.extents) // (self.run * self.tile.geometry.threads))

    @contextmanager
    def _runs(self) -> Iterator[tuple[Index, Frame, Load]]:
        """The scope of each of a thread's runs: its number, its frame, and its elements in the tile."""
        tile, builder, geometry = self.tile, self.tile.builder, self.tile.geometry
        lane, widths = (
            Axis(self.run, "k"),
            [self.run if d == self.along else 1 for d in range(len(self.extents))],
        )
        order = [*self.order[:-2], self.order[-1], self.along]
        counts = [self.extents[d] // widths[d] for d in order]
        number = Axis(math.prod(counts), "p")
        with builder.loop(Axis(self._steps, "n"), Loop.UNROLLED) as step:
            position = step * geometry.threads + tile.thread.number
            with builder.when(below(position, number.extent)):
                builder.emit(Define(number, position))
                digits = dict(zip(order, unflatten(at(number), counts)))
                local = [digits[d] * width for d, width in enumerate(widths)]
                places = [self._global(d, index) // widths[d] for d, index in enumerate(local)]
                axes = [Axis(flat.extent // width, "c") for flat, width in zip(geometry.space.axes, widths)]
                with builder.when(*(below(place, axis.extent) for place, axis in zip(places, axes))):
                    builder.emit(*map(Define, axes, places))
                    positions = [Index({axis: width}) for axis, width in zip(axes, widths)]
                    positions[self.along] += at(lane)
                    local[self.along] += at(lane)
                    yield step, Frame(tile.meanings, geometry.space, positions, lane), self._element(local)

    def _global(self, d: int, local: Index) -> Index:
        """An element of the block's tile, as one of the whole dimension."""
        dim = self.tile.geometry.dims[d]
        if dim.tiling.grid.is_tiled or dim.blocks == 1:
            return self.tile.tiles[d] * self.extents[d] + local
        span = dim.threads * dim.tiling.vector
        return (local // span * dim.blocks + self.tile.tiles[d]) * span + local % span

    def fetch(self) -> Array:
        """Starts all of a thread's loads, into registers."""
        array = self.tile.builder.registers(
            "loaded", self.array.dtype, self._steps * self.run, width=self.run
        )
        with self._runs() as (step, frame, _), self.tile.lanes(frame):
            load = frame[self.address]
            assert isinstance(load, Load)
            self.tile.builder.emit(Copy(element(array, step * self.run + at(frame.lane)), load))
        return array

    def put(self, fetched: Array) -> None:
        with self._runs() as (step, frame, slot), self.tile.lanes(frame):
            self._move(element(fetched, step * self.run + at(frame.lane)), slot)

    def drain(self) -> None:
        """Makes the store."""
        with self._runs() as (_, frame, slot), self.tile.lanes(frame):
            target = frame[self.address]
            assert isinstance(target, Load)
            self._move(slot, target)

    def _move(self, source: Load, target: Load) -> None:
        if is_narrow(source.dtype) and source.dtype.itemsize == 1:  # As bits, it needs no conversion.
            source = Load(torch.uint8, source.buffer, source.offset, source.mask)
        self.tile.builder.evaluate([source], {})
        self.tile.builder.emit(Store(target.buffer, target.offset, source))


def fill_transposed(tile: Tile, loads: Iterable[Load]) -> Slots:
    slots: Slots = {}
    for load in loads:
        transpose = Transpose(tile, load)
        transpose.put(transpose.fetch())
        slots[load] = transpose.slot
    return slots
