"""Chooses the nodes that get a place in memory. All others are recomputed by whoever needs them.

The choice is generous: when an anchor ends up in one kernel with all its readers, its store goes away.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from fusionfe.executor.nest import OP_COSTS
from fusionfe.ir.expr import Op, walk
from fusionfe.ir.graph import Formula, Map, Node, Part, Read, Reindex
from fusionfe.ir.sizes import value_of

COSTLY = 20
"""Instructions that are not worth repeating for each element of a broadcast."""

# These keep inlining linear in the graph, and a kernel's parameter list short.
_MOST_SHARED_INSTRUCTIONS = 60
_MOST_SHARED_VIEWS = 4
_MOST_INSTRUCTIONS = 500
_MOST_READS = 24


@dataclass(frozen=True)
class _Cost:
    """Of computing a node from the anchors below it."""

    reads: dict[Node, int]  # elements of each
    instructions: dict[Node, int]

    @property
    def nbytes(self) -> int:
        return sum(count * node.dtype.itemsize for node, count in self.reads.items())


def _numel(node: Node) -> int:
    return math.prod(map(value_of, node.shape))


def _is_free(node: Node) -> bool:
    """It is always better to store this node's operand than the node itself."""
    if isinstance(node, Reindex):
        return len(node.operands) == 1 and _numel(node) >= _numel(node.source)
    return (
        isinstance(node, Map) and node.name == "cast" and node.dtype.itemsize > node.inputs[0].dtype.itemsize
    )


def _instructions(node: Node) -> int:
    if isinstance(node, Formula):
        return sum(OP_COSTS.get(e.name, 1) for e in walk([node.value]) if isinstance(e, Op))
    return OP_COSTS.get(node.name, 1) if isinstance(node, Map) else 1


def choose_anchors(nodes: list[Node], roots: list[Node], stored: Collection[Node]) -> set[Node]:
    """`nodes` has operands first, `roots` are the effects' sources, and `stored` are in memory anyway."""
    users = Counter(operand for node in nodes for operand in dict.fromkeys(node.operands))
    users.update(roots)
    repeats: dict[Node, int] = {}  # how often a broadcast uses each element
    for node in reversed(nodes):
        if _is_free(node):
            source = node.operands[0]
            users[source] += users[node] - 1
            growth = repeats.get(node, 1) * _numel(node) // max(_numel(source), 1)
            repeats[source] = max(repeats.get(source, 1), growth)

    anchors: set[Node] = set()
    costs: dict[Node, _Cost] = {}
    for node in nodes:
        numel = _numel(node)
        in_memory = _Cost({node: numel}, {})
        if isinstance(node, Read | Part):
            costs[node] = in_memory
            if isinstance(node, Part):
                anchors.add(node)
            continue
        cost = _Cost({}, {node: _instructions(node)})
        for operand in node.operands:
            cost.instructions.update(costs[operand].instructions)
            for leaf, count in costs[operand].reads.items():
                cost.reads[leaf] = max(cost.reads.get(leaf, 0), min(count, numel))
        work, size = sum(cost.instructions.values()), numel * node.dtype.itemsize
        # Storing costs a write and a read, unless the write happens anyway.
        shared = users[node] > 1 and (
            cost.nbytes > size * (1 if node in stored else 2)
            or work > _MOST_SHARED_INSTRUCTIONS
            or _views(cost) > _MOST_SHARED_VIEWS
        )
        repeated = repeats.get(node, 1) >= 4 and work >= COSTLY and numel > 1
        large = work > _MOST_INSTRUCTIONS or len(cost.reads) > _MOST_READS
        if isinstance(node, Map | Reindex | Formula) and (
            large or ((shared or repeated) and not _is_free(node))
        ):
            anchors.add(node)
            cost = in_memory
        costs[node] = cost
    return anchors


def _views(cost: _Cost) -> int:
    """Views that move the index. Stacked stencils multiply them, and each needs its own copy of the code."""
    return sum(isinstance(node, Reindex) and not _is_free(node) for node in cost.instructions)
