"""What the forward hands to the backward where the partitioner's own choice would be wrong."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusionfe.backend.workarounds.pitfalls import Untraceable
from fusionfe.fx.editing import Before, calls, outputs, source, writes
from fusionfe.fx.traced import SYMBOLIC, is_view, traced
from fusionfe.torch_private import compiling

aten = torch.ops.aten
_IS_BUFFER = "is_updated_by_backward"


def check_gradients_are_only_read(joint: Graph) -> None:
    """The partitioner drops such a write, and AOTAutograd may hand the backward a copy of the gradient."""
    for write in calls(joint, aten.copy_.default):
        dest = source(write.all_input_nodes[0], aten.copy_.default)
        if dest.op == "placeholder" and compiling.is_gradient(dest):
            raise Untraceable("a backward's in-place update of the gradient that it is given")


def separate_backward_buffers(joint: Graph) -> dict[Node, Node]:
    """For each input that the backward writes to, a placeholder through which the backward reaches it.

    The joint graph assumes that the backward follows its forward at once. But other calls may update the
    buffer in between, so its value in the forward and its value in the backward are two things.
    """
    copies: list[Any] = list(calls(joint, aten.copy_.default))
    for write in copies:
        if compiling.is_in_backward(write):
            write.replace_all_uses_with(write.args[0])
    buffers: dict[Node, Node] = {}
    in_backward: dict[Node, Node] = {}  # for each node that is a buffer as the forward leaves it
    for write in filter(compiling.is_in_backward, copies):
        buffer = source(write.args[0], aten.copy_.default)
        if buffer.op == "placeholder" and buffer not in buffers and not compiling.is_gradient(buffer):
            buffers[buffer] = compiling.add_backward_input(joint, traced(buffer))
            earlier = [x for x in copies if x.args[0] is buffer and not compiling.is_in_backward(x)]
            latest = (earlier[-1], earlier[-1].args[1]) if earlier else (buffer,)
            in_backward |= dict.fromkeys(latest, buffers[buffer])
            write.update_arg(0, buffers[buffer])

    def reached(node: Any) -> Node:
        if node not in in_backward and is_view(node.target) and reached(node.args[0]) is not node.args[0]:
            with joint.inserting_after(node):
                in_backward[node] = joint.node_copy(node)
            in_backward[node].update_arg(0, reached(node.args[0]))
            in_backward[node].meta.pop("recompute", None)
        return in_backward.get(node, node)

    for node in list(filter(compiling.is_in_backward, joint.nodes)) if buffers else ():
        for operand in node.all_input_nodes if node.op == "call_function" else ():
            node.replace_input_with(operand, reached(operand))
    return buffers


def backward_buffers(forward: Graph) -> list[int]:
    """The positions of the inputs that the backward writes to."""
    buffers = {node.args[0] for node in calls(forward, aten.alias.default) if _IS_BUFFER in node.meta}
    return [position for position, x in enumerate(forward.find_nodes(op="placeholder")) if x in buffers]


class Halves:
    """A partitioned graph.

    After its results the forward returns the saved tensors, then the saved sizes. The backward takes those
    sizes, then those tensors, then the gradients.
    """

    def __init__(self, joint: GraphModule, inputs: Any, num_fwd_outputs: int, **options: Any) -> None:
        self.forward, self.backward = compiling.min_cut_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
        )
        self._first_saved = num_fwd_outputs

    def save(self, node: Node, replacing: Node, *, is_last: bool = False) -> None:
        """The backward gets a node of the forward in place of one of its own."""
        results = list(outputs(self.forward.graph))
        saved = [traced(x) for x in results[self._first_saved :]]
        index = sum(isinstance(x, torch.Tensor) for x in saved) if is_last else 0
        results.insert(self._first_saved + index, node)
        self._return(results)

        graph = self.backward.graph
        before = index + sum(isinstance(x, SYMBOLIC) for x in saved)
        with graph.inserting_before(list(graph.nodes)[before]):
            given = graph.placeholder(f"saved_{node.name}")
        given.target = given.name
        given.meta["val"] = traced(node)
        replacing.replace_all_uses_with(given)
        graph.erase_node(replacing)
        self.backward.recompile()

    def save_old_values(self, written: set[str]) -> None:
        """The partitioner may save an input that is then updated, such as a queue that was cloned."""
        graph = self.forward.graph
        results = list(outputs(graph))
        first_write = min([*writes(graph), *graph.find_nodes(op="output")])
        for position, node in enumerate(results[self._first_saved :], self._first_saved):
            if source(node).op == "placeholder" and source(node).name in written:
                edit = Before(max(node.next, first_write))
                results[position] = edit.node(aten.clone.default, (node,), traced(node).clone())
        self._return(results)

    def pass_buffer(self, name: str, stand_in: str) -> None:
        """The backward gets the caller's very tensor, of which a saved-tensor hook could make a copy."""
        (buffer,) = [x for x in self.forward.graph.find_nodes(op="placeholder") if x.name == name]
        (given,) = [x for x in self.backward.graph.find_nodes(op="placeholder") if x.name == stand_in]
        edit = Before(self.forward.graph.find_nodes(op="output")[0])
        alias = edit.node(aten.alias.default, (buffer,), traced(buffer))
        alias.meta[_IS_BUFFER] = True
        if not compiling.traces_backward_again():  # Compiled autograd would lose it.
            compiling.save_by_reference(alias)
        self.save(alias, given, is_last=True)

    def _return(self, results: list[Any]) -> None:
        self.forward.graph.find_nodes(op="output")[0].args = (tuple(results),)
        self.forward.recompile()
