"""The checker passes eager, and catches each kind of wrong result."""

import dataclasses

import pytest
import torch

from benchmarks.checking import Checker, WrongResult
from benchmarks.workloads import channel_norms, row_norms, select, softmax

LAYER_NORM = row_norms.LayerNorm((512, 1024))
BATCH_NORM = channel_norms.BatchNormRelu((4, 6, 5, 7), channels_last=True)
DROPOUTS = [row_norms.DropoutAddLayerNorm((128, 512)), softmax.CausalSoftmaxDropout((4, 4, 96, 96))]


def check(workload, implementation):
    inputs = workload.inputs("cpu")
    Checker(workload, inputs).check(lambda: implementation(*inputs))


@pytest.mark.parametrize("workload", [LAYER_NORM, BATCH_NORM, *DROPOUTS], ids=lambda w: w.name)
def test_eager_passes(workload):
    check(workload, workload.eager)


def with_element(y, value):
    y[3, 5] += value
    return [y]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: [y * 1.02], "relative error"),
        (lambda y: with_element(y, float("nan")), "relative error of nan"),
        (lambda y: with_element(y, 0.5), r"1 wrong elements, the first at \[3, 5\]"),
        (lambda y: [y.float()], "torch.float32"),
        (lambda y: [y[None]], r"\[1, 512, 1024\]"),
        (lambda y: [y.t().contiguous().t()], "strides"),
        (lambda y: [y, y], "2 outputs, expected 1"),
    ],
)
def test_wrong_output(spoil, message):
    with pytest.raises(WrongResult, match=message):
        check(LAYER_NORM, lambda *inputs: spoil(*LAYER_NORM.eager(*inputs)))


@pytest.mark.parametrize(
    ("name", "shape", "spoil", "message"),
    [
        ("sort rows", (64, 64), lambda values, order: [values, order.roll(1, 0)], "output 1 has .* wrong"),
        ("top-p", (4, 5000), lambda p: [p * (p > 1e-3)], "relative error"),
        ("mxfp8", (4, 64), lambda q, scale: [(q.float() * 0.8).to(q.dtype), scale], "relative error"),
        ("mxfp8", (4, 64), lambda q, scale: [q, scale + 1], "output 1 has 8 wrong"),
    ],
)
def test_wrong_ranks_thresholds_and_float8(name, shape, spoil, message):
    workload = dataclasses.replace(select([name], "third")[0], shape=shape)
    with pytest.raises(WrongResult, match=message):
        check(workload, lambda *inputs: spoil(*workload.eager(*inputs)))


def test_result_left_over_from_an_earlier_call():
    earlier = LAYER_NORM.eager(*LAYER_NORM.inputs("cpu"))
    with pytest.raises(WrongResult, match="nan"):
        check(LAYER_NORM, lambda *inputs: earlier)


def test_changed_input():
    with pytest.raises(WrongResult, match="input 2 was changed"):
        check(LAYER_NORM, lambda *inputs: (LAYER_NORM.eager(*inputs), inputs[2].zero_())[0])


def test_running_statistics_advanced_twice():
    with pytest.raises(WrongResult, match="updated input 3"):
        check(BATCH_NORM, lambda *inputs: BATCH_NORM.eager(*inputs) and BATCH_NORM.eager(*inputs))


@pytest.mark.parametrize("workload", DROPOUTS, ids=lambda w: w.name)
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (lambda shape: torch.rand(shape) < 0.88, "are dropped, expected 10"),
        (lambda shape: torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.9, "two calls"),
        (lambda shape: (torch.rand(shape) < 0.9)[..., torch.arange(shape[-1]) // 2], "neighbour"),
        (lambda shape: (torch.rand(shape) < 0.9) * 0.9, "relative error"),
    ],
    ids=["rate", "never_advances", "shared_draws", "no_rescaling"],
)
def test_wrong_dropout(workload, mask, message):
    with pytest.raises(WrongResult, match=message):
        check(workload, lambda *inputs: workload.eager(*inputs, keep=mask(workload.shape).bfloat16()))
