"""Where a tensor's elements lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from fusionfe.ir.sizes import Shape, Size, product, value_of

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Layout:
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def dense(shape: Shape, order: Sequence[int] | None = None) -> Layout:
        """`order` lists dims from the outermost in memory. Those it leaves out get stride 0."""
        strides: list[Size] = [0] * len(shape)
        step: Size = 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim] = step
            step = step * max(shape[dim], 1)
        return Layout(shape, tuple(strides))

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def span(self) -> Size:
        """Elements from the first to just past the last."""
        if self.numel == 0:
            return 0
        return sum(((size - 1) * stride for size, stride in zip(self.shape, self.strides)), 1)

    def moving_dims(self) -> list[int]:
        """The dims along which the address changes, outermost first."""
        dims = [d for d, size in enumerate(self.shape) if size != 1 and self.strides[d] != 0]
        return sorted(dims, key=self.strides.__getitem__, reverse=True)

    def is_expanded(self, dim: int) -> bool:
        return self.strides[dim] == 0 and self.shape[dim] > 1

    def without_expansion(self) -> Layout:
        shape = tuple(1 if self.is_expanded(d) else size for d, size in enumerate(self.shape))
        return Layout(shape, self.strides, self.offset)

    def matches(self, other: Layout) -> bool:
        """The same elements in the same order."""
        return self is other or (
            self.shape == other.shape
            and self.offset == other.offset
            and all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, other.strides))
        )

    def reshaped(self, shape: Shape) -> Layout | None:
        """The view of another shape, if strides can express it."""
        if self.numel <= 1:
            return Layout(shape, Layout.dense(shape).strides, self.offset)
        runs: list[tuple[Size, Size]] = []  # (length, stride) of each stretch of dims that act as one
        for size, stride in zip(self.shape, self.strides):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size = size * runs.pop()[0]
            runs.append((size, stride))
        strides: list[Size] = []
        length, stride = runs.pop()
        covered: Size = 1
        for size in reversed(shape):
            if size != 1 and covered == length:
                (length, stride), covered = runs.pop(), 1
            strides.append(stride * covered)
            covered = covered * size
            if covered > length:
                return None
        return Layout(shape, tuple(reversed(strides)), self.offset)


@dataclass(eq=False)
class Buffer:
    """Memory that kernels address by offset. By itself, a temporary that the launcher allocates."""

    dtype: torch.dtype
    layout: Layout

    @property
    def alignment(self) -> int:
        """Bytes that divide the address of offset 0."""
        return VECTOR_BYTES

    @cached_property
    def nbytes(self) -> int:
        """An estimate, for the present sizes."""
        count = self.dtype.itemsize
        for size, stride in zip(self.layout.shape, self.layout.strides):
            count *= value_of(size) if value_of(stride) else 1
        return count
