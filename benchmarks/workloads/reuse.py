"""Products with a few rows, depthwise convolutions and all-pairs sums, in many shapes and formats."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Draw, Workload
from .functions import TorchFunction
from .third import int4_weights, int8_weights, rms, unpack_int4

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
REUSE: list[Workload] = []


class _Row(TorchFunction):
    set = "reuse"


def _add(
    title: str, shape: Any, small: Any, dtype: torch.dtype, function: Any, make: Any, **traits: Any
) -> None:
    name = f"{title} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    REUSE.append(_Row(shape, dtype=dtype, title=name, function=function, make=make, small=small, **traits))


# Products, as rows x contraction x columns


def _weights(draw: Draw, *shape: int) -> Tensor:
    return draw.normal(shape, std=0.02)


def _packed_across(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    """Eight 4-bit values along the contraction in each int32, with a scale for each 64."""
    shifts = torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)
    values = ((packed[:, None] >> shifts[:, None]) & 15).flatten(0, 1).to(x.dtype) - 8
    return x @ (values.unflatten(0, (-1, 64)) * scale[:, None]).flatten(0, 1)


def _projections(x: Tensor, weight: Tensor, *matrices: Tensor) -> Any:
    return tuple(F.linear(rms(x, weight), matrix) for matrix in matrices)


_PRODUCTS: dict[str, tuple[Any, Any]] = {
    "linear": (F.linear, lambda d, k, n: [_weights(d, n, k), d.normal([n])]),
    "across": (lambda x, w: F.gelu(x @ w), lambda d, k, n: [_weights(d, k, n)]),
    "int8": (
        lambda x, w, scale: F.linear(x, w.to(x.dtype) * scale),
        lambda d, k, n: [int8_weights(d, n, k, 127, torch.int8), _weights(d, n, 1)],
    ),
    "fp8": (
        lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale,
        lambda d, k, n: [d.normal((n, k)).to(torch.float8_e4m3fn), _weights(d, n)],
    ),
    "int4": (lambda x, *w: F.linear(x, unpack_int4(*w)), lambda d, k, n: int4_weights(d, n, k, std=0.01)),
    "int4 across": (
        _packed_across,
        lambda d, k, n: [int8_weights(d, k // 8, n, 2**31, torch.int32), _weights(d, k // 64, n)],
    ),
    "table": (
        lambda x, codes, table: F.linear(x, table[codes.int()]),
        lambda d, k, n: [int8_weights(d, n, k, 16, torch.uint8), _weights(d, 16)],
    ),
    "norm and projections": (
        _projections,
        lambda d, k, n: [d.normal([k]), *(_weights(d, count, k) for count in (n, n // 4, n // 4))],
    ),
}

for _title, _shape, _dtype in [
    ("linear", (1, 768, 768), F16),
    ("linear", (1, 2048, 512), BF16),
    ("linear", (1, 8192, 2048), BF16),
    ("linear", (1, 2048, 128256), BF16),
    ("linear", (2, 11008, 4096), F16),
    ("linear", (3, 1600, 50257), F16),
    ("linear", (5, 4096, 1024), BF16),
    ("linear", (12, 5120, 13824), F16),
    ("linear", (16, 2048, 2048), BF16),
    ("linear", (16, 14336, 4096), BF16),
    ("linear", (16, 2048, 128256), BF16),
    ("linear", (1, 4099, 4099), BF16),
    ("linear", (1, 4096, 4096), F32),
    ("linear", (4, 2048, 8192), F32),
    ("linear", (8, 1024, 4096), F32),
    ("across", (1, 768, 3072), F16),
    ("across", (1, 4096, 4096), BF16),
    ("across", (4, 4096, 14336), BF16),
    ("across", (8, 6400, 2200), F16),
    ("across", (16, 1600, 6400), BF16),
    ("across", (1, 4096, 8192), F32),
    ("across", (6, 2048, 4096), F32),
    ("int8", (1, 14336, 4096), F16),
    ("int8", (16, 4096, 4096), BF16),
    ("fp8", (4, 4096, 14336), BF16),
    ("int4", (1, 4096, 4096), F16),
    ("int4", (16, 11008, 4096), BF16),
    ("int4 across", (1, 4096, 11008), F16),
    ("table", (2, 4096, 4096), BF16),
    ("norm and projections", (1, 4096, 4096), BF16),
    ("norm and projections", (8, 2048, 2048), BF16),
    ("norm and projections", (16, 2048, 2048), F16),
]:
    _function, _make = _PRODUCTS[_title]
    _add(
        f"skinny {_title}",
        _shape,
        (_shape[0], 128, 24),
        _dtype,
        _function,
        lambda d, m, k, n, make=_make: [d.normal((m, k)), *make(d, k, n)],
    )


# Depthwise convolutions


def _depthwise(kind: str, size: int, stride: int, dilation: int, rank: int) -> Any:
    settings = [stride] * rank, [size // 2 * dilation] * rank, [dilation] * rank, False, [0] * rank

    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(x, weight, None, *settings, len(weight))

    def backward(x: Tensor, weight: Tensor, grad: Tensor) -> Any:
        wanted = [True, True, False]
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *settings, len(weight), wanted)[:2]

    def normalised(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(F.batch_norm(forward(x, weight), None, None, training=True))

    return {"forward": forward, "backward": backward, "and batch norm": normalised}[kind]


def _images(kind: str, size: int, stride: int, is_last: bool) -> Any:
    def make(draw: Draw, n: int, c: int, *pixels: int) -> list[Tensor]:
        shapes = [(n, c, *pixels), (c, 1, *[size] * len(pixels))]
        shapes += [(n, c, *((length - size % 2) // stride + 1 for length in pixels))] * (kind == "backward")
        order = torch.channels_last if is_last else torch.contiguous_format
        return [draw.normal(shape, std=0.5).contiguous(memory_format=order) for shape in shapes]

    return make


for _kinds, _shape, _size, _stride, _dilation, _is_last, _dtype in [
    ("fb", (64, 96, 56, 56), 7, 1, 1, True, F16),
    ("fb", (64, 384, 14, 14), 7, 1, 1, True, BF16),
    ("fb", (64, 768, 7, 7), 7, 1, 1, True, BF16),
    ("fbn", (128, 144, 56, 56), 3, 1, 1, True, BF16),
    ("fbn", (128, 672, 14, 14), 5, 2, 1, True, BF16),
    ("fb", (32, 64, 75, 75), 3, 2, 1, True, F16),
    ("fb", (4, 256, 65, 65), 3, 1, 4, True, F32),
    ("f", (1, 144, 64, 64), 3, 1, 1, True, F16),
    ("fbn", (64, 128, 56, 56), 3, 1, 1, False, BF16),
    ("fb", (32, 192, 28, 28), 7, 1, 1, False, F32),
    ("fb", (64, 512, 14, 14), 5, 2, 1, False, F16),
    ("fb", (16, 2048, 2048), 4, 1, 1, False, BF16),
    ("fb", (32, 512, 999), 31, 1, 1, False, F16),
]:
    for _kind in map({"f": "forward", "b": "backward", "n": "and batch norm"}.__getitem__, _kinds):
        _traits = (
            f"{_size}" + f" stride {_stride}" * (_stride > 1) + f" dilation {_dilation}" * (_dilation > 1)
        )
        _add(
            f"window {_kind} {_traits} {'last' if _is_last else 'first'}",
            _shape,
            (2, 4, *[9] * (len(_shape) - 2)),
            _dtype,
            _depthwise(_kind, _size, _stride, _dilation, len(_shape) - 2),
            _images(_kind, _size, _stride, _is_last),
        )


# All pairs, as batch x rows x columns x width


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return a[:, :, None].float() - b[:, None].float()


for _title, _function, _shape, _dtype in [
    ("manhattan", lambda a, b: _differences(a, b).abs().sum(-1), (1, 2048, 2048, 64), F32),
    ("chamfer", lambda a, b: _differences(a, b).square().sum(-1).amin(-1), (16, 2048, 2500, 3), F32),
    ("density", lambda a, b: (-_differences(a, b).square().sum(-1)).exp().mean(-1), (1, 20000, 5000, 2), F16),
    ("products", lambda a, b: (a[:, :, None] * b[:, None]).sum(-1), (768, 64, 64, 64), F32),
    ("min-plus", lambda a, b: (a[..., None] + b.mT.contiguous()[:, None]).amin(2), (2, 500, 500, 500), F32),
]:
    _add(
        f"pairs {_title}",
        _shape,
        (2, 5, 6, _shape[-1]),
        _dtype,
        _function,
        lambda d, n, i, j, c: [d.normal((n, i, c)), d.normal((n, j, c))],
        has_floor=False,
    )
