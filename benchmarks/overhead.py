"""All the time that is not spent in kernels: host latency, first calls, changing shapes and planning.

Compilers run side by side, each in a process of its own with empty caches, so this wants about eight cores.
Microseconds are timed afterwards, when the machine is quiet.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from . import caches, host, implementations, shapes, startup, workloads
from .implementations import OURS
from .measure import Json

_PEERS = ("inductor", "nvfuser")
_DEPTHS = (1000, 10000)


def _isolated(cache: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in a new process, whose compilers keep their caches in `cache`."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _start_process, (cache,)) as process:
        return process.submit(function, *arguments).result()


def _start_process(cache: Path) -> None:
    faulthandler.dump_traceback_later(caches.PATIENCE_SECONDS, exit=True)
    _use_cache(cache)


def _use_cache(cache: Path) -> None:
    os.environ.update(caches.environment(cache))


def _planning(kind: str) -> list[float]:
    startup.planning_seconds(kind, 100)  # What is done once in a process would flatter the ratio.
    return [startup.planning_seconds(kind, ops) for ops in _DEPTHS]


def measure(peers: Sequence[str], deadline: float, folder: Path, device: str) -> Json:
    """A figure that could not be measured is missing, and the reason is printed."""
    names = [OURS, *peers]
    futures: dict[str, Future[Any]] = {}
    results: Json = {}
    with ThreadPoolExecutor(16) as threads:

        def start(key: str, cache: str, *call: Any) -> None:
            futures[key] = threads.submit(_isolated, folder / cache, *call)
            futures[key].add_done_callback(lambda _: print(f"finished {key}", file=sys.stderr, flush=True))

        for name in names:
            start(f"first {name}", name, startup.first_calls, name, workloads.MAIN, device, deadline)
            few = shapes.random_shapes(200)
            start(f"shapes {name}", f"{name}-shapes", shapes.compilations, name, few, device, deadline)
        for kind in startup.DEEP:
            start(f"planning {kind}", "planning", _planning, kind)
        _use_cache(folder / f"{OURS}-shapes")
        host.measure(["eager", *peers], 1, device)  # It compiles now, to be quick when it is timed.
        futures[f"first {OURS}"].exception()
        start("second process", OURS, startup.first_calls, OURS, workloads.MAIN, device, deadline)
        futures["import"] = threads.submit(startup.import_seconds)
    results["host"] = host.measure(["eager", *peers], host.CALLS, device)
    with ThreadPoolExecutor(1) as thread:
        futures["many shapes"] = thread.submit(shapes.many_shapes, shapes.random_shapes(5000, seed=1), device)
    for key, future in futures.items():
        if error := future.exception():
            print(f"FAIL {key}: {error!r:.500}")
        else:
            results[key] = future.result()
    return results


def _verdict(passed: bool, text: str) -> str:
    return f"{'PASS' if passed else 'FAIL'} {text}"


def _first_call_lines(results: Json) -> list[str]:
    times = {n: results[f"first {n}"]["seconds"] for n in (OURS, *_PEERS) if f"first {n}" in results}
    if OURS not in times:
        return []
    common = [workload for workload in times[OURS] if all(workload in each for each in times.values())]
    medians = {name: statistics.median(each[w] for w in common) for name, each in times.items()}
    lines = [f"Seconds of a first call with empty caches, median of {len(common)} workloads"]
    lines += [f"{name:<26}{median:8.3f}" for name, median in medians.items()]
    if peers := [median for name, median in medians.items() if name != OURS]:
        lines.append(_verdict(2 * medians[OURS] <= min(peers), "at most half the faster peer's"))
    if second := results.get("second process"):
        median, count = statistics.median(second["seconds"].values()), second["compilations"]
        lines.append(_verdict(not count, f"a second process compiles {count} kernels, median {median:.3f} s"))
    return lines


def _shape_lines(results: Json) -> list[str]:
    lines = [f"{'One layer norm, random shapes':<30}shapes  compilations  seconds  other calls, us"]
    for name in (OURS, *_PEERS):
        if row := results.get(f"shapes {name}"):
            lines.append(
                f"{name:<30}{row['shapes']:6}{row['compilations']:14}"
                f"{row['seconds']:9.1f}{row['other_calls_us']:17.0f}"
            )
    if row := results.get(f"shapes {OURS}"):
        lines.append(_verdict(row["compilations"] <= 30, "at most 30 kernels"))
    if many := results.get("many shapes"):
        us, host_mib, gpu_mib = (many[key] for key in ("new_shape_us", "host_growth_mib", "gpu_growth_mib"))
        known = f"median of {many['within_guards']}, at most 100"
        grown = f"memory grows by {host_mib:.1f} MiB on the host and {gpu_mib:.1f} MiB on the GPU"
        lines += [
            _verdict(us <= 100, f"a new shape within known guards takes {us:.0f} us ({known})"),
            _verdict(host_mib < 16 and gpu_mib < 1, f"in the last half of {many['shapes']} shapes {grown}"),
        ]
    return lines


def _startup_lines(results: Json) -> list[str]:
    lines = []
    for kind in startup.DEEP:
        if times := results.get(f"planning {kind}"):
            short, long = times
            text = f"planning {kind}: {short:.2f} s for {_DEPTHS[0]} ops, {long:.2f} s for {_DEPTHS[1]}"
            lines.append(_verdict(long <= 15 * short and long < 10, f"{text} (at most 15 times, and 10 s)"))
    if seconds := results.get("import"):
        lines.append(_verdict(seconds <= 0.15, f"importing adds {seconds:.3f} s to torch (at most 0.15)"))
    return lines


def text(results: Json) -> str:
    parts = host.lines(results["host"]), _first_call_lines(results), _shape_lines(results)
    return "\n\n".join("\n".join(lines) for lines in (*parts, _startup_lines(results)))


def compare_general(selected: Sequence[workloads.Workload], device: str) -> Json:
    print(f"{'Device microseconds':<44}specialised  general", flush=True)
    results = {}
    for workload in selected:
        try:
            specialised, general = results[workload.name] = shapes.specialised_and_general_us(
                workload, device
            )
            print(
                f"{workload.name:<44}{specialised:11.1f}{general:9.1f}{general / specialised:7.2f}",
                flush=True,
            )
        except Exception as error:
            print(f"FAIL {workload.name}: {error!r:.300}", flush=True)
    ratio = statistics.geometric_mean([general / literal for literal, general in results.values()] or [1])
    passed = ratio <= 1.05 and len(results) == len(selected)
    print(_verdict(passed, f"general kernels take {ratio:.3f} times as long (geometric mean, at most 1.05)"))
    return results


def main(arguments: Sequence[str] | None = None, device: str = "cuda") -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    add = parser.add_argument
    add("--peers", nargs="*", choices=_PEERS, default=_PEERS)
    add("--seconds", type=float, default=100, help="peers start no compilation after this long")
    add(
        "--general",
        nargs="*",
        metavar="FILTER",
        help="instead, time kernels that take their sizes as arguments beside specialised ones",
    )
    add("--out", type=Path, help="a folder for overhead.json or general.json")
    options = parser.parse_args(arguments)
    if device == "cuda" and not torch.cuda.device_count():
        parser.error("no CUDA device is visible")
    if options.general is not None:
        name, results = "general", compare_general(workloads.select(options.general, "main"), device)
    else:
        peers = [name for name in options.peers if implementations.is_installed(name)]
        with tempfile.TemporaryDirectory(prefix="fusionfe-overhead-", ignore_cleanup_errors=True) as folder:
            name, results = "overhead", measure(peers, time.time() + options.seconds, Path(folder), device)
        print(text(results))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / f"{name}.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
