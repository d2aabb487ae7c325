"""Adjusts the `autograd.Function` that AOTAutograd makes, which can be reached only through its results."""

from collections.abc import Callable
from typing import Any

import torch

from fusionfe import torch_private


def with_checked_backward(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, whose backward allows `retain_graph` and refuses `create_graph`."""
    is_adjusted = False

    def run(*args: Any) -> Any:
        nonlocal is_adjusted
        if is_adjusted:
            return compiled(*args)
        first_serial = torch_private.next_autograd_serial()
        results = compiled(*args)
        # A mutated argument may be the only way to the function.
        tensors = [
            x for x in torch_private.pytree().tree_leaves((results, args)) if isinstance(x, torch.Tensor)
        ]
        if function := _find_function([x.grad_fn for x in tensors], first_serial):
            _adjust(function)
            is_adjusted = True
        return results

    return run


def _find_function(nodes: list[Any], first_serial: int) -> Any:
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen and torch_private.autograd_serial(node) >= first_serial:
            if function := torch_private.compiled_function_of(node):
                return function
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return None


def _adjust(function: Any) -> None:
    backward = function.backward

    def first_order_backward(*args: Any) -> Any:
        # AOTAutograd would sometimes raise later, and sometimes drop the second-order term.
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True is not supported through torch.compile(backend='fusionfe')")
        return backward(*args)

    function.backward = staticmethod(first_order_backward)
    torch_private.keep_saved_tensors(function)
