"""Products with a few rows are generated, with whatever makes their operands and uses their results."""

import re
from dataclasses import replace

import pytest
import torch

from fusionfe import DataType
from fusionfe.executor.codegen.cuda import _RENDERERS
from fusionfe.executor.codegen.kernel_ir import Barrier
from fusionfe.executor.dispatch import Executor, runtime_for
from fusionfe.options import CompilerOptions
from tests.executor.test_schedules import recorded

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
SMALL_IS_LARGE = CompilerOptions(launch_bytes=1024)


@pytest.fixture
def device(backend, device):
    if backend == "reference":
        pytest.skip("it is the oracle")
    return device


def whole(*shape, dtype=BF16, most=3):
    """Their products and sums are exact in any order."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def on(device, x):
    """A copy with the same strides, even if some are 0."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.as_strided([span], [1]).to(device, copy=True).as_strided(x.shape, x.stride())


def check(define, inputs, device, kernels=1, options=SMALL_IS_LARGE, tolerance=0):
    fd = recorded(define, inputs)
    report = fd.explain(inputs, options=options)
    assert not report.library_calls and kernels in (None, len(report.kernels)), str(report)
    copies = [on(device, x) for x in inputs]
    got, want = Executor(fd.program, options).run(copies), fd.execute(inputs, backend="reference")
    for a, b in zip([*got, *copies], [*want, *inputs], strict=True):
        torch.testing.assert_close(a.cpu(), b, rtol=tolerance, atol=tolerance, equal_nan=True)
    return report


def linear(fd, *operands):
    fd.add_output(fd.ops.linear(*operands))


def twice(fd, x, weight):
    linear(fd, fd.ops.linear(x, weight), weight)


def matmul(fd, a, b):
    fd.add_output(fd.ops.matmul(a, b))


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [((1,), 256, 32, BF16), ((), 40, 17, F16), ((2, 3), 1048, 50, BF16), ((13,), 128, 48, F16)],
    ids=str,
)
def test_linear(device, rows, depth, columns, dtype):
    inputs = [whole(*shape, dtype=dtype) for shape in ((*rows, depth), (columns, depth), (columns,))]
    assert "tensor cores" in check(linear, inputs, device).kernels[0].plan


@pytest.mark.parametrize(
    ("a", "b"), [((5, 72), (72, 64)), ((16, 64), (64, 38)), ((3, 64), (64, 37))], ids=str
)
def test_weights_that_lie_across_the_contraction(device, a, b):
    check(matmul, [whole(*a), whole(*b)], device)


@pytest.mark.parametrize("b", [(64, 3), (64,)], ids=str)
def test_the_small_operand_on_the_right(device, b):
    check(matmul, [whole(40, 64), whole(*b)], device)


@pytest.mark.parametrize(("rows", "depth", "dtype"), [(1, 100, F32), (4, 64, F32), (1, 101, BF16)], ids=str)
def test_without_tensor_cores(device, rows, depth, dtype):
    report = check(linear, [whole(rows, depth, dtype=dtype), whole(40, depth, dtype=dtype)], device)
    assert "tensor cores" not in report.kernels[0].plan


def test_an_infinite_weight_at_a_ragged_end_reaches_only_its_own_column(device):
    x, weight = whole(2, 40).abs() + 1, whole(20, 40)
    weight[19, 39] = torch.inf
    check(linear, [x, weight], device)


def bytes_by_row(fd, x, weight, scale):
    fd.add_output(fd.ops.linear(x, fd.ops.cast(weight, x.dtype())) * scale)


def nibbles_in_groups(fd, x, packed, scale):
    ops, (count, half) = fd.ops, packed.shape()
    parts = [ops.bitwise_and(packed, 15), ops.bitwise_right_shift(packed, 4)]
    both = ops.cat([ops.reshape(part, [count, half, 1]) for part in parts], 2)
    groups = ops.reshape(ops.cast(both, x.dtype()) - 8.0, [count, -1, 32])
    weight = groups * ops.reshape(scale, [count, -1, 1])
    fd.add_output(ops.linear(x, ops.cast(ops.reshape(weight, [count, -1]), x.dtype())))


def table(fd, x, codes, values):
    flat = fd.ops.cast(fd.ops.reshape(codes, [-1]), DataType.Int)
    fd.add_output(fd.ops.linear(x, fd.ops.reshape(fd.ops.index_select(values, flat, 0), codes.shape())))


def codes(count, *shape):
    return torch.randint(count, shape, dtype=torch.uint8)


FORMATS = {
    "int8": (bytes_by_row, lambda: [whole(24, 128, dtype=torch.int8, most=127), whole(24)]),
    "fp8": (bytes_by_row, lambda: [whole(24, 128, dtype=torch.float8_e4m3fn), whole(24)]),
    "int4": (nibbles_in_groups, lambda: [codes(256, 24, 64), whole(24, 4)]),
    "table": (table, lambda: [codes(16, 24, 128), whole(16)]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_packed_weights_are_never_expanded_in_memory(device, name):
    define, weights = FORMATS[name]
    report = check(define, [whole(3, 128), *weights()], device)
    assert re.search(r"load_vector<16>|load_vector<4>\(\(const int", report.kernels[0].source)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("byte", "mask", "offset"), [(torch.int8, -1, 0), (torch.uint8, 255, 128), (torch.uint8, 63, 32)], ids=str
)
def test_each_byte_is_unpacked_to_the_bits_that_float32_gives(device, dtype, byte, mask, offset):
    def define(fd, x, packed, scale):
        values = fd.ops.cast(fd.ops.bitwise_and(packed, mask), x.dtype())
        weight = (values - float(offset) if offset else values) * scale
        linear(fd, x, fd.ops.cast(weight, x.dtype()))

    packed = torch.arange(512).view(32, 16).to(byte)
    report = check(define, [torch.eye(16, dtype=dtype), packed, torch.randn(32, 1).to(dtype)], device)
    assert "mul_words" in report.kernels[0].source


def test_packed_weights_with_more_rows_than_a_block_has(device):
    define, weights = FORMATS["int8"]
    check(define, [whole(27, 128), *weights()], device)


def normalised(fd, x, weight):
    var, mean = fd.ops.var_mean(fd.ops.cast(x, DataType.Float), [1], correction=0, keepdim=True)
    return fd.ops.cast((x - mean) * fd.ops.rsqrt(var + 1e-5) * weight, x.dtype())


def gated(fd, x, weight, gate, up, down):
    h = normalised(fd, x, weight)
    h = fd.ops.cast(fd.ops.silu(fd.ops.linear(h, gate)) * fd.ops.linear(h, up), x.dtype())
    fd.ops.copy_to(x, x + fd.ops.linear(h, down))


def projections(fd, x, weight, *matrices):
    h = normalised(fd, x, weight)
    for matrix in matrices:
        linear(fd, h, matrix)


def noise(*shapes, dtype=BF16):
    return [torch.randn(shape).div(shape[-1] ** 0.5).to(dtype) for shape in shapes]


@pytest.mark.parametrize("rows", [1, 6])
def test_a_gated_layer_with_its_norm_and_residual_is_two_kernels(device, rows):
    inputs = noise((rows, 64), (64,), (96, 64), (96, 64), (64, 96))
    check(gated, inputs, device, kernels=2, tolerance=4e-3)


def test_packed_weights_leave_the_norm_a_kernel_of_its_own(device):
    def define(fd, x, weight, codes):
        linear(fd, normalised(fd, x, weight), fd.ops.cast(codes, x.dtype()))

    check(
        define, [*noise((1, 64), (64,)), whole(40, 64, dtype=torch.int8)], device, kernels=2, tolerance=2e-2
    )


@pytest.mark.parametrize("depth", [2048, 3584, 3328])
def test_long_contractions(device, depth):
    """Their rounds are whole with 16 warps and with 14, and ragged."""
    check(linear, [whole(2, depth, most=1), whole(150, depth, most=1)], device)


def test_only_runs_of_the_weights_are_asked_for_early():
    x, weight = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(1, 4096), (4096, 8192)])

    def lengths(weight):
        source = recorded(twice, [x, weight]).explain([x, weight], "h100").kernels[0].source
        return re.findall(r"prefetch\(.*, (\d+)\);", source)

    assert lengths(weight[:, :4096]) == ["2048"] and not lengths(weight[:, ::2])


def test_products_of_one_input_share_a_launch(device):
    check(projections, noise((2, 64), (64,), (96, 64), (32, 64), (24, 64)), device, tolerance=4e-3)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_batch_invariance(device, dtype):
    x, weight = (y.to(device) for y in noise((4096 if device == "cuda" else 50, 512), (40, 512), dtype=dtype))
    executor = Executor(recorded(linear, [x, weight]).program, replace(SMALL_IS_LARGE, batch_invariant=True))
    (together,) = executor.run([x, weight])
    for rows in (slice(3, 5), slice(9, 16), slice(2, 13), slice(5, 38), slice(1, 6)):
        assert torch.equal(executor.run([x[rows], weight])[0], together[rows])


@pytest.mark.parametrize(("arch", "rows"), [(80, 5), (75, 1)])
def test_older_cards(backend, device, arch, rows):
    target = replace(runtime_for(backend, torch.device(device, 0)).target, arch=arch)
    inputs, options = (
        [whole(rows, 64, most=1), whole(64, 64, most=1)],
        replace(SMALL_IS_LARGE, planned_for=target),
    )
    for kernel in check(twice, inputs, device, kernels=2, options=options).kernels:
        assert "await_earlier" not in kernel.source and ("multiply<" in kernel.source) == (arch >= 80)


def test_the_emulator_catches_a_load_before_the_wait(monkeypatch):
    inputs, barrier = [whole(1, 64, most=1), whole(64, 64, most=1)], _RENDERERS[Barrier]
    monkeypatch.setitem(_RENDERERS, Barrier, lambda r, b: b.kind == "await_earlier" or barrier(r, b))
    with pytest.raises(RuntimeError, match="a load before earlier launches"):
        Executor(recorded(twice, inputs).program, SMALL_IS_LARGE).run(inputs, "emulator")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("is_captured", [False, True])
def test_early_launches_see_weights_that_the_kernel_before_has_written(is_captured):
    x, weight = whole(1, 2048, most=1).cuda(), torch.zeros(2048, 2048, dtype=BF16, device="cuda")
    eye, fd = torch.eye(2048, dtype=BF16, device="cuda"), recorded(twice, [x, weight])

    def steps():
        results = []
        for n in range(1, 9):
            torch.mm(eye, eye * n, out=weight) if n % 2 else torch.mul(eye, n, out=weight)
            results += fd.execute([x, weight])
        return torch.cat(results)

    results = steps()
    if is_captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = steps()
        graph.replay()
    assert torch.equal(results, x * torch.arange(1, 9, device="cuda")[:, None] ** 2)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(17, 4096, 4096), (1, 64, 64), (4, 16384, 128)])
def test_other_products_stay_library_calls(rows, depth, columns):
    inputs = [torch.empty(count, depth, dtype=BF16, device="meta") for count in (rows, columns)]
    assert recorded(linear, inputs).explain(inputs, target="h100").library_calls == ["linear"]
