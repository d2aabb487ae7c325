"""What `aot_compile` gets from the backend, so that `save_compiled_function` can write it to a file."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionfe.backend.keys import card
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import disk_cache
from fusionfe.executor.signature import written_slots
from fusionfe.fx import pickling
from fusionfe.fx.host import Fused
from fusionfe.fx.program import Lowered
from fusionfe.fx.subgraphs import fused_calls
from fusionfe.records.inputs import Outline
from fusionfe.torch_private import compiling


class Saveable(compiling.serializable_callable()):  # type: ignore[misc]
    """Saved files name this class, which must stay here if they are to say that they are out of date."""

    def __init__(self, function: Callable[..., Any], contents: Callable[[], bytes]) -> None:
        self._function, self._contents = function, contents

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Saveable") -> bytes:
        return fn._contents()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Saveable":
        version, rest = pickle.loads(data)
        if version != disk_cache.code_version():
            raise RuntimeError(
                "this function was saved with another version of fusionfe, torch or Python; compile it again"
            )
        cards, entries, graph = pickle.loads(rest)
        for index, wanted in cards.items():
            if card(index) != wanted:
                raise RuntimeError(
                    f"this function was compiled for {wanted} as cuda:{index}, where this machine has "
                    f"{card(index)}; compile it again"
                )
        for name, entry in entries.items():
            disk_cache.put(name, entry)
        return cls(pickling.loads(graph).start(), lambda: data)


def contents(graph: Callable[[], Any], halves: Sequence[Lowered], cards: dict[int, str]) -> bytes:
    """`graph()` gives what has to be stored, whose method `start` makes the function."""
    try:
        version, pickled = disk_cache.code_version(), pickling.dumps(graph())
        if version is None:
            raise RuntimeError("fusionfe's source has changed since it was imported")
    except (AttributeError, RuntimeError, TypeError, pickle.PicklingError) as error:
        raise RuntimeError(f"fusionfe cannot save this function: {error}") from error
    with disk_cache.recording() as entries:
        for call in dict.fromkeys(call for half in halves for call in fused_calls(half.host)):
            _compile_kernels(call)
    return pickle.dumps((version, pickle.dumps((cards, entries, pickled))))


def _compile_kernels(call: Fused) -> None:
    """For the traced sizes. Nothing runs, so the inputs that are only read can all lie on one buffer."""
    if call.examples is None:
        return
    written = written_slots(call.executor.program)
    tensors = {slot: x for slot, x in enumerate(call.examples) if isinstance(x, Outline)}
    memory = functools.partial(torch.empty, dtype=torch.uint8, device=call.device)
    shared = memory(max((_bytes(x) for slot, x in tensors.items() if slot not in written), default=0))
    inputs = list(call.examples)
    for slot, x in tensors.items():
        buffer = memory(_bytes(x)) if slot in written else shared
        inputs[slot] = buffer.view(x.dtype).as_strided(x.shape, x.strides, x.offset)
    # An executor that has run would not look at the disk again.
    Executor(call.executor.program, call.executor.options).prepare(inputs, None, call.device)


def _bytes(x: Outline) -> int:
    last = x.offset + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, x.strides))
    return -(-(last + 1) * x.dtype.itemsize // 16) * 16
