"""Batch, group and instance norm. The definitions take their channel axis from the script."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import EPS, Draw, Handle, Script, Workload

aten = torch.ops.aten
GROUPS = 32
_MOMENTUM = 0.1


def _other_axes(x: Handle, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def _affine(script: Script, x: Handle, weight: Handle, bias: Handle, axes: Sequence[int]) -> Handle:
    weight, bias = (script.along(script.widen(t), axes, x.ndim) for t in (weight, bias))
    return script.ops.add(script.ops.mul(x, weight), bias)


def _batch_norm(script: Script, x: Handle, *parameters: Handle) -> list[Handle]:
    """The result, the new running mean and the new running variance."""
    ops, channel = script.ops, [script.channel_axis]
    weight, bias, running_mean, running_var = parameters
    x, axes = script.widen(x), _other_axes(x, channel)
    var, mean = ops.var_mean(x, axes, correction=0)
    rstd = script.along(ops.rsqrt(ops.add(var, EPS)), channel, x.ndim)
    normed = ops.mul(ops.sub(x, script.along(mean, channel, x.ndim)), rstd)
    count = script.count(x, axes)
    unbiased = ops.mul(var, ops.div(count, ops.sub(count, 1.0)))
    running = [
        ops.add(ops.mul(old, 1 - _MOMENTUM), ops.mul(new, _MOMENTUM))
        for old, new in ((running_mean, mean), (running_var, unbiased))
    ]
    return [_affine(script, normed, weight, bias, channel), *running]


def _norm_backward(script: Script, inputs: Sequence[Handle], kept: Sequence[int]) -> list[Handle]:
    """Gradients of x, weight and bias, for statistics over all but the `kept` axes. The channel is kept."""
    grad, x, weight, mean, rstd = map(script.widen, inputs)
    ops, axes = script.ops, _other_axes(x, kept)
    normed = ops.mul(ops.sub(x, script.along(mean, kept, x.ndim)), script.along(rstd, kept, x.ndim))
    sums = [ops.sum(ops.mul(grad, normed), axes), ops.sum(grad, axes)]
    share = ops.reciprocal(script.count(x, axes))
    slope, offset = (script.along(ops.mul(total, share), kept, x.ndim) for total in sums)
    scale = script.along(ops.mul(weight, rstd), kept, x.ndim)
    return [script.narrow(ops.mul(ops.sub(ops.sub(grad, offset), ops.mul(normed, slope)), scale)), *sums]


def _split_channels(script: Script, x: Handle) -> Handle:
    shape, axis = list(x.shape()), script.channel_axis
    return script.widen(script.ops.reshape(x, [*shape[:axis], GROUPS, -1, *shape[axis + 1 :]]))


def _aten_batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, *statistics: Tensor) -> list[Tensor]:
    wanted = [True, True, True]
    return list(aten.native_batch_norm_backward(grad, x, weight, None, None, *statistics, True, EPS, wanted))


class _ChannelNorm(Workload):
    @property
    def family(self) -> str:
        return self.operation + ("_nhwc" if self.channels_last else "_nchw")

    def parameters(self, draw: Draw, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """A weight and a bias."""
        return [draw.positive(self.shape[1:2], dtype), draw.normal(self.shape[1:2], dtype)]

    def gradient(self, draw: Draw, x: Tensor) -> Tensor:
        # A gradient that is correlated with x gives every term of the formula some weight.
        return draw.varied(1).add_(x, alpha=0.5)

    def in_layout(self, x: Tensor) -> Tensor:
        # ATen's CUDA group norm answers in NCHW whatever it is given. This makes everyone do the same job.
        return x.contiguous(memory_format=torch.channels_last) if self.channels_last else x


class BatchNormRelu(_ChannelNorm):
    """Training mode, with fp32 parameters and running statistics."""

    operation = "batch_norm_relu"
    updates = (3, 4)
    max_launches = 2

    def draw(self, draw: Draw) -> list[Tensor]:
        running_var, running_mean = self.parameters(draw)
        return [draw.varied(1), *self.parameters(draw), running_mean, running_var]

    def eager(self, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> list[Tensor]:
        return [F.relu(F.batch_norm(x, mean, var, weight, bias, True, _MOMENTUM, EPS))]

    def define(self, script: Script, *inputs: Handle) -> list[Handle]:
        y, *running = _batch_norm(script, *inputs)
        return [script.narrow(script.ops.relu(y)), *running]


class BatchNormAddRelu(_ChannelNorm):
    operation = "batch_norm_add_relu"
    updates = (4, 5)

    def draw(self, draw: Draw) -> list[Tensor]:
        running_var, running_mean = self.parameters(draw)
        return [draw.normal(), draw.varied(1), *self.parameters(draw), running_mean, running_var]

    def eager(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor
    ) -> list[Tensor]:
        return [F.relu(F.batch_norm(x, mean, var, weight, bias, True, _MOMENTUM, EPS) + residual)]

    def define(self, script: Script, residual: Handle, *inputs: Handle) -> list[Handle]:
        y, *running = _batch_norm(script, *inputs)
        return [script.narrow(script.ops.relu(script.ops.add(y, script.widen(residual)))), *running]


class BatchNormBackward(_ChannelNorm):
    operation = "batch_norm_bwd"

    def draw(self, draw: Draw) -> list[Tensor]:
        x, (weight, bias) = draw.varied(1), self.parameters(draw)
        _, mean, rstd = aten.native_batch_norm(x, weight, bias, None, None, True, _MOMENTUM, EPS)
        return [self.gradient(draw, x), x, weight, mean, rstd]

    def eager(self, *inputs: Tensor) -> list[Tensor]:
        return _aten_batch_norm_backward(*inputs)

    def define(self, script: Script, *inputs: Handle) -> list[Handle]:
        return _norm_backward(script, inputs, kept=[script.channel_axis])


class BatchNormAddReluBackward(BatchNormBackward):
    """The forward pass has also saved its result. The residual's gradient comes last."""

    operation = "batch_norm_add_relu_bwd"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal().relu_(), *super().draw(draw)]

    def eager(self, *inputs: Tensor) -> list[Tensor]:
        y, grad, *saved = inputs
        grad = aten.threshold_backward(grad, y, 0)
        return [*_aten_batch_norm_backward(grad, *saved), grad]

    def define(self, script: Script, *inputs: Handle) -> list[Handle]:
        y, grad, *saved = inputs
        grad = script.ops.where(script.ops.gt(script.widen(y), 0.0), script.widen(grad), 0.0)
        return [*super().define(script, grad, *saved), script.narrow(grad)]


class GroupNormSilu(_ChannelNorm):
    operation = "group_norm_silu"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.varied(0, 1), *self.parameters(draw, self.dtype)]

    def eager(self, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [self.in_layout(F.silu(F.group_norm(x, GROUPS, weight, bias, EPS)))]

    def define(self, script: Script, x: Handle, weight: Handle, bias: Handle) -> list[Handle]:
        ops, group = script.ops, script.channel_axis
        grouped = _split_channels(script, x)
        normed = script.standardize(grouped, _other_axes(grouped, [0, group]))
        weight, bias = (ops.reshape(t, [GROUPS, -1]) for t in (weight, bias))
        y = ops.silu(_affine(script, normed, weight, bias, [group, group + 1]))
        return [ops.reshape(script.narrow(y), x.shape())]


class GroupNormSiluBackward(_ChannelNorm):
    """The forward pass has saved the statistics and the input of SiLU, as autograd does."""

    operation = "group_norm_silu_bwd"

    def _sizes(self) -> tuple[int, int, int, int]:
        return self.shape[0], self.shape[1], math.prod(self.shape[2:]), GROUPS

    def draw(self, draw: Draw) -> list[Tensor]:
        x, (weight, bias) = draw.varied(0, 1), self.parameters(draw, self.dtype)
        y, mean, rstd = aten.native_group_norm(x.contiguous(), weight, bias, *self._sizes(), EPS)
        return [self.gradient(draw, x), self.in_layout(y), x, mean, rstd, weight]

    def eager(self, grad: Tensor, y: Tensor, x: Tensor, *saved: Tensor) -> list[Tensor]:
        grad = aten.silu_backward(grad, y).contiguous()
        grad_x, grad_weight, grad_bias = aten.native_group_norm_backward(
            grad, x.contiguous(), *saved, *self._sizes(), [True, True, True]
        )
        return [self.in_layout(grad_x), grad_weight, grad_bias]

    def define(self, script: Script, *inputs: Handle) -> list[Handle]:
        ops, group = script.ops, script.channel_axis
        channel = [group, group + 1]
        grad, y, x = (_split_channels(script, t) for t in inputs[:3])
        mean, rstd = (script.along(script.widen(t), [0, group], x.ndim) for t in inputs[3:5])
        weight = script.along(script.widen(ops.reshape(inputs[5], [GROUPS, -1])), channel, x.ndim)
        sigmoid = ops.sigmoid(y)
        grad = ops.mul(grad, ops.mul(sigmoid, ops.add(ops.mul(y, ops.sub(1.0, sigmoid)), 1.0)))
        normed = ops.mul(ops.sub(x, mean), rstd)
        grad_x = script.standardize_backward(ops.mul(grad, weight), normed, rstd, _other_axes(x, [0, group]))
        sums = [ops.sum(t, _other_axes(x, channel)) for t in (ops.mul(grad, normed), grad)]
        return [
            ops.reshape(script.narrow(grad_x), inputs[2].shape()),
            *(ops.reshape(script.narrow(total), inputs[5].shape()) for total in sums),
        ]


class InstanceNorm(_ChannelNorm):
    """Contiguous, with fp32 parameters and no running statistics."""

    operation = "instance_norm"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.varied(0, 1), *self.parameters(draw)]

    def eager(self, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [F.instance_norm(x, weight=weight, bias=bias, eps=EPS)]

    def define(self, script: Script, x: Handle, weight: Handle, bias: Handle) -> list[Handle]:
        normed = script.standardize(script.widen(x), _other_axes(x, [0, 1]))
        return [script.narrow(_affine(script, normed, weight, bias, [1]))]


class InstanceNormBackward(_ChannelNorm):
    operation = "instance_norm_bwd"

    def draw(self, draw: Draw) -> list[Tensor]:
        x, (weight, _) = draw.varied(0, 1), self.parameters(draw)
        var, mean = torch.var_mean(x.flatten(2).float(), 2, correction=0)
        return [self.gradient(draw, x), x, weight, mean, (var + EPS).rsqrt()]

    def eager(self, grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor) -> list[Tensor]:
        # ATen runs instance norm as a batch norm of one sample with N * C channels.
        samples, folded = x.size(0), (1, -1, *x.shape[2:])
        grad_x, *sums = _aten_batch_norm_backward(
            grad.view(folded), x.view(folded), weight.repeat(samples), mean.flatten(), rstd.flatten()
        )
        return [grad_x.view(x.shape), *(total.view(samples, -1).sum(0) for total in sums)]

    def define(self, script: Script, *inputs: Handle) -> list[Handle]:
        grad_x, *sums = _norm_backward(script, inputs, kept=[0, 1])
        return [grad_x, *(script.ops.sum(total, [0]) for total in sums)]
