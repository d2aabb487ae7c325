"""How attention with a few queries lies on a block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fusionfe.executor.schedule.schedule import WARP, Grid, Infeasible, Schedule, Staging, Tiling
from fusionfe.executor.schedule.space import length
from fusionfe.ir.expr import outermost_first
from fusionfe.ir.index import Axis
from fusionfe.ir.nest import Nest
from fusionfe.ir.products import RUN
from fusionfe.target import Target

Axes = tuple[Axis, ...]


class Roles(NamedTuple):
    """A nest's axes, each with the outermost first. The `rows` of a group have the same values."""

    groups: Axes
    rows: Axes
    width: Axes  # of the values
    keys: Axes
    depth: Axes  # of the queries and keys


def attention_roles(nest: Nest) -> Roles:
    _, _, values, *positions = nest.attentions[0].inputs
    width, keys, depth = (outermost_first(index) for position in positions for index in position.indices)
    others = [axis for axis in nest.order if axis not in (*width, *keys, *depth)]
    rows = tuple(axis for axis in others if axis not in values.axes)
    return Roles(tuple(axis for axis in others if axis not in rows), rows, width, keys, depth)


@dataclass(frozen=True)
class AttentionLayout:
    """A block takes so many `rows` of a group. A team of `lanes` takes `batch` keys at a time for them all.

    Each lane has a run of the keys' features, and one of the values'.
    """

    rows: int
    lanes: int
    teams: int
    batch: int

    @property
    def cells(self) -> int:
        """In which the warps meet: for each row, the sums, the greatest score and the total weight."""
        return self.teams * self.lanes // WARP * self.rows * (self.lanes * RUN + 2)


def team_lanes(roles: Roles) -> int:
    runs = max(int(length(roles.width)), int(length(roles.depth))) // RUN
    return 1 << (runs - 1).bit_length()


def attention_tilings(roles: Roles, rows: int, teams: int) -> tuple[Tiling, ...]:
    return (
        Tiling(roles.groups),
        Tiling(roles.rows, serial=rows),
        Tiling((*roles.keys, *roles.depth), Grid.SPLIT, threads=teams),
        Tiling(roles.width, threads=team_lanes(roles), vector=RUN),
    )


def attention_layout(nest: Nest, schedule: Schedule, target: Target) -> AttentionLayout:
    roles, over = attention_roles(nest), nest.attentions[0].over
    is_alone = len(nest.reductions) == 1 and not (nest.row_ops or nest.folds or nest.taps or nest.gemms)
    if not is_alone or any(store.axes != set(nest.axes) - over for store in nest.stores):
        raise Infeasible("attention takes only element-wise work on its operands and its results")
    if len(schedule.tilings) != 4 or schedule.swept != 2 or schedule.staging != Staging():
        raise Infeasible("attention has a fixed layout")
    layout = AttentionLayout(
        schedule.tilings[1].serial, team_lanes(roles), schedule.sweep.threads, schedule.batch
    )
    if schedule.tilings != attention_tilings(roles, layout.rows, layout.teams) or schedule.threads % WARP:
        raise Infeasible("attention has a fixed layout")
    if layout.rows * layout.batch > 32:
        raise Infeasible("a register tile is too large")
    if 4 * layout.cells > target.shared_per_block:
        raise Infeasible("it needs more shared memory than a block can have")
    return layout
