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


def test_a_shifted_read_of_an_odd_length_stays_inside(device, check, fused):
    def define(fd, x):
        fd.add_output(fd.ops.ne(x, fd.ops.pad(x, [-1, 1])))

    def eager(x):
        return x != F.pad(x, [-1, 1])

    check(fused(define, static_sizes=True), eager, lambda: torch.randn(591, device=device) > 0)


def test_reduce_a_selection_from_single_elements(device, check, fused):
    """Each lane loads an index of its own, which decides the piece that it reads."""

    def define(fd, x, b, index):
        a = fd.ops.sum(x, [0, 1], keepdim=True)
        fd.add_output(fd.ops.min(fd.ops.index_select(fd.ops.cat([a, a, b, a]), index, 0), [0]))

    def eager(x, b, index):
        a = x.sum([0, 1], keepdim=True)
        return torch.cat([a, a, b, a])[index].amin(0)

    def inputs():
        x, b = torch.randint(9, (3, 1038), device=device).float(), torch.randn(1, 1, device=device)
        return x, b, torch.arange(8, device=device) % 4

    check(fused(define), eager, inputs)


def test_a_read_that_wraps_round_near_the_end_stays_inside(device, check, fused):
    def define(fd, x):
        places = fd.ops.fmod(fd.ops.iota(x.size(0) * 2, 0, 1) + 4, x.size(0))
        fd.add_output(fd.ops.index_select(x, places, 0))

    def eager(x):
        return x.roll(-4).repeat(2)

    check(fused(define, static_sizes=True), eager, lambda: torch.randn(4102, device=device).bfloat16()[2:])
