"""Index propagation: a gather's index that is computed from positions alone becomes index algebra.

Rolls, resizes, reflecting pads and `x[arange(n) // 2]` are such gathers. Then no index is loaded or checked,
and the schedule can see which elements are neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusionfe.ir.dag import post_order
from fusionfe.ir.expr import Literal, Position
from fusionfe.ir.graph import Formula, Map, Node, Reindex
from fusionfe.ir.index import ZERO, Index, clamp, dimensions
from fusionfe.ir.sizes import Size, assume_less

_MOST_NODES = 200
_MOST_ATOMS = 16
_FINEST = 1 << 10
_EXACT_BITS = {torch.bool: 1, torch.int32: 31, torch.int64: 63, torch.float32: 24, torch.float64: 53}


@dataclass(frozen=True)
class _Exact:
    """`index / scale`, for a power of two. Float arithmetic on such values does not round."""

    index: Index
    scale: int = 1

    @property
    def is_constant(self) -> bool:
        return not self.index.terms


def _aligned(a: _Exact, b: _Exact) -> tuple[Index, Index, int]:
    scale = max(a.scale, b.scale)
    return a.index * (scale // a.scale), b.index * (scale // b.scale), scale


def _add(a: _Exact, b: _Exact) -> _Exact:
    x, y, scale = _aligned(a, b)
    return _Exact(x + y, scale)


def _neg(a: _Exact) -> _Exact:
    return _Exact(a.index * -1, a.scale)


def _mul(a: _Exact, b: _Exact) -> _Exact | None:
    a, b = (b, a) if a.is_constant else (a, b)
    return _Exact(a.index * b.index.constant, a.scale * b.scale) if b.is_constant else None


def _truediv(a: _Exact, b: _Exact) -> _Exact | None:
    by = b.index.constant
    is_power = b.is_constant and isinstance(by, int) and by > 0 and by.bit_count() == 1
    return _Exact(a.index * b.scale, a.scale * int(by)) if is_power else None


def _is_natural(a: _Exact) -> bool:
    return assume_less(-1, a.index.bounds[0])


def _dividing(remainder: bool, truncates: bool) -> Callable[[_Exact, _Exact], _Exact | None]:
    def rule(a: _Exact, b: _Exact) -> _Exact | None:
        x, y, scale = _aligned(a, b)
        if y.terms or not assume_less(0, y.constant) or (truncates and not _is_natural(a)):
            return None
        return _Exact(x % y.constant, scale) if remainder else _Exact(x // y.constant)

    return rule


def _floor(a: _Exact) -> _Exact:
    return _Exact(a.index // a.scale)


def _trunc(a: _Exact) -> _Exact | None:
    return _floor(a) if a.scale == 1 or _is_natural(a) else None


def _maximum(a: _Exact, b: _Exact) -> _Exact | None:
    x, y, scale = _aligned(*((b, a) if a.is_constant else (a, b)))
    if y.terms:
        return None
    return _Exact(y if x.bounds[1] <= y.constant else clamp(x, y.constant, x.bounds[1]), scale)


def _minimum(a: _Exact, b: _Exact) -> _Exact | None:
    x, y, scale = _aligned(*((b, a) if a.is_constant else (a, b)))
    if y.terms:
        return None
    return _Exact(y if x.bounds[0] >= y.constant else clamp(x, x.bounds[0], y.constant), scale)


def _abs(a: _Exact) -> _Exact:
    low, high = a.index.bounds
    if low >= 0 or high <= 0:
        return a if low >= 0 else _neg(a)
    # The outer clamp changes no value, but tells the bounds.
    return _Exact(clamp(clamp(a.index, 0, high) * 2 - a.index, 0, max(high, -low)), a.scale)


def _less(a: _Exact, b: _Exact, negated: bool = False) -> _Exact | None:
    """Only if it is the same everywhere."""
    x, y, _ = _aligned(a, b)
    low, high = (x - y).bounds
    holds = True if assume_less(high, 0) else False if assume_less(-1, low) else None
    return None if holds is None else _Exact(ZERO + int(holds != negated))


_RULES: dict[str, Callable[..., _Exact | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "mul": _mul,
    "floor": _floor,
    "ceil": lambda a: _neg(_floor(_neg(a))),
    "trunc": _trunc,
    "abs": _abs,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda x, low, high: (raised := _maximum(x, low)) and _minimum(raised, high),
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _less(a, b, negated=True),
    "le": lambda a, b: _less(b, a, negated=True),
    "where": lambda c, a, b: (a if c.index.constant else b) if c.is_constant else None,
}
_FLOAT_RULES = _RULES | {"div": _truediv, "truediv": _truediv}
_INTEGER_RULES = _RULES | {
    "div": _dividing(remainder=False, truncates=True),
    "floordiv": _dividing(remainder=False, truncates=False),
    "fmod": _dividing(remainder=True, truncates=True),
    "mod": _dividing(remainder=True, truncates=True),
    "remainder": _dividing(remainder=True, truncates=False),
}
_BOOL_RULES = {name: _RULES[name] for name in ("lt", "gt", "ge", "le")} | {"bitwise_and": _mul}


def _value(node: Node, operands: list[_Exact]) -> _Exact | None:
    """In the node's own axes."""
    match node:
        case Formula(value=Position(index=index)):
            return _Exact(index)
        case Formula(value=Literal(value=int(number) | float(number))) if math.isfinite(number):
            numerator, scale = number.as_integer_ratio()
            return _Exact(ZERO + numerator, scale)
        case Reindex(mask=(), gathered=()):
            moved = dict(zip(dimensions(node.source.shape), node.index))
            return _Exact(operands[0].index.substitute(moved), operands[0].scale)
        case Map(name="cast") if node.dtype != torch.bool:
            return operands[0] if node.dtype.is_floating_point else _trunc(operands[0])
        case Map():
            is_float, is_bool = node.dtype.is_floating_point, node.dtype == torch.bool
            rule = (_FLOAT_RULES if is_float else _BOOL_RULES if is_bool else _INTEGER_RULES).get(node.name)
            return rule(*operands) if rule else None
    return None


def _fits(value: _Exact, dtype: torch.dtype) -> bool:
    """It neither rounds nor overflows, and stays worth computing in place."""
    (low, high), limit = value.index.bounds, 1 << _EXACT_BITS[dtype]
    is_small = value.scale <= _FINEST and len(value.index.atoms()) <= _MOST_ATOMS
    return is_small and assume_less(-limit, low) and assume_less(high, limit)


def as_index(node: Node, extent: Size) -> Index | None:
    """The node's values in its own axes, if they need no data and all lie in `range(extent)`."""
    below = post_order([node], lambda n: n.operands if n.dtype in _EXACT_BITS else ())
    if len(below) > _MOST_NODES or not all(
        isinstance(n, Formula | Map | Reindex) and n.dtype in _EXACT_BITS for n in below
    ):
        return None
    values: dict[Node, _Exact] = {}
    for n in below:
        value = _value(n, [values[operand] for operand in n.operands])
        if value is None or not _fits(value, n.dtype):
            return None
        values[n] = value
    low, high = values[node].index.bounds
    return values[node].index if assume_less(-1, low) and assume_less(high, extent) else None
