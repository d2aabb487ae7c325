"""Element-wise work and plain sums."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Draw, Handle, Script, Workload

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _gelu_tanh(script: Script, x: Handle) -> Handle:
    ops = script.ops
    return ops.tanh(ops.mul(ops.mul(x, _GELU_SCALE), ops.add(ops.mul(ops.mul(x, x), _GELU_CUBIC), 1.0)))


class BiasGelu(Workload):
    operation = "bias_gelu"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(), draw.normal(self.shape[-1:])]

    def eager(self, x: Tensor, bias: Tensor) -> list[Tensor]:
        return [F.gelu(x + bias, approximate="tanh")]

    def define(self, script: Script, x: Handle, bias: Handle) -> list[Handle]:
        ops = script.ops
        x = ops.add(script.widen(x), script.widen(bias))
        return [script.narrow(ops.mul(ops.mul(x, 0.5), ops.add(_gelu_tanh(script, x), 1.0)))]


class BiasGeluBackward(Workload):
    operation = "bias_gelu_bwd"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(), draw.normal(), draw.normal(self.shape[-1:])]

    def eager(self, grad: Tensor, x: Tensor, bias: Tensor) -> list[Tensor]:
        grad_x = torch.ops.aten.gelu_backward(grad, x + bias, approximate="tanh")
        return [grad_x, grad_x.sum(0)]

    def define(self, script: Script, grad: Handle, x: Handle, bias: Handle) -> list[Handle]:
        ops = script.ops
        x = ops.add(script.widen(x), script.widen(bias))
        tanh = _gelu_tanh(script, x)
        inner_slope = ops.add(ops.mul(ops.mul(x, x), 3 * _GELU_CUBIC * _GELU_SCALE), _GELU_SCALE)
        tanh_slope = ops.mul(ops.sub(1.0, ops.mul(tanh, tanh)), inner_slope)
        slope = ops.mul(ops.add(ops.add(tanh, 1.0), ops.mul(x, tanh_slope)), 0.5)
        grad_x = ops.mul(script.widen(grad), slope)
        return [script.narrow(grad_x), script.narrow(ops.sum(grad_x, [0]))]


class SwiGlu(Workload):
    operation = "swiglu"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(), draw.normal()]

    def eager(self, gate: Tensor, up: Tensor) -> list[Tensor]:
        return [F.silu(gate) * up]

    def define(self, script: Script, gate: Handle, up: Handle) -> list[Handle]:
        return [script.narrow(script.ops.mul(script.ops.silu(script.widen(gate)), script.widen(up)))]


class TransposeAdd(Workload):
    operation = "transpose_add"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(), draw.normal(self.shape[::-1])]

    def eager(self, x: Tensor, y: Tensor) -> list[Tensor]:
        return [x + y.t()]

    def define(self, script: Script, x: Handle, y: Handle) -> list[Handle]:
        ops = script.ops
        return [script.narrow(ops.add(script.widen(x), script.widen(ops.permute(y, [1, 0]))))]


class Rope(Workload):
    """Rotary embedding of [batch, heads, positions, an even width], in the rotate-half form."""

    operation = "rope"

    def draw(self, draw: Draw) -> list[Tensor]:
        angles = draw.normal(self.shape[2:], std=3.0)
        return [draw.normal(), angles.cos(), angles.sin()]

    def eager(self, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        first, second = x.chunk(2, -1)
        return [x * cos + torch.cat([-second, first], -1) * sin]

    def define(self, script: Script, x: Handle, cos: Handle, sin: Handle) -> list[Handle]:
        ops = script.ops
        *outer, width = x.shape()
        half = ops.div(width, script.fd.define_scalar(2))
        first = script.widen(ops.slice(x, [0, 0, 0, 0], [*outer, half]))
        second = script.widen(ops.slice(x, [0, 0, 0, half], [*outer, width]))
        rotated = ops.cat([ops.neg(second), first], 3)
        x, cos, sin = map(script.widen, (x, cos, sin))
        return [script.narrow(ops.add(ops.mul(x, cos), ops.mul(rotated, sin)))]


@dataclass(frozen=True)
class AdamW(Workload):
    """The tenth step of the optimiser."""

    dtype: torch.dtype = torch.float32

    operation = "adamw_f32"
    updates = (0, 2, 3)
    RATE, DECAY, BETA1, BETA2, EPS = 1e-3, 0.1, 0.9, 0.999, 1e-8
    STEP_SIZE = RATE / (1 - BETA1**10)
    ROOT_CORRECTION = (1 - BETA2**10) ** -0.5

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(std=0.02), draw.normal(), draw.normal(), draw.positive().mul_(0.01)]

    def eager(self, param: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> list[Tensor]:
        param.mul_(1 - self.RATE * self.DECAY)
        mean.lerp_(grad, 1 - self.BETA1)
        square.mul_(self.BETA2).addcmul_(grad, grad, value=1 - self.BETA2)
        param.addcdiv_(mean, (square.sqrt() * self.ROOT_CORRECTION).add_(self.EPS), value=-self.STEP_SIZE)
        return []

    def define(
        self, script: Script, param: Handle, grad: Handle, mean: Handle, square: Handle
    ) -> list[Handle]:
        ops = script.ops
        mean = ops.add(ops.mul(mean, self.BETA1), ops.mul(grad, 1 - self.BETA1))
        square = ops.add(ops.mul(square, self.BETA2), ops.mul(ops.mul(grad, grad), 1 - self.BETA2))
        root = ops.add(ops.mul(ops.sqrt(square), self.ROOT_CORRECTION), self.EPS)
        step = ops.mul(ops.div(mean, root), self.STEP_SIZE)
        return [ops.sub(ops.mul(param, 1 - self.RATE * self.DECAY), step), mean, square]


class _Sum(Workload):
    axes: ClassVar[tuple[int, ...]]

    def draw(self, draw: Draw) -> list[Tensor]:
        # A total near zero would make any relative error look large.
        return [draw.normal(mean=0.1)]

    def eager(self, x: Tensor) -> list[Tensor]:
        return [x.sum(self.axes, dtype=torch.promote_types(x.dtype, torch.float32))]

    def define(self, script: Script, x: Handle) -> list[Handle]:
        return [script.ops.sum(script.widen(x), list(self.axes))]


class SumRows(_Sum):
    operation, axes = "sum_rows", (1,)


class SumColumns(_Sum):
    operation, axes = "sum_columns", (0,)


class SumAll(_Sum):
    operation, axes = "sum_all", (0, 1)


class SumMiddle(_Sum):
    operation, axes = "sum_middle", (1,)
