"""Runs the very text of a CUDA kernel on the CPU, and checks what it does."""

from fusionfe.executor.runtime.emulator.build import emulator_available
from fusionfe.executor.runtime.emulator.runtime import EmulatorError, emulator_runtime

__all__ = ["EmulatorError", "emulator_available", "emulator_runtime"]
