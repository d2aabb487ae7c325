"""Lowers the reductions that one thread makes by itself, over a range that it loads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch

from fusionfe.executor.codegen.builder import element
from fusionfe.executor.codegen.frame import Frame
from fusionfe.executor.codegen.kernel_ir import Accumulate, Loop, Result, StateType
from fusionfe.executor.codegen.thread import Tile
from fusionfe.ir.expr import Expr, Folded, walk
from fusionfe.ir.index import ZERO, at


def fold_all(
    tile: Tile, frame: Frame, roots: Sequence[Expr], sources: Mapping[Expr, Expr], has_lanes: bool
) -> dict[Expr, Expr]:
    """Where the results are, for the folds under these placed roots."""
    builder, results = tile.builder, dict(sources)
    for fold in (e for e in walk(roots, sources.__contains__) if isinstance(e, Folded) and e not in sources):
        type = StateType(((fold.kind, fold.dtype),), fold.dtype.itemsize)
        states = builder.registers("state", torch.int32, frame.width if has_lanes else 1, states=type)
        state = element(states, at(frame.lane) if has_lanes else ZERO)
        # Lanes that share their range go inside the loop, where they can load vectors.
        is_shared = frame.lane not in fold.count.axes
        with tile.lanes(frame) if has_lanes and not is_shared else nullcontext():
            builder.evaluate([fold.count], results)
            with (
                builder.loop(fold.axis, Loop.RAGGED, limit=fold.count),
                tile.lanes(frame) if has_lanes and is_shared else nullcontext(),
            ):
                builder.evaluate([fold.value], results)
                builder.emit(Accumulate(state, 0, (fold.value,)))
        results[fold] = Result(fold.dtype, state, "m0.value")
    return results
