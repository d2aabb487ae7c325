"""Finds the executor of a program, and for each call the launcher that fits its inputs."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionfe.executor.launcher import Run
from fusionfe.executor.pipeline import compile_program
from fusionfe.executor.reference import run_reference
from fusionfe.executor.runtime import Runtime, Target, cuda_runtime, emulator_runtime
from fusionfe.executor.signature import (
    History,
    Overlaps,
    Signature,
    in_memory,
    is_aligned,
    overlap_finder,
    written_slots,
)
from fusionfe.records.inputs import check_inputs
from fusionfe.records.layout import with_strides
from fusionfe.records.program import Program

BACKENDS = ("cuda", "emulator", "reference")

_MOST_LAUNCHERS = 1024
_MOST_VARIANTS = 64
_MOST_HISTORY = 16


def runtime_for(backend: str | None, device: torch.device) -> Runtime | None:
    """None stands for the reference evaluator."""
    backend = backend or ("cuda" if device.type == "cuda" else "reference")
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: expected one of {', '.join(map(repr, BACKENDS))}")
    if backend == "reference":
        return None
    if device.type != ("cuda" if backend == "cuda" else "cpu"):
        raise RuntimeError(f"the {backend} backend cannot run tensors on {device}")
    return cuda_runtime(device.index) if backend == "cuda" else emulator_runtime()


def _key_function(program: Program, numbers: set[int]) -> Callable[..., tuple[Any, ...]]:
    """Everything about the inputs, except overlaps, on which the choice of a launcher depends."""
    parts = []
    for slot, record in enumerate(program.inputs):
        x, type = f"x{slot}", record.types[0]
        parts.append(f"type({x})")
        if type.is_tensor:
            parts.append(f"{x}.shape, {x}.stride(), {x}.dtype, {x}.device, {x}.data_ptr() & 15, {x}.is_neg()")
            parts += [f"{x}.is_conj()"] * type.dtype.is_complex
        elif slot in numbers:
            parts.append(f"repr({x})")
    names = "".join(f", x{slot}" for slot in range(len(program.inputs)))
    return eval(f"lambda backend, device{names}: (backend, device, {', '.join(parts)})")


def _raise_index_error(flag: memoryview) -> None:
    flag[0] = 0
    raise IndexError(
        "an index was out of range in a gather, index_select or embedding of this or an earlier fusion. "
        "It was clamped, so the results of that call are wrong"
    )


class Executor:
    """Runs one program. Given a target, it plans for that device in place of the one that it runs on."""

    def __init__(self, program: Program, target: Target | None = None) -> None:
        self.program = program
        self._target = target
        self._written = written_slots(program)
        self._numbers: set[int] = set()
        self._key = _key_function(program, self._numbers)
        self._launchers: dict[tuple[Any, ...], Run] = {}
        self._variants: list[tuple[object, Callable[[Sequence[Any]], Run | None]]] = []
        self._history: History = []
        self._lock = threading.RLock()

    def run(
        self,
        inputs: Sequence[Any],
        backend: str | None = None,
        device: torch.device | None = None,
        consume: bool = False,
    ) -> list[torch.Tensor]:
        """With `consume`, `inputs` is a list that the caller gives up, so that dead tensors are freed early."""
        backend = backend or os.environ.get("FUSIONFE_BACKEND")
        try:
            launcher = self._launchers.get(self._key(backend, device, *inputs))
        except (AttributeError, RuntimeError, TypeError):
            launcher = None  # The inputs are not what the program declares, and the check will say how.
        return (launcher or self._prepare(inputs, backend, device))(inputs, consume)

    def _prepare(self, inputs: Sequence[Any], backend: str | None, wanted: torch.device | None) -> Run:
        device = check_inputs(self.program, inputs, wanted)
        runtime = runtime_for(backend, device)
        if runtime is None:
            return lambda inputs, consume: run_reference(self.program, inputs, device)
        for record, x in zip(self.program.inputs, inputs):
            if in_memory(x, device) and x.numel() and not _has_memory(x):
                reason = f"Expected input {self.program.inputs.index(record)} to have memory, but got a {type(x).__name__} without"
                raise self.program.error(record, reason)
        if any(isinstance(x, torch.Tensor) and (x.is_neg() or x.is_conj()) for x in inputs):
            return lambda inputs, consume: self._run_resolved(inputs, backend, wanted)

        find_overlaps = overlap_finder(inputs, device, self._written)
        overlaps = find_overlaps(inputs)
        runs = {overlaps: self._bind(inputs, runtime, overlaps)}
        flag = runtime.index_flag().numpy().data
        is_synchronous = device.type == "cpu"

        def launcher(inputs: Sequence[Any], consume: bool) -> list[torch.Tensor]:
            if flag[0]:
                _raise_index_error(flag)
            overlaps = find_overlaps(inputs)
            run = runs.get(overlaps) or runs.setdefault(overlaps, self._bind(inputs, runtime, overlaps))
            outputs = run(inputs, consume)
            if is_synchronous and flag[0]:
                _raise_index_error(flag)
            return outputs

        with self._lock:
            if len(self._launchers) >= _MOST_LAUNCHERS:
                del self._launchers[next(iter(self._launchers))]
            self._launchers[self._key(backend, wanted, *inputs)] = launcher
        return launcher

    def _bind(self, inputs: Sequence[Any], runtime: Runtime, overlaps: Overlaps) -> Run:
        """The launcher of a variant whose guards hold, which is compiled if there is none."""
        device = runtime.device
        kind = (
            runtime,
            overlaps,
            [(x.dtype, is_aligned(x)) if in_memory(x, device) else None for x in inputs],
        )
        with self._lock:
            for other, bind in self._variants:
                if other == kind and (run := bind(inputs)):
                    return run
            signature = Signature(inputs, device, overlaps, self._history)
            bind = compile_program(self.program, signature, runtime, self._target or runtime.target)
            self._variants = [*self._variants[1 - _MOST_VARIANTS :], (kind, bind)]
            if signature.seen not in self._history:
                self._history = [*self._history[1 - _MOST_HISTORY :], signature.seen]
            if not signature.numbers <= self._numbers:
                self._numbers |= signature.numbers
                self._key, self._launchers = _key_function(self.program, self._numbers), {}
        run = bind(inputs)
        assert run is not None, "the guards refuse the inputs that they were made for"
        return run

    def _run_resolved(
        self, inputs: Sequence[Any], backend: str | None, device: torch.device | None
    ) -> list[torch.Tensor]:
        """Conjugate and negative views hold other values than their memory does, so kernels get copies."""
        with torch.no_grad():
            plain = [_resolved(x) for x in inputs]
            outputs = self.run(plain, backend, device)
            for slot in self._written:
                if plain[slot] is not inputs[slot]:
                    inputs[slot].copy_(plain[slot])
        return outputs


def _resolved(x: Any) -> Any:
    if not isinstance(x, torch.Tensor) or not (x.is_neg() or x.is_conj()):
        return x
    return with_strides(x, x.stride(), [x])


def _has_memory(x: torch.Tensor) -> bool:
    try:
        return x.data_ptr() != 0 and x.untyped_storage().nbytes() > 0
    except RuntimeError:
        return False


@functools.lru_cache(maxsize=4096)
def executor_for(program: Program) -> Executor:
    """Equal programs share one executor."""
    return Executor(program)
