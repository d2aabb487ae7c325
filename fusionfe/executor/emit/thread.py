"""One thread of a kernel: where it works, and the items that it holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusionfe.executor.emit.items import Items
from fusionfe.executor.emit.precision import approximable
from fusionfe.executor.emit.text import Text
from fusionfe.executor.emit.values import Values
from fusionfe.executor.plan.geometry import Geometry
from fusionfe.ir.expr import Expr
from fusionfe.ir.index import Div, Index, Mod
from fusionfe.ir.sizes import Size, same

_INT_LIMIT = 2**31 - 2**27  # Idle threads count a little past the end.


def _magnitude(index: Index) -> Size:
    """A bound on every partial sum."""
    return Index({atom: abs(c) for atom, c in index.terms.items()}, abs(index.constant)).bounds[1]


def needs_wide_indices(geometry: Geometry) -> bool:
    nest, space = geometry.work.nest, geometry.space
    indices = [index for e in nest.exprs for index in e.indices] + [store.offset for store in nest.stores]
    indices += [atom.of for index in indices for atom in index.atoms() if isinstance(atom, Div | Mod)]
    sizes = [space.group.extent * space.element.extent, *map(_magnitude, dict.fromkeys(indices))]
    return any(size >= _INT_LIMIT for size in sizes)


class Thread:
    def __init__(self, geometry: Geometry, text: Text) -> None:
        self.geometry, self.plan = geometry, geometry.plan
        self.work, self.space = geometry.work, geometry.space
        self.text = text
        approximate, per_lane = approximable(self.work.nest), geometry.states > 1
        self.values = Values(self.text, geometry.frame, approximate, per_lane, geometry.has_idle_threads)
        self.items = [Items(geometry, stretch) for stretch in geometry.stretches]

    def is_swept(self, e: Expr) -> bool:
        return not e.axes.isdisjoint(self.space.swept)

    def place(self, block: str) -> None:
        """Defines `t` and `part`, a thread's and its block's number within a group, and the `first` item."""
        geometry, plan, text = self.geometry, self.plan, self.text
        index = text.index_type
        t = f"threadIdx.x / {plan.across}" if self.space.columns else f"threadIdx.x % {plan.along}"
        text.line(f"const int t = {'threadIdx.x' if plan.across == 1 else t};")
        if same(geometry.split, 1):
            part, tile = "0", block
        elif same(geometry.teams, 1):
            part, tile = block, "0"
        elif self.space.columns and geometry.cluster == 1:
            # Blocks that start together read neighbouring stripes.
            part, tile = (text.divide(function, block, geometry.teams) for function in ("udiv", "umod"))
        else:
            part, tile = (text.divide(function, block, geometry.split) for function in ("umod", "udiv"))
        text.line(f"const {index} part = {part}, {'first_tile' if plan.stages else 'tile'} = {tile};")
        chunk = plan.along * (1 if self.work.over else int(geometry.items))
        text.line(f"const {index} first = {'t' if part == '0' else f'part * {chunk} + t'};")

    def locate(self) -> None:
        """Defines the thread's group within `tile`, and how its row is peeled."""
        geometry, plan, text = self.geometry, self.plan, self.text
        index, name, count = text.index_type, geometry.kept.name, geometry.kept.extent
        side = f"threadIdx.x % {plan.across}" if self.space.columns else f"threadIdx.x / {plan.along}"
        group = "tile" if plan.across == 1 else f"tile * {plan.across} + int({side})"
        if geometry.has_idle_threads:
            spare = f" && t < {plan.along}" if geometry.threads > plan.along * plan.across else ""
            text.line(f"const bool active = {group} < {text.size(count)}{spare};")
            group = f"min({group}, {index}({text.size(count - 1)}))"
        if not same(count, 1):
            text.line(f"const {index} {name} = {group};")
        if geometry.peel is not None:
            vector, length = plan.vector, text.size(self.space.element.extent)
            start = self.values.index(geometry.peel.substitute({self.space.group: geometry.frame.group}))
            text.line(f"// Packs are aligned, and stay {vector - 1} elements from both ends of the row.")
            text.line(f"const int head = {vector - 1} + ((1 - ({start})) & {vector - 1});")
            text.line(f"const {index} packs = udiv({index}({length} - head - {vector - 1}), {vector});")

    def _kept_values(self, items: Items) -> list[Expr]:
        """What a stretch has room for."""
        values = self.geometry.prefetched if self.plan.stages > 1 else self.work.held
        if self.plan.early and items.stretch.home == "registers":
            loads = (e for sweep in self.work.sweeps for e in sweep.exprs)
            values = [*values, *(e for e in loads if items.can_fetch(self.values, e))]
        fetched_or_held = (e for e in values if e in self.work.held or items.can_fetch(self.values, e))
        return [e for e in dict.fromkeys(fetched_or_held) if self.is_swept(e) and e not in items.packs]

    def reserve(self) -> None:
        for items in self.items:
            if items.stretch.home != "memory":
                items.reserve(self.values, self._kept_values(items))

    def fetch(self, home: str) -> None:
        for items in self.items:
            if items.stretch.home == home:
                items.fetch(self.values, items.missing(self.values))

    @contextmanager
    def any_row(self) -> Iterator[None]:
        """A scope outside the loop over tiles in which a thread has the items that it has in each row."""
        with self.text.block(""):
            if self.geometry.peel is not None:
                self.text.line(f"const {self.text.index_type} tile = first_tile;")
                self.locate()
            elif self.geometry.has_idle_threads:
                self.text.line("const bool active = true;")
            yield
