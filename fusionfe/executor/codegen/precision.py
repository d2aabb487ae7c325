"""Where precision can be spared: approximate instructions, and roundings that a store repeats."""

import torch

from fusionfe.ir.expr import Expr, Op, Ranking, RowOp, walk
from fusionfe.ir.nest import Nest
from fusionfe.records.table import TAGGED, Tag

_APPROXIMABLE = ("exp", "div", "truediv", "reciprocal", "sigmoid", "silu")


def is_narrow(dtype: torch.dtype) -> bool:
    """Stored in 16 bits or fewer, and computed as float."""
    return dtype.is_floating_point and dtype.itemsize < 4


def approximate_name(name: str) -> str:
    """Of an op in the kernel IR."""
    return f"{name}_approx"


def unrounded(e: Expr) -> Expr:
    """Storing or packing a float rounds it, so a cast that does the same is not needed."""
    rounds = isinstance(e, Op) and e.name == "cast" and is_narrow(e.dtype)
    return e.operands[0] if rounds and e.operands[0].dtype == torch.float32 else e


def _has_steps(e: RowOp) -> bool:
    return isinstance(e.how, Ranking) or any(not step.dtype.is_floating_point for step in walk(e.how))


def approximable(nest: Nest) -> set[Expr]:
    """Float ops from which every path reaches a rounding to 16 bits or fewer, with no step on the way."""
    exact = {root for store in nest.stores for root in store.roots}
    for e in reversed(nest.exprs):
        stepped = not e.dtype.is_floating_point or (isinstance(e, Op) and e.name in TAGGED[Tag.STEPPED])
        stepped |= isinstance(e, RowOp) and _has_steps(e)
        rounds = isinstance(e, Op) and e.name == "cast" and is_narrow(e.dtype)
        if stepped or (e in exact and not rounds):
            exact.update(e.operands)
    floats = (e for e in nest.exprs if isinstance(e, Op) and e.dtype == torch.float32)
    return {e for e in floats if e.name in _APPROXIMABLE and e not in exact}
