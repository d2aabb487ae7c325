"""Emits the states of a sweep's reductions, and their combination over threads and blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fusionfe.executor.emit.text import Service, Text
from fusionfe.executor.emit.values import Values
from fusionfe.executor.plan.geometry import Geometry
from fusionfe.executor.plan.plan import Infeasible
from fusionfe.executor.plan.work import state_bytes
from fusionfe.executor.runtime.interface import COUNTERS
from fusionfe.ir.expr import Field, Reduced
from fusionfe.ir.layout import Buffer, Layout

_STATES = {
    "sum": "Sum",
    "prod": "Product",
    "max": "Max",
    "min": "Min",
    "argmax": "ArgMax",
    "argmin": "ArgMin",
    "moments": "Moments",
    "softmax": "MaxAndSumExp",
}


class States:
    """A struct with one member for each reduction, so that they share their shuffles and barriers."""

    def __init__(self, text: Text, reductions: list[Reduced], per_lane: bool) -> None:
        self.text, self.reductions, self.per_lane = text, reductions, per_lane
        self.name = text.fresh("state")
        self.type = self.name.capitalize()
        self.members = {reduction: f"{reduction.kind}{n}" for n, reduction in enumerate(reductions)}
        text.headers |= {"reduce.cuh", "combine.cuh"}
        word = max(4, *(8 if r.kind.startswith("arg") else r.dtype.itemsize for r in reductions))
        text.types += [
            f"struct alignas({word}) {self.type} {{",
            *(
                f"  {_STATES[r.kind]}<{text.value_type(r.dtype)}> {member};"
                for r, member in self.members.items()
            ),
            f"  DEV void merge(const {self.type}& other) {{",
            *(f"    {member}.merge(other.{member});" for member in self.members.values()),
            "  }",
            "};\n",
        ]

    @contextmanager
    def adding(self, scope: Values, state: str, reductions: list[Reduced]) -> Iterator[Adder]:
        """`state` is code for the state or, if each lane has one, for their array."""
        adder = Adder(self, scope, state, reductions)
        yield adder
        for reduction, arrays in adder.arrays.items():
            self.text.line(f"{state}.{self.members[reduction]}.add({', '.join(arrays)});")

    def name_results(self, scope: Values, fields: Sequence[Field]) -> None:
        for e in fields:
            if isinstance(e.state, Reduced) and e.state in self.members:
                scope.names[e] = f"{self.name}{'[k]' * self.per_lane}.{self.members[e.state]}.{e.name}"


class Adder:
    """Hands a pack's elements to the states: lane by lane, or collected and all at once."""

    def __init__(self, states: States, scope: Values, state: str, reductions: list[Reduced]) -> None:
        self.members = {reduction: states.members[reduction] for reduction in reductions}
        self.state = state
        text = states.text
        for member in (m for r, m in self.members.items() if r.kind == "moments" and states.per_lane):
            # Lanes count alike. Saying so leaves one count and one reciprocal for all of them.
            same_count = f"{state}[k].{member}.count = {state}[0].{member}.count;"
            text.line(f"UNROLL for (int k = 1; k < {scope.frame.width}; k++) {same_count}")
        self.arrays = {r: [text.fresh("y") for _ in r.inputs] for r in reductions if not states.per_lane}
        for reduction, arrays in self.arrays.items():
            for value, array in zip(reduction.inputs, arrays):
                text.line(f"{text.value_type(value.dtype)} {array}[{scope.frame.width}];")

    def take(self, lane: Values) -> None:
        for reduction, member in self.members.items():
            names = [lane.names[value] for value in reduction.inputs]
            if reduction in self.arrays:
                for array, name in zip(self.arrays[reduction], names):
                    lane.text.line(f"{array}[{lane.k}] = {name};")
            else:
                elements = ", ".join(f"{{{name}}}" for name in names)
                lane.text.line(f"{self.state}[{lane.k}].{member}.add<1>({elements});")


def combine(states: States, geometry: Geometry, is_last: bool) -> None:
    """Leaves the totals in the threads' own states.

    After the kernel's last combine over the grid, only one block of each group goes on.
    """
    if geometry.combines_in_thread:
        return
    text, plan, state = states.text, geometry.plan, states.name
    places = {}
    for piece, nbytes in geometry.scratch(states.reductions).items():
        type = "u32" if piece == "ticket" else states.type
        turn = f" + turn * {nbytes // 2 // state_bytes(states.reductions)}" * geometry.alternates(piece)
        places[piece] = text.shared(type, text.fresh(piece), nbytes, turn) if nbytes else f"({type}*)nullptr"
    totals = places.get("totals")
    shape = f"{geometry.threads}, {geometry.groups}, {plan.split}"

    if not geometry.space.columns:
        text.line(f"{state} = combine_row<{plan.along}>({state}, {places['slots']});")
        if geometry.cluster > 1:
            text.line(f"{state} = combine_cluster<{plan.split}>({state}, {places['inbox']}, part);")
        if not geometry.on_grid:
            return
        text.line(f"if (threadIdx.x == 0) {totals}[0] = {state};")
    else:
        own = state
        if not states.per_lane:
            own = text.fresh("own")
            text.line(f"{states.type} {own}[1] = {{{state}}};")
        layout = f"{geometry.threads}, {plan.across}, {plan.along}, {geometry.fold}"
        text.line(f"combine_columns<{layout}>({own}, {places['cells']}, {totals});")
        if geometry.cluster > 1:
            text.line(f"combine_cluster<{shape}>({totals}, {places['inbox']}, part);")

    if geometry.on_grid:
        words = geometry.groups * plan.split * state_bytes(states.reductions) // 4
        workspace = Buffer(torch.int32, Layout.dense((geometry.tiles * words,)))
        partials = f"{text.parameter(workspace, 'u32*', 'P', 'partials')} + tile * {words}"
        counters = text.parameter(Service("counters"), "u32*", "P", "counters")
        text.line(f"publish<{shape}>({totals}, {partials}, part);")
        if is_last:
            # Barriers leave a counter's top bit set, so tickets have counters of their own.
            counter = f"{counters} + {text.size(COUNTERS // 2 + text.tickets)} + tile"
            text.tickets += geometry.tiles
            if text.tickets > COUNTERS // 2:
                raise Infeasible("too many groups are split")
            text.line(f"if (!comes_last<{plan.split}>({counter}, {places['ticket']})) return;")
        else:
            text.line(f"grid_barrier<{plan.split}>({counters} + tile, part);")
        text.line(f"collect<{shape}>({totals}, {partials});")

    first = f"threadIdx.x % {plan.across}" if geometry.space.columns else "0"
    if states.per_lane:
        column = f"({first} * {plan.vector} + k) / {geometry.fold}".removesuffix(" / 1")
        text.line(f"UNROLL for (int k = 0; k < {plan.vector}; k++) {state}[k] = {totals}[{column}];")
    else:
        text.line(f"{state} = {totals}[{f'{first} / {geometry.fold}'.removesuffix(' / 1')}];")


def combine_sides(states: States, geometry: Geometry, sums: str) -> None:
    """Adds up one item's side sums over the rows of a block, into the threads of its first row."""
    text, plan = states.text, geometry.plan
    if plan.across > 1:
        cells = geometry.cells(plan.along, plan.across) * plan.vector
        scratch = f"({states.type}*)shared_memory()"
        layout = f"{geometry.threads}, {plan.along}, {plan.across}, 1"
        text.line(f"combine_columns<{layout}>({sums}, {scratch}, {scratch} + {cells});")
        totals = f"({scratch})[{cells} + t * {plan.vector} + k]"
        text.line(f"UNROLL for (int k = 0; k < {plan.vector}; k++) {sums}[k] = {totals};")
        needed = (cells + plan.along * plan.vector) * state_bytes(states.reductions)
        text.shared_bytes = max(text.shared_bytes, needed)
