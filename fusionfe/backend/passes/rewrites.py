"""Rewrites of a functional graph that make it faster, in inference and in training alike."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusionfe import torch_private
from fusionfe.backend.passes.mutations import WRAPPED_WRITES
from fusionfe.fx.editing import Before, calls
from fusionfe.fx.rules import rule_for
from fusionfe.fx.traced import (
    SYMBOLIC,
    example,
    is_random,
    is_static,
    is_view,
    op_name,
    same_shape,
    traced,
)

aten = torch.ops.aten
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
# Below this many rows, columns or terms, the copies cost more than an aligned product saves.
_SMALLEST_PADDED_PRODUCT = 256


def speed_up(graph: Graph) -> None:
    for node in calls(graph, aten.mm.default, aten.addmm.default):
        _align_product(node)
    for node in calls(graph, aten.convolution.default):
        _split_convolution_bias(node)
    for node in calls(graph, aten.convolution_backward.default):
        _split_bias_gradient(node)
    for node in calls(graph, aten.sum.dim_IntList):
        _skip_sum_of_scattered(node)
    for node in calls(graph, aten.max.default):
        _take_largest_magnitude_of_base(node)
    _merge_equal_nodes(graph)
    graph.eliminate_dead_code()


def _align_product(node: Any) -> None:
    """Pads a 16-bit product with zeros: cuBLAS's fast kernels need rows of a multiple of 16 bytes."""
    *bias, a, b = node.args
    (m, k), n = traced(a).shape, traced(b).shape[1]
    if traced(node).dtype not in (torch.float16, torch.bfloat16) or node.kwargs:
        return
    if any((example(size) or 0) < _SMALLEST_PADDED_PRODUCT for size in (m, k, n)):
        return
    if any(traced(x).ndim != 1 or not is_static(traced(x).shape) or traced(x).shape[0] == 1 for x in bias):
        return

    def missing(size: Any, is_row_length: bool) -> int:
        return -int(size) % 64 if is_row_length and is_static([size]) and size % 8 else 0

    a_by_rows, b_by_rows = (is_static(traced(x).stride()[1:]) and traced(x).stride(1) == 1 for x in (a, b))
    more_m, more_k, more_n = (
        missing(m, not a_by_rows),
        missing(k, a_by_rows or not b_by_rows),
        missing(n, True),
    )
    if not (more_m or more_k or more_n):
        return
    edit = Before(node)

    def padded(x: Any, rows: int, columns: int) -> Node:
        # Padding under the transposes lets the three products of a linear layer share their operands.
        is_transposed = False
        if not rows and not columns:
            return x
        while is_transpose(x):
            x, is_transposed, rows, columns = x.args[0], not is_transposed, columns, rows
        copy = edit.call(aten.constant_pad_nd.default, x, [0, columns, 0, rows])
        # A bias's gradient reads the copy too, or whatever `x` is made from would have to outlive it.
        for total in list(x.users) if not rows else ():
            if total.target is aten.sum.dim_IntList and total > copy:
                total.update_arg(
                    0, Before(total).call(aten.slice.Tensor, copy, 1, 0, int(traced(x).shape[1]))
                )
        return edit.call(aten.t.default, copy) if is_transposed else copy

    bias = [edit.call(aten.constant_pad_nd.default, x, [0, more_n]) if more_n else x for x in bias]
    product = edit.call(node.target, *bias, padded(a, more_m, more_k), padded(b, more_k, more_n))
    if more_m:
        product = edit.call(aten.slice.Tensor, product, 0, 0, int(m))
    if more_n:
        product = edit.call(aten.slice.Tensor, product, 1, 0, int(n))
        product = edit.call(aten.clone.default, product, memory_format=torch.contiguous_format)
    edit.replace_with(product)


def widen_in_product(cast: Any) -> None:
    """A weight's gradient under autocast: cuBLAS can store its float32 sums itself, which saves a pass."""
    chain = [cast.args[0]]
    while is_transpose(chain[-1]):
        chain.append(chain[-1].args[0])
    product, wide = chain[-1], traced(cast)
    if product.target is not aten.mm.default or any(len(node.users) > 1 for node in chain):
        return
    narrow = traced(product)
    if wide.dtype != torch.float32 or narrow.element_size() != 2 or not narrow.is_floating_point():
        return
    if wide.device != narrow.device or not has_widening_product(wide.device):
        return
    if len(chain) % 2 and same_shape(wide.stride(), narrow.stride()):
        Before(cast).replace_with(Before(product).node(aten.mm.dtype, (*product.args, torch.float32), wide))
        for node in chain:
            cast.graph.erase_node(node)


def has_widening_product(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def is_transpose(node: Any) -> bool:
    return node.target is aten.t.default or (
        node.target is aten.permute.default and list(node.args[1]) == [1, 0]
    )


def _split_convolution_bias(node: Any) -> None:
    """ATen adds the bias in a pass of its own, which can instead join the next kernel."""
    x, weight, bias, *settings = node.args
    if bias is not None:
        edit = Before(node)
        result = edit.node(node.target, (x, weight, None, *settings), traced(node))
        bias = edit.call(aten.view.default, bias, [-1] + [1] * (traced(node).ndim - 2))
        edit.replace_with(edit.node(aten.add.Tensor, (result, bias), traced(node)))


def _split_bias_gradient(node: Any) -> None:
    grad, *_, (wants_input, wants_weight, wants_bias) = node.args
    if not wants_bias:
        return
    total = Before(node).call(aten.sum.dim_IntList, grad, [0, *range(2, traced(grad).ndim)])
    for user in [user for user in node.users if user.args[1] == 2]:
        Before(user).replace_with(total)
    node.args = (*node.args[:-1], [wants_input, wants_weight, False])
    node.meta["val"] = (*traced(node)[:2], None)


def _skip_sum_of_scattered(node: Any) -> None:
    """A row of zeros with one value scattered into it sums to that value, as in cross-entropy's backward."""
    scatter, dtypes = node.args[0], [traced(node).dtype]
    while scatter.target in CASTS:
        dtypes.append(traced(scatter).dtype)
        scatter = scatter.args[0]
    if scatter.target is not aten.scatter.src or node.kwargs or tuple(node.args[2:]) != (True,):
        return
    zeros, dim, index, values = scatter.args
    ndim, shapes = traced(node).ndim, {str(traced(x).shape) for x in (node, index, values)}
    if zeros.target is not aten.full.default or zeros.args[1] != 0 or len(shapes) > 1 or not ndim:
        return
    if [d % ndim for d in node.args[1] or ()] != [dim % ndim]:
        return
    edit = Before(node)
    for dtype in reversed(dtypes):
        values = edit.call(aten._to_copy.default, values, dtype=dtype)
    edit.replace_with(values)


def _take_largest_magnitude_of_base(node: Any) -> None:
    """A scale by tensor does not depend on the shape, so the backward's then equals the forward's."""
    magnitude = node.args[0]
    if magnitude.target is aten.abs.default and len(magnitude.users) == 1:
        base = magnitude.args[0]
        while base.target in (aten.view.default, aten.alias.default) or is_transpose(base):
            base = base.args[0]
        node.update_arg(0, Before(node).call(aten.abs.default, base))


def _merge_equal_nodes(graph: Graph) -> None:
    """Autocast converts a tensor once for each use; merged, the copy is made and saved once."""
    escaping: set[Node] = set()  # Whatever is not just read needs storage of its own.
    for node in reversed(graph.nodes):
        if any(
            (user in escaping and _may_be_view(user)) or not _only_reads(user, node) for user in node.users
        ):
            escaping.add(node)
    seen: dict[Any, Node] = {}
    for node in list(graph.nodes):
        is_op = torch_private.is_op_overload(node.target)
        if is_op and torch_private.mutates_arguments(node.target):
            seen.clear()
        elif (node.target is operator.getitem or (is_op and _is_repeatable(node))) and node not in escaping:
            key = (
                node.target,
                repr((node.args, node.kwargs)),
                node.meta.get("recompute"),
                node.meta.get("ac_graph_id"),
            )
            if (first := seen.setdefault(key, node)) is not node:
                Before(node).replace_with(first)


def _only_reads(user: Any, node: Node) -> bool:
    """Unlike the graph's output, or the `set_` that stands for `x.data = y`."""
    if user.target is aten.copy_.default:
        return user.args[0] is not node
    if torch_private.is_op_overload(user.target):
        return not torch_private.mutates_arguments(user.target)
    if op_name(user) in WRAPPED_WRITES:
        return False
    is_functional = torch_private.is_higher_order_op(user.target) or rule_for(user.target) is not None
    return is_functional or user.target is operator.getitem or isinstance(traced(user), SYMBOLIC)


def _may_be_view(node: Node) -> bool:
    return node.target is operator.getitem or is_view(node.target)


def _is_repeatable(node: Any) -> bool:
    is_known = node.target.namespace in ("aten", "prims")
    return is_known and not is_random(node.target) and "unbacked_bindings" not in node.meta
