"""What tracing calls in place of those of torch's functions that it could not trace as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cumulative_batch_norm(x: Tensor, mean: Any, var: Any, *, batches: Tensor, **options: Any) -> Tensor:
    """`F.batch_norm` with a momentum of `1 / batches`."""
    if mean is None or var is None or not x.numel():
        return F.batch_norm(x, mean, var, **{**options, "momentum": 0.0})
    latest = torch.zeros_like(mean), torch.zeros_like(var)
    y = F.batch_norm(x, *latest, **{**options, "momentum": 1.0})
    with torch.no_grad():
        for running, value in zip((mean, var), latest):
            weight = batches.to(
                running.device, torch.promote_types(running.dtype, torch.float32)
            ).reciprocal()
            # Like eager's update, this does not count as a write for autograd, which may have saved them.
            running.data.copy_(running.to(weight.dtype) * (1 - weight) + value.to(weight.dtype) * weight)
    return y


def multilabel_margin_loss(x: Tensor, target: Tensor, **options: Any) -> Tensor:
    """torch's tracing (2.11 to 2.13 at least) also counts the targets after the -1 that ends them."""
    stock = F.multilabel_margin_loss(x, target, **options)  # for its checks
    if not x.numel():
        return stock
    x, target = torch.atleast_1d(x, target)
    target, count = target.reshape(x.shape), x.shape[-1]
    positions = torch.arange(count, device=x.device)
    counted = positions < torch.where(target < 0, positions, count).amin(-1, keepdim=True)
    classes = torch.where(counted, target, 0)
    is_target = ((classes[..., None] == positions) & counted[..., None]).any(-2, keepdim=True)
    margins = (1 - x.gather(-1, classes)[..., None] + x[..., None, :]).relu()
    losses = torch.where(counted[..., None] & ~is_target, margins, 0).sum((-2, -1)) / count
    if stock.ndim:  # It is not reduced.
        return losses
    averages, reduces = options.get("size_average"), options.get("reduce")  # the older spelling
    is_sum = options.get("reduction") == "sum" if averages is None and reduces is None else averages is False
    return losses.sum() if is_sum else losses.mean()
