"""Tensors as eager PyTorch has them, views on writable storages, kept as pure nodes and effects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fusionfe.ir import bits, nodes
from fusionfe.ir.dag import post_order
from fusionfe.ir.graph import Argument, Call, Node, Read, Reindex, Retyping, Scatter, Stored, View, Write
from fusionfe.ir.index import dimensions, offset
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.sizes import Shape, Size, value_of
from fusionfe.records.layout import overlaps_itself


@dataclass(eq=False)
class Storage:
    """Its contents are in a buffer, or are a node, perhaps wider than `dtype`, that lies at `layout`."""

    dtype: torch.dtype
    layout: Layout
    contents: Buffer | Node


@dataclass(frozen=True)
class Value:
    storage: Storage
    layout: Layout
    retyping: Retyping | None = None  # If there is one, the layout counts its elements.

    @property
    def dtype(self) -> torch.dtype:
        return (self.retyping or self.storage).dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def through(self, layout: Layout) -> Value:
        return Value(self.storage, layout, self.retyping)

    def retyped(self, dtype: torch.dtype, shape: Shape) -> Value | None:
        """The same bytes as another dtype, if the strides allow that."""
        old, new, layout = self.dtype.itemsize, dtype.itemsize, self.layout
        start = layout.offset * old + (self.retyping.start if self.retyping else 0)
        strides = layout.strides
        if old != new:
            steps = [0 if n == 1 else stride * old for n, stride in zip(layout.shape[:-1], strides)]
            contents = self.storage.contents
            # Where an input starts at an odd address, an odd offset may make up for that.
            is_placed = not isinstance(contents, Buffer) or contents.alignment >= new
            is_row = layout.numel != 0 and (layout.shape[-1] == 1 or strides[-1] == 1)
            if not is_row or any(step % new != 0 for step in (*steps, start if is_placed else 0)):
                return None
            strides = (*(step // new for step in steps), 1)
        if dtype == self.storage.dtype:
            return Value(self.storage, Layout(shape, strides, start // new))
        return Value(self.storage, Layout(shape, strides), Retyping(dtype, start))


def fresh(contents: Buffer | Node, dtype: torch.dtype, layout: Layout) -> Value:
    return Value(Storage(dtype, layout, contents), layout)


@dataclass
class _Region:
    """Inputs that may overlap, since the latest write to any of them."""

    write: Write
    arguments: dict[Storage, Argument] = field(default_factory=dict)  # those that have been read since


class Memory:
    def __init__(self) -> None:
        self.effects: dict[Stored | Write | Call, None] = {}
        self._regions: dict[int, _Region] = {}
        self._stored: dict[tuple[Node, Layout], Stored] = {}
        self._owners: dict[Stored, object] = {}
        self._owned: dict[tuple[Node, Layout, object], Stored] = {}

    def _buffer(self, storage: Storage, buffer: Buffer) -> Buffer:
        """The buffer as it is now: an argument may have been written since it came."""
        if not isinstance(buffer, Argument) or buffer.region not in self._regions:
            return buffer
        region = self._regions[buffer.region]
        now = Argument(
            buffer.dtype, buffer.layout, buffer.slot, buffer.region, buffer.aligned_to, region.write
        )
        return region.arguments.setdefault(storage, now)

    def read(self, value: Value) -> Node:
        storage, contents = value.storage, value.storage.contents
        if value.retyping:
            return self._read_retyped(storage, value.layout, *value.retyping)
        if isinstance(contents, Node):
            return nodes.viewed(contents, storage.layout, value.layout)
        if isinstance(contents, Argument) and contents.region in self._regions:
            write = self._regions[contents.region].write
            covers = write.layout.numel == storage.layout.span == write.layout.span
            is_known = write.slot == contents.slot and not _is_in_place(write.source)
            if is_known and (covers or write.layout.matches(value.layout)):
                return nodes.viewed(write.source, write.layout, value.layout)
        # Otherwise the write, if there is one, finishes first, and this reads the memory again.
        return Read(storage.dtype, value.shape, self._buffer(storage, contents), value.layout)

    def _read_retyped(self, storage: Storage, layout: Layout, dtype: torch.dtype, start: Size) -> Node:
        old, new, shape = storage.dtype.itemsize, dtype.itemsize, layout.shape

        def read(layout: Layout) -> Node:
            return nodes.cast(self.read(Value(storage, layout)), storage.dtype)

        if new >= old:
            count = new // old
            strides, first = (
                tuple(step * count for step in layout.strides),
                layout.offset * count + start // old,
            )
            pieces = [read(Layout(shape, strides, first + k)) for k in range(count)]
            return bits.joined(pieces, dtype) if count > 1 else bits.bitcast(pieces[0], dtype)
        place = offset(nodes.own_index(shape), layout.strides, layout.offset + start // new)
        memory = read(Layout((storage.layout.span,), (1,)))
        return bits.piece(nodes.reindex(memory, shape, [place // (old // new)]), place % (old // new), dtype)

    def write(self, dest: Value, source: Node) -> None:
        """`source` has the shape of `dest`, or broadcasts to it."""
        storage, layout, contents = dest.storage, dest.layout, dest.storage.contents
        _refuse_overlap(layout)
        if layout.numel == 0:
            return
        source = nodes.broadcast(nodes.cast(source, storage.dtype), layout.shape)
        if not isinstance(contents, Argument):
            place = Layout.dense(storage.layout.shape, storage.layout.moving_dims())
            if storage.layout.span != place.span:
                raise NotImplementedError("copy_to cannot write into a library result that has gaps")
            old = nodes.cast(self.read(Value(storage, storage.layout)), storage.dtype)
            storage.contents = nodes.overwritten(old, storage.layout, layout, source)
            return
        previous = None
        if update := self._as_update(dest, source):
            layout, source = update
        if region := self._regions.get(contents.region):
            previous = region.write
            replaces = not update and previous.slot == contents.slot and previous.layout.matches(layout)
            if replaces and not region.arguments:
                del self.effects[previous]  # Nothing has read it from memory, and nothing of it is left.
                previous = previous.after
        write = Write(
            storage.dtype, layout, contents.slot, contents.region, contents.aligned_to, source, previous
        )
        self.effects[write] = None
        self._regions[contents.region] = _Region(write)

    def _as_update(self, dest: Value, source: Node) -> tuple[Layout, Scatter] | None:
        """If the source is a scatter into these very elements as they are now: how to make that in place."""
        index = nodes.own_index(source.shape)
        while isinstance(source, Reindex) and not source.mask and not source.gathered:
            here = dict(zip(dimensions(source.shape), index))
            index, source = tuple(i.substitute(here) for i in source.index), source.source
        if not isinstance(source, Scatter) or not isinstance(base := source.base, Read):
            return None
        own, theirs = dest.layout, base.layout
        place = offset(nodes.own_index(own.shape), own.strides, own.offset)
        if place != offset(index, theirs.strides, theirs.offset) or own.numel != theirs.numel:
            return None
        if self.read(dest.through(theirs)) is not base:
            return None
        update = source.dim, source.index, source.source, source.keep, source.combine, source.is_atomic
        return theirs, Scatter(source.dtype, source.shape, None, *update)

    def seal(self, node: Node, layout: Layout) -> Read:
        """The same values, which a kernel must store before another reads them."""
        stored = Stored(node.dtype, layout, node, sealed=True)
        self.effects[stored] = None
        return Read(node.dtype, node.shape, stored, layout)

    def expose(self, value: Value, whole: bool = False, owner: object = None) -> View:
        """The value in memory, with its own strides. Different owners get different memory."""
        storage, layout = value.storage, value.layout
        if value.retyping:
            return View(
                self.expose(Value(storage, storage.layout), True, owner).buffer, layout, value.retyping
            )
        if isinstance(storage.contents, Buffer):
            return View(self._buffer(storage, storage.contents), layout)
        part = layout.without_expansion()
        source = nodes.cast(_before_cut(storage), storage.dtype)
        if whole or part.numel == storage.layout.numel or (source, storage.layout) in self._stored:
            return View(self._store(source, storage.layout, owner), layout)
        source = nodes.cast(self.read(value.through(part)), storage.dtype)
        return View(
            self._store(source, Layout(part.shape, part.strides), owner), Layout(layout.shape, layout.strides)
        )

    def _store(self, source: Node, layout: Layout, owner: object) -> Stored:
        stored = self._owned.get((source, layout, owner)) or self._stored.get((source, layout))
        if (
            isinstance(source, Read)
            and isinstance(source.buffer, Stored)
            and source.layout == layout == source.buffer.layout
        ):
            stored = stored or source.buffer
        if stored is None or (owner is not None and self._owners.setdefault(stored, owner) is not owner):
            stored = self._stored[source, layout] = Stored(source.dtype, layout, source)
            self.effects[stored] = None
        if owner is not None:
            self._owners[stored], self._owned[source, layout, owner] = owner, stored
        return stored

    def outputs(self, values: Sequence[Value]) -> tuple[View, ...]:
        """Values that share a storage share memory, and no others do."""
        sharing = Counter(value.storage for value in dict.fromkeys(values))
        views = {v: self.expose(v, sharing[v.storage] > 1, v.storage) for v in dict.fromkeys(values)}
        return tuple(views[value] for value in values)

    def needed_effects(self, outputs: Sequence[View]) -> tuple[Stored | Write | Call, ...]:
        """All but the sealed stores that nothing reads."""
        if not any(isinstance(effect, Stored) and effect.sealed for effect in self.effects):
            return tuple(self.effects)
        read, seen, needed = {view.buffer for view in outputs}, set[Node](), []
        for effect in reversed(self.effects):
            if isinstance(effect, Call):
                read.update(view.buffer for view in effect.views)
            elif isinstance(effect, Stored) and effect.sealed and effect not in read:
                continue
            else:
                below = post_order([effect.source], lambda node: () if node in seen else node.operands)
                seen.update(below)
                read.update(node.buffer for node in below if isinstance(node, Read))
            needed.append(effect)
        return tuple(reversed(needed))


def _is_in_place(node: Node) -> bool:
    return isinstance(node, Scatter) and node.base is None


def _before_cut(storage: Storage) -> Node:
    """Rounding a sealed value to its own dtype is not work of the user's, so it needs no kernel."""
    node = storage.contents
    assert isinstance(node, Node)
    if isinstance(node, Read) and isinstance(node.buffer, Stored) and node.dtype != storage.dtype:
        return node.buffer.source if node.layout == node.buffer.layout else node
    return node


def _refuse_overlap(layout: Layout) -> None:
    reach: Size = 1
    nested = not any(map(layout.is_expanded, range(len(layout.shape))))
    for dim in reversed(layout.moving_dims()):
        nested = nested and layout.strides[dim] >= reach
        reach = reach + (layout.shape[dim] - 1) * layout.strides[dim]
    if not nested and overlaps_itself(list(map(int, layout.shape)), list(map(int, layout.strides))):
        sizes, strides = (list(map(value_of, entries)) for entries in (layout.shape, layout.strides))
        raise RuntimeError(
            f"cannot write to a tensor whose elements overlap: sizes {sizes}, strides {strides}"
        )
