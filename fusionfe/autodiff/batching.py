"""Runs a backward on batched gradients, as `is_grads_batched` and vectorised Jacobians give them.

A batched tensor has no memory that a kernel could read. The samples are taken apart by calling an op: torch's
older vmap loops over an op that it has no rule for, and `torch.vmap` gets the same loop as its rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private

_LIBRARY = torch.library.Library("fusionfe", "FRAGMENT")
_RUNNING: dict[int, Callable[..., Any]] = {}  # An op can be given a number, but no function.


def for_each_sample(
    function: Callable[[list[Any]], Sequence[Any]], grads: Sequence[Any], count: int
) -> list[Any]:
    """`function(grads)`, which gives `count` tensors. Some of either may be None."""
    # An op takes at most 64 arguments, so the batched gradients travel joined, in one vector for each dtype.
    groups: dict[Any, list[int]] = {}
    for position, grad in enumerate(grads):
        if torch_private.is_batched(grad):
            groups.setdefault((grad.dtype, grad.device), []).append(position)
    shapes = {i: grads[i].shape for group in groups.values() for i in group}
    missing: set[int] = set()

    def run(*joined: Tensor) -> tuple[Tensor, ...]:
        sample = list(grads)
        for group, vector in zip(groups.values(), joined):
            for i, part in zip(group, vector.split([shapes[i].numel() for i in group])):
                sample[i] = part.reshape(shapes[i]).clone()  # All samples then have one layout.
        with torch_private.outside_vmap():
            results = function(sample)
        missing.update(i for i, y in enumerate(results) if y is None)
        # The extra result makes the op give a tuple for any count.
        return tuple(torch.empty(0) if y is None else y for y in (*results, None))

    tensors = [torch.cat([grads[i].reshape(shapes[i].numel()) for i in group]) for group in groups.values()]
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
