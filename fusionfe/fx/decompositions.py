"""How tracing rewrites the ops that have no rule into ops that have one."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.fx.rules import rule_for, ruled_ops
from fusionfe.fx.traced import has_unknown_size, is_random, is_view, tensors_in, widened

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

# torch's decompositions are used for these, beside those that it calls core.
_ALSO = """
    _adaptive_avg_pool2d _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _fused_rms_norm _log_softmax batch_norm_backward cauchy dist elu exponential gelu
    geometric hardtanh lcm ldexp leaky_relu linalg_vector_norm log_normal narrow_copy normal permute_copy
    round rrelu_with_noise_backward unbind_copy view_copy
"""
# Besides the ops that are tagged as pointwise, these may be decomposed where a size depends on data.
_FOR_ANY_SIZE = """
    _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data _fused_rms_norm
    _fused_rms_norm_backward gelu_backward silu_backward native_dropout native_dropout_backward new_ones ones
    ones_like new_full stack mse_loss mse_loss_backward hardswish hardswish_backward
"""
# ATen's own kernels beat these decompositions, or they lead only to other ops without a rule.
_NEVER = """
    _euclidean_dist _scaled_dot_product_flash_attention_for_cpu baddbmm col2im im2col isin
    max_unpool2d max_unpool3d unfold_backward
"""
# These have rules, but the partitioner knows only what they decompose to as views.
_ALWAYS = {"aten.detach.default", "aten._unsafe_view.default", "aten.transpose.int"}

_OURS: Table = {}


def _overloads(names: str) -> list[Any]:
    """Of those ops that this version of torch has, without the forms that take `out=`."""
    packets = [getattr(aten, name) for name in names.split() if hasattr(aten, name)]
    ops = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op for op in ops if not torch_private.has_out_argument(op)]


def _decomposes(*ops: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _OURS.update(dict.fromkeys(ops, function))
        return function

    return register


# The compiler finds `sum(exp(x - max(x)))` and computes both reductions in one pass.


@_decomposes(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = x.contiguous().to(widened(x.dtype))
    powers = (wide - wide.amax(dim, keepdim=True) if x.ndim == 0 or x.shape[dim] != 0 else wide).exp()
    result = powers * powers.sum(dim, keepdim=True).reciprocal()
    return result if half_to_float else result.to(x.dtype)


@_decomposes(aten.logsumexp.default)
def _logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    if x.is_complex() or x.numel() == 0:
        return NotImplemented
    wide = x.to(widened(dtype))
    peak = wide.amax(dims, keepdim=True)
    total = (wide - peak).exp().sum(dims, keepdim)
    peak = peak.view(total.shape)
    return torch.where(peak.isinf(), peak, peak + total.log()).to(dtype)


@_decomposes(aten.silu_backward.default)
def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """Older versions of torch spell the sigmoid out, so that a recomputed `silu` cannot share it."""
    wide = x.to(widened(x.dtype))
    share = wide.sigmoid()
    return (grad * share * (1 + wide * (1 - share))).to(torch.result_type(grad, x))


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """One scatter into zeros, whose row sums the backward of log-softmax then gets without a reduction."""
    dim = min(1, x.ndim - 1)
    counted = target != ignore_index
    classes = torch.where(counted, target, 0).long()
    grad = grad / total_weight if reduction == 1 else grad
    grad = grad if weight is None else grad * aten.index(weight, [classes])
    shape = [*x.shape[:dim], 1, *x.shape[dim + 1 :]]
    zeros = torch.full(x.shape, 0, dtype=x.dtype, device=x.device)
    return zeros.scatter(dim, classes.reshape(shape), torch.where(counted, -grad, 0).reshape(shape))


@_decomposes(aten.binary_cross_entropy_with_logits.default)
def _logistic_loss(x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's decomposition would round the log-sigmoid of 16-bit logits before the sum."""
    op = aten.binary_cross_entropy_with_logits.default
    loss = torch_private.stock_decompositions([op])[op](x.to(widened(x.dtype)), target, *args, **kwargs)
    return loss.to(target.dtype)


@_decomposes(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.reshape(-1), [index.contiguous()])


@_decomposes(torch.ops.prims.as_strided.default)
def _as_strided(x: Tensor, *layout: Any) -> Tensor:
    """The prim's schema claims a write, and the cache of fake tensors forgets its offset."""
    return x.as_strided(*layout)


# Random ops are written with `rand_like`, which the partitioner knows not to repeat.


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


@_decomposes(aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    if generator is not None:
        return NotImplemented
    return (torch.rand_like(x, dtype=torch.float32) < p).to(x.dtype)


@_decomposes(aten.rrelu_with_noise_functional.default)
def _rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if generator is not None:
        return NotImplemented
    if not training:
        return torch.where(x > 0, x, x * ((lower + upper) / 2)), noise.clone()
    slopes = torch.where(x <= 0, torch.rand_like(x) * (upper - lower) + lower, 1)
    return x * slopes, slopes


# Ops that write become their functional form and a `copy_`.


@_decomposes(aten.rrelu_with_noise.default)
def _rrelu_writing_noise(x: Tensor, noise: Tensor, *args: Any) -> Tensor:
    result, slopes = aten.rrelu_with_noise_functional(x, noise, *args)
    noise.copy_(slopes)
    return result


@_decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *settings: float
) -> Any:
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, *settings)
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, var, *settings)
    *results, new_mean, new_var = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, var, training, *settings
    )
    mean.copy_(new_mean)
    var.copy_(new_var)
    return tuple(results)


def _in_place(functional: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = functional(x, *args, **kwargs)
    if not torch.can_cast(result.dtype, x.dtype):
        raise RuntimeError(f"{functional}_: a result of type {result.dtype} cannot be written to {x.dtype}")
    return x.copy_(result)


def _index_put_in_place(x: Tensor, indices: Any, *args: Any, **kwargs: Any) -> Any:
    """Only a mask is fused. With other indices ATen's op touches just their elements, and copies nothing."""
    if any(index is not None and index.dtype != torch.bool for index in indices):
        return NotImplemented
    return _in_place(aten.index_put, x, indices, *args, **kwargs)


def _bernoulli_in_place(x: Tensor, p: float = 0.5, **options: Any) -> Tensor:
    """The dispatcher leaves out a `p` of 0.5, and without one `bernoulli` takes `x` for the probabilities."""
    return _in_place(aten.bernoulli, x, p, **options)


def _in_place_forms(names: set[str]) -> Table:
    table: Table = {}
    for name in names - {"copy"}:
        functional = getattr(aten, "normal_functional" if name == "normal" else name)
        ops = [op for op in _overloads(f"{name}_") if torch.Tag.inplace_view not in op.tags]
        table.update(dict.fromkeys(ops, functools.partial(_in_place, functional)))
    return table | {aten.index_put_.default: _index_put_in_place, aten.bernoulli_.float: _bernoulli_in_place}


# `_foreach` ops become one op for each tensor. The compiler merges them again where it can.

_FOREACH: dict[str, Callable[..., Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
}
_FOREACH_AS_NAMED = """
    abs acos add asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub
    tan tanh trunc zero
"""


def _unrolled(function: Callable[..., Tensor], in_place: bool, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and isinstance(args[3], Tensor):  # a CPU vector of one factor for each tensor
        return NotImplemented
    count = len(next(arg for arg in args if isinstance(arg, (list, tuple))))
    rows = zip(*(arg if isinstance(arg, (list, tuple)) else [arg] * count for arg in args), strict=True)
    results = [_in_place(function, *row, **kwargs) if in_place else function(*row, **kwargs) for row in rows]
    return None if in_place else results


def _foreach_forms() -> Table:
    functions = {name: getattr(aten, name) for name in _FOREACH_AS_NAMED.split()} | _FOREACH
    return {
        op: functools.partial(_unrolled, function, bool(suffix))
        for name, function in functions.items()
        for suffix in ("", "_")
        for op in _overloads(f"_foreach_{name}{suffix}")
    }


def _for_floats_only(decomposition: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype")
    return decomposition(*args, **kwargs) if dtype is None or dtype.is_floating_point else NotImplemented


def _for_known_sizes(op: Any, decomposition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Where a size depends on data, the parts of most ops would be left to ATen one by one."""
    if not any(map(has_unknown_size, tensors_in(args))):
        return decomposition(*args, **kwargs)
    if torch.Tag.pointwise in getattr(op, "tags", ()) or str(op).split(".")[1] in _FOR_ANY_SIZE.split():
        with contextlib.suppress(*torch_private.data_dependence_errors()):  # It asked what the size is.
            return decomposition(*args, **kwargs)
    return NotImplemented


def _outside_subgraphs(decomposition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The body of `cond`, `scan` and the like is decomposed later, when it is lowered.

    Here the parts could have other strides than were traced, or make two results of a `scan` one tensor.
    """
    return NotImplemented if torch_private.is_tracing_subgraph() else decomposition(*args, **kwargs)


@functools.cache
def decompositions(fuse_random: bool = True) -> Table:
    never = {f"aten.{name}{suffix}" for name in _NEVER.split() for suffix in ("", "_")}
    table = {
        op: function
        for op, function in torch_private.stock_decompositions(_overloads(_ALSO)).items()
        if str(op) in _ALWAYS or (rule_for(op) is None and str(op).rpartition(".")[0] not in never)
    }
    # For integers these round otherwise than eager.
    for op in table.keys() & _overloads("linspace logspace"):
        table[op] = functools.partial(_for_floats_only, table[op])
    table = {
        op: function if _is_needed_for_any_size(op) else functools.partial(_for_known_sizes, op, function)
        for op, function in (table | _OURS).items()
    }
    table |= _foreach_forms()
    names = {str(op).split(".")[1] for op in table if str(op).startswith("aten.")} | ruled_ops("aten")
    table |= _in_place_forms({x for x in names if not x.startswith("_foreach") and hasattr(aten, x)})
    return {
        op: functools.partial(_outside_subgraphs, function)
        for op, function in table.items()
        if fuse_random or not is_random(op)
    }


def _is_needed_for_any_size(op: Any) -> bool:
    """Views, and ops whose writes must show in the graph."""
    return str(op) in _ALWAYS or is_view(op) or "batch_norm" in str(op)
