"""Runs the ops that are calls into torch, and gives their results the promised dtypes and memory."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fusionfe.records.layout import dense_strides, with_strides
from fusionfe.records.program import Record
from fusionfe.records.table import reference_of


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _declared(op: Any, results: Sequence[Any], wanted: Sequence[Any]) -> list[Tensor]:
    if len(results) != len(wanted):
        raise RuntimeError(f"{op} gave {len(results)} results, but {len(wanted)} were declared")
    for i, (x, entry) in enumerate(zip(results, wanted)):
        found = (x.dtype, tuple(x.shape)) if isinstance(x, Tensor) else x
        if entry and found != entry[:2]:
            raise RuntimeError(f"result {i} of {op} was declared as {entry[:2]}, but is {found}")
    return [x for x, entry in zip(results, wanted) if entry]


def call_library(record: Record, args: Sequence[Any]) -> list[Tensor]:
    """Runs a record of a library op, given its args with tensors and numbers for the operands.

    The results have the recorded dtypes and storage of their own. They are row-major, or for `aten` have
    the declared strides.
    """
    return conformed(record, args, reference_of(record)(*args))


def conformed(record: Record, args: Sequence[Any], returned: Any) -> list[Tensor]:
    """What the record's function has returned, as `call_library` promises it."""
    results = list(_leaves(returned))
    if record.op == "aten":
        results = _declared(args[0], results, args[3])
        layouts = [entry[2] for entry in args[3] if entry]
    else:
        layouts = [dense_strides(x.shape, range(x.ndim)) for x in results]
    taken = [x for x in _leaves(args) if isinstance(x, Tensor)]
    for x, strides, type in zip(results, layouts, record.types):
        taken.append(with_strides(x.to(type.dtype), strides, taken))  # Autocast may have changed the dtype.
    return taken[len(taken) - len(results) :]
