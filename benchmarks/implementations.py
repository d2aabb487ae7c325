"""fusionfe and its peers, each turned into a call without arguments on a workload's inputs."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import Options

from .checking import Call
from .workloads import TorchFunction, Workload

OURS = "fusionfe"
PEERS = ("eager", "inductor", "tuned", "nvfuser")
AUTOTUNED, INVARIANT, UNFUSED = "autotuned", "invariant", "unfused"
# fusionfe with other options than the default. These are no peers.
VARIANTS = {
    AUTOTUNED: {"autotune": True},
    INVARIANT: {"batch_invariant": True},
    UNFUSED: {"fused_products": False},
}

# With its file of best configurations off, Inductor tunes each kernel in the process that runs it.
_OWN_TUNING = {"autotune_local_cache": False}
# The tuning options are part of Inductor's cache keys and kernel sources, so the variants share no code.
INDUCTOR_OPTIONS = {
    "inductor": _OWN_TUNING,
    "tuned": _OWN_TUNING | {"coordinate_descent_tuning": True, "max_autotune_pointwise": True},
}


def is_installed(name: str) -> bool:
    return name != "nvfuser" or importlib.util.find_spec("nvfuser_direct") is not None


def can_run(name: str, workload: Workload) -> bool:
    if not isinstance(workload, TorchFunction):
        return True
    return name != "nvfuser" and not (name == "eager" and workload.in_pieces)


def load(name: str) -> None:
    """Imports what an implementation needs, which is no part of a first call's time."""
    if name == "nvfuser":
        importlib.import_module("nvfuser_direct")
    elif name in INDUCTOR_OPTIONS:
        importlib.import_module("torch._inductor.compile_fx")


def prepare(name: str, workload: Workload, inputs: Sequence[Tensor]) -> Call:
    """The call of the implementation `name`. It compiles when it first runs."""
    if name == OURS and not isinstance(workload, TorchFunction):
        return functools.partial(workload.record(inputs).execute, inputs)
    if name in VARIANTS and not isinstance(workload, TorchFunction):
        return functools.partial(workload.record(inputs).execute, inputs, options=Options(**VARIANTS[name]))
    if name == "eager":
        return functools.partial(workload.eager, *inputs)
    if name == "nvfuser":
        return _nvfuser(workload, inputs)
    # Without its earlier entries dynamo stays far from its recompile limit, and under `fullgraph` both
    # that limit and a graph break are errors, where they would otherwise mean timing eager.
    torch.compiler.reset()
    choice: dict[str, Any] = {"backend": "fusionfe", "options": VARIANTS.get(name)}
    if name in INDUCTOR_OPTIONS:
        choice = {"options": INDUCTOR_OPTIONS[name]}
    compiled = torch.compile(workload.eager, fullgraph=True, dynamic=False, **choice)
    return functools.partial(compiled, *inputs)


def _nvfuser(workload: Workload, inputs: Sequence[Tensor]) -> Call:
    dsl = importlib.import_module("nvfuser_direct")
    if not workload.channels_last:
        return functools.partial(workload.record(inputs, dsl).execute, inputs)
    # nvFuser is far faster on channels-last data when it is declared as N,H,W,C.
    views = [t.permute(0, 2, 3, 1) if t.ndim == 4 else t for t in inputs]
    fd = workload.record(views, dsl, channel_axis=3)
    return lambda: [t.permute(0, 3, 1, 2) if t.ndim == 4 else t for t in fd.execute(views)]
