"""Measures the memory that tensors take, on the CPU as on a GPU."""

import itertools

import pytest
import torch

from tests.conftest import BACKENDS

# The reference evaluator stores every intermediate.
with_kernels = pytest.mark.parametrize("backend", [x for x in BACKENDS if x != "reference"], indirect=True)


def peak_bytes(run, device):
    """The most that a warm call holds beyond what was there before it."""
    for _ in range(3):
        run()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as seen:
        run()
    events = [x for x in seen.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))
