"""Reports on a call of which only the outlines of the inputs are left."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.executor.runtime import cuda_runtime
from fusionfe.explain.report import Report, explain
from fusionfe.options import DEFAULT, CompilerOptions
from fusionfe.records.inputs import Outline
from fusionfe.records.program import Program


def explain_outlines(program: Program, inputs: Sequence[Any], options: CompilerOptions = DEFAULT) -> Report:
    gpus = [x.device.index for x in inputs if isinstance(x, Outline) and x.device.type == "cuda"]
    args = [_stand_in(x, bool(gpus)) if isinstance(x, Outline) else x for x in inputs]
    return explain(program, args, cuda_runtime(gpus[0]).current_target() if gpus else None, options)


def _stand_in(x: Outline, on_gpu: bool) -> torch.Tensor:
    if on_gpu and x.device.type == "cpu":
        return torch.zeros((), dtype=x.dtype, device="cpu")
    return torch.empty(1 << 56, dtype=x.dtype, device="meta").as_strided(x.shape, x.strides, x.offset)
