"""Views and updates that torch's tracing alone would get wrong."""

import pytest
import torch


def append_to_cache(cache, new):
    cache[:, -1] = new * 2
    return cache[:, 1:].t(), cache.chunk(2, 1)[1], new + 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [append_to_cache, lambda x, new: x.add_(new[:, None])[1:, ::2]])
def test_view_of_an_updated_slice(fn, dynamic, device, compiled, check):
    run = compiled(fn, dynamic=dynamic)
    for rows, start in (3, 2), (5, 2), (5, 4):

        def make():
            return torch.randn(rows, 20, device=device)[:, start : start + 6], torch.randn(
                rows, device=device
            )

        (view, *_), (cache, _) = check(run, fn, make)
        assert view.untyped_storage().data_ptr() == cache.untyped_storage().data_ptr()


def test_a_view_of_an_updated_slice_as_another_dtype(device, compiled, check):
    def fn(x):
        return x.add_(1).view(torch.int32)[1:]

    with pytest.warns(UserWarning, match="in eager"):
        check(compiled(fn, dynamic=True), fn, lambda: torch.randn(3, 7, device=device)[:, 2:])


def test_a_reshape_of_an_updated_slice_stays_a_copy(device, compiled, check):
    def fn(x):
        x.add_(1)
        return x[None].flatten().mul_(2), x[:].contiguous()

    check(compiled(fn), fn, lambda: torch.randn(3, 5, device=device)[:, :4])


def test_a_reshape_of_an_updated_slice_stays_a_view(device, compiled, check):
    def fn(x):
        x.add_(1)
        x[:, ::2].reshape(-1).mul_(2)

    with pytest.warns(UserWarning, match="in eager"):
        check(compiled(fn), fn, lambda: torch.randn(4, 6, device=device)[:, :5])


def test_view_of_one_of_two_overlapping_arguments(device, compiled, check):
    def fn(x, y):
        y.mul_(x.sum())
        return y.chunk(2)[0], x.t()

    def make():
        memory = torch.randn(30, device=device)
        return memory[1:13].view(3, 4), memory[:20].view(5, 4).t()

    check(compiled(fn), fn, make)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradient_through_a_view_of_an_updated_slice(dynamic, device, compiled):
    def fn(x, weight):
        x.add_(weight)
        return x[1:].t(), x.detach()[0]

    def results(run):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 9), (3,))]
        view, detached = run((leaves[0] * 2)[:, 2:5], leaves[1])
        assert not detached.requires_grad
        return view, detached, torch.autograd.grad(view.sin().sum(), leaves)

    torch.testing.assert_close(results(compiled(fn, dynamic=dynamic)), results(fn))


def test_results_that_share_memory_beside_an_update_of_overlapping_arguments(device, compiled):
    def fn(x, weight, y):
        x.add_(1)
        loss = weight * y
        return loss, loss.detach()[1:]

    memory, weight = torch.ones(5, device=device), torch.full((4,), 3.0, device=device, requires_grad=True)
    with pytest.warns(UserWarning, match="in eager"):
        loss, detached = compiled(fn)(memory[:4], weight, memory[1:])
    assert loss.tolist() == [6, 6, 6, 3] and detached.tolist() == [6, 6, 3]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_beside_its_detached_twin(dynamic, device, compiled):
    def fn(x):
        view = (x * 2).t()
        return view, view.detach()

    x = torch.randn(4, 4, device=device, requires_grad=True)
    view, twin = compiled(fn, dynamic=dynamic)(x)
    assert torch.equal(twin, 2 * x.t()) and twin.data_ptr() == view.data_ptr()
    assert view.requires_grad and not twin.requires_grad


def test_a_foreach_update_of_a_view_runs_in_eager_only_for_its_gradient(device, compiled, recwarn):
    def fn(x, tracked):
        view = (x * 2).t()
        with torch.set_grad_enabled(tracked):
            torch._foreach_add_([view], [x.t()])
        return view

    x = torch.ones(2, 3, device=device, requires_grad=True)
    for tracked in False, True:
        [gradient] = torch.autograd.grad(compiled(fn)(x, tracked).sum(), x)
        assert gradient.unique().item() == 2 + tracked
        assert any("in eager" in str(warning.message) for warning in recwarn) == tracked


def test_a_detached_argument_that_is_updated_passes_on_the_gradient(device, compiled):
    def fn(total, x):
        return total.detach().add_(x * 2)[1:]

    x = torch.ones(3, device=device, requires_grad=True)
    with pytest.warns(UserWarning, match="in eager"):
        tail = compiled(fn)(torch.zeros(3, device=device), x)
    assert torch.autograd.grad(tail.sum(), x)[0].tolist() == [0, 2, 2]


def test_views_of_a_detached_value_that_is_updated_pass_on_the_gradient(device, compiled):
    def fn(x):
        total = (x * x).detach().add_(x * 3)
        return total[0], total[1]

    x = torch.ones(2, 2, device=device, requires_grad=True)
    with pytest.warns(UserWarning, match="in eager"):
        _, row = compiled(fn)(x)
    assert torch.autograd.grad(row.sum(), x)[0].tolist() == [[0, 0], [3, 3]]


def test_a_float64_counter_on_the_host_is_updated(compiled):
    run, count = compiled(lambda x, count: (count.add_(1), x * 2)[1]), torch.zeros((), dtype=torch.float64)
    with pytest.warns(UserWarning, match="in eager"):
        for _ in range(2):
            run(torch.ones(3), count)
    assert count == 2


def test_a_write_through_unfold_keeps_the_other_elements(compiled):
    x = torch.arange(1.0, 6.0)
    with pytest.warns(UserWarning, match="unfold"):
        compiled(lambda x: x.unfold(0, 2, 2).t().mul_(2).sum())(x)
    assert x.tolist() == [2, 4, 6, 8, 5]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def halve_gradient(x):
    x.register_hook(lambda grad: grad * 0.5)
    return x


def weighted_gradient(fn, device):
    x = torch.arange(6.0, device=device).view(2, 3).requires_grad_()
    return torch.autograd.grad(sum(y.sum() * weight for weight, y in enumerate(fn(x), 1)), x)


@pytest.mark.parametrize("custom", [Reverse.apply, halve_gradient], ids=["function", "hook"])
@pytest.mark.parametrize(
    "program",
    [
        lambda custom, x: (y := x.sin(), custom(y[0])),
        lambda custom, x: (y := custom(x.sin()), y[-1]),
        lambda custom, x: custom(x.sin()).unbind(),
        lambda custom, x: (custom(x[0])[1:],),
    ],
    ids=["beside its base", "beside a view", "two views", "view of an argument"],
)
def test_a_custom_gradient_between_aliases_is_kept(program, custom, device, compiled):
    if custom is halve_gradient and torch.__version__ < "2.11":
        pytest.skip("Dynamo does not trace the hook")

    def fn(x):
        return program(custom, x)

    with pytest.warns(UserWarning, match="between tensors that share memory"):
        got = weighted_gradient(compiled(fn), device)
    torch.testing.assert_close(got, weighted_gradient(fn, device))


@pytest.mark.parametrize(
    "fn",
    [lambda x: (Reverse.apply(x), x.cos()), lambda x: (Reverse.apply(x.sin())[0], x.cos())],
    ids=["argument", "only view"],
)
def test_other_custom_gradients_are_traced(fn, device, compiled):
    got = weighted_gradient(compiled(fn, options={"strict": True}), device)
    torch.testing.assert_close(got, weighted_gradient(fn, device))
