"""Estimates what a traced op costs when ATen runs it, from its traced sizes."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from fusionfe import torch_private
from fusionfe.fx.traced import arguments, example, op_name, tensors_in, traced

# An H100's: cuBLAS on a large product by the operands' bytes an element, a copy, and the least of a launch.
_FLOPS_A_MICROSECOND = {1: 1400e6, 2: 790e6, 4: 50e6, 8: 50e6}
_BYTES_A_MICROSECOND = 3e6
_LAUNCH_MICROSECONDS = 2
# With the name of the left operand.
_PRODUCTS = dict.fromkeys(["mm", "bmm", "_int_mm", "_scaled_mm"], "self") | {
    "addmm": "mat1",
    "addmm_": "mat1",
    "baddbmm": "batch1",
}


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
    if not torch_private.is_op_overload(node.target) or not (results := tensors_in(traced(node))):
        return 0
    name, given = (
        op_name(node).removeprefix("aten."),
        torch_private.bound_arguments(node.target, *arguments(node)),
    )
    if not all(map(torch_private.has_strides, tensors_in(list(given.values())))):
        return 0
    if name in _PRODUCTS:
        return 2 * count([*results[0].shape, given[_PRODUCTS[name]].shape[-1]])
    if name in ("convolution", "convolution_backward"):
        pixels = given["input"] if given["transposed"] else given.get("grad_output", results[0])
        return 2 * count([*pixels.shape, *given["weight"].shape[1:]]) * sum(given.get("output_mask", [1])[:2])
    if name.startswith("_scaled_dot_product"):
        whole = attention_flops(given["query"], given["key"]) * (5 if "backward" in name else 2) // 2
        return whole // 2 if given.get("is_causal") is True else whole
    return 0


def microseconds(node: Node) -> float:
    """The least time on an H100: that of its arithmetic, of moving its operands and results, or a launch."""
    operands = tensors_in([traced(x) for x in node.all_input_nodes])
    moved = sum(map(distinct_bytes, operands + tensors_in(traced(node))))
    # The factors come after what a product is added to.
    width = min((x.element_size() for x in operands[:2]), default=4)
    rate = _FLOPS_A_MICROSECOND.get(width, _FLOPS_A_MICROSECOND[8])
    return max(flops(node) / rate, moved / _BYTES_A_MICROSECOND, _LAUNCH_MICROSECONDS)
