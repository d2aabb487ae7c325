"""Estimates what a traced op costs when ATen runs it, from its traced sizes."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from fusionfe import torch_private
from fusionfe.fx.traced import example, op_name, tensors_in, traced

# An H100's: cuBLAS on a large product by the operands' bytes an element, a copy, and the least of a launch.
_FLOPS_A_MICROSECOND = {1: 1400e6, 2: 790e6, 4: 50e6, 8: 50e6}
_BYTES_A_MICROSECOND = 3e6
_LAUNCH_MICROSECONDS = 2
# With the position of the left operand.
_PRODUCTS = {"mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1}


def count(sizes: Iterable[Any]) -> int:
    """Their product in the traced call. A size that depends on data counts as 1."""
    return math.prod(1 if (size := example(x)) is None else size for x in sizes)


def distinct_bytes(x: torch.Tensor) -> int:
    """An expanded dim does not count."""
    if not torch_private.has_strides(x):
        return 0
    return x.element_size() * count(size for size, step in zip(x.shape, x.stride()) if example(step) != 0)


def attention_flops(query: torch.Tensor, key: torch.Tensor) -> int:
    """Of a forward with no mask."""
    return 4 * count([*query.shape, key.shape[-2]])


def flops(node: Node) -> int:
    """Of a product, a convolution or attention, and 0 for any other op."""
    name = op_name(node).removeprefix("aten.")
    args: Any = torch.fx.map_arg(node.args, traced)
    if name in _PRODUCTS:
        return 2 * count([*traced(node).shape, args[_PRODUCTS[name]].shape[-1]])
    if name == "convolution":
        return 2 * count([*(args[0] if args[6] else traced(node)).shape, *args[1].shape[1:]])
    if name == "convolution_backward":
        return 2 * count([*args[1 if args[7] else 0].shape, *args[2].shape[1:]]) * sum(args[10][:2])
    if name.startswith("_scaled_dot_product"):
        named = torch_private.bound_arguments(node.target, args, torch.fx.map_arg(node.kwargs, traced))
        whole = attention_flops(named["query"], named["key"]) * (5 if "backward" in name else 2) // 2
        return whole // 2 if named.get("is_causal") else whole
    return 0


def microseconds(node: Node) -> float:
    """The least time on an H100: that of its arithmetic, of moving its operands and results, or a launch."""
    operands = tensors_in([traced(x) for x in node.all_input_nodes])
    moved = sum(map(distinct_bytes, operands + tensors_in(traced(node))))
    rate = _FLOPS_A_MICROSECOND.get(operands[0].element_size() if operands else 4, _FLOPS_A_MICROSECOND[4])
    return max(flops(node) / rate, moved / _BYTES_A_MICROSECOND, _LAUNCH_MICROSECONDS)
