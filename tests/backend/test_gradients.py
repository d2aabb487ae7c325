"""Gradients of any order, of definitions and of compiled functions."""

import copy
import gc
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck

import fusionfe
from fusionfe import DataType, FusionDefinition
from tests.dsl.test_manual import code_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # for cases that are too slow to emulate


def leaves(*shapes, device="cpu", dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def differentiable(define, *args):
    with FusionDefinition() as fd:
        inputs = [fd.from_pytorch(x) if isinstance(x, torch.Tensor) else fd.define_scalar() for x in args]
        fd.add_output(define(fd.ops, *inputs))
    run = fusionfe.differentiable(fd)
    return lambda *args: run(*args)[0]


def penalised(forward, x, *others):
    """The result, the gradient by x, and the gradients of a penalty on that."""
    y = forward(x, *others)
    (force,) = grad(y.sin().sum(), x, create_graph=True)
    wanted = [t for t in (x, *others) if getattr(t, "requires_grad", False)]
    return y, force, *grad(force.square().sum(), wanted, materialize_grads=True)


def layer_norm(ops, x, weight, bias):
    var, mean = ops.var_mean(x, [1], correction=0, keepdim=True)
    return (x - mean) * ops.rsqrt(var + 1e-5) * weight + bias


def softmax(ops, x):
    powers = ops.exp(x - ops.max(x, [1], keepdim=True))
    return powers / ops.sum(powers, [1], keepdim=True)


def rope(ops, x, cos, sin):
    return x * cos + ops.cat([-ops.slice(x, [0, 2], [3, 4]), ops.slice(x, [0, 0], [3, 2])], 1) * sin


CASES = {
    "layer_norm": (layer_norm, lambda x, w, b: F.layer_norm(x, [4], w, b), [(3, 4), 4, 4]),
    "batch_norm": (
        lambda ops, x, w, b: ops.batch_norm(x, w, b, None, None, 0.1, 1e-5, True)[0],
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [(3, 2, 2), 2, 2],
    ),
    "softmax": (softmax, lambda x: x.softmax(1), [(3, 4)]),
    "silu": (lambda ops, x: ops.silu(x), lambda x: F.silu(x), [5]),
    "rope": (rope, lambda x, c, s: x * c + torch.cat([-x[:, 2:], x[:, :2]], 1) * s, [(3, 4), 4, 4]),
    "linear": (
        lambda ops, x, w, b: ops.tanh(ops.linear(ops.sin(x), w, b)),
        lambda x, w, b: F.linear(x.sin(), w, b).tanh(),
        [(3, 4), (2, 4), 2],
    ),
}


@pytest.mark.parametrize("entry", ["definition", "compile"])
@pytest.mark.parametrize("name", CASES)
def test_gradcheck(name, entry, compiled):
    define, eager, shapes = CASES[name]
    args = leaves(*shapes)
    run = differentiable(define, *args) if entry == "definition" else compiled(eager)
    torch.testing.assert_close(run(*args), eager(*args))
    options = {"fast_mode": True, "check_undefined_grad": name == "silu"}
    assert gradcheck(run, args, **options)
    assert gradgradcheck(run, args, **options)


def test_third_derivative_of_silu(compiled):
    def derivatives(forward):
        found = [forward(x)]
        for _ in range(3):
            found += grad(found[-1].sum(), x, create_graph=True)
        return found

    x = torch.tensor([-200, -2, 0, 0.5, 200], device=DEVICE, requires_grad=True)
    for run in differentiable(CASES["silu"][0], x), compiled(CASES["silu"][1]):
        torch.testing.assert_close(derivatives(run), derivatives(F.silu))


def test_the_manual_runs(compiled):
    exec(code_of(Path(__file__).parents[2] / "docs/gradients.md"), {})


# Definitions


def test_layer_norm_matches_eager():
    args = leaves((9, 4), 4, 4, device=DEVICE)
    want = penalised(CASES["layer_norm"][1], *args)
    torch.testing.assert_close(penalised(differentiable(layer_norm, *args), *args), want)


def test_views_indexing_and_other_reductions():
    def define(ops, x, index):
        y = ops.pad(ops.flip(ops.permute(ops.set(x), [1, 0]), [0]), [1, -1], 2.0)
        y = ops.triu(ops.index_select(y, ops.select(index, 0, 0), 0), -1) + ops.gather(y, index, 1)
        return ops.clamp(ops.cumsum(y, 1), -1.0, 3.0) * ops.var(x, [0, 1]) + ops.prod(y, [0])

    x, index = *leaves((3, 3)), torch.tensor([[2, 0, 2], [1, 1, 0], [0, 2, 1]])
    run = differentiable(define, x, index)
    assert gradcheck(run, (x, index), fast_mode=True)
    assert gradgradcheck(run, (x, index), fast_mode=True, check_undefined_grad=False)


def test_scalars_sizes_and_one_tensor_given_twice():
    def define(ops, a, b, scale):
        return ops.pow(a, 2.0) * b * (scale / a.size(0))

    run = differentiable(define, *leaves(3, 3), 1.0)
    for size, scale in (3, 2.0), (3, -1.0), (5, 2.0):
        x = torch.arange(size, dtype=torch.float64, requires_grad=True)
        want = penalised(lambda x: x**3 * (scale / size), x)
        torch.testing.assert_close(penalised(lambda x: run(x, x, scale), x), want)


def test_draws_are_those_of_the_forward(device):
    (x,) = leaves(64, device=device)
    y = differentiable(lambda ops, x: x * x * ops.rand_like(x), x)(x)
    (first,) = grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close([first, *grad(first.sum(), x)], [2 * y / x, 2 * y / x**2])


def test_update_happens_once_and_the_backward_reads_the_old_value(device):
    x, state = *leaves(5, device=device), torch.full((5,), 3.0, dtype=torch.float64, device=device)
    with FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(state)
        fd.add_output(a * a * b)
        fd.add_output(b + 1, alias_input=b)
    run = fusionfe.differentiable(fd)
    stale = (x * state).sum()
    got = penalised(lambda x: run(x, state)[0], x)
    torch.testing.assert_close(got, penalised(lambda x: x * x * 3, x))
    assert state.tolist() == [4] * 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    for written, problem in (x * 1, "requires a gradient"), (x.detach(), "overlaps another input"):
        with pytest.raises(RuntimeError, match=problem):
            run(x, written)


def test_an_output_that_is_a_view_may_be_overwritten():
    (x,) = leaves((2, 3))
    before = x.detach().clone()
    differentiable(lambda ops, x: ops.permute(x, [1, 0]), x)(x).mul_(2).sum().backward()
    torch.testing.assert_close([x, x.grad], [before, torch.full_like(x, 2)])


@pytest.mark.parametrize(
    "op, define",
    [
        ("nextafter", lambda ops, x: ops.nextafter(x, x)),
        ("copy_to", lambda ops, x: ops.copy_to(ops.sin(x), x) * 2),
        ("embedding_fwd", lambda ops, x: ops.embedding_fwd(ops.iota(2, dtype=DataType.Int), x, 0)),
        ("floor_divide", lambda ops, x: ops.floordiv(x, 2.0)),
    ],
)
def test_what_cannot_be_differentiated_is_named(op, define):
    (x,) = leaves((2, 2))
    with pytest.raises(RuntimeError, match=op):
        differentiable(define, x)(x).sum().backward()


def test_forward_mode_is_refused():
    x = torch.randn(3)
    run = differentiable(CASES["silu"][0], x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        run(forward_ad.make_dual(x, x))


# torch.compile


@pytest.mark.parametrize("dynamic", [False, True])
def test_penalty_where_only_intermediates_are_saved(compiled, dynamic):
    def fn(x, scale):
        return (x @ w).sin() * scale + x.detach()[:, :1]

    w, run = torch.randn(4, 3, dtype=torch.float64), compiled(fn, dynamic=dynamic)
    for rows, scale in [(5, 2.0), (6, 3.0)][: 1 + dynamic]:
        (x,) = leaves((rows, 4))
        torch.testing.assert_close(penalised(run, x.exp(), scale), penalised(fn, x.exp(), scale))


def test_penalty_with_dropout_and_batch_norm(device, compiled):
    def fn(x):
        ones = torch.ones_like(x)
        masks = F.dropout(ones, 0.5), F.dropout(ones, 0.25)
        return norm(x * masks[0]).tanh() * masks[1], masks

    def eager(x):
        return twin(x * masks[0]).tanh() * masks[1]

    norm = nn.BatchNorm1d(4, dtype=torch.float64, device=device)
    twin, (x,) = copy.deepcopy(norm), leaves((16, 4), device=device)
    y, masks = compiled(fn)(x)
    torch.rand(3, device=device)
    random = torch.cuda if device == "cuda" else torch
    state = random.get_rng_state()
    got = penalised(lambda *_: y, x, *norm.parameters())
    assert torch.equal(random.get_rng_state(), state)
    torch.testing.assert_close(got, penalised(lambda x, *_: eager(x), x, *twin.parameters()))
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())


def test_penalty_through_attention_under_autocast(compiled):
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x).float()

    (x,) = leaves((1, 1, 4, 8), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        y = compiled(fn)(x)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            want = fn(x)
    torch.testing.assert_close(penalised(lambda _: y, x), penalised(lambda _: want, x), atol=0.1, rtol=0.05)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


@pytest.mark.parametrize(
    "fn, reason",
    [
        (lambda x, state: x.sin() * state.add_(1).exp(), "updates its input"),
        (lambda x, state: Cube.apply(x), "autograd_function_apply"),
        (lambda x, state: (lambda y: (y[0], y[1:]))(x.sin()), "several views"),
    ],
)
def test_refusals_leave_the_first_order_alone(compiled, fn, reason):
    (x,) = leaves(3)
    y, want = (f(x, torch.ones(3))[0].sum() for f in (compiled(fn), fn))
    with pytest.raises(RuntimeError, match=reason):
        grad(y, x, create_graph=True)
    torch.testing.assert_close(grad(y, x), grad(want, x))


def test_inputs_may_change_for_the_first_order_and_are_freed(compiled):
    run, (x,) = compiled(lambda x: x.exp()), leaves(3)
    hidden = x * 1
    y = run(hidden)
    hidden += y
    with pytest.raises(RuntimeError, match="modified in place"):
        grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(grad(y.sum(), x)[0], x.exp())

    hidden = x * 1
    storage, y = weakref.ref(hidden.untyped_storage()), run(hidden)
    del hidden
    y.sum().backward()
    assert storage() is None

    hidden = x * 1
    hidden += run(hidden)
    storage = weakref.ref(hidden.untyped_storage())
    del hidden
    gc.collect()
    assert storage() is None


def test_an_input_that_no_derivative_reads_is_not_kept(compiled):
    def fn(residual, x):
        return residual * 2 + x.sin()

    def slopes(fn):
        (first,) = grad(fn(x.exp(), x).square().sum(), x, create_graph=True)
        return first, *grad(first.square().sum(), x)

    run, (x,) = compiled(fn), leaves(3)
    torch.testing.assert_close(slopes(run), slopes(fn))
    residual = x * 1
    storage, y = weakref.ref(residual.untyped_storage()), run(residual, x)
    del residual
    assert y.grad_fn is not None and storage() is None
