"""A part of a graph as a loop over chunks of rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.backend.passes.logits import overwriting, rows
from fusionfe.backend.passes.logits.rows import Role
from fusionfe.backend.passes.rewrites import has_widening_product
from fusionfe.fx import costs
from fusionfe.fx.editing import Before, reachable
from fusionfe.fx.traced import traced, widened

aten = torch.ops.aten
_SUMS = (Role.SUM, Role.SUM_OF_PRODUCTS)
# Each chunk reads all the weights, and reads and writes all of their gradient.
_FEWEST_ROWS = 2048
# Of the left operand, whose gradient's product then has a tile of 128 x 256 for each SM of an H100.
_FEWEST_ELEMENTS = 1 << 22
_MOST_CHUNKS = 16
_TILE = 128


@dataclass(frozen=True)
class _Op:
    """A node as it was, since erasing it from its graph clears its arguments."""

    target: Any
    args: Any
    kwargs: Any
    role: Role | None  # None if it is computed once, ahead of the loop
    fill: Any  # the value of a constant


@dataclass(frozen=True)
class Loop:
    nodes: dict[Node, _Op]
    operands: list[Node]
    results: list[Node]
    product: Node
    gradient: Node | None  # of the product, if it can take the product's memory
    factor: Node | None  # It is taken to be 1.
    groups: int  # of rows, which no op mixes
    bounds: list[int]  # of the chunks, in groups
    saving: int  # bytes, at least

    def values(self) -> list[torch.Tensor]:
        """Of the results. Sums stay in float32."""
        values = [(traced(x), self.nodes[x].role in _SUMS) for x in self.results]
        with torch_private.fake_mode_of(values[0][0]):
            return [
                x.new_empty(x.shape, dtype=widened(x.dtype) if is_sum else x.dtype) for x, is_sum in values
            ]

    def unroll(self, edit: Before, operands: Sequence[Any]) -> list[Node]:
        whole = dict(zip(self.operands, operands, strict=True))
        if self.factor is not None:
            whole[self.factor] = _full(edit, [], 1, traced(self.factor))
        for node, op in self.nodes.items():
            if op.role is None:
                whole[node] = edit.call(op.target, *map_arg(op.args, whole.__getitem__), **op.kwargs)
        chunks: list[_Chunk] = []
        for start, end in itertools.pairwise(self.bounds):
            chunks.append(_Chunk(self, edit, whole, start, end, chunks[-1].made if chunks else {}))
        return [
            chunks[-1].made[x] if self.nodes[x].role in _SUMS else self._joined(edit, x, chunks)
            for x in self.results
        ]

    def _joined(self, edit: Before, node: Node, chunks: list["_Chunk"]) -> Node:
        shape = list(traced(node).shape)
        joined = edit.call(
            aten.cat.default, [x.made[node] for x in chunks], rows.row_dims(shape, self.groups) - 1
        )
        return edit.reshaped(joined, shape)


def plan_loop(product: Node, region: set[Node], results: list[Node], factor: Node | None) -> Loop | None:
    """None unless the region keeps the product's rows apart, and gives only small results."""

    def large_operands(node: Node) -> list[Node]:
        """Such as the zeros that a gradient is scattered into."""
        given = rows.operands(node) if node.target not in (aten.mm.default, aten.addmm.default) else []
        return [x for x in given if rows.is_large(x, product) and rows.may_be_mapped(x)]

    nodes = sorted(reachable(region, large_operands))
    by_rows = {product}
    for node in nodes:
        if (rows.is_large(node, product) and rows.may_be_mapped(node)) or not by_rows.isdisjoint(
            rows.operands(node)
        ):
            by_rows.add(node)
    if (
        not results
        or not all(map(rows.has_static_shape, nodes))
        or not all(x.is_contiguous() for x in map(traced, results))
    ):
        return None
    # Where labels are shifted by slicing the logits, only whole sequences are independent.
    count, terms = traced(product.args[-2]).shape  # type: ignore[arg-type]
    sequences = {traced(x).shape[0] for x in by_rows if traced(x).ndim > 2}
    for groups in (count, *sorted((size for size in sequences if size and count % size == 0), reverse=True)):
        chunks = min(groups, count // _FEWEST_ROWS, count * terms // _FEWEST_ELEMENTS, _MOST_CHUNKS)
        if chunks > 1 and (roles := _roles(product, [x for x in nodes if x in by_rows], groups)):
            break
    else:
        return None
    if any(roles.get(x) in (None, Role.TRANSPOSE) for x in results):
        return None
    step = _TILE if groups >= _TILE * chunks else 1
    bounds = [*range(0, groups, math.ceil(groups / chunks / step) * step), groups]
    # At most. A chunk's gradient may have to lie beside it.
    held = 2 * costs.distinct_bytes(traced(product)) * bounds[1] // groups
    # A sum is needed anyway, but perhaps not in float32.
    held += sum(traced(x).numel() * (2 if roles[x] in _SUMS else traced(x).element_size()) for x in results)
    ops = {x: _Op(x.target, x.args, x.kwargs, roles.get(x), rows.fill_value(x)) for x in nodes}
    read = (x for node in nodes for x in (rows.operands(node) if node in roles else node.all_input_nodes))
    operands = [x for x in dict.fromkeys(read) if x not in ops and x is not factor]
    saving = costs.distinct_bytes(traced(product)) - held
    gradient = overwriting.find_gradient(product, roles)
    return Loop(ops, operands, results, product, gradient, factor, groups, bounds, saving)


def _roles(product: Node, nodes: list[Node], groups: int) -> dict[Node, Role] | None:
    roles: dict[Node, Role] = {}
    for node in [product, *(x for x in nodes if x is not product)]:
        if (role := rows.role_of(node, groups, roles)) is None:
            return None
        roles[node] = role
    return roles


class _Chunk:
    """Writes out one chunk. `earlier` has the sums so far."""

    def __init__(
        self,
        loop: Loop,
        edit: Before,
        whole: dict[Node, Node],
        start: int,
        end: int,
        earlier: dict[Node, Node],
    ) -> None:
        self._groups, self._edit, self._whole, self._start, self._end = loop.groups, edit, whole, start, end
        self.made: dict[Node, Node] = {}
        # These products end the definition, so whatever is read after one would have to be stored.
        for node, op in sorted(loop.nodes.items(), key=lambda item: item[1].role is Role.SUM_OF_PRODUCTS):
            if op.role is None:
                continue
            made = self._write(op, traced(node), earlier.get(node))
            if node is loop.gradient:
                made = overwriting.overwrite(edit, self.made[loop.product], made)
            elif op.target is aten.gather.default and loop.gradient not in (None, *self.made):
                made = overwriting.gathered_early(edit, self.made[loop.product], made)
            self.made[node] = made
        # In one definition, small kernels of different chunks would merge, and hold all their logits at once.
        self.made[loop.product].meta["outside_because"] = "it starts a chunk of a large product"

    def _write(self, op: _Op, like: torch.Tensor, total: Node | None) -> Node:
        edit = self._edit
        match op.role:
            case Role.FILL:
                return _full(edit, self._shape(like), op.fill, like)
            case Role.RESHAPE:
                return edit.reshaped(self._rows(op.args[0]), self._shape(like))
            case Role.TRANSPOSE:
                return edit.call(aten.t.default, self.made[op.args[0]])
            case Role.PRODUCT:
                *bias, left, right = op.args
                bias = [self._rows(x, like) for x in bias]
                return edit.call(op.target, *bias, self._rows(left), self._whole[right])
            case Role.SUM_OF_PRODUCTS:
                left, right = op.args
                first = self.made.get(left) or self._range(self._whole[left], 1)
                return _add_product(edit, total, first, self._rows(right))
            case Role.SUM:
                part = edit.call(op.target, self._rows(op.args[0]), *op.args[1:], dtype=widened(like.dtype))
                return part if total is None else edit.call(aten.add.Tensor, total, part)
        is_broadcast = torch.Tag.pointwise in op.target.tags or op.target is aten.expand.default
        args, kwargs = map_arg((op.args, op.kwargs), lambda x: self._rows(x, like if is_broadcast else None))
        if op.target is aten.expand.default:
            return edit.call(op.target, args[0], self._shape(like))
        return edit.call(op.target, *args, **kwargs)

    def _shape(self, like: torch.Tensor) -> list[int]:
        return rows.chunk_shape(like.shape, self._groups, self._end - self._start)

    def _rows(self, node: Node, result: torch.Tensor | None = None) -> Node:
        """The chunk's part of an operand, which may be broadcast to the shape of `result`."""
        if node in self.made:
            return self.made[node]
        x, shape = self._whole[node], list(traced(node).shape)
        if result is not None:
            dims = rows.row_dims(result.shape, self._groups)
            shape = [1] * (result.ndim - len(shape)) + shape
            if all(size == 1 for size in shape[:dims]):
                return x
            shape[:dims] = result.shape[:dims]
            x = self._edit.call(aten.expand.default, x, shape)
        flat = self._edit.reshaped(x, rows.chunk_shape(shape, self._groups, self._groups))
        return self._range(flat, rows.row_dims(shape, self._groups) - 1)

    def _range(self, x: Node, dim: int) -> Node:
        each = traced(x).shape[dim] // self._groups
        return self._edit.call(aten.slice.Tensor, x, dim, self._start * each, self._end * each)


def _full(edit: Before, shape: list[int], value: Any, like: torch.Tensor) -> Node:
    return edit.call(aten.full.default, shape, value, dtype=like.dtype, device=like.device)


def _add_product(edit: Before, total: Node | None, left: Node, right: Node) -> Node:
    """In place, and in float32 at least."""
    like, wide = traced(left), widened(traced(left).dtype)
    if like.dtype == wide or not has_widening_product(like.device):
        left, right = (
            x if like.dtype == wide else edit.call(aten._to_copy.default, x, dtype=wide)
            for x in (left, right)
        )
        if total is None:
            return edit.call(aten.mm.default, left, right)
        return edit.node(aten.addmm_.default, (total, left, right), traced(total))
    if total is None:
        with torch_private.fake_mode_of(like):
            value = like.new_empty([like.shape[0], traced(right).shape[1]], dtype=wide)
        return edit.node(aten.mm.dtype, (left, right, wide), value)
    return edit.node(aten.addmm.dtype_out, (total, left, right, wide), traced(total), out=total)
