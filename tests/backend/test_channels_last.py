"""Chains of convolutions run in channels-last, and what the user gets has eager's strides."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusionfe import torch_private
from fusionfe.backend.passes import channels_last
from fusionfe.torch_private import compiling
from tests.backend.scenarios import leaf, with_grads, without_emulator

pytestmark = pytest.mark.usefixtures("no_tf32")


@pytest.fixture(autouse=True)
def _in_any_dtype(monkeypatch):
    monkeypatch.setattr(compiling, "may_cache_trace", lambda: False)  # Its key does not know of this.
    monkeypatch.setattr(channels_last, "_has_tensor_cores", lambda x: True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.up = nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 2, 2)

    def forward(self, x):
        x = self.first(x)
        x = x + self.second(F.silu(self.norm(x)))
        return self.up(F.max_pool2d(x, 2))


def layouts_of_convolutions(run, *args):
    found = []

    def watch(op, args, kwargs):
        if "convolution" in str(op):
            images = [x for x in args[:3] if isinstance(x, torch.Tensor) and x.ndim == 4]
            found.append(all(x.is_contiguous(memory_format=torch.channels_last) for x in images))
        return op(*args, **kwargs)

    with torch_private.intercepting_ops(watch):
        run(*args)
    return found


def assert_like(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3, check_stride=True)


def test_training(device, compiled):
    block, x = Block().to(device), leaf(2, 3, 6, 8, device=device)
    run = with_grads(compiled(block), block)
    assert_like(run(x), with_grads(block, block)(x))
    assert layouts_of_convolutions(run, x) == [True] * 6


@without_emulator
@pytest.mark.parametrize("trains", [False, True])
def test_results_that_are_views_or_feed_a_product(device, compiled, trains):
    def fn(x, w):
        y = F.conv2d(x, w, padding=1).tanh()
        z = F.conv2d(y, w, padding=1)
        return y, y[:, 1:], z.view(2, -1), z.flatten(2).mT @ y.flatten(2)

    def whole(fn):
        results = fn(x, w)
        assert results[1].untyped_storage().data_ptr() == results[0].data_ptr()
        return results, torch.autograd.grad(sum(y.sin().sum() for y in results), (x, w)) if trains else ()

    x, w = leaf(2, 4, 5, 5, device=device), (torch.randn(4, 4, 3, 3, device=device) / 9).requires_grad_()
    with torch.set_grad_enabled(trains):
        assert_like(whole(run := compiled(fn)), whole(fn))
        assert layouts_of_convolutions(run, x, w) == [True] * 2


@without_emulator
def test_one_convolution_is_left_alone(device, compiled):
    run, args = (
        compiled(F.conv2d),
        (torch.randn(2, 4, 5, 5, device=device), torch.randn(4, 4, 3, 3, device=device)),
    )
    run(*args)
    assert layouts_of_convolutions(run, *args) == [False]
