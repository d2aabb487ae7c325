"""The shapes of a program's tensors for given inputs, and the checks that need them.

Sizes may be symbolic: int-like objects each of whose comparisons narrows the inputs that a compiled kernel
serves. So this code uses only + - * // %, compares as little as it can, and calls `int` only to word an
error or to evaluate a scalar op that has no symbolic form.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from fusionfe.records.dtypes import Category, category, convert_number
from fusionfe.records.elementwise import ELEMENTWISE
from fusionfe.records.program import Const, Operand, Program, Record, Ref, Size, refs_in
from fusionfe.records.scalars import scalar_value

Extent = Any  # An int, or a symbolic one.
Shape = tuple[Extent, ...]


def _show(shape: Sequence[Extent]) -> list[int]:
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
        raise RuntimeError(f"A maximum of one value of -1, and no other negative, is allowed: {_show(shape)}")
    fixed = math.prod(size for i, size in enumerate(shape) if i not in free)
    if (fixed == 0 or count % fixed != 0) if free else (fixed != count):
        raise RuntimeError(
            f"Total element counts across view operation must match: {int(count)} into {_show(shape)}"
        )
    return tuple(count // fixed if i in free else size for i, size in enumerate(shape))


def _replace(shape: Shape, dim: int, *sizes: Extent) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def _same(what: str, a: Sequence[Extent], b: Sequence[Extent]) -> None:
    if any(x != y for x, y in zip(a, b)):
        raise RuntimeError(f"{what} must match, got {_show(a)} and {_show(b)}")


def _match(sizes: Sequence[tuple[Extent, bool]]) -> Extent:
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

    def values(self, entries: Sequence[Size]) -> Shape:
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
        """A rule gives a list of shapes, or one shape for all results."""
        if record.op == "define_tensor":
            result = tuple(self._input_shape(self._program.input_positions[record.results[0]]))
        elif record.op in ELEMENTWISE:
            result = self._broadcast_together([self._dims(operand) for operand in record.args])
        else:
            result = getattr(self, f"_{record.op}")(*record.args)
        return result if isinstance(result, list) else [result] * len(record.results)

    def _dims(self, x: Operand) -> list[tuple[Extent, bool]]:
        return [(size, dim.broadcast) for size, dim in zip(self.of(x), self._program.type_of(x).dims)]

    @staticmethod
    def _broadcast_together(operands: Sequence[Sequence[tuple[Extent, bool]]]) -> Shape:
        rank = max(map(len, operands))
        return tuple(_match([dims[i] for dims in operands if len(dims) >= -i]) for i in range(-rank, 0))

    def _new_shape(self, entries: Sequence[Size]) -> Shape:
        shape = self.values(entries)
        if any(size < 0 for size in shape):
            raise RuntimeError(f"sizes must not be negative, got {_show(shape)}")
        return shape

    # One rule for each op, named after it, which takes the record's args.

    def _unchanged(self, x: Ref, *_: Any) -> Shape:
        return self.of(x)

    _set = _segment_set = _clone = _cast = _stride_order = _flip = _triu = _unchanged
    _cumsum = _cumprod = _cummax = _cummin = _argsort = _unchanged

    def _copy_to(self, dest: Ref, source: Ref) -> None:
        pairs = zip(reversed(self.of(source)), reversed(self.of(dest)))
        if any(size != room and size != 1 for size, room in pairs):
            raise RuntimeError(f"cannot write sizes {_show(self.of(source))} into {_show(self.of(dest))}")

    def _add_output(self, value: Ref, dest: Ref | None) -> None:
        if dest is not None:
            self._copy_to(dest, value)

    def _broadcast(self, x: Ref, is_new: Sequence[bool]) -> Shape:
        sizes = iter(self.of(x))
        return tuple(1 if new else next(sizes) for new in is_new)

    def _broadcast_in_dim(self, x: Ref, entries: Sequence[Size], places: Sequence[int]) -> Shape:
        dims = dict(zip(places, self._dims(x)))
        shape = []
        for i, target in enumerate(self.values(entries)):
            size, stretches = dims.get(i, (1, True))
            if target < 0 and target == -1:
                target = size
            elif target < 0:
                raise RuntimeError(f"dim {i} cannot be expanded to {int(target)}")
            elif stretches and isinstance(size, int) and size == 1:
                pass  # Whatever the target is.
            elif size != target and not (stretches and size == 1):
                raise RuntimeError(f"dim {i} of size {int(size)} does not broadcast to {int(target)}")
            shape.append(target)
        return tuple(shape)

    def _expand(self, x: Ref, entries: Sequence[Size]) -> Shape:
        return self._broadcast_in_dim(x, entries, range(len(entries) - len(self.of(x)), len(entries)))

    def _reshape(self, x: Ref, entries: Sequence[Size]) -> Shape:
        return resolve_reshape(math.prod(self.of(x)), self.values(entries))

    def _permute(self, x: Ref, order: Sequence[int]) -> Shape:
        return tuple(self.of(x)[dim] for dim in order)

    def _squeeze(self, x: Ref, dims: Sequence[int], squeeze_expanded: bool) -> Shape:
        for i in dims:
            size = self.of(x)[i]
            if size < 1 if squeeze_expanded and self._program.type_of(x).dims[i].expanded else size != 1:
                raise RuntimeError(f"cannot squeeze dim {i}, which has size {int(size)}")
        return self._max(x, dims, False)

    def _slice(self, x: Ref, *bounds: Sequence[Size]) -> Shape:
        return tuple(slice_range(*entries)[1] for entries in zip(self.of(x), *map(self.values, bounds)))

    _strided_slice = _slice

    def _select(self, x: Ref, index: Size, dim: int) -> Shape:
        position, size = self.value(index), self.of(x)[dim]
        if position < 0 or position >= size:
            raise RuntimeError(f"index {int(position)} is out of range for a dim of size {int(size)}")
        return _replace(self.of(x), dim)

    def _pad(self, x: Ref, entries: Sequence[Size], value: Operand) -> Shape:
        shape, widths = list(self.of(x)), self.values(entries)
        for i, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
            shape[-i] = shape[-i] + before + after
            if shape[-i] < 0:
                raise RuntimeError(f"pad widths {_show(widths)} crop more than the sizes {_show(self.of(x))}")
        return tuple(shape)

    def _cat(self, tensors: Sequence[Ref], dim: int) -> Shape:
        first = self.of(tensors[0])
        for x in tensors[1:]:
            _same(f"sizes other than of dim {dim}", _replace(first, dim), _replace(self.of(x), dim))
        return _replace(first, dim, sum(self.of(x)[dim] for x in tensors))

    def _looked_up(self, x: Ref, dim: int, shape: Shape) -> Shape:
        if self.of(x)[dim] == 0 and all(size != 0 for size in shape):
            raise RuntimeError(f"every index is out of range for dim {dim}, which is empty")
        return shape

    def _index_select(self, x: Ref, index: Ref, dim: int) -> Shape:
        return self._looked_up(x, dim, _replace(self.of(x), dim, *(self.of(index) or (1,))))

    def _check_within(self, index: Ref, x: Ref, dim: int | None) -> None:
        if any(i != dim and size > room for i, (size, room) in enumerate(zip(self.of(index), self.of(x)))):
            raise RuntimeError(f"an index of sizes {_show(self.of(index))} exceeds {_show(self.of(x))}")

    def _gather(self, x: Ref, index: Ref, dim: int) -> Shape:
        self._check_within(index, x, dim)
        return self._looked_up(x, dim, self.of(index))

    def _take_along_axis(self, x: Ref, index: Ref, dim: int) -> Shape:
        pairs = enumerate(zip(self._dims(x), self._dims(index)))
        return self._looked_up(x, dim, tuple(pair[1][0] if i == dim else _match(pair) for i, pair in pairs))

    def _embedding_fwd(self, index: Ref, weight: Ref) -> Shape:
        return self._looked_up(weight, 0, self.of(index) + self.of(weight)[1:])

    def _max(self, x: Ref, dims: Sequence[int], keepdim: bool = False, *_: Any) -> Shape:
        return tuple(
            1 if i in dims else size for i, size in enumerate(self.of(x)) if keepdim or i not in dims
        )

    _min = _sum = _prod = _welford = _max

    def _argmax(self, x: Ref, dims: Sequence[int], keepdim: bool) -> Shape:
        if any(self.of(x)[dim] == 0 for dim in dims):
            raise RuntimeError(f"there is no element to choose in dims {list(dims)} of {_show(self.of(x))}")
        return self._max(x, dims, keepdim)

    _argmin = _argmax

    def _var(self, x: Ref, dims: Sequence[int], correction: int, keepdim: bool) -> Shape:
        return self._max(x, dims, keepdim)

    _var_mean = _var

    def _full(self, entries: Sequence[Size], *_: Any) -> Shape:
        return self._new_shape(entries)

    def _iota(self, length: Size, *_: Any) -> Shape:
        return self._new_shape([length])

    def _uniform(self, a: Operand, b: Operand, entries: Sequence[Size], *_: Any) -> Shape:
        return self._new_shape(entries)

    _normal = _uniform

    def _topk(self, x: Ref, k: Size, dim: int, *_: Any) -> Shape:
        count, size = self.value(k), self.of(x)[dim]
        if count < 0 or count > size:
            raise RuntimeError(f"k must be between 0 and the size {int(size)}, got {int(count)}")
        return _replace(self.of(x), dim, count)

    def _scatter(self, x: Ref, index: Ref, source: Ref, dim: int) -> Shape:
        self._check_within(index, x, dim)
        self._check_within(index, source, None)
        return self.of(x)

    def _index_put_accumulate(self, x: Ref, index: Ref, value: Ref) -> Shape:
        _same("the sizes of value and of the rows", self.of(value), self.of(index) + self.of(x)[1:])
        return self.of(x)

    def _matmul(self, left: Ref, right: Ref) -> Shape:
        a, b = self.of(left), self.of(right)
        _same("the contracted sizes", a[-1:], b[-2:][:1])
        batch = self._broadcast_together([self._dims(left)[:-2], self._dims(right)[:-2]])
        return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())

    def _linear(self, x: Ref, weight: Ref, bias: Ref | None) -> Shape:
        _same("the contracted sizes", self.of(x)[-1:], self.of(weight)[1:])
        if bias is not None and self.of(bias)[0] != 1:
            _same("the sizes of the bias and of the weight's rows", self.of(bias), self.of(weight)[:1])
        return self.of(x)[:-1] + self.of(weight)[:1]

    def _grouped_mm(self, left: Ref, right: Ref, offsets: Ref) -> Shape:
        a, b = self.of(left), self.of(right)
        _same("the contracted sizes", a[-1:], b[-2:-1])
        _same("the numbers of groups", a[:-2] + b[:-2], self.of(offsets))
        return (self.of(offsets) if len(a) == len(b) else ()) + (a[-2], b[-1])

    def _sdpfa_fwd(self, query: Ref, key: Ref, value: Ref, *_: Any) -> list[Shape]:
        q, k, v = self.of(query), self.of(key), self.of(value)
        _same("the batch and head sizes of query and key", q[:-2] + q[-1:], k[:-2] + k[-1:])
        _same("the leading sizes of key and value", k[:-1], v[:-1])
        return [q[:-1] + v[-1:], q[:-1], (2,), ()]

    def _sdpfa_bwd(self, grad: Ref, query: Ref, key: Ref, value: Ref, output: Ref, *_: Any) -> list[Shape]:
        expected = self._sdpfa_fwd(query, key, value)[0]
        for x in (grad, output):
            _same("the sizes of the output, its gradient and the forward result", self.of(x), expected)
        return [self.of(query), self.of(key), self.of(value)]

    def _aten(self, op: Any, args: Any, kwargs: Any, results: Sequence[Any]) -> list[Shape]:
        return [self._new_shape(entry[1]) for entry in results if entry]
