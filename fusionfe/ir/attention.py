"""How attention with a few queries becomes nodes. Its time is that of reading the keys and values once."""

from __future__ import annotations

import torch

from fusionfe.ir import nodes
from fusionfe.ir.graph import Node, Part, Reduce
from fusionfe.ir.index import ZERO, clamp
from fusionfe.ir.nodes import apply, cast, constant, own_index, widened
from fusionfe.ir.op_lowerings import Site, lowers_aten
from fusionfe.ir.products import RUN
from fusionfe.ir.sizes import Shape, Size, ceil_div, exact_quotient, product
from fusionfe.records.program import Const, Ref
from fusionfe.records.reduction_kinds import ATTEND

F32 = torch.float32
_MOST_WHOLE, _LEAST_CHUNK = 256 << 10, 64 << 10  # bytes of one head's keys and values


def _attended(terms: Node, bias: Node, values: Node, shape: Shape) -> Reduce:
    """The last dims of `shape` are the values' width, the keys, and the keys' width."""
    roles = (nodes.position(shape, index) for index in own_index(shape)[-3:])
    inputs = (*(nodes.broadcast(x, shape) for x in (terms, bias, values)), *roles)
    return Reduce(F32, shape[:-2], ATTEND.name, inputs, (len(shape) - 2, len(shape) - 1))


def _chunks(queries: Size, head_bytes: Size, sms: int) -> int:
    """A block takes a chunk of the keys. Joining their results takes as long as one block reads 128 KB."""
    if head_bytes <= _MOST_WHOLE:
        return 1
    count = 1
    while queries * count < 16 * sms and head_bytes >= 2 * count * _LEAST_CHUNK:
        count *= 2
    return count


def _joined(chunks: Reduce) -> Reduce:
    """Attention again, whose keys are the chunks, with the logarithms of their weights as the bias."""
    *leading, count, width = chunks.shape
    shape = (*leading, width, count, RUN)
    *place, column, chunk, _ = own_index(shape)
    value, weight = (Part(F32, chunks.shape, chunks, field) for field in ATTEND.fields)
    bias = nodes.reindex(weight, shape, [*place, chunk, ZERO])
    return _attended(constant(0, F32), bias, nodes.reindex(value, shape, [*place, chunk, column]), shape)


@lowers_aten("fusionfe.attend")
def _attend(site: Site, query: Ref, key: Ref, value: Ref, mask: Ref | None, scale: Const) -> list[Node]:
    options = site.scope.options
    if options.batch_invariant:  # The chunks depend on the batch.
        return []
    q, k, v = (widened(site.node(x)) for x in (query, key, value))
    (batches, heads, queries, depth), (_, key_heads, keys, width) = q.shape, v.shape
    head_bytes = keys * (depth + width) * site.dtype.itemsize
    count = _chunks(product(q.shape[:-1]), head_bytes, options.target.sms)
    length = ceil_div(keys, count)
    shape = (batches, heads, queries, count, width, length, depth)
    batch, head, row, chunk, column, inner, feature = own_index(shape)
    place, key_head = chunk * length + inner, head // (heads // key_heads)
    is_ragged = exact_quotient(keys, count) is None
    present = clamp(place, 0, keys - 1) if is_ragged else place

    scaled = apply("mul", q, constant(scale.value, F32))
    terms = apply(
        "mul",
        nodes.reindex(scaled, shape, [batch, head, row, feature]),
        nodes.reindex(k, shape, [batch, key_head, present, feature]),
    )
    nothing, hidden = constant(0, F32), constant(-torch.inf, F32)
    bias = nothing if mask is None else site.node(mask)
    bias = apply("where", bias, nothing, hidden) if bias.dtype == torch.bool else cast(bias, F32)
    bias = nodes.broadcast(bias, (batches, heads, queries, keys))
    bias = nodes.reindex(bias, shape, [batch, head, row, place], [place * -1 + keys - 1] * is_ragged, hidden)
    state = _attended(terms, bias, nodes.reindex(v, shape, [batch, key_head, present, column]), shape)
    state = _joined(state) if count > 1 else state
    *leading, column = own_index(site.shape)
    result = Part(F32, state.shape, state, "value")
    return [nodes.reindex(result, site.shape, [*leading, *[ZERO] * (count == 1), column])]
