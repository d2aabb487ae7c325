"""The way from a program and its inputs to something that runs."""

from __future__ import annotations

import dataclasses
import functools
import gc
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fusionfe.executor.kernels import Loaded, load_best
from fusionfe.executor.launcher import Bind, generate
from fusionfe.executor.plan.heuristics import unplannable
from fusionfe.executor.runtime.interface import Runtime, Target
from fusionfe.executor.segment import Segment, segment
from fusionfe.executor.signature import Signature
from fusionfe.ir.graph import Call, Graph
from fusionfe.ir.lowering import lower
from fusionfe.records.program import Program

Watch = Callable[[list[Loaded | Call]], list[Loaded | Call]]
"""Replaces the steps of a compiled program by ones that also measure it."""


def wrapped(step: Loaded | Call, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Any:
    """For a `Watch`: the step, with `wrap(function)` for each function that launches or calls."""
    if isinstance(step, Call):
        return dataclasses.replace(step, function=wrap(step.function))
    return [
        (launch, SimpleNamespace(bind=lambda blocks, kernel=kernel: wrap(kernel.bind(blocks))))
        for launch, kernel in step
    ]


def segmented(program: Program, signature: Signature, target: Target) -> tuple[Graph, list[Segment]]:
    # These passes make many objects and free few. Looking for cycles among them took a quarter of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        graph = lower(program, signature.arguments, signature.number)
        return graph, segment(graph, functools.partial(unplannable, target=target))
    finally:
        if was_collecting:
            gc.enable()


def compile_program(
    program: Program, signature: Signature, runtime: Runtime, target: Target, watch: Watch | None = None
) -> Bind:
    """Compiles every kernel. The result checks the guards, and gives a launcher if they hold."""
    graph, segments = segmented(program, signature, target)
    steps = [segment.step for segment in segments]
    kernels = iter(load_best([step for step in steps if not isinstance(step, Call)], runtime, target))
    loaded = [step if isinstance(step, Call) else next(kernels) for step in steps]
    return generate(graph, watch(loaded) if watch else loaded, signature, runtime)
