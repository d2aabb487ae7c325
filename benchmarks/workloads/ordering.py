"""Scans, sorts and scatters over axes, lengths, dtypes, k and skewed indices. None may lose to a peer."""

from typing import Any

import torch
from torch import Tensor

from .base import Draw, Workload
from .functions import TorchFunction

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
ORDERING: list[Workload] = []


class _Row(TorchFunction):
    set = "ordering"


def _add(
    title: str, shape: tuple[int, ...], dtype: torch.dtype, function: Any, make: Any = None, **traits: Any
) -> None:
    name = f"{title} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    small = tuple(min(size, 70) for size in shape)
    make = make or (lambda draw, *_: [draw.normal()])
    ORDERING.append(_Row(shape, dtype=dtype, title=name, function=function, make=make, small=small, **traits))


for _shape, _dim, _dtype in [
    ((1 << 22, 2), 1, F32),
    ((1 << 21, 7), 1, F32),
    ((1 << 19, 32), 1, BF16),
    ((65536, 100), 1, F16),
    ((16384, 1023), 1, F32),
    ((2048, 16384), 1, BF16),
    ((64, 50257), 1, F32),
    ((4, 1 << 22), 1, F64),
    ((1000,), 0, F32),
    ((100_000,), 0, F32),
    ((1 << 26,), 0, BF16),
    ((1 << 19, 3), 0, F32),
    ((1 << 18, 64), 0, F32),
    ((65536, 256), 0, F16),
    ((4096, 4096), 0, F32),
    ((2, 1 << 23), 0, BF16),
    ((64, 300, 500), 1, F32),
]:
    _add(
        f"cumsum dim {_dim}",
        _shape,
        _dtype,
        lambda x, dim=_dim: x.float().cumsum(dim).to(x.dtype) if x.itemsize == 2 else x.cumsum(dim),
    )
_add("cumsum of a mask", (512, 8192), F32, lambda x: (x > 0).cumsum(1))
_add("cumsum reversed", (8192, 2048), F32, lambda x: x.flip(1).cumsum(1).flip(1))
_add("cumprod dim 0", (512, 32768), F32, lambda x: (1 + x / 64).cumprod(0))
_add("cummax with indices", (8192, 1024), F32, lambda x: tuple(x.cummax(1)))
_add("logcumsumexp", (4096, 2048), F32, lambda x: x.logcumsumexp(1))

for _shape, _dim, _dtype in [
    ((1 << 21, 2), 1, F32),
    ((1 << 18, 20), 1, F32),
    ((65536, 64), 1, BF16),
    ((8192, 1000), 1, F16),
    ((2048, 4096), 1, F32),
    ((512, 8192), 1, BF16),
    ((4096, 512), 1, F64),
    ((128, 32768), 0, F32),
    ((100,), 0, F32),
    ((5000,), 0, F32),
    ((1, 50257), 1, F32),
    ((16, 32000), 1, BF16),
    ((512, 16384), 1, F32),
    ((256, 33000), 1, F16),
    ((16, 100_000), 1, F32),
    ((1 << 24,), 0, F32),
]:
    _add(f"sort dim {_dim}", _shape, _dtype, lambda x, dim=_dim: tuple(x.sort(dim=dim, stable=True)))

for _shape, _k, _dtype in [
    ((1 << 18, 8), 2, BF16),
    ((32768, 64), 6, F32),
    ((8192, 256), 8, BF16),
    ((4096, 1000), 5, F16),
    ((1024, 4096), 64, F32),
    ((4096, 512), 256, F32),
    ((1, 128256), 1, F32),
    ((1, 50257), 40, BF16),
    ((256, 32000), 20, F16),
    ((8, 262144), 1000, F32),
    ((1, 1 << 26), 100, F32),
    ((4, 100_000), 20_000, F32),
]:
    _add(f"topk {_k}", _shape, _dtype, lambda x, k=_k: x.topk(min(k, x.shape[-1])).values)


def _entries(power: int) -> Any:
    """With a higher power, the first few rows take more of the values.

    Those are then whole numbers, since in a sum of so many others rounding would hide a lost one.
    """

    def make(draw: Draw, entries: int, columns: int, rows: int) -> list[Tensor]:
        index = (draw.integers(entries, 1 << 20).double().div(1 << 20) ** power * rows).long()
        x, values = draw.normal((rows, columns)), draw.normal((entries, columns))
        return [x, index, values] if power == 1 else [x.round(), index, values.round()]

    return make


def _index_add(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return x.float().index_add(0, index, values.float()).to(x.dtype)


def _embedding_backward(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(values, index, len(x), -1, False)


def _extreme(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return x.scatter_reduce(0, index[:, None].expand_as(values), values, "amax")


for _title, _function, _shape, _power, _dtype in [
    ("index_add", _index_add, (1000, 16, 100), 1, F32),
    ("index_add", _index_add, (1 << 24, 1, 1 << 20), 1, F32),
    ("index_add", _index_add, (1 << 22, 1, 100), 1, F32),
    ("index_add", _index_add, (1 << 20, 16, 50_000), 1, F16),
    ("index_add", _index_add, (500_000, 127, 20_000), 1, F32),
    ("index_add", _index_add, (16384, 4096, 4096), 1, BF16),
    ("index_add skewed", _index_add, (1 << 20, 64, 100_000), 16, F32),
    ("index_add skewed", _index_add, (1 << 21, 4, 100_000), 16, F32),
    ("embedding_bwd", _embedding_backward, (512, 768, 30522), 1, F32),
    ("embedding_bwd", _embedding_backward, (8192, 1024, 50257), 1, BF16),
    ("embedding_bwd skewed", _embedding_backward, (32768, 768, 30522), 8, BF16),
    ("embedding_bwd skewed", _embedding_backward, (65536, 256, 2), 1, F32),
    ("amax", _extreme, (1 << 20, 32, 40_000), 1, F32),
    ("amax skewed", _extreme, (1 << 20, 8, 40_000), 16, BF16),
    ("index_put", lambda x, i, v: x.index_put((i,), v, accumulate=True), (1 << 20, 8, 100_000), 1, F32),
]:
    _add(f"scatter {_title}", _shape, _dtype, _function, _entries(_power))
