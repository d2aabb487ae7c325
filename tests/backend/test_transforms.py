"""Gradients and arguments without ordinary memory: batched, dual and zero tensors."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

import fusionfe
from tests.backend.scenarios import assert_as_eager, leaf, ramp, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd], ids=["reverse", "forward"])
def test_batched_jacobian_inside_the_graph(device, compiled, check, jacobian):
    """vmap of a Jacobian has eager's shape and values."""

    def field(point, w):
        hidden = (w @ point).tanh()
        return (-hidden.square()).exp() / (1 + point[0] ** 2)

    def fn(points, w):
        return torch.vmap(jacobian(field), (0, None))(points, w)

    check(compiled(fn), fn, lambda: (torch.randn(6, 2, device=device), torch.randn(4, 2, device=device)))


def test_batched_gradients_of_a_compiled_result(device, compiled, check):
    """A Jacobian's rows can be taken from a compiled forward in one batched backward."""

    def fn(x):
        return x.sin() * x.sum()

    def rows(fn):
        def run(x):
            y, basis = fn(x), torch.eye(4, device=device)
            return torch.autograd.grad(y, x, basis, is_grads_batched=True)

        return run

    check(rows(compiled(fn)), rows(fn), lambda: leaf(4, device=device))


def test_force_matching_with_a_neighbour_list(device, compiled, check):
    """A loss on forces, which are gradients of a compiled energy, trains the weights."""

    def energy(positions, w, pairs):
        distance = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=-1, keepdim=True)
        messages = F.silu(distance * w) * (distance < 2.5)
        return positions.new_zeros(len(positions), 4).index_add(0, pairs[0], messages).tanh().sum()

    def trained(energy):
        def run(positions, w, pairs):
            (force,) = torch.autograd.grad(energy(positions, w, pairs), positions, create_graph=True)
            return force, *torch.autograd.grad(force.square().sum(), w)

        return run

    def make(atoms):
        return (
            leaf(atoms, 3, device=device),
            leaf(4, device=device),
            torch.triu_indices(atoms, atoms, 1, device=device),
        )

    run = compiled(energy, dynamic=True)
    for atoms in (5, 7):
        check(trained(run), trained(energy), lambda: make(atoms), tol=1e-3)


def _definition():
    with fusionfe.FusionDefinition() as fd:
        t = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.permute(fd.ops.sin(t) * fd.ops.sum(t, [0]), [1, 0]))
    run = fusionfe.differentiable(fd)
    return lambda x: run(x)[0]


def _eager(x):
    return (x.sin() * x.sum(0)).t()


@pytest.fixture(params=["compile", "definition"])
def fused_function(request, compiled):
    """`_eager`, whose result is not contiguous."""
    return compiled(_eager) if request.param == "compile" else _definition()


def _by_vmap(fn, x):
    y = fn(x)
    rows = torch.vmap(torch.vmap(lambda v: grad(y, x, v, retain_graph=True)[0]), in_dims=1)
    return rows(ramp(y.expand(2, 3, *y.shape)))


def _penalised_jacobian(fn, x):
    rows = torch.autograd.functional.jacobian(fn, x, create_graph=True, vectorize=True)
    return rows, grad(rows.square().sum(), x)


def _through_l1_loss(fn, x):
    (first,) = grad(F.l1_loss(fn(x), ramp(x.t())), x, create_graph=True)
    return grad(first.square().sum(), x)


DERIVATIVES = {
    "jacobian": lambda fn, x: torch.autograd.functional.jacobian(fn, x, vectorize=True),
    "jacobian_of_a_sum": lambda fn, x: torch.autograd.functional.jacobian(
        lambda t: fn(t).sum(0), x, vectorize=True
    ),
    "hessian": lambda fn, x: torch.autograd.functional.hessian(
        lambda t: fn(t).square().sum(), x, vectorize=True
    ),
    "penalised_jacobian": _penalised_jacobian,
    "vmap": _by_vmap,
    "sgn": lambda fn, x: grad(fn(x).sgn().sum(), x)[0] + x,
    "l1_loss_twice": _through_l1_loss,
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_batched_and_zero_gradients(device, fused_function, name):
    x, derive = leaf(2, 3, device=device), DERIVATIVES[name]
    torch.testing.assert_close(derive(fused_function, x), derive(_eager, x), rtol=1e-4, atol=1e-4)


def test_batched_gradients_of_some_results_under_a_checkpoint(device):
    def scenario(wrap):
        x, w = leaf(2, 4, 4, device=device), leaf(4, device=device)
        fn = wrap(lambda x, n, w: (F.max_pool2d(x * w, 2) * n, w.exp()))
        y, _ = checkpoint(fn, x, torch.ones(2, device=device), w, use_reentrant=False)
        return grad(y, [x, w], ramp(y.expand(3, *y.shape)), is_grads_batched=True)

    assert_as_eager(scenario)


def test_a_zero_tensor_as_an_input(device):
    x = leaf(2, 3, device=device)
    (zeros,) = grad(x.sgn(), x, torch.ones_like(x))
    assert zeros._is_zerotensor()
    torch.testing.assert_close(_definition()(zeros), torch.zeros(3, 2, device=device))
    assert_as_eager(lambda wrap: wrap(lambda a, b: a.cos() + b)(zeros, x))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_tangent_is_carried(device, needs_grad):
    """Also through a graph that was compiled before there was any."""

    def scenario(wrap):
        run, x = wrap(lambda x: x.sin() * x), torch.randn(9, device=device, requires_grad=needs_grad)
        run(x)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, ramp(x))
            return forward_ad.unpack_dual(run(dual) + dual).tangent

    with pytest.warns(UserWarning, match="in eager.*forward-mode tangent"):
        assert_as_eager(scenario)
    with pytest.raises(RuntimeError, match="forward-mode tangent"):
        assert_as_eager(scenario, options={"strict": True})


@pytest.mark.filterwarnings("ignore:fusionfe runs this graph in eager")
def test_a_tangent_that_the_graph_attaches_is_returned(device):
    def scenario(wrap):
        x = torch.randn(9, device=device)
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(wrap(lambda x: forward_ad.make_dual(x, x * 2).sin())(x)).tangent

    assert_as_eager(scenario)


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="Dynamo keeps dual tensors from its backends")
def test_dynamo_still_hands_dual_tensors_to_a_backend(backend):
    """When this fails on each supported version, a graph need no longer look for tangents."""
    torch.compiler.reset()
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(3), torch.ones(3))
        seen = []
        torch.compile(lambda x: x.sin(), backend=lambda graph, _: seen.append(graph) or graph.forward)(x)
        assert seen, "Dynamo now keeps dual tensors from its backends"


def test_a_gradient_with_a_tangent_is_refused(device, fused_function):
    x = leaf(2, 3, device=device)
    y = fused_function(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        grad(y, x, forward_ad.make_dual(ramp(y), ramp(y)))


def test_a_definition_refuses_a_transform(device):
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(_definition())(torch.ones(2, 2, 3, device=device))


MODES = {
    "lossy_hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda t: t),
    "inference": torch.inference_mode,
    "meta_device": lambda: torch.device("meta"),
    "fake": lambda: torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_first_backward_under_a_mode_harms_no_later_one(device, fused_function, mode):
    """Derivatives are traced and lowered when they first run, and then kept."""
    x = leaf(2, 3, device=device)
    for create_graph in (False, True):
        y = fused_function(x)
        seed = ramp(y)
        with contextlib.suppress(Exception), MODES[mode]():
            grad(y, x, seed, create_graph=create_graph)
        got = grad(fused_function(x), x, seed, create_graph=create_graph)
        torch.testing.assert_close(got, grad(_eager(x), x, seed))


def test_batched_gradients_of_many_results_and_of_a_draw(device, compiled):
    x, basis = leaf(70, 2, device=device), torch.eye(2, device=device)
    rows = compiled(lambda x: [row * 2 for row in x])(x)
    torch.testing.assert_close(
        grad(rows, x, [basis] * 70, is_grads_batched=True)[0], 2 * basis[:, None].expand(2, 70, 2)
    )

    x = leaf(8, device=device)
    y = compiled(lambda x: F.dropout(x, 0.5) * x)(x)
    (jacobian,) = grad(y, x, torch.eye(8, device=device), is_grads_batched=True, create_graph=True)
    torch.testing.assert_close(jacobian, torch.diag(2 * y / x))


@pytest.mark.filterwarnings("ignore:fusionfe runs this graph in eager")
def test_a_view_of_an_updated_argument_keeps_its_tangent(device):
    def scenario(wrap):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(*torch.randn(2, 3, device=device).clone().unbind()).clone()
            return [forward_ad.unpack_dual(y).tangent for y in (wrap(lambda x: x.mul_(2)[1:])(x), x)]

    assert_as_eager(scenario)


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="Dynamo keeps dual tensors from its backends")
def test_unpacking_an_arguments_tangent_is_refused(device, compiled):
    x = torch.ones(3, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="unpack_dual"):
        compiled(lambda x: forward_ad.unpack_dual(x.sin()).tangent)(forward_ad.make_dual(x, x))
