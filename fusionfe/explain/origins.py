"""Finds the segments in which each record is computed. An op that is cheap to repeat may be in several."""

from collections.abc import Sequence

from fusionfe.executor.segment import Segment
from fusionfe.executor.segment.hazards import reads, writes
from fusionfe.executor.signature import write_targets
from fusionfe.ir.dag import post_order
from fusionfe.ir.graph import Along, Call, Graph, Node, Read, Reduce, Stored, Write
from fusionfe.ir.nest import Nest
from fusionfe.records.program import Program
from fusionfe.records.table import VIEWS


def _computed(segment: Segment) -> list[Node]:
    """All that the segment's stores need, down to what it loads."""
    loaded = {b.source for b in reads(segment.step) if isinstance(b, Stored) and not b.sealed}
    roots = [buffer.source for buffer in writes(segment.step) if isinstance(buffer, Stored | Write)]
    reached = post_order(roots, lambda node: () if node in loaded else node.operands)
    return [node for node in reached if node not in loaded]


def segments_of_records(program: Program, graph: Graph, segments: Sequence[Segment]) -> list[tuple[int, ...]]:
    """For each record. Inputs, outputs, views and dead code have none."""
    homes: dict[object, set[int]] = {}  # by node, buffer or written slot
    for number, segment in enumerate(segments):
        made = [b.slot if isinstance(b, Write) else b for b in writes(segment.step)]
        made += [gemm.result for gemm in segment.step.gemms] if isinstance(segment.step, Nest) else []
        for thing in (*made, *(() if isinstance(segment.step, Call) else _computed(segment))):
            homes.setdefault(thing, set()).add(number)

    targets = write_targets(program)
    seen: set[Node] = set()
    found = []
    for position, record in enumerate(program.records):
        things: list[object] = [] if record.op in VIEWS else [graph.contents[ref] for ref in record.results]
        nodes = [node for node in things if isinstance(node, Node)]
        new = [n for n in post_order(nodes, lambda n: () if n in seen else n.operands) if n not in seen]
        seen.update(new)
        if position in targets:
            things = [targets[position]]
        elif record.op == "segment_set":
            things = [node.buffer for node in nodes if isinstance(node, Read)]
        elif reductions := [node for node in new if isinstance(node, Reduce | Along)]:
            things = [*reductions]  # Whoever reads a variance may be the one to divide it by the count.
        found.append(tuple(sorted({number for thing in things for number in homes.get(thing, ())})))
    return found
