"""Puts back the clamp that torchao's MX casts leave out when they are compiled.

They count on Inductor, whose conversions to 8-bit floats saturate. Ours are eager's, which overflow: to
infinity in e5m2, and up to torch 2.11 to NaN in e4m3. `tests/backend/test_torchao.py` shows when this can go.
"""

import sys
from typing import Any

import torch
from torch.fx import Graph, Node

from fusionfe.fx.editing import Before, calls, source
from fusionfe.fx.traced import op_name, traced

aten = torch.ops.aten
_CLIENT = "torchao.prototype.mx_formats.mx_tensor"
# From the cast's operand back to the exponent of its scale, past any views, each with the argument to follow.
_STEPS = (("aten.div", 1), ("aten.clamp", 0), ("aten.bitwise_left_shift", 0))


def saturate_mx_casts(graph: Graph) -> None:
    for cast in calls(graph, aten._to_copy.default) if _CLIENT in sys.modules else ():
        dtype = traced(cast).dtype
        if dtype in (torch.float8_e4m3fn, torch.float8_e5m2) and _is_over_a_power_of_two(cast.args[0]):
            limit = torch.finfo(dtype).max
            cast.update_arg(0, Before(cast).call(aten.clamp.default, cast.args[0], -limit, limit))


def _is_over_a_power_of_two(node: Any) -> bool:
    for name, position in _STEPS:
        if not isinstance(node, Node) or op_name(node := source(node)) != name:
            return False
        node = node.args[position]
    return True
