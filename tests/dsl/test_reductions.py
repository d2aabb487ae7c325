"""Reductions."""

import pytest
import torch

INF, NAN = float("inf"), float("nan")


# Sizes 0 and 1


@pytest.mark.parametrize("shape", [(0, 6), (6, 0), (0, 0)], ids=str)
def test_sum_of_an_empty_tensor(device, check, fused, shape):
    """Summing an empty tensor gives zeros or an empty result, along either axis."""

    def define(fd, x):
        y = fd.ops.exp(x)
        fd.add_output(fd.ops.sum(y, [0]))
        fd.add_output(fd.ops.sum(y, [1]))

    def eager(x):
        return x.exp().sum(0), x.exp().sum(1)

    check(fused(define), eager, lambda: torch.randn(shape, device=device))


def test_variance_over_axes_that_include_size_one(device, check, fused):
    """A size-1 axis among the reduced axes does not change the element count."""

    def define(fd, x):
        fd.add_output(fd.ops.var(x, [0, 2], correction=1))

    check(fused(define), lambda x: x.var((0, 2)), lambda: torch.randn(9, 4, 1, device=device))


# Expanded inputs


def test_sum_of_an_expanded_input(device, check, fused):
    """Stride-0 axes count with their full size, whether they are reduced or kept."""

    def define(fd, x):
        fd.add_output(fd.ops.sum(x, [0]))
        fd.add_output(fd.ops.sum(x, [1]))

    def make():
        return torch.randn(1, 5, 1, device=device).expand(7, 5, 3)

    check(fused(define), lambda x: (x.sum(0), x.sum(1)), make)


# Reductions


@pytest.mark.parametrize("width", [7, 3001])
def test_max_and_min_propagate_nan(device, check, fused, width):
    """A NaN at the start, middle or end of a row makes its max and min NaN."""

    def define(fd, x):
        fd.add_output(fd.ops.max(x, [1]))
        fd.add_output(fd.ops.min(x, [1]))

    def make():
        x = -1 - torch.rand(5, width, device=device)
        x[0, 0] = x[1, width // 2] = x[2, -1] = NAN
        x[3] = -INF
        return x

    check(fused(define), lambda x: (x.amax(1), x.amin(1)), make, exact=True)


def test_variance_with_a_large_mean(device, check, fused):
    """Variance stays accurate when the mean is thousands of standard deviations from zero."""

    def define(fd, x):
        var, mean = fd.ops.var_mean(x, [1], correction=1)
        fd.add_output(var)
        fd.add_output(mean)

    def eager(x):
        return [t.float() for t in torch.var_mean(x.double(), 1)]

    check(fused(define), eager, lambda: torch.randn(4, 1500, device=device) + 8000, tol=5e-3)
