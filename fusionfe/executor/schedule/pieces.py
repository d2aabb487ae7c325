"""Cuts element-wise work on a cat into one nest for each piece, so that no thread tests the others' masks."""

from __future__ import annotations

import itertools

from fusionfe.ir.expr import Holds, decided
from fusionfe.ir.index import Axis, at
from fusionfe.ir.nest import Nest, stride
from fusionfe.options import CompilerOptions

# Two or three pieces leave enough loads in flight as they are.
_FEWEST = 4
_MOST_EXPRESSIONS = 800  # over all pieces, each of which has its own copy of the code
_SHORTEST_RUN = 1024  # bytes that a piece stores side by side


def _edges(nest: Nest) -> dict[Axis, set[int]]:
    """For each axis, the places where a choice between values changes sides."""
    edges: dict[Axis, set[int]] = {}
    for condition in (condition for e in nest.exprs if isinstance(e, Holds) for condition in e.mask):
        match list(condition.terms.items()), condition.constant:
            case [(Axis(extent=int(extent)) as axis, int(sign))], int(constant) if abs(sign) == 1:
                edge = -constant if sign > 0 else constant + 1
                edges.setdefault(axis, {0, extent}).update([edge] if 0 < edge < extent else [])
    return edges


def _piece(nest: Nest, axis: Axis, start: int, end: int) -> Nest:
    part = Axis(end - start)
    axes = [part if a is axis else a for a in nest.axes if a is not axis or end - start > 1]
    return nest.rewritten(axes, {axis: at(part) + start}, decided)


def pieces_of(nest: Nest, options: CompilerOptions) -> list[Nest]:
    """Empty unless that pays."""
    if (
        not nest.is_elementwise
        or nest.taps
        or any(store.mask for store in nest.stores)
        or nest.nbytes < options.launch_bytes
    ):
        return []
    axis, edges = max(_edges(nest).items(), key=lambda item: len(item[1]), default=(None, set[int]()))
    if axis is None or len(edges) <= _FEWEST:
        return []
    ranges = list(itertools.pairwise(sorted(edges)))
    shortest = min(end - start for start, end in ranges)
    runs = (shortest * stride(store, axis) * store.buffer.dtype.itemsize for store in nest.stores)
    if min(runs) < max(min(_SHORTEST_RUN, options.launch_bytes), 1):
        return []
    pieces = [_piece(nest, axis, *bounds) for bounds in ranges]
    return pieces if sum(len(piece.exprs) for piece in pieces) <= _MOST_EXPRESSIONS else []
