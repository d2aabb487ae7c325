"""How scatters become nodes: as stores at loaded indices, or as sums over the entries in sorted order.

An *entry* is a point of the dims along which the index varies. It moves a whole row of the other dims.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusionfe.ir import nodes, sorts
from fusionfe.ir.graph import Node, Ranges, Scatter, Segments
from fusionfe.ir.index import ZERO, Index, Loaded, at, flatten, unflatten
from fusionfe.ir.nodes import apply, cast, constant, own_index, size_value, widened
from fusionfe.ir.op_lowerings import Scope, Site, lowers
from fusionfe.ir.sizes import Shape, Size, product, value_of
from fusionfe.records.ops.ordering import SCATTER_KINDS
from fusionfe.records.program import Operand, Ref
from fusionfe.records.reduction_kinds import MAX, SUM, ReductionKind

INT = torch.int32
_ATOMIC = (torch.float32, torch.float64, torch.int32, torch.int64)

# Sorting pays for itself over so many values, in rows of so many bytes.
_MANY_VALUES = 1 << 24
_WIDE_ROW = 256
# With so many entries for each row, atomics would queue at the same few addresses.
_CROWDED = 2048
# To compare so many pairs takes no longer than the launch of a search.
_FEW_PAIRS = 1 << 22


def sort(keys: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(torch.sort(keys, stable=True))


def searchsorted(keys: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor]:
    return (torch.searchsorted(keys, wanted, out_int32=True),)


def _full(shape: Shape, value: float | complex, dtype: torch.dtype) -> Node:
    return nodes.broadcast(constant(value, dtype), shape)


def _taken(x: Node, places: Node) -> Node:
    """The rows of `x` at a vector of places."""
    shape = (*places.shape, *x.shape[1:])
    return nodes.reindex(x, shape, [at(Loaded(_by_row(places, shape), x.shape[0])), *own_index(shape)[1:]])


def _by_row(vector: Node, shape: Shape) -> Node:
    return nodes.reindex(vector, shape, own_index(shape)[:1])


def _every(vector: Node, count: Size, step: int, first: int) -> Node:
    return nodes.reindex(vector, (count,), [own_index((count,))[0] * step + first])


def _test(name: str, a: Node, b: Node) -> Node:
    return apply(name, a, b, dtype=torch.bool)


@dataclass(frozen=True)
class _Entries:
    """A scatter's index, and the view in which entries, and the rows that they go to, are the first dim."""

    scope: Scope
    index: Node
    dim: int
    target: Shape
    dims: tuple[int, ...]  # of the entries

    @property
    def count(self) -> Size:
        return product(self.index.shape[d] for d in self.dims)

    @property
    def rows(self) -> Size:
        return product(self.target[d] for d in self.dims)

    @property
    def columns(self) -> list[int]:
        return [d for d in range(len(self.target)) if d not in self.dims]

    def as_rows(self, x: Node, keeps_columns: bool = True) -> Node:
        """For a node in the shape of the index or of the target."""
        sizes = [x.shape[d] for d in self.dims]
        shape = (product(sizes), *(x.shape[d] for d in self.columns if keeps_columns))
        first, *others = own_index(shape)
        index = dict(zip(self.dims, unflatten(first, sizes))) | dict(zip(self.columns, others))
        return nodes.reindex(x, shape, [index.get(d, ZERO) for d in range(len(x.shape))])

    def from_rows(self, x: Node, shape: Shape) -> Node:
        here = own_index(shape)
        row = flatten([here[d] for d in self.dims], [shape[d] for d in self.dims])
        return nodes.reindex(x, shape, [row, *(here[d] for d in self.columns)][: len(x.shape)])

    @functools.cached_property
    def keys(self) -> Node:
        """The row of each entry. An index out of range is reported, and gets the row after the last."""
        shape, size = self.index.shape, self.target[self.dim]
        here: list[Index] = list(own_index(shape))
        here[self.dim] = at(Loaded(self.index, size))
        row = flatten([own_index(self.target)[d] for d in self.dims], [self.target[d] for d in self.dims])
        clamped = nodes.reindex(nodes.position(self.target, row), shape, here)
        inside = _test(
            "logical_and", _test("ge", self.index, size_value(0)), _test("lt", self.index, size_value(size))
        )
        return self.as_rows(apply("where", inside, clamped, size_value(self.rows)), keeps_columns=False)

    def scattered(
        self, base: Node, source: Node, kind: ReductionKind | None, keep: Node | None = None
    ) -> Node:
        combine = kind.name if kind else None
        return Scatter(base.dtype, base.shape, base, self.dim, self.index, source, keep, combine, bool(kind))

    def per_row(self, kind: ReductionKind, start: int, values: Node) -> Node:
        """An integer for each row, from one for each entry. The order of such atomics does not matter."""
        base = _full((self.rows + 1,), start, values.dtype)
        return Scatter(values.dtype, base.shape, base, 0, self.keys, values, None, kind.name, True)

    @functools.cached_property
    def counts(self) -> Node:
        """In the shape of the target."""
        counts = self.per_row(SUM, 0, _full((self.count,), 1, INT))
        return self.from_rows(counts, self.target)

    @functools.cached_property
    def sorted(self) -> list[Node]:
        """The keys in order, and the entries that have them. Scatters with one index share these."""
        keys = cast(self.keys, torch.int16 if self.rows < 2**15 - 1 else INT)  # Radix sorts go byte by byte.
        if sorts.sorts_on_chip(INT, 1, self.count, self.scope.options):
            return sorts.ranked(keys, sorts.positions(keys.shape, 0), 0, self.count, False, self.count)
        return self.scope.call(sort, [keys], [keys, self.keys])

    def search(self, wanted: Node) -> Node:
        """How many keys are less than each of these."""
        keys = self.sorted[0]
        if product(shape := (*wanted.shape, *keys.shape)) <= _FEW_PAIRS:
            each = nodes.reindex(cast(keys, INT), shape, own_index(shape)[1:])
            return nodes.reduced("sum", cast(_test("lt", each, _by_row(cast(wanted, INT), shape)), INT), (1,))
        return self.scope.call(searchsorted, [keys, cast(wanted, keys.dtype)], [cast(wanted, INT)])[0]

    def totals(self, kind: ReductionKind, source: Node, start: Node, end: Node) -> Node:
        """For ranges of the sorted entries. Long ones take the totals of whole runs, and of runs of runs.

        So no thread adds more than a few times the cube root of all entries, however skewed the index is.
        """
        keys, order = self.sorted
        run = max(1 << math.ceil(math.log2(value_of(self.count)) / 3), 32)
        places: Node | None = order
        terms, span, length = [], run, constant(run, INT)
        # Where runs begin depends on the other rows' entries.
        while span <= run * run and self.count >= 4 * span and not self.scope.options.batch_invariant:
            first = apply("floordiv", apply("add", start, constant(run - 1, INT)), length)
            last = apply("maximum", first, apply("floordiv", end, length))
            gap = apply("mul", first, length), apply("mul", last, length)
            terms.append(Ranges(source, places, (start, end, *gap)))
            count = self.count // span
            is_whole = _test("eq", _every(keys, count, span, 0), _every(keys, count, span, span - 1))
            begin = apply("mul", sorts.positions((count,), 0), length)
            ends = apply("where", is_whole, apply("add", begin, length), begin)
            source = _segments(kind, [Ranges(source, places, (begin, ends))])
            places, start, end, span = None, first, last, span * run
        return _segments(kind, [*terms, Ranges(source, places, (start, end))])

    def reduced_by_row(
        self, kind: ReductionKind, base: Node, source: Node, include_self: bool
    ) -> tuple[Node, Node]:
        """With each row's count. Each element of the result is written once, so it fuses with its users."""
        starts = self.search(sorts.positions((self.rows + 1,), 0))
        start, end = (_every(starts, self.rows, 1, n) for n in (0, 1))
        totals = self.from_rows(self.totals(kind, self.as_rows(source), start, end), self.target)
        counts = self.from_rows(apply("sub", end, start), self.target)
        result = apply(str(kind.combine), base, totals) if include_self else totals
        return apply("where", _test("gt", counts, constant(0, INT)), result, base), counts

    def reduced_by_entry(self, kind: ReductionKind, base: Node, source: Node) -> Node:
        """The first entry of each row updates it, so only those are touched, and each is rounded once."""
        keys = self.sorted[0]
        (place,) = own_index(both := (2 * self.count,))  # Each key and the next number, in one search.
        twice = nodes.reindex(cast(keys, INT), both, [place // 2])
        bounds = self.search(apply("add", twice, cast(nodes.position(both, place % 2), INT)))
        start, end = (_every(bounds, self.count, 2, n) for n in (0, 1))
        is_first = _test("eq", start, sorts.positions(keys.shape, 0))
        totals = self.totals(kind, self.as_rows(source), start, apply("where", is_first, end, start))
        rows, index = self.as_rows(base), _by_row(cast(keys, torch.int64), totals.shape)
        update = 0, index, totals, _by_row(is_first, totals.shape), kind.name, False
        return self.from_rows(Scatter(rows.dtype, rows.shape, rows, *update), self.target)


def _segments(kind: ReductionKind, terms: Sequence[Ranges]) -> Node:
    source, start = terms[0].source, terms[0].bounds[0]
    return Segments(source.dtype, (*start.shape, *source.shape[1:]), kind.name, tuple(terms))


def _entries(scope: Scope, index: Node, dim: int, target: Shape, is_expanded: Sequence[bool]) -> _Entries:
    if target[dim] == 0:
        raise RuntimeError("every index is out of range for a dim that is empty")
    dims = (
        d
        for d, size in enumerate(index.shape)
        if d == dim or not (is_expanded[d] or size == 1) or size != target[d]
    )
    return _Entries(scope, cast(index, torch.int64), dim, target, tuple(dims))


def _accumulated(
    entries: _Entries, base: Node, source: Node, reduce: str, include_self: bool, repeats: bool
) -> Node:
    """With `repeats`, float results must have the same bits on each run."""
    kind, dtype = SCATTER_KINDS[reduce], base.dtype
    is_float = dtype.is_floating_point or dtype.is_complex
    wide = widened(base).dtype if is_float or dtype in _ATOMIC else torch.int64
    source, values = cast(source, wide), product(source.shape)
    must_sort = (repeats and is_float and not kind.selects) or wide not in _ATOMIC
    is_sparse = include_self and reduce != "mean" and 8 * entries.count < entries.rows
    is_sparse &= not (is_float and entries.scope.options.batch_invariant)  # It rounds at another point.
    can_sort = entries.count < 2**30 and entries.rows < 2**30
    if is_sparse and can_sort and (must_sort or wide != dtype):
        return entries.reduced_by_entry(kind, base, source)

    base = cast(base, wide)
    is_wide = values >= _MANY_VALUES and values // entries.count * wide.itemsize >= _WIDE_ROW
    is_crowded = (
        values >= _MANY_VALUES // 16 and entries.count >= _CROWDED * entries.rows and not kind.selects
    )
    if must_sort and not can_sort:
        raise RuntimeError("a scatter that is sorted can have at most 2^30 indices, into as many rows")
    if must_sort or (can_sort and not is_sparse and (is_wide or is_crowded)):
        result, counts = entries.reduced_by_row(kind, base, source, include_self)
    elif include_self and reduce != "mean":
        return entries.scattered(base, source, kind)
    else:
        start = base if include_self else _full(base.shape, kind.identity(wide), wide)
        result, counts = entries.scattered(start, source, kind), entries.counts
        result = apply("where", _test("gt", counts, constant(0, INT)), result, base)
    if reduce != "mean":
        return result
    counts = apply("maximum", apply("add", counts, constant(include_self, INT)), constant(1, INT))
    return apply("truediv" if is_float else "floordiv", result, cast(counts, wide))


def _operands(
    site: Site, x: Ref, index: Ref, source: Operand, dim: int
) -> tuple[Node, Node, _Entries | None]:
    """The source is cut to the shape of the index. There are no entries if that is empty."""
    base, places = cast(site.node(x), site.dtype), site.node(index)
    values = cast(site.node(source), site.dtype)
    values = nodes.reindex(values, places.shape, own_index(places.shape)[: len(values.shape)])
    if product(places.shape) == 0:
        return base, values, None
    is_expanded = [site.scope.is_expanded(index, d) for d in range(len(places.shape))]
    return base, values, _entries(site.scope, places, dim, base.shape, is_expanded)


@lowers("scatter")
def _scatter(site: Site, x: Ref, index: Ref, source: Operand, dim: int) -> Node:
    base, values, entries = _operands(site, x, index, source, dim)
    if entries is None:
        return base
    keep, is_one_value = None, not site.scope.program.type_of(source).is_tensor
    if site.scope.options.deterministic and not is_one_value and entries.index.shape[dim] != 1:
        # The last entry of each row wins, as on the CPU.
        numbers = nodes.position((entries.count,), own_index((entries.count,))[0])
        is_last = _test("eq", _taken(entries.per_row(MAX, -1, numbers), entries.keys), numbers)
        keep = entries.from_rows(is_last, values.shape)
    return entries.scattered(base, values, None, keep)


@lowers("scatter_reduce")
def _scatter_reduce(
    site: Site, x: Ref, dim: int, index: Ref, source: Ref, reduce: str, include_self: bool
) -> Node:
    base, values, entries = _operands(site, x, index, source, dim)
    repeats = site.scope.options.deterministic
    return _accumulated(entries, base, values, reduce, include_self, repeats) if entries else base


@lowers("index_put_accumulate")
def _index_put_accumulate(site: Site, x: Ref, index: Ref, value: Ref) -> Node:
    """Eager sorts the indices for this one, and so repeats to the bit."""
    base, values = (cast(site.node(operand), site.dtype) for operand in (x, value))
    if product(values.shape) == 0:
        return base
    places = cast(site.node(index), torch.int64)
    wrapped = apply("add", places, size_value(base.shape[0]))
    places = _by_row(apply("where", _test("lt", places, size_value(0)), wrapped, places), values.shape)
    entries = _entries(site.scope, places, 0, base.shape, [True] * len(base.shape))
    return _accumulated(entries, base, values, "sum", True, repeats=True)
