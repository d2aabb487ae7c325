"""The third set: work beyond norms and softmaxes, each row with a target in microseconds on an H100.

A target is the best peer's time, that of a hand-written kernel, or an estimate from bytes and instructions.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Draw, Handle, Script, Workload
from .functions import TorchFunction
from .quantization import to_fp8

F32, F8 = torch.float32, torch.float8_e4m3fn
aten = torch.ops.aten
Sizes = tuple[int, ...]
Function = Callable[..., Any]

# Where a result is a step function of rounded values (a rank, a threshold), this share may fall either way.
_TIES = 1e-3

THIRD: list[Workload] = []


def row(
    title: str, target_us: float, shape: Sizes, small: Sizes, make: Function, **traits: Any
) -> Callable[[Function], Function]:
    """Adds the function to the set. `{}` in the title stands for the shape."""

    def add(function: Function) -> Function:
        named = title.format("x".join(map(str, shape)))
        fields = {"title": named, "function": function, "make": make, "small": small}
        THIRD.append(TorchFunction(shape, target_us=target_us, **fields, **traits))
        return function

    return add


def normals(count: int, std: float = 1.0) -> Function:
    """A maker of `count` inputs in the row's shape."""
    return lambda draw, *shape: [draw.normal(shape, std=std) for _ in range(count)]


def last(draw: Draw, *shape: int) -> Tensor:
    return draw.normal(shape).contiguous(memory_format=torch.channels_last)


def rms(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def gradients(function: Function, *inputs: Tensor, grad: Tensor) -> Any:
    return torch.func.vjp(function, *inputs)[1](grad)


# Other shapes of work


@row(
    "other adaptive layer norm bwd {}",
    90,
    (32, 1024, 1152),
    (2, 5, 24),
    lambda d, n, t, c: [d.normal(), d.normal((n, 1, c)), d.normal((n, 1, c)), d.normal()],
)
def adaptive_layer_norm_backward(x: Tensor, scale: Tensor, shift: Tensor, grad: Tensor) -> Any:
    return gradients(lambda x, a, b: F.layer_norm(x, x.shape[-1:]) * (1 + a) + b, x, scale, shift, grad=grad)


@row(
    "other batch_norm {}",
    29,
    (64, 192, 35, 35),
    (2, 3, 5, 5),
    lambda d, n, c, h, w: [d.normal(), d.normal([c], F32), d.normal([c], F32)],
)
def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, bias, True).relu()


@row("other bilinear x2 {}", 75, (32, 128, 64, 64), (2, 3, 4, 4), normals(1))
def bilinear(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear")


@row(
    "other capped cross_entropy {}",
    1075,
    (4096, 256000),
    (4, 50),
    lambda d, n, v: [d.normal(), d.integers(n, v)],
)
def capped_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(30 * torch.tanh(logits.float() / 30), labels)


@row("other cat of 12 {}", 112, (64, 32, 56, 56), (2, 2, 3, 3), normals(12))
def cat(*images: Tensor) -> Tensor:
    return torch.cat(images, 1).relu()


@row("other channel layer_norm {}", 56, (64, 192, 56, 56), (2, 12, 3, 3), normals(1))
def channel_layer_norm(x: Tensor) -> Tensor:
    h = x.float()
    return ((h - h.mean(1, keepdim=True)) * torch.rsqrt(h.var(1, keepdim=True) + 1e-6)).to(x.dtype)


@row(
    "other group_norm_bwd {}",
    152,
    (32, 512, 64, 64),
    (2, 64, 4, 4),
    lambda d, n, c, h, w: [
        d.normal(),
        d.normal(),
        d.normal((n, 32), std=0.01),
        d.positive((n, 32)),
        d.normal([c]),
    ],
)
def group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor) -> Any:
    n, c, h, w = x.shape
    return aten.native_group_norm_backward(grad, x, mean, rstd, weight, n, c, h * w, 32, [True] * 3)


@row("other kl_div {}", 930, (4096, 128256), (4, 50), normals(2))
def kl_div(a: Tensor, b: Tensor) -> Tensor:
    return F.kl_div(
        a.float().log_softmax(-1), b.float().log_softmax(-1), log_target=True, reduction="batchmean"
    )


@row(
    "other layer_norm to NCHW {}",
    60,
    (128, 56, 56, 96),
    (2, 3, 3, 16),
    lambda d, n, h, w, c: [d.normal(), d.normal([c]), d.normal([c])],
)
def layer_norm_to_nchw(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias).permute(0, 3, 1, 2).contiguous()


@row("other pixel shuffle {}", 43, (32, 256, 64, 64), (2, 8, 3, 3), normals(1))
def pixel_shuffle(x: Tensor) -> Tensor:
    return F.pixel_shuffle(x, 2).relu()


@row(
    "other qk norm and rope {}",
    121,
    (16384, 40, 128),
    (3, 40, 128),
    lambda d, n, heads, c: [
        d.normal((n, (heads + 8) * c)),
        d.normal([c]),
        d.normal((n, 1, c)),
        d.normal((n, 1, c)),
    ],
)
def qk_norm_and_rope(qkv: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
    def turn(t: Tensor) -> Tensor:
        t = rms(t.unflatten(1, (-1, 128)), weight)
        return t * cos + torch.cat([-t[..., 64:], t[..., :64]], -1) * sin

    return turn(qkv[:, :4096]), turn(qkv[:, 4096:5120])


@row(
    "other squeeze-excite bwd {}",
    135,
    (128, 144, 56, 56),
    (2, 8, 3, 3),
    lambda d, n, c, h, w: [last(d, n, c, h, w), last(d, n, c, 1, 1), last(d, n, c, h, w)],
)
def squeeze_excite_backward(x: Tensor, gate: Tensor, grad: Tensor) -> Any:
    return gradients(lambda x, s: F.silu(x) * s.sigmoid(), x, gate, grad=grad)


@row("other stencil 384^3", 165, (384, 384, 384), (4, 4, 4), normals(1), dtype=F32, tuned=True)
def stencil(u: Tensor) -> Tensor:
    return u + 0.1 * (sum(u.roll(shift, dim) for dim in range(3) for shift in (1, -1)) - 6 * u)


@row(
    "other complex rope {}",
    96,
    (4, 4096, 32, 128),
    (2, 3, 2, 8),
    lambda d, n, t, h, c: [d.normal(), torch.view_as_complex(d.normal((t, 1, c // 2, 2), F32))],
)
def complex_rope(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).to(x.dtype)


class StoredTransposed(Workload):
    """A definition in the DSL, which leaves the layout of its result open. Peers store it row-major."""

    operation = "other"
    fixes_layout = False

    @property
    def size(self) -> str:
        return f"add, transpose and relu {super().size}"

    @property
    def name(self) -> str:
        return f"{self.family} {self.size}"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(), draw.normal()]

    def eager(self, a: Tensor, b: Tensor) -> list[Tensor]:
        return [(a + b).t().contiguous().relu()]

    def define(self, script: Script, a: Handle, b: Handle) -> list[Handle]:
        ops = script.ops
        t = script.narrow(ops.permute(ops.add(a, b), [1, 0]))
        return [ops.segment_set(ops.where(ops.gt(t, 0.0), t, 0.0))]


THIRD.append(StoredTransposed((512, 52224), target_us=60))


@row(
    "update cache 1 of 4096 tokens",
    5.7,
    (8, 8, 4096, 128),
    (2, 2, 80, 8),
    lambda d, n, h, t, c: [d.normal(), d.normal((n, h, 1, c))],
    updates=(0,),
    has_floor=False,
)
def update_cache(cache: Tensor, new: Tensor) -> Tensor:
    cache[:, :, 77:78] = new * 2
    return new.sum(-1)


# Scans, selection and scatters

row("scan cumsum rows {}", 190, (8192, 8192), (3, 40), normals(1), dtype=F32)(lambda x: x.cumsum(-1))
row("scan cumsum flat 2^26", 230, (1 << 26,), (100,), normals(1), dtype=F32)(lambda x: x.cumsum(0))


@row("scan cumsum middle {}", 135, (16, 4096, 1024), (2, 9, 4), normals(1))
def decay(x: Tensor) -> Tensor:
    return F.softplus(x.float()).cumsum(1).mul(-1e-3).exp().to(x.dtype)


@row(
    "scan segsum {}",
    106,
    (4096, 128, 128),
    (3, 8, 8),
    lambda d, n, t, _: [d.normal((n, t), std=0.1)],
    dtype=F32,
)
def segment_sums(a: Tensor) -> Tensor:
    return a[..., None].expand(-1, -1, a.shape[-1]).tril(-1).cumsum(-2).exp().tril()


@row("scan volume rendering {}", 136, (262144, 192), (5, 12), normals(2), dtype=F32)
def volume_rendering(density: Tensor, colour: Tensor) -> Tensor:
    alpha = 1 - torch.exp(-F.relu(density) * 0.05)
    return (alpha * torch.cumprod(1 - alpha + 1e-10, -1) * colour).sum(-1)


@row("select router top8 {}", 45, (65536, 128), (4, 16), normals(1), dtype=F32, flips=_TIES)
def router(logits: Tensor) -> Any:
    weight, expert = logits.softmax(-1).topk(8, -1)
    return weight / weight.sum(-1, keepdim=True), expert


@row("select top50 {}", 60, (64, 151936), (2, 70), normals(1), dtype=F32)
def top_k(logits: Tensor) -> Tensor:
    return (logits / 0.7).topk(50, -1).values.softmax(-1)


row("select sort rows {}", 400, (65536, 256), (3, 16), normals(1), dtype=F32, flips=_TIES)(
    lambda x: x.sort(-1)
)


@row("select top-p {}", 470, (32, 128256), (2, 70), normals(1, std=3), dtype=F32, flips=_TIES / 10)
def top_p(logits: Tensor) -> Tensor:
    p = logits.softmax(-1).sort(-1, descending=True).values
    return torch.where(p.cumsum(-1) - p < 0.9, p, 0)


@row(
    "scatter embedding_bwd {} into 32000",
    190,
    (32768, 2048),
    (9, 4),
    lambda d, n, c: [d.normal(), d.integers(n, 32000)],
)
def embedding_backward(grad: Tensor, tokens: Tensor) -> Tensor:
    return aten.embedding_dense_backward(grad, tokens, 32000, -1, False)


@row(
    "scatter expert combine {}",
    210,
    (65536, 2048),
    (16, 4),
    lambda d, n, c: [d.normal(), d.normal([n]), d.normal([n], F32).argsort() // 8],
)
def expert_combine(y: Tensor, weight: Tensor, token: Tensor) -> Tensor:
    total = y.new_zeros(len(y) // 8, y.shape[1], dtype=F32)
    return total.index_add(0, token, y.float() * weight[:, None].float()).to(y.dtype)


@row(
    "scatter messages 4Mx64 into 200000",
    820,
    (4000000, 64, 200000),
    (40, 4, 6),
    lambda d, e, c, n: [d.normal((n, c)), d.integers(e, n), d.integers(e, n), d.normal([e])],
    dtype=F32,
    tuned=True,
)
def messages(h: Tensor, source: Tensor, destination: Tensor, weight: Tensor) -> Tensor:
    return torch.zeros_like(h).index_add(0, destination, h[source] * weight[:, None])


@row(
    "scatter edge softmax 4Mx8",
    545,
    (4000000, 8),
    (60, 2),
    lambda d, e, h: [d.normal(), d.integers(e, e // 20)],
    dtype=F32,
)
def edge_softmax(score: Tensor, node: Tensor) -> Tensor:
    nodes = (len(score) // 20, score.shape[1])
    index = node[:, None].expand_as(score)
    top = score.new_zeros(nodes).scatter_reduce(0, index, score, "amax", include_self=False)
    e = (score - top[node]).exp()
    return e / score.new_zeros(nodes).index_add(0, node, e)[node]


# Products with few rows, as in decoding


def int8_weights(draw: Draw, rows: int, columns: int, below: int, dtype: torch.dtype) -> Tensor:
    return draw.integers(rows * columns, below).to(dtype).view(rows, columns)


def int4_weights(draw: Draw, rows: int, columns: int, std: float = 1.0) -> list[Tensor]:
    """Two to a byte, with a scale for each 128."""
    packed = int8_weights(draw, rows, columns // 2, 256, torch.uint8)
    return [packed, draw.normal((rows, columns // 128), std=std)]


def unpack_int4(packed: Tensor, scale: Tensor) -> Tensor:
    both = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(scale.dtype) - 8
    return (both.unflatten(1, (-1, 128)) * scale[..., None]).flatten(1)


def skinny(title: str, targets_us: tuple[float, float], k: int, n: int, make: Function) -> Function:
    """Adds a function with one row and with eight."""

    def add(function: Function) -> Function:
        for m, target_us in zip((1, 8), targets_us):
            row(f"skinny {title} {{}}", target_us, (m, k, n), (m, 128, 24), make, tuned=True)(function)
        return function

    return add


@skinny(
    "norm+swiglu",
    (85, 87),
    4096,
    14336,
    lambda d, m, k, n: [
        d.normal((m, k)),
        d.normal([k]),
        d.normal((n, k), std=0.02),
        d.normal((n, k), std=0.02),
    ],
)
def norm_swiglu(x: Tensor, weight: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(rms(x, weight), gate)) * F.linear(rms(x, weight), up)


@skinny(
    "linear+residual",
    (15.4, 17.5),
    4096,
    4096,
    lambda d, m, k, n: [d.normal((m, k)), d.normal((n, k), std=0.02), d.normal((m, n))],
)
def linear_residual(x: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
    return F.linear(x, weight) + residual


@skinny(
    "int8",
    (25, 31),
    4096,
    14336,
    lambda d, m, k, n: [d.normal((m, k)), int8_weights(d, n, k, 127, torch.int8), d.normal([n], std=0.01)],
)
def int8_linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype)) * scale


@skinny(
    "int4", (32, 38), 8192, 14336, lambda d, m, k, n: [d.normal((m, k)), *int4_weights(d, n, k, std=0.01)]
)
def int4_linear(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    return F.linear(x, unpack_int4(packed, scale))


# Windows and pairs


@row(
    "window depthwise 7x7 {}",
    68,
    (64, 96, 56, 56),
    (2, 4, 8, 8),
    lambda d, n, c, h, w: [last(d, n, c, h, w), last(d, c, 1, 7, 7), d.normal([c])],
)
def depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x, weight, bias, padding=3, groups=len(weight))


@row(
    "window depthwise 3x3 stride 2 {}",
    142,
    (128, 96, 112, 112),
    (2, 4, 8, 8),
    lambda d, n, c, h, w: [last(d, n, c, h, w), last(d, c, 1, 3, 3)],
)
def strided_depthwise(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(x, weight, stride=2, padding=1, groups=len(weight))


@row(
    "window depthwise 5x5 bwd {}",
    130,
    (128, 240, 28, 28),
    (2, 4, 6, 6),
    lambda d, n, c, h, w: [last(d, n, c, h, w), last(d, n, c, h, w), last(d, c, 1, 5, 5)],
)
def depthwise_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    geometry = [1, 1], [2, 2], [1, 1], False, [0, 0], len(weight)
    return aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])[:2]


@row(
    "window short causal conv {}",
    200,
    (8, 4096, 4096),
    (2, 4, 9),
    lambda d, n, c, t: [d.normal(), d.normal((c, 1, 4)), d.normal([c])],
)
def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.conv1d(x, weight, bias, padding=3, groups=len(weight))[..., : x.shape[-1]])


def pull(on: Tensor, positions: Tensor, mass: Tensor) -> Tensor:
    d = positions[None] - on[:, None]
    return (d * (mass[None] * (d.square().sum(-1) + 0.01).rsqrt() ** 3)[..., None]).sum(1)


@row(
    "pairs n-body {}",
    1000,
    (32768, 3),
    (20, 3),
    lambda d, n, c: [d.normal(), d.normal([n]).abs()],
    dtype=F32,
    in_pieces=lambda p, mass: torch.cat([pull(piece, p, mass) for piece in p.chunk(64)]),
    has_floor=False,
)
def n_body(positions: Tensor, mass: Tensor) -> Tensor:
    return pull(positions, positions, mass)


@row(
    "pairs nearest centre 1Mx256x16",
    700,
    (1 << 20, 256, 16),
    (20, 5, 4),
    lambda d, n, k, c: [d.normal((n, c)), d.normal((k, c))],
    dtype=F32,
    in_pieces=lambda x, centres: torch.cat([nearest_centre(piece, centres) for piece in x.chunk(64)]),
    has_floor=False,
    flips=_TIES,
)
def nearest_centre(x: Tensor, centres: Tensor) -> Tensor:
    return (x[:, None] - centres[None]).square().sum(-1).argmin(1)


# Large products and their neighbours


def product(title: str, target_us: float, shape: Sizes, make: Function, products: int = 1) -> Function:
    return row(
        f"product {title} {{}}", target_us, shape, (8, 16, 24), make, flops=2 * products * math.prod(shape)
    )


def linear_inputs(draw: Draw, m: int, k: int, n: int, std: float = 0.02) -> list[Tensor]:
    return [draw.normal((m, k)), draw.normal((n, k), std=std)]


def with_bias(draw: Draw, m: int, k: int, n: int, std: float) -> list[Tensor]:
    return [*linear_inputs(draw, m, k, n, std), draw.normal([n])]


product("plain", 355, (8192, 4096, 4096), linear_inputs)(lambda x, weight: F.linear(x, weight))


@product("gelu", 142, (16384, 768, 3072), functools.partial(with_bias, std=0.03))
def linear_tanh_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


@product("gelu", 260, (401408, 96, 384), functools.partial(with_bias, std=0.1))
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


@product(
    "swiglu",
    735,
    (8192, 2048, 8192),
    lambda d, m, k, n: [*linear_inputs(d, m, k, n), d.normal((n, k), std=0.02)],
    products=2,
)
def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@product(
    "gelu_bwd",
    190,
    (16384, 768, 3072),
    lambda d, m, k, n: [d.normal((m, k)), d.normal((k, n), std=0.03), d.normal((m, n))],
)
def gelu_backward(grad: Tensor, weight: Tensor, hidden: Tensor) -> Any:
    grad_hidden = aten.gelu_backward(grad @ weight, hidden, approximate="tanh")
    return grad_hidden, grad_hidden.float().sum(0)


@product(
    "cross_entropy",
    6500,
    (8192, 2048, 128256),
    lambda d, m, k, n: [*linear_inputs(d, m, k, n), d.integers(m, n)],
)
def linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


# Quantisation


def groups(x: Tensor) -> Tensor:
    return x.unflatten(1, (-1, 128))


def with_weight(draw: Draw, rows: int, columns: int) -> list[Tensor]:
    return [draw.normal(), draw.normal([columns])]


@row("quant rms_norm to fp8 rows {}", 126, (16384, 7168), (4, 256), with_weight)
def rms_norm_to_fp8(x: Tensor, weight: Tensor) -> Any:
    return to_fp8(rms(x, weight), -1)


@row("quant swiglu to fp8 1x128 {}", 245, (16384, 8192), (4, 256), lambda d, n, c: [d.normal((n, 2 * c))])
def swiglu_to_fp8(x: Tensor) -> Any:
    half = x.shape[1] // 2
    return to_fp8(groups(F.silu(x[:, :half].float()) * x[:, half:]), -1)


@row("quant fp8 128x128 {}", 117, (8192, 14336), (128, 256), normals(1))
def fp8_blocks(x: Tensor) -> Any:
    return to_fp8(x.view(len(x) // 128, 128, -1, 128), (1, 3))


@row("quant fp8 1x128 both ways {}", 108, (16384, 4096), (128, 128), normals(1), tuned=True)
def fp8_both_ways(x: Tensor) -> Any:
    columns, scale = to_fp8(groups(x.t()), -1)
    return *to_fp8(groups(x), -1), columns.contiguous(), scale


@row(
    "quant fp8 tensor and transpose {}",
    102,
    (16384, 4096),
    (16, 32),
    lambda d, n, c: [d.normal(), torch.ones((), device=d.device)],
)
def fp8_and_transpose(x: Tensor, scale: Tensor) -> Any:
    q = (x.float() * scale).clamp(-448, 448).to(F8)
    return q, q.t().contiguous(), x.abs().amax().float()


@row("quant mxfp8 {}", 137, (16384, 8192), (4, 64), normals(1))
def mxfp8(x: Tensor) -> Any:
    blocks = x.unflatten(1, (-1, 32)).float()
    exponent = ((blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 8).clamp(1, 254)
    scale = (exponent << 23).view(F32)
    return (blocks / scale).clamp(-448, 448).to(F8), exponent.to(torch.uint8)


row("quant unpack int4 {}", 101, (14336, 8192), (4, 256), int4_weights)(unpack_int4)


@row("quant rms_norm to fp8 1x128 {}", 135, (16384, 7168), (4, 256), with_weight)
def rms_norm_to_fp8_groups(x: Tensor, weight: Tensor) -> Any:
    return to_fp8(groups(rms(x, weight)), -1)
