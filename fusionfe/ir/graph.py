"""The core graph: pure tensor nodes, and the three effects that put their values in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fusionfe.ir.dag import Interned
from fusionfe.ir.expr import Expr, Mask, Ranking
from fusionfe.ir.index import Index, Loaded
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import Shape, Size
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
class Along(Node):
    """A scan or a sort along `dim`, as a `RowOp` is. Only a `Part` reads it, named by a number."""

    inputs: tuple[Node, ...]
    dim: int
    how: tuple[Expr, ...] | Ranking

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.inputs


class Ranges(NamedTuple):
    """The rows `order[j]` of `source`, or with no order the rows `j`, for ranges of `j`."""

    source: Node
    order: Node | None
    bounds: tuple[Node, ...]  # vectors: each range's start and end, and then perhaps those of a gap in it


@dataclass(frozen=True, eq=False, repr=False)
class Segments(Node):
    """Row `n` reduces the rows in the `n`th range of each term."""

    kind: str
    terms: tuple[Ranges, ...]

    @property
    def operands(self) -> tuple[Node, ...]:
        return tuple(x for term in self.terms for x in (term.source, term.order, *term.bounds) if x)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """`base`, with each element of `source` for which `keep` holds put where `index` says along `dim`.

    Those three have one shape. Without a base, it is the source of a `Write` that updates in place.
    """

    base: Node | None
    dim: int
    index: Node
    source: Node
    keep: Node | None
    combine: str | None  # the kind of reduction that joins a value with what is there; None replaces that
    is_atomic: bool

    @property
    def operands(self) -> tuple[Node, ...]:
        return tuple(filter(None, (self.base, self.index, self.source, self.keep)))


@dataclass(frozen=True, eq=False, repr=False)
class Part(Node):
    """One field of a reduction's state, or one result of a scan or a sort."""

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


@dataclass(eq=False)
class Initial(Buffer):
    """The memory of `target`, with the contents that a scatter then updates."""

    target: Buffer


class Retyping(NamedTuple):
    """Memory seen as elements of another dtype, from a byte on."""

    dtype: torch.dtype
    start: Size


@dataclass(frozen=True)
class View:
    buffer: Buffer
    layout: Layout
    retyping: Retyping | None = None  # If there is one, the layout counts its elements.

    @property
    def dtype(self) -> torch.dtype:
        return (self.retyping or self.buffer).dtype


@dataclass(eq=False)
class Call:
    """An effect: `function(*arguments)` runs in ATen and returns the flat list of `results`."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # views, sizes, parameters and plain numbers
    results: tuple[Buffer, ...]
    record: Record | None = None  # from which `function` is made, unless that is one of this package's

    @property
    def views(self) -> list[View]:
        return [argument for argument in self.arguments if isinstance(argument, View)]


@dataclass(frozen=True)
class Graph:
    effects: tuple[Stored | Write | Call, ...]  # in program order
    outputs: tuple[View, ...]
    draws: int  # random ops that take their seed from torch's generator
    contents: Mapping[Ref, Node | Buffer]  # what each recorded value first stood for, for reports
