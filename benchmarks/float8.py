"""A Llama block that torchao has converted to float8 training, under fusionfe, Inductor and eager PyTorch.

A step is the forward and backward pass in bf16, without the optimiser. This needs torchao.
"""

import argparse
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusionfe.prims

from .models import COMPILERS, LOSS_STEPS, LOSS_TOLERANCE, seconds_of, top_kernels
from .turns import Alone, side_by_side

RECIPES = ("tensorwise", "rowwise")
_HEAD = 128


class Block(nn.Module):
    """Of Llama 3 8B, if `width` is 4096."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        sizes = {"q": width, "k": width // 4, "v": width // 4, "out": width}
        sizes |= dict.fromkeys(("gate", "up"), width * 7 // 2)
        self.linears = nn.ModuleDict({name: nn.Linear(width, n, bias=False) for name, n in sizes.items()})
        self.linears["down"] = nn.Linear(sizes["up"], width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        def rotated(t: Tensor) -> Tensor:
            pairs = torch.view_as_complex(t.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(3).to(t.dtype)

        linears, h = self.linears, self.attention_norm(x)
        q, k, v = (linears[name](h).unflatten(-1, (-1, _HEAD)) for name in "qkv")
        heads = (t.transpose(1, 2) for t in (rotated(q), rotated(k), v))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + linears["out"](attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + linears["down"](F.silu(linears["gate"](h)) * linears["up"](h))


def build(recipe: str, device: str, width: int, tokens: int) -> tuple[nn.Module, list[Tensor]]:
    """The block, and its input, rotations and target. They are the same on every call."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    with torch.device(device):
        block = Block(width).bfloat16()
        x = torch.randn(4, tokens, width).bfloat16()
        angles = torch.arange(tokens)[:, None, None] * torch.logspace(0, -5, _HEAD // 2)
    convert_to_float8_training(block, config=Float8LinearConfig.from_recipe_name(recipe))
    return block, [x.requires_grad_(), torch.polar(torch.ones_like(angles), angles), x.detach().roll(1, -1)]


def stepper(block: nn.Module, batch: list[Tensor], compiler: str) -> Callable[[], Tensor]:
    def loss_of(x: Tensor, turns: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(block(x, turns).float(), target.float())

    run = loss_of if compiler == "eager" else torch.compile(loss_of, backend=compiler, fullgraph=True)

    def step() -> Tensor:
        block.zero_grad()
        batch[0].grad = None
        loss = run(*batch)
        loss.backward()
        return loss.detach()

    return step


def _measure(recipe: str, compiler: str, options: argparse.Namespace, alone: Alone) -> dict[str, Any]:
    block, batch = build(recipe, options.device, options.width, options.tokens)
    step = stepper(block, batch, compiler)
    with fusionfe.prims.reports() as reports:
        seconds_of(step, 3)
    with alone():
        seconds_of(step, 2)
        ms = statistics.median(seconds_of(step, 5) for _ in range(3)) * 1e3
        kernels = options.profile and top_kernels(step, options.device == "cuda", options.profile)
    optimizer, losses = torch.optim.AdamW(block.parameters(), 3e-4), []
    for _ in range(LOSS_STEPS):
        losses.append(step().item())
        optimizer.step()
    left = Counter(left.op for report in reports for left in report.left_to_aten)
    return {"ms": ms, "losses": losses, "left": dict(left), "kernels": kernels}


def main() -> int:
    """Returns 1 if something failed, or if fusionfe's loss left eager's."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.float8", description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=2048, help="in each of four sequences")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compilers", nargs="+", default=COMPILERS, choices=COMPILERS)
    parser.add_argument("--jobs", type=int, default=6, help="processes that compile side by side")
    parser.add_argument("--profile", type=int, default=0, help="how many of the longest kernels to list")
    options = parser.parse_args()
    jobs = [(recipe, compiler, options) for recipe in RECIPES for compiler in options.compilers]
    results, is_right = {}, True
    for (recipe, compiler, _), result in side_by_side(_measure, jobs, options.jobs):
        is_right &= result is not None
        if result:
            results[recipe, compiler] = result
            losses = f"loss {result['losses'][0]:.4f} to {result['losses'][-1]:.4f}"
            print(f"{recipe} {compiler}: {result['ms']:.2f} ms, {losses}", result["left"] or "", flush=True)
            print(result["kernels"] or "", end="\n" * bool(result["kernels"]))
    for recipe in RECIPES:
        eager, ours, inductor = (results.get((recipe, compiler)) for compiler in COMPILERS)
        if ours and inductor:
            print(f"{recipe}: {ours['ms'] / inductor['ms']:.3f} of Inductor's time")
        if ours and eager:
            gap = max(abs(a / b - 1) for a, b in zip(ours["losses"], eager["losses"]))
            print(f"{recipe}: the loss stays within {gap:.2%} of eager's")
            is_right &= gap <= LOSS_TOLERANCE
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
