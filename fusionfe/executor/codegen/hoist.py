"""Evaluates each value once, in the outermost loop that it varies with.

A value that varies only with inner loops of the register tile, such as a column's scale, also leaves the
loops around them. It is computed in copies of those inner loops, and waits in an array of registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from fusionfe.executor.codegen.builder import array_of, element
from fusionfe.executor.codegen.kernel_ir import (
    Allocate,
    Array,
    Body,
    Define,
    For,
    If,
    Let,
    Loop,
    Statement,
    actions,
    read_buffer,
    used_values,
    written_buffers,
)
from fusionfe.ir.expr import Clamped, Expr, walk
from fusionfe.ir.index import Axis, Index, at, flatten
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Store

_MOST_REGISTERS = 64  # for one value


@dataclass(eq=False)
class _Scope:
    """A body that is being rebuilt."""

    body: list[Statement | _Scope] = field(default_factory=list)
    loops: tuple[For, ...] = ()  # the copied loops around it, if it has left others
    arrays: list[Array] = field(default_factory=list)
    saves: list[Store] = field(default_factory=list)
    values: set[Expr] = field(default_factory=set)  # those that it has evaluated

    @property
    def axes(self) -> list[Axis]:
        return [loop.axis for loop in self.loops]

    def finished(self) -> Iterator[Statement]:
        flat = (
            s for entry in self.body for s in (entry.finished() if isinstance(entry, _Scope) else [entry])
        )
        body: Body = (*flat, *self.saves)
        for loop in reversed(self.loops):
            defines = (s for s in loop.body if isinstance(s, Define))
            body = (For(loop.axis, loop.kind, (*defines, *body), loop.peeling),)
        yield from (*map(Allocate, self.arrays), *body)


@dataclass(eq=False)
class _Value:
    """One that can be had for as long as the open scope at `depth` lasts."""

    loops: int  # a bit for each open loop that it varies with
    scope: _Scope  # where it is evaluated
    depth: int
    fetch: Let | None  # reads it from the chip


@dataclass(eq=False)
class _OpenLoop:
    loop: For
    depth: int  # of the scope that it stands in
    moved: dict[tuple[Axis, ...], _Scope] = field(default_factory=dict)  # what goes before it
    written: set[Buffer] | None = None

    def writes(self, buffer: Buffer) -> bool:
        if self.written is None:
            inner = actions(self.loop.body)
            self.written = {
                b for s in inner for b in ([s.array] if isinstance(s, Allocate) else written_buffers(s))
            }
        return buffer in self.written


class _Hoister:
    def __init__(self) -> None:
        self.scopes: list[_Scope] = []
        self.owned: list[list[Expr]] = []  # for each open scope, the values that end with it
        self.loops: list[_OpenLoop] = []
        self.values: dict[Expr, _Value] = {}
        self.variables: dict[Axis, int] = {}  # the loops that each varies with

    def rebuild(self, body: Body) -> Body:
        scope = _Scope()
        self.scopes.append(scope)
        self.owned.append([])
        for statement in body:
            if isinstance(statement, Let):
                self._let(statement)
            elif isinstance(statement, For):
                self._for(statement, scope)
            elif isinstance(statement, If):
                scope.body.append(If(statement.condition, self.rebuild(statement.body)))
            else:
                if isinstance(statement, Define):  # It stays, so a guard around it still protects it.
                    here = 1 << len(self.loops) >> 1
                    self.variables[statement.axis] = here | self._varies(statement.index)
                for value in used_values(statement):
                    self._provide(value, scope, len(self.scopes) - 1)
                scope.body.append(statement)
        self.scopes.pop()
        for value in self.owned.pop():
            del self.values[value]
        return tuple(scope.finished())

    def _for(self, loop: For, scope: _Scope) -> None:
        for value in used_values(loop):
            self._provide(value, scope, len(self.scopes) - 1)
        self.variables[loop.axis] = 1 << len(self.loops)
        self.loops.append(opened := _OpenLoop(loop, len(self.scopes) - 1))
        body = self.rebuild(loop.body)
        self.loops.pop()
        scope.body += sorted(opened.moved.values(), key=lambda moved: len(moved.loops))
        scope.body.append(For(loop.axis, loop.kind, body, loop.peeling, loop.limit))

    def _varies(self, index: Index) -> int:
        loops = 0
        for atom in index.atoms():
            if isinstance(atom, Axis):
                loops |= self.variables.get(atom, 0)
        return loops

    def _loops_of(self, e: Expr) -> int:
        value = self.values.get(e)
        if value is None:  # a literal
            return 0
        loops = value.loops
        for loop in value.scope.loops:
            loops |= self.variables[loop.axis]
        return loops

    def _is_in_a_tile(self, e: Expr) -> bool:
        value = self.values.get(e)
        buffer = read_buffer(value.fetch.evaluated) if value and value.fetch else None
        return isinstance(buffer, Array) and buffer.exchanged

    def _let(self, let: Let) -> None:
        if let.value in self.values:
            return
        e, loops = let.evaluated, 0
        for operand in e.operands:
            loops |= self._loops_of(operand)
        if e.indices:
            for axis in e.axes:
                loops |= self.variables.get(axis, 0)
        buffer = read_buffer(e)
        is_on_chip = isinstance(buffer, Array)
        if buffer and is_on_chip:
            loops |= sum(1 << n for n, opened in enumerate(self.loops) if opened.writes(buffer))
        if isinstance(e, Clamped) and any(map(self._is_in_a_tile, walk([e]))):
            # Outside its item's guard, the thread would report whatever lies in its cell of the tile.
            loops = (1 << len(self.loops)) - 1

        # What is on the chip already is read where it is needed, and not put in another array.
        target, inner = self._target(loops, may_copy=not is_on_chip)
        scope, depth = self.scopes[-1], len(self.scopes) - 1
        if target is not None:
            opened, axes = self.loops[target], tuple(loop.axis for loop in inner)
            scope, depth = (
                opened.moved.get(axes) or opened.moved.setdefault(axes, _Scope(loops=inner)),
                opened.depth,
            )
            loops &= (1 << target) - 1
        self.values[let.value] = _Value(loops, scope, depth, let if is_on_chip else None)
        self.owned[depth].append(let.value)
        if not is_on_chip:
            for operand in e.operands:
                self._provide(operand, scope, depth)
            scope.body.append(let)
            scope.values.add(let.value)

    def _target(self, loops: int, may_copy: bool) -> tuple[int | None, tuple[For, ...]]:
        """The outermost open loop that a value can leave, and the loops inside it that must be copied."""
        found: tuple[int | None, tuple[For, ...]] = None, ()
        inner: tuple[For, ...] = ()
        registers = 1
        for n in reversed(range(len(self.loops))):
            loop = self.loops[n].loop
            if not loops >> n & 1:
                found = n, inner
            elif loop.kind in (Loop.TILE, Loop.LANES) and may_copy:
                inner, registers = (loop, *inner), registers * int(loop.axis.extent)
                if registers > _MOST_REGISTERS:
                    break
            else:
                break
        return found

    def _provide(self, e: Expr, scope: _Scope, depth: int) -> None:
        """Makes a value usable in a scope."""
        value = self.values.get(e)
        if value is None or e in scope.values or not (value.fetch or value.scope.loops):
            return
        home = value.scope
        if home.loops and not value.fetch:
            extents = [int(axis.extent) for axis in home.axes]
            array = array_of("hoisted", e.dtype, math.prod(extents))
            slot = element(array, flatten([at(axis) for axis in home.axes], extents))
            value.fetch = Let(e, slot)
            home.arrays.append(array)
            home.saves.append(Store(array, slot.offset, e))
        if not home.loops and value.depth <= depth:
            scope = home
        if value.fetch and e not in scope.values:
            scope.body.append(value.fetch)
            scope.values.add(e)


def hoist(body: Body) -> Body:
    return _Hoister().rebuild(body)
