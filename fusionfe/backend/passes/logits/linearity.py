"""Proves that a part of a backward is proportional to one number.

Autograd's own formulas always are, but a hook or an `autograd.Function` may clip a gradient.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from fusionfe.backend.passes.logits import rows
from fusionfe.fx.traced import op_name, traced


def _ops(positions: tuple[int, ...], names: str) -> dict[str, tuple[int, ...]]:
    return {name if "." in name else f"aten.{name}": positions for name in names.split()}


# Each is linear in the args at these positions together.
_JOINTLY = {
    **_ops((0,), "alias clone expand neg permute slice squeeze sum t unsqueeze view div tanh_backward"),
    **_ops((0,), "sigmoid_backward _to_copy prims.convert_element_type"),
    **_ops((0, 1), "add sub slice_scatter"),
    **_ops((0, 2), "constant_pad_nd"),
    **_ops((1, 2), "where"),
    **_ops((0, 3), "scatter scatter_add"),
}
_IN_EITHER = ("aten.mul", "aten.mm")
_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)  # In float16 a loss is scaled for a reason.


def _is_linear(node: Any, backward: Collection[Node]) -> bool:
    if not rows.has_static_shape(node) or traced(node).dtype not in _WIDE_RANGE:
        return False
    varying = [place for place, x in enumerate(node.args) if isinstance(x, Node) and x in backward]
    if (
        any(isinstance(x, Node) for x in node.kwargs.values())
        or {"rounding_mode", "reduce"} & node.kwargs.keys()
    ):
        return False
    if op_name(node) in _IN_EITHER:
        return len(varying) == 1
    places = _JOINTLY.get(op_name(node), ())
    others = [node.args[place] for place in places if place not in varying and place < len(node.args)]
    return bool(varying) and set(varying) <= set(places) and all(rows.fill_value(x) == 0 for x in others)


def common_factor(
    ends: Collection[Node], backward: Collection[Node], later: Collection[Node]
) -> tuple[Node | None, set[Node]]:
    """A 0-d node to which all the `ends` are proportional, or None, and the nodes from there to them.

    `backward` has all that depends on a gradient. A factor that is among the `later`, which depend on the
    chunks, is known only after them.
    """
    factors, between, stack = set(), set(), list(ends)
    while stack:
        if (node := stack.pop()) in between:
            continue
        is_number = rows.has_static_shape(node) and traced(node).ndim == 0 and node not in ends
        if _is_linear(node, backward) and not (is_number and _brings_in(node, later, backward)):
            between.add(node)
            stack += [x for x in node.all_input_nodes if x in backward]
        elif is_number and traced(node).dtype in _WIDE_RANGE:
            factors.add(node)
        else:
            return None, set()
    return (factors.pop(), between) if len(factors) == 1 else (None, set())


def _brings_in(node: Node, later: Collection[Node], backward: Collection[Node]) -> bool:
    return any(x in later and x not in backward for x in node.all_input_nodes)
