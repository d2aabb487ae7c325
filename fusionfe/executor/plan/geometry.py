"""All that follows from a plan: thread and block counts, each thread's items, and shared memory."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal

from fusionfe.executor.nest import Store, traffic
from fusionfe.executor.plan.plan import Infeasible, Plan
from fusionfe.executor.plan.space import Form, Frame, Space, packed_frame
from fusionfe.executor.plan.work import held_dtype, state_bytes
from fusionfe.executor.runtime.interface import COUNTERS, MOST_BLOCKS, Target
from fusionfe.ir.expr import Expr, Load, Reduced
from fusionfe.ir.index import ZERO, Axis, Index, at
from fusionfe.ir.layout import VECTOR_BYTES
from fusionfe.ir.sizes import Size, Sym, ceil_div, exact_quotient, same

WARP = 32
MOST_THREADS = 1024
_RESERVED_SHARED = 1024  # bytes that the driver takes for each block
PEEL_FROM = 32  # packs in a row; shorter rows get narrower vectors instead
_STEPS = {1: (1,), 2: (1, 1.5), 3: (1, 1.26, 1.59)}


@dataclass(frozen=True)
class Stretch:
    """Some of a thread's items, and where they wait between sweeps."""

    home: Literal["registers", "shared", "memory"]
    first: int
    count: Size
    is_edge: bool = False


def bucket(size: Size, per_octave: int = 2) -> int:
    """The size if it is literal, else the next of a few fixed bounds, which guards keep it under."""
    if not isinstance(size, Sym):
        return size
    bounds = (math.ceil(step * 2**power) for power in itertools.count() for step in _STEPS[per_octave])
    return next(bound for bound in bounds if size <= bound)


def aligned_vector(space: Space, widest: int) -> int:
    """The widest vector in which the heaviest access is whole and aligned."""
    lead = max(space.work.large, key=lambda a: (isinstance(a, Store), traffic(a)), default=None)
    vector = widest
    while vector > 1:
        packs = exact_quotient(space.vectorised.extent, vector)
        if packs is not None and (
            lead is None or packed_frame(space, vector, packs)[0].form(lead) != Form.SCATTERED
        ):
            break
        vector //= 2
    return vector


def peeled_start(space: Space, vector: int) -> Index | None:
    """If rows need a head and a tail peeled off to be read in vectors: where the heaviest of them start."""
    if space.columns or vector == 1:
        return None
    starts = {a: start for a in space.work.large if (start := space.row_start(a)) is not None}
    aligned = {a: start for a, start in starts.items() if a.buffer.alignment == VECTOR_BYTES}
    whole = exact_quotient(space.element.extent, vector) is not None
    if whole and len(aligned) == len(starts) and all(start.is_multiple(vector) for start in starts.values()):
        return None
    if not starts or space.element.extent < PEEL_FROM * vector:
        return None
    start = aligned[max(aligned, key=lambda a: (isinstance(a, Store), traffic(a)))] if aligned else ZERO
    return None if space.work.sides and not all(atom is space.group for atom in start.terms) else start


class Geometry:
    def __init__(self, space: Space, plan: Plan, target: Target) -> None:
        self.space, self.work, self.plan, self.target = space, space.work, plan, target
        self.threads = -(-plan.along * plan.across // WARP) * WARP
        self._place_threads()
        self.tiles = ceil_div(self.kept.extent, plan.across)
        # A reduction of broadcast operands, such as all distances between points, can outgrow any grid.
        if self.work.over and not (plan.stages or self.on_grid) and self.tiles * plan.split > MOST_BLOCKS:
            self.plan = replace(plan, stages=1)
        self._count_items()
        self._check()

    def _place_threads(self) -> None:
        space, vector = self.space, self.plan.vector
        self.peel = peeled_start(space, vector) if self.plan.along >= WARP else None
        # The margins of a peeled row let `load_unaligned` read past both ends of any pack.
        packs = exact_quotient(space.vectorised.extent, vector)
        if self.peel is not None:
            packs = (space.element.extent - 2 * (vector - 1)) // vector
        if packs is None:
            raise Infeasible("vectors do not divide the work")
        self.frame, self.kept, self.swept = packed_frame(space, vector, packs)
        self.head = Axis(2 * vector - 1, "head")
        self.edge = Axis(space.element.extent, "j")
        self.edge_frame = Frame(space, self.frame.group, at(self.edge), Axis(1, "k"))
        if self.peel is not None:
            self.frame = Frame(
                space, self.frame.group, self.frame.element + at(self.head), self.frame.lane, self.peel
            )
        # States that a thread accumulates, and how many of them make one group.
        self.states = vector if space.columns and space.fold % vector else 1
        self.fold = space.fold if self.states > 1 or not space.columns else space.fold // vector
        self.groups = self.plan.across * self.states // self.fold  # in a block

    def _count_items(self) -> None:
        plan, work = self.plan, self.work
        self.split: Size = plan.split
        items: Size = ceil_div(self.swept.extent, plan.along * plan.split)
        if not work.over:
            items = plan.batch * plan.rounds
            self.split = ceil_div(self.swept.extent, plan.along * items)
        self.teams = self.tiles  # sets of `split` blocks
        if plan.stages:
            teams = max(self.target.sms * plan.blocks_per_sm // plan.split, 1)
            if work.sides and self.peel is not None:
                # All of a team's rows are then peeled alike, so each thread stays with its columns.
                teams = max(teams // plan.vector, 1) * plan.vector
            self.teams = min(self.tiles, teams)
        self.blocks = self.teams * self.split

        self.stretches = [Stretch("registers", 0, 1, is_edge=True)] if self.peel is not None else []
        done = 0
        if work.held or work.sides or plan.stages:
            in_shared = min(plan.in_shared, self.room())
            most = plan.in_registers + in_shared
            if isinstance(items, int) or not most // 2 < items <= most:
                most = bucket(items)
            elif in_shared < plan.in_shared:  # The plan left the count open.
                most = min(most, bucket(items, 3))
            for home, wish in (("registers", plan.in_registers), ("shared", in_shared)):
                if count := min(wish, most - done):
                    self.stretches.append(Stretch(home, done, count))  # type: ignore[arg-type]
                    done += count
            items = done if done == most else items
        if not same(items, done):
            self.stretches.append(Stretch("memory", done, items - done))
        self.items = items

    @property
    def prefetched(self) -> list[Expr]:
        """What a pipeline copies ahead for each item."""
        loads = [load for load in self.work.large_loads if not load.axes.isdisjoint(self.space.kept)]
        return list(dict.fromkeys([*self.work.held, *loads]))

    @property
    def row_scalars(self) -> list[Load]:
        """What a pipeline copies ahead for each row."""
        if self.space.columns:
            return []
        loads = (e for sweep in self.work.sweeps for e in sweep.exprs if isinstance(e, Load))
        direct = (e for e in loads if not e.mask and not e.operands and e.dtype.itemsize >= 4)
        return list(dict.fromkeys(e for e in direct if e.axes and e.axes.isdisjoint(self.space.swept)))

    def room(self) -> int:
        """How many items a thread can keep in shared memory."""
        target, stages = self.target, max(self.plan.stages, 1)
        free = min(
            target.shared_per_sm // self.plan.blocks_per_sm - _RESERVED_SHARED, target.shared_per_block
        )
        for sweep in self.work.sweeps:
            free -= sum(-(-n // 16) * 16 for n in self.scratch(sweep.reductions).values())
        if stages > 1:
            free -= stages * self.threads * sum(load.dtype.itemsize for load in self.row_scalars)
        values = self.prefetched if stages > 1 else self.work.held
        item = self.threads * self.plan.vector * sum(held_dtype(e).itemsize for e in values)
        return max(free // max(item * stages, 1), 0)

    @property
    def certain_items(self) -> int:
        """How many items every thread is known to have."""
        packs, step = self.swept.extent, self.plan.along * self.plan.split
        if not isinstance(packs, int):
            return 0
        packs -= self.peel is not None  # A long head leaves one fewer.
        if self.work.over:
            return packs // step
        return max(packs - (int(self.split) - 1) * int(self.items) * step, 0) // step

    @property
    def has_idle_threads(self) -> bool:
        """Some threads have no group. They still take part in combines."""
        plan = self.plan
        return (
            self.threads > plan.along * plan.across or exact_quotient(self.kept.extent, plan.across) is None
        )

    @property
    def on_grid(self) -> bool:
        return bool(self.work.over) and self.plan.split > 1 and not self.plan.cluster

    @property
    def cluster(self) -> int:
        return self.plan.split if self.work.over and self.plan.cluster else 1

    @property
    def cooperative(self) -> bool:
        return self.on_grid and len(self.work.sweeps) > 1

    @property
    def combines_in_thread(self) -> bool:
        return self.plan.along == self.plan.split == self.fold == 1

    def scratch(self, reductions: list[Reduced]) -> dict[str, int]:
        """The bytes of each piece of shared memory that combining these needs."""
        if not reductions or self.combines_in_thread:
            return {}
        plan = self.plan
        places = {}
        if self.space.columns:
            places["cells"] = self.cells(plan.across, plan.along) * self.states
        else:
            places["slots"] = self.threads // WARP if plan.along > WARP else 0
        if self.space.columns or self.on_grid:
            places["totals"] = self.groups
        if self.cluster > 1:
            places["inbox"] = self.groups * self.cluster
        size = state_bytes(reductions)
        pieces = {name: count * size * (1 + self.alternates(name)) for name, count in places.items()}
        return pieces | ({"ticket": 4} if self.on_grid else {})

    def alternates(self, piece: str) -> bool:
        """A loop over tiles takes turns between two copies of this scratch, which saves a barrier."""
        return bool(self.plan.stages) and piece not in ("cells", "ticket")

    def cells(self, across: int, along: int) -> int:
        """Threads that still hold states after the shuffles of `combine_columns`."""
        return across * (self.threads // WARP if WARP % across == 0 else along)

    def describe(self) -> str:
        """The plan in words. It names no size that a kernel takes as an argument."""
        plan, work = self.plan, self.work
        packs = f"packs of {plan.vector}" + (", peeled" if self.peel is not None else "")
        if not work.over:
            shape = "Tiled transpose" if self.space.transposed else "Column stripes"
            return f"{shape if plan.columns else 'Element-wise'}: {packs}, {self.items} a thread."
        shape = "Rows and columns" if work.sides else "Column stripes" if plan.columns else "Rows"
        team = f"{plan.along} thread{'s' * (plan.along > 1)}"
        if plan.split > 1:
            team += f" in each of {plan.split} blocks of {'a cluster' if plan.cluster else 'the grid'}"
        homes = {"registers": "in registers", "shared": "in shared memory"}
        waiting = [f"{s.count} {homes[s.home]}" for s in self.stretches if s.home in homes and not s.is_edge]
        if any(stretch.home == "memory" for stretch in self.stretches):
            waiting.append("the rest read again" if waiting else "streamed")
        return f"{shape}: {team} to a group, {packs}: {', '.join(waiting)}."

    def _check(self) -> None:
        plan, space, work = self.plan, self.space, self.work
        homes = {stretch.home for stretch in self.stretches if not stretch.is_edge}
        whole_warps = self.threads == plan.along * plan.across

        def refuse(problem: str, present: object) -> None:
            if present:
                raise Infeasible(problem)

        refuse("a block has too many threads", self.threads > MOST_THREADS)
        refuse("the device has no such cluster", self.cluster > self.target.max_cluster)
        refuse("too many groups are split", self.on_grid and self.tiles > COUNTERS // 2)
        if space.columns:
            refuse("a stripe cuts through a group", plan.across * self.states % self.fold)
            square = whole_warps and plan.across.bit_count() == 1
            refuse("a tile needs a power of two", space.transposed and not square)
        else:
            refuse("rows cut through warps", not whole_warps or (plan.along % WARP and WARP % plan.along))
            refuse("a split row needs whole blocks", work.over and plan.split > 1 and plan.across > 1)
        if plan.stages:
            refuse("only a reduction loops over tiles", not work.over)
            refuse("blocks would leave the loop", self.on_grid and work.sweeps[-1].reductions)
            refuse("a pipeline runs through shared memory", plan.stages > 1 and homes != {"shared"})
        refuse(
            "rows of a block are peeled differently", work.sides and self.peel is not None and plan.across > 1
        )
        refuse("side sums must stay in registers", work.sides and ("memory" in homes or not plan.stages))
