"""Replaces calls in Dynamo's graph that torch would trace wrongly by calls with eager's meaning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusionfe import torch_private
from fusionfe.backend.workarounds.pitfalls import name_of
from fusionfe.custom_op.calls import call_definition
from fusionfe.fx.resize import resize, resize_name
from fusionfe.fx.traced import tensors_in


def substitute_calls(module: GraphModule) -> None:
    for part in module.modules():  # A checkpointed region is a graph of its own.
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            if name := resize_name(node.target):
                node.target, node.args = resize, (name, *node.args)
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
