"""Conditions, loops, scans and nested compile regions run, and train as in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusionfe.prims import reports
from tests.backend.scenarios import leaf, with_grads, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


def test_cond_with_gradients(device, compiled, check):
    """Both branches give eager's gradients."""

    def heavy(x, w):
        return F.max_pool1d(F.layer_norm(x @ w, [6]).relu(), 3, 1, 1)

    def light(x, w):
        return (x @ w).sigmoid()

    def fn(flag, x, w):
        return torch.cond(flag, heavy, light, (x + 1, w)).sin()

    def eager(flag, x, w):
        return (heavy if flag else light)(x + 1, w).sin()

    run = compiled(fn)
    for flag in (True, False):

        def make():
            return torch.tensor(flag, device=device), leaf(4, 6, device=device), leaf(6, 6, device=device)

        check(with_grads(run), with_grads(eager), make)


def test_while_loop_with_gradients(device, compiled, check):
    """A loop whose trip count is a tensor is differentiated through a summed result."""

    def fn(x, count):
        start = torch.zeros_like(count)
        return torch.while_loop(
            lambda i, y: i < count, lambda i, y: (i + 1, y.sin() * 0.8 + 0.3), (start, x)
        )[1].sum()

    def eager(x, count):
        for _ in range(count):
            x = x.sin() * 0.8 + 0.3
        return x.sum()

    run = compiled(fn)
    for count in (3, 1):
        check(
            with_grads(run),
            with_grads(eager),
            lambda: (leaf(3, 8, device=device), torch.tensor(count, device=device)),
        )


def test_two_scans_in_a_row(device, compiled, check):
    """The first of two chained recurrences gets its gradients too."""
    from torch._higher_order_ops.scan import scan

    def layer(xs, decay):
        def advance(state, x):
            state = (state * decay.sigmoid() + x).tanh()
            return state, state.clone()

        return scan(advance, torch.zeros_like(xs[0]), xs)[1]

    def looped(xs, decay):
        states = [torch.zeros_like(xs[0])]
        for x in xs:
            states.append((states[-1] * decay.sigmoid() + x).tanh())
        return torch.stack(states[1:])

    def make():
        return leaf(5, 2, 4, device=device), leaf(4, device=device), leaf(4, device=device)

    run = compiled(lambda xs, a, b: layer(layer(xs, a), b))
    check(with_grads(run), with_grads(lambda xs, a, b: looped(looped(xs, a), b)), make)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.down(F.gelu(self.norm(self.up(x))))


def test_repeated_region_in_training(device, compiled, check):
    """Layers that are marked to be compiled once train as in eager."""
    model = nn.Sequential(Block(), Block(), Block()).to(device)
    check(
        with_grads(compiled(model), model),
        with_grads(model, model),
        lambda: leaf(5, 8, device=device),
        tol=1e-3,
    )


def test_repeated_region_is_fused(device, compiled):
    """Marking a layer to be compiled once does not leave its ops unfused."""
    model = nn.Sequential(Block(), Block()).to(device)
    with torch.no_grad(), reports() as graphs:
        compiled(model)(torch.randn(5, 8, device=device))
    fused_ops = " ".join(str(op) for graph in graphs for op in graph.fused)
    assert "norm" in fused_ops and ("gelu" in fused_ops or "erf" in fused_ops), fused_ops


BODIES = {
    "norm_and_activation": lambda x: F.layer_norm(x.sin(), [4]).relu(),
    "max_pool": lambda x: F.max_pool2d(x.sin(), 3, 1, 1),
    "softmax_of_a_transpose": lambda x: x.transpose(1, 2).softmax(-1).view(2, 16).view(2, 4, 4) * x.sgn(),
    "checkpoint": lambda x: checkpoint(lambda t: F.gelu(F.group_norm(t, 2)), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", BODIES)
def test_training_through_a_nested_compile_region(device, compiled, check, name):
    """No op that exists only inside a definition may end up in the region."""
    body = BODIES[name]
    region = torch.compiler.nested_compile_region(body)
    run, eager = compiled(lambda x: region(region(x))), lambda x: body(body(x))
    check(with_grads(run), with_grads(eager), lambda: leaf(2, 4, 4, device=device), tol=1e-3)


def test_a_branch_whose_gradient_is_a_zero_tensor(device, compiled, check):
    run = compiled(lambda x: torch.cond(x.sum() < 99, lambda t: t.sgn(), lambda t: t.cos(), (x.sin(),)) * x)
    check(with_grads(run), with_grads(lambda x: x.sin().sgn() * x), lambda: leaf(5, device=device))


def test_torch_loses_the_gradient_of_a_scans_carry_only_before_2_13(backend):
    """The backend makes up for it on just those versions."""
    from torch._higher_order_ops.scan import scan

    xs = torch.ones(3, 1, requires_grad=True)
    total, _ = scan(lambda carry, x: (carry + x, x * 0), torch.zeros(1), xs)
    is_right = torch.autograd.grad(total, xs)[0].eq(1).all()
    assert is_right or torch.__version__ < (2, 13)
    assert not is_right or torch.__version__ >= (2, 12)


def test_a_region_is_compiled_once_for_all_its_uses(device, compiled, check, graphs):
    model = nn.Sequential(*(Block() for _ in range(4))).to(device)
    run = with_grads(compiled(model), model)
    for rows in (5, 5, 5, 7, 9):
        check(run, with_grads(model, model), lambda: leaf(rows, 8, device=device), tol=1e-3)
    assert [graph.kind for graph in graphs[:2]] == ["forward", "backward"]
    assert graphs[0].fused["aten.native_layer_norm"] == 1
    assert {left.op for graph in graphs for left in graph.left_to_aten} <= {"aten.mm", "aten.addmm"}


def _branches(x):
    return torch.cond(x.sum() > 0, lambda t: F.silu(t).softmax(-1), lambda t: F.gelu(t.t()).t() * 2, (x,))


def _loop(x):
    start = torch.zeros((), device=x.device)
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, F.silu(y) + i), (start, x))[1]


def _scan(x):
    from torch._higher_order_ops.scan import scan

    return scan(lambda state, row: (F.silu(state + row), state * 2), x[0].clone(), x)[1]


def _map(x):
    from torch._higher_order_ops.map import map

    return map(lambda row, scale: F.silu(row).log_softmax(0) * scale, x, x[0].cos())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [_branches, _loop, _scan, _map])
def test_bodies_leave_nothing_to_aten(device, compiled, check, fn, dynamic):
    run, eager = compiled(fn, dynamic=dynamic, options={"strict": True}), torch.compile(fn, backend="eager")
    for shift in (1, -1, 1):
        check(run, eager, lambda: torch.randn(3, 4, device=device) + shift)


class UpdatesLists(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        halves = [grad.clone(), grad.clone()]
        torch._foreach_mul_(halves, [0.5, 1.5])
        totals = [ctx.total] * (2 if grad.device.type == "cpu" else 1)  # On a GPU, eager's two updates race.
        torch._foreach_add_(totals, [half.sum(0) for half in halves[: len(totals)]], alpha=2)
        return halves[0] + halves[1], None


def test_foreach_writes_in_the_backward_of_a_region(device, compiled, check):
    region = torch.compiler.nested_compile_region(lambda x, total: UpdatesLists.apply(x, total).sin())

    def train(fn):
        return lambda x, total: torch.autograd.grad(fn(x.requires_grad_(), total).sum(), x)

    def twice(x, total):
        return region(region(x, total), total)

    def make():
        return torch.randn(3, 4, device=device), torch.zeros(4, device=device)

    check(train(compiled(twice)), train(twice), make)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="Dynamo does not trace the hook")
def test_a_size_that_a_branch_and_then_a_hook_need(device, compiled, check):
    def fn(x, y):
        z = torch.cond(y.sum() > 0, lambda a: a + a.mean(), lambda a: a.tanh(), (x.cos(),)).sin()
        z.register_hook(lambda grad: grad * 0.5)
        return z * y.mean()

    run = with_grads(compiled(fn, dynamic=True))
    check(run, with_grads(fn), lambda: (leaf(5, 6, device=device), leaf(3, 6, device=device)))
