"""Reports on what the compiler does with a program."""

from fusionfe.explain.report import KernelReport, Report, SegmentReport, explain

__all__ = ["KernelReport", "Report", "SegmentReport", "explain"]
