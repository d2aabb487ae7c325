"""The one table of ops. An entry is a method of the DSL, decorated with all else that is known of the op.

The method checks a call's arguments, works out the dtype and what is known of the dims, and appends a record.
Its parameters name the record's args. Only the op's lowering is elsewhere, in `ir/`.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionfe.records.arguments import Method, atomic_call, constant
from fusionfe.records.dtypes import Number, convert_tensor
from fusionfe.records.program import Record
from fusionfe.records.reduction_kinds import ReductionKind


class Tag(enum.Enum):
    BOUNDARY = "Declares an input or an output. It is a method of the definition, not of `fd.ops`."
    ELEMENTWISE = "Each element of the result comes from the same element of each operand."
    VIEW = "The result shares the first operand's storage, unless its strides rule that out."
    REDUCTION = "Combines the elements of `arg` along `dims`, which are sorted and never empty."
    SCAN = "Gives the running combination of the elements of `arg` along `dim`."
    SCATTER = "Puts values where an index says. Its kernels depend on whether they must be deterministic."
    PRODUCT = "Sums products over the last dim of the first operand."
    RANDOM = "Draws from `rng_seed` and `rng_offset`, or else from torch's generator."
    LIBRARY = "Compiled programs call the reference too, unless the op has a lowering that takes the case."
    KEEPS_ORDER = "The result lies in memory in the order of its operands, as an element-wise one does."
    STEPPED = "An error in the last place of an operand can change the result by a whole step."


MEDIUM, LONG = 6, 25
"""Rough instruction counts: of a division or an exponential, and of a sine or a random number."""


@dataclass(frozen=True, kw_only=True, eq=False)
class OpDef:
    name: str
    method: Callable[..., Any]
    tags: frozenset[Tag] = frozenset()

    shape: Callable[..., Any] | None = None
    """Takes the `Shapes` so far and the record's args. Gives one shape for all results, or a list of them."""

    reference: Callable[..., Any] | None = None
    """The op in ATen. Takes a `OpContext` and the record's args, with tensors and numbers for the operands.

    What it gives is then converted and expanded to the recorded type. Element-wise ops and library calls take
    no context. The ops that only move values in or out of a program have no reference.
    """

    kind: ReductionKind | None = None  # of a reduction or a scan
    cost: int = 1  # instructions for each element, roughly
    unrecorded: str = ""  # The method's parameters that the record leaves out.

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """One for each of a record's args, in their order, which stored definitions rely on."""
        _, *given = inspect.signature(self.method).parameters.values()
        return {p.name: p for p in given if p.name not in self.unrecorded.split()}


@dataclass(frozen=True)
class OpContext:
    """What a reference may know beside the args. The shape and the dtype are those of the first result."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    draw: Callable[..., torch.Tensor]
    """Takes "uniform" or "normal", a seed, an offset, a count and a dtype. Gives standard values."""

    has_values: bool = True  # False under tracing, when no index can be checked.

    def scalar(self, value: Number, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A number as a 0-d tensor, converted as a kernel would convert it."""
        held = torch.int64 if isinstance(value, torch.SymInt) else constant(value).type.dtype
        exact = torch.full((), value, dtype=held, device=self.device)
        return convert_tensor(exact, dtype or self.dtype)


OPS: dict[str, OpDef] = {}
COMPOSITES: dict[str, OpDef] = {}
"""Ops that record the ops they are made of. Only printing and the stored format see them."""

TAGGED: dict[Tag, dict[str, Any]] = {tag: {} for tag in Tag}
"""The ops that have each tag, by name."""

VIEWS: dict[str, OpDef] = TAGGED[Tag.VIEW]
REDUCTIONS: dict[str, OpDef] = TAGGED[Tag.REDUCTION]
RANDOM: dict[str, OpDef] = TAGGED[Tag.RANDOM]
LIBRARY: dict[str, OpDef] = TAGGED[Tag.LIBRARY]


def register(entry: OpDef) -> None:
    if entry.name in OPS:
        raise ValueError(f"there is an op named {entry.name} already")
    OPS[entry.name] = entry
    for tag in entry.tags:
        TAGGED[tag][entry.name] = entry


def op(*tags: Tag, **facts: Any) -> Callable[[Method], Method]:
    """Makes a method an entry of the table. The facts are fields of `OpDef`."""

    def decorate(method: Method) -> Method:
        register(OpDef(name=method.__name__, method=method, tags=frozenset(tags), **facts))
        return atomic_call(method)

    return decorate


def entry_for(name: str) -> OpDef:
    return OPS.get(name) or COMPOSITES[name]


def named(name: str, args: Sequence[Any]) -> dict[str, Any]:
    """An op's args, by the names of its parameters."""
    return dict(zip(entry_for(name).parameters, args, strict=True))


def argument(record: Record, parameter: str) -> Any:
    return named(record.op, record.args)[parameter]


def reference_of(record: Record) -> Callable[..., Any]:
    reference = OPS[record.op].reference
    assert reference is not None, f"{record.op} has no reference"
    return reference
