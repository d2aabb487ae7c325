"""Replaces calls in Dynamo's graph that torch would trace wrongly by calls with eager's meaning."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fusionfe import torch_private
from fusionfe.backend.workarounds.pitfalls import name_of
from fusionfe.custom_op.calls import call_definition
from fusionfe.fx.resize import resize, resize_name
from fusionfe.fx.traced import tensors_in


def substitute_calls(module: GraphModule) -> None:
    has_regions = any(name_of(node) == "invoke_subgraph" for node in module.graph.nodes)
    for part in module.modules():  # A checkpointed region is a graph of its own.
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            if name := resize_name(node.target):
                node.target, node.args = resize, (name, *node.args)
            elif has_regions and part is not module and _is_foreach_update(node):
                node.target, node.args = _update_each, (name_of(node).partition(".")[0], *node.args)
            elif node.target is call_definition:
                node.update_kwarg("fuses_updates", True)
            elif (
                torch_private.is_higher_order_op(node.target)
                and name_of(node) == "scan"
                and torch.__version__ < "2.13"
            ):
                node.target = _scan
            else:
                continue
            part.recompile()


def without_regions(module: GraphModule) -> GraphModule:
    """For running in eager, where torch 2.11 cannot differentiate a nested compile region."""
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    if not any(name_of(node) == "invoke_subgraph" for part in parts for node in part.graph.nodes):
        return module
    plain = GraphModule(module, copy.deepcopy(module.graph))
    for name, part in list(plain.named_children()):
        if isinstance(part, GraphModule):
            setattr(plain, name, without_regions(part))
    for node in plain.graph.nodes:
        if name_of(node) == "invoke_subgraph":
            node.target = _call_region
    plain.recompile()
    return plain


def _call_region(body: Any, identifier: str, *operands: Any) -> Any:
    return body(*operands)


def _is_foreach_update(node: Node) -> bool:
    name = name_of(node).partition(".")[0]
    return name.startswith("_foreach_") and name.endswith("_") and bool(node.args)


def _update_each(name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """In the backward of a nested compile region, torch cannot trace an op that writes to a list."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([tensors, args])):
        return getattr(torch, name)(tensors, *args, **kwargs)
    functional = getattr(torch.ops.aten, name.removesuffix("_"))

    def entry(arg: Any, i: int) -> Any:
        is_each = isinstance(arg, (list, tuple)) or (isinstance(arg, Tensor) and arg.ndim == 1)
        return arg[i : i + 1] if is_each else arg

    for i, x in enumerate(tensors):
        options = {key: entry(arg, i) for key, arg in kwargs.items()}
        x.copy_(functional([x], *(entry(arg, i) for arg in args), **options)[0])
    return tensors


def _scan(body: Any, carries: Sequence[Tensor], *operands: Any) -> Any:
    """Before torch 2.13, no gradient passes between steps through a carry whose first value needs none."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([carries, operands])):
        carries = [
            x
            if x.requires_grad or not (x.is_floating_point() or x.is_complex())
            else x.detach().requires_grad_()
            for x in carries
        ]
    return torch.ops.higher_order.scan(body, carries, *operands)
