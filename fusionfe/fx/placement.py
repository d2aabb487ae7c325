"""Decides where each node of a traced graph runs, and cuts the graph into definitions.

Most graphs become one definition. A node that a definition cannot hold (a collective, a data-dependent
size, an FFT) runs in eager between two of them. Views and size arithmetic belong to neither side:
each user works them out again, so only tensors that own their storage cross a cut.
"""

import enum
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusionfe import torch_private
from fusionfe.fx.dtypes import SCALED_PRODUCTS, allows
from fusionfe.fx.rules import rule_for
from fusionfe.fx.rules.views import BY_STRIDES, lies_within, reinterprets
from fusionfe.fx.traced import (
    SYMBOLIC,
    arguments,
    example,
    has_unknown_size,
    is_dense,
    is_random,
    is_view,
    leaves,
    op_name,
    tensors_in,
    traced,
    unknown_symbols,
)


class Place(enum.Enum):
    GIVEN = enum.auto()  # an argument or a constant
    NUMBER = enum.auto()  # arithmetic on sizes
    VIEW = enum.auto()
    FUSED = enum.auto()
    WRITE = enum.auto()
    LIBRARY = enum.auto()  # an ATen call inside a definition
    OUTSIDE = enum.auto()  # an eager call between definitions


_INSIDE = (Place.FUSED, Place.WRITE, Place.LIBRARY)
_MOVES = {"aten._to_copy", "aten.clone", "aten.copy", "aten.copy_", "prims.convert_element_type"}
_ALLOCATIONS = {"aten.empty", "aten.empty_permuted", "aten.empty_strided"}
_WRITES = {"aten.copy_", "prims.copy_to"}
_SIZE_QUERIES = {"aten.sym_size", "aten.sym_numel", "aten.sym_stride", "aten.sym_storage_offset"}
_PRODUCTS = {f"aten.{name}" for name in "mm bmm addmm baddbmm addbmm addmv _int_mm".split()}  # noqa: SIM905
# Their state tensors are traced with another device or shape than the real ones, which a definition checks.
_INEXACTLY_TRACED = ("attention", "rnn", "lstm", "gru", "ctc_loss", "embedding_bag")
SOLVERS = ("linalg_eig", "linalg_svd", "linalg_pinv", "linalg_lstsq", "linalg_matrix_exp")
# Their rules do not ask what a size is, and hold if it is 0 or 1. The second set's ask of their bounds.
_FOR_ANY_SIZE = {
    *"alias detach expand permute squeeze t transpose unsqueeze view _unsafe_view".split(),  # noqa: SIM905
    *"arange empty_like full full_like new_zeros rand rand_like randn randn_like zeros zeros_like".split(),  # noqa: SIM905
    *"amax amin any argmax argmin max mean min prod sum var var_mean".split(),  # noqa: SIM905
    *"cat embedding gather index index_select native_layer_norm native_layer_norm_backward".split(),  # noqa: SIM905
}
_FOR_KNOWN_BOUNDS = {"select", "slice", "split", "split_with_sizes"}
_NO_RULE = "there is no rule for it"
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(eq=False)
class Region:
    """The nodes of one definition."""

    device: torch.device
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    # Tensors that will be in memory, so that they need their traced dtype and strides.
    stored: set[Node] = field(default_factory=set)
    readers: Counter[Node] = field(default_factory=Counter)


class Placement:
    """`steps` holds the regions and the nodes outside them, in the order in which they run."""

    def __init__(self, graph: Graph, fuse_random: bool) -> None:
        self.places: dict[Node, Place] = {}
        self.reasons: dict[Node, str] = {}  # for each node that is left to ATen
        self._owners: dict[Node, Node] = {}
        self._graph = graph
        self._fuse_random = fuse_random
        nodes = [node for node in graph.nodes if node.op != "output"]
        self._device_type = fusion_device_type(graph)
        # A view can be made later than it was traced only if its base keeps its shape until then.
        self._views_can_wait = not any(_has_tag(node, torch.Tag.inplace_view) for node in nodes)
        self._writes_only_inputs = all(n.all_input_nodes[0].op == "placeholder" for n in nodes if is_write(n))
        self._written = {
            view for node in nodes if is_write(node) for view in _views_behind(node.all_input_nodes[0])
        }
        for node in nodes:
            self._assign(node, *self._choose(node))
        self.steps = self._cut()
        # A definition gives only dense results.
        while gapped := [
            node for node in self._leaving() if self.places[node] is Place.FUSED and _has_gaps(node)
        ]:
            for node in gapped:
                producer: Any = node.args[0] if node.target is operator.getitem else node
                self._assign(producer, Place.OUTSIDE, "its result has gaps between its elements")
                for user in producer.users:
                    if user.target is operator.getitem:
                        self._assign(user, Place.OUTSIDE, None)
            self.steps = self._cut()

    def owner(self, node: Node) -> Node:
        """The node whose storage this one shares."""
        return self._owners[node]

    def _assign(self, node: Node, place: Place, reason: str | None) -> None:
        self.places[node] = place
        self._owners[node] = self._owners[node.all_input_nodes[0]] if place is Place.VIEW else node
        if reason:
            self.reasons[node] = reason

    def _choose(self, node: Node) -> tuple[Place, str | None]:
        if node.op in ("placeholder", "get_attr"):
            return Place.GIVEN, None
        if node.target is operator.getitem:
            return self.places[node.all_input_nodes[0]], None
        name, is_op = op_name(node), torch_private.is_op_overload(node.target)
        if isinstance(traced(node), (*SYMBOLIC, int, float)) and (
            name in _SIZE_QUERIES or _is_arithmetic(node)
        ):
            return Place.NUMBER, None
        if (
            "outside_because" in node.meta
        ):  # A rewrite has settled that it runs between definitions, and says why.
            return Place.OUTSIDE, node.meta["outside_because"]
        if has_effects(node):
            return Place.OUTSIDE, _NO_RULE
        if _is_buffer_for_a_call(node):
            return Place.OUTSIDE, None
        rule = rule_for(node.target)
        if (rule and rule.is_view) or is_view(node.target):
            return Place.VIEW if self._is_fusable_view(node) else Place.OUTSIDE, None
        if not rule and not is_op:
            return Place.OUTSIDE, "it is not an ATen op"
        if not tensors_in(traced(node)):
            return Place.OUTSIDE, "it gives no tensor" if tensors_in(_operands(node)) else None
        if any(part in name for part in _INEXACTLY_TRACED):
            return Place.OUTSIDE, "attention is a library call" if "attention" in name else _NO_RULE
        if reason := unusable(node, self._device_type):
            return Place.OUTSIDE, reason
        if is_write(node):
            if traced(node).is_conj():
                return Place.OUTSIDE, "it writes through a conjugate view"
            return Place.WRITE, None
        if is_random(node.target) and not self._fuse_random:
            return Place.OUTSIDE, "eager's random values were asked for"
        reason = None
        if rule:
            args, kwargs = arguments(node)
            reason = rule.unless(*args, **kwargs) if rule.unless else None
            if reason is None:
                return Place.FUSED, None
        if obstacle := _obstacle_to_library_call(node):
            return Place.OUTSIDE, reason or obstacle
        if name in _PRODUCTS | SCALED_PRODUCTS or "convolution" in name:
            reason = "products and convolutions are library calls, unless a generated kernel is faster"
        if name == "fusionfe.attend":
            reason = "attention with a few queries is generated, except with batch_invariant"
        return Place.LIBRARY, reason or _NO_RULE

    def _is_fusable_view(self, node: Node) -> bool:
        if not self._views_can_wait or unusable(node, self._device_type):
            return False
        source = node.all_input_nodes[0]
        # A definition cannot write through such a view, and gets a conjugate input's values but not its bits.
        if reinterprets(node) and (node in self._written or traced(self.owner(source)).is_conj()):
            return False
        if op_name(node) not in BY_STRIDES:
            return rule_for(node.target) is not None
        # The strides of a given tensor are best left to a real view, which costs nothing either.
        base = self.owner(source)
        inside = self.places[base] in _INSIDE and self._writes_only_inputs
        is_plain = not any(map(reinterprets, _views_behind(source)))
        return inside and is_plain and lies_within(traced(base), traced(node))

    def _cut(self) -> list[Node | Region]:
        steps: list[Node | Region] = []
        homes: dict[Node, Region] = {}
        current: Region | None = None  # It joins the steps when it ends, so some nodes can overtake it.
        for node, place in self.places.items():
            if place in _INSIDE and node.target is operator.getitem:
                homes[node] = homes[node.all_input_nodes[0]]
                homes[node].nodes.append(node)
                continue
            if place in _INSIDE:
                device = tensors_in(traced(node))[0].device
                if current is None or current.device != device:
                    steps += [current] if current else []
                    current = Region(device)
                homes[node] = current
                current.nodes.append(node)
            elif place is Place.OUTSIDE:
                if current and (
                    any(homes.get(x) is current for x in self._reads(node))
                    or not _can_overtake(node, current)
                ):
                    steps.append(current)
                    current = None
                steps.append(node)
        steps += [current] if current else []
        self._connect(homes)
        return steps

    def _reads(self, node: Node) -> list[Node]:
        not_data = (*SYMBOLIC, int, float, GraphModule)
        return [self.owner(x) for x in node.all_input_nodes if not isinstance(traced(x), not_data)]

    def _connect(self, homes: dict[Node, Region]) -> None:
        inputs: dict[tuple[Region, Node], None] = {}
        outputs: dict[Node, None] = {}
        for node in self._graph.nodes:
            place, region = self.places.get(node, Place.OUTSIDE), homes.get(node)
            if place in (Place.VIEW, Place.NUMBER) or node.target is operator.getitem:
                continue
            for position, read in enumerate(self._reads(node)):
                if region:
                    region.readers[read] += 1
                if region and homes.get(read) is not region:
                    inputs[region, read] = None
                if read in homes and homes[read] is not region:
                    outputs[read] = None
                elif region and (place is Place.LIBRARY or (place is Place.WRITE and position == 0)):
                    region.stored.add(read)
        for region, node in inputs:
            region.inputs.append(node)
        for node in outputs:
            homes[node].outputs.append(node)
            homes[node].stored.add(node)

    def _leaving(self) -> list[Node]:
        return [node for step in self.steps if isinstance(step, Region) for node in step.outputs]


def fusion_device_type(graph: Graph) -> str:
    """In a graph that uses a GPU, work on the CPU is left to eager."""
    return "cuda" if any(x.is_cuda for node in graph.nodes for x in tensors_in(traced(node))) else "cpu"


def unusable(node: Node, device_type: str) -> str | None:
    """Why a definition cannot take the node's operands or give its results."""
    results, operands = tensors_in(traced(node)), _operands(node)
    device = results[0].device if results else None
    if device is None or device.type != device_type:
        return f"it runs on {device}"
    if node.kwargs.get("pin_memory"):
        return "it gives pinned memory"
    if any("val" not in operand.meta for operand in node.all_input_nodes):
        return "tracing did not record an operand's type"
    for x in results + tensors_in(operands):
        if not allows(node, x.dtype):
            return f"it uses {x.dtype}"
        if x.layout != torch.strided or x.is_nested or x.is_neg():
            return "it uses a tensor that is not plainly strided"
        is_number = x.ndim == 0 and x.is_cpu and not any(x is result for result in results)
        if x.device != device and not is_number:
            return "it uses several devices"
    for value in leaves(operands):
        if not isinstance(value, (torch.Tensor, GraphModule, *SYMBOLIC, complex, *_CONSTANTS)):
            return f"it takes a {type(value).__name__}"
    return _obstacle_in_sizes(node, results, operands)


def _obstacle_in_sizes(node: Node, results: list[torch.Tensor], operands: list[Any]) -> str | None:
    """A size that was read from a tensor is a symbol like others, but nothing may ask what it is."""
    numbers = [x for x in leaves(operands) if isinstance(x, torch.SymInt) and example(x) is None]
    if not numbers and not any(map(has_unknown_size, results + tensors_in(operands))):
        return None
    if node.meta.get("unbacked_bindings") or not unknown_symbols(results) <= unknown_symbols(operands):
        return "a size depends on a tensor's contents"
    name = op_name(node).removeprefix("aten.")
    if _has_tag(node, torch.Tag.pointwise) or op_name(node) in _PRODUCTS | _MOVES or name in _FOR_ANY_SIZE:
        return None
    if numbers:
        return "an argument depends on a tensor's contents"
    return None if name in _FOR_KNOWN_BOUNDS else "a size depends on a tensor's contents"


def is_write(node: Node) -> bool:
    return op_name(node) in _WRITES


def _views_behind(node: Node) -> Iterator[Node]:
    """From the node, if it is a view, back to the tensor that owns the storage."""
    while (
        node.target is operator.getitem
        or is_view(node.target)
        or ((rule := rule_for(node.target)) is not None and rule.is_view)
    ):
        yield node
        node = node.all_input_nodes[0]


def has_effects(node: Node) -> bool:
    """Whether its front end marked it as an op that may do more than its schema says."""
    return bool(node.meta.get("has_effects"))


def _is_buffer_for_a_call(node: Node) -> bool:
    """An `empty` that goes first to a call which writes. A definition would spend a kernel on zeroing it."""
    if op_name(node) not in _ALLOCATIONS or not node.users:
        return False
    first = min(node.users)
    is_op = torch_private.is_op_overload(first.target)
    return is_op and torch_private.mutates_arguments(first.target) and not is_write(first)


def _operands(node: Node) -> list[Any]:
    args, kwargs = arguments(node)
    return [*args, *kwargs.values()]


def _has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def _has_gaps(node: Node) -> bool:
    return not is_dense(traced(node))


def _is_arithmetic(node: Node) -> bool:
    is_python = getattr(node.target, "__module__", None) in ("_operator", "math", "builtins", "torch")
    return is_python and not tensors_in(_operands(node))


def _obstacle_to_library_call(node: Node) -> str | None:
    name, device = op_name(node), tensors_in(traced(node))[0].device
    if torch_private.is_higher_order_op(node.target):
        return "it is not an ATen op"
    if torch_private.mutates_arguments(node.target):
        return "it writes to an argument"
    if "c10d" in name or "dtensor" in name:
        return "it is a collective"
    if is_random(node.target):
        return "there is no rule for this random op"
    # No CUDA graph can hold these, or the solvers that wait for the GPU, so they would keep a definition out.
    if _has_tag(node, torch.Tag.cudagraph_unsafe) or any(part in name for part in SOLVERS):
        return _NO_RULE
    results = traced(node) if isinstance(traced(node), (list, tuple)) else []
    if any(x.device != device for x in tensors_in(_operands(node))) or not all(
        x is None or isinstance(x, torch.Tensor) for x in results
    ):
        return _NO_RULE
    return None


def _can_overtake(node: Node, region: Region) -> bool:
    """Whether the node may run before the region ahead of it, given that it needs none of its results."""
    if node.target is operator.getitem:
        return True
    # Other namespaces have ops with effects on no tensor, such as recording an event on a stream.
    if getattr(node.target, "namespace", None) not in ("aten", "prims") or has_effects(node):
        return False
    if is_view(node.target):
        return True
    elsewhere = all(
        x.is_cpu and x.device != region.device for x in tensors_in([traced(node), _operands(node)])
    )
    return elsewhere and not torch_private.mutates_arguments(node.target)
