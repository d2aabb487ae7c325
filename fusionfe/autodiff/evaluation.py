"""A definition's outputs in torch's differentiable ops, from which its derivatives are traced."""

import copy
import math
from collections.abc import Callable, Sequence
from numbers import Complex
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.records.dtypes import compute_dtype, convert_tensor
from fusionfe.records.elementwise import dtypes_of
from fusionfe.records.program import Const, Operand, Program, Record, Ref, refs_in, substitute
from fusionfe.records.shapes import Shapes
from fusionfe.records.table import LIBRARY, RANDOM, reference_of
from fusionfe.reference.evaluator import Evaluator

# The ops whose reference has no derivative, or a slower one. These take the same arguments.
_REPLACED: dict[str, Callable[..., Tensor]] = {
    "set": lambda out, x: x,
    "stride_order": lambda out, x, order: x,
    "pad": lambda out, x, widths, value: torch.nn.functional.pad(x, widths, value=value),
    "index_select": lambda out, x, index, dim: x.index_select(dim, index.long().flatten()),
    "sum": lambda out, x, dims, *_: convert_tensor(x, out.dtype).to(compute_dtype(out.dtype)).sum(dims),
    "max": lambda out, x, dims, _: x.amax(dims),
    "min": lambda out, x, dims, _: x.amin(dims),
}
# The reference's formulas have these values, but a NaN derivative far from 0, or half of one at a bound.
_BETTER_DERIVED: dict[str, Callable[..., Tensor]] = {"silu": lambda x: x * x.sigmoid(), "clamp": torch.clamp}


def is_shift(record: Record) -> bool:
    """The maximum that `softmax` and its kin subtract. No result depends on it, so it is a constant."""
    return record.op == "max" and record.part_of is not None


def outline_of(declaration: Record, x: Any) -> Any:
    """What `Evaluation` takes for an input: a shape, a number, or None for a number that a tensor holds."""
    if not isinstance(x, Tensor):
        return x
    return tuple(x.shape) if declaration.types[0].is_tensor else None


class _Known(torch.autograd.Function):
    """The value that the forward has kept, with the derivatives of the one computed, which is never read."""

    @staticmethod
    def forward(ctx: Any, computed: Tensor, kept: Tensor) -> Tensor:
        return kept.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class Evaluation(Evaluator):
    """`records` for inputs of given shapes and numbers, as a function of the tensors that stand for `given`.

    An op is differentiated through its reference in the table, but for the few that are named here. Sizes and
    integers may be symbolic. Scalars that depend on those, or on a number in a tensor, are 0-d tensors.
    """

    has_values = False

    def __init__(
        self,
        program: Program,
        records: Sequence[Record],
        given: Sequence[Ref],
        inputs: Sequence[Any],
        device: torch.device,
    ) -> None:
        super().__init__(program, inputs, device, Shapes(program, inputs.__getitem__, inputs.__getitem__))
        self._numbers: dict[Ref, Any] = {}
        self._varying: list[Record] = []
        scalars = Evaluator(program, inputs, device, self.shapes)
        for record in program.records:
            if not record.types or record.types[0].is_tensor:
                continue
            if self._varies(record):
                self._varying.append(record)
                continue
            with torch_private.plain_tensors():
                scalars.values.update(zip(record.results, scalars.compute(record)))
                self._numbers.update((ref, scalars.values[ref].item()) for ref in record.results)
        self._records = [r for r in records if r.op == "copy_to" or (r.types and r.types[0].is_tensor)]
        self._given = given

    def _varies(self, record: Record) -> bool:
        if record.op == "define_scalar":
            return not isinstance(self.inputs[self.program.input_positions[record.results[0]]], Complex)
        if record.op in ("shape", "size"):
            return not all(isinstance(self.shapes.value(ref), int) for ref in record.results)
        return not all(ref in self._numbers for ref in refs_in(record.args))

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        own = copy.copy(self)  # Several threads may trace at once.
        own.values = dict(zip(self._given, tensors))
        # Worked out anew, as a symbolic size belongs to the trace that made it.
        own.shapes = Shapes(self.program, self.inputs.__getitem__, self.inputs.__getitem__)
        for record in self._varying:
            own._add_scalars(record)
        for record in self._records:
            if record.op == "copy_to":  # Callers allow only a dest that has no views.
                dest, source = record.args
                new = own.load(source, self.program.type_of(dest).dtype)
                own.values[dest] = new.expand(own.shapes.of(dest))
            elif record.op != "define_tensor" and not (
                record.op in RANDOM and record.results[0] in own.values
            ):
                own._add(record)
        return [own.load(ref) for ref in self.program.outputs]

    def _add_scalars(self, record: Record) -> None:
        if record.op not in ("define_scalar", "shape", "size"):
            self.values.update(zip(record.results, self.apply(record)))
        for ref, type in zip(record.results, record.types):
            if ref not in self.values:
                self.values[ref] = torch.full(
                    (), self.shapes.value(ref), dtype=type.dtype, device=self.device
                )

    def _add(self, record: Record) -> None:
        for ref, type, x in zip(record.results, record.types, self.compute(record)):
            x = convert_tensor(x, type.dtype).expand(self.shapes.of(ref))
            self.values[ref] = _Known.apply(x, self.values[ref]) if ref in self.values else x
        if is_shift(record):
            self.values[record.results[0]] = self.values[record.results[0]].detach()
            return
        first = self.values[record.results[0]]
        operands = [self.values[ref] for ref in refs_in(record.args) if ref in self.values]
        is_lost = any(x.requires_grad for x in operands) and not first.requires_grad
        if is_lost and (first.is_floating_point() or first.is_complex()):
            raise self.program.error(record, f"{record.op} cannot be differentiated")

    def plain(self, operand: Operand) -> Any:
        if isinstance(operand, Const):
            return operand.value
        if self.program.type_of(operand).is_tensor:
            return self.load(operand)
        return self._numbers[operand] if operand in self._numbers else self.shapes.value(operand)

    def raw(self, operand: Operand) -> Tensor:
        type = self.program.type_of(operand)
        if operand in self.values:
            return super().raw(operand)
        return torch.full((), self.plain(operand), dtype=type.dtype, device=self.device)

    def compute(self, record: Record) -> Sequence[Tensor]:
        op, args, out = record.op, record.args, self.context(record)
        if op == "pow" and not self.program.type_of(args[1]).is_tensor and out.dtype.is_floating_point:
            # With a tensor for the exponent, the higher derivatives of x ** 2 would be NaN at 0.
            return [self.load(args[0], dtypes_of(self.program, record).compute) ** self.plain(args[1])]
        if op in _BETTER_DERIVED and out.dtype.is_floating_point:
            return [_BETTER_DERIVED[op](*(self.load(arg, compute_dtype(out.dtype)) for arg in args))]
        if op in _REPLACED:
            return [_REPLACED[op](out, *substitute(args, self.plain)).reshape(out.shape)]
        if op in ("var", "var_mean", "welford"):
            return [x.reshape(out.shape) for x in self._welford(record)]
        if op in LIBRARY:
            results = reference_of(record)(*substitute(args, self.plain))
            return [results] if isinstance(results, Tensor) else results
        return self.apply(record)

    def _welford(self, record: Record) -> Sequence[Tensor]:
        """The squares are taken about a constant, so that their first derivative needs no further sum."""
        source, dims, *options = record.args
        x = self.load(source)
        x = x.to(compute_dtype(x.dtype) if x.is_floating_point() or x.is_complex() else torch.float64)
        count = math.prod(x.shape[dim] for dim in dims)
        mean = x.sum(dims, keepdim=True) / count  # For `mean`, a DTensor gathers shards that are uneven.
        kept = None if record.op == "var" else self.values.get(record.results[record.op == "var_mean"])
        if kept is not None and kept.dtype == mean.dtype:
            mean = _Known.apply(mean, kept.reshape(mean.shape))
        centre = mean.detach()
        squares = _square(x - centre).sum(dims, keepdim=True) - count * _square(mean - centre)
        if record.op == "welford":
            return [mean, squares, torch.full_like(squares, count, dtype=torch.int64)]
        return [squares * (1 / (count - options[0]) if count > options[0] else math.inf), mean]


def _square(x: Tensor) -> Tensor:
    return (x * x.conj()).real if x.is_complex() else x.square()
