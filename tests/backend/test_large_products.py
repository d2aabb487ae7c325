"""Under torch.compile, large products take in their neighbours, forward and backward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusionfe


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(40, 136, bias=False) for _ in range(2))
        self.down = nn.Linear(136, 40, bias=False)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(40, 144), nn.Linear(72, 40)
        self.scale = nn.Parameter(torch.randn(40))

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return x + self.scale * self.down(value * F.gelu(gate))


def plain():
    return nn.Sequential(nn.Linear(40, 136), nn.GELU(), nn.Linear(136, 40))


def generated(graphs, kind):
    reports = (report for graph in graphs if graph.kind == kind for report in graph.explain())
    return sum("large product" in kernel.plan.lower() for report in reports for kernel in report.kernels)


def step(run, module, x, grad, dtype):
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        y = run(x)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], grad.to(y.dtype))


@pytest.mark.parametrize(
    ("make", "dtype", "dynamic"),
    [(plain, torch.bfloat16, True), (Gated, torch.float16, False), (Halves, torch.bfloat16, False)],
)
def test_training_is_within_twice_eagers_error(hopper, compiled, graphs, make, dtype, dynamic):
    module = make().to(hopper.device)
    run, wide = compiled(module, dynamic=dynamic), copy.deepcopy(module).double()
    for batch, tokens in [(3, 50), (2, 133), (5, 27), (4, 64), (3, 41)] if dynamic else [(3, 50)] * 3:
        x, grad = torch.randn(2, batch, tokens, 40, device=hopper.device)
        got, eager = (step(function, module, x, grad, dtype) for function in (run, module))
        for ours, theirs, exact in zip(got, eager, step(wide, wide, x.double(), grad, None), strict=True):
            assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
            assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    assert generated(graphs, "forward") and generated(graphs, "backward")


def test_dropout_after_a_product_has_one_mask(hopper, compiled, graphs):
    x, weight = (
        torch.ones(shape, device=hopper.device, dtype=torch.bfloat16) for shape in ((200, 8), (136, 8))
    )
    bias = torch.zeros_like(weight[:, 0], requires_grad=True)
    y = compiled(lambda: F.dropout(F.linear(x, weight, bias), 0.5))()
    assert y.unique().tolist() == [0, 16] and abs(y.float().mean() - 8) < 0.3
    assert torch.equal(torch.autograd.grad(y, bias, torch.ones_like(y))[0], (y.float().sum(0) / 8).bfloat16())
    assert generated(graphs, "forward")


def test_a_product_names_its_line(hopper, compiled, graphs):
    x = torch.ones(136, 8, device=hopper.device, dtype=torch.bfloat16)
    assert (compiled(lambda: (x @ x.T).neg())() == -8).all()
    ((kernel,),) = (report.kernels for report in graphs[0].explain())
    assert "gemm" in kernel.name and "aten.mm" in str(graphs[0].explain()[0])


def test_the_option_reaches_the_kernels(compiled, graphs):
    x = torch.empty(8192, 64, dtype=torch.bfloat16)
    for options in (None, {"fused_products": False}):
        compiled(lambda: (x @ x[:1024].T).relu(), options=options)()
        torch.compiler.reset()
    assert [generated([graph], "inference") for graph in graphs] == [1, 0]
    with pytest.raises(TypeError, match="fused_products must be True or False"):
        fusionfe.Options(fused_products="yes")
