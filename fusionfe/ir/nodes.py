"""Builds core nodes, and folds what can be folded without changing any value."""

import functools
import itertools
from collections.abc import Sequence

import torch

from fusionfe.ir.expr import Expr, Literal, Op, Position, literal
from fusionfe.ir.graph import Formula, Map, Node, Part, Reduce, Reindex
from fusionfe.ir.index import ZERO, Index, at, dimensions, flatten, offset, open_conditions, unflatten
from fusionfe.ir.layout import Layout
from fusionfe.ir.sizes import Shape, Size, product, same_shape
from fusionfe.records.dtypes import Number, compute_dtype
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

_MOST_JOINED = 16  # Longer cats become cats of cats, so that no kernel tests hundreds of conditions.
_MOST_UNROLLED = 3  # From four elements on, a reduction can load them as a pack.


@functools.lru_cache(maxsize=1024)
def own_index(shape: Shape) -> tuple[Index, ...]:
    return tuple(at(axis) for axis in dimensions(shape))


def constant(value: Number, dtype: torch.dtype) -> Node:
    return Formula(dtype, (), literal(value, dtype))


def size_value(size: Size, dtype: torch.dtype = torch.int64) -> Node:
    if isinstance(size, int):
        return constant(size, dtype)
    return cast(Formula(torch.int64, (), Position(torch.int64, ZERO + size)), dtype)


def position(shape: Shape, index: Index) -> Node:
    return Formula(torch.int64, shape, Position(torch.int64, index))


def known_value(node: Node) -> Number | None:
    return node.value.value if isinstance(node, Formula) and isinstance(node.value, Literal) else None


def apply(name: str, *inputs: Node, dtype: torch.dtype | None = None) -> Node:
    """An element-wise op on inputs of one shape, or of none. By default it has its last input's dtype."""
    dtype = dtype or inputs[-1].dtype
    if (
        name == "pow"
        and dtype.is_floating_point
        and (power := _small_power(inputs[0], known_value(inputs[1])))
    ):
        return power
    return Map(dtype, max((node.shape for node in inputs), key=len), name, inputs)


def _small_power(x: Node, exponent: Number | None) -> Node | None:
    """The exponents for which torch does not call pow either."""
    match exponent:
        case 1:
            return x
        case 2 | 3:
            return apply("mul", x if exponent == 2 else apply("mul", x, x), x)
        case -2:
            return apply("reciprocal", apply("mul", x, x))
        case 0.5 | -0.5 | -1:
            return apply({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent.real], x)
    return None


def cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype == dtype:
        return node
    value = known_value(node)
    if value is not None and (dtype.is_floating_point or dtype.is_complex or isinstance(value, int)):
        return Formula(dtype, node.shape, literal(value, dtype))
    widened = (
        isinstance(node, Map) and node.name == "cast" and compute_dtype(node.inputs[0].dtype) == node.dtype
    )
    if widened and node.operands[0].dtype == dtype:
        return node.operands[0]
    return Map(dtype, node.shape, "cast", (node,))


def widened(node: Node) -> Node:
    return cast(node, compute_dtype(node.dtype))


def reindex(
    source: Node,
    shape: Shape,
    index: Sequence[Index],
    mask: Sequence[Index] = (),
    otherwise: Node | None = None,
) -> Node:
    """`index` and `mask` are in the axes `dimensions(shape)`."""
    if product(shape) == 0:
        return Formula(source.dtype, shape, literal(0, source.dtype))
    conditions = None if product(source.shape) == 0 else open_conditions(mask)
    if conditions is None:
        assert otherwise is not None
        return broadcast(otherwise, shape)
    if not conditions and source.shape == shape and tuple(index) == own_index(shape):
        return source
    return Reindex(source.dtype, shape, source, tuple(index), conditions, otherwise if conditions else None)


def broadcast(node: Node, shape: Shape) -> Node:
    """Dims line up on the right. Those of size 1 stretch."""
    if same_shape(node.shape, shape) and product(shape) != 0:
        return node
    index = own_index(shape)[len(shape) - len(node.shape) :]
    return reindex(node, shape, [ZERO if size == 1 else i for size, i in zip(node.shape, index)])


def viewed(node: Node, place: Layout, view: Layout) -> Node:
    """What `view` shows of memory in which `node` lies, without gaps, at `place`."""
    if place.matches(view):
        return node
    index = [ZERO] * len(place.shape)
    dims = place.moving_dims()
    flat = offset(own_index(view.shape), view.strides, view.offset - place.offset)
    if view.numel != 0:
        for dim, digit in zip(dims, unflatten(flat, [place.shape[dim] for dim in dims])):
            index[dim] = digit
    return reindex(node, view.shape, index)


def overwritten(node: Node, place: Layout, view: Layout, source: Node) -> Node:
    """`node`, which lies at `place`, after `source` has been written through `view`."""
    if view.numel == 0:
        return node
    rest = offset(own_index(place.shape), place.strides, -view.offset)
    index = [ZERO] * len(view.shape)
    mask = [rest]
    for dim in view.moving_dims():
        index[dim], rest = rest // view.strides[dim], rest % view.strides[dim]
        mask.append(index[dim] * -1 + (view.shape[dim] - 1))
    return reindex(source, place.shape, index, () if view.numel == place.numel else (*mask, rest * -1), node)


def padded(node: Node, shape: Shape, starts: Sequence[Size], otherwise: Node | None) -> Node:
    """`node` placed at `starts` in a tensor of `shape`."""
    index = [i - start for i, start in zip(own_index(shape), starts)]
    mask = [edge for i, size in zip(index, node.shape) for edge in (i, i * -1 + (size - 1))]
    return reindex(node, shape, index, mask, otherwise)


def joined(pieces: Sequence[Node], dim: int) -> Node:
    """The pieces one after the other along `dim`."""
    if len({piece.dtype for piece in pieces}) > 1:
        pieces = [widened(piece) for piece in pieces]
    pieces = [piece for piece in pieces if piece.shape[dim] != 0] or pieces[:1]
    if len(pieces) > _MOST_JOINED:
        return joined(
            [joined(pieces[i : i + _MOST_JOINED], dim) for i in range(0, len(pieces), _MOST_JOINED)], dim
        )
    start: Size = sum(piece.shape[dim] for piece in pieces)
    shape = (*pieces[0].shape[:dim], start, *pieces[0].shape[dim + 1 :])
    result = None
    for piece in reversed(pieces):
        start = start - piece.shape[dim]
        result = padded(piece, shape, [start if d == dim else 0 for d in range(len(shape))], result)
    assert result is not None
    return result


def drawn(name: str, dtype: torch.dtype, shape: Shape, seed: Expr, counter: Expr) -> Node:
    """Standard uniform or normal values, each a function of its row-major index."""
    flat = ZERO if product(shape) == 0 else flatten(own_index(shape), shape)
    return Formula(dtype, shape, Op(dtype, name, (seed, counter, Position(torch.int64, flat))))


def _unrolled(combine: str, node: Node, dims: tuple[int, ...], shape: Shape) -> Node:
    """A reduction as element-wise ops, which fuse with anything."""
    terms = [constant(0, node.dtype)] if combine == "add" else []  # A sum of -0.0 is 0.0.
    for point in itertools.product(*(range(int(node.shape[dim])) for dim in dims)):
        fixed, kept = dict(zip(dims, point)), iter(own_index(shape))
        index = [ZERO + fixed[dim] if dim in fixed else next(kept) for dim in range(len(node.shape))]
        terms.append(reindex(node, shape, index))
    return functools.reduce(functools.partial(apply, combine), terms)


def reduced(kind: str, node: Node, dims: tuple[int, ...], name: str = "value") -> Node:
    """The field `name` of a reduction, without `dims`."""
    shape = tuple(size for dim, size in enumerate(node.shape) if dim not in dims)
    facts, count = REDUCTION_KINDS[kind], product(node.shape[dim] for dim in dims)
    dtype = torch.int64 if name == "index" else node.dtype
    if count == 0 or product(shape) == 0 or (count == 1 and name == "index"):
        return Formula(dtype, shape, literal(facts.identity(dtype) if name == facts.fields[0] else 0, dtype))
    if count == 1:
        kept = iter(own_index(shape))
        element = reindex(
            node, shape, [ZERO if dim in dims else next(kept) for dim in range(len(node.shape))]
        )
        return apply("sub", element, element) if name == "squares" else element
    if isinstance(count, int) and count <= _MOST_UNROLLED and facts.combine and dtype.is_floating_point:
        return _unrolled(facts.combine, node, dims, shape)
    inputs: tuple[Node, ...] = (node,)
    if name == "index":
        index = own_index(node.shape)
        inputs += (position(node.shape, flatten([index[d] for d in dims], [node.shape[d] for d in dims])),)
    return Part(dtype, shape, Reduce(node.dtype, shape, kind, inputs, dims), name)
