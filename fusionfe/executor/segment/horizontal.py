"""Horizontal fusion: gathers unrelated small nests, such as an optimiser's updates, to share a launch."""

from collections.abc import Iterator, Sequence

from fusionfe.executor.segment.hazards import Step, reads, writes
from fusionfe.executor.segment.merge import memory_of
from fusionfe.executor.segment.products import row_buffers
from fusionfe.ir.expr import Field, walk
from fusionfe.ir.graph import CallerMemory
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import HorizontalFusion, Nest
from fusionfe.options import CompilerOptions

_LARGEST = 128 << 20  # bytes
_MOST = 16
_MOST_BUFFERS = 160
_FURTHEST = 8  # steps that a product overtakes


def _is_one_sweep(nest: Nest) -> bool:
    """Then none of its blocks waits for another."""
    if nest.row_ops or nest.taps or nest.products or nest.gemms or nest.attentions:
        return bool(nest.products)
    reduced = frozenset().union(*(reduction.over for reduction in nest.reductions))
    if any(reduction.over != reduced for reduction in nest.reductions):
        return False
    inputs = walk(value for reduction in nest.reductions for value in reduction.inputs)
    return all(s.axes.isdisjoint(reduced) for s in nest.stores) and not any(
        isinstance(e, Field) for e in inputs
    )


def _memory(buffer: Buffer) -> object:
    return buffer.region if isinstance(buffer, CallerMemory) else memory_of(buffer)


def _is_product(step: Step) -> bool:
    return isinstance(step, Nest) and bool(step.products)


def _can_swap(a: Step, b: Step) -> bool:
    return all(
        set(map(_memory, writes(x))).isdisjoint(map(_memory, (*reads(y), *writes(y))))
        for x, y in ((a, b), (b, a))
    )


def _beside_siblings(steps: Sequence[Step]) -> list[Step]:
    """Each product moves up to an earlier one of the same rows, as keys and values do to the queries."""
    ordered: list[Step] = []
    for step in steps:
        place = len(ordered)
        for before in reversed(range(max(place - _FURTHEST, 0), place)) if _is_product(step) else ():
            if not _can_swap(other := ordered[before], step):
                break
            if _is_product(other) and row_buffers(other) == row_buffers(step):
                place = before + 1
                break
        ordered.insert(place, step)
    return ordered


def _independent_runs(steps: Sequence[Step]) -> Iterator[list[Step]]:
    run: list[Step] = []
    read: set[object] = set()
    written: set[object] = set()
    for step in steps:
        if not isinstance(step, Nest) or step.nbytes > _LARGEST or not _is_one_sweep(step):
            yield from (run, [step])
            run, read, written = [], set(), set()
            continue
        loaded, stored = set(map(_memory, reads(step))), set(map(_memory, writes(step)))
        is_full = len(run) == _MOST or len(read) + len(written) + len(loaded) + len(stored) > _MOST_BUFFERS
        is_unlike = run and _is_product(run[0]) != _is_product(step)
        if is_full or is_unlike or written & (loaded | stored) or read & stored:
            yield run
            run, read, written = [], set(), set()
        run.append(step)
        read |= loaded
        written |= stored
    yield run


def fused_horizontally(steps: Sequence[Step], options: CompilerOptions) -> Iterator[Step | HorizontalFusion]:
    """The steps, with neighbours gathered."""
    fewest = 2 if any(map(_is_product, steps)) else options.fewest_horizontal  # Then each launch counts.
    for run in _independent_runs(_beside_siblings(steps)):
        nests = tuple(step for step in run if isinstance(step, Nest))
        yield from [HorizontalFusion(nests)] if len(nests) >= fewest else run
