"""Joins single loads, or single stores, of neighbouring elements in one body into vectors.

They come from code that is written out for each element of a tile, and so has no loop over lanes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusionfe.executor.codegen.builder import array_of
from fusionfe.executor.codegen.kernel_ir import (
    Allocate,
    Array,
    Body,
    Element,
    For,
    If,
    Let,
    Statement,
    StoreVector,
    Vector,
)
from fusionfe.executor.codegen.precision import saturates
from fusionfe.ir.expr import Expr, Load
from fusionfe.ir.index import ZERO, Axis, Index
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.nest import Store
from fusionfe.ir.sizes import split_multiple

_lanes = functools.cache(lambda width: Axis(width, "k"))


def is_aligned(first: Load, width: int) -> bool:
    return first.buffer.alignment >= width * first.dtype.itemsize and first.offset.is_multiple(width)


def _vector(first: Load, width: int) -> Vector:
    return Vector(first.dtype, _lanes(width), first.buffer, first.offset, first.mask, True)


def as_vector(values: Sequence[Expr]) -> Vector | None:
    """If they are the elements of one aligned vector, in order."""
    first = values[0]
    if not isinstance(first, Load) or not is_aligned(first, len(values)):
        return None
    wanted = (Load(first.dtype, first.buffer, first.offset + n, first.mask) for n in range(len(values)))
    return _vector(first, len(values)) if all(a is b for a, b in zip(values, wanted)) else None


def _runs(accesses: dict[int, Load]) -> Iterator[list[int]]:
    """The keys of accesses that make whole aligned vectors, each as wide as it can be."""
    alike: dict[object, dict[int, int]] = {}
    for key, access in accesses.items():
        offset, widest = access.offset, VECTOR_BYTES // access.dtype.itemsize
        vectors, lane = split_multiple(offset.constant, widest)
        if isinstance(lane, int) and not isinstance(access.buffer, Array):
            alike.setdefault((access.buffer, access.dtype, Index(offset.terms, vectors), access.mask), {})[
                lane
            ] = key
    for lanes in alike.values():
        while len(lanes) > 1:
            lane, width = min(lanes), 1
            first = accesses[lanes[lane]]
            while all(lane + n in lanes for n in range(2 * width)) and is_aligned(first, 2 * width):
                width *= 2
            run = [lanes.pop(lane + n) for n in range(width)]
            yield from [run] * (width > 1)


def _is_plain(store: Store) -> bool:
    are_bits = store.buffer.dtype.is_floating_point and not store.value.dtype.is_floating_point
    return not (store.combine or are_bits or saturates(store.value))


def coalesce(body: Body) -> Body:
    """A vector is loaded where the first of its elements was, and stored where the last was."""
    loads = {n: s.value for n, s in enumerate(body) if type(s) is Let and isinstance(s.evaluated, Load)}
    plain = {n: s for n, s in enumerate(body) if isinstance(s, Store) and _is_plain(s)}
    changed: dict[int, list[Statement]] = {}
    sources = {n: e for n, e in loads.items() if isinstance(e, Load) and body[n] == Let(e)}
    for run in _runs(sources):
        vector = _vector(sources[run[0]], len(run))
        changed |= {n: [Let(sources[n], Element(vector.dtype, vector, ZERO + k))] for k, n in enumerate(run)}
        changed[min(run)].insert(0, Let(vector))
    for run in _runs({n: store.address for n, store in plain.items()}):
        target = plain[run[0]].address
        lanes = array_of("lanes", target.dtype, len(run))
        changed |= {n: [Store(lanes, ZERO + k, plain[n].value)] for k, n in enumerate(run)}
        changed[min(run)].insert(0, Allocate(lanes))
        changed[max(run)].append(StoreVector(target, lanes))
    result: list[Statement] = []
    for n, statement in enumerate(body):
        if isinstance(statement, For | If):
            statement = replace(statement, body=coalesce(statement.body))
        result += changed.get(n) or [statement]
    return tuple(result)
