"""Checks and times workloads in worker processes, and keeps the results in a JSON file as they come.

The workers compile and check side by side. While one of them times a call, the others are paused. A kernel
fault, a hang or a crash ends one worker and costs one cell: a new worker takes up the cells after it.

The file holds `device`, `torch`, `bandwidth` (bytes a second), `repeats`, `jobs` and `cases`. A case has its
workload's `FACTS`, its `floor_us`, and `cells` by implementation. A cell has `first_call_s` and `us`, or an
`error`. fusionfe's cell also has `launches` and `library_calls`.
"""

import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from . import caches, timing
from .worker import Json, Worker
from .workloads import Workload

__all__ = ["FACTS", "Json", "Run", "measure"]

FACTS = ("name", "family", "size", "set", "target", "target_us", "max_launches")
_DIED = "died: the process crashed or hung here"
_OUT_OF_MEMORY = ("out of memory", "OUT_OF_MEMORY", "ALLOC_FAILED")
_PROCESSES: Any = multiprocessing.get_context("spawn")

# What one worker measures in a row. None stands for the machine's bandwidth.
Batch = deque[Workload | None]


@dataclass(frozen=True)
class Run:
    # The implementations to measure on each workload.
    plan: Mapping[Workload, Sequence[str]]
    path: Path
    repeats: int = timing.REPEATS
    jobs: int = 1
    # No case starts after this `time.time()`.
    deadline: float = float("inf")
    device: str = "cuda"


def measure(run: Run) -> Json:
    """Carries out the run in child processes. This one never opens the GPU."""
    run.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fusionfe-benchmarks-", ignore_cleanup_errors=True) as folder:
        pool = _Pool(run, Path(folder))
        try:
            pool.work()
        finally:
            pool.close()
    return pool.save()


def _batches(plan: Mapping[Workload, Sequence[str]]) -> deque[Batch]:
    """The slowest to compile come first, so that no worker is left with them at the end.

    A family of the second set stays in one worker: from its fourth shape on, a definition's kernels take
    their sizes as arguments, and which rows that concerns must not depend on the number of jobs.
    """
    batches: dict[object, list[Workload]] = {}
    for workload in plan:
        batches.setdefault(workload.family if workload.set == "second" else workload, []).append(workload)
    ordered = sorted(batches.values(), key=lambda batch: (-len(batch), "tuned" not in plan[batch[0]]))
    return deque([deque([None]), *map(deque, ordered)])


@dataclass(eq=False)
class _Job:
    process: Any
    connection: Connection
    # Its first entry is in hand, and `names` are that case's cells still to come.
    batch: Batch = field(default_factory=deque)
    names: list[str] = field(default_factory=list)
    # By `_Pool.clock`.
    last_heard: float = 0.0


class _Pool:
    def __init__(self, run: Run, cache_folder: Path) -> None:
        self.run = run
        self.environment = caches.environment(cache_folder)
        if run.jobs > 1:  # The cores are taken, and a pause would not reach Inductor's own processes.
            self.environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        self.paused = _PROCESSES.Value("d", 0.0, lock=False)
        self.machine: Json = {}
        self.cells: dict[Workload, Json] = {workload: {} for workload in run.plan}
        self.floor_bytes: dict[Workload, int] = {}
        self.queue = _batches(run.plan)
        # Cases that ran out of memory beside others get another try at the end, one at a time.
        self.crowded: list[Workload] = []
        self.width = run.jobs
        self.jobs: list[_Job] = []

    def clock(self) -> float:
        return time.perf_counter() - self.paused.value

    def work(self) -> None:
        self.save()
        while busy := self._hand_out():
            ready = wait([job.connection for job in busy], timeout=1)
            for job in busy:
                if job.connection in ready:
                    self._hear(job)
                elif self.clock() - job.last_heard > caches.PATIENCE_SECONDS:
                    self._bury(job)

    def close(self) -> None:
        for job in self.jobs:
            job.process.kill()
        for job in self.jobs:
            job.process.join()

    def save(self) -> Json:
        results = {"torch": torch.__version__, "repeats": self.run.repeats, "jobs": self.run.jobs}
        results |= self.machine | {"cases": [self._case(w) for w, cells in self.cells.items() if cells]}
        partial = self.run.path.with_suffix(".partial")
        partial.write_text(json.dumps(results))
        partial.replace(self.run.path)
        return results

    def _case(self, workload: Workload) -> Json:
        case = {key: getattr(workload, key) for key in FACTS} | {"cells": self.cells[workload]}
        if self.machine and (moved := self.floor_bytes.get(workload)):
            case["floor_us"] = timing.floor_us(moved, self.machine["bandwidth"], workload.flops)
        return case

    def _hand_out(self) -> list[_Job]:
        """Gives out batches, and returns the jobs that have one."""
        while True:
            busy = [job for job in self.jobs if job.batch]
            if self.crowded and not busy and not self.queue:
                self.queue.append(deque(self.crowded))
                self.crowded, self.width = [], 1
            if not self.queue or len(busy) >= self.width:
                return busy
            batch = self.queue.popleft()
            if self._skip_to_work(batch):
                job = next((job for job in self.jobs if not job.batch), None) or self._start()
                job.batch = batch
                self._request(job)

    def _start(self) -> _Job:
        ours, theirs = _PROCESSES.Pipe()
        worker = Worker(theirs, self.paused, self.environment, self.run.device, self.run.repeats)
        self.jobs.append(_Job(_PROCESSES.Process(target=worker.serve), ours))
        self.jobs[-1].process.start()
        theirs.close()
        return self.jobs[-1]

    def _missing(self, workload: Workload) -> list[str]:
        return [name for name in self.run.plan[workload] if name not in self.cells[workload]]

    def _skip_to_work(self, batch: Batch) -> bool:
        """Drops the cases at the front that are complete or too late. Returns whether any is left."""
        while batch and batch[0] and (time.time() > self.run.deadline or not self._missing(batch[0])):
            batch.popleft()
        return bool(batch)

    def _request(self, job: _Job) -> None:
        workload = job.batch[0]
        job.names, job.last_heard = self._missing(workload) if workload else [], self.clock()
        try:
            job.connection.send(workload and (workload, job.names))
        except OSError:
            self._bury(job)

    def _hear(self, job: _Job) -> None:
        workload: Any = job.batch[0]
        try:
            kind, *content = job.connection.recv()
            if kind == "pause":
                self._leave_alone(job)
        except (EOFError, OSError):
            self._bury(job)
            return
        job.last_heard = self.clock()
        if kind == "machine":
            self.machine = content[0]
        elif kind == "floor":
            self.floor_bytes[workload] = content[0]
        elif kind == "cell":
            name, cell, is_usable = content
            job.names.remove(name)
            self._keep(workload, name, cell)
            if not is_usable:
                job.names.clear()
                self._bury(job)
        elif kind == "done":
            job.batch.popleft()
            if self._skip_to_work(job.batch):
                self._request(job)

    def _leave_alone(self, job: _Job) -> None:
        """Pauses the other workers until this one has timed its call, or has died."""
        others = [other.process.pid for other in self.jobs if other is not job and other.process.is_alive()]
        began = time.perf_counter()
        try:
            for pid in others:
                os.kill(pid, signal.SIGSTOP)
            job.connection.send("go")
            if not job.connection.poll(caches.PATIENCE_SECONDS):
                raise TimeoutError
            job.connection.recv()
        finally:
            self.paused.value += time.perf_counter() - began
            for pid in others:
                os.kill(pid, signal.SIGCONT)

    def _keep(self, workload: Workload, name: str, cell: Json) -> None:
        if self.width > 1 and any(words in cell.get("error", "") for words in _OUT_OF_MEMORY):
            self.crowded.append(workload)
            return
        cells = self.cells[workload]
        cells[name] = cell
        self.save()
        if not self._missing(workload):
            print(workload.name, *(_brief(name, cells[name]) for name in self.run.plan[workload]), flush=True)

    def _bury(self, job: _Job) -> None:
        """Ends a worker, blames the cell that it had in hand, and puts the rest of its batch back."""
        job.process.kill()
        job.process.join()
        self.jobs.remove(job)
        workload = job.batch[0]
        if workload is None:
            raise RuntimeError(f"the measuring process failed with status {job.process.exitcode}")
        if job.names:
            self._keep(workload, job.names[0], {"error": _DIED})
        if workload in self.crowded:
            job.batch.popleft()
        self.queue.appendleft(job.batch)


def _brief(name: str, cell: Json) -> str:
    if "us" in cell:
        return f"{name} {cell['us']:.1f}"
    time_taken = f" {cell['wrong_us']:.1f}" if "wrong_us" in cell else ""
    return f"{name}{time_taken} [{' '.join(cell['error'].split()):.100}]"
