"""A fusion compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from fusionfe import backend
from fusionfe import custom_op as custom_op  # Importing it defines the ops.
from fusionfe.definition import FusionDefinition
from fusionfe.executor.failure import InternalError
from fusionfe.executor.runtime.stats import stats
from fusionfe.options import Options
from fusionfe.records.dtypes import DataType
from fusionfe.records.handles import Scalar, Tensor
from fusionfe.records.layout import compute_tensor_descriptor

if TYPE_CHECKING:  # For editors. At run time `__getattr__` loads them.
    from fusionfe import prims as prims
    from fusionfe.custom_op.function import differentiable

__version__ = "0.2.0"

__all__ = [
    "DataType",
    "FusionDefinition",
    "InternalError",
    "Options",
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
        return importlib.import_module("fusionfe.custom_op.function").differentiable
    raise AttributeError(f"module 'fusionfe' has no attribute {name!r}")
