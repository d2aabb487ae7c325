"""Steps in which a custom op, or a Triton kernel, writes a few rows of a large cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .training import Task


@torch.library.custom_op("fusionfe_benchmarks::store_rows", mutates_args=["cache"])
def _store_rows(cache: Tensor, rows: Tensor) -> None:
    cache[: len(rows)] = rows


def _block(store: Callable[[Tensor, Tensor], None], small: bool) -> Task:
    tokens, width = (8, 64) if small else (8192, 4096)
    x = torch.randn(tokens, width, dtype=torch.bfloat16)

    def step(linear: nn.Module, x: Tensor, cache: Tensor) -> Tensor:
        store(cache, F.silu(linear(F.rms_norm(x, [width]))))
        return x + cache[:tokens].tanh()

    return Task(nn.Linear(width, width, dtype=x.dtype), (x, x.new_zeros(16 * tokens, width)), step, None)


def custom_op_block(small: bool) -> Task:
    return _block(_store_rows, small)


def triton_block(small: bool) -> Task:
    from .triton_kernel import store_rows

    return _block(store_rows, small)
