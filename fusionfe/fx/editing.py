"""Helpers for rewriting a traced graph."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.fx.traced import is_view, plain, tensors_in, traced

# What a new node inherits from the one it replaces: its source line, and how the partitioner must treat it.
_INHERITED = ("stack_trace", "recompute", "ac_graph_id", "partitioner_tag", "custom", "from_node")


def calls(graph: Graph, *targets: Any) -> Iterator[Node]:
    """The nodes that call one of the targets. The caller may add and erase nodes meanwhile."""
    for target in targets:
        yield from graph.find_nodes(op="call_function", target=target)


def writes(graph: Graph) -> list[Node]:
    """The updates of inputs at the end of a functional graph: `copy_`, and `set_` for `x.data = y`."""
    ops = (node for node in graph.nodes if torch_private.is_op_overload(node.target))
    return [node for node in ops if torch_private.mutates_arguments(node.target)]


def outputs(graph: Graph) -> Any:
    return graph.find_nodes(op="output")[0].args[0]


def source(node: Node, *skipped: Any) -> Node:
    """The node of which this one is a view, looking also through calls of `skipped`."""
    while is_view(node.target) or node.target in skipped:
        node = node.all_input_nodes[0]
    return node


class Before:
    """Adds nodes in front of one that is being rewritten."""

    def __init__(self, anchor: Node) -> None:
        self._anchor = anchor

    def node(self, target: Callable[..., Any], args: tuple[Any, ...], value: Any, **kwargs: Any) -> Node:
        with self._anchor.graph.inserting_before(self._anchor):
            node = self._anchor.graph.call_function(target, args, kwargs)
        node.meta.update(
            {key: self._anchor.meta[key] for key in _INHERITED if key in self._anchor.meta}, val=value
        )
        return node

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """A node whose fake value is found by running the op."""
        mode = torch_private.fake_mode_of(tensors_in(traced(self._anchor))[0])
        with mode, torch_private.python_dispatcher():
            return self.node(op, args, op(*map_arg(args, traced), **kwargs), **kwargs)

    def sizes(self, x: Node) -> list[Any]:
        """As arguments, these carry x's sizes into a backward graph that does not get x."""
        sizes = [plain(size) for size in traced(x).shape]
        for dim, size in enumerate(sizes):
            if not isinstance(size, int):
                sizes[dim] = self.node(torch.ops.aten.sym_size.int, (x, dim), size)
                sizes[dim].meta.pop("recompute", None)
        return sizes

    def replace_with(self, node: Node) -> None:
        self._anchor.replace_all_uses_with(node)
        self._anchor.graph.erase_node(self._anchor)
