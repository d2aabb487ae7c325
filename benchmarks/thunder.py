"""Trains two models with Lightning Thunder, on fusionfe.compat and on the real nvFuser, and times a step.

Each pair of model and fuser has a process. They compile and check against eager side by side, and are then
timed in turns, so that only one uses the GPU.
"""

import argparse
import copy
import importlib
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import timing

_DROPOUT = 0.1
_CHECKED_STEPS = 3
# The relative error in norm that always passes. Three times eager's own error passes too.
# cuDNN's float32 convolutions round their operands to 11 bits.
_TOLERANCE = {torch.bfloat16: 2**-6, torch.float32: 2**-9}
_REPLY = "reply: "


class Transformer(nn.Module):
    """One block with RMS norms, RoPE, SwiGLU and dropout, under a cross-entropy loss."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        self.batch, self.length, width, self.words = (2, 16, 32, 48) if small else (8, 1024, 1024, 8192)
        self.heads = 2 if small else 8
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-5) for _ in range(3))
        sizes = [(1, 3), (1, 1), (1, 3), (1, 3), (3, 1)]
        self.qkv, self.mix, self.gate, self.up, self.down = (
            nn.Linear(a * width, b * width, bias=False) for a, b in sizes
        )
        self.head = nn.Linear(width, self.words, bias=False)
        half = width // self.heads // 2
        angles = torch.outer(torch.arange(self.length), 1e4 ** -(torch.arange(half) / half)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.to(torch.bfloat16)

    def draw(self) -> tuple[Tensor, Tensor]:
        x = torch.randn(self.batch, self.length, self.head.in_features, dtype=torch.bfloat16)
        return x, torch.randint(self.words, (self.batch * self.length,))

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor, target: Tensor, keep: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The loss, and what dropout left. Given `keep`, that is its mask."""
        heads = self.qkv(self.norms[0](x)).view(self.batch, self.length, 3 * self.heads, -1).transpose(1, 2)
        q, k, v = heads.chunk(3, 1)
        attended = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        normed = self.norms[1](x)
        update = self.down(F.silu(self.gate(normed)) * self.up(normed))
        update = F.dropout(update, _DROPOUT) if keep is None else update * keep / (1 - _DROPOUT)
        logits = self.head(self.norms[2](x + update)).view(-1, self.words)
        return F.cross_entropy(logits.float(), target), update


class ConvNet(nn.Module):
    """A stem and a residual block, with batch norm after each convolution."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        self.batch, width, self.side = (4, 8, 6) if small else (64, 64, 56)
        self.convs = nn.ModuleList(nn.Conv2d(n, width, 3, padding=1, bias=False) for n in (3, width, width))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in self.convs)
        self.head = nn.Linear(width, 10)

    def draw(self) -> tuple[Tensor, Tensor]:
        return torch.randn(self.batch, 3, self.side, self.side), torch.randint(10, (self.batch,))

    def forward(self, x: Tensor, target: Tensor, keep: None = None) -> tuple[Tensor, Tensor | None]:
        x = F.relu(self.norms[0](self.convs[0](x)))
        y = F.relu(self.norms[1](self.convs[1](x)))
        x = F.relu(x + self.norms[2](self.convs[2](y)))
        return F.cross_entropy(self.head(x.mean((2, 3))), target), None


MODELS = {"transformer": Transformer, "convnet": ConvNet}


def _results(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    loss.backward()
    grads = {f"the gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"the loss": loss.detach(), **grads, **dict(model.named_buffers())}


def check_step(model: nn.Module, jitted: Callable[..., Any], x: Tensor, target: Tensor) -> float:
    """Compares with eager, which gets the same dropout mask. Returns the worst relative error."""
    model.zero_grad()
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    loss, dropped = jitted(x, target)
    got, keep = _results(model, loss), None if dropped is None else dropped.detach() != 0
    if keep is not None:
        rate = 1 - keep.float().mean().item()  # Thunder draws in bfloat16, whose steps are 2**-8.
        assert abs(rate - _DROPOUT) < 2**-8 + 2 * keep.numel() ** -0.5, f"dropout drops {rate:.2%}"
    usual = _results(eager, eager(x, target, keep)[0])
    truth = _results(exact, exact(x.double(), target, keep)[0])
    errors = []
    for name, true in truth.items():
        size = true.double().norm().item() or 1.0
        ours, eagers = ((values[name].double() - true).norm().item() / size for values in (got, usual))
        assert ours <= max(3 * eagers, _TOLERANCE[x.dtype]), (
            f"{name} is off by {ours:.2g}, eager {eagers:.2g}"
        )
        errors.append(ours)
    return max(errors)


def _step_ms(step: Callable[[], None], steps: int) -> float:
    timing.synchronize()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    timing.synchronize()
    return (time.perf_counter() - began) / steps * 1e3


def work(name: str, small: bool, device: str = "cuda") -> None:
    """Replies once it is ready, and then with step times for each number of steps that it is sent."""
    if importlib.util.find_spec("nvfuser") is None:  # Thunder imports the older name too.
        sys.modules["nvfuser"] = importlib.import_module("nvfuser_direct")
    thunder = importlib.import_module("thunder")
    torch.manual_seed(0)
    model = MODELS[name](small).to(device)
    x, target = (t.to(device) for t in model.draw())
    jitted, optimizer = thunder.jit(model, executors=["nvfuser"]), torch.optim.SGD(model.parameters(), 0.01)

    def step(forward: Callable[..., Any]) -> None:
        optimizer.zero_grad()
        forward(x, target)[0].backward()
        optimizer.step()

    first_step_s = _step_ms(lambda: step(jitted), 1) / 1e3
    errors = []
    for _ in range(_CHECKED_STEPS):
        errors.append(check_step(model, jitted, x, target))
        optimizer.step()
    traces = thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]
    fusions = sum(bound.sym.is_fusion for trace in traces for bound in trace.bound_symbols)
    assert fusions, "Thunder made no fusion"
    reply: dict[str, Any] = {"fusions": fusions, "error": max(errors), "first_step_s": first_step_s}
    while True:
        print(f"\n{_REPLY}{json.dumps(reply)}", flush=True)
        if not (line := sys.stdin.readline()):
            return
        reply = {
            key: _step_ms(lambda forward=forward: step(forward), int(line))
            for key, forward in (("eager_ms", model), ("step_ms", jitted))
        }


def _reply(worker: subprocess.Popen[str], request: str = "") -> dict[str, Any] | None:
    assert worker.stdin and worker.stdout
    if request and worker.poll() is None:
        print(request, file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith(_REPLY):
            return json.loads(line.removeprefix(_REPLY))
        print(line.rstrip(), end="\n" * bool(line.strip()))
    return None


def measure(
    commands: dict[tuple[str, str], list[str]], rounds: int, steps: int
) -> dict[tuple[str, str], Any]:
    """For each worker its figures, or None if it failed."""
    workers = {
        key: subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for key, command in commands.items()
    }
    try:
        results = {key: _reply(worker) for key, worker in workers.items()}
        ready = [key for key, result in results.items() if result]
        turns = [{key: _reply(workers[key], str(steps)) for key in ready} for _ in range(rounds)]
    finally:
        for worker in workers.values():
            worker.kill()
            worker.communicate()
    for key in ready:
        times = [turn[key] for turn in turns]
        medians = all(times) and {name: statistics.median(t[name] for t in times) for name in times[0]}
        results[key] = results[key] | medians if medians else None
    return results


def report(results: dict[tuple[str, str], Any]) -> str:
    lines = [f"{'model':<13}{'fuser':<10}fusions  worst error  first step s   step ms  eager ms"]
    for (model, fuser), r in results.items():
        figures = "failed"
        if r:
            figures = f"{r['fusions']:7}{r['error']:13.1e}{r['first_step_s']:14.1f}"
            figures += f"{r['step_ms']:10.3f}{r['eager_ms']:10.3f}"
        lines.append(f"{model:<13}{fuser:<10}{figures}")
    for model in MODELS:
        ours, theirs = results.get((model, "fusionfe")), results.get((model, "nvfuser"))
        if ours and theirs:
            ratio = ours["step_ms"] / theirs["step_ms"]
            lines.append(f"{'PASS' if ratio <= 1 else 'FAIL'} {model}: {ratio:.3f} of nvFuser's step time")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if fusionfe failed or was wrong."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.thunder", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--small", action="store_true", help="tiny models, whose time is all the host's")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each process")
    parser.add_argument("--steps", type=int, default=10, help="steps in a turn")
    parser.add_argument("--out", type=Path, help="a folder for thunder.json")
    parser.add_argument("--worker", choices=MODELS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.rounds < 1 or options.steps < 1:
        parser.error("--rounds and --steps must be at least 1")
    if options.worker:
        work(options.worker, options.small)
        return 0
    if importlib.util.find_spec("thunder") is None:
        parser.error("this needs `pip install lightning-thunder==0.2.6`, which works with torch up to 2.11")
    if not torch.cuda.device_count():
        parser.error("no CUDA device is visible")

    launchers = {"fusionfe": [sys.executable, "-m", "fusionfe.compat"]}
    if importlib.util.find_spec("nvfuser_direct"):
        launchers["nvfuser"] = [sys.executable]
    commands = {
        (model, fuser): [
            *launcher,
            "-m",
            "benchmarks.thunder",
            "--worker",
            model,
            *["--small"] * options.small,
        ]
        for model in options.models
        for fuser, launcher in launchers.items()
    }
    results = measure(commands, options.rounds, options.steps)
    print(f"Thunder training steps, {torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(report(results))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"/".join(key): result for key, result in results.items()}, indent=1)
        (options.out / "thunder.json").write_text(text)
    return int(not all(results[model, "fusionfe"] for model in options.models))


if __name__ == "__main__":
    sys.exit(main())
