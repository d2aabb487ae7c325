"""While tracing, gives 16-bit attention the form that a fused kernel takes.

For a few queries that kernel is generated. For any other form than its own kernels', torch stores all the
scores, and computes both products in float32.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.backends import cuda

from fusionfe.fx.traced import has_unknown_size, is_static, same, tensors_in

# For one head's keys. On an H100 our kernel wins or ties up to so many products of queries and keys. Past
# that it waits for arithmetic, and takes up to 1.2 times cuDNN's time with 4 queries, and 1.8 with 8.
_MOST_QUERIES, _MOST_PRODUCTS = 16, 1 << 24
_MOST_QUERIES_OF_COMPUTED_KEYS = 8  # which torch's kernels would need written out first
_WIDEST = 256


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Where no kernel is generated. `ir/attention.py` has the lowering."""
    is_grouped = key.shape[1] != query.shape[1]
    result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=is_grouped)
    return result.contiguous()


_LIBRARY = torch.library.Library("fusionfe", "FRAGMENT")
_LIBRARY.define("attend(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> Tensor")
_LIBRARY.impl("attend", _attend, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fusionfe::attend", lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1]), lib=_LIBRARY
)


def attention(
    query: Tensor, key: Tensor, value: Tensor, order: Sequence[int], keys_are_stored: bool, **given: Any
) -> Tensor:
    """Stands for `F.scaled_dot_product_attention`, whose result has its dims in that `order` in memory."""
    operands, mask = [query, key, value], given.get("attn_mask")
    if torch.is_autocast_enabled(kind := query.device.type):
        operands = [x.to(torch.get_autocast_dtype(kind)) for x in operands]
    is_causal, is_grouped = given.get("is_causal", False), given.get("enable_gqa", False)
    if _has_few_queries(operands, keys_are_stored, given):
        if mask is not None and mask.is_floating_point():
            mask = mask.to(operands[0].dtype)
        scale = given.get("scale")
        scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        mixed = torch.ops.fusionfe.attend(*operands, mask, scale)
        return mixed.permute(*order).contiguous().permute(*map(order.index, range(mixed.ndim)))
    if _may_conform(operands, given) and not _has_kernel(operands, mask, is_causal, is_grouped):
        result = _conformed(operands, mask, is_causal, is_grouped, given.get("scale"))
        if result is not None:
            return result
    return F.scaled_dot_product_attention(query, key, value, **given)


def _has_few_queries(operands: list[Tensor], keys_are_stored: bool, given: dict[str, Any]) -> bool:
    """As in decoding, and with nothing that only torch's kernels have: derivatives, dropout or a triangle."""
    tensors = tensors_in([operands, given.get("attn_mask")])
    if any(x.ndim != 4 for x in operands) or any(map(has_unknown_size, tensors)):
        return False
    is_plain = same(given.get("dropout_p", 0), 0) and given.get("is_causal", False) is False
    if not is_plain or not isinstance(given.get("scale"), int | float | None):
        return False
    if any(x.requires_grad for x in tensors) and torch.is_grad_enabled():
        return False
    if any(forward_ad.unpack_dual(x).tangent is not None or same(x.numel(), 0) for x in tensors):
        return False
    query, key, value = operands
    if not is_static([*query.shape[1:], key.shape[1], value.shape[1], value.shape[-1]]):
        return False
    if any(n % 8 or n > _WIDEST for n in (query.shape[-1], value.shape[-1])):
        return False
    is_alike = query.shape[0] == key.shape[0] == value.shape[0] and key.shape[1] == value.shape[1]
    if not is_alike or query.shape[1] % key.shape[1]:
        return False
    queries = query.shape[1] // key.shape[1] * query.shape[2]
    if not keys_are_stored and queries <= _MOST_QUERIES_OF_COMPUTED_KEYS:
        return True
    return queries <= _MOST_QUERIES and bool(query.numel() * key.shape[2] <= _MOST_PRODUCTS)


def _may_conform(operands: list[Tensor], given: dict[str, Any]) -> bool:
    """Not where a fused kernel does otherwise: its dropout has no second derivative, and a row of a float
    mask that is all at the dtype's minimum overflows in it."""
    mask = given.get("attn_mask")
    if not same(given.get("dropout_p", 0), 0) or any(map(has_unknown_size, tensors_in([operands, mask]))):
        return False
    is_masked_well = mask is None or (mask.dtype == torch.bool and not given.get("is_causal"))
    return is_masked_well and is_static([x.shape[-1] for x in operands])


def _has_kernel(operands: list[Tensor], mask: Tensor | None, is_causal: bool, is_grouped: bool) -> bool:
    if not operands[0].is_cuda:
        return False
    call = cuda.SDPAParams(*operands, mask, 0.0, is_causal, is_grouped)  # type: ignore[call-arg, arg-type]
    checks = cuda.can_use_cudnn_attention, cuda.can_use_flash_attention, cuda.can_use_efficient_attention
    return any(check(call) for check in checks)


def _conformed(
    operands: list[Tensor], mask: Tensor | None, is_causal: bool, is_grouped: bool, scale: float | None
) -> Tensor | None:
    """With four dims, none of them broadcast, dense rows and heads of one width, a multiple of 8."""
    query, key, value = operands
    if is_grouped:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    leading = torch.broadcast_shapes(*(x.shape[:-2] for x in tensors_in([query, key, value, mask])))

    def four_dims(x: Tensor) -> Tensor:
        x = x[(None,) * (max(len(leading), 2) + 2 - x.ndim)]
        if x.ndim > 4 and any(not same(size, 1) for size in x.shape[:-3]):
            x = x.expand(*leading[:-1], -1, -1, -1)
        return x.flatten(0, -4)

    operands = [four_dims(x.expand(*leading, -1, -1)) for x in (query, key, value)]
    width = math.ceil(max(int(x.shape[-1]) for x in operands) / 8) * 8
    operands = [F.pad(x, [0, width - x.shape[-1]]).contiguous() for x in operands]
    if mask is not None:
        mask = four_dims(mask[tuple(slice(1) if same(step, 0) else slice(None) for step in mask.stride())])
        # A query that may see no key gives zeros, on which the fused kernels do not agree.
        is_blind = ~mask.any(-1, keepdim=True)
        mask = (mask | is_blind).expand(-1, -1, query.shape[-2], key.shape[-2]).contiguous()
    if not _has_kernel(operands, mask, is_causal, False):
        return None
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    first, second, third = operands
    result = F.scaled_dot_product_attention(first, second, third, mask, is_causal=is_causal, scale=scale)
    result = result if mask is None else result.masked_fill(is_blind, 0)
    result = result[..., : value.shape[-1]].reshape(*leading, query.shape[-2], value.shape[-1])
    return result.clone(memory_format=torch.contiguous_format)
