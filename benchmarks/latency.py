"""Steps of host-bound models under fusionfe and Inductor, in the default mode and with CUDA graphs.

Each model and mode has a process, and they compile side by side. Then one at a time alternates between the
compilers. Steps run back to back, so a figure is the host's time or the GPU's, whichever is longer.
"""

import argparse
import cProfile
import functools
import io
import json
import multiprocessing
import os
import pstats
import random
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import fusionfe.prims

from . import caches
from .models import seconds_of, top_kernels
from .workloads import host_bound
from .workloads.host_bound import MODELS, Step

COMPILERS = ("fusionfe", "inductor")
TUNED = "tuned"  # Inductor with coordinate descent, which also makes its own kernels for products of one row
TARGETS = {"default": 0.85, "reduce-overhead": 1.0}  # the most of Inductor's time that a step should take
RUNS, WARM_STEPS, PROFILED_STEPS = 5, 5, 20
TOLERANCE = 0.05  # of the norm of eager's result, in bf16
REPLAYS, SHAPES = 10_000, 200

Json = dict[str, Any]


def prepare(name: str, mode: str, options: argparse.Namespace) -> Callable[[], Json]:
    """Compiles and checks. The function that it gives does the timing."""
    torch.manual_seed(0)
    with torch.device(options.device):
        model = MODELS[name](options.small)
    steps: dict[str, Step] = {}
    outcomes = {}
    with fusionfe.prims.reports() as reports:
        for compiler in ("eager", *options.compilers):
            compile_ = functools.partial(torch.compile, backend=compiler, mode=mode)
            if compiler == TUNED:
                settings = {"coordinate_descent_tuning": True, "triton.cudagraphs": mode != "default"}
                compile_ = functools.partial(torch.compile, options=settings)
            steps[compiler] = step = model.bind((lambda fn: fn) if compiler == "eager" else compile_)
            for _ in range(WARM_STEPS - 1):
                step()
            outcomes[compiler] = [x.float() for x in model.outcome(step())]
    del steps["eager"]
    gaps = {
        compiler: max(
            ((x - y).norm() / y.norm()).item() for x, y in zip(outcomes[compiler], outcomes["eager"])
        )
        for compiler in steps
    }

    def measure() -> Json:
        runs: dict[str, list[float]] = {compiler: [] for compiler in steps}
        for _ in range(RUNS):
            for compiler, step in steps.items():
                runs[compiler].append(seconds_of(step, options.steps) * 1e3)
        result: Json = {
            compiler: {"ms": statistics.median(runs[compiler]), "runs": runs[compiler], "gap": gaps[compiler]}
            for compiler in steps
        }
        if options.profile:
            parts = [f"{name}:\n{_profile(step, options)}" for name, step in steps.items()]
            result["profile"] = "\n".join([str(reports), *parts])
        return result

    return measure


def _profile(step: Step, options: argparse.Namespace) -> str:
    with cProfile.Profile() as profile:
        seconds_of(step, PROFILED_STEPS)
    text = io.StringIO()
    pstats.Stats(profile, stream=text).strip_dirs().sort_stats("tottime").print_stats(options.profile)
    kernels = top_kernels(step, options.device == "cuda", options.profile)
    return f"The host in {PROFILED_STEPS} steps:\n{text.getvalue().strip()}\nKernels of a step:\n{kernels}"


def _memory() -> Json:
    """In MiB: what torch has reserved on the GPU, and the host's resident set."""
    torch.cuda.synchronize()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {"gpu": torch.cuda.memory_reserved() / 2**20, "host": resident / 2**20}


def prepare_memory(kind: str, options: argparse.Namespace) -> Callable[[], Json]:
    """BERT with CUDA graphs, on fresh inputs: many replays of one length, or three calls for each of many."""
    with torch.device("cuda"):
        model = host_bound.bert(options.small, 2 if kind == "shapes" else 12)
    lengths = [128] * (REPLAYS + WARM_STEPS)
    if kind == "shapes":
        lengths = [length for length in random.Random(0).sample(range(8, 512), SHAPES) for _ in range(3)]
    step = torch.compile(
        lambda tokens: model(tokens).last_hidden_state,
        backend="fusionfe",
        mode="reduce-overhead",
        dynamic=kind == "shapes",
    )
    marks = {WARM_STEPS: "start", len(lengths) // 2: "half", len(lengths): "end"}
    result: Json = {}
    with torch.no_grad(), fusionfe.prims.reports() as reports:
        for number, length in enumerate(lengths, 1):
            step(torch.randint(1000, (1, length), device="cuda"))
            if number in marks:
                result[marks[number]] = _memory()
    graphs = [report.cuda_graphs for report in reports if report.cuda_graphs]
    result |= {"captures": sum(x.captures for x in graphs), "replays": sum(x.replays for x in graphs)}
    return lambda: result


def _serve(
    connection: Connection, environment: dict[str, str], job: Callable[[], Callable[[], Json]]
) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        measure = job()
        connection.send(None)
        connection.recv()
        connection.send(measure())
        connection.poll(None)  # To end now would disturb the next one's timing.
    except (EOFError, ConnectionError):
        pass
    except Exception:
        connection.send({"error": traceback.format_exc()})


def _answer(connection: Connection, patience: float) -> Json | None:
    try:
        return connection.recv() if connection.poll(patience) else {"error": "it took too long"}
    except EOFError:
        return {"error": "the process died"}


def run_jobs(jobs: dict[str, Callable[[], Callable[[], Json]]], folder: Path) -> dict[str, Json]:
    """Prepares them side by side, and measures one at a time while the others wait."""
    context = multiprocessing.get_context("spawn")
    threads = str(max((os.cpu_count() or 1) // len(jobs), 1))
    environment = {**caches.environment(folder), "TORCHINDUCTOR_COMPILE_THREADS": threads}
    connections, processes = {}, []
    try:
        for name, job in jobs.items():
            connections[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(theirs, environment, job)))
            processes[-1].start()
            theirs.close()
        results = {name: _answer(x, 5 * caches.PATIENCE_SECONDS) for name, x in connections.items()}
        for result, process in zip(results.values(), processes):
            if result:  # If it is only late, it would disturb the others.
                process.kill()
        for name, connection in connections.items():
            if results[name] is None:
                connection.send("go")
                results[name] = _answer(connection, caches.PATIENCE_SECONDS)
        return {name: result or {} for name, result in results.items()}
    finally:
        for connection in connections.values():
            connection.close()
        for process in processes:
            process.join(1)
            process.kill()


def describe(name: str, result: Json) -> str:
    if "error" in result:
        return f"{name}: FAILED\n{result['error']}"
    if "captures" in result:
        marks = (f"{x} {result[x]['gpu']:.0f} and {result[x]['host']:.1f}" for x in ("start", "half", "end"))
        counts = f"{result['captures']} captures, {result['replays']} replays"
        return f"{name}: {counts}; MiB on the GPU and the host: {', '.join(marks)}"
    cells = {compiler: result[compiler] for compiler in (*COMPILERS, TUNED) if compiler in result}
    parts = [
        f"{compiler} {cell['ms']:.3f} ms"
        + ("" if cell["gap"] <= TOLERANCE else f" (WRONG by {cell['gap']:.1%})")
        for compiler, cell in cells.items()
    ]
    if cells.keys() >= set(COMPILERS):
        ratio, target = cells["fusionfe"]["ms"] / cells["inductor"]["ms"], TARGETS[name.split()[-1]]
        parts.append(f"{ratio:.3f} ({'meets' if ratio <= target else 'MISSES'} {target})")
    return f"{name}: {', '.join(parts)}"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latency", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"some of {' '.join(MODELS)} (default: all)")
    add("--modes", nargs="+", choices=TARGETS, default=list(TARGETS))
    add("--compilers", nargs="+", choices=(*COMPILERS, TUNED), default=list(COMPILERS))
    add("--steps", type=int, default=60, help=f"steps in each of the {RUNS} timed runs")
    add("--memory", action="store_true", help=f"also watch memory over {REPLAYS} replays and {SHAPES} shapes")
    add(
        "--profile",
        nargs="?",
        type=int,
        const=15,
        default=0,
        metavar="N",
        help="the N slowest calls and kernels",
    )
    add("--small", action="store_true", help="tiny versions of the models")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for latency.json")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}: choose from {', '.join(MODELS)}")
    most = (host_bound.MOST_STEPS - WARM_STEPS - PROFILED_STEPS - 1) // RUNS
    if not 1 <= options.steps <= most:
        parser.error(f"--steps must be from 1 to {most}, which the decoders' caches have room for")
    if (options.device == "cuda" or options.memory) and not torch.cuda.device_count():
        parser.error("no CUDA device is visible; --device cpu --small runs without one")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if anything failed, or fusionfe was wrong."""
    options = parse(arguments)
    jobs: dict[str, Any] = {
        f"{name} {mode}": functools.partial(prepare, name, mode, options)
        for name in options.models or MODELS
        for mode in options.modes
    }
    for kind in ("replays", "shapes") if options.memory else ():
        jobs[f"memory over {kind}"] = functools.partial(prepare_memory, kind, options)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        results = run_jobs(jobs, Path(folder))
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "latency.json").write_text(json.dumps({"torch": torch.__version__, **results}, indent=1))
    for name, result in results.items():
        if "profile" in result:
            print(f"{name}\n{result['profile']}\n")
    print(*(describe(name, result) for name, result in results.items()), sep="\n")
    is_right = (
        x.get("fusionfe", {}).get("gap", 0) <= TOLERANCE and "error" not in x for x in results.values()
    )
    return int(not all(is_right))


if __name__ == "__main__":
    sys.exit(main())
