"""Approximate instructions appear only where they cannot be seen, and cost at most twice eager's error."""

import pytest
import torch
import torch.nn.functional as F

from fusionfe import DataType, FusionDefinition


def softmax(ops, x):
    terms = ops.exp(x - ops.max(x, [1], keepdim=True))
    return terms / ops.sum(terms, [1], keepdim=True)


def log_sum_exp(ops, x):
    most = ops.max(x, [1], keepdim=True)
    return most + ops.log(ops.sum(ops.exp(x - most), [1], keepdim=True))


def layer_norm(ops, x):
    var, mean = ops.var_mean(x, [1], correction=0, keepdim=True)
    return (x - mean) * ops.rsqrt(var + 1e-5)


FUNCTIONS = {
    "exp": (lambda ops, x: ops.exp(x), torch.exp),
    "sigmoid": (lambda ops, x: ops.sigmoid(x), torch.sigmoid),
    "silu": (lambda ops, x: ops.silu(x), F.silu),
    "gelu": (lambda ops, x: ops.gelu(x), F.gelu),
    "gelu by tanh": (lambda ops, x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    "division": (lambda ops, x: 3.0 / x, lambda x: torch.div(3.0, x)),
    "softmax": (softmax, lambda x: x.softmax(1)),
    "log-sum-exp": (log_sum_exp, lambda x: x.logsumexp(1, keepdim=True)),
    "layer norm": (layer_norm, lambda x: F.layer_norm(x, x.shape[1:])),
}


def definition(function, x):
    with FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        fd.add_output(fd.ops.cast(function(fd.ops, fd.ops.cast(t, DataType.Float)), t.dtype()))
    return fd


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_twice_eagers(device, name, dtype):
    ours, eager = FUNCTIONS[name]
    x = (torch.randn(96, 2000, device=device) * 4).to(dtype)
    truth = eager(x.double())
    (got,) = definition(ours, x).execute([x])
    assert (got - truth).norm() <= 2 * (eager(x) - truth).norm()


@pytest.mark.parametrize(
    "function, dtype, approximate",
    [
        (lambda ops, x: ops.exp(x), torch.bfloat16, True),
        (lambda ops, x: ops.exp(x), torch.float32, False),
        (lambda ops, x: ops.floor(x / 3.0), torch.bfloat16, False),
        (lambda ops, x: ops.where(ops.sigmoid(x) > 0.5, x, 0.0), torch.bfloat16, False),
        (lambda ops, x: ops.erf(x) * 0.5 + 0.5, torch.bfloat16, True),
        (lambda ops, x: ops.erf(x) * 0.5 + 0.5, torch.float32, False),
        (lambda ops, x: ops.erf(x) * 1e3 + 1.0, torch.bfloat16, False),
        (lambda ops, x: ops.erf(x) + 1e-3, torch.bfloat16, False),
        (lambda ops, x: 1.0 - ops.tanh(x) * ops.tanh(x), torch.bfloat16, True),
        (lambda ops, x: ops.tanh(x), torch.bfloat16, False),
        (lambda ops, x: ops.tanh(x) * (ops.tanh(x) + 1.0), torch.bfloat16, False),
    ],
)
def test_only_values_that_are_then_rounded_are_approximated(function, dtype, approximate):
    x = torch.empty(64, dtype=dtype, device="meta")
    (kernel,) = definition(function, x).explain([x]).kernels
    assert ("_approx(" in kernel.source) == approximate


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_functions_beside_one_are_within_a_few_ulp_of_it(device, name):
    """What is left after the true value is taken off is small, so that its rounding hides nothing."""
    extremes = torch.tensor([0.0, 1e-30, 50, 1e10, 3e38, torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 40_001), extremes, -extremes]).to(device)
    truth = (getattr(torch, name)(x.double()) + 1).float()
    with FusionDefinition() as fd:
        t, true = fd.from_pytorch(x), fd.from_pytorch(truth)
        fd.add_output(fd.ops.cast(getattr(fd.ops, name)(t) + 1.0 - true, DataType.BFloat16))
    (error,) = fd.execute([x, truth])
    assert torch.equal(error.isnan(), x.isnan())
    assert error.nan_to_num().abs().max() <= 3 * torch.finfo(torch.float32).eps
