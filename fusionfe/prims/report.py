"""What became of each op of a traced graph."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.fx import Node

from fusionfe.definition import FusionDefinition


@dataclass(frozen=True)
class LeftToAten:
    op: str
    reason: str
    line: str  # of the traced program, or "" if tracing kept none


@dataclass(frozen=True)
class GraphReport:
    """`kind` is "forward", "backward", "inference" or "prims". `fused` counts ops by name, without views."""

    kind: str
    fused: Counter[str]
    left_to_aten: tuple[LeftToAten, ...]
    definitions: tuple[FusionDefinition, ...]

    def __str__(self) -> str:
        lines = [
            f"{self.kind} graph: {self.fused.total()} ops fused, {len(self.left_to_aten)} left to ATen, "
            f"in {len(self.definitions)} definition{'' if len(self.definitions) == 1 else 's'}"
        ]
        if self.fused:
            lines.append("  fused: " + ", ".join(f"{count} {op}" for op, count in self.fused.most_common()))
        first_lines = {(left.op, left.reason): left.line for left in reversed(self.left_to_aten)}
        for (op, reason), count in Counter(
            (left.op, left.reason) for left in self.left_to_aten
        ).most_common():
            line = first_lines[op, reason]
            lines.append(f"  left to ATen: {count} {op}: {reason}" + (f" ({line})" if line else ""))
        return "\n".join(lines)


# Not per thread: autograd compiles a backward graph on a thread of its own.
_listeners: dict[int, list[GraphReport]] = {}


@contextmanager
def reports() -> Iterator[list[GraphReport]]:
    """A list that gains a report for each graph that either front end lowers inside the `with` block."""
    collected: list[GraphReport] = []
    _listeners[id(collected)] = collected
    try:
        yield collected
    finally:
        del _listeners[id(collected)]


def publish(report: GraphReport) -> None:
    for collected in list(_listeners.values()):
        collected.append(report)


def source_line(node: Node) -> str:
    frames = [
        line.strip() for line in (node.stack_trace or "").splitlines() if line.lstrip().startswith("File ")
    ]
    return frames[-1] if frames else ""
