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
    """Shapes are batch x heads of keys x queries of each x keys x width."""
    roles, sms = attention_roles(nest), options.target.sms
    lanes, keys = team_lanes(roles), capped(length(roles.keys), 1 << 11, 1)
    groups, sharing = capped(length(roles.groups), 4 * sms, 1), capped(length(roles.rows), 16, 1)

    def blocks(rows: int) -> int:
        return groups * -(-sharing // rows)

    # Rows share their loads in a block, as far as that leaves enough blocks. With one row and with four,
    # 1x8x4x512x64 takes 6.0 and 11.4, and 64x8x4x1024x128 takes 128 and 107.
    rows = next((n for n in (4, 2) if n < 2 * sharing and blocks(n) >= 0.9 * n * sms), 1)
    most = 128 if blocks(rows) > 2 * sms else 256 if rows > 1 or blocks(rows) > sms else 512
    threads = clamp(power_above(keys * lanes / 4), WARP, most)
    batch = clamp(
        power_above(keys * lanes / threads), 1, (4 if most == 128 else 8) if rows == 1 else 8 // rows
    )

    def schedule(rows: int, threads: int) -> Schedule:
        per_sm = clamp((768 if rows == 1 and most == 128 else 512) // threads, 1, 8)
        return Schedule(attention_tilings(roles, rows, threads // lanes), 2, batch, blocks_per_sm=per_sm)

    yield from or_else(nest, options, schedule(rows, threads), schedule(1, WARP))
