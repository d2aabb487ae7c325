"""`nvfuser.contrib.nn.normalization`: instance norm, and the pieces for batch and layer norm beside it."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.definition import FusionDefinition
from fusionfe.records.arguments import atomic_call
from fusionfe.records.dtypes import DataType, compute_dtype, to_data_type

__all__ = ["InstanceNorm1dNVFuser", "InstanceNorm2dNVFuser", "InstanceNorm3dNVFuser"]

Handle = Any  # A tensor or scalar of a definition, or None where it is optional.


class NamedAxis(enum.Enum):
    """An axis along which statistics are kept apart. Instance norm has both, and batch norm the channels."""

    BATCH = enum.auto()
    CHANNEL = enum.auto()


def partially_contig_tensor(fd: FusionDefinition, x: torch.Tensor) -> Handle:
    """Declares an input with the dtype and layout of `x`, and any sizes."""
    return fd.from_pytorch(x)


class _Axes:
    def __init__(
        self, fd: FusionDefinition, x: Handle, channels_last: bool, kept: Sequence[NamedAxis]
    ) -> None:
        self.ops, self.x, self.rank = fd.ops, x, x.ndim
        self.channel = x.ndim - 1 if channels_last else 1
        self.kept = sorted(0 if axis is NamedAxis.BATCH else self.channel for axis in kept)
        self.reduced = self.others(self.kept)
        self.dtype = to_data_type(compute_dtype(x.type.dtype))

    def others(self, dims: Sequence[int]) -> list[int]:
        return [dim for dim in range(self.rank) if dim not in dims]

    def count(self, dims: Sequence[int]) -> Handle:
        return functools.reduce(self.ops.mul, map(self.x.size, dims), 1.0)

    def wide(self, value: Handle) -> Handle:
        return self.ops.cast(value, self.dtype)

    def spread(self, value: Handle, dims: Sequence[int]) -> Handle:
        return self.ops.broadcast(self.wide(value), [dim not in dims for dim in range(self.rank)])

    def statistic(self, value: Handle) -> Handle:
        """One of the input's own, or a running one, which has only channels."""
        return self.spread(value, self.kept if value.ndim == len(self.kept) else [self.channel])


@atomic_call
def norm_fusion_forward(
    fd: FusionDefinition,
    inputs: Sequence[torch.Tensor],
    x: Handle,
    weight: Handle,
    bias: Handle,
    running_mean: Handle,
    running_var: Handle,
    eps: Handle,
    use_input_stats: bool,
    momentum: Handle,
    channels_last: bool,
    x_datatype: DataType,
    unbiased: bool = False,
    *,
    stat_axes: Sequence[NamedAxis],
) -> tuple[Handle, Handle, Handle]:
    """Records the output, the mean and the inverse standard deviation, all in at least Float.

    Running statistics are inputs, or casts of inputs, and get the unbiased variance whatever `unbiased` is.
    """
    ops, axes = fd.ops, _Axes(fd, x, channels_last, stat_axes)
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must be given together")
    if running_mean is not None and NamedAxis.CHANNEL not in stat_axes:
        raise ValueError("running statistics are kept for each channel, so stat_axes must have CHANNEL")
    x = axes.wide(x)
    if use_input_stats or running_mean is None:
        var, mean = ops.var_mean(x, axes.reduced, correction=0)
        count = axes.count(axes.reduced)
        corrected = var * (count / (count - 1))
        for running, fresh in ((running_mean, mean), (running_var, corrected)):
            if running is not None:
                fresh = ops.sum(fresh, [0]) / x.size(0) if NamedAxis.BATCH in stat_axes else fresh
                blended = running * (1 - momentum) + fresh * momentum
                updated = ops.where(count * x.size(0) > 0, blended, running)  # An empty batch says nothing.
                fd.add_output(updated, running.recorder.uncast(running))
        var = corrected if unbiased else var
    else:
        var, mean = axes.wide(running_var), axes.wide(running_mean)
    invstd = ops.rsqrt(var + eps)
    out = (x - axes.statistic(mean)) * axes.statistic(invstd)
    out = out if weight is None else out * axes.spread(weight, [axes.channel])
    return out if bias is None else out + axes.spread(bias, [axes.channel]), mean, invstd


def norm_fusion_backward(
    fd: FusionDefinition,
    inputs: Sequence[torch.Tensor],
    x: Handle,
    grad_output: Handle,
    mean: Handle,
    invstd: Handle,
    weight: Handle,
    bias: Handle,
    running_mean: Handle,
    running_var: Handle,
    use_input_stats: bool,
    channels_last: bool,
    x_datatype: DataType,
    *,
    stat_axes: Sequence[NamedAxis],
    unbiased: bool = False,
) -> tuple[Handle, Handle, Handle]:
    """Records the gradients of the input, the weight and the bias; None for those that are missing."""
    ops, axes = fd.ops, _Axes(fd, x, channels_last, stat_axes)
    grad, invstd = axes.wide(grad_output), axes.statistic(invstd)
    normed = (axes.wide(x) - axes.statistic(mean)) * invstd
    scale = None if weight is None else axes.spread(weight, [axes.channel])

    def total(value: Handle, dims: Sequence[int]) -> Handle:
        return ops.sum(value, dims, keepdim=True) if dims else value

    # Sums go first over the axes that the statistics and the weight have in common, and are then small.
    summed = [dim for dim in axes.reduced if dim != axes.channel]
    sums = [total(grad * normed, summed), total(grad, summed)]
    grad_weight, grad_bias = (
        None if parameter is None else ops.sum(partial, axes.others([axes.channel]))
        for parameter, partial in zip((weight, bias), sums)
    )
    grad = grad if scale is None else grad * scale
    if use_input_stats or running_mean is None:
        rest, count = [dim for dim in axes.reduced if dim not in summed], axes.count(axes.reduced)
        along, level = (total(partial if scale is None else partial * scale, rest) for partial in sums)
        grad = grad - level / count - normed * (along / (count - int(unbiased)))
    return grad * invstd, grad_weight, grad_bias


def _declare(fd: FusionDefinition, tensors: Sequence[torch.Tensor | None]) -> list[Handle]:
    return [None if x is None else partially_contig_tensor(fd, x) for x in tensors]


class NormNVFuserFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        use_input_stats: bool,
        momentum: float,
        eps: float,
        unbiased: bool,
        stat_axes: Sequence[NamedAxis],
    ) -> torch.Tensor:
        tensors, dtype = [x, weight, bias, running_mean, running_var], to_data_type(x.dtype)
        with FusionDefinition() as fd:
            handles, rate, epsilon = _declare(fd, tensors), fd.define_scalar(), fd.define_scalar()
            args: Any = (*handles, epsilon, use_input_stats, rate, False, dtype, unbiased)
            out, *statistics = norm_fusion_forward(fd, [], *args, stat_axes=stat_axes)
            for result in (fd.ops.cast(out, dtype), *statistics):
                fd.add_output(result)
        out, mean, invstd = fd.execute([*(t for t in tensors if t is not None), float(momentum), float(eps)])
        ctx.save_for_backward(x, mean, invstd, weight, bias)
        ctx.use_input_stats = use_input_stats or running_mean is None
        ctx.options = {"stat_axes": stat_axes, "unbiased": unbiased}
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, mean, invstd, weight, bias = ctx.saved_tensors
        tensors = [x, grad_output, mean, invstd, weight, bias]
        with FusionDefinition() as fd:
            handles = _declare(fd, tensors)
            args: Any = (*handles, *handles[2:4], ctx.use_input_stats, False, to_data_type(x.dtype))
            for grad, like in zip(norm_fusion_backward(fd, [], *args, **ctx.options), (x, weight, bias)):
                if like is not None:
                    fd.add_output(fd.ops.cast(grad, like.dtype))
        grads = iter(fd.execute([t for t in tensors if t is not None]))
        return *(None if like is None else next(grads) for like in (x, weight, bias)), *[None] * 7


def _instance_norm(module: Any, x: torch.Tensor, rank: int) -> torch.Tensor:
    if x.ndim != rank:
        raise ValueError(f"expected {rank}D input (got {x.ndim}D input)")
    running = (module.running_mean, module.running_var) if module.track_running_stats else (None, None)
    use_input_stats = module.training or not module.track_running_stats
    options = module.momentum or 0.0, module.eps, False, (NamedAxis.BATCH, NamedAxis.CHANNEL)
    return NormNVFuserFunction.apply(x, module.weight, module.bias, *running, use_input_stats, *options)


class InstanceNorm1dNVFuser(torch.nn.InstanceNorm1d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _instance_norm(self, input, 3)


class InstanceNorm2dNVFuser(torch.nn.InstanceNorm2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _instance_norm(self, input, 4)


class InstanceNorm3dNVFuser(torch.nn.InstanceNorm3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _instance_norm(self, input, 5)
