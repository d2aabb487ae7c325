"""Finds the in-place updates in Dynamo's graph that torch's tracing would silently get wrong."""

from typing import Any

import torch
from torch.fx import Graph, Node

from fusionfe import torch_private

_OPERATORS = {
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
}


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else ""


def _tensor(node: Any) -> torch.Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) and torch_private.has_storage(value) else None


def _is_host_double(x: torch.Tensor) -> bool:
    return x.is_cpu and not x.ndim and x.dtype is torch.float64


def untraceable_update(graph: Graph) -> str | None:
    """Names the first such update."""
    storage = torch_private.storage_id()
    for write in graph.nodes:
        name = _name(write)
        node: Any = write.args[0] if write.args else None
        written = _tensor(node) if name in _OPERATORS or name.endswith("_") else None
        if written is None or not torch_private.was_written(written):
            continue
        while (x := _tensor(node)) is not None and storage(x) == storage(written):
            if _name(node) == "unfold":  # Elements outside the windows would become zero.
                return "an update through `unfold`"
            if node.op == "placeholder" and _is_host_double(x):  # It would be taken for a constant float.
                return "an update of a 0-d float64 CPU tensor"
            node = node.args[0] if node.args else None
    return None
