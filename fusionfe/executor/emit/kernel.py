"""Emits a kernel: each thread finds its place, then sweeps over its items with a combine after each sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fusionfe.executor.emit.combines import States, combine, combine_sides
from fusionfe.executor.emit.items import Items
from fusionfe.executor.emit.precision import approximable
from fusionfe.executor.emit.text import Operand, Text
from fusionfe.executor.emit.tiles import stage_tiles
from fusionfe.executor.emit.values import Values
from fusionfe.executor.nest import Nest, Store
from fusionfe.executor.plan.geometry import Geometry
from fusionfe.executor.plan.plan import Infeasible
from fusionfe.executor.plan.work import is_result
from fusionfe.executor.runtime.interface import Kernel
from fusionfe.ir.expr import Expr, Field, Load, Op, walk
from fusionfe.ir.index import Axis, Div, Index, Mod, at, flatten
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import Size, same

_INT_LIMIT = 2**31 - 2**27  # Idle threads count a little past the end.


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    geometry: Geometry
    operands: tuple[Operand, ...]  # one for each of the kernel's parameters
    workspaces: tuple[Buffer, ...]


def _magnitude(index: Index) -> Size:
    """A bound on every partial sum."""
    return Index({atom: abs(c) for atom, c in index.terms.items()}, abs(index.constant)).bounds[1]


def _needs_wide_indices(geometry: Geometry) -> bool:
    nest, space = geometry.work.nest, geometry.space
    indices = [index for e in nest.exprs for index in e.indices] + [store.offset for store in nest.stores]
    indices += [atom.of for index in indices for atom in index.atoms() if isinstance(atom, Div | Mod)]
    sizes = [space.group.extent * space.element.extent, *map(_magnitude, dict.fromkeys(indices))]
    return any(size >= _INT_LIMIT for size in sizes)


def _name(nest: Nest) -> str:
    """Says what the kernel does, for profilers: its reductions, and its least ordinary ops."""
    ordinary = ("cast", "add", "sub", "mul", "div", "truediv", "where", "neg")
    counts = Counter(e.name for e in nest.exprs if isinstance(e, Op))
    ops = [name for name in counts if name not in ordinary] or [
        name for name in ordinary[::-1] if name in counts
    ]
    words = dict.fromkeys([*(reduction.kind for reduction in nest.reductions), *ops])
    return "_".join(["fused", *list(words)[:4]]) if words else "fused_copy"


class _Emitter:
    def __init__(self, geometry: Geometry, side_sums: list[Buffer]) -> None:
        self.geometry, self.plan, self.work, self.space = (
            geometry,
            geometry.plan,
            geometry.work,
            geometry.space,
        )
        self.side_sums = side_sums
        self.text = Text(_needs_wide_indices(geometry))
        self.values = Values(
            self.text,
            geometry.frame,
            approximable(self.work.nest),
            geometry.states > 1,
            geometry.has_idle_threads,
        )
        self.items = [Items(geometry, stretch) for stretch in geometry.stretches]
        self.workspaces: list[Buffer] = []
        self.sides = States(self.text, self.work.sides, per_lane=True) if self.work.sides else None

    def _is_swept(self, e: Expr) -> bool:
        return not e.axes.isdisjoint(self.space.swept)

    def emit(self) -> Launch:
        geometry, plan, work, text = self.geometry, self.plan, self.work, self.text
        stores = [store for store in work.nest.stores if store not in work.finishing_stores]
        for buffer in (*(store.buffer for store in stores), *self.side_sums):
            text.declare(buffer, written=True)
        used = walk([*(store.value for store in stores), *work.sides])
        for load in (e for e in used if isinstance(e, Load)):
            text.declare(load.buffer, written=False)

        if geometry.cluster > 1:
            text.line("cluster_arrive();")
        self._place_thread()
        with self._many_tiles() if plan.stages else self._one_tile():
            for number in range(len(work.sweeps)):
                self._sweep(number)
            self._store_groups()
        if self.sides:
            self._store_sides(self.sides)

        if text.shared_bytes > geometry.target.shared_per_block:
            raise Infeasible("it needs more shared memory than a block can have")
        name = _name(work.nest)
        source = text.source(geometry.describe(), name, f"{geometry.threads}, {plan.blocks_per_sm}")
        _, _, formats, operands = zip(*text.parameters.values())
        kernel = Kernel(
            name,
            source,
            "".join(formats),
            geometry.threads,
            text.shared_bytes,
            geometry.cluster,
            geometry.cooperative,
        )
        return Launch(kernel, geometry, operands, tuple(self.workspaces))

    def _place_thread(self) -> None:
        """Defines `t` and `part`, a thread's and its block's number within a group, and the `first` item."""
        geometry, plan, text = self.geometry, self.plan, self.text
        index, block = text.index_type, f"{text.index_type}(blockIdx.x)"
        t = f"threadIdx.x / {plan.across}" if self.space.columns else f"threadIdx.x % {plan.along}"
        text.line(f"const int t = {'threadIdx.x' if plan.across == 1 else t};")
        if same(geometry.split, 1):
            part, tile = "0", block
        elif same(geometry.teams, 1):
            part, tile = block, "0"
        elif self.space.columns and geometry.cluster == 1:
            # Blocks that start together read neighbouring stripes.
            part, tile = (text.divide(function, block, geometry.teams) for function in ("udiv", "umod"))
        else:
            part, tile = (text.divide(function, block, geometry.split) for function in ("umod", "udiv"))
        text.line(f"const {index} part = {part}, {'first_tile' if plan.stages else 'tile'} = {tile};")
        chunk = plan.along * (1 if self.work.over else int(geometry.items))
        text.line(f"const {index} first = {'t' if part == '0' else f'part * {chunk} + t'};")

    def _locate(self) -> None:
        """Defines the thread's group within `tile`, and how its row is peeled."""
        geometry, plan, text = self.geometry, self.plan, self.text
        index, name, count = text.index_type, geometry.kept.name, geometry.kept.extent
        side = f"threadIdx.x % {plan.across}" if self.space.columns else f"threadIdx.x / {plan.along}"
        group = "tile" if plan.across == 1 else f"tile * {plan.across} + int({side})"
        if geometry.has_idle_threads:
            spare = f" && t < {plan.along}" if geometry.threads > plan.along * plan.across else ""
            text.line(f"const bool active = {group} < {text.size(count)}{spare};")
            group = f"min({group}, {index}({text.size(count - 1)}))"
        if not same(count, 1):
            text.line(f"const {index} {name} = {group};")
        if geometry.peel is not None:
            vector, length = plan.vector, text.size(self.space.element.extent)
            start = self.values.index(geometry.peel.substitute({self.space.group: geometry.frame.group}))
            text.line(
                f"// Packs start at an aligned address, and stay {vector - 1} elements from both ends of the row."
            )
            text.line(f"const int head = {vector - 1} + ((1 - ({start})) & {vector - 1});")
            text.line(f"const {index} packs = udiv({index}({length} - head - {vector - 1}), {vector});")

    def _kept_values(self, items: Items) -> list[Expr]:
        """What a stretch has room for."""
        values = self.geometry.prefetched if self.plan.stages > 1 else self.work.held
        if self.plan.early and items.stretch.home == "registers":
            loads = (e for sweep in self.work.sweeps for e in sweep.exprs)
            values = [*values, *(e for e in loads if items.can_fetch(self.values, e))]
        fetched_or_held = (e for e in values if e in self.work.held or items.can_fetch(self.values, e))
        return [e for e in dict.fromkeys(fetched_or_held) if self._is_swept(e) and e not in items.packs]

    def _reserve(self) -> None:
        for items in self.items:
            if items.stretch.home != "memory":
                items.reserve(self.values, self._kept_values(items))

    def _fetch(self, home: str) -> None:
        for items in self.items:
            if items.stretch.home == home:
                items.fetch(self.values, items.missing(self.values))

    @contextmanager
    def _one_tile(self) -> Iterator[None]:
        self._locate()
        self._reserve()
        self._fetch("shared")
        if self.space.columns and self.space.transposed:
            (items,) = self.items
            items.packs = stage_tiles(self.geometry, self.values)
            items.filled.update(items.packs)
        yield

    @contextmanager
    def _many_tiles(self) -> Iterator[None]:
        """A loop in which resident blocks stride over the tiles, and copy the next ones ahead."""
        geometry, plan, text = self.geometry, self.plan, self.text
        text.line(f"const {text.index_type} stride = gridDim.x / {plan.split};")
        self._fetch_constants()
        self._reserve()
        for items in self.items if self.sides else ():
            items.sums = text.fresh("sums")
            width = items.scope(self.values).frame.width
            text.line(f"{self.sides.type} {items.sums}[{items.stretch.count}][{width}];")
        ahead = plan.stages - 1
        scalars = self._start_pipeline() if ahead else self._start_refills()
        if geometry.cluster > 1:
            text.line("cluster_wait();")
        text.line("int stage = 0, turn = 0;" if ahead else "int turn = 0;")
        loop = f"{text.index_type} tile = first_tile; tile < {text.size(geometry.tiles)}; tile += stride"
        with text.block(f"NO_UNROLL for ({loop}, turn ^= 1)"):
            if ahead:
                text.line(f"fetch(tile + {ahead} * stride, stage == 0 ? {ahead} : stage - 1);")
                text.line(f"wait_copies<{ahead}>();")
            outside, self.values = self.values, self.values.inner()
            self._locate()
            for load, place in scalars.items():
                self.values.names[load] = name = text.fresh("v")
                text.line(f"const {text.value_type(load.dtype)} {name} = {place}[0];")
            yield
            self.values = outside
            if ahead:
                text.line(f"stage = stage == {ahead} ? 0 : stage + 1;")

    def _start_pipeline(self) -> dict[Expr, str]:
        """Defines `fetch`, which copies a whole tile into a stage. Returns the places of the row's scalars."""
        geometry, stages, text = self.geometry, self.plan.stages, self.text
        scalars: dict[Expr, str] = {}
        for load in geometry.row_scalars:
            nbytes = stages * geometry.threads * load.dtype.itemsize
            name = text.shared(self.values.pack_type(load), text.fresh("held"), nbytes, " + threadIdx.x")
            scalars[load] = f"{name}[stage * {geometry.threads}]"
        with text.block(f"const auto fetch = [&]({text.index_type} tile, int stage)", "};"):
            with text.block(f"if (tile < {text.size(geometry.tiles)})"):
                self._locate()
                self._fetch("shared")
                for load in geometry.row_scalars:
                    text.line(f"copy_pack_async(&{scalars[load]}, {self.values.address(load)});")
            text.line("commit_copies();")
        text.line(f"UNROLL for (int n = 0; n < {stages - 1}; n++) fetch(first_tile + n * stride, n);")
        return scalars

    def _start_refills(self) -> dict[Expr, str]:
        """With one stage, an item's place in shared memory is filled for the next tile once it is free."""
        text = self.text
        for items in self.items:
            if items.stretch.home == "shared" and (loads := items.missing(self.values)):
                with text.block(f"const auto refill = [&]({text.index_type} tile, int i)", "};"):
                    text.line(f"if (tile >= {text.size(self.geometry.tiles)}) return;")
                    self._locate()
                    items.fetch_item(self.values, loads)
                text.line(f"UNROLL for (int i = 0; i < {items.stretch.count}; i++) refill(first_tile, i);")
                items.afterwards = "refill(tile + stride, i);"
        return {}

    def _fetch_constants(self) -> None:
        """Operands that are the same for all rows, such as weights, wait in registers."""
        if not self.plan.early or not self.sides:
            return
        exprs = dict.fromkeys(e for sweep in self.work.sweeps for e in sweep.exprs)
        constants = [e for e in exprs if self._is_swept(e) and e.axes.isdisjoint(self.space.kept)]
        loads = [[e for e in constants if items.can_fetch(self.values, e, True)] for items in self.items]
        for items, wanted in zip(self.items, loads):
            items.reserve(self.values, wanted, in_registers=True)
        with self._any_row():
            for items, wanted in zip(self.items, loads):
                items.fetch(self.values, wanted)

    @contextmanager
    def _any_row(self) -> Iterator[None]:
        """A scope outside the loop over tiles in which a thread has the items that it has in each row."""
        with self.text.block(""):
            if self.geometry.peel is not None:
                self.text.line(f"const {self.text.index_type} tile = first_tile;")
                self._locate()
            elif self.geometry.has_idle_threads:
                self.text.line("const bool active = true;")
            yield

    def _sweep(self, number: int) -> None:
        geometry, text, sweeps = self.geometry, self.text, self.work.sweeps
        sweep, is_last = sweeps[number], number == len(sweeps) - 1
        later = {e for following in sweeps[number + 1 :] for e in following.exprs}
        # The last sweep starts with what is at hand, and reads the rest backwards while L2 still has it.
        homes = ("registers", "memory", "shared") if number else ("memory", "registers", "shared")
        streams = any(items.stretch.home == "memory" for items in self.items)
        text.line()
        if number == 0 and not streams:
            self._fetch("registers")
        outermost = walk(sweep.roots, lambda e: not self._is_swept(e))
        self.values.compute(e for e in outermost if not self._is_swept(e))
        states = States(text, sweep.reductions, geometry.states > 1) if sweep.reductions else None
        if states:
            text.line(f"{states.type} {states.name}{f'[{geometry.states}]' * states.per_lane};")
        for home in homes:
            if number == 0 and home == "registers":
                self._fetch(home)
            for items in (items for items in self.items if items.stretch.home == home):
                self._visit(items, number, states, later)
        if not states:
            return
        if number == 0:
            # Loads for the rest of the kernel start now, so that the combine hides their latency.
            rest = [
                *(e for s in sweeps[1:] for e in s.roots),
                *(store.value for store in self.work.group_stores),
            ]
            loads = (e for e in walk(rest, is_result) if isinstance(e, Load) and not self._is_swept(e))
            self.values.compute(e for e in loads if not any(map(is_result, walk([e], is_result))))
            if geometry.cluster > 1 and not self.plan.stages:
                text.line("cluster_wait();")
        if workspace := combine(states, geometry, is_last):
            self.workspaces.append(workspace)
        states.name_results(self.values, [e for e in self.work.nest.exprs if isinstance(e, Field)])

    def _visit(self, items: Items, number: int, states: States | None, later: set[Expr]) -> None:
        sweep = self.work.sweeps[number]
        computed = walk(sweep.roots, lambda e: e in items.filled or e in self.values.names)
        saved = [
            e for e in computed if e in items.packs and e not in items.filled and e not in self.values.names
        ]
        with ExitStack() as stack:
            scope = stack.enter_context(
                items.each(self.values, sweep.roots, later, backwards=number % 2 == 1)
            )
            adders = (
                [stack.enter_context(states.adding(scope, states.name, sweep.reductions))] if states else []
            )
            if self.sides and sweep.sides:
                adders.append(stack.enter_context(self.sides.adding(scope, f"{items.sums}[i]", sweep.sides)))
            elements = stack.enter_context(items.saving(scope, saved))
            inputs = [value for r in (*sweep.reductions, *sweep.sides) for value in r.inputs]
            roots = [*inputs, *(e for e, _ in elements)]
            with scope.storing(sweep.stores, roots, self.plan.store_hint, self.work.nest.axes) as lane:
                for adder in adders:
                    adder.take(lane)
                for e, element in elements:
                    self.text.line(f"{element} = {lane.names[e]};")
        items.filled.update(saved)

    def _store_groups(self) -> None:
        geometry = self.geometry
        if not self.work.group_stores:
            return
        # After a last combine over the grid, the block that came last is the only one left.
        alone = self.plan.split == 1 or (geometry.on_grid and self.work.sweeps[-1].reductions)
        leader = ["t == 0", *["part == 0"] * (not alone), *["active"] * geometry.has_idle_threads]
        self.text.line()
        with (
            self.text.block(f"if ({' && '.join(leader)})"),
            self.values.inner().storing(self.work.group_stores, (), "CACHED", self.space.kept),
        ):
            pass

    def _store_sides(self, sides: States) -> None:
        """Each block, or cluster, leaves one row of partial sums for the finishing launch."""
        text = self.text
        axes = (Axis(self.geometry.teams, "first_tile"), *self.space.swept)
        offset = flatten([at(axis) for axis in axes], [axis.extent for axis in axes])
        text.line()
        if self.plan.across > 1:
            text.line("__syncthreads();")
        with self._any_row():
            for items in self.items:
                with text.block(f"UNROLL for (int i = 0; i < {items.stretch.count}; i++)"):
                    combine_sides(sides, self.geometry, f"{items.sums}[i]")
                    first_row = f"if (threadIdx.x < {self.plan.along})" if self.plan.across > 1 else None
                    with text.block(first_row), items.item(self.values) as scope:
                        totals = [Field(side.dtype, side, "value") for side in self.work.sides]
                        for total, member in zip(totals, sides.members.values()):
                            scope.names[total] = f"{items.sums}[i][{scope.k}].{member}.value"
                        stores = [
                            Store(buffer, offset, total) for buffer, total in zip(self.side_sums, totals)
                        ]
                        with scope.storing(stores, (), "CACHED", ()):
                            pass


def emit(geometry: Geometry, side_sums: list[Buffer]) -> Launch:
    """`side_sums` has a buffer for the partial sums of each of the work's sides."""
    return _Emitter(geometry, side_sums).emit()
