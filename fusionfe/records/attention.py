"""Attention and its gradients: torch's flash kernels where they apply, else the formula."""

import math

import torch
from torch import Tensor

from fusionfe.records.dtypes import compute_dtype
from fusionfe.torch_private import flash_attention, flash_attention_backward

# Others lack the shared memory for the gradients of wide heads.
_ROOMY_CARDS = ((8, 0), (9, 0), (10, 0), (10, 3))


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    if not query.is_cuda or not torch.backends.cuda.is_flash_attention_available():  # Windows may lack it.
        return False
    width, card = query.shape[-1], torch.cuda.get_device_capability(query.device)
    return (
        card >= (8, 0)
        and query.dtype in (torch.float16, torch.bfloat16)
        and width == value.shape[-1]
        and width % 8 == 0
        and width <= (256 if card in _ROOMY_CARDS else 192)
        and query.numel() > 0
        and key.numel() > 0
        and (not is_causal or query.shape[-2] == key.shape[-2])  # Flash aligns the mask at the far corner.
    )


def _one_batch_dim(x: Tensor, batch_dims: int) -> Tensor:
    x = x.flatten(0, batch_dims - 1)
    return x if x.stride(-1) == 1 else x.contiguous()


def _scores(query: Tensor, key: Tensor, is_causal: bool, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores


def _weights(scores: Tensor, logsumexp: Tensor) -> Tensor:
    """The softmax, with zeros for a query that may attend to nothing."""
    return torch.where(scores == -math.inf, 0, (scores - logsumexp[..., None]).exp())


def _dropout_factors(like: Tensor, p: float, seed: int) -> Tensor | float:
    if not p:
        return 1.0
    generator = torch.Generator(like.device).manual_seed(seed)
    kept = torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device) >= p
    return kept.to(like.dtype) / (1 - p) if p < 1 else 0.0


def _options(
    query: Tensor, p: float | None, is_causal: bool | None, scale: float | None
) -> tuple[float, bool, float]:
    if not 0 <= (p or 0) <= 1:
        raise RuntimeError(f"dropout_p must be between 0 and 1, got {p}")
    return float(p or 0), bool(is_causal), max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    dropout_p: float | None,
    is_causal: bool | None,
    scale: float | None,
) -> tuple[Tensor, ...]:
    dropout_p, is_causal, scale = _options(query, dropout_p, is_causal, scale)
    if bias is None and mask is None and _suits_flash(query, key, value, is_causal):
        q, k, v = (_one_batch_dim(x, query.ndim - 3) for x in (query, key, value))
        output, logsumexp, *state = flash_attention(q, k, v, dropout_p, is_causal, scale)
        return output.reshape(query.shape), logsumexp.reshape(query.shape[:-1]), *state

    q, k, v = (x.to(compute_dtype(x.dtype)) for x in (query, key, value))
    scores = _scores(q, k, is_causal, scale)
    if bias is not None:
        scores += bias
    if mask is not None:
        scores.masked_fill_(~mask, -math.inf)
    logsumexp = scores.logsumexp(-1)
    seed = int(torch.randint(2**62, (), device="cpu")) if dropout_p else 0
    output = (_weights(scores, logsumexp) * _dropout_factors(scores, dropout_p, seed)) @ v
    state = [torch.full(shape, seed, dtype=torch.int64, device=q.device) for shape in ((2,), ())]
    return output, logsumexp, *(x.view(torch.uint64) for x in state)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout_p: float | None,
    is_causal: bool | None,
    seed: Tensor,
    offset: Tensor,
    scale: float | None,
) -> tuple[Tensor, ...]:
    dropout_p, is_causal, scale = _options(query, dropout_p, is_causal, scale)
    if _suits_flash(query, key, value, is_causal):
        operands = grad, query, key, value, output, logsumexp.contiguous()
        tensors = [_one_batch_dim(x, query.ndim - 3) for x in operands]
        grads = flash_attention_backward(tensors, dropout_p, is_causal, [seed, offset], scale)
        return tuple(g.reshape(x.shape) for g, x in zip(grads, (query, key, value)))

    grad, q, k, v = (x.to(compute_dtype(x.dtype)) for x in (grad, query, key, value))
    scores = _scores(q, k, is_causal, scale)
    weights = _weights(scores, logsumexp)
    factors = _dropout_factors(scores, dropout_p, seed.flatten().tolist()[0] if dropout_p else 0)
    grad_scores = weights * (grad @ v.mT * factors - (grad * output).sum(-1, keepdim=True)) * scale
    return grad_scores @ k, grad_scores.mT @ q, (weights * factors).mT @ grad
