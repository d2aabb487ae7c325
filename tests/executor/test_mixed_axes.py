"""Reductions over different axes, and results in another order, are made in one pass over memory."""

import pytest
import torch

from fusionfe import DataType
from fusionfe.executor.dispatch import Executor
from fusionfe.options import CompilerOptions
from tests.executor.test_schedules import BF16, check, like, rand, recorded


def group_norm_backward(fd, grad, x, weight):
    ops, (n, c, h, w) = fd.ops, x.shape()
    by_channel = [ops.sum(t, [2, 3], dtype=DataType.Float) for t in (grad * x, grad)]

    def by_group(t):
        total = ops.sum(ops.reshape(t * weight, [n, 4, -1]), [2], keepdim=True)
        return ops.reshape(ops.expand(total, [n, 4, c // 4]), [n, c, 1, 1]) / (h * w)

    scaled = grad * ops.broadcast(weight, [True, False, True, True])
    fd.add_output(like(fd, scaled - x * by_group(by_channel[0]) - by_group(by_channel[1]), x))
    for t in by_channel:
        fd.add_output(ops.sum(t, [0]))


def modulated_norm_backward(fd, grad, x, scale):
    weighted = grad * scale
    fd.add_output(like(fd, weighted - x * fd.ops.sum(weighted * x, [2], keepdim=True) / x.size(2), x))
    fd.add_output(fd.ops.sum(grad * x, [1]))


def largest_by_rows_and_columns(fd, x):
    for dim in (0, 1):
        fd.add_output(fd.ops.max(x, [dim]))


def norm_to_channels_first(fd, x):
    normed = like(fd, x * fd.ops.rsqrt(fd.ops.sum(x * x, [2], keepdim=True)), x)
    fd.add_output(fd.ops.stride_order(fd.ops.permute(normed, [0, 2, 1]), [2, 1, 0]))


def stored_both_ways(fd, x):
    y = like(fd, x * 3.0, x)
    fd.add_output(y)
    fd.add_output(fd.ops.stride_order(y, [0, 1]))
    fd.add_output(fd.ops.max(abs(x), [0, 1]))


def channel_totals(fd, x):
    fd.add_output(like(fd, x - fd.ops.sum(x, [0, 2, 3], keepdim=True) / 4096, x))


def relu_of_cat(fd, *pieces):
    fd.add_output(
        like(fd, fd.ops.relu(fd.ops.cat([x * float(n + 1) for n, x in enumerate(pieces)], 1)), pieces[0])
    )


def images(*shape, layout=torch.contiguous_format):
    return [*(rand(*shape).to(memory_format=layout) for _ in range(2)), torch.rand(shape[1])]


# Words of the first kernel's description, a definition, and its inputs for a scale.
CASES = {
    "group norm": ("Rows", group_norm_backward, lambda n: images(3 * n, 16, 8 * n, 16)),
    "channels last": (
        "Column",
        group_norm_backward,
        lambda n: images(3 * n, 64, 6 * n, 10, layout=torch.channels_last),
    ),
    "a scale for each sample": (
        "Rows and columns",
        modulated_norm_backward,
        lambda n: [rand(3, 50 * n * n, 264), rand(3, 50 * n * n, 264), rand(3, 1, 264)],
    ),
    "maxima": ("Rows and columns", largest_by_rows_and_columns, lambda n: [rand(70 * n * n, 520)]),
    "transposed rows": ("transposed", norm_to_channels_first, lambda n: [rand(3 * n, 200 * n, 48)]),
    "both ways": ("transpose", stored_both_ways, lambda n: [rand(136 * n, 200 * n)]),
    "odd images": ("vectors of 8, peeled", channel_totals, lambda n: [rand(6 * n, 3 * n, 35, 35)]),
    "pieces": ("5 unrelated", relu_of_cat, lambda n: [rand(2 * n, c, 64 * n) for c in (8, 16, 8, 9, 24)]),
}
SMALL_LAUNCHES = CompilerOptions(launch_bytes=1024)


@pytest.mark.parametrize("case", CASES)
def test_one_pass(case):
    words, define, make = CASES[case]
    inputs = [x.to("meta") for x in make(8)]
    report = recorded(define, inputs).explain(inputs, "h100", options=SMALL_LAUNCHES)
    assert words in report.kernels[0].plan
    assert report.nbytes < 1.05 * report.floor_bytes


@pytest.mark.parametrize("case", CASES)
def test_values(backend, device, case):
    if backend == "reference":
        pytest.skip("it is the oracle")
    _, define, make = CASES[case]
    for scale in (1, 4) if device == "cuda" else (1,):
        inputs = [(x * 4).round().div(4).to(x.dtype) for x in make(scale)]  # Their sums do not round.
        fd = recorded(define, inputs)
        check(Executor(fd.program, SMALL_LAUNCHES), fd, inputs, device)


def test_a_sealed_result_is_stored_once(device, fused):
    def define(fd, a, b):
        t = fd.ops.cast(fd.ops.permute(a + b, [1, 0]), DataType.BFloat16)
        fd.add_output(fd.ops.segment_set(fd.ops.where(t > 0, t, 0.0)))

    a, b = rand(64, 72).to(device), rand(64, 72).to(device)
    report = recorded(define, [a, b]).explain([a, b], "h100")
    assert (len(report.kernels), report.nbytes) == (1, 3 * a.nbytes)
    (got,) = fused(define)(a, b)
    assert got.dtype == BF16 and torch.equal(got, (a + b).t().relu())
