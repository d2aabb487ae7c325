"""Softmax and cross-entropy over the last axis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Draw, DropoutWorkload, Handle, Script, Workload

aten = torch.ops.aten
_IGNORED = -100
_MEAN = 1  # ATen's number for reduction="mean"


def _softmax(script: Script, x: Handle) -> Handle:
    ops, last = script.ops, [x.ndim - 1]
    exp = ops.exp(ops.sub(x, ops.max(x, last, keepdim=True)))
    return ops.mul(exp, ops.reciprocal(ops.sum(exp, last, keepdim=True)))


def _row_losses(script: Script, logits: Handle, labels: Handle) -> Handle:
    ops, x = script.ops, script.widen(logits)
    top = ops.max(x, [1])
    total = ops.sum(ops.exp(ops.sub(x, script.along(top, [0], 2))), [1])
    picked = ops.squeeze(ops.take_along_axis(logits, script.along(labels, [0], 2), 1), [1])
    return ops.sub(ops.add(ops.log(total), top), script.widen(picked))


def _at_least_float(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _logits_and_labels(draw: Draw, ignore_some: bool) -> list[Tensor]:
    # Widely spread logits give a few large probabilities, so errors in them show beside the label's -1.
    logits, labels = draw.normal(std=3.0), draw.integers(*draw.workload.shape)
    if ignore_some:
        labels[1::8] = _IGNORED
    return [logits, labels]


class Softmax(Workload):
    operation = "softmax"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.varied(0)]

    def eager(self, x: Tensor) -> list[Tensor]:
        return [F.softmax(x, -1)]

    def define(self, script: Script, x: Handle) -> list[Handle]:
        return [script.narrow(_softmax(script, script.widen(x)))]


class SoftmaxBackward(Workload):
    operation = "softmax_bwd"

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.varied(0), draw.varied(0).softmax(-1)]

    def eager(self, grad: Tensor, y: Tensor) -> list[Tensor]:
        return [aten._softmax_backward_data(grad, y, -1, y.dtype)]

    def define(self, script: Script, grad: Handle, y: Handle) -> list[Handle]:
        ops = script.ops
        grad, y = script.widen(grad), script.widen(y)
        return [script.narrow(ops.mul(y, ops.sub(grad, ops.sum(ops.mul(grad, y), [1], keepdim=True))))]


class CausalSoftmaxDropout(DropoutWorkload):
    """Attention scores [batch, heads, queries, keys]: scale, causal mask, softmax and dropout."""

    operation = "causal_softmax_dropout"
    SCALE = 0.125

    def draw(self, draw: Draw) -> list[Tensor]:
        return [draw.normal(std=1 / self.SCALE)]

    def _visible(self, x: Tensor) -> Tensor:
        return torch.arange(x.size(3), device=x.device) <= torch.arange(x.size(2), device=x.device)[:, None]

    def eager(self, x: Tensor, keep: Tensor | None = None) -> list[Tensor]:
        scores = torch.where(self._visible(x), x * self.SCALE, float("-inf"))
        return [self.dropout(F.softmax(scores, -1), keep)]

    def define(self, script: Script, x: Handle) -> list[Handle]:
        ops = script.ops
        query, key = (script.along(ops.iota(x.size(axis)), [axis], 4) for axis in (2, 3))
        scores = ops.where(ops.le(key, query), ops.mul(script.widen(x), self.SCALE), float("-inf"))
        return [script.narrow(script.dropout(_softmax(script, scores)))]

    def make_telltale(self, x: Tensor) -> None:
        x.zero_()

    def read_mask(self, output: Tensor) -> tuple[Tensor, Tensor]:
        return output > 0, self._visible(output).expand(output.shape)


class CrossEntropy(Workload):
    """The loss of each row, in fp32."""

    operation = "cross_entropy"

    def draw(self, draw: Draw) -> list[Tensor]:
        return _logits_and_labels(draw, ignore_some=False)

    def eager(self, logits: Tensor, labels: Tensor) -> list[Tensor]:
        return [F.cross_entropy(_at_least_float(logits), labels, reduction="none")]

    def define(self, script: Script, logits: Handle, labels: Handle) -> list[Handle]:
        return [_row_losses(script, logits, labels)]


class MeanCrossEntropy(Workload):
    """The mean loss of the rows whose label is not `ignore_index`, in fp32."""

    operation = "cross_entropy_mean"

    def draw(self, draw: Draw) -> list[Tensor]:
        return _logits_and_labels(draw, ignore_some=True)

    def eager(self, logits: Tensor, labels: Tensor) -> list[Tensor]:
        return [F.cross_entropy(_at_least_float(logits), labels, ignore_index=_IGNORED)]

    def define(self, script: Script, logits: Handle, labels: Handle) -> list[Handle]:
        ops = script.ops
        counted = ops.ne(labels, _IGNORED)
        labels = ops.where(counted, labels, script.fd.define_scalar(0))
        losses = ops.where(counted, _row_losses(script, logits, labels), 0.0)
        return [ops.div(ops.sum(losses, [0]), ops.sum(script.widen(counted), [0]))]


class MeanCrossEntropyBackward(Workload):
    """The forward pass has saved each row's log-sum-exp and the number of rows that count."""

    operation = "cross_entropy_mean_bwd"

    def draw(self, draw: Draw) -> list[Tensor]:
        logits, labels = _logits_and_labels(draw, ignore_some=True)
        log_total = logits.float().logsumexp(1, keepdim=True)
        return [
            draw.positive((), torch.float32),
            logits,
            labels,
            log_total,
            (labels != _IGNORED).sum().float(),
        ]

    def eager(
        self, grad: Tensor, logits: Tensor, labels: Tensor, log_total: Tensor, count: Tensor
    ) -> list[Tensor]:
        log_probs = logits - log_total
        grad = aten.nll_loss_backward(grad, log_probs, labels, None, _MEAN, _IGNORED, count)
        return [aten._log_softmax_backward_data(grad, log_probs, 1, log_probs.dtype).to(logits.dtype)]

    def define(
        self, script: Script, grad: Handle, logits: Handle, labels: Handle, log_total: Handle, count: Handle
    ) -> list[Handle]:
        ops = script.ops
        labels = script.along(labels, [0], 2)
        probs = ops.exp(ops.sub(script.widen(logits), log_total))
        is_label = ops.eq(script.along(ops.iota(logits.size(1)), [1], 2), labels)
        scale = ops.mul(script.widen(ops.ne(labels, _IGNORED)), ops.div(grad, count))
        return [script.narrow(ops.mul(ops.where(is_label, ops.sub(probs, 1.0), probs), scale))]
