"""Finds the in-place updates and aliases in Dynamo's graph that torch's tracing would silently get wrong.

torch 2.11 and 2.13 need this; `tests/backend/test_workarounds.py` shows when a check can go.
"""

import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from fusionfe import torch_private
from fusionfe.fx.traced import NORMS, has_unknown_size, is_dense, leaves

RESHAPES = ("flatten", "ravel", "reshape", "reshape_as")
_OPERATORS = (
    "setitem",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "ixor",
    "ilshift",
    "irshift",
)
_NO_WRITES = ("and_", "or_", "not_", "is_", "requires_grad_", "detach_")


class Untraceable(Exception):
    """Names what tracing would get wrong."""


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else ""


def tensor_of(node: Any) -> torch.Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if torch_private.has_strides(value) else None


def aliases(node: Any) -> list[Node]:
    """The node of a tensor, then that of which it is a view or an update, and so on."""
    if (x := tensor_of(node)) is None:
        return []
    storage = torch_private.storage_id()

    def is_alias(value: Any) -> bool:
        return any(torch_private.has_strides(y) and storage(y) == storage(x) for y in leaves(value))

    chain = []
    while node is not None:
        chain.append(node)
        operands = [node.kwargs["out"]] if isinstance(node.kwargs.get("out"), Node) else node.all_input_nodes
        node = next((n for n in operands if is_alias(n.meta.get("example_value"))), None)
    return chain


def _is_host_double(x: torch.Tensor | None) -> bool:
    return x is not None and x.is_cpu and not x.ndim and x.dtype is torch.float64


def _destinations(node: Node) -> list[Node]:
    """Those that the node may write to. A version counter misses `_foreach` ops and running statistics."""
    name, operands = name_of(node), []
    if torch_private.is_op_overload(node.target):
        operands = torch_private.written_arguments(node.target, node.args, node.kwargs)
    elif node.target in NORMS:
        named = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
        if named.get(NORMS[node.target], node.target is F.instance_norm):
            operands = [named.get("running_mean"), named.get("running_var")]
    elif _is_in_place(name) or node.kwargs.get("inplace"):
        operands = list(node.args if name.startswith(("_fused", "_amp")) else node.args[:1])
    return [n for n in leaves([operands, node.kwargs.get("out")]) if tensor_of(n) is not None]


def _is_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name.strip("_") in _OPERATORS
    return name in _OPERATORS or (name.endswith("_") and name not in _NO_WRITES)


def check_updates(graph: Graph) -> None:
    records_gradients = torch.is_grad_enabled()
    updated_slices: set[Node] = set()
    for write in graph.nodes:
        if name_of(write) == "_set_grad_enabled":
            records_gradients = bool(write.args[0])
        for destination in _destinations(write):
            x = destination.meta["example_value"]
            is_tracked_view = records_gradients and x.requires_grad and torch_private.is_view(x)
            if is_tracked_view and name_of(write).startswith("_foreach"):
                raise Untraceable("the gradient of a `_foreach` update of a view")
            chain = aliases(destination)
            # The slice's new value is dense, and the reshape may have to copy that.
            if chain[-1] in updated_slices and any(name_of(node) in RESHAPES for node in chain):
                raise Untraceable("an update through a reshape of an updated slice")
            base = tensor_of(chain[-1])
            if base is not None and not has_unknown_size(base) and not is_dense(base):
                updated_slices.add(chain[-1])
            for node in chain:
                if name_of(node) == "unfold":  # Elements outside the windows would become zero.
                    raise Untraceable("an update through `unfold`")
                # It would be taken for a constant float.
                if node.op == "placeholder" and _is_host_double(tensor_of(node)):
                    raise Untraceable("an update of a 0-d float64 CPU tensor")
    for result in tracked_aliases(graph, graph.find_nodes(op="placeholder")):
        if any(name_of(node) in ("detach", "_get_data_attr") for node in aliases(result)):
            raise Untraceable("the gradient of a detached tensor that is updated and returned")


def check_custom_gradients(graph: Graph) -> None:
    """Results that share memory are made again from their base, past any custom gradient in between."""
    for result in tracked_aliases(graph, graph.find_nodes(op="placeholder")):
        *steps, base = aliases(result)
        names = [name_of(node) for node in steps]
        # From torch 2.11 on, a function gives a tuple. A `getitem` of anything else takes a view.
        made_by = (
            names[1:2] if names[:1] == ["getitem"] and tensor_of(steps[0].args[0]) is None else names[:1]
        )
        if base.op == "placeholder" and made_by == ["autograd_function_apply"]:
            continue  # Tracing knows this one: an argument that comes back through a function.
        if "register_hook" in names or "autograd_function_apply" in names:
            raise Untraceable("a hook or an `autograd.Function` between tensors that share memory")


def written_inputs(graph: Graph) -> list[int]:
    """The positions of those that were written, or share a storage with one that was."""
    storage = torch_private.storage_id()
    parts: Any = graph.owning_module.modules() if graph.owning_module else ()
    graphs = {graph, *(part.graph for part in parts if isinstance(part, GraphModule))}
    destinations = (n for part in graphs for node in part.nodes for n in _destinations(node))
    named = {storage(n.meta["example_value"]) for n in destinations}
    inputs = enumerate(map(tensor_of, graph.find_nodes(op="placeholder")))
    return [i for i, x in inputs if x is not None and (storage(x) in named or torch_private.was_written(x))]


def tracked_aliases(graph: Graph, among: Sequence[Node] = ()) -> list[Node]:
    """The results that need gradients, and share memory with another result or with one of `among`."""
    (output,) = graph.find_nodes(op="output")
    storage = torch_private.storage_id()
    tensors = {node: x for node in (*output.all_input_nodes, *among) if (x := tensor_of(node)) is not None}
    sharing = Counter(map(storage, tensors.values()))
    tracked = (node for node in output.all_input_nodes if node in tensors and tensors[node].requires_grad)
    return [node for node in tracked if sharing[storage(tensors[node])] > 1]
