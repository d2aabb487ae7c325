"""What training needs of the backend: optimisers, autocast, changing shapes, checkpointing, graph breaks."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusionfe


def gradients(forward, module, *args):
    out = forward(*args)
    seed = torch.arange(out.numel(), device=out.device).cos().reshape(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, list(module.parameters()), seed)]


def small_network(device):
    layers = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)).to(device)


OPTIMIZERS = {
    "adamw": lambda p: torch.optim.AdamW(p, lr=0.1, foreach=False),
    "adamw_foreach": lambda p: torch.optim.AdamW(p, lr=0.1, foreach=True),
    "sgd_foreach": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_step(device, compiled, left_to_aten, name):
    ours = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 8), (8,)]]
    theirs = copy.deepcopy(ours)
    steps = [torch.compile(OPTIMIZERS[name](ours).step, backend="fusionfe"), OPTIMIZERS[name](theirs).step]
    for _ in range(3):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for step in steps:
            step()
        torch.testing.assert_close(ours, theirs)


def test_foreach_ops(device, compiled, check, left_to_aten):
    def fn(a, b, c, d):
        torch._foreach_addcmul_([a, b], [c, d], [c, d], [0.5, 2.0])
        torch._foreach_maximum_([c, d], 0.25)
        return *torch._foreach_norm([a, b]), *torch._foreach_pow(2.0, [c, d])

    check(compiled(fn), fn, lambda: [torch.randn(n, device=device) for n in (5, 9, 5, 9)])


def test_running_statistics_cost_no_launch(backend, device, compiled):
    """The statistics are updated by the kernel that computes them."""
    if backend == "reference":
        pytest.skip("the reference evaluator launches nothing")
    x, launches = torch.randn(4, 3, 5, 5, device=device), []
    for statistics in [(None, None), (torch.zeros(3, device=device), torch.ones(3, device=device))]:
        before = fusionfe.stats().launches
        compiled(lambda *args: F.batch_norm(*args, training=True))(x, *statistics)
        launches.append(fusionfe.stats().launches - before)
    assert launches == [1, 1]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_one_graph_serves_changing_sizes(device, compiled, graphs, left_to_aten, layout):
    left_to_aten.update(["convolution", "convolution_backward", "addmm", "mm", "as_strided_scatter"])
    reference = small_network(device).to(memory_format=layout)
    module = copy.deepcopy(reference)
    run = compiled(module, dynamic=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for shape in [(6, 3, 9, 12), (7, 3, 13, 10)]:
            x = torch.randn(shape, device=device).contiguous(memory_format=layout)
            got, want = gradients(run, module, x), gradients(reference, reference, x)
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
            torch.testing.assert_close(module.state_dict(), reference.state_dict())
    assert [graph.kind for graph in graphs] == ["forward", "backward"]


def test_backward_that_reads_only_parts_of_a_size(device, compiled):
    run = compiled(lambda x, y: (x + y).chunk(2)[0])
    for size in 5, 17:
        y = torch.ones(size, device=device, requires_grad=True)
        [gradient] = torch.autograd.grad(run(torch.ones(size, device=device), y).sum(), y)
        assert gradient.tolist() == [1] * (size - size // 2) + [0] * (size // 2)


def test_a_computed_size_of_one_broadcasts(device, compiled, check):
    def fn(x, y):
        corners = x.unflatten(0, (2, 1, -1)).diagonal(0, 1, 2)
        return (corners + corners) * y, x[: x.shape[0] // 10] * y

    run = compiled(fn, dynamic=True)
    for size in 14, 18:
        check(run, fn, lambda: [torch.randn(n, device=device) for n in (size, 9)])


def test_sizes_as_numbers_and_results(device, compiled, check, left_to_aten):
    def fn(x, n):
        rows, columns = x.shape
        scaled = x[: rows // 2, -n:] * columns**-0.5 + torch.arange(n, device=x.device)
        return scaled.reshape(-1), x.t()[n], torch.full([rows * columns], rows / n, device=x.device)

    run = compiled(fn, dynamic=True)
    for rows, columns, n in [(8, 9, 3), (13, 6, 4)]:
        check(run, fn, lambda: (torch.randn(rows, columns, device=device), n))


def test_autocast(device, compiled, left_to_aten):
    left_to_aten.update(["addmm", "mm"])
    module = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 8), nn.Softmax(1))
    module, x = module.to(device), torch.randn(6, 16, device=device)
    under_autocast = torch.autocast(device, torch.bfloat16)
    got, want = (gradients(under_autocast(forward), module, x) for forward in (compiled(module), module))
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.02)


def test_compiled_autograd(device):
    model = torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.ReLU()).to(device)
    x = torch.randn(3, 6, device=device)
    want = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: model(x).sum().backward(), backend="fusionfe")()
    torch.compiler.reset()
    torch.testing.assert_close([p.grad for p in model.parameters()], want)


def test_graph_break(device, compiled, graphs, left_to_aten):
    module = nn.LayerNorm(8).to(device)

    def fn(x):
        y = module(x).sin()
        return module(y * 2) if y.sum() > -1e9 else y

    x = torch.randn(4, 8, device=device)
    got = gradients(torch.compile(fn, backend="fusionfe"), module, x)
    torch.testing.assert_close(got, gradients(fn, module, x), rtol=1e-4, atol=1e-5)
    assert [graph.kind for graph in graphs] == ["forward", "forward", "backward", "backward"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_under_checkpointing(device, compiled, left_to_aten, dynamic):
    """The backward draws the forward's masks again, and saves nothing as large as one."""

    def fn(x):
        return checkpoint(lambda t: F.dropout(t, 0.25) + 4 * F.dropout(t, 0.5), x, use_reentrant=False)

    run, saved = compiled(fn, dynamic=dynamic), []
    x = torch.ones(96, 128, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        out = run(x)
    torch.testing.assert_close(torch.autograd.grad(out, x, torch.ones_like(out))[0], out)
    assert saved == [1, 1]
    first, second = out % 8 > 1, out >= 8
    for event, probability in [(first, 0.75), (second, 0.5), (first & second, 0.375)]:
        assert abs(event.float().mean() - probability) < 0.02
    for dim in (0, 1):
        assert abs((second == second.roll(1, dim)).float().mean() - 0.5) < 0.02
    assert not torch.equal(run(x), out)


def test_other_random_ops_under_checkpointing(device, compiled):
    run = compiled(lambda x: checkpoint(lambda t: t * torch.randn_like(t), x, use_reentrant=False))
    x = torch.ones(50, device=device, requires_grad=True)
    out = run(x)
    torch.testing.assert_close(torch.autograd.grad(out, x, torch.ones_like(out))[0], out)


def test_equal_random_ops_draw_apart(device, compiled, left_to_aten):
    def fn(x):
        draws = [torch.randn_like, torch.rand_like, lambda t: torch.empty_like(t).normal_()]
        draws += [lambda t: torch.normal(t.detach(), 1.0), lambda t: torch.empty_like(t).exponential_()]
        return [x * (draw(x) - draw(x)) for draw in draws]

    assert all(
        out.count_nonzero() > 90 for out in compiled(fn)(torch.ones(100, device=device).requires_grad_())
    )


def test_saved_tensors_are_freed_during_the_backward(backend, device, compiled):
    if backend == "reference":
        pytest.skip("the reference evaluator keeps its inputs")
    saved, alive = [], []

    @torch.library.custom_op("fusionfe_test::count_alive", mutates_args=())
    def count_alive(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(storage() is not None for storage in saved))
        return x.clone()

    count_alive.register_fake(torch.empty_like)
    count_alive.register_autograd(lambda _, grad: count_alive(grad))
    weight = torch.randn(8, 8, device=device)
    run = compiled(lambda x: ((count_alive(x) @ weight).sin() @ weight).sin())

    def remember(t):
        saved.extend([weakref.ref(t.untyped_storage())] if t.shape == (4, 8) else [])
        return t

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda t: t):
        loss = run(torch.randn(4, 8, device=device, requires_grad=True)).sum()
    loss.backward()
    assert len(saved) == 2
    assert alive[-1] == 0


def test_repeated_layers_compile_once(backend, device, compiled):
    if backend == "reference":
        pytest.skip("the reference evaluator compiles nothing")
    counts = []
    for depth in (2, 6):
        layers = [m for _ in range(depth) for m in (nn.Linear(56, 56), nn.LayerNorm(56), nn.Softsign())]
        module, before = nn.Sequential(*layers).to(device), fusionfe.stats().compilations
        with torch.no_grad():
            compiled(module)(torch.randn(3, 56, device=device))
        counts.append(fusionfe.stats().compilations - before)
    assert counts[0] <= 1 and counts[1] == 0


def _queue(x, w):
    scores = (x.clone() * w).sin()
    x[0] = scores[1].detach()
    return scores


OLD_VALUES = {
    "a cloned queue": _queue,
    "a recomputed operand": lambda x, w: (((x + 1) * w).sin(), x.add_(1))[0],
    "a part": lambda x, w: ((x[1:].clone() * w).sin(), x[1].zero_())[0],
    "an in-place product": lambda x, w: x.mul_(w).sin(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("name", OLD_VALUES)
def test_backward_sees_the_old_value_of_an_updated_input(
    backend, device, compiled, name, needs_grad, dynamic
):
    if backend == "emulator" and (dynamic or needs_grad):
        pytest.skip("the reference evaluator shows as much, sooner")

    def run(fn):
        torch.manual_seed(0)
        leaves = [
            torch.randn(n, 8, device=device, requires_grad=grad) for n, grad in [(1, True), (3, needs_grad)]
        ]
        x = leaves[1] * 1
        y = fn(x, leaves[0])
        return y, x, *torch.autograd.grad(y.sum(), leaves[: 1 + needs_grad])

    torch.testing.assert_close(run(compiled(OLD_VALUES[name], dynamic=dynamic)), run(OLD_VALUES[name]))


def test_gradient_through_a_result_whose_elements_overlap(device, compiled):
    def fn(x):
        return (x * 2).unfold(0, 2, 1)

    x, seed = torch.ones(4, 3, device=device, requires_grad=True), torch.randn(3, 3, 2, device=device)
    torch.testing.assert_close(*(torch.autograd.grad(run(x), x, seed) for run in (compiled(fn), fn)))


def test_a_checkpointed_dropout_where_nothing_needs_a_gradient(device, compiled):
    def fn(x):
        return checkpoint(lambda a: F.dropout(a + 2, 0.5), x, use_reentrant=False)

    kept = compiled(fn)(torch.zeros(4096, device=device))
    assert set(kept.tolist()) == {0, 4} and 0.45 < (kept != 0).float().mean() < 0.55


def test_scores_are_saved_in_16_bits_under_a_mask_that_layers_share(device, compiled):
    """Their softmax in float32, which eager saves, is twice as large."""

    def fn(x, seen):
        mask = torch.where(seen, 0.0, -1e9)
        for _ in range(3):
            x = (x @ x.mT / 8 + mask).softmax(-1).to(x.dtype) @ x
        return x

    x = torch.randn(8, 64, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    seen, saved = torch.ones(64, 64, device=device, dtype=torch.bool).tril(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = compiled(fn)(x, seen)
    assert {t.dtype for t in saved if t.numel() == 8 * 64 * 64} == {torch.bfloat16}
    got, want = (torch.autograd.grad(y.sum(), x)[0].float() for y in (result, fn(x, seen)))
    assert (got - want).norm() < 0.03 * want.norm()
