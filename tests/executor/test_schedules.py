"""Every kind of schedule, forced on small ragged tensors and compared with the reference evaluator."""

from dataclasses import replace

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import compile_cubin, cuda_runtime, target_named
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.options import CompilerOptions
from tests.executor.forcing import columns, elementwise, forcing, rows

BF16, F32 = torch.bfloat16, torch.float32


def like(fd, value, x):
    return fd.ops.cast(value, x.dtype())


def softmax(fd, x):
    wide = fd.ops.cast(x, DataType.Float)
    terms = fd.ops.exp(wide - fd.ops.max(wide, [1], keepdim=True))
    fd.add_output(like(fd, terms / fd.ops.sum(terms, [1], keepdim=True), x))


def layer_norm(fd, x, weight):
    var, mean = fd.ops.var_mean(fd.ops.cast(x, DataType.Float), [1], correction=0, keepdim=True)
    fd.add_output(like(fd, (x - mean) * fd.ops.rsqrt(var + 1e-5) * weight, x))
    fd.add_output(mean)


def two_pass_norm_in_place(fd, x):
    centred = x - fd.ops.sum(x, [1], keepdim=True) / x.size(1)
    fd.ops.copy_to(x, centred * fd.ops.rsqrt(fd.ops.sum(centred * centred, [1], keepdim=True)))


def two_norms(fd, x, residual):
    x = x + residual
    for _ in range(2):
        x = (x - fd.ops.sum(x, [1], keepdim=True) / x.size(1)) * 2.0
    fd.add_output(x)


def dropout_norm(fd, x, residual):
    noise = fd.ops.uniform(0.0, 1.0, x.shape(), rng_seed=5, rng_offset=2)
    total = fd.ops.where(noise < 0.9, x, 0.0) + residual
    fd.add_output(like(fd, total * fd.ops.rsqrt(fd.ops.sum(total * total, [1], keepdim=True)), x))


def masked_centring(fd, grad, out):
    masked = fd.ops.where(out > 0.0, fd.ops.cast(grad, DataType.Float), 0.0)
    fd.add_output(like(fd, masked - fd.ops.sum(masked, [1], keepdim=True) / grad.size(1), grad))


def picked_log_softmax(fd, x, target):
    wide = fd.ops.cast(x, DataType.Float)
    shifted = wide - fd.ops.max(wide, [1], keepdim=True)
    logs = shifted - fd.ops.log(fd.ops.sum(fd.ops.exp(shifted), [1], keepdim=True))
    fd.add_output(fd.ops.take_along_axis(logs, target, 1))


def sum_and_argmax(dim):
    def define(fd, x):
        fd.add_output(fd.ops.sum(x, [dim], dtype=DataType.Float))
        fd.add_output(fd.ops.argmax(x, [dim]))

    return define


def rotate_and_normalise(fd, x):
    rows, width = x.shape()
    low, high = fd.ops.slice(x, [0, 0], [rows, 40]), fd.ops.slice(x, [0, 40], [rows, width])
    turned = fd.ops.pad(fd.ops.cat([high * 2.0, -low], 1), [3, 5], 0.5)
    fd.add_output(like(fd, turned / fd.ops.max(abs(turned), [1], keepdim=True), x))


def batch_norm(fd, x, weight, mean, var):
    fd.add_output(like(fd, fd.ops.relu(fd.ops.batch_norm(x, weight, None, mean, var, 0.1, 1e-5, True)[0]), x))


def group_norm(fd, x, weight):
    n, _, h, w = x.shape()
    groups = fd.ops.reshape(fd.ops.cast(x, DataType.Float), [n, 4, -1, h, w])
    var, mean = fd.ops.var_mean(groups, [2, 3, 4], correction=0, keepdim=True)
    normed = fd.ops.reshape((groups - mean) * fd.ops.rsqrt(var + 1e-5), x.shape())
    fd.add_output(like(fd, normed * fd.ops.broadcast(weight, [True, False, True, True]), x))
    fd.add_output(var)


def norm_backward(fd, grad, x, scale, weight):
    normed, weighted = x * scale, grad * weight
    along = fd.ops.sum(weighted * normed, [1], keepdim=True) / x.size(1)
    fd.add_output(like(fd, (weighted - normed * along) * scale, x))
    fd.add_output(fd.ops.sum(grad * normed, [0]))
    fd.add_output(like(fd, fd.ops.sum(grad, [0], dtype=DataType.Float), x))


def padded_rows(fd, x, scale, order):
    picked = fd.ops.index_select(scale, order, 0)
    fd.add_output(like(fd, fd.ops.pad(x * picked, [0, 13], 0.5), x))


def scale_and_shift(fd, x, scale, shift):
    fd.add_output(like(fd, x * scale + shift, x))


def add_transposed(fd, x, y):
    fd.add_output(fd.ops.stride_order(like(fd, x + fd.ops.permute(y, [0, 2, 1]), x), [2, 1, 0]))


def rand(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def norm_inputs(*shape, channels_last=False):
    x = rand(*shape).to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    return [x, *(torch.rand(shape[1]) for _ in range(3))]


def backward_inputs(rows, width):
    return [rand(rows, width), rand(rows, width), torch.rand(rows, 1), rand(width)]


CLUSTER = {"split": 3, "cluster": True}
ALL_HOMES = {"registers": 1, "shared": 3, "batch": 2}

# The words that the schedule's description must have, a definition, its inputs, and the schedule.
CASES = {
    "part of a warp": ("4 threads", softmax, lambda: [rand(37, 72)], rows(8, 4, 16, registers=4)),
    "three warps": (
        "in registers",
        layer_norm,
        lambda: [rand(5, 1000), rand(1000)],
        rows(8, 96, 2, registers=2, early=True),
    ),
    "shared": ("in shared", softmax, lambda: [rand(3, 4040)], rows(8, 64, shared=9, batch=3)),
    "all homes": ("read again", layer_norm, lambda: [rand(3, 2600), rand(2600)], rows(8, 32, **ALL_HOMES)),
    "cluster": ("a cluster", softmax, lambda: [rand(3, 5000)], rows(8, 64, shared=4, **CLUSTER)),
    "cluster of single threads": (
        "a cluster",
        softmax,
        lambda: [rand(3, 72)],
        rows(8, 1, registers=3, **CLUSTER),
    ),
    "grid barrier": (
        "the grid",
        two_pass_norm_in_place,
        lambda: [rand(2, 3004, dtype=F32)],
        rows(4, 32, split=2, **ALL_HOMES),
    ),
    "peeled": ("peeled", layer_norm, lambda: [rand(9, 1027), rand(1027)], rows(8, 64, registers=2)),
    "peeled cluster": ("peeled", softmax, lambda: [rand(9, 3001)], rows(8, 32, shared=8, **CLUSTER)),
    "peeled in place": (
        "peeled",
        two_pass_norm_in_place,
        lambda: [rand(5, 1101, dtype=F32)],
        rows(4, 32, **ALL_HOMES),
    ),
    "odd address": (
        "peeled",
        softmax,
        lambda: [rand(5 * 512 + 3)[3:].view(5, 512)],
        rows(8, 32, registers=2),
    ),
    "held result of a norm": (
        "read again",
        two_norms,
        lambda: [rand(3, 1544, dtype=F32), rand(3, 1544, dtype=F32)],
        rows(4, 32, **ALL_HOMES),
    ),
    "held draw": (
        "in shared",
        dropout_norm,
        lambda: [rand(3, 1544), rand(3, 1544)],
        rows(8, 32, **ALL_HOMES),
    ),
    "peeled draw": (
        "peeled",
        dropout_norm,
        lambda: [rand(9, 515), rand(9, 515)],
        rows(8, 32, registers=2),
    ),
    "held masked": (
        "read again",
        masked_centring,
        lambda: [rand(3, 1544), rand(3, 1544)],
        rows(8, 32, **ALL_HOMES),
    ),
    "held cat": (
        "in registers",
        rotate_and_normalise,
        lambda: [rand(7, 200)],
        rows(8, 32, 2, registers=1),
    ),
    "pipelined cluster": (
        "a cluster",
        softmax,
        lambda: [rand(11, 2000)],
        rows(8, 32, shared=3, depth=2, **CLUSTER),
    ),
    "streamed gather": (
        "peeled",
        picked_log_softmax,
        lambda: [rand(9, 2049), torch.randint(2049, (9, 1))],
        rows(8, 64, batch=3),
    ),
    "split row": ("the grid", sum_and_argmax(1), lambda: [rand(3, 9001)], rows(8, 64, split=5, batch=2)),
    "split columns": ("the grid", sum_and_argmax(0), lambda: [rand(301, 88)], columns(8, 8, 4, split=3)),
    "thread a column": ("1 thread", sum_and_argmax(1), lambda: [rand(7, 5, 52)], columns(4, 1, 64)),
    "stripes in registers": (
        "in registers",
        softmax,
        lambda: [rand(3, 45, 24)],
        columns(8, 16, 2, registers=3),
    ),
    "stripes on the grid": (
        "the grid",
        batch_norm,
        lambda: norm_inputs(5, 24, 9, 7, channels_last=True),
        columns(8, 16, 2, split=2, **ALL_HOMES),
    ),
    "stripes in a cluster": (
        "a cluster",
        batch_norm,
        lambda: norm_inputs(5, 40, 5, 7, channels_last=True),
        columns(8, 12, 5, shared=5, **CLUSTER),
    ),
    "looping stripes": (
        "the grid",
        batch_norm,
        lambda: norm_inputs(5, 72, 9, 7, channels_last=True),
        columns(8, 16, 2, split=2, strided=True, **ALL_HOMES),
    ),
    "looping rows": (
        "the grid",
        softmax,
        lambda: [rand(7, 3003)],
        rows(8, 32, split=2, strided=True, shared=6),
    ),
    "two reduced runs": ("Rows", batch_norm, lambda: norm_inputs(9, 3, 6, 6), rows(4, 32, shared=3)),
    "folded images": (
        "Column",
        batch_norm,
        lambda: norm_inputs(11, 16, 3, 3),
        columns(8, 3, 9, shared=2, **CLUSTER),
    ),
    "folded groups": (
        "Column",
        group_norm,
        lambda: norm_inputs(3, 64, 5, 7, channels_last=True)[:2],
        columns(8, 8, 4, shared=5),
    ),
    "groups across vectors": (
        "Column",
        group_norm,
        lambda: norm_inputs(3, 40, 5, 7, channels_last=True)[:2],
        columns(8, 6, 5, split=2, cluster=True, registers=3),
    ),
    "both ways": (
        "Rows and columns",
        norm_backward,
        lambda: backward_inputs(37, 488),
        rows(8, 32, shared=2, depth=3, early=True),
    ),
    "both ways, narrow": (
        "Rows and columns",
        norm_backward,
        lambda: backward_inputs(301, 24),
        rows(8, 4, 16, shared=1, depth=2, early=True),
    ),
    "both ways, odd": (
        "Rows and columns",
        norm_backward,
        lambda: backward_inputs(21, 101),
        rows(1, 64, 2, registers=2, strided=True),
    ),
    "both ways, peeled": (
        "peeled",
        norm_backward,
        lambda: backward_inputs(29, 501),
        rows(8, 32, shared=2, depth=2, early=True),
    ),
    "both ways, peeled cluster": (
        "peeled",
        norm_backward,
        lambda: backward_inputs(19, 1403),
        rows(8, 32, registers=2, strided=True, **CLUSTER),
    ),
    "both ways, cluster": (
        "a cluster",
        norm_backward,
        lambda: backward_inputs(9, 1400),
        rows(8, 32, shared=2, depth=2, **CLUSTER),
    ),
    "flat": (
        "peeled",
        scale_and_shift,
        lambda: [rand(7, 333), rand(333), rand(7, 1)],
        elementwise(slice(2), 8, 64),
    ),
    "ragged rows": (
        "peeled",
        scale_and_shift,
        lambda: [rand(7, 2051), rand(2051), rand(7, 1)],
        elementwise(slice(1, 2), 8, 64),
    ),
    "masks within vectors": (
        "vectors of 8",
        padded_rows,
        lambda: [rand(7 * 48 - 13).as_strided((7, 35), (48, 1)), rand(7, 1), torch.randperm(7)],
        elementwise(slice(2), 8, 32),
    ),
    "hoisted": (
        "Column stripes",
        scale_and_shift,
        lambda: [rand(75, 40), torch.rand(40), torch.rand(40)],
        elementwise(slice(1), 8, 12, 5, 4),
    ),
    "tiles": (
        "transpose",
        add_transposed,
        lambda: [rand(3, 72, 88), rand(3, 88, 72)],
        elementwise(slice(1, 2), 8, 16, 4, transposed=True),
    ),
    "odd tiles": (
        "transpose",
        add_transposed,
        lambda: [rand(2, 45, 67), rand(2, 67, 45, dtype=F32)],
        elementwise(slice(1, 2), 1, 4, 32, 8, transposed=True),
    ),
}


def recorded(define, inputs):
    with FusionDefinition() as fd:
        define(fd, *map(fd.from_pytorch, inputs))
    return fd


def copies(tensors, device):
    """With the same strides and offsets."""
    memories = [t.as_strided((t.untyped_storage().nbytes() // t.itemsize,), (1,), 0) for t in tensors]
    return [
        memory.to(device, copy=True).as_strided(t.shape, t.stride(), t.storage_offset())
        for t, memory in zip(tensors, memories)
    ]


def check(executor, fd, inputs, device):
    """Right values, updated inputs included, and the same bits on a second run."""
    expected = copies(inputs, "cpu")
    expected += fd.execute(expected, backend="reference")
    runs = [copies(inputs, device) for _ in range(2)]
    first, second = ([*given, *executor.run(given, None, None)] for given in runs)
    for got, again, want in zip(first, second, expected, strict=True):
        tolerance = {"rtol": 2**-7, "atol": 1e-5} if want.dtype == BF16 else {"rtol": 1e-4, "atol": 1e-4}
        torch.testing.assert_close(got.cpu(), want, **tolerance)
        assert torch.equal(got, again)


@pytest.fixture
def kernel_device(backend, device):
    if backend == "reference":
        pytest.skip("the reference evaluator has no schedules")
    return device


@pytest.mark.parametrize("case", CASES)
def test_forced_schedule(kernel_device, case):
    words, define, make, schedule = CASES[case]
    inputs = make()
    fd = recorded(define, inputs)
    (segment,) = fd.explain(inputs, options=forcing(schedule)).segments
    assert words in segment.kernels[0].plan
    check(Executor(fd.program, forcing(schedule)), fd, inputs, kernel_device)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["a100", "h100", "b200"])
def test_forced_schedule_compiles(case, name):
    _, define, make, schedule = CASES[case]
    inputs, target = make(), target_named(name)
    fd = recorded(define, inputs)
    if fd.explain(inputs, options=forcing(schedule)).kernels[0].cluster > target.max_cluster:
        with pytest.raises(Infeasible, match="cluster"):
            fd.explain(inputs, name, options=forcing(schedule))
        return
    for kernel in fd.explain(inputs, name, options=forcing(schedule)).kernels:
        assert compile_cubin(kernel.source, target.arch).spilled_bytes == 0


# Large enough that the default schedules on the device spread a group over several blocks.
def spread(scale):
    return {
        "softmax": (softmax, lambda: [rand(3, 9000 * scale + 1)]),
        "layer norm": (layer_norm, lambda: [rand(5 * scale, 6000 * scale), rand(6000 * scale)]),
        "batch norm": (batch_norm, lambda: norm_inputs(9 * scale, 3, 24, 24)),
        "channels last": (batch_norm, lambda: norm_inputs(9 * scale, 64, 9, 9, channels_last=True)),
        "small images": (batch_norm, lambda: norm_inputs(21 * scale, 16, 7, 7)),
        "group norm": (group_norm, lambda: norm_inputs(2, 64, 17 * scale, 16, channels_last=True)[:2]),
        "backward": (norm_backward, lambda: backward_inputs(50 * scale, 264)),
        "column sums": (sum_and_argmax(0), lambda: [rand(1500 * scale, 24)]),
    }


@pytest.mark.parametrize("case", spread(1))
@pytest.mark.parametrize("clusters", [True, False])
def test_default_schedule(kernel_device, case, clusters):
    """Without clusters, these are the schedules that an A100 gets."""
    on_gpu = kernel_device == "cuda"
    define, make = spread(20 if on_gpu else 1)[case]
    target = cuda_runtime(0).target if on_gpu else target_named("tiny")
    if not clusters:
        target = replace(target, max_cluster=1)
        if on_gpu and target.arch >= 90:
            target = replace(target_named("a100"), sms=min(target.sms, 108))
    inputs = make()
    fd = recorded(define, inputs)
    check(Executor(fd.program, CompilerOptions(planned_for=target)), fd, inputs, kernel_device)


def test_a_grid_that_cannot_be_resident_gives_way(kernel_device):
    """Planned for far more multiprocessors than there are, a grid barrier would never be passed."""
    inputs = [rand(1, 1 << (24 if kernel_device == "cuda" else 20))]
    fd = recorded(softmax, inputs)
    target = replace(target_named("tiny"), sms=2000)
    assert "the grid" in fd.explain(inputs, target).kernels[0].plan
    check(Executor(fd.program, CompilerOptions(planned_for=target)), fd, inputs, kernel_device)


@pytest.mark.parametrize(
    ("schedule", "transposed"),
    [(rows(4, 64, batch=2), False), (rows(4, 32, split=4), False), (columns(4, 8, 4, split=2), True)],
)
def test_variance_far_from_zero_and_after_an_outlier(kernel_device, schedule, transposed):
    x = torch.randn(4, 4096) + 30_000
    x[1, 0] = x[2, -1] = 0
    inputs = [(x.t().contiguous().t() if transposed else x).to(kernel_device)]
    fd = recorded(lambda fd, x: fd.add_output(fd.ops.var(x, [1], correction=0)), inputs)
    (var,) = Executor(fd.program, forcing(schedule)).run(inputs, None, None)
    torch.testing.assert_close(var.cpu().double(), x.double().var(1, correction=0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("schedule", [rows(4, 32, batch=2), rows(4, 32, shared=4, **CLUSTER)])
def test_online_softmax_keeps_infinities_and_nan(kernel_device, schedule):
    x = torch.randn(6, 1200)
    x[0], x[1, :-1], x[2, 1:], x[3, 700], x[4, 900] = -torch.inf, -torch.inf, -torch.inf, torch.inf, torch.nan
    inputs = [x.to(kernel_device)]
    (y,) = Executor(recorded(softmax, inputs).program, forcing(schedule)).run(inputs, None, None)
    torch.testing.assert_close(y.cpu(), x.softmax(1), equal_nan=True)


@pytest.mark.parametrize("vector", [1, 4])
def test_variance_of_an_infinity_is_nan(kernel_device, vector):
    x = torch.randn(4, 16)
    x[0, 5], x[1, 2], x[1, 3], x[2, 7] = torch.inf, torch.inf, -torch.inf, 1e30
    inputs = [x.to(kernel_device)]
    fd = recorded(lambda fd, x: fd.add_output(fd.ops.var(x, [1])), inputs)
    (var,) = Executor(fd.program, forcing(rows(vector, 1, 32))).run(inputs, None, None)
    torch.testing.assert_close(var.cpu(), x.var(1), equal_nan=True)


def test_a_tall_narrow_reduction_with_a_large_state_fills_the_device():
    x = torch.empty(1 << 22, 40, dtype=torch.float16, device="meta")
    fd = recorded(lambda fd, x: [fd.add_output(op(x, [0])) for op in (fd.ops.argmax, fd.ops.argmin)], [x])
    (kernel,) = fd.explain([x], "h100").kernels
    assert kernel.blocks >= 128


def test_more_groups_than_a_grid_has_blocks():
    inputs = [torch.empty(shape, device="meta") for shape in [(70_000, 1, 4096), (1, 70_000, 4096)]]
    fd = recorded(lambda fd, a, b: fd.add_output(fd.ops.sum(abs(a - b), [2])), inputs)
    (kernel,) = fd.explain(inputs, "h100").kernels
    assert kernel.blocks < 2**31


@pytest.mark.parametrize("case", ["softmax", "channels last", "column sums"])
def test_blocks_stride_over_groups_that_outgrow_the_grid(kernel_device, case):
    options = CompilerOptions(planned_for=target_named("tiny"), most_blocks=1)
    define, inputs = {
        "softmax": (softmax, [rand(70, 300)]),
        "channels last": (batch_norm, norm_inputs(2, 512, 3, 3, channels_last=True)),
        "column sums": (sum_and_argmax(0), [rand(20, 1200)]),
    }[case]
    fd = recorded(define, inputs)
    assert "striding" in fd.explain(inputs, options=options).stages["schedule"]
    check(Executor(fd.program, options), fd, inputs, kernel_device)


@pytest.mark.parametrize("transposed", [False, True])
def test_argmax_takes_the_first_of_equals_in_a_vector(kernel_device, transposed):
    x = torch.randint(3, (40, 32, 3)).to(BF16)
    x[::4, 5, 1:] = x[::4, 6, 0] = torch.nan
    inputs = [(x.mT if transposed else x).to(kernel_device)]
    fd = recorded(lambda fd, x: fd.add_output(fd.ops.argmax(x, [1, 2])), inputs)
    (found,) = Executor(fd.program, forcing(rows(8, 4, 8))).run(inputs, None, None)
    assert torch.equal(found.cpu(), inputs[0].cpu().flatten(1).argmax(1))


@pytest.mark.parametrize("before", [4, 9, 12, 20])
def test_draws_may_begin_inside_a_vector_of_a_peeled_row(kernel_device, before):
    def define(fd, x):
        noise = fd.ops.uniform(0.0, 1.0, [1003 - before], rng_seed=7, rng_offset=1)
        fd.add_output(like(fd, fd.ops.pad(noise, [before, 0]) + x, x))

    inputs = [torch.zeros(1003, dtype=BF16)]
    fd = recorded(define, inputs)
    assert "peeled" in fd.explain(inputs).kernels[0].plan
    check(Executor(fd.program), fd, inputs, kernel_device)


@pytest.mark.parametrize(
    "schedule", [rows(4, 32, **CLUSTER), rows(4, 32, strided=True)], ids=["cluster", "loop"]
)
def test_a_schedule_that_needs_its_own_grid_leaves_a_horizontal_fusion(kernel_device, schedule):
    inputs = [rand(20 + n, 400 + 40 * n) for n in range(3)]
    fd = recorded(lambda fd, *xs: [fd.add_output(fd.ops.max(x, [1])) for x in xs], inputs)
    options = CompilerOptions(force=lambda nest, default: schedule(nest))
    check(Executor(fd.program, options), fd, inputs, kernel_device)
