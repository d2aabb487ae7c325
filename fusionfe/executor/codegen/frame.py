"""Rewrites a nest's expressions in the variables of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from fusionfe.executor.codegen.builder import below
from fusionfe.executor.codegen.kernel_ir import AnyLane
from fusionfe.executor.codegen.precision import approximate_name, shared_quotient, unrounded
from fusionfe.executor.schedule.space import Form, Peeling, Space, form_of
from fusionfe.executor.schedule.work import is_result
from fusionfe.ir.expr import DRAWS, Clamped, Expr, Field, Holds, Load, Mask, Op, Position, literal, walk
from fusionfe.ir.index import ZERO, Axis, Div, Index, Loaded, at, open_conditions
from fusionfe.ir.nest import Store


@dataclass(frozen=True)
class Meanings:
    """What all the frames of a kernel have in common."""

    result: Callable[[Field, Index], Expr]  # where a thread finds a reduction's result, for a lane
    approximate: Collection[Expr]
    shared_divisions: Collection[Expr]
    index_dtype: torch.dtype
    has_register_tile: bool  # Its idle elements, like idle threads' results, hold garbage.


class Frame:
    """A point of a space, with a lane. `active` fails in threads whose reduction results mean nothing."""

    def __init__(
        self,
        meanings: Meanings,
        space: Space,
        positions: Sequence[Index],
        lane: Axis,
        active: Mask = (),
        peeling: Peeling | None = None,
    ) -> None:
        self.meanings, self.space, self.lane = meanings, space, lane
        self.active, self.peeling = active, peeling
        self.width = int(lane.extent)
        self._positions = dict(zip(space.axes, positions, strict=True))
        self._placed: dict[Expr, Expr] = {}
        self._indices: dict[Index, Index] = {}

    def __getitem__(self, e: Expr) -> Expr:
        return self._placed.get(e) or self.place([e])[0]

    def give(self, e: Expr, placed: Expr) -> None:
        """Says where the thread has a value that other code has computed."""
        self._placed[e] = placed

    def place(self, roots: Iterable[Expr]) -> list[Expr]:
        roots, placed = list(roots), self._placed
        for e in walk(roots, lambda e: e in placed or isinstance(e, Field)):
            if e not in placed:
                placed[e] = self._rebuilt(e)
        return [placed[root] for root in roots]

    def index(self, index: Index) -> Index:
        if index not in self._indices:
            self._indices[index] = self.space.flat(index).substitute(self._positions, self._loaded)
        return self._indices[index]

    def _loaded(self, atom: Loaded) -> Loaded:
        return Loaded(self[atom.value], atom.extent)

    def mask(self, mask: Mask) -> Mask:
        """Open conditions, free of the lane where a vector is all in or all out."""
        placed = [self.index(condition) for condition in mask]
        coarse = [condition // self.width if self._has_lane(condition) else condition for condition in placed]
        conditions = open_conditions(p if self._has_lane(c) else c for p, c in zip(placed, coarse))
        return (ZERO - 1,) if conditions is None else conditions

    def store(self, store: Store, also: Mask = ()) -> Store:
        """Made only where `also` holds, which is in the nest's axes too."""
        value = self[store.value] if store.combine else unrounded(self[store.value])
        offset, mask = self.index(store.offset), self.mask((*store.mask, *also))
        return Store(store.buffer, offset, value, mask, store.combine, store.is_atomic)

    def form(self, load: Load) -> Form:
        placed = self[load]
        assert isinstance(placed, Load)
        return form_of(placed, self.lane, self.peeling)

    def width_of(self, e: Expr) -> int:
        """How many values the lanes have between them."""
        return self.width if self.lane in self[e].axes else 1

    def _has_lane(self, index: Index) -> bool:
        return self.lane in index.atoms() or self._is_loaded_by_lane(index)

    def _is_loaded_by_lane(self, index: Index) -> bool:
        return any(isinstance(a, Loaded) and self.lane in a.value.axes for a in index.atoms())

    def _shared_mask(self, mask: Mask, is_shared: bool) -> Mask:
        """Where its mask fails, a load or an index may have any value, so also that of another lane."""
        mask = self.mask(mask)
        if is_shared and any(map(self._has_lane, mask)) and not any(map(self._is_loaded_by_lane, mask)):
            return (at(Loaded(AnyLane(torch.bool, self.lane, mask), 2)) - 1,)
        return mask

    def _rebuilt(self, e: Expr) -> Expr:
        if isinstance(e, Op):
            inputs = tuple(self._placed[value] for value in e.inputs)
            if e.name == "where" and self.space.nest.is_unrolled and self._is_zeroed_load(*inputs):
                return inputs[1]
            if e.name in DRAWS:
                return self._draw(e, *inputs)
            if e in self.meanings.shared_divisions:
                return shared_quotient(*inputs)
            return Op(e.dtype, approximate_name(e.name) if e in self.meanings.approximate else e.name, inputs)
        if isinstance(e, Load):
            return self._load(e)
        if isinstance(e, Field):
            return self.meanings.result(e, at(self.lane))
        if isinstance(e, Holds):
            return Holds(e.dtype, mask) if (mask := self.mask(e.mask)) else literal(True, torch.bool)
        if isinstance(e, Clamped):
            value = self._placed[e.value]
            mask = self._shared_mask(e.mask, self.lane not in value.axes)
            if self.active and (self.meanings.has_register_tile or any(map(is_result, walk([e], is_result)))):
                mask += self.active
            return Clamped(self.meanings.index_dtype, value, e.extent, mask)
        return e.rebuild(self._placed.__getitem__, self.index)

    def _is_zeroed_load(self, test: Expr, load: Expr, otherwise: Expr) -> bool:
        """Whether a choice repeats a load's mask, which only single elements and whole vectors heed."""
        if not (isinstance(test, Holds) and isinstance(load, Load) and set(test.mask) <= set(load.mask)):
            return False
        is_plain = not load.operands and form_of(load, self.lane) in (Form.SCALAR, Form.ALIGNED)
        return is_plain and otherwise is literal(0, load.dtype)

    def _load(self, e: Load) -> Load:
        offset = self.index(e.offset)
        mask = e.mask and self._shared_mask(e.mask, not self._has_lane(offset))
        load = Load(e.dtype, e.buffer, offset, mask)
        is_unaligned = self.peeling and form_of(load, self.lane, self.peeling) == Form.UNALIGNED
        if is_unaligned and self.space.run_start(e) is None:
            # An unaligned load also reads the margins, where a mask may fail or an index wrap round.
            # A mask on the lane keeps it to single elements, even one that always holds.
            return Load(e.dtype, e.buffer, offset, (below(at(self.lane), self.width),))
        return load

    def _draw(self, e: Op, seed: Expr, offset: Expr, position: Expr) -> Expr:
        """One Philox block serves several lanes, if the compiler can see that they have the same one."""
        assert isinstance(position, Position)
        per_block, flat, lane = 16 // e.dtype.itemsize, position.index, at(self.lane)
        block, word = flat // per_block, flat % per_block
        # Under a mask, a vector's first lane may lie before the first element, and `Div` takes no negatives.
        peeling = self.peeling if self.width % per_block == 0 else None
        if (
            peeling
            and flat.bounds[0] >= 0
            and (flat - lane - peeling.position - peeling.start).is_multiple(per_block)
        ):
            block, word = at(Div(flat - lane, per_block)) + lane // per_block, lane % per_block
        return Op(e.dtype, e.name, (seed, offset, Position(torch.int64, block), Position(torch.int32, word)))
