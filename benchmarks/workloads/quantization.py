"""A sweep over quantisation: other blocks, formats, widths and producers than the third set has."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Draw, Workload
from .functions import TorchFunction

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
F16, F32 = torch.float16, torch.float32
Function = Callable[..., Any]

# A producer's last bit may differ, and then this share of codes may fall the other way.
_TIES = 1e-3

QUANTIZATION: list[Workload] = []


# Formats


def to_fp8(x: Tensor, dims: int | tuple[int, ...], dtype: torch.dtype = E4M3) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(dtype).max
    scale = x.abs().amax(dims, keepdim=True).float().clamp(min=1e-12) / limit
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale


def to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 127
    return (x.float() / scale).round().clamp(-127, 127).to(torch.int8), scale


def in_blocks(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size))


def in_tiles(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return to_fp8(x.view(len(x) // rows, rows, -1, columns), (1, 3))


def mx(x: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP8, with scales that are rounded up."""
    blocks = in_blocks(x, 32).float()
    bits = (blocks.abs().amax(-1, keepdim=True) / 448).view(torch.int32)
    exponent = ((bits + 0x7FFFFF) >> 23).clamp(1, 253)
    values = (blocks * ((254 - exponent) << 23).view(F32)).clamp(-448, 448).to(E4M3)
    return values.flatten(-2), exponent.squeeze(-1).to(torch.uint8).view(E8M0)


def swizzled(scales: Tensor) -> Tensor:
    """In cuBLAS's tiles of 128x4."""
    return scales.view(len(scales) // 128, 4, 32, -1, 4).transpose(1, 3).flatten()


def in_pairs(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values as bytes, since torch cannot convert to fp4."""
    blocks = in_blocks(x, 16).float()
    scale = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448).to(E4M3)
    scaled = (blocks * scale.float().reciprocal()).flatten(-2)
    size = scaled.abs()
    code = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).clamp(max=7).round()
    return in_pairs(torch.where(scaled < 0, code + 8, code).to(torch.uint8)), scale.squeeze(-1)


def int4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    blocks = in_blocks(x, 64).float()
    low, high = blocks.aminmax(dim=-1, keepdim=True)
    step = (high - low).clamp(min=1e-6) / 15
    codes = ((blocks - low) * step.reciprocal()).round().clamp(0, 15).to(torch.uint8)
    return in_pairs(codes.flatten(-2)), step, low


def transposed(quantise: Function) -> Function:
    return lambda x: [result.contiguous() for result in quantise(x.t())]


def both_ways(quantise: Function) -> Function:
    return lambda x: [*quantise(x), *transposed(quantise)(x)]


def as_bytes(quantise: Function) -> Function:
    """With e8m0 scales as their exponents, which can be compared."""
    return lambda x: [y.view(torch.uint8) if y.dtype is E8M0 else y for y in quantise(x)]


def _by(size: int, dtype: torch.dtype = E4M3) -> Function:
    return lambda x: to_fp8(in_blocks(x, size), -1, dtype)


def _swizzled_mx(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = mx(x)
    return values, swizzled(scales)


def _delayed(x: Tensor) -> list[Tensor]:
    q = (x.float() * 50).clamp(-448, 448).to(E4M3)
    return [q, q.t().contiguous(), x.abs().amax().float()]


_FORMATS: dict[str, Function] = {
    "rows": lambda x: to_fp8(x, -1),
    "columns": lambda x: to_fp8(x, 0),
    "e5m2 1x128": _by(128, E5M2),
    **{f"1x{size}": _by(size) for size in (16, 32, 64, 128, 256)},
    "128x1": transposed(_by(128)),
    "32x32": lambda x: in_tiles(x, 32, 32),
    "64x64": lambda x: in_tiles(x, 64, 64),
    "128x128": lambda x: in_tiles(x, 128, 128),
    "1x128 both ways": both_ways(_by(128)),
    "mxfp8": as_bytes(mx),
    "mxfp8 swizzled": as_bytes(_swizzled_mx),
    "mxfp8 transposed": as_bytes(transposed(mx)),
    "mxfp8 both ways": as_bytes(both_ways(mx)),
    "nvfp4": nvfp4,
    "int8 rows": to_int8,
    "int4 1x64": int4,
    "delayed": lambda x: _delayed(x)[::2],
    "delayed both ways": _delayed,
}


# What comes before


def _same(draw: Draw, rows: int, columns: int) -> list[Tensor]:
    return [draw.normal()]


def _two(draw: Draw, rows: int, columns: int) -> list[Tensor]:
    return [draw.normal(), draw.normal()]


def _with_vector(draw: Draw, rows: int, columns: int) -> list[Tensor]:
    return [draw.normal(), draw.normal([columns])]


def _add_and_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, x.shape[1:], eps=1e-6), total


# Each gives the tensor to quantise, and then any other results.
_PRODUCERS: dict[str, tuple[Function, Function]] = {
    "": (lambda x: [x], _same),
    "rms_norm": (lambda x, weight: [F.rms_norm(x, x.shape[1:], weight, 1e-6)], _with_vector),
    "layer_norm": (lambda x, weight: [F.layer_norm(x, x.shape[1:], weight, weight)], _with_vector),
    "add+rms_norm": (_add_and_norm, _two),
    "swiglu": (lambda gate, up: [F.silu(gate.float()) * up], _two),
    "bias+gelu": (lambda x, bias: [F.gelu(x + bias, approximate="tanh")], _with_vector),
    "relu^2": (lambda x: [x.relu().square()], _same),
}


class _Row(TorchFunction):
    set = "quantization"


def _row(producer: str, format: str, rows: int, columns: int, dtype: torch.dtype = torch.bfloat16) -> None:
    produce, make = _PRODUCERS[producer]

    def function(*inputs: Tensor) -> list[Tensor]:
        x, *others = produce(*inputs)
        return [*_FORMATS[format](x.to(dtype)), *others]  # The truth, on wider inputs, must round there too.

    words = [
        producer and f"{producer} to",
        format,
        f"{rows}x{columns}",
        {F16: "fp16", F32: "fp32"}.get(dtype),
    ]
    fields: dict[str, Any] = {"function": function, "make": make, "small": (128, 256), "dtype": dtype}
    title, flips = " ".join(filter(None, ["quant", *words])), _TIES * bool(producer)
    QUANTIZATION.append(_Row((rows, columns), title=title, flips=flips, **fields))


_row("", "rows", 32768, 1536)
_row("", "rows", 4096, 28672, F16)
_row("", "rows", 8192, 5120, F32)
_row("", "columns", 4096, 14336)
_row("", "1x16", 16384, 4096)
_row("", "1x32", 8192, 11008, F16)
_row("", "1x64", 16384, 2880)
_row("", "1x128", 4096, 7168)
_row("", "1x256", 8192, 6144, F32)
_row("", "e5m2 1x128", 16384, 5120)
_row("", "128x1", 16384, 7168)
_row("", "32x32", 8192, 8192)
_row("", "64x64", 8192, 12288, F16)
_row("", "128x128", 7168, 4096, F32)
_row("", "1x128 both ways", 8192, 7168)
_row("", "mxfp8", 8192, 8192, F32)
_row("", "mxfp8 swizzled", 16384, 7168)
_row("", "mxfp8 transposed", 16384, 4096)
_row("", "mxfp8 both ways", 8192, 8192)
_row("", "nvfp4", 16384, 8192)
_row("", "int8 rows", 16384, 4096, F16)
_row("", "int4 1x64", 14336, 4096)
_row("", "delayed both ways", 8192, 14336)
_row("rms_norm", "rows", 32768, 2048)
_row("rms_norm", "1x128", 16384, 4096)
_row("rms_norm", "mxfp8 swizzled", 16384, 5120)
_row("rms_norm", "nvfp4", 16384, 4096)
_row("rms_norm", "int8 rows", 8192, 8192, F16)
_row("layer_norm", "rows", 65536, 1152)
_row("layer_norm", "delayed", 16384, 4096)
_row("add+rms_norm", "rows", 16384, 4096)
_row("add+rms_norm", "1x128", 8192, 7168)
_row("swiglu", "rows", 8192, 14336)
_row("swiglu", "mxfp8", 16384, 2048)
_row("swiglu", "1x128 both ways", 8192, 4096)
_row("swiglu", "delayed both ways", 8192, 11008)
_row("bias+gelu", "1x128", 16384, 3072)
_row("relu^2", "1x32", 8192, 16384)
