"""Seconds to the end of the first training step: in a first process, and in later ones that find its caches.

"Step" counts from `torch.compile` on, and "process" from the start of Python, with imports and the model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fusionfe

from . import caches, models
from .timing import synchronize

TARGET = 0.5  # of the first process's time
NAMES = (*models.MODELS, "transformer")


def _transformer(device: str) -> models.Task:
    """Six layers that are small enough for the emulator."""
    torch.manual_seed(0)
    with torch.device(device):
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=True)
        module, x = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), torch.randn(2, 16, 64)
    return models.Task(module, (x,), lambda module, x: module(x).square().mean(), torch.optim.SGD)


def _first_step(options: argparse.Namespace) -> dict[str, Any]:
    (name,), device = options.models, options.device
    task = _transformer(device) if name == "transformer" else models.build(name, device, options.small)
    synchronize()
    began = time.perf_counter()
    if options.load:
        torch.compiler.load_cache_artifacts(options.load.read_bytes())
    # For the stepper, "eager" means that nothing is compiled.
    backend: Any = (lambda graph, _: graph.forward) if options.child == "dynamo" else options.child
    loss = models.stepper(task, backend)().item()
    synchronize()
    result = {"step": time.perf_counter() - began, "ended": time.time(), "loss": loss}
    if options.save and (artifacts := torch.compiler.save_cache_artifacts()):
        options.save.write_bytes(artifacts[0])
    stats = fusionfe.stats()
    return result | {"found": (stats.graph_cache_hits, stats.executable_cache_hits, stats.compilations)}


def _process(
    name: str, options: argparse.Namespace, folder: Path, *arguments: object, **variables: str
) -> dict[str, Any]:
    command = [sys.executable, "-m", __spec__.name, name, "--device", options.device, *map(str, arguments)]
    if options.small:
        command.append("--small")
    environment = os.environ | caches.environment(folder) | variables
    began = time.time()
    printed = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1], text=True)
    result = json.loads(printed.splitlines()[-1])
    return result | {"process": result["ended"] - began}


def _measure(name: str, options: argparse.Namespace, folder: Path) -> bool:
    """Prints a row for each process. Tells whether all gave the first one's loss."""
    ours, artifacts = ("--child", "fusionfe"), folder / "artifacts"
    if options.kernels_cached:  # These two switches keep all else out of the cache.
        _process(name, options, folder, *ours, TORCH_COMPILE_FORCE_DISABLE_CACHES="1", FUSIONFE_VERIFY="1")
    rounds = {"first": (folder, *ours, "--save", artifacts), "second": (folder, *ours)}
    if options.all:
        rounds["artifacts"] = (folder / "empty", *ours, "--load", artifacts)
        rounds["Dynamo alone"] = (folder, "--child", "dynamo")
    results: dict[str, dict[str, Any]] = {}
    for label, arguments in rounds.items():
        result = results[label] = _process(name, options, *arguments)
        step, process = (result[key] / results["first"][key] for key in ("step", "process"))
        line = f"{name:12}{label:13}step {result['step']:6.2f} s ({step:.2f}), "
        line += f"process {result['process']:6.2f} s ({process:.2f}), "
        line += "{} graphs and {} executables loaded, {} kernels compiled".format(*result["found"])
        if label in ("second", "artifacts"):
            line += f": {'meets' if step <= TARGET else 'MISSES'} {TARGET}"
        print(line, flush=True)
    losses = [results[label]["loss"] for label in ("first", "second", "artifacts") if label in results]
    if not (agree := max(losses) - min(losses) <= 1e-3 * abs(losses[0])):
        print(f"{name}: the losses DIFFER: {losses}")
    return agree


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a later process gives another loss."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.restart", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"some of {' '.join(NAMES)} (default: the first three)")
    add("--all", action="store_true", help="also time saved artifacts with empty caches, and Dynamo alone")
    add("--kernels-cached", action="store_true", help="the first process already finds the kernels")
    add("--small", action="store_true", help="tiny versions of the models")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--child", help=argparse.SUPPRESS)
    add("--save", type=Path, help=argparse.SUPPRESS)
    add("--load", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.models if name not in NAMES]:
        parser.error(f"unknown name {unknown[0]!r}: choose from {', '.join(NAMES)}")
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("no CUDA device is visible; --device cpu runs without one")
    if options.child:
        print(json.dumps(_first_step(options)))
        return 0
    agree = True
    for name in options.models or models.SETS["main"]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            agree &= _measure(name, options, Path(folder))
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
