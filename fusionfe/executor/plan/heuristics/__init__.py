"""Chooses plans, best first. All tuned numbers are in this package, each beside its measurement.

Times are microseconds on an H100 with bf16 data, from `python -m benchmarks.sweep`. Sizes may be symbols,
and each look at one is a guard, so a rule looks at a size only in the branch that needs it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fusionfe.executor.nest import Nest
from fusionfe.executor.plan.geometry import WARP
from fusionfe.executor.plan.heuristics.columns import columns_of, resident_columns, streaming_columns
from fusionfe.executor.plan.heuristics.common import ALL, widest_vector
from fusionfe.executor.plan.heuristics.elementwise import elementwise_plans
from fusionfe.executor.plan.heuristics.rows import both_ways, resident_rows, streaming_rows
from fusionfe.executor.plan.online import with_online_softmax
from fusionfe.executor.plan.plan import Infeasible, Plan
from fusionfe.executor.plan.space import Space
from fusionfe.executor.plan.work import Work
from fusionfe.executor.runtime.interface import Target
from fusionfe.ir.sizes import product

__all__ = ["ALL", "plans", "unplannable", "widest_vector", "work_of"]


def work_of(nest: Nest) -> Work:
    """With softmax in one sweep, unless its rows are short and held anyway: then rescaling costs more."""
    online = with_online_softmax(nest)
    work = Work(online)
    if online is not nest and len(work.sweeps) > 1 and product(axis.extent for axis in work.over) <= 256:
        return Work(nest)
    return work


def plans(work: Work, target: Target) -> Iterator[Plan]:
    """The last of them needs nothing of the device, unless the work has side sums."""
    columns = columns_of(work)
    if not work.over:
        yield from elementwise_plans(work, columns, target)
        return
    space = columns or Space(work, columns=False)
    if work.sides:
        yield from both_ways(space, target)
        return
    rules = (streaming_columns, resident_columns) if columns else (streaming_rows, resident_rows)
    with contextlib.suppress(Infeasible):
        yield from rules[len(work.sweeps) > 1](space, target)
    if columns and columns.fold == 1:
        yield Plan(True, 1, 8, WARP)
    yield Plan(False, 1, 128, batch=1)


def unplannable(nest: Nest, target: Target) -> str | None:
    """Why no plan exists for a nest, if none does."""
    work = Work(nest)
    if conflict := work.conflict():
        return conflict
    if work.sides and next(plans(work, target), None) is None:
        return "the rows are too wide for their column sums to stay in registers"
    return None
