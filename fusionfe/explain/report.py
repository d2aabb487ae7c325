"""Plans a program for some inputs, without compiling or running it, and describes the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusionfe.executor.emit import Launch
from fusionfe.executor.kernels import candidates
from fusionfe.executor.pipeline import segmented
from fusionfe.executor.runtime import Target, cuda_runtime, target_named
from fusionfe.executor.signature import Signature, overlap_finder, written_slots
from fusionfe.ir.graph import Call
from fusionfe.records.inputs import check_inputs
from fusionfe.records.program import Program


@dataclass(frozen=True)
class KernelReport:
    """One launch."""

    name: str
    plan: str
    blocks: int
    threads: int
    shared_bytes: int
    source: str


@dataclass(frozen=True)
class SegmentReport:
    """Work that runs as a unit: a library call, or a kernel and perhaps a second one that finishes its sums."""

    kernels: tuple[KernelReport, ...]
    library_call: str | None
    nbytes: int
    """Each operand read once and each result written once."""
    cuts: tuple[tuple[int, str], ...]
    """Earlier segments that share memory with this one, each with the reason why it stays apart."""


@dataclass(frozen=True)
class Report:
    target: str
    segments: tuple[SegmentReport, ...]

    @property
    def kernels(self) -> list[KernelReport]:
        return [kernel for segment in self.segments for kernel in segment.kernels]

    @property
    def library_calls(self) -> list[str]:
        return [segment.library_call for segment in self.segments if segment.library_call]

    def __str__(self) -> str:
        lines = [
            f"Planned for {self.target}: kernels {len(self.kernels)}, library calls {len(self.library_calls)}"
        ]
        for number, segment in enumerate(self.segments):
            what = f"library call {segment.library_call}" if segment.library_call else "generated"
            lines.append(f"segment {number}: {what}, {segment.nbytes:,} bytes")
            for kernel in segment.kernels:
                shape = f"{kernel.blocks} x {kernel.threads} threads, {kernel.shared_bytes} bytes of shared memory"
                lines += [f"  {kernel.name}: {shape}", f"    {kernel.plan}"]
            lines += [f"  apart from segment {other} because {reason}" for other, reason in segment.cuts]
        return "\n".join(lines)


def _kernel_report(launch: Launch) -> KernelReport:
    kernel, geometry = launch.kernel, launch.geometry
    return KernelReport(
        kernel.name,
        geometry.describe(),
        int(geometry.blocks),
        kernel.threads,
        kernel.shared_bytes,
        kernel.source,
    )


def explain(program: Program, inputs: Sequence[Any], target: str | Target | None = None) -> Report:
    device = check_inputs(program, inputs)
    if target is None:
        target = cuda_runtime(device.index).target if device.type == "cuda" else "h100"
    if isinstance(target, str):
        target = target_named(target)
    find_overlaps = overlap_finder(inputs, device, written_slots(program))
    overlaps = find_overlaps(inputs) if find_overlaps else ()
    reports = []
    for segment in segmented(program, Signature(inputs, device, overlaps, []), target)[1]:
        step = segment.step
        if isinstance(step, Call):
            nbytes = sum(buffer.nbytes for buffer in (*(view.buffer for view in step.views), *step.results))
            reports.append(SegmentReport((), step.name, nbytes, segment.cuts))
        else:
            kernels = tuple(map(_kernel_report, next(candidates(step, target))))
            reports.append(SegmentReport(kernels, None, step.nbytes, segment.cuts))
    return Report(target.name, tuple(reports))
