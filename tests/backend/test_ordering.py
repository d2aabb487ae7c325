"""Scans, sorts and scatters in torch's spellings, with their gradients."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan_op

aten = torch.ops.aten


def edge_softmax(x, index):
    rows = index[:, None].expand_as(x)
    terms = (x - x.new_zeros(5, 6).scatter_reduce(0, rows, x, "amax", include_self=False)[index]).exp()
    return terms / x.new_zeros(5, 6).index_add(0, index, terms)[index]


def router(x, index):
    weights, experts = x.softmax(-1).topk(3)
    return weights / weights.sum(-1, keepdim=True) * experts


FUNCTIONS = {
    "cumsum": lambda x, index: x.sin().cumsum(0).exp(),
    "cummax": lambda x, index: torch.mul(*(x * 2).round().add(x - x.detach()).cummax(0)),
    "logcumsumexp": lambda x, index: (30 * x).logcumsumexp(1),
    "sort": lambda x, index: torch.mul(*x.sort(0, descending=True)),
    "router": router,
    "edge softmax": edge_softmax,
    "embedding": lambda x, index: F.embedding(index.view(3, 4), x, padding_idx=2).sin(),
    "index_put": lambda x, index: x.index_put((index - 5, index), x[:, 0].cos(), accumulate=True),
    "index_copy": lambda x, index: x.index_copy(1, index[:1], x[:, 2:3] * 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(compiled, device, graphs, name):
    x, index = torch.randn(12, 6, device=device), torch.randint(5, (12,), device=device)
    results = []
    for run in (compiled(FUNCTIONS[name], dynamic=name in ("cumsum", "edge softmax")), FUNCTIONS[name]):
        y = run(leaf := x.clone().requires_grad_(), index)
        results.append(
            (
                y,
                *torch.autograd.grad(
                    y, leaf, torch.arange(6.0, device=device).expand_as(y) if y.shape[-1] == 6 else y.detach()
                ),
            )
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert not [x for graph in graphs for x in graph.left_to_aten if x.reason != "it runs on cpu"]


def test_rows_that_edges_pick_are_saved_once(compiled, device):
    def fn(x, weight, edges):
        return torch.zeros_like(x).index_add(0, edges[1], x.index_select(0, edges[0]) * weight[:, None])

    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((10, 8), (100,)))
    edges, saved = torch.randint(10, (2, 100), device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        result = compiled(fn)(x, weight, edges)
    assert x.shape in saved and (100, 8) not in saved
    got, want = (torch.autograd.grad(y.square().sum(), (x, weight)) for y in (result, fn(x, weight, edges)))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_router_is_two_kernels(compiled, device, graphs):
    compiled(router)(torch.randn(64, 128, device=device), None)
    (report,) = graphs[0].explain()
    assert len(report.kernels) <= 2 and not report.library_calls


def recurrence(a1, b1, a2, b2):
    return a1 * a2, torch.addcmul(b2, b1, a2)


def log_space(a1, b1, a2, b2):
    return torch.logaddexp(a1, a2), torch.where(b1 > b2, b1, b2)


def with_digamma(a1, b1, a2, b2):
    return a1 + a2, b1 + b2 + 0 * a1.digamma()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("combine", [recurrence, log_space, with_digamma])
def test_associative_scan(compiled, device, graphs, combine, dtype):
    """torch's public function gives this op, but takes only CUDA tensors."""

    def scan(a, b):
        return associative_scan_op(combine, (a.sigmoid().t(), b.t()), ())

    a, b = torch.randn(2, 5, 37, device=device, dtype=dtype)
    steps = list(zip(a.double().sigmoid().t(), b.double().t()))
    running = itertools.accumulate(steps, lambda earlier, later: combine(*earlier, *later))
    expected = [torch.stack(column).to(dtype) for column in zip(*running)]
    tolerance = 1e-5 if dtype == torch.float32 else 0.1 if combine is with_digamma else 0.02
    torch.testing.assert_close(list(compiled(scan)(a, b)), expected, rtol=tolerance, atol=tolerance)
    reasons = [x.reason for x in graphs[0].left_to_aten]
    assert reasons == (["its function is not made of element-wise ops"] if combine is with_digamma else [])
