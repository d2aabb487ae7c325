"""The shapes and strides of a program's results, for inputs that have no values and maybe symbolic sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.fx.traced import example
from fusionfe.records.layout import complete_order, memory_order
from fusionfe.records.program import Operand, Program, Record, Ref
from fusionfe.records.shapes import Shapes
from fusionfe.records.table import LIBRARY, VIEWS
from fusionfe.reference.evaluator import Evaluator, varying_dims

_META = torch.device("meta")


def shapes_for(program: Program, inputs: Sequence[Any]) -> Shapes:
    return Shapes(program, lambda position: inputs[position].shape, inputs.__getitem__)


def empty_like_results(
    program: Program,
    inputs: Sequence[Any],
    values: Sequence[Ref],
    orders: Sequence[Sequence[int]],
    device: torch.device,
) -> list[Tensor]:
    """Dense tensors for the values, row-major where `orders` has run out."""
    shapes, results = shapes_for(program, inputs), []
    for i, value in enumerate(values):
        shape, dtype = shapes.of(value), program.type_of(value).dtype
        order = memory_order(orders[i]) if i < len(orders) else list(range(len(shape)))
        results.append(torch.empty_permuted(shape, order, dtype=dtype, device=device))
    return results


def stride_orders(program: Program, inputs: Sequence[Any], values: Sequence[Ref]) -> list[tuple[int, ...]]:
    """Those that `execute` would give the values, at the sizes that tracing started from.

    The op is told these, so they hold for all sizes. They only keep its kernels from having to transpose.
    """
    with torch_private.plain_tensors():
        examples = list(map(_example, inputs))
        if any(x is None for x in examples):
            return [tuple(reversed(range(program.type_of(value).rank))) for value in values]
        evaluator = _Layouts(program, examples, _META)
        for record in program.records:
            if record.types and record.types[0].is_tensor:
                evaluator.values.update(zip(record.results, evaluator.compute(record)))
    tensors = [evaluator.values[value] for value in values]
    orders = [complete_order(varying_dims(x), x.ndim) for x in tensors]
    return [tuple(order[::-1].index(dim) for dim in range(len(order))) for order in orders]


def _example(x: Any) -> Any:
    """None if a size depends on a tensor's contents."""
    if not isinstance(x, Tensor):
        return example(x)
    shape, strides = (list(map(example, sizes)) for sizes in (x.shape, x.stride()))
    return (
        None if None in shape + strides else torch.empty_strided(shape, strides, dtype=x.dtype, device=_META)
    )


class _Layouts(Evaluator):
    """Makes the reference evaluator's views, and of all else only tensors with its strides."""

    def plain(self, operand: Operand) -> Any:
        return self.raw(operand) if self.program.type_of(operand).is_tensor else self.shapes.value(operand)

    def compute(self, record: Record) -> Sequence[Tensor]:
        if record.op == "define_tensor" or record.op in VIEWS:
            return super().compute(record)
        shapes = map(self.shapes.of, record.results)
        if record.op in LIBRARY:
            return [torch.empty(s, dtype=t.dtype, device=_META) for s, t in zip(shapes, record.types)]
        strides = self.strides_of(record)
        return [
            torch.empty_strided(s, strides, dtype=t.dtype, device=_META) for s, t in zip(shapes, record.types)
        ]
