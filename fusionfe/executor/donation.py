"""Buffer donation: a large result takes over the memory of an operand that dies in its kernel."""

import sys
from collections.abc import Callable, Iterator, Sequence

import torch

from fusionfe import torch_private
from fusionfe.executor.codegen import Launch
from fusionfe.executor.segment.hazards import reads
from fusionfe.executor.segment.merge import memory_of
from fusionfe.ir.expr import walk
from fusionfe.ir.graph import Call, CallerMemory, Graph, Initial, Write
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.nest import HorizontalFusion, Nest
from fusionfe.options import CompilerOptions


def _pairs(nest: Nest, smallest: int) -> Iterator[tuple[Buffer, Buffer]]:
    """Operands and results such that an element is read only by the thread that then writes it."""
    for store in nest.stores if nest.is_elementwise else ():
        result = store.buffer
        if store.mask or isinstance(result, CallerMemory | Initial):
            continue
        if result.nbytes < smallest or len(store.axes) < len(nest.axes):
            continue
        # Pointers are `__restrict__`, so only its dependence on a load keeps the store after that load.
        unordered = set(nest.loads).difference(walk([store.value]))
        unsafe = {memory_of(e.buffer) for e in nest.loads if e in unordered or e.offset != store.offset}
        for operand in nest.reads:
            if operand.dtype == result.dtype and memory_of(operand) not in unsafe:
                yield operand, result


def may_donate(step: Nest | HorizontalFusion | Call, options: CompilerOptions) -> bool:
    return isinstance(step, Nest) and any(_pairs(step, options.smallest_donation))


def donations(
    graph: Graph,
    steps: Sequence[Nest | HorizontalFusion | Call],
    work: Sequence[Sequence[Launch] | Call],
    options: CompilerOptions,
) -> dict[int, tuple[Buffer, Buffer]]:
    """By segment: an operand that it is the last to read, and the result that may replace it."""
    needed = {memory_of(view.buffer) for view in graph.outputs}
    needed |= {effect.slot for effect in graph.effects if isinstance(effect, Write)}
    found = {}
    for number, (step, launches) in reversed(list(enumerate(zip(steps, work, strict=True)))):
        # A repeat's launches have another step's nests, but no step that may donate is a repeat.
        if not isinstance(launches, Call) and may_donate(step, options):
            nests = [geometry.nest for launch in launches for geometry in launch.geometries]
            pairs = _pairs(nests[0], options.smallest_donation) if len(nests) == 1 else ()
            if pair := next((pair for pair in pairs if memory_of(pair[0]) not in needed), None):
                found[number] = pair
        needed.update(memory_of(buffer) for buffer in reads(step))
    return found


def take_over(
    box: list[torch.Tensor],
    empty: Callable[..., torch.Tensor],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The operand in `box` and the result, which has the same memory if nobody else can reach that."""
    x = box.pop()
    storage, unshared = x.untyped_storage(), object()
    operand, result = (torch.empty(0, dtype=x.dtype, device=x.device) for _ in range(2))
    start, view = x.storage_offset(), (x.shape, x.stride())
    del x
    no_tensor = torch_private.storage_users(storage) == 1
    is_free = no_tensor and sys.getrefcount(storage) == sys.getrefcount(unshared)
    operand.set_(storage, start, *view)
    nbytes = Layout(shape, strides).span * operand.itemsize
    # Memory that cannot be resized belongs to another library.
    if is_free and storage.resizable() and not start and storage.nbytes() == nbytes:
        return operand, result.set_(storage, 0, shape, strides)
    return operand, empty(shape, strides, operand.dtype)
