"""Joins a norm with the products that follow it, whose kernels are so short that each launch counts."""

from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.executor.schedule.search import cost
from fusionfe.executor.segment.hazards import Step, reads, writes
from fusionfe.executor.segment.merge import Refusal, merge
from fusionfe.ir.expr import Load, walk
from fusionfe.ir.graph import Stored
from fusionfe.ir.index import Axis, at
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Nest, points, traffic
from fusionfe.options import CompilerOptions

# Each block may work out again so many rows, of so many elements in all, for so many columns.
_MOST_ROWS, _MOST_ELEMENTS, _MOST_COLUMNS = 8, 1 << 14, 1 << 15
_MOST_STEPS = 4


def row_buffers(step: Step) -> list[Buffer]:
    """Those that the rows of its products are made from."""
    rows = walk(p.inputs[0] for p in step.products) if isinstance(step, Nest) else ()
    return list(dict.fromkeys(e.buffer for e in rows if isinstance(e, Load)))


def has_time_for_rows(nest: Nest) -> bool:
    """Whether each block can afford to compute the rows of the nest's products.

    Packed weights leave it no instructions to spare. On an H100, four layers of Llama 3 8B and its last
    product take 637 us in 8 bits with the norms joined, and 564 without.
    """
    rows, weights = nest.products[0].inputs
    moved = sum(traffic(e) for e in walk([weights]) if isinstance(e, Load))
    is_packed = moved < weights.dtype.itemsize * points(weights.axes)
    is_large = points(rows.axes) > _MOST_ELEMENTS or points(weights.axes - rows.axes) > _MOST_COLUMNS
    return not (is_packed or is_large)


def _with_norm(nest: Nest, norms: dict[Buffer, Nest], options: CompilerOptions) -> Nest:
    """With its own copy of the steps that normalise its rows, or as it is."""
    (product,) = nest.products
    if points(product.inputs[0].axes - product.over) > _MOST_ROWS or not has_time_for_rows(nest):
        return nest
    joined = nest
    try:
        for _ in range(_MOST_STEPS):
            if step := next((norms[buffer] for buffer in row_buffers(joined) if buffer in norms), None):
                own = {axis: Axis(axis.extent) for axis in step.axes}
                copy = step.rewritten(list(own.values()), {old: at(new) for old, new in own.items()})
                joined = merge(copy, joined, lambda buffer: False, may_repeat=True)
        cost(joined, options)
    except (Refusal, Infeasible):
        return nest
    return joined


def with_norms_joined(steps: list[Step], kept: set[Buffer], options: CompilerOptions) -> list[Step]:
    """Products that share a norm each get a copy of it. Steps that then serve nothing `kept` go."""
    if options.batch_invariant or not any(isinstance(step, Nest) and step.products for step in steps):
        return steps
    norms: dict[Buffer, Nest] = {}  # the statistics, and what is made from them element by element
    joined: list[Step] = []
    for step in steps:
        if isinstance(step, Nest) and step.products:
            step = _with_norm(step, norms, options)
        elif isinstance(step, Nest) and (
            step.reductions or (step.is_elementwise and norms.keys() & step.reads)
        ):
            plain = (b for b in writes(step) if isinstance(b, Stored) and not b.sealed)
            norms.update(dict.fromkeys([] if any(store.operands for store in step.stores) else plain, step))
        joined.append(step)
    needed, live = set(kept), []
    for step in reversed(joined):
        if any(buffer in needed or buffer not in norms for buffer in writes(step)):
            needed.update(reads(step))
            live.append(step)
    return live[::-1]
