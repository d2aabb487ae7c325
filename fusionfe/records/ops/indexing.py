"""Ops that copy elements to other places: padding, joining, flipping and gathering."""

from collections.abc import Callable, Sequence

import torch

from fusionfe.records.arguments import flag, sequence, wrap_dim, wrap_dims
from fusionfe.records.dtypes import INTEGER_OF_SIZE, Category, DataType, Number, category, convert_number
from fusionfe.records.handles import ScalarLike, SizeLike, Tensor
from fusionfe.records.ops.reductions import ReductionOps
from fusionfe.records.program import ONE, Const, Dim, Operand, Ref, SizeEntry
from fusionfe.records.promotion import match_dims
from fusionfe.records.shapes import (
    Shape,
    Shapes,
    check_same,
    like_operand,
    match_sizes,
    replace_dim,
    show,
    slice_range,
)
from fusionfe.records.table import OpContext, Tag, op


def check_index(index: Tensor) -> None:
    if category(index.type.dtype) is not Category.INTEGER:
        raise RuntimeError(f"an index must have an integer dtype, got {index.dtype()}")


# Shape rules


def _padded_shape(shapes: Shapes, x: Ref, entries: Sequence[SizeEntry], value: Operand) -> Shape:
    shape, widths = list(shapes.of(x)), shapes.values(entries)
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
        shape[-i] = shape[-i] + before + after
        if shape[-i] < 0:
            raise RuntimeError(f"pad widths {show(widths)} crop more than the sizes {show(shapes.of(x))}")
    return tuple(shape)


def _joined_shape(shapes: Shapes, tensors: Sequence[Ref], dim: int) -> Shape:
    first = shapes.of(tensors[0])
    for x in tensors[1:]:
        check_same(f"sizes other than of dim {dim}", replace_dim(first, dim), replace_dim(shapes.of(x), dim))
    return replace_dim(first, dim, sum(shapes.of(x)[dim] for x in tensors))


def _select_shape(shapes: Shapes, x: Ref, index: SizeEntry, dim: int) -> Shape:
    position, size = shapes.value(index), shapes.of(x)[dim]
    if position < 0 or position >= size:
        raise RuntimeError(f"index {int(position)} is out of range for a dim of size {int(size)}")
    return replace_dim(shapes.of(x), dim)


def check_within(index: Shape, x: Shape, dim: int | None) -> None:
    if any(i != dim and size > room for i, (size, room) in enumerate(zip(index, x))):
        raise RuntimeError(f"an index of sizes {show(index)} exceeds {show(x)}")


def _gathered_from(x: Shape, dim: int, shape: Shape) -> Shape:
    if x[dim] == 0 and all(size != 0 for size in shape):
        raise RuntimeError(f"every index is out of range for dim {dim}, which is empty")
    return shape


def _index_select_shape(shapes: Shapes, x: Ref, index: Ref, dim: int) -> Shape:
    return _gathered_from(shapes.of(x), dim, replace_dim(shapes.of(x), dim, *(shapes.of(index) or (1,))))


def _gather_shape(shapes: Shapes, x: Ref, index: Ref, dim: int) -> Shape:
    check_within(shapes.of(index), shapes.of(x), dim)
    return _gathered_from(shapes.of(x), dim, shapes.of(index))


def _take_along_axis_shape(shapes: Shapes, x: Ref, index: Ref, dim: int) -> Shape:
    pairs = enumerate(zip(shapes.dims(x), shapes.dims(index)))
    shape = tuple(pair[1][0] if i == dim else match_sizes(pair) for i, pair in pairs)
    return _gathered_from(shapes.of(x), dim, shape)


def _embedding_shape(shapes: Shapes, index: Ref, weight: Ref) -> Shape:
    return _gathered_from(shapes.of(weight), 0, shapes.of(index) + shapes.of(weight)[1:])


# References


def _moved(move: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """As integers, where torch cannot always move the tensors' own dtype: float8, fp4 and uint64."""
    dtype = tensors[0].dtype
    if dtype is not torch.uint64 and not (dtype.is_floating_point and dtype.itemsize == 1):
        return move(*tensors)
    if any(x.requires_grad for x in tensors):
        return move(*(x.float() for x in tensors))
    return move(*(x.view(INTEGER_OF_SIZE[dtype.itemsize]) for x in tensors)).view(dtype)


def _padded(out: OpContext, x: torch.Tensor, widths: Sequence[int], value: Number) -> torch.Tensor:
    result = part = out.scalar(value).expand(out.shape).clone()
    for dim, before in enumerate(widths[::2], 1):
        start, length = slice_range(x.shape[-dim], max(-before, 0), max(out.shape[-dim] - before, 0))
        x, part = x.narrow(-dim, start, length), part.narrow(-dim, before + start if length else 0, length)
    part.copy_(x)
    return result


def _checked(out: OpContext, index: torch.Tensor, size: int) -> torch.Tensor:
    index = index.to(torch.int64)
    if out.has_values and 0 not in out.shape and (wrong := index[(index < 0) | (index >= size)]).numel():
        raise RuntimeError(f"index {wrong[0].item()} is out of range for a dim of size {size}")
    return index


def _gathered(out: OpContext, x: torch.Tensor, index: torch.Tensor, dim: int) -> torch.Tensor:
    return _moved(lambda x: x.gather(dim, _checked(out, index, x.shape[dim])), x)


def _taken_along(out: OpContext, x: torch.Tensor, index: torch.Tensor, dim: int) -> torch.Tensor:
    return _gathered(out, x.expand(replace_dim(out.shape, dim, -1)), index.expand(out.shape), dim)


def _index_selected(out: OpContext, x: torch.Tensor, index: torch.Tensor, dim: int) -> torch.Tensor:
    along_dim = index.reshape(out.shape[dim], *[1] * (x.ndim - dim - 1))
    return _gathered(out, x, along_dim.expand(out.shape), dim)


def _embedded(out: OpContext, index: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return _gathered(out, weight, index.flatten()[:, None].expand(-1, out.shape[-1]), 0).reshape(out.shape)


class IndexingOps(ReductionOps):
    @op(shape=_padded_shape, reference=_padded)
    def pad(self, arg: Tensor, pad_widths: Sequence[SizeLike], value: ScalarLike | None = None) -> Tensor:
        """Pads with `value`, or zero. Widths are (before, after) from the last dim back; negatives crop."""
        x, widths = self._recorder.tensor(arg), self._recorder.sizes(pad_widths, "pad_widths")
        if len(widths) % 2 or len(widths) > 2 * arg.ndim:
            raise RuntimeError(
                f"Invalid number of padding widths: {len(widths)}. Number of pad widths must be at most "
                f"twice the input dimension ({arg.ndim}), and even"
            )
        if value is None:
            value = convert_number(0, torch.float64 if arg.type.dtype.is_floating_point else arg.type.dtype)
        fill = self._recorder.scalar(value, "value")
        if category(fill.type.dtype) is not category(arg.type.dtype):
            raise RuntimeError(
                f"Tensor arg and pad value must have the same dtype, got {arg.dtype()} and {fill.dtype()}"
            )
        dims = list(arg.type.dense().dims)
        for i, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
            size = dims[-i].size
            if isinstance(before, int) and isinstance(after, int) and size != -1:
                if size + before + after < 0:
                    raise RuntimeError(f"pad widths ({before}, {after}) crop more than the size {size}")
                dims[-i] = Dim.made(size + before + after)
            elif (before, after) != (0, 0):
                dims[-i] = Dim.made(-1)
        return self._recorder.record("pad", (x, widths, fill.operand), arg.type.with_dims(dims))

    @op(
        shape=_joined_shape,
        reference=lambda out, tensors, dim: _moved(lambda *parts: torch.cat(parts, dim), *tensors),
        unrecorded="manual_padding",
    )
    def cat(self, tensors: Sequence[Tensor], dim: int = 0, manual_padding: bool = False) -> Tensor:
        """Joins tensors of one dtype. With `manual_padding` they are `pad` results of the final size."""
        tensors = sequence(tensors, "tensors")
        operands = tuple(self._recorder.tensor(x, "each entry") for x in tensors)
        if not operands:
            raise RuntimeError("Attempting to concatenate an empty list of tensors")
        first = tensors[0]
        dim = wrap_dim(dim, first.ndim, "Invalid dimension to cat. ")
        for x in tensors:
            if x.ndim != first.ndim:
                raise RuntimeError(f"Unexpected number of dimensions: {x.ndim} after {first.ndim}")
            if x.type.dtype is not first.type.dtype:
                raise RuntimeError(f"all tensors must have one dtype, got {first.dtype()} and {x.dtype()}")
        if flag(manual_padding, "manual_padding") and len(tensors) > 1:
            return self.cat([self._unpadded(x, dim) for x in tensors], dim)
        dims = []
        for i, lined_up in enumerate(zip(*(x.type.dims for x in tensors))):
            sizes = [d.size for d in lined_up]
            if i == dim:
                dims.append(Dim.made(-1 if -1 in sizes else sum(sizes)))
            elif len(set(sizes) - {-1}) > 1:
                raise RuntimeError(f"sizes must match except in dim {dim}, got {sizes} in dim {i}")
            else:
                dims.append(ONE if 1 in sizes else match_dims(lined_up).dense())
        return self._recorder.record("cat", (operands, dim), first.type.with_dims(dims))

    def _unpadded(self, x: Tensor, dim: int) -> Tensor:
        record = self._recorder.producer(x)
        if record.op != "pad" or any(
            w != 0 for i, w in enumerate(record.args[1]) if x.ndim - 1 - i // 2 != dim
        ):
            raise RuntimeError(f"with manual_padding, each tensor must be the result of a pad of dim {dim}")
        return self._recorder.first_operand(x)

    @op(Tag.KEEPS_ORDER, shape=like_operand, reference=lambda out, x, dims: _moved(lambda x: x.flip(dims), x))
    def flip(self, arg: Tensor, dims: Sequence[int]) -> Tensor:
        """A copy with `dims` reversed."""
        x = self._recorder.tensor(arg)
        flipped = tuple(sorted(wrap_dims(dims, arg.ndim or 1))) if arg.ndim else ()
        return self._recorder.record("flip", (x, flipped), arg.type.dense())

    @op(shape=like_operand, reference=lambda out, x, diagonal: _moved(lambda x: x.triu(diagonal), x))
    def triu(self, arg: Tensor, diagonal: SizeLike = 0) -> Tensor:
        """Zeroes what lies below `diagonal` in the last two dims."""
        x = self._recorder.tensor(arg)
        if arg.ndim < 2:
            raise RuntimeError(f"input tensor for triu must have 2 or more dims, but got {arg.ndim} dims")
        diagonal_entry = self._recorder.size_entry(diagonal, "diagonal")
        return self._recorder.record("triu", (x, diagonal_entry), arg.type.dense())

    @op(shape=_index_select_shape, reference=_index_selected)
    def index_select(self, arg: Tensor, index: Tensor, dim: int) -> Tensor:
        """The slices of `dim` at `index`, which has at most one dim of a size other than 1."""
        self._recorder.tensor(arg)
        self._recorder.tensor(index, "index")
        dim = wrap_dim(dim, arg.ndim)
        check_index(index)
        if index.ndim > 1:  # nvFuser's own repro scripts broadcast the index.
            index = self.squeeze(index, [i for i, size in enumerate(index.type.sizes) if size == 1])
        if index.ndim > 1:
            raise RuntimeError(f"index must have at most one dim, got {index.ndim}")
        operands = arg.operand, index.operand
        dims = list(arg.type.dims)
        dims[dim] = index.type.dims[0] if index.ndim else ONE
        return self._recorder.record("index_select", (*operands, dim), arg.type.with_dims(dims).dense())

    @op(Tag.VIEW, shape=_select_shape, reference=lambda out, x, index, dim: x.select(dim, index))
    def select(self, arg: Tensor, index: SizeLike | Tensor, dim: int) -> Tensor:
        """`arg` at `index` of `dim`, without that dim. It is a view, unless `index` is a 0-d tensor."""
        x, dim = self._recorder.tensor(arg), wrap_dim(dim, arg.ndim)
        if isinstance(index, Tensor) and not index.ndim:
            return self.squeeze(self.index_select(arg, index, dim), [dim])
        type = arg.type.with_dims(arg.type.dims[:dim] + arg.type.dims[dim + 1 :])
        return self._recorder.record("select", (x, self._recorder.size_entry(index, "index"), dim), type)

    def _gather_index(self, arg: Tensor, index: Tensor) -> Tensor:
        self._recorder.tensor(arg)
        self._recorder.tensor(index, "index")
        if index.ndim != arg.ndim:
            raise RuntimeError(f"the input and index must have one rank, got {arg.ndim} and {index.ndim}")
        if index.type.dtype.is_floating_point:  # Thunder's cross-entropy passes such an index.
            return self.cast(index, DataType.Int)
        check_index(index)
        return index

    @op(shape=_gather_shape, reference=_gathered)
    def gather(self, arg: Tensor, index: Tensor, dim: int) -> Tensor:
        """As `torch.gather`: the result has the shape of `index`."""
        index, dim = self._gather_index(arg, index), wrap_dim(dim, arg.ndim)
        type = arg.type.with_dims(index.type.dims).dense()
        return self._recorder.record("gather", (arg.operand, index.operand, dim), type)

    @op(shape=_take_along_axis_shape, reference=_taken_along)
    def take_along_axis(self, arg: Tensor, index: Tensor, dim: int) -> Tensor:
        """As `gather`, but the other dims of `arg` and `index` match or broadcast."""
        index, dim = self._gather_index(arg, index), wrap_dim(dim, arg.ndim)
        pairs = enumerate(zip(arg.type.dims, index.type.dims))
        type = arg.type.with_dims(pair[1] if i == dim else match_dims(pair) for i, pair in pairs).dense()
        return self._recorder.record("take_along_axis", (arg.operand, index.operand, dim), type)

    @op(
        shape=_embedding_shape,
        reference=_embedded,
        unrecorded="padding_idx max_norm norm_type scale_grad_by_freq sparse",
    )
    def embedding_fwd(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: ScalarLike | None = None,
        max_norm: ScalarLike | None = None,
        norm_type: ScalarLike | None = None,
        scale_grad_by_freq: ScalarLike | None = None,
        sparse: ScalarLike | None = None,
    ) -> Tensor:
        """The rows of `weight` at `input`, scaled down to `max_norm`; `weight` itself is not changed.

        The other options concern only the gradient.
        """
        operands = self._recorder.tensor(input, "input"), self._recorder.tensor(weight, "weight")
        check_index(input)
        if input.ndim < 1 or weight.ndim != 2:
            raise RuntimeError(f"input needs 1 or more dims and weight 2, got {input.ndim} and {weight.ndim}")
        type = weight.type.with_dims(input.type.dims + weight.type.dims[1:]).dense()
        rows = self._recorder.record("embedding_fwd", operands, type)
        if max_norm is None:
            return rows
        limit = self._recorder.scalar(max_norm, "max_norm")
        p = self._recorder.scalar(2.0 if norm_type is None else norm_type, "norm_type")
        if isinstance(p.operand, Const) and p.operand.value == torch.inf:
            norm = self.max(abs(rows), -1, keepdim=True)
        else:
            norm = self.sum(abs(rows) ** p, -1, keepdim=True) ** self.reciprocal(
                self.cast(p, DataType.Double)
            )
        return self.cast(self.where(norm > limit, rows * (limit / (norm + 1e-7)), rows), weight.dtype())
