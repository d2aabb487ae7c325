"""A derived layer-norm backward beside the hand-recorded one, and a physics-informed step beside eager's."""

import argparse
import copy
import statistics
import time

import torch

import fusionfe
from examples import pinn

from .timing import device_us, synchronize
from .workloads.row_norms import LayerNorm, LayerNormBackward

_SHAPES = ((16384, 1024), (8192, 4096), (4096, 8192))
_POINTS = (16384, 262144)
_STEPS = 20


def layer_norm_row(shape: tuple[int, int], device: str = "cuda") -> str:
    by_hand, inputs = LayerNormBackward(shape).fusion(device)
    grad, x, _, _, weight = inputs
    leaves = [t.detach().requires_grad_() for t in (x, weight, torch.zeros_like(weight))]
    (y,) = fusionfe.differentiable(LayerNorm(shape).record(leaves))(*leaves)

    def derived() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(y, leaves, grad, retain_graph=True)

    pairs = [(a.float(), b.float()) for a, b in zip(derived(), by_hand.execute(inputs))]
    difference = max(((a - b).norm() / b.norm()).item() for a, b in pairs)
    ours, theirs = device_us(derived), device_us(lambda: by_hand.execute(inputs))
    return f"| {shape[0]}x{shape[1]} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} | {difference:.1e} |"


def pinn_row(count: int, device: str = "cuda") -> str:
    torch.manual_seed(0)
    torch.compiler.reset()
    network, points = pinn.Network().to(device), torch.rand(count, 2, device=device)
    cells = []
    for model in network, torch.compile(copy.deepcopy(network), backend="fusionfe"):
        step, seconds = pinn.trainer(model), []
        for _ in range(1 + _STEPS):
            synchronize()
            began = time.perf_counter()
            loss = step(points)
            synchronize()
            seconds.append(time.perf_counter() - began)
        cells += [f"{statistics.median(seconds[1:]) * 1e3:.2f}", f"{loss:.4g}"]
    return f"| {count} | {' | '.join(cells)} | {seconds[0]:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["layer_norm", "pinn"])
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if only != "pinn":
        print("\n| Layer norm, bf16 | By hand, us | Derived, us | Ratio | Relative difference |")
        print("|---" * 5 + "|")
        for shape in _SHAPES:
            print(layer_norm_row(shape), flush=True)
    if only != "layer_norm":
        print("\n| Points | Eager, ms | Its last loss | fusionfe, ms | Its last loss | Its first step, s |")
        print("|---" * 6 + "|")
        for count in _POINTS:
            print(pinn_row(count), flush=True)


if __name__ == "__main__":
    main()
