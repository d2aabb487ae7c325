"""Times a program on the GPU: each kernel, the whole against its memory floor, and eager beside it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import torch

from fusionfe.executor.dispatch import Executor
from fusionfe.executor.executable import Step
from fusionfe.executor.runtime import timing
from fusionfe.explain import markup, words
from fusionfe.explain.report import Report, explain
from fusionfe.options import DEFAULT, CompilerOptions
from fusionfe.records.inputs import check_inputs, copies_of
from fusionfe.records.program import Program
from fusionfe.reference.evaluator import run_reference

_HEADS = ("", "bytes", "floor", "time", "of floor")


@dataclasses.dataclass(frozen=True)
class StepTime:
    """A kernel, a library call, or (without a segment) the whole program."""

    segment: int | None
    name: str
    nbytes: int
    """0 for a second kernel of a segment, which only adds up the first one's partial sums."""
    floor_us: float
    us: float | None

    def cells(self) -> list[str]:
        floor = [words.size(self.nbytes), words.duration(self.floor_us)] if self.nbytes else ["", ""]
        if not self.us:
            return [*floor, "-", "-"]
        return [*floor, words.duration(self.us), f"{self.floor_us / self.us:.0%}" * bool(self.nbytes)]


@dataclasses.dataclass(frozen=True, repr=False)
class Benchmark(markup.Display):
    """Median device times, with an empty L2 cache. They are None unless the inputs were on a GPU.

    Steps are timed in a run of their own, which adds a microsecond or two to each.
    """

    report: Report
    steps: tuple[StepTime, ...]
    us: float | None
    eager_us: float | None

    @property
    def share_of_floor(self) -> float | None:
        """The time that the inputs and outputs take at full bandwidth, over the time taken."""
        return self.report.floor_us / self.us if self.us else None

    @property
    def speedup(self) -> float | None:
        return self.eager_us / self.us if self.us and self.eager_us else None

    def _rows(self) -> list[StepTime]:
        floor = self.report.floor_bytes, self.report.floor_us
        totals = {"in all": self.us} | ({} if self.eager_us is None else {"eager": self.eager_us})
        return [*self.steps, *(StepTime(None, name, *floor, us) for name, us in totals.items())]

    def _headline(self) -> str:
        if self.us is None:
            return (
                f"Not timed, as the inputs are not on a GPU. These are the floors for {self.report.target}."
            )
        figures = [f"{words.duration(self.us)} on {self.report.target}"]
        figures += [f"{self.share_of_floor:.0%} of the memory floor"] if self.share_of_floor else []
        figures += [f"{self.speedup:.2f}x eager's speed"] if self.speedup else []
        return ", ".join(figures)

    def _scale(self) -> float:
        return max(max(row.us or 0, row.floor_us) for row in self._rows()) or 1

    def __str__(self) -> str:
        rows, scale = self._rows(), self._scale()
        names = [row.name if row.segment is None else f"[{row.segment}] {row.name}" for row in rows]
        head, *lines = words.columns([_HEADS, *([name, *row.cells()] for name, row in zip(names, rows))])
        bars = []
        for row in rows:
            whole, floor = (round(24 * us / scale) for us in (row.us or row.floor_us, row.floor_us))
            bars.append(("#" * floor).ljust(whole, "-")[:whole])
        charted = (f"{line:{len(head)}}  {bar}".rstrip() for line, bar in zip(lines, bars))
        return "\n".join([self._headline(), f"{head}  # floor, - beyond it", *charted])

    def content(self) -> str:
        scale, rows = self._scale(), []
        for row in self._rows():
            bars = (
                f'<div class="{kind}" style="width: {us / scale:.2%}"></div>'
                for kind, us in (("whole", row.us), ("floor", min(row.floor_us, row.us or row.floor_us)))
                if us
            )
            name, colour = f"<b>{escape(row.name)}</b>", ""
            if row.segment is not None:
                name = f"{markup.badge(row.segment)} {markup.span(row.name, 'name')}"
                colour = markup.colour(row.segment)
            rows.append([name, *map(escape, row.cells()), markup.box(f"chart {colour}", *bars)])
        table = markup.table([*_HEADS, "the solid part is the floor"], rows, "numbers")
        return markup.line(self._headline(), "title") + table


def _step_times(
    program: Program, inputs: Sequence[Any], repeats: int, options: CompilerOptions
) -> list[list[float]]:
    """The time of each launch or call of each segment."""
    stopwatches: dict[int, list[timing.Stopwatch]] = {}

    def watch(step: Step, _: object, function: Callable[..., Any]) -> Callable[..., Any]:
        stopwatches.setdefault(step.segment, []).append(stopwatch := timing.Stopwatch())
        return stopwatch.timed(function)

    _time(functools.partial(Executor(program, options, watch).run, inputs, "cuda"), repeats)
    return [[each.median_us(repeats) for each in stopwatches[number]] for number in sorted(stopwatches)]


def _time(function: Callable[[], object], repeats: int) -> float:
    function()
    return timing.device_us(function, repeats)


def _measure(
    program: Program,
    inputs: Sequence[Any],
    device: torch.device,
    eager: Callable[..., object] | None,
    repeats: int,
    options: CompilerOptions,
) -> tuple[list[list[float]], float, float]:
    inputs = copies_of(inputs)
    ours = functools.partial(Executor(program, options).run, inputs, "cuda")
    theirs = functools.partial(eager, *inputs) if eager else lambda: run_reference(program, inputs, device)
    return _step_times(program, inputs, repeats, options), _time(ours, repeats), _time(theirs, repeats)


def benchmark(
    program: Program,
    inputs: Sequence[Any],
    eager: Callable[..., object] | None,
    repeats: int,
    options: CompilerOptions = DEFAULT,
) -> Benchmark:
    """As `FusionDefinition.benchmark`."""
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}")
    device = check_inputs(program, inputs)
    times: list[list[Any]] = []
    us = eager_us = None
    if device.type == "cuda":
        with torch.cuda.device(device), torch.random.fork_rng([device]):
            times, us, eager_us = _measure(program, inputs, device, eager, repeats, options)
    report = explain(program, inputs, None, options)  # only now, as the first call may have tuned it
    names = [[kernel.name for kernel in segment.kernels] or [segment.name] for segment in report.segments]
    times = times or [[None] * len(each) for each in names]
    steps = (
        StepTime(segment.number, name, segment.nbytes * (place == 0), segment.floor_us * (place == 0), time)
        for segment in report.segments
        for place, (name, time) in enumerate(zip(names[segment.number], times[segment.number]))
    )
    return Benchmark(report, tuple(steps), us, eager_us)
