"""Collects the statements of a kernel, and hands out its memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fusionfe.executor.codegen.kernel_ir import (
    Allocate,
    Array,
    Condition,
    Define,
    For,
    If,
    Let,
    Loop,
    Statement,
)
from fusionfe.executor.schedule.geometry import aligned16
from fusionfe.executor.schedule.space import Peeling
from fusionfe.ir.expr import Expr, Literal, Load, Op, walk
from fusionfe.ir.index import ZERO, Axis, Index, at
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.nest import Store
from fusionfe.ir.sizes import Size, same


def variable(axis: Axis) -> Index:
    """Unlike `at`, it stays even with a single value, and so keeps what depends on it inside its scope."""
    return Index({axis: 1})


def below(index: Index, limit: Size | Index) -> Index:
    """The condition `index < limit`."""
    return index * -1 + limit - 1


def element(buffer: Buffer, offset: Index = ZERO) -> Load:
    return Load(buffer.dtype, buffer, offset, ())


def array_of(name: str, dtype: torch.dtype, length: int, **fields: Any) -> Array:
    return Array(dtype, Layout((length,), (1,)), name, **fields)


def sum_of(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: Op(a.dtype, "add", (a, b)), terms)


def _is_certain(condition: Index) -> bool:
    """Whatever the symbols are, so that it takes no guard."""
    sizes = [condition.constant, *condition.terms.values()]
    extents = (atom.extent if isinstance(atom, Axis) else None for atom in condition.terms)
    return all(isinstance(size, int) for size in (*sizes, *extents)) and condition.bounds[0] >= 0


class Builder:
    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.shared_in_use = self.shared_bytes = 0
        self.zeroed: Buffer | None = None
        self.tickets: Size = 0  # counters in use for finding the last block of a team

    def emit(self, *statements: Statement) -> None:
        self.body += statements

    @contextmanager
    def loop(
        self, axis: Axis, kind: Loop, peeling: Peeling | None = None, limit: Expr | None = None
    ) -> Iterator[Index]:
        outer, self.body = self.body, []
        yield variable(axis)
        if self.body:
            outer.append(For(axis, kind, tuple(self.body), peeling, limit))
        self.body = outer

    @contextmanager
    def when(self, *clauses: Index | tuple[Index, ...]) -> Iterator[None]:
        """Each clause is a condition `index >= 0`, or several of which one must hold."""
        alternatives = (clause if isinstance(clause, tuple) else (clause,) for clause in clauses)
        condition: Condition = tuple(c for c in alternatives if not any(map(_is_certain, c)))
        if not condition:
            yield
            return
        outer, self.body = self.body, []
        yield
        if self.body:
            outer.append(If(condition, tuple(self.body)))
        self.body = outer

    def define(self, name: str, extent: Size, index: Index, clamped: bool = False) -> Index:
        """A variable with that value, unless it can only be 0."""
        axis = Axis(extent, name)
        self.emit(*[] if same(extent, 1) else [Define(axis, index, clamped)])
        return at(axis)

    def evaluate(self, roots: Iterable[Expr], sources: Mapping[Expr, Expr]) -> None:
        """All that the roots need, here and in full: hoisting moves it out and drops the repeats."""
        exprs = walk(roots, sources.__contains__)
        self.body += [Let(e, sources.get(e)) for e in exprs if not isinstance(e, Literal)]

    def registers(self, name: str, dtype: torch.dtype, length: int, **fields: Any) -> Array:
        array = array_of(name, dtype, length, **fields)
        self.emit(Allocate(array))
        return array

    def collect(self, name: str, values: Sequence[Expr]) -> Array:
        """Registers with these values, which must have been evaluated."""
        array = self.registers(name, values[0].dtype, len(values))
        self.emit(*(Store(array, ZERO + n, value) for n, value in enumerate(values)))
        return array

    def shared(self, name: str, dtype: torch.dtype, length: int, **fields: Any) -> Array:
        array = self.registers(name, dtype, length, start=self.shared_in_use, **fields)
        self.shared_in_use = aligned16(array.end)
        self.shared_bytes = max(self.shared_bytes, self.shared_in_use)
        return array
