"""Reports on what the compiler does with a program, and on how fast the result is."""

from fusionfe.executor.winners import Tuning
from fusionfe.explain.benchmarking import Benchmark, StepTime, benchmark
from fusionfe.explain.outlines import explain_outlines
from fusionfe.explain.report import Report, definition_html, explain
from fusionfe.explain.segments import KernelReport, SegmentReport

__all__ = [
    "Benchmark",
    "KernelReport",
    "Report",
    "SegmentReport",
    "StepTime",
    "Tuning",
    "benchmark",
    "definition_html",
    "explain",
    "explain_outlines",
]
