"""Hands `flex_attention` and its backward to Inductor, which has the only fused kernels for them."""

import math
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusionfe import torch_private
from fusionfe.fx.editing import Before
from fusionfe.fx.traced import example, op_name, tensors_in, traced
from fusionfe.torch_private import compiling

_OPS = ("flex_attention", "flex_attention_backward")


class InductorCall:
    """Takes a list of the op's tensors and sizes, which it empties, and gives the results that are used."""

    def __init__(self, name: str, compiled: Callable[[list[Any]], Any]) -> None:
        self.__name__, self._compiled = name, compiled

    def __call__(self, operands: list[Any]) -> Any:
        return self._compiled(operands)


def hand_to_inductor(graph: Graph, options: Mapping[str, Any]) -> None:
    """Equal calls, as in the layers of a model, are compiled once. `options` are Inductor's."""
    compiled: dict[str, InductorCall | str] = {}
    failures: dict[str, Node] = {}
    for node in list(graph.nodes):
        if not torch_private.is_higher_order_op(node.target) or op_name(node) not in _OPS:
            continue
        picks = _picks(node)
        results = [pick for pick in picks if isinstance(traced(pick), torch.Tensor)]
        bodies = [x for x in node.all_input_nodes if isinstance(traced(x), GraphModule)]
        operands = [x for x in node.all_input_nodes if x not in bodies]
        operands = list(dict.fromkeys([*_symbols_in(operands), *operands]))
        module = _alone(operands, [node, *picks], results)
        if (key := _description(module)) not in compiled:
            compiled[key] = _compile(op_name(node), module, options)
        if isinstance(call := compiled[key], str):
            failures.setdefault(call, node)
            node.meta["outside_because"] = "Inductor could not compile it, so it stores all the scores"
            continue
        whole = Before(node).node(call, tuple(operands), list(map(traced, results)))
        whole.meta["outside_because"] = "Inductor compiles it"
        for position, result in enumerate(results):
            Before(result).replace_with(
                Before(node).node(operator.getitem, (whole, position), traced(result))
            )
        for pick in reversed([node, *picks]):
            if pick not in results:
                pick.replace_all_uses_with(None)
                graph.erase_node(pick)
        for body in bodies:
            if not body.users:
                graph.erase_node(body)
    for reason, node in failures.items():
        _warn(node, reason)


def _picks(node: Node) -> list[Node]:
    """The nodes that take its result apart. The gradients of captured tensors lie one level deeper."""
    users = [user for user in node.users if user.target is operator.getitem]
    return [x for user in users for x in (user, *_picks(user))]


def _symbols_in(operands: list[Node]) -> list[Node]:
    """A node for each symbol in their sizes. Inductor cannot work `n` out from a size of `2 * n`."""
    wanted = torch_private.free_symbols(list(map(traced, operands)))
    found: dict[Any, Node] = {}
    for given in operands[0].graph.find_nodes(op="placeholder"):
        size = traced(given)
        if isinstance(size, torch.SymInt) and torch_private.expression(size) in wanted:
            found.setdefault(torch_private.expression(size), given)
    return list(found.values())


def _alone(operands: list[Node], nodes: list[Node], results: list[Node]) -> GraphModule:
    graph = Graph()
    bodies: dict[str, GraphModule] = {}
    copies = {x: graph.placeholder(f"operand_{position}") for position, x in enumerate(operands)}
    for x, copy in copies.items():
        copy.meta["val"] = traced(x)
    for x in nodes[0].all_input_nodes:
        if x not in copies:
            bodies[name := f"body_{len(bodies)}"] = traced(x)
            copies[x] = graph.get_attr(name)
    for node in nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
    graph.output(tuple(copies[x] for x in results))
    return GraphModule(bodies, graph)


def _description(module: GraphModule) -> str:
    def described(x: Any) -> object:
        return (x.dtype, x.device, x.shape, x.stride(), x.storage_offset()) if tensors_in(x) else x

    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    # A body's own tensors do not show in its code.
    held = [id(x) for part in parts for x in tensors_in([*vars(part).values(), *part.buffers()])]
    given = [described(traced(x)) for x in module.graph.find_nodes(op="placeholder")]
    return repr(([part.code for part in parts], held, given))


def _compile(name: str, module: GraphModule, options: Mapping[str, Any]) -> InductorCall | str:
    """Or else the reason why it cannot be compiled."""
    fakes = [traced(x) for x in module.graph.find_nodes(op="placeholder")]
    try:
        return InductorCall(name, compiling.compile_with_inductor(module, fakes, options))
    except Exception as error:  # Inductor has many ways to say that it lacks a compiler or a kernel.
        return str(error).strip().partition("\n")[0]


def _warn(node: Any, reason: str) -> None:
    query, key = map(traced, node.args[:2])
    scores = math.prod(example(size) or 1 for size in (*query.shape[:-1], key.shape[-2]))
    warnings.warn(
        f"Inductor could not compile {op_name(node)} ({reason}). fusionfe runs it unfused, which skips "
        f"no masked block and stores several copies of all the scores, {scores * 4 / 1e6:.3g} MB each",
        stacklevel=1,
    )
