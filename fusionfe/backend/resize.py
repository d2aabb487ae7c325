"""Makes `F.interpolate` a broadcast where it is one, and else gives it the backward that it has in eager.

Tracing turns it into gathers before autograd sees it, and their backward is a sorted scatter for each tap.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from fusionfe import torch_private
from fusionfe.backend.editing import calls
from fusionfe.prims.traced import SYMBOLIC, leaves, plain, same, shape_of

_MODES = ("nearest", "linear", "bilinear", "trilinear", "bicubic")


def simplify_resizes(module: GraphModule) -> None:
    for part in module.modules():  # A checkpointed region is a graph of its own.
        if isinstance(part, GraphModule) and (nodes := list(calls(part.graph, F.interpolate))):
            for node in nodes:
                node.target = _interpolate
            part.recompile()


def _interpolate(*args: Any, **kwargs: Any) -> Tensor:
    options = dict(inspect.signature(F.interpolate).bind(*args, **kwargs).arguments)
    options.setdefault("mode", "nearest")
    x = options.pop("input")
    scales = None if options.get("recompute_scale_factor") else options.get("scale_factor")
    scales = scales if isinstance(scales, (list, tuple)) else [scales] * (x.ndim - 2)
    result = F.interpolate(x, **options)
    if torch_private.is_transforming() or torch_private.is_wrapper_subclass(x):
        return result
    if options["mode"] == "nearest" and (times := _whole_factors(x, result, scales)):
        return _repeated(x, times, like=result)
    if x.requires_grad and _has_backward(x, options) and all(map(_is_traced_as_in_eager, scales)):
        return _Resize.apply(x, options, scales)
    return result


def _whole_factors(x: Tensor, result: Tensor, scales: Any) -> list[Any] | None:
    before, after = shape_of(x)[2:], shape_of(result)[2:]
    times = [plain(new // old) for old, new in zip(before, after)]
    is_whole = all(
        isinstance(n, int) and same(old * n, new) and (scale is None or same(n, scale))
        for old, new, n, scale in zip(before, after, times, scales)
    )
    return times if is_whole else None


def _repeated(x: Tensor, times: list[int], like: Tensor) -> Tensor:
    """Each element so many times along each dim after the second, in the layout that eager gives `like`."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim, torch.contiguous_format)
    # On a GPU, tracing forgets channels-last where there are under four channels. Eager keeps it.
    is_last = not like.is_contiguous() or (x.is_contiguous(memory_format=last) and not x.is_contiguous())
    for dim, n in enumerate(times, 2):
        x = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], n, *x.shape[dim + 1 :]).flatten(dim, dim + 1)
    return x.clone(memory_format=last if is_last else torch.contiguous_format)


def _has_backward(x: Tensor, options: dict[str, Any]) -> bool:
    """Only that of the nearest neighbour in two dims can be traced with symbolic sizes."""
    must_repeat = torch.are_deterministic_algorithms_enabled()  # ATen's backward adds with atomics.
    if options["mode"] not in _MODES or options.get("antialias") or must_repeat:
        return False
    numbers = leaves([x.shape, options.get("size"), options.get("scale_factor")])
    is_static = not any(isinstance(plain(number), (Tensor, *SYMBOLIC)) for number in numbers)
    return is_static or (options["mode"] == "nearest" and x.ndim == 4)


def _is_traced_as_in_eager(scale: Any) -> bool:
    """ATen ignores a factor such as 2.1 where the size comes out equal or doubled. Tracing does not."""
    return scale is None or (isinstance(scale, (int, float)) and (scale < 1 or scale == int(scale)))


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: dict[str, Any], scales: Any) -> Tensor:
        ctx.shape, ctx.options, ctx.scales = shape_of(x), options, scales
        return torch_private.not_a_view(F.interpolate(x, **options))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        mode, before, after = ctx.options["mode"], ctx.shape[2:], shape_of(grad)[2:]
        op = getattr(torch.ops.aten, f"upsample_{mode}{len(before)}d_backward")
        corners = [] if mode == "nearest" else [bool(ctx.options.get("align_corners"))]
        return op(grad, after, ctx.shape, *corners, *ctx.scales), None, None
