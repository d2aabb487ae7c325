"""Checks fusionfe and its peers against eager PyTorch, then times them on the GPU."""

import argparse
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from . import implementations, report, timing, variants, verdicts, workloads
from .implementations import AUTOTUNED, INVARIANT, OURS, PEERS, UNFUSED
from .measure import Run, measure


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="*", help="regular expressions for names such as layer_norm/16384x4099")
    add("--set", choices=workloads.SETS, default="main", help="default: main")
    add(
        "--peers",
        help=f"some of {','.join(PEERS)}, or none "
        "(default: all that are installed for the main set, else those that the row is judged against)",
    )
    variant = {"action": "append_const", "dest": "variants", "default": []}
    add("--autotune", const=AUTOTUNED, help="also time fusionfe with autotune=True", **variant)
    add("--batch-invariant", const=INVARIANT, help="also time fusionfe with batch_invariant=True", **variant)
    add("--unfused-products", const=UNFUSED, help="also time fusionfe with fused_products=False", **variant)
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for results.json")
    add("--jobs", type=int, default=1, help="processes that compile side by side and time one at a time")
    add("--repeats", type=int, default=timing.REPEATS, help="timed runs of each case")
    add("--seconds", type=float, default=float("inf"), help="start no case after this long")
    add("--list", action="store_true", help="print the names and stop")
    return parser


def _peers(asked: str | None, workload: workloads.Workload) -> list[str]:
    if asked is None:
        return [name for name in workload.peers if implementations.is_installed(name)]
    names = [] if asked == "none" else list(dict.fromkeys(asked.split(",")))
    for name in names:
        if name not in PEERS:
            raise ValueError(f"unknown peer {name!r}: choose from {', '.join(PEERS)}")
        if not implementations.is_installed(name):
            raise ValueError(f"the peer {name} is not installed")
    return [name for name in names if implementations.can_run(name, workload)]


def main(arguments: Sequence[str] | None = None, device: str = "cuda") -> int:
    """Returns 1 if fusionfe failed or was wrong on any case."""
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    try:
        ours = [OURS, *dict.fromkeys(options.variants)]
        plan = {w: [*ours, *_peers(options.peers, w)] for w in workloads.select(options.filter, options.set)}
    except (ValueError, re.error) as error:
        parser.error(str(error))
    if options.repeats < 1 or options.jobs < 0:
        parser.error("--repeats must be at least 1, and --jobs at least 0")
    if options.list:
        print(*(workload.name for workload in plan), sep="\n")
        return 0
    if device == "cuda" and not torch.cuda.device_count():
        parser.error("no CUDA device is visible")
    path, deadline = options.out / "results.json", time.time() + options.seconds
    results = measure(Run(plan, path, options.repeats, max(options.jobs, 1), deadline, device))
    print(f"\n{report.text(results)}")
    return int(any(verdicts.ours_failed(case) or variants.failed(case) for case in results["cases"]))


if __name__ == "__main__":
    sys.exit(main())
