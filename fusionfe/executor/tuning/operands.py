"""The values that a nest's kernels take, and launches of any of its schedules on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fusionfe.executor.codegen import Launch
from fusionfe.executor.codegen.cuda_values import Magic, Operand, Service
from fusionfe.executor.codegen.kernel_ir import TensorMap
from fusionfe.executor.launcher import magic
from fusionfe.executor.runtime.interface import Boxes, LoadedKernel, Runtime
from fusionfe.executor.segment.merge import memory_of
from fusionfe.ir.expr import Parameter
from fusionfe.ir.graph import Initial
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Nest
from fusionfe.ir.sizes import Sym, value_of

Kernels = Mapping[Launch, LoadedKernel]
"""The launches of one schedule, in order."""


def operands_of(nest: Nest, default: Iterable[Launch]) -> tuple[Operand, ...]:
    """What all of its schedules need from the launcher. Workspaces and sizes differ between them."""
    buffers = (*nest.reads, *(store.buffer for store in nest.stores))
    shared = {name_of(buffer): _target(buffer) for buffer in buffers}
    numbers = (e for e in nest.exprs if isinstance(e, Parameter))
    services = (operand for launch in default for operand in launch.operands if isinstance(operand, Service))
    return *shared.values(), *numbers, *dict.fromkeys(services)


def name_of(operand: Operand) -> object:
    return memory_of(_target(operand)) if isinstance(operand, Buffer) else operand


def _target(buffer: Buffer) -> Buffer:
    return buffer.target if isinstance(buffer, Initial) else buffer


def _boxes(map: TensorMap) -> Boxes:
    x, y, z, row, matrix = (value_of(size) for size in (*map.sizes, *map.strides))
    return Boxes(value_of(map.start), (x, y, z), (row, matrix), map.rows)


@dataclass(frozen=True)
class Values:
    """Of one call, by `name_of`."""

    given: Mapping[object, Any]
    runtime: Runtime

    def bound(self, kernels: Kernels) -> Callable[[], None]:
        """A function that launches them, with workspaces of its own."""
        values = dict(self.given)

        def value(operand: Operand) -> Any:
            if isinstance(operand, TensorMap):
                return value(operand.buffer), _boxes(operand)
            if (name := name_of(operand)) not in values:
                values[name] = self._made(operand)
            return values[name]

        calls = [
            (kernel.bind(value_of(launch.blocks)), [value(operand) for operand in launch.operands])
            for launch, kernel in kernels.items()
        ]

        def launch() -> None:
            for function, arguments in calls:
                function(*arguments)

        return launch

    def _made(self, operand: Operand) -> Any:
        match operand:
            case Buffer(layout=layout):
                shape, strides = (tuple(map(value_of, sizes)) for sizes in (layout.shape, layout.strides))
                return self.runtime.empty(shape, strides, operand.dtype)
            case Sym():
                return operand.value
            case Magic():
                return magic(operand.divisor.value)
        assert operand == Service("counters"), f"only some schedules of a nest take {operand}"
        return self.runtime.counters()
