"""Integers, booleans, casts and signed zero."""

import pytest
import torch

from fusionfe import DataType

INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_division_signs(device, check, fused, dtype):
    """On integers div truncates, fmod follows the dividend and remainder the divisor."""

    def define(fd, a, b):
        for op in (fd.ops.div, fd.ops.fmod, fd.ops.remainder):
            fd.add_output(op(a, b))

    def eager(a, b):
        return torch.div(a, b, rounding_mode="trunc"), torch.fmod(a, b), torch.remainder(a, b)

    def make():
        big = torch.iinfo(dtype).max - 2
        a = torch.tensor([11, -11, 11, -11, 12, -12, 0, big, -big], dtype=dtype, device=device)
        b = torch.tensor([4, 4, -4, -4, -4, 4, -4, 7, 7], dtype=dtype, device=device)
        return a, b

    check(fused(define), eager, make)


def test_boolean_addition_saturates_and_sum_counts(device, check, fused):
    """True plus True is True, also when cast afterwards, while a sum of booleans counts."""

    def define(fd, a, b):
        either = fd.ops.add(a, b)
        fd.add_output(fd.ops.cast(either, dtype=DataType.Float))
        fd.add_output(fd.ops.sum(either, [1]))

    def make():
        return torch.rand(3, 700, device=device) > 0.4, torch.rand(3, 700, device=device) > 0.4

    check(fused(define), lambda a, b: ((a + b).float(), (a + b).sum(1)), make, exact=True)


def test_cast_through_integer_truncates(device, check, fused):
    """A cast to integer and back rounds toward zero and is not optimised away."""

    def define(fd, x):
        whole = fd.ops.cast(x, dtype=DataType.Int32)
        fd.add_output(fd.ops.cast(whole, dtype=DataType.Float))

    def make():
        return torch.tensor([-2.9, -1.5, -0.4, 0.4, 0.999, 1.5, 2.5, 70000.7], device=device)

    check(fused(define), lambda x: x.int().float(), make, exact=True)


def test_zero_constants_keep_their_sign(device, check, fused):
    """The constants 0.0 and -0.0 are distinct, and adding 0.0 is not the identity."""

    def define(fd, x):
        fd.add_output(fd.ops.mul(x, fd.define_scalar(0.0)))
        fd.add_output(fd.ops.mul(x, fd.define_scalar(-0.0)))
        fd.add_output(fd.ops.add(x, fd.define_scalar(0.0)))
        fd.add_output(fd.ops.neg(x))

    def make():
        return torch.tensor([0.0, -0.0, 3.0, -3.0, INF, NAN], device=device)

    check(fused(define), lambda x: (x * 0.0, x * -0.0, x + 0.0, -x), make, exact=True)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_sigmoid_of_huge_and_infinite_parts(device, fused, dtype):
    parts = torch.tensor([0.0, 2.0, -1.0, 501.0, -501.0, 1e20, -1e20, torch.inf, -torch.inf, torch.nan])
    z = torch.view_as_complex(torch.cartesian_prod(parts, parts)).to(device, dtype)
    (got,) = fused(lambda fd, x: fd.add_output(fd.ops.sigmoid(x)))(z)
    torch.testing.assert_close(got, z.sigmoid(), equal_nan=True)
