"""Host microseconds a call, for a layer norm so small that the GPU is never the limit."""

import argparse
import functools
import importlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from . import implementations, timing
from .checking import Call, Checker
from .implementations import OURS
from .workloads.base import EPS
from .workloads.row_norms import LayerNorm

WORKLOAD = LayerNorm((8, 256))
CALLS = 500
_AGAIN = ", recorded again"
_RECORD_AGAIN_LIMIT_US = 150


def host_us(fn: Callable[[], object], calls: int = CALLS, rounds: int = 8) -> float:
    """The best round's mean. A round fits the launch queue, so the host never waits for the GPU."""
    best = float("inf")
    for _ in range(rounds):
        timing.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            fn()
        best = min(best, time.perf_counter() - began)
    return best / calls * 1e6


def _recording_again(name: str, inputs: Sequence[torch.Tensor]) -> Call:
    if name == OURS:
        return lambda: WORKLOAD.record(inputs).execute(inputs)
    # nvFuser compiles each new definition unless it goes through this cache.
    dsl = importlib.import_module("nvfuser_direct")
    record = dsl.LruFusionCache()(WORKLOAD.record)
    return lambda: record(inputs, dsl).execute(inputs)


def _measure(row: str, checker: Checker, calls: int) -> float:
    name, inputs = row.removesuffix(_AGAIN), checker.inputs
    call = implementations.prepare(name, WORKLOAD, inputs) if name == row else _recording_again(name, inputs)
    checker.check(call)
    if name == "eager":  # The workload's wrapper would add to eager's time.
        x, weight, bias = inputs
        return host_us(
            functools.partial(torch.nn.functional.layer_norm, x, weight.shape, weight, bias, EPS), calls
        )
    return host_us(call, calls)


def measure(peers: Sequence[str], calls: int, device: str) -> dict[str, float]:
    """A row that fails is left out, and the reason is printed."""
    names = [OURS, *filter(implementations.is_installed, peers)]
    checker = Checker(WORKLOAD, WORKLOAD.inputs(device))
    times = {}
    for row in [*names, *(name + _AGAIN for name in names if name in (OURS, "nvfuser"))]:
        try:
            times[row] = _measure(row, checker, calls)
        except Exception as error:
            print(f"FAIL {row}: {error!r:.300}", flush=True)
    return times


def lines(times: dict[str, float]) -> list[str]:
    limit = _RECORD_AGAIN_LIMIT_US
    criteria = [
        (OURS, times.get("nvfuser"), "a warm call under nvFuser's"),
        (OURS + _AGAIN, limit, f"recording again and executing in {limit} us"),
    ]
    return [
        f"Host microseconds a call, {WORKLOAD.name}, torch {torch.__version__}",
        *(f"{row:<26}{us:8.2f}" for row, us in times.items()),
        *(
            f"{'PASS' if times[row] < us else 'FAIL'} {what}"
            for row, us, what in criteria
            if row in times and us
        ),
    ]


def main(arguments: Sequence[str] | None = None, device: str = "cuda") -> int:
    """Returns 1 if fusionfe failed or was wrong."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument(
        "--peers", nargs="*", choices=implementations.PEERS, default=["eager", "inductor", "nvfuser"]
    )
    parser.add_argument("--calls", type=int, default=CALLS, help="calls in each round")
    parser.add_argument("--out", type=Path, help="a folder for host.json")
    options = parser.parse_args(arguments)
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is visible")
    times = measure(options.peers, options.calls, device)
    print(*lines(times), sep="\n")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "host.json").write_text(json.dumps(times, indent=1))
    return int(not {OURS, OURS + _AGAIN} <= times.keys())


if __name__ == "__main__":
    sys.exit(main())
