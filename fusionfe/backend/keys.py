"""Describes a graph of Dynamo's, and all else that decides what AOTAutograd makes of it.

torch's own key for this leaves out the backend, overlaps, the choice of attention kernels and the Python
behind custom ops, and takes a second to work out. This one refuses all that is not on its lists.
"""

import enum
import operator
import os
from collections.abc import Sequence
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusionfe import torch_private
from fusionfe.backend.workarounds.overlap import overlaps_among
from fusionfe.fx.pickling import is_importable
from fusionfe.fx.report import OWN_SOURCE, SOURCE_PATH, TORCH_SOURCE
from fusionfe.fx.traced import example, tensors_in
from fusionfe.torch_private import compiling

_NAMESPACES = ("aten", "prims", "_c10d_functional", "_c10d_functional_autograd")
# Dynamo has traced all that these call into subgraphs.
_HIGHER_ORDER_OPS = (
    "associative_scan",
    "autograd_function_apply",
    "cond",
    "invoke_subgraph",
    "map_impl",
    "scan",
    "tag_activation_checkpoint",
    "while_loop",
)
_BUILT_IN = ("torch", "_operator", "math", "builtins")
_CONSTANTS = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_NOTES = ("custom", "recompute", "ac_graph_id", "partitioner_tag", "memory_budget")


class Uncacheable(Exception):
    """Says what tracing would run or read that no key covers."""


def graph_key(module: GraphModule, inputs: Sequence[Any]) -> object:
    """Its repr is equal in any process for which the same trace is right."""
    if not compiling.may_cache_trace():
        raise Uncacheable("torch's caches are off, or DDP, a transform or compiled autograd is on")
    nodes = module.graph.find_nodes(op="placeholder")
    given = [_input(node, x) for node, x in zip(nodes, inputs)]
    symbols = set().union(*(_symbols(node.meta["example_value"]) for node in nodes))
    if not symbols <= compiling.symbols_of(sizes_among(inputs)):
        raise Uncacheable("a symbolic size is no argument, so no guard could speak of it")
    return _module(module), given, overlaps_among(inputs), cards(module), compiling.tracing_settings()


def sizes_among(inputs: Sequence[Any]) -> list[torch.SymInt]:
    return [x for x in inputs if isinstance(x, torch.SymInt)]


def source_files(module: GraphModule) -> list[str]:
    """Those that the graph was traced from, in order. The key has only their base names."""
    parts = (part for part in module.modules() if isinstance(part, GraphModule))
    traces = dict.fromkeys(node.stack_trace or "" for part in parts for node in part.graph.nodes)
    return list(dict.fromkeys(path for trace in traces for path in SOURCE_PATH.findall(trace)))


def cards(module: GraphModule) -> dict[int, str]:
    """The GPUs that the graph uses, by index."""
    values = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
    return {index: card(index) for index in sorted({x.device.index for x in values if x.is_cuda})}


def card(index: int) -> str:
    if index >= torch.cuda.device_count():
        return "no GPU"
    found = torch.cuda.get_device_properties(index)
    return f"{found.name} (sm_{found.major}{found.minor}, {found.multi_processor_count} SMs)"


def _numbers(x: torch.Tensor) -> tuple[Any, ...]:
    return (*x.shape, *x.stride(), x.storage_offset())


def _symbols(value: Any) -> set[Any]:
    numbers = _numbers(value) if isinstance(value, torch.Tensor) else (value,)
    return {s for x in sizes_among(numbers) for s in torch_private.expression(x).free_symbols}


def _input(node: Node, x: Any) -> object:
    fake: Any = node.meta.get("example_value")
    if isinstance(x, torch.SymInt) and isinstance(fake, torch.SymInt) and example(x) is not None:
        return str(x)
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and torch_private.has_strides(x)
    if not is_plain or not torch_private.has_strides(fake) or x.is_quantized:
        raise Uncacheable(f"its input {node.name} is no plain tensor or size")
    # The fake tensor is as the graph has left it, and ops such as `squeeze_` change a layout.
    changed = _numbers(x) if tuple(map(example, _numbers(fake))) != _numbers(x) else None
    flags = x.requires_grad, x.is_leaf, x.is_neg(), x.is_conj(), x.is_inference(), torch_private.is_view(x)
    lasting = compiling.is_static_input(node)
    return type(x).__name__, x.dtype, x.device, str(_numbers(fake)), changed, flags, lasting


def _module(module: Any) -> object:
    if not isinstance(module, GraphModule) or compiling.has_checkpoint_policy(module):
        raise Uncacheable("it calls a module, or has a checkpoint policy")
    if next(module.parameters(), None) is not None or next(module.buffers(), None) is not None:
        raise Uncacheable("it holds tensors")
    parts = [(name, _module(part)) for name, part in module.named_children()]
    return [_node(module, node) for node in module.graph.nodes], parts


def _node(module: GraphModule, node: Node) -> object:
    target: Any = node.target
    if node.op == "get_attr" and not isinstance(operator.attrgetter(target)(module), GraphModule):
        raise Uncacheable(f"it holds {target}")
    if any(map(torch_private.is_wrapper_subclass, tensors_in(node.meta.get("example_value")))):
        raise Uncacheable(f"{node.name} is a tensor subclass")
    name = target if isinstance(target, str) else _function(target)
    notes = [(note, _value(node.meta[note])) for note in _NOTES if note in node.meta]
    # Reports and errors name source lines. The folder may differ on another machine.
    lines = SOURCE_PATH.sub(lambda path: os.path.basename(path[0]), node.stack_trace or "")
    return node.op, node.name, name, _value(node.args), _value(node.kwargs), notes, lines


def _function(function: Any) -> str:
    if torch_private.is_op_overload(function) or torch_private.is_op_packet(function):
        name = str(function)
        is_known = name.partition(".")[0] in _NAMESPACES
    elif torch_private.is_higher_order_op(function):
        name = function.name()
        is_known = name in _HIGHER_ORDER_OPS
    elif isinstance(function, MethodDescriptorType):
        name, is_known = function.__qualname__, issubclass(torch.Tensor, function.__objclass__)
    else:
        home = str(getattr(function, "__module__", None))
        name = f"{home}.{getattr(function, '__name__', None)}"
        if isinstance(function, BuiltinFunctionType | type):
            is_known = home.partition(".")[0] in _BUILT_IN
        else:
            file = getattr(getattr(function, "__code__", None), "co_filename", "")
            is_known = file.startswith((TORCH_SOURCE, OWN_SOURCE)) and is_importable(function)
            is_known = is_known and not compiling.calls_users_code(function)
    if not is_known:
        raise Uncacheable(f"it calls {name}")
    return name


def _value(value: Any) -> object:
    if isinstance(value, Node):
        return ("node", value.name)
    if value is None or value is Ellipsis or type(value) in _CONSTANTS or isinstance(value, enum.Enum):
        return value
    if isinstance(value, (list, tuple)):
        return (type(value).__name__, *map(_value, value))
    if isinstance(value, dict):
        return ("dict", *map(_value, value.items()))
    if isinstance(value, slice):
        return ("slice", *map(_value, (value.start, value.stop, value.step)))
    if isinstance(value, torch.nn.attention.SDPBackend):
        return str(value)
    return ("function", _function(value))
