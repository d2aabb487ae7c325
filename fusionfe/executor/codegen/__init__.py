"""From a nest and its schedule to the kernel IR, through its passes, to CUDA C++."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusionfe.executor.codegen.barriers import place_barriers
from fusionfe.executor.codegen.coalesce import coalesce
from fusionfe.executor.codegen.cuda import render
from fusionfe.executor.codegen.cuda_values import Operand
from fusionfe.executor.codegen.hoist import hoist
from fusionfe.executor.codegen.kernel_ir import Function
from fusionfe.executor.codegen.lowering import lower
from fusionfe.executor.codegen.vectorise import vectorise
from fusionfe.executor.codegen.verify import verify
from fusionfe.executor.runtime.arguments import struct_format
from fusionfe.executor.runtime.interface import Kernel
from fusionfe.executor.schedule.combine import Combine
from fusionfe.executor.schedule.finish import Partials
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.ir.sizes import Size

__all__ = ["Launch", "generate"]


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    operands: tuple[Operand, ...]  # one for each of the kernel's parameters
    function: Function
    geometries: tuple[Geometry, ...]  # Each has its own range of the blocks.

    @property
    def blocks(self) -> Size:
        return self.function.block.extent


def generate(geometries: Sequence[Geometry], partials: dict[Combine, Partials]) -> Launch:
    """`partials` are where a lone nest's deferred reductions go."""
    options, function = geometries[0].options, lower(geometries, partials)
    is_written_out = any(geometry.has_own_loop or geometry.nest.is_unrolled for geometry in geometries)
    for improve in (hoist, vectorise, *[coalesce] * is_written_out, place_barriers):
        if options.verify:
            verify(function)
        function = replace(function, body=improve(function.body))
    if options.verify:
        verify(function)
    kernel, operands = render(function)
    if struct.calcsize(struct_format(kernel.parameters)) > options.most_parameter_bytes:
        raise Infeasible("it has more parameters than a launch can pass")
    return Launch(kernel, operands, function, tuple(geometries))
