"""How scans become nodes. Each is a combining function of scalar expressions, and needs no identity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusionfe.ir import nodes
from fusionfe.ir.expr import Placeholder
from fusionfe.ir.graph import Along, Formula, Node, Part
from fusionfe.ir.nodes import apply, cast, constant, own_index, widened
from fusionfe.ir.op_lowerings import Site, as_expr, lower_record, lowers
from fusionfe.ir.sizes import Shape, product
from fusionfe.records.program import Const, Operand, Program, Ref
from fusionfe.records.table import OPS


def _placeholders(inputs: Sequence[Node]) -> list[Node]:
    """Those of the earlier element, then those of the later."""
    numbered = [(later, n, x.dtype) for later in (False, True) for n, x in enumerate(inputs)]
    return [Formula(dtype, (), Placeholder(dtype, later, n)) for later, n, dtype in numbered]


def _scanned(inputs: Sequence[Node], dim: int, combined: Sequence[Node]) -> list[Node]:
    shape = inputs[0].shape
    if product(shape) == 0 or shape[dim] == 1:
        return list(inputs)
    how = tuple(as_expr(cast(y, x.dtype)) for x, y in zip(inputs, combined))
    state = Along(inputs[0].dtype, shape, tuple(inputs), dim, how)
    return [Part(x.dtype, shape, state, str(n)) for n, x in enumerate(inputs)]


@lowers("cumsum", "cumprod", "cummax", "cummin")
def _cumulative(site: Site, source: Ref, dim: int, init: Operand | None) -> Node:
    kind, x = OPS[site.record.op].kind, widened(cast(site.node(source), site.dtype))
    assert kind and kind.combine
    if not kind.selects and x.dtype.itemsize < 4:
        x = cast(x, torch.int64 if x.dtype == torch.bool else torch.int32)
    (result,) = _scanned([x], dim, [apply(kind.combine, *_placeholders([x]))])
    if init is None:
        return result
    return apply(kind.combine, result, cast(cast(site.node(init), site.dtype), x.dtype))


@dataclass
class _Combining:
    """The scope of a combining function, whose ops need only their operands."""

    program: Program
    values: dict[Operand, Node] = field(default_factory=dict)

    def node(self, operand: Operand, shape: Shape | None = None) -> Node:
        return (
            constant(operand.value, operand.type.dtype)
            if isinstance(operand, Const)
            else self.values[operand]
        )


def _combined(program: Program, inputs: Sequence[Node]) -> list[Node]:
    scope: Any = _Combining(program, {r.results[0]: x for r, x in zip(program.inputs, _placeholders(inputs))})
    for record in program.records[2 * len(inputs) :]:
        if record.op == "set":
            scope.values[record.results[0]] = scope.node(record.args[0])
        elif record.results:
            (result,) = lower_record(Site(record, (), scope))
            scope.values[record.results[0]] = cast(result, record.types[0].dtype)
    return [scope.values[ref] for ref in program.outputs]


def _flipped(x: Node, dim: int) -> Node:
    index = [i * -1 + (x.shape[d] - 1) if d == dim else i for d, i in enumerate(own_index(x.shape))]
    return nodes.reindex(x, x.shape, index)


@lowers("associative_scan")
def _associative_scan(
    site: Site, combine: Program, operands: Sequence[Ref], dim: int, reverse: bool
) -> list[Node]:
    inputs = [widened(cast(site.stretched(x), type.dtype)) for x, type in zip(operands, site.record.types)]
    inputs = [_flipped(x, dim) for x in inputs] if reverse else inputs
    results = _scanned(inputs, dim, _combined(combine, inputs))
    return [_flipped(x, dim) for x in results] if reverse else results
