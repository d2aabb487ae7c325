"""Plans the small temporaries of a generated function: a dead one serves the next of its size.

An allocation, or a view for a library call, takes the host a microsecond or two. In a model whose layers are
alike, only the first layer then makes any.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import Size, Sym

# Dead temporaries that wait to be used again add to the peak, by 32 MB at most.
_LARGEST = 2 << 20  # bytes
_MOST_SPARES = 16

Lines = list[str | list[str]]
"""Statements, and lists of names to delete."""


def is_literal(layout: Layout) -> bool:
    return not any(isinstance(size, Sym) for size in (*layout.shape, *layout.strides, layout.offset))


def capacity_of(buffer: Buffer) -> tuple[torch.dtype, Size] | None:
    """Equal for buffers that can take each other's memory. None for a large one, or one of varying size."""
    is_small = is_literal(buffer.layout) and 0 < buffer.layout.span * buffer.dtype.itemsize <= _LARGEST
    return (buffer.dtype, buffer.layout.span) if is_small else None


@dataclass(eq=False)
class Block:
    """Memory that one buffer after another lies in."""

    name: str  # of a tensor that spans it
    capacity: object
    views: dict[Layout, str]  # the names of all the tensors on it
    freed_with: list[str] = field(default_factory=list)


class Temporaries:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._spares: deque[Block] = deque(maxlen=_MOST_SPARES)
        self._reusable: set[Block] = set()
        self._names = (f"w{number}" for number in itertools.count())

    def add(self, name: str, buffer: Buffer) -> Block:
        """For a tensor that has just been allocated."""
        block = Block(name, capacity_of(buffer), {buffer.layout: name})
        self._reusable.add(block)
        return block

    def reuse(self, buffer: Buffer, layouts: Collection[Layout]) -> Block | None:
        """A dead block, which now stays alive. Best is one that has tensors of these layouts already."""
        capacity = capacity_of(buffer)
        fitting = [block for block in reversed(self._spares) if block.capacity == capacity]
        block = max(fitting, key=lambda block: len(block.views.keys() & layouts), default=None)
        if block:
            self._spares.remove(block)
            block.freed_with.clear()
        return block

    def view(self, block: Block, layout: Layout) -> str:
        if layout not in block.views:
            block.views[layout] = name = next(self._names)
            form = f"{tuple(layout.shape)}, {tuple(layout.strides)}, {layout.offset}"
            self._lines.append(f"{name} = reinterpret({block.name}, {form})")
        return block.views[layout]

    def free(self, block: Block, *, is_dead: bool = True) -> None:
        """Deletes its names. If it is not dead, a result still uses it."""
        block.freed_with = list(block.views.values())
        self._lines.append(block.freed_with)
        if is_dead and block in self._reusable:
            self._spares.append(block)

    def forget(self) -> None:
        """No block so far is used again, as when the stream may have changed."""
        self._spares.clear()
        self._reusable.clear()
