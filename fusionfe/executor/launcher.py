"""Generates the Python that runs an executable: check guards, allocate, launch, free."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import Size, Sym, same
from fusionfe.records.calls import FRESH
from fusionfe.reference import philox

Run = Callable[[Any, bool], list[torch.Tensor]]
"""Takes the inputs, and whether it may empty their list so that dead tensors are freed early."""

Bind = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Run | None]
"""Takes the inputs, their shapes and their strides. Gives the launcher for them, or None if a guard fails."""

Watch = Callable[[Step, LoadedKernel | None, Callable[..., Any]], Callable[..., Any]]
"""Takes a step, its kernel and the function that launches or calls it, and gives one that measures too."""

# A dead temporary that waits to be used again adds to the peak, by 32 MB at most.
_LARGEST_SPARE = 2 << 20  # bytes
_MOST_SPARES = 16


def _magic(divisor: int) -> int:
    """For `udiv` in index.cuh: exact for all numerators under 2^31."""
    shift = (divisor - 1).bit_length()
    return shift << 32 | (((1 << shift) - divisor << 32) // divisor + 1)


def raise_index_error(flag: memoryview) -> None:
    flag[0] = 0
    raise IndexError(
        "an index was out of range in a gather, scatter, index_select or embedding of this or an earlier "
        "fusion. It was clamped, so the results of that call are wrong"
    )


@dataclass(frozen=True, eq=False)
class Loaded:
    """An executable whose kernels are ready to launch."""

    executable: Executable
    kernels: Mapping[Launch, LoadedKernel]
    runtime: Runtime
    watch: Watch | None = None


class _Spare(NamedTuple):
    """A dead temporary. It stays alive if a later one takes its memory, which spares an allocation."""

    name: str
    buffer: Buffer
    freed_with: list[str]


def _capacity(buffer: Buffer) -> tuple[torch.dtype, Size] | None:
    """Equal for buffers that can take each other's memory. None for a large one, or one of varying size."""
    layout = buffer.layout
    if any(isinstance(size, Sym) for size in (*layout.shape, *layout.strides)):
        return None
    return (buffer.dtype, layout.span) if 0 < layout.span * buffer.dtype.itemsize <= _LARGEST_SPARE else None


def _never_spare(executable: Executable) -> set[Buffer]:
    """Buffers that may have other users when they die, and results of which too little is known."""
    found: set[Buffer] = set()
    for step in executable.steps:
        found.update(step.donation or ())
        if isinstance(call := step.work, Call) and call.name not in FRESH:
            is_custom = "." in call.name and not call.name.startswith("aten.")  # It may keep its operands.
            found.update(step.buffers if is_custom else call.results)
    return found


class Writer:
    """Writes a function that runs executables, inside another that works out what depends only on sizes."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {
            "counts": counts,
            "increment_version": torch.autograd.graph.increment_version,
            "no_grad": torch.no_grad,
            "without_autocast": torch_private.without_autocast,
            "reinterpret": torch_private.reinterpret(),
            "magic": _magic,
            "next_state": philox.next_state,
            "raise_index_error": raise_index_error,
            "take_over": donation.take_over,
        }
        self.once: list[str] = []  # the outer function's lines, which run once for each shape
        self.lines: list[str | list[str]] = []  # A list holds names to delete.
        self.spares: deque[_Spare] = deque(maxlen=_MOST_SPARES)
        self._constants: dict[int, str] = {}
        self._numbers = itertools.count()

    def constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self.scope)}")
        self.scope[name] = value
        return name

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def body(self) -> list[str]:
        return [line if isinstance(line, str) else f"del {', '.join(line)}" for line in self.lines if line]

    def add(self, loaded: Loaded, results: Sequence[str]) -> None:
        """Runs it on the variables `x0`, `x1` and so on, which it deletes, and assigns to `results`.

        The outer function must have set `inputs`, `shapes` and `strides`. Grad mode and autocast must be off.
        """
        _ExecutableWriter(self, loaded).write(results)

    def define(self, parameters: str, inner_parameters: str, body: Sequence[str], file: str) -> Any:
        lines = [
            f"def bind({parameters}):",
            *(f"    {line}" for line in self.once),
            f"    def run({inner_parameters}):",
            *(f"        {line}" for line in body),
            "    return run",
        ]
        exec(compile("\n".join(lines), file, "exec"), self.scope)
        return self.scope.pop("bind")


class _ExecutableWriter:
    def __init__(self, writer: Writer, loaded: Loaded) -> None:
        self.writer, self.loaded, self.runtime = writer, loaded, loaded.runtime
        self.constant, self.lines = writer.constant, writer.lines
        self.bound: dict[str, str] = {}  # worked out once for each shape
        self.converted: dict[str, str] = {}  # worked out on each call, before anything runs
        self.buffers: dict[Buffer, str] = {}
        self.never_spare = _never_spare(loaded.executable)
        self.empty = self.constant(self.runtime.empty)

    def write(self, results: Sequence[str]) -> None:
        executable, lines, constant = self.loaded.executable, self.lines, self.constant
        self.writer.once += [f"{name} = {code}" for name, code in executable.symbols]
        self.writer.once += [f"if not {condition}: return None" for condition in executable.guards]
        flag = constant(self.runtime.index_flag().numpy().data)
        lines.append(check_flag := f"if {flag}[0]: raise_index_error({flag})")
        start = len(lines)
        if executable.draws:
            lines.append(f"seed, offset, seed_tensor = next_state({constant(self.runtime.device)})")
        if executable.written:
            lines.append(f"increment_version([{', '.join(map(self.name, executable.written))}])")
        if calls := len(executable.steps) - len(executable.launches):
            lines.append(f"counts.library_calls += {calls}")
        self.free(executable.unused)
        for step in executable.steps:
            self.step(step)
            self.free(step.frees)
        if self.runtime.device.type == "cpu":  # The kernels have finished, so this very call can raise.
            lines.append(check_flag)
        for name, view in zip(results, executable.outputs, strict=True):
            value = self.result(view)
            lines.append(f"{name} = {value}")
        lines.append(list(dict.fromkeys(self.name(view.buffer) for view in executable.outputs)))
        lines[start:start] = [f"{name} = {code}" for code, name in self.converted.items()]

    def once(self, code: str) -> str:
        if code not in self.bound:
            self.bound[code] = self.writer.fresh("p")
            self.writer.once.append(f"{self.bound[code]} = {code}")
        return self.bound[code]

    def sizes(self, sizes: tuple[Size, ...]) -> str:
        code = repr(tuple(sizes))
        return self.once(code) if any(isinstance(size, Sym) for size in sizes) else code

    def name(self, memory: Memory) -> str:
        if isinstance(memory, int | CallerMemory):
            return f"x{memory if isinstance(memory, int) else memory.slot}"
        if memory not in self.buffers:
            self.buffers[memory] = self.writer.fresh("t")
        return self.buffers[memory]

    def form(self, layout: Layout) -> str:
        return f"{self.sizes(layout.shape)}, {self.sizes(layout.strides)}"

    def allocate(self, buffer: Buffer) -> None:
        name, form, capacity = self.name(buffer), self.form(buffer.layout), _capacity(buffer)
        spares = self.writer.spares
        for spare in reversed(spares):
            if _capacity(spare.buffer) == capacity:
                spares.remove(spare)
                spare.freed_with.remove(spare.name)
                is_alike = spare.buffer.layout == buffer.layout
                value = spare.name if is_alike else f"reinterpret({spare.name}, {form}, 0)"
                self.lines += [f"{name} = {value}", [spare.name]]
                return
        self.lines.append(f"{name} = {self.empty}({form}, {self.constant(buffer.dtype)})")

    def free(self, memories: Sequence[Memory]) -> None:
        self.lines.append(names := list(map(self.name, memories)))
        for memory in memories:
            if isinstance(memory, Buffer) and _capacity(memory) and memory not in self.never_spare:
                self.writer.spares.append(_Spare(self.name(memory), memory, names))

    def tensor(self, buffer: Buffer) -> str:
        if not isinstance(buffer, CallerMemory) and buffer not in self.buffers:
            self.allocate(buffer)  # It has no elements, so no step has made it.
        return self.name(buffer)

    def result(self, view: View) -> str:
        name, theirs = self.tensor(view.buffer), isinstance(view.buffer, CallerMemory)
        base = f"{name}.detach()" if theirs else name
        if _is_whole(view):
            return base
        start = self.operand(view.layout.offset) + (f" + {name}.storage_offset()" if theirs else "")
        return f"{base}.as_strided({self.form(view.layout)}, {start})"

    def operand(self, operand: Any) -> str:
        match operand:
            case Buffer():
                return self.tensor(operand)
            case View(buffer, layout):
                if _is_whole(operand):
                    return self.tensor(buffer)
                return (
                    f"reinterpret({self.tensor(buffer)}, {self.form(layout)}, {self.operand(layout.offset)})"
                )
            case Sym():
                return self.once(repr(operand))
            case Magic():
                return self.once(f"magic({operand.divisor})")
            case Service("counters"):
                return f"{self.constant(self.runtime.counters)}()"
            case Service("index_flag"):
                return self.constant(self.runtime.index_flag())
            case Service():
                return operand.name
            case Parameter():
                code = f"complex(x{operand.slot}).{operand.part}"
                if not operand.dtype.is_floating_point:
                    code = f"(int(x{operand.slot}) + 2**63) % 2**64 - 2**63"
                return self.converted.setdefault(code, f"n{len(self.converted)}")
        return repr(operand) if type(operand) is int else self.constant(operand)

    def function(self, step: Step) -> str:
        work, watch = step.work, self.loaded.watch
        if isinstance(work, Call):
            kernel, function = None, self.constant(work.function)
        else:
            kernel = self.loaded.kernels[work]
            function = self.once(f"{self.constant(kernel)}.bind({work.blocks})")
        if watch:
            function = self.once(f"{self.constant(functools.partial(watch, step, kernel))}({function})")
        return function

    def step(self, step: Step) -> None:
        for buffer in step.allocates:
            self.allocate(buffer)
        if step.donation:
            old, new = map(self.name, step.donation)
            self.lines += [
                f"{old} = [{old}]",
                f"{old}, {new} = take_over({old}, {self.empty}, {self.form(step.donation[1].layout)})",
            ]
        work = step.work
        operands, results = (work.arguments, work.results) if isinstance(work, Call) else (work.operands, ())
        code = f"{self.function(step)}({', '.join([self.operand(operand) for operand in operands])})"
        targets = "".join(f"{self.name(result)}, " for result in results)
        self.lines.append(f"{targets}= {code}" if targets else code)


def _is_whole(view: View) -> bool:
    layout, whole = view.layout, view.buffer.layout
    entries = zip((*layout.shape, *layout.strides, layout.offset), (*whole.shape, *whole.strides, 0))
    return len(layout.shape) == len(whole.shape) and all(same(a, b) for a, b in entries)


def launcher_for(loaded: Loaded) -> Bind:
    executable, writer = loaded.executable, Writer()
    results = [f"y{number}" for number in range(len(executable.outputs))]
    writer.add(loaded, results)
    body = [*writer.body(), f"return [{', '.join(results)}]"]
    if len(executable.launches) < len(executable.steps):
        body = ["with no_grad(), without_autocast():", *(f"    {line}" for line in body)]
    start = [
        f"[{', '.join(f'x{slot}' for slot in range(executable.inputs))}] = inputs",
        "if consume: inputs.clear()",
    ]
    return writer.define("inputs, shapes, strides", "inputs, consume", start + body, "<fusionfe launcher>")
