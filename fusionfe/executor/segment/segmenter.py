"""Merges nests, the most rewarding pair first, while a schedule exists for the result and time is saved."""

import bisect
import functools
import heapq
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from fusionfe.executor.schedule.heuristics.pairs import with_short_sums_unrolled
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.executor.schedule.search import cost, scattered_bytes
from fusionfe.executor.schedule.work import is_quantising
from fusionfe.executor.segment.anchors import COSTLY
from fusionfe.executor.segment.gemms import check_gain, operands_of, with_product
from fusionfe.executor.segment.hazards import Step, protect, races, reads, version, writes
from fusionfe.executor.segment.horizontal import fused_horizontally
from fusionfe.executor.segment.inline import initial_steps
from fusionfe.executor.segment.merge import Refusal, memory_of, merge
from fusionfe.executor.segment.order import Group, arrange, between, contract
from fusionfe.executor.segment.products import has_time_for_rows, row_buffers, with_norms_joined
from fusionfe.ir.graph import Argument, Call, Graph, Initial, Stored, Write
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import HorizontalFusion, Nest, points, traffic
from fusionfe.options import CompilerOptions

_MOST_BUFFERS = 64
_MOST_EXPRESSIONS = 800
_MOST_REDUCTIONS = 12  # with scans and sorts. Each may add a sweep, and values that wait for it.
_MOST_UNRELATED_LOADS = 8  # They are all in flight at once, unlike those of a horizontal fusion.
_NEIGHBOURS = 4  # How many of a buffer's other users are tried as partners, on each side.


@dataclass(frozen=True)
class Segment:
    step: Step | HorizontalFusion
    cuts: tuple[tuple[int, str], ...]  # earlier segments that share memory with it, and why they stay apart


def _footprint(step: Step, options: CompilerOptions) -> dict[object, int]:
    """Bytes touched, by address. Small nests of one size are related too: they can share a launch."""
    if isinstance(step, Call):
        return {memory_of(buffer): buffer.nbytes for buffer in (*reads(step), *writes(step))}
    touched: dict[object, int] = {memory_of(store.buffer): traffic(store) for store in step.stores}
    touched.update((memory_of(buffer), count) for buffer, count in step.reads.items())
    if step.nbytes < options.launch_bytes:
        touched[points(step.axes), frozenset(points(r.over) for r in step.reductions)] = 0
    return touched


_origin = operator.attrgetter("origin")
_position = operator.attrgetter("position")


class _Segmenter:
    def __init__(self, graph: Graph, options: CompilerOptions) -> None:
        self.options = options
        self.cost = functools.cache(functools.partial(cost, options=options))
        self.returned = {view.buffer for view in graph.outputs}
        steps = with_norms_joined(initial_steps(graph, options), self.returned, options)
        self.groups = [Group(step, number, number) for number, step in enumerate(steps)]
        self.readers: dict[Buffer, dict[Group, None]] = {}
        self.footprints: dict[Group, dict[object, int]] = {}
        self.users: dict[object, list[Group]] = {}  # in order of origin
        self.queue: list[tuple[int, int, Group, Group]] = []
        self.serials = itertools.count()
        self.refusals: list[tuple[Group, Group, str]] = []
        for group in self.groups:
            self._enter(group)
        self._connect()

    def _enter(self, group: Group) -> None:
        for buffer in reads(group.step):
            self.readers.setdefault(buffer, {})[group] = None
        self.footprints[group] = _footprint(group.step, self.options)
        for memory in self.footprints[group]:
            bisect.insort(self.users.setdefault(memory, []), group, key=_origin)

    def _leave(self, group: Group) -> None:
        for buffer in reads(group.step):
            del self.readers[buffer][group]
        for memory in self.footprints.pop(group):
            del self.users[memory][bisect.bisect_left(self.users[memory], group.origin, key=_origin)]

    def _connect(self) -> None:
        makers = {buffer: group for group in self.groups for buffer in writes(group.step)}
        for group in self.groups:
            for buffer in (*reads(group.step), *writes(group.step)):
                source = buffer.after if isinstance(buffer, Argument | Write) else buffer
                if source in makers:
                    makers[source].precede(group)
                if isinstance(buffer, Initial):
                    group.precede(makers[buffer.target])
        # Library calls keep their order, since some draw from torch's generator.
        for call, following in itertools.pairwise(g for g in self.groups if isinstance(g.step, Call)):
            call.precede(following)

        # Readers of old values go first wherever they can. `protect` serves the others.
        writers = {version(buffer): group for buffer, group in makers.items() if isinstance(buffer, Write)}
        arrange(self.groups, set(writers.values()).__contains__)
        for buffer, readers in self.readers.items():
            if isinstance(buffer, Argument) and (writer := writers.get(version(buffer))):
                for reader in readers:
                    if reader.position < writer.position:
                        reader.precede(writer)

    def _partners(self, group: Group) -> Iterator[tuple[Group, int]]:
        """Nearby users of the same memory, with the bytes that they have in common."""
        common: dict[Group, int] = {}
        for memory, count in self.footprints[group].items():
            users = self.users[memory]
            place = bisect.bisect_left(users, group.origin, key=_origin)
            for other in users[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS + 1]:
                if other is not group:
                    common[other] = common.get(other, 0) + min(count, self.footprints[other][memory])
        return iter(common.items())

    def _propose(self, group: Group, only_earlier: bool) -> None:
        for other, count in self._partners(group):
            if other.position < group.position or not only_earlier:
                # A nested reduction goes first, or a small sibling could take its place.
                first, second = sorted((other, group), key=_position)
                count = max(count, self._nesting_gain(first, second), self._transposing_gain(first, second))
                # What lies between two products joins the first. Each block of the second would repeat it.
                count -= count > 1 and not set(writes(first.step)).isdisjoint(row_buffers(second.step))
                heapq.heappush(self.queue, (-count, next(self.serials), other, group))

    def _nesting_gain(self, first: Group, second: Group) -> int:
        """If `second` reduces the results of `first` further: the bytes of `first` that its users read again.

        So it is in group norm's backward, which sums channels, then groups, and then needs all pixels.
        """
        a, b = first.step, second.step
        if not (isinstance(a, Nest) and isinstance(b, Nest) and a.reductions and b.reductions):
            return 0
        if second not in first.after or points(b.axes) >= points(a.axes):
            return 0
        bulk = {memory_of(load.buffer): traffic(load) for load in a.large_loads}
        again = (sum(bulk[m] for m in bulk if m in self.footprints[later]) for later in second.after)
        return max(again, default=0)

    def _transposing_gain(self, first: Group, second: Group) -> int:
        """If `second` only stores what `first` has quantised in another order: more than a maximum can save.

        Over too much to stay on the chip, that saves little by sharing the kernel, and rules out its tiles.
        """
        a, b = first.step, second.step
        if not (isinstance(a, Nest) and isinstance(b, Nest) and a.is_elementwise and b.is_elementwise):
            return 0
        is_copy = len(b.exprs) == 1 and second in first.after and any(map(b.is_transposed, b.large))
        target = self.options.target
        return (
            a.nbytes
            if is_copy and is_quantising(b) and a.nbytes > 2 * target.sms * target.shared_per_sm
            else 0
        )

    def _merged(self, first: Group, second: Group, common: int) -> Nest:
        a, b = first.step, second.step
        if isinstance(a, Call) or isinstance(b, Call):
            raise Refusal("one of them is a library call")
        made = set(writes(a))
        flows = [buffer for buffer in b.reads if buffer in made]
        if any(isinstance(buffer, Stored) and buffer.sealed for buffer in flows):
            raise Refusal("segment_set asks for a cut")
        if any(isinstance(x, Argument | Write) and x.after in made for x in (*b.reads, *writes(b))):
            raise Refusal("a write to an input must finish before that memory is used again")
        if any(isinstance(buffer, Initial) and buffer.target in writes(b) for buffer in made):
            raise Refusal("a scatter's target must be filled before it is updated")
        if not made.isdisjoint(row_buffers(b)) and (a.instructions >= COSTLY or not has_time_for_rows(b)):
            raise Refusal("each block of the product would compute its rows again")
        if not flows and 8 * common < min(a.nbytes, b.nbytes) - self.options.launch_bytes:
            raise Refusal("they share little memory")
        if not common and a.axes and len(a.loads) + len(b.loads) > _MOST_UNRELATED_LOADS:
            raise Refusal("they share no memory")
        if (
            len(self.footprints[first].keys() | self.footprints[second].keys()) > _MOST_BUFFERS
            or len(a.exprs) + len(b.exprs) > _MOST_EXPRESSIONS
            or sum(len(x.reductions) + len(x.row_ops) for x in (a, b)) > _MOST_REDUCTIONS
        ):
            raise Refusal("the kernel would be too large")
        between(first, second)

        def needed(buffer: Buffer) -> bool:
            outside = any(reader is not second for reader in self.readers.get(buffer, ()))
            return outside or buffer in self.returned or isinstance(buffer, Write | Initial)

        if flows and b.reductions and not any(map(needed, made)):
            a = with_short_sums_unrolled(a, self.options)
        nest = merge(a, b, needed, may_nest=self._nesting_gain(first, second) > 0)
        for small in (a, b):
            repeated = len(small.axes) > 0 and 4 * points(small.axes) <= points(nest.axes)
            once_a_group = any(
                points(r.over) * points(small.axes) <= points(nest.axes) for r in nest.reductions
            )
            if (
                repeated
                and not once_a_group
                and small.instructions >= COSTLY
                and nest.nbytes > self.options.launch_bytes
            ):
                raise Refusal("a costly value would be computed again for each element of its broadcast")
        if races(nest):
            raise Refusal("a thread would overwrite an input that another still reads")
        try:
            saving = self.cost(first.step) + self.cost(b) - self.cost(nest)
        except Infeasible as reason:
            raise Refusal(str(reason)) from None
        if saving <= 0:
            is_scattered = scattered_bytes(nest) > scattered_bytes(a) + scattered_bytes(b)
            raise Refusal("they walk memory in different orders" if is_scattered else "it would save no time")
        return nest

    def run(self) -> list[Segment]:
        for group in self.groups:
            self._propose(group, only_earlier=True)
        while self.queue:
            saving, _, first, second = heapq.heappop(self.queue)
            if first.merged_into or second.merged_into:
                continue
            if first.position > second.position:
                first, second = second, first
            try:
                nest = self._merged(first, second, -saving)
            except Refusal as refusal:
                if saving:
                    self.refusals.append((first, second, str(refusal)))
                continue
            self._propose(self._join(first, second, nest), only_earlier=False)
        # Library calls keep their order, so of two products with one reader the later must join it first.
        for group in self.groups[::-1]:
            self._take_in_product(group)
        return self._segments()

    def _join(self, first: Group, second: Group, nest: Nest) -> Group:
        self._leave(first)
        self._leave(second)
        group = contract(first, second, nest)
        self.groups.append(group)
        self._enter(group)
        return group

    def _take_in_product(self, call: Group) -> None:
        """A large product joins the first of its readers for which that pays. All other merges are done."""
        if not (operands := operands_of(call.step, self.options)):
            return
        (result,) = writes(call.step)
        readers = sorted(self.readers.get(result, ()), key=_position)
        for reader in readers:
            if isinstance(reader.step, Nest):
                try:
                    between(call, reader)
                    nest = with_product(
                        result, operands, reader.step, len(readers) > 1 or result in self.returned
                    )
                    check_gain(result, operands, reader.step, nest, self.options)
                except Refusal as refusal:
                    self.refusals.append((call, reader, str(refusal)))
                else:
                    self._join(call, reader, nest)
                    return

    def _segments(self) -> list[Segment]:
        groups = sorted((group for group in self.groups if not group.merged_into), key=_position)
        reasons: dict[Group, dict[Group, str]] = {group: {} for group in groups}
        for first, second, reason in self.refusals:
            if not first.merged_into and not second.merged_into:
                first, second = sorted((first, second), key=_position)
                reasons[second][first] = reason
        cuts: dict[Step, list[tuple[Step, str]]] = {}
        protected = protect([group.step for group in groups])
        final = {group: steps[-1] for group, steps in zip(groups, protected)}
        for group, (*copies, step) in zip(groups, protected):
            cuts[step] = [(final[other], reason) for other, reason in reasons[group].items()]
            cuts[step] += [
                (copy, "an input's old value must be saved before it is overwritten") for copy in copies
            ]
        segments: list[Segment] = []
        numbers: dict[Step, int] = {}  # of the steps so far. A product may have overtaken others.
        for number, whole in enumerate(
            fused_horizontally([step for steps in protected for step in steps], self.options)
        ):
            members = whole.nests if isinstance(whole, HorizontalFusion) else [whole]
            earlier = (cut for step in members for cut in cuts.get(step, ()) if cut[0] in numbers)
            segments.append(Segment(whole, tuple(sorted({(numbers[other], why) for other, why in earlier}))))
            numbers |= dict.fromkeys(members, number)
        return segments


def segment(graph: Graph, options: CompilerOptions) -> list[Segment]:
    return _Segmenter(graph, options).run()
