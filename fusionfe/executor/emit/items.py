"""Emits the loops over a thread's items, and keeps values in registers or shared memory between sweeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from fusionfe.executor.emit.values import Values, unrounded
from fusionfe.executor.plan.geometry import Geometry, Stretch
from fusionfe.executor.plan.space import Form
from fusionfe.executor.plan.work import held_dtype
from fusionfe.ir.expr import Expr, Load, walk
from fusionfe.ir.sizes import same

_MOST_UNROLLED = 16


@dataclass
class Items:
    """One stretch of a thread's items. `i` counts them, and `j` is an item's place in the sweep."""

    geometry: Geometry
    stretch: Stretch
    packs: dict[Expr, str] = field(default_factory=dict)  # code for the place where item `i` keeps a value
    filled: set[Expr] = field(default_factory=set)
    in_registers: set[Expr] = field(default_factory=set)
    in_flight: int = 0  # batches of asynchronous copies that nothing has waited for
    sums: str = ""  # the array of its side sums
    afterwards: str = ""  # a statement for each item, once the last sweep is done with it

    @property
    def _batch(self) -> int:
        count, batch = self.stretch.count, self.geometry.plan.batch
        return min(batch, count) if isinstance(count, int) else batch

    def scope(self, outer: Values) -> Values:
        return outer.inner(self.geometry.edge_frame if self.stretch.is_edge else None)

    @contextmanager
    def item(self, outer: Values, partial: bool = False) -> Iterator[Values]:
        """The scope of item `i`, entered only if that item exists."""
        geometry, text, stretch = self.geometry, outer.text, self.stretch
        plan, index = geometry.plan, text.index_type
        conditions = ["active"] * geometry.has_idle_threads
        if stretch.is_edge:
            text.line(f"const {index} j = t < head ? t : t + packs * {plan.vector};")
            conditions += ["part == 0"] * (not same(geometry.split, 1))
            conditions.append(f"j < {text.size(geometry.edge.extent)}")
        else:
            step = plan.along * (plan.split if geometry.work.over else 1)
            skipped = f"({stretch.first} + i)" if stretch.first else "i"
            text.line(f"const {index} j = first + {skipped} * {step};")
            limit = "packs" if geometry.peel is not None else text.size(geometry.swept.extent)
            certain = geometry.certain_items - stretch.first
            if partial or not isinstance(stretch.count, int) or certain <= 0:
                conditions.append(f"j < {limit}")
            elif certain < stretch.count:
                conditions.append(
                    f"(i < {certain} || j < {limit})" if stretch.home != "memory" else f"j < {limit}"
                )
        with text.block(f"if ({' && '.join(conditions)})" if conditions else None):
            yield self.scope(outer)

    def reserve(self, outer: Values, values: Sequence[Expr], in_registers: bool = False) -> None:
        """Declares room for each item's values."""
        text, scope, threads = outer.text, self.scope(outer), self.geometry.threads
        count, stages = int(self.stretch.count), self.geometry.plan.stages
        for e in values:
            name = text.fresh("held")
            if in_registers or self.stretch.home == "registers":
                text.line(f"{scope.pack_type(e)} {name}[{count}];")
                self.packs[e] = f"{name}[i]"
                self.in_registers.add(e)
            else:
                nbytes = max(stages, 1) * count * threads * scope.pack_width(e) * held_dtype(e).itemsize
                text.shared(scope.pack_type(e), name, nbytes, " + threadIdx.x")
                self.packs[e] = f"{name}[{f'(stage * {count} + i)' if stages > 1 else 'i'} * {threads}]"

    def can_fetch(self, outer: Values, e: Expr, in_registers: bool = False) -> bool:
        """Whether a value can go to its place without being computed."""
        if not isinstance(e, Load) or e.operands:
            return False
        scope = self.scope(outer)
        form = scope.form(e)
        if in_registers or self.stretch.home == "registers":
            return form != Form.SCATTERED
        return (
            form in (Form.ALIGNED, Form.SCALAR) and not e.mask and scope.pack_width(e) * e.dtype.itemsize >= 4
        )

    def missing(self, outer: Values) -> list[Expr]:
        return [e for e in self.packs if e not in self.filled and self.can_fetch(outer, e)]

    def fetch(self, outer: Values, loads: Sequence[Expr]) -> None:
        """Starts all these loads, for all items."""
        if loads:
            long = self.in_registers.isdisjoint(loads) and self.stretch.count > 2 * _MOST_UNROLLED
            with outer.text.block(f"{'NO_' * long}UNROLL for (int i = 0; i < {self.stretch.count}; i++)"):
                self.fetch_item(outer, loads)

    def fetch_item(self, outer: Values, loads: Sequence[Expr]) -> None:
        text, count = outer.text, int(self.stretch.count)
        copies = self.in_registers.isdisjoint(loads)
        with self.item(outer) as scope:
            for load in loads:
                assert isinstance(load, Load)
                place = self.packs[load]
                if copies:
                    text.line(f"copy_pack_async(&{place}, {scope.address(load, scope.varies(load))});")
                else:
                    text.line(f"{place} = {scope.load_pack(load)};")
        if copies and self.geometry.plan.stages < 2:
            # Copies arrive in batches, so that work on the first overlaps with the flight of the others.
            text.line(f"if ((i + 1) % {self._batch} == 0 || i == {count - 1}) commit_copies();")
            self.in_flight = -(-count // self._batch)
        self.filled.update(loads)

    @contextmanager
    def each(self, outer: Values, number: int) -> Iterator[Values]:
        """The scope of each item of a sweep in turn, with the large loads done in batches ahead of it."""
        sweeps = self.geometry.work.sweeps
        roots, is_last = sweeps[number].roots, number == len(sweeps) - 1
        geometry, text, count = self.geometry, outer.text, self.stretch.count
        exprs = [
            e for e in walk(roots, lambda e: e in self.filled or e in outer.names) if e not in outer.names
        ]
        loads = [
            e for e in exprs if isinstance(e, Load) and e in geometry.work.large and e not in self.filled
        ]
        batch, in_flight, self.in_flight = self._batch, self.in_flight, 0
        # Arrays of registers need constant indices.
        unrolled = self.stretch.home == "registers" or bool(geometry.work.sides or self.in_registers)
        unrolled |= isinstance(count, int) and count <= (batch if loads else _MOST_UNROLLED)
        if unrolled and not loads and not in_flight:
            batch = int(count)
        whole = same(count, batch)
        slot = "i" if whole else "u"
        partial = not isinstance(count, int) or count % batch != 0

        @contextmanager
        def batched(afterwards: str = "") -> Iterator[Values]:
            with text.block(f"UNROLL for (int {slot} = 0; {slot} < {batch}; {slot}++)"):
                if not whole:
                    text.line(f"const {text.index_type} i = start + u;")
                if partial and self.stretch.home != "memory":
                    text.line(f"if (i >= {count}) break;")
                with self.item(outer, partial and self.stretch.home == "memory") as scope:
                    yield scope
                if afterwards:
                    text.line(afterwards)

        size, index = text.size(count), text.index_type
        if number % 2 and self.stretch.home == "memory":
            loop = f"for ({index} start = ({size} - 1) / {batch} * {batch}; start >= 0; start -= {batch})"
        else:
            loop = f"for ({index} start = 0; start < {size}; start += {batch})"
        with text.block("" if whole else f"{'UNROLL' if unrolled else 'NO_UNROLL'} {loop}"):
            names = self._load_batch(outer, loads, batch, slot, batched())
            if in_flight == 1:
                text.line("wait_copies<0>();")
            elif in_flight:
                text.line(f"wait_copies_up_to<{min(in_flight - 1, 7)}>({in_flight - 1} - start / {batch});")
            with batched(self.afterwards if is_last else "") as scope:
                scope.names |= names
                for e in exprs:
                    if e in self.filled:
                        name = text.fresh("x")
                        text.line(f"auto {name} = {self.packs[e]};")
                        if e in self.in_registers and held_dtype(e).itemsize < 4:
                            text.line(f"keep_packed({name});")
                        scope.names[e] = scope.lane_of(e, name)
                yield scope

    def _load_batch(
        self,
        outer: Values,
        loads: list[Load],
        batch: int,
        slot: str,
        loop: AbstractContextManager[Values],
    ) -> dict[Expr, str]:
        if not loads:
            return {}
        text, probe = outer.text, self.scope(outer)
        arrays = {load: text.fresh("x") for load in loads}
        scattered = [load for load in loads if probe.form(load) == Form.SCATTERED]
        for load, array in arrays.items():
            if load in scattered:
                text.line(f"{text.value_type(load.dtype)} {array}[{batch}][{probe.frame.width}];")
            else:
                text.line(f"{probe.pack_type(load)} {array}[{batch}];")
        with loop as scope:
            for load, array in arrays.items():
                if load not in scattered:
                    text.line(f"{array}[{slot}] = {scope.load_pack(load)};")
                    scope.names[load] = scope.lane_of(load, f"{array}[{slot}]")
            if scattered:
                with scope.lanes(scattered) as lane:
                    for load in scattered:
                        text.line(f"{arrays[load]}[{slot}][k] = {lane.names[load]};")
        return {load: probe.lane_of(load, f"{array}[{slot}]") for load, array in arrays.items()}

    @contextmanager
    def saving(self, scope: Values, values: Sequence[Expr]) -> Iterator[list[tuple[Expr, str]]]:
        """Gives the element that the loop over lanes must assign for each value, then puts the packs away."""
        text = scope.text
        arrays = {e: text.fresh("y") for e in values}
        for e, array in arrays.items():
            text.line(f"{text.value_type(e.dtype)} {array}[{scope.pack_width(e)}];")
        yield [(unrounded(e), scope.lane_of(e, array)) for e, array in arrays.items()]
        for e, array in arrays.items():
            text.line(f"{self.packs[e]} = pack<{text.stored_type(held_dtype(e))}>({array});")
