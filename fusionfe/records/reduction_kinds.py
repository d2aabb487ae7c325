"""The ways of combining many elements into one. Reductions and scans each name one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusionfe.records.dtypes import Number, extremes


@dataclass(frozen=True, eq=False)
class ReductionKind:
    name: str
    struct: str  # the state in reduce.cuh, in which partial results are kept
    fields: tuple[str, ...]  # of that
    identity: Callable[[torch.dtype], Number]  # the first field, given no elements
    combine: str | None = None  # the element-wise op that joins two states, if one does
    selects: bool = False  # It picks an element. So it is exact in any order, and the dtype must be ordered.

    def word_bytes(self, dtype: torch.dtype) -> int:
        """Of the widest field, and at least a 32-bit word."""
        return max(dtype.itemsize, 8 if "index" in self.fields else 4)


def _least(dtype: torch.dtype) -> Number:
    return extremes(dtype)[0]


def _greatest(dtype: torch.dtype) -> Number:
    return extremes(dtype)[1]


SUM = ReductionKind("sum", "Sum", ("value",), lambda dtype: 0, "add")
PROD = ReductionKind("prod", "Product", ("value",), lambda dtype: 1, "mul")
MAX = ReductionKind("max", "Max", ("value",), _least, "maximum", selects=True)
MIN = ReductionKind("min", "Min", ("value",), _greatest, "minimum", selects=True)
ARGMAX = ReductionKind("argmax", "ArgMax", ("value", "index"), _least, selects=True)
ARGMIN = ReductionKind("argmin", "ArgMin", ("value", "index"), _greatest, selects=True)
WELFORD = ReductionKind("welford", "Welford", ("mean", "squares", "count"), lambda dtype: math.nan)
# The greatest element and the sum of the exponentials relative to it. Only the scheduler makes these.
SOFTMAX = ReductionKind("softmax", "MaxAndSumExp", ("maximum", "scaled"), _least)
# The sum of the products of two 16-bit inputs, on the tensor cores. Only matrix products make these.
DOT = ReductionKind("dot", "Sum", ("value",), lambda dtype: 0)
# The mean of some values, weighted by a softmax, and the logarithm of the weights' total. Its inputs are the
# scores' terms, their bias, the values, and the positions in a value, among the keys and among the terms.
ATTEND = ReductionKind("attend", "", ("value", "log_weight"), lambda dtype: 0)

REDUCTION_KINDS = {
    kind.name: kind for kind in (SUM, PROD, MAX, MIN, ARGMAX, ARGMIN, WELFORD, SOFTMAX, DOT, ATTEND)
}
