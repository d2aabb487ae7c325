"""Generates the Python that runs a compiled program: check guards, allocate, launch, free."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.executor import recycling
from fusionfe.executor.emit.text import Magic, Service
from fusionfe.executor.kernels import Loaded
from fusionfe.executor.runtime.interface import Runtime
from fusionfe.executor.runtime.stats import counts
from fusionfe.executor.signature import Signature
from fusionfe.ir.expr import Parameter
from fusionfe.ir.graph import Call, CallerMemory, Graph, View, Write
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import Size, Sym, same
from fusionfe.reference import philox

Run = Callable[[Any, bool], list[torch.Tensor]]
"""Takes the inputs, and whether it may empty their list so that dead tensors are freed early."""

Bind = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Run | None]
"""Takes the inputs, their shapes and their strides. Gives the launcher for them, or None if a guard fails."""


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
            "take_over": recycling.take_over,
        }
        self.bound: dict[str, str] = {}  # worked out once for each shape
        self.converted: dict[str, str] = {}  # worked out on each call, before anything runs
        self.buffers: dict[Buffer, str] = {}
        self.steps: list[tuple[list[str], set[str]]] = []  # statements, and the tensors that they use
        self.lines: list[str] = []
        self.used: set[str] = set()

    def constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def once(self, code: str) -> str:
        return self.bound.setdefault(code, f"p{len(self.bound)}")

    def sizes(self, sizes: tuple[Size, ...]) -> str:
        code = repr(tuple(sizes))
        return self.once(code) if any(isinstance(size, Sym) for size in sizes) else code

    def tensor(self, buffer: Buffer, allocate: bool = True) -> str:
        if isinstance(buffer, CallerMemory):
            name = f"x{buffer.slot}"
        elif buffer in self.buffers:
            name = self.buffers[buffer]
        else:
            name = self.buffers[buffer] = f"t{len(self.buffers)}"
            if allocate:
                shape, strides = self.sizes(buffer.layout.shape), self.sizes(buffer.layout.strides)
                self.lines.append(f"{name} = empty({shape}, {strides}, {self.constant(buffer.dtype)})")
        self.used.add(name)
        return name

    def recycle(self, operand: Buffer, result: Buffer) -> None:
        old, new = self.tensor(operand), self.tensor(result, allocate=False)
        form = f"{self.sizes(result.layout.shape)}, {self.sizes(result.layout.strides)}"
        self.lines += [f"{old} = [{old}]", f"{old}, {new} = take_over({old}, empty, {form})"]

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

    def call(self, function: str, operands: Iterable[Any], results: Sequence[Buffer] = ()) -> None:
        code = f"{function}({', '.join([self.operand(operand) for operand in operands])})"
        targets = "".join(f"{self.tensor(result, allocate=False)}, " for result in results)
        self.finish(f"{targets}= {code}" if targets else code)

    def finish(self, statement: str) -> None:
        self.steps.append(([*self.lines, statement], self.used))
        self.lines, self.used = [], set()

    def body(self, inputs: Sequence[str]) -> list[str]:
        """Each tensor is let go after the last step that uses it, unless nothing is allocated after that."""
        last = dict.fromkeys(inputs, -1)
        last |= {name: number for number, (_, used) in enumerate(self.steps) for name in sorted(used)}
        dying: dict[int, list[str]] = {}
        for name, number in last.items():
            dying.setdefault(number, []).append(name)
        lines = []
        for number, (statements, _) in enumerate(self.steps):
            if number - 1 in dying and number < len(self.steps) - 1:
                lines.append(f"del {', '.join(dying[number - 1])}")
            lines += statements
        return lines


def generate(graph: Graph, steps: Sequence[Loaded | Call], signature: Signature, runtime: Runtime) -> Bind:
    writer = _Writer(runtime)
    calls = sum(isinstance(step, Call) for step in steps)
    heirs = recycling.heirs(graph, steps)
    for number, step in enumerate(steps):
        if number in heirs:
            writer.recycle(*heirs[number])
        if isinstance(step, Call):
            writer.call(writer.constant(step.function), step.arguments, step.results)
            continue
        for launch, kernel in step:
            function = writer.once(f"{writer.constant(kernel)}.bind({launch.blocks})")
            writer.call(function, launch.operands)
    check_flag = "if flag[0]: raise_index_error(flag)"
    if runtime.device.type == "cpu":  # The kernels have finished, so this very call can raise.
        writer.lines.append(check_flag)
    writer.finish(f"return [{', '.join([writer.view(view, detach=True) for view in graph.outputs])}]")

    inputs = [f"x{slot}" for slot in range(len(signature.arguments))]
    start = [
        check_flag,
        f"[{', '.join(inputs)}] = inputs",
        "if consume: inputs.clear()",
        *(f"{name} = {code}" for code, name in writer.converted.items()),
    ]
    if graph.draws:
        start.append(f"seed, offset, seed_tensor = next_state(device, {graph.draws})")
    if written := sorted({effect.slot for effect in graph.effects if isinstance(effect, Write)}):
        start.append(f"increment_version([{', '.join(f'x{slot}' for slot in written)}])")
    body = writer.body(inputs)
    if calls:
        start += [f"counts.library_calls += {calls}", "with no_grad(), without_autocast():"]
        body = [f"    {line}" for line in body]
    lines = [
        "def bind(inputs, shapes, strides):",
        *(f"    {name} = {code}" for name, code in signature.definitions.items()),
        *(f"    if not {condition}: return None" for condition in signature.guards.conditions),
        f"    return launcher({', '.join(writer.bound)})",
        f"def launcher({', '.join(writer.bound.values())}):",
        "    def run(inputs, consume):",
        *(f"        {line}" for line in (*start, *body)),
        "    return run",
    ]
    exec(compile("\n".join(lines), "<fusionfe launcher>", "exec"), writer.scope)
    return writer.scope["bind"]
