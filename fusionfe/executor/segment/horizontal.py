"""Horizontal fusion: gathers unrelated small nests, such as an optimiser's updates, to share a launch."""

from collections.abc import Iterator, Sequence

from fusionfe.executor.segment.hazards import Step
from fusionfe.executor.segment.merge import memory_of
from fusionfe.ir.expr import Field, walk
from fusionfe.ir.graph import CallerMemory
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import HorizontalFusion, Nest
from fusionfe.options import CompilerOptions

_LARGEST = 128 << 20  # bytes
_MOST = 16
_MOST_BUFFERS = 160


def _is_one_sweep(nest: Nest) -> bool:
    """Then none of its blocks waits for another."""
    if nest.row_ops:
        return False
    reduced = frozenset().union(*(reduction.over for reduction in nest.reductions))
    if any(reduction.over != reduced for reduction in nest.reductions):
        return False
    inputs = walk(value for reduction in nest.reductions for value in reduction.inputs)
    return all(s.axes.isdisjoint(reduced) for s in nest.stores) and not any(
        isinstance(e, Field) for e in inputs
    )


def _memory(buffer: Buffer) -> object:
    return buffer.region if isinstance(buffer, CallerMemory) else memory_of(buffer)


def _independent_runs(steps: Sequence[Step]) -> Iterator[list[Step]]:
    run: list[Step] = []
    read: set[object] = set()
    written: set[object] = set()
    for step in steps:
        if not isinstance(step, Nest) or step.nbytes > _LARGEST or not _is_one_sweep(step):
            yield from (run, [step])
            run, read, written = [], set(), set()
            continue
        reads, writes = set(map(_memory, step.reads)), {_memory(store.buffer) for store in step.stores}
        is_full = len(run) == _MOST or len(read) + len(written) + len(reads) + len(writes) > _MOST_BUFFERS
        if is_full or written & (reads | writes) or read & writes:
            yield run
            run, read, written = [], set(), set()
        run.append(step)
        read |= reads
        written |= writes
    yield run


def fused_horizontally(steps: Sequence[Step], options: CompilerOptions) -> Iterator[Step | HorizontalFusion]:
    """The steps in their order, with neighbours gathered."""
    for run in _independent_runs(steps):
        nests = tuple(step for step in run if isinstance(step, Nest))
        yield from [HorizontalFusion(nests)] if len(nests) >= options.fewest_horizontal else run
