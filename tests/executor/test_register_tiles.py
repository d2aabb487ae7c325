"""Depthwise convolutions and sums over all pairs run in unrolled tiles, and give ATen's values."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusionfe import DataType
from fusionfe.executor.runtime import target_named
from fusionfe.executor.schedule import search
from fusionfe.executor.schedule.heuristics import tiled
from fusionfe.options import CompilerOptions
from tests.dsl.test_products import check, device, whole  # noqa: F401 (a fixture)
from tests.executor.test_schedules import recorded

aten = torch.ops.aten
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def called(fd, op, args, like):
    return fd.ops.aten(op, args, {}, [None if y is None else (y.dtype, y.shape, y.stride()) for y in like])


def operands(shape, window, dtype, is_last):
    x = whole(*shape, dtype=dtype, most=2)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x
    return x, whole(shape[1], 1, *window, dtype=dtype, most=2)


def laid_out(y, is_last):
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else y.contiguous()


CASES = [
    # shape, window, stride, padding, dilation, dtype, channels-last
    ((2, 8, 14, 14), (7, 7), [1, 1], [3, 3], [1, 1], BF16, True),
    ((2, 8, 11, 13), (3, 3), [1, 1], [1, 1], [1, 1], F16, True),
    ((3, 8, 12, 8), (3, 3), [2, 2], [1, 1], [1, 1], BF16, True),
    ((2, 6, 9, 11), (3, 2), [2, 3], [0, 2], [1, 1], F32, True),
    ((2, 5, 10, 9), (3, 3), [1, 1], [2, 2], [2, 2], BF16, True),
    ((2, 3, 8, 16), (3, 3), [1, 1], [1, 1], [1, 1], BF16, False),
    ((1, 3, 17, 13), (5, 3), [2, 1], [2, 0], [1, 2], F32, False),
    ((2, 4, 64), (4,), [1], [3], [1], BF16, False),
    ((2, 8, 37), (4,), [2], [1], [1], F16, True),
]


@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "dilation", "dtype", "is_last"), CASES, ids=str
)
def test_depthwise(device, shape, window, stride, padding, dilation, dtype, is_last):  # noqa: F811
    x, weight = operands(shape, window, dtype, is_last)
    settings = stride, padding, dilation, False, [0] * len(window), shape[1]
    grad = laid_out(whole(*aten.convolution(x, weight, None, *settings).shape, dtype=dtype, most=1), is_last)

    def define(fd, x_, weight_, bias, grad_):
        fd.add_output(called(fd, aten.convolution.default, [x_, weight_, bias, *settings], [grad])[0])
        args = [grad_, x_, weight_, [shape[1]], *settings, [True] * 3]
        for y in called(
            fd, aten.convolution_backward.default, args, [x, weight, weight[:, 0].flatten(1)[:, 0].clone()]
        ):
            fd.add_output(y)

    report = check(define, [x, weight, whole(shape[1], dtype=dtype), grad], device, kernels=None)
    assert sum("unrolled tile" in kernel.plan for kernel in report.kernels) == 3


@pytest.mark.parametrize("is_last", [False, True])
def test_an_activation_and_statistics_join_a_convolution(device, is_last):  # noqa: F811
    x, weight = operands((4, 8, 8, 8), (3, 3), BF16, is_last)

    def define(fd, x_, weight_):
        settings = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 8
        y = fd.ops.relu(called(fd, aten.convolution.default, [x_, weight_, *settings], [x])[0])
        for result in (fd.ops.cast(y, DataType.BFloat16), *fd.ops.var_mean(y, [0, 2, 3])):
            fd.add_output(result)

    check(define, [x, weight], device, kernels=1 + is_last, tolerance=1e-5)


def test_a_causal_convolution_moves_vectors(device):  # noqa: F811
    x, weight = operands((2, 4, 64), (4,), BF16, False)

    def define(fd, x_, weight_):
        settings = None, [1], [3], [1], False, [0], 4
        (y,) = called(fd, aten.convolution.default, [x_, weight_, *settings], [F.pad(x, (0, 3))])
        fd.add_output(fd.ops.cast(fd.ops.relu(fd.ops.slice(y, [0, 0, 0], [2, 4, 64])), DataType.BFloat16))

    (kernel,) = check(define, [x, weight], device).kernels
    assert "load_vector<8>" in kernel.source and "store_vector" in kernel.source


def test_a_gradient_in_another_layout_than_the_input(device):  # noqa: F811
    x, weight = operands((2, 8, 21, 9), (3, 3), BF16, True)

    def define(fd, x_, weight_, grad):
        args = [grad, x_, weight_, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 8, [True, True, False]]
        for y in called(fd, aten.convolution_backward.default, args, [x, weight, None])[:2]:
            fd.add_output(y)

    for grad in (whole(*x.shape, most=1), whole(1).expand(x.shape)):
        report = check(define, [x, weight, grad], device, kernels=None)
        assert sum("unrolled tile" in kernel.plan for kernel in report.kernels) == 2


@pytest.mark.parametrize("size", [3, 5, 7])
def test_no_schedule_for_a_window_leaves_the_gpu_idle(size):
    """A later one is taken if the first spills, so each of them must be fit for use."""
    x, weight = (y.to("meta") for y in operands((1, 96, 1, 1), (size, size), BF16, True))
    x = laid_out(x.expand(64, 96, 56, 56), True)

    def define(fd, x_, weight_):
        settings = None, [1, 1], [size // 2] * 2, [1, 1], False, [0, 0], 96
        (y,) = called(fd, aten.convolution.default, [x_, weight_, *settings], [x])
        for result in (y, fd.ops.sum(y * x_, [0, 2, 3])):
            fd.add_output(result)

    nests, options = [], CompilerOptions().resolved(target_named("h100"))
    with mock.patch.object(search, "tiled", lambda nest, options: nests.append(nest) or tiled(nest, options)):
        recorded(define, [x, weight]).explain([x, weight], target="h100")
    (window,) = (nest for nest in nests if nest.taps)
    assert all(geometry.blocks >= 132 for geometry in search.geometries(window, options))


def differences(fd, a, b):
    return fd.ops.broadcast(a, [False, True, False]) - fd.ops.broadcast(b, [True, False, False])


def forces(fd, a, b):
    d = differences(fd, a, b)
    fd.add_output(fd.ops.sum(d * fd.ops.sum(d * d, [2], keepdim=True), [1]))


def nearest(fd, a, b):
    d = differences(fd, a, b)
    fd.add_output(fd.ops.argmin(fd.ops.sum(d * d, [2]), [1]))


def farthest_coordinate(fd, a, b):
    fd.add_output(fd.ops.max(fd.ops.abs(differences(fd, a, b)), [2]))


@pytest.mark.parametrize(
    ("define", "rows", "columns", "width"),
    [(forces, 203, 150, 3), (nearest, 20_001, 20, 8), (farthest_coordinate, 67, 45, 40)],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_all_pairs(device, define, rows, columns, width):  # noqa: F811
    inputs = [whole(count, width, dtype=F32) for count in (rows, columns)]
    (kernel,) = check(define, inputs, device, options=CompilerOptions(launch_bytes=1 << 19)).kernels
    assert "unrolled tile" in kernel.plan


@pytest.mark.parametrize(("length", "dtype"), [(7, F32), (3, BF16), (10, F32)], ids=str)
def test_short_scans(device, length, dtype):  # noqa: F811
    def define(fd, x):
        fd.add_output(fd.ops.cumsum(x, 1))
        fd.add_output(fd.ops.cummax(x, 1))
        fd.add_output(fd.ops.flip(fd.ops.cumsum(fd.ops.flip(x + 1, [1]), 1), [1]))

    report = check(define, [whole(203, length, dtype=dtype)], device, kernels=None)
    assert all("unrolled tile" in kernel.plan for kernel in report.kernels)


def test_distances_are_never_stored():
    inputs = [torch.empty(count, 16, device="meta") for count in (1 << 20, 256)]
    assert len(recorded(nearest, inputs).explain(inputs, target="h100").kernels) == 1
