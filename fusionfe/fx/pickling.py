"""Pickles graphs, ops and definitions, without the fake values that tracing has left on them."""

import functools
import importlib
import io
import operator
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from fusionfe import torch_private
from fusionfe.fx.report import SOURCE_PATH, SourceLine
from fusionfe.records.program import Program, Record
from fusionfe.records.recorder import Recorder


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    with torch_private.plain_tensors():
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def loads(data: bytes, moved: Mapping[str, str] | None = None) -> Any:
    """`moved` gives the present path of source files, by the one that they had."""
    with torch_private.plain_tensors(), torch.inference_mode(False):
        return _Unpickler(data, moved or {}).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, moved: Mapping[str, str]) -> None:
        super().__init__(io.BytesIO(data))
        self._moved = moved

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_moved_line, self._moved) if found is SourceLine else found


def _moved_line(moved: Mapping[str, str], line: str) -> SourceLine:
    return SourceLine(SOURCE_PATH.sub(lambda path: moved.get(path[0], path[0]), line))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, SourceLine):
            return SourceLine, (str(value),)
        if isinstance(value, Record):
            file, _, line = value.line.rpartition(":")
            return _record, (value.op, value.args, value.results, value.types, sys.intern(file), int(line))
        if isinstance(value, Recorder):  # Its records load faster than the stored format would.
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, Program):  # Its hash differs between processes.
            return Program, (value.records,)
        if isinstance(value, GraphModule):  # torch would store its code, and trace that again.
            return _module, (_attributes(value), value.graph)
        if isinstance(value, Graph):
            return _graph, (_nodes(value),)
        if torch_private.is_op_overload(value) or torch_private.is_op_packet(value):
            return _op, (str(value),)
        if torch_private.is_higher_order_op(value):
            if "triton" in value.name():
                raise pickle.PicklingError("a Triton kernel is known only by its number in this process")
            return _op, (f"higher_order.{value.name()}", type(value).__module__)
        # Some of torch's functions, such as `F.max_pool2d`, are closures.
        if isinstance(value, FunctionType) and "<locals>" in value.__qualname__ and is_importable(value):
            return _imported, (value.__module__, value.__name__)
        return NotImplemented


def is_importable(function: Any) -> bool:
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _op(name: str, defined_in: str = "torch") -> Any:
    importlib.import_module(defined_in)
    return operator.attrgetter(name)(torch.ops)


def _record(op: str, args: Any, results: Any, types: Any, file: str, line: int) -> Record:
    return Record(op, args, results, types, (_code_at(file, line), -1))


@functools.lru_cache(maxsize=64)
def _code_at(file: str, line: int) -> Any:
    return compile("", file, "exec").replace(co_firstlineno=line)


def _attributes(module: GraphModule) -> dict[str, Any]:
    names: list[Any] = [node.target for node in module.graph.nodes if node.op in ("get_attr", "call_module")]
    return {name: operator.attrgetter(name)(module) for name in names}


def _module(attributes: dict[str, Any], graph: Graph) -> GraphModule:
    return GraphModule(attributes, graph)


@dataclass(frozen=True)
class _Use:
    position: int


def _nodes(graph: Graph) -> list[tuple[Any, ...]]:
    uses = {node: _Use(position) for position, node in enumerate(graph.nodes)}
    use: Any = uses.__getitem__
    return [(n.op, n.target, map_arg(n.args, use), map_arg(n.kwargs, use), n.name) for n in graph.nodes]


def _graph(listed: list[tuple[Any, ...]]) -> Graph:
    graph = Graph()
    nodes: list[Node] = []
    for op, target, args, kwargs, name in listed:
        args, kwargs = map_aggregate((args, kwargs), lambda x: nodes[x.position] if type(x) is _Use else x)
        nodes.append(graph.create_node(op, target, args, kwargs, name=name))
    return graph
