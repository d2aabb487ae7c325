"""What a compiled variant is, as data: guards, steps with the lifetimes of their buffers, and results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusionfe.executor import donation
from fusionfe.executor.codegen import Launch
from fusionfe.executor.codegen.cuda_values import Magic, Operand, Service
from fusionfe.executor.codegen.kernel_ir import TensorMap
from fusionfe.executor.segment.merge import memory_of
from fusionfe.executor.signature import Signature
from fusionfe.ir.expr import Parameter
from fusionfe.ir.graph import Call, CallerMemory, Graph, View, Write
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import HorizontalFusion, Nest
from fusionfe.ir.printing import Names, dtype_name, format_layout
from fusionfe.ir.sizes import value_of
from fusionfe.ir.verify import require
from fusionfe.options import CompilerOptions

Memory = Buffer | int
"""A buffer of the executable's own, or the slot of an input."""


@dataclass(frozen=True)
class Step:
    work: Launch | Call
    segment: int
    allocates: tuple[Buffer, ...] = ()  # before a launch; a library call allocates its own results
    donation: tuple[Buffer, Buffer] | None = None  # an operand, and a result that may take over its memory
    frees: tuple[Memory, ...] = ()  # afterwards

    @property
    def buffers(self) -> list[Buffer]:
        if isinstance(self.work, Call):
            return [*(view.buffer for view in self.work.views), *self.work.results]
        operands = (x.buffer if isinstance(x, TensorMap) else x for x in self.work.operands)
        return [operand for operand in operands if isinstance(operand, Buffer)]


@dataclass(frozen=True)
class Executable:
    """Symbols and guards are Python over the lists `inputs`, `shapes` and `strides`."""

    inputs: int
    symbols: tuple[tuple[str, str], ...]
    guards: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]
    unused: tuple[int, ...]  # inputs that can be let go at once
    written: tuple[int, ...]
    draws: int  # random ops that take their seed from torch's generator

    @property
    def launches(self) -> list[Launch]:
        return [step.work for step in self.steps if isinstance(step.work, Launch)]

    @property
    def needs_residency(self) -> bool:
        """Some blocks must be on the GPU together, so this cannot run on less of it than planned."""
        return any(launch.kernel.cooperative or launch.kernel.cluster > 1 for launch in self.launches)


def link(
    graph: Graph,
    planned: Sequence[Nest | HorizontalFusion | Call],
    segments: Sequence[Sequence[Launch] | Call],
    signature: Signature,
    options: CompilerOptions,
) -> Executable:
    """`segments` has the work for each planned step. A buffer lives from its first use to its last."""
    donations = donation.donations(graph, planned, segments, options)
    steps = [
        Step(work, number, donation=donations.get(number))
        for number, segment in enumerate(segments)
        for work in ([segment] if isinstance(segment, Call) else segment)
    ]
    # A segment that is a single nest with no reduction has a single launch, which makes the donation.
    last: dict[Memory, int] = dict.fromkeys(range(len(signature.arguments)), -1)
    allocates: list[list[Buffer]] = [[] for _ in steps]
    for number, step in enumerate(steps):
        for buffer in step.buffers:
            is_donated = step.donation and buffer is step.donation[1]
            if memory_of(buffer) not in last and isinstance(step.work, Launch) and not is_donated:
                allocates[number].append(buffer)
            last[memory_of(buffer)] = number
    for view in graph.outputs:
        last[memory_of(view.buffer)] = len(steps)
    dying: dict[int, list[Memory]] = {}
    for memory, number in last.items():
        dying.setdefault(number, []).append(memory)
    return Executable(
        len(signature.arguments),
        tuple(signature.definitions.items()),
        tuple(signature.guards.conditions),
        tuple(
            Step(
                step.work, step.segment, tuple(allocates[number]), step.donation, tuple(dying.get(number, ()))
            )
            for number, step in enumerate(steps)
        ),
        graph.outputs,
        tuple(slot for slot in dying.get(-1, ()) if isinstance(slot, int)),
        tuple(sorted({effect.slot for effect in graph.effects if isinstance(effect, Write)})),
        graph.draws,
    )


def _is_empty(buffer: Buffer) -> bool:
    """No step makes it, so the launcher allocates it where it is needed."""
    return not isinstance(buffer, CallerMemory) and value_of(buffer.layout.numel) == 0


def verify_executable(executable: Executable) -> None:
    """Each buffer is alive wherever it is used, and all but the results are freed."""
    alive: set[Memory] = {slot for slot in range(executable.inputs) if slot not in executable.unused}
    for step in executable.steps:
        new = [
            *step.allocates,
            *(step.donation or ())[1:],
            *(step.work.results if isinstance(step.work, Call) else ()),
        ]
        require(alive.isdisjoint(new), "a buffer is allocated twice")
        alive.update(new, (buffer for buffer in step.buffers if _is_empty(buffer)))
        require(alive.issuperset(map(memory_of, step.buffers)), "a step uses a buffer that is not alive")
        if isinstance(step.work, Launch):
            require(len(step.work.operands) == len(step.work.kernel.parameters), "a launch lacks operands")
        require(
            not step.donation or memory_of(step.donation[0]) in step.frees, "a donated buffer is used again"
        )
        alive.difference_update(step.frees)
    results = {memory_of(view.buffer) for view in executable.outputs}
    require(
        results - {view.buffer for view in executable.outputs if _is_empty(view.buffer)} <= alive,
        "a result is not alive",
    )
    require(alive <= results, "a buffer is never freed")


def format_executable(executable: Executable, names: Names) -> str:
    def operand(value: Operand) -> str:
        match value:
            case Buffer():
                return names.buffer(value)
            case TensorMap():
                return f"tensor_map({names.buffer(value.buffer)})"
            case Magic():
                return f"magic({value.divisor})"
            case Service():
                return value.name
            case Parameter():
                return names.expression(value)
        return str(value)

    def free(memories: Sequence[Memory]) -> list[str]:
        listed = (f"x{memory}" if isinstance(memory, int) else names.buffer(memory) for memory in memories)
        return [f"free {', '.join(listed)}"] if memories else []

    lines = [f"{name} = {code}" for name, code in executable.symbols]
    lines += [*(f"guard {condition}" for condition in executable.guards), *free(executable.unused)]
    for step in executable.steps:
        for buffer in step.allocates:
            form = f"{dtype_name(buffer.dtype)}{list(buffer.layout.shape)}{format_layout(buffer.layout)}"
            lines.append(f"{names.buffer(buffer)} = allocate {form}")
        if step.donation:
            old, new = map(names.buffer, step.donation)
            lines.append(f"{new} = the memory of {old}, if it is free")
        if isinstance(step.work, Call):
            lines.append(names.call(step.work))
        else:
            kernel, operands = step.work.kernel, ", ".join(map(operand, step.work.operands))
            lines.append(f"launch {kernel.name}<{step.work.blocks}, {kernel.threads}>({operands})")
        lines += free(step.frees)
    return "\n".join([*lines, f"return {', '.join(map(names.view, executable.outputs))}".rstrip()])
