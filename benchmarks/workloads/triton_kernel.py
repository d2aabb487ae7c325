"""A kernel as a user would write it. It stands apart because only CUDA builds of torch bring Triton."""

import triton  # type: ignore[import-not-found]
import triton.language as tl  # type: ignore[import-not-found]
from torch import Tensor


@triton.jit
def _copy(source, dest, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dest + at, tl.load(source + at, mask=at < count), mask=at < count)


def store_rows(cache: Tensor, rows: Tensor) -> None:
    _copy[(triton.cdiv(rows.numel(), 2048),)](rows, cache, rows.numel(), BLOCK=2048)
