"""Emits a kernel: each thread finds its place, then sweeps over its items with a combine after each sweep."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from fusionfe.executor.emit.combines import States, combine, combine_sides
from fusionfe.executor.emit.items import Items
from fusionfe.executor.emit.prefetch import many_tiles, one_tile
from fusionfe.executor.emit.text import Operand, Text
from fusionfe.executor.emit.thread import Thread, needs_wide_indices
from fusionfe.executor.nest import Nest, Store
from fusionfe.executor.plan.geometry import Geometry
from fusionfe.executor.plan.plan import Infeasible
from fusionfe.executor.plan.work import is_result
from fusionfe.executor.runtime.interface import MOST_PARAMETER_BYTES, Kernel
from fusionfe.ir.expr import Field, Load, Op, walk
from fusionfe.ir.index import Axis, at, flatten
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import Size, same


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    geometries: tuple[Geometry, ...]  # Each gets its own range of the blocks.
    operands: tuple[Operand, ...]  # one for each of the kernel's parameters
    description: str

    @property
    def blocks(self) -> Size:
        return sum(geometry.blocks for geometry in self.geometries)


def _name(nests: Sequence[Nest]) -> str:
    """Says what the kernel does, for profilers: its reductions, and its least ordinary ops."""
    ordinary = ("neg", "where", "truediv", "div", "mul", "sub", "add", "cast")
    used = [e.name for nest in nests for e in nest.exprs if isinstance(e, Op)]
    ops = [name for name in used if name not in ordinary] or [name for name in ordinary if name in used]
    words = dict.fromkeys([*(reduction.kind for nest in nests for reduction in nest.reductions), *ops])
    return "_".join(["fused", *list(words)[:4]]) if words else "fused_copy"


class _Emitter(Thread):
    def __init__(self, geometry: Geometry, text: Text, side_sums: Sequence[Buffer]) -> None:
        super().__init__(geometry, text)
        self.side_sums = side_sums
        self.sides = States(self.text, self.work.sides, per_lane=True) if self.work.sides else None

    def emit(self, block: str) -> None:
        """`block` is code for the block's number among those of this nest."""
        geometry, plan, work, text = self.geometry, self.plan, self.work, self.text
        stores = [store for store in work.nest.stores if store not in work.finishing_stores]
        for buffer in (*(store.buffer for store in stores), *self.side_sums):
            text.declare(buffer, written=True)
        used = walk([*(store.value for store in stores), *work.sides])
        for load in (e for e in used if isinstance(e, Load)):
            text.declare(load.buffer, written=False)

        if geometry.cluster > 1:
            text.line("cluster_arrive();")
        self.place(block)
        with many_tiles(self, self.sides) if plan.stages else one_tile(self):
            for number in range(len(work.sweeps)):
                self._sweep(number)
            self._store_groups()
        if self.sides:
            self._store_sides(self.sides)

    def _sweep(self, number: int) -> None:
        geometry, text, sweeps = self.geometry, self.text, self.work.sweeps
        sweep, is_last = sweeps[number], number == len(sweeps) - 1
        # The last sweep starts with what is at hand, and reads the rest backwards while L2 still has it.
        homes = ["registers", "memory", "shared"] if number else ["memory", "registers", "shared"]
        if self.plan.stages > 1:  # Only a row's ends are in registers, and they arrive last.
            homes = ["shared", "registers"]
        streams = any(items.stretch.home == "memory" for items in self.items)
        text.line()
        if number == 0 and not streams:
            self.fetch("registers")
        outermost = walk(sweep.roots, lambda e: not self.is_swept(e))
        self.values.compute(e for e in outermost if not self.is_swept(e))
        states = States(text, sweep.reductions, geometry.states > 1) if sweep.reductions else None
        if states:
            text.line(f"{states.type} {states.name}{f'[{geometry.states}]' * states.per_lane};")
        for home in homes:
            if number == 0 and home == "registers":
                self.fetch(home)
            for items in (items for items in self.items if items.stretch.home == home):
                self._visit(items, number, states)
        if not states:
            return
        if number == 0:
            # Loads for the rest of the kernel start now, so that the combine hides their latency.
            rest = [
                *(e for s in sweeps[1:] for e in s.roots),
                *(store.value for store in self.work.group_stores),
            ]
            loads = (e for e in walk(rest, is_result) if isinstance(e, Load) and not self.is_swept(e))
            self.values.compute(e for e in loads if not any(map(is_result, walk([e], is_result))))
            if geometry.cluster > 1 and not self.plan.stages:
                text.line("cluster_wait();")
        combine(states, geometry, is_last)
        states.name_results(self.values, [e for e in self.work.nest.exprs if isinstance(e, Field)])

    def _visit(self, items: Items, number: int, states: States | None) -> None:
        sweep = self.work.sweeps[number]
        computed = walk(sweep.roots, lambda e: e in items.filled or e in self.values.names)
        saved = [
            e for e in computed if e in items.packs and e not in items.filled and e not in self.values.names
        ]
        with ExitStack() as stack:
            scope = stack.enter_context(items.each(self.values, number))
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
        with self.any_row():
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


def emit(geometries: Sequence[Geometry], side_sums: Sequence[Buffer] = ()) -> Launch:
    """Several geometries must be of a bundle, and have equal blocks.

    `side_sums` has a buffer for the partial sums of each of a lone nest's sides.
    """
    first, is_bundle = geometries[0], len(geometries) > 1
    if is_bundle and any(geometry.cluster > 1 or geometry.plan.stages for geometry in geometries):
        raise Infeasible("clusters, and blocks that stride over tiles, need the whole grid")
    text = Text(any(map(needs_wide_indices, geometries)))
    block, shared_bytes = f"{text.index_type}(blockIdx.x)", 0
    start: Size = 0
    for geometry in geometries:
        end = start + geometry.blocks
        with text.block(f"if ({block} < {text.size(end)})" if is_bundle else None):
            _Emitter(geometry, text, side_sums).emit(
                block if same(start, 0) else f"({block} - {text.size(start)})"
            )
            if is_bundle:
                text.line("return;")
        start, shared_bytes, text.shared_bytes = end, max(shared_bytes, text.shared_bytes), 0
    if shared_bytes > first.target.shared_per_block:
        raise Infeasible("it needs more shared memory than a block can have")

    name = _name([geometry.work.nest for geometry in geometries])
    description = first.describe()
    if is_bundle:
        description = (
            f"{len(geometries)} unrelated parts, each on blocks of its own. The first: {description}"
        )
    bounds = f"{first.threads}, {min(geometry.plan.blocks_per_sm for geometry in geometries)}"
    source = text.source(description, name, bounds)
    _, _, formats, operands = zip(*text.parameters.values())
    parameters = "".join(formats)
    if struct.calcsize(parameters) > MOST_PARAMETER_BYTES:
        raise Infeasible("it has more parameters than a launch can pass")
    kernel = Kernel(name, source, parameters, first.threads, shared_bytes, first.cluster, first.cooperative)
    return Launch(kernel, tuple(geometries), operands, description)
