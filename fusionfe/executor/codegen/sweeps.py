"""Lowers the loops over a thread's items, and the stores and accumulations inside them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from fusionfe.executor.codegen.builder import below, variable
from fusionfe.executor.codegen.folds import fold_all
from fusionfe.executor.codegen.frame import Frame
from fusionfe.executor.codegen.kernel_ir import Commit, Loop, Wait
from fusionfe.executor.codegen.reductions import States
from fusionfe.executor.codegen.row_ops import RowStage
from fusionfe.executor.codegen.staging import Slots, can_copy, fill, is_shared, new_slot, saving, sources_of
from fusionfe.executor.codegen.thread import Tile
from fusionfe.executor.schedule.geometry import MOST_UNROLLED, ItemRange
from fusionfe.executor.schedule.work import Phase, is_result
from fusionfe.ir.expr import Expr, Load, Mask, Op, Reduced, RowOp, walk
from fusionfe.ir.index import ZERO, Axis, Index, at
from fusionfe.ir.nest import TAP, Store
from fusionfe.ir.sizes import ceil_div, same


def placed_store(tile: Tile, frame: Frame, store: Store, alone: Sequence[int] = ()) -> Store:
    """One that lacks some axes is made where those are zero. Along `alone`, one block is left."""
    thread, geometry = tile.thread, tile.geometry
    once: list[Index] = []
    lacking: list[Axis] = []
    for d, dim in enumerate(geometry.dims):
        if not store.axes.isdisjoint(dim.tiling.axes):
            lacking += [axis for axis in dim.tiling.axes if axis not in store.axes]
            continue
        once += [thread.threads[d], ZERO if d in alone else tile.tiles[d]]
        if d != geometry.swept:
            once += [thread.step(d), at(frame.lane) if d == len(geometry.dims) - 1 else ZERO]
    placed = frame.store(store, tuple(at(axis) * -1 for axis in lacking))
    return replace(placed, mask=(*placed.mask, *(index * -1 for index in once if index.terms)))


def _tap_by_tap(roots: Sequence[Expr]) -> list[Expr]:
    """A tile's taps, each for all its pixels before the next, so that few operands are live at once."""
    ranks: dict[Expr, int] = {}
    for e in walk(roots):
        if isinstance(e, Op) and e.name == TAP:
            ranks[e] = ranks.get(e.inputs[2], -1) + 1
    return sorted(ranks, key=ranks.__getitem__)


def compute(
    tile: Tile,
    frame: Frame,
    known: Mapping[Expr, Expr],
    stores: Sequence[Store],
    reductions: Mapping[Reduced, States],
    has_lanes: bool = True,
) -> None:
    """For each element of the register tile and each lane: the placed stores, and the reductions' inputs."""
    builder = tile.builder
    additions = [a for reduction, states in reductions.items() for a in states.accumulate(reduction, frame)]
    roots = [*(e for reduction in reductions for e in frame.place(reduction.inputs))]
    roots += [root for store in stores for root in store.roots]
    with tile.register_tile():
        sources = sources_of(frame, known)
        if tile.geometry.nest.folds:
            sources |= fold_all(tile, frame, roots, sources, has_lanes)
        for reduction, states in reductions.items():
            builder.emit(*states.share_counts(reduction, frame))
        with tile.lanes(frame) if has_lanes else nullcontext():
            if tile.geometry.nest.taps:
                roots = [*_tap_by_tap(roots), *roots]
            builder.evaluate(roots, sources)
            builder.emit(*additions, *stores)


@dataclass
class Items:
    """A range of a thread's items, with the slots that they have from one sweep to the next."""

    range: ItemRange
    slots: Slots = field(default_factory=dict)
    filled: Slots = field(default_factory=dict)
    in_flight: int = 0  # batches of asynchronous copies that nothing has waited for

    def reserve(
        self, tile: Tile, values: Sequence[Expr], shared: bool, stage: Index = ZERO, depth: int = 1
    ) -> None:
        count, frame = int(self.range.count), tile.frame(self.range)
        place = stage * count + variable(tile.thread.item) - self.range.first
        for e in values:
            self.slots[e] = new_slot(tile, frame, e, "kept", shared, place, depth * count, persists=True)

    def fetchable(self, tile: Tile) -> Slots:
        """The empty slots whose values need no computing."""
        frame = tile.frame(self.range)
        empty = ((e, slot) for e, slot in self.slots.items() if e not in self.filled and not e.operands)
        return {e: slot for e, slot in empty if can_copy(frame, e, is_shared(slot))}

    def fetch(self, tile: Tile, slots: Slots, commits: bool = True) -> None:
        """Starts these loads for all items."""
        if not slots:
            return
        count = int(self.range.count)
        commits = commits and any(map(is_shared, slots.values()))
        # Copies arrive in batches, so that work on the first overlaps with the flight of the others.
        batch = self._batch(tile) if commits else count
        is_long = commits and count > 2 * MOST_UNROLLED
        with self._batches(tile, batch, Loop.SERIAL if is_long else Loop.UNROLLED) as number:
            with self._each(tile, number, batch) as (frame, _):
                fill(tile, frame, slots, {})
            if commits:
                tile.builder.emit(Commit())
                self.in_flight = -(-count // batch)

    def _batch(self, tile: Tile) -> int:
        count, batch = self.range.count, tile.geometry.schedule.batch
        return min(batch, count) if isinstance(count, int) and not tile.geometry.nest.row_ops else batch

    @contextmanager
    def _batches(self, tile: Tile, batch: int, kind: Loop, backwards: bool = False) -> Iterator[Index]:
        count = ceil_div(self.range.count, batch)
        with nullcontext(ZERO) if same(count, 1) else tile.builder.loop(Axis(count, "n"), kind) as number:
            yield number * -1 + (count - 1) if backwards else number

    @contextmanager
    def _each(
        self, tile: Tile, number: Index, batch: int, axis: Axis | None = None
    ) -> Iterator[tuple[Frame, Index]]:
        """The scope of each item of a batch."""
        with tile.builder.loop(axis or Axis(batch, "i"), Loop.UNROLLED) as within:
            item = number * batch + within
            with tile.item(self.range, item, self._exists(item, batch)) as frame:
                yield frame, item

    def _exists(self, item: Index, batch: int) -> Mask:
        count = self.range.count
        return () if isinstance(count, int) and count % batch == 0 else (below(item, count),)

    def sweep(
        self,
        tile: Tile,
        phase: Phase,
        known: Slots,
        states: Mapping[Reduced, States],
        outgoing: Mapping[Store, Load],
        backwards: bool,
        refill: Refill | None,
    ) -> None:
        """Large loads are done in batches ahead of their items. `outgoing` stores go to a slot instead."""
        geometry, builder, frame = tile.geometry, tile.builder, tile.frame(self.range)
        known = known | self.filled
        exprs = walk(phase.roots, lambda e: e in known or is_result(e) or not geometry.work.is_swept(e))
        fresh = [e for e in exprs if e not in known and geometry.work.is_swept(e)]
        loads = [e for e in fresh if e in geometry.nest.large and e not in geometry.work.late]
        if geometry.nest.is_unrolled and not geometry.nest.row_ops:
            # A tile has loads enough, and they must stay where they can be joined.
            loads = []
        row_ops = [RowStage(tile, e, self._batch(tile)) for e in fresh if isinstance(e, RowOp)]
        saved = {e: self.slots[e] for e in fresh if e in self.slots}
        for old, new in geometry.work.successors.items():
            saved |= {new: self.slots[old]} if old in self.slots and new in fresh else {}

        count, batch = self.range.count, self._batch(tile)
        # Arrays of registers need constant indices.
        unrolled = bool(geometry.keeps_items) or not all(map(is_shared, self.slots.values()))
        unrolled |= self.range.space == "registers"
        unrolled |= isinstance(count, int) and count <= (
            batch if loads or geometry.nest.is_unrolled else MOST_UNROLLED
        )
        if unrolled and not loads and not (self.in_flight or row_ops or refill):
            batch = int(count)
        within = Axis(batch, "i")
        with self._batches(tile, batch, Loop.UNROLLED if unrolled else Loop.SERIAL, backwards) as number:
            batched: Slots = {
                e: new_slot(tile, frame, e, "loaded", False, variable(within), batch) for e in loads
            }
            if batched:
                with self._each(tile, number, batch, within):
                    fill(tile, frame, batched, known)
            if self.in_flight:
                builder.emit(Wait(number * -1 + (self.in_flight - 1)))
            at_hand: dict[Expr, Expr] = {**known, **batched}
            for stage in row_ops:
                stage.allocate()
                with self._each(tile, number, batch, within):
                    stage.take(frame, variable(within), at_hand)
                stage.run(number)
                at_hand |= stage.results(frame, variable(within))
            with builder.loop(within, Loop.UNROLLED):
                item = number * batch + variable(within)
                with tile.item(self.range, item, self._exists(item, batch)):
                    stores = [
                        saving(frame, s.value, outgoing[s]) if s in outgoing else placed_store(tile, frame, s)
                        for s in phase.stores
                    ]
                    stores += [saving(frame, e, slot) for e, slot in saved.items()]
                    compute(tile, frame, at_hand, stores, {r: states[r] for r in phase.reductions})
                if refill:
                    refill.item(self.range, item, self._exists(item, batch))
            if refill:  # In the same batches as `fetch`, for which the next tile's first sweep waits.
                builder.emit(Commit())
        self.in_flight = 0
        self.filled |= saved


@dataclass(frozen=True)
class Refill:
    """Once the last sweep is done with an item, its slots are filled for the next tile, if there is one."""

    tile: Tile
    exists: Index
    slots: Slots

    def item(self, items: ItemRange, number: Index, exists: Mask) -> None:
        with self.tile.item(items, number, (self.exists, *exists)) as frame:
            fill(self.tile, frame, self.slots, {})
