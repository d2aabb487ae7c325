"""Lowers reductions: a thread's states, and the collectives that combine them over threads and blocks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from fusionfe.executor.codegen.builder import array_of, element
from fusionfe.executor.codegen.frame import Frame
from fusionfe.executor.codegen.kernel_ir import (
    Accumulate,
    Allocate,
    Array,
    Barrier,
    Collective,
    Copy,
    Counters,
    Loop,
    Result,
    ShareCount,
    StateType,
)
from fusionfe.executor.codegen.thread import Thread, Tile
from fusionfe.executor.runtime.interface import COUNTERS
from fusionfe.executor.schedule.combine import Combine, Meeting
from fusionfe.executor.schedule.schedule import WARP, Infeasible
from fusionfe.ir.expr import Field, Load, Reduced
from fusionfe.ir.index import ZERO, Axis, Index, at, flatten
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import Size
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

_COUNTERS = Counters(torch.int32, Layout.dense((COUNTERS,)))


class States:
    """Those of one combine in one thread."""

    def __init__(self, thread: Thread, combine: Combine) -> None:
        self.thread, self.combine, self.builder = thread, combine, thread.builder
        geometry = thread.geometry
        self.type = StateType(tuple((r.kind, r.dtype) for r in combine.reductions), combine.state_bytes)
        self.steps = geometry.steps(combine)
        self._own = self._array(self.steps * combine.lanes)
        self._edges = None
        if geometry.peel and geometry.swept not in combine.reduced and combine.meeting == Meeting.LAUNCH:
            self._edges = self._array(int(geometry.ranges[0].count))

    def _array(self, count: int) -> Array:
        return array_of("state", torch.int32, count, states=self.type)

    def allocate(self) -> None:
        self.builder.emit(*map(Allocate, filter(None, [self._own, self._edges])))

    def state(self, lane: Index = ZERO) -> Load:
        """For the present item and element of the register tile."""
        first = self.thread.flat_steps(self.combine.unrolled) * self.combine.lanes
        return element(self._own, first + lane if self.combine.lanes > 1 else first)

    def state_in(self, frame: Frame) -> Load:
        if self._edges and frame.width == 1:
            return element(self._edges, self.thread.step(self.thread.geometry.swept))
        return self.state(at(frame.lane))

    def result(self, field: Field, state: Load) -> Result:
        assert isinstance(field.state, Reduced)
        return Result(field.dtype, state, f"m{self.combine.reductions.index(field.state)}.{field.name}")

    def share_counts(self, reduction: Reduced, frame: Frame) -> list[ShareCount]:
        """That leaves one count and one reciprocal for all lanes of a running variance."""
        if (
            "count" not in REDUCTION_KINDS[reduction.kind].fields
            or self.combine.lanes == 1
            or frame.width == 1
        ):
            return []
        return [ShareCount(self.state(), self.combine.reductions.index(reduction), self.combine.lanes)]

    def accumulate(self, reduction: Reduced, frame: Frame) -> list[Accumulate]:
        """Once for each point of an unrolled tile."""
        inputs, member = tuple(frame.place(reduction.inputs)), self.combine.reductions.index(reduction)
        each = 1 + ("index" in REDUCTION_KINDS[reduction.kind].fields)
        return [
            Accumulate(self.state_in(frame), member, inputs[n : n + each])
            for n in range(0, len(inputs), each)
        ]


class Combiner:
    """Leaves the totals in the threads' own states. `turn` tells apart the rounds of a loop over tiles."""

    def __init__(
        self, states: States, tile: Tile, turn: Index, barriers: dict[tuple[int, ...], Size]
    ) -> None:
        self.states, self.tile, self.barriers = states, tile, barriers
        self.thread, self.builder, self.combine = states.thread, states.builder, states.combine
        geometry = self.geometry = tile.geometry
        self.scratch: dict[str, Load] = {}
        for piece, count in self.combine.scratch(geometry.threads, states.steps).items():
            copies = 2 if geometry.alternates(self.combine, piece) else 1
            array = self.builder.shared(piece, torch.int32, copies * count, states=states.type)
            self.scratch[piece] = element(array, turn * (count * (copies - 1)))
        dims = [geometry.dims[d] for d in self.combine.spanned]
        self.part = flatten(
            [self.thread.blocks[d] for d in self.combine.spanned], [dim.blocks for dim in dims]
        )

    def emit(self) -> None:
        combine, totals = self.combine, self.scratch.get("totals")
        if combine.is_local:
            return
        with self._each_step() as step:
            self._within_block(step)
            if totals and not combine.meets_blocks:
                self._read_totals(totals, ZERO)
        if not combine.meets_blocks:
            return
        if not totals:
            self._call(
                "combine_cluster", [combine.blocks], self.states.state(), self.scratch["inbox"], self.part
            )
            return
        if combine.by_rows and combine.groups * self.states.steps > 1:
            self.builder.emit(Barrier())
        shape = [self.geometry.threads, combine.groups * self.states.steps, combine.blocks]
        if combine.meeting == Meeting.CLUSTER:
            self._call("combine_cluster", shape, totals, self.scratch["inbox"], self.part)
        else:
            self._over_the_grid(shape, totals)
        with self._each_step() as step:
            self._read_totals(totals, step)

    @contextmanager
    def _each_step(self) -> Iterator[Index]:
        with ExitStack() as stack:
            for d in self.combine.unrolled:
                stack.enter_context(self.builder.loop(self.thread.steps[d], Loop.UNROLLED))
            yield self.thread.flat_steps(self.combine.unrolled)

    def _call(self, function: str, constants: list[Size], *operands: Load | Index, **flags: bool) -> None:
        self.builder.emit(Collective(function, "combine.cuh", tuple(map(int, constants)), operands, **flags))

    def _within_block(self, step: Index) -> None:
        combine, threads, own = self.combine, self.geometry.threads, self.states.state()
        totals = self.scratch.get("totals")
        if totals and combine.meets_blocks:
            totals = _moved(totals, step * combine.groups)
        if totals and not combine.by_rows:
            shape: list[Size] = [threads, combine.iteration_threads, combine.reduction_threads, combine.fold]
            self._call("combine_columns", [*shape, combine.lanes], own, self.scratch["cells"], totals)
            return
        slots = [_moved(self.scratch["slots"], step * (threads // WARP))] if "slots" in self.scratch else []
        self._call("combine_row", [combine.reduction_threads], own, *slots, has_barrier=bool(slots))
        if totals:
            number = self.thread.number
            with self.builder.when(number % combine.reduction_threads * -1, *self.thread.is_working):
                self.builder.emit(Copy(_moved(totals, number // combine.reduction_threads), own))

    def _over_the_grid(self, shape: list[Size], totals: Load) -> None:
        combine, geometry, builder = self.combine, self.geometry, self.builder
        others = [d for d in range(len(geometry.dims)) if d not in combine.spanned]
        team = flatten([self.tile.tiles[d] for d in others], [geometry.dims[d].tiles for d in others])
        teams, words = geometry.teams(combine), shape[1] * shape[2] * combine.state_bytes // 4
        partials = element(Buffer(torch.int32, Layout.dense((teams * words,))), team * words)
        self._call("publish", shape, totals, partials, self.part, has_barrier=False)
        if combine.meeting == Meeting.LAST_BLOCK:
            # Barriers leave a counter's top bit set, so tickets have counters of their own.
            counter = element(_COUNTERS, team + (COUNTERS // 2 + builder.tickets))
            used = builder.tickets = builder.tickets + teams
            ticket = element(builder.shared("ticket", torch.int32, 1, width=1))
            self._call("comes_last", [combine.blocks], counter, ticket, may_exit=True)
        else:
            # The barriers of the same teams can follow each other on one counter.
            self.barriers.setdefault(combine.spanned, teams)
            sets = list(self.barriers)
            first, used = (
                sum(map(self.barriers.__getitem__, sets[: sets.index(combine.spanned)])),
                sum(self.barriers.values()),
            )
            self._call("grid_barrier", [combine.blocks], element(_COUNTERS, team + first), self.part)
        if used > COUNTERS // 2:
            raise Infeasible("too many groups are split")
        self._call("collect", shape, totals, partials)

    def _read_totals(self, totals: Load, step: Index) -> None:
        combine, number = self.combine, self.thread.number
        lane = Axis(combine.lanes, "k")
        if combine.by_rows:
            group = number // combine.reduction_threads % combine.groups
        else:
            group = (number % combine.iteration_threads * combine.lanes + at(lane)) // combine.fold
        with self.builder.loop(lane, Loop.UNROLLED) if combine.lanes > 1 else nullcontext():
            self.builder.emit(
                Copy(self.states.state(at(lane)), _moved(totals, step * combine.groups + group))
            )


def _moved(place: Load, by: Index) -> Load:
    return element(place.buffer, place.offset + by)
