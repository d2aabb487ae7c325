"""The shapes of a program's tensors for given inputs, and the checks that need them.

Sizes may be symbolic: int-like objects each of whose comparisons narrows the inputs that a compiled kernel
serves. So this code and the ops' shape rules use only + - * // %, compare as little as they can, and call
`int` only to word an error or to evaluate a scalar op that has no symbolic form.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from fusionfe.records.dtypes import Category, category, convert_number
from fusionfe.records.program import Const, Operand, Program, Record, Ref, SizeEntry, Type, refs_in
from fusionfe.records.scalars import scalar_value
from fusionfe.records.table import OPS

Extent = Any  # An int, or a symbolic one.
Shape = tuple[Extent, ...]


def show(shape: Sequence[Extent]) -> list[int]:
    return [int(size) for size in shape]


def slice_range(size: Extent, start: Extent, end: Extent, step: Extent = 1) -> tuple[Extent, Extent]:
    """The first index and the length of Python's `[start:end:step]` on `size` elements."""
    if step < 1:
        raise RuntimeError(f"the step of a slice must be positive, got {int(step)}")
    start = max(start + size, 0) if start < 0 else min(start, size)
    end = max(end + size, 0) if end < 0 else min(size, end)
    return start, (max(end - start, 0) + step - 1) // step


def resolve_reshape(count: Extent, shape: Sequence[Extent]) -> Shape:
    """`shape` with its -1 worked out, so that it holds `count` elements."""
    free = [i for i, size in enumerate(shape) if size < 0]
    if len(free) > 1 or any(shape[i] != -1 for i in free):
        raise RuntimeError(f"A maximum of one value of -1, and no other negative, is allowed: {show(shape)}")
    fixed = math.prod(size for i, size in enumerate(shape) if i not in free)
    if (fixed == 0 or count % fixed != 0) if free else (fixed != count):
        raise RuntimeError(
            f"Total element counts across view operation must match: {int(count)} into {show(shape)}"
        )
    return tuple(count // fixed if i in free else size for i, size in enumerate(shape))


def replace_dim(shape: Shape, dim: int, *sizes: Extent) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def check_same(what: str, a: Sequence[Extent], b: Sequence[Extent]) -> None:
    if any(x != y for x, y in zip(a, b)):
        raise RuntimeError(f"{what} must match, got {show(a)} and {show(b)}")


def match_sizes(sizes: Sequence[tuple[Extent, bool]]) -> Extent:
    """The size of lined-up dims, each given with whether it may stretch."""
    result, stretches = sizes[0]
    for size, may_stretch in sizes[1:]:
        if may_stretch and isinstance(size, int) and size == 1:
            continue
        if stretches and isinstance(result, int) and result == 1:
            result, stretches = size, may_stretch
        elif size == result:
            result, stretches = size if isinstance(size, int) else result, stretches and may_stretch
        elif stretches and result == 1:
            result, stretches = size, may_stretch
        elif not (may_stretch and size == 1):
            hint = "; only a dim that is declared as 1 broadcasts" if size == 1 or result == 1 else ""
            raise RuntimeError(f"sizes {int(result)} and {int(size)} do not match{hint}")
    return result


class Shapes:
    """Walks a program once and raises the first error that the inputs' sizes lead to.

    The callbacks take an input's position. `input_value` is called only for scalars that a size depends on,
    which may, through a cast or a comparison, be of any category.
    """

    def __init__(
        self,
        program: Program,
        input_shape: Callable[[int], Sequence[Extent]],
        input_value: Callable[[int], Any],
    ) -> None:
        self._program = program
        self._input_shape = input_shape
        self._input_value = input_value
        self._shapes: dict[Ref, Shape] = {}
        self._values: dict[Ref, Any] = {}
        for record in program.records:
            if record.types and not record.types[0].is_tensor:
                continue
            try:
                shapes = self._apply_rule(record)
            except RuntimeError as error:
                raise program.error(record, str(error)) from None
            self._shapes.update(zip(record.results, shapes))

    def of(self, operand: Operand) -> Shape:
        """The shape of a tensor; () for a scalar."""
        return self._shapes.get(operand, ()) if isinstance(operand, Ref) else ()

    def value(self, operand: Operand | int) -> Any:
        """The value of a scalar, or of an entry of a shape."""
        if not isinstance(operand, Ref):
            return operand.value if isinstance(operand, Const) else operand
        pending = [operand]
        while pending:
            scalar = pending[-1]
            if scalar not in self._values:
                record = self._program.producer(scalar)
                missing = [r for r in refs_in(record.args) if r not in self._values and r not in self._shapes]
                if missing:
                    pending += missing
                    continue
                self._values[scalar] = self._evaluate(record, scalar)
            pending.pop()
        return self._values[operand]

    def values(self, entries: Sequence[SizeEntry]) -> Shape:
        return tuple(map(self.value, entries))

    def _evaluate(self, record: Record, scalar: Ref) -> Any:
        op, dtype = record.op, record.types[0].dtype
        if op == "shape":
            return self.of(record.args[0])[record.results.index(scalar)]
        if op == "size":
            return self.of(record.args[0])[record.args[1]]
        if op == "define_scalar":
            value = self._input_value(self._program.input_positions[scalar])
            if category(dtype) is not Category.INTEGER:
                return convert_number(value, dtype)
            return int(value) if isinstance(value, Integral) else value  # numpy's own would wrap early.
        return scalar_value(record, self.value, self._program.type_of)

    def _apply_rule(self, record: Record) -> Sequence[Shape]:
        if record.op == "define_tensor":
            return [tuple(self._input_shape(self._program.input_positions[record.results[0]]))]
        rule = OPS[record.op].shape
        assert rule is not None, f"{record.op} gives a tensor, so it needs a shape rule"
        result = rule(self, *record.args)
        return result if isinstance(result, list) else [result] * len(record.results)

    # For the ops' rules

    def type_of(self, x: Operand) -> Type:
        return self._program.type_of(x)

    def dims(self, x: Operand) -> list[tuple[Extent, bool]]:
        """Each size, and whether it may stretch."""
        return [(size, dim.broadcast) for size, dim in zip(self.of(x), self.type_of(x).dims)]

    @staticmethod
    def broadcast(operands: Sequence[Sequence[tuple[Extent, bool]]]) -> Shape:
        """The shape to which these `dims` stretch together."""
        rank = max(map(len, operands))
        return tuple(match_sizes([dims[i] for dims in operands if len(dims) >= -i]) for i in range(-rank, 0))

    def new(self, entries: Sequence[SizeEntry]) -> Shape:
        shape = self.values(entries)
        if any(size < 0 for size in shape):
            raise RuntimeError(f"sizes must not be negative, got {show(shape)}")
        return shape


def like_operand(shapes: Shapes, x: Operand, *_: Any) -> Shape:
    """The rule of an op whose result has the shape of its first operand."""
    return shapes.of(x)
