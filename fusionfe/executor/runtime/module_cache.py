"""Loaded modules by source, and the parallel compilation of those that are missing."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from fusionfe.executor.runtime import disk_cache
from fusionfe.executor.runtime.interface import Kernel
from fusionfe.executor.runtime.progress import progress
from fusionfe.executor.runtime.stats import counts

MAX_MODULES = 1024

Source = TypeVar("Source")
Binary = TypeVar("Binary")
Module = TypeVar("Module")


class ModuleCache(Generic[Binary, Module]):
    """Keeps the most recently used modules. An evicted one lives for as long as a launcher holds it."""

    def __init__(self, build: Callable[[Kernel], Binary], load: Callable[[Kernel, Binary], Module]) -> None:
        self._build = build
        self._load = load
        self._modules: OrderedDict[str, Module] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, kernels: Sequence[Kernel]) -> list[Module]:
        with self._lock:
            found = {k.source: self._modules[k.source] for k in kernels if k.source in self._modules}
        if disk_cache.is_recording():  # It wants all the binaries, and only the disk has those.
            found = {}
        counts.memory_cache_hits += sum(k.source in found for k in kernels)

        missing = list({k.source: k for k in kernels if k.source not in found}.values())
        for kernel, binary in zip(missing, build_all(self._build, missing)):
            found[kernel.source] = self._load(kernel, binary)

        with self._lock:
            for source, module in found.items():
                self._modules[source] = module
                self._modules.move_to_end(source)
            while len(self._modules) > MAX_MODULES:
                self._modules.popitem(last=False)
        return [found[k.source] for k in kernels]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def build_all(build: Callable[[Source], Binary], kernels: list[Source]) -> list[Binary]:
    """In parallel."""
    if len(kernels) <= 1:
        return [build(kernel) for kernel in kernels]
    pool = ThreadPoolExecutor(min(cores(), len(kernels)), "fusionfe-compile")
    try:
        with progress("compiling kernels", len(kernels)) as show:
            futures = [pool.submit(build, kernel) for kernel in kernels]
            while unfinished := wait(futures, timeout=0.2).not_done:
                show(len(kernels) - len(unfinished))
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
