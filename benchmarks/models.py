"""Whole training steps under fusionfe, Inductor and eager PyTorch, with empty caches.

A step is the forward and backward pass under bf16 autocast, with the loss and without the optimiser.
"""

import argparse
import contextlib
import copy
import gc
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fusionfe
import fusionfe.prims

from . import caches
from .timing import synchronize
from .turns import Alone, side_by_side
from .workloads import training, writing
from .workloads.training import Task

# fusionfe comes before Inductor, so that it pays for whatever the two share.
COMPILERS = ("eager", "fusionfe", "inductor")
LOSS_STEPS, LOSS_TOLERANCE = 20, 0.02
FIRST_STEP_TARGET, MEMORY_TARGET = 0.6, 1.03


_TRAINER = {"use_cache": False}
_MASKED = {"use_cache": False, "masked": True}
# With the most that fusionfe's step should take of Inductor's time.
MODELS: dict[str, tuple[Callable[[bool], Task], float]] = {
    "resnet50": (training.resnet50, 0.90),
    "gpt2": (training.gpt2, 0.97),
    "llama": (training.llama, 0.97),
    "gpt2_no_cache": (partial(training.gpt2, **_TRAINER), 0.75),
    "gpt2_masked": (partial(training.gpt2, **_MASKED), 0.75),
    "llama_no_cache": (partial(training.llama, **_TRAINER), 0.87),
    "llama_masked": (partial(training.llama, **_MASKED), 0.87),
    "linear_loss": (training.linear_loss, 1.0),
    "linear_loss_bf16": (training.linear_loss_bf16, 1.0),
    # These libraries bring their own kernels, and are for `--compilers eager`.
    **{
        f"{base.__name__}_{library}": (partial(training.with_loss_of, library, base), 1.0)
        for base in (training.linear_loss, training.linear_loss_bf16)
        for library in ("liger", "cut_cross_entropy")
    },
    "resnet50_nchw": (partial(training.in_default_layout, training.resnet50), 1.0),
    "flex_block": (training.flex_block, 1.05),
    "custom_op_block": (writing.custom_op_block, 1.05),
    "triton_block": (writing.triton_block, 1.05),
    "convnext_tiny": (partial(training.from_timm, "convnext_tiny", 64), 1.0),
    "efficientnet_b0": (partial(training.from_timm, "efficientnet_b0", 128), 1.0),
    "swin_tiny": (partial(training.from_timm, "swin_tiny_patch4_window7_224", 64, drop_path_rate=0.0), 1.0),
    "unet": (training.unet, 1.0),
    "bert": (training.bert, 1.0),
    "mamba2": (training.mamba2, 1.0),
    "gat": (training.gat, 0.95),
    "moe": (training.moe, 1.0),
    "adamw": (training.adamw, 1.0),
    "resnext50": (partial(training.from_timm, "resnext50_32x4d", 64), 1.0),
    "repvgg_a2": (partial(training.from_timm, "repvgg_a2", 128), 1.0),
    "mobilevit_s": (partial(training.from_timm, "mobilevit_s", 64), 1.0),
    "bart": (training.bart, 1.0),
    "gptj": (training.gptj, 1.0),
    "albert": (training.albert, 1.0),
}
SETS = {
    "main": ["resnet50", "gpt2", "llama"],
    "trainers": ["gpt2_no_cache", "gpt2_masked", "llama_no_cache", "llama_masked"],
    "nine": [
        "convnext_tiny",
        "efficientnet_b0",
        "swin_tiny",
        "unet",
        "bert",
        "mamba2",
        "gat",
        "moe",
        "adamw",
    ],
    # Picked after the tuning. Only gptj's peak has led to a change since.
    "further": ["resnext50", "repvgg_a2", "mobilevit_s", "bart", "gptj", "albert"],
}


def build(model: str, device: str, small: bool) -> Task:
    """The same weights and batch on every call."""
    torch.manual_seed(0)
    with torch.device(device):
        task = MODELS[model][0](small)
    task.module.train()
    return task


def stepper(task: Task, compiler: str, **settings: Any) -> Callable[[], Tensor]:
    """A function that leaves fresh gradients in the parameters and returns the loss."""
    torch.compiler.reset()
    loss_of = (
        task.loss
        if compiler == "eager"
        else torch.compile(task.loss, backend=compiler, dynamic=False, **settings)
    )

    def step() -> Tensor:
        if task.optimizer is None:
            with torch.no_grad():
                return loss_of(task.module, *task.batch)
        task.module.zero_grad()
        with torch.autocast(task.batch[0].device.type, torch.bfloat16):
            loss = loss_of(task.module, *task.batch)
        loss.backward()
        return loss.detach()

    return step


def _without_dropout(task: Task) -> None:
    for module in task.module.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


def losses(task: Task, step: Callable[[], Tensor], count: int = LOSS_STEPS) -> list[float]:
    """Trains with dropout off."""
    assert task.optimizer
    _without_dropout(task)
    optimizer, history = task.optimizer(task.module.parameters()), []
    for _ in range(count):
        history.append(step())
        optimizer.step()
    return torch.stack(history).tolist()


def seconds_of(step: Callable[[], Tensor], count: int = 1) -> float:
    synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - began) / count


def top_kernels(step: Callable[[], Tensor], on_gpu: bool, most: int) -> str:
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
        seconds_of(step)
    micros: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profile.events():
        if (event.device_type == torch.profiler.DeviceType.CUDA) == on_gpu and not event.is_user_annotation:
            micros[event.name] += event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
            launches[event.name] += 1
    rows = [("all", micros.total(), launches.total())]
    rows += [(name, total, launches[name]) for name, total in micros.most_common(most)]
    return "\n".join(f"  {total / 1e3:8.3f} ms {count:5d}x  {name[:110]}" for name, total, count in rows)


def gradient_error(task: Task, step: Callable[[], Tensor]) -> float:
    """The distance of a step's gradients from eager's in float32, over the norm of those."""

    def gradients(module: nn.Module) -> Tensor:
        return torch.cat([x.grad.flatten()[:4096] for x in module.parameters() if x.grad is not None])

    _without_dropout(task)
    task.module.zero_grad()
    is_narrow = any(x.itemsize < 4 for x in task.module.parameters())
    wide = copy.deepcopy(task.module).float() if is_narrow else task.module
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        task.loss(wide, *task.batch).backward()
    exact = gradients(wide)
    step()
    return ((gradients(task.module) - exact).norm() / exact.norm()).item()


def _measure(model: str, compiler: str, options: argparse.Namespace, alone: Alone) -> dict[str, Any]:
    on_gpu = options.device == "cuda"
    torch.backends.cudnn.benchmark = True
    task = build(model, options.device, options.small)
    settings = {"fused_products": False} if options.unfused_products and compiler == "fusionfe" else None
    step, before = stepper(task, compiler, options=settings), fusionfe.stats()
    with fusionfe.prims.reports() as reports:
        first = seconds_of(step)
    result: dict[str, Any] = {"first_step_s": first} if options.jobs == 1 else {}
    seconds_of(step, 2)
    if on_gpu:
        torch.cuda.empty_cache()  # for the other processes
        torch.cuda.reset_peak_memory_stats()
    with alone():
        seconds_of(step)
        # Several steps in a row, as in training: the host runs ahead of the GPU.
        result["step_ms"] = statistics.median(seconds_of(step, options.steps) for _ in range(3)) * 1e3
        result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else float("nan")
        if options.profile:
            print(*reports, top_kernels(step, on_gpu, options.profile), sep="\n")
        if compiler == "fusionfe":
            result["kernels_compiled"] = fusionfe.stats().compilations - before.compilations
        if options.gradients and task.optimizer:  # In its turn, as float32 takes much memory.
            result["gradient_error"] = gradient_error(task, step)
            torch.cuda.empty_cache()
    print(f"{model} {compiler}: " + ", ".join(f"{k} {v:.4g}" for k, v in result.items()), flush=True)
    if compiler == "fusionfe":
        result["left_to_aten"] = Counter(left.op for report in reports for left in report.left_to_aten)
    if compiler != "inductor" and task.optimizer and not options.no_losses:
        result["losses"] = losses(task, step)
    return result


def _attempt(model: str, compiler: str, options: argparse.Namespace, alone: Alone) -> dict[str, Any]:
    try:
        return _measure(model, compiler, options, alone)
    except Exception as error:  # The other figures are still worth having.
        traceback.print_exc()
        return {"error": repr(error)}
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        sys.stdout.flush()


def _means(everything: dict[str, dict[str, dict[str, Any]]]) -> Iterator[str]:
    pairs = [(results.get("fusionfe", {}), results.get("inductor", {})) for results in everything.values()]
    for figure in ("step_ms", "peak_gib"):
        ratios = [ours[figure] / other[figure] for ours, other in pairs if figure in ours and figure in other]
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            yield f"{figure} over {len(ratios)} models: {mean:.3f} of Inductor's, at most {max(ratios):.3f}"


def _verdicts(model: str, results: dict[str, dict[str, Any]]) -> tuple[list[str], bool]:
    """Lines that compare fusionfe with the others, and whether it ran and followed eager's loss."""
    eager, ours, inductor = (results.get(compiler, {}) for compiler in COMPILERS)
    lines, is_right = [], "error" not in ours
    targets = {"step_ms": MODELS[model][1], "first_step_s": FIRST_STEP_TARGET, "peak_gib": MEMORY_TARGET}
    for figure, target in targets.items():
        if figure in ours and figure in inductor:
            ratio = ours[figure] / inductor[figure]
            lines.append(
                f"{figure} {ratio:.3f} of Inductor's ({'meets' if ratio <= target else 'MISSES'} {target})"
            )
    if "gradient_error" in ours and "gradient_error" in eager:
        lines.append(
            f"gradients {ours['gradient_error']:.2%} from float32's, eager's {eager['gradient_error']:.2%}"
        )
    if "losses" in ours and "losses" in eager:
        gaps = [abs(got - want) / abs(want) for got, want in zip(ours["losses"], eager["losses"])]
        is_right = all(gap <= LOSS_TOLERANCE for gap in gaps)
        lines.append(
            f"loss {'follows' if is_right else 'LEAVES'} eager's, which goes from {eager['losses'][0]:.3f} "
            f"to {eager['losses'][-1]:.3f}; largest gap {max(gaps):.2%}"
        )
    return lines, is_right


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"some of {' '.join(MODELS)}, or the sets {' '.join(SETS)} (default: main)")
    add("--jobs", type=int, default=1, help="processes that compile side by side, and time one at a time")
    add("--gradients", action="store_true", help="compare the gradients with float32's")
    add("--unfused-products", action="store_true", help="run fusionfe with fused_products=False")
    add("--compilers", default=",".join(COMPILERS), help="default: %(default)s")
    add(
        "--profile", nargs="?", type=int, const=25, default=0, metavar="N", help="print the N slowest kernels"
    )
    add("--steps", type=int, default=5, help="steps in each of three timed runs")
    add("--no-losses", action="store_true", help=f"skip the {LOSS_STEPS} optimiser steps")
    add("--small", action="store_true", help="tiny versions of the models")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for models.json")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if fusionfe failed on a model, or left eager's loss."""
    parser = _parser()
    options = parser.parse_args(arguments)
    compilers = options.compilers.split(",")
    for asked, known in ((options.models, [*MODELS, *SETS]), (compilers, COMPILERS)):
        if unknown := [name for name in asked if name not in known]:
            parser.error(f"unknown name {unknown[0]!r}: choose from {', '.join(known)}")
    if options.steps < 1 or options.jobs < 1:
        parser.error("--steps and --jobs must be at least 1")
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("no CUDA device is visible; --device cpu --small runs without one")
    options.out.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    names = dict.fromkeys(model for name in options.models or ["main"] for model in SETS.get(name, [name]))
    found: dict[str, dict[str, Any]] = {model: {} for model in names}
    print(f"{card}, torch {torch.__version__}", flush=True)
    jobs = [(model, name, options) for model in names for name in COMPILERS if name in compilers]
    in_turn = ((job, _attempt(*job, contextlib.nullcontext)) for job in jobs)
    failed = False
    for (model, name, _), result in (
        side_by_side(_attempt, jobs, options.jobs) if options.jobs > 1 else in_turn
    ):
        found[model][name] = result or {"error": "its process died"}
        everything = {"device": card, "torch": torch.__version__, "models": found}
        (options.out / "models.json").write_text(json.dumps(everything, indent=1))
        if found[model].keys() == set(compilers):
            lines, is_right = _verdicts(model, found[model])
            print(*(f"{model}: {line}" for line in lines), sep="\n", flush=True)
            failed |= not is_right
    print(*_means(found), sep="\n")
    return int(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(caches.environment(Path(folder)))
        sys.exit(main())
