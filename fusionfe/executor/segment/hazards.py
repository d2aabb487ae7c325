"""Keeps writes into the caller's memory from being seen by reads of the old value.

Such a read is safe in an earlier step, or in the writing kernel by the thread that writes that element.
If any is neither, the old value is copied first and all of its readers read the copy. Where those
reads cover a small part of the input, as in a cache, only that part is copied.
"""

import dataclasses
from collections.abc import Iterable

from fusionfe.ir.expr import Expr, Load, Reduced, walk
from fusionfe.ir.graph import Argument, Call, View, Write
from fusionfe.ir.index import Axis, at, axes_over, offset
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.nest import HorizontalFusion, Nest, Store

Step = Nest | Call


def reads(step: Step | HorizontalFusion) -> Iterable[Buffer]:
    return dict.fromkeys(view.buffer for view in step.views) if isinstance(step, Call) else step.reads


def writes(step: Step | HorizontalFusion) -> list[Buffer]:
    return list(step.results) if isinstance(step, Call) else [store.buffer for store in step.stores]


def version(buffer: Argument | Write) -> tuple[int, Write | None]:
    """The state of the caller's memory that an argument reads, or that a write destroys."""
    return buffer.region, buffer.after


def races(nest: Nest) -> list[Buffer]:
    """The arguments that one thread might read after another has overwritten them."""
    raced: list[Buffer] = []
    for store in nest.stores:
        write = store.buffer
        if not isinstance(write, Write):
            continue
        elsewhere: set[Expr] = set()  # what other threads than the writer evaluate
        if len(store.axes) < len(nest.axes):
            # With reductions over different axes, even like stores may be made by different launches.
            one_launch = len({reduction.over for reduction in nest.reductions}) < 2
            others = [
                s.value for s in nest.stores if s is not store and not (one_launch and s.axes == store.axes)
            ]
            elsewhere = set(walk([*others, *(e for e in nest.exprs if isinstance(e, Reduced))]))
        for load in nest.loads:
            if isinstance(load.buffer, Argument) and version(load.buffer) == version(write):
                own = load.buffer.slot == write.slot and load.offset == store.offset and not store.operands
                if not own or load in elsewhere:
                    raced.append(load.buffer)
    return raced


def protect(steps: list[Step]) -> list[list[Step]]:
    """For each step, what runs in its place: the copies that must come first, then the step itself."""
    overwritten: set[object] = set()
    endangered: dict[Buffer, list[Step]] = {}
    for step in steps:
        late = [b for b in reads(step) if isinstance(b, Argument) and version(b) in overwritten]
        for buffer in dict.fromkeys([*late, *(races(step) if isinstance(step, Nest) else ())]):
            endangered.setdefault(buffer, []).append(step)
        overwritten.update(version(b) for b in writes(step) if isinstance(b, Write))

    # A copy has the strides of its original, so readers keep their offsets.
    copies: dict[Buffer, Buffer] = {}
    waiting: dict[object, list[Buffer]] = {}
    for buffer in dict.fromkeys(b for step in steps for b in reads(step) if b in endangered):
        assert isinstance(buffer, Argument)
        waiting.setdefault(version(buffer), []).append(buffer)
    parts: dict[Expr, Load] = {}
    result = []
    for step in steps:
        due = [b for w in writes(step) if isinstance(w, Write) for b in waiting.get(version(w), ())]
        first: list[Step] = []
        for buffer in due:
            for load, axes in (loads := _small_loads(buffer, endangered[buffer], step)).items():
                layout = Layout.dense(tuple(axis.extent for axis in axes))
                store = Store(Buffer(buffer.dtype, layout), offset(map(at, axes), layout.strides), load)
                parts[load] = Load(load.dtype, store.buffer, store.offset, ())
                first.append(Nest(axes, (store,)))
            if not loads:
                copies[buffer] = Buffer(buffer.dtype, buffer.layout.without_expansion())
                first.append(_copy(buffer, copies[buffer]))
        result.append([*first, _redirected(_reading_parts(step, parts), copies)])
    return result


def _small_loads(buffer: Buffer, readers: list[Step], writer: Step) -> dict[Load, tuple[Axis, ...]]:
    """The readers' loads of the buffer with their axes, if copies of just those can and should be made."""
    nests = [step for step in readers if isinstance(step, Nest)]
    if any(nest.gemms for nest in nests):
        return {}
    if len(nests) < len(readers) or 2 * sum(nest.reads[buffer] for nest in nests) > buffer.nbytes:
        return {}
    loads = {
        load: tuple(axis for axis in nest.order if axis in load.axes)
        for nest in nests
        for load in nest.loads
        if load.buffer is buffer
    }
    # The copies come just before the writer, when only its own indices are sure to be there.
    has_indices = readers == [writer] and nests[0].is_elementwise
    return {} if not has_indices and any(load.operands for load in loads) else loads


def _reading_parts(step: Step, parts: dict[Expr, Load]) -> Step:
    if isinstance(step, Call) or not parts or parts.keys().isdisjoint(step.loads):
        return step
    return step.rewritten(step.axes, {}, lambda e: parts.get(e, e))


def _copy(source: Buffer, target: Buffer) -> Nest:
    axes = axes_over(target.layout.shape)
    where = offset(map(at, axes), target.layout.strides)
    store = Store(target, where, Load(source.dtype, source, where, ()))
    return Nest(tuple(axis for axis in axes if axis in store.axes), (store,))


def _redirected(step: Step, copies: dict[Buffer, Buffer]) -> Step:
    if copies.keys().isdisjoint(reads(step)):
        return step
    if isinstance(step, Call):
        moved = (
            dataclasses.replace(a, buffer=copies.get(a.buffer, a.buffer)) if isinstance(a, View) else a
            for a in step.arguments
        )
        return dataclasses.replace(step, arguments=tuple(moved))

    def replace(e: Expr) -> Expr:
        return (
            Load(e.dtype, copies[e.buffer], e.offset, e.mask)
            if isinstance(e, Load) and e.buffer in copies
            else e
        )

    return step.rewritten(step.axes, {}, replace)
