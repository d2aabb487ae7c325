"""A linear layer and its loss run in chunks, give eager's values, and store no whole matrix of logits."""

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F

from fusionfe import torch_private
from fusionfe.backend.cudagraphs import section
from fusionfe.backend.passes import logits
from fusionfe.backend.passes.logits import loop, overwriting
from fusionfe.torch_private import compiling
from tests.backend import simulated_graphs
from tests.backend.memory import peak_bytes, with_kernels
from tests.backend.scenarios import leaf, ramp, with_grads, without_emulator

BATCH, LENGTH, WIDTH, CLASSES = 5, 14, 4, 67


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(compiling, "may_cache_trace", lambda: False)  # Its key does not know of these.
    for name in ("_LEAST_SAVING", "_SAVING_WORTH_CHUNKS", "_SAVING_WORTH_A_FOURTH_PRODUCT"):
        monkeypatch.setattr(logits, name, -(10**9))
    monkeypatch.setattr(loop, "_FEWEST_ROWS", 16)
    monkeypatch.setattr(loop, "_FEWEST_ELEMENTS", 1)


def make(device, dtype=torch.float32):
    labels = torch.randint(CLASSES, [BATCH, LENGTH], device=device)
    labels[1, 3:] = -100
    sizes = (BATCH, LENGTH, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    return *(leaf(*shape, device=device, dtype=dtype) for shape in sizes), labels


def products(graphs):
    return [sum("mm" in x.op for x in graph.left_to_aten) for graph in graphs]


def entropy(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def weights(z):
    return torch.arange(CLASSES, device=z.device) % 3 + 0.5


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


# Each with the products in the forward and in the backward.
AT_ONCE, AGAIN, WHOLE = [12, 0], [4, 12], [1, 2]
LOSSES = {
    "mean": (entropy, AT_ONCE),
    "weighted_smooth_sum": (
        lambda z, y: entropy(z, y, weight=weights(z), label_smoothing=0.1, reduction="sum"),
        AT_ONCE,
    ),
    "weighted_mean": (lambda z, y: entropy(z, y, weight=weights(z)), AT_ONCE),
    "a_class_ignored": (lambda z, y: entropy(z, y % 3, ignore_index=1), AT_ONCE),
    "capped_smooth": (lambda z, y: entropy(3 * torch.tanh(z / 3), y, label_smoothing=0.2), AT_ONCE),
    "shifted": (lambda z, y: entropy(z[:, :-1].contiguous(), y[:, 1:]), [9, 0]),
    "masked_by_hand": (lambda z, y: (entropy(z, y, reduction="none") * (y.flatten() % 2)).sum() / 7, AT_ONCE),
    "with_z_loss": (lambda z, y: entropy(z, y) + 0.1 * z.logsumexp(-1).square().mean(), AT_ONCE),
    "perplexity": (lambda z, y: (entropy(z, y) / 4).exp(), AT_ONCE),
    "several_labels": (
        lambda z, y: z.log_softmax(-1).gather(-1, torch.stack([y, y + 1], -1) % 9).mean(),
        AT_ONCE,
    ),
    "last_classes_dropped": (lambda z, y: entropy(z[..., :60], y % 60), AT_ONCE),
    "neighbours_added": (lambda z, y: entropy(z[..., 1:] + z[..., :-1], y % 60), AT_ONCE),
    "own_best_label": (lambda z, y: entropy(z, z.argmax(-1)), AT_ONCE),
    "each_row": (lambda z, y: entropy(z, y, reduction="none"), AGAIN),
    "each_row_weighted_smooth": (
        lambda z, y: entropy(z, y, weight=weights(z), label_smoothing=0.1, reduction="none"),
        AGAIN,
    ),
    "clipped_gradient": (lambda z, y: entropy(Clipped.apply(z), y), AGAIN),
    "rows_weigh_each_other": (lambda z, y: entropy(z, y, reduction="none").logsumexp(0), WHOLE),
    "columns_too": (lambda z, y: entropy(z, y) + z.flatten(0, 1).logsumexp(0).mean(), WHOLE),
    "logits_returned": (lambda z, y: z * entropy(z, y), WHOLE),
}


@without_emulator
@pytest.mark.parametrize("name", LOSSES)
def test_losses(device, compiled, check, graphs, name):
    loss, expected = LOSSES[name]

    def fn(x, w, bias, y):
        return loss(F.linear(x, w, bias), y)

    def scaled(fn):
        return with_grads(lambda *args: fn(*args) * -2.5)

    check(scaled(compiled(fn)), scaled(fn), lambda: make(device))
    assert products(graphs) == expected


@without_emulator
@pytest.mark.parametrize("name", ["mean", "each_row"])
@pytest.mark.parametrize("budget", [1.0, 0.5, 0.01, 0.0])
def test_a_small_saving_is_taken_only_under_a_memory_budget(
    device, compiled, check, graphs, monkeypatch, name, budget
):
    monkeypatch.setattr(logits, "_SAVING_WORTH_CHUNKS", 1 << 30)
    monkeypatch.setattr(logits, "_SAVING_WORTH_A_FOURTH_PRODUCT", 1 << 30)

    def fn(x, w, bias, y):
        wide = w.repeat(20, 1) / 30  # Its product takes far more memory than the logits.
        hidden = F.layer_norm((x @ wide.T).sin() @ wide, [WIDTH])
        return LOSSES[name][0](F.linear(hidden, w, bias), y)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        check(with_grads(compiled(fn)), with_grads(fn), lambda: make(device), tol=1e-3)
    assert (products(graphs)[0] > 3) == (budget < 1)


@without_emulator
def test_classes_that_are_padded_for_cublas(device, compiled, graphs):
    def fn(x, w, bias, y):
        with torch.autocast(device, torch.bfloat16):
            return F.cross_entropy(F.linear(x / 16, w, bias).float(), y)

    args = [leaf(*shape, device=device) for shape in [(256, 256), (1031, 256), (1031,)]]
    y = torch.randint(1031, [256], device=device)
    exact = with_grads(fn)(*(x.detach().double().requires_grad_() for x in args), y)
    gradients = with_grads(compiled(fn))(*args, y)[1:], with_grads(fn)(*args, y)[1:], exact[1:]
    for got, eagers, want in zip(*gradients):
        assert (got - want).norm() <= 2 * (eagers - want).norm()
    assert products(graphs) == [48, 0] and "aten.constant_pad_nd" in graphs[0].fused


@without_emulator
def test_nothing_as_large_as_the_logits_is_made(device, compiled):
    def fn(x, w, bias, y):
        return entropy(F.linear(x, w, bias), y)

    sizes = []

    def watch(op, args, kwargs):
        result = op(*args, **kwargs)
        sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
        return result

    for run in (with_grads(compiled(fn)), torch.no_grad()(compiled(fn))):
        args = make(device)
        torch.testing.assert_close(run(*args), with_grads(fn)(*args) if not sizes else fn(*args))
        with torch_private.intercepting_ops(watch):
            run(*args)
    assert max(sizes) == 18 * CLASSES


@with_kernels
@pytest.mark.parametrize("name", ["mean", "each_row"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_one_chunk_is_held_at_a_time(device, compiled, monkeypatch, name, has_gradients):
    # A chunk is too large to be kept as a spare temporary, and its products too wide to become our kernels.
    rows, width, classes = 1024, 24, 520
    monkeypatch.setattr(loop, "_FEWEST_ROWS", rows)

    def fn(x, w, bias, y):
        return LOSSES[name][0](F.linear(x, w, bias), y)

    args = [leaf(*shape, device=device) for shape in [(3, rows, width), (classes, width), (classes,)]]
    args.append(torch.randint(classes, [3, rows], device=device))
    run, eager = map(with_grads if has_gradients else torch.no_grad(), (compiled(fn), fn))
    assert peak_bytes(lambda: run(*args), device) < 1.75 * rows * classes * 4
    torch.testing.assert_close(run(*args), eager(*args), rtol=1e-4, atol=1e-4)


@without_emulator
@pytest.mark.parametrize(
    "name", ["mean", "capped_smooth", "shifted", "own_best_label", "neighbours_added", "each_row"]
)
def test_writing_over_the_logits_takes_no_further_pass(device, compiled, graphs, monkeypatch, name):
    rows, width, classes = 256, 64, 16384
    monkeypatch.setattr(loop, "_FEWEST_ROWS", rows)

    def fn(x, w, y):
        return LOSSES[name][0](F.linear(x, w), y)

    def planned_bytes():
        torch.compiler.reset()
        graphs.clear()
        args = leaf(2, rows, width, device=device), leaf(classes, width, device=device)
        with_grads(compiled(fn))(*args, torch.randint(classes, [2, rows], device=device))
        return sum(report.nbytes for graph in graphs for report in graph.explain())

    in_place = planned_bytes()
    monkeypatch.setattr(overwriting, "find_gradient", lambda *_: None)
    assert 0 < in_place < planned_bytes() + rows * classes


class LateLookup(torch.autograd.Function):
    """A loss whose backward looks up a probability after it has made the logits' gradient."""

    @staticmethod
    def forward(ctx, x, w, scale, y):
        z = x @ w.T
        total = z.logsumexp(-1, keepdim=True)
        ctx.save_for_backward(x, w, z - total, y)
        return total.sum() + scale.sum()

    @staticmethod
    def backward(ctx, gradient):
        x, w, logarithms, y = ctx.saved_tensors
        slopes = logarithms.exp() * gradient
        return slopes @ w, slopes.T @ x, logarithms.gather(-1, y) * gradient, None


@without_emulator
def test_a_lookup_after_the_gradient_sees_the_logits(device, compiled, check, graphs):
    def fn(x, w, scale, y):
        return LateLookup.apply(x, w, scale, y)

    def args():
        floats = (leaf(*shape, device=device) for shape in [(64, WIDTH), (CLASSES, WIDTH), (64, 1)])
        return *floats, torch.randint(CLASSES, [64, 1], device=device)

    check(with_grads(compiled(fn)), with_grads(fn), args)
    assert products(graphs) == AT_ONCE


@without_emulator
def test_tied_weights_and_accumulated_gradients(device, compiled, check, graphs):
    def fn(w, bias, y):
        return entropy(F.linear(F.embedding(y.roll(1, 1) % CLASSES, w).tanh(), w, bias), y)

    def accumulating(fn):
        def run(_, w, bias, y):
            # All the forwards come first, so none may write to what another has saved.
            losses = [fn(w, bias, y.roll(step, 0) // (step + 1) % CLASSES) for step in range(4)]
            for step, loss in enumerate(losses):
                (loss / (step + 1)).backward()
            return *losses, w.grad, bias.grad

        return run

    check(accumulating(compiled(fn)), accumulating(fn), lambda: make(device))
    assert products(graphs) == AT_ONCE


@without_emulator
@pytest.mark.parametrize("frozen", [0, 1], ids=["input", "weight"])
def test_a_frozen_operand(device, compiled, check, graphs, frozen):
    def fn(x, w, bias, y):
        return entropy(F.linear(x, w, bias), y)

    def args():
        return [x.detach() if place == frozen else x for place, x in enumerate(make(device))]

    check(with_grads(compiled(fn)), with_grads(fn), args)
    assert products(graphs) == [8, 0]


@without_emulator
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_all_labels_ignored(device, compiled, check, reduction):
    def fn(x, w, bias, y):
        return entropy(F.linear(x, w, bias), y, reduction=reduction)

    def args():
        *floats, y = make(device)
        return *floats, y.fill_(-100)

    check(with_grads(compiled(fn)), with_grads(fn), args)


@without_emulator
def test_dynamic_sizes_keep_the_logits_whole(device, compiled, check, graphs):
    def fn(x, w, bias, y):
        return entropy(F.linear(x, w, bias), y)

    def args(batch):
        x, w, bias, y = make(device)
        return x[:batch].detach().requires_grad_(), w, bias, y[:batch].clone()

    run = with_grads(compiled(fn))
    for batch in (5, 3, 2):
        check(run, with_grads(fn), lambda batch=batch: args(batch))
    assert products(graphs) == AT_ONCE + WHOLE


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_in_cuda_graphs(device, compiled, graphs, monkeypatch):
    monkeypatch.delenv("FUSIONFE_BACKEND", raising=False)
    monkeypatch.setattr(section, "why_no_gain", lambda *_: None)
    if device == "cpu":
        simulated_graphs.install(monkeypatch)

    def fn(x, w, bias, y):
        return entropy(F.linear(x, w, bias), y)

    run = with_grads(compiled(fn, mode="reduce-overhead"))
    for _ in range(5):
        args = make(device)
        torch.testing.assert_close(run(*args), with_grads(fn)(*args), rtol=1e-4, atol=1e-5)
    assert products(graphs) == AT_ONCE and graphs[0].cuda_graphs.replays


@without_emulator
@pytest.mark.parametrize("name", ["mean", "each_row"])
def test_repeated_and_second_backward(device, compiled, check, graphs, name):
    def fn(x, w, bias, y):
        return LOSSES[name][0](F.linear(x.tanh(), w, bias), y)

    def penalised(fn):
        def run(*args):
            loss = fn(*args).sum()
            twice = [torch.autograd.grad(loss * n, args[1], retain_graph=True)[0] for n in (2, 3)]
            (slope,) = torch.autograd.grad(loss, args[0], create_graph=True)
            return *twice, *torch.autograd.grad((slope * ramp(slope)).sum(), args[:3])

        return run

    check(penalised(compiled(fn)), penalised(fn), lambda: make(device))
    assert products(graphs)[:2] == LOSSES[name][1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_errors_are_within_twice_eagers(device, backend, compiled, graphs, dtype):
    """In float16 the gradients of the logits underflow without the loss's scale, so they wait for it."""
    if backend == "emulator" and dtype == torch.float16:
        pytest.skip("the same kernels")

    def fn(x, w, bias, y):
        return entropy(F.linear(x, w, bias).float(), y)

    def gradients(fn, *args):
        return torch.autograd.grad(fn(*args) * 300, args[:3])

    *args, y = make(device, dtype)
    exact, run = gradients(fn, *(x.detach().double().requires_grad_() for x in args), y), compiled(fn)
    for _ in range(3):  # Later calls take other ways.
        for got, eagers, want in zip(gradients(run, *args, y), gradients(fn, *args, y), exact):
            assert (got - want).norm() <= 2 * (eagers - want).norm()
    assert products(graphs) == (AT_ONCE if dtype == torch.bfloat16 else AGAIN)
