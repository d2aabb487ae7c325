"""With `batch_invariant`, a row's result has the same bits in every batch, and under every schedule."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.workloads import MAIN
from fusionfe import DataType, FusionDefinition, Options
from fusionfe.executor.dispatch import Executor, runtime_for
from fusionfe.executor.runtime.nvrtc import compile_ptx
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.neighbours import neighbours
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.options import CompilerOptions
from tests.executor.test_schedules import kernel_device as kernel_device
from tests.executor.test_schedules import recorded

INVARIANT = Options(batch_invariant=True)
BF16 = torch.bfloat16
DATA_TYPES = {BF16: DataType.BFloat16, torch.float32: DataType.Float}


def norms(fd, x, weight):
    fd.add_output(y := fd.ops.layer_norm(x, [1], weight))
    fd.add_output(fd.ops.rms_norm(y + x, [1], weight))


def softmax(fd, x):
    fd.add_output(fd.ops.cast(fd.ops.softmax(x, 1), DataType.BFloat16))
    fd.add_output(fd.ops.logsumexp(x, [1]))


def sums(fd, x):
    fd.add_output(fd.ops.sum(x * x + x, [1]))


def group_norm(fd, x):
    var, mean = fd.ops.var_mean(x, [2, 3], correction=0, keepdim=True)
    fd.add_output((x - mean) * fd.ops.rsqrt(var + 1e-5))


def scan(fd, x):
    fd.add_output(fd.ops.cumsum(x, 1))


def recurrence(fd, x):
    def combine(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    fd.add_output(fd.ops.associative_scan(combine, (fd.ops.sigmoid(x), x), 1, reverse=True)[1])


def product(fd, x, weight):
    fd.add_output(fd.ops.sum(fd.ops.broadcast(x, [False, True, False]) * weight, [2]))


def scatter(fd, x):
    index = fd.ops.cast(fd.ops.abs(x) * 2.0, DataType.Int) % 3
    fd.add_output(fd.ops.scatter_reduce(x, 1, index, x, "sum"))


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


# Each has its definition, and makes the inputs for a number of rows and a scale. The first has the batch.
CASES = {
    "norms": (norms, lambda rows, n: [rand(rows, 72 * n, dtype=BF16), rand(72 * n)]),
    "softmax": (softmax, lambda rows, n: [rand(rows, 70 * n + 1)]),
    "sums of columns": (sums, lambda rows, n: [rand(rows, 40 * n, 4)]),
    "sums with the batch fastest": (sums, lambda rows, n: [rand(136 * n, rows).t()]),
    "channels-last group norm": (group_norm, lambda rows, n: [rand(rows, 9 * n, 2, 4).permute(0, 2, 3, 1)]),
    "scan": (scan, lambda rows, n: [rand(rows, 50 * n)]),
    "scan with the batch fastest": (recurrence, lambda rows, n: [rand(72 * n, rows).t()]),
    "skinny product": (
        product,
        lambda rows, n: [rand(rows, 40 * n, dtype=BF16), rand(40 * n, 3 + n // 2).t()],
    ),
    "scatter": (scatter, lambda rows, n: [rand(rows, 10 * n)]),
}


def same_bits(got, want):
    return torch.equal(
        *(x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in (got, want))
    )


def part(x, start, count):
    """A dense copy of some rows, with the dims in the same order in memory."""
    return x[start : start + count].clone(memory_format=torch.preserve_format)


def differing_batches(fd, inputs, counts, options):
    x, *others = inputs
    whole = fd.execute(inputs, options=options)
    differing = []
    for count in counts:
        start = (len(x) - count) * 2 // 3
        results = fd.execute([part(x, start, count), *others], options=options)
        if not all(same_bits(got, want[start : start + count]) for got, want in zip(results, whole)):
            differing.append(count)
    return differing


def for_any_batch(define, inputs):
    """Nothing is declared about strides, which differ for a single row."""
    with FusionDefinition() as fd:
        define(fd, *(fd.define_tensor([-1] * x.ndim, dtype=DATA_TYPES[x.dtype]) for x in inputs))
    return fd


@pytest.mark.parametrize("case", CASES)
def test_rows_have_the_same_bits_in_batches_from_1_to_4096(case, kernel_device):
    """From the fourth batch on, kernels take its size as an argument."""
    define, make = CASES[case]
    on_gpu = kernel_device == "cuda"
    inputs = [x.to(kernel_device) for x in make(4096, 60 if on_gpu else 1)]
    fd = for_any_batch(define, inputs)
    counts = [1, 2, 7, 64, 131, 1000] if on_gpu else [1, 6, 37]
    assert differing_batches(fd, inputs, counts, INVARIANT) == []
    some = [part(inputs[0], 0, counts[-1]), *inputs[1:]]
    got, want = fd.execute(some, options=INVARIANT), fd.execute(some, "reference")
    torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-3)


def test_by_default_they_differ(kernel_device):
    """So the test above could fail."""
    inputs = [rand(4096, 600).to(kernel_device)]
    assert differing_batches(for_any_batch(sums, inputs), inputs, [16], None) == [16]


@pytest.mark.parametrize(("define", "length"), [(softmax, 36000), (sums, 1 << 21), (scan, 40001)])
def test_long_rows_in_any_layout(define, length, kernel_device):
    """They are shared by the blocks of a cluster, split over the grid, and scanned in tiles."""
    x = rand(2, length).to(kernel_device)
    fd = for_any_batch(define, [x])
    unaligned = torch.empty(length + 1, device=kernel_device)[1:].copy_(x[1])[None]
    want = fd.validate([x], options=INVARIANT)
    for other in (x.t().contiguous().t(), unaligned):
        got = fd.execute([other], options=INVARIANT)
        assert all(same_bits(a[-1], b[-1]) for a, b in zip(got, want))


@pytest.mark.parametrize("case", ["norms", "sums of columns"])
def test_every_schedule_that_is_accepted_gives_the_same_bits(case, kernel_device):
    define, make = CASES[case]
    inputs = [x.to(kernel_device) for x in make(5, 32)]
    fd, rng, forced = recorded(define, inputs), random.Random(0), []
    want = fd.execute(inputs, options=INVARIANT)

    def nearby(nest, schedule):
        for _ in range(60):
            with suppress(Infeasible):
                other = rng.choice(neighbours(schedule))
                if Geometry(nest, other, planning).threads * other.blocks_per_sm <= 1024:
                    schedule = other
        forced.append(schedule)
        return schedule

    backend = "cuda" if kernel_device == "cuda" else "emulator"
    planning = CompilerOptions(batch_invariant=True, shared_gpu=True).resolved(
        runtime_for(backend, inputs[0].device).target
    )
    for _ in range(4):
        got = Executor(fd.program, replace(planning, force=nearby)).run(inputs)
        assert all(map(same_bits, got, want))
    assert len({repr(schedule) for schedule in forced}) >= 3


def test_a_cut_between_kernels_changes_no_bit(kernel_device):
    def define(fd, x, cut=lambda value: value):
        terms = cut(fd.ops.exp(x - cut(fd.ops.max(x, [1], keepdim=True))))
        shares = cut(terms / cut(fd.ops.sum(terms, [1], keepdim=True)))
        fd.add_output(fd.ops.cast(cut(shares * x) + x, DataType.BFloat16))

    inputs = [rand(64, 520).to(kernel_device)]
    whole, pieces = (
        recorded(define, inputs),
        recorded(lambda fd, x: define(fd, x, fd.ops.segment_set), inputs),
    )
    assert len(whole.explain(inputs, options=INVARIANT).kernels) == 1
    assert len(pieces.explain(inputs, options=INVARIANT).kernels) > 3
    assert same_bits(*(fd.execute(inputs, options=INVARIANT)[0] for fd in (whole, pieces)))


def test_a_compiled_model_and_its_input_gradients(kernel_device, compiled):
    def block(x, weight):
        return F.layer_norm(x, weight.shape, weight).softmax(-1).cumsum(-1)

    run = compiled(block, options={"batch_invariant": True})
    x, weight = rand(300, 200).to(kernel_device), rand(200).to(kernel_device).requires_grad_()

    def results(x):
        y = run(x := x.clone().requires_grad_(), weight)
        return y.detach(), *torch.autograd.grad(y, x, x.detach())

    assert all(same_bits(a[0], b[123]) for a, b in zip(results(x[123:124]), results(x)))


def test_no_product_is_fused_into_a_sum():
    inputs = [rand(8, 64)]
    fd = recorded(sums, inputs)
    default, invariant = (fd.explain(inputs, options=each).kernels[0] for each in (None, INVARIANT))
    assert "fma." in compile_ptx(default.source, 90) and "fma." not in compile_ptx(invariant.source, 90)


@pytest.mark.parametrize("card", ["h100", "t4"])
def test_the_main_set_has_schedules(card):
    for workload in MAIN:
        fd, inputs = workload.fusion("meta")
        report = fd.explain(inputs, card, options=INVARIANT)
        assert not report.library_calls and not any(kernel.cooperative for kernel in report.kernels)


def test_too_many_very_long_rows_are_refused():
    x = torch.empty(4097, (1 << 20) + 8, device="meta")
    fd = recorded(softmax, [x])
    assert fd.explain([x[:4096]], options=INVARIANT).kernels and fd.explain([x], options=None).kernels
    with pytest.raises(RuntimeError, match="at most 4,096 rows; split the batch"):
        fd.explain([x], options=INVARIANT)


def test_it_must_be_a_bool():
    with pytest.raises(TypeError, match="batch_invariant must be True or False, got 1"):
        Options(batch_invariant=1)
