"""Time before the first result: importing, planning deep programs, and first calls."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import fusionfe

from . import implementations, timing
from .workloads import Workload
from .workloads.base import EPS, Handle

_IMPORT = """
import time, torch
began = time.perf_counter()
import fusionfe
print(time.perf_counter() - began, torch.cuda.is_initialized())
"""


def import_seconds() -> float:
    """What fusionfe adds to `import torch`, with its bytecode cached as in an installed package."""
    with tempfile.TemporaryDirectory() as folder:
        # Only fusionfe's bytecode goes there: the prefix is set once torch has been imported.
        setup = f"import sys, torch; sys.pycache_prefix, sys.dont_write_bytecode = {folder!r}, False"
        root = os.path.dirname(os.path.dirname(fusionfe.__file__))
        for _ in range(2):
            printed = subprocess.check_output([sys.executable, "-c", setup + _IMPORT], cwd=root, text=True)
    seconds, started_cuda = printed.split()
    if started_cuda != "False":
        raise RuntimeError("importing fusionfe started CUDA")
    return float(seconds)


def _chain(ops: Any, x: Handle, weight: Handle) -> Handle:
    return ops.add(ops.tanh(x), 0.5)


def _residual_norm(ops: Any, x: Handle, weight: Handle) -> Handle:
    var, mean = ops.var_mean(x, [1], correction=0, keepdim=True)
    normed = ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(var, EPS)))
    return ops.add(x, ops.tanh(ops.mul(normed, weight)))


# Each layer, with its number of ops.
DEEP: dict[str, tuple[Callable[[Any, Handle, Handle], Handle], int]] = {
    "a chain": (_chain, 2),
    "residual norms": (_residual_norm, 8),
}


def planning_seconds(kind: str, ops: int) -> float:
    """From records to the CUDA text of every kernel."""
    layer, ops_a_layer = DEEP[kind]
    inputs = [torch.empty(4096, 1024, device="meta"), torch.empty(1024, device="meta")]
    with fusionfe.FusionDefinition() as fd:
        x, weight = map(fd.from_pytorch, inputs)
        for _ in range(ops // ops_a_layer):
            x = layer(fd.ops, x, weight)
        fd.add_output(x)
    began = time.perf_counter()
    fd.explain(inputs)
    return time.perf_counter() - began


def first_calls(name: str, workloads: Sequence[Workload], device: str, deadline: float) -> dict[str, Any]:
    """The seconds of each workload's first call, and how many kernels fusionfe has compiled for them."""
    implementations.load(name)
    seconds: dict[str, float] = {}
    before = fusionfe.stats().compilations
    for workload in workloads:
        if seconds and name != implementations.OURS and time.time() > deadline:
            break
        inputs = workload.inputs(device)
        timing.synchronize()
        began = time.perf_counter()
        try:
            implementations.prepare(name, workload, inputs)()
        except Exception as error:
            if name == implementations.OURS:
                raise
            print(f"{name} fails on {workload.name}, which is left out: {error!r:.200}", flush=True)
            continue
        timing.synchronize()
        seconds[workload.name] = time.perf_counter() - began
    return {"seconds": seconds, "compilations": fusionfe.stats().compilations - before}
