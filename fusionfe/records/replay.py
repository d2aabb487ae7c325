"""Makes a recorded call again, on any object that has the DSL's methods."""

from collections.abc import Callable, Sequence
from typing import Any

from fusionfe.records.ops.factories import RANDOM_OPS

_BOUNDARY = ("define_tensor", "define_scalar", "add_output")


def call_again(fd: Any, op: str, args: Sequence[Any]) -> list[Any]:
    """The handles of the results. `args` are a record's, with handles of `fd` for its operands."""
    method: Callable[..., Any] = getattr(fd if op in _BOUNDARY else fd.ops, op)
    if op in RANDOM_OPS:
        results = method(*args[:3], rng_seed=args[3], rng_offset=args[4], dtype=args[5])
    elif op == "aten":
        results = method(args[0], args[1], dict(args[2]), args[3])
    elif op == "add_output" and args[1] is None:
        results = method(args[0])
    else:
        results = method(*args)
    if op == "copy_to":
        return []
    return [x for x in (results if isinstance(results, (list, tuple)) else [results]) if x is not None]
