"""Writes the gradient of a chunk of logits over those logits, so that a loop holds one chunk and not two.

Values are right wherever this is done, since a definition protects what is read of an input that it writes.
But that takes another pass over the chunk, unless each logit is read only by the thread that overwrites it.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.backend.passes.logits import rows
from fusionfe.backend.passes.logits.rows import Role
from fusionfe.fx.editing import Before, reachable, source
from fusionfe.fx.placement import fusion_device_type, unusable
from fusionfe.fx.rules.indexing import gather_ahead
from fusionfe.fx.traced import is_view, traced

aten = torch.ops.aten
_PRODUCTS = (Role.PRODUCT, Role.SUM_OF_PRODUCTS)


def find_gradient(product: Node, roles: dict[Node, Role]) -> Node | None:
    """An operand of a later product that fits the first one's result, and follows all its readers."""
    like = traced(product)
    views = reachable([product], lambda node: [x for x in node.users if x in roles and is_view(x.target)])
    readers = [x for view in views for x in rows.readers(view) if x in roles]
    if not readers or any(roles[x] is Role.SUM_OF_PRODUCTS for x in readers):  # Those come last in a chunk.
        return None
    made, late = _dependents(product, roles)
    device_type = fusion_device_type(product.graph)
    if any(unusable(x, device_type) or _reads_elsewhere(x, product, made, late) for x in made):
        return None
    later = (x for x in roles if x is not product and roles[x] in _PRODUCTS)
    for node in (source(x) for user in later for x in user.all_input_nodes):
        if roles.get(node) is not Role.MAP or node < max(readers):
            continue
        if (x := traced(node)).is_contiguous() and (x.dtype, x.numel()) == (like.dtype, like.numel()):
            return node
    return None


def _dependents(logits: Node, among: Collection[Node] | None = None) -> tuple[set[Node], set[Node]]:
    """All that is made from the logits, and the part of it that needs a statistic of their rows."""

    def readers(node: Node) -> list[Node]:
        return [x for x in rows.readers(node) if among is None or x in among]

    made = reachable([logits], readers)
    return made, reachable([x for x in made if not rows.is_large(x, logits)], readers)


def _reads_elsewhere(node: Any, logits: Node, made: set[Node], late: set[Node]) -> bool:
    """Whether it takes elements from other places than those of its results, and cannot do so ahead."""
    if node.target is aten.gather.default:
        root, _, index = node.args[:3]
        if not rows.is_large(root, logits):
            return False

        def waits(x: Node) -> bool:
            return x in late and rows.is_large(x, logits)

        between = reachable([root], lambda x: rows.operands(x) if waits(x) else [])
        return not _is_by_row(node) or index in made or not all(map(_keeps_columns, filter(waits, between)))
    if node.target is aten.slice.Tensor and rows.is_large(node.args[0], logits):
        # Dropping the last classes, as after padding them, moves none of the others.
        named = torch_private.bound_arguments(node.target, node.args, node.kwargs)
        is_prefix = not named.get("start") and named.get("step", 1) == 1
        has_all_rows = traced(node).shape[:-1] == traced(node.args[0]).shape[:-1]
        return not (is_prefix and has_all_rows and rows.is_large(node, logits))
    return False


def _is_by_row(gather: Any) -> bool:
    root, dim, index = gather.args[:3]
    return dim in (-1, traced(root).ndim - 1) and traced(root).shape[:-1] == traced(index).shape[:-1]


def _keeps_columns(node: Any) -> bool:
    if node.target in rows.RESHAPES:
        return bool(traced(node.args[0]).shape[-1:] == traced(node).shape[-1:])
    return rows.is_elementwise(node) and node.target is not aten.expand.default


def overwrite(edit: Before, logits: Node, gradient: Node) -> Node:
    """Gives the node that stands for the gradient afterwards. The logits must be an input of a definition."""
    memory = edit.call(aten.view.default, logits, list(traced(gradient).shape))
    edit.node(aten.copy_.default, (memory, gradient), traced(memory))
    return memory


def gathered_early(edit: Before, logits: Node, gather: Any) -> Node:
    """`z[label] - logsumexp(z)` in place of `(z - logsumexp(z))[label]`.

    The latter reads z between the row's statistics and the write, which then could not share a kernel.
    """
    root, _, index = gather.args[:3]
    _, late = _dependents(logits)
    if root not in late or not rows.is_large(root, logits) or not _is_by_row(gather):
        return gather

    @functools.cache
    def columns(node: Any, shape: torch.Size) -> Node:
        """Those that `index` picks, of a node that is broadcast to this shape."""
        own, picked = traced(node).shape, [*shape[:-1], traced(index).shape[-1]]
        if not own or own[-1] < shape[-1]:
            return node
        if node in late and own == shape and _keeps_columns(node):
            if node.target in rows.RESHAPES:
                return edit.reshaped(columns(node.args[0], traced(node.args[0]).shape), picked)
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: columns(x, shape))
            return edit.call(node.target, *args, **kwargs)
        whole, where = edit.call(aten.expand.default, node, list(shape)), edit.reshaped(index, picked)
        result = edit.call(aten.gather.default, whole, -1, where)
        result.target = gather_ahead
        return result

    return columns(root, traced(root).shape)
