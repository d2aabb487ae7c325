"""Schedules for large products with an epilogue, and their time beside cuBLAS's.

Times are in microseconds on an H100, for M x K x N.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from fusionfe.executor.schedule.gemms import ROWS, SLAB, GemmLayout, gemm_layout, tilings
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.schedule import Infeasible, Schedule, Staging
from fusionfe.ir.expr import Load
from fusionfe.ir.nest import Nest, points, stride
from fusionfe.ir.sizes import ceil_div, product, value_of
from fusionfe.options import CompilerOptions
from fusionfe.target import Target

_FLOPS = 6e12  # a second, for an SM: 8192 x 4096 x 4096 takes 346 in cuBLAS
_INSTRUCTIONS = 2.2e11  # a second, for an SM
_LONG = 2048  # along the contraction. Then the wider tile gains more than a hidden epilogue does.
_WORTH_ANOTHER_TILE = 1.05  # in padding and idle SMs


def _arithmetic(layout: GemmLayout, target: Target) -> float:
    """Seconds for the busiest SM's tiles, with their padding."""
    waves = value_of(ceil_div(product(layout.tiles), target.sms // layout.cluster))
    return waves * 2 * layout.height * layout.total_width * value_of(layout.steps) * SLAB / _FLOPS


def _runs_along(nest: Nest) -> bool:
    """Whether both operands are contiguous along the contraction, as in a forward.

    Tiles in turns then do better without a cluster: GELU after 9216 x 1024 x 4096 takes 136, and 143 in
    clusters. In a backward they do worse: SwiGLU's after 8192 x 2048 x 8192 takes 536, and 472 in clusters.
    """
    first = nest.gemms[0]
    return all(isinstance(x, Load) and stride(x, first.axis) == 1 for x in (first.left, first.right))


def gemms(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    shared, in_turns = (128, 256, False, 4), (128, 128, True, 6)
    is_long = value_of(nest.gemms[0].axis.extent) >= _LONG and not nest.reductions
    seconds: dict[Schedule, float] = {}
    refusal = None
    for height, width, turns, stages in (shared, in_turns) if is_long else (in_turns,):
        for cluster in (1, 2) if turns and _runs_along(nest) else (2, 1):
            tiled = tilings(nest, height, width, turns, cluster)
            schedule = Schedule(tiled, ROWS, staging=Staging(depth=stages), band=8)
            try:
                arithmetic = _arithmetic(gemm_layout(nest, schedule, options), options.target)
                seconds[schedule] = arithmetic * _WORTH_ANOTHER_TILE ** len(seconds)
            except Infeasible as error:
                refusal = refusal or error
    if refusal and not seconds:
        raise refusal
    yield from sorted(seconds, key=seconds.__getitem__)


def gemm_bytes(geometry: Geometry) -> int:
    """Its time, counted in bytes. Arithmetic and memory hide each other, except where they take equally long.

    Over the set of products in the benchmarks, that is mostly within 15% of the true time.
    """
    nest, target = geometry.nest, geometry.options.target
    assert geometry.gemm
    moved = nest.nbytes
    for _, combine in geometry.combines:
        results = points(set(nest.axes) - combine.reductions[0].over)
        moved += 2 * value_of(combine.blocks) * results * combine.state_bytes
    arithmetic = _arithmetic(geometry.gemm, target) * target.bandwidth
    if geometry.gemm.in_turns:  # The narrow tile takes more from L2 for each product.
        arithmetic *= 1.15
    epilogue = points(nest.axes) * nest.instructions / (_INSTRUCTIONS * target.sms) * target.bandwidth
    launches = 1 + len(geometry.combines)
    return launches * geometry.options.launch_bytes + int(math.hypot(arithmetic, 1.25 * max(moved, epilogue)))


def library_bytes(flops: int, moved: int, options: CompilerOptions) -> int:
    """The same for cuBLAS, which is taken to have a tile for every shape."""
    arithmetic = flops / (_FLOPS * options.target.sms) * options.target.bandwidth
    return options.launch_bytes + int(math.hypot(arithmetic, 1.15 * moved))
