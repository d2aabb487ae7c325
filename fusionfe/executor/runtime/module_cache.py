"""Loaded modules by source, and the parallel compilation of those that are missing."""

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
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

    def get(self, kernels: Iterable[Kernel]) -> list[tuple[Kernel, Module]]:
        """Each with its module. The first are compiled while `kernels` still makes the others."""
        asked: list[Kernel] = []
        found: dict[str, Module] = {}
        missing: dict[str, Kernel] = {}

        def to_build() -> Iterator[Kernel]:
            for kernel in kernels:
                asked.append(kernel)
                # A recording wants all the binaries, and only the disk has those.
                module = None if disk_cache.is_recording() else self._modules.get(kernel.source)
                if module is not None:
                    found[kernel.source] = module
                    counts.memory_cache_hits += 1
                elif kernel.source not in missing:
                    missing[kernel.source] = kernel
                    yield kernel

        for binary, kernel in zip(build_all(self._build, to_build()), missing.values()):
            found[kernel.source] = self._load(kernel, binary)

        with self._lock:
            for source, module in found.items():
                self._modules[source] = module
                self._modules.move_to_end(source)
            while len(self._modules) > MAX_MODULES:
                self._modules.popitem(last=False)
        return [(kernel, found[kernel.source]) for kernel in asked]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def build_all(build: Callable[[Source], Binary], kernels: Iterable[Source]) -> list[Binary]:
    """In parallel, and each as soon as it comes."""
    kernels = iter(kernels)
    if len(first := list(itertools.islice(kernels, 2))) < 2:
        return [build(kernel) for kernel in first]
    pool = ThreadPoolExecutor(cores(), "fusionfe-compile")
    try:
        futures = [pool.submit(build, kernel) for kernel in itertools.chain(first, kernels)]
        with progress("compiling kernels", len(futures)) as show:
            while unfinished := wait(futures, timeout=0.2).not_done:
                show(len(futures) - len(unfinished))
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
