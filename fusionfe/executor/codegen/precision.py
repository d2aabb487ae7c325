"""Where work can be spared: approximate instructions, shared divisors, and roundings that a store repeats."""

import torch

from fusionfe.ir.expr import Expr, Literal, Op, Ranking, RowOp, walk
from fusionfe.ir.nest import Nest
from fusionfe.records.dtypes import is_narrow
from fusionfe.records.table import TAGGED, Tag

_DIVISIONS = ("div", "truediv", "reciprocal")
_APPROXIMABLE = (*_DIVISIONS, "exp", "sigmoid", "silu")
_APPROXIMABLE_BESIDE_ONE = ("tanh", "erf")
_SATURABLE = (torch.float8_e4m3fn, torch.float8_e5m2)

SATURATE = "saturate"
"""An op of the kernel IR that only a store takes: its operand, to be limited to its dtype's finite range."""


def approximate_name(name: str) -> str:
    """Of an op in the kernel IR."""
    return f"{name}_approx"


def _is_cast(e: Expr) -> bool:
    return isinstance(e, Op) and e.name == "cast"


def saturates(e: Expr) -> bool:
    return isinstance(e, Op) and e.name == SATURATE


def _limited(e: Expr, limit: float) -> Expr | None:
    """What `e` keeps between `-limit` and `limit`, if that is what it does."""
    match e:
        case Op(name="cast", inputs=(x,)) if e.dtype.itemsize > 1 and x.dtype.is_floating_point:
            inner = _limited(x, limit)  # The limits are exact in every wider float.
            return inner and Op(e.dtype, "cast", (inner,))
        case (
            Op(name="clamp", inputs=(x, Literal() as low, Literal() as high))
            | Op(name="minimum", inputs=(Op(name="maximum", inputs=(x, Literal() as low)), Literal() as high))
        ) if (low.value, high.value) == (-limit, limit):
            return x
    return None


def unrounded(e: Expr) -> Expr:
    """Storing or packing a float rounds it, so a cast that does the same is not needed.

    The conversion to an 8-bit float can also clamp, at no cost.
    """
    if not _is_cast(e) or not is_narrow(e.dtype):
        return e
    (x,) = e.operands
    if e.dtype in _SATURABLE and (x.dtype == torch.float32 or is_narrow(x.dtype)):
        inner = _limited(x, torch.finfo(e.dtype).max)
        return Op(e.dtype, SATURATE, (inner,)) if inner else x
    return x if x.dtype == torch.float32 else e


def _has_steps(e: RowOp) -> bool:
    return isinstance(e.how, Ranking) or any(not step.dtype.is_floating_point for step in walk(e.how))


def _constant(e: Op) -> float | None:
    """The magnitude of its real literal operand."""
    numbers = (x.value for x in e.inputs if isinstance(x, Literal) and isinstance(x.value, int | float))
    return next(map(abs, numbers), None)


def _needed_when_small(nest: Nest) -> set[Expr]:
    """All values but those that are only added to about 1, as they are, scaled down or squared."""
    needed = {root for store in nest.stores for root in store.roots}
    for e in reversed(nest.exprs):
        if isinstance(e, Op) and e.dtype.is_floating_point:
            constant = _constant(e)
            if e.name in ("add", "sub") and constant is not None and constant >= 0.5:
                continue
            is_no_larger = e.inputs[0] is e.inputs[-1] or (constant is not None and constant <= 1)
            if e not in needed and e.name in ("cast", "neg", "mul") and is_no_larger:
                continue
        needed.update(e.operands)
    return needed


def approximable(nest: Nest) -> set[Expr]:
    """Float ops from which every path reaches a rounding to 16 bits or fewer, with no step on the way.

    Quotients that are quantised often lie right between two codes, so they are never among them.
    """
    exact = {root for store in nest.stores for root in store.roots}
    quantised: set[Expr] = set()
    for e in reversed(nest.exprs):
        stepped = not e.dtype.is_floating_point or (isinstance(e, Op) and e.name in TAGGED[Tag.STEPPED])
        stepped |= isinstance(e, RowOp) and _has_steps(e)
        if stepped or (e in exact and not (_is_cast(e) and is_narrow(e.dtype))):
            exact.update(e.operands)
        if e in quantised or (e.dtype.itemsize == 1 and e.dtype != torch.bool):
            quantised.update(e.operands)
    floats = [e for e in nest.exprs if isinstance(e, Op) and e.dtype == torch.float32 and e not in exact]
    found: set[Expr] = {e for e in floats if e.name in _APPROXIMABLE_BESIDE_ONE}
    found -= _needed_when_small(nest) if found else set()
    return found.union(
        e for e in floats if e.name in _APPROXIMABLE and not (e.name in _DIVISIONS and e in quantised)
    )


def _ignores_extremes(e: Expr, is_itself_coarse: bool) -> bool:
    """Whether it makes no difference to it how far an operand is below 2^-40 or above 2^40."""
    if not isinstance(e, Op):
        return False
    if e.name == "pack_fp4" or (e.name == "cast" and e.dtype in (*_SATURABLE, torch.int8, torch.uint8)):
        return True
    is_bound = e.name in ("clamp", "minimum", "maximum") and all(isinstance(x, Literal) for x in e.inputs[1:])
    return is_itself_coarse and (is_bound or e.name == "round" or (_is_cast(e) and e.dtype.is_floating_point))


def shared_divisions(nest: Nest) -> set[Expr]:
    """Divisions of many values by one, whose quotients are only quantised. `quotient.cuh` can do those."""
    fine = {root for store in nest.stores for root in store.roots}
    for e in reversed(nest.exprs):
        if not _ignores_extremes(e, e not in fine):
            fine.update(e.operands)
    coarse = (e for e in nest.exprs if isinstance(e, Op) and e.dtype == torch.float32 and e not in fine)
    return {e for e in coarse if e.name in ("div", "truediv") and e.inputs[1].axes < e.axes}


def shared_quotient(a: Expr, b: Expr) -> Expr:
    """In steps, so that those which need only the divisor can be hoisted."""
    scale = Op(b.dtype, "divisor_scale", (b,))
    scaled = Op(b.dtype, "scaled_divisor", (b, scale))
    return Op(a.dtype, "shared_quotient", (a, scale, scaled, Op(b.dtype, "divisor_reciprocal", (scaled,))))
