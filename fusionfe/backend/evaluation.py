"""A definition's outputs in torch's differentiable ops, from which its derivatives are traced."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe.executor.reference import Evaluator
from fusionfe.records.dtypes import compute_dtype, convert_tensor
from fusionfe.records.elementwise import ELEMENTWISE, signature
from fusionfe.records.library import LIBRARY
from fusionfe.records.ops.factories import RANDOM_OPS
from fusionfe.records.program import Const, Operand, Program, Record, Ref, refs_in, substitute
from fusionfe.records.shapes import Shapes

_RESHAPES = (
    *("broadcast", "broadcast_in_dim", "expand", "reshape", "permute", "squeeze"),
    *("slice", "strided_slice", "select"),
)
VIEWS = ("set", "stride_order", *_RESHAPES)
_COPIES = ("set", "stride_order", "segment_set", "clone", "cast")
MOMENTS = ("var", "var_mean", "welford")
# The reference's formulas have these values, but a NaN derivative far from 0, or half of one at a bound.
_BETTER_DERIVED: dict[str, Callable[..., Tensor]] = {"silu": lambda x: x * x.sigmoid(), "clamp": torch.clamp}
_EXTREMES = {"max": torch.amax, "min": torch.amin}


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

    The reference evaluator lends its scalars and views. Its other ops move bits, which has no derivative.
    """

    def __init__(
        self,
        program: Program,
        records: Sequence[Record],
        given: Sequence[Ref],
        inputs: Sequence[Any],
        device: torch.device,
    ) -> None:
        self.program, self.inputs, self.device = program, inputs, device
        self.shapes = Shapes(program, inputs.__getitem__, inputs.__getitem__)
        scalars = Evaluator(Program(()), inputs, device)
        scalars.program, scalars.shapes = program, self.shapes
        for record in program.records:
            if record.types and not record.types[0].is_tensor:
                scalars.values.update(zip(record.results, scalars.compute(record)))
        self._numbers = {ref: x.item() for ref, x in scalars.values.items()}
        self._records = [record for record in records if record.types[0].is_tensor]
        self._given = given

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        own = copy.copy(self)  # Several threads may trace at once.
        own.values = dict(zip(self._given, tensors))
        for record in self._records:
            if record.op != "define_tensor" and record.op not in RANDOM_OPS:
                own._add(record)
        return [own.load(ref) for ref in self.program.outputs]

    def _add(self, record: Record) -> None:
        for ref, type, x in zip(record.results, record.types, self.compute(record)):
            x = convert_tensor(x, type.dtype).expand(self.shapes.of(ref))
            self.values[ref] = _Known.apply(x, self.values[ref]) if ref in self.values else x
        first = self.values[record.results[0]]
        operands = [self.values[ref] for ref in refs_in(record.args) if ref in self.values]
        is_lost = any(x.requires_grad for x in operands) and not first.requires_grad
        if is_lost and (first.is_floating_point() or first.is_complex()):
            raise self.program.error(record, f"{record.op} cannot be differentiated")

    def plain(self, operand: Operand) -> Any:
        if isinstance(operand, Const):
            return operand.value
        return self._numbers[operand] if operand in self._numbers else self.load(operand)

    def raw(self, operand: Operand) -> Tensor:
        type = self.program.type_of(operand)
        if type.is_tensor:
            return super().raw(operand)
        return torch.full((), self.plain(operand), dtype=type.dtype, device=self.device)

    def compute(self, record: Record) -> Sequence[Tensor]:
        op, args, dtype = record.op, record.args, record.types[0].dtype
        shape = self.shapes.of(record.results[0])
        if op in _COPIES:
            return [self.load(args[0])]
        if op in _RESHAPES:
            return [self.view(record)]
        if op == "pow" and not self.program.type_of(args[1]).is_tensor and dtype.is_floating_point:
            # With a tensor for the exponent, the higher derivatives of x ** 2 would be NaN at 0.
            return [self.load(args[0], signature(self.program, record).compute) ** self.plain(args[1])]
        if op in _BETTER_DERIVED and dtype.is_floating_point:
            return [_BETTER_DERIVED[op](*(self.load(arg, compute_dtype(dtype)) for arg in args))]
        if op in ELEMENTWISE:
            return [self.map(record, [self.load(arg) for arg in args])]
        if op in LIBRARY:
            results = LIBRARY[op](*substitute(args, self.plain))
            return [results] if isinstance(results, Tensor) else results
        if op in MOMENTS:
            return [x.reshape(shape) for x in self._moments(record)]
        if op == "sum" and args[1]:
            return [self.load(args[0], dtype).to(compute_dtype(dtype)).sum(args[1]).reshape(shape)]
        if op in _EXTREMES and args[1]:
            return [_EXTREMES[op](self.load(args[0]), args[1]).reshape(shape)]
        if op in ("sum", "prod", "max", "min", "argmax", "argmin"):
            return [x.reshape(shape) for x in self.reduce(record)]
        return [getattr(self, op)(dtype, shape, *args)]

    def _moments(self, record: Record) -> Sequence[Tensor]:
        """The squares are taken about a constant, so that their first derivative needs no further sum."""
        source, dims, *options = record.args
        x = self.load(source)
        x = x.to(compute_dtype(x.dtype) if x.is_floating_point() or x.is_complex() else torch.float64)
        count, mean = math.prod(x.shape[dim] for dim in dims), x.mean(dims, keepdim=True)
        kept = None if record.op == "var" else self.values.get(record.results[record.op == "var_mean"])
        if kept is not None and kept.dtype == mean.dtype:
            mean = _Known.apply(mean, kept.reshape(mean.shape))
        centre = mean.detach()
        squares = _square(x - centre).sum(dims, keepdim=True) - count * _square(mean - centre)
        if record.op == "welford":
            return [mean, squares, torch.full_like(squares, count, dtype=torch.int64)]
        return [squares * (1 / (count - options[0]) if count > options[0] else math.inf), mean]

    def flip(self, dtype: torch.dtype, shape: Sequence[int], source: Ref, dims: Any) -> Tensor:
        return self.load(source).flip(dims)

    def pad(
        self, dtype: torch.dtype, shape: Sequence[int], source: Ref, widths: Any, value: Operand
    ) -> Tensor:
        return torch.nn.functional.pad(self.load(source), self.shapes.values(widths), value=self.plain(value))

    def cat(self, dtype: torch.dtype, shape: Sequence[int], sources: Sequence[Ref], dim: int) -> Tensor:
        return torch.cat([self.load(source) for source in sources], dim)

    def triu(self, dtype: torch.dtype, shape: Sequence[int], source: Ref, diagonal: Any) -> Tensor:
        return self.load(source).triu(diagonal if isinstance(diagonal, int) else self.plain(diagonal))

    def look_up(self, x: Tensor, index: Tensor, dim: int) -> Tensor:
        return x.gather(dim, index)

    def index_select(
        self, dtype: torch.dtype, shape: Sequence[int], source: Ref, index: Ref, dim: int
    ) -> Tensor:
        return self.load(source).index_select(dim, self.load(index, torch.int64).flatten()).reshape(shape)


def _square(x: Tensor) -> Tensor:
    return (x * x.conj()).real if x.is_complex() else x.square()
