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


@pytest.mark.xfail(strict=True, reason="a custom op that writes gets a copy of its argument")
def test_custom_op_updates_a_cache_without_copying_it(device, compiled):
    """Speed only: an op that writes one row of a cache is handed the cache itself, not a copy."""

    def fn(cache, row):
        store_row(cache, row * 2)
        return cache[3] + 1

    cache = torch.zeros(64, 8, device=device)
    assert compiled(fn)(cache, torch.ones(8, device=device)).eq(3).all() and cache.sum() == 16
    assert ADDRESSES[-1] == cache.data_ptr(), "the whole cache was copied out and back"
