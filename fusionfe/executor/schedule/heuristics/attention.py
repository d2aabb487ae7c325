"""Schedules for attention with a few queries."""

from __future__ import annotations

from collections.abc import Iterator

from fusionfe.executor.schedule.attention import attention_roles, attention_tilings, team_lanes
from fusionfe.executor.schedule.heuristics.common import capped, clamp, or_else
from fusionfe.executor.schedule.heuristics.matrix import power_above
from fusionfe.executor.schedule.schedule import WARP, Schedule
from fusionfe.executor.schedule.space import length
from fusionfe.ir.nest import Nest
from fusionfe.options import CompilerOptions


def attention(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    roles, sms = attention_roles(nest), options.target.sms
    lanes, keys = team_lanes(roles), capped(length(roles.keys), 1 << 11, 1)
    groups, sharing = capped(length(roles.groups), 4 * sms, 1), capped(length(roles.rows), 16, 1)

    def blocks(rows: int) -> int:
        return groups * -(-sharing // rows)

    # Rows share their loads in a block, as far as that leaves a block for each SM.
    rows = next((n for n in (4, 2) if n < 2 * sharing and 10 * blocks(n) >= 9 * sms), 1)
    most = 128 if blocks(rows) > 2 * sms else 256 if rows > 1 or blocks(rows) > sms else 512
    threads = clamp(power_above(keys * lanes / 4), WARP, most)
    batch = clamp(power_above(keys * lanes / threads), 1, 4 if rows > 1 else 8)

    def schedule(rows: int, threads: int) -> Schedule:
        per_sm = clamp((384 if rows > 2 else 512) // threads, 1, 8)
        return Schedule(attention_tilings(roles, rows, threads // lanes), 2, batch, blocks_per_sm=per_sm)

    yield from or_else(nest, options, schedule(rows, threads), schedule(1, WARP))
