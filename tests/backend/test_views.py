"""Results that are views, in graphs that update an argument."""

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
        return loss, loss.detach()

    memory, weight = torch.ones(5, device=device), torch.full((4,), 3.0, device=device, requires_grad=True)
    with pytest.warns(UserWarning, match="in eager"):
        loss, detached = compiled(fn)(memory[:4], weight, memory[1:])
    assert loss.tolist() == detached.tolist() == [6, 6, 6, 3]
