"""Compiles kernels and runs them, on a GPU or in the emulator."""

from fusionfe.executor.runtime.cuda import LaunchError, cuda_runtime
from fusionfe.executor.runtime.emulator import EmulatorError, emulator_available, emulator_runtime
from fusionfe.executor.runtime.interface import COUNTERS, Kernel, LoadedKernel, Runtime, Target
from fusionfe.executor.runtime.nvrtc import Cubin, compile_cubin
from fusionfe.executor.runtime.sources import CompileError
from fusionfe.executor.runtime.targets import target_named

__all__ = [
    "COUNTERS",
    "CompileError",
    "Cubin",
    "EmulatorError",
    "Kernel",
    "LaunchError",
    "LoadedKernel",
    "Runtime",
    "Target",
    "compile_cubin",
    "cuda_runtime",
    "emulator_available",
    "emulator_runtime",
    "target_named",
]
