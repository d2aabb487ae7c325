"""Reshape, slice, pad, cat and the other ops that move elements."""

import pytest
import torch
import torch.nn.functional as F


def test_rotate_halves_then_append_an_empty_slice(device, check, fused):
    """Slices of a reshaped tensor can be concatenated in a new order, an empty one included."""

    def define(fd, x):
        heads = fd.ops.reshape(x, [5, 3, 10])

        def part(lo, hi):
            return fd.ops.slice(heads, start_indices=[0, 0, lo], end_indices=[5, 3, hi])

        rotated = fd.ops.cat([fd.ops.neg(part(5, 10)), part(0, 5)], dim=2)
        fd.add_output(fd.ops.cat([fd.ops.add(rotated, heads), part(0, 0)], dim=2))

    def eager(x):
        heads = x.reshape(5, 3, 10)
        return torch.cat([-heads[..., 5:], heads[..., :5]], 2) + heads

    check(fused(define, static_sizes=True), eager, lambda: torch.randn(5, 30, device=device))


@pytest.mark.parametrize("widths", [(2, 3), (-1, 2), (3, -2), (-2, -2)], ids=str)
def test_pad_value_bypasses_the_producer(device, check, fused, widths):
    """Padding holds the pad value, not a function of it, and negative widths crop."""

    def define(fd, x):
        fd.add_output(fd.ops.pad(fd.ops.exp(x), list(widths), fd.define_scalar(-2.5)))

    def eager(x):
        return F.pad(x.exp(), widths, value=-2.5)

    check(fused(define), eager, lambda: torch.randn(6, 4, device=device))
