"""The ways of combining many elements into one. Reductions and scans each name one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusionfe.records.dtypes import Number, extremes


@dataclass(frozen=True, eq=False)
class ReductionKind:
    name: str
    fields: tuple[str, ...]  # of the state, in which partial results are kept
    identity: Callable[[torch.dtype], Number]  # the first field, given no elements
    combine: str | None = None  # the element-wise op that joins two states, if one does
    selects: bool = False  # It picks an element. So it is exact in any order, and the dtype must be ordered.


def _least(dtype: torch.dtype) -> Number:
    return extremes(dtype)[0]


def _greatest(dtype: torch.dtype) -> Number:
    return extremes(dtype)[1]


SUM = ReductionKind("sum", ("value",), lambda dtype: 0, "add")
PROD = ReductionKind("prod", ("value",), lambda dtype: 1, "mul")
MAX = ReductionKind("max", ("value",), _least, "maximum", selects=True)
MIN = ReductionKind("min", ("value",), _greatest, "minimum", selects=True)
ARGMAX = ReductionKind("argmax", ("value", "index"), _least, selects=True)
ARGMIN = ReductionKind("argmin", ("value", "index"), _greatest, selects=True)
WELFORD = ReductionKind("moments", ("mean", "squares", "count"), lambda dtype: math.nan)

REDUCTION_KINDS = {kind.name: kind for kind in (SUM, PROD, MAX, MIN, ARGMAX, ARGMIN, WELFORD)}
