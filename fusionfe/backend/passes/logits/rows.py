"""Says how an op treats the rows of its operands. An op that is not listed here may mix them."""

import enum
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fusionfe import torch_private
from fusionfe.backend.passes.rewrites import CASTS, is_transpose
from fusionfe.fx.traced import is_random, is_static, op_name, traced

aten = torch.ops.aten
RESHAPES = (
    aten.view.default,
    aten.alias.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
SUMS = (aten.sum.default, aten.sum.dim_IntList)
# They work along the dims in their argument `dim`, which by default is the first.
_ALONG = (
    *(aten.amax.default, aten.amin.default, aten.argmax.default, aten.mean.dim, aten.sum.dim_IntList),
    *(aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
    *(aten.slice.Tensor, aten.slice_scatter.default),
)
_FILLS = {
    "aten.full": 1,
    "aten.full_like": 1,
    "aten.new_full": 2,
    "aten.scalar_tensor": 0,
}  # the value's place
_ZEROS = ("aten.zeros", "aten.zeros_like", "aten.new_zeros")


class Role(enum.Enum):
    FILL = enum.auto()  # a constant
    RESHAPE = enum.auto()
    MAP = enum.auto()  # Each row comes from the same row of the operands, which may be broadcast.
    TRANSPOSE = enum.auto()
    PRODUCT = enum.auto()  # of rows with a matrix
    SUM = enum.auto()  # over the rows
    SUM_OF_PRODUCTS = enum.auto()  # a product whose terms are the rows


def fill_value(node: Any) -> Any:
    """The value of all its elements, or None if it is no such constant."""
    if not isinstance(node, Node):
        return node
    value = node.args[_FILLS[name]] if (name := op_name(node)) in _FILLS else 0 if name in _ZEROS else None
    return None if isinstance(value, Node) else value


def operands(node: Node) -> list[Node]:
    """Those whose values it reads."""
    return node.all_input_nodes if fill_value(node) is None else []


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if fill_value(user) is None]


def has_static_shape(node: Node) -> bool:
    return torch_private.has_strides(traced(node)) and is_static(traced(node).shape)


def is_large(node: Node, product: Node) -> bool:
    return has_static_shape(node) and 4 * traced(node).numel() >= traced(product).numel()


def row_dims(shape: Sequence[int], groups: int) -> int:
    """How many leading dims it takes to hold that many equal groups of rows, or 0 if none do."""
    counts = itertools.accumulate(shape, operator.mul)
    return next((dims for dims, count in enumerate(counts, 1) if count % groups == 0), 0)


def is_elementwise(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not is_random(node.target)
    is_move = node.target in CASTS and traced(node).device == traced(node.all_input_nodes[0]).device
    return (is_pointwise and not node.is_impure()) or is_move or node.target is aten.expand.default


def may_be_mapped(node: Node) -> bool:
    is_listed = node.target in (*RESHAPES, *_ALONG, aten.constant_pad_nd.default)
    return is_listed or fill_value(node) is not None or is_elementwise(node)


def role_of(node: Any, groups: int, roles: dict[Node, Role]) -> Role | None:
    """`roles` has the earlier nodes that are computed in chunks. None if this one cannot be."""
    if not all(map(has_static_shape, [node, *operands(node)])):
        return None
    inside = [x for x in operands(node) if x in roles]
    if any(roles[x] in (Role.SUM, Role.SUM_OF_PRODUCTS) for x in inside):
        return None
    if node.target in (aten.mm.default, aten.addmm.default):
        return _role_of_product(node, roles) if len(inside) <= 1 and not node.kwargs else None
    if is_transpose(node):
        return Role.TRANSPOSE if inside and traced(node).ndim == 2 else None
    if any(is_transposed(x, roles) for x in inside):
        return None
    shape = tuple(traced(node).shape)
    leading = shape[: row_dims(shape, groups)]
    if fill_value(node) is not None or node.target in RESHAPES:
        is_split = leading and all(row_dims(traced(x).shape, groups) for x in operands(node))
        return None if not is_split else Role.RESHAPE if operands(node) else Role.FILL
    if is_elementwise(node):
        is_aligned = all(
            traced(x).ndim == len(shape) and traced(x).shape[: len(leading)] == leading for x in inside
        )
        return Role.MAP if leading and is_aligned else None
    if node.target not in (*SUMS, *_ALONG, aten.constant_pad_nd.default):
        return None
    given = traced(node.args[0]).shape
    count, dims = row_dims(given, groups), _dims(node)
    if node.target in SUMS and count and dims >= set(range(count)):
        return Role.SUM
    is_alike = all(traced(x).shape[:count] == leading for x in operands(node))
    return Role.MAP if count and min(dims, default=count) >= count and is_alike else None


def is_transposed(node: Any, roles: dict[Node, Role]) -> bool:
    return roles.get(node) is Role.TRANSPOSE and not is_transposed(node.args[0], roles)


def _role_of_product(node: Any, roles: dict[Node, Role]) -> Role | None:
    *bias, left, right = node.args
    if not roles or (not bias and left in roles and not is_transposed(left, roles)):
        return Role.PRODUCT if right not in roles else None
    is_over_rows = is_transposed(left, roles) or (right in roles and not is_transposed(right, roles))
    return Role.SUM_OF_PRODUCTS if is_over_rows and not bias else None


def _dims(node: Any) -> set[int]:
    ndim = traced(node.args[0]).ndim
    if node.target is aten.constant_pad_nd.default:
        return {ndim - 1 - place // 2 for place, width in enumerate(node.args[1]) if width}
    named = torch_private.bound_arguments(node.target, node.args, node.kwargs)
    dims = named.get("dim", 0 if "slice" in op_name(node) else None)
    return {dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(max(ndim, 1)))}


def chunk_shape(shape: Sequence[int], groups: int, taken: int) -> list[int]:
    """Of that many of its groups. The rows lie along the last of their dims."""
    dims = row_dims(shape, groups)
    return [*[1] * (dims - 1), math.prod(shape[:dims]) // groups * taken, *shape[dims:]]
