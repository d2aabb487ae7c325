"""The kernel IR: what one thread does, as loops, allocations, loads, stores, barriers and collectives.

Values are the scalar expressions of `fusionfe.ir.expr`, written in a kernel's own variables. An expression is
its own name: a `Let` evaluates it, after which the rest of that body may use it. Literals need no `Let`.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from fusionfe.executor.schedule.space import Peeling
from fusionfe.ir.expr import Expr, Load, Mask
from fusionfe.ir.index import Axis, Index, Loaded
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Store
from fusionfe.ir.sizes import Size

# Memory


@dataclass(frozen=True, eq=False)
class StateType:
    """A struct with the state of each of some reductions, given by its kind and dtype."""

    members: tuple[tuple[str, torch.dtype], ...]
    nbytes: int  # at least


@dataclass(frozen=True, eq=False)
class ScanType:
    """A struct with one member for each expression of a combining function."""

    combine: tuple[Expr, ...]
    nbytes: int


@dataclass(frozen=True, eq=False)
class KeyType:
    """A value with its index, as a sort compares them."""

    dtype: torch.dtype
    descending: bool
    nbytes: int


@dataclass(eq=False)
class Array(Buffer):
    """Memory on the chip, addressed by element like any buffer.

    It holds states or keys, or elements as they are stored, in vectors of `width`, or else values as they
    are computed, which for a 16-bit dtype are not yet rounded.
    """

    name: str
    start: int | None = None  # its first byte in the block's shared memory; None for a thread's registers
    width: int = 0
    states: StateType | ScanType | KeyType | None = None
    exchanged: bool = False  # Threads read what others wrote, so barriers must be placed for it.
    stays_packed: bool = False  # The compiler must not keep its elements widened, which takes more registers.

    @property
    def length(self) -> int:
        return int(self.layout.numel)

    @property
    def end(self) -> int:
        assert self.start is not None
        return self.start + self.length * (self.states.nbytes if self.states else self.dtype.itemsize)


@dataclass(eq=False)
class Counters(Buffer):
    """The runtime's counters, through which blocks meet."""


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A parameter that tells TMA of a tensor in a buffer. The other fields are as in `Boxes`."""

    buffer: Buffer
    start: Size
    sizes: tuple[Size, Size, Size]
    strides: tuple[Size, Size]
    rows: int


# Expressions that only kernels have


@dataclass(frozen=True, eq=False, repr=False)
class Result(Expr):
    """A part of the struct at `states`."""

    states: Load
    path: str  # such as "m0.mean"

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.states.offset,)


@dataclass(frozen=True, eq=False, repr=False)
class _OverLanes(Expr):
    """It stands for all lanes at once, so it does not vary with `lane`."""

    lane: Axis

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["axes"] = self.axes - {self.lane}


@dataclass(frozen=True, eq=False, repr=False)
class AnyLane(_OverLanes):
    mask: Mask

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.mask


@dataclass(frozen=True, eq=False, repr=False)
class Vector(_OverLanes):
    """The elements from `offset` on, one for each lane, as one access. Only the mask may vary by lane."""

    buffer: Buffer
    offset: Index
    mask: Mask
    is_aligned: bool

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *self.mask)


@dataclass(frozen=True, eq=False, repr=False)
class Element(Expr):
    """One lane of a vector."""

    vector: Expr
    index: Index

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (self.vector,)

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


# Statements. `Store` is the nests' own.


@dataclass(frozen=True, slots=True)
class Let:
    """Evaluates `value`, or takes it from `source`, where it was put earlier."""

    value: Expr
    source: Expr | None = None

    @property
    def evaluated(self) -> Expr:
        return self.source or self.value


@dataclass(frozen=True, slots=True)
class Define:
    """Gives a variable its value. It must lie in the variable's range, unless it is `clamped` into it."""

    axis: Axis
    index: Index
    clamped: bool = False


class Loop(enum.Enum):
    SERIAL = "for"
    UNROLLED = "unroll"
    RAGGED = "ragged"  # It ends at a loaded `limit`, and is unrolled a little, so that loads overlap.
    TILE = "tile"  # Unrolled, and part of a register tile: a value can wait in registers for each step.
    LANES = "lanes"  # The same, over the lanes of a vector.


@dataclass(frozen=True, slots=True)
class For:
    axis: Axis
    kind: Loop
    body: Body
    peeling: Peeling | None = None  # of the lanes
    limit: Expr | None = None


Condition: TypeAlias = tuple[tuple[Index, ...], ...]
"""Holds if each of its clauses has an index that is not negative."""


@dataclass(frozen=True, slots=True)
class If:
    condition: Condition
    body: Body


@dataclass(frozen=True, slots=True)
class Allocate:
    """States start as their identity, unless they are in shared memory."""

    array: Array


@dataclass(frozen=True, slots=True)
class StoreVector:
    """All of `values` go to the elements from `target` on, as one aligned access."""

    target: Load
    values: Array
    atomic: str | None = None  # the kind of reduction that joins them with what is there
    saturates: bool = False  # They are first limited to the finite range of the target's dtype.


@dataclass(frozen=True, slots=True)
class Copy:
    """Moves an element, a vector or a state as it is. If asynchronous, at a `Wait` after its `Commit`."""

    target: Load
    source: Load | Vector
    asynchronous: bool = False


@dataclass(frozen=True, slots=True)
class Commit:
    pass


@dataclass(frozen=True, slots=True)
class Wait:
    """Returns once no more than the latest `pending` commits are in flight."""

    pending: Index


@dataclass(frozen=True, slots=True)
class Accumulate:
    """Adds the inputs to one member of a state. They are values, or arrays of them."""

    states: Load
    member: int
    inputs: tuple[Expr | Array, ...]


@dataclass(frozen=True, slots=True)
class Construct:
    """Makes the struct at `states` of these values."""

    states: Load
    inputs: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class ShareCount:
    """So many states from `states` on have taken equally many inputs, so one count serves all."""

    states: Load
    member: int
    count: int


@dataclass(frozen=True, slots=True)
class Barrier:
    """Of a block, either half of a cluster's, or either half of that between two dependent launches."""

    kind: Literal["block", "cluster_arrive", "cluster_wait", "launch_next", "await_earlier"] = "block"


@dataclass(frozen=True, slots=True)
class Prefetch:
    """Asks L2 for the memory around an element, or from sm_90 on for so many aligned bytes from it on."""

    source: Load
    nbytes: int = 0


@dataclass(frozen=True, slots=True)
class Collective:
    """A function of the device headers that all threads call. A `Load` is passed as its address."""

    function: str
    header: str
    constants: tuple[int, ...]
    operands: tuple[Load | Index | TensorMap, ...]
    has_barrier: bool = True
    may_exit: bool = False  # The block ends if the function returns false.
    is_alone: bool = False  # One thread calls it for the others, which it meets at mbarriers.

    @property
    def name(self) -> str:
        return f"{self.function}<{', '.join(map(str, self.constants))}>" if self.constants else self.function


@dataclass(frozen=True, slots=True)
class Exit:
    pass


Statement: TypeAlias = (
    Let
    | Define
    | For
    | If
    | Allocate
    | Store
    | StoreVector
    | Copy
    | Commit
    | Wait
    | Accumulate
    | Construct
    | ShareCount
    | Barrier
    | Prefetch
    | Collective
    | Exit
)
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Function:
    """A kernel. `thread` and `block` are the variables that the hardware sets."""

    name: str
    comment: str
    thread: Axis
    block: Axis
    body: Body
    wide_indices: bool
    shared_bytes: int
    blocks_per_sm: int = 1
    cluster: int = 1
    cooperative: bool = False
    hinted: tuple[tuple[Buffer, str], ...] = ()  # buffers whose vector stores have a `Hint` of types.cuh
    zeroed: Buffer | None = None  # a workspace that must start as zeros
    batch_invariant: bool = False
    is_dependent: bool = False  # It may start before the kernels ahead of it end, and awaits them itself.


def actions(body: Iterable[Statement]) -> Iterator[Statement]:
    """All statements in order, nested ones too, but for the many `Let`s."""
    for statement in body:
        if type(statement) is not Let:
            yield statement
            if isinstance(statement, For | If):
                yield from actions(statement.body)


def used_values(statement: Statement) -> tuple[Expr, ...]:
    """Those that must have been evaluated before it."""
    match statement:
        case Let():
            return statement.evaluated.operands
        case Store():
            return statement.roots
        case StoreVector():
            return statement.target.operands
        case Copy():
            return statement.source.operands
        case Accumulate() | Construct():
            return tuple(value for value in statement.inputs if isinstance(value, Expr))
        case Define():
            return tuple(atom.value for atom in statement.index.terms if isinstance(atom, Loaded))
        case For(limit=Expr() as limit):
            return (limit,)
    return ()


def read_buffer(e: Expr) -> Buffer | None:
    return e.buffer if isinstance(e, Load | Vector) else e.states.buffer if isinstance(e, Result) else None


def read_buffers(statement: Statement) -> list[Buffer]:
    """By the statement itself, without its body."""
    match statement:
        case Let():
            return [buffer] if (buffer := read_buffer(statement.evaluated)) else []
        case Copy():
            return [statement.source.buffer]
        case StoreVector():
            return [statement.values]
        case Accumulate():
            return [array for array in statement.inputs if isinstance(array, Array)]
    return []


def written_buffers(statement: Statement) -> list[Buffer]:
    """By the statement itself, without its body."""
    match statement:
        case Let():
            return []
        case Store():
            return [statement.buffer]
        case StoreVector() | Copy():
            return [statement.target.buffer]
        case Accumulate() | Construct() | ShareCount():
            return [statement.states.buffer]
        case Collective():
            return [operand.buffer for operand in statement.operands if isinstance(operand, Load)]
    return []
