"""Gathers unrelated small nests, such as an optimiser's updates, so that they can share a launch."""

from collections.abc import Iterator, Sequence

from fusionfe.executor.nest import LAUNCH_BYTES, Bundle, Nest
from fusionfe.executor.segment.hazards import Step
from fusionfe.ir.expr import Field, walk
from fusionfe.ir.graph import CallerMemory
from fusionfe.ir.layout import Buffer

_LARGEST = 16 * LAUNCH_BYTES
_FEWEST, _MOST = 3, 16  # Nests that are compiled together are not compiled in parallel, nor reused.
_MOST_BUFFERS = 160


def _is_one_sweep(nest: Nest) -> bool:
    """Then none of its blocks waits for another."""
    reduced = frozenset().union(*(reduction.over for reduction in nest.reductions))
    inputs = walk(value for reduction in nest.reductions for value in reduction.inputs)
    return all(s.axes.isdisjoint(reduced) for s in nest.stores) and not any(
        isinstance(e, Field) for e in inputs
    )


def _memory(buffer: Buffer) -> object:
    return buffer.region if isinstance(buffer, CallerMemory) else buffer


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


def bundled(steps: Sequence[Step]) -> Iterator[Step | Bundle]:
    """The steps in their order, with neighbours gathered."""
    for run in _independent_runs(steps):
        nests = tuple(step for step in run if isinstance(step, Nest))
        yield from [Bundle(nests)] if len(nests) >= _FEWEST else run
