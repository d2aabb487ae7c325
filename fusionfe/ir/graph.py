"""The core graph: pure tensor nodes, and the three effects that put their values in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fusionfe.ir.dag import Interned
from fusionfe.ir.expr import Expr, Mask
from fusionfe.ir.index import Index, Loaded
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import Shape
from fusionfe.records.program import Record, Ref


@dataclass(frozen=True, eq=False, repr=False)
class Node(metaclass=Interned):
    """A tensor value. Indices inside a node are written in the axes `dimensions(shape)`."""

    dtype: torch.dtype
    shape: Shape

    @property
    def operands(self) -> tuple[Node, ...]:
        return ()


@dataclass(frozen=True, eq=False, repr=False)
class Read(Node):
    buffer: Buffer
    layout: Layout


@dataclass(frozen=True, eq=False, repr=False)
class Formula(Node):
    """A function of the index alone: a constant, a run-time scalar, an iota or a random draw."""

    value: Expr


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """An element-wise op. Each input has the node's shape, or no dims."""

    name: str
    inputs: tuple[Node, ...]

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.inputs


@dataclass(frozen=True, eq=False, repr=False)
class Reindex(Node):
    """`source[index]` where the mask holds, else `otherwise`, which has the node's shape or no dims."""

    source: Node
    index: tuple[Index, ...]
    mask: Mask
    otherwise: Node | None

    @cached_property
    def gathered(self) -> tuple[Node, ...]:
        return tuple(a.value for index in self.index for a in index.atoms() if isinstance(a, Loaded))

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source, *self.gathered, *([self.otherwise] if self.otherwise else []))


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """The state of a reduction. Its shape lacks `dims`, and only a `Part` reads it."""

    kind: str
    inputs: tuple[Node, ...]
    dims: tuple[int, ...]

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.inputs


@dataclass(frozen=True, eq=False, repr=False)
class Part(Node):
    """One field of a reduction's state."""

    state: Node
    name: str

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.state,)


@dataclass(eq=False)
class CallerMemory(Buffer):
    """The tensor passed as input `slot`. Inputs that may overlap have the same `region`."""

    slot: int
    region: int
    aligned_to: int

    @property
    def alignment(self) -> int:
        return self.aligned_to


@dataclass(eq=False)
class Argument(CallerMemory):
    """An input, as it is once the write `after` has finished."""

    after: Write | None = None


@dataclass(eq=False)
class Write(CallerMemory):
    """An effect: `source` goes into an input, through `layout`, replacing what `after` left."""

    source: Node
    after: Write | None


@dataclass(eq=False)
class Stored(Buffer):
    """An effect: `source` goes into fresh memory. No kernel both writes and reads a `sealed` one."""

    source: Node
    sealed: bool = False


@dataclass(frozen=True)
class View:
    buffer: Buffer
    layout: Layout


@dataclass(eq=False)
class Call:
    """An effect: `function(*arguments)` runs in ATen and returns the flat list of `results`."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # views, sizes, parameters and plain numbers
    results: tuple[Buffer, ...]
    record: Record  # from which `function` is made

    @property
    def views(self) -> list[View]:
        return [argument for argument in self.arguments if isinstance(argument, View)]


@dataclass(frozen=True)
class Graph:
    effects: tuple[Stored | Write | Call, ...]  # in program order
    outputs: tuple[View, ...]
    draws: int  # random ops that take their seed from torch's generator
    contents: Mapping[Ref, Node | Buffer]  # what each recorded value first stood for, for reports
