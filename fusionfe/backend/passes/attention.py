"""Simplifies calls of attention in Dynamo's graph, before torch chooses a kernel for them.

Libraries that are being traced cannot look at a mask's values, so they spell out a causal mask where in eager
they would say `is_causal`. That rules out the fastest kernels, and doubles the work of the others.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.backend.passes.effects import never_change, only_reads
from fusionfe.backend.workarounds.pitfalls import name_of, tensor_of
from fusionfe.fx.editing import calls
from fusionfe.fx.traced import is_static, same

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_NOT_CONSTANT = ("empty", "new_empty", "scaled_dot_product_attention")


def simplify_attention(module: GraphModule) -> None:
    is_causal = functools.cache(_is_causal)
    nodes = list(calls(module.graph, F.scaled_dot_product_attention))
    for node in nodes:
        named: dict[str, Any] = dict(zip(_PARAMETERS, node.args)) | node.kwargs
        if (result := _plain_tensor(node)) is None:
            continue
        for name in ("key", "value"):
            named[name] = _before_empty_cache(named[name], result.dtype)
        mask = named.get("attn_mask")
        if mask is not None and not named.get("is_causal") and is_causal(mask):
            named |= {"attn_mask": None, "is_causal": True}
        node.args, node.kwargs = tuple(named.pop(name) for name in _PARAMETERS[:3]), named
    if nodes:
        module.recompile()


def _plain_tensor(node: Any) -> Any:
    """The node's fake tensor. None for a tensor subclass, and inside a `torch.func` transform."""
    value = tensor_of(node)
    return value if torch_private.fake_mode_of(value) else None


def _is_causal(mask: Node) -> bool:
    """Whether the mask is a constant that lets each query attend to the keys up to its own position."""
    like = _plain_tensor(mask)
    if like is None or like.ndim < 2 or not is_static(like.shape) or like.shape[-1] != like.shape[-2]:
        return False
    # A mask of one element is broadcast. Any other has as many rows and columns as queries and keys.
    if like.shape[-1] < 2 or like.requires_grad or (values := _constant(mask)) is None:
        return False
    with torch_private.without_modes():
        allowed = torch.ones(like.shape[-2:], dtype=torch.bool, device=like.device).tril()
        expected = allowed if like.dtype == torch.bool else torch.where(allowed, 0, -torch.inf)
        # An expanded dim repeats one element, and comparing all of it would take memory for each.
        distinct = values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]
        return bool((distinct == expected).all())


def _constant(root: Node) -> Tensor | None:
    """The node's value, if it is the same in every call."""
    needed, stack = set(), [root]
    while stack:
        node = stack.pop()
        if node not in needed:
            if not only_reads(node) or name_of(node) in _NOT_CONSTANT or _plain_tensor(node) is None:
                return None
            needed.add(node)
            stack += node.all_input_nodes
    if not never_change(needed):
        return None
    values: dict[Node, Tensor] = {}
    with torch_private.without_modes(), torch_private.without_autocast():
        for node in sorted(needed):
            call: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
            values[node] = call(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))
            if values[node].dtype != _plain_tensor(node).dtype:  # The graph computes it under autocast.
                return None
    return values[root]


def _before_empty_cache(node: Any, dtype: torch.dtype) -> Any:
    """The keys or values themselves, where they were appended to an empty cache, which only copies them."""
    if node.target is not torch.cat or not node.args or _plain_tensor(node) is None:
        return node
    parts = node.args[0]
    if not isinstance(parts, (list, tuple)) or any(_plain_tensor(part) is None for part in parts):
        return node
    filled = [x for x in parts if not same(_plain_tensor(x).numel(), 0) or _plain_tensor(x).requires_grad]
    if len(filled) != 1 or not never_change([node, *parts]):
        return node
    like = _plain_tensor(filled[0])
    if like.requires_grad != _plain_tensor(node).requires_grad:  # It was appended under `no_grad`.
        return node
    # Autocast undoes a promotion by the cache's dtype. The fast kernels need aligned rows.
    layout = [*like.stride()[:-1], like.storage_offset()]
    is_aligned = is_static(layout) and same(like.stride(-1), 1) and all(n % 8 == 0 for n in layout)
    return filled[0] if is_aligned and like.dtype == dtype else node
