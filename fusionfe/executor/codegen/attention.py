"""Lowers attention with a few queries: one pass over the keys and values, with a softmax that runs along.

As in `products.py`, the operands are the nest's own expressions, written out for each element of a thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch

from fusionfe.executor.codegen.builder import Builder, below, element, sum_of, variable
from fusionfe.executor.codegen.frame import Frame, Meanings
from fusionfe.executor.codegen.kernel_ir import Array, Barrier, Collective, Loop, Prefetch
from fusionfe.executor.codegen.precision import approximable
from fusionfe.executor.codegen.thread import digits
from fusionfe.executor.schedule.attention import attention_roles
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.space import space_of
from fusionfe.ir.expr import Expr, Field, Holds, Load, Op, decided, literal, rewrite, walk
from fusionfe.ir.index import ZERO, Axis, Index
from fusionfe.ir.products import RUN
from fusionfe.ir.sizes import ceil_div, exact_quotient
from fusionfe.records.reduction_kinds import ATTEND

F32 = torch.float32
_NO_LANE = Axis(1, "k")


class AttentionLowering:
    def __init__(self, geometry: Geometry, builder: Builder, thread: Axis, block: Index, wide: bool) -> None:
        assert geometry.attention
        self.layout, self.nest, self.builder = geometry.attention, geometry.nest, builder
        self.space, self.thread = space_of(self.nest, attention_roles(self.nest)), variable(thread)
        _, self.rows, self.width, self.keys, self.depth = (axis.extent for axis in self.space.axes)
        self.results: dict[str, Expr] = {}  # by field
        index_dtype = torch.int64 if wide else torch.int32
        self.meanings = Meanings(self._result, approximable(self.nest), (), index_dtype, False)
        # Blocks that start together have the same keys, which L2 then serves.
        tiles = [dim.tiles for dim in geometry.dims[:2]]
        self.group, row_tile = (builder.define("tile", n, i) for n, i in zip(tiles, digits(block, tiles)))
        self.first_row = row_tile * self.layout.rows
        self.lane = builder.define("lane", self.layout.lanes, self.thread % self.layout.lanes)
        self.team = builder.define("team", self.layout.teams, self.thread // self.layout.lanes)
        # Past an edge a thread repeats the last place, and what it finds there is dropped.
        self.own_rows = [
            builder.define("row", self.rows, self.first_row + n, True) for n in range(self.layout.rows)
        ]
        self.column, self.feature = (
            builder.define("run", n // RUN, self.lane, n < RUN * self.layout.lanes) * RUN
            for n in (self.width, self.depth)
        )

    def _result(self, field: Field, _: Index) -> Expr:
        return self.results[field.name]

    def _frame(self, row: Index, column: Index = ZERO, key: Index = ZERO, feature: Index = ZERO) -> Frame:
        return Frame(self.meanings, self.space, [self.group, row, column, key, feature], _NO_LANE)

    def lower(self, is_dependent: bool) -> None:
        layout, builder = self.layout, self.builder
        if is_dependent:
            builder.emit(Barrier("launch_next"))
            loads = (e for e in walk(itertools.chain(*self._operands(ZERO))) if isinstance(e, Load))
            starts = (e for e in loads if not e.operands and not e.mask and e.offset.is_multiple(RUN))
            builder.emit(*map(Prefetch, starts), Barrier("await_earlier"))
        state = [
            self._array(name, [literal(value, F32)] * (layout.rows * count))
            for name, value, count in (("most", -torch.inf, 1), ("total", 0, 1), ("sums", 0, RUN))
        ]
        with builder.loop(Axis(ceil_div(self.keys, layout.teams * layout.batch), "n"), Loop.SERIAL) as round:
            operands = self._operands(round)
            # All of a batch's keys and values are asked for before any is used.
            loads = (e for e in walk(itertools.chain(*operands)) if isinstance(e, Load) and not e.operands)
            builder.evaluate(loads, {})
            arrays = [*state, *map(self._array, ("scores", "bias", "values"), operands)]
            self._call("attend", [layout.rows, layout.lanes, layout.batch], arrays, has_barrier=False)
        self._finish(state)

    def _call(self, name: str, constants: Sequence[int], arrays: Iterable[Array], has_barrier: bool) -> None:
        operands = tuple(map(element, arrays))
        self.builder.emit(Collective(name, "attention.cuh", tuple(constants), operands, has_barrier))

    def _array(self, name: str, values: Sequence[Expr]) -> Array:
        self.builder.evaluate(values, {})
        return self.builder.collect(name, values)

    def _operands(self, round: Index) -> list[list[Expr]]:
        """The lane's parts of the scores, their bias, and its values, as `attend` takes them."""
        layout, (terms, bias, values, *_) = self.layout, self.nest.attentions[0].inputs
        places = [(round * layout.batch + n) * layout.teams + self.team for n in range(layout.batch)]
        is_ragged = exact_quotient(self.keys, layout.teams * layout.batch) is None
        keys = [self.builder.define("key", self.keys, place, is_ragged) for place in places]
        is_short = self.depth < RUN * layout.lanes
        scores, biases = [], []
        for row, (key, place) in itertools.product(self.own_rows, zip(keys, places)):
            score = sum_of(self._frame(row, ZERO, key, self.feature + i)[terms] for i in range(RUN))
            scores.append(_if(below(self.lane, self.depth // RUN), score, 0) if is_short else score)
            own = self._frame(row, ZERO, key)[bias]
            biases.append(_if(below(place, self.keys), own, -torch.inf) if is_ragged else own)
        row = self.own_rows[0]
        shared = [self._frame(row, self.column + i, key)[values] for key in keys for i in range(RUN)]
        new = rewrite([*scores, *biases, *shared], {}, decided)
        return [[new[e] for e in operand] for operand in (scores, biases, shared)]

    def _finish(self, state: list[Array]) -> None:
        layout, builder, width = self.layout, self.builder, int(self.width)
        threads, size = layout.teams * layout.lanes, layout.rows * width
        results = {field: builder.registers(field, F32, -(-size // threads)) for field in ATTEND.fields}
        arrays = [*state, builder.shared("cells", F32, layout.cells), *results.values()]
        self._call("join_teams", [layout.rows, layout.lanes, threads, width], arrays, has_barrier=True)
        with builder.loop(Axis(-(-size // threads), "n"), Loop.UNROLLED) as turn:
            place = turn * threads + self.thread
            row = self.first_row + place // width
            with builder.when(below(place, size), below(row, self.rows)):
                self.results = {field: element(array, turn) for field, array in results.items()}
                frame = self._frame(
                    builder.define("row", self.rows, row), builder.define("column", width, place % width)
                )
                stores = [frame.store(store) for store in self.nest.stores]
                builder.evaluate((root for store in stores for root in store.roots), {})
                builder.emit(*stores)


def _if(condition: Index, value: Expr, otherwise: float) -> Expr:
    return Op(F32, "where", (Holds(torch.bool, (condition,)), value, literal(otherwise, F32)))
