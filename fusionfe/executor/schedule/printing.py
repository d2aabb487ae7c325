"""A schedule and what follows from it, as a sentence and as a table."""

from __future__ import annotations

from fusionfe.executor.schedule.combine import Combine
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.schedule import Grid
from fusionfe.ir.expr import Ranking
from fusionfe.ir.nest import Store
from fusionfe.ir.printing import Names
from fusionfe.ir.sizes import same

_PLACES = {"registers": "in registers", "shared": "in shared memory"}


def describe(geometry: Geometry) -> str:
    """One sentence. It names no size that a kernel takes as an argument."""
    schedule, sweep = geometry.schedule, geometry.schedule.sweep
    columns = sweep is not schedule.tilings[-1]
    vectors = f"vectors of {schedule.vector}" + (", peeled" if geometry.peel else "")
    vectors += ", each an unrolled tile" * geometry.nest.is_unrolled
    team = f"{sweep.threads} thread{'s' if sweep.threads > 1 else ''}"
    if gemm := geometry.gemm:
        count = "Large product" if len(gemm.rights) == 1 else f"{len(gemm.rights)} large products"
        way = "in turns" if gemm.in_turns else "together"
        return (
            f"{count}: two warpgroups take tiles of {gemm.height}x{gemm.width} {way}, {gemm.stages} stages."
        )
    if layout := geometry.product:
        runs = f"{layout.batch} run{'s' * (layout.batch > 1)} of {layout.run} at a time"
        return f"Product on tensor cores: {layout.tile} columns to {geometry.threads} threads, {runs}."
    if teams := geometry.attention:
        rows = f"{teams.rows} quer{'ies' if teams.rows > 1 else 'y'} to a block"
        return f"Attention: {rows}, whose {teams.teams} teams each take keys in batches of {teams.batch}."
    if geometry.nest.row_ops:
        work = "Sort" if any(isinstance(op.how, Ranking) for op in geometry.nest.row_ops) else "Scan"
        team += " to a tile" if geometry.looks_back else " to a row"
        way = "down columns" if columns else "along rows"
        return f"{work} {way}: {team}, {vectors}, {schedule.batch} at a time."
    if geometry.nest.folds:
        return f"Segments: a thread loops for each result, {vectors}, {sweep.serial} a thread."
    if sweep.grid.is_tiled:
        shape = "Tiled transpose" if geometry.transposed else "Column stripes" if columns else "Element-wise"
        return f"{shape}: {vectors}, {sweep.serial} a thread."
    shape = "Column stripes" if columns else "Rows"
    if len({combine.reductions[0].over for _, combine in geometry.combines}) > 1:
        shape = "Rows and columns" if geometry.work.deferred else f"{shape}, nested"
    if geometry.transposed:
        shape += ", transposed"
    if sweep.blocks > 1:
        whole = "a cluster" if sweep.grid == Grid.CLUSTER else "the grid"
        team += f" in each of {sweep.blocks} blocks of {whole}"
    ranges = [items for items in geometry.ranges if not items.is_edge]
    waiting = [f"{items.count} {_PLACES[items.space]}" for items in ranges if items.space in _PLACES]
    if ranges[-1].space == "global":
        waiting.append("the rest read again" if waiting else "streamed")
    return f"{shape}: {team} to a group, {vectors}: {', '.join(waiting)}."


def format_geometry(geometry: Geometry, names: Names) -> str:
    """`names` are those of the printed nest."""
    lines = [f"{geometry.blocks} blocks of {geometry.threads} threads"]
    for d, dim in enumerate(geometry.dims):
        tiling = dim.tiling
        serial = "items" if d == geometry.swept else "in a register tile"
        blocks = (
            "blocks in a cluster" if tiling.grid == Grid.CLUSTER else "tiles" if geometry.gemm else "blocks"
        )
        factors = [(dim.blocks, blocks), (dim.serial, serial)][:: 1 if tiling.grid.is_tiled else -1]
        factors += [(tiling.threads, "threads"), (tiling.vector, "lanes")]
        text = " x ".join(f"{count} {name}" for count, name in factors if not same(count, 1)) or "1"
        if d == geometry.strided and not geometry.gemm:
            text += f", striding over {dim.tiles} tiles"
        if d == geometry.swept and geometry.peel:
            text += f", in {geometry.peel.runs} peeled runs"
        lines.append(f"({', '.join(map(names.axis, tiling.axes))}): {text}")
    lines += [_format_combine(combine, names) for _, combine in geometry.combines]
    for items in geometry.ranges:
        if items.space in _PLACES and geometry.persistent:
            values = ", ".join(map(names.value, geometry.persistent))
            kind = "ends of runs" if items.is_edge else "items"
            lines.append(f"stage {values}: {items.count} {kind} {_PLACES[items.space]}")
    if gemm := geometry.gemm:
        order = f"in bands of {geometry.schedule.band}, clusters of {gemm.cluster}"
        lines.append(f"{gemm.steps} steps of 64 for a tile, {gemm.stages} in flight; tiles {order}")
    elif geometry.schedule.staging.depth > 1:
        lines.append(f"{geometry.schedule.staging.depth} tiles in flight")
    for access in geometry.transposed:
        what = names.buffer(access.buffer) if isinstance(access, Store) else names.value(access)
        lines.append(f"stage {what}: transposed in shared memory")
    return "\n".join(lines)


def _format_combine(combine: Combine, names: Names) -> str:
    over = ", ".join(sorted(map(names.axis, combine.reductions[0].over)))
    threads = f"{combine.reduction_threads} threads by {'rows' if combine.by_rows else 'columns'}"
    blocks = "" if same(combine.blocks, 1) else f" of {combine.blocks} blocks"
    values = ", ".join(map(names.value, combine.reductions))
    return f"combine {values} over ({over}): {threads}{blocks}, {combine.meeting.value}"
