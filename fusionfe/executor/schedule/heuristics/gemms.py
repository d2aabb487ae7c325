"""Schedules for large products with an epilogue, and their time beside cuBLAS's.

The numbers come from a hand-written kernel of this design on an H100, with M x K x N as below. The generated
kernels have not been timed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from fusionfe.executor.schedule.gemms import ROWS, SLAB, GemmLayout, gemm_layout, tilings
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.schedule import Infeasible, Schedule, Staging
from fusionfe.ir.nest import Nest, points
from fusionfe.ir.sizes import ceil_div, product, value_of
from fusionfe.options import CompilerOptions
from fusionfe.target import Target

_FLOPS = 6e12  # a second, for an SM: 8192 x 4096 x 4096 takes 346 us in cuBLAS, and 351 so
_INSTRUCTIONS = 2.2e11  # a second, for an SM
_LONG = 2048  # along the contraction. Then the wider tile gains more than a hidden epilogue does.
_WORTH_ANOTHER_TILE = 1.05  # in padding and idle SMs


def _arithmetic(layout: GemmLayout, target: Target) -> float:
    """Seconds for the busiest SM's tiles, with their padding."""
    waves = value_of(ceil_div(product(layout.tiles), target.sms // layout.cluster))
    return waves * 2 * layout.height * layout.total_width * value_of(layout.steps) * SLAB / _FLOPS


def gemms(nest: Nest, options: CompilerOptions) -> Iterator[Schedule]:
    shared, in_turns = (128, 256, False, 4), (128, 128, True, 6)
    is_long = value_of(nest.gemms[0].axis.extent) >= _LONG and not nest.reductions
    seconds: dict[Schedule, float] = {}
    refusal = None
    for height, width, turns, stages in (shared, in_turns) if is_long else (in_turns,):
        for cluster in (2, 1):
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

    That is within 10% of these times, in us. With a GELU, 16384 x 768 x 3072 takes 134, or 161 if the product
    is stored too, and 401408 x 96 x 384 takes 214 and 333. A SwiGLU of 8192 x 2048 x 8192 takes 700.
    """
    nest, target = geometry.nest, geometry.options.target
    assert geometry.gemm
    moved = nest.nbytes
    for _, combine in geometry.combines:
        results = points(set(nest.axes) - combine.reductions[0].over)
        moved += 2 * value_of(combine.blocks) * results * combine.state_bytes
    arithmetic = _arithmetic(geometry.gemm, target) * target.bandwidth
    epilogue = points(nest.axes) * nest.instructions / (_INSTRUCTIONS * target.sms) * target.bandwidth
    launches = 1 + len(geometry.combines)
    return launches * geometry.options.launch_bytes + int(math.hypot(arithmetic, 1.6 * max(moved, epilogue)))


def library_bytes(flops: int, moved: int, options: CompilerOptions) -> int:
    """The same for cuBLAS, which is taken to have a tile for every shape."""
    arithmetic = flops / (_FLOPS * options.target.sms) * options.target.bandwidth
    return options.launch_bytes + int(math.hypot(arithmetic, 1.3 * moved))
