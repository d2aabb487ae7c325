"""A dependency graph that stays in topological order while its vertices are merged."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fusionfe.executor.segment.hazards import Step
from fusionfe.executor.segment.merge import Refusal

_MOST_VISITS = 200  # Bounds the work of one merge. Distant steps would also keep memory alive for long.


@dataclass(eq=False)
class Group:
    step: Step
    origin: int  # the number of its first step before any merging
    position: int
    # Dicts serve as sets with a repeatable order.
    before: dict[Group, None] = field(default_factory=dict)
    after: dict[Group, None] = field(default_factory=dict)
    merged_into: Group | None = None

    def precede(self, later: Group) -> None:
        if later is not self:
            self.after[later] = later.before[self] = None

    def current(self) -> Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def arrange(groups: Sequence[Group], is_late: Callable[[Group], bool]) -> None:
    """Renumbers the groups in topological order, with the late ones as late as they can be."""
    waiting = {group: len(group.before) for group in groups}
    ready = [(is_late(group), group.position, group) for group in groups if not group.before]
    heapq.heapify(ready)
    for position in range(len(groups)):
        group = heapq.heappop(ready)[2]
        group.position = position
        for later in group.after:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (is_late(later), later.position, later))


def between(first: Group, second: Group) -> tuple[list[Group], list[Group]]:
    """Of the groups placed between the two: those that `second` needs, and those that need `first`."""

    def reach(start: Group, end: Group, edges: Callable[[Group], dict[Group, None]]) -> list[Group]:
        found = [start]
        seen = {start}
        for group in found:
            for other in edges(group):
                if other is end and group is not start:
                    raise Refusal("another step must run between them")
                if first.position < other.position < second.position and other not in seen:
                    seen.add(other)
                    found.append(other)
            if len(found) > _MOST_VISITS:
                raise Refusal("they lie far apart in the program")
        return sorted(found[1:], key=lambda group: group.position)

    return reach(second, first, lambda group: group.before), reach(first, second, lambda group: group.after)


def contract(first: Group, second: Group, step: Step) -> Group:
    earlier, later = between(first, second)
    places = sorted(group.position for group in (first, second, *earlier, *later))
    merged = Group(step, min(first.origin, second.origin), places[len(earlier)])
    for group, place in [*zip(earlier, places), *zip(reversed(later), reversed(places))]:
        group.position = place
    first.merged_into = second.merged_into = merged
    for old in (first, second):
        for other in old.before:
            del other.after[old]
            other.current().precede(merged)
        for other in old.after:
            del other.before[old]
            merged.precede(other.current())
    return merged
