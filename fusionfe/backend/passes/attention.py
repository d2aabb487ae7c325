"""Simplifies calls of attention in Dynamo's graph, before torch chooses a kernel for them.

Libraries that are being traced cannot look at a mask's values, so they spell out a causal mask where in eager
they would say `is_causal`. That rules out the fastest kernels, and doubles the work of the others.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.backend.passes.effects import never_change, only_reads
from fusionfe.backend.passes.masks import HIDDEN
from fusionfe.backend.workarounds.pitfalls import name_of, tensor_of
from fusionfe.fx.attention import attention
from fusionfe.fx.editing import calls
from fusionfe.fx.traced import is_static, memory_order, same

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_NOT_CONSTANT = ("empty", "new_empty", "scaled_dot_product_attention")


def simplify_attention(module: GraphModule) -> None:
    in_place_of = functools.cache(_in_place_of)
    for part in module.modules():  # A checkpointed region is a graph of its own.
        if not isinstance(part, GraphModule):
            continue
        nodes = [
            node
            for node in calls(part.graph, F.scaled_dot_product_attention)
            if _plain_tensor(node) is not None
        ]
        for node in nodes:
            named: dict[str, Any] = dict(zip(_PARAMETERS, node.args)) | node.kwargs
            if part is module:  # The proofs do not reach beyond one graph.
                for name in ("key", "value"):
                    named[name] = _before_empty_cache(named[name], _plain_tensor(node).dtype)
                if (mask := named.get("attn_mask")) is not None and not named.get("is_causal"):
                    named |= in_place_of(mask)
            node.args, node.kwargs = tuple(named.pop(name) for name in _PARAMETERS[:3]), named
        stored = _stored(part.graph) if nodes else set()
        for node in nodes:  # Last, as the proofs know only torch's function.
            if _has_fused_kernels(_plain_tensor(node)):
                node.target = attention
                node.args += (tuple(memory_order(_plain_tensor(node))), _storage(node.args[1]) in stored)
        if nodes:
            part.recompile()


def _storage(node: Any) -> int | None:
    own = _plain_tensor(node)
    return torch_private.storage_id()(own) if own is not None and torch_private.has_strides(own) else None


def _stored(graph: Graph) -> set[int | None]:
    """The memory of its arguments and results, where a cache lies. What is not known counts as such."""
    ends = (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)
    return {None, *map(_storage, ends)}


def _has_fused_kernels(result: Tensor) -> bool:
    return result.is_cuda and result.dtype in (torch.float16, torch.bfloat16)


def _plain_tensor(node: Any) -> Any:
    """The node's fake tensor. None for a tensor subclass, and inside a `torch.func` transform."""
    value = tensor_of(node)
    return value if torch_private.fake_mode_of(value) else None


def _in_place_of(mask: Node) -> dict[str, Any]:
    """The arguments that say the same as a constant mask which hides nothing, or only the later keys."""
    like = _plain_tensor(mask)
    if like is None or not is_static(like.shape) or like.requires_grad or (values := _constant(mask)) is None:
        return {}
    with torch_private.without_modes():
        # An expanded dim repeats one element, and comparing all of it would take memory for each.
        values = values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]
        is_boolean = like.dtype == torch.bool
        seen, hidden = (values, ~values) if is_boolean else (values == 0, values.double() <= HIDDEN)
        if seen.all():
            return {"attn_mask": None}
        # A mask of one element is broadcast. Any other square has the numbers of queries and keys.
        if like.ndim < 2 or like.shape[-1] != like.shape[-2] or like.shape[-1] < 2:
            return {}
        earlier = torch.ones(like.shape[-2:], dtype=torch.bool, device=values.device).tril()
        return {"attn_mask": None, "is_causal": True} if torch.where(earlier, seen, hidden).all() else {}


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
