"""A fusion compiler for PyTorch."""

import importlib
from typing import Any

from fusionfe import backend
from fusionfe.definition import FusionDefinition
from fusionfe.executor.failure import InternalError
from fusionfe.executor.runtime.stats import stats
from fusionfe.records.dtypes import DataType
from fusionfe.records.handles import Scalar, Tensor
from fusionfe.records.layout import compute_tensor_descriptor

__all__ = [
    "DataType",
    "FusionDefinition",
    "InternalError",
    "Scalar",
    "Tensor",
    "compute_tensor_descriptor",
    "differentiable",
    "stats",
]

backend.register()


def __getattr__(name: str) -> Any:
    if name == "prims":  # Loaded on first use, as it imports torch's tracing machinery.
        return importlib.import_module("fusionfe.prims")
    if name == "differentiable":
        return importlib.import_module("fusionfe.backend.definitions").differentiable
    raise AttributeError(f"module 'fusionfe' has no attribute {name!r}")
