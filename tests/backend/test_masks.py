"""Attention gets a fused kernel, without the mask if it can, and gives eager's values either way."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusionfe import torch_private
from fusionfe.backend.passes import attention as constant_masks
from fusionfe.backend.passes import masks
from fusionfe.fx import attention as forms
from fusionfe.torch_private import compiling
from tests.backend.scenarios import leaf, with_grads, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]
attention = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _trace_anew(monkeypatch):
    """The cache's key does not know of what these tests patch."""
    monkeypatch.setattr(compiling, "may_cache_trace", lambda: False)


def kernel_calls(run, *args):
    """For each call of a fused kernel: whether it had a mask, and whether it was causal."""
    found = []

    def watch(op, args, kwargs):
        for first, inner in enumerate([op, *args[:2]]):  # A checkpoint wraps the op in another.
            if torch_private.is_op_overload(inner) and "_scaled_dot_product" in str(inner):
                named = torch_private.bound_arguments(inner, args[first:], kwargs)
                has_mask = named.get("attn_mask", named.get("attn_bias")) is not None
                found.append((has_mask, bool(named.get("is_causal"))))
        return op(*args, **kwargs)

    with torch_private.intercepting_ops(watch):
        run(*args)
    return found


MASKED, PLAIN, CAUSAL = (True, False), (False, False), (False, True)


def sequences(i):
    numbers = (torch.diff(i, prepend=i[:1] - 1) != 1).cumsum(0)
    return (i <= i[:, None]) & numbers.__eq__(numbers[:, None])


@pytest.mark.parametrize(
    ("spell", "expected"),
    [
        (lambda i: (i[:, None] >= 0).expand(2, 1, 16, 16), PLAIN),
        (lambda i: torch.zeros(1, 16, device=i.device), PLAIN),
        (sequences, CAUSAL),
        (lambda i: (i > i[:, None]) * torch.finfo(torch.float32).min, CAUSAL),
        (lambda i: (i > i[:, None]) * -4.0, MASKED),
        (lambda i: sequences(i % 8), MASKED),
    ],
)
def test_constant_masks(device, compiled, check, spell, expected):
    def fn(q):
        return attention(q, q, q, spell(torch.arange(16, device=device)))

    run, make = compiled(fn), lambda: torch.randn(2, 2, 16, 8, device=device)
    check(run, fn, make, tol=1e-3)
    assert kernel_calls(run, make()) == [expected]


@pytest.fixture
def any_size(monkeypatch):
    for name in ("_FEWEST_FLOPS_AHEAD", "_FEWEST_ATTENTION_FLOPS", "_FEWEST_USES"):
        monkeypatch.setattr(masks, name, 0)


def two_layers(x, w, keep, is_causal, wrap=lambda fn, *args: fn(*args), dropout=0.0):
    i = torch.arange(x.shape[2], device=x.device)
    mask = keep[:, None, None, :] & ((i <= i[:, None]) | ~is_causal)
    for _ in range(2):
        x = wrap(lambda x, mask: attention(x @ w, x, x, mask, dropout), x, mask)
    return x


def inputs(device, dtype, length, padding, is_causal):
    keep = torch.arange(length, device=device) < torch.tensor([[length], [length - padding]], device=device)
    x, w = leaf(2, 2, length, 16, device=device, dtype=dtype), torch.randn(16, 16, device=device) / 4
    return x, w.to(dtype).requires_grad_(), keep, torch.tensor(is_causal, device=device)


@pytest.mark.parametrize("how", ["training", "inference", "dynamic", "checkpoint", "float32"])
def test_each_call_looks_at_its_mask(device, compiled, check, any_size, how):
    def fn(*args):
        if how == "checkpoint":
            return two_layers(*args, lambda fn, *args: checkpoint(fn, *args, use_reentrant=False))
        return two_layers(*args)

    dtype = torch.float16 if device == "cuda" and how != "float32" else torch.float32
    wrap = torch.no_grad() if how == "inference" else with_grads
    run = wrap(compiled(fn, dynamic=how == "dynamic"))
    for padding, is_causal, expected in (
        (0, True, CAUSAL),
        (1, True, MASKED),
        (0, False, PLAIN),
        (3, False, MASKED),
    ):
        case = device, dtype, 24 + 8 * padding * (how == "dynamic"), padding, is_causal
        check(run, wrap(fn), lambda: inputs(*case), tol=5e-2 if dtype == torch.float16 else 1e-3)
        calls = kernel_calls(run, *inputs(*case))
        assert set(calls) == {expected} and len(calls) == {"inference": 2, "checkpoint": 6}.get(how, 4)


def test_each_backward_has_the_answer_of_its_own_forward(device, compiled, check, any_size):
    def both(fn):
        return with_grads(lambda x, w, keep, flag: fn(x, w, keep, flag) + 2 * fn(x, w, keep, ~flag))

    make = lambda: inputs(device, torch.float32, 16, 0, True)  # noqa: E731
    check(both(compiled(two_layers)), both(two_layers), make, tol=1e-3)


def test_dropout_is_the_same_in_both_halves(device, compiled, any_size):
    """The result is linear in the values, so the gradient gives it back only under the forward's dropout."""
    if device == "cpu":
        pytest.skip("the CPU's fused kernel has no dropout")
    q, v = (leaf(2, 2, 64, 16, device=device, dtype=torch.float16) for _ in range(2))
    run = compiled(lambda v, mask: attention(q, q, v, mask, 0.5).float().square().sum())
    mask = torch.ones(64, 64, dtype=torch.bool, device=device).tril()
    (gradient,) = torch.autograd.grad(total := run(v, mask), v)
    torch.testing.assert_close((gradient.float() * v).sum() / 2, total, rtol=5e-3, atol=0)
    assert kernel_calls(run, v, mask) == [CAUSAL]


def test_a_captured_call_keeps_the_mask(device, compiled, any_size):
    if device == "cpu":
        pytest.skip("needs CUDA graphs")
    run, args, graph = (
        compiled(two_layers),
        inputs(device, torch.float16, 32, 0, True),
        torch.cuda.CUDAGraph(),
    )
    with torch.no_grad():
        run(*args), two_layers(*args)
        with torch.cuda.graph(graph):
            result = run(*args)
        args[2][:, 20:] = False
        graph.replay()
        torch.testing.assert_close(result, two_layers(*args), rtol=2e-2, atol=2e-2)


def test_the_host_does_not_wait_for_small_layers(device, compiled):
    run, args = compiled(two_layers), inputs(device, torch.float32, 16, 0, True)
    run(*args)
    assert kernel_calls(run, *args) == [MASKED] * 2


@pytest.mark.parametrize("options", [{"batch_invariant": True}, {"triton.cudagraphs": True}])
def test_settings_that_keep_the_mask(device, compiled, graphs, any_size, options):
    compiled(two_layers, options=options)(*inputs(device, torch.float32, 16, 0, True))
    assert graphs and not any("waits" in x.reason for graph in graphs for x in graph.left_to_aten)


def test_a_learned_mask_of_zeros_gets_its_gradient(device, compiled, check, any_size):
    def fn(q, bias):
        return attention(q, q, q, bias * 2)

    make = lambda: (leaf(1, 2, 16, 8, device=device), torch.zeros(16, 16, device=device).requires_grad_())  # noqa: E731
    check(with_grads(compiled(fn)), with_grads(fn), make, tol=1e-3)


def blind_rows(device):
    return (torch.arange(16, device=device) % 3 > 0)[:, None].expand(2, 1, 16, 16)


# The shapes of query, key and value, and the other arguments.
FORMS = {
    "three_dims": ([(3, 16, 8)] * 3, lambda device: {"is_causal": True}),
    "five_dims": ([(2, 3, 2, 16, 8)] * 3, lambda device: {"attn_mask": blind_rows(device)[:, None]}),
    "shared_keys": ([(2, 2, 16, 8), (1, 2, 16, 8), (1, 2, 16, 8)], lambda device: {"scale": 0.3}),
    "expanded_mask": ([(2, 2, 16, 8)] * 3, lambda device: {"attn_mask": blind_rows(device)}),
    "odd_grouped_heads": (
        [(2, 4, 16, 10), (2, 2, 13, 10), (2, 2, 13, 6)],
        lambda device: {"attn_mask": torch.arange(13, device=device)[None] % 4 > 0, "enable_gqa": True},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_torch_computes_in_float32(device, compiled, graphs, monkeypatch, form):
    if device == "cpu":  # It has a fused kernel too, which takes the second form that is asked about.
        answers = iter([False, True] * 4)
        monkeypatch.setattr(constant_masks, "_has_fused_kernels", lambda result: True)
        monkeypatch.setattr(forms, "_has_kernel", lambda *_: next(answers))
    shapes, given = FORMS[form][0], FORMS[form][1](device)
    operands = [leaf(*shape, device=device, dtype=torch.float16) for shape in shapes]

    def fn(q, k, v):
        return attention(q, k, v, **given)

    got = with_grads(compiled(fn))(*operands)
    want = with_grads(fn)(*(x.detach().double().requires_grad_() for x in operands))
    torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2, check_dtype=False)
    assert got[0].is_contiguous()
    assert all("attention" in x.op for graph in graphs for x in graph.left_to_aten)
