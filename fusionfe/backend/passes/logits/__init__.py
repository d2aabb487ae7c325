"""Computes a large product and the loss on its rows in chunks, so that its whole result is never stored.

A linear layer with cross-entropy is the usual case, but any work that keeps the rows apart will do. Where the
backward is linear in one number, as after a mean or a sum, each chunk's gradients are computed at once, in
the forward, and the backward only scales them. Otherwise the backward computes the chunks again.

The partitioner sees each loop over the chunks as one node, which `unroll_chunks` writes out afterwards.
"""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusionfe import torch_private
from fusionfe.backend.passes.logits import linearity, rows
from fusionfe.backend.passes.logits.loop import Loop, plan_loop
from fusionfe.fx import costs
from fusionfe.fx.editing import Before, calls, reachable
from fusionfe.fx.traced import is_random, is_static, tensors_in, traced
from fusionfe.torch_private import compiling

aten = torch.ops.aten
# On an H100, chunks add 4% to the time of a layer of 8192 x 2048 x 128256. A fourth product is 30% more.
_LEAST_SAVING = 256 << 20  # bytes
_SAVING_WORTH_CHUNKS = 1 << 30
_SAVING_WORTH_A_FOURTH_PRODUCT = 4 << 30
_LEAST_WIDENING = 4  # columns of the result for each of the left operand


def chunk_logits(graph: Graph) -> None:
    """In a joint graph, or one for inference."""
    for product in sorted(calls(graph, aten.mm.default, aten.addmm.default)):
        if product.users and _is_wide(product):  # It has none if an earlier loop has taken it in.
            _chunk(product)


def _is_wide(product: Any) -> bool:
    result, left = traced(product), traced(product.args[-2])
    if not is_static([*result.shape, *left.shape]) or not result.is_floating_point():
        return False
    return costs.distinct_bytes(result) > _LEAST_SAVING and result.shape[1] >= _LEAST_WIDENING * left.shape[1]


def unroll_chunks(graph: Graph) -> None:
    for node in list(calls(graph, _in_chunks)):
        results = node.meta["loop"].unroll(Before(node), node.args)
        for user in list(node.users):
            Before(user).replace_with(results[user.args[1]])
        graph.erase_node(node)


def _in_chunks(*operands: Any) -> Any:
    raise AssertionError("this node should have been unrolled")


def _chunk(product: Node) -> None:
    graph = product.graph
    gradients = filter(compiling.is_gradient, graph.find_nodes(op="placeholder"))
    backward = reachable(gradients, rows.readers)
    if product in backward or (touched := _touched(product, backward)) is None:
        return
    later = reachable([product], rows.readers)

    def between(ends: Iterable[Node], stop: Node | None = None) -> set[Node]:
        """From the product to these nodes."""
        return reachable(ends, lambda node: [x for x in rows.operands(node) if x in later and x is not stop])

    def used_outside(nodes: set[Node], region: set[Node]) -> list[Node]:
        return sorted(node for node in nodes if not region.issuperset(rows.readers(node)))

    factor, scaled = linearity.common_factor(touched & backward, backward, later)
    if factor is not None or touched.isdisjoint(backward):
        region = between(touched, factor) | scaled
        loops = [plan_loop(product, region, used_outside(region & later, region), factor)]
        worth = min(_SAVING_WORTH_CHUNKS, _footprint(graph, backward) // 8)
    else:
        first, second = between(touched - backward), between(touched & backward)
        results = used_outside(first, first | second), used_outside(second - first, second)
        loops = [plan_loop(product, *part, None) for part in zip((first, second), results)]
        worth = _SAVING_WORTH_A_FOURTH_PRODUCT
    least = _LEAST_SAVING if compiling.has_memory_budget() else max(_LEAST_SAVING, worth)
    found = [loop for loop in loops if loop and loop.saving >= least and _can_place(loop)]
    if len(found) == len(loops):
        for loop in reversed(found):
            _insert(loop, factor, backward)
        graph.eliminate_dead_code()


def _footprint(graph: Graph, backward: Collection[Node]) -> int:
    """Roughly the bytes at the end of the forward: the inputs, and what its library calls have made."""
    held = (x for x in graph.nodes if x not in backward and (x.op == "placeholder" or costs.flops(x)))
    return sum(map(costs.distinct_bytes, tensors_in(list(map(traced, held)))))


def _touched(product: Node, backward: Collection[Node]) -> set[Node] | None:
    """The nodes that make or read something about as large as the product, unless one must have all of it."""
    touched, stack = {product}, [product]
    while stack:
        for user in rows.readers(stack.pop()):
            if user.op == "output" or (user.target is aten.mm.default and user not in backward):
                return None
            if user not in touched:
                touched.add(user)
                stack += [user] if user.target is not aten.mm.default and rows.is_large(user, product) else []
    return touched


def _position(loop: Loop) -> Node:
    """The first node that needs one of its results."""
    return min(user for result in loop.results for user in result.users if user not in loop.nodes)


def _late_operands(loop: Loop, position: Node) -> list[Node]:
    late = [x for x in loop.operands if x >= position]
    return sorted(reachable(late, lambda node: [x for x in node.all_input_nodes if x >= position]))


def _can_place(loop: Loop) -> bool:
    """Operands that come later must be free to move. A checkpoint has its own plan for the memory."""
    late = _late_operands(loop, _position(loop))
    is_pure = all(
        torch_private.is_op_overload(x.target) and not (x.is_impure() or is_random(x.target)) for x in late
    )
    return (
        is_pure
        and not any(x in loop.nodes for x in late)
        and not any("recompute" in x.meta for x in loop.nodes)
    )


def _insert(loop: Loop, factor: Node | None, backward: set[Node]) -> None:
    position = _position(loop)
    for node in _late_operands(loop, position):
        position.prepend(node)
    edit = Before(position, like=loop.results[0])
    whole = edit.node(_in_chunks, tuple(loop.operands), loop.values())
    whole.meta["loop"] = loop
    if backward and backward.isdisjoint(loop.operands):  # Under a memory budget it could be repeated.
        whole.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for index, result in enumerate(loop.results):
        part = edit.node(operator.getitem, (whole, index), traced(whole)[index])
        users = [user for user in result.users if user not in loop.nodes]
        finish = Before(min(users), like=result)
        if factor is not None and result in backward:
            part = finish.call(aten.mul.Tensor, part, factor)
        if traced(part).dtype != traced(result).dtype:
            part = finish.call(aten._to_copy.default, part, dtype=traced(result).dtype)
        for user in users:
            user.replace_input_with(result, part)
