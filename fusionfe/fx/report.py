"""What became of each op of a traced graph."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from html import escape

import torch
from torch.fx import Graph, Node

from fusionfe.definition import FusionDefinition
from fusionfe.executor.dispatch import executor_for
from fusionfe.explain import Report, explain_outlines, markup, words
from fusionfe.options import DEFAULT, CompilerOptions

TORCH_SOURCE = os.path.dirname(torch.__file__) + os.sep
OWN_SOURCE = os.path.dirname(os.path.dirname(__file__)) + os.sep
SOURCE_PATH = re.compile(r'(?<=File ")[^"]*')  # in a traceback
_WORTH_NAMING = 20  # microseconds


@dataclass(frozen=True)
class LeftToAten:
    op: str
    reason: str
    line: str  # of the traced program, or "" if tracing kept none
    microseconds: float = field(default=0.0, compare=False)  # the least that it takes an H100, as traced


@dataclass(frozen=True)
class NotCaptured:
    op: str  # or the first and last of several
    reason: str
    line: str


@dataclass
class CudaGraphReport:
    """It keeps up with the calls, since most of this is decided while they run."""

    captures: int = 0
    replays: int = 0
    not_captured: list[NotCaptured] = field(default_factory=list)

    def note(self, op: str, reason: str, line: str) -> None:
        if (entry := NotCaptured(op, reason, line)) not in self.not_captured:
            self.not_captured.append(entry)

    def headline(self) -> str:
        return f"CUDA graphs: {words.count(self.captures, 'capture')}, {words.count(self.replays, 'replay')}"


@dataclass(frozen=True, repr=False)
class GraphReport(markup.Display):
    """`kind` is "forward", "backward", "inference", "prims" or "eager". `fused` has no views."""

    kind: str
    fused: Counter[str]
    left_to_aten: tuple[LeftToAten, ...]
    definitions: tuple[FusionDefinition, ...]
    options: CompilerOptions = DEFAULT
    cuda_graphs: CudaGraphReport | None = None  # in the modes that ask for them
    fallback: str | None = None  # why an "eager" graph was not compiled

    def costliest(self, most: int = 3) -> list[LeftToAten]:
        """Of the ops left to ATen, each with the time of all its calls from one line."""
        times: dict[LeftToAten, float] = {}
        for left in self.left_to_aten:
            times[left] = times.get(left, 0) + left.microseconds
        order = sorted(times, key=times.__getitem__, reverse=True)
        return [replace(left, microseconds=times[left]) for left in order[:most]]

    def explain(self) -> list[Report]:
        """The report of each definition that has run, for its latest inputs."""
        programs = [definition.program for definition in self.definitions]
        calls = [(program, executor_for(program, self.options).latest) for program in programs]
        return [explain_outlines(program, call.inputs, self.options) for program, call in calls if call]

    def _headline(self) -> str:
        if self.fallback:
            return f"a graph runs in eager: {self.fallback}"
        return (
            f"{self.kind} graph: {self.fused.total()} ops fused, {len(self.left_to_aten)} left to ATen, "
            f"in {words.count(len(self.definitions), 'definition')}"
        )

    def _fused(self) -> str:
        return ", ".join(f"{count} {op}" for op, count in self.fused.most_common())

    def _left(self) -> list[tuple[str, str, str]]:
        """The count and the op, the reason, and the first line at which it occurs."""
        lines = {(left.op, left.reason): left.line for left in reversed(self.left_to_aten)}
        counts = Counter((left.op, left.reason) for left in self.left_to_aten)
        return [(f"{count} {op}", reason, lines[op, reason]) for (op, reason), count in counts.most_common()]

    def _costs(self) -> list[tuple[str, str, str]]:
        """The op, its time and share, and its line."""
        total = sum(left.microseconds for left in self.left_to_aten)
        return [
            (x.op, f"at least {x.microseconds:,.0f} µs, {x.microseconds / total:.0%} of ATen's", x.line)
            for x in self.costliest()
            if x.microseconds >= _WORTH_NAMING
        ]

    def __str__(self) -> str:
        lines = [self._headline(), *[f"  fused: {self._fused()}"] * bool(self.fused)]
        for ops, reason, line in self._left():
            lines.append(f"  left to ATen: {ops}: {reason}" + (f" ({line})" if line else ""))
        for op, time, line in self._costs():
            lines.append(f"  costs most: {op}: {time}" + (f" ({line})" if line else ""))
        if self.cuda_graphs:
            lines.append(f"  {self.cuda_graphs.headline()}")
            for x in self.cuda_graphs.not_captured:
                lines.append(f"  not captured: {x.op}: {x.reason}" + (f" ({x.line})" if x.line else ""))
        return "\n".join(lines)

    def content(self) -> str:
        parts = [markup.line(self._headline(), "title")]
        if self.fused:
            parts.append(markup.line(f"Fused: {self._fused()}", "line quiet"))
        if left := self._left():
            parts.append(
                markup.table(["left to ATen", "why", "where"], ([*map(escape, row)] for row in left))
            )
        if costs := self._costs():
            parts.append(
                markup.table(["costs most", "time", "where"], ([*map(escape, row)] for row in costs))
            )
        if self.cuda_graphs:
            parts.append(markup.line(self.cuda_graphs.headline(), "line quiet"))
            if rows := [[*map(escape, (x.op, x.reason, x.line))] for x in self.cuda_graphs.not_captured]:
                parts.append(markup.table(["not captured", "why", "where"], rows))
        reports = self.explain()
        for report in reports:
            parts.append(markup.fold(escape(report.headline), report.details(), is_open=len(reports) == 1))
        return "".join(parts)


class Reports(markup.Display, list[GraphReport]):
    """A list that displays as one report."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "No graph was compiled."

    def content(self) -> str:
        return "".join(markup.box("section", report.content()) for report in self) or markup.line(str(self))


# Not per thread: autograd compiles a backward graph on a thread of its own.
_listeners: dict[int, Reports] = {}


@contextmanager
def reports() -> Iterator[Reports]:
    """A list that gains a report for each graph that either front end lowers inside the `with` block."""
    collected = Reports()
    _listeners[id(collected)] = collected
    try:
        yield collected
    finally:
        del _listeners[id(collected)]


def publish(report: GraphReport) -> None:
    for collected in list(_listeners.values()):
        collected.append(report)


def publish_fallback(graph: Graph, reason: str) -> None:
    """For a graph of Dynamo's that runs in eager."""
    line = next(filter(None, (source_line(node) for node in graph.nodes if node.op != "placeholder")), "")
    publish(GraphReport("eager", Counter(), (), (), fallback=reason + (f" ({line})" if line else "")))


class SourceLine(str):
    """As in a traceback. Loading a stored graph corrects its path, if the program has moved."""

    __slots__ = ()


def source_line(node: Node) -> str:
    """The innermost line of the traced program that is not torch's or ours, or "" if there is none."""
    return _innermost(node.stack_trace or "")


@functools.lru_cache(maxsize=1024)
def _innermost(stack_trace: str) -> str:
    frames = [line.strip() for line in stack_trace.splitlines()]
    users = (x for x in reversed(frames) if TORCH_SOURCE not in x and OWN_SOURCE not in x)
    return SourceLine(next((x for x in users if x.startswith('File "')), ""))
