"""Products of fp8 and fp4 matrices with scales: torch's on a GPU, and of the scaled values elsewhere."""

import itertools

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.records import fp4
from fusionfe.records.dtypes import FP4

TILE = (128, 4)
"""cuBLAS takes block scales in tiles of so many rows and columns."""

_BLOCKS = {torch.float8_e4m3fn: 16, torch.float8_e8m0fnu: 32}  # values to a scale, by its dtype


def product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if a.is_cuda:
        _check_device(a, scale_a, offsets is not None)
    if offsets is not None:
        return _grouped(a, b, scale_a, scale_b, offsets).to(dtype)
    if scale_a.dtype in _BLOCKS:
        scale_a, scale_b = scale_a.flatten(), scale_b.flatten()
        if not a.is_cuda:
            return (_block_scaled(a, scale_a) @ _block_scaled(b.T, scale_b).T).to(dtype)
        return torch_private.scaled_mm(a, b, scale_a, scale_b, dtype)

    (m, k), n = a.shape, b.shape[1]
    if scale_a.numel() in (1, m) and scale_b.numel() in (1, n):
        scale_a, scale_b = scale_a.reshape(-1, 1), scale_b.reshape(1, -1)
        if a.is_cuda and scale_a.numel() * scale_b.numel() > 1:
            if dtype is not torch.bfloat16:  # The kernel for scales by row gives only that.
                one = scale_a.new_ones(())
                return (torch_private.scaled_mm(a, b, one, one, torch.float32) * scale_a * scale_b).to(dtype)
            scale_a, scale_b = scale_a.expand(m, 1).contiguous(), scale_b.expand(1, n).contiguous()
    if a.is_cuda:
        return torch_private.scaled_mm(a, b, scale_a, scale_b, dtype)
    return ((a.float() * _spread(scale_a, m, k)) @ (b.float() * _spread(scale_b, k, n))).to(dtype)


def _check_device(a: Tensor, scale: Tensor, is_grouped: bool) -> None:
    least, what = (9, 0), "grouped fp8 products"
    if scale.dtype in _BLOCKS:
        least, what = (10, 0), "fp4 products" if a.dtype is FP4 else "products with 8-bit block scales"
    elif not is_grouped:
        least, what = (8, 9), "fp8 products"
    if (found := torch.cuda.get_device_capability(a.device)) < least:
        raise RuntimeError(
            f"{what} need a GPU of compute capability {least[0]}.{least[1]} or more, and "
            f"{torch.cuda.get_device_name(a.device)} has {found[0]}.{found[1]}"
        )


def _spread(scale: Tensor, *shape: int) -> Tensor:
    """A scale for each element, from one for all, for each, or for each 128 along a dim."""
    if scale.ndim != 2 or any(count not in (1, n, -(-n // 128)) for count, n in zip(scale.shape, shape)):
        raise RuntimeError(f"scales of sizes {list(scale.shape)} do not fit a matrix of sizes {list(shape)}")
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(128, dim).narrow(dim, 0, size)
    return scale


def _block_scaled(x: Tensor, swizzled: Tensor) -> Tensor:
    """The float32 values of a matrix with blocks along its rows."""
    values, block = fp4.unpacked(x) if x.dtype is FP4 else x.float(), _BLOCKS[swizzled.dtype]
    rows, columns = values.shape
    down, across = -(-rows // TILE[0]), -(-columns // (block * TILE[1]))
    if swizzled.numel() != (count := down * across * TILE[0] * TILE[1]):
        raise RuntimeError(f"{rows}x{columns} values need {count} swizzled scales, got {swizzled.numel()}")
    scales = (
        swizzled.float()
        .view(down, across, 32, 4, 4)
        .transpose(1, 3)
        .reshape(down * TILE[0], across * TILE[1])
    )
    return values * scales.repeat_interleave(block, 1)[:rows, :columns]


def _grouped(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offsets: Tensor) -> Tensor:
    """In bfloat16 on a GPU, where torch gives nothing else."""
    if scale_a.dtype in _BLOCKS and not a.is_cuda:
        raise RuntimeError("grouped products with block scales need a GPU of compute capability 10.0 or more")
    count, m, n = len(offsets), a.shape[-2], b.shape[-1]
    if scale_a.dtype not in _BLOCKS:
        # Each group has scales of its own for an operand's rows or columns, unless it has only some of those.
        shapes = (m,) if b.ndim == 3 else (count, m), (n,) if a.ndim == 3 else (count, n)
        for scale, shape in zip((scale_a, scale_b), shapes):
            if scale.numel() != torch.Size(shape).numel():
                raise RuntimeError(f"expected scales for sizes {list(shape)}, got sizes {list(scale.shape)}")
        scale_a, scale_b = (x.reshape(shape).contiguous() for x, shape in zip((scale_a, scale_b), shapes))
        if a.is_cuda and a.ndim == b.ndim:
            scale_a, scale_b = scale_a.flatten(), scale_b.flatten()
    if a.is_cuda:
        return torch_private.scaled_grouped_mm(a, b, scale_a, scale_b, offsets.int())

    a, b = a.float(), b.float()
    result = a.new_zeros((count,) * (a.ndim == b.ndim) + (m, n))
    for i, group in enumerate(itertools.starmap(slice, itertools.pairwise([0, *offsets.tolist()]))):
        if b.ndim == 3:
            result[group] = a[group] @ b[i] * scale_a[group, None] * scale_b[i]
        elif a.ndim == 3:
            result[:, group] = a[i] @ b[:, group] * scale_a[i, :, None] * scale_b[group]
        else:
            result[i] = a[:, group] @ b[group] * scale_a[i, :, None] * scale_b[i]
    return result
