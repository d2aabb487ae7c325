"""Trains a physics-informed network on Poisson's equation, whose loss needs second derivatives.

    -laplace(u) = 2 pi^2 sin(pi x) sin(pi y) in the unit square, and u = 0 on its edge

The solution is sin(pi x) sin(pi y). Without a GPU this runs on the reference evaluator, which is slow.
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fusionfe  # noqa: F401 (makes the backend known where the package is not installed)


class Network(nn.Module):
    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        hidden = [layer for i in range(depth) for layer in (nn.Linear(width if i else 2, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))

    def forward(self, points: Tensor) -> Tensor:
        zero_on_the_edge = points * (1 - points)
        return self.layers(2 * points - 1)[:, 0] * zero_on_the_edge[:, 0] * zero_on_the_edge[:, 1] * 16


def solution(points: Tensor) -> Tensor:
    return (math.pi * points).sin().prod(1)


def residual_loss(u: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    source = 2 * math.pi**2 * solution(points)
    points = points.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(u(points).sum(), points, create_graph=True)
    curvatures = [torch.autograd.grad(slopes[:, i].sum(), points, create_graph=True)[0][:, i] for i in (0, 1)]
    return (curvatures[0] + curvatures[1] + source).square().mean()


def trainer(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """A function that takes one step on given points, and returns the loss."""
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, lr=3e-3)

    def step(points: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = residual_loss(model, points)
        loss.backward(inputs=parameters)
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500 if device == "cuda" else 100)
    parser.add_argument("--points", type=int, default=16384 if device == "cuda" else 256)
    options = parser.parse_args()

    torch.manual_seed(0)
    network = Network().to(device)
    step = trainer(torch.compile(network, backend="fusionfe"))
    for i in range(options.steps):
        loss = step(torch.rand(options.points, 2, device=device))
        if i % max(options.steps // 10, 1) == 0:
            print(f"step {i:4}  loss {loss:.3g}")
    with torch.no_grad():
        points = torch.rand(4096, 2, device=device)
        print(f"largest error on {device}: {(network(points) - solution(points)).abs().max():.3g}")


if __name__ == "__main__":
    main()
