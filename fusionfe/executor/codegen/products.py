"""Lowers a product with a few rows: the rows' statistics, the loop over the contraction, and what follows.

The operands are the nest's own expressions, written out once for each element of a thread's fragments.
Elements that share a load then share its value, and `coalesce` joins neighbouring loads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch

from fusionfe.executor.codegen.builder import Builder, below, element, sum_of, variable
from fusionfe.executor.codegen.coalesce import as_vector, is_aligned
from fusionfe.executor.codegen.frame import Frame, Meanings
from fusionfe.executor.codegen.kernel_ir import (
    Accumulate,
    Array,
    Barrier,
    Collective,
    Copy,
    Loop,
    Prefetch,
    Result,
    StateType,
    StoreVector,
)
from fusionfe.executor.codegen.precision import approximable, unrounded
from fusionfe.executor.codegen.thread import digits
from fusionfe.executor.codegen.words import as_word
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.products import GROUPS, QUAD
from fusionfe.executor.schedule.schedule import WARP
from fusionfe.ir.expr import Expr, Field, Load, Reduced, decided, literal, rewrite, walk
from fusionfe.ir.index import ZERO, Axis, Index
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Store, traffic
from fusionfe.ir.products import RUN
from fusionfe.ir.sizes import ceil_div, exact_quotient, value_of
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

F32 = torch.float32
_NO_LANE = Axis(1, "k")
_PREFETCHED = 8 << 20  # bytes, about what memory moves during the short kernels between two products


class ProductLowering:
    def __init__(self, geometry: Geometry, builder: Builder, thread: Axis, block: Index, wide: bool) -> None:
        assert geometry.product
        self.geometry, self.layout, self.builder, self.nest = (
            geometry,
            geometry.product,
            builder,
            geometry.nest,
        )
        self.index_dtype, self.approximate = torch.int64 if wide else torch.int32, approximable(self.nest)
        extents = [axis.extent for axis in geometry.space.axes]
        self.rows, self.depth, self.count = extents[0], extents[geometry.swept], extents[3 - geometry.swept]
        self.most_rows = int(geometry.dims[0].serial)
        self.halves = -(-self.most_rows // GROUPS)
        # Blocks that start together have the same weights, which L2 then serves.
        tiles = [geometry.dims[d].tiles for d in (3 - geometry.swept, 0)]
        self.block, row_tile = (
            self.builder.define("tile", n, i) for n, i in zip(tiles, digits(block, tiles))
        )
        self.thread, self.first_row = variable(thread), row_tile * self.most_rows
        self.warp = self.builder.define("warp", self.layout.warps, self.thread // WARP)
        self.group = self.builder.define("group", GROUPS, self.thread % WARP // QUAD)
        self.quad = self.builder.define("quad", QUAD, self.thread % QUAD)
        self.statistics: dict[Reduced, Array] = {}  # in shared memory, with a state for each row

    def _frame(
        self, row: Index, column: Index, inner: Index, states: dict[Expr, Expr] | None = None
    ) -> Frame:
        """`states` has what stands for the reductions whose results are not, or not yet, in `statistics`."""

        def result(field: Field, _: Index) -> Expr:
            assert isinstance(field.state, Reduced)
            found = (states or {}).get(field.state) or element(self.statistics[field.state], row)
            if field.state in self.nest.products:
                return found
            assert isinstance(found, Load)
            return Result(field.dtype, found, f"m0.{field.name}")

        meanings = Meanings(result, self.approximate, (), self.index_dtype, has_register_tile=False)
        positions = [row, inner, column] if self.layout.across else [row, column, inner]
        return Frame(meanings, self.geometry.space, positions, _NO_LANE)

    def _values(self, roots: Sequence[Expr], frames: Iterable[Frame]) -> list[list[Expr]]:
        """For each root, its value in each frame."""
        placed = [frame.place(roots) for frame in frames]
        new = rewrite(itertools.chain(*placed), {}, decided)
        return [[new[values[n]] for values in placed] for n in range(len(roots))]

    def lower(self, is_dependent: bool) -> None:
        layout, builder = self.layout, self.builder
        columns = self._columns()
        # What the next kernel asks L2 for would not outlast a long one.
        is_long = is_dependent and self.nest.nbytes > 3 * self.geometry.options.launch_bytes
        builder.emit(*[Barrier("launch_next")] * (is_dependent and not is_long))
        if is_dependent or layout.statistics:
            self._prefetch(columns)
        builder.emit(*[Barrier("await_earlier")] * is_dependent)
        if layout.statistics:
            self._statistics()
        sums = [builder.registers("sums", F32, self.halves * layout.columns * 2) for _ in self.nest.products]
        with builder.loop(Axis(sums[0].length, "i"), Loop.UNROLLED) as i:
            builder.emit(*(Store(array, i, literal(0, F32)) for array in sums))
        rows = [
            self.builder.define("row", self.rows, self.first_row + self.group + GROUPS * h, True)
            for h in range(self.halves)
        ]
        rounds = ceil_div(self.depth // layout.run, layout.warps * layout.batch * QUAD)
        with builder.loop(Axis(rounds, "n"), Loop.SERIAL) as round:
            with builder.when(round + 1 - rounds):
                builder.emit(*[Barrier("launch_next")] * is_long)
            self._multiply(sums, rows, columns, round)
        self._finish(sums)

    # Where a thread is. Past an edge it repeats the last place, and what it finds there is dropped.

    def _local_column(self, n: int) -> Index:
        return self.group * self.layout.columns + n if self.layout.across else self.group + GROUPS * n

    def _columns(self) -> list[Index]:
        each, is_ragged = self.layout.columns, exact_quotient(self.count, self.layout.tile) is None
        if self.layout.across:
            first = self.builder.define(
                "column", self.count // each, self.block * GROUPS + self.group, is_ragged
            )
            return [first * each + n for n in range(each)]
        places = (self.block * self.layout.tile + self._local_column(n) for n in range(each))
        return [self.builder.define("column", self.count, place, is_ragged) for place in places]

    def _runs(self, round: Index) -> list[tuple[Index, Index]]:
        """For each step of a batch: where the thread's run starts, and how many are left from there on."""
        layout, runs = self.layout, self.depth // self.layout.run
        is_ragged = exact_quotient(runs, layout.warps * layout.batch * QUAD) is None
        first = (round * layout.warps + self.warp) * (layout.batch * QUAD) + self.quad
        places = [first + QUAD * step for step in range(layout.batch)]
        return [
            (
                self.builder.define("j", runs, place, is_ragged) * layout.run,
                place * -1 + runs if is_ragged else ZERO + 1,
            )
            for place in places
        ]

    def _prefetch(self, columns: list[Index]) -> None:
        """While the first blocks wait, L2 gets their first weights. An earlier kernel may write those."""
        builder, target = self.builder, self.geometry.options.target
        loads = ([e for e in walk([p.inputs[1]]) if isinstance(e, Load)] for p in self.nest.products)
        heaviest = (max(own, key=traffic) for own in loads if own)
        if not (weights := [e for e in heaviest if not e.operands and not e.mask]):
            return
        resident = target.sms * self.geometry.schedule.blocks_per_sm
        with builder.when(below(self.block, resident)):
            if self.layout.across and self.halves == 1:
                starts = (start + i for start, _ in self._runs(ZERO) for i in range(RUN))
                placed = self._values(weights, (self._frame(ZERO, columns[0], start) for start in starts))
                wanted = dict.fromkeys(itertools.chain(*placed))
                builder.emit(*(Prefetch(e) for e in wanted if isinstance(e, Load)))
            elif not self.layout.across and target.arch >= 90 and isinstance(self.depth, int):
                self._prefetch_columns(weights, resident)

    def _prefetch_columns(self, weights: list[Load], resident: int) -> None:
        """A thread asks for the start of one, if that is a run of memory."""
        builder, tile = self.builder, self.layout.tile
        asking = min(resident * tile / value_of(self.count), 1) * sum(map(traffic, weights))
        depth = int(self.depth)
        length = min(max(int(depth * _PREFETCHED / asking) // 256, 1) * 256, depth)
        with builder.when(below(self.thread, tile)):
            column = builder.define("column", self.count, self.block * tile + self.thread, True)
            ends = self._values(weights, (self._frame(ZERO, column, ZERO + i) for i in (0, length - 1)))
            for first, last in ends:
                assert isinstance(first, Load) and isinstance(last, Load)
                span, width = last.offset - first.offset + 1, VECTOR_BYTES // first.dtype.itemsize
                count = span.constant if not span.terms and isinstance(span.constant, int) else 0
                if width <= count <= length and is_aligned(first, width):
                    builder.emit(Prefetch(first, count // width * VECTOR_BYTES))

    def _statistics(self) -> None:
        """A team of whole warps takes a row at a time."""
        builder, warps = self.builder, self.layout.warps
        teams = min(1 << (self.most_rows - 1).bit_length(), warps) if warps.bit_count() == 1 else warps
        team = warps // teams * WARP
        types = {r: StateType(((r.kind, r.dtype),), _state_bytes(r)) for r in self.layout.statistics}
        shared = {
            r: builder.shared("totals", torch.int32, self.most_rows, states=t) for r, t in types.items()
        }
        with builder.loop(Axis(-(-self.most_rows // teams), "n"), Loop.SERIAL) as turn:
            place, own = turn * teams + self.thread // team, dict[Expr, Expr]()
            row = self.builder.define("row", self.rows, place, clamped=True)
            for reduction, type in types.items():
                state = element(builder.registers("state", torch.int32, 1, states=type))
                with builder.when(below(place, self.rows)):
                    self._accumulate(reduction, state, row, team, own)
                slots = [builder.shared("slots", torch.int32, warps, states=type)] if team > WARP else []
                operands = state, *map(element, slots)
                builder.emit(Collective("combine_row", "combine.cuh", (team,), operands, bool(slots)))
                with builder.when(below(place, self.rows), self.thread % team * -1):
                    builder.emit(Copy(element(shared[reduction], row), state))
                own[reduction] = state
        builder.emit(Barrier())
        self.statistics = shared

    def _accumulate(
        self, reduction: Reduced, state: Load, row: Index, team: int, own: dict[Expr, Expr]
    ) -> None:
        builder, runs = self.builder, self.depth // RUN
        steps = ceil_div(runs, team)
        kind = Loop.UNROLLED if isinstance(steps, int) and steps <= 8 else Loop.RAGGED
        with builder.loop(Axis(steps, "i"), kind) as step:
            place = step * team + self.thread % team
            with builder.when(below(place, runs)):
                start = self.builder.define("j", runs, place) * RUN
                frames = (self._frame(row, ZERO, start + i, own) for i in range(RUN))
                inputs = self._values(reduction.inputs, frames)
                builder.evaluate(itertools.chain(*inputs), {})
                builder.emit(Accumulate(state, 0, tuple(builder.collect("lanes", own) for own in inputs)))

    def _multiply(self, sums: list[Array], rows: list[Index], columns: list[Index], round: Index) -> None:
        layout, builder, products = self.layout, self.builder, self.nest.products
        inner, runs = range(layout.run), self._runs(round)
        lefts = list(dict.fromkeys(p.inputs[0] for p in products))
        rights = [p.inputs[1] for p in products]
        steps = [
            self._values(rights, (self._frame(ZERO, column, start + i) for column in columns for i in inner))
            for start, _ in runs
        ]
        # All of a batch's weights are asked for before any is used.
        copied = [[self._copied(values) for values in weights] for weights in steps]
        unpacked = [
            [(v, 1) if array else _in_words(v) for v, array in zip(*step)] for step in zip(steps, copied)
        ]
        computed = (v for step in zip(unpacked, copied) for (v, _), array in zip(*step) if not array)
        loads = (e for e in walk(itertools.chain(*computed)) if isinstance(e, Load) and not e.operands)
        builder.evaluate(loads, {})
        for (start, left), weights, done in zip(runs, unpacked, copied):
            values = self._values(lefts, (self._frame(row, ZERO, start + i) for row in rows for i in inner))
            fragments = {e: self._copied(v) or self._packed(v) for e, v in zip(lefts, values)}
            for product, total, (own, apart), array in zip(products, sums, weights, done):
                constants = self.halves, layout.columns, layout.run // RUN, apart
                arrays = total, fragments[product.inputs[0]], array or self._packed(own)
                operands: tuple[Load | Index, ...] = (*map(element, arrays), left)
                builder.emit(Collective("multiply", "product.cuh", constants, operands, has_barrier=False))

    def _copied(self, values: list[Expr]) -> Array | None:
        """Fragments that are memory as it lies, if these values are."""
        vectors = [as_vector(values[n : n + RUN]) for n in range(0, len(values), RUN)]
        if not all(vectors):
            return None
        array = self.builder.registers("fragments", values[0].dtype, len(values), width=RUN)
        for n, vector in enumerate(filter(None, vectors)):
            self.builder.evaluate(vector.operands, {})
            self.builder.emit(Copy(element(array, ZERO + n * RUN), vector))
        return array

    def _packed(self, values: list[Expr]) -> Array:
        """Fragments of floats, or of words."""
        width = VECTOR_BYTES // values[0].dtype.itemsize
        array = self.builder.registers("fragments", values[0].dtype, len(values), width=width)
        for n in range(0, len(values), width):
            wide = list(map(unrounded, values[n : n + width]))
            self.builder.evaluate(wide, {})
            self.builder.emit(StoreVector(element(array, ZERO + n), self.builder.collect("lanes", wide)))
        return array

    def _finish(self, sums: list[Array]) -> None:
        """The warps' sums meet in shared memory, and a thread takes each result."""
        layout, builder, threads = self.layout, self.builder, self.geometry.threads
        size = self.most_rows * layout.tile
        cells = [builder.shared("cells", F32, layout.warps * size, exchanged=True) for _ in sums]
        for half, n, next_row in itertools.product(range(self.halves), range(layout.columns), range(2)):
            row, own = self.quad * 2 + (GROUPS * half + next_row), (half * layout.columns + n) * 2 + next_row
            for total, array in zip(sums, cells):
                builder.evaluate([value := element(total, ZERO + own)], {})
                place = self.warp * size + row * layout.tile + self._local_column(n)
                builder.emit(Store(array, place, value, (below(row, self.most_rows),)))
        builder.emit(Barrier())
        with builder.loop(Axis(-(-size // threads), "n"), Loop.UNROLLED) as turn:
            place = turn * threads + self.thread
            row, column = (
                self.first_row + place // layout.tile,
                self.block * layout.tile + place % layout.tile,
            )
            with builder.when(below(place, size), below(row, self.rows), below(column, self.count)):
                totals: dict[Expr, Expr] = {
                    product: sum_of([element(array, place + warp * size) for warp in range(layout.warps)])
                    for product, array in zip(self.nest.products, cells)
                }
                row, column = (
                    self.builder.define("row", self.rows, row),
                    self.builder.define("column", self.count, column),
                )
                frame = self._frame(row, column, ZERO, totals)
                stores = [frame.store(store) for store in self.nest.stores]
                builder.evaluate((root for store in stores for root in store.roots), {})
                builder.emit(*stores)


def _in_words(weights: list[Expr]) -> tuple[list[Expr], int]:
    """The weights, two to a word if they can be made so, and how far apart in a run those two are.

    With 16 bits between them in memory, one shift and one mask take both out of it.
    """
    packed = (e for e in walk(weights[:RUN]) if isinstance(e, Load) and not e.dtype.is_floating_point)
    apart = {4: 4, 8: 2}.get(sum(e.dtype.itemsize for e in packed), 1)
    words = [as_word(weights[n], weights[n + apart]) for n in range(len(weights)) if n // apart % 2 == 0]
    return (list(filter(None, words)), apart) if all(words) else (weights, 1)


def _state_bytes(reduction: Reduced) -> int:
    kind = REDUCTION_KINDS[reduction.kind]
    return len(kind.fields) * kind.word_bytes(reduction.dtype)
