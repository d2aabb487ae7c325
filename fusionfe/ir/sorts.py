"""How sorts and top-k become nodes. A block or a cluster sorts a row on the chip; ATen takes longer rows."""

from __future__ import annotations

import math

import torch

from fusionfe.ir import nodes
from fusionfe.ir.expr import Ranking
from fusionfe.ir.graph import Along, Node, Part
from fusionfe.ir.index import Loaded, at
from fusionfe.ir.nodes import apply, cast, constant, own_index, widened
from fusionfe.ir.op_lowerings import Site, lowers
from fusionfe.ir.sizes import Shape, Size, ceil_div, product, value_of
from fusionfe.options import CompilerOptions
from fusionfe.records.dtypes import extremes
from fusionfe.records.program import Ref, SizeEntry

FEW = 16
"""So many leading elements are kept in each thread's registers, and the rest of a row is never ordered."""

_SORTED = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_SORTED |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def longest_in_block(dtype: torch.dtype, options: CompilerOptions) -> int:
    """The keys of a row fit the registers of 512 threads, and half of a block's shared memory."""
    fitting = min(64 << 10, options.target.shared_per_block // 2) // (16 if dtype.itemsize > 4 else 8)
    return 1 << fitting.bit_length() - 1


def largest_cluster(options: CompilerOptions) -> int:
    """Clusters of more than eight blocks are not sure to be resident."""
    return min(options.target.max_cluster, 8)


def sorts_on_chip(dtype: torch.dtype, rows: Size, length: Size, options: CompilerOptions) -> bool:
    """Beyond a block, a radix sort is often faster. A network also takes as long for a row's padding."""
    block = longest_in_block(dtype, options)
    if length <= block:
        return True
    if length > block * min(largest_cluster(options), 4):  # One row of 50,257 takes 90 us, and 63 in ATen.
        return False
    padded = next(block * n for n in (2, 4) if length <= block * n)
    key_bytes = 4 if dtype == torch.bfloat16 and length < 2**15 else 8 if dtype.itemsize <= 4 else 16
    # In picoseconds, measured on an H200. ATen's launches take 30 us more.
    excess = 7 * key_bytes * padded - 20 * dtype.itemsize * value_of(length)
    return excess <= 0 or rows <= 30_000_000 // excess


def _resized(shape: Shape, dim: int, *sizes: Size) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def _rows(x: Node, dim: int) -> Size:
    return product(_resized(x.shape, dim))


def positions(shape: Shape, dim: int) -> Node:
    return cast(nodes.position(shape, own_index(shape)[dim]), torch.int32)


def ranked(x: Node, indices: Node, dim: int, count: Size, descending: bool, bound: Size) -> list[Node]:
    """The leading values with their indices, which are under `bound` and break ties."""
    shape = _resized(x.shape, dim, count)
    if x.shape[dim] == 1:
        return [x, cast(indices, torch.int64)]
    state = Along(torch.int32, x.shape, (x, indices), dim, Ranking(descending, count, bound < 2**15))
    return [Part(dtype, shape, state, str(n)) for n, dtype in enumerate((x.dtype, torch.int64))]


def _top(x: Node, dim: int, k: int, largest: bool, longest: int) -> list[Node]:
    """Values and indices, or nothing where ATen does better."""
    length = x.shape[dim]
    # The two sorts that follow a cut into chunks are about equally long.
    chunk = 1 << min(math.isqrt(2 * value_of(length) // k), longest // k).bit_length() >> 1
    if length <= longest and (k <= FEW or length <= 1024 or chunk < 4):
        return ranked(x, positions(x.shape, dim), dim, k, largest, length)
    count = ceil_div(length, max(chunk, 1))
    if chunk < 2 or count <= k or length >= 2**30:
        return []

    # The leading k elements lie in the k chunks whose own first elements lead. The padding comes last.
    worst = math.nan if x.dtype.is_floating_point and not largest else extremes(x.dtype)[not largest]
    x = nodes.padded(x, _resized(x.shape, dim, count * chunk), [0] * len(x.shape), constant(worst, x.dtype))
    if not (leading := _top(_firsts(x, dim, count, chunk, largest), dim, k, largest, longest)):
        return []

    shape = _resized(x.shape, dim, k * chunk)
    here = own_index(shape)
    number = nodes.reindex(leading[1], shape, [*here[:dim], here[dim] // chunk, *here[dim + 1 :]])
    index = [*here[:dim], at(Loaded(number, count)) * chunk + here[dim] % chunk, *here[dim + 1 :]]
    values, indices = (nodes.reindex(y, shape, index) for y in (x, positions(x.shape, dim)))
    return ranked(values, indices, dim, k, largest, count * chunk)


def _firsts(x: Node, dim: int, count: Size, chunk: int, largest: bool) -> Node:
    """The leading value of each chunk."""
    shape = _resized(x.shape, dim, count, chunk)
    here = own_index(shape)
    chunks = widened(
        nodes.reindex(x, shape, [*here[:dim], here[dim] * chunk + here[dim + 1], *here[dim + 2 :]])
    )
    if largest or not x.dtype.is_floating_point:
        return cast(nodes.reduced("max" if largest else "min", chunks, (dim + 1,)), x.dtype)
    # NaN is greatest, so `min` must pass over it.
    is_nan = apply("isnan", chunks, dtype=torch.bool)
    least = nodes.reduced("min", apply("where", is_nan, constant(math.inf, chunks.dtype), chunks), (dim + 1,))
    only_nan = nodes.reduced("min", is_nan, (dim + 1,))
    return cast(apply("where", only_nan, constant(math.nan, least.dtype), least), x.dtype)


def _keys(site: Site, source: Ref) -> Node | None:
    dtype = site.scope.program.type_of(source).dtype
    x = cast(site.node(source), dtype)
    if dtype.is_floating_point and dtype.itemsize == 1:
        x = cast(x, torch.float32)
    return x if x.dtype in _SORTED and x.shape and product(site.shape) != 0 else None


@lowers("sort", "argsort")
def _sort(site: Site, source: Ref, dim: int, descending: bool, _: bool) -> list[Node]:
    x = _keys(site, source)
    if x is None or not sorts_on_chip(x.dtype, _rows(x, dim), x.shape[dim], site.scope.options):
        return []
    length = x.shape[dim]
    return ranked(x, positions(x.shape, dim), dim, length, descending, length)[site.record.op == "argsort" :]


@lowers("topk")
def _topk(site: Site, source: Ref, _: SizeEntry, dim: int, largest: bool, __: bool) -> list[Node]:
    if (x := _keys(site, source)) is None:
        return []
    options, k, length = site.scope.options, int(site.shape[dim]), x.shape[dim]
    found = _top(x, dim, k, largest, longest_in_block(x.dtype, options))
    if found or not sorts_on_chip(x.dtype, _rows(x, dim), length, options):
        return found
    return ranked(x, positions(x.shape, dim), dim, k, largest, length)
