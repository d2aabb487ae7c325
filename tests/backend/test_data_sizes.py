"""Work on tensors whose sizes depend on data is fused, and is right for each size, 0 and 1 included."""

import pytest
import torch
import torch.nn.functional as F

import fusionfe
from tests.backend.scenarios import leaf, with_grads, without_emulator


@pytest.fixture(autouse=True)
def _capturing():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        yield


def boolean_index(x, w):
    return (F.layer_norm(x[x[:, 0] > 0].sin() @ w, [4]) * w[0]).softmax(-1).t() * 2


def nonzero(x, w):
    found = (x > 0).nonzero()
    return (found * 2 + 1).sum() + (x[found[:, 0]] * w[0]).tanh().sum(0)


def item(x, w):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= len(x))
    return (x[:count].exp() * w[1] + torch.arange(count, device=x.device)[:, None]).sum(0)


def split_by_counts(x, w):
    count = (x[:, 0] > 0).sum()
    parts = x.split(torch.stack([count, len(x) - count]).tolist())
    return torch.cat([F.gelu(part @ w) * k for k, part in enumerate(parts, 1)])


def make(device, positive, rows=12):
    x, w = leaf(rows, 4, device=device), leaf(4, 4, device=device)
    with torch.no_grad():
        x.abs_()[positive:].neg_()
    return x, w


@without_emulator
@pytest.mark.parametrize("fn", [boolean_index, nonzero, item, split_by_counts])
def test_the_work_after_it_is_fused(device, compiled, check, graphs, no_tf32, fn):
    run = with_grads(compiled(fn))
    for positive in (5, 5, 5, 9, 0, 1, 12, 5):
        check(run, with_grads(fn), lambda: make(device, positive), tol=1e-3)
    assert len(graphs) == 2
    makers = {"aten.index", "aten.nonzero", "aten._local_scalar_dense"}
    assert {left.op for left in graphs[0].left_to_aten} <= {*makers, "aten.mm"}
    assert graphs[1].fused


def test_a_new_size_needs_no_new_kernel(device, compiled, check):
    def fn(x, w):
        return (x[x[:, 0] > 0] * w[0]).sin()

    run, counts = compiled(fn), []
    with torch.no_grad():
        for positive in (0, 1, 131, 131, 131, 133, 135, 137, 139, 141, 143):
            check(run, fn, lambda: make(device, positive, 150))
            counts.append(fusionfe.stats().compilations)
    assert counts[-1] == counts[-4]
