"""The bodies of `cond`, `while_loop`, `scan`, `map` and nested compile regions, which are lowered too."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from fusionfe import torch_private
from fusionfe.fx.decompositions import decompositions
from fusionfe.fx.host import Fused, Host
from fusionfe.fx.runner import Runner
from fusionfe.fx.traced import is_dense, memory_order, op_name, same, tensors_in, traced

REGION = "invoke_subgraph"
# Each calls its bodies on plain tensors. `flex_attention` and `associative_scan` call theirs under `vmap`.
_CALLERS = (REGION, "cond", "map_impl", "scan", "while_loop", "while_loop_stack_output")


def calls_bodies(node: Node) -> bool:
    return torch_private.is_higher_order_op(node.target) and op_name(node) in _CALLERS


def body_of(module: GraphModule, node: Node) -> GraphModule | None:
    """The graph that a node of `module` stands for, if it is only given to such ops."""
    if node.op != "get_attr" or not all(map(calls_bodies, node.users)):
        return None
    body = operator.attrgetter(str(node.target))(module)
    return body if isinstance(body, GraphModule) else None


def is_combining(node: Node) -> bool:
    """Whether it stands for the function of an `associative_scan`, which that op's rule reads."""
    return all(op_name(user) == "associative_scan" and user.args[0] is node for user in node.users)


def decomposed(body: GraphModule, fuse_random: bool) -> GraphModule:
    """Traced again on its own. While its op was traced, that op's checks could have refused the parts."""
    inputs = [traced(node) for node in body.graph.find_nodes(op="placeholder")]
    tensors = tensors_in(inputs)
    # A second trace would make new symbols for sizes that depend on data.
    makes_sizes = any(
        node.meta.get("unbacked_bindings")
        for part in body.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
    )
    if not tensors or makes_sizes or any(x is None for x in inputs):
        return body
    with torch_private.fake_mode_of(tensors[0]), torch.no_grad(), torch_private.without_autocast():
        # One tensor may stand for several inputs.
        inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        return torch_private.trace_again(_AsTraced(body).run, inputs, decompositions(fuse_random))


class _AsTraced(Interpreter):
    """The parts of an op may lay its result out otherwise, and later views rely on the traced strides."""

    def run_node(self, node: Node) -> Any:
        result, like = super().run_node(node), traced(node)
        if node.op != "call_function" or not torch_private.has_strides(like) or not is_dense(like):
            return result
        steps = zip(like.shape, like.stride(), result.stride())
        if all(same(size, 1) or same(wanted, found) for size, wanted, found in steps):
            return result
        order = memory_order(like)
        laid_out = result.permute(order).clone(memory_format=torch.contiguous_format)
        return laid_out.permute([order.index(dim) for dim in range(like.ndim)])


class Body:
    """What torch's op calls in place of the graph."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._run = Runner(host)

    def __call__(self, *args: Any) -> Any:
        return self._run(list(args))

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self.host,)


def fused_calls(host: Host) -> Iterator[Fused]:
    """With those of its bodies."""
    yield from (step.target for step in host.steps if isinstance(step.target, Fused))
    for constant in host.constants.values():
        if isinstance(constant, Body):
            yield from fused_calls(constant.host)
