"""A process that checks and times what `measure` sends it, and answers with a message for each step."""

import contextlib
import gc
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

import fusionfe
import fusionfe.prims

from . import implementations, timing
from .checking import Call, Checker, WrongResult
from .implementations import AUTOTUNED, OURS, VARIANTS
from .workloads import Workload

Json = dict[str, Any]


@dataclass(frozen=True)
class Worker:
    connection: Connection
    # Shared memory that holds for how many seconds the run has had its processes paused.
    paused: Any
    environment: Mapping[str, str]
    device: str
    repeats: int

    def serve(self) -> None:
        """A request is a workload with implementations, or None for the bandwidth of a copy."""
        os.environ.update(self.environment)
        torch.set_num_threads(1)
        if self.device == "cuda":
            timing.device_us(lambda: None, 1)  # The timer loads its kernels while nobody waits for it.
        with contextlib.suppress(EOFError):
            while True:
                if request := self.connection.recv():
                    self._measure_case(*request)
                else:
                    self._measure_machine()
                _release_memory()
                self.connection.send(("done",))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """The other workers are paused inside."""
        self.connection.send(("pause",))
        self.connection.recv()
        try:
            yield
        finally:
            self.connection.send(("resume",))

    def _measure_machine(self) -> None:
        with self._alone():
            bandwidth = _settled(timing.copy_bandwidth)
        name = torch.cuda.get_device_name() if self.device == "cuda" else self.device
        self.connection.send(("machine", {"bandwidth": bandwidth, "device": name}))

    def _measure_case(self, workload: Workload, names: Sequence[str]) -> None:
        checker = None
        for name in names:
            cell: Json = {}
            try:
                if checker is None:
                    inputs = workload.inputs(self.device)
                    self.connection.send(("floor", workload.floor_bytes(inputs)))
                    checker = Checker(workload, inputs)
                    torch.cuda.empty_cache()
                self._measure_cell(name, checker, cell)
            except Exception as error:
                cell["error"] = f"failed: {type(error).__name__}: {str(error)[:2000]}"
                cell["traceback"] = traceback.format_exc()[-6000:]
            # After a kernel fault every later CUDA call would fail too, so a new process takes over.
            is_usable = _is_usable()
            self.connection.send(("cell", name, cell, is_usable))
            if not is_usable:
                os._exit(1)
            torch.cuda.empty_cache()

    def _measure_cell(self, name: str, checker: Checker, cell: Json) -> None:
        workload = checker.workload
        implementations.load(name)
        timing.synchronize()
        # Autotuning times kernels in its first call.
        with self._alone() if name == AUTOTUNED else contextlib.nullcontext():
            began = time.perf_counter() - self.paused.value
            with fusionfe.prims.reports() as graphs:
                call = implementations.prepare(name, workload, checker.inputs)
                call()
            timing.synchronize()
            cell["first_call_s"] = time.perf_counter() - self.paused.value - began
        is_ours = name == OURS or name in VARIANTS
        if is_ours:
            cell["launches"], cell["library_calls"] = _launches(call)
            cell["library_calls"] += sum(len(graph.left_to_aten) for graph in graphs)
        try:
            # A peer may answer in the layout that suits it best.
            checker.check(call, layout=is_ours)
        except WrongResult as error:
            cell["error"] = f"wrong: {error}"
        with self._alone():
            us = _settled(lambda: timing.device_us(call, self.repeats))
        # The time of a wrong result enters no table, but whoever mends it wants to know.
        cell["wrong_us" if "error" in cell else "us"] = us


def _settled(measure: Callable[[], float]) -> float:
    """A paused process's queued kernels still run, so this measures until two figures in a row agree."""
    latest = measure()
    for _ in range(5):
        previous, latest = latest, measure()
        if abs(latest - previous) <= 0.02 * latest:
            break
    return latest


def _launches(call: Call) -> tuple[int, int]:
    before = fusionfe.stats()
    call()
    after = fusionfe.stats()
    return after.launches - before.launches, after.library_calls - before.library_calls


def _is_usable() -> bool:
    try:
        timing.synchronize()
    except Exception:
        return False
    return True


def _release_memory() -> None:
    """The workers share the GPU's memory. Tensors that cycles still hold are worth a collection."""
    if torch.cuda.is_initialized() and torch.cuda.memory_allocated() > 1 << 29:
        gc.collect()
    torch.cuda.empty_cache()
