"""Adjusts the `autograd.Function` that AOTAutograd makes, which can be reached only through its results."""

from collections.abc import Callable
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.autodiff.batching import for_each_sample
from fusionfe.autodiff.derivatives import refuse_tangents
from fusionfe.autodiff.replay import Replay, refusal


def with_full_backward(compiled: Callable[..., Any], replay: Replay) -> Callable[..., Any]:
    """`compiled`, whose backward allows `retain_graph`, `create_graph` and batched gradients."""
    is_adjusted = False

    def run(*args: Any) -> Any:
        nonlocal is_adjusted
        if is_adjusted and replay.obstacle:
            return compiled(*args)
        random_states = replay.random_states()
        first_serial = torch_private.next_autograd_serial()
        results = compiled(*args)
        # A mutated argument may be the only way to the function.
        if node := _find_node(results, first_serial) or _find_node(args, first_serial):
            if not is_adjusted:
                _adjust(torch_private.compiled_function_of(node), replay)
                is_adjusted = True
            node.fusionfe_call = None if replay.obstacle else replay.keep(args, random_states)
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
    replay.learn(function)

    def backward(node: Any, *args: Any) -> Any:
        is_boxed = len(args) == 1 and isinstance(args[0], list)  # from torch 2.13 on
        grads = args[0] if is_boxed else args
        refuse_tangents(grads)
        call = getattr(node, "fusionfe_call", None)
        if not torch_private.backward_keeps_graph():
            node.fusionfe_call = None
        if torch.is_grad_enabled():
            # AOTAutograd would sometimes raise later, and sometimes drop the second-order term.
            if call is None:
                raise refusal(replay.obstacle or "an earlier backward without retain_graph=True has freed it")
            return tuple(replayed(node, call, grads))
        del call  # The backward frees each saved input after its last use.
        if not any(map(torch_private.is_batched, grads)):
            return first_order(node, *args)
        kept = _Unpacked(node)

        def one(grads: Any) -> Any:
            return first_order(kept, *([list(grads)] if is_boxed else grads))

        return tuple(for_each_sample(one, grads, len(node.needs_input_grad)))

    function.backward = staticmethod(backward)
    torch_private.keep_saved_tensors(function)


class _Unpacked:
    """Stands for a node whose backward runs several times over, on tensors that are unpacked once."""

    def __init__(self, node: Any) -> None:
        self._node, self.saved_tensors = node, node.saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def maybe_clear_saved_tensors(self) -> None:
        """Autograd does so itself when the node is done."""
