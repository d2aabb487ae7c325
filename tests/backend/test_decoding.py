"""Attention with a few queries is a generated kernel, with whatever makes its keys and values."""

import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fusionfe
from fusionfe.backend.passes import attention as passes
from fusionfe.executor.runtime import target_named
from fusionfe.executor.schedule.attention import attention_roles, attention_tilings, team_lanes
from fusionfe.options import DEFAULT

F16, BF16 = torch.float16, torch.bfloat16
attention = F.scaled_dot_product_attention

pytestmark = pytest.mark.usefixtures("_as_on_a_gpu")


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(passes, "_has_fused_kernels", lambda result: result.itemsize == 2)


def operands(device, batch, heads, key_heads, queries, keys, depth, width=None, dtype=BF16):
    shapes = (heads, queries, depth), (key_heads, keys, depth), (key_heads, keys, width or depth)
    return [torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes]


def check(run, fn, inputs, backend, launches=None):
    """Against float64, to one rounding of the result."""
    run(*inputs)
    before = fusionfe.stats()
    got, after = run(*inputs), fusionfe.stats()
    want = fn(*(x.double() if x.is_floating_point() else x for x in inputs))
    slack = torch.finfo(got.dtype).eps * (4 if backend == "reference" else 0.51)
    torch.testing.assert_close(
        got.double(), want, rtol=slack, atol=slack if backend == "reference" else 1e-5, equal_nan=True
    )
    if backend != "reference":
        assert after.library_calls == before.library_calls
        assert after.launches - before.launches in ([launches] if launches else [1, 2])
    return got


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 2, 2, 1, 64, 64),
        (2, 8, 2, 1, 77, 128),
        (3, 2, 2, 3, 1, 8),
        (1, 6, 2, 1, 130, 80),
        (2, 2, 1, 2, 33, 192, 128),
        (1, 2, 2, 4, 19, 24, 256),
        (1, 8, 1, 2, 40, 32),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_heads_and_widths(backend, device, compiled, sizes, dtype):
    def fn(q, k, v):
        return attention(q, k, v, enable_gqa=sizes[1] != sizes[2])

    check(compiled(fn), fn, operands(device, *sizes, dtype=dtype), backend, launches=1)


@pytest.mark.parametrize("keys", [1024, 1237])
def test_long_rows_of_keys_are_split_over_blocks(backend, device, compiled, keys):
    """Whole chunks are hidden, as in a static cache that has just been begun."""

    def fn(q, k, v, seen):
        return attention(q, k, v, seen, scale=0.3, enable_gqa=True)

    seen = torch.arange(keys, device=device) < torch.tensor([[[[5]]], [[[keys]]]], device=device)
    check(compiled(fn), fn, [*operands(device, 2, 2, 1, 1, keys, 128), seen], backend, launches=2)


@pytest.mark.parametrize("kind", ["boolean", "infinite", "least", "by head"])
def test_masks(backend, device, compiled, kind):
    seen = torch.rand(2, 1, 2, 50, device=device) < 0.5
    seen[..., 20] = True
    hidden = torch.finfo(BF16).min if kind == "least" else -torch.inf
    mask = {"boolean": seen, "by head": torch.randn(1, 3, 1, 50, device=device).to(BF16)}.get(
        kind, torch.where(seen, 0, hidden).to(BF16)
    )
    check(compiled(attention), attention, [*operands(device, 2, 3, 3, 2, 50, 16), mask], backend, launches=1)


@pytest.mark.parametrize("keys", [20, 1100])
def test_a_hidden_row_gives_zeros_and_nan_stays_in_its_head(backend, device, compiled, keys):
    q, k, v = operands(device, 1, 3, 3, 1, keys, 64)
    k[0, 1, 7, 3] = torch.nan
    seen = (torch.arange(3, device=device) > 0).view(1, 3, 1, 1).repeat(1, 1, 1, keys)
    if backend != "reference":
        got = check(compiled(attention), attention, [q, k, v, seen], backend)
        assert not got[0, 0].any() and got[0, 1].isnan().all() and got[0, 2].isfinite().all()


def repeated(x):
    return x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2)


CACHES = {
    "repeated heads": lambda q, k, v, codes, pages: attention(q, repeated(k), repeated(v)),
    "8 bits": lambda q, k, v, codes, pages: attention(
        q, codes.to(q.dtype) * 0.0625, codes.flip(2).to(q.dtype) * 0.25, enable_gqa=True
    ),
    "pages": lambda q, k, v, codes, pages: attention(q, k[:, :, pages], v[:, :, pages], enable_gqa=True),
    "appended": lambda q, k, v, codes, pages: attention(
        q, torch.cat([k, v[:, :, :1]], 2), torch.cat([v, k[:, :, :1]], 2), enable_gqa=True
    ),
}


@pytest.mark.parametrize("name", CACHES)
def test_keys_and_values_are_read_where_they_lie(backend, device, compiled, name):
    codes = torch.randint(-20, 20, (2, 2, 40, 32), device=device, dtype=torch.int8)
    inputs = [*operands(device, 2, 8, 2, 1, 40, 32), codes, torch.randint(40, [25], device=device)]
    check(compiled(CACHES[name]), CACHES[name], inputs, backend, launches=1)


def test_lengths_and_batches_that_vary(backend, device, compiled):
    run = compiled(attention)
    for batch, keys in (2, 9), (3, 10), (2, 31), (5, 200), (2, 700), (2, 701), (3, 1500):
        check(run, attention, operands(device, batch, 2, 2, 1, keys, 128), backend)


def test_the_result_has_eagers_strides(backend, device, compiled):
    def fn(q, k, v):
        return attention(q.transpose(1, 2), k, v)

    q, k, v = operands(device, 2, 3, 3, 3, 20, 16)
    assert check(compiled(fn), fn, [q, k, v], backend).stride() == fn(q, k, v).stride()


def test_a_cache_is_written_before_it_is_read(backend, device, compiled):
    def fn(q, k, v, new, place):
        k.index_copy_(2, place, new)
        v.index_copy_(2, place, -new)
        return attention(q, k, v)

    inputs = [*operands(device, 1, 2, 2, 1, 12, 16), torch.randn(1, 2, 1, 16, device=device).to(BF16)]
    inputs.append(torch.tensor([4], device=device))
    own = [x.clone() for x in inputs]
    torch.testing.assert_close((compiled(fn)(*own), own), (fn(*inputs), inputs), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSIONFE_ATTENTION_SEEDS", "6"))))
def test_random_shapes_layouts_and_schedules(backend, device, compiled, monkeypatch, seed):
    rng = random.Random(seed)
    batch, key_heads, sharing, queries = (rng.randint(1, most) for most in (3, 3, 4, 2))
    keys, depth, width = rng.randint(1, rng.choice([9, 90, 900])), *(8 * rng.randint(1, 32) for _ in range(2))
    sizes = batch, key_heads * sharing, key_heads, queries, keys, depth, rng.choice([depth, width])
    inputs = operands(device, *sizes, dtype=rng.choice([F16, BF16]))
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) if rng.random() < 0.5 else x for x in inputs]
    seen = torch.rand(*(rng.choice([1, n]) for n in inputs[0].shape[:3]), keys, device=device) < 0.7
    seen[..., rng.randrange(keys)] = True

    def force(nest, default):
        if nest.attentions:
            roles = attention_roles(nest)
            teams = 32 * rng.randint(1, 3) // team_lanes(roles)
            tilings = attention_tilings(roles, rng.randint(1, 4), teams)
            return replace(default, tilings=tilings, batch=rng.randint(1, 8), blocks_per_sm=1)

    def fn(q, k, v, seen):
        return attention(q, k, v, seen, enable_gqa=sharing > 1)

    monkeypatch.setattr("fusionfe.options.DEFAULT", replace(DEFAULT, force=force))
    check(compiled(fn), fn, [*inputs, seen], backend)


@pytest.mark.parametrize(("card", "dtype"), [("a100", BF16), ("t4", F16)], ids=str)
def test_older_cards(backend, device, compiled, graphs, monkeypatch, card, dtype):
    """There the launch that merges the chunks of keys cannot start early."""
    monkeypatch.setattr("fusionfe.options.DEFAULT", replace(DEFAULT, planned_for=target_named(card)))
    check(compiled(attention), attention, operands(device, 1, 2, 2, 1, 1237, 128, dtype=dtype), backend, 2)
    kernels = [kernel for report in graphs[0].explain() for kernel in report.kernels]
    assert len(kernels) == 2 and not any("await_earlier" in kernel.source for kernel in kernels)


def test_long_work_on_stored_keys_stays_with_torch(compiled, graphs):
    """Keys that are computed would first have to be written out for it."""
    q, k, v = operands("cpu", 16, 8, 8, 1, 2048, 128)
    compiled(lambda: attention(q, k[:], v))()
    compiled(lambda: attention(q, k * 2, v))()
    assert [[x.op == "fusionfe.attend" for x in graph.left_to_aten] for graph in graphs] == [[False], [True]]


@pytest.mark.parametrize("why", ["gradient", "causal", "many queries"])
def test_the_rest_stays_with_torch(device, compiled, graphs, why):
    def fn(q, k, v):
        return attention(q, k, v, is_causal=why == "causal")

    q, k, v = operands(device, 1, 2, 2, 17 if why == "many queries" else 2, 24, 16)
    got = compiled(fn)(q, k, v.requires_grad_(why == "gradient"))
    torch.testing.assert_close(got, fn(q, k, v), rtol=2e-2, atol=2e-2)
    assert got.requires_grad == v.requires_grad
    assert any("scaled_dot_product" in x.op for x in graphs[0].left_to_aten)


def under_autocast(q, k, v, mask):
    with torch.autocast(q.device.type, q.dtype):
        return attention(q.float() * 2, k, v.float(), mask.float())


def in_a_branch(q, k, v, mask):
    return torch.cond(mask.sum() < 1e4, attention, lambda *given: attention(*given) * 2, (q, k, v))


CALLS = {
    "under autocast": under_autocast,
    "in a branch": in_a_branch,
    "one head of keys": lambda q, k, v, mask: attention(q, k[:, :1], v[:, :1], mask),
    "keys that all sequences share": lambda q, k, v, mask: attention(q, k[:1], v[:1], mask),
    "expanded values": lambda q, k, v, mask: attention(q, k, v[:1, :, :1].expand_as(v), mask),
    "keys of zeros": lambda q, k, v, mask: attention(q, torch.zeros_like(k), v, mask),
    "keys that are the values": lambda q, k, v, mask: attention(q, k, k, scale=2),
    "by keyword": lambda q, k, v, mask: attention(query=q, key=k, value=v, attn_mask=mask, dropout_p=0.0),
    "a result that is updated": lambda q, k, v, mask: attention(q, k, v).mul_(3).add_(q),
    "a result that is reduced": lambda q, k, v, mask: attention(q, k, v).float().square().mean(-1),
    "twice": lambda q, k, v, mask: attention(attention(q, k, v), v, k) + attention(q, k, v, mask),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_ways_to_call_it(device, compiled, name):
    inputs = [*operands(device, 2, 2, 2, 1, 24, 16, dtype=F16), torch.randn(1, 24, device=device, dtype=F16)]
    with torch.inference_mode():
        torch.testing.assert_close(compiled(CALLS[name])(*inputs), CALLS[name](*inputs), rtol=1e-2, atol=1e-2)
