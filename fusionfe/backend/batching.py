"""Runs a backward on batched gradients, as `is_grads_batched` and vectorised Jacobians give them.

A batched tensor has no memory that a kernel could read. The samples are taken apart by calling an op: torch's
older vmap loops over an op that it has no rule for, and `torch.vmap` gets the same loop as its rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fusionfe", "FRAGMENT")
_RUNNING: dict[int, Callable[..., Any]] = {}  # An op can be given a number, but no function.


def for_each_sample(
    function: Callable[[list[Any]], Sequence[Any]], grads: Sequence[Any], count: int
) -> list[Any]:
    """`function(grads)`, which gives `count` tensors. Some of either may be None."""
    missing: set[int] = set()

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        results = function([None if grad is None else next(given) for grad in grads])
        missing.update(i for i, y in enumerate(results) if y is None)
        # The extra result makes the op give a tuple for any count.
        return tuple(torch.empty(0) if y is None else y for y in (*results, None))

    tensors = [grad for grad in grads if grad is not None]
    _RUNNING[id(run)] = run
    try:
        *results, _ = _op(len(tensors), count + 1)(id(run), *tensors)
    finally:
        del _RUNNING[id(run)]
    return [None if i in missing else y for i, y in enumerate(results)]


@functools.cache
def _op(inputs: int, results: int) -> Any:
    name = f"for_each_sample_{inputs}_{results}"
    parameters = ", ".join(f"Tensor x{i}" for i in range(inputs))
    _LIBRARY.define(f"{name}(int key, {parameters}) -> ({', '.join(['Tensor'] * results)})")
    _LIBRARY.impl(name, lambda key, *tensors: _RUNNING[key](*tensors), "CompositeImplicitAutograd")
    op = getattr(torch.ops.fusionfe, name).default

    def loop(info: Any, dims: Sequence[int | None], *args: Any) -> Any:
        samples = [
            op(*(x if dim is None else x.select(dim, i) for x, dim in zip(args, dims)))
            for i in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*samples))), (0,) * results

    torch.library.register_vmap(op, loop, lib=_LIBRARY)
    return op
