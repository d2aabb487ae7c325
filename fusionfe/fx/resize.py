"""Resizes, traced so that they read the pixels that eager reads and get the backward that they have in eager.

torch's tracing turns a resize into gathers before autograd sees it. Their backward is a sorted scatter for
each tap, and they lack the shortcuts and the rounding of ATen's kernels, which differ by device, layout and
size. So the gathers stay only where all of those kernels agree with them. Elsewhere ATen's kernel is called.
torch 2.11 and 2.13 need this; `tests/backend/test_workarounds.py` shows when it can go.
"""

import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from fusionfe import torch_private
from fusionfe.fx.traced import is_static, plain, same, shape_of

aten = torch.ops.aten
_FUNCTIONS = (F.interpolate, F.upsample, F.upsample_nearest, F.upsample_bilinear)
_OP = re.compile(
    r"_?upsample_(nearest|nearest_exact|linear|bilinear|trilinear|bicubic)[123]d(\.vec|\.default)?"
)


class _Spec(NamedTuple):
    mode: str
    size: Sequence[Any]
    align_corners: bool
    scales: Sequence[float] | None  # None: they follow from the sizes.


def resize_name(function: Any) -> str | None:
    """The name that `resize` knows one of torch's resizing functions or ops by."""
    name = getattr(function, "__name__", "")
    is_torchs = getattr(function, "__module__", None) in ("torch._C._nn", "torch._ops.aten")
    return name if any(function is f for f in _FUNCTIONS) or (is_torchs and _OP.fullmatch(name)) else None


def resize(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """A call of the function or op with this name."""
    function = getattr(aten, name.partition(".")[0]) if _OP.fullmatch(name) else getattr(F, name)
    result = function(*args, **kwargs)  # It checks the arguments, and finds the size and the layout.
    x = args[0] if args else kwargs.get("input", kwargs.get("self"))
    if not isinstance(x, Tensor) or torch_private.is_wrapper_subclass(x) or same(x.numel(), 0):
        return result
    spec = _spec(name, shape_of(result)[2:], args, kwargs)
    if spec is None:
        return result
    if times := _whole_factors(x, spec):
        return _repeated(x, times, like=result)
    # ATen's backward of the other modes adds with atomics. On a GPU eager then takes the gathers too.
    must_repeat = torch.are_deterministic_algorithms_enabled() and x.is_cuda and "nearest" not in spec.mode
    if must_repeat and (spec.mode in ("bilinear", "trilinear") or _gathers_agree(x, spec)):
        return result
    if x.requires_grad or torch_private.is_transforming():
        return _Resize.apply(x, spec, None)
    return _forward(x, spec)


def _spec(name: str, size: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> _Spec | None:
    """None for the modes that tracing leaves as they are."""
    if match := _OP.fullmatch(name):
        mode, rest = match[1].replace("_", "-"), args[2:]
        corners = "nearest" not in mode and (rest[0] if rest else kwargs["align_corners"])
        scales: Any = list(rest if "nearest" in mode else rest[1:])
        scales += [kwargs[key] for key in sorted(kwargs) if key.startswith("scale")]  # d, h, w
        scales = scales[0] if scales and isinstance(scales[0], (list, tuple)) else scales
        if "scales_w" in kwargs:
            scales = [*[None] * (len(size) - len(scales)), *scales]
        scales = [*scales, *[None] * (len(size) - len(scales))]
    else:
        named = inspect.signature(getattr(F, name)).bind(*args, **kwargs).arguments
        is_bilinear = name == "upsample_bilinear"
        mode = named.get("mode", "bilinear" if is_bilinear else "nearest")
        corners = named.get("align_corners", is_bilinear)
        scales = None if named.get("recompute_scale_factor") else named.get("scale_factor")
        scales = scales if isinstance(scales, (list, tuple)) else [scales] * len(size)
        if mode == "area" or named.get("antialias"):
            return None
    # To ATen, 0 is the same as no scale.
    return _Spec(mode, size, bool(corners), [float(s or 0) for s in scales] if any(scales) else None)


def _whole_factors(x: Tensor, spec: _Spec) -> list[int] | None:
    """How often each element is repeated along each dim, if the resize does just that."""
    times = []
    for old, new, scale in zip(shape_of(x)[2:], spec.size, spec.scales or [0] * len(spec.size)):
        n = plain(new // old)
        if (
            "nearest" not in spec.mode
            or not isinstance(n, int)
            or not same(old * n, new)
            or scale not in (0, n)
        ):
            return None
        if n & (n - 1):  # ATen multiplies by a float32 1/n. For n = 41 that gives the first element 42 times.
            if not is_static([new]):
                return None
            positions = numpy.arange(new)
            centres = positions.astype(numpy.float32) + numpy.float32(0.5 if "exact" in spec.mode else 0)
            if (numpy.floor(centres * numpy.float32(1 / n)) != positions // n).any():
                return None
        times.append(n)
    return times


def _repeated(x: Tensor, times: list[int], like: Tensor) -> Tensor:
    """Each element so many times along each dim after the second, in the layout that eager gives `like`."""
    layout = torch.contiguous_format if torch_private.is_transforming() else _layout(x, like)
    for dim, n in enumerate(times, 2):
        x = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], n, *x.shape[dim + 1 :]).flatten(dim, dim + 1)
    return x.clone(memory_format=layout)


def _layout(x: Tensor, like: Tensor) -> torch.memory_format:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim, torch.contiguous_format)
    # On a GPU, tracing forgets channels-last where there are few channels. Eager keeps it.
    is_last = not like.is_contiguous() or (x.is_contiguous(memory_format=last) and not x.is_contiguous())
    return last if is_last else torch.contiguous_format


def _gathers_agree(x: Tensor, spec: _Spec) -> bool:
    """Whether torch's decomposition reads the pixels that each of ATen's kernels would."""
    is_nearest = "nearest" in spec.mode
    if not is_nearest and not x.is_floating_point():  # ATen blends bytes in fixed point.
        return False
    if is_nearest and not x.is_cuda and (x.dtype == torch.float64 or "exact" in spec.mode):
        return False  # Some CPU kernels round the position otherwise.
    for old, new, scale in zip(shape_of(x)[2:], spec.size, spec.scales or [0] * len(spec.size)):
        if is_nearest and is_static([old, new]) and not _stays_inside(old, new, scale):
            return False
        # Some kernels ignore a factor such as 1.1 or 2.1 where the size comes out equal or doubled.
        if spec.align_corners or scale <= 1 or scale == int(scale):
            continue
        for factor in (1, 2) if is_nearest else (1,):
            if same(new, old * factor) if is_static([old, new]) else int(scale) == factor:
                return False
    return True


def _stays_inside(old: Any, new: Any, scale: float) -> bool:
    """ATen clamps a position that rounding or a contrary scale has put past the end. The gathers do not."""
    return bool(numpy.float32(new - 0.5) * numpy.float32(1 / scale if scale else old / new) < old)


def _op(mode: str, rank: int, suffix: str = "") -> Any:
    name = "_upsample_nearest_exact" if mode == "nearest-exact" else f"upsample_{mode}"
    return getattr(aten, f"{name}{rank}d{suffix}").default


def _settings(mode: str, rank: int, align_corners: bool, scales: Sequence[float] | None) -> list[Any]:
    given = [scale or None for scale in scales or [0] * rank]
    return given if "nearest" in mode else [align_corners, *given]


def _aten_resize(x: Tensor, mode: str, size: Any, align_corners: bool, scales: Any) -> Tensor:
    return _op(mode, len(size))(x, size, *_settings(mode, len(size), align_corners, scales))


def _aten_backward(grad: Tensor, mode: str, shape: Any, align_corners: bool, scales: Any) -> Tensor:
    rank = grad.ndim - 2
    settings = _settings(mode, rank, align_corners, scales)
    return _op(mode, rank, "_backward")(grad, grad.shape[2:], shape, *settings)


def _resized_like(x: Tensor, mode: str, size: Any, *_: Any) -> Tensor:
    shape, layout = [*x.shape[:2], *size[2 - x.ndim :]], torch_private.suggested_layout(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _in_traced_layout(kernel: Any, x: Tensor, *args: Any) -> Tensor:
    return kernel(x, *args).contiguous(memory_format=torch_private.suggested_layout(x))


# Under these names tracing leaves the kernels whole, also with symbolic sizes.
_LIBRARY = torch.library.Library("fusionfe", "FRAGMENT")
for _name, _kernel in {"resize": _aten_resize, "resize_backward": _aten_backward}.items():
    _LIBRARY.define(
        f"{_name}(Tensor x, str mode, SymInt[] size, bool align_corners, float[]? scales) -> Tensor"
    )
    _LIBRARY.impl(_name, functools.partial(_in_traced_layout, _kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusionfe::{_name}", _resized_like, lib=_LIBRARY)


def _forward(x: Tensor, spec: _Spec) -> Tensor:
    if _gathers_agree(x, spec):
        return torch_private.not_a_view(_aten_resize(x, *spec))
    return torch.ops.fusionfe.resize(x, *spec)


def _backward(grad: Tensor, spec: _Spec, shape: Sequence[Any]) -> Tensor:
    is_traceable = is_static([*grad.shape, *shape]) or ("nearest" in spec.mode and grad.ndim == 4)
    backward = _aten_backward if is_traceable else torch.ops.fusionfe.resize_backward
    return backward(grad, spec.mode, shape, spec.align_corners, spec.scales)


class _Resize(torch.autograd.Function):
    """A resize, or given the input's `shape` its transpose. Each is the other's backward."""

    @staticmethod
    def forward(x: Tensor, spec: _Spec, shape: Sequence[Any] | None) -> Tensor:
        return _forward(x, spec) if shape is None else _backward(x, spec, shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, _: Tensor) -> None:
        x, ctx.spec, ctx.shape = inputs
        ctx.transposed = shape_of(x) if ctx.shape is None else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Resize.apply(grad, ctx.spec, ctx.transposed), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Resize.apply(tangent, ctx.spec, ctx.shape)

    @staticmethod
    def vmap(_: Any, dims: Any, x: Tensor, spec: _Spec, shape: Sequence[Any] | None) -> Any:
        x = x.movedim(dims[0], 0)
        shape = shape and (x.shape[0] * x.shape[1], *shape[1:])
        return _Resize.apply(x.flatten(0, 1), spec, shape).unflatten(0, x.shape[:2]), 0
