"""Helpers for rewriting a traced graph."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.fx.traced import is_view, plain, tensors_in, traced

T = TypeVar("T")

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


def picks(node: Node, position: int) -> list[Node]:
    """The nodes that stand for one of its several results."""
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == position]


def source(node: Node, *skipped: Any) -> Node:
    """The node of which this one is a view, looking also through calls of `skipped`."""
    while is_view(node.target) or node.target in skipped:
        node = node.all_input_nodes[0]
    return node


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """With the starts themselves."""
    found, stack = set(), list(starts)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += neighbours(node)
    return found


def views_of(node: Node) -> set[Node]:
    """With the node itself."""
    return reachable([node], lambda x: [user for user in x.users if is_view(user.target)])


class Before:
    """Adds nodes in front of one that is being rewritten."""

    def __init__(self, anchor: Node, like: Node | None = None) -> None:
        """The new nodes inherit from `like`, which by default is the anchor."""
        self._anchor, self._like = anchor, like or anchor

    def node(self, target: Callable[..., Any], args: tuple[Any, ...], value: Any, **kwargs: Any) -> Node:
        with self._anchor.graph.inserting_before(self._anchor):
            node = self._anchor.graph.call_function(target, args, kwargs)
        node.meta.update(
            {key: self._like.meta[key] for key in _INHERITED if key in self._like.meta}, val=value
        )
        return node

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """A node whose fake value is found by running the op."""
        mode = torch_private.fake_mode_of(tensors_in(traced(self._like))[0])
        with mode, torch_private.python_dispatcher():
            return self.node(op, args, op(*map_arg(args, traced), **kwargs), **kwargs)

    def reshaped(self, x: Node, shape: list[int]) -> Node:
        if list(traced(x).shape) == shape:
            return x
        if not traced(x).is_contiguous():
            x = self.call(torch.ops.aten.clone.default, x, memory_format=torch.contiguous_format)
        return self.call(torch.ops.aten.view.default, x, shape)

    def trace(self, function: Callable[..., Any], operands: Sequence[Node], decompositions: Any) -> Any:
        """Adds the ops that the function calls on these nodes' values, and gives the nodes of its result."""
        fakes = list(map(traced, operands))
        with (
            torch_private.fake_mode_of(tensors_in(fakes)[0]),
            torch.no_grad(),
            torch_private.without_autocast(),
        ):
            fakes = [
                x.detach() if isinstance(x, torch.Tensor) else x for x in fakes
            ]  # Two may be one tensor.
            graph = torch_private.trace_again(function, fakes, decompositions).graph
        graph.eliminate_dead_code()
        copies = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.node(node.target, args, traced(node), **kwargs)
        return map_arg(outputs(graph), copies.__getitem__)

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
