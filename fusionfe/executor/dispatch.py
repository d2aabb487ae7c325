"""Finds the executor of a program, and sends each call to a backend."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.executor.reference import run_reference
from fusionfe.records.inputs import check_inputs
from fusionfe.records.program import Program


class Executor:
    def __init__(self, program: Program) -> None:
        self.program = program

    def run(
        self, inputs: Sequence[Any], backend: str | None, device: torch.device | None
    ) -> list[torch.Tensor]:
        device = check_inputs(self.program, inputs, device)
        backend = (
            backend
            or os.environ.get("FUSIONFE_BACKEND")
            or ("cuda" if device.type == "cuda" else "reference")
        )
        if backend != "reference":
            raise NotImplementedError(f"there is no backend {backend!r}")
        return run_reference(self.program, inputs, device)


@functools.lru_cache(maxsize=4096)
def executor_for(program: Program) -> Executor:
    """Equal programs share one executor."""
    return Executor(program)
