"""Moves tensors into and out of a graph's memory, in few launches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.fx.layouts import picker
from fusionfe.fx.traced import is_dense
from fusionfe.ir.layout import VECTOR_BYTES, Layout

_FOREACH_DTYPES = {torch.bool, torch.uint8, torch.int32, torch.int64}
_FOREACH_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def span_of(x: Tensor) -> int:
    return int(Layout(tuple(x.shape), x.stride()).span)


def nbytes(x: Tensor) -> int:
    return span_of(x) * x.itemsize


def flat(x: Tensor) -> Tensor:
    """The memory from the first element to the last, with any gaps."""
    return torch_private.reinterpret()(x, (span_of(x),), (1,), 0)


def buffer_like(x: Tensor) -> Tensor:
    """With the same strides and alignment, so that the same kernels serve it."""
    offset = x.data_ptr() % VECTOR_BYTES // x.itemsize
    return torch.empty(offset + span_of(x), dtype=x.dtype, device=x.device).as_strided(
        x.shape, x.stride(), offset
    )


def unowned_storage(x: Tensor) -> torch.UntypedStorage:
    """The memory of `x`'s storage, which this does not keep from the allocator."""
    storage = x.untyped_storage()
    return torch_private.storage_at(storage.data_ptr(), x.device, storage.nbytes())


def on_storage(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    x = torch.empty(0, dtype=like.dtype, device=like.device)
    return x.set_(storage, like.storage_offset(), like.shape, like.stride())


def copier(like: Sequence[Tensor]) -> Callable[[Sequence[Tensor], Sequence[Tensor]], None]:
    """A function of destinations and sources, which are both laid out like these tensors."""
    groups: dict[object, list[int]] = {}
    for position, x in enumerate(like):
        groups.setdefault(x.dtype if x.dtype in _FOREACH_DTYPES and is_dense(x) else position, []).append(
            position
        )
    lone = [group[0] for group in groups.values() if len(group) == 1]
    picks = [picker(group) for group in groups.values() if len(group) > 1]

    def copy(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for position in lone:
            destinations[position].copy_(sources[position])
        for pick in picks:
            torch_private.foreach_copy(pick(destinations), pick(sources))

    return copy
