"""Runs traced PyTorch programs as fusions. Importing this package defines `torch.ops.nvprims`."""

from fusionfe.fx.report import GraphReport, reports
from fusionfe.prims.executor import execute, install, make_traced
from fusionfe.prims.mode import TorchRefsNvfuserCapabilityMode
from fusionfe.prims.nvprims import to_nvprims

__all__ = [
    "GraphReport",
    "TorchRefsNvfuserCapabilityMode",
    "execute",
    "install",
    "make_traced",
    "reports",
    "to_nvprims",
]
