"""Makes the backward use the random values that the forward drew.

Under a memory budget the partitioner repeats any op in the backward, and only inside an activation checkpoint
does it restore the generator. That holds for torch 2.11 and 2.13.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusionfe import torch_private
from fusionfe.backend.workarounds.saving import Halves
from fusionfe.fx.editing import Before
from fusionfe.fx.report import source_line
from fusionfe.fx.seeds import draw_from_seed, is_seed
from fusionfe.fx.traced import is_random, op_name, traced
from fusionfe.torch_private import compiling

RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def keep_draws(halves: Halves, can_seed: Callable[[Node], bool]) -> None:
    """Saves each draw that both halves make, or else its seed."""
    in_forward = {node.name: node for node in halves.forward.graph.nodes}
    for again in list(halves.backward.graph.nodes):
        first = in_forward.get(again.name)
        if first is None or first.target is not again.target or not (_draws(again) or _is_opaque(again)):
            continue
        if can_seed(first) and not is_seed(first):
            first, again = draw_from_seed(first), draw_from_seed(again)
        if isinstance(traced(first), torch.Tensor):
            halves.save(first, again)
            continue
        for part in [user for user in again.users if isinstance(traced(user), torch.Tensor)]:
            saved = Before(first.next).node(operator.getitem, (first, part.args[1]), traced(part))
            halves.save(saved, part)
        if not again.users:
            halves.backward.graph.erase_node(again)
            halves.backward.recompile()


def refuse_draws_in_subgraphs(joint: GraphModule) -> None:
    """torch derives `cond` and `while_loop` by running their bodies again, with other random values."""
    nodes = [node for node in joint.graph.nodes if torch_private.is_higher_order_op(node.target)]
    drawing = list(filter(_draws, nodes))
    forward = [node for node in drawing if not compiling.is_in_backward(node)]
    if forward and len(forward) < len(drawing):
        where = f" ({line})" if (line := source_line(forward[0])) else ""
        raise RuntimeError(
            f"the body of {op_name(forward[0])}{where} draws random values, and torch's "
            "backward would draw others; draw them outside, and pass them in"
        )


def _draws(node: Any) -> bool:
    if torch_private.is_higher_order_op(node.target):
        names = [x.target for x in node.all_input_nodes if x.op == "get_attr"]
        bodies = [operator.attrgetter(name)(node.graph.owning_module) for name in names]
        nodes = [x for body in bodies if isinstance(body, GraphModule) for x in body.graph.nodes]
        return any(x.users and _draws(x) for x in nodes)
    if is_random(node.target) and "attention" in op_name(node):
        return bool(torch_private.bound_arguments(node.target, node.args, node.kwargs).get("dropout_p"))
    return is_random(node.target)


def _is_opaque(node: Any) -> bool:
    """A custom op need not say that it draws. It is repeated only where a checkpoint asks for that."""
    if not torch_private.is_op_overload(node.target) or node.meta.get("recompute") in RECOMPUTED:
        return False
    return node.target.namespace not in ("aten", "prims", "fusionfe") and "c10d" not in node.target.namespace
