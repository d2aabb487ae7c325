"""Records one region of a traced graph as a definition."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusionfe.definition import FusionDefinition
from fusionfe.fx.placement import Place, Placement, Region
from fusionfe.fx.report import source_line
from fusionfe.fx.rules import Result, rule_for
from fusionfe.fx.rules.views import BY_STRIDES, restrided
from fusionfe.fx.traced import arguments, memory_order, op_name, plain, shape_of, traced, widened
from fusionfe.fx.values import Recorder, Value


class Recorded(NamedTuple):
    definition: FusionDefinition
    sources: list[Any]  # for each input, the node or the SymPy expression that supplies it
    calls: list[tuple[str, str]]  # for each record, the traced op and its source line


def record(region: Region, placement: Placement) -> Recorded:
    calls: list[tuple[str, str]] = []
    with FusionDefinition() as definition:
        recorder = Recorder(definition)
        lowering = _Lowering(recorder, region, placement)
        steps = (
            (lowering.add_input, region.inputs),
            (lowering.add, region.nodes),
            (lowering.add_output, region.outputs),
        )
        for add, nodes in steps:
            for node in nodes:
                call = op_name(node), source_line(node)
                try:
                    add(node)
                except (TypeError, RuntimeError) as error:
                    reason, named, _ = str(error).partition("\n  in ")
                    error.args = (blame(reason, *call),) if named else error.args
                    raise
                calls += [call] * (recorder.count() - len(calls))
    return Recorded(definition, recorder.sources, calls)


def blame(reason: str, op: str, line: str) -> str:
    """An error's message. A record's own line is that of whatever started the compiler, often in torch."""
    return f"{reason}\n  in {op}" + (f" at {line}" if line else "")


def is_host_number(node: Node, region: Region) -> bool:
    """A 0-d CPU tensor beside GPU tensors, which a definition takes as a scalar."""
    return traced(node).device != region.device


class _Lowering:
    def __init__(self, recorder: Recorder, region: Region, placement: Placement) -> None:
        self.values: dict[Node, Any] = {}
        self._recorder = recorder
        self._region = region
        self._placement = placement
        self._owned: set[Value] = set()  # the storage of the nodes so far

    def add_input(self, node: Node) -> None:
        like, recorder = traced(node), self._recorder
        if is_host_number(node, self._region):
            self._bind(node, recorder.full([], recorder.scalar_input(node, like.dtype), like.dtype))
        else:
            self._bind(node, recorder.tensor_input(node, like))

    def add_output(self, node: Node) -> None:
        self._recorder.definition.add_output(self.values[node].handle)

    def add(self, node: Node) -> None:
        place = self._placement.places[node]
        if place is Place.WRITE:
            dest, source = arguments(node, self._read)[0][:2]
            if not isinstance(source, Value):
                source = self._recorder.full([], source, dest.dtype)
            elif source.traced.dtype != dest.dtype:
                source = source.rounded()
            self._recorder.ops.copy_to(dest.handle, source.handle)
            return
        is_call = place is Place.LIBRARY and node.target is not operator.getitem
        result = self._library_call(node) if is_call else self._apply(node)
        if place is Place.FUSED and isinstance(result, Value):
            result = self._as_traced(result, node)
        self._bind(node, result)

    def _bind(self, node: Node, result: Any) -> None:
        if isinstance(result, Value):
            result = Value(self._recorder, result.handle, shape_of(traced(node)), result.dtype, result.base)
            result.traced = traced(node)
            self._owned.add(result.base)
        self.values[node] = result

    def _operand(self, node: Node) -> Any:
        views: list[Node] = []
        first = node
        while first not in self.values and self._placement.places[first] is Place.VIEW:
            views.append(first)
            first = first.all_input_nodes[0]
        for view in reversed(views):
            if op_name(view) in BY_STRIDES:
                self._bind(view, restrided(self.values[self._placement.owner(view)], traced(view)))
            else:
                self._bind(view, self._apply(view))
        return self.values[node] if node in self.values else plain(traced(node))

    def _read(self, node: Node) -> Any:
        """The values of a conjugate view are not those of its storage."""
        value = self._operand(node)
        if (
            not isinstance(value, Value)
            or not value.dtype.is_complex
            or value.traced.is_conj() == traced(self._placement.owner(node)).is_conj()
        ):
            return value
        result = value.conj()
        result.traced = value.traced
        return result

    def _apply(self, node: Node) -> Any:
        args, kwargs = arguments(
            node, self._operand if self._placement.places[node] is Place.VIEW else self._read
        )
        if node.target is operator.getitem:
            return args[0][args[1]]
        rule = rule_for(node.target)
        assert rule is not None
        return rule.lower(Result(self._recorder, traced(node)), *args, **kwargs)

    def _as_traced(self, value: Value, node: Node) -> Value:
        """Gives a rule's result the traced shape, dtype and strides, and storage of its own.

        A 16-bit result stays in float32 unless it is stored, or has several readers and so may have to be.
        Then they all read the rounded value, as in eager, and a cut between kernels moves half the bytes.
        """
        like, is_stored = traced(node), node in self._region.stored
        if is_stored or self._region.readers[node] > 1 or value.dtype != widened(like.dtype):
            value = value.to(like.dtype)
        if value.base in self._owned:
            value = value.copied("clone", value.shape)
        value = value.expand(shape_of(like))
        if is_stored and like.ndim:
            order = memory_order(like)
            ranks = [like.ndim - 1 - order.index(dim) for dim in range(like.ndim)]
            value = value.viewed("stride_order", value.shape, ranks)
        return value

    def _library_call(self, node: Node) -> Any:
        recorder = self._recorder

        def handle(operand: Node) -> Any:
            value = self._operand(operand)
            return value.handle if isinstance(value, Value) else recorder.scalar(value)

        is_single = isinstance(traced(node), torch.Tensor)
        used = {0} if is_single else {user.args[1] for user in node.users}
        likes = [
            x if i in used else None for i, x in enumerate([traced(node)] if is_single else traced(node))
        ]
        layouts = [
            None if x is None else (x.dtype, recorder.scalars(x.shape), recorder.scalars(x.stride()))
            for x in likes
        ]
        handles = recorder.ops.aten(node.target, *arguments(node, handle), layouts)
        results = [
            None if x is None else Value(recorder, h, x.shape, x.dtype) for h, x in zip(handles, likes)
        ]
        return results[0] if is_single else results
