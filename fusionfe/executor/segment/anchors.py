"""Chooses the nodes that get a place in memory. All others are recomputed by whoever needs them.

The choice is generous: when an anchor ends up in one kernel with all its readers, its store goes away.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from fusionfe.ir.expr import Op, walk
from fusionfe.ir.graph import Along, Formula, Map, Node, Part, Read, Reduce, Reindex, Scatter, Segments
from fusionfe.ir.index import Div, Mod
from fusionfe.ir.nest import TAP, instructions
from fusionfe.ir.sizes import value_of
from fusionfe.records.reduction_kinds import ATTEND, DOT

COSTLY = 20
"""Instructions that are not worth repeating for each element of a broadcast."""

# These keep inlining linear in the graph, and a kernel's parameter list short.
_MOST_SHARED_INSTRUCTIONS = 60
_MOST_SHARED_VIEWS = 4
_MOST_INSTRUCTIONS = 500
_MOST_READS = 24
_PAIRED = 16  # uses of each element
_MOST_DIVISIONS = 3  # Each reshape that divides repeats the whole index so far for each of its dims.


@dataclass(frozen=True)
class _Cost:
    """Of computing a node from the anchors below it."""

    reads: dict[Node, int]  # elements of each
    instructions: dict[Node, int]
    divisions: int = 0  # on the longest path
    taps: int = 0  # of convolutions


def _numel(node: Node) -> int:
    return math.prod(map(value_of, node.shape))


def _is_free(node: Node) -> bool:
    """It is always better to store this node's operand than the node itself."""
    if isinstance(node, Reindex):
        return len(node.operands) == 1 and _numel(node) >= _numel(node.source)
    return (
        isinstance(node, Map) and node.name == "cast" and node.dtype.itemsize > node.inputs[0].dtype.itemsize
    )


def _is_fp8(node: Node) -> bool:
    return node.dtype.is_floating_point and node.dtype.itemsize == 1


def _instructions(node: Node) -> int:
    if isinstance(node, Formula):
        return sum(instructions(e.name) for e in walk([node.value]) if isinstance(e, Op))
    return instructions(node.name) if isinstance(node, Map) else 1


@dataclass
class _Demand:
    """What a node's users ask of it, seen through the free nodes between them."""

    users: int = 0
    passes: float = 0  # over its elements; two users that each take one half make one pass
    repeats: int = 1  # how often a broadcast uses each element
    is_piece: bool = False  # of a cat
    is_quantised: bool = False  # It is scaled and cast to an 8-bit float, by work that passes over it once.
    is_element_wise: bool = True  # All its users take it as it comes, so they can share a convolution's tile.
    is_paired: bool = False  # It is an operand of a sum over all pairs, which is bound by arithmetic.
    is_rows: bool = False  # of a product, all of whose blocks read them


def _demands(nodes: list[Node], roots: list[Node]) -> dict[Node, _Demand]:
    demands = {node: _Demand() for node in nodes}
    for root in roots:
        demands[root].users += 1
        demands[root].passes += 1
        demands[root].is_element_wise = False
    largest: dict[Node, int] = {}  # the most elements of a tensor that it is computed from
    for node in nodes:
        is_inlined = isinstance(node, Map | Reindex | Formula)
        largest[node] = (
            max(map(largest.__getitem__, node.operands), default=0) if is_inlined else _numel(node)
        )
    for node in reversed(nodes):
        is_free = _is_free(node)
        own = demands[node] if is_free else _Demand(1, 1)
        if isinstance(node, Segments) and len(node.terms) == 1:
            own = _Demand(0, 0)  # It takes what lies in the gaps of another's ranges, if there is another.
        is_paired = demands[node].is_paired and isinstance(node, Map | Reindex)
        if isinstance(node, Reduce) and node.kind != ATTEND.name:
            is_paired = _numel(node.inputs[0]) >= _PAIRED * largest[node.inputs[0]] > 0
        # A gather whose source is also its index needs that at two places.
        for operand in node.operands if isinstance(node, Reindex) else dict.fromkeys(node.operands):
            demand, growth = demands[operand], 1.0
            if isinstance(node, Reindex):
                growth = _numel(node) / max(_numel(operand), 1)
                demand.is_piece |= operand is node.source and bool(node.mask)
            demand.is_quantised |= _is_fp8(node) or (
                demands[node].is_quantised
                and (is_free or demands[node].passes < 1.01)
                and isinstance(node, Map | Reindex)
            )
            is_view = isinstance(node, Reindex) and len(node.operands) == 1 and growth <= 1
            demand.is_element_wise &= (isinstance(node, Map) or is_view) and own.is_element_wise
            demand.is_paired |= is_paired
            demand.users += own.users
            demand.passes += own.passes * min(growth, 1)
            if is_free:
                demand.repeats = max(demand.repeats, int(own.repeats * growth))
                demand.is_rows |= own.is_rows
        if isinstance(node, Reduce) and node.kind == DOT.name:
            rows, weights = (demands[operand] for operand in node.inputs)
            rows.is_rows, weights.repeats = True, 0  # All rows share each weight.
        if isinstance(node, Reduce) and node.kind == ATTEND.name:
            for operand in node.inputs:  # Each is computed once for all that it is broadcast along.
                demands[operand].repeats = 0
    return demands


def _inlined_cost(node: Node, costs: dict[Node, _Cost]) -> _Cost:
    taps = (isinstance(node, Map) and node.name == TAP) + sum(costs[x].taps for x in node.operands)
    cost, numel = _Cost({}, {node: _instructions(node)}, _divisions(node, costs), taps), _numel(node)
    for operand in node.operands:
        cost.instructions.update(costs[operand].instructions)
        for leaf, count in costs[operand].reads.items():
            if count > cost.reads.get(leaf, -1):
                cost.reads[leaf] = count if count < numel else numel
    return cost


def _is_worth_storing(
    node: Node, cost: _Cost, demand: _Demand, is_stored: bool, read_again: Collection[Node]
) -> bool:
    work, numel = sum(cost.instructions.values()), _numel(node)
    if work > _MOST_INSTRUCTIONS or len(cost.reads) > _MOST_READS or cost.divisions > _MOST_DIVISIONS:
        return True
    if _is_free(node):
        return False
    if demand.is_rows or (cost.taps > 1 and (demand.users > 1 or not demand.is_element_wise)):
        return True
    if demand.is_paired and demand.repeats >= _PAIRED and work >= 4 and cost.reads:
        return True
    if demand.is_piece and len(cost.reads) > _MOST_READS // 2:
        return True  # Or the whole of a long cat would be stored again for every few pieces.
    if demand.users > 1 and (work > _MOST_SHARED_INSTRUCTIONS or _views(cost) > _MOST_SHARED_VIEWS):
        return True
    if work >= COSTLY and ((demand.repeats >= 4 and numel > 1) or (is_stored and demand.users > 1)):
        return True
    # Storing costs a write and a read, unless the write happens anyway.
    nbytes = sum(count * x.dtype.itemsize for x, count in cost.reads.items() if x not in read_again)
    return demand.passes > 1.01 and nbytes > numel * node.dtype.itemsize * (1 if is_stored else 2)


def choose_anchors(nodes: list[Node], roots: list[Node], stored: Collection[Node]) -> set[Node]:
    """`nodes` has operands first, `roots` are the effects' sources, and `stored` are in memory anyway."""
    demands = _demands(nodes, roots)
    anchors: set[Node] = set()
    costs: dict[Node, _Cost] = {}
    # What is read for a maximum and then for quantising serves a sibling too, as in a gated MLP's backward.
    read_again: set[Node] = set()
    for node in nodes:
        if isinstance(node, Read):
            distinct = (n for n, step in zip(node.shape, node.layout.strides) if value_of(step))
            costs[node] = _Cost({node: math.prod(map(value_of, distinct))}, {})
        elif not isinstance(node, Part | Reduce | Along | Segments | Scatter):
            costs[node] = _inlined_cost(node, costs)
            demand = demands[node]
            is_scaled = demand.is_quantised and demand.passes > 1.01 and not _is_free(node)
            if _is_worth_storing(node, costs[node], demand, node in stored, read_again if is_scaled else ()):
                anchors.add(node)
            elif is_scaled:
                read_again.update(costs[node].reads)
        if isinstance(node, Part | Segments) or (isinstance(node, Scatter) and node.base) or node in anchors:
            anchors.add(node)
            costs[node] = _Cost({node: _numel(node)}, {})
    return anchors


def _divisions(node: Node, costs: dict[Node, _Cost]) -> int:
    below = max((costs[operand].divisions for operand in node.operands), default=0)
    if isinstance(node, Reindex) and any(isinstance(a, Div | Mod) for i in node.index for a in i.atoms()):
        return max(below, costs[node.source].divisions + 1)
    return below


def _views(cost: _Cost) -> int:
    """Views that move the index. Stacked stencils multiply them, and each needs its own copy of the code."""
    return sum(isinstance(node, Reindex) and not _is_free(node) for node in cost.instructions)
