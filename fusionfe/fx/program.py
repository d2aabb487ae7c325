"""Turns a traced graph into a host program: its definitions, and the eager calls between them."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusionfe import torch_private
from fusionfe.definition import FusionDefinition
from fusionfe.executor.signature import written_slots
from fusionfe.fx import costs
from fusionfe.fx.flex import InductorCall, hand_to_inductor
from fusionfe.fx.host import Fused, Host, Kind, Step, Variable, replace_leaves, variables_in
from fusionfe.fx.placement import Place, Placement, Region, has_effects, is_write
from fusionfe.fx.recording import is_host_number, record
from fusionfe.fx.report import GraphReport, LeftToAten, publish, source_line
from fusionfe.fx.rules import rule_for
from fusionfe.fx.rules.views import reinterprets
from fusionfe.fx.runner import Program, Runner
from fusionfe.fx.subgraphs import REGION, Body, body_of, calls_bodies, decomposed, is_combining
from fusionfe.fx.traced import SYMBOLIC, example, formula, is_view, op_name, plain, tensors_in, traced
from fusionfe.options import DEFAULT, CompilerOptions
from fusionfe.records.dtypes import convert_number
from fusionfe.records.inputs import Outline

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

    host: Host
    report: GraphReport

    def start(self) -> Program:
        publish(self.report)
        return Runner(self.host)


def lower(module: GraphModule, kind: str, **settings: Any) -> Program:
    return lowered(module, kind, **settings).start()


def lowered(
    module: GraphModule,
    kind: str,
    *,
    strict: bool = False,
    fuse_random: bool = True,
    options: CompilerOptions = DEFAULT,
    inductor: Mapping[str, Any] | None = None,
) -> Lowered:
    """The graph's nodes must carry their fake values. With `strict`, an op left to ATen is an error.

    `inductor` has the options with which it compiles `flex_attention`. Without them that op runs in eager.
    """
    _tidy(module)
    if inductor is not None and not strict:
        hand_to_inductor(module.graph, inductor)
    placement = Placement(module.graph, fuse_random)
    bodies = _lower_bodies(
        module, kind, strict=strict, fuse_random=fuse_random, options=options, inductor=inductor
    )
    reports = [body.report for body in {id(body): body for body in bodies.values()}.values()]
    left = tuple(
        LeftToAten(op_name(node), reason, source_line(node), costs.microseconds(node))
        for node, reason in placement.reasons.items()
        if not _has_only(node, bodies)
    )
    if strict and left:
        listed = dict.fromkeys(f"{x.op}: {x.reason}" + (f" ({x.line})" if x.line else "") for x in left)
        raise RuntimeError("fusionfe was asked to fuse every op, but cannot fuse\n  " + "\n  ".join(listed))
    host = _HostBuilder(module, placement, options, bodies)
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
    for report in reports:
        fused, left = fused + report.fused, left + report.left_to_aten
        host.definitions += report.definitions
    return Lowered(host.finish(), GraphReport(kind, fused, left, tuple(host.definitions), options))


class _MissingSize(RuntimeError):
    pass


def _lower_bodies(module: GraphModule, kind: str, **settings: Any) -> dict[Node, Lowered]:
    """By the node that stands for each. A body is lowered once, however often it is used."""

    @functools.cache
    def lower_body(body: GraphModule) -> Lowered | None:
        again = decomposed(body, settings["fuse_random"])
        try:  # The body itself may yet have to run in eager, which Inductor's calls cannot.
            return lowered(again, kind, **(settings | {"inductor": None} if again is body else settings))
        except _MissingSize:  # Only the outer graph knows it, so the body runs in eager.
            return None

    bodies = {node: body_of(module, node) for node in module.graph.find_nodes(op="get_attr")}
    return {node: found for node, body in bodies.items() if body is not None and (found := lower_body(body))}


def _has_only(node: Node, bodies: Collection[Node]) -> bool:
    """Whether it calls bodies, all of which are among these."""
    own = (x for x in node.all_input_nodes if isinstance(traced(x), GraphModule))
    return calls_bodies(node) and all(x in bodies for x in own)


def _tidy(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            node.meta["val"] = operator.attrgetter(node.target)(module)
            if node.users and is_combining(node):
                node.meta["val"] = decomposed(traced(node), fuse_random=False)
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
    value, users = node.meta["val"], list(node.users)
    for user in users:
        users += user.users if is_view(user.target) else []
    results = [user.meta.get("val") for user in users if not is_view(user.target)]
    return value.is_cpu and not value.ndim and all(getattr(x, "is_cuda", False) for x in results)


def _changes_a_given_tensor(node: Node) -> bool:
    while torch_private.is_op_overload(node.target) and torch_private.mutates_arguments(node.target):
        node = node.all_input_nodes[0]
    return node.op != "call_function"


class _HostBuilder:
    def __init__(
        self,
        module: GraphModule,
        placement: Placement,
        options: CompilerOptions,
        bodies: Mapping[Node, Lowered],
    ) -> None:
        self.definitions: list[FusionDefinition] = []
        self._module = module
        self._placement = placement
        self._options = options
        self._bodies = bodies
        self._names = (Variable(f"v{number}") for number in itertools.count())
        self._steps: list[Step] = []
        self._constants: dict[Variable, Any] = {}
        self._nodes: dict[Node, Variable] = {}
        self._numbers: dict[Any, Variable] = {}  # by SymPy expression
        self._examples: dict[Any, Any] = {}  # their values in the traced call
        self._readable: dict[Any, tuple[Variable, str, tuple[int, ...]]] = {}  # from a tensor's method
        # They follow the tensor's own step. Any later, they would keep it alive.
        self._queries: dict[Variable, list[Step]] = {}
        self._inputs = tuple(map(self._bind, module.graph.find_nodes(op="placeholder")))

    def add_call(self, node: Node) -> None:
        if node in self._nodes:  # a part of an earlier result
            return
        if node.op == "get_attr":
            given = operator.attrgetter(str(node.target))(self._module)
            self._constants[self._bind(node)] = (
                Body(self._bodies[node].host) if node in self._bodies else given
            )
            return
        if (
            op_name(node) == REGION
            and node.args[0] in self._bodies
            and all(_is_part(x, node) for x in node.users)
        ):
            self._splice(node, self._bodies[node.all_input_nodes[0]].host)
            return
        operand = self._as_written if op_name(node) == "aten._assert_scalar" else self._value
        args, kwargs = replace_leaves((node.args, node.kwargs), Node, operand)
        parts: dict[Any, Node] = {user.args[1]: user for user in node.users if _is_part(user, node)}
        wanted = {None: node, **parts} if len(parts) < len(node.users) else parts
        written: Any = ()
        if torch_private.is_op_overload(node.target):
            written = torch_private.written_arguments(node.target, args, kwargs)
        elif "writes" in node.meta:  # a Triton kernel
            written = [kwargs["kwargs"][name] for name in node.meta["writes"]]
        self._steps.append(
            Step(
                _kind_of(node),
                node.target,
                args,
                kwargs,
                {index: self._name(part) for index, part in wanted.items()},
                tuple(variables_in(written)),
                _devices(node),
                op_name(node),
                source_line(node),
                bool(node.meta.get("unbacked_bindings")),
            )
        )
        for part in wanted.values():
            self._learn(part)

    def _splice(self, node: Node, body: Host) -> None:
        """A region's steps become this program's, so a call costs nothing. Its uses share kernels."""
        values = dict(zip(body.inputs, replace_leaves(node.args[2:], Node, self._value), strict=True))
        for name, constant in body.constants.items():
            values[name] = next(self._names)
            self._constants[values[name]] = constant
        for step in body.steps:
            args, kwargs, writes = replace_leaves(
                (step.args, step.kwargs, step.writes), Variable, values.__getitem__
            )
            values |= {name: next(self._names) for name in step.results.values()}
            results = {index: values[name] for index, name in step.results.items()}
            self._steps.append(replace(step, args=args, kwargs=kwargs, results=results, writes=writes))
        outputs = replace_leaves(body.outputs, Variable, values.__getitem__)
        for part in node.users:
            result = outputs[part.args[1]]
            self._nodes[part] = (
                result if isinstance(result, Variable) else self._add(Kind.CALL, _itself, result)
            )
            self._learn(part)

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
                inputs.append(self._add(Kind.CALL, operator.methodcaller("item"), self._value(source)))
            else:
                inputs.append(self._value(source))
        examples = [self._example(source, region) for source in sources]
        self._steps.append(
            Step(
                Kind.FUSED,
                Fused(
                    definition, calls, region.device, self._options, None if None in examples else examples
                ),
                tuple(inputs),
                results=dict(enumerate(map(self._bind, region.outputs))),
                writes=tuple(inputs[slot] for slot in sorted(written_slots(definition.program))),
                devices=frozenset([region.device]),
            )
        )

    def finish(self) -> Host:
        (output,) = self._module.graph.find_nodes(op="output")
        results = {node: self._value(node) for node in output.all_input_nodes}
        for node, variable in results.items():
            if isinstance(traced(node), torch.Tensor) and node.op != "placeholder":
                results[node] = self._add(Kind.VIEW, torch_private.not_a_view, variable)
        steps = [query for x in (*self._inputs, *self._constants) for query in self._queries.get(x, ())]
        for step in self._steps:
            steps += [step, *(query for x in step.results.values() for query in self._queries.get(x, ()))]
        outputs = replace_leaves(output.args[0], Node, results.__getitem__)
        return Host(self._inputs, self._constants, tuple(steps), outputs)

    def _add(self, kind: Kind, target: Any, *args: Any) -> Variable:
        self._steps.append(Step(kind, target, args, results={None: (result := next(self._names))}))
        return result

    def _example(self, source: Any, region: Region) -> Any:
        """An input of a definition as it was traced, or None if that depends on a tensor's contents."""
        if not isinstance(source, Node):
            symbols = sorted(source.free_symbols, key=str)
            values = [self._examples.get(symbol) for symbol in symbols]
            return None if None in values else formula(source, *symbols)(*values)
        x = traced(source)
        if is_host_number(source, region):
            return convert_number(1, x.dtype)
        shape, strides = (tuple(map(example, sizes)) for sizes in (x.shape, x.stride()))
        if None in (*shape, *strides, offset := example(x.storage_offset())):
            return None
        return Outline(shape, strides, x.dtype, x.device, offset % 16)

    def _as_written(self, node: Node) -> Any:
        """For a run-time check. Tracing has assumed that it holds, so its expression may be just `True`."""
        is_number = self._placement.places[node] is Place.NUMBER
        tensors = [x for x in node.all_input_nodes if isinstance(traced(x), torch.Tensor)]
        if is_number and all(x in self._nodes for x in tensors):
            return self._add(Kind.CALL, node.target, *replace_leaves(node.args, Node, self._as_written))
        return self._value(node)

    def _bind(self, node: Node) -> Variable:
        variable = self._name(node)
        self._learn(node)
        return variable

    def _name(self, node: Node) -> Variable:
        self._nodes[node] = next(self._names)
        return self._nodes[node]

    def _learn(self, node: Node) -> None:
        """Notes the symbolic numbers that the node's value gives."""
        value, variable = traced(node), self._nodes[node]
        if isinstance(value, SYMBOLIC):
            expression = torch_private.expression(value)
            self._numbers.setdefault(expression, variable)
            self._examples[expression] = example(value)
            if op_name(node) == "aten._local_scalar_dense" and getattr(expression, "is_Equality", False):
                # A bool that is read from a tensor is traced as `symbol == 1`.
                self._numbers.setdefault(expression.lhs, self._add(Kind.NUMBER, int, variable))
        elif torch_private.has_strides(value):
            numbers: list[Any] = [(size, "size", (dim,)) for dim, size in enumerate(value.shape)]
            numbers += [(stride, "stride", (dim,)) for dim, stride in enumerate(value.stride())]
            for number, method, args in [*numbers, (value.storage_offset(), "storage_offset", ())]:
                if isinstance(number, torch.SymInt):
                    self._readable.setdefault(torch_private.expression(number), (variable, method, args))
                    self._examples[torch_private.expression(number)] = example(number)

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

    def _number(self, expression: Any) -> Variable:
        if expression in self._numbers:
            return self._numbers[expression]
        if expression in self._readable:
            tensor, method, args = self._readable[expression]
            kind, variable = Kind.CALL if method == "storage_offset" else Kind.NUMBER, next(self._names)
            target = operator.methodcaller(method, *args)
            query = Step(kind, target, (tensor,), results={None: variable}, op=method)
            self._queries.setdefault(tensor, []).append(query)
        else:
            symbols = sorted(expression.free_symbols, key=str)
            if unknown := [s for s in symbols if s not in self._numbers and s not in self._readable]:
                raise _MissingSize(f"no argument of the traced graph gives the size {unknown[0]}")
            variable = self._add(Kind.NUMBER, formula(expression, *symbols), *map(self._number, symbols))
        self._numbers[expression] = variable
        return variable


def _itself(value: Any) -> Any:
    return value


def _is_part(user: Node, whole: Node) -> bool:
    return user.target is operator.getitem and user.args[0] is whole and type(user.args[1]) is int


def _kind_of(node: Node) -> Kind:
    if isinstance(node.target, InductorCall):
        return Kind.FUSED
    return Kind.VIEW if _is_relative_view(node) else Kind.CALL


def _is_relative_view(node: Node) -> bool:
    """`as_strided` counts from the start of the storage."""
    rule = rule_for(node.target)
    is_plain = "as_strided" not in op_name(node) and not reinterprets(node)
    return is_view(node.target) and rule is not None and rule.is_view and is_plain


def _devices(node: Node) -> frozenset[torch.device]:
    tensors = tensors_in([[traced(x) for x in node.all_input_nodes], traced(node)])
    # Attention's random state is traced on another device than it is on.
    return frozenset(x.device for x in (tensors[:1] if "attention" in op_name(node) else tensors))
