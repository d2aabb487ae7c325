"""Emits scalar expressions for one pack: what all lanes share once, the rest in a loop over the lanes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from fusionfe.executor.emit.precision import APPROXIMATIONS
from fusionfe.executor.emit.text import Service, Text, constant, is_narrow
from fusionfe.executor.nest import Access, Store
from fusionfe.executor.plan.space import Form, Frame
from fusionfe.executor.plan.work import held_dtype
from fusionfe.ir.expr import (
    DRAWS,
    Clamped,
    Expr,
    Field,
    GeneratorState,
    Holds,
    Literal,
    Load,
    Mask,
    Op,
    Parameter,
    Position,
    walk,
)
from fusionfe.ir.index import Atom, Axis, Div, Index, Loaded, at
from fusionfe.ir.sizes import same, value_of
from fusionfe.records.dtypes import compute_dtype
from fusionfe.records.elementwise import cuda_expression


@dataclass
class Values:
    """A C++ scope. `names` has the code for each expression that is visible in it."""

    text: Text
    frame: Frame
    approximate: set[Expr]
    results_vary: bool  # Each lane has its own reduction results.
    may_be_idle: bool  # Unless `active`, a thread's reduction results mean nothing.
    names: dict[Expr, str] = field(default_factory=dict)
    _varies: dict[Expr, bool] = field(default_factory=dict)

    def inner(self, frame: Frame | None = None) -> Values:
        varies = self._varies if frame is None else {}
        return replace(self, frame=frame or self.frame, names=dict(self.names), _varies=varies)

    def varies(self, root: Expr) -> bool:
        """Whether lanes differ in it."""
        known = self._varies
        for e in walk([root], lambda e: e in known or isinstance(e, Field)):
            if isinstance(e, Field):
                known[e] = self.results_vary
            elif e not in known:
                known[e] = any(known[operand] for operand in e.operands) or self._own_lanes(e)
        return known[root]

    def _own_lanes(self, e: Expr) -> bool:
        """Where its mask fails, a load or an index may have any value, so also that of another lane."""
        if isinstance(e, Holds):
            return self._splits_packs(e.mask)
        plain = [e.offset] if isinstance(e, Load) else () if isinstance(e, Clamped) else e.indices
        return self.frame.has_lane(*map(self.frame.place, plain))

    def _splits_packs(self, mask: Mask) -> bool:
        return self.frame.has_lane(*self.frame.conditions(mask) or ())

    def form(self, access: Access) -> Form:
        if isinstance(access, Load) and any(map(self.varies, access.operands)):
            return Form.SCATTERED
        return self.frame.form(access)

    def index(self, index: Index) -> str:
        """Code for an index that is in the frame's variables already."""
        parts = []
        for atom, c in sorted(index.terms.items(), key=lambda term: -value_of(term[1])):
            sign, c = ("-", -c) if isinstance(c, int) and c < 0 else ("+", c)
            parts.append(f"{sign} {self._atom(atom)}" + ("" if same(c, 1) else f" * {self.text.size(c)}"))
        if not same(index.constant, 0) or not parts:
            parts.append(f"+ {self.text.size(index.constant)}".replace("+ -", "- "))
        return " ".join(parts).removeprefix("+ ")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return "i64(k)" if atom.name == "k" and self.text.index_type == "i64" else atom.name
        if isinstance(atom, Loaded):
            return self.names[atom.value]
        return self.text.divide("udiv" if isinstance(atom, Div) else "umod", self.index(atom.of), atom.by)

    def condition(self, mask: Mask) -> str:
        conditions = self.frame.conditions(mask)
        if conditions is None:
            return "false"
        return " && ".join(map(self._comparison, conditions)) or "true"

    def _comparison(self, condition: Index) -> str:
        if not isinstance(condition.constant, int):
            return f"{self.index(condition)} >= 0"
        terms = condition - condition.constant
        if all(value_of(c) < 0 for c in terms.terms.values()):
            return f"{self.index(terms * -1)} < {condition.constant + 1}"
        return f"{self.index(terms)} >= {-condition.constant}"

    def address(self, access: Access, of_pack: bool = False) -> str:
        offset = self.frame.place(access.offset)
        code = self.index(offset - at(self.frame.lane) if of_pack else offset)
        pointer = self.text.pointer(access.buffer)
        return pointer if code == "0" else f"{pointer} + ({code})" if " " in code else f"{pointer} + {code}"

    def _by_lane(self, mask: Mask) -> str:
        return f"[&](int k) {{ return {self.condition(mask)}; }}"

    def _is_wanted(self, e: Load | Clamped) -> str:
        if self.varies(e) or not self._splits_packs(e.mask):
            return self.condition(e.mask)
        return f"any_lane<{self.frame.width}>({self._by_lane(e.mask)})"

    def _masked(self, load: Load, code: str, type: str) -> str:
        condition = self._is_wanted(load)
        return code if condition == "true" else f"{condition} ? {code} : {type}{{}}"

    def pack_width(self, e: Expr) -> int:
        return self.frame.width if self.varies(e) else 1

    def pack_type(self, e: Expr) -> str:
        return f"Pack<{self.text.stored_type(held_dtype(e))}, {self.pack_width(e)}>"

    def lane_of(self, e: Expr, pack: str) -> str:
        return f"{pack}[{'k' if self.varies(e) else 0}]"

    def load_pack(self, load: Load) -> str:
        """Code for the whole pack of a load that is not scattered."""
        self.compute(load.operands)
        form = self.form(load)
        if form == Form.ALIGNED and self._splits_packs(load.mask):
            return f"load_lanes<{self.frame.width}>({self.address(load, True)}, {self._by_lane(load.mask)})"
        function = f"{'load_unaligned' if form == Form.UNALIGNED else 'load_pack'}<{self.pack_width(load)}>"
        return self._masked(
            load, f"{function}({self.address(load, form != Form.SCALAR)})", self.pack_type(load)
        )

    def _pending(self, roots: Iterable[Expr]) -> list[Expr]:
        return [e for e in walk(roots, self.names.__contains__) if e not in self.names]

    def compute(self, roots: Iterable[Expr]) -> None:
        """Names the roots for the rest of this scope. Those that vary by lane are kept in arrays."""
        roots = list(dict.fromkeys(roots))
        self._share(roots)
        arrays = {e: self.text.fresh("v") for e in roots if e not in self.names}
        if arrays:
            for e, array in arrays.items():
                self.text.line(f"{self.text.value_type(e.dtype)} {array}[{self.frame.width}];")
            with self.lanes(arrays) as lane:
                for e, array in arrays.items():
                    self.text.line(f"{array}[k] = {lane.names[e]};")
            self.names |= {e: f"{array}[k]" for e, array in arrays.items()}

    def _share(self, roots: Iterable[Expr]) -> None:
        for e in self._pending(roots):
            if not self.varies(e):
                self._define(e)
            elif isinstance(e, Load) and self.form(e) != Form.SCATTERED:
                code, name = self.load_pack(e), self.text.fresh("x")
                self.text.line(f"const auto {name} = {code};")
                self.names[e] = f"{name}[k]"

    @contextmanager
    def lanes(self, roots: Iterable[Expr]) -> Iterator[Values]:
        """A scope inside the loop over lanes, in which the roots have names."""
        roots = list(roots)
        self._share(roots)
        lane = self.inner()
        width = self.frame.width
        with self.text.block(f"UNROLL for (int k = 0; k < {width}; k++)" if width > 1 else None):
            for e in lane._pending(roots):
                lane._define(e)
            yield lane

    @property
    def k(self) -> str:
        return "k" if self.frame.width > 1 else "0"

    def _define(self, e: Expr) -> None:
        code = self._code(e)
        if isinstance(e, Literal) or code.isidentifier() or code in self.names.values():
            self.names[e] = code
        else:
            self.names[e] = name = self.text.fresh("v")
            type = self.text.index_type if isinstance(e, Clamped) else self.text.value_type(e.dtype)
            self.text.line(f"const {type} {name} = {code};")

    def _code(self, e: Expr) -> str:
        text = self.text
        type = text.value_type(e.dtype)
        if isinstance(e, Op):
            return self._operation(e, type)
        if isinstance(e, Literal):
            return constant(e.value, e.dtype)
        if isinstance(e, Load):
            return self._masked(e, f"load({self.address(e)})", type)
        if isinstance(e, Position):
            return f"{type}({self.index(self.frame.place(e.index))})"
        if isinstance(e, Holds):
            return self.condition(e.mask)
        if isinstance(e, Clamped):
            flag = text.parameter(Service("index_flag"), "int*", "P", "index_flag")
            used = ("active && " * self.may_be_idle + self._is_wanted(e)).removesuffix(" && true")
            arguments = f"{self.names[e.value]}, {text.size(e.extent)}, {used}, {flag}"
            return f"checked_index<{text.index_type}>({arguments})"
        if isinstance(e, Parameter):
            return text.parameter(e, type, "d" if e.dtype.is_floating_point else "q", "scalar")
        assert isinstance(e, GeneratorState)
        given = text.parameter(Service(e.field), "u64", "Q", e.field)
        if e.field == "offset":
            return given
        drawn = text.parameter(Service("seed_tensor"), "const u64*", "P", "seed_tensor")
        return f"{drawn} ? load({drawn}) : {given}"

    def _operation(self, e: Op, type: str) -> str:
        names = [self.names[value] for value in e.inputs]
        compute = compute_dtype(e.inputs[-1].dtype)
        if e.name in DRAWS:
            return self._draw(e, type)
        if e in self.approximate:
            self.text.headers.add("approximate.cuh")
            return APPROXIMATIONS[e.name].format(*names)
        self.text.headers.add("math.cuh")
        if e.name != "cast":
            return cuda_expression(e.name, compute).format(*names)
        code = names[0] if compute == compute_dtype(e.dtype) else f"convert<{type}>({names[0]})"
        return f"round_to<{self.text.stored_type(e.dtype)}>({code})" if is_narrow(e.dtype) else code

    def _draw(self, e: Op, type: str) -> str:
        """One Philox block serves several lanes, if the compiler can see that they have the same one."""
        seed, offset, position = e.inputs
        assert isinstance(position, Position)
        per_block, flat = 16 // e.dtype.itemsize, self.frame.place(position.index)
        # Under a mask, a pack's first lane may lie before the first element, and `udiv` takes no negatives.
        if self.frame.starts_on_multiple(position.index, per_block) and flat.bounds[0] >= 0:
            lane = at(self.frame.lane)
            first = self.text.divide("udiv", self.index(flat - lane), per_block)
            block, word = f"{first} + {self.index(lane // per_block)}", lane % per_block
        else:
            block, word = self.index(flat // per_block), flat % per_block
        self.text.headers.add("random.cuh")
        bits = f"philox({self.names[seed]}, {self.names[offset]}, u64({block}))"
        return f"{e.name}_{type}({bits}, int({self.index(word)}))"

    @contextmanager
    def storing(
        self, stores: Sequence[Store], roots: Iterable[Expr], hint: str, once: Iterable[Axis]
    ) -> Iterator[Values]:
        """Like `lanes`, and makes the stores. One that lacks an axis of `once` is made where that is zero."""
        text, width = self.text, self.frame.width
        masks = {s: tuple(at(axis) * -1 for axis in once if axis not in s.axes) for s in stores}
        arrays = {s: text.fresh("y") for s in stores if not masks[s] and self.form(s) == Form.ALIGNED}
        for store, array in arrays.items():
            text.line(f"{text.value_type(store.buffer.dtype)} {array}[{width}];")
        with self.lanes([*roots, *(unrounded(store.value) for store in stores)]) as lane:
            yield lane
            for store in stores:
                value = lane.names[unrounded(store.value)]
                if store in arrays:
                    text.line(f"{arrays[store]}[k] = {value};")
                else:
                    condition = self.condition(masks[store])
                    guard = "" if condition == "true" else f"if ({condition}) "
                    text.line(f"{guard}store({self.address(store)}, {value});")
        function = "store_pack" if hint == "CACHED" else f"store_pack<{hint}>"
        for store, array in arrays.items():
            packed = f"pack<{text.stored_type(store.buffer.dtype)}>({array})"
            text.line(f"{function}({self.address(store, True)}, {packed});")


def unrounded(e: Expr) -> Expr:
    """Storing or packing a float rounds it, so a cast that does the same is not needed."""
    rounds = isinstance(e, Op) and e.name == "cast" and is_narrow(e.dtype)
    return e.operands[0] if rounds and e.operands[0].dtype == torch.float32 else e
