"""Faults of torch's own tracing that the backend works around.

When a case fails on every supported version of torch, its workaround can go.
"""

import pytest
import torch
import torch.nn.functional as F


def _gradient(wrap, fn):
    x = torch.ones(2, 3, requires_grad=True)
    return torch.autograd.grad(wrap(fn)(x).sum(), x)


def _updated(wrap, fn, x):
    wrap(fn)(x)
    return x


def _foreach_on_a_view(x):
    view = (x * 2).t()
    torch._foreach_add_([view], [x.t()])
    return view


def _views_of_a_detached_value(x):
    total = (x * x).detach().add_(x * 3)
    return total[0], total[1]


def _hook_on_a_view(x):
    y = x * 2
    view = y[0]
    view.register_hook(lambda grad: grad * 0.5)
    return y, view


def _detached_twin(x):
    view = (x * 2).t()
    return view, view.detach()


def _copies_of_an_updated_slice(x):
    x.add_(1)
    return x[None].flatten().mul_(2), x[:].contiguous()


@torch.library.custom_op("fusionfe_test::fill_with_ones", mutates_args=["x"])
def _fill_with_ones(x: torch.Tensor) -> None:
    x.fill_(1)


def _slice():
    return torch.arange(24.0).view(4, 6)[:, :5]


# By the module that has the workaround.
SCENARIOS = {
    "pitfalls-unfold": lambda wrap: _updated(
        wrap, lambda x: x.unfold(0, 2, 2).t().mul_(2).sum(), torch.arange(1.0, 6.0)
    ),
    "pitfalls-reshape": lambda wrap: _updated(
        wrap, lambda x: x.add_(1)[:, ::2].reshape(-1).mul_(2), _slice()
    ),
    "pitfalls-foreach": lambda wrap: _gradient(wrap, _foreach_on_a_view),
    "pitfalls-detached": lambda wrap: _gradient(
        lambda fn: lambda x: wrap(fn)(x)[1], _views_of_a_detached_value
    ),
    "pitfalls-hook": lambda wrap: _gradient(lambda fn: lambda x: wrap(fn)(x)[1], _hook_on_a_view),
    "views-copy": lambda wrap: wrap(_copies_of_an_updated_slice)(_slice()),
    "views-twin": lambda wrap: wrap(_detached_twin)(torch.arange(4.0).view(2, 2).requires_grad_()),
    "mutations-offset": lambda wrap: _updated(wrap, lambda x: _fill_with_ones(x[1:]), torch.zeros(6)[2:]),
    "resize": lambda wrap: wrap(lambda x: F.interpolate(x, scale_factor=1.2))(
        torch.arange(16.0).view(1, 1, 4, 4)
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_torch_still_gets_it_wrong(name):
    if name == "pitfalls-hook" and torch.__version__ < "2.11":
        pytest.skip("Dynamo does not trace the hook")
    torch.compiler.reset()
    want = SCENARIOS[name](lambda fn: fn)
    with pytest.raises((AssertionError, RuntimeError)):
        torch.testing.assert_close(SCENARIOS[name](lambda fn: torch.compile(fn, backend="aot_eager")), want)
