"""Checks and times workloads, and keeps the results in a JSON file.

One process measures everything. A kernel fault, a hang or a crash in a peer's native code ends that
process, though. So each cell is saved as dead before it runs, and a new process takes up the cells after it.

The file holds `device`, `torch`, `bandwidth` (bytes a second), `repeats` and `cases`. A case has its
workload's `name`, `family`, `size`, `target` and `max_launches`, its `floor_us`, and `cells` by
implementation. A cell has `first_call_s`, `warm` (whether caches were filled before that call) and `us`,
or an `error`. fusionfe's cell also has `launches` and `library_calls`.
"""

import faulthandler
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import caches, implementations, timing
from .checking import Checker, WrongResult
from .implementations import OURS
from .workloads import Workload

Json = dict[str, Any]

_DIED = "died: the process crashed or hung here"
_PROCESSES = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Run:
    # The implementations to measure on each workload.
    plan: Mapping[Workload, Sequence[str]]
    path: Path
    repeats: int = timing.REPEATS
    jobs: int = 0
    # No case starts after this `time.time()`.
    deadline: float = float("inf")
    device: str = "cuda"


def measure(run: Run) -> Json:
    """Carries out the run in child processes. This one never opens the GPU."""
    run.path.parent.mkdir(parents=True, exist_ok=True)
    results: Json = {"torch": torch.__version__, "repeats": run.repeats, "cases": []}
    _save(results, run.path)
    with tempfile.TemporaryDirectory(prefix="fusionfe-benchmarks-", ignore_cleanup_errors=True) as folder:
        if run.jobs:
            caches.prefill(run.plan, Path(folder), run.jobs, run.device)
        while True:
            process = _PROCESSES.Process(target=_measure_the_rest, args=(run, Path(folder)))
            process.start()
            process.join()
            before, results = results, json.loads(run.path.read_text())
            if process.exitcode == 0:
                return results
            if results == before:
                raise RuntimeError(f"the measuring process failed with status {process.exitcode}")


def _save(results: Json, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results))
    partial.replace(path)


def _measure_the_rest(run: Run, cache_folder: Path) -> None:
    os.environ.update(caches.environment(cache_folder, prefilled=run.jobs > 0))
    results = json.loads(run.path.read_text())
    save = functools.partial(_save, results, run.path)
    if "bandwidth" not in results:
        results["bandwidth"] = timing.copy_bandwidth()
        results["device"] = torch.cuda.get_device_name() if run.device == "cuda" else run.device
    cases = {case["name"]: case for case in results["cases"]}
    for workload, names in run.plan.items():
        if time.time() > run.deadline:
            break
        case = cases.get(workload.name)
        if case is None:
            case = {
                key: getattr(workload, key) for key in ("name", "family", "size", "target", "max_launches")
            }
            case["cells"] = {}
            results["cases"].append(case)
        if names := [name for name in names if name not in case["cells"]]:
            _measure_case(run, workload, names, case, results["bandwidth"], save)
            times = (f"{name} {case['cells'][name].get('us', float('nan')):.1f}" for name in names)
            print(workload.name, *times, flush=True)
    save()


def _measure_case(
    run: Run, workload: Workload, names: Sequence[str], case: Json, bandwidth: float, save: Callable[[], None]
) -> None:
    checker = None
    for name in names:
        cell: Json = {}
        case["cells"][name] = {"error": _DIED}
        save()
        faulthandler.dump_traceback_later(caches.PATIENCE_SECONDS, exit=True, file=sys.__stderr__ or 2)
        try:
            if checker is None:
                inputs = workload.inputs(run.device)
                case["floor_us"] = timing.floor_us(workload.floor_bytes(inputs), bandwidth)
                checker = Checker(workload, inputs)
            _measure_cell(run, name, checker, cell)
        except WrongResult as error:
            cell["error"] = f"wrong: {error}"
        except Exception as error:
            cell["error"] = f"failed: {type(error).__name__}: {str(error)[:2000]}"
            cell["traceback"] = traceback.format_exc()[-6000:]
        case["cells"][name] = cell
        save()
        # After a kernel fault this raises, as every later CUDA call would, and a new process takes over.
        timing.synchronize()
        faulthandler.cancel_dump_traceback_later()


def _measure_cell(run: Run, name: str, checker: Checker, cell: Json) -> None:
    workload, inputs = checker.workload, checker.inputs
    implementations.load(name)
    timing.synchronize()
    began = time.perf_counter()
    call = implementations.prepare(name, workload, inputs)
    call()
    timing.synchronize()
    cell["first_call_s"] = time.perf_counter() - began
    cell["warm"] = run.jobs > 0 and name in implementations.INDUCTOR_OPTIONS
    # A peer may answer in the layout that suits it best.
    checker.check(call, layout=name == OURS)
    cell["us"] = timing.device_us(call, run.repeats)
    if name == OURS:
        report = workload.record(inputs).explain(inputs)
        cell["launches"], cell["library_calls"] = len(report.kernels), len(report.library_calls)
