"""How each op that computes its result becomes nodes of the core graph. Views are in `views.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from fusionfe.ir import bits, nodes
from fusionfe.ir.dag import post_order
from fusionfe.ir.expr import Expr, GeneratorState, Op, literal
from fusionfe.ir.graph import Formula, Map, Node, Read
from fusionfe.ir.index import ZERO, Index, Loaded, at
from fusionfe.ir.nodes import apply, cast, constant, own_index, widened
from fusionfe.ir.propagation import as_index
from fusionfe.ir.sizes import Shape, product
from fusionfe.options import CompilerOptions
from fusionfe.records.dtypes import FP4, compute_dtype, real_dtype
from fusionfe.records.elementwise import ELEMENTWISE, dtypes_of
from fusionfe.records.program import Const, Operand, Program, Record, Ref, SizeEntry
from fusionfe.records.reduction_kinds import REDUCTION_KINDS, WELFORD
from fusionfe.records.shapes import Shapes
from fusionfe.records.table import OPS


class Scope(Protocol):
    """The lowering of a program, as far as it has come."""

    program: Program
    shapes: Shapes
    options: CompilerOptions
    draws: int  # the random ops so far that take their seed from torch's generator

    def node(self, operand: Operand, shape: Shape | None = None) -> Node: ...

    def in_memory(self, operand: Ref, order: Sequence[int] | None = None) -> Read:
        """The operand, stored if it is not yet. Given an order of its dims, it is a dense copy in that."""

    def is_expanded(self, operand: Operand, dim: int) -> bool:
        """Whether the operand is known to be the same all along a dim."""

    def call(
        self, function: Callable[..., Any], operands: Sequence[Node], like: Sequence[Node]
    ) -> list[Node]:
        """The results of a function of this package that calls ATen. They are row-major, and `like` those."""


@dataclass(frozen=True)
class Site:
    """A record that is being lowered. In `shape`, dims along which the result only repeats have size 1."""

    record: Record
    shape: Shape
    scope: Scope

    @property
    def dtype(self) -> torch.dtype:
        return self.record.types[0].dtype

    def node(self, operand: Operand) -> Node:
        return self.scope.node(operand)

    def stretched(self, operand: Operand) -> Node:
        """The operand in the result's shape, unless it has no dims."""
        return self.scope.node(operand, self.shape)

    def wide(self, operand: Operand) -> Node:
        """The operand in the dtype that the result is computed in."""
        return cast(self.node(operand), compute_dtype(self.dtype))


OpLowering = Callable[..., Node | Sequence[Node]]
"""Takes a `Site` and the record's args. Gives a node for each result; a reduction's lack the reduced dims.

That of an op with the tag LIBRARY may give none, and then its reference is called.
"""

OP_LOWERINGS: dict[str, OpLowering] = {}


def lowers(*names: str) -> Callable[[OpLowering], OpLowering]:
    def register(lowering: OpLowering) -> OpLowering:
        assert all(name in OPS for name in names), f"{names} are not all in the table"
        OP_LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


_ATEN_LOWERINGS: dict[str, OpLowering] = {}


def lowers_aten(*names: str) -> Callable[[OpLowering], OpLowering]:
    """For calls of these ops' default overloads, by default ATen's. The lowering gets their arguments."""

    def register(lowering: OpLowering) -> OpLowering:
        _ATEN_LOWERINGS.update({f"{'aten.' * ('.' not in name)}{name}.default": lowering for name in names})
        return lowering

    return register


@lowers("aten")
def _aten(site: Site, overload: Any, args: Any, kwargs: Any, _: Any) -> Node | Sequence[Node]:
    lowering = _ATEN_LOWERINGS.get(str(overload))
    return lowering(site, *args, **dict(kwargs)) if lowering else []


def lower_record(site: Site) -> list[Node]:
    results = OP_LOWERINGS[site.record.op](site, *site.record.args)
    return [results] if isinstance(results, Node) else list(results)


# Element by element


@lowers(*ELEMENTWISE)
def _elementwise(site: Site, *operands: Operand) -> Node:
    dtypes = dtypes_of(site.scope.program, site.record)
    inputs = (cast(site.stretched(x), dtype) for x, dtype in zip(operands, dtypes.operands))
    return apply(site.record.op, *inputs, dtype=dtypes.yields)


@lowers("clone", "segment_set")
def _copy(site: Site, x: Ref) -> Node:
    return site.stretched(x)


@lowers("cast")
def _cast(site: Site, x: Operand, _: Any) -> Node:
    if (site.scope.program.type_of(x).dtype is FP4) == (site.dtype is FP4):
        return cast(site.stretched(x), site.dtype)
    convert = bits.to_fp4 if site.dtype is FP4 else bits.from_fp4
    return cast(convert(site.node(x), site.shape), site.dtype)


# Reductions. These ops have the names of their kinds.


@lowers("sum", "prod")
def _accumulate(site: Site, source: Ref, dims: tuple[int, ...], *_: Any) -> Node:
    x, dtype = site.node(source), site.dtype
    x = widened(x if dtype == site.scope.program.type_of(source).dtype else cast(x, dtype))
    if dtype.is_floating_point or dtype.is_complex:
        return nodes.reduced(site.record.op, x, dims)
    return cast(nodes.reduced(site.record.op, cast(x, torch.int64), dims), dtype)


@lowers("max", "min", "argmax", "argmin")
def _select(site: Site, source: Ref, dims: tuple[int, ...], _: bool) -> Node:
    kind = REDUCTION_KINDS[site.record.op]
    return nodes.reduced(kind.name, widened(site.node(source)), dims, kind.fields[-1])


def _mean_and_squares(x: Node, dims: tuple[int, ...]) -> tuple[Node, Node]:
    x = widened(x) if x.dtype.is_floating_point or x.dtype.is_complex else cast(x, torch.float64)
    if not x.dtype.is_complex:
        return nodes.reduced(WELFORD.name, x, dims, "mean"), nodes.reduced(WELFORD.name, x, dims, "squares")
    parts = [apply(part, x, dtype=real_dtype(x.dtype)) for part in ("real", "imag")]
    means, squares = zip(*(_mean_and_squares(part, dims) for part in parts))
    return apply("complex", *means, dtype=x.dtype), apply("add", *squares)


@lowers("welford")
def _welford(site: Site, source: Ref, dims: tuple[int, ...]) -> list[Node]:
    x = site.node(source)
    return [*_mean_and_squares(x, dims), nodes.size_value(product(x.shape[dim] for dim in dims))]


@lowers("var", "var_mean")
def _var_mean(site: Site, source: Ref, dims: tuple[int, ...], correction: int, _: bool) -> list[Node]:
    x = site.node(source)
    mean, squares = _mean_and_squares(x, dims)
    freedom = max(product(x.shape[dim] for dim in dims) - correction, 0)
    var = apply("truediv", squares, nodes.size_value(freedom, squares.dtype))
    return [var, mean][: len(site.record.results)]


# Factories


@lowers("full")
def _full(site: Site, _: Any, value: Operand, dtype: Any) -> Node:
    return cast(site.node(value), site.dtype)


@lowers("iota")
def _iota(site: Site, _: Any, start: Operand, step: Operand, dtype: Any) -> Node:
    wide = compute_dtype(site.dtype) if site.dtype.is_floating_point or site.dtype.is_complex else torch.int64
    result = cast(nodes.position(site.shape, own_index(site.shape)[0]), wide)
    for name, operand, neutral in (("mul", step, 1), ("add", start, 0)):
        if not isinstance(operand, Const) or operand.value != neutral:
            result = apply(name, result, cast(site.node(operand), wide))
    return cast(result, site.dtype)


def as_expr(scalar: Node) -> Expr:
    done: dict[Node, Expr] = {}
    for node in post_order([scalar], lambda node: node.operands):
        if isinstance(node, Map):
            done[node] = Op(node.dtype, node.name, tuple(done[operand] for operand in node.inputs))
        else:
            assert isinstance(node, Formula)
            done[node] = node.value
    return done[scalar]


def _standard_values(site: Site, seed: Operand | None, offset: Operand | None) -> Node:
    state: list[Expr]
    if seed is not None and offset is not None:
        state = [as_expr(cast(site.node(operand), torch.uint64)) for operand in (seed, offset)]
    else:
        first, ordinal = GeneratorState(torch.uint64, "offset"), literal(site.scope.draws, torch.uint64)
        state = [GeneratorState(torch.uint64, "seed"), Op(torch.uint64, "add", (first, ordinal))]
        site.scope.draws += 1
    return nodes.drawn(site.record.op, compute_dtype(site.dtype), site.shape, *state)


@lowers("uniform")
def _uniform(
    site: Site,
    minval: Operand,
    maxval: Operand,
    _: Any,
    seed: Operand | None,
    offset: Operand | None,
    __: Any,
) -> Node:
    u, low, high = _standard_values(site, seed, offset), site.wide(minval), site.wide(maxval)
    if (nodes.known_value(low), nodes.known_value(high)) != (0, 1):
        u = apply("add", apply("mul", u, apply("sub", high, low)), low)
    elif u.dtype == site.dtype:
        return u
    at_top = apply("eq", widened(cast(u, site.dtype)), widened(cast(high, site.dtype)), dtype=torch.bool)
    return cast(apply("where", at_top, low, u), site.dtype)


@lowers("normal")
def _normal(
    site: Site, mean: Operand, std: Operand, _: Any, seed: Operand | None, offset: Operand | None, __: Any
) -> Node:
    z = _standard_values(site, seed, offset)
    return cast(apply("add", apply("mul", z, site.wide(std)), site.wide(mean)), site.dtype)


# Moving and gathering elements


@lowers("flip")
def _flip(site: Site, source: Ref, dims: Sequence[int]) -> Node:
    shape = site.shape
    index = [i * -1 + (shape[dim] - 1) if dim in dims else i for dim, i in enumerate(own_index(shape))]
    return nodes.reindex(site.stretched(source), shape, index)


@lowers("pad")
def _pad(site: Site, source: Ref, widths: Sequence[SizeEntry], value: Operand) -> Node:
    x, before = site.node(source), site.scope.shapes.values(widths)[::2]
    starts = [0] * (len(site.shape) - len(before)) + list(reversed(before))
    return nodes.padded(x, site.shape, starts, cast(cast(site.node(value), site.dtype), x.dtype))


@lowers("cat")
def _cat(site: Site, sources: Sequence[Ref], dim: int) -> Node:
    return nodes.joined([site.node(source) for source in sources], dim)


@lowers("triu")
def _triu(site: Site, source: Ref, diagonal: SizeEntry) -> Node:
    x, index = site.node(source), own_index(site.shape)
    above = index[-1] - index[-2] - site.scope.shapes.value(diagonal)
    return nodes.reindex(x, site.shape, index, [above], constant(0, x.dtype))


def _look_up(x: Node, shape: Shape, index: Sequence[Index], dim: int, chosen: Node) -> Node:
    chosen = cast(chosen, torch.int64)
    loaded = (product(shape) != 0 and as_index(chosen, x.shape[dim])) or at(Loaded(chosen, x.shape[dim]))
    return nodes.reindex(
        x, shape, [loaded if d == dim else ZERO if x.shape[d] == 1 else i for d, i in enumerate(index)]
    )


@lowers("gather", "take_along_axis")
def _gather(site: Site, source: Ref, index: Ref, dim: int) -> Node:
    return _look_up(site.node(source), site.shape, own_index(site.shape), dim, site.stretched(index))


@lowers("index_select")
def _index_select(site: Site, source: Ref, index: Ref, dim: int) -> Node:
    chosen, here = site.node(index), own_index(site.shape)
    chosen = nodes.reindex(chosen, site.shape, [here[dim]] * len(chosen.shape))
    return _look_up(site.node(source), site.shape, here, dim, chosen)


@lowers("embedding_fwd")
def _embedding(site: Site, index: Ref, weight: Ref) -> Node:
    here = own_index(site.shape)
    chosen = nodes.reindex(site.node(index), site.shape, here[:-1])
    return _look_up(site.node(weight), site.shape, here[-2:], 0, chosen)
