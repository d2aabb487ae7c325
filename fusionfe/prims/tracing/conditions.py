"""Values that Python takes from tensors while tracing, which each later call works out again and compares.

Stock modules need them: `nn.Transformer` asks whether its mask is causal, and a loss checks its arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusionfe import torch_private
from fusionfe.fx.traced import is_random, leaves, tensors_in, traced

# Ops that update running statistics though their schemas do not say so, and one that is there to raise.
_UNDECLARED_EFFECTS = {
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}
_UNDECLARED_EFFECTS |= {"cudnn_batch_norm", "miopen_batch_norm", "_linalg_check_errors"}


@dataclass
class Condition:
    """`compute` takes the first `count` inputs of the graph, reads those at `read`, and changes none."""

    compute: Callable[..., torch.Tensor]
    count: int
    read: list[int]
    written: list[int]  # the inputs that the graph has written by then
    value: Any = None

    def evaluate(self, inputs: list[torch.Tensor]) -> Any:
        """None if a write would have changed what it reads."""
        storage = torch_private.storage_id()
        if {storage(inputs[i]) for i in self.read} & {storage(inputs[i]) for i in self.written}:
            return None
        with torch.no_grad(), torch_private.without_autocast():
            return self.compute(*inputs[: self.count]).item()


def condition_on(root: torch.nn.Module, result: Node) -> Condition | None:
    """The part of an unfinished graph that gives `result`, unless it is random."""
    inputs = result.graph.find_nodes(op="placeholder")
    needed, read, written = {result}, set(), set()
    for node in reversed(result.graph.nodes):
        read |= _storages(traced(node)) if node in needed else set()
        writes = _storages([traced(x) for x in _written_by(node)])
        written |= writes
        if node in needed or writes & read:
            needed.update([node, *node.all_input_nodes])
            read |= _storages([traced(x) for x in node.all_input_nodes])
    if any(is_random(node.target) for node in needed):
        return None
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in result.graph.nodes:
        if node in needed or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[result])
    return Condition(
        GraphModule(root, graph).forward,
        len(inputs),
        [position for position, node in enumerate(inputs) if node in needed],
        [position for position, node in enumerate(inputs) if _storages(traced(node)) & written],
    )


def may_have_effects(node: Node) -> bool:
    """Whether an op may do more than its schema says. Nothing is known of a custom op's writes."""
    if not torch_private.is_op_overload(node.target):
        return False
    namespace, name, _ = str(node.target).split(".")
    if namespace == "fusionfe" and name in ("execute", "execute_"):  # Definitions declare theirs.
        return False
    return name in _UNDECLARED_EFFECTS if namespace == "aten" else namespace not in ("prims", "profiler")


def _written_by(node: Node) -> list[Node]:
    if may_have_effects(node):
        return node.all_input_nodes
    if not torch_private.is_op_overload(node.target):
        return []
    return [
        x
        for x in leaves(torch_private.written_arguments(node.target, node.args, node.kwargs))
        if isinstance(x, Node)
    ]


def _storages(values: Any) -> set[int]:
    return {torch_private.storage_id()(x) for x in tensors_in(values) if torch_private.has_storage(x)}
