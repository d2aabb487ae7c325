"""What a forward keeps for its backward, and what a backward writes."""

import contextlib
import functools
import gc

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch.autograd import grad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from tests.backend.scenarios import assert_as_eager, leaf, with_grads, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


def test_activations_offloaded_by_hooks(device, compiled, check):
    """Saved tensors may be packed and come back as contiguous copies, as offloading does."""

    def fn(x, w):
        return F.max_pool2d(F.group_norm(F.conv2d(x, w), 2).relu(), 2).mT.sin()

    def offloaded(fn):
        def run(*args):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: t.cpu().contiguous(), lambda t: t.to(device)
            ):
                return fn(*args)

        return with_grads(run)

    def make():
        x = torch.randn(2, 3, 8, 6, device=device).contiguous(memory_format=torch.channels_last)
        return x.requires_grad_(), leaf(4, 3, 3, 3, device=device)

    check(offloaded(compiled(fn)), offloaded(fn), make, tol=1e-3)


class RecordsItsGradient(torch.autograd.Function):
    """As float8 training records the largest gradient, for the next step's scale."""

    @staticmethod
    def forward(ctx, x, peak):
        ctx.save_for_backward(peak)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        (peak,) = ctx.saved_tensors
        peak.copy_(gradient.abs().max())
        return gradient, None


class AddsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient.norm())
        return gradient, None


def _through_hook(x, statistic):
    def hook(gradient):
        statistic.add_(gradient.norm())
        return gradient

    y = x.sin()
    y.register_hook(hook)
    return y.square()


def _also_in_the_forward(x, statistic):
    statistic.add_(1)
    return AddsItsGradient.apply(x.sin(), statistic).square()


UPDATES = {
    "hook": _through_hook,
    "function": lambda x, s: AddsItsGradient.apply(x.sin(), s).square(),
    "part": lambda x, s: AddsItsGradient.apply(x.sin(), s[1:]).square(),
    "also_in_the_forward": _also_in_the_forward,
    "old_value_is_read": lambda x, s: AddsItsGradient.apply(x * (s + 1).sum(), s).square(),
}


def test_a_saved_buffer_that_the_backward_updates_is_updated(device):
    def scenario(wrap):
        x, peak = leaf(4, device=device), torch.zeros((), device=device)
        wrap(lambda x, peak: RecordsItsGradient.apply(x.sin(), peak).square())(x, peak).sum().backward()
        return peak, x.grad

    assert_as_eager(scenario)


@pytest.mark.parametrize("setting", ["plain", "offloaded", "dynamic_without_memory"])
@pytest.mark.parametrize("name", UPDATES)
def test_each_backward_updates_the_callers_buffer(device, name, setting):
    """With two forwards before the backwards, as in a pipeline, and with hooks that copy what is saved."""
    if torch.__version__ < (2, 11):
        pytest.skip("torch saves the buffer as any other tensor")
    is_lean = setting == "dynamic_without_memory"

    def scenario(wrap):
        run, x, statistic = wrap(UPDATES[name]), leaf(4, device=device), torch.zeros(3, device=device)
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)
        with hooks if setting == "offloaded" else contextlib.nullcontext():
            losses = [run(x * n, statistic).sum() for n in (1, 2)]
        for loss in losses:
            loss.backward()
        return statistic, x.grad

    with torch._functorch.config.patch(activation_memory_budget=0.0 if is_lean else 1.0):
        assert_as_eager(scenario, dynamic=is_lean)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_equal_tensors_assigned_to_data_have_their_own_memory(device, needs_grad):
    def reset(m, v, x):
        m.data = torch.zeros(4, device=device)
        v.data = torch.zeros(2, 2, device=device).view(4) if needs_grad else torch.zeros(4, device=device)
        return x * torch.zeros(2, 2, device=device).view(4), x * torch.zeros(4, device=device)

    def scenario(wrap):
        m, v, x = (torch.randn(4, device=device) for _ in range(3))
        y, z = wrap(reset)(m, v, x.requires_grad_(needs_grad))
        m.add_(1)
        v.add_(2)
        return m, v, grad((y + z).sum(), x) if needs_grad else ()

    assert_as_eager(scenario)


def _offloaded(fn, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        return fn(x)


@pytest.mark.parametrize(
    "keep", [functools.partial(checkpoint, use_reentrant=False), _offloaded], ids=["checkpoint", "offload"]
)
def test_hooks_free_a_compiled_functions_inputs(device, keep):
    """Those that its backward reads and those that it does not, from the first call on. Both orders work."""

    def scenario(wrap):
        run, storages = wrap(lambda a, b, c, d: F.gelu(a) * (b + c).exp() * d), []

        def block(x):
            inputs = x * 2, x * 0.5, x.detach() * 0.1, (x * 3)[:]
            storages.extend(StorageWeakRef(t.untyped_storage()) for t in inputs)
            return run(*inputs)

        x = leaf(64, device=device)
        y = keep(block, x)
        gc.collect()
        are_freed = [storage.expired() for storage in storages]
        (first,) = grad(y.sum(), x, create_graph=True)
        return are_freed, first, grad(first.square().sum(), x), grad(keep(block, x).sum(), x)

    assert_as_eager(scenario, 1e-3)


def test_an_input_that_the_backward_reads_is_offloaded_once(device, compiled):
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.shape) or t, lambda t: t):
        compiled(lambda x: x.sin())(leaf(7, device=device) * 2)
    assert packed == [(7,)]


def test_an_input_that_changes_under_hooks_refuses_create_graph(device, compiled):
    x = leaf(3, device=device)
    hidden = x * 1
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        y = compiled(lambda x: x.exp())(hidden)
    hidden += 1
    with pytest.raises(RuntimeError, match="modified in place"):
        grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize("outer", [False, True])
def test_create_graph_keeps_the_grad_mode_of_the_call(device, outer):
    """What ran without grad mode stays a constant, and an argument keeps its history."""

    def fn(x):
        first = x.exp()
        with torch.set_grad_enabled(not outer):
            second = x.cos()
        with torch.enable_grad():
            return (first * x + second * x).tanh()

    def scenario(wrap):
        x = leaf(5, device=device)
        hidden = x * 0.5
        with torch.set_grad_enabled(outer):
            y = wrap(fn)(hidden)
        (first,) = grad(y.sum(), x, create_graph=True)
        return first, grad(first.sum(), x), torch.is_grad_enabled()

    assert_as_eager(scenario)


def test_the_backward_sees_the_old_data_of_a_reassigned_input(device):
    def fn(a, x):
        y = (a.clone() * x).sin()
        a.data = torch.zeros(3, device=device)
        return y

    assert_as_eager(lambda wrap: with_grads(wrap(fn))(torch.randn(3, device=device), leaf(3, device=device)))


def test_buffers_that_come_to_overlap_get_both_updates(device):
    def scenario(wrap):
        run = wrap(lambda x, a, b: AddsItsGradient.apply(AddsItsGradient.apply(x, a), b))
        x, memory = leaf(3, device=device), torch.zeros(6, device=device)
        for start in (3, 1):
            run(x, memory[:3], memory[start : start + 3]).sum().backward()
        return memory

    with pytest.warns(UserWarning, match="in eager.*overlapping"):
        assert_as_eager(scenario)


def test_compiled_autograd_updates_a_buffer(device):
    def scenario(wrap):
        x, total = leaf(3, device=device), torch.zeros(2, device=device)
        with torch._dynamo.config.patch(compiled_autograd=True):
            wrap(lambda x: AddsItsGradient.apply(x.sin(), total).sin().sum().backward())(x)
        return total, x.grad

    assert_as_eager(scenario)


def test_create_graph_with_an_inference_tensor(device):
    def scenario(wrap):
        with torch.inference_mode():
            shift = torch.randn(3, device=device)
        x = leaf(3, device=device)
        (first,) = grad(wrap(lambda x, shift: (x + shift).sin())(x, shift).sum(), x, create_graph=True)
        return grad(first.sum(), x)

    assert_as_eager(scenario)


class DoublesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


def _with_a_writing_hook(x):
    y = x.sin()
    y.register_hook(lambda grad: grad.mul_(3))
    return y


def _dynamo_traces(fn, x):
    """Some versions of torch break the graph at a hook that writes."""
    try:
        torch.compile(fn, backend="eager", fullgraph=True)(x)
    except torch._dynamo.exc.Unsupported:
        return False
    return True


_region = torch.compiler.nested_compile_region(lambda x: DoublesInPlace.apply(x))


@pytest.mark.parametrize(
    "fn", [lambda x: DoublesInPlace.apply(x).t(), _with_a_writing_hook, lambda x: _region(x)]
)
def test_a_write_to_the_incoming_gradient_reaches_all_who_hold_it(device, fn, compiled):
    def gradients(fn):
        x, grad = torch.ones(2, 2, device=device, requires_grad=True), torch.ones(2, 2, device=device)
        (x.cos() + fn(x)).backward(grad)  # The sum hands one tensor to both sides.
        return x.grad, grad

    if fn is _with_a_writing_hook and not _dynamo_traces(fn, leaf(2, device=device)):
        torch.testing.assert_close(gradients(torch.compile(fn, backend="fusionfe")), gradients(fn))
        return
    with pytest.warns(UserWarning, match="in eager.*gradient that it is given"):
        torch.testing.assert_close(gradients(compiled(fn)), gradients(fn))


def test_a_write_to_a_gradient_from_inside_the_graph_is_fused(device, compiled, graphs):
    x = torch.ones(3, device=device, requires_grad=True)
    compiled(lambda x: DoublesInPlace.apply(x).sin())(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    assert [graph.kind for graph in graphs] == ["forward", "backward"]


def test_arguments_that_come_to_overlap_beside_a_float_that_varies(device, compiled):
    run = compiled(lambda a, b, scale: (a.add_(1), b * scale)[1], dynamic=True)
    run(torch.ones(20, device=device)[:8], torch.ones(20, device=device)[4:12], 0.1)
    with pytest.warns(UserWarning, match="a new overlap"):
        for scale in 0.5, 2.0:
            memory = torch.ones(20, device=device)
            assert run(memory[:8], memory[4:12], scale).tolist() == [2 * scale] * 4 + [scale] * 4
