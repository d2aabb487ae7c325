"""Traces agree with eager where fake tensors and decompositions differ from the real ops."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fusionfe.prims import TorchRefsNvfuserCapabilityMode, execute, make_traced


def under_the_mode(fn):
    def run(*args):
        with TorchRefsNvfuserCapabilityMode():
            graph = make_fx(fn)(*(x.clone() for x in args))
        return execute(graph, *args)

    return run


@pytest.mark.parametrize("wrap", [make_traced, under_the_mode])
@pytest.mark.parametrize(
    "draw",
    [lambda x: F.dropout(x, 0.5), lambda x: torch.zeros_like(x).bernoulli_()],
    ids=["dropout", "bernoulli_"],
)
def test_a_probability_of_one_half_is_not_lost(device, wrap, draw):
    kept = wrap(draw)(torch.ones(4096, device=device)) != 0
    assert 0.45 < kept.float().mean() < 0.55


@pytest.mark.parametrize("wrap", [make_traced, under_the_mode])
def test_batch_norm_of_a_permuted_input_can_be_viewed_as_in_eager(device, wrap):
    def fn(x):
        return F.batch_norm(x, None, None, training=True).contiguous().view(-1)

    x = torch.randn(5, 4, 3, device=device).transpose(0, 2)
    assert_close(wrap(fn)(x), fn(x))


def test_values_that_need_a_gradient_are_written_to_a_given_view(device):
    def step(row, weight):
        row.mul_(weight)
        return torch.autograd.grad(row.square().sum(), weight)

    results = []
    for run in (step, make_traced(step)):
        cache, weight = torch.ones(3, 4, device=device), torch.arange(4.0, device=device).requires_grad_()
        results.append((run(cache[1], weight), cache.detach()))
    assert_close(*results)


def test_history_that_reaches_another_view_is_refused(device):
    def step(row, column, weight):
        row.mul_(weight)
        return torch.autograd.grad(row.sum() + column.sum(), weight)

    cache, weight = torch.ones(4, 4, device=device), torch.zeros(4, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="several tensors on the same memory"):
        make_traced(step)(cache[1], cache[:, 1], weight)
    assert cache.all()


def test_the_base_of_a_given_view_is_refused(device):
    with pytest.raises(RuntimeError, match="_base"):
        make_traced(lambda row: row._base + 1)(torch.ones(3, 4, device=device)[1])
