"""Generates the Python that runs an executable: check guards, allocate, launch, free."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.executor import donation
from fusionfe.executor.codegen import Launch
from fusionfe.executor.codegen.cuda_values import Magic, Service
from fusionfe.executor.codegen.kernel_ir import TensorMap
from fusionfe.executor.executable import Executable, Memory, Step
from fusionfe.executor.runtime.interface import Boxes, LoadedKernel, Runtime
from fusionfe.executor.runtime.stats import counts
from fusionfe.executor.temporaries import Block, Lines, Temporaries, capacity_of, is_literal
from fusionfe.ir.expr import Parameter
from fusionfe.ir.graph import Call, CallerMemory, View
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import Size, Sym, same
from fusionfe.records.calls import FRESH, product_with_out
from fusionfe.reference import philox

Run = Callable[[Any, bool], list[torch.Tensor]]
"""Takes the inputs, and whether it may empty their list so that dead tensors are freed early."""

Bind = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Run | None]
"""Takes the inputs, their shapes and their strides. Gives the launcher for them, or None if a guard fails."""

Watch = Callable[[Step, LoadedKernel | None, Callable[..., Any]], Callable[..., Any]]
"""Takes a step, its kernel and the function that launches or calls it, and gives one that measures too."""


def magic(divisor: int) -> int:
    """For `udiv` in index.cuh: exact for all numerators under 2^31."""
    shift = (divisor - 1).bit_length()
    return shift << 32 | (((1 << shift) - divisor << 32) // divisor + 1)


def _retyped(
    x: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], start: int
) -> torch.Tensor:
    """A view of another dtype on the memory of x, `start` bytes after its first element."""
    start += int(x.storage_offset()) * x.itemsize
    memory = x.detach().as_strided((0,), (1,), 0).view(torch.uint8)
    if start % dtype.itemsize:  # No tensor can start there.
        span = Layout(shape, strides).span * dtype.itemsize
        memory, start = memory.as_strided((int(span),), (1,), start).clone(), 0
    return memory.view(dtype).as_strided(shape, strides, start // dtype.itemsize)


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


def has_custom_op(step: Step) -> bool:
    """Such an op may keep its operands."""
    return isinstance(step.work, Call) and "." in step.work.name and not step.work.name.startswith("aten.")


def _never_spare(executable: Executable) -> set[Buffer]:
    """Buffers that may have other users when they die, and results of which too little is known."""
    found: set[Buffer] = set()
    for step in executable.steps:
        found.update(step.donation or ())
        if isinstance(call := step.work, Call) and call.name not in FRESH:
            found.update(step.buffers if has_custom_op(step) else call.results)
    return found


class Writer:
    """Writes a function that runs executables, inside another that works out what depends only on sizes."""

    def __init__(self, has_run: bool = False) -> None:
        """If the executables have run with such inputs, the results of their products need no more checks."""
        self.has_run = has_run
        self.scope: dict[str, Any] = {
            "counts": counts,
            "increment_version": torch.autograd.graph.increment_version,
            "no_grad": torch.no_grad,
            "without_autocast": torch_private.without_autocast,
            "reinterpret": torch_private.reinterpret(),
            "magic": magic,
            "retyped": _retyped,
            "next_state": philox.next_state,
            "raise_index_error": raise_index_error,
            "take_over": donation.take_over,
        }
        self.once: list[str] = []  # the outer function's lines, which run once for each shape
        self.lines: Lines = []
        self.temporaries = Temporaries(self.lines)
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

    def add(
        self, loaded: Loaded, results: Sequence[str], given: Mapping[int, Block], kept: Container[str]
    ) -> dict[str, Block]:
        """Runs it on the variables `x0`, `x1` and so on, which it deletes, and assigns to `results`.

        The outer function must have set `inputs`, `shapes` and `strides`. Grad mode and autocast must be off.
        `given` has the blocks of some inputs. The caller gets, and must free, those of some `kept` results.
        """
        return _ExecutableWriter(self, loaded, given).write(results, kept)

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
    def __init__(self, writer: Writer, loaded: Loaded, given: Mapping[int, Block]) -> None:
        self.writer, self.loaded, self.runtime = writer, loaded, loaded.runtime
        self.constant, self.lines, self.temporaries = writer.constant, writer.lines, writer.temporaries
        self.bound: dict[str, str] = {}  # worked out once for each shape
        self.converted: dict[str, str] = {}  # worked out on each call, before anything runs
        self.buffers: dict[Buffer, str] = {}
        self.given = given
        self.blocks: dict[Buffer, Block] = {}
        self.never_spare = _never_spare(loaded.executable)
        self.empty = self.constant(self.runtime.empty)
        self.layouts: dict[Buffer, set[Layout]] = {}  # in which each buffer is needed as a tensor
        views = list(loaded.executable.outputs)
        for call in (step.work for step in loaded.executable.steps if isinstance(step.work, Call)):
            views += [*call.views, *(View(result, result.layout) for result in call.results)]
        for view in views:
            if is_literal(view.layout) and not view.retyping:
                self.layouts.setdefault(view.buffer, set()).add(view.layout)

    def write(self, results: Sequence[str], kept: Container[str]) -> dict[str, Block]:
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
        lines[start:start] = [f"{name} = {code}" for code, name in self.converted.items()]
        uses = Counter(view.buffer for view in executable.outputs)
        passed = {
            name: self.blocks[view.buffer]
            for name, view in zip(results, executable.outputs)
            if name in kept and view.buffer in self.blocks and uses[view.buffer] == 1 and _is_whole(view)
        }
        self.free(
            [buffer for buffer in uses if self.blocks.get(buffer) not in passed.values()], is_dead=False
        )
        return passed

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

    def reuse(self, buffer: Buffer) -> bool:
        if self.is_small(buffer) and (block := self.temporaries.reuse(buffer, self.layouts.get(buffer, ()))):
            self.blocks[buffer], self.buffers[buffer] = block, block.name
        return buffer in self.blocks

    def is_small(self, buffer: Buffer) -> bool:
        return capacity_of(buffer) is not None and buffer not in self.never_spare

    def note_new(self, buffer: Buffer) -> None:
        if self.is_small(buffer):
            self.blocks[buffer] = self.temporaries.add(self.name(buffer), buffer)

    def allocate(self, buffer: Buffer) -> None:
        if not self.reuse(buffer):
            form = f"{self.form(buffer.layout)}, {self.constant(buffer.dtype)}"
            self.lines.append(f"{self.name(buffer)} = {self.empty}({form})")
            self.note_new(buffer)

    def free(self, memories: Sequence[Memory], is_dead: bool = True) -> None:
        names = []
        for memory in memories:
            if isinstance(memory, Buffer) and memory in self.blocks:
                self.temporaries.free(self.blocks[memory], is_dead=is_dead)
            else:
                names.append(self.name(memory))
        self.lines.append(list(dict.fromkeys(names)))

    def view(self, view: View) -> str:
        buffer, layout = view.buffer, view.layout
        if view.retyping:
            start = self.operand(view.retyping.start + layout.offset * view.dtype.itemsize)
            return (
                f"retyped({self.tensor(buffer)}, {self.constant(view.dtype)}, {self.form(layout)}, {start})"
            )
        block = self.given.get(buffer.slot) if isinstance(buffer, CallerMemory) else self.blocks.get(buffer)
        if block and is_literal(layout):
            return self.temporaries.view(block, layout)
        if _is_whole(view) and not block:
            return self.tensor(buffer)
        return f"reinterpret({self.tensor(buffer)}, {self.form(layout)}, {self.operand(layout.offset)})"

    def tensor(self, buffer: Buffer) -> str:
        if not isinstance(buffer, CallerMemory) and buffer not in self.buffers:
            self.allocate(buffer)  # It has no elements, so no step has made it.
        return self.name(buffer)

    def result(self, view: View) -> str:
        if view.retyping:
            return self.view(view)
        name, theirs = self.tensor(view.buffer), isinstance(view.buffer, CallerMemory)
        base = f"{name}.detach()" if theirs else self.view(View(view.buffer, view.buffer.layout))
        if _is_whole(view):
            return base
        start = self.operand(view.layout.offset) + (f" + {name}.storage_offset()" if theirs else "")
        return f"{base}.as_strided({self.form(view.layout)}, {start})"

    def operand(self, operand: Any) -> str:
        match operand:
            case Buffer():
                return self.tensor(operand)
            case View():
                return self.view(operand)
            case TensorMap(buffer, start, sizes, strides, rows):
                boxes = self.once(f"{self.constant(Boxes)}{start, sizes, strides, rows!r}")
                return f"({self.tensor(buffer)}, {boxes})"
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
        texts = [self.operand(operand) for operand in operands]
        product = (
            product_with_out(work.record)
            if isinstance(work, Call) and work.record and self.writer.has_run
            else None
        )
        if product and self.reuse(result := results[0]):
            (function, count), out = product, self.view(View(result, result.layout))
            self.lines.append(f"{self.constant(function)}({', '.join(texts[:count])}, out={out})")
            return
        targets = "".join(f"{self.name(result)}, " for result in results)
        self.lines.append(f"{targets}{'= ' if targets else ''}{self.function(step)}({', '.join(texts)})")
        for result in results:
            self.note_new(result)


def _is_whole(view: View) -> bool:
    layout, whole = view.layout, view.buffer.layout
    entries = zip((*layout.shape, *layout.strides, layout.offset), (*whole.shape, *whole.strides, 0))
    return not view.retyping and len(layout.shape) == len(whole.shape) and all(same(a, b) for a, b in entries)


def launcher_for(loaded: Loaded) -> Bind:
    executable, writer = loaded.executable, Writer()
    results = [f"y{number}" for number in range(len(executable.outputs))]
    writer.add(loaded, results, {}, ())
    body = [*writer.body(), f"return [{', '.join(results)}]"]
    if len(executable.launches) < len(executable.steps):
        body = ["with no_grad(), without_autocast():", *(f"    {line}" for line in body)]
    start = [
        f"[{', '.join(f'x{slot}' for slot in range(executable.inputs))}] = inputs",
        "if consume: inputs.clear()",
    ]
    return writer.define("inputs, shapes, strides", "inputs, consume", start + body, "<fusionfe launcher>")
