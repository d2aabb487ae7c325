"""Simplifies calls of attention in Dynamo's graph, before torch chooses a kernel for them.

Libraries that are being traced cannot look at a mask's values, so they spell out a causal mask where in eager
they would say `is_causal`. That rules out the fastest kernels, and doubles the work of the others.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.backend.editing import calls
from fusionfe.prims.traced import is_static, same

# What a mask may be made of: functions and methods whose result depends on their arguments alone.
_PURE = """
    add all and_ arange bool contiguous cumsum diff eq expand full ge getitem gt invert le logical_and
    logical_not logical_or lt masked_fill mul ne new_ones new_zeros ones or_ reshape sub to tril triu
    unsqueeze view where zeros
"""
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def simplify_attention(module: GraphModule) -> None:
    causal: dict[Node, bool] = {}
    nodes = list(calls(module.graph, torch.nn.functional.scaled_dot_product_attention))
    for node in nodes:
        named: dict[str, Any] = dict(zip(_PARAMETERS, node.args)) | node.kwargs
        if any(_unchanged(x) is None for x in (node, named["query"], named["key"])):
            continue
        mask = named.get("attn_mask")
        if mask is not None and not named.get("is_causal"):
            if mask not in causal:
                causal[mask] = _is_causal(mask)
            lengths = [_unchanged(named[name]).shape[-2] for name in ("query", "key")]
            if causal[mask] and all(same(length, _unchanged(mask).shape[-1]) for length in lengths):
                named |= {"attn_mask": None, "is_causal": True}
        for name in ("key", "value"):
            named[name] = _before_empty_cache(named[name], _unchanged(node).dtype)
        node.args, node.kwargs = tuple(named.pop(name) for name in _PARAMETERS[:3]), named
    if nodes:
        module.recompile()


def _unchanged(node: Any) -> Any:
    """The node's fake tensor, or None if there is none or the graph may write to it."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    if not isinstance(value, torch.Tensor) or not torch_private.fake_mode_of(value) or value.is_nested:
        return None
    return None if torch_private.was_written(value) else value


def _is_causal(mask: Node) -> bool:
    """Whether the mask is a constant that lets each query attend to the keys up to its own position."""
    like = _unchanged(mask)
    if like is None or like.ndim < 2 or not is_static(like.shape) or like.shape[-1] != like.shape[-2]:
        return False
    needed, stack = set(), [mask]
    while stack:
        node = stack.pop()
        if node not in needed:
            if not _is_pure(node) or _unchanged(node) is None:
                return False
            needed.add(node)
            stack += node.all_input_nodes
    values: dict[Node, torch.Tensor] = {}
    with torch_private.without_modes():
        for node in sorted(needed):
            call: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
            values[node] = call(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))
        allowed = torch.ones(like.shape[-2:], dtype=torch.bool, device=like.device).tril()
        expected = allowed if like.dtype == torch.bool else torch.where(allowed, 0, -torch.inf)
        return bool((values[mask] == expected).all())


def _is_pure(node: Node) -> bool:
    if node.op == "call_method":
        return node.target in _PURE.split()
    is_known = node.op == "call_function" and getattr(node.target, "__module__", "") in ("torch", "_operator")
    return is_known and getattr(node.target, "__name__", "") in _PURE.split()


def _before_empty_cache(node: Any, dtype: torch.dtype) -> Any:
    """The keys or values themselves, where they were appended to an empty cache, which only copies them."""
    if node.target is not torch.cat or not node.args or _unchanged(node) is None:
        return node
    parts = node.args[0]
    if not isinstance(parts, (list, tuple)) or any(_unchanged(part) is None for part in parts):
        return node
    filled = [part for part in parts if not same(_unchanged(part).numel(), 0)]
    if len(filled) != 1:
        return node
    like = _unchanged(filled[0])
    # Autocast undoes a promotion by the cache's dtype. The fast kernels need aligned rows.
    layout = [*like.stride()[:-1], like.storage_offset()]
    is_aligned = is_static(layout) and same(like.stride(-1), 1) and all(n % 8 == 0 for n in layout)
    return filled[0] if is_aligned and like.dtype == dtype else node
