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

_RETRACES_KEPT = 16


class OverlapGuard:
    """How the example inputs overlap those of them that are `written`."""

    def __init__(self, example_inputs: Sequence[Any], written: Sequence[int]) -> None:
        self._tensors, self._written = _tensors(example_inputs), frozenset(written)
        self._traced = _overlaps(self._tensors, self._written, example_inputs) if written else ()

    def around(
        self, compiled: Callable[..., Any], retrace: Callable[[Sequence[Any]], Callable[..., Any]]
    ) -> Callable[..., Any]:
        if not self._written or len(self._tensors) < 2:
            return compiled
        overlaps, traced_overlaps = functools.partial(_overlaps, self._tensors, self._written), self._traced
        retraced: dict[Hashable, Callable[..., Any]] = {}

        def run(*args: Any) -> Any:
            found = overlaps(args)
            if found == traced_overlaps:
                return compiled(*args)
            # Outside Dynamo all sizes and numbers become constants.
            layouts = ((x.shape, x.stride()) if torch_private.has_strides(x) else repr(x) for x in args)
            key = found, tuple(layouts)
            function = retraced[key] = retraced.pop(key) if key in retraced else retrace(args)
            if len(retraced) > _RETRACES_KEPT:
                del retraced[next(iter(retraced))]
            return function(*args)

        return run


def overlaps_among(args: Sequence[Any]) -> Hashable:
    """Which arguments share a storage, and how they lie on it. AOTAutograd may merge them all."""
    sharing: dict[int, list[int]] = {}
    for position in _tensors(args):
        sharing.setdefault(torch_private.storage_id()(args[position]), []).append(position)
    return tuple(tuple((i, *_layout(args[i])) for i in group) for group in sharing.values() if len(group) > 1)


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
