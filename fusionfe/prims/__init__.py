"""Runs traced PyTorch programs as fusions. Importing this package defines `torch.ops.nvprims`."""

from fusionfe.prims.executor import execute, install, make_traced
from fusionfe.prims.mode import TorchRefsNvfuserCapabilityMode
from fusionfe.prims.nvprims import to_nvprims
from fusionfe.prims.report import GraphReport, reports

__all__ = [
    "GraphReport",
    "TorchRefsNvfuserCapabilityMode",
    "execute",
    "install",
    "make_traced",
    "reports",
    "to_nvprims",
]
