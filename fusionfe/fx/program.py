"""Turns a traced graph into a Python function that runs its definitions and the eager calls between them."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fusionfe import torch_private
from fusionfe.definition import FusionDefinition
from fusionfe.executor.dispatch import executor_for
from fusionfe.fx.placement import Place, Placement, Region, has_effects, is_write
from fusionfe.fx.recording import blame, is_host_number, record
from fusionfe.fx.report import GraphReport, LeftToAten, publish, source_line
from fusionfe.fx.traced import SYMBOLIC, formula, op_name, plain, traced
from fusionfe.records.program import RecordError

Program = Callable[[list[Any]], Any]
_IN_PLACE_VIEWS = {
    "aten.as_strided_",
    "aten.detach_",
    "aten.squeeze_",
    "aten.t_",
    "aten.transpose_",
    "aten.unsqueeze_",
}


@dataclass(frozen=True)
class Lowered:
    """A traced graph as data, with no fake value in it. This is what the disk cache stores."""

    host: GraphModule  # calls of `Fused`, of `Formula` and of eager ops
    report: GraphReport

    def start(self) -> Program:
        """A function of one list of arguments, which it empties so that each is freed after its last use."""
        publish(self.report)
        return self.host.forward


def lower(module: GraphModule, kind: str, **settings: Any) -> Program:
    return lowered(module, kind, **settings).start()


def lowered(module: GraphModule, kind: str, *, strict: bool = False, fuse_random: bool = True) -> Lowered:
    """The graph's nodes must carry their fake values. With `strict`, an op left to ATen is an error."""
    _tidy(module)
    placement = Placement(module.graph, fuse_random)
    left = tuple(LeftToAten(op_name(n), reason, source_line(n)) for n, reason in placement.reasons.items())
    if strict and left:
        listed = dict.fromkeys(f"{x.op}: {x.reason}" + (f" ({x.line})" if x.line else "") for x in left)
        raise RuntimeError("fusionfe was asked to fuse every op, but cannot fuse\n  " + "\n  ".join(listed))
    host = _Host(module, placement)
    for step in placement.steps:
        if isinstance(step, Region):
            host.add_region(step)
        else:
            host.add_call(step)
    fused = Counter(
        op_name(node)
        for node, place in placement.places.items()
        if place in (Place.FUSED, Place.WRITE) and node.target is not operator.getitem
    )
    return Lowered(host.finish(), GraphReport(kind, fused, left, tuple(host.definitions)))


def _tidy(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            node.meta["val"] = operator.attrgetter(node.target)(module)
        elif is_write(node):
            node.replace_all_uses_with(node.args[0])
        elif op_name(node) in _IN_PLACE_VIEWS and not _changes_a_given_tensor(node):
            # Later users take this node, not its argument, so a plain view serves them as well.
            node.target = operator.attrgetter(str(node.target).replace("_.", "."))(torch.ops)
        elif op_name(node) == "aten._assert_tensor_metadata":  # Tracing has checked it.
            module.graph.erase_node(node)
        elif op_name(node) == "aten.lift_fresh_copy" and _is_number_for_the_gpu(node):
            node.replace_all_uses_with(node.args[0])  # Nothing can change the constant, so it needs no copy.
    module.graph.eliminate_dead_code(lambda node: has_effects(node) or node.is_impure())


def _is_number_for_the_gpu(node: Node) -> bool:
    """`x[0] = 3` on a CUDA tensor is traced with the 3 in a 0-d CPU tensor."""
    value, results = node.meta["val"], [user.meta.get("val") for user in node.users]
    return value.is_cpu and not value.ndim and all(getattr(x, "is_cuda", False) for x in results)


def _changes_a_given_tensor(node: Node) -> bool:
    while torch_private.is_op_overload(node.target) and torch_private.mutates_arguments(node.target):
        node = node.all_input_nodes[0]
    return node.op != "call_function"


class _Host:
    """Builds the graph that runs in Python."""

    def __init__(self, module: GraphModule, placement: Placement) -> None:
        self.definitions: list[FusionDefinition] = []
        self._module = module
        self._placement = placement
        self._graph = Graph()
        self._nodes: dict[Node, Node] = {}
        self._numbers: dict[Any, Node] = {}  # by SymPy expression
        self._readable: dict[
            Any, tuple[Node, str, tuple[int, ...]]
        ] = {}  # numbers that a tensor's method gives
        arguments = self._graph.placeholder("arguments")
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            self._bind(node, self._graph.call_function(operator.getitem, (arguments, position)))
        self._graph.call_method("clear", (arguments,))

    def add_call(self, node: Node) -> None:
        operand = self._as_written if op_name(node) == "aten._assert_scalar" else self._value
        self._bind(node, self._copy(node, operand))

    def add_region(self, region: Region) -> None:
        if not region.outputs and not any(map(is_write, region.nodes)):  # Only its sizes were wanted.
            return
        definition, sources, calls = record(region, self._placement)
        self.definitions.append(definition)
        inputs = []
        for source in sources:
            if not isinstance(source, Node):
                inputs.append(self._number(source))
            elif is_host_number(source, region):
                inputs.append(self._graph.call_method("item", (self._value(source),)))
            else:
                inputs.append(self._value(source))
        # Made by a node of its own, the list is the only owner of each input that is not needed again.
        boxed = self._graph.call_function(list, (tuple(inputs),))
        results = self._graph.call_function(Fused(definition, calls, region.device), (boxed,))
        for position, node in enumerate(region.outputs):
            self._bind(node, self._graph.call_function(operator.getitem, (results, position)))

    def finish(self) -> GraphModule:
        (output,) = self._module.graph.find_nodes(op="output")
        results = {node: self._value(node) for node in output.all_input_nodes}
        for node, host in results.items():
            if isinstance(traced(node), torch.Tensor) and node.op != "placeholder":
                results[node] = self._graph.call_function(torch_private.not_a_view, (host,))
        self._graph.output(map_arg(output.args[0], results.__getitem__))
        return GraphModule(self._module, self._graph)

    def _copy(self, node: Node, operand: Callable[[Node], Any]) -> Node:
        args, kwargs = map_arg(node.args, operand), map_arg(node.kwargs, operand)
        return self._graph.create_node(node.op, node.target, args, kwargs)

    def _as_written(self, node: Node) -> Any:
        """For a run-time check. Tracing has assumed that it holds, so its expression may be just `True`."""
        is_number = self._placement.places[node] is Place.NUMBER
        tensors = [x for x in node.all_input_nodes if isinstance(traced(x), torch.Tensor)]
        if is_number and all(x in self._nodes for x in tensors):
            return self._copy(node, self._as_written)
        return self._value(node)

    def _bind(self, node: Node, host: Node) -> None:
        self._nodes[node] = host
        value = traced(node)
        if isinstance(value, SYMBOLIC):
            expression = torch_private.expression(value)
            self._numbers.setdefault(expression, host)
            if op_name(node) == "aten._local_scalar_dense" and getattr(expression, "is_Equality", False):
                # A bool that is read from a tensor is traced as `symbol == 1`.
                self._numbers.setdefault(expression.lhs, self._graph.call_function(int, (host,)))
        elif torch_private.has_strides(value):
            numbers: list[Any] = [(size, "size", (dim,)) for dim, size in enumerate(value.shape)]
            numbers += [(stride, "stride", (dim,)) for dim, stride in enumerate(value.stride())]
            for number, method, args in [*numbers, (value.storage_offset(), "storage_offset", ())]:
                if isinstance(number, torch.SymInt):
                    self._readable.setdefault(torch_private.expression(number), (host, method, args))

    def _value(self, node: Node) -> Any:
        if self._placement.places[node] is Place.NUMBER:
            number = plain(traced(node))
            return self._number(torch_private.expression(number)) if isinstance(number, SYMBOLIC) else number
        missing: list[Node] = []  # views and constants
        first: Any = node
        while first is not None and first not in self._nodes:
            missing.append(first)
            first = next(iter(first.all_input_nodes), None)
        for step in reversed(missing):
            self.add_call(step)
        return self._nodes[node]

    def _number(self, expression: Any) -> Node:
        if expression in self._numbers:
            return self._numbers[expression]
        if expression in self._readable:
            tensor, method, args = self._readable[expression]
            with self._graph.inserting_after(tensor):  # Any later, it would keep the tensor alive.
                host = self._graph.call_method(method, (tensor, *args))
        else:
            symbols = sorted(expression.free_symbols, key=str)
            if unknown := [s for s in symbols if s not in self._numbers and s not in self._readable]:
                raise RuntimeError(f"no argument of the traced graph gives the size {unknown[0]}")
            host = self._graph.call_function(formula(expression, *symbols), tuple(map(self._number, symbols)))
        self._numbers[expression] = host
        return host


class Fused:
    """Runs one definition on a list of inputs, which it empties. `calls` is as in `Recorded`."""

    __name__ = "run_definition"

    def __init__(
        self, definition: FusionDefinition, calls: list[tuple[str, str]], device: torch.device
    ) -> None:
        self.definition, self.calls, self.device = definition, calls, device
        self.executor = executor_for(definition.program)

    def __call__(self, inputs: list[Any]) -> list[torch.Tensor]:
        try:
            return self.executor.run(inputs, None, self.device, consume=True)
        except RecordError as error:
            message = blame(error.reason, *self.calls[error.position])
            raise RecordError(message, error.position, error.reason) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.definition, self.calls, self.device)
