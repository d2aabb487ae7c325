"""Strides, stride orders and contiguity.

`stride_order[i]` is the rank of dim i in memory, with 0 innermost. A memory order is the inverse view: the
dims from outermost to innermost. Contiguity flags are listed in memory order.
"""

from collections.abc import Sequence

import torch

from fusionfe.records.dtypes import copyable


def check_stride_order(stride_order: Sequence[int], rank: int) -> tuple[int, ...]:
    """`stride_order` with negative entries wrapped, and row-major if it is empty."""
    if not stride_order:
        return tuple(range(rank - 1, -1, -1))
    if len(stride_order) != rank:
        raise RuntimeError(f"Length of stride_order argument must be {rank}, got {list(stride_order)}")
    if not all(-rank <= entry < rank for entry in stride_order):
        raise RuntimeError(f"stride_order argument is out of range for {rank} dims: {list(stride_order)}")
    wrapped = tuple(entry % rank for entry in stride_order)
    if len(set(wrapped)) != rank:
        raise RuntimeError(f"duplicated stride_order entries: {list(stride_order)}")
    return wrapped


def memory_order(stride_order: Sequence[int]) -> list[int]:
    return sorted(range(len(stride_order)), key=stride_order.__getitem__, reverse=True)


def complete_order(order: Sequence[int], rank: int) -> list[int]:
    """A memory order of some dims, with each other dim put at its own logical position."""
    full = list(order)
    for dim in range(rank):
        if dim not in order:
            full.insert(dim, dim)
    return full


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The contiguity and the stride order that describe a tensor."""
    rank = len(sizes)
    if len(strides) != rank:
        raise RuntimeError(f"got {rank} sizes but {len(strides)} strides")
    if any(stride < 0 for stride in strides):
        raise RuntimeError(f"strides must not be negative, got {list(strides)}")
    order = complete_order([dim for dim in memory_order(strides) if strides[dim]], rank)
    contiguity: list[bool | None] = []
    stride_order = [0] * rank
    dense_stride = 1
    for position, dim in enumerate(reversed(order)):
        stride_order[dim] = position
        if sizes[dim] == 1 or strides[dim] == 0:
            contiguity.append(None)
        else:
            contiguity.append(strides[dim] == dense_stride)
            dense_stride = strides[dim] * sizes[dim]
    return contiguity[::-1], stride_order


def overlaps_itself(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements of a tensor are at one address."""
    if 0 in sizes:
        return False
    dims = sorted((stride, size) for size, stride in zip(sizes, strides) if size > 1)
    span, count, interleaved = 1, 1, False
    for stride, size in dims:
        interleaved = interleaved or stride < span
        span += stride * (size - 1)
        count *= size
        if count > span:
            return True
    if not interleaved:
        return False
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for stride, size in dims:
        offsets = offsets.unsqueeze(-1) + stride * torch.arange(size, device="cpu")
    return offsets.unique().numel() < count


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tensor without gaps whose dims lie in memory in `order`, outermost first."""
    strides = [0] * len(sizes)
    stride = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= max(sizes[dim], 1)
    return tuple(strides)


def expanded_strides(sizes: Sequence[int], order: Sequence[int], expanded: Sequence[bool]) -> tuple[int, ...]:
    """As `dense_strides`, where the expanded dims take no room."""
    dense = dense_strides([1 if repeats else size for size, repeats in zip(sizes, expanded)], order)
    return tuple(0 if repeats else stride for stride, repeats in zip(dense, expanded))


def with_strides(x: torch.Tensor, strides: Sequence[int], apart_from: Sequence[torch.Tensor]) -> torch.Tensor:
    """The values of x with these strides, at the start of a storage that none of `apart_from` uses.

    Along a dim that is to have stride 0, all values must be the same.
    """
    agree = all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides))
    is_plain = agree and not (x.storage_offset() or x.is_conj() or x.is_neg())
    address = x.untyped_storage().data_ptr()
    if is_plain and all(other.untyped_storage().data_ptr() != address for other in apart_from):
        return x if x.stride() == tuple(strides) else x.as_strided(x.shape, strides)
    result = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copyable(result)[distinct].copy_(copyable(x)[distinct])
    return result
