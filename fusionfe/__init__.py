"""A fusion compiler for PyTorch."""

from fusionfe.definition import FusionDefinition
from fusionfe.executor.runtime.stats import stats
from fusionfe.records.dtypes import DataType
from fusionfe.records.handles import Scalar, Tensor

__all__ = ["DataType", "FusionDefinition", "Scalar", "Tensor", "stats"]
