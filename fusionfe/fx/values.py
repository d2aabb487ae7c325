"""What lowering rules compute with: tensor handles that know their traced shape and their dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.definition import FusionDefinition
from fusionfe.fx.traced import SYMBOLIC, Number, Size, plain, same, same_shape, shape_of, widened
from fusionfe.records.dtypes import DATA_TYPES, complex_dtype, real_dtype
from fusionfe.records.elementwise import COMPLEX, ELEMENTWISE, LOGICAL, REAL, TEST

# Size arithmetic is recorded, so that the compiler knows how sizes relate. The keys are SymPy's classes.
_SIZE_ARITHMETIC = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "remainder",
    "PythonMod": "remainder",
    "Max": "maximum",
    "Min": "minimum",
}


class Recorder:
    """An open definition. `sources` has for each input the node or SymPy expression that supplies it."""

    def __init__(self, definition: FusionDefinition) -> None:
        self.definition = definition
        self.ops: Any = definition.ops
        self.sources: list[Any] = []
        self._sizes: dict[Any, tuple[Any, int]] = {}
        self._scalars: dict[Any, Any] = {}

    def count(self) -> int:
        """Of the records so far."""
        return len(self.definition._recorder.records)

    def tensor_input(self, source: Any, like: torch.Tensor) -> Value:
        shape = shape_of(like)
        declared = [size if isinstance(size, int) else -1 for size in shape]
        handle = self.definition.define_tensor(shape=declared, dtype=DATA_TYPES[like.dtype])
        self.sources.append(source)
        for dim, size in enumerate(shape):
            if not isinstance(size, int):
                self._sizes.setdefault(torch_private.expression(size), (handle, dim))
        return Value(self, handle, shape, like.dtype)

    def is_input(self, x: Value) -> bool:
        """Or a view of one."""
        return self.definition.fusion.recorder.producer(x.base.handle).op == "define_tensor"

    def scalar_input(self, source: Any, dtype: torch.dtype) -> Any:
        self.sources.append(source)
        kind = torch.float64 if dtype.is_floating_point else dtype if dtype == torch.bool else torch.int64
        return self.definition.define_scalar(DATA_TYPES[torch.complex128 if dtype.is_complex else kind])

    def scalar(self, number: Any) -> Any:
        """A handle for a symbolic number. Anything else comes back as it is."""
        if isinstance(number, torch.SymInt):
            return self._integer(torch_private.expression(number))
        if isinstance(number, SYMBOLIC):
            expression = torch_private.expression(number)
            if expression not in self._scalars:
                dtype = torch.bool if isinstance(number, torch.SymBool) else torch.float64
                self._scalars[expression] = self.scalar_input(expression, dtype)
            return self._scalars[expression]
        return number

    def scalars(self, numbers: Iterable[Any]) -> list[Any]:
        return [self.scalar(number) for number in numbers]

    def _integer(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._scalars:
            op, parts = _SIZE_ARITHMETIC.get(type(expression).__name__), expression.args
            if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
                op, parts = "mul", [expression.base] * int(expression.exp)
            if op and all(part.is_integer for part in parts):
                handle = functools.reduce(getattr(self.ops, op), map(self._integer, parts))
            elif expression in self._sizes:
                handle = self.ops.size(*self._sizes[expression])
            else:
                handle = self.scalar_input(expression, torch.int64)
            self._scalars[expression] = handle
        return self._scalars[expression]

    def full(self, shape: Sequence[Size], fill: Any, dtype: torch.dtype) -> Value:
        handle = self.ops.full(self.scalars(shape), self.scalar(fill), DATA_TYPES[dtype])
        return Value(self, handle, shape, dtype)

    def iota(self, length: Size, dtype: torch.dtype = torch.int64) -> Value:
        return Value(self, self.ops.iota(self.scalar(length), dtype=DATA_TYPES[dtype]), [length], dtype)

    def map(self, op: str, *operands: Operand) -> Value:
        """An element-wise op, in the widest of the operands' dtypes and in no fewer than 32 bits of float."""
        dtype = widened(_common_dtype(operands))
        handle = getattr(self.ops, op)(*self._handles(operands, dtype))
        changed = {
            TEST: torch.bool,
            LOGICAL: torch.bool,
            REAL: real_dtype(dtype),
            COMPLEX: complex_dtype(dtype),
        }
        return Value(self, handle, _common_shape(operands), changed.get(ELEMENTWISE[op].rule, dtype))

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        dtype = _common_dtype((a, b))
        handle = self.ops.where(condition.handle, *self._handles((a, b), dtype))
        return Value(self, handle, _common_shape((condition, a, b)), dtype)

    def _handles(self, operands: Sequence[Operand], dtype: torch.dtype) -> list[Any]:
        return [x.to(dtype).handle if isinstance(x, Value) else self.scalar(x) for x in operands]


def _common_dtype(operands: Sequence[Operand]) -> torch.dtype:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in operands if isinstance(x, Value)])
    if dtype.is_complex:
        return dtype
    if not dtype.is_floating_point and any(isinstance(x, (float, torch.SymFloat)) for x in operands):
        return torch.float32
    if dtype == torch.bool and any(type(x) in (int, torch.SymInt) for x in operands):
        return torch.int64
    return dtype


def _common_shape(operands: Sequence[Operand]) -> list[Size]:
    shapes = [x.shape for x in operands if isinstance(x, Value)]
    shape: list[Size] = [1] * max(map(len, shapes))
    for other in shapes:
        for dim, size in enumerate(other, len(shape) - len(other)):
            if not same(size, 1):
                shape[dim] = size
    return shape


def _operator(op: str, reflected: bool = False) -> Any:
    def method(self: Value, other: Operand) -> Value:
        return self.recorder.map(op, other, self) if reflected else self.recorder.map(op, self, other)

    return method


class Value:
    """A tensor of the definition.

    `traced` is the fake tensor of the node that it stands for, if any. Where that has 16 bits, `dtype` may
    be float32: the value has not been rounded yet. `base` is the value whose storage it shares.
    """

    def __init__(
        self,
        recorder: Recorder,
        handle: Any,
        shape: Iterable[Size],
        dtype: torch.dtype,
        base: Value | None = None,
    ) -> None:
        self.recorder = recorder
        self.handle = handle
        self.shape: tuple[Size, ...] = tuple(map(plain, shape))
        self.ndim = len(self.shape)
        self.dtype = dtype
        self.base = base or self
        self.traced: Any = None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("remainder")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    eq, ne = _operator("eq"), _operator("ne")

    def map(self, op: str, *others: Operand) -> Value:
        return self.recorder.map(op, self, *others)

    def where(self, a: Operand, b: Operand) -> Value:
        """`a` where this is true, else `b`. One of the two must be a tensor."""
        return self.recorder.where(self, a, b)

    def copied(self, op: str, shape: Iterable[Size], *args: Any) -> Value:
        """The result of an op that moves this tensor's elements to new storage."""
        return Value(self.recorder, getattr(self.recorder.ops, op)(self.handle, *args), shape, self.dtype)

    def viewed(self, op: str, shape: Iterable[Size], *args: Any) -> Value:
        handle = getattr(self.recorder.ops, op)(self.handle, *args)
        return Value(self.recorder, handle, shape, self.dtype, self.base)

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if self.dtype.is_complex and not dtype.is_complex and dtype != torch.bool:
            return self.map("real").to(dtype)  # Tracing has given the warning.
        return Value(self.recorder, self.recorder.ops.cast(self.handle, DATA_TYPES[dtype]), self.shape, dtype)

    def bitcast(self, dtype: torch.dtype, shape: Iterable[Size]) -> Value:
        handle = self.recorder.ops.bitcast(self.handle, DATA_TYPES[dtype])
        return Value(self.recorder, handle, shape, dtype, self.base)

    def conj(self) -> Value:
        return self.map("real").map("complex", self.map("imag").map("neg")) if self.dtype.is_complex else self

    def wide(self) -> Value:
        return self.to(widened(self.dtype))

    def rounded(self) -> Value:
        """The value that eager has, for ops whose result jumps when an operand's last bits change."""
        return self.to(self.traced.dtype)

    def reshape(self, shape: Sequence[Size]) -> Value:
        if same_shape(shape, self.shape):
            return self
        return self.viewed("reshape", shape, self.recorder.scalars(shape))

    def permute(self, dims: Sequence[int]) -> Value:
        if list(dims) == list(range(self.ndim)):
            return self
        return self.viewed("permute", [self.shape[dim] for dim in dims], list(dims))

    def broadcast(self, shape: Sequence[Size], dims: Iterable[int]) -> Value:
        """This tensor's dims become `dims` of a tensor of the given shape."""
        if same_shape(shape, self.shape):
            return self
        return self.viewed("broadcast_in_dim", shape, self.recorder.scalars(shape), list(dims))

    def expand(self, shape: Sequence[Size]) -> Value:
        return self.broadcast(shape, range(len(shape) - self.ndim, len(shape)))

    def along(self, dim: int, ndim: int) -> Value:
        """A vector as dim `dim` of a tensor whose other dims have size 1."""
        return self.broadcast(replaced([1] * ndim, dim, self.shape[0]), [dim])

    def unsqueeze(self, dim: int) -> Value:
        shape = [*self.shape[:dim], 1, *self.shape[dim:]]
        return self.broadcast(shape, [d for d in range(len(shape)) if d != dim])

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
        """`length` elements along `dim`, from `start` on and `step` apart."""
        if same(start, 0) and same(step, 1) and same(length, self.shape[dim]):
            return self
        if same(length, 0):
            start, step = 0, 1
        scalars = self.recorder.scalars
        starts = scalars(replaced([0] * self.ndim, dim, start))
        ends = scalars(replaced(self.shape, dim, start + (length - 1) * step + 1))
        steps = scalars(replaced([1] * self.ndim, dim, step))
        return self.viewed("strided_slice", replaced(self.shape, dim, length), starts, ends, steps)

    def pad(self, widths: Mapping[int, tuple[Size, Size]], fill: Number = 0) -> Value:
        """`widths` gives, for some dims, what to add before and after. A negative width crops."""
        pairs = [widths.get(dim, (0, 0)) for dim in range(self.ndim)]
        flat = [width for pair in reversed(pairs) for width in pair]
        if all(same(width, 0) for width in flat):
            return self
        shape = [size + before + after for size, (before, after) in zip(self.shape, pairs)]
        recorder = self.recorder
        if self.dtype.is_complex:
            value = recorder.ops.cast(recorder.scalar(fill), DATA_TYPES[self.dtype])
        else:
            value = recorder.scalar(_as_kind(fill, self.dtype))
        return self.copied("pad", shape, recorder.scalars(flat), value)

    def take(self, dim: int, index: Value) -> Value:
        """The index's dims replace `dim`."""
        flat = index.to(torch.int64).reshape([math.prod(index.shape)])
        taken = self.copied("index_select", replaced(self.shape, dim, flat.shape[0]), flat.handle, dim)
        return taken.reshape([*self.shape[:dim], *index.shape, *self.shape[dim + 1 :]])

    def count(self, dims: Sequence[int]) -> Size:
        return plain(math.prod(self.shape[dim] for dim in dims))

    def reduced_shape(self, dims: Sequence[int], keepdim: bool) -> list[Size]:
        return [
            1 if dim in dims else size for dim, size in enumerate(self.shape) if keepdim or dim not in dims
        ]

    def reduce(self, op: str, dims: Sequence[int], keepdim: bool = True) -> Value:
        if not dims:
            return self
        return self.wide().copied(op, self.reduced_shape(dims, keepdim), list(dims), keepdim)

    def sum(self, dims: Sequence[int], keepdim: bool = True) -> Value:
        return self.reduce("sum", dims, keepdim)

    def var_mean(self, dims: Sequence[int], keepdim: bool = True, correction: int = 0) -> tuple[Value, Value]:
        x, shape = self.wide(), self.reduced_shape(dims, keepdim)
        var, mean = self.recorder.ops.var_mean(x.handle, list(dims), correction, keepdim)
        return Value(self.recorder, var, shape, x.dtype), Value(self.recorder, mean, shape, x.dtype)


Operand = Value | Number


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    result = list(items)
    result[position] = item
    return result


def _as_kind(number: Any, dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return number != 0
    return torch.sym_float(number) if dtype.is_floating_point else torch.sym_int(number + 0)
