"""Traces a function again when an argument that it writes to starts to overlap another.

AOTAutograd moves all writes to the end of the graph, which is right only for the overlaps it has seen, and
Dynamo does not guard on overlap.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.fx.traced import example
from fusionfe.ir.layout import Layout

Trace = Callable[[Sequence[Any]], tuple[Callable[..., Any], Sequence[int]]]
_RETRACES_KEPT = 16


def guarded_on_overlap(trace: Trace, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """`trace(inputs)` gives a compiled function and the positions of the arguments that it may write to."""
    compiled, written = trace(example_inputs)
    tensors = _tensors(example_inputs)
    if not written or len(tensors) < 2:
        return compiled
    overlaps = functools.partial(_overlaps, tensors, frozenset(written))
    traced_overlaps = overlaps(example_inputs)
    retraced: dict[Hashable, Callable[..., Any]] = {}

    def run(*args: Any) -> Any:
        found = overlaps(args)
        if found == traced_overlaps:
            return compiled(*args)
        # Outside Dynamo all sizes and numbers become constants.
        key = found, tuple((x.shape, x.stride()) if torch_private.has_strides(x) else repr(x) for x in args)
        function = retraced[key] = retraced.pop(key) if key in retraced else trace(args)[0]
        if len(retraced) > _RETRACES_KEPT:
            del retraced[next(iter(retraced))]
        return function(*args)

    return run


def writes_overlap(args: Sequence[Any], written: Sequence[int]) -> bool:
    return bool(_overlaps(_tensors(args), frozenset(written), args))


def _tensors(args: Sequence[Any]) -> list[int]:
    return [position for position, x in enumerate(args) if torch_private.has_strides(x)]


def _overlaps(tensors: list[int], written: frozenset[int], args: Sequence[Any]) -> Hashable:
    """The position and layout of each argument whose memory range meets that of a written one."""
    storages = list(map(torch_private.storage_id(), map(args.__getitem__, tensors)))
    if len(set(storages)) == len(storages):
        return ()
    spans = sorted((storage, *_byte_range(args[i]), i) for storage, i in zip(storages, tensors))
    groups: list[list[int]] = []
    reached = (0, 0)
    for storage, start, end, position in spans:
        if not groups or (storage, start) >= reached:
            groups.append([])
        groups[-1].append(position)
        reached = max(reached, (storage, end))
    return tuple(
        sorted(
            tuple((i, *_layout(args[i])) for i in sorted(group))
            for group in groups
            if len(group) > 1 and not written.isdisjoint(group)
        )
    )


def _layout(x: torch.Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return example(x.storage_offset()), tuple(map(example, x.shape)), tuple(map(example, x.stride()))


def _byte_range(x: torch.Tensor) -> tuple[int, int]:
    offset, sizes, strides = _layout(x)
    length = int(Layout(sizes, strides).span)
    return offset * x.element_size(), (offset + length) * x.element_size()
