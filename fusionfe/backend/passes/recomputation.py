"""Lets the backward compute again what our kernels get for next to nothing, so that less is saved."""

import operator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Graph, Node

from fusionfe.backend.passes.rewrites import CASTS
from fusionfe.fx.costs import count
from fusionfe.fx.editing import Before, calls, picks, source, views_of
from fusionfe.fx.rules import norms, rule_for
from fusionfe.fx.traced import example, is_random, is_view, same, traced
from fusionfe.torch_private import compiling

aten = torch.ops.aten
# For each norm: the op that repeats its last step, and the position of its weight, which the bias follows.
NORMS = {
    aten._native_batch_norm_legit_functional.default: (norms.batch_normalized, 1),
    aten._native_batch_norm_legit.no_stats: (norms.batch_normalized, 1),
    aten.native_layer_norm.default: (norms.layer_normalized, 2),
    aten.native_group_norm.default: (norms.group_normalized, 1),
}
_CHEAP = [*(op for op, _ in NORMS.values()), aten.cat.default, aten.constant_pad_nd.default]


def as_we_fuse(graph: Graph) -> AbstractContextManager[None]:
    """The partitioner expects Inductor's decompositions, and takes any other op for a library call."""
    ruled = {node.target for node in graph.nodes if rule_for(node.target) and not is_random(node.target)}

    def is_free(node: Node) -> bool:
        """Its readers do it as they load."""
        if "recompute" in node.meta or not (_widens(node) or _applies_a_shared_mask(node)):
            return False
        return all(user.target in ruled and not is_view(user.target) for user in node.users)

    return compiling.telling_partitioner(list(ruled), _CHEAP, _is_move, is_free)


def _widens(node: Node) -> bool:
    if node.target not in CASTS:
        return False
    given, made = traced(node.all_input_nodes[0]), traced(node)
    return given.element_size() < made.element_size() and given.device == made.device


def _applies_a_shared_mask(node: Node) -> bool:
    """torch never repeats an op whose operand has another use far away, as a mask has in each layer.

    It would then save attention's weights in float32, where the 16-bit scores will do.
    """
    if node.target not in (aten.add.Tensor, aten.where.self):
        return False
    shared = (source(x) for x in node.all_input_nodes if len(source(x).users) > 1 or len(x.users) > 1)
    sizes = (count(traced(x).shape) for x in shared if isinstance(traced(x), torch.Tensor))
    return any(1 < size <= count(traced(node).shape) / 2 for size in sizes)


def _is_move(node: Node) -> bool:
    return is_view(node.target) or node.target in (*CASTS, aten.clone.default)


def _result_and_statistics(norm: Node) -> list[Node] | None:
    """If the result follows from those statistics to the bit, unlike from ones in 16 bits, or none."""
    results = [picks(norm, position) for position in range(3)]
    if not all(results):
        return None
    found = [nodes[0] for nodes in results]
    return (
        None if any(traced(x).element_size() < 4 or same(traced(x).numel(), 0) for x in found[1:]) else found
    )


def _repeated(norm: Any, parts: list[Node], before: Node) -> Node:
    (op, weight), (result, *statistics) = NORMS[norm.target], parts
    return Before(before).node(
        op, (norm.args[0], *statistics, *norm.args[weight : weight + 2]), traced(result)
    )


def let_norm_be_repeated(norm: Node) -> None:
    """Its result comes from a node that the partitioner may compute again."""
    if (parts := _result_and_statistics(norm)) is not None and not compiling.is_in_backward(norm):
        for part in parts:
            norm.append(part)
        parts[0].replace_all_uses_with(_repeated(norm, parts, parts[0]))


def restore_norms(forward: Graph) -> None:
    """The forward takes each result from the norm itself again."""
    for node in list(calls(forward, *dict.fromkeys(op for op, _ in NORMS.values()))):
        mean: Any = node.args[1]
        node.target, node.args = operator.getitem, (mean.args[0], 0)


def repeat_norm_in_backward(norm: Any, forward: set[Node]) -> None:
    """An activation's backward gets the norm's result again from what the norm's backward reads anyway."""
    if (parts := _result_and_statistics(norm)) is None:
        return
    result = parts[0]
    readers = [(user, result) for user in result.users if user not in forward and _is_pointwise(user)]
    # ReLU's backward needs only the sign, which its input has too.
    views = [user for user in result.users if user.target is aten.relu.default]
    for view in views:
        for user in view.users:
            if user.target is aten.alias.default:
                views.append(user)
            elif user.target is aten.threshold_backward.default and user.args[1:] == (view, 0):
                readers.append((user, view))
    if readers:
        repeated = _repeated(norm, parts, min(user for user, _ in readers))
        for user, read in readers:
            user.replace_input_with(read, repeated)


def let_signs_be_saved(backward: Any, forward: set[Node]) -> None:
    """ReLU's backward can do with a byte, which is less than a result that nothing else keeps."""
    grad, x, threshold = backward.args
    relu = source(x)
    if relu.target is not aten.relu.default or relu not in forward:
        return
    views = views_of(relu)
    readers = {user for view in views for user in view.users if user.target is not aten.sym_size.int}
    if all(user in forward and rule_for(user.target) for user in readers - views - {backward}):
        before, result = Before(backward), traced(backward)
        is_off = before.call(aten.le.Scalar, x, threshold)
        zero = before.call(aten.scalar_tensor.default, 0, dtype=result.dtype, device=result.device)
        before.replace_with(before.node(aten.where.self, (is_off, zero, grad), result))


def _is_pointwise(node: Node) -> bool:
    return node.target in CASTS or torch.Tag.pointwise in getattr(node.target, "tags", ())


def repeat_gather_in_backward(gather: Any, forward: set[Node]) -> None:
    """Rows that are picked many times, as a graph's nodes are by its edges, are saved only once.

    torch's partitioner repeats `index` and `gather` by itself, but never `index_select`.
    """
    readers = [user for user in gather.users if user not in forward]
    picked, rows = (example(traced(x).numel()) or 0 for x in (gather, gather.args[0]))
    if gather in forward and readers and picked >= 2 * rows and all(map(_is_pointwise, readers)):
        repeated = Before(min(readers)).node(gather.target, gather.args, traced(gather))
        for reader in readers:
            reader.replace_input_with(gather, repeated)
