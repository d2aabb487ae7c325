"""How matrix products with a few rows become nodes. Their time is that of reading the weights once.

The *rows* are the small operand, and the *weights* the large one, whichever side each is on. All other
products are library calls.
"""

from __future__ import annotations

from typing import Any

import torch

from fusionfe.ir import nodes
from fusionfe.ir.dag import post_order
from fusionfe.ir.graph import Map, Node, Part, Read, Reduce, Reindex
from fusionfe.ir.layout import Layout
from fusionfe.ir.nodes import apply, cast, own_index, widened
from fusionfe.ir.op_lowerings import Site, lowers, lowers_aten
from fusionfe.ir.sizes import exact_quotient, product, value_of
from fusionfe.records.program import Ref
from fusionfe.records.reduction_kinds import DOT

MOST_ROWS = 16  # of one block
RUN = 8
"""So many neighbours along the contracted dim are the least that a thread gives to the tensor cores."""

_MOST_SUMMED_ROWS = 8  # without tensor cores
_MANY_WEIGHTS = 1 << 25
_NARROW = (torch.float16, torch.bfloat16)


def _is_expanded_by_ops(weights: Node) -> bool:
    """Whether the weights are computed from less memory than a library would need them in."""

    def operands(node: Node) -> tuple[Node, ...]:
        return node.operands if isinstance(node, Map | Reindex) else ()

    leaves = [node for node in post_order([weights], operands) if not operands(node)]
    return not isinstance(weights, Read) and all(isinstance(x, Read) or not x.operands for x in leaves)


def _pays(site: Site, rows: Node, weights: Node) -> bool:
    options, (count, depth) = site.scope.options, weights.shape
    # By default 2^17 weights, and 256 along the contraction, with which a block's warps have work.
    is_small = any(n < options.launch_bytes for n in (count * depth * 2**6, depth * 2**15))
    if is_small or count <= MOST_ROWS or depth == 0:
        return False
    if options.batch_invariant:  # A library would choose its order of sums by the number of rows.
        return product(rows.shape) != 0
    if _is_expanded_by_ops(weights):  # To unpack them twice is still faster than to store them.
        return 0 < product(rows.shape[:-1]) <= 2 * MOST_ROWS
    if not 0 < product(rows.shape[:-1]) <= MOST_ROWS:
        return False
    if count * depth > _MANY_WEIGHTS and product(rows.shape[:-1]) > MOST_ROWS // 2:
        return False  # Each block reads all rows. 16x14336x4096 takes 38 us on an H200, and 34 in cuBLAS.
    # A block takes 16 or 32 of the results' columns whole. Where they are few and long, cuBLAS splits them.
    is_across = isinstance(weights, Read) and value_of(weights.layout.strides[0]) == 1
    share = 32 if is_across else 16
    filling = share * options.target.sms
    return 10 * count >= 9 * filling or depth <= (8192 if 2 * count >= filling else (1 << 16) // share)


def _product(site: Site, rows: Node, weights: Node, bias: Node | None = None) -> list[Node]:
    """`rows @ weights.T + bias`, or nothing where a library does better."""
    if site.dtype not in (*_NARROW, torch.float32) or not _pays(site, rows, weights):
        return []
    shape = (*rows.shape[:-1], *weights.shape)
    *leading, column, inner = own_index(shape)
    left = nodes.reindex(cast(rows, site.dtype), shape, [*leading, inner])
    right = nodes.reindex(cast(weights, site.dtype), shape, [column, inner])
    dims, options, is_narrow = (len(shape) - 1,), site.scope.options, site.dtype in _NARROW
    total: Node
    if is_narrow and options.target.arch >= 80 and exact_quotient(shape[-1], RUN):
        state = Reduce(torch.float32, shape[:-1], DOT.name, (left, right), dims)
        total = Part(torch.float32, shape[:-1], state, "value")
    elif options.batch_invariant or product(rows.shape[:-1]) <= (1 if is_narrow else _MOST_SUMMED_ROWS):
        total = nodes.reduced("sum", apply("mul", widened(left), widened(right)), dims)
    else:
        return []
    if bias is not None:
        total = apply("add", total, nodes.broadcast(widened(cast(bias, site.dtype)), total.shape))
    return [total]


def _transposed(x: Node) -> Node:
    if isinstance(x, Read):
        layout = Layout(x.shape[::-1], x.layout.strides[::-1], x.layout.offset)
        return Read(x.dtype, layout.shape, x.buffer, layout)
    return nodes.reindex(x, x.shape[::-1], own_index(x.shape[::-1])[::-1])


def _matrix_product(site: Site, a: Node, b: Node, bias: Node | None = None) -> list[Node]:
    if len(b.shape) == 2 and (found := _product(site, a, _transposed(b), bias)):
        return found
    if len(a.shape) != 2 or len(b.shape) > 2 or site.scope.options.batch_invariant:
        return []
    bias = bias and _transposed(nodes.broadcast(bias, site.shape))
    return list(map(_transposed, _product(site, _transposed(b), a, bias)))


@lowers("matmul")
@lowers_aten("mm", "mv")
def _matmul(site: Site, a: Ref, b: Ref) -> list[Node]:
    return _matrix_product(site, site.node(a), site.node(b))


@lowers_aten("addmm", "addmv")
def _addmm(site: Site, bias: Ref, a: Ref, b: Ref, **scales: Any) -> list[Node]:
    return [] if scales else _matrix_product(site, site.node(a), site.node(b), site.node(bias))


@lowers("linear")
def _linear(site: Site, x: Ref, weight: Ref, bias: Ref | None) -> list[Node]:
    return _product(site, site.node(x), site.node(weight), None if bias is None else site.node(bias))
