"""What a report says of each segment and each kernel, as data, as text and as HTML."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape

from fusionfe.executor.runtime import CompileError, compile_cubin
from fusionfe.executor.runtime.module_cache import build_all
from fusionfe.executor.winners import Tuning
from fusionfe.explain import markup, words


@functools.lru_cache(maxsize=4096)
def _resources(source: str, arch: int) -> tuple[int, int] | tuple[None, None]:
    try:
        cubin = compile_cubin(source, arch)
    except CompileError:
        raise
    except RuntimeError:  # There is no NVRTC, or none for this architecture.
        return None, None
    return cubin.registers, cubin.spilled_bytes


@dataclass(frozen=True)
class KernelReport:
    """One launch."""

    name: str
    plan: str
    blocks: int
    threads: int
    cluster: int
    cooperative: bool
    shared_bytes: int
    arch: int
    source: str = field(repr=False)
    tuning: Tuning | None = None
    """On the first kernel of a segment that has been autotuned. Its times are those of the whole segment."""

    @property
    def registers(self) -> int | None:
        """Of a thread. This compiles the kernel; without NVRTC it is None."""
        return _resources(self.source, self.arch)[0]

    @property
    def spilled_bytes(self) -> int | None:
        """Local memory of a thread, found in the same way."""
        return _resources(self.source, self.arch)[1]

    def figures(self) -> list[tuple[str, str]]:
        together = (
            f", in clusters of {self.cluster}" * (self.cluster > 1) + ", cooperative" * self.cooperative
        )
        figures = [
            (f"{self.blocks:,}", f"block{'s' * (self.blocks != 1)}{together}"),
            (str(self.threads), "threads"),
        ]
        if self.registers is not None:
            figures.append((str(self.registers), "registers"))
        if self.spilled_bytes:
            figures.append((words.size(self.spilled_bytes), "local memory"))
        return [*figures, (words.size(self.shared_bytes), "shared memory")]


def compile_together(kernels: Iterable[KernelReport]) -> None:
    """So that asking each for its registers does not compile them one by one."""
    build_all(lambda kernel: kernel.registers, list({kernel.source: kernel for kernel in kernels}.values()))


@dataclass(frozen=True)
class SegmentReport:
    """Work that runs as a unit: a library call, or a kernel and perhaps a second that finishes its sums."""

    number: int
    kernels: tuple[KernelReport, ...]
    library_call: str | None
    nbytes: int
    """Each operand read once and each result written once."""
    passed_bytes: int
    """The part of that which only passes from one segment to another."""
    floor_us: float
    """The time that `nbytes` take at the target's bandwidth."""
    sources: tuple[int, ...]
    """Earlier segments whose results it reads."""
    cuts: tuple[tuple[int, str], ...]
    """Earlier segments that share memory with this one, each with the reason why it stays apart."""

    @property
    def name(self) -> str:
        return (
            self.kernels[0].name if self.library_call is None else self.library_call.removesuffix(".default")
        )

    def _traffic(self) -> str:
        passed = f" ({words.size(self.passed_bytes)} between segments)" * bool(self.passed_bytes)
        return f"Moves {words.size(self.nbytes)}{passed}: {words.duration(self.floor_us)} at full bandwidth."

    def _tuning(self) -> list[str]:
        if not self.kernels or not (tuning := self.kernels[0].tuning):
            return []
        if tuning.failure:
            return [f"Not autotuned, because {tuning.failure}."]
        others, default = words.count(tuning.timed, "other schedule"), words.duration(tuning.default_us)
        verdict = f"the default takes {default}, and none of {others} was clearly faster"
        if tuning.has_winner:
            verdict = f"{words.duration(tuning.us)}, the best of {others}, where the default takes {default}"
        return [f"Autotuned: {verdict}." + f" {tuning.wrong} more gave other results." * bool(tuning.wrong)]

    def _reasons(self) -> dict[str, list[int]]:
        reasons: dict[str, list[int]] = {}
        for other, reason in self.cuts:
            reasons.setdefault(reason, []).append(other)
        return reasons

    def lines(self, ops: str) -> list[str]:
        lines = [f"Ops: {ops}"] * bool(ops and self.kernels)
        for place, kernel in enumerate(self.kernels):
            lines += [f"Then {kernel.name}"] * (place > 0)
            lines += [kernel.plan, "; ".join(f"{value} {name}" for value, name in kernel.figures()) + "."]
        lines += [*self._tuning(), self._traffic()]
        for reason, others in self._reasons().items():
            lines.append(f"Apart from {', '.join(f'[{other}]' for other in others)} because {reason}.")
        return [
            f"[{self.number}] {self.name}{' (library call)' * (not self.kernels)}",
            *(f"    {x}" for x in lines),
        ]

    def card(self, ops_content: str, first_with: dict[str, int], is_open: bool) -> str:
        """`first_with` has the first segment with each source, which alone shows it."""
        parts, folds = [], []
        for place, kernel in enumerate(self.kernels):
            if place:
                parts.append(markup.box("section", "Then ", markup.span(kernel.name, "name")))
            parts += [markup.line(kernel.plan), markup.figures(kernel.figures())]
            title = "CUDA source" + " of the second kernel" * place
            if (first := first_with[kernel.source]) == self.number:
                folds.append(markup.fold(title, markup.code(kernel.source, "cuda")))
            else:
                folds.append(markup.box("line", f"{title}: as in ", markup.badge(first)))
        notes = [markup.line(note) for note in (*self._tuning(), self._traffic())]
        for reason, others in self._reasons().items():
            badges = " ".join(map(markup.badge, others))
            notes.append(markup.box("line", f"Apart from {badges} because {escape(reason)}."))
        aside = markup.span("library call, " * (not self.kernels) + words.size(self.nbytes), "quiet")
        summary = f"{markup.badge(self.number)} {markup.span(self.name, 'name')} {aside}"
        content = "".join([*parts, *notes, *folds, ops_content])
        return markup.fold(summary, content, f"card {markup.colour(self.number)}", is_open)
