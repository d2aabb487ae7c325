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
    Copy,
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
from fusionfe.executor.schedule.space import Form
from fusionfe.ir.expr import Expr, Field, Gemm, Load, Mask, Op, Position, literal, walk
from fusionfe.ir.index import ZERO, Axis, Index, Loaded, at, flatten
from fusionfe.ir.nest import Store
from fusionfe.ir.sizes import Size, ceil_div, exact_quotient, product, same

F32 = torch.float32
# A block starts with 168 registers a thread, which is all of an SM's.
_COPYING_REGISTERS, _MULTIPLYING_REGISTERS = 40, 232
_LINE_BYTES = 128
_PIECE = 16 // ROWS_AT_ONCE * VECTOR  # a thread's elements of 16 rows of a chunk
_QUEUE_REGISTERS = 64  # that the 128 sums leave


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
        self.lane = self.builder.define("lane", WARP, self.thread % WARP)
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
            queues = self._queues(tile)
            self._finish(tile, self._multiply(tile), queues, partials)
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

    def _computed(self, name: str, extent: Size, function: str, *operands: Index) -> Index:
        """An index that a function of gemm.cuh gives."""
        if same(extent, 1):
            return ZERO
        value = Op(torch.int32, function, tuple(Position(torch.int32, index) for index in operands))
        self.builder.evaluate([value], {})
        return self.builder.define(name, extent, at(Loaded(value, extent)))

    @contextmanager
    def _tiles(self, in_turns: bool) -> Iterator[_Tile]:
        """The loop over the block's tiles, or over those of one warpgroup."""
        layout, (batches, rows, columns) = self.layout, self.layout.tiles
        count, clusters, teams = product(layout.tiles), self.geometry.blocks // layout.cluster, 1 + in_turns
        with self.builder.loop(Axis(ceil_div(count, clusters * teams), "round"), Loop.SERIAL) as round:
            turn = round * teams + (self.role - 1 if in_turns else ZERO)
            number = turn * clusters + self.block // layout.cluster
            with self.builder.when(below(number, count)):
                number = self.builder.define("tile", count, number)
                batch = self.builder.define("batch", batches, number // (rows * columns))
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
        position = self.builder.define(name, extent // width, index, is_ragged) * width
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

    def _vector_column(self, tile: _Tile, chunk: Index) -> _Place:
        return self._column(tile, chunk * LANES_IN_A_ROW + self.lane % LANES_IN_A_ROW, VECTOR)

    # The epilogue's operands. It has so few warps that it would wait for each load in full.

    def _queues(self, tile: _Tile) -> dict[Load, Array]:
        """Registers with each operand's first pieces, which arrive while the products run.

        A *piece* is a slab of a chunk. The epilogue always finds its present one at the front.
        """
        space, pieces = self.geometry.space, self.layout.pieces
        roots = (root for store in self.nest.stores for root in store.roots)
        used = (e for e in walk(roots, lambda e: isinstance(e, Gemm)) if isinstance(e, Load))
        rows, loads, words = space.axes[ROWS], [], 0
        for load in (e for e in used if not e.mask and not e.operands):
            own = _PIECE * load.dtype.itemsize // 4
            is_large = rows in space.flat(load.offset).atoms() and space.form(load, VECTOR) == Form.ALIGNED
            if is_large and words + own <= _QUEUE_REGISTERS:
                loads.append(load)
                words += own
        depth = min(pieces, _QUEUE_REGISTERS // max(words, 1))
        queues = {e: self.builder.registers("queue", e.dtype, depth * _PIECE, width=VECTOR) for e in loads}
        with self.builder.loop(Axis(depth, "piece"), Loop.UNROLLED) as piece:
            if queues:
                self._enqueue(tile, queues, piece, piece)
        self._prefetch(tile, [e for e in self.nest.large_loads if e not in queues or depth < pieces])
        return queues

    def _enqueue(self, tile: _Tile, queues: dict[Load, Array], piece: Index, slot: Index) -> None:
        column = self._vector_column(tile, piece // self.layout.slabs)
        with (
            self._rows(tile, piece % self.layout.slabs) as (i, row),
            self._lanes(tile, row.position, column.position, VECTOR) as frame,
        ):
            for load, queue in queues.items():
                placed = frame[load]
                assert isinstance(placed, Load)
                self.builder.emit(Copy(element(queue, slot * _PIECE + i * VECTOR + at(frame.lane)), placed))

    def _advance(self, tile: _Tile, queues: dict[Load, Array], piece: Index) -> None:
        """Drops that piece from the front, and asks for another at the back."""
        builder, pieces = self.builder, self.layout.pieces
        depth = next(iter(queues.values())).length // _PIECE
        if depth > 1:
            with (
                builder.loop(Axis((depth - 1) * _PIECE // VECTOR, "i"), Loop.UNROLLED) as i,
                builder.loop(Axis(VECTOR, "k"), Loop.LANES) as k,
            ):
                place = i * VECTOR + k
                builder.emit(*(Copy(element(q, place), element(q, place + _PIECE)) for q in queues.values()))
        if depth < pieces:
            with builder.when(below(piece + depth, pieces)):
                self._enqueue(
                    tile, queues, self.builder.define("piece", pieces, piece + depth), ZERO + (depth - 1)
                )

    def _prefetch(self, tile: _Tile, loads: list[Load]) -> None:
        """L2 gets them while the products run. A lane asks for a line at a time."""
        for load in (e for e in loads if not e.mask and not e.operands):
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
        for number, gemm in enumerate(self.nest.gemms):
            self._start_from(tile, gemm.bias or literal(0, F32), sums, number * layout.width // 2)
        self._call(
            "multiply", element(sums), tile.turn, ZERO + layout.steps, self.first_slab, constants=kinds
        )
        pairs = builder.registers("pairs", torch.int32, sums.length // 2)
        self._call("round_sums", element(pairs), element(sums), constants=[self.is_bf16], with_arena=False)
        return pairs

    def _start_from(self, tile: _Tile, bias: Expr, sums: Array, first: int) -> None:
        """In the layout that `wgmma` gives. The loads' wait hides behind the other warpgroup's turn."""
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
                    builder.evaluate([value := Op(F32, "cast", (frame[bias],))], {})
                    builder.emit(Store(sums, own, value))

    def _finish(
        self, tile: _Tile, pairs: Array, queues: dict[Load, Array], partials: dict[Combine, Partials]
    ) -> None:
        """Chunk by chunk. A reduction's states last while their columns, or their rows, stay the same."""
        layout, builder = self.layout, self.builder
        down = [combine for _, combine in self.geometry.combines if ROWS in combine.reduced]
        along = [combine for _, combine in self.geometry.combines if ROWS not in combine.reduced]
        with builder.loop(Axis(layout.width // SLAB, "chunk"), Loop.SERIAL) as chunk:
            column = self._vector_column(tile, chunk)
            states = {combine: self._states(combine) for combine in down}
            with builder.loop(Axis(layout.slabs, "slab"), Loop.SERIAL) as slab:
                states |= {combine: self._states(combine) for combine in along}
                held: dict[Expr, Array] = dict(queues.items())
                for number, gemm in enumerate(self.nest.gemms):
                    held[gemm] = builder.registers("results", gemm.dtype, _PIECE, width=VECTOR)
                    which = slab * (layout.total_width // SLAB) + chunk + number * layout.width // SLAB
                    self._call("exchange", element(held[gemm]), element(pairs), which)
                with self._rows(tile, slab) as (i, row):
                    self._epilogue(tile, i, row, column, held, states)
                if queues:
                    self._advance(tile, queues, chunk * layout.slabs + slab)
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
        held: dict[Expr, Array],
        states: dict[Combine, Array],
    ) -> None:
        builder, inside = self.builder, (*row.mask, *column.mask)
        with self._lanes(tile, row.position, column.position, VECTOR) as frame:
            lane = at(frame.lane)
            for value, array in held.items():
                frame.give(value, element(array, i * VECTOR + lane))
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
