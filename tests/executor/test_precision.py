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
    ],
)
def test_only_values_that_are_then_rounded_are_approximated(function, dtype, approximate):
    x = torch.empty(64, dtype=dtype, device="meta")
    (kernel,) = definition(function, x).explain([x]).kernels
    assert ("_approx(" in kernel.source) == approximate
