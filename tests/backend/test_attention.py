"""Attention sees the masks, keys and values that it sees in eager, whatever was rewritten."""

import pytest
import torch
import torch.nn.functional as F

from tests.backend.scenarios import assert_as_eager, leaf, ramp, with_grads, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


@pytest.mark.parametrize("kind", ["learned", "padding"])
def test_attention_mask_with_an_odd_length(device, compiled, check, kind):
    """A mask built in the graph, permuted and of a length that is no multiple of 8, is accepted."""

    def fn(q, kv, table, keep):
        if kind == "learned":
            steps = torch.arange(q.shape[2], device=q.device)
            mask = table[(steps[:, None] - steps).abs()].permute(2, 0, 1)[None]
        else:
            mask = keep[:, None, None, :] & keep[:, None, :, None]
        return F.scaled_dot_product_attention(q, kv, kv, mask) + table.mean()

    def make(length):
        keep = torch.arange(length, device=device) < torch.tensor([[length], [4]], device=device)
        return *[leaf(2, 2, length, 8, device=device) for _ in range(2)], leaf(16, 2, device=device), keep

    run = compiled(fn)
    for length in (13, 10):
        check(with_grads(run), with_grads(fn), lambda: make(length), tol=1e-3)


def test_attention_rotation_outside_autocast(device, compiled, check):
    """Angles stay float32 in a region that turns autocast off; attention after it is 16-bit again."""

    def fn(x, w, positions, rates):
        q = (x @ w).unsqueeze(1)
        with torch.autocast(device, enabled=False):
            angles = positions[:, None] @ rates[None]
        q = q * angles.cos() + q.flip(-1) * angles.sin()
        return F.scaled_dot_product_attention(q, q, q, torch.zeros(7, 7, device=device))

    def under_autocast(fn):
        return with_grads(torch.autocast(device, torch.bfloat16)(fn))

    def make():
        far = torch.arange(7.0, device=device) + 4100
        w = (torch.randn(8, 8, device=device) / 4).requires_grad_()
        return leaf(2, 7, 8, device=device), w, far, torch.rand(8, device=device)

    check(under_autocast(compiled(fn)), under_autocast(fn), make, tol=8e-2)


def test_attention_complex_rotation_between_products(device, compiled, check):
    """A complex view of a fused, permuted result has the strides that it needs, also in the backward."""

    def fn(x, w, turns):
        q = F.layer_norm(x @ w, [16]).view(5, 2, 2, 8).transpose(0, 1)
        q = torch.view_as_real(torch.view_as_complex(q.unflatten(-1, (4, 2))) * turns).flatten(3)
        return torch.einsum("bihd,bjhd->bhij", q, q).softmax(-1)

    def make():
        turns = torch.polar(torch.ones(5, 1, 4, device=device), torch.randn(5, 1, 4, device=device))
        return leaf(5, 2, 6, device=device), leaf(6, 16, device=device), turns

    check(with_grads(compiled(fn)), with_grads(fn), make, tol=1e-3)


attention = F.scaled_dot_product_attention


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, target):
        torch._foreach_mul_([target], 2.0)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


WRITES = {
    "data": lambda t: t.data[..., :3].fill_(0.5),
    "foreach": lambda t: torch._foreach_clamp_min_([t], 0.5),
    "foreach_on_a_view": lambda t: torch._foreach_zero_([t.transpose(-1, -2)[..., 1, :]]),
    "overload": lambda t: torch.ops.aten._foreach_zero_.default([t]),
    "out": lambda t: torch.clamp(t.clone(), min=0.5, out=t),
    "max_norm": lambda t: (
        F.embedding(torch.arange(8, device=t.device), t.view(-1, 8), None, 0.5) if t.ndim > 2 else t
    ),
    "positional_inplace": lambda t: F.relu(t, True),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_any_operand_is_seen(device, write):
    """Also one that leaves no version, and one to the keys after the cache has copied them."""

    def fn(q):
        mask = torch.full((8, 8), -torch.inf, device=device).triu(1)
        k, v = q * 2, q * 3
        keys, values = (torch.cat([q.new_empty(0), x], 2) for x in (k, v))
        for target in (mask, keys, v):
            WRITES[write](target)
        return attention(q, keys, values, mask)

    assert_as_eager(lambda wrap: wrap(fn)(torch.randn(1, 2, 8, 8, device=device)), 1e-3)


def test_a_write_to_a_boolean_mask_through_data_is_seen(device):
    def fn(q):
        mask = torch.ones(8, 8, dtype=torch.bool, device=device).tril()
        mask.data[:, :3] = True
        return attention(q, q.flip(2), q, mask)

    assert_as_eager(lambda wrap: wrap(fn)(torch.randn(1, 2, 8, 8, device=device)), 1e-3)


def test_a_write_inside_an_autograd_function_is_seen(device):
    def fn(q, k):
        keys = torch.cat([torch.tensor([], device=device), k], 2)
        return attention(Doubles.apply(q, keys), keys, keys)

    assert_as_eager(
        lambda wrap: wrap(fn)(leaf(1, 2, 8, 8, device=device), ramp(torch.ones(1, 2, 8, 8, device=device))),
        1e-3,
    )


def test_keys_that_come_to_overlap_a_written_argument(device):
    """The cache holds the keys from before the write."""

    def fn(q, k, other):
        keys = torch.cat([torch.tensor([], device=device), k], 2)
        other.mul_(2)
        return attention(q, keys, keys)

    def scenario(wrap):
        run, (q, k, other) = wrap(fn), (torch.randn(1, 2, 8, 8, device=device) for _ in range(3))
        return run(q, k, other), run(q, k, k.view_as(k))

    assert_as_eager(scenario, 1e-3)


@pytest.mark.parametrize("how", ["no_grad", "detach_", "hook"])
def test_cached_keys_keep_their_own_history(device, how):
    """Keys that were cached under `no_grad`, or detached, pass no gradient. A hook on them runs."""

    def fn(q, k, cache):
        with torch.set_grad_enabled(how != "no_grad"):
            cache = torch.cat([cache, k], 2)
        if how == "detach_":
            cache.detach_()
        if how == "hook":
            cache.register_hook(lambda gradient: gradient * 3)
        return attention(q, cache, cache) + k

    def make():
        return *(leaf(1, 2, 8, 8, device=device) for _ in range(2)), torch.ones(1, 2, 0, 8, device=device)

    assert_as_eager(lambda wrap: with_grads(wrap(fn))(*make()), 1e-3)


def test_a_mask_from_positions_that_are_also_embedded_becomes_a_flag(device, compiled, check, graphs):
    """As in GPT-2 without a cache."""

    def fn(table):
        positions = torch.arange(8, device=device)
        q = F.embedding(positions, table)[None, None]
        return attention(q, q, q, positions <= positions[:, None])

    check(compiled(fn), fn, lambda: torch.randn(8, 8, device=device), tol=1e-3)
    assert "aten.le" not in graphs[0].fused


def test_an_expanded_causal_mask_is_not_materialised(device, compiled, graphs):
    """The check for causality must not make a value for each of batch x heads x length x length."""

    def fn(q):
        mask = torch.full((64, 64), -torch.inf, device=device).triu(1).expand(8, 32, 64, 64)
        return attention(q, q, q, mask)

    q = torch.randn(8, 32, 64, 8, device=device)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        compiled(fn)(q)
    compared = [event.input_shapes[0] for event in profile.events() if event.name == "aten::eq"]
    assert [1, 1, 64, 64] in compared and [8, 32, 64, 64] not in compared
    assert not graphs[0].fused


def test_flash_attention_is_used_only_where_torch_has_it(device, monkeypatch):
    from types import SimpleNamespace

    from fusionfe.records.attention import _suits_flash

    x = SimpleNamespace(
        is_cuda=True, device=device, shape=(1, 1, 8, 64), dtype=torch.float16, numel=lambda: 512
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for is_there in (True, False):
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: is_there)
        assert _suits_flash(x, x, x, False) == is_there
