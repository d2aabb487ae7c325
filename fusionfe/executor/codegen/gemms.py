"""Lowers large products: a thread that copies their operands, and two warpgroups that multiply and finish.

The sums are rounded, as a library's result is, and change hands so that each thread has vectors of them. From
there on the epilogue is code like any other nest's, and goes through the same passes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from fusionfe.executor.codegen.builder import Builder, below, element, variable
from fusionfe.executor.codegen.frame import Frame, Meanings
from fusionfe.executor.codegen.kernel_ir import (
    Accumulate,
    Array,
    Collective,
    Define,
    Exit,
    Loop,
    Prefetch,
    Result,
    StateType,
    TensorMap,
)
from fusionfe.executor.codegen.precision import approximable, shared_divisions
from fusionfe.executor.schedule.combine import Combine
from fusionfe.executor.schedule.finish import Partials
from fusionfe.executor.schedule.gemms import (
    BATCH,
    COLUMNS,
    LANES_IN_A_ROW,
    ROWS,
    ROWS_AT_ONCE,
    SLAB,
    VECTOR,
    WARPGROUP,
    Factor,
)
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.schedule import WARP
from fusionfe.ir.expr import Expr, Field, Load, Mask, Op, Position
from fusionfe.ir.index import ZERO, Axis, Index, Loaded, at, flatten
from fusionfe.ir.nest import Store
from fusionfe.ir.sizes import Size, ceil_div, exact_quotient, product, same

F32 = torch.float32
# A block starts with 168 registers a thread, which is all of an SM's.
_COPYING_REGISTERS, _MULTIPLYING_REGISTERS = 40, 232
_LINE_BYTES = 128


class _Tile(NamedTuple):
    turn: Index  # how many the block has had before
    batch: Index
    row: Index  # in tiles
    column: Index


class _Place(NamedTuple):
    """Along a dimension. Past the edge the position repeats the last one, and the mask fails."""

    position: Index
    mask: Mask


class GemmLowering:
    def __init__(self, geometry: Geometry, builder: Builder, thread: Axis, block: Index, wide: bool) -> None:
        assert geometry.gemm
        self.geometry, self.layout, self.nest = geometry, geometry.gemm, geometry.nest
        self.builder, self.thread, self.block = builder, variable(thread), block
        self.index_dtype = torch.int64 if wide else torch.int32
        self.meanings = Meanings(
            _no_result, approximable(self.nest), shared_divisions(self.nest), self.index_dtype, False
        )
        self.is_bf16 = int(self.nest.gemms[0].dtype == torch.bfloat16)
        self.arena = element(builder.shared("arena", torch.int32, self.layout.shared_bytes // 4))
        self.lane = self._define("lane", WARP, self.thread % WARP)
        self.role = self._computed("role", 3, "warp_uniform", self.thread // WARPGROUP)
        # Of the warpgroup's first slab of rows in a tile, and of the warp among those that share it.
        self.first_slab = ZERO if self.layout.in_turns else (self.role - 1) * self.layout.slabs
        self.warp = self.thread // WARP % 4 + (ZERO if self.layout.in_turns else (self.role - 1) * 4)

    def lower(self, partials: dict[Combine, Partials]) -> None:
        builder = self.builder
        self._call("start")
        with builder.when(below(self.role, 1)):
            builder.emit(Collective("shrink_registers", "gemm.cuh", (_COPYING_REGISTERS,), (), False))
            with builder.when(below(self.thread, 1)), self._tiles(in_turns=False) as tile:
                self._copy(tile)
            self._call("end", with_arena=False)
            builder.emit(Exit())
        builder.emit(Collective("grow_registers", "gemm.cuh", (_MULTIPLYING_REGISTERS,), (), False))
        with self._tiles(self.layout.in_turns) as tile:
            self._prefetch(tile)
            self._finish(tile, self._multiply(tile), partials)
        self._call("end", with_arena=False)

    def _call(
        self,
        name: str,
        *operands: Load | Index | TensorMap,
        constants: Sequence[int] = (),
        with_arena: bool = True,
        is_alone: bool = False,
    ) -> None:
        layout = self.layout
        shape = layout.height, layout.total_width, layout.stages, layout.cluster, int(layout.in_turns)
        function = f"Pipeline<{', '.join(map(str, shape))}>::{name}"
        operands = (*[self.arena] * with_arena, *operands)
        self.builder.emit(
            Collective(function, "gemm.cuh", tuple(constants), operands, False, is_alone=is_alone)
        )

    def _define(self, name: str, extent: Size, index: Index, clamped: bool = False) -> Index:
        axis = Axis(extent, name)
        self.builder.emit(*[] if same(extent, 1) else [Define(axis, index, clamped)])
        return at(axis)

    def _computed(self, name: str, extent: Size, function: str, *operands: Index) -> Index:
        """An index that a function of gemm.cuh gives."""
        if same(extent, 1):
            return ZERO
        value = Op(torch.int32, function, tuple(Position(torch.int32, index) for index in operands))
        self.builder.evaluate([value], {})
        return self._define(name, extent, at(Loaded(value, extent)))

    @contextmanager
    def _tiles(self, in_turns: bool) -> Iterator[_Tile]:
        """The loop over the block's tiles, or over those of one warpgroup."""
        layout, (batches, rows, columns) = self.layout, self.layout.tiles
        count, clusters, teams = product(layout.tiles), self.geometry.blocks // layout.cluster, 1 + in_turns
        with self.builder.loop(Axis(ceil_div(count, clusters * teams), "round"), Loop.SERIAL) as round:
            turn = round * teams + (self.role - 1 if in_turns else ZERO)
            number = turn * clusters + self.block // layout.cluster
            with self.builder.when(below(number, count)):
                number = self._define("tile", count, number)
                batch = self._define("batch", batches, number // (rows * columns))
                order = (
                    number % (rows * columns),
                    ZERO + rows,
                    ZERO + columns,
                    ZERO + self.geometry.schedule.band,
                )
                row = self._computed("tile_row", rows, "band_row", *order)
                column = self._computed("tile_column", columns, "band_column", *order)
                yield _Tile(turn, batch, row * layout.cluster + self.block % layout.cluster, column)

    def _copy(self, tile: _Tile) -> None:
        """The blocks of a cluster have the same columns, so each copies a part of those for all."""
        layout, rank = self.layout, self.block % self.layout.cluster
        with self.builder.loop(Axis(layout.steps, "k"), Loop.SERIAL) as k:
            step = tile.turn * layout.steps + k
            self._call("acquire", step, is_alone=True)

            def fetch(factor: Factor, map: TensorMap, slab: int, first: Index, peers: int) -> None:
                place = (first, k * SLAB) if factor.is_across else (k * SLAB, first)
                batch = ZERO if same(factor.sizes[-1], 1) else tile.batch
                self._call("fetch", step, ZERO + slab, map, *place, batch, constants=[peers], is_alone=True)

            map = _tensor_map(layout.left, layout.height)
            for row in range(0, layout.height, map.rows):
                fetch(layout.left, map, row // SLAB, tile.row * layout.height + row, 1)
            share = layout.total_width // layout.cluster
            for number, right in enumerate(layout.rights):
                map = _tensor_map(right, min(layout.width, share))
                for column in range(0, layout.width, map.rows):
                    place = number * layout.width + column
                    with self.builder.when(rank - place // share, below(rank, place // share + 1)):
                        first = tile.column * layout.width + column
                        fetch(right, map, (layout.height + place) // SLAB, first, layout.cluster)

    # Where a thread is

    def _place(self, dim: int, name: str, index: Index, width: int = 1) -> _Place:
        """`index` counts vectors of `width`."""
        extent, layout = self.geometry.space.axes[dim].extent, self.layout
        is_ragged = (
            exact_quotient(extent, layout.height * layout.cluster if dim == ROWS else layout.width) is None
        )
        position = self._define(name, extent // width, index, is_ragged) * width
        return _Place(position, (below(index, extent // width),) if is_ragged else ())

    def _row(self, tile: _Tile, slab: Index, within: Index) -> _Place:
        """One of the warp's 16 in a slab."""
        first = tile.row * self.layout.height + (self.first_slab + slab) * SLAB + self.thread // WARP % 4 * 16
        return self._place(ROWS, "row", first + within)

    def _column(self, tile: _Tile, vector: Index, width: int) -> _Place:
        return self._place(COLUMNS, "column", tile.column * (self.layout.width // width) + vector, width)

    @contextmanager
    def _lanes(self, tile: _Tile, row: Index, column: Index, width: int) -> Iterator[Frame]:
        with self.builder.loop(lane := Axis(width, "k"), Loop.LANES if width > 1 else Loop.UNROLLED):
            yield Frame(self.meanings, self.geometry.space, [tile.batch, row, column + at(lane)], lane)

    def _prefetch(self, tile: _Tile) -> None:
        """L2 gets the epilogue's large operands while the products run. A lane asks for a line at a time."""
        for load in (e for e in self.nest.large_loads if not e.mask and not e.operands):
            line = max(min(_LINE_BYTES // load.dtype.itemsize, self.layout.width // 2) // VECTOR, 1)
            with (
                self.builder.loop(Axis(self.layout.slabs, "slab"), Loop.UNROLLED) as slab,
                self.builder.loop(Axis(self.layout.width // (2 * VECTOR * line), "i"), Loop.UNROLLED) as i,
            ):
                row = self._row(tile, slab, self.lane % 16)
                column = self._column(tile, (i * 2 + self.lane // 16) * line, VECTOR)
                positions = [tile.batch, row.position, column.position]
                placed = Frame(self.meanings, self.geometry.space, positions, Axis(1))[load]
                assert isinstance(placed, Load)
                self.builder.emit(Prefetch(placed))

    def _multiply(self, tile: _Tile) -> Array:
        """Gives the rounded results, two to a word."""
        layout, builder = self.layout, self.builder
        sums = builder.registers("sums", F32, layout.slabs * layout.total_width // 2)
        kinds = self.is_bf16, int(layout.left.is_across), int(layout.rights[0].is_across)
        self._call(
            "multiply", element(sums), tile.turn, ZERO + layout.steps, self.first_slab, constants=kinds
        )
        for number, gemm in enumerate(self.nest.gemms):
            if gemm.bias:
                self._add(tile, gemm.bias, sums, number * layout.width // 2)
        pairs = builder.registers("pairs", torch.int32, sums.length // 2)
        self._call("round_sums", element(pairs), element(sums), constants=[self.is_bf16], with_arena=False)
        return pairs

    def _add(self, tile: _Tile, bias: Expr, sums: Array, first: int) -> None:
        """Before the rounding, and so in the layout that `wgmma` gives."""
        layout, builder = self.layout, self.builder
        with builder.loop(Axis(layout.width // 8, "j"), Loop.TILE) as j:
            column = self._column(tile, j * 4 + self.lane % 4, 2)
            with (
                builder.loop(Axis(layout.slabs, "slab"), Loop.TILE) as slab,
                builder.loop(Axis(2, "i"), Loop.TILE) as i,
            ):
                row = self._row(tile, slab, i * 8 + self.lane // 4)
                with self._lanes(tile, row.position, column.position, 2) as frame:
                    own = slab * (layout.total_width // 2) + j * 4 + i * 2 + at(frame.lane) + first
                    total = Op(F32, "add", (element(sums, own), Op(F32, "cast", (frame[bias],))))
                    builder.evaluate([total], {})
                    builder.emit(Store(sums, own, total))

    def _finish(self, tile: _Tile, pairs: Array, partials: dict[Combine, Partials]) -> None:
        """Chunk by chunk. A reduction's states last while their columns, or their rows, stay the same."""
        layout, builder = self.layout, self.builder
        down = [combine for _, combine in self.geometry.combines if ROWS in combine.reduced]
        along = [combine for _, combine in self.geometry.combines if ROWS not in combine.reduced]
        with builder.loop(Axis(layout.width // SLAB, "chunk"), Loop.SERIAL) as chunk:
            column = self._column(tile, chunk * LANES_IN_A_ROW + self.lane % LANES_IN_A_ROW, VECTOR)
            states = {combine: self._states(combine) for combine in down}
            with builder.loop(Axis(layout.slabs, "slab"), Loop.SERIAL) as slab:
                states |= {combine: self._states(combine) for combine in along}
                results = []
                for number, gemm in enumerate(self.nest.gemms):
                    results.append(builder.registers("results", gemm.dtype, 4 * VECTOR, width=VECTOR))
                    which = slab * (layout.total_width // SLAB) + chunk + number * layout.width // SLAB
                    self._call("exchange", element(results[-1]), element(pairs), which)
                with self._rows(tile, slab) as (i, row):
                    self._epilogue(tile, i, row, column, results, states)
                for combine in along:
                    self._merge(combine, states[combine])
                    with self._rows(tile, slab) as (i, row):
                        self._leave(tile, chunk, row, None, element(states[combine], i), combine, partials)
            for combine in down:
                self._merge(combine, states[combine])
                kept = None if combine.by_rows else column
                self._leave(tile, chunk, None, kept, element(states[combine]), combine, partials)

    @contextmanager
    def _rows(self, tile: _Tile, slab: Index) -> Iterator[tuple[Index, _Place]]:
        with self.builder.loop(Axis(16 // ROWS_AT_ONCE, "i"), Loop.UNROLLED) as i:
            yield i, self._row(tile, slab, i * ROWS_AT_ONCE + self.lane // LANES_IN_A_ROW)

    def _epilogue(
        self,
        tile: _Tile,
        i: Index,
        row: _Place,
        column: _Place,
        results: list[Array],
        states: dict[Combine, Array],
    ) -> None:
        builder, inside = self.builder, (*row.mask, *column.mask)
        with self._lanes(tile, row.position, column.position, VECTOR) as frame:
            lane = at(frame.lane)
            for gemm, array in zip(self.nest.gemms, results):
                frame.give(gemm, element(array, i * VECTOR + lane))
            stores = []
            for store in (s for s in self.nest.stores if s not in self.geometry.work.finishing_stores):
                once = tuple(at(axis) * -1 for axis in self.nest.axes if axis not in store.axes)
                placed = frame.store(store, once)
                stores.append(replace(placed, mask=(*placed.mask, *inside)))
            sums = []
            for combine, array in states.items():
                state = element(array, i if combine.unrolled else lane if combine.lanes > 1 else ZERO)
                for member, reduction in enumerate(combine.reductions):
                    sums.append(Accumulate(state, member, tuple(frame.place(reduction.inputs))))
            inputs = (x for add in sums for x in add.inputs if isinstance(x, Expr))
            builder.evaluate(itertools.chain(inputs, *(store.roots for store in stores)), {})
            builder.emit(*stores)
            with builder.when(*inside):
                builder.emit(*sums)

    # Reductions

    def _states(self, combine: Combine) -> Array:
        type = StateType(tuple((r.kind, r.dtype) for r in combine.reductions), combine.state_bytes)
        count = 16 // ROWS_AT_ONCE if combine.unrolled else combine.lanes
        return self.builder.registers("state", torch.int32, count, states=type)

    def _merge(self, combine: Combine, states: Array) -> None:
        first = 1 if combine.by_rows else LANES_IN_A_ROW
        constants = first, first * combine.reduction_threads, states.length
        self.builder.emit(Collective("merge_each", "gemm.cuh", constants, (element(states),), False))

    def _leave(
        self,
        tile: _Tile,
        chunk: Index,
        row: _Place | None,
        column: _Place | None,
        states: Load,
        combine: Combine,
        partials: dict[Combine, Partials],
    ) -> None:
        """Of the lanes that have merged, the first stores their partial result at the places it keeps."""
        layout, builder, own = self.layout, self.builder, partials[combine]
        parts = {
            BATCH: tile.batch,
            ROWS: tile.row * layout.warps + self.warp,
            COLUMNS: tile.column * (layout.width // SLAB) + chunk,
        }
        part = flatten([parts[d] for d in combine.reduced], [layout.parts(d) for d in combine.reduced])
        others = self.lane % combine.reduction_threads if combine.by_rows else self.lane // LANES_IN_A_ROW
        row, column = (place or _Place(ZERO, ()) for place in (row, column))
        with (
            builder.when(below(others, 1), *row.mask, *column.mask),
            self._lanes(tile, row.position, column.position, combine.lanes) as frame,
        ):
            state = element(states.buffer, states.offset + at(frame.lane))
            for member, buffer in enumerate(own.buffers):
                builder.evaluate([value := Result(buffer.dtype, state, f"m{member}.value")], {})
                builder.emit(Store(buffer, own.offset(part, frame.index), value))


def _tensor_map(factor: Factor, rows: int) -> TensorMap:
    """For boxes of so many rows or columns of a tile. A box that lies across the contraction has only 64."""
    return TensorMap(
        factor.buffer, factor.start, factor.sizes, factor.strides, SLAB if factor.is_across else rows
    )


def _no_result(field: Field, lane: Index) -> Expr:
    raise AssertionError("a second launch finishes all reductions of an epilogue")
