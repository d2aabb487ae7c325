"""Copies, casts, sizes, and the ops that only rearrange a tensor."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.records import fp4
from fusionfe.records.arguments import (
    check_sizes,
    flag,
    integers,
    sequence,
    wrap_dims,
)
from fusionfe.records.dtypes import (
    FP4,
    TORCH_DTYPES,
    DataType,
    convert_number,
    convert_tensor,
    copyable,
    to_data_type,
)
from fusionfe.records.elementwise import ElementwiseOps
from fusionfe.records.handles import Scalar, SizeLike, Tensor, ValLike
from fusionfe.records.layout import check_stride_order, dense_strides, memory_order, with_strides
from fusionfe.records.program import ONE, Const, Dim, Ref, SizeEntry
from fusionfe.records.promotion import check_fits
from fusionfe.records.shapes import Shape, Shapes, like_operand, resolve_reshape, show, slice_range
from fusionfe.records.table import VIEWS, OpContext, Tag, op


def made_dim(size: SizeEntry) -> Dim:
    return Dim.made(size if isinstance(size, int) else -1)


def _expand(dims: Sequence[Dim], shape: Sequence[SizeEntry]) -> list[Dim]:
    check_sizes(shape)
    result = []
    for i, (dim, entry) in enumerate(zip(dims, shape)):
        size = entry if isinstance(entry, int) else -1
        if entry == -1 or (size == -1 and dim.size != 1):
            result.append(dim)
        elif dim.size in (1, -1, size):
            result.append(Dim.made(size, dim.repeats))
        else:
            raise RuntimeError(f"dim {i} has size {dim.size} and cannot be expanded to {size}")
    return result


def _regrouped(size: Any, joined: int, split: int) -> Any:
    """The size of a last dim of which each `joined` elements become `split` others."""
    if joined > split and size % (joined // split) != 0:
        raise RuntimeError(f"the last dim must be a multiple of {joined // split}, but has size {int(size)}")
    return size // (joined // split) if joined > split else size * (split // joined)


def _regrouped_dims(dims: Sequence[Dim], joined: int, split: int) -> Sequence[Dim]:
    if not dims:
        raise RuntimeError("a dtype with another number of elements needs a tensor with at least one dim")
    size = dims[-1].size
    return (
        *(dim.dense() for dim in dims[:-1]),
        Dim.made(-1 if size == -1 else _regrouped(size, joined, split)),
    )


def _values_in(dtype: torch.dtype) -> int:
    return 2 if dtype is FP4 else 1


# Shape rules


def _resized(shape: Shape, joined: int, split: int) -> Shape:
    return shape if joined == split else (*shape[:-1], _regrouped(shape[-1], joined, split))


def _cast_shape(shapes: Shapes, x: Ref, dtype: DataType) -> Shape:
    return _resized(
        like_operand(shapes, x), _values_in(TORCH_DTYPES[dtype]), _values_in(shapes.type_of(x).dtype)
    )


def _bitcast_shape(shapes: Shapes, x: Ref, dtype: DataType) -> Shape:
    return _resized(shapes.of(x), TORCH_DTYPES[dtype].itemsize, shapes.type_of(x).dtype.itemsize)


def check_written(shapes: Shapes, dest: Ref, source: Ref) -> None:
    pairs = zip(reversed(shapes.of(source)), reversed(shapes.of(dest)))
    if any(size != room and size != 1 for size, room in pairs):
        raise RuntimeError(f"cannot write sizes {show(shapes.of(source))} into {show(shapes.of(dest))}")


def _broadcast_shape(shapes: Shapes, x: Ref, is_new: Sequence[bool]) -> Shape:
    sizes = iter(shapes.of(x))
    return tuple(1 if new else next(sizes) for new in is_new)


def _placed_shape(shapes: Shapes, x: Ref, entries: Sequence[SizeEntry], places: Sequence[int]) -> Shape:
    dims = dict(zip(places, shapes.dims(x)))
    shape = []
    for i, target in enumerate(shapes.values(entries)):
        size, stretches = dims.get(i, (1, True))
        if target < 0 and target == -1:
            target = size
        elif target < 0:
            raise RuntimeError(f"dim {i} cannot be expanded to {int(target)}")
        elif stretches and isinstance(size, int) and size == 1:
            pass  # Whatever the target is.
        elif size != target and not (stretches and size == 1):
            raise RuntimeError(f"dim {i} of size {int(size)} does not broadcast to {int(target)}")
        shape.append(target)
    return tuple(shape)


def _expanded_shape(shapes: Shapes, x: Ref, entries: Sequence[SizeEntry]) -> Shape:
    return _placed_shape(shapes, x, entries, range(len(entries) - len(shapes.of(x)), len(entries)))


def _squeezed_shape(shapes: Shapes, x: Ref, dims: Sequence[int], squeeze_expanded: bool) -> Shape:
    for i in dims:
        size = shapes.of(x)[i]
        if size < 1 if squeeze_expanded and shapes.type_of(x).dims[i].expanded else size != 1:
            raise RuntimeError(f"cannot squeeze dim {i}, which has size {int(size)}")
    return tuple(size for i, size in enumerate(shapes.of(x)) if i not in dims)


def _sliced_shape(shapes: Shapes, x: Ref, *bounds: Sequence[SizeEntry]) -> Shape:
    return tuple(slice_range(*entries)[1] for entries in zip(shapes.of(x), *map(shapes.values, bounds)))


# References


def _copied(out: OpContext, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return convert_tensor(x, out.dtype)


def _converted(out: OpContext, x: torch.Tensor, _: DataType) -> torch.Tensor:
    if (x.dtype is FP4) != (out.dtype is FP4):
        x = fp4.unpacked(x) if x.dtype is FP4 else fp4.packed(x)
    return convert_tensor(x, out.dtype)


def _reinterpreted(out: OpContext, x: torch.Tensor, _: DataType) -> torch.Tensor:
    x = copyable(x.resolve_conj().resolve_neg())
    if x.itemsize == out.dtype.itemsize:
        return x.view(out.dtype)
    count = max(out.dtype.itemsize // x.itemsize, 1)
    if x.numel() == 0:
        return x.new_empty(out.shape, dtype=out.dtype)
    # torch also looks at the strides of dims of size 1, which mean nothing.
    strides = [stride if size != 1 else count for size, stride in zip(x.shape[:-1], x.stride())]
    is_row = x.shape[-1] == 1 or x.stride(-1) == 1
    if not is_row or any(step % count for step in (*strides, x.storage_offset())):
        return (
            x.clone(memory_format=torch.contiguous_format)
            .flatten()
            .as_strided([x.numel()], [1])
            .view(out.dtype)
            .view(out.shape)
        )
    return x.as_strided(x.shape, [*strides, 1]).view(out.dtype)


def _reshaped(out: OpContext, x: torch.Tensor, _: Any) -> torch.Tensor:
    return copyable(x).reshape(out.shape).view(FP4) if x.dtype is FP4 else x.reshape(out.shape)


def _ordered(out: OpContext, x: torch.Tensor, stride_order: Sequence[int]) -> torch.Tensor:
    order = memory_order(stride_order)
    strides = dense_strides(out.shape, order)
    return (
        x.as_strided(out.shape, strides)
        if x.permute(order).is_contiguous()
        else with_strides(x, strides, [x])
    )


def _with_new_dims(out: OpContext, x: torch.Tensor, is_new: Sequence[bool]) -> torch.Tensor:
    return x[tuple(None if new else slice(None) for new in is_new)].expand(out.shape)


def _placed(out: OpContext, x: torch.Tensor, shape: Sequence[int], places: Sequence[int]) -> torch.Tensor:
    return _with_new_dims(out, x, [dim not in places for dim in range(len(shape))])


def _squeezed(out: OpContext, x: torch.Tensor, dims: Sequence[int], _: bool) -> torch.Tensor:
    return x[tuple(0 if dim in dims else slice(None) for dim in range(x.ndim))]


def _sliced(out: OpContext, x: torch.Tensor, *bounds: Sequence[int]) -> torch.Tensor:
    return x[tuple(slice(*entries) for entries in zip(*bounds))]


class ViewOps(ElementwiseOps):
    @op(Tag.VIEW, shape=like_operand, reference=lambda out, x: x.detach())
    def set(self, arg: ValLike) -> Any:
        """The same value: a view of a tensor."""
        x = self._recorder.value(arg)
        return self._recorder.record("set", (x.operand,), x.type._replace(is_reduced=False))

    @op(Tag.KEEPS_ORDER, shape=like_operand, reference=_copied)
    def segment_set(self, arg: ValLike) -> Any:
        """A copy at which one kernel must end and the next begin. On a scalar it is `set`."""
        if not isinstance(arg, Tensor):
            return self.set(arg)
        x = self._recorder.tensor(arg)
        return self._recorder.record("segment_set", (x,), arg.type.with_dims(arg.type.dims))

    @op(Tag.KEEPS_ORDER, shape=like_operand, reference=_copied)
    def clone(self, arg: Tensor) -> Tensor:
        """A dense copy with storage of its own."""
        return self._recorder.record("clone", (self._recorder.tensor(arg),), arg.type.dense())

    @op(Tag.KEEPS_ORDER, shape=_cast_shape, reference=_converted)
    def cast(self, arg: ValLike, dtype: DataType | torch.dtype) -> Any:
        """A copy converted to `dtype`. To fp4 it halves the last dim, and from fp4 it doubles it."""
        x, dtype = self._recorder.value(arg), to_data_type(dtype)
        type = x.type.with_data_type(dtype)
        if (type.dtype is FP4) != (x.type.dtype is FP4):
            type = type.with_dims(
                _regrouped_dims(type.dims, _values_in(type.dtype), _values_in(x.type.dtype))
            )
        if x.type.dtype.is_complex and not type.dtype.is_complex and dtype is not DataType.Bool:
            warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=3)
        return self._recorder.record("cast", (x.operand, dtype), type)

    @op(Tag.VIEW, Tag.STEPPED, shape=_bitcast_shape, reference=_reinterpreted)
    def bitcast(self, arg: Tensor, dtype: DataType | torch.dtype) -> Tensor:
        """torch's `view(dtype)`: the same bytes as another dtype, whose width scales the last dim.

        It is a view if the strides allow, and cannot be written to.
        """
        self._recorder.tensor(arg)
        dtype = to_data_type(dtype)
        arg = self.cast(arg, DataType.Int) if arg.type.is_index else arg  # Such an input may have 32 bits.
        type = arg.type.with_data_type(dtype)
        joined, split = type.dtype.itemsize, arg.type.dtype.itemsize
        if joined != split:
            type = type.with_dims(_regrouped_dims(type.dims, joined, split))
        return self._recorder.record("bitcast", (arg.operand, dtype), type)

    @op(shape=check_written)
    def copy_to(self, dest: Tensor, source: Tensor) -> Tensor:
        """`dest.copy_(source)`, in program order: later reads of that memory see it. Returns `dest`."""
        args = self._recorder.tensor(dest, "dest"), self._recorder.tensor(source, "source")
        check_fits(source.type, dest.type)
        base = dest
        while (name := self._recorder.producer(base).op) in VIEWS:
            if name == "bitcast":
                raise RuntimeError("cannot write through a bitcast; bitcast the source to the other dtype")
            base = self._recorder.first_operand(base)
        self._recorder.record_many("copy_to", args, ())
        return dest

    @op(Tag.VIEW, shape=like_operand, reference=_ordered)
    def stride_order(self, arg: Tensor, stride_order: Sequence[int]) -> Tensor:
        """The same values, dense in memory, where dim i has rank `stride_order[i]` and 0 is innermost."""
        x = self._recorder.tensor(arg)
        order = check_stride_order(integers(stride_order, "stride_order"), arg.ndim)
        return self._recorder.record("stride_order", (x, order), arg.type.dense())

    @op()
    def shape(self, arg: Tensor) -> list[Scalar]:
        """The sizes of all dims."""
        return self._recorder.shape(arg)

    @op()
    def size(self, arg: Tensor, dim: int) -> Scalar:
        """The size of one dim."""
        return self._recorder.size(arg, dim)

    @op(Tag.VIEW, shape=_broadcast_shape, reference=_with_new_dims)
    def broadcast(self, arg: Tensor, is_broadcast_dim: Sequence[bool]) -> Tensor:
        """Inserts a dim of size 1 wherever `is_broadcast_dim` is true."""
        x = self._recorder.tensor(arg)
        flags = tuple([flag(f, "is_broadcast_dim") for f in sequence(is_broadcast_dim, "is_broadcast_dim")])
        if flags.count(False) != arg.ndim:
            raise RuntimeError(
                "Invalid broadcast, number of false entries in is_broadcast_dim expected to be "
                f"{arg.ndim} but received {flags.count(False)}"
            )
        old = iter(arg.type.dims)
        dims = [ONE if is_new else next(old) for is_new in flags]
        return self._recorder.record("broadcast", (x, flags), arg.type.with_dims(dims))

    @op(Tag.VIEW, shape=_placed_shape, reference=_placed)
    def broadcast_in_dim(
        self, arg: Tensor, shape: Sequence[SizeLike], broadcast_dims: Sequence[int]
    ) -> Tensor:
        """Puts the dims of `arg`, in order, at `broadcast_dims` and expands to `shape`; -1 keeps a size."""
        x, sizes = self._recorder.tensor(arg), self._recorder.sizes(shape, "shape")
        places = tuple(sorted(wrap_dims(broadcast_dims, len(sizes))))
        if len(places) != arg.ndim:
            raise RuntimeError(f"broadcast_dims must place each of {arg.ndim} dims, got {list(places)}")
        dims = [ONE] * len(sizes)
        for place, dim in zip(places, arg.type.dims):
            dims[place] = dim
        type = arg.type.with_dims(_expand(dims, sizes))
        return self._recorder.record("broadcast_in_dim", (x, sizes, places), type)

    @op(Tag.VIEW, shape=_expanded_shape, reference=lambda out, x, _: x.expand(out.shape))
    def expand(self, arg: Tensor, shape: Sequence[SizeLike]) -> Tensor:
        """Grows broadcast dims to `shape`, which may add leading dims; -1 keeps a size."""
        x, sizes = self._recorder.tensor(arg), self._recorder.sizes(shape, "shape")
        if len(sizes) < arg.ndim:
            raise RuntimeError(f"cannot expand {arg.ndim} dims to {len(sizes)}")
        dims = (ONE,) * (len(sizes) - arg.ndim) + arg.type.dims
        return self._recorder.record("expand", (x, sizes), arg.type.with_dims(_expand(dims, sizes)))

    @op(
        Tag.VIEW,
        shape=lambda shapes, x, sizes: resolve_reshape(math.prod(shapes.of(x)), shapes.values(sizes)),
        reference=_reshaped,
    )
    def reshape(self, arg: Tensor, new_shape: Sequence[SizeLike]) -> Tensor:
        """The same elements in row-major order, as a view if the strides allow. One size may be -1.

        A floating scalar among the sizes is truncated.
        """
        x = self._recorder.tensor(arg)
        sizes = self._recorder.sizes([self._whole(n) for n in sequence(new_shape, "new_shape")], "new_shape")
        check_sizes(sizes)
        if sizes.count(-1) > 1:
            raise RuntimeError("A maximum of one value of -1 can be given in a new shape")
        known = sizes
        if -1 not in arg.type.sizes and all(isinstance(size, int) for size in sizes):
            known = resolve_reshape(math.prod(arg.type.sizes), sizes)
        return self._recorder.record("reshape", (x, sizes), arg.type.with_dims(map(made_dim, known)))

    def _whole(self, size: Any) -> Any:
        if isinstance(size, Scalar) and size.type.dtype.is_floating_point:
            size = self._recorder.value(size)
            if not isinstance(size.operand, Const):
                return self.cast(size, DataType.Index)
            return convert_number(size.operand.value, torch.int64)
        return int(size) if isinstance(size, float) and size.is_integer() else size

    @op(
        Tag.VIEW,
        shape=lambda shapes, x, dims: tuple(shapes.of(x)[dim] for dim in dims),
        reference=lambda out, x, dims: x.permute(dims),
    )
    def permute(self, arg: Tensor, dims: Sequence[int]) -> Tensor:
        """Dim i of the result is dim `dims[i]` of `arg`."""
        x, order = self._recorder.tensor(arg), wrap_dims(dims, arg.ndim)
        if len(order) != arg.ndim:
            raise RuntimeError(f"a permutation of {arg.ndim} dims must list them all, got {list(dims)}")
        type = arg.type.with_dims([arg.type.dims[i] for i in order])
        return self._recorder.record("permute", (x, order), type)

    @op(Tag.VIEW, shape=_squeezed_shape, reference=_squeezed)
    def squeeze(self, arg: Tensor, dims: Sequence[int], squeeze_expanded: bool = False) -> Tensor:
        """Removes broadcast dims. Expanded ones, whatever their size, need `squeeze_expanded`."""
        x = self._recorder.tensor(arg)
        removed = tuple(sorted(wrap_dims(dims, arg.ndim, "Squeeze dim is outside of Tensor size. ")))
        squeeze_expanded = flag(squeeze_expanded, "squeeze_expanded")
        for i in removed:
            dim = arg.type.dims[i]
            if not dim.broadcast:
                raise RuntimeError(f"cannot squeeze dim {i}, which is not a broadcast dim")
            if dim.size not in (1, -1) and not squeeze_expanded:
                raise RuntimeError(f"cannot squeeze the expanded dim {i} without squeeze_expanded=True")
        type = arg.type.with_dims(dim for i, dim in enumerate(arg.type.dims) if i not in removed)
        return self._recorder.record("squeeze", (x, removed, squeeze_expanded), type)

    @op(Tag.VIEW, shape=_sliced_shape, reference=_sliced, unrecorded="manual_normalization")
    def slice(
        self,
        arg: Tensor,
        start_indices: Sequence[SizeLike],
        end_indices: Sequence[SizeLike],
        strides: Sequence[SizeLike] | None = None,
        manual_normalization: bool = False,
    ) -> Tensor:
        """A range of each dim. Ends are clipped, and run-time bounds below 0 count from the end.

        `manual_normalization` promises bounds that need neither, so it changes nothing.
        """
        self._recorder.tensor(arg)
        starts = self._recorder.sizes(start_indices, "start_indices")
        ends = self._recorder.sizes(end_indices, "end_indices")
        steps = (1,) * arg.ndim if strides is None else self._recorder.sizes(strides, "strides")
        for start, end, step in zip(starts, ends, steps):
            if isinstance(start, int) and start < 0:
                raise RuntimeError(
                    f"Slice operation start_indices must be greater than or equal to 0: {start}"
                )
            if isinstance(start, int) and isinstance(end, int) and end < start:
                raise RuntimeError(
                    "Slice operation end_indices must be greater than or equal to start_indices: "
                    f"{end} < {start}"
                )
            if step != 1:
                raise RuntimeError("Slice operation strides must be of const size 1; strided_slice has steps")
        return self._slice("slice", arg, starts, ends, steps)

    @op(Tag.VIEW, shape=_sliced_shape, reference=_sliced)
    def strided_slice(
        self, arg: Tensor, starts: Sequence[SizeLike], ends: Sequence[SizeLike], steps: Sequence[SizeLike]
    ) -> Tensor:
        """Python's `[start:end:step]` on each dim, with positive steps. A view."""
        sizes = self._recorder.sizes
        return self._slice(
            "strided_slice", arg, sizes(starts, "starts"), sizes(ends, "ends"), sizes(steps, "steps")
        )

    def _slice(
        self,
        name: str,
        arg: Tensor,
        starts: tuple[SizeEntry, ...],
        ends: tuple[SizeEntry, ...],
        steps: tuple[SizeEntry, ...],
    ) -> Tensor:
        x = self._recorder.tensor(arg)
        if not len(starts) == len(ends) == len(steps) == arg.ndim:
            raise RuntimeError(
                f"Number of tensor dimensions does not match slice dimensions: {arg.ndim} dims, "
                f"{len(starts)} starts, {len(ends)} ends and {len(steps)} strides"
            )
        dims = []
        for dim, *bounds in zip(arg.type.dims, starts, ends, steps):
            is_known = dim.size != -1 and all(isinstance(bound, int) for bound in bounds)
            dims.append(Dim.made(slice_range(dim.size, *bounds)[1] if is_known else -1, dim.expanded))
        return self._recorder.record(name, (x, starts, ends, steps), arg.type.with_dims(dims))
