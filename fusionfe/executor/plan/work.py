"""What a nest asks of any plan: its sweeps, the combines between them, and the values that outlive one."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch

from fusionfe.executor.nest import Access, Nest, Store
from fusionfe.ir.expr import DRAWS, Expr, Field, Literal, Load, Op, Reduced, walk
from fusionfe.ir.graph import Write
from fusionfe.ir.index import Axis


@dataclass
class Sweep:
    """One pass over the reduced axes."""

    reductions: list[Reduced] = field(default_factory=list)  # combined when the pass ends
    sides: list[Reduced] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def roots(self) -> list[Expr]:
        inputs = [value for reduction in (*self.reductions, *self.sides) for value in reduction.inputs]
        return inputs + [store.value for store in self.stores]

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk(self.roots, is_result)


def is_result(e: Expr) -> bool:
    return isinstance(e, Field)


def held_dtype(e: Expr) -> torch.dtype:
    """The narrowest dtype known to hold the value exactly: a masked bf16 gradient is still a bf16."""
    if not isinstance(e, Op) or e.dtype != torch.float32:
        return e.dtype
    # A product with a 0 or 1, or a choice between a value and 0.
    neutral = {"mul": _is_mask, "where": _is_zero}.get(e.name)
    match [x for x in e.inputs[-2:] if not neutral(x)] if neutral else ():
        case [Op(name="cast", inputs=(Expr(dtype=torch.bfloat16 | torch.float16) as narrow,))]:
            return narrow.dtype
    return e.dtype


def _is_mask(e: Expr) -> bool:
    return isinstance(e, Op) and e.name == "cast" and e.inputs[0].dtype == torch.bool


def _is_zero(e: Expr) -> bool:
    return isinstance(e, Literal) and e.value == 0


class Work:
    """`over` are the reduced axes. `sides` are sums over all the other axes, such as a weight's gradient."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        sets = list(dict.fromkeys(reduction.over for reduction in nest.reductions))
        self.over: frozenset[Axis] = max(sets, key=lambda over: nest.order[-1] in over, default=frozenset())
        self.reductions = [r for r in nest.reductions if r.over == self.over]
        self.sides = [r for r in nest.reductions if r.over != self.over]

    @cached_property
    def finishing_stores(self) -> list[Store]:
        """Those that need a side sum. A second launch makes them."""
        needs = set[Expr](self.sides)
        for e in self.nest.exprs if self.sides else ():
            if not needs.isdisjoint(e.operands):
                needs.add(e)
        return [store for store in self.nest.stores if store.value in needs]

    def conflict(self) -> str | None:
        """Why the nest's reductions cannot share a kernel, if they cannot."""
        if not self.sides:
            return None
        others = frozenset(self.nest.axes) - self.over
        if any(side.over != others for side in self.sides) or self.nest.order[-1] not in self.over:
            return "they reduce over different axes"
        if any(side.kind != "sum" for side in self.sides):
            return "only sums can run across the rows of another reduction"
        after = walk((store.value for store in self.finishing_stores), lambda e: isinstance(e, Reduced))
        before = walk(value for reduction in self.nest.reductions for value in reduction.inputs)
        if (
            any(store.axes != self.over for store in self.finishing_stores)
            or not set(after).isdisjoint(self.reductions)
            or not set(before).isdisjoint(self.sides)
        ):
            return "a sum across rows would be needed before all rows are done"
        return None

    @cached_property
    def group_stores(self) -> list[Store]:
        """Those made once for each group of reduced elements, after all sweeps."""
        return [store for store in self.nest.stores if self.over and store.axes.isdisjoint(self.over)]

    @cached_property
    def sweeps(self) -> list[Sweep]:
        ready: dict[Expr, int] = {}  # the first sweep that can use the value
        for e in self.nest.exprs:
            ready[e] = max((ready[operand] for operand in e.operands), default=0) + is_result(e)
        stores = [
            s for s in self.nest.stores if s not in self.group_stores and s not in self.finishing_stores
        ]
        last = max(ready[e] for e in (*self.nest.reductions, *(store.value for store in stores)))
        sweeps = [Sweep() for _ in range(last + 1)]
        for reduction in self.reductions:
            sweeps[ready[reduction]].reductions.append(reduction)
        for side in self.sides:
            sweeps[ready[side]].sides.append(side)
        for store in stores:
            # An earlier sweep may not overwrite what a later one reads again.
            sweeps[last if isinstance(store.buffer, Write) else ready[store.value]].stores.append(store)
        return sweeps

    @cached_property
    def large(self) -> list[Access]:
        """The accesses that make the memory traffic."""
        sweeping = (e for sweep in self.sweeps for e in (*sweep.exprs, *sweep.stores))
        return [a for a in dict.fromkeys(sweeping) if isinstance(a, Load | Store) and self.nest.is_large(a)]

    @property
    def large_loads(self) -> list[Load]:
        return [access for access in self.large if isinstance(access, Load)]

    @cached_property
    def held(self) -> list[Expr]:
        """The fewest bytes from which later sweeps get their values without reading or drawing again."""
        held: dict[Expr, None] = {}
        earlier: set[Expr] = set()

        def new_bytes(values: dict[Expr, None]) -> float:
            return sum(held_dtype(e).itemsize for e in values if e not in held)

        def cheapest(sweep: Sweep, loads_only: bool) -> dict[Expr, None]:
            needs: dict[Expr, dict[Expr, None]] = {}
            for e in sweep.exprs:
                if is_result(e) or e.axes.isdisjoint(self.over):
                    needs[e] = {}
                    continue
                needs[e] = {value: None for operand in e.operands for value in needs[operand]}
                source = e in self.large or (isinstance(e, Op) and e.name in DRAWS)
                smaller = not loads_only and new_bytes({e: None}) < new_bytes(needs[e])
                if e in earlier and (source or smaller):
                    needs[e] = {e: None}
            return {value: None for root in sweep.roots for value in needs[root]}

        for sweep in self.sweeps:
            # Loads win ties: they can be copied without passing through registers.
            held |= min(cheapest(sweep, True), cheapest(sweep, False), key=new_bytes)
            earlier.update(sweep.exprs)
        return list(held)

    @property
    def held_bytes(self) -> int:
        """For each element."""
        return sum(held_dtype(e).itemsize for e in self.held)


def state_bytes(reductions: list[Reduced]) -> int:
    """At least the size of a C++ struct of these reductions' states."""
    fields = {"moments": 3, "softmax": 2, "argmax": 2, "argmin": 2}
    words = [8 if r.kind.startswith("arg") else max(r.dtype.itemsize, 4) for r in reductions]
    alignment = max(words)
    return sum(
        -(-fields.get(r.kind, 1) * word // alignment) * alignment for r, word in zip(reductions, words)
    )
