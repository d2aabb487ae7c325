"""Large products with their neighbours, from the forward and backward of models' feed-forward layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Draw, Workload
from .functions import TorchFunction

F16, BF16 = torch.float16, torch.bfloat16
aten = torch.ops.aten
PRODUCTS: list[Workload] = []


class _Row(TorchFunction):
    set = "products"


def _gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    hidden = F.linear(x, weight, bias)
    return F.gelu(hidden), hidden


def _gelu_backward(grad: Tensor, weight: Tensor, hidden: Tensor) -> Any:
    grad = aten.gelu_backward(grad @ weight, hidden)
    return grad, grad.float().sum((0, 1))


def _swiglu(x: Tensor, *weights: Tensor) -> Any:
    gate, up = (F.linear(x, weight) for weight in weights)
    return F.silu(gate) * up, gate, up


def _swiglu_backward(grad: Tensor, weight: Tensor, gate: Tensor, up: Tensor) -> Any:
    grad = grad @ weight
    return aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def _geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    value, gate = F.linear(x, weight, bias).chunk(2, -1)
    return value * F.gelu(gate)


def _residual(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return residual + F.linear(x, weight, bias)


def _gated_residual(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, gate: Tensor) -> Tensor:
    return residual + gate * F.linear(x, weight, bias)


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return (grad.flatten(0, 1).T @ x.flatten(0, 1)).float()


# The operands' shapes, in letters for the batch, the tokens, the width, the hidden width and twice that.
# Then how many products of batch x tokens x width x hidden width there are.
_KINDS: dict[str, tuple[Any, str, int]] = {
    "gelu": (_gelu, "btw hw h", 1),
    "gelu_bwd": (_gelu_backward, "btw wh bth", 1),
    "relu": (lambda x, weight, bias: F.linear(x, weight, bias).relu(), "btw hw h", 1),
    "swiglu": (_swiglu, "btw hw hw", 2),
    "swiglu_bwd": (_swiglu_backward, "btw wh bth bth", 1),
    "geglu": (_geglu, "btw Hw H", 2),
    "residual": (_residual, "bth wh w btw", 1),
    "gated_residual": (_gated_residual, "bth wh w btw b1w", 1),
    "input_gradient": (lambda grad, weight, other: grad @ weight + other, "bth hw btw", 1),
    "weight_gradient": (_weight_gradient, "bth btw", 1),
}
_PLAIN = "gelu gelu_bwd residual input_gradient weight_gradient"
_GATED = "swiglu swiglu_bwd residual input_gradient weight_gradient"


def _operands(letters: str) -> Any:
    def make(draw: Draw, b: int, t: int, w: int, h: int) -> list[Tensor]:
        sizes = {"b": b, "t": t, "w": w, "h": h, "H": 2 * h, "1": 1}
        shapes = ([sizes[letter] for letter in word] for word in letters.split())
        return [draw.normal(shape, std=0.02 if len(shape) == 2 else 1.0) for shape in shapes]

    return make


for _model, _shape, _dtype, _kinds in [
    ("gpt2", (16, 1024, 768, 3072), BF16, _PLAIN),
    ("bert_large", (24, 384, 1024, 4096), F16, _PLAIN),
    ("opt_1b", (3, 1999, 2048, 8192), F16, "relu residual input_gradient"),
    ("llama_1b", (4, 2048, 2048, 8192), BF16, _GATED),
    ("llama_8b", (1, 4096, 4096, 14336), BF16, _GATED),
    ("qwen2_small", (5, 1237, 896, 4864), BF16, _GATED),
    ("whisper_large", (8, 1500, 1280, 5120), F16, _PLAIN),
    ("vit_base", (64, 197, 768, 3072), BF16, _PLAIN),
    ("siglip", (16, 729, 1152, 4304), BF16, _PLAIN),
    ("convnext_stage1", (64, 3136, 96, 384), BF16, "gelu gelu_bwd gated_residual weight_gradient"),
    ("convnext_stage3", (64, 196, 384, 1536), BF16, "gelu gelu_bwd gated_residual"),
    ("swin_stage2", (1024, 49, 192, 768), F16, _PLAIN),
    ("stable_diffusion", (8, 4096, 320, 1280), F16, "geglu residual input_gradient"),
    ("sdxl", (2, 1024, 1280, 5120), F16, "geglu residual input_gradient"),
    ("dit_xl", (32, 256, 1152, 4608), BF16, "gelu gelu_bwd gated_residual"),
]:
    for _kind in _kinds.split():
        _function, _letters, _count = _KINDS[_kind]
        PRODUCTS.append(
            _Row(
                _shape,
                dtype=_dtype,
                title=f"{_kind} {_model} {'x'.join(map(str, _shape))}",
                function=_function,
                make=_operands(_letters),
                small=(2, 9, 16, 24),
                flops=2 * _count * torch.Size(_shape).numel(),
            )
        )
