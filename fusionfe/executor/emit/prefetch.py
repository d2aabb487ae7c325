"""Emits what surrounds the sweeps: the copies that start ahead of them, for one tile or a loop over many."""

from collections.abc import Iterator
from contextlib import contextmanager

from fusionfe.executor.emit.combines import States
from fusionfe.executor.emit.thread import Thread
from fusionfe.executor.emit.transposes import stage_tiles
from fusionfe.ir.expr import Expr


@contextmanager
def one_tile(thread: Thread) -> Iterator[None]:
    thread.locate()
    thread.reserve()
    thread.fetch("shared")
    if thread.space.columns and thread.space.transposed:
        (items,) = thread.items
        items.packs = stage_tiles(thread.geometry, thread.values)
        items.filled.update(items.packs)
    yield


@contextmanager
def many_tiles(thread: Thread, sides: States | None) -> Iterator[None]:
    """A loop in which resident blocks stride over the tiles, and copy the next ones ahead."""
    geometry, plan, text = thread.geometry, thread.plan, thread.text
    text.line(f"const {text.index_type} stride = gridDim.x / {plan.split};")
    if sides and plan.early:
        _fetch_constants(thread)
    thread.reserve()
    if sides:
        for items in thread.items:
            items.sums, width = text.fresh("sums"), items.scope(thread.values).frame.width
            text.line(f"{sides.type} {items.sums}[{items.stretch.count}][{width}];")
    ahead = plan.stages - 1
    scalars = _start_pipeline(thread) if ahead else {}
    if not ahead:
        _start_refills(thread)
    if geometry.cluster > 1:
        text.line("cluster_wait();")
    text.line("int stage = 0, turn = 0;" if ahead else "int turn = 0;")
    loop = f"{text.index_type} tile = first_tile; tile < {text.size(geometry.tiles)}; tile += stride"
    with text.block(f"NO_UNROLL for ({loop}, turn ^= 1)"):
        if ahead:
            text.line(f"fetch(tile + {ahead} * stride, stage == 0 ? {ahead} : stage - 1);")
            text.line(f"wait_copies<{ahead}>();")
        outside, thread.values = thread.values, thread.values.inner()
        thread.locate()
        for load, place in scalars.items():
            thread.values.names[load] = name = text.fresh("v")
            text.line(f"const {text.value_type(load.dtype)} {name} = {place}[0];")
        yield
        thread.values = outside
        if ahead:
            text.line(f"stage = stage == {ahead} ? 0 : stage + 1;")


def _start_pipeline(thread: Thread) -> dict[Expr, str]:
    """Defines `fetch`, which copies a whole tile into a stage. Returns the places of the row's scalars."""
    geometry, stages, text = thread.geometry, thread.plan.stages, thread.text
    scalars: dict[Expr, str] = {}
    for load in geometry.row_scalars:
        nbytes = stages * geometry.threads * load.dtype.itemsize
        name = text.shared(thread.values.pack_type(load), text.fresh("held"), nbytes, " + threadIdx.x")
        scalars[load] = f"{name}[stage * {geometry.threads}]"
    with text.block(f"const auto fetch = [&]({text.index_type} tile, int stage)", "};"):
        with text.block(f"if (tile < {text.size(geometry.tiles)})"):
            thread.locate()
            thread.fetch("shared")
            for load in geometry.row_scalars:
                text.line(f"copy_pack_async(&{scalars[load]}, {thread.values.address(load)});")
        text.line("commit_copies();")
    text.line(f"UNROLL for (int n = 0; n < {stages - 1}; n++) fetch(first_tile + n * stride, n);")
    return scalars


def _start_refills(thread: Thread) -> None:
    """With one stage, an item's place in shared memory is filled for the next tile once it is free."""
    text = thread.text
    for items in thread.items:
        if items.stretch.home == "shared" and (loads := items.missing(thread.values)):
            with text.block(f"const auto refill = [&]({text.index_type} tile, int i)", "};"):
                text.line(f"if (tile >= {text.size(thread.geometry.tiles)}) return;")
                thread.locate()
                items.fetch_item(thread.values, loads)
            text.line(f"UNROLL for (int i = 0; i < {items.stretch.count}; i++) refill(first_tile, i);")
            items.afterwards = "refill(tile + stride, i);"


def _fetch_constants(thread: Thread) -> None:
    """Operands that are the same for all rows, such as weights, wait in registers."""
    exprs = dict.fromkeys(e for sweep in thread.work.sweeps for e in sweep.exprs)
    constants = [e for e in exprs if thread.is_swept(e) and e.axes.isdisjoint(thread.space.kept)]
    loads = [[e for e in constants if items.can_fetch(thread.values, e, True)] for items in thread.items]
    for items, wanted in zip(thread.items, loads):
        items.reserve(thread.values, wanted, in_registers=True)
    with thread.any_row():
        for items, wanted in zip(thread.items, loads):
            items.fetch(thread.values, wanted)
