"""The compile caches of a run: empty at its start, and filled by worker processes if that is asked for.

The workers share the GPU, so what they decide by timing is noise, and only compiled code may outlive them.
Inductor keeps such decisions in three places:
- `.best_config` files, which `implementations.INDUCTOR_OPTIONS` turns off;
- `.kernel_perf` files, and the split sizes inside cached graphs. Only the tuned variant makes these,
  so the workers run it in a cache folder that the timing process never opens.
That leaves Triton's cache, which maps source and configuration to a binary, and the default variant's graphs.
"""

import faulthandler
import functools
import multiprocessing
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from . import implementations, timing
from .workloads import Workload

# A compilation or call that takes longer than this hangs, and its process is ended.
PATIENCE_SECONDS = 120


def environment(folder: Path, prefilled: bool) -> dict[str, str]:
    """The variables that put every compiler's cache under `folder`."""
    variables = {
        "FUSIONFE_CACHE_DIR": str(folder / "fusionfe"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "CUDA_CACHE_PATH": str(folder / "cuda"),
    }
    # With little left to compile, starting Inductor's own process pool costs more than it saves.
    return variables | ({"TORCHINDUCTOR_COMPILE_THREADS": "1"} if prefilled else {})


def prefill(plan: Mapping[Workload, Sequence[str]], folder: Path, jobs: int, device: str) -> None:
    """Runs the plan's Inductor variants once each, in `jobs` processes that have ended on return."""
    # The tuned variant takes longest, so it goes first.
    tasks = [(name, w) for name in ("tuned", "inductor") for w, names in plan.items() if name in names]
    if not tasks:
        return
    began = time.perf_counter()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(jobs, len(tasks)), spawn, _start_worker, (folder,)) as pool:
        futures = [pool.submit(_compile, name, workload, folder, device) for name, workload in tasks]
    # A failure costs only time: the timing process compiles that case itself, and reports what goes wrong.
    failures = [error for future in futures if (error := future.exception())]
    summary = f"compiled {len(tasks) - len(failures)} of {len(tasks)} in {time.perf_counter() - began:.0f} s"
    print(summary + (f"; first failure: {failures[0]!r:.300}" if failures else ""), flush=True)


def _start_worker(folder: Path) -> None:
    os.environ.update(environment(folder, prefilled=True))
    torch.set_num_threads(1)
    from torch._inductor.runtime.benchmarking import benchmarker

    # The workers take turns on one GPU, and rough timings are enough to visit the likely configurations.
    benchmarker.benchmark_gpu = functools.partial(  # type: ignore[method-assign]
        benchmarker.benchmark_gpu, estimation_iters=2, memory_warmup_iters=0, benchmark_iters=3
    )


def _compile(name: str, workload: Workload, folder: Path, device: str) -> None:
    from torch._inductor.utils import clear_caches

    # A kernel that an earlier case left in memory is tuned already, and must not be saved with this graph.
    clear_caches()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / ("discarded" if name == "tuned" else "inductor"))
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
    try:
        implementations.prepare(name, workload, workload.inputs(device))()
        timing.synchronize()
    except Exception as error:
        # Compilers' exceptions hold frames, which cannot be sent to another process.
        raise RuntimeError(f"{name} on {workload.name}: {error}") from None
    finally:
        faulthandler.cancel_dump_traceback_later()
        torch.cuda.empty_cache()
