"""Whole training steps under fusionfe, Inductor and eager PyTorch, in one process with empty caches.

A step is the forward and backward pass under bf16 autocast, with the loss and without the optimiser.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusionfe
import fusionfe.prims

from . import caches
from .timing import synchronize

# fusionfe comes before Inductor, so that it pays for whatever the two share.
COMPILERS = ("eager", "fusionfe", "inductor")
LOSS_STEPS, LOSS_TOLERANCE = 20, 0.02
FIRST_STEP_TARGET, MEMORY_TARGET = 0.6, 1.05


@dataclass(frozen=True)
class Task:
    module: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[..., Tensor]  # of the module and the batch
    optimizer: Callable[[Any], torch.optim.Optimizer]  # with a rate at which eager's loss falls steadily


def _resnet50(small: bool) -> Task:
    from torchvision.models import resnet  # type: ignore[import-not-found]

    module = resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1]) if small else resnet.resnet50()
    images = torch.randn((8, 3, 64, 64) if small else (256, 3, 224, 224))
    return Task(
        module.to(memory_format=torch.channels_last),
        (images.contiguous(memory_format=torch.channels_last), torch.randint(1000, images.shape[:1])),
        lambda module, images, labels: F.cross_entropy(module(images), labels),
        lambda parameters: torch.optim.SGD(parameters, lr=1e-4 if small else 2e-3, momentum=0.5),
    )


def _language_task(module: Any, shape: tuple[int, int], small: bool) -> Task:
    return Task(
        module,
        (torch.randint(module.config.vocab_size, shape),),
        lambda module, tokens: module(tokens, labels=tokens).loss,
        lambda parameters: torch.optim.AdamW(parameters, lr=2e-3 if small else 1e-5),
    )


def _gpt2(small: bool) -> Task:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 301, "bos_token_id": 0, "eos_token_id": 0}
    module = GPT2LMHeadModel(GPT2Config.from_dict(sizes if small else {}))
    module.loss_type = "ForCausalLM"  # Finding this default logs a warning, which Dynamo cannot trace.
    return _language_task(module, (2, 16) if small else (16, 1024), small)


def _llama(small: bool) -> Task:
    from transformers import LlamaConfig, LlamaForCausalLM

    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    )
    sizes = (2, 32, 64, 4, 2, 256) if small else (4, 2048, 8192, 32, 8, 128256)
    module = LlamaForCausalLM(LlamaConfig.from_dict(dict(zip(names.split(), sizes))))
    return _language_task(module, (2, 16) if small else (4, 2048), small)


# With the most that fusionfe's step should take of Inductor's time.
MODELS = {"resnet50": (_resnet50, 0.90), "gpt2": (_gpt2, 0.97), "llama": (_llama, 0.97)}


def build(model: str, device: str, small: bool) -> Task:
    """The same weights and batch on every call."""
    torch.manual_seed(0)
    with torch.device(device):
        task = MODELS[model][0](small)
    task.module.train()
    return task


def stepper(task: Task, compiler: str) -> Callable[[], Tensor]:
    """A function that leaves fresh gradients in the parameters and returns the loss."""
    torch.compiler.reset()
    loss_of = task.loss if compiler == "eager" else torch.compile(task.loss, backend=compiler, dynamic=False)

    def step() -> Tensor:
        task.module.zero_grad()
        with torch.autocast(task.batch[0].device.type, torch.bfloat16):
            loss = loss_of(task.module, *task.batch)
        loss.backward()
        return loss.detach()

    return step


def losses(task: Task, step: Callable[[], Tensor], count: int = LOSS_STEPS) -> list[float]:
    """Trains with dropout off."""
    for module in task.module.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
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


def _measure(model: str, compiler: str, options: argparse.Namespace) -> dict[str, Any]:
    on_gpu = options.device == "cuda"
    task = build(model, options.device, options.small)
    step, before = stepper(task, compiler), fusionfe.stats()
    with fusionfe.prims.reports() as reports:
        result: dict[str, Any] = {"first_step_s": seconds_of(step)}
    seconds_of(step, 2)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    # Several steps in a row, as in training: the host runs ahead of the GPU.
    result["step_ms"] = statistics.median(seconds_of(step, options.steps) for _ in range(3)) * 1e3
    result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else float("nan")
    if compiler == "fusionfe":
        result["kernels_compiled"] = fusionfe.stats().compilations - before.compilations
        result["left_to_aten"] = Counter(left.op for report in reports for left in report.left_to_aten)
    print(
        f"{model} {compiler}: "
        + ", ".join(f"{k} {v:.4g}" for k, v in result.items() if not isinstance(v, dict))
    )
    if options.profile:
        print(*reports, top_kernels(step, on_gpu, options.profile), sep="\n")
    if compiler != "inductor" and not options.no_losses:
        result["losses"] = losses(task, step)
    return result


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
    add("models", nargs="*", help=f"some of {' '.join(MODELS)} (default: all)")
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
    for asked, known in ((options.models, MODELS), (compilers, COMPILERS)):
        if unknown := [name for name in asked if name not in known]:
            parser.error(f"unknown name {unknown[0]!r}: choose from {', '.join(known)}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("no CUDA device is visible; --device cpu --small runs without one")
    options.out.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.benchmark = True
    card = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    everything: dict[str, Any] = {"device": card, "torch": torch.__version__, "models": {}}
    print(f"{card}, torch {torch.__version__}", flush=True)
    failed = False
    for model in options.models or MODELS:
        results = everything["models"][model] = {}
        for compiler in (name for name in COMPILERS if name in compilers):
            try:
                results[compiler] = _measure(model, compiler, options)
            except Exception as error:  # The other figures are still worth having.
                traceback.print_exc()
                results[compiler] = {"error": repr(error)}
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            (options.out / "models.json").write_text(json.dumps(everything, indent=1))
            sys.stdout.flush()
        lines, is_right = _verdicts(model, results)
        print(*(f"{model}: {line}" for line in lines), sep="\n", flush=True)
        failed |= not is_right
    return int(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(caches.environment(Path(folder)))
        sys.exit(main())
