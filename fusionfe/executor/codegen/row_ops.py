"""Lowers scans and sorts. A batch of items goes into an array, which a collective changes in place."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fusionfe.executor.codegen.builder import Builder, element, variable
from fusionfe.executor.codegen.frame import Frame
from fusionfe.executor.codegen.kernel_ir import (
    Array,
    Collective,
    Construct,
    Define,
    KeyType,
    Result,
    ScanType,
)
from fusionfe.executor.codegen.staging import sources_of
from fusionfe.executor.codegen.thread import Tile
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.row_ops import kept_keys, state_bytes
from fusionfe.ir.expr import Expr, Load, Ranking, RowOp, RowResult
from fusionfe.ir.index import ZERO, Axis, Index, Loaded, at, flatten
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import Size

_TICKET_WORDS = 4


def _words_of_a_row(geometry: Geometry) -> Size:
    """For the totals of its tiles and their tree, with a flag beside each word."""
    largest = max(map(state_bytes, geometry.nest.row_ops))
    return 2 * geometry.dims[geometry.swept].tiles * (geometry.row_layout.groups * largest // 2)


def take_ticket(geometry: Geometry, builder: Builder) -> Index:
    """The block's number in the order of starting. The same workspace has the totals of the scans' tiles."""
    rows = geometry.blocks // geometry.dims[geometry.swept].tiles * len(geometry.nest.row_ops)
    builder.zeroed = Buffer(torch.int32, Layout.dense((_TICKET_WORDS + rows * _words_of_a_row(geometry),)))
    ticket, number = (
        element(builder.shared("ticket", torch.int32, 1, width=1)),
        Axis(geometry.blocks, "ticket"),
    )
    builder.emit(
        Collective("take_ticket", "scan.cuh", (geometry.threads,), (element(builder.zeroed), ticket))
    )
    builder.evaluate([ticket], {})
    builder.emit(Define(number, at(Loaded(ticket, geometry.blocks))))
    return variable(number)


class RowStage:
    """Making one allocates what outlives a batch."""

    def __init__(self, tile: Tile, op: RowOp, batch: int) -> None:
        self.tile, self.op, self.batch = tile, op, batch
        self.builder, self.geometry, self.layout = tile.builder, tile.geometry, tile.geometry.row_layout
        self.type: KeyType | ScanType
        if isinstance(op.how, Ranking):
            self.type = KeyType(op.inputs[0].dtype, op.how.descending, state_bytes(op))
        else:
            self.type = ScanType(op.how, state_bytes(op))
            self.carry = element(self._array("carry", self.layout.columns))
        count = self.layout.cells(op)
        self.cells = (
            [element(self.builder.shared("cells", torch.int32, count, states=self.type))] if count else []
        )

    def _array(self, name: str, length: int) -> Array:
        return self.builder.registers(name, torch.int32, length, states=self.type)

    def allocate(self) -> None:
        self.elements = self._array("row", self.batch * self.geometry.schedule.vector)

    def _own(self, frame: Frame, item: Index) -> Load:
        return element(self.elements, item * frame.width + at(frame.lane))

    def take(self, frame: Frame, item: Index, known: Mapping[Expr, Expr]) -> None:
        with self.tile.lanes(frame):
            inputs = frame.place(self.op.inputs)
            self.builder.evaluate(inputs, sources_of(frame, known))
            self.builder.emit(Construct(self._own(frame, item), tuple(inputs)))

    def run(self, round: Index) -> None:
        layout, elements, has_barrier = self.layout, element(self.elements), bool(self.cells)
        if isinstance(self.op.how, Ranking):
            sizes = layout.threads, layout.along, self.elements.length, kept_keys(self.op.how)
            rank = [self.tile.tiles[self.geometry.swept]] if layout.along > layout.threads else []
            operands: tuple[Load | Index, ...] = (elements, *self.cells, *rank)
            self.builder.emit(Collective("sort_row", "sort.cuh", sizes, operands, has_barrier))
            return
        shape = layout.threads, layout.teams, layout.along, layout.stride, layout.in_warp, *layout.elements
        if self.geometry.looks_back:
            call = Collective(
                "scan_tile", "scan.cuh", shape, (elements, self.carry, *self.cells, *self._tiles())
            )
        else:
            call = Collective(
                "scan", "scan.cuh", shape, (elements, self.carry, round, *self.cells), has_barrier
            )
        self.builder.emit(call)

    def _tiles(self) -> tuple[Load, Index, Index]:
        geometry, swept, scans = self.geometry, self.geometry.swept, self.geometry.nest.row_ops
        others = [d for d in range(len(geometry.dims)) if d != swept]
        row = flatten([self.tile.tiles[d] for d in others], [geometry.dims[d].tiles for d in others])
        start = (row * len(scans) + scans.index(self.op)) * _words_of_a_row(geometry) + _TICKET_WORDS
        assert self.builder.zeroed
        return element(self.builder.zeroed, start), self.tile.tiles[swept], ZERO + geometry.dims[swept].tiles

    def results(self, frame: Frame, item: Index) -> dict[Expr, Expr]:
        is_sort, own = isinstance(self.type, KeyType), self._own(frame, item)
        results = (e for e in self.geometry.nest.exprs if isinstance(e, RowResult) and e.state is self.op)
        return {
            e: Result(e.dtype, own, ("value()", "index()")[e.number] if is_sort else f"m{e.number}")
            for e in results
        }
