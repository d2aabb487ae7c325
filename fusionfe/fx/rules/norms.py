"""Batch, layer and group normalisation, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.traced import Size, same, shape_of
from fusionfe.fx.values import Value

Optional = Value | None


def _normalized(x: Value, mean: Value, rstd: Value, weight: Optional, bias: Optional) -> Value:
    y = (x - mean) * rstd
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _statistics(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    var, mean = x.var_mean(dims)
    return mean, (var + eps).map("rsqrt"), var


def _wanted(mask: Sequence[bool], *results: Value) -> list[Optional]:
    return [result if wanted else None for result, wanted in zip(results, mask)]


def _is_empty(x: torch.Tensor, *_: Any) -> str | None:
    return "it normalises an empty tensor" if any(same(size, 0) for size in x.shape) else None


# Batch norm


def _per_channel(x: Value, *vectors: Optional) -> list[Any]:
    return [None if vector is None else vector.along(1, x.ndim) for vector in vectors]


def _all_but_channels(x: Value) -> list[int]:
    return [dim for dim in range(x.ndim) if dim != 1]


@rule()
def batch_normalized(
    out: Result, x: Value, mean: Value, rstd: Value, weight: Optional, bias: Optional
) -> Value:
    return _normalized(x, *_per_channel(x, mean, rstd, weight, bias))


@rule("aten._native_batch_norm_legit_functional", unless=_is_empty)
def _batch_norm(
    out: Result,
    x: Value,
    weight: Optional,
    bias: Optional,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    if not training:
        mean, rstd = running_mean, (running_var + eps).map("rsqrt")
        y = batch_normalized(out, x, mean, rstd, weight, bias)
        if same(out.traced[1].numel(), 0):  # The CPU saves no statistics.
            mean = rstd = out.recorder.full([0], 0, x.dtype)
        return [y, mean, rstd, running_mean, running_var]
    dims = _all_but_channels(x)
    statistics = _statistics(x, dims, eps)
    y = _normalized(x, *statistics[:2], *_per_channel(x, weight, bias))
    mean, rstd, var = (value.reshape([x.shape[1]]) for value in statistics)
    if running_mean is None:
        return [y, mean, rstd]
    count = x.count(dims)
    unbiased = var * count / (count - 1)
    updated = [
        old * (1 - momentum) + new * momentum for old, new in ((running_mean, mean), (running_var, unbiased))
    ]
    return [y, mean, rstd, *updated]


@rule("aten._native_batch_norm_legit.no_stats", unless=_is_empty)
def _batch_norm_without_statistics(
    out: Result, x: Value, weight: Optional, bias: Optional, *rest: Any
) -> Any:
    return _batch_norm(out, x, weight, bias, None, None, *rest)


@rule("aten._native_batch_norm_legit_no_training", unless=_is_empty)
def _batch_norm_in_eval(out: Result, *args: Any) -> Any:
    *tensors, momentum, eps = args
    return _batch_norm(out, *tensors, False, momentum, eps)[:3]  # type: ignore[call-arg]


@rule("aten.native_batch_norm_backward", unless=_is_empty)
def _batch_norm_backward(
    out: Result,
    grad: Value,
    x: Value,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> list[Optional]:
    if not training:
        mean, rstd = running_mean, (running_var + eps).map("rsqrt")
    mean, rstd, weight = _per_channel(x, mean, rstd, weight)
    dims, centered = _all_but_channels(x), x - mean
    grad_bias, grad_weight = grad.sum(dims), (grad * centered).sum(dims) * rstd
    if training:
        count = x.count(dims)
        grad = grad - grad_bias / count - centered * (grad_weight * rstd / count)
    grad_x = grad * (rstd if weight is None else rstd * weight)
    return _wanted(mask, grad_x, grad_weight.reshape([x.shape[1]]), grad_bias.reshape([x.shape[1]]))


# Layer norm


@rule()
def layer_normalized(
    out: Result, x: Value, mean: Value, rstd: Value, weight: Optional, bias: Optional
) -> Value:
    return _normalized(x, mean, rstd, weight, bias)


@rule("aten.native_layer_norm", unless=_is_empty)
def _layer_norm(
    out: Result, x: Value, shape: Sequence[Size], weight: Optional, bias: Optional, eps: float
) -> list[Value]:
    mean, rstd, _ = _statistics(x, range(x.ndim - len(shape), x.ndim), eps)
    return [_normalized(x, mean, rstd, weight, bias), mean, rstd]


@rule("aten.native_layer_norm_backward", unless=_is_empty)
def _layer_norm_backward(
    out: Result,
    grad: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    rstd: Value,
    weight: Optional,
    _: Optional,
    mask: Sequence[bool],
) -> list[Optional]:
    rows, row = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    unit, count = (x - mean) * rstd, x.count(row)
    scaled = grad if weight is None else grad * weight
    grad_x = (scaled - scaled.sum(row) / count - unit * ((scaled * unit).sum(row) / count)) * rstd
    return _wanted(mask, grad_x, (grad * unit).sum(rows, keepdim=False), grad.sum(rows, keepdim=False))


# Group norm, on [N, groups, C / groups, *spatial]: a view in both memory formats.


def _grouped(x: Value, groups: Size) -> Value:
    return x.reshape([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])


def _per_group(x: Value, *statistics: Value) -> list[Value]:
    return [value.broadcast([*x.shape[:2], *[1] * (x.ndim - 2)], [0, 1]) for value in statistics]


def _per_grouped_channel(x: Value, *vectors: Optional) -> list[Any]:
    shape = [*x.shape[1:3], *[1] * (x.ndim - 3)]
    return [None if vector is None else vector.reshape(shape) for vector in vectors]


@rule()
def group_normalized(
    out: Result, x: Value, mean: Value, rstd: Value, weight: Optional, bias: Optional
) -> Value:
    x = _grouped(x, mean.shape[1])
    return _normalized(x, *_per_group(x, mean, rstd), *_per_grouped_channel(x, weight, bias)).reshape(
        out.shape
    )


@rule("aten.native_group_norm", unless=_is_empty)
def _group_norm(out: Result, x: Value, weight: Optional, bias: Optional, *rest: Any) -> list[Value]:
    *_, groups, eps = rest
    x = _grouped(x, groups)
    mean, rstd, _var = _statistics(x, range(2, x.ndim), eps)
    y = _normalized(x, mean, rstd, *_per_grouped_channel(x, weight, bias))
    return [value.reshape(shape_of(like)) for value, like in zip((y, mean, rstd), out.traced)]


@rule("aten.native_group_norm_backward", unless=_is_empty)
def _group_norm_backward(
    out: Result, grad: Value, x: Value, mean: Value, rstd: Value, weight: Any, *rest: Any
) -> list[Optional]:
    *_, groups, mask = rest
    shape = x.shape
    grad, x = _grouped(grad, groups), _grouped(x, groups)
    mean, rstd = _per_group(x, mean, rstd)
    (weight,) = _per_grouped_channel(x, weight)
    unit, spatial, count = (x - mean) * rstd, range(3, x.ndim), x.count(range(2, x.ndim))
    # Two sums for each sample and channel give all three gradients.
    shift, stretch = grad.wide().sum(spatial), (grad * unit).sum(spatial)
    scaled, *terms = (value if weight is None else value * weight for value in (grad, shift, stretch))
    mean_shift, mean_stretch = (term.sum([2]) / count for term in terms)
    grad_x = ((scaled - mean_shift - unit * mean_stretch) * rstd).reshape(shape)
    return _wanted(mask, grad_x, stretch.sum([0]).reshape([shape[1]]), shift.sum([0]).reshape([shape[1]]))
