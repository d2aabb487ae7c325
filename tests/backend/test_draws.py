"""The backward uses the random values that the forward drew, however the graph is partitioned."""

import functools

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch.autograd import grad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.backend.scenarios import leaf, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


def _assert_one_mask(run, device):
    """run(x, w) is dropout(x * w) followed by ops that keep zeros, so both show the mask."""
    x = (torch.rand(32, 32, device=device) + 0.5).requires_grad_()
    w = (torch.rand(32, 32, device=device) + 0.5).requires_grad_()
    out = run(x, w)
    out.sum().backward()
    assert 0.3 < (out == 0).float().mean() < 0.7
    wrong = int(((out == 0) != (x.grad == 0)).sum())
    assert wrong == 0, f"the backward's mask differs at {wrong} of {out.numel()} elements"


def _dropped(x, w):
    return F.dropout(x * w, 0.5) * w.exp()


@pytest.mark.parametrize("budget", [0.0, 0.05, 0.5])
def test_dropout_under_a_memory_budget(device, compiled, budget):
    """However little the partitioner may save, the backward uses the forward's mask."""
    with torch._functorch.config.patch(activation_memory_budget=budget):
        _assert_one_mask(compiled(_dropped), device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_a_compiled_dropout(device, compiled, reentrant):
    """An eager checkpoint restores the generator, and the compiled function draws the same again."""
    run = compiled(_dropped)
    _assert_one_mask(lambda x, w: checkpoint(run, x, w, use_reentrant=reentrant), device)


def test_selective_checkpoint_inside_the_graph(device, compiled):
    """A policy that saves only products recomputes dropout with the same mask."""

    def policy(_, op, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.MUST_RECOMPUTE
        )

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    _assert_one_mask(
        compiled(lambda x, w: checkpoint(_dropped, x, w, use_reentrant=False, context_fn=contexts)), device
    )


@torch.library.custom_op("fusionfe_test::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


def _scaled_by_draws(x):
    """Each part is linear in x, so that its gradient shows what it drew."""
    plain = x.detach()
    factors = [
        torch.rand(x.shape, device=x.device),
        torch.randn(x.shape, device=x.device),
        torch.rand_like(x, dtype=torch.float64).float(),
        torch.bernoulli(plain * 0.5),
        torch.empty_like(plain).exponential_(),
        torch.randint(5, x.shape, device=x.device),
        torch.randperm(x.shape[0], device=x.device),
        torch.multinomial(plain, x.shape[0], True),
        noise(plain),
    ]
    return sum(x * factor for factor in factors) + F.dropout(x, 0.3) + F.rrelu(-x, training=True)


SETTINGS = {
    "nothing": {"activation_memory_budget": 0.0},
    "little": {"activation_memory_budget": 0.1},
    "aggressive": {"aggressive_recomputation": True},
    "any_op": {"ban_recompute_not_in_allowlist": False, "ban_recompute_materialized_backward": False},
}


@pytest.mark.parametrize(
    "setting, options",
    [(name, {}) for name in SETTINGS]
    + [("nothing", {"dynamic": True}), ("nothing", {"options": {"fallback_random": True}})],
    ids=str,
)
def test_every_kind_of_draw(device, compiled, setting, options):
    x = torch.ones(64, device=device, requires_grad=True)
    with torch._functorch.config.patch(SETTINGS[setting]):
        y = compiled(_scaled_by_draws, **options)(x)
    for _ in range(2):
        torch.testing.assert_close(grad(y.sum(), x, retain_graph=True)[0], y)


def test_a_budget_saves_a_seed_for_dropout_and_allows_create_graph(device, compiled):
    x, saved = torch.ones(32, 32, device=device, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t)
    with torch._functorch.config.patch(activation_memory_budget=0.0), hooks:
        y = compiled(lambda x: F.dropout(x, 0.5) * x)(x)
    assert sorted(saved) == [1, x.numel()]
    (first,) = grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close([first, *grad(first.sum(), x)], [2 * y, 2 * y])


def test_attention_drops_the_same_weights_under_a_budget(device, compiled):
    """The result is linear in the values, so that their product with their gradient is its sum."""
    q, v = (leaf(1, 2, 16, 8, device=device) for _ in range(2))
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        y = compiled(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))(q, v)
    torch.testing.assert_close((grad(y.sum(), v)[0] * v).sum(), y.sum(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("budget", [0.0, 1.0])
def test_dropout_in_a_nested_compile_region(device, compiled, budget):
    region = torch.compiler.nested_compile_region(_dropped)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        _assert_one_mask(compiled(lambda x, w: region(x, w) * 2), device)


def _dropped_in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda t: F.dropout(t, 0.5), lambda t: t * 1, (x,))


def test_a_draw_in_a_branch_is_refused_only_if_it_is_derived(device, compiled):
    x = torch.ones(64, device=device)
    assert set(compiled(_dropped_in_a_branch)(x).tolist()) == {0, 2}
    with pytest.raises(RuntimeError, match=r"cond .*test_draws.py.* draw them outside"):
        compiled(_dropped_in_a_branch)(x.requires_grad_())


@pytest.mark.parametrize("fn, budget", [(_dropped_in_a_branch, 1.0), (lambda x: F.dropout(x, 0.5), 0.0)])
def test_torch_still_draws_again(backend, fn, budget):
    """When a case fails on each supported version, the refusal or the saving of draws can go."""
    x = torch.ones(64, requires_grad=True)
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = torch.compile(fn, backend="aot_eager")(x)
    assert not torch.equal(grad(y.sum(), x)[0], y)


def test_create_graph_with_unused_draws(device, compiled):
    """A draw that the forward drops is not taken for the next, and one for another result does no harm."""

    def fn(x):
        _unused = F.dropout(x, 0.5), torch.randn_like(x)
        other = torch.rand_like(x)
        return x.tanh() * F.dropout(torch.ones_like(x), 0.5), other

    x = leaf(64, device=device)
    y, _ = compiled(fn)(x)
    torch.testing.assert_close(grad(y.sum(), x, create_graph=True)[0], (y != 0) * 2 * (1 - x.tanh() ** 2))
