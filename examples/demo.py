"""Trains batch norm for a few steps through the DSL and through the prims executor, beside eager PyTorch."""

import os

import torch
import torch.nn.functional as F

import fusionfe
from fusionfe import FusionDefinition
from fusionfe.executor.runtime import emulator_available
from fusionfe.prims import make_traced

MOMENTUM, EPS, RATE, STEPS = 0.1, 1e-5, 0.5, 4
PIXELS = [0, 2, 3]  # the dims that a channel's statistics run over


def record_step(example):
    """One step of gradient descent on a squared error. All four vectors are updated in place."""
    with FusionDefinition() as fd:
        ops = fd.ops
        x, target, weight, bias, running_mean, running_var = map(fd.from_pytorch, example)

        def per_channel(vector):
            return ops.broadcast(vector, [True, False, True, True])

        count = x.size(0) * x.size(2) * x.size(3)
        var, mean = ops.var_mean(x, PIXELS, correction=0)
        ops.copy_to(running_mean, ops.lerp(running_mean, mean, MOMENTUM))
        ops.copy_to(running_var, ops.lerp(running_var, var * count / (count - 1), MOMENTUM))

        normed = (x - per_channel(mean)) * per_channel(ops.rsqrt(var + EPS))
        error = normed * per_channel(weight) + per_channel(bias) - target
        fd.add_output(ops.sum(error * error, PIXELS) / count)
        fd.add_output(weight - ops.sum(error * normed, PIXELS) * RATE / count, alias_input=weight)
        fd.add_output(bias - ops.sum(error, PIXELS) * RATE / count, alias_input=bias)
    return fd


def torch_step(x, target, weight, bias, running_mean, running_var):
    """The same step in PyTorch, with autograd."""
    parameters = [p.detach().requires_grad_() for p in (weight, bias)]
    y = F.batch_norm(x, running_mean, running_var, *parameters, True, MOMENTUM, EPS)
    losses = (y - target).square().mean(PIXELS)
    for parameter, grad in zip((weight, bias), torch.autograd.grad(losses.sum() / 2, parameters)):
        parameter.sub_(RATE * grad)
    return losses.detach()


def choose_device():
    if torch.cuda.is_available():
        print(f"Running generated kernels on {torch.cuda.get_device_name()}.")
        return "cuda"
    if emulator_available():
        print("There is no GPU: running the generated kernels in the emulator.")
        os.environ["FUSIONFE_BACKEND"] = "emulator"
    else:
        print("There is no GPU and no C++ compiler: running the reference evaluator.")
    return "cpu"


def main():
    device = choose_device()
    torch.manual_seed(0)
    batches = torch.randn(STEPS, 16, 8, 12, 12, device=device) * 2 + 1

    def fresh_state():
        return [torch.full((8,), value, device=device) for value in (1.0, 0.0, 0.0, 1.0)]

    example = [batches[0], batches[0].clone(), *fresh_state()]
    fd = record_step(example)
    report = fd.explain(example)
    print(f"\n{report}\n\n{report.kernels[0].source}")

    traced = make_traced(torch_step)
    ways = {
        "eager": torch_step,
        "DSL": lambda *inputs: fd.execute(inputs)[0],
        "prims": lambda *inputs: traced(*inputs, executor="strictly_nvfuser"),
    }
    states = {name: fresh_state() for name in ways}
    for number, x in enumerate(batches):
        losses = {name: step(x, 1.5 * x - 4, *states[name]).mean() for name, step in ways.items()}
        print(f"step {number}: loss", ", ".join(f"{loss:.5f} ({name})" for name, loss in losses.items()))
    for name in ("DSL", "prims"):
        torch.testing.assert_close(states[name], states["eager"], rtol=1e-4, atol=1e-4)
    print(f"\nParameters and running statistics match eager. Kernel launches: {fusionfe.stats().launches}.")


if __name__ == "__main__":
    main()
