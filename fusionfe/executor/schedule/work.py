"""The order of a nest's work: its sweeps, the reductions that end each, and the values that outlive one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.ir.expr import DRAWS, Expr, Field, Folded, Literal, Op, Reduced, RowOp, RowResult, walk
from fusionfe.ir.graph import CallerMemory, Write
from fusionfe.ir.index import Axis
from fusionfe.ir.nest import Nest, Store, instructions
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

Axes = frozenset[Axis]

_WORTH_KEEPING = 4  # instructions


@dataclass
class Phase:
    """Work that needs no combine in its midst. It is a sweep, or is done once for all of a thread's items."""

    is_sweep: bool
    reductions: list[Reduced] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @cached_property
    def roots(self) -> list[Expr]:
        inputs = [value for reduction in self.reductions for value in reduction.inputs]
        return inputs + [root for store in self.stores for root in store.roots]

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk(self.roots, is_result)


def is_result(e: Expr) -> bool:
    return isinstance(e, Field)


def narrowest_dtype(e: Expr) -> torch.dtype:
    """The narrowest dtype known to hold the value exactly: a masked bf16 gradient is still a bf16."""
    if not isinstance(e, Op) or e.dtype != torch.float32:
        return e.dtype
    # A product with a 0 or 1, or a choice between a value and 0.
    neutral = {"mul": _is_mask, "where": _is_zero}.get(e.name)
    match [x for x in e.inputs[-2:] if not neutral(x)] if neutral else ():
        case [Op(name="cast", inputs=(Expr(dtype=torch.bfloat16 | torch.float16) as narrow,))]:
            return narrow.dtype
    return e.dtype


def _new_bytes(values: Iterable[Expr], kept: Collection[Expr]) -> int:
    return sum(narrowest_dtype(e).itemsize for e in values if e not in kept)


def _is_mask(e: Expr) -> bool:
    return isinstance(e, Op) and e.name == "cast" and e.inputs[0].dtype == torch.bool


def _is_zero(e: Expr) -> bool:
    return isinstance(e, Literal) and e.value == 0


def is_quantising(nest: Nest) -> bool:
    """It stores a byte or less for each element. That leaves no time to repeat arithmetic."""
    dtypes = (store.buffer.dtype for store in nest.large if isinstance(store, Store))
    return any(dtype.itemsize == 1 and dtype != torch.bool for dtype in dtypes)


def _reductions_under(roots: Iterable[Expr]) -> list[Reduced]:
    """Those whose results are used directly."""
    return [e for e in walk(roots, lambda e: isinstance(e, Reduced)) if isinstance(e, Reduced)]


def deferrable(nest: Nest) -> set[Reduced]:
    """The reductions that a second launch could finish from partial results, since this one needs none."""
    others = frozenset(nest.axes).difference
    found = {r for r in nest.reductions if REDUCTION_KINDS[r.kind].combine}
    found.difference_update(_reductions_under(value for r in nest.reductions for value in r.inputs))
    for store in nest.stores:
        used = _reductions_under(store.roots)
        if not found.issuperset(used) or any(others(r.over) != store.axes for r in used):
            found.difference_update(used)
    return found


class Work:
    """Sweeps run along `swept`. `tiled` has the axes of each dimension whose blocks never meet."""

    def __init__(self, nest: Nest, swept: Axes, tiled: tuple[Axes, ...]) -> None:
        self.nest, self.swept = nest, swept
        self.deferred = [r for r in nest.reductions if any(axes and axes <= r.over for axes in tiled)]
        """Each block leaves a partial result of these, and a second launch finishes them."""
        self.finishing_stores = self._finishing_stores() if self.deferred else []
        stores = [store for store in nest.stores if store not in self.finishing_stores]
        self.swept_stores = [store for store in stores if not store.axes.isdisjoint(swept)]
        self.final_stores = [store for store in stores if store.axes.isdisjoint(swept)]
        """Those made after all phases."""

    def _finishing_stores(self) -> list[Store]:
        nest, deferred = self.nest, set(self.deferred)
        used = {store: set(_reductions_under(store.roots)) for store in nest.stores}
        stores = [store for store in nest.stores if used[store] & deferred]
        if not deferred <= deferrable(nest) or any(not used[store] <= deferred for store in stores):
            raise Infeasible("a reduction across rows would be needed before all rows are done")
        written = {s.buffer.region for s in nest.stores if isinstance(s.buffer, Write) and s not in stores}
        later = walk((root for store in stores for root in store.roots), is_result)
        buffers = (getattr(e, "buffer", None) for e in later)
        if any(isinstance(buffer, CallerMemory) and buffer.region in written for buffer in buffers):
            raise Infeasible("a second launch would read an input that the first has overwritten")
        return stores

    def is_swept(self, e: Expr) -> bool:
        """Whether a value differs between items, or a reduction takes them in."""
        return not self.swept.isdisjoint(e.over | e.axes if isinstance(e, Reduced) else e.axes)

    @cached_property
    def phases(self) -> list[Phase]:
        ready: dict[Expr, int] = {}  # how many combines lie on the longest path to the value
        for e in self.nest.exprs if self.nest.reductions else ():
            ready[e] = max((ready[operand] for operand in e.operands), default=0) + is_result(e)
        phases: dict[tuple[int, bool], Phase] = {}

        def phase(level: int, is_sweep: bool) -> Phase:
            return phases.setdefault((level, is_sweep), Phase(is_sweep))

        for reduction in self.nest.reductions:
            phase(ready[reduction], self.is_swept(reduction)).reductions.append(reduction)
        levels = {store: max(ready.get(root, 0) for root in store.roots) for store in self.swept_stores}
        last = max([*levels.values(), *(level for level, is_sweep in phases if is_sweep)], default=0)
        for store, level in levels.items():
            # An earlier sweep may not overwrite what a later one reads again.
            phase(last if isinstance(store.buffer, Write) else level, True).stores.append(store)
        return [phases[key] for key in sorted(phases)]

    @cached_property
    def sweeps(self) -> list[Phase]:
        return [phase for phase in self.phases if phase.is_sweep]

    @cached_property
    def late(self) -> set[Expr]:
        """What cannot be loaded ahead: it needs a scan, a sort or a fold, or is inside a fold."""
        late: set[Expr] = set()
        if self.nest.row_ops or self.nest.folds:
            bound = {fold.axis for fold in self.nest.folds}
            for e in self.nest.exprs:
                if (
                    isinstance(e, RowOp | Folded)
                    or not late.isdisjoint(e.operands)
                    or not bound.isdisjoint(e.axes)
                ):
                    late.add(e)
        return late

    def _needs(self, number: int, kept: Collection[Expr], loads_only: bool) -> dict[Expr, None]:
        """Values of earlier sweeps from which this one gets its own, in the fewest bytes beyond `kept`."""
        sweep, large = self.sweeps[number], set(self.nest.large)
        earlier = {e for before in self.sweeps[:number] for e in before.exprs}

        def is_better(e: Expr, need: Collection[Expr]) -> bool:
            own, theirs = _new_bytes([e], kept), _new_bytes(need, kept)
            if own != theirs or not self._is_quantising:
                return own < theirs
            repeated = walk([e], lambda x: x in large or not self.is_swept(x))
            return (
                sum(instructions(x.name) for x in repeated if isinstance(x, Op) and self.is_swept(x))
                >= _WORTH_KEEPING
            )

        needs: dict[Expr, dict[Expr, None]] = {}
        for e in (e for e in sweep.exprs if self.is_swept(e) and not is_result(e)):
            need: dict[Expr, None] = {}
            for operand in e.operands:
                if more := needs.get(operand):
                    need = need | more if need else more
            if e in earlier and (
                e in large
                or isinstance(e, RowResult)
                or (isinstance(e, Op) and e.name in DRAWS)
                or (need and not loads_only and is_better(e, need))
            ):
                need = {e: None}
            needs[e] = need
        return {value: None for root in sweep.roots for value in needs.get(root, ())}

    @cached_property
    def _is_quantising(self) -> bool:
        return is_quantising(self.nest)

    @cached_property
    def persistent(self) -> list[Expr]:
        """The fewest bytes from which later sweeps get their values without reading or drawing again."""
        kept: dict[Expr, None] = {}
        # Loads win ties, as they can be copied without passing through registers, unless instructions count.
        for number in range(1, len(self.sweeps)):
            choices = [self._needs(number, kept, only != self._is_quantising) for only in (True, False)]
            kept.update(min(choices, key=lambda need: _new_bytes(need, kept)))
        return list(kept)

    @cached_property
    def successors(self) -> dict[Expr, Expr]:
        """For a persistent value, one that takes its place because the last sweep needs nothing else.

        So a row is normalised once, and not again to be quantised.
        """
        if len(self.sweeps) < 3 or not self._is_quantising:
            return {}
        new, *others = self._needs(len(self.sweeps) - 1, (), loads_only=False) or [None]
        early = {e for sweep in self.sweeps[:-2] for e in sweep.exprs}
        if new is None or others or new in early or new in self.persistent:
            return {}
        alike = (
            e for e in self.persistent if (e.axes, narrowest_dtype(e)) == (new.axes, narrowest_dtype(new))
        )
        return dict.fromkeys(itertools.islice(filter(early.__contains__, alike), 1), new)

    @property
    def persistent_bytes(self) -> int:
        """For each element."""
        return sum(narrowest_dtype(e).itemsize for e in self.persistent)


work_of = functools.lru_cache(maxsize=64)(Work)
"""The heuristics and each schedule that they propose ask for the same."""
