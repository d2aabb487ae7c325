"""The way from a program and its inputs to something that runs."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fusionfe.executor.codegen import Launch
from fusionfe.executor.donation import may_donate
from fusionfe.executor.executable import Executable, link, verify_executable
from fusionfe.executor.kernels import candidates, load_best
from fusionfe.executor.repeats import Pattern, repeated
from fusionfe.executor.runtime.interface import LoadedKernel, Runtime
from fusionfe.executor.segment import Segment, segment
from fusionfe.executor.signature import Signature
from fusionfe.ir.graph import Call, Graph
from fusionfe.ir.lowering import lower
from fusionfe.ir.nest import HorizontalFusion, Nest
from fusionfe.ir.verify import verify_graph
from fusionfe.options import CompilerOptions
from fusionfe.records import verify
from fusionfe.records.program import Program


@contextmanager
def without_collector() -> Iterator[None]:
    """The passes make many objects and free few. Looking for cycles among them took a quarter of the time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def segmented(
    program: Program, signature: Signature, options: CompilerOptions
) -> tuple[Graph, list[Segment], CompilerOptions]:
    """With the options for its kernels."""
    if options.verify:
        verify(program)
    graph = lower(program, signature.arguments, signature.number, options)
    if options.verify:
        verify_graph(graph)
    segments = segment(graph, options)
    return graph, segments, _for_kernels(segments, options)


def _for_kernels(segments: list[Segment], options: CompilerOptions) -> CompilerOptions:
    """Between short kernels the GPU would lie idle. On an H100 each saves 1 to 2 us by starting early.

    A lone kernel has none of ours to overlap with, and only loses its restricted pointers: 1 us of 14.
    """
    # Where a nest sums along two directions, a second launch finishes one of them.
    is_chain = len(segments) > 1 or any(
        isinstance(s.step, Nest) and len({r.over for r in s.step.reductions}) > 1 for s in segments
    )
    return replace(options, dependent_launches=True) if is_chain and options.target.arch >= 90 else options


def _linked(
    graph: Graph,
    segments: list[Segment],
    work: list[list[Launch] | Call],
    signature: Signature,
    options: CompilerOptions,
) -> Executable:
    executable = link(graph, [segment.step for segment in segments], work, signature, options)
    if options.verify:
        verify_executable(executable)
    return executable


def plan_program(
    program: Program, signature: Signature, options: CompilerOptions
) -> tuple[Graph, list[Segment], Executable]:
    """With each segment's first schedule. Nothing is compiled."""
    with without_collector():
        graph, segments, options = segmented(program, signature, options)
        work = [s.step if isinstance(s.step, Call) else next(candidates(s.step, options)) for s in segments]
        return graph, segments, _linked(graph, segments, work, signature, options)


def compile_program(
    program: Program, signature: Signature, runtime: Runtime, options: CompilerOptions
) -> tuple[Executable, dict[Launch, LoadedKernel]]:
    with without_collector():
        graph, segments, options = segmented(program, signature, options)
        steps = {n: s.step for n, s in enumerate(segments) if not isinstance(s.step, Call)}
        patterns, originals = _originals(steps, options)
        distinct = [n for n in steps if originals[n] == n]
        best = dict(zip(distinct, load_best([steps[n] for n in distinct], runtime, options)))
    loaded = {launch: kernel for own in best.values() for launch, kernel in own.items()}
    launches = {n: list(own) for n, own in best.items()}
    for n, first in originals.items():
        if n != first:
            launches[n] = repeated(launches[first], patterns[first], patterns[n])
            loaded.update(zip(launches[n], best[first].values(), strict=True))
    work = [s.step if isinstance(s.step, Call) else launches[n] for n, s in enumerate(segments)]
    return _linked(graph, segments, work, signature, options), loaded


def _originals(
    steps: dict[int, Nest | HorizontalFusion], options: CompilerOptions
) -> tuple[dict[int, Pattern], dict[int, int]]:
    """For each step, the first that does the same work.

    A forced schedule may differ between them, and a donation is found in a launch's own nest.
    """
    alone = len(steps) == 1 or options.force
    patterns = {n: Pattern(step) for n, step in steps.items() if not (alone or may_donate(step, options))}
    firsts: dict[object, int] = {}
    return patterns, {n: firsts.setdefault(patterns[n].key, n) if n in patterns else n for n in steps}
