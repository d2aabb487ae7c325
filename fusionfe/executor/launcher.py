"""Generates the Python that runs an executable: check guards, allocate, launch, free."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.executor import donation
from fusionfe.executor.codegen import Launch
from fusionfe.executor.codegen.cuda_values import Magic, Service
from fusionfe.executor.executable import Executable, Memory, Step
from fusionfe.executor.runtime.interface import LoadedKernel, Runtime
from fusionfe.executor.runtime.stats import counts
from fusionfe.ir.expr import Parameter
from fusionfe.ir.graph import Call, CallerMemory, View
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import Size, Sym, same
from fusionfe.reference import philox

Run = Callable[[Any, bool], list[torch.Tensor]]
"""Takes the inputs, and whether it may empty their list so that dead tensors are freed early."""

Bind = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Run | None]
"""Takes the inputs, their shapes and their strides. Gives the launcher for them, or None if a guard fails."""

Watch = Callable[[Step, LoadedKernel | None, Callable[..., Any]], Callable[..., Any]]
"""Takes a step, its kernel and the function that launches or calls it, and gives one that measures too."""


def _magic(divisor: int) -> int:
    """For `udiv` in index.cuh: exact for all numerators under 2^31."""
    shift = (divisor - 1).bit_length()
    return shift << 32 | (((1 << shift) - divisor << 32) // divisor + 1)


def _raise_index_error(flag: memoryview) -> None:
    flag[0] = 0
    raise IndexError(
        "an index was out of range in a gather, scatter, index_select or embedding of this or an earlier "
        "fusion. It was clamped, so the results of that call are wrong"
    )


class _Writer:
    def __init__(self, runtime: Runtime) -> None:
        self.scope: dict[str, Any] = {
            "counts": counts,
            "device": runtime.device,
            "empty": runtime.empty,
            "increment_version": torch.autograd.graph.increment_version,
            "no_grad": torch.no_grad,
            "without_autocast": torch_private.without_autocast,
            "magic": _magic,
            "next_state": philox.next_state,
            "counters": runtime.counters,
            "index_flag": runtime.index_flag(),
            "flag": runtime.index_flag().numpy().data,
            "raise_index_error": _raise_index_error,
            "take_over": donation.take_over,
        }
        self.bound: dict[str, str] = {}  # worked out once for each shape
        self.converted: dict[str, str] = {}  # worked out on each call, before anything runs
        self.buffers: dict[Buffer, str] = {}
        self.lines: list[str] = []

    def constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def once(self, code: str) -> str:
        return self.bound.setdefault(code, f"p{len(self.bound)}")

    def sizes(self, sizes: tuple[Size, ...]) -> str:
        code = repr(tuple(sizes))
        return self.once(code) if any(isinstance(size, Sym) for size in sizes) else code

    def name(self, memory: Memory) -> str:
        if isinstance(memory, int | CallerMemory):
            return f"x{memory if isinstance(memory, int) else memory.slot}"
        return self.buffers.setdefault(memory, f"t{len(self.buffers)}")

    def form(self, buffer: Buffer) -> str:
        return f"{self.sizes(buffer.layout.shape)}, {self.sizes(buffer.layout.strides)}"

    def allocate(self, buffer: Buffer) -> None:
        self.lines.append(f"{self.name(buffer)} = empty({self.form(buffer)}, {self.constant(buffer.dtype)})")

    def tensor(self, buffer: Buffer) -> str:
        if not isinstance(buffer, CallerMemory) and buffer not in self.buffers:
            self.allocate(buffer)  # It has no elements, so no step has made it.
        return self.name(buffer)

    def view(self, view: View, detach: bool = False) -> str:
        name, layout, whole = self.tensor(view.buffer), view.layout, view.buffer.layout
        theirs = isinstance(view.buffer, CallerMemory)
        base = f"{name}.detach()" if theirs and detach else name
        entries = zip((*layout.shape, *layout.strides, layout.offset), (*whole.shape, *whole.strides, 0))
        if len(layout.shape) == len(whole.shape) and all(same(a, b) for a, b in entries):
            return base
        start = self.operand(layout.offset) + f" + {name}.storage_offset()" * theirs
        return f"{base}.as_strided({self.sizes(layout.shape)}, {self.sizes(layout.strides)}, {start})"

    def operand(self, operand: Any) -> str:
        match operand:
            case Buffer():
                return self.tensor(operand)
            case View():
                return self.view(operand)
            case Sym():
                return self.once(repr(operand))
            case Magic():
                return self.once(f"magic({operand.divisor})")
            case Service():
                return "counters()" if operand.name == "counters" else operand.name
            case Parameter():
                code = f"complex(x{operand.slot}).{operand.part}"
                if not operand.dtype.is_floating_point:
                    code = f"(int(x{operand.slot}) + 2**63) % 2**64 - 2**63"
                return self.converted.setdefault(code, f"n{len(self.converted)}")
        return repr(operand) if type(operand) is int else self.constant(operand)

    def step(self, step: Step, function: str) -> None:
        for buffer in step.allocates:
            self.allocate(buffer)
        if step.donation:
            old, new = map(self.name, step.donation)
            self.lines += [
                f"{old} = [{old}]",
                f"{old}, {new} = take_over({old}, empty, {self.form(step.donation[1])})",
            ]
        work = step.work
        operands, results = (work.arguments, work.results) if isinstance(work, Call) else (work.operands, ())
        code = f"{function}({', '.join([self.operand(operand) for operand in operands])})"
        targets = "".join(f"{self.name(result)}, " for result in results)
        self.lines.append(f"{targets}= {code}" if targets else code)

    def free(self, memories: Sequence[Memory]) -> None:
        if memories:
            self.lines.append(f"del {', '.join(map(self.name, memories))}")


def launcher_for(
    executable: Executable,
    kernels: Mapping[Launch, LoadedKernel],
    runtime: Runtime,
    watch: Watch | None = None,
) -> Bind:
    writer = _Writer(runtime)
    dead: Sequence[Memory] = executable.unused
    for step in executable.steps:
        work = step.work
        if isinstance(work, Call):
            kernel, function = None, writer.constant(work.function)
        else:
            kernel = kernels[work]
            function = writer.once(f"{writer.constant(kernel)}.bind({work.blocks})")
        if watch:
            function = writer.once(f"{writer.constant(functools.partial(watch, step, kernel))}({function})")
        writer.free(dead)  # What the last step leaves goes with the call.
        writer.step(step, function)
        dead = step.frees
    check_flag = "if flag[0]: raise_index_error(flag)"
    if runtime.device.type == "cpu":  # The kernels have finished, so this very call can raise.
        writer.lines.append(check_flag)
    results = [writer.view(view, detach=True) for view in executable.outputs]
    body = [*writer.lines, f"return [{', '.join(results)}]"]

    start = [
        check_flag,
        f"[{', '.join(map(writer.name, range(executable.inputs)))}] = inputs",
        "if consume: inputs.clear()",
        *(f"{name} = {code}" for code, name in writer.converted.items()),
    ]
    if executable.draws:
        start.append(f"seed, offset, seed_tensor = next_state(device, {executable.draws})")
    if executable.written:
        start.append(f"increment_version([{', '.join(map(writer.name, executable.written))}])")
    if calls := len(executable.steps) - len(executable.launches):
        start += [f"counts.library_calls += {calls}", "with no_grad(), without_autocast():"]
        body = [f"    {line}" for line in body]
    lines = [
        "def bind(inputs, shapes, strides):",
        *(f"    {name} = {code}" for name, code in executable.symbols),
        *(f"    if not {condition}: return None" for condition in executable.guards),
        *(f"    {name} = {code}" for code, name in writer.bound.items()),
        "    def run(inputs, consume):",
        *(f"        {line}" for line in (*start, *body)),
        "    return run",
    ]
    exec(compile("\n".join(lines), "<fusionfe launcher>", "exec"), writer.scope)
    return writer.scope["bind"]
