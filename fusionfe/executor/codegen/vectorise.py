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
    read_buffer,
    written_buffers,
)
from fusionfe.executor.schedule.space import Form, form_of
from fusionfe.ir.expr import Expr, Load
from fusionfe.ir.index import at
from fusionfe.ir.nest import Store


class _Lanes:
    def __init__(self, loop: For) -> None:
        self.loop, self.lane = loop, at(loop.axis)
        self.before: list[Statement] = []
        self.inside: list[Statement] = []
        self.after: list[Statement] = []
        self.evaluated: set[Expr] = set()  # inside the loop
        self.written = {buffer for statement in loop.body for buffer in written_buffers(statement)}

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

    def collected(self, value: Expr, like: Expr) -> Array:
        """An array with each lane's value."""
        array = array_of("lanes", like.dtype, int(self.loop.axis.extent))
        self.before.append(Allocate(array))
        self.inside.append(Store(array, self.lane, value))
        return array

    def take(self, statement: Statement) -> None:
        lane = self.loop.axis
        match statement:
            case Let() if self.is_invariant(statement.evaluated):
                self.before.append(statement)
                return
            case Let() if vector := self.vector(statement.evaluated):
                self.before.append(Let(vector))
                self.inside.append(Let(statement.value, Element(vector.dtype, vector, self.lane)))
            case Copy() if vector := self.vector(statement.source):
                first = element(statement.target.buffer, statement.target.offset - self.lane)
                self.before.append(Copy(first, vector, statement.asynchronous))
            case Store() if self.form(statement.address) == Form.ALIGNED and not any(
                lane in condition.atoms() for condition in statement.mask
            ):
                target = Load(
                    statement.buffer.dtype, statement.buffer, statement.offset - self.lane, statement.mask
                )
                self.after.append(StoreVector(target, self.collected(statement.value, target)))
            case Accumulate() if lane not in statement.states.axes:
                arrays = (
                    self.collected(value, value) for value in statement.inputs if isinstance(value, Expr)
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
            result.append(For(statement.axis, statement.kind, vectorise(statement.body)))
        elif isinstance(statement, If):
            result.append(If(statement.condition, vectorise(statement.body)))
        else:
            result.append(statement)
    return tuple(result)
