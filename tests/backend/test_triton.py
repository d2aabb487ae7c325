"""Users' own Triton kernels are given the tensors that they write to."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@triton.jit
def _store_twice(source, dest, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dest + at, tl.load(source + at, mask=at < count) * 2, mask=at < count)


def store_twice(source, dest):
    _store_twice[(triton.cdiv(source.numel(), 64),)](source, dest, source.numel(), BLOCK=64)


def fn(cache, row):
    old = cache[0].sin()
    first, second = torch.empty_like(row), torch.empty_like(row)
    store_twice(row + 1, first)
    store_twice(first, second)
    store_twice(second, cache)
    return old + cache[0] + first - second


@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}])
def test_a_kernel_writes_a_cache_and_temporaries(compiled, check, settings):
    run = compiled(fn, **settings)
    for _ in range(4):
        check(run, fn, lambda: (torch.randn(8, 100, device="cuda"), torch.randn(100, device="cuda")))


def test_the_cache_is_not_copied(compiled):
    run, cache, row = compiled(fn), torch.zeros(4096, 4096, device="cuda"), torch.ones(4096, device="cuda")
    run(cache, row)
    torch.cuda.reset_peak_memory_stats()
    run(cache, row)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < cache.nbytes / 4
