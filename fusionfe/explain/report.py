"""Plans a program for some inputs, without running it, and describes the result."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from fusionfe.executor.codegen import Launch
from fusionfe.executor.executable import Executable
from fusionfe.executor.pipeline import plan_program
from fusionfe.executor.runtime import Target, cuda_runtime, target_named
from fusionfe.executor.segment import Segment
from fusionfe.executor.segment.hazards import Step, writes
from fusionfe.executor.signature import Signature, overlap_finder, written_slots
from fusionfe.executor.winners import tuning_of
from fusionfe.explain import markup, words
from fusionfe.explain.drawing import Box, draw
from fusionfe.explain.flow import boxes_of
from fusionfe.explain.origins import segments_of_records
from fusionfe.explain.segments import KernelReport, SegmentReport, compile_together
from fusionfe.explain.stages import format_stages
from fusionfe.ir.graph import Call, CallerMemory, Graph
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import HorizontalFusion, traffic
from fusionfe.options import DEFAULT, CompilerOptions
from fusionfe.records.inputs import check_inputs
from fusionfe.records.printing import format_program
from fusionfe.records.program import Program
from fusionfe.records.shapes import Shapes

_MOST_OPS_AT_ONCE = 60  # A larger program is drawn as its segments, each with a picture of its own ops.
_MOST_OPEN = 4
_MOST_NAMED = 8
_MOST_STAGE_LINES = 400


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report(markup.Display):
    """Print it, show it in a notebook, or `save` it as a page. Each compiles the kernels, for registers."""

    target: str
    bandwidth: float
    """Bytes a second."""
    segments: tuple[SegmentReport, ...]
    floor_bytes: int
    """Each input read once and each output written once, which no way of running the program avoids."""
    _find_ops: Callable[[], dict[int, Box]]
    _format_stages: Callable[[], dict[str, str]]

    @functools.cached_property
    def stages(self) -> dict[str, str]:
        """The program's text in each stage of the compiler, in order."""
        return self._format_stages()

    @property
    def kernels(self) -> list[KernelReport]:
        return [kernel for segment in self.segments for kernel in segment.kernels]

    @property
    def library_calls(self) -> list[str]:
        return [segment.library_call for segment in self.segments if segment.library_call]

    @property
    def nbytes(self) -> int:
        """What the segments move in all."""
        return sum(segment.nbytes for segment in self.segments)

    @property
    def floor_us(self) -> float:
        return self.floor_bytes / self.bandwidth * 1e6

    @functools.cached_property
    def _ops(self) -> dict[int, Box]:
        return self._find_ops()

    @functools.cached_property
    def _members(self) -> list[dict[int, Box]]:
        members: list[dict[int, Box]] = [{} for _ in self.segments]
        for key, box in self._ops.items():
            for number in box.segments:
                members[number][key] = box
        return members

    def ops(self, segment: int) -> list[str]:
        """The names of the recorded ops that a segment computes, in program order."""
        return [box.head for box in self._members[segment].values()]

    @property
    def headline(self) -> str:
        work = words.count(len(self.kernels), "kernel")
        if self.library_calls:
            work += f" and {words.count(len(self.library_calls), 'library call')}"
        return f"{work if self.segments else 'Nothing to launch'}, planned for {self.target}"

    def _figures(self) -> list[tuple[str, str]]:
        if not self.floor_bytes:
            return []
        return [
            (words.size(self.nbytes), "moved"),
            (f"{self.nbytes / self.floor_bytes:.2f}x", f"the floor of {words.size(self.floor_bytes)}"),
            (words.duration(self.nbytes / self.bandwidth * 1e6), f"at {words.size(self.bandwidth)}/s"),
        ]

    def _op_counts(self, segment: int) -> str:
        counts = Counter(self.ops(segment))
        names = [name if count == 1 else f"{count} {name}" for name, count in counts.items()]
        return ", ".join(names[:_MOST_NAMED] + ["..."] * (len(names) > _MOST_NAMED))

    def __str__(self) -> str:
        compile_together(self.kernels)
        lines = [self.headline]
        if figures := self._figures():
            lines.append(", ".join(f"{value} {name}" for value, name in figures))
        marked = [box for box in self._ops.values() if box.kind == "port" and box.note]
        for verb in ("updated in place", "forwarded"):
            if names := [box.head for box in marked if box.note.endswith(verb)]:
                lines.append(f"{verb.capitalize()}: {', '.join(names)}")
        for segment in self.segments:
            lines += ["", *segment.lines(self._op_counts(segment.number))]
        return "\n".join(lines)

    def content(self) -> str:
        return markup.line(self.headline, "title") + self.details()

    def details(self) -> str:
        """The HTML below the headline."""
        compile_together(self.kernels)
        is_small = len(self._ops) <= _MOST_OPS_AT_ONCE
        first_with = {k.source: s.number for s in reversed(self.segments) for k in s.kernels}
        cards = [
            s.card("" if is_small else self._own_picture(s), first_with, len(self.segments) <= _MOST_OPEN)
            for s in self.segments
        ]
        picture = draw(self._ops if is_small else {s.number: self._outline(s) for s in self.segments})
        panes = markup.box("panes", picture, markup.box("pane", *cards))
        return markup.figures(self._figures()) + panes + self._stages_html()

    def _stages_html(self) -> str:
        """The CUDA text is on the segments' cards."""
        folds = []
        for name, text in self.stages.items():
            lines = text.splitlines()
            if len(lines) > _MOST_STAGE_LINES:
                lines[_MOST_STAGE_LINES:] = [
                    f"... and {len(lines) - _MOST_STAGE_LINES:,} more lines in report.stages"
                ]
            if name != "CUDA" and text:
                folds.append(markup.fold(name, f"<pre>{escape(chr(10).join(lines))}</pre>"))
        return markup.fold("Stages", "".join(folds))

    def _outline(self, segment: SegmentReport) -> Box:
        members = self._members[segment.number].values()
        detail = f"{words.count(len(members), 'op')}, {words.size(segment.nbytes)}"
        note = "writes in place" * any(box.note for box in members)
        return Box(
            segment.name,
            detail,
            segment.sources,
            (segment.number,),
            "work",
            note,
            self._op_counts(segment.number),
        )

    def _own_picture(self, segment: SegmentReport) -> str:
        """Its ops, and their operands."""
        members = self._members[segment.number]
        if not members or not segment.kernels:
            return ""
        operands = {key: self._ops[key] for box in members.values() for key in box.sources}
        outside = {key: dataclasses.replace(box, sources=()) for key, box in operands.items()}
        return markup.fold(words.count(len(members), "op"), draw(outside | members))


def definition_html(program: Program) -> str:
    """The code beside the graph."""
    code = markup.box("pane", markup.code(format_program(program), "python"))
    return markup.styled(markup.box("panes", draw(boxes_of(program)), code))


def _kernel_report(launch: Launch) -> KernelReport:
    kernel = launch.kernel
    return KernelReport(
        kernel.name,
        launch.function.comment,
        int(launch.blocks),
        kernel.threads,
        kernel.cluster,
        kernel.cooperative,
        kernel.shared_bytes,
        launch.geometries[0].options.target.arch,
        kernel.source,
        tuning_of(launch),
    )


def _bytes_moved(step: Step | HorizontalFusion) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """Read, and written."""
    if not isinstance(step, Call):
        return step.reads, {store.buffer: traffic(store) for store in step.stores}
    read: Counter[Buffer] = Counter()
    for view in dict.fromkeys(step.views):
        read[view.buffer] += Buffer(view.dtype, view.layout).nbytes
    return read, {buffer: buffer.nbytes for buffer in step.results}


def _describe(
    graph: Graph, segments: Sequence[Segment], executable: Executable, target: Target
) -> tuple[list[SegmentReport], int]:
    """The segments' reports, and the floor."""
    returned = {view.buffer for view in graph.outputs}
    makers = {buffer: number for number, segment in enumerate(segments) for buffer in writes(segment.step)}
    floor: dict[object, int] = {}
    reports = []
    kernels: list[list[KernelReport]] = [[] for _ in segments]
    for launch in executable.steps:
        if isinstance(launch.work, Launch):
            kernels[launch.segment].append(_kernel_report(launch.work))
    for number, segment in enumerate(segments):
        step, passed = segment.step, 0
        read, written = _bytes_moved(step)
        for moved in (read, written):
            for buffer, count in moved.items():
                if isinstance(buffer, CallerMemory):
                    key = buffer.slot, moved is written
                    floor[key] = max(floor.get(key, 0), count)
                elif moved is written and buffer in returned:
                    floor[buffer] = count
                else:
                    passed += count
        nbytes = sum(read.values()) + sum(written.values())
        reports.append(
            SegmentReport(
                number,
                tuple(kernels[number]),
                step.name if isinstance(step, Call) else None,
                nbytes,
                passed,
                nbytes / target.bandwidth * 1e6,
                tuple(sorted({makers[buffer] for buffer in read if buffer in makers})),
                segment.cuts,
            )
        )
    return reports, sum(floor.values())


def explain(
    program: Program,
    inputs: Sequence[Any],
    target: str | Target | None = None,
    options: CompilerOptions = DEFAULT,
) -> Report:
    """The report is for kernels with literal sizes, which the first shapes of a program get."""
    device = check_inputs(program, inputs)
    if target is None:
        target = cuda_runtime(device.index).current_target() if device.type == "cuda" else "h100"
    if not isinstance(target, str | Target):
        raise TypeError(f"target must be the name of a card, such as 'h100', got {target!r}")
    options = options.resolved(target_named(target) if isinstance(target, str) else target)
    target = options.target
    find_overlaps = overlap_finder(inputs, device, written_slots(program))
    signature = Signature(
        inputs, device, find_overlaps(inputs) if find_overlaps else (), [], options.literal_shapes
    )
    graph, segments, executable = plan_program(program, signature, options)
    reports, floor = _describe(graph, segments, executable, target)
    input_shapes = [getattr(x, "shape", ()) for x in inputs]

    def find_ops() -> dict[int, Box]:
        shapes = Shapes(program, input_shapes.__getitem__, signature.number)
        return boxes_of(program, shapes.of, segments_of_records(program, graph, segments))

    return Report(
        target.name,
        target.bandwidth,
        tuple(reports),
        floor,
        find_ops,
        functools.partial(format_stages, program, graph, executable),
    )
