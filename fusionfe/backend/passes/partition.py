"""Splits a joint graph into forward and backward, after rewrites that make the backward read less."""

import itertools
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusionfe.backend.passes import recomputation
from fusionfe.backend.passes.channels_last import use_channels_last
from fusionfe.backend.passes.logits import chunk_logits
from fusionfe.backend.passes.masks import drop_plain_masks
from fusionfe.backend.passes.rewrites import CASTS, speed_up, widen_in_product
from fusionfe.backend.workarounds.draws import RECOMPUTED, keep_draws, refuse_draws_in_subgraphs
from fusionfe.backend.workarounds.saturation import saturate_mx_casts
from fusionfe.backend.workarounds.saving import (
    Halves,
    check_gradients_are_only_read,
    separate_backward_buffers,
)
from fusionfe.fx.editing import Before, calls, outputs, picks, source, writes
from fusionfe.fx.placement import fusion_device_type, unusable
from fusionfe.fx.rules import pooling
from fusionfe.fx.seeds import draw_from_seed, is_uniform_draw
from fusionfe.fx.traced import example, is_view, op_name, traced, unknown_symbols
from fusionfe.torch_private import compiling

aten = torch.ops.aten
_MAX_POOLS = {
    aten.max_pool2d_with_indices.default: (2, aten.max_pool2d_with_indices_backward.default),
    aten.max_pool3d_with_indices.default: (3, aten.max_pool3d_with_indices_backward.default),
}
# Their result is one of their operand's elements, which their backward finds by comparing.
_SELECTIONS = {
    f"aten.{name}"
    for name in ("amax", "amin", "max", "min", "median", "nanmedian", "index_reduce", "scatter_reduce")
}


class Freedoms(NamedTuple):
    """What the user's settings allow the rewrites."""

    fuse_random: bool
    by_batch: bool  # to choose by the size or the contents of a batch, which changes its rows' rounding
    may_wait: bool  # for the GPU, which no CUDA graph can


def rewrite_for_inference(graph: Graph, freedoms: Freedoms) -> None:
    saturate_mx_casts(graph)
    speed_up(graph)
    if freedoms.by_batch:
        chunk_logits(graph)
        use_channels_last(graph)
        if freedoms.may_wait:
            drop_plain_masks(graph)


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, freedoms: Freedoms, **options: Any
) -> Any:
    graph = joint.graph
    graph.eliminate_dead_code()
    check_gradients_are_only_read(graph)
    if not inputs:  # A nested region. torch traces its halves again, which the rewrites' ops would break.
        halves = Halves(joint, inputs, num_fwd_outputs, **options)
        keep_draws(halves, lambda node: False)
        return halves.forward, halves.backward
    refuse_draws_in_subgraphs(joint)
    saturate_mx_casts(graph)
    buffers = separate_backward_buffers(graph)
    for node in calls(graph, aten.native_batch_norm_backward.default):
        if node.args[7]:  # In training it does not read the running statistics.
            node.args = (*node.args[:3], None, None, *node.args[5:])
    device_type = fusion_device_type(graph)

    def is_fused(node: Node) -> bool:
        # The ops that the rewrites bring in have only a rule, and can neither run in eager nor be traced.
        if compiling.traces_backward_again() or unknown_symbols(
            [traced(node), *map(traced, node.all_input_nodes)]
        ):
            return False
        return not unusable(node, device_type)

    def fused(*targets: Any) -> list[Node]:
        return list(filter(is_fused, calls(graph, *targets)))

    def can_seed(node: Node) -> bool:
        return freedoms.fuse_random and is_uniform_draw(node) and is_fused(node)

    for node in fused(*_MAX_POOLS):
        _save_pool_offsets(node)
    for node in list(graph.nodes):
        # Under activation checkpointing torch would draw in eager, from a saved state.
        if node.meta.get("recompute") in RECOMPUTED and can_seed(node):
            draw_from_seed(node).meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward = _forward_nodes(graph, num_fwd_outputs)
    for node in fused(*recomputation.NORMS):
        recomputation.repeat_norm_in_backward(node, forward)
    for node in fused(aten.threshold_backward.default):
        recomputation.let_signs_be_saved(node, forward)
    for node in calls(graph, aten.eq.Tensor):
        _save_searched_values(node, forward)
    speed_up(graph)  # Late, as it merges nodes of the backward with their equals in the forward.
    for node in fused(*recomputation.NORMS):
        recomputation.let_norm_be_repeated(node)
    for node in fused(aten.index_select.default):
        recomputation.repeat_gather_in_backward(node, forward)
    if by_batch := freedoms.by_batch and not compiling.traces_backward_again():
        chunk_logits(graph)
    for gradient in dict.fromkeys(outputs(graph)[num_fwd_outputs:]):
        if gradient is not None and gradient.target in CASTS:
            widen_in_product(gradient)
    products = [node for node in calls(graph, aten.mm.default, aten.mm.dtype) if node not in forward]
    for first, second in itertools.pairwise(sorted(products)):
        _free_the_larger_operand_first(first, second)
    written = [source(node.all_input_nodes[0]) for node in writes(graph)]
    written += [*compiling.inputs_written_afterwards(graph), *buffers]
    with recomputation.as_we_fuse(graph):
        halves = Halves(joint, inputs, num_fwd_outputs, **options)
    recomputation.restore_norms(halves.forward.graph)
    keep_draws(halves, can_seed)
    if by_batch:
        use_channels_last(halves.forward.graph, halves.backward.graph, num_fwd_outputs)
    if by_batch and freedoms.may_wait:
        drop_plain_masks(halves.forward.graph, halves.backward.graph, halves.save)
    halves.save_old_values({node.name for node in written})
    for buffer, stand_in in buffers.items():
        halves.pass_buffer(buffer.name, stand_in.name)
    return halves.forward, halves.backward


def _save_pool_offsets(node: Any) -> None:
    """Saves one byte for each window, instead of an int64 index and the whole input."""
    (rank, backward), (x, *settings) = _MAX_POOLS[node.target], node.args
    users: list[Any] = [user for indices in picks(node, 1) for user in indices.users]
    if not users or any(user.target is not backward for user in users):
        return
    if pooling.unfusable_window(rank, traced(x), *settings):
        return
    sizes, (values, indices) = Before(node).sizes(x), traced(node)
    node.target, node.args = pooling.max_pool_with_offsets, (rank, x, *settings)
    node.meta["val"] = values, indices.to(torch.int8)
    for result in picks(node, 1):
        result.meta["val"] = traced(node)[1]
    for user in users:
        user.target = pooling.max_pool_backward_from_offsets
        user.args = (rank, user.args[0], user.args[-1], *user.args[2:-1], sizes)


def _forward_nodes(graph: Graph, num_fwd_outputs: int) -> set[Node]:
    forward = set(outputs(graph)[:num_fwd_outputs])
    for node in reversed(graph.nodes):
        is_write = node.target is aten.copy_.default and not compiling.is_in_backward(node)
        if node in forward or is_write:
            forward.update([node, *node.all_input_nodes])
    return forward


def _save_searched_values(comparison: Node, forward: set[Node]) -> None:
    """Worked out again they may round otherwise. If none equals the maximum, the gradient is NaN."""
    read, stack = set(), [] if comparison in forward else [comparison]
    while stack:
        node = stack.pop()
        if node not in read:
            read.add(node)
            stack += [] if node in forward else node.all_input_nodes
    read &= forward
    if any(op_name(source(node, *CASTS)) in _SELECTIONS for node in read):
        for node in read:
            if isinstance(traced(node), torch.Tensor):
                source(node).meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _free_the_larger_operand_first(first: Node, second: Node) -> None:
    """In a linear layer's backward, a huge weight's 16-bit copy then goes before its gradient comes."""
    operands = [{source(x) for x in product.all_input_nodes} for product in (first, second)]
    shared = operands[0] & operands[1]

    def freed(sources: set[Node]) -> int:
        own = [traced(x) for x in sources - shared if x.op != "placeholder"]
        return sum((example(x.numel()) or 0) * x.element_size() for x in own)

    if not shared or freed(operands[1]) <= freed(operands[0]) or any(x >= first for x in operands[1]):
        return
    moved = [second]
    for node in moved:
        moved += [x for x in node.all_input_nodes if x > first]
    if all(is_view(node.target) for node in moved[1:]):
        for node in sorted(set(moved)):
            first.prepend(node)
