"""Adjusts the `autograd.Function` that AOTAutograd makes, which can be reached only through its results."""

from collections.abc import Callable
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.backend.replay import Replay, refusal


def with_full_backward(compiled: Callable[..., Any], replay: Replay) -> Callable[..., Any]:
    """`compiled`, whose backward allows `retain_graph` and `create_graph`."""
    is_adjusted = False

    def run(*args: Any) -> Any:
        nonlocal is_adjusted
        if is_adjusted and replay.obstacle:
            return compiled(*args)
        call = None if replay.obstacle else replay.before_forward(args)
        first_serial = torch_private.next_autograd_serial()
        results = compiled(*args)
        # A mutated argument may be the only way to the function.
        if node := _find_node(results, first_serial) or _find_node(args, first_serial):
            if not is_adjusted:
                _adjust(torch_private.compiled_function_of(node), replay)
                is_adjusted = True
            node.fusionfe_call = None if replay.obstacle else call
        return results

    return run


def _find_node(values: Any, first_serial: int) -> Any:
    nodes, seen = [x.grad_fn for x in values if isinstance(x, torch.Tensor)], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen and torch_private.autograd_serial(node) >= first_serial:
            if torch_private.compiled_function_of(node):
                return node
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return None


def _adjust(function: Any, replay: Replay) -> None:
    first_order = function.backward
    replayed = torch.compiler.disable(replay.gradients)
    if not replay.obstacle and torch_private.has_hidden_results(function):
        replay.obstacle = "it updates an input that needs a gradient, or returns several views of one tensor"

    def backward(node: Any, *grads: Any) -> Any:
        call = getattr(node, "fusionfe_call", None)
        if not torch_private.backward_keeps_graph():
            node.fusionfe_call = None
        if not torch.is_grad_enabled():
            return first_order(node, *grads)
        # AOTAutograd would sometimes raise later, and sometimes drop the second-order term.
        if call is None:
            raise refusal(replay.obstacle or "an earlier backward without retain_graph=True has freed it")
        is_boxed = len(grads) == 1 and isinstance(grads[0], list)  # from torch 2.13 on
        return tuple(replayed(call, torch_private.wanted_gradients(node), grads[0] if is_boxed else grads))

    function.backward = staticmethod(backward)
    torch_private.keep_saved_tensors(function)
