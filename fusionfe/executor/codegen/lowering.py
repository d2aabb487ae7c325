"""From a nest and its schedule to the kernel IR: each thread finds its place, then goes through the phases.

The result is plain and slow. Every value is evaluated in the innermost loop, lane by lane, and nothing stands
between a write to a transposing tile and its reads. The passes see to that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from fusionfe.executor.codegen.attention import AttentionLowering
from fusionfe.executor.codegen.builder import Builder, below, variable
from fusionfe.executor.codegen.frame import Meanings
from fusionfe.executor.codegen.gemms import GemmLowering
from fusionfe.executor.codegen.kernel_ir import Barrier, Commit, Define, Exit, Function, Loop, Wait
from fusionfe.executor.codegen.precision import approximable, shared_divisions
from fusionfe.executor.codegen.products import ProductLowering
from fusionfe.executor.codegen.reductions import Combiner, States
from fusionfe.executor.codegen.row_ops import take_ticket
from fusionfe.executor.codegen.staging import Slots, Transpose, can_copy, fill, fill_transposed, new_slot
from fusionfe.executor.codegen.sweeps import Items, Refill, compute, placed_store
from fusionfe.executor.codegen.thread import Thread, Tile
from fusionfe.executor.schedule.combine import Combine, Meeting
from fusionfe.executor.schedule.finish import Partials
from fusionfe.executor.schedule.geometry import Geometry, ItemRange
from fusionfe.executor.schedule.printing import describe
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.executor.schedule.work import Phase, is_result
from fusionfe.ir.expr import Expr, Field, Load, Op, Ranking, Reduced, walk
from fusionfe.ir.index import ZERO, Axis, Clamp, Div, Index, Mod, at, flatten
from fusionfe.ir.nest import Nest, Store
from fusionfe.ir.sizes import Size, ceil_div, product, same


class _Lowering:
    def __init__(self, thread: Thread, wide_indices: bool) -> None:
        self.thread, self.builder = thread, thread.builder
        self.geometry = geometry = thread.geometry
        self.work, self.staging = geometry.work, geometry.schedule.staging
        index_dtype = torch.int64 if wide_indices else torch.int32
        # What may be approximated depends on where kernels are cut, and that on the size of a batch.
        approximated = set() if geometry.options.batch_invariant else approximable(geometry.nest)
        shared = shared_divisions(geometry.nest)
        self.meanings = Meanings(self._result, approximated, shared, index_dtype, bool(thread.tile_dims))
        self.items = [Items(items) for items in geometry.ranges]
        self.known: Slots = {}  # what waits in a slot that is not an item's own
        self.combines = [(phase, States(thread, combine)) for phase, combine in geometry.combines]
        self.states = {r: states for _, states in self.combines for r in states.combine.reductions}
        self.barriers: dict[tuple[int, ...], Size] = {}
        self.awaits_cluster = any(combine.meeting == Meeting.CLUSTER for _, combine in geometry.combines)

    def _result(self, field: Field, lane: Index) -> Expr:
        assert isinstance(field.state, Reduced)
        states = self.states[field.state]
        return states.result(field, states.state(lane))

    def _allocate_states(self, phase: Phase | None) -> list[States]:
        allocated = [states for owner, states in self.combines if owner is phase]
        for states in allocated:
            states.allocate()
        return allocated

    def lower(self, partials: dict[Combine, Partials]) -> None:
        if self.awaits_cluster:
            self.builder.emit(Barrier("cluster_arrive"))
        deferred = self._allocate_states(None)
        if self.geometry.strided is None:
            tile = Tile(self.thread, self.meanings)
            self._reserve(tile)
            self._fetch(tile, "shared")
            self._phases(tile, ZERO, {})
        else:
            tile = Tile(self.thread, self.meanings, ignores_rows=True)
            self._loop_over_tiles(tile, self.geometry.strided)
        self.builder.shared_in_use = 0
        for states in deferred:
            self._leave_partials(tile, states, partials[states.combine])

    # Staging

    def _reserve(self, tile: Tile, stage: Index = ZERO) -> None:
        geometry, depth = self.geometry, self.staging.depth
        for items in (items for items in self.items if items.range.space != "global"):
            frame, shared = tile.frame(items.range), items.range.space == "shared"
            ahead = geometry.prefetched if depth > 1 else []
            if self.staging.early and not shared:
                ahead = [*ahead, *(e for sweep in self.work.sweeps for e in sweep.exprs)]
            loads = (
                e for e in ahead if not e.operands and self.work.is_swept(e) and can_copy(frame, e, shared)
            )
            values = dict.fromkeys(
                [*geometry.persistent, *(e for e in loads if e not in geometry.transposed)]
            )
            wanted = [e for e in values if e not in items.slots]
            items.reserve(tile, wanted, shared, *((stage, depth) if shared else ()))

    def _fetch(self, tile: Tile, space: str) -> None:
        for items in self.items:
            if items.range.space == space:
                slots = items.fetchable(tile)
                items.fetch(tile, slots)
                items.filled |= slots

    def _reserve_constants(self, tile: Tile) -> None:
        """Operands that are the same for all tiles, such as weights, wait in registers."""
        assert self.geometry.strided is not None
        rows = self.geometry.dims[self.geometry.strided].tiling.axes
        exprs = dict.fromkeys(e for sweep in self.work.sweeps for e in sweep.exprs)
        constants = [e for e in exprs if self.work.is_swept(e) and e.axes.isdisjoint(rows) and not e.operands]
        for items in (items for items in self.items if items.range.space != "global"):
            frame = tile.frame(items.range)
            items.reserve(tile, [e for e in constants if can_copy(frame, e, shared=False)], shared=False)
            items.filled |= items.slots

    def _fetch_for_later(self, tile: Tile) -> None:
        """Loads for the rest of the kernel start before the first combine, which hides their latency."""
        first, *later = self.work.phases
        roots = [*(e for phase in later for e in phase.roots), *(s.value for s in self.work.final_stores)]
        done, frame = set(first.exprs), tile.frame()
        loads = (e for e in walk(roots, is_result) if isinstance(e, Load) and not self.work.is_swept(e))
        ready = [e for e in loads if e not in done and e not in self.known]
        ready = [e for e in ready if not any(map(is_result, walk([e], is_result)))]
        slots: Slots = {e: new_slot(tile, frame, e, "loaded", False, ZERO, 1) for e in ready}
        fill(tile, frame, slots, self.known)
        self.known |= slots

    # The loop over tiles

    def _loop_over_tiles(self, first: Tile, strided: int) -> None:
        """Resident blocks stride over the tiles, and copy the next ones ahead."""
        builder, dim, depth = self.builder, self.geometry.dims[strided], self.staging.depth
        rounds = Axis(1 if same(dim.tiles, dim.blocks) else ceil_div(dim.tiles, dim.blocks), "round")
        stage, turn = Axis(depth, "stage"), Axis(2, "turn")
        if (
            self.work.deferred
            and self.staging.early
            and (self.geometry.keeps_items or not self.geometry.peel)
        ):
            self._reserve_constants(first)
        constants = [dict(items.slots) for items in self.items]
        self._reserve(first, at(stage))
        ahead = {items.range: items.fetchable(first) for items in self.items if items.range.space == "shared"}
        scalars: Slots = {}
        if depth > 1:
            frame = first.frame()
            scalars = {
                e: new_slot(first, frame, e, "kept", True, at(stage), depth)
                for e in self.geometry.row_scalars
            }

        def copy_ahead(round: Index) -> None:
            with self._tile(strided, round) as tile:
                builder.emit(*[Define(stage, round % depth)] if depth > 1 else [])
                for items in self.items:
                    items.fetch(tile, ahead.get(items.range, {}), commits=depth == 1)
                fill(tile, tile.frame(), scalars, {})
            if depth > 1:
                builder.emit(Commit())

        if any(ahead.values()) or scalars:
            with builder.loop(Axis(max(depth - 1, 1), "round"), Loop.UNROLLED) as round:
                copy_ahead(round)
        for items, slots in zip(self.items, constants):  # after the copies, which take longer
            items.fetch(first, slots)
            items.filled |= ahead.get(items.range, {})
        self.known |= scalars
        self._await_cluster()
        with builder.loop(rounds, Loop.SERIAL) as round, self._tile(strided, round) as tile:
            refills = {}
            if depth > 1:
                copy_ahead(round + (depth - 1))
                builder.emit(Define(stage, round % depth), Wait(ZERO + (depth - 1)))
            elif any(ahead.values()):
                number = tile.tiles[strided] + dim.blocks
                following = Tile(self.thread, self.meanings, number)
                refills = {
                    r: Refill(following, below(number, dim.tiles), slots)
                    for r, slots in ahead.items()
                    if slots
                }
            builder.emit(Define(turn, round % 2))
            self._phases(tile, at(turn), refills)

    @contextmanager
    def _tile(self, strided: int, round: Index) -> Iterator[Tile]:
        """The scope of the block's tile in a round, if it has one."""
        dim = self.geometry.dims[strided]
        number, axis = round * dim.blocks + self.thread.blocks[strided], Axis(dim.tiles, "tile")
        with self.builder.when(below(number, dim.tiles)):
            self.builder.emit(Define(axis, number))
            yield Tile(self.thread, self.meanings, variable(axis))

    def _await_cluster(self) -> None:
        """A block may write to its peers only once they have started."""
        if self.awaits_cluster:
            self.builder.emit(Barrier("cluster_wait"))
            self.awaits_cluster = False

    # The work of one tile

    def _phases(self, tile: Tile, turn: Index, refills: dict[ItemRange, Refill]) -> None:
        geometry, work = self.geometry, self.work
        self.known |= fill_transposed(tile, (e for e in geometry.transposed if isinstance(e, Load)))
        for phase in work.phases:
            allocated = self._allocate_states(phase)
            if phase.is_sweep:
                self._sweep(tile, phase, refills if phase is work.sweeps[-1] else {})
            else:
                self._reduce_once(tile, phase)
            if allocated and phase is work.phases[0]:
                self._fetch_for_later(tile)
            for states in allocated:
                if states.combine.meeting == Meeting.CLUSTER:
                    self._await_cluster()
                Combiner(states, tile, turn, self.barriers).emit()
        self._store_once(tile)

    def _sweep(self, tile: Tile, phase: Phase, refills: dict[ItemRange, Refill]) -> None:
        number = self.work.sweeps.index(phase)
        # The last sweep starts with what is at hand, and reads the rest backwards while L2 still has it.
        spaces = ["registers", "global", "shared"] if number else ["global", "registers", "shared"]
        if self.staging.depth > 1:  # Only a row's ends are in registers, and they arrive last.
            spaces = ["shared", "registers", "global"]
        if in_order := bool(self.geometry.order and phase.reductions):
            spaces = ["registers", "shared", "global"]
        if number == 0 and all(items.range.space != "global" for items in self.items):
            self._fetch(tile, "registers")
        transposes = {
            store: Transpose(tile, store) for store in phase.stores if store in self.geometry.transposed
        }
        outgoing = {store: transpose.slot for store, transpose in transposes.items()}
        for space in spaces:
            if number == 0 and space == "registers":
                self._fetch(tile, space)
            for items in (items for items in self.items if items.range.space == space):
                backwards = (
                    number % 2 == 1 and space == "global" and not (self.geometry.nest.row_ops or in_order)
                )
                items.sweep(
                    tile, phase, self.known, self.states, outgoing, backwards, refills.get(items.range)
                )
        for transpose in transposes.values():
            transpose.drain()

    @property
    def _has_outer_lanes(self) -> bool:
        """Whether there are lanes outside the sweeps."""
        return self.geometry.swept != len(self.geometry.dims) - 1

    def _reduce_once(self, tile: Tile, phase: Phase) -> None:
        """Reductions whose inputs are the same all along the swept dimension."""
        for states in dict.fromkeys(self.states[reduction] for reduction in phase.reductions):
            first = [self.thread.threads[self.geometry.swept] * -1] if states.combine.first_only else []
            with self.builder.when(*tile.active, *first):
                reductions = dict.fromkeys(states.combine.reductions, states)
                compute(tile, tile.frame(), self.known, [], reductions, self._has_outer_lanes)

    def _store_once(self, tile: Tile) -> None:
        frame = tile.frame()
        alone = [d for _, c in self.geometry.combines if c.meeting == Meeting.LAST_BLOCK for d in c.spanned]
        if stores := [placed_store(tile, frame, store, alone) for store in self.work.final_stores]:
            # Conditions that all have in common also spare the other threads the arithmetic.
            firsts = (index * -1 for index in (*self.thread.threads, *tile.tiles))
            common = [condition for condition in firsts if all(condition in store.mask for store in stores)]
            stores = [replace(s, mask=tuple(c for c in s.mask if c not in common)) for s in stores]
            with self.builder.when(*tile.active, *common):
                compute(tile, frame, self.known, stores, {}, self._has_outer_lanes)

    def _leave_partials(self, tile: Tile, states: States, partials: Partials) -> None:
        """Each block leaves its results of a deferred combine for the second launch."""
        geometry, thread, combine = self.geometry, self.thread, states.combine
        Combiner(states, tile, ZERO, self.barriers).emit()
        block = flatten(
            [thread.blocks[d] for d in combine.spanned], [geometry.dims[d].blocks for d in combine.spanned]
        )
        first = [thread.threads[d] * -1 for d in combine.reduced if thread.threads[d].terms]
        once = tuple(at(thread.steps[d]) * -1 for d in thread.tile_dims if d in combine.reduced)

        def store(items: ItemRange | None) -> None:
            frame = tile.frame(items)
            offset = partials.offset(block, frame.index)
            fields = [Field(reduction.dtype, reduction, "value") for reduction in combine.reductions]
            results = [states.result(field, states.state_in(frame)) for field in fields]
            stores = [
                Store(buffer, offset, result, once) for buffer, result in zip(partials.buffers, results)
            ]
            compute(tile, frame, {}, stores, {}, has_lanes=len(geometry.dims) - 1 not in combine.reduced)

        with self.builder.when(*first):
            if geometry.swept in combine.reduced:
                with self.builder.when(*tile.active):
                    store(None)
                return
            for items in geometry.ranges:
                with self.builder.loop(Axis(items.count, "i"), Loop.UNROLLED) as item, tile.item(items, item):
                    store(items)


def _magnitude(index: Index) -> Size:
    """A bound on every partial sum."""
    return Index({atom: abs(c) for atom, c in index.terms.items()}, abs(index.constant)).bounds[1]


def _needs_wide_indices(geometry: Geometry) -> bool:
    nest = geometry.nest
    indices = [index for e in (*nest.exprs, *(store.address for store in nest.stores)) for index in e.indices]
    indices += [atom.of for index in indices for atom in index.atoms() if isinstance(atom, Div | Mod | Clamp)]
    sizes = [product(axis.extent for axis in nest.axes), *map(_magnitude, dict.fromkeys(indices))]
    return any(size >= geometry.options.int_limit for size in sizes)


def _name(nests: Sequence[Nest]) -> str:
    """Says what the kernel does, for profilers: its reductions, and its least ordinary ops."""
    ordinary = ("neg", "where", "truediv", "div", "mul", "sub", "add", "cast")
    used = [e.name for nest in nests for e in nest.exprs if isinstance(e, Op)]
    ops = [name for name in used if name not in ordinary] or [name for name in ordinary if name in used]
    kinds = ["sort" if isinstance(e.how, Ranking) else "scan" for nest in nests for e in nest.row_ops]
    kinds += ["gemm" for nest in nests if nest.gemms]
    kinds += ["segments" for nest in nests if nest.folds]
    kinds += ["scatter" for nest in nests for store in nest.stores if store.operands]
    words = dict.fromkeys(
        [*kinds, *(reduction.kind for nest in nests for reduction in nest.reductions), *ops]
    )
    return "_".join(["fused", *list(words)[:4]]) if words else "fused_copy"


def _starts_early(geometry: Geometry) -> bool:
    """Other large kernels would gain little, and they have the better use for restricted pointers."""
    is_short = geometry.has_own_loop or geometry.nest.nbytes < geometry.options.launch_bytes
    return is_short and geometry.cluster == 1 and not geometry.cooperative and not geometry.gemm


def lower(geometries: Sequence[Geometry], partials: dict[Combine, Partials]) -> Function:
    """Several geometries are a horizontal fusion: their blocks are alike, and each gets a range of them."""
    first, is_fusion = geometries[0], len(geometries) > 1
    if is_fusion and any(
        g.cluster > 1 or g.cooperative or g.work.deferred or g.looks_back for g in geometries
    ):
        raise Infeasible("clusters, grid barriers and second launches need the whole grid")
    wide_indices, builder = any(map(_needs_wide_indices, geometries)), Builder()
    thread, block = Axis(first.threads, "thread"), Axis(sum(g.blocks for g in geometries), "block")
    is_dependent = first.options.dependent_launches and all(map(_starts_early, geometries))
    start: Size = 0
    for geometry in geometries:
        with builder.when(*[below(variable(block), start + geometry.blocks)] if is_fusion else []):
            if geometry.gemm:
                GemmLowering(geometry, builder, thread, variable(block), wide_indices).lower(partials)
            elif geometry.has_own_loop:
                kind = ProductLowering if geometry.product else AttentionLowering
                kind(geometry, builder, thread, variable(block) - start, wide_indices).lower(is_dependent)
            else:
                builder.emit(*[Barrier("launch_next"), Barrier("await_earlier")] * is_dependent)
                number = take_ticket(geometry, builder) if geometry.looks_back else variable(block) - start
                _Lowering(Thread(geometry, builder, thread, number), wide_indices).lower(partials)
            builder.emit(*[Exit()] if is_fusion else [])
        start = start + geometry.blocks
    if builder.shared_bytes > first.options.target.shared_per_block:
        raise Infeasible("it needs more shared memory than a block can have")
    comment = describe(first)
    if is_fusion:
        comment = f"{len(geometries)} unrelated parts, each on blocks of its own. The first: {comment}"
    return Function(
        _name([geometry.nest for geometry in geometries]),
        comment,
        thread,
        block,
        tuple(builder.body),
        wide_indices,
        builder.shared_bytes,
        min(geometry.schedule.blocks_per_sm for geometry in geometries),
        first.cluster,
        first.cooperative,
        tuple(
            (store.buffer, g.schedule.store_hint)
            for g in geometries
            for store in g.work.swept_stores
            if g.schedule.store_hint != "CACHED"
        ),
        builder.zeroed,
        batch_invariant=first.options.batch_invariant,
        is_dependent=is_dependent,
    )
