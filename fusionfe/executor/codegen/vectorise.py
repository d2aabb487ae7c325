"""Turns what a loop over lanes does to neighbouring elements into one access before or after the loop."""

from __future__ import annotations

from dataclasses import replace

from fusionfe.executor.codegen.builder import array_of, element
from fusionfe.executor.codegen.kernel_ir import (
    Accumulate,
    Allocate,
    Array,
    Body,
    Copy,
    Element,
    For,
    If,
    Let,
    Loop,
    Statement,
    StoreVector,
    Vector,
    actions,
    read_buffer,
    written_buffers,
)
from fusionfe.executor.codegen.precision import saturates
from fusionfe.executor.schedule.space import Form, form_of, window_of
from fusionfe.ir.expr import Expr, Load
from fusionfe.ir.index import Axis, Index, at
from fusionfe.ir.nest import Store
from fusionfe.ir.sizes import same


class _Lanes:
    def __init__(self, loop: For) -> None:
        self.loop, self.lane = loop, at(loop.axis)
        self.before: list[Statement] = []
        self.inside: list[Statement] = []
        self.after: list[Statement] = []
        self.evaluated: set[Expr] = set()  # inside the loop
        self.window_lanes: dict[int, Axis] = {}
        self.written = {buffer for statement in actions(loop.body) for buffer in written_buffers(statement)}

    def is_invariant(self, e: Expr) -> bool:
        """Hoisting leaves a read of the chip where it is needed, which may be inside this loop."""
        is_same = self.loop.axis not in e.axes and self.evaluated.isdisjoint(e.operands)
        return is_same and read_buffer(e) not in self.written

    def form(self, access: Load) -> Form:
        """Arrays of computed values have no vectors."""
        is_plain = isinstance(access.buffer, Array) and not access.buffer.width
        if is_plain or not self.evaluated.isdisjoint(access.operands):
            return Form.SCATTERED
        return form_of(access, self.loop.axis, self.loop.peeling)

    def vector(self, load: Expr) -> Vector | None:
        if not isinstance(load, Load) or (form := self.form(load)) not in (Form.ALIGNED, Form.UNALIGNED):
            return None
        first = load.offset - self.lane
        return Vector(load.dtype, self.loop.axis, load.buffer, first, load.mask, form == Form.ALIGNED)

    def window(self, load: Load) -> Vector | None:
        """It needs no mask, since it lies in the buffer."""
        if isinstance(load.buffer, Array) or not (window := window_of(load, self.loop.axis)):
            return None
        first, length = window
        return Vector(
            load.dtype, self.window_lanes.setdefault(length, Axis(length)), load.buffer, first, (), True
        )

    def forwards(self, access: Expr) -> tuple[Expr, Index]:
        """With its lanes reversed if it runs backwards, as a flip's does. And where a lane then is."""
        if not isinstance(access, Load) or not same(access.offset.terms.get(self.loop.axis, 0), -1):
            return access, self.lane
        mirrored = {self.loop.axis: self.lane * -1 + (self.loop.axis.extent - 1)}
        if access.operands or any(self.loop.axis in condition.atoms() for condition in access.mask):
            return access, self.lane
        turned = Load(access.dtype, access.buffer, access.offset.substitute(mirrored), access.mask)
        return turned, mirrored[self.loop.axis]

    def take_load(self, let: Let) -> bool:
        load, lane = self.forwards(let.evaluated)
        vector = self.vector(load)
        if vector is None and isinstance(load := let.evaluated, Load) and (vector := self.window(load)):
            lane = load.offset - vector.offset
        if vector:
            self.before += [] if Let(vector) in self.before else [Let(vector)]
            self.inside.append(Let(let.value, Element(vector.dtype, vector, lane)))
        return vector is not None

    def take_store(self, store: Store) -> bool:
        address, lane = self.forwards(store.address)
        assert isinstance(address, Load)
        is_ragged = any(self.loop.axis in condition.atoms() for condition in store.mask)
        if is_ragged or self.form(address) != Form.ALIGNED or (store.combine and not store.is_atomic):
            return False
        target = Load(address.dtype, address.buffer, address.offset - self.lane, address.mask)
        values = self.collected(
            store.value, target if store.value.dtype.is_floating_point else store.value, lane
        )
        self.after.append(StoreVector(target, values, store.combine, saturates(store.value)))
        return True

    def collected(self, value: Expr, like: Expr, lane: Index) -> Array:
        """An array with each lane's value."""
        array = array_of("lanes", like.dtype, int(self.loop.axis.extent))
        self.before.append(Allocate(array))
        self.inside.append(Store(array, lane, value))
        return array

    def take(self, statement: Statement) -> None:
        lane = self.loop.axis
        match statement:
            case Let() if self.is_invariant(statement.evaluated):
                self.before.append(statement)
                return
            case Let() if self.take_load(statement):
                pass
            case Copy() if vector := self.vector(statement.source):
                first = element(statement.target.buffer, statement.target.offset - self.lane)
                self.before.append(Copy(first, vector, statement.asynchronous))
            case Copy() if not statement.asynchronous and self.forwards(statement.source)[1] != self.lane:
                self.take(Let(statement.source))
                self.take(Store(statement.target.buffer, statement.target.offset, statement.source))
            case Store() if self.take_store(statement):
                pass
            case Accumulate() if lane not in statement.states.axes:
                arrays = (
                    self.collected(value, value, self.lane)
                    for value in statement.inputs
                    if isinstance(value, Expr)
                )
                self.after.append(replace(statement, inputs=tuple(arrays)))
            case _:
                self.inside.append(statement)
        if isinstance(statement, Let):
            self.evaluated.add(statement.value)


def vectorise(body: Body) -> Body:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For) and statement.kind == Loop.LANES:
            lanes = _Lanes(statement)
            for inner in statement.body:
                lanes.take(inner)
            loop = [For(statement.axis, Loop.LANES, tuple(lanes.inside))] if lanes.inside else []
            result += (*lanes.before, *loop, *lanes.after)
        elif isinstance(statement, For):
            result.append(
                For(statement.axis, statement.kind, vectorise(statement.body), limit=statement.limit)
            )
        elif isinstance(statement, If):
            result.append(If(statement.condition, vectorise(statement.body)))
        else:
            result.append(statement)
    return tuple(result)
