"""Counts of the work done by this process."""

from dataclasses import dataclass, replace


@dataclass(slots=True)
class Stats:
    compilations: int = 0
    """Kernels built by NVRTC or by the emulator's compiler."""
    launches: int = 0
    library_calls: int = 0
    memory_cache_hits: int = 0
    """Kernels asked for again while still loaded."""
    disk_cache_hits: int = 0
    """Kernels found on disk."""
    executable_cache_hits: int = 0
    """Definitions whose plan for some inputs was found on disk."""
    graph_cache_hits: int = 0
    """Graphs of `torch.compile` whose trace was found on disk."""
    tuned_kernels: int = 0
    """Kernels whose schedules were searched. The launches of a search are not counted."""


counts = Stats()
"""The live counts. `counts.launches += 1` needs no lock: CPython never switches threads inside it."""


def stats() -> Stats:
    """A snapshot of the counts since the process began."""
    return replace(counts)
