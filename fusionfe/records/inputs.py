"""Checks the arguments of `execute` against the inputs that a program declares."""

import copy
import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from fusionfe import torch_private
from fusionfe.records.arguments import plain_number
from fusionfe.records.dtypes import Category, category
from fusionfe.records.layout import memory_order
from fusionfe.records.program import Program, Record, Ref, Type, refs_in

_READY = (torch.Tensor, numbers.Complex)  # Executors take these as they are.
_CATEGORIES = (bool, numbers.Integral, numbers.Real, numbers.Complex)


def flatten_inputs(inputs: Iterable[Any]) -> Sequence[Any]:
    """The arguments of `execute`, with each vector replaced by its entries."""
    if type(inputs) is not list and type(inputs) is not tuple:
        if isinstance(inputs, torch.Tensor):
            raise TypeError("incompatible function arguments: execute takes a list of inputs, got a tensor")
        inputs = list(inputs)
    if all(map(_is_ready, map(type, inputs))):
        return inputs
    flat = [x for arg in inputs for x in (arg if is_vector(arg) else (arg,))]
    return [x if isinstance(x, _READY) else plain_number(x) for x in flat]


@functools.lru_cache(maxsize=256)
def _is_ready(cls: type) -> bool:
    return issubclass(cls, _READY)


def is_vector(x: Any) -> bool:
    if isinstance(x, numpy.ndarray):
        return x.ndim == 1 and x.dtype.kind in "iu"
    return isinstance(x, Sequence) and not isinstance(x, (str, bytes, Outline))


def copies_of(inputs: Sequence[Any]) -> list[Any]:
    """Inputs that can be written to. They keep their strides, and which of them share memory."""
    return copy.deepcopy([x.detach() if isinstance(x, torch.Tensor) else x for x in inputs])


class Outline(NamedTuple):
    """What planning needs of a tensor. It keeps no memory alive."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int  # in elements, from an aligned address


def outlines(inputs: Sequence[Any]) -> list[Any]:
    """The inputs, with an `Outline` for each tensor."""
    return [
        Outline(x.shape, x.stride(), x.dtype, x.device, int(x.storage_offset()) % 16)
        if isinstance(x, torch.Tensor)
        else x
        for x in inputs
    ]


class NeedsDispatcher(RuntimeError):
    """An executor has met an input that `needs_dispatcher`. Raising this spares all other calls the test."""

    def __init__(self, inputs: Sequence[Any] = ()) -> None:
        super().__init__("Expected the inputs to have memory, but got a fake, meta or wrapper tensor")
        self.inputs = inputs


def needs_dispatcher(x: Any) -> bool:
    """Whether only a torch op can take it: a fake or meta tensor, or a wrapper such as DTensor."""
    return isinstance(x, torch.Tensor) and (
        x.is_meta or torch_private.has_python_dispatch(x) or torch_private.is_transform_wrapper(x)
    )


def check_inputs(
    program: Program, inputs: Sequence[Any], device: torch.device | None = None, *, layouts: bool = True
) -> torch.device:
    """Refuses inputs that break their declarations, and returns the device on which the program runs.

    Without `layouts`, strides are not looked at.
    """
    if len(inputs) != len(program.inputs):
        raise RuntimeError(f"Expected {len(program.inputs)} inputs, but got {len(inputs)}")
    for position, (record, x) in enumerate(zip(program.inputs, inputs)):
        type = record.types[0]
        problem = _tensor_problem(record, x, layouts) if type.is_tensor else _scalar_problem(type, x)
        if problem:
            raise program.error(record, f"Expected input {position} {problem}")

    device = run_device(inputs, device)
    on_host = set()
    for position, (record, x) in enumerate(zip(program.inputs, inputs)):
        if not isinstance(x, torch.Tensor) or x.device == device:
            continue
        if not (x.is_cpu and record.args[3]):
            hint = "; a 0-d CPU tensor must be declared with is_cpu=True" if x.is_cpu and not x.ndim else ""
            reason = f"Expected input {position} to be on {device}, but it is on {x.device}{hint}"
            raise program.error(record, reason)
        on_host.add(record.results[0])
    if on_host:
        _check_host_values(program, host_values(program, on_host), device)
    return device


def _scalar_problem(type: Type, x: Any) -> str | None:
    found = next((Category(i) for i, kind in enumerate(_CATEGORIES) if isinstance(x, kind)), None)
    if found is None:
        return f"to be a scalar but got {_describe(x)}"
    if found > category(type.dtype):
        return f"to be a scalar of {type.data_type}: {x!r} is not compatible with the expected data type"
    least = 0 if type.dtype is torch.uint64 else -(2**63)
    end = least + 2**64 if category(type.dtype) is Category.INTEGER else 2**64
    if found is Category.INTEGER and not least <= int(x) < end:
        return f"to fit in 64 bits, but got {x}"
    return None


def _describe(x: Any) -> str:
    if isinstance(x, torch.Tensor):
        return f"a tensor of {x.dtype} and rank {x.ndim}"
    return f"scalar {x!r}" if isinstance(x, numbers.Number) else f"a {type(x).__name__}"


def _tensor_problem(record: Record, x: Any, layouts: bool) -> str | None:
    type = record.types[0]
    sizes, contiguity, _, is_cpu, stride_order = record.args
    if not isinstance(x, torch.Tensor):
        return f"to be an at::Tensor but got {_describe(x)}"
    if x.is_nested or x.layout is not torch.strided:
        return f"to be a strided tensor, but got a {'nested' if x.is_nested else x.layout} tensor"
    if x.dtype is not type.dtype and not (type.is_index and x.dtype is torch.int32):
        return f"to be bound to a tensor of dtype {type.dtype}, but got a tensor of dtype {x.dtype}"
    if x.ndim != type.rank:
        return f"to be bound to a tensor of rank {type.rank}, but got a tensor of rank {x.ndim}"
    if is_cpu and x.is_cuda:
        return f"to be a CPU tensor, but it is on {x.device}"
    for dim, (size, found) in enumerate(zip(sizes, x.shape)):
        if size not in (-1, found):
            return (
                f"to have sizes {list(sizes)}, but got {list(x.shape)}: "
                f"Tried to bind to a constant value {size} as {found} in dim {dim}"
            )
    if not layouts or not x.numel():
        return None

    dense: int | None = 1  # The stride that the next contiguous dim must have, if that is known.
    for dim, is_contiguous in zip(reversed(memory_order(stride_order)), reversed(contiguity)):
        size, stride = x.shape[dim], x.stride(dim)
        expected = 0 if is_contiguous is None else dense if is_contiguous else None
        if size > 1 and expected not in (None, stride):
            return (
                f"to have stride {expected} in dim {dim}, but got sizes {list(x.shape)} and strides "
                f"{list(x.stride())}: stride mismatch with contiguity info {list(contiguity)}"
            )
        if is_contiguous is not None and size > 1:
            dense = stride * size
        elif is_contiguous is False:
            dense = None  # The stride of a dim of size 1 means nothing.
    return None


def run_device(inputs: Sequence[Any], device: torch.device | None) -> torch.device:
    devices = [x.device for x in inputs if isinstance(x, torch.Tensor)]
    found = next((d for d in devices if d.type != "cpu"), devices[0] if devices else None)
    if device is None:
        device = found or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and device.index is None:
        return found if found and found.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
    if device.type not in ("cuda", "cpu", "meta"):
        raise RuntimeError(f"Expected the inputs to be CUDA or CPU tensors, but got {device}")
    return device if device.type == "cuda" else torch.device(device.type)


def host_values(program: Program, cpu_inputs: Iterable[Ref]) -> set[Ref]:
    """These inputs, and the results of ops that take no other tensor."""
    on_host = set(cpu_inputs)
    for record in program.records:
        tensors = [ref for ref in refs_in(record.args) if program.type_of(ref).is_tensor]
        if tensors and on_host.issuperset(tensors):
            on_host.update(record.results)
    return on_host


def input_behind(program: Program, value: Ref) -> int | None:
    """The position of the input that the value is, or is a `set` of."""
    while program.producer(value).op == "set" and isinstance(program.producer(value).args[0], Ref):
        value = program.producer(value).args[0]
    return program.input_positions.get(value)


def _check_host_values(program: Program, on_host: set[Ref], device: torch.device) -> None:
    """Beside tensors on a GPU, 0-d CPU tensors can only be read, like scalars, or be returned as they are."""
    for record in program.records:
        if record.op in ("add_output", "copy_to"):
            first, second = record.args
            if second is None and input_behind(program, first) is not None:
                continue
            if (first if record.op == "copy_to" else second or first) in on_host:
                reason = f"a value computed from CPU tensors alone cannot be returned or written on {device}"
                raise program.error(record, reason)
