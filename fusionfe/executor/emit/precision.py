"""Finds the ops for which approximate instructions are as good as exact ones."""

import torch

from fusionfe.executor.emit.text import is_narrow
from fusionfe.executor.nest import Nest
from fusionfe.ir.expr import Expr, Op

APPROXIMATIONS = {
    "exp": "exp_approx({0})",
    "div": "divide_approx({0}, {1})",
    "truediv": "divide_approx({0}, {1})",
    "reciprocal": "divide_approx(1.0f, {0})",
    "sigmoid": "sigmoid_approx({0})",
    "silu": "{0} * sigmoid_approx({0})",
}

# An error in the last place of an operand can change the result of these by a whole step.
_STEPPED = {
    "ceil",
    "floor",
    "trunc",
    "round",
    "frac",
    "sign",
    "floordiv",
    "fmod",
    "mod",
    "remainder",
    "threshold",
}


def approximable(nest: Nest) -> set[Expr]:
    """Float ops from which every path reaches a rounding to 16 bits or fewer, with no step on the way."""
    exact = {store.value for store in nest.stores}
    for e in reversed(nest.exprs):
        stepped = not e.dtype.is_floating_point or (isinstance(e, Op) and e.name in _STEPPED)
        rounds = isinstance(e, Op) and e.name == "cast" and is_narrow(e.dtype)
        if stepped or (e in exact and not rounds):
            exact.update(e.operands)
    floats = (e for e in nest.exprs if isinstance(e, Op) and e.dtype == torch.float32)
    return {e for e in floats if e.name in APPROXIMATIONS and e not in exact}
