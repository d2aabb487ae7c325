"""Layer norm and RMS norm over the rows of a matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import EPS, Draw, DropoutWorkload, Handle, Script, Workload

aten = torch.ops.aten


def _layer_norm(script: Script, x: Handle, weight: Handle, bias: Handle) -> Handle:
    ops = script.ops
    return ops.add(ops.mul(script.standardize(x, [1]), script.widen(weight)), script.widen(bias))


def _rms_norm(script: Script, x: Handle, weight: Handle) -> Handle:
    ops = script.ops
    rstd = ops.rsqrt(ops.add(script.mean(ops.mul(x, x), [1]), EPS))
    return ops.mul(ops.mul(x, rstd), script.widen(weight))


class LayerNorm(Workload):
    operation = "layer_norm"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.varied(0), draw.positive(self.shape[1:]), draw.normal(self.shape[1:])]

    def eager(self, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [F.layer_norm(x, weight.shape, weight, bias, EPS)]

    def define(self, script: Script, x: Handle, weight: Handle, bias: Handle) -> list[Handle]:
        return [script.narrow(_layer_norm(script, script.widen(x), weight, bias))]


class DropoutAddLayerNorm(DropoutWorkload):
    operation = "dropout_add_layer_norm"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(), draw.varied(0), draw.positive(self.shape[1:]), draw.normal(self.shape[1:])]

    def eager(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, keep: Tensor | None = None
    ) -> list[Tensor]:
        return [F.layer_norm(self.dropout(x, keep) + residual, weight.shape, weight, bias, EPS)]

    def define(
        self, script: Script, x: Handle, residual: Handle, weight: Handle, bias: Handle
    ) -> list[Handle]:
        total = script.ops.add(script.dropout(script.widen(x)), script.widen(residual))
        return [script.narrow(_layer_norm(script, total, weight, bias))]

    def make_telltale(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> None:
        x.fill_(1)
        residual.zero_()
        weight.fill_(1)
        bias.zero_()

    def read_mask(self, output: Tensor) -> tuple[Tensor, Tensor]:
        # A dropped element comes out near -3, and a kept one at or above 0.
        return output > -0.1, torch.ones_like(output, dtype=torch.bool)


class LayerNormBackward(Workload):
    operation = "layer_norm_bwd"
    max_launches = 2

    def draw(self, draw: Draw) -> list[Tensor]:
        x, weight = draw.varied(0), draw.positive(self.shape[1:])
        _, mean, rstd = aten.native_layer_norm(x, weight.shape, weight, None, EPS)
        # A gradient that is correlated with x gives every term of the formula some weight.
        return [draw.varied(0).add_(x, alpha=0.5), x, mean, rstd, weight]

    def eager(self, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor) -> list[Tensor]:
        # ATen takes only the shape and dtype of the bias, so the weight stands in for it.
        wanted = [True, True, True]
        return list(
            aten.native_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, weight, wanted)
        )

    def define(self, script: Script, *inputs: Handle) -> list[Handle]:
        ops = script.ops
        grad, x, mean, rstd, weight = map(script.widen, inputs)
        normed = ops.mul(ops.sub(x, mean), rstd)
        grad_x = script.standardize_backward(ops.mul(grad, weight), normed, rstd, [1])
        return [script.narrow(g) for g in (grad_x, ops.sum(ops.mul(grad, normed), [0]), ops.sum(grad, [0]))]


class RmsNorm(Workload):
    operation = "rms_norm"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.varied(0), draw.positive(self.shape[1:])]

    def eager(self, x: Tensor, weight: Tensor) -> list[Tensor]:
        return [F.rms_norm(x, weight.shape, weight, EPS)]

    def define(self, script: Script, x: Handle, weight: Handle) -> list[Handle]:
        return [script.narrow(_rms_norm(script, script.widen(x), weight))]


class AddRmsNorm(Workload):
    """Returns the norm of the sum, and the sum."""

    operation = "add_rms_norm"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(), draw.varied(0), draw.positive(self.shape[1:])]

    def eager(self, x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
        total = x + residual
        return [F.rms_norm(total, weight.shape, weight, EPS), total]

    def define(self, script: Script, x: Handle, residual: Handle, weight: Handle) -> list[Handle]:
        total = script.ops.add(script.widen(x), script.widen(residual))
        return [script.narrow(_rms_norm(script, total, weight)), script.narrow(total)]


class RmsNormBackward(Workload):
    operation = "rms_norm_bwd"

    def draw(self, draw: Draw) -> list[Tensor]:
        x = draw.varied(0)
        rstd = (x.float().square().mean(1, keepdim=True) + EPS).rsqrt()
        return [draw.varied(0).add_(x, alpha=0.5), x, rstd, draw.positive(self.shape[1:])]

    def eager(self, grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> list[Tensor]:
        op = aten._fused_rms_norm_backward.default
        # ATen has this kernel for GPUs only.
        backward = op if x.is_cuda else torch._decomp.decomposition_table[op]
        return list(backward(grad, x, weight.shape, rstd, weight, [True, True]))

    def define(self, script: Script, *inputs: Handle) -> list[Handle]:
        ops = script.ops
        grad, x, rstd, weight = map(script.widen, inputs)
        normed, scaled = ops.mul(x, rstd), ops.mul(grad, weight)
        grad_x = ops.mul(ops.sub(scaled, ops.mul(normed, script.mean(ops.mul(scaled, normed), [1]))), rstd)
        return [script.narrow(grad_x), script.narrow(ops.sum(ops.mul(grad, normed), [0]))]
