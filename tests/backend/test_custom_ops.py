"""Custom ops that write to their arguments."""

import pytest
import torch

from tests.backend.scenarios import without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


@torch.library.custom_op("fusionfe_test::mirror_into", mutates_args=["dest", "tally"])
def mirror_into(source: torch.Tensor, dest: torch.Tensor, tally: torch.Tensor) -> None:
    for row in range(len(source)):
        dest[row] = source[-1 - row]
    tally += 1


def test_custom_op_writes_views_and_reads_a_clone(device, compiled, check):
    """An op that writes two arguments gets a real clone, and later ops see both writes."""

    def fn(state, tallies):
        mirror_into(state[1:].clone(), state[1:], tallies[1])
        first, second = torch.zeros_like(state), torch.zeros_like(state)
        mirror_into(state * 2, first, second)
        return state + first - second, tallies * 2

    check(compiled(fn), fn, lambda: (torch.randn(5, 3, device=device), torch.zeros(3, device=device)))


@torch.library.custom_op(
    "fusionfe_test::raw_double_", mutates_args=["x"], tags=[torch.Tag.needs_exact_strides]
)
def raw_double_(x: torch.Tensor, row_step: int) -> None:
    x.as_strided(x.shape, (row_step, 1)).mul_(2)


def test_custom_kernel_updates_a_slice_by_its_strides(device, compiled, check):
    """A kernel that is told a slice's row step gets memory with that step."""

    def fn(x):
        scratch = x.tanh()
        raw_double_(scratch[:, :4], scratch.stride(0))
        return scratch + 1

    check(compiled(fn), fn, lambda: torch.randn(3, 10, device=device))


ADDRESSES = []


@torch.library.custom_op("fusionfe_test::store_row", mutates_args=["cache"])
def store_row(cache: torch.Tensor, row: torch.Tensor) -> None:
    ADDRESSES.append(cache.data_ptr())
    cache[3] = row


def test_custom_op_updates_a_cache_without_copying_it(device, compiled):
    """Speed only: an op that writes one row of a cache is handed the cache itself, not a copy."""

    def fn(cache, row):
        store_row(cache, row * 2)
        return cache[3] + 1

    cache = torch.zeros(64, 8, device=device)
    assert compiled(fn)(cache, torch.ones(8, device=device)).eq(3).all() and cache.sum() == 16
    assert ADDRESSES[-1] == cache.data_ptr(), "the whole cache was copied out and back"


@torch.library.custom_op("fusionfe_test::bump", mutates_args=["xs", "count"])
def bump(
    xs: list[torch.Tensor], by: torch.Tensor, count: torch.Tensor | None, *, times: int = 1
) -> torch.Tensor:
    ADDRESSES.append(xs[0].untyped_storage().data_ptr())
    for x in xs:
        for row in x:  # Row by row, so that an operand on the same memory would show.
            row += by.sum() * times
    if count is not None:
        count += 1
    return xs[0].sum()


bump.register_fake(lambda xs, by, count, *, times=1: by.new_empty(()))


def twice(x, y):
    return bump([x], y, None) + bump([x[1:], y], x[0] + 1, None, times=2), x * 2


def views(x, y):
    bump([x[:, 1:3]], y, None)
    bump([x.T[2:]], y, y[0].clone())
    return x.sum(0)


def read_before(x, y):
    old = x.sin()
    bump([x], y, None)
    return old + x, x


def then_scaled(x, y):
    bump([x], y, None)
    between = x.clone()
    x.mul_(3)
    return between


def old_value_returned(x, y):
    old = x.clone()
    bump([x], old, None)
    return old


def only_a_copy(x, y):
    bump([copy := x.clone()], y, None)
    x.add_(1)
    return copy


def equal_temporaries(x, y):
    a, b, c = x.cos(), x.cos(), x.cos()
    bump([a, b], c, None)
    bump([b], y, None)
    return a + 2 * b + 3 * c


def operands_on_one_slice(x, y):
    bump([x[1:]], x[0], None)
    bump([x[:, 1:].T], x[2], None)
    return x * 2


def after_a_partial_update(x, y):
    x[0] = y
    bump([x], y, None)
    x[1] += 1
    return x * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        twice,
        views,
        read_before,
        then_scaled,
        old_value_returned,
        only_a_copy,
        equal_temporaries,
        operands_on_one_slice,
        after_a_partial_update,
    ],
)
def test_updates_by_an_op_are_eagers(device, compiled, check, fn, dynamic):
    """Also where the argument is a slice whose offset changes, which Dynamo does not guard."""
    run = compiled(fn, dynamic=dynamic)
    for start in (1, 2, 0):

        def make():
            return torch.randn(6, 5 if fn is operands_on_one_slice else 4, device=device)[
                start : start + 3, :4
            ], torch.randn(4, device=device)

        check(run, fn, make)
        if fn not in (only_a_copy, equal_temporaries, after_a_partial_update):
            ADDRESSES.clear()
            run(*(args := make()))
            assert set(ADDRESSES) == {args[0].untyped_storage().data_ptr()}


def test_the_backward_gets_the_values_from_before_and_after_an_update(device, compiled):
    def fn(w, x, y):
        before = (w * x.clone()).sin()
        bump([x], y, None)
        return before + (w * x.clone()).cos()

    def gradient(run):
        w, x, y = (torch.linspace(0, 1, 8, device=device).view(2, 4).clone() for _ in range(3))
        total = run(w.requires_grad_(), x, y) + run(w, x, y)
        return torch.autograd.grad(total.sum(), w), x

    torch.testing.assert_close(gradient(compiled(fn)), gradient(fn))
