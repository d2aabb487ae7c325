"""Tells fusionfe's own faults from the user's, and writes a script that shows them again."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.executor.runtime import CompileError
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.executor.signature import History
from fusionfe.ir.layout import Layout
from fusionfe.records.inputs import Outline, outlines
from fusionfe.records.printing import format_number, format_program
from fusionfe.records.program import Program

_MOST_SHOWN_LINES = 80


class InternalError(RuntimeError):
    """A fault of fusionfe's. `repro` is a script that meets it again, with zeros for the user's tensors."""

    repro = ""


def is_our_fault(error: Exception) -> bool:
    """For errors from compiling. Bad programs and missing tools are reported as RuntimeError or OSError."""
    if isinstance(error, CompileError | RecursionError):
        return True
    return not isinstance(error, RuntimeError | OSError | MemoryError | ImportError | Infeasible)


def internal_error(
    cause: Exception, program: Program, inputs: Sequence[Any], device: torch.device, history: History
) -> InternalError:
    """`inputs` may have outlines in place of tensors."""
    script = where = _script(program, inputs, device, history)
    if script.count("\n") > _MOST_SHOWN_LINES:
        try:
            with tempfile.NamedTemporaryFile("w", prefix="fusionfe_", suffix=".py", delete=False) as file:
                file.write(script)
            where = file.name
        except OSError:
            where = "this error's `repro`"
    error = InternalError(
        f"{type(cause).__name__}: {cause}\n\n"
        f"This is a bug in fusionfe, not in your program. Please report it with this script:\n\n{where}"
    )
    error.repro = script
    return error


def _script(program: Program, inputs: Sequence[Any], device: torch.device, history: History) -> str:
    lines = [
        f"# torch {torch.__version__}",
        "import torch",
        "from fusionfe import DataType, FusionDefinition",
        "from fusionfe.executor.dispatch import Executor",
        "",
        format_program(program, "define"),
        "with FusionDefinition() as fd:",
        "    define(fd)",
        "",
    ]
    storages = [x.untyped_storage() if isinstance(x, torch.Tensor) and x.numel() else None for x in inputs]
    users = Counter(storage.data_ptr() for storage in storages if storage is not None)
    shared: dict[int, str] = {}
    arguments = []
    for x, outline, storage in zip(inputs, outlines(inputs), storages):
        if not isinstance(outline, Outline):
            arguments.append(format_number(x))
            continue
        shape, strides, offset = tuple(outline.shape), outline.strides, outline.offset
        memory = _zeros((offset + int(Layout(shape, strides).span)) * outline.dtype.itemsize, outline.device)
        if storage is not None and users[storage.data_ptr()] > 1:
            if storage.data_ptr() not in shared:
                shared[storage.data_ptr()] = name = f"memory{len(shared)}"
                lines.append(f"{name} = {_zeros(storage.nbytes(), outline.device)}")
            memory, offset = shared[storage.data_ptr()], x.storage_offset()
        arguments.append(f"{memory}.view({outline.dtype}).as_strided({shape}, {strides}, {offset})")
    lines += [
        "inputs = [",
        *(f"    {argument}," for argument in arguments),
        "]",
        "executor = Executor(fd.program)",
    ]
    if history:
        lines.append(f"executor.history = {history!r}  # the sizes of earlier calls")
    backend = "cuda" if device.type == "cuda" else "emulator"
    return "\n".join([*lines, f"executor.run(inputs, {backend!r}, torch.device({device.type!r}))", ""])


def _zeros(nbytes: int, device: torch.device) -> str:
    return f"torch.zeros({max(-(-nbytes // 16), 1) * 16}, dtype=torch.uint8, device={device.type!r})"
