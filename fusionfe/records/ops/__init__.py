"""`fd.ops`: the entries of the table of ops, by family. `table.py` says what an entry is.

Some methods (`softmax`, `batch_norm`, `rand_like`) record the simpler ops that they are made of.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from fusionfe.records.ops.composites import CompositeOps
from fusionfe.records.ops.factories import FactoryOps
from fusionfe.records.ops.indexing import IndexingOps
from fusionfe.records.ops.library import LibraryOps
from fusionfe.records.ops.normalization import NormalizationOps
from fusionfe.records.ops.quantization import QuantizationOps
from fusionfe.records.recorder import Recorder


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"fusionfe does not support {name}: see nv_block_quantize and grouped_mm")

    return method


class Operators(CompositeOps, NormalizationOps, QuantizationOps, IndexingOps, FactoryOps, LibraryOps):
    """The operations of a definition."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    cutlass_nvfp4_grouped_mm = _unsupported("cutlass_nvfp4_grouped_mm")
    nv_grouped_block_quantize = _unsupported("nv_grouped_block_quantize")
    preprocess_grouped_matmul_input_sf = _unsupported("preprocess_grouped_matmul_input_sf")
