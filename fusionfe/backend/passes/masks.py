"""Finds out at run time whether attention's mask hides nothing or is causal, and then leaves it out.

The test runs first in the graph, and its answer travels to the host while the GPU works on what comes before
attention. The backward gets the same answer.
"""

import enum
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusionfe import torch_private
from fusionfe.fx import costs
from fusionfe.fx.decompositions import decompositions
from fusionfe.fx.editing import Before, reachable
from fusionfe.fx.rules import rule_for
from fusionfe.fx.traced import SYMBOLIC, is_random, same, traced, unknown_symbols

aten = torch.ops.aten
# The kernels that take a mask, with its name.
_MASKS = {
    f"aten._scaled_dot_product_{kernel}{half}.default": name
    for kernel, name in [
        ("cudnn_attention", "attn_bias"),
        ("efficient_attention", "attn_bias"),
        ("flash_attention_for_cpu", "attn_mask"),
    ]
    for half in ("", "_backward")
}
# A score that is added to this has no weight, whatever it is.
HIDDEN = torch.finfo(torch.bfloat16).min
_CUDNNS_FALSE = -65504.0  # what torch makes of False for cuDNN
# The GPU must have products to work on while the host waits and then calls attention: 50 µs on an H100.
_FEWEST_FLOPS_AHEAD = 4e10
# Smaller layers may need the lead that the host gives up. Llama on an H100 takes 46.1 ms in place of 50.9.
_FEWEST_ATTENTION_FLOPS = 2e10
_FEWEST_USES = 8  # of each element of the mask, by heads and layers, to repay reading it once more


class _Kind(enum.IntEnum):
    OTHER = 0
    EMPTY = 1
    CAUSAL = 2


class _Call(NamedTuple):
    node: Node
    first: int  # of the op's own args. Under a checkpoint a higher-order op takes it, to restore its seed.
    named: dict[str, Any]
    parameter: str

    @property
    def mask(self) -> Node:
        return self.named[self.parameter]


def _masked_calls(graph: Graph) -> Iterator[_Call]:
    for node in graph.nodes:
        is_wrapped = torch_private.is_higher_order_op(node.target)
        for first, op in enumerate([node.target, *node.args[: 2 * is_wrapped]]):
            if torch_private.is_op_overload(op) and (parameter := _MASKS.get(str(op))):
                named = torch_private.bound_arguments(op, node.args[first:], node.kwargs)
                if isinstance(named.get(parameter), Node):
                    yield _Call(node, first, named, parameter)


def drop_plain_masks(
    forward: Graph, backward: Graph | None = None, save: Callable[[Node, Node], None] | None = None
) -> None:
    """`save(node, stand_in)` hands a node of the forward to the backward."""
    by_mask: dict[str, tuple[list[_Call], list[_Call]]] = {}  # A node has one name in both halves.
    for half, graph in enumerate(filter(None, (forward, backward))):
        for call in _masked_calls(graph):
            by_mask.setdefault(call.mask.name, ([], []))[half].append(call)
    # A backward whose mask is not the forward's could not be told, and dropout ties the two together.
    if any(not first for first, _ in by_mask.values()):
        return
    for first, second in by_mask.values():
        if not _may_pay(first) or not all(map(_may_change, first + second)):
            continue
        if (kind := _test_first(first)) is None:
            continue
        for call in first:
            _choose(call, kind)
        if second and save:
            stand_in = Before(second[0].node).node(aten.alias.default, (), traced(kind))
            for call in second:
                _choose(call, stand_in)
            save(kind, stand_in)


def _may_change(call: _Call) -> bool:
    wants_gradient = call.named.get("grad_input_mask", [False])[-1]
    return not wants_gradient and not call.named.get("is_causal") and not unknown_symbols(traced(call.mask))


def _may_pay(calls: list[_Call]) -> bool:
    pairs = [(traced(call.named["query"]), traced(call.named["key"])) for call in calls]
    scores = sum(costs.count([*query.shape[:-1], key.shape[-2]]) for query, key in pairs)
    mask, start = traced(calls[0].mask), calls[0].node
    return (
        min(costs.attention_flops(*pair) for pair in pairs) >= _FEWEST_ATTENTION_FLOPS
        and scores * mask.element_size() >= _FEWEST_USES * costs.distinct_bytes(mask)
        and sum(costs.flops(node) for node in start.graph.nodes if node < start) >= _FEWEST_FLOPS_AHEAD
    )


def _test_first(calls: list[_Call]) -> Node | None:
    """A node that gives the mask's kind on the host, if the mask needs no library call."""
    mask, graph = calls[0].mask, calls[0].node.graph
    needed = [x for x in reachable([mask], lambda node: node.all_input_nodes) if x.op != "placeholder"]
    if not all(map(_is_cheap, needed)):
        return None
    # The copies join the test's kernel, so the mask itself is stored no earlier than before.
    start = next(node for node in graph.nodes if node.op != "placeholder")
    copies: dict[Node, Node] = {}
    with graph.inserting_before(start):
        for node in sorted(needed):
            copies[node] = graph.node_copy(node, lambda x: copies.get(x, x))
    lengths = [traced(call.named[name]).shape[-2] for call in calls for name in ("query", "key")]
    is_square = all(same(length, size) for length in lengths for size in (1, 1, *traced(mask).shape)[-2:])
    hidden, edit = _hidden_value(mask), Before(start, like=calls[0].node)
    kind = edit.trace(lambda x: _kind(x, hidden, is_square), [copies.get(mask, mask)], decompositions())
    with torch_private.fake_mode_of(traced(kind)):
        on_host = traced(kind).cpu()
    sent = edit.node(_send, (kind,), None)
    sent.meta["outside_because"] = None
    received = Before(calls[0].node).node(receive_kind_of_mask, (sent,), on_host)
    received.meta["outside_because"] = "the host waits to learn whether attention can do without its mask"
    return received


def _is_cheap(node: Node) -> bool:
    if node.op != "call_function" or node.meta.get("unbacked_bindings") or is_random(node.target):
        return node.op == "get_attr"
    if torch_private.is_op_overload(node.target) and torch_private.mutates_arguments(node.target):
        return False
    return (
        node.target is operator.getitem or isinstance(traced(node), SYMBOLIC) or bool(rule_for(node.target))
    )


def _hidden_value(mask: Any) -> float:
    """The largest value of the mask that hides a key."""
    is_converted = mask.target is aten.where.self and mask.args[2].target is aten.scalar_tensor.default
    return _CUDNNS_FALSE if is_converted and same(mask.args[2].args[0], _CUDNNS_FALSE) else HIDDEN


def _kind(mask: Tensor, hidden: float, is_square: bool) -> Tensor:
    mask = mask[tuple(slice(1) if same(step, 0) else slice(None) for step in mask.stride()[:-2])].float()
    kind = (mask == 0).all().to(torch.int32) * int(_Kind.EMPTY)
    if not is_square:
        return kind
    positions = torch.arange(mask.shape[-1], device=mask.device)
    is_causal = torch.where(positions <= positions[:, None], mask == 0, mask <= hidden).all()
    return torch.where(is_causal, int(_Kind.CAUSAL), kind)


def _choose(call: _Call, kind: Node) -> None:
    """Each call does so itself, or later passes would not see how long the mask is read."""
    edit, values = Before(call.node), (traced(call.mask), False)
    chosen = edit.node(_mask_and_flag, (kind, call.mask), values)
    chosen.meta["outside_because"] = None
    positional = list(call.named)[: len(call.node.args) - call.first]
    for position, name in enumerate((call.parameter, "is_causal")):
        part = edit.node(operator.getitem, (chosen, position), values[position])
        if name in positional:
            call.node.update_arg(call.first + positional.index(name), part)
        else:
            call.node.update_kwarg(name, part)


# These run on the host in each call.


def _send(kind: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
    if not kind.is_cuda:
        return kind, None
    with torch.cuda.device(kind.device):
        if torch_private.is_capturing():  # A replay may have another mask.
            return torch.full((), _Kind.OTHER, dtype=kind.dtype, device="cpu"), None
        on_host = torch.empty((), dtype=kind.dtype, device="cpu", pin_memory=True)
        return on_host.copy_(kind, non_blocking=True), torch.cuda.current_stream().record_event()


def receive_kind_of_mask(sent: tuple[Tensor, torch.cuda.Event | None]) -> Tensor:
    kind, arrival = sent
    if arrival is not None:
        arrival.synchronize()
    return kind


def _mask_and_flag(kind: Tensor, mask: Tensor) -> tuple[Tensor | None, bool]:
    found = kind.item()
    return mask if found == _Kind.OTHER else None, found == _Kind.CAUSAL
