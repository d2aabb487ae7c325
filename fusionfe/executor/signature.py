"""What compiled code may assume of a call's inputs: their layouts, as ints or symbols, and their overlaps."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch

from fusionfe.ir.graph import Argument
from fusionfe.ir.layout import VECTOR_BYTES, Layout
from fusionfe.ir.sizes import Guards, Size
from fusionfe.records.program import Program, Ref
from fusionfe.records.table import VIEWS

_SHORT_ROW = 64  # Shorter rows, such as an image's, cannot be peeled, so vectors of 2 and 4 matter to them.

Overlaps = tuple[tuple[int, int, int], ...]
"""For each input that shares memory with a written one: its slot, its region, and the first slot like it."""


def write_targets(program: Program) -> dict[int, int]:
    """The input that each record may write, by position: whether a reshape is a view depends on strides."""
    roots: dict[Ref, int | None] = dict(program.input_positions)
    slots = {}
    for position, record in enumerate(program.records):
        if record.op in VIEWS:
            roots[record.results[0]] = roots.get(record.args[0])
        elif record.op in ("copy_to", "add_output"):
            slots[position] = roots.get(record.args[0 if record.op == "copy_to" else 1])
    return {position: slot for position, slot in slots.items() if slot is not None}


def written_slots(program: Program) -> frozenset[int]:
    return frozenset(write_targets(program).values())


def in_memory(x: Any, device: torch.device) -> bool:
    """Otherwise it is passed by value: a number, or a 0-d CPU tensor beside tensors on another device."""
    return isinstance(x, torch.Tensor) and x.device == device


def overlap_finder(
    inputs: Sequence[Any], device: torch.device, written: frozenset[int]
) -> Callable[[Sequence[Any]], Overlaps] | None:
    """For all calls whose inputs have these sizes and strides. None if no overlap can matter."""
    if not written or device.type == "meta":
        return None
    tensors = {slot: x for slot, x in enumerate(inputs) if in_memory(x, device) and x.numel()}
    if len(tensors) < 2:
        return None
    pick, address = operator.itemgetter(*tensors), torch.Tensor.data_ptr
    kinds = {slot: (x.dtype, x.shape, x.stride()) for slot, x in tensors.items()}
    spans = [
        (1 + sum(map(operator.mul, shape, strides)) - sum(strides)) * dtype.itemsize
        for dtype, shape, strides in kinds.values()
    ]

    apart: list[int] = []  # the latest addresses at which nothing overlapped

    def overlaps(inputs: Sequence[Any]) -> Overlaps:
        nonlocal apart
        starts = [*map(address, pick(inputs))]
        if starts == apart or all(
            map(operator.le, sorted(map(operator.add, starts, spans)), sorted(starts)[1:])
        ):
            apart = starts
            return ()
        groups: list[list[tuple[int, int]]] = []
        end = 0
        for start, nbytes, slot in sorted(zip(starts, spans, kinds)):
            if start >= end:
                groups.append([])
            groups[-1].append((slot, start))
            end = max(end, start + nbytes)
        found = []
        for group in map(sorted, groups):
            if len(group) > 1 and not written.isdisjoint(slot for slot, _ in group):
                twins: dict[object, int] = {}
                found += [
                    (slot, group[0][0], twins.setdefault((at, kinds[slot]), slot)) for slot, at in group
                ]
        return tuple(sorted(found))

    return overlaps


def overlaps_of(inputs: Sequence[Any], device: torch.device, written: frozenset[int]) -> Overlaps:
    find = overlap_finder(inputs, device, written)
    return find(inputs) if find else ()


def is_aligned(x: torch.Tensor) -> bool:
    return (x.storage_offset() * x.itemsize if x.is_meta else x.data_ptr()) % VECTOR_BYTES == 0


History = list[dict[str, int]]
"""The sizes, strides and numbers of each call that was compiled for, by the code that reads them."""


class Signature:
    """Guards are Python over the lists `inputs`, `shapes` and `strides`, and the symbols of `definitions`."""

    def __init__(
        self,
        inputs: Sequence[Any],
        device: torch.device,
        overlaps: Overlaps,
        history: History,
        literal_shapes: int = 0,
    ) -> None:
        self.guards = Guards()
        self.definitions: dict[str, str] = {}
        self.seen: dict[str, int] = {}
        self.numbers: set[int] = set()  # slots whose values the guards look at
        # No tensors: cycles in the compiler would keep them alive until the garbage collector runs.
        self._scalars = {slot: x for slot, x in enumerate(inputs) if not isinstance(x, torch.Tensor)}
        self._history, self._literal_shapes = history, literal_shapes
        self._symbols: dict[tuple[int | None, ...], Size] = {}

        tensors = {slot: x for slot, x in enumerate(inputs) if in_memory(x, device)}
        # Sizes along which memory is contiguous come first, since they decide how wide vectors can be.
        for slot, x in tensors.items():
            for dim in (dim for dim in range(x.ndim) if x.stride(dim) == 1):
                self._size(f"shapes[{slot}][{dim}]", x.shape[dim], is_pitch=True)
        shared = {slot: (region, twin) for slot, region, twin in overlaps}
        self.arguments: list[Argument | None] = [None] * len(inputs)
        for slot, x in tensors.items():
            region, twin = shared.get(slot, (slot, slot))
            aligned_to = VECTOR_BYTES if is_aligned(x) else x.itemsize
            argument = Argument(x.dtype, self._layout(slot, x), slot, region, aligned_to)
            self.arguments[slot] = argument if twin == slot else self.arguments[twin]

    def tensors_key(self) -> object:
        """Before planning, its repr has all that the planner can learn of the inputs in memory."""
        return self.arguments, self.definitions, self.guards.conditions, self.seen

    def numbers_key(self) -> object:
        """Likewise for `number`."""
        return self._scalars, self._history if len(self._history) >= self._literal_shapes else None

    def _layout(self, slot: int, x: torch.Tensor) -> Layout:
        shape = tuple(self._size(f"shapes[{slot}][{dim}]", size) for dim, size in enumerate(x.shape))
        strides: list[Size] = [0] * x.ndim
        dense: Size = 1
        dense_now = 1
        for dim in sorted(range(x.ndim), key=lambda dim: (x.stride(dim), x.shape[dim] > 1)):
            code, stride = f"strides[{slot}][{dim}]", x.stride(dim)
            if x.shape[dim] == 1:
                strides[dim] = dense if stride else 0  # It means nothing, so nothing guards it.
                continue
            if stride == dense_now:
                strides[dim] = dense
                self.guards.add(f"{code} == {dense}")
            else:
                strides[dim] = self._size(code, stride, is_pitch=True)
            if stride:
                dense, dense_now = strides[dim] * shape[dim], stride * x.shape[dim]
        return Layout(shape, tuple(strides))

    def _size(self, code: str, value: int, is_pitch: bool = False) -> Size:
        """Sizes that have always been equal share a symbol, which has their power of two factored out."""
        self.seen[code] = value
        past = tuple(seen.get(code) for seen in self._history)
        size: Size = value
        if value > 1 and len(past) >= self._literal_shapes and any(old != value for old in past):
            if (*past, value) not in self._symbols:
                factor = math.gcd(8, value)
                if not is_pitch or (factor < 8 and value >= _SHORT_ROW):
                    factor = math.gcd(factor, *(old or 0 for old in past))
                name = f"s{len(self._symbols)}"
                self.definitions[name] = f"{code} // {factor}"
                self._symbols[*past, value] = self.guards.symbol(name, value // factor) * factor
                self.guards.add(f"{code} > 1")
                if is_pitch and factor < 8:
                    # A size that allows wider vectors gets kernels of its own.
                    self.guards.add(f"{code} % {8 if value >= _SHORT_ROW else 2 * factor} != 0")
            size = self._symbols[*past, value]
        self.guards.add(f"{code} == {size}")
        return size

    def number(self, slot: int, is_integer: bool = True) -> Any:
        """The value of a scalar input on which a shape, or a library call, depends.

        Only one that is declared as an integer can be a size: a float may be passed 2, and later 2.5.
        """
        value = self._scalars[slot]
        self.numbers.add(slot)
        if not (is_integer and isinstance(value, Integral)):
            self.guards.add(f"repr(inputs[{slot}]) == {repr(value)!r}")
            return value
        return self._size(f"int(inputs[{slot}])", int(value))
