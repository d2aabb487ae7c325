"""Max and average pooling with small windows, written as shifted views so that they fuse with anything."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionfe.fx.rules.indexing import repeat_each
from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.traced import Size, same
from fusionfe.fx.values import Value

# A window is unrolled, so its size is bounded by what is worth compiling.
_LARGEST_WINDOW = 32


@dataclass(frozen=True)
class _Axis:
    """One pooled dim: `count` windows of `taps` elements each over `size` elements."""

    dim: int
    size: Size
    count: Size
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def iota(self, x: Value, length: Size) -> Value:
        return x.recorder.iota(length, torch.int32).along(self.dim, x.ndim)

    def starts(self, x: Value) -> Value:
        """Where each window begins, which may be in the padding."""
        return self.iota(x, self.count) * self.stride - self.padding


def _per_dim(values: int | Sequence[int], rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


def _axes(
    rank: int,
    shape: Sequence[Size],
    pooled: Sequence[Size],
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
) -> list[_Axis]:
    dims = range(len(shape) - rank, len(shape))
    settings = zip(*(_per_dim(values, rank) for values in (kernel, stride or kernel, padding, dilation)))
    return [_Axis(dim, shape[dim], pooled[dim], *setting) for dim, setting in zip(dims, settings)]


def unfusable_window(rank: int, x: torch.Tensor, kernel: Any, *_: Any) -> str | None:
    if not x.dtype.is_floating_point or any(same(size, 0) for size in x.shape):
        return "it pools integers or an empty tensor"
    if math.prod(_per_dim(kernel, rank)) > _LARGEST_WINDOW:
        return f"its window has more than {_LARGEST_WINDOW} elements"
    return None


def _taps(x: Value, axes: list[_Axis], fill: float) -> Iterator[Value]:
    """For each position in a window, in row-major order, the element there of every window."""
    widths = {a.dim: (a.padding, (a.count - 1) * a.stride + a.span - a.padding - a.size) for a in axes}
    padded = x.pad(widths, fill)
    for position in itertools.product(*(range(axis.taps) for axis in axes)):
        tap = padded
        for axis, step in zip(axes, position):
            tap = tap.narrow(axis.dim, step * axis.dilation, axis.count, axis.stride)
        yield tap


def _covering_windows(axes: list[_Axis], *pooled: Value) -> Iterator[tuple[Value, list[Value]]]:
    """For each of the windows that can cover an element: the element's offset in it, and the window's values.

    The offset is negative where the window does not hold the element. A window off the edge has zeros.
    """
    like = pooled[0]
    for lags in itertools.product(*(range(-(-axis.span // axis.stride)) for axis in axes)):
        offset, values = like.recorder.full([], 0, torch.int32), list(pooled)
        for axis, lag in zip(axes, lags):
            distance = (axis.iota(like, axis.size) + axis.padding) % axis.stride + lag * axis.stride
            held = distance < axis.span
            if axis.dilation > 1:
                held, distance = held & (distance % axis.dilation).eq(0), distance // axis.dilation
            offset = offset * axis.taps + held.where(distance, -_LARGEST_WINDOW * _LARGEST_WINDOW)
            needed = (axis.size + axis.padding + axis.stride - 1) // axis.stride
            for i, value in enumerate(values):
                shifted = value.pad({axis.dim: (lag, needed - lag - axis.count)})
                values[i] = repeat_each(shifted, axis.dim, axis.stride).narrow(
                    axis.dim, axis.padding, axis.size
                )
        yield offset, values


def _total(terms: Iterator[Value]) -> Value:
    return functools.reduce(operator.add, terms)


@rule()
def max_pool_with_offsets(out: Result, rank: int, x: Value, *settings: Any) -> tuple[Value, Value]:
    """Like `max_pool2d_with_indices`, but it gives the maximum's offset in its window, which fits a byte."""
    axes = _axes(rank, x.shape, out.shape, *settings)
    # A window of -inf points to its first element outside the padding.
    offset = out.recorder.full([], 0, torch.int32)
    for axis in axes:
        skipped = (axis.starts(x).map("neg").map("maximum", 0) + (axis.dilation - 1)) // axis.dilation
        offset = offset * axis.taps + skipped
    best, *others = (tap.wide() for tap in _taps(x.rounded(), axes, -math.inf))
    for position, tap in enumerate(others, 1):
        better = (tap > best) | tap.map("isnan")
        best, offset = better.where(tap, best), better.where(position, offset)
    return best, offset


@rule()
def max_pool_backward_from_offsets(
    out: Result, rank: int, grad: Value, offsets: Value, *settings: Any
) -> Value:
    windows = _covering_windows(_axes(rank, out.shape, grad.shape, *settings), grad, offsets)
    return _total(offset.eq(winner).where(share.wide(), 0) for offset, (share, winner) in windows)


def _max_pool(rank: int, out: Result, x: Value, *settings: Any) -> tuple[Value, Value]:
    best, offset = max_pool_with_offsets(out, rank, x, *settings)
    axes = _axes(rank, x.shape, out.shape, *settings)
    index = out.recorder.full([], 0, torch.int64)
    for i, axis in enumerate(axes):
        tap = offset // math.prod(inner.taps for inner in axes[i + 1 :]) % axis.taps
        index = index * axis.size + (axis.starts(x) + tap * axis.dilation)
    return best, index


def _max_pool_backward(rank: int, out: Result, grad: Value, x: Value, *rest: Any) -> Value:
    *settings, indices = rest
    axes = _axes(rank, x.shape, grad.shape, *settings)
    index = out.recorder.full([], 0, torch.int64)
    for axis in axes:
        index = index * axis.size + axis.iota(x, axis.size)
    windows = _covering_windows(axes, grad, indices)
    return _total(index.eq(winner).where(share.wide(), 0) for _, (share, winner) in windows)


def _divisor(
    x: Value,
    axes: list[_Axis],
    ceil_mode: bool = False,
    count_padding: bool = True,
    override: int | None = None,
) -> Any:
    if override is not None:
        return override
    if not ceil_mode and (count_padding or not any(axis.padding for axis in axes)):
        return math.prod(axis.taps for axis in axes)
    counts = []
    for axis in axes:
        margin, start = axis.padding if count_padding else 0, axis.starts(x)
        counts.append((start + axis.taps).map("minimum", axis.size + margin) - start.map("maximum", -margin))
    return functools.reduce(operator.mul, counts)


def _avg_pool(rank: int, out: Result, x: Value, *settings: Any) -> Value:
    axes = _axes(rank, x.shape, out.shape, *settings[:3])
    return _total(_taps(x, axes, 0.0)) / _divisor(x, axes, *settings[3:])


def _avg_pool_backward(rank: int, out: Result, grad: Value, x: Value, *settings: Any) -> Value:
    axes = _axes(rank, x.shape, grad.shape, *settings[:3])
    windows = _covering_windows(axes, grad / _divisor(x, axes, *settings[3:]))
    return _total((offset >= 0).where(share, 0) for offset, (share,) in windows)


def _unfusable_backward(rank: int, _: torch.Tensor, *args: Any) -> str | None:
    return unfusable_window(rank, *args)


for _rank in (2, 3):
    for _name, _lower, _unless in (
        (f"max_pool{_rank}d_with_indices", _max_pool, unfusable_window),
        (f"max_pool{_rank}d_with_indices_backward", _max_pool_backward, _unfusable_backward),
        (f"avg_pool{_rank}d", _avg_pool, unfusable_window),
        (f"avg_pool{_rank}d_backward", _avg_pool_backward, _unfusable_backward),
    ):
        rule(f"aten.{_name}", unless=functools.partial(_unless, _rank))(functools.partial(_lower, _rank))
