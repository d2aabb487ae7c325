"""Finds steps that do the same work on other memory, as a model's layers do, so that one is generated."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from fusionfe.executor.codegen import Launch
from fusionfe.executor.codegen.kernel_ir import TensorMap
from fusionfe.ir.expr import Expr
from fusionfe.ir.graph import CallerMemory, Initial
from fusionfe.ir.index import Axis, Index
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import HorizontalFusion, Nest
from fusionfe.ir.sizes import Sym


class Pattern:
    """A step with its axes, buffers and values numbered as they appear. Repeats have equal keys."""

    def __init__(self, step: Nest | HorizontalFusion) -> None:
        self.buffers: list[Buffer] = []
        self._numbers: dict[object, int] = {}
        self._entries: list[Hashable] = []  # what each number stands for
        nests = step.nests if isinstance(step, HorizontalFusion) else (step,)
        # Operands come first in `exprs`, so no recursion is deep.
        parts = tuple(self._plain((nest.axes, tuple(nest.exprs), nest.stores)) for nest in nests)
        self.key = type(step), parts, tuple(self._entries)

    def _plain(self, x: Any) -> Hashable:
        if isinstance(x, Expr | Axis | Buffer):
            if x not in self._numbers:
                self._entries.append(self._entry(x))
                self._numbers[x] = len(self._numbers)
            return self._numbers[x]
        if isinstance(x, tuple):
            return tuple(map(self._plain, x))
        if isinstance(x, Index):
            return self._plain((*x.terms.items(), x.constant))
        if isinstance(x, frozenset):
            return frozenset(map(self._plain, x))
        if isinstance(x, Sym):  # To compare them would record guards.
            return repr(x)
        return self._fields(x) if dataclasses.is_dataclass(x) else x

    def _fields(self, x: Any) -> Hashable:
        return type(x), *(self._plain(getattr(x, name)) for name in x.__match_args__)

    def _entry(self, x: Expr | Axis | Buffer) -> Any:
        if isinstance(x, Expr):
            return self._fields(x)
        if isinstance(x, Axis):
            return x.name, self._plain(x.extent)
        # Which buffers have one address, or may overlap, shows in a kernel.
        shared: Hashable = self._plain(x.target) if isinstance(x, Initial) else None
        if isinstance(x, CallerMemory):
            places = ("slot", x.slot), ("region", x.region)
            shared = tuple(self._numbers.setdefault(place, len(self._numbers)) for place in places)
        self.buffers.append(x)
        return type(x), x.dtype, self._plain(x.layout), x.alignment, shared


def repeated(launches: Sequence[Launch], first: Pattern, again: Pattern) -> list[Launch]:
    """The launches of `first` on the memory of `again`. Their geometries and kernel IR stay the first's."""
    moved = dict(zip(first.buffers, again.buffers, strict=True))

    def move(operand: Any) -> Any:
        if isinstance(operand, TensorMap):
            return dataclasses.replace(operand, buffer=move(operand.buffer))
        if isinstance(operand, Buffer):  # One that the step does not name is a workspace of its launches.
            return moved.setdefault(operand, Buffer(operand.dtype, operand.layout))
        return operand

    return [dataclasses.replace(launch, operands=tuple(map(move, launch.operands))) for launch in launches]
