"""Awkward values of each dtype, and a comparison that takes any dtype."""

import itertools

import torch

INF, NAN = float("inf"), float("nan")

_REALS = [0.0, -0.0, 0.3, -0.75, 0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 7.0, 1e-3, -40.0, 6e4, INF, -INF, NAN]
# Off the axes, where the branch cuts are, and small enough that no function amplifies an error much.
_COMPLEXES = [0.5 + 0.25j, -0.75 + 1.5j, 2 - 1j, -1.25 - 0.5j, 1e-3 + 2e-3j, 3 + 0.125j, -0.125 - 2.5j]


def special_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        return torch.tensor(_COMPLEXES, dtype=dtype)
    if dtype.is_floating_point:
        return torch.tensor(_REALS, dtype=torch.float64).to(dtype)
    info = torch.iinfo(dtype)
    values = [0, 1, -1, 2, -2, 3, -7, 12, info.bits - 1, info.bits, 100, info.max, info.min, info.min + 1]
    return torch.tensor([value for value in values if value >= info.min], dtype=dtype)


def operand_grid(dtype, arity):
    """`arity` vectors, of which the first two run through all pairs of special values."""
    values = special_values(dtype)
    count = len(values)
    pairs = list(itertools.product(range(count), repeat=2))
    rows = [(i, j, (i + 3 * j + 2) % count, (2 * i + j + 5) % count) for i, j in pairs]
    return [torch.stack([values[row[k]] for row in rows]) for k in range(arity)]


def assert_same(got, want, what="", tol=None):
    """Equal dtypes and shapes, and values that are equal up to the rounding of their dtype."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), what
    got, want = got.cpu(), want.cpu()
    if want.dtype is torch.uint64:
        got, want = got.view(torch.int64), want.view(torch.int64)
    elif want.is_floating_point() and want.itemsize == 1:
        got, want = got.float(), want.float()
    if tol is None and want.dtype in (torch.float32, torch.complex64):
        tol = 1e-5
    torch.testing.assert_close(
        got, want, rtol=tol, atol=tol, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
