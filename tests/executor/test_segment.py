"""What shares a kernel, what does not, and why."""

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.options import CompilerOptions

ROWS, WIDTH = 4096, 1024


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def explained(define, *inputs, **options):
    """`define(ops, *tensors)` returns the outputs."""
    with FusionDefinition() as fd:
        for output in define(fd.ops, *map(fd.from_pytorch, inputs)) or ():
            fd.add_output(output)
    return fd.explain(inputs, "h100", options=CompilerOptions(**options))


def reasons(report):
    return [reason for segment in report.segments for _, reason in segment.cuts]


def normalised(ops, x, dims):
    var, mean = ops.var_mean(x, dims, 0, True)
    return (x - mean) * ops.rsqrt(var + 1e-5)


def softmax(ops, x):
    terms = ops.exp(x - ops.max(x, -1, True))
    return terms / ops.sum(terms, -1, True)


def group_norm(ops, x):
    return ops.reshape(normalised(ops, ops.reshape(x, [16, 8, -1]), [2]), ops.shape(x))


NORMS = {
    "layer": lambda ops, x: normalised(ops, x, [1, 2, 3]),
    "batch": lambda ops, x: normalised(ops, x, [0, 2, 3]),
    "group": group_norm,
    "softmax": softmax,
    "two in a row": lambda ops, x: softmax(ops, x + normalised(ops, x, [3])),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_kernel_that_moves_each_byte_once(name, layout):
    x = meta(16, 64, 32, 32).contiguous(memory_format=layout)
    (segment,) = explained(lambda ops, x: [ops.relu(NORMS[name](ops, x))], x).segments
    assert (len(segment.kernels), segment.nbytes) == (1, 2 * x.nbytes)


def test_sums_along_and_across_rows_share_one_pass():
    def define(ops, x, grad):
        return [grad - x * ops.sum(grad * x, [1], True), ops.sum(grad * x, [0]), ops.sum(grad, [0])]

    x = meta(ROWS, WIDTH)
    (segment,) = explained(define, x, x).segments
    assert segment.nbytes == 3 * x.nbytes + 2 * 4 * WIDTH


def test_siblings_share_their_read():
    x = meta(ROWS, WIDTH)
    (segment,) = explained(lambda ops, x: [ops.sin(x), ops.cos(x), ops.max(x, 1)], x).segments
    assert segment.nbytes == 3 * x.nbytes + 4 * ROWS


def test_small_unrelated_updates_share_a_launch():
    def define(ops, *counters):
        for counter in counters:
            ops.copy_to(counter, counter + 1)

    assert len(explained(define, *(meta(dtype=torch.int64) for _ in range(20))).kernels) == 1


def test_small_unrelated_sums_share_a_launch():
    report = explained(lambda ops, x, y: [ops.sum(x, [0]), ops.sum(y, [0])], meta(16, 320), meta(16, 320))
    assert len(report.kernels) == 1


def test_a_returned_dropout_mask_is_drawn_once():
    def define(ops, x):
        keep = ops.rand_like(x) > 0.1
        return [normalised(ops, ops.where(keep, x, 0.0), [1]), keep]

    assert len(explained(define, meta(ROWS, WIDTH)).kernels) == 1


def test_halves_of_a_product_are_recomputed():
    def define(ops, x, y, z):
        whole = x * y * z
        low, high = (ops.slice(whole, [0, start], [ROWS, start + WIDTH // 2]) for start in (0, WIDTH // 2))
        return [ops.cat([-high, low], 1)]

    assert len(explained(define, *[meta(ROWS, WIDTH)] * 3).kernels) == 1


CUTS = {
    "segment_set asks for a cut": lambda ops, x: [ops.exp(ops.segment_set(-x))],
    "one of them is a library call": lambda ops, x: [ops.linear(-x, x)],
    "they reduce over different axes": lambda ops, x: [ops.sum(x * ops.sum(x, 0), 1)],
    "another step must run between them": lambda ops, x: [
        x + ops.matmul(-x, ops.slice(x, [0, 0], [1024, 1024]))
    ],
}


@pytest.mark.parametrize("reason", CUTS)
def test_cuts_say_why(reason):
    assert reason in reasons(explained(CUTS[reason], meta(ROWS, WIDTH)))


def test_a_cut_never_narrows_a_value():
    x = meta(ROWS, WIDTH, dtype=torch.bfloat16)
    report = explained(lambda ops, x: [ops.cast(ops.segment_set(ops.silu(x)), DataType.Float)], x)
    assert report.segments[0].nbytes == 3 * x.nbytes


def test_views_launch_nothing():
    def define(ops, x):
        row = ops.select(x, 3, 0)
        return [x, ops.permute(x, [1, 0]), ops.reshape(x, [-1]), ops.expand(row, [5, WIDTH])]

    assert not explained(define, meta(ROWS, WIDTH)).segments


def test_a_view_of_an_output_costs_nothing():
    x = meta(ROWS, WIDTH)
    (segment,) = explained(lambda ops, x: [y := -x, ops.permute(y, [1, 0])], x).segments
    assert segment.nbytes == 2 * x.nbytes


def test_an_update_by_the_reading_thread_needs_no_copy():
    x = meta(ROWS, WIDTH)
    (segment,) = explained(lambda ops, x: [ops.copy_to(x, normalised(ops, x, [1]))], x).segments
    assert segment.nbytes == 2 * x.nbytes


def test_an_update_from_other_positions_saves_the_old_value():
    report = explained(lambda ops, x: [ops.copy_to(x, ops.flip(x, [0]))], meta(ROWS, WIDTH))
    assert reasons(report) == ["an input's old value must be saved before it is overwritten"]


def test_the_launch_that_finishes_column_sums_sees_old_values(device, check, fused):
    def define(fd, x, w):
        scaled = x * w
        fd.add_output(scaled - fd.ops.sum(scaled, [1], True))
        fd.add_output(fd.ops.sum(scaled, [0]) * w)
        fd.add_output(w + 1, alias_input=w)

    def eager(x, w):
        results = x * w - (x * w).sum(1, True), (x * w).sum(0) * w
        w.add_(1)
        return results

    def make():
        return (torch.randint(-4, 5, shape, device=device).float() for shape in ((40, 64), (64,)))

    check(fused(define), eager, lambda: list(make()))


def test_many_column_sums_of_short_rows(device, check, fused):
    def define(fd, x):
        x = fd.ops.cast(x, DataType.Float)
        for result in (fd.ops.sum(x, [1]), *(fd.ops.sum(x + n, [0]) for n in range(5))):
            fd.add_output(result)

    def eager(x):
        return x.float().sum(1), *((x.float() + n).sum(0) for n in range(5))

    check(fused(define), eager, lambda: torch.randint(9, (30, 512), device=device).half())


def test_a_symbolic_size_that_is_one(device, check, fused):
    run = fused(lambda fd, x: fd.add_output(-fd.ops.slice(x, [1, 0], [99, 99])))
    for rows in (5, 6, 7, 2, 3):
        check(run, lambda x: -x[1:], lambda: torch.randn(rows, 9, device=device)[:, :8])


def entropy(ops, x):
    p = softmax(ops, x)
    return [ops.sum(p * ops.log(p))]


def test_a_total_over_normalised_rows_reads_them_once():
    x = meta(ROWS, WIDTH)
    assert explained(entropy, x).nbytes == x.nbytes + 2 * 4 * ROWS + 4


@pytest.mark.parametrize("name", ["sum", "max"])
def test_a_total_taken_row_by_row(device, check, name):
    with FusionDefinition() as fd:
        t = fd.define_tensor([-1, -1, -1])
        fd.add_output(getattr(fd.ops, name)(softmax(fd.ops, t) * t, [1, 2]))

    def run(x):
        return fd.execute([x], options=CompilerOptions(launch_bytes=0))

    total = torch.sum if name == "sum" else torch.amax
    check(run, lambda x: total(x.softmax(2) * x, (1, 2)), lambda: torch.randn(3, 5, 40, device=device))


def test_a_narrowing_transposition_goes_through_a_tile():
    def define(ops, x):
        return [ops.stride_order(ops.cast(x, DataType.BFloat16), [0, 1])]

    (kernel,) = explained(define, meta(ROWS, WIDTH)).kernels
    assert "Tiled transpose" in kernel.plan


SIZES = [(300, 40), (7,), (5000,), (33, 3, 9), (70_000,), (2,)]


def test_unrelated_steps_of_any_size_share_a_launch():
    def define(ops, *tensors):
        return [ops.sum(x) if number % 2 else ops.exp(x) for number, x in enumerate(tensors)]

    (segment,) = explained(define, *(meta(1 + n, 1000) for n in range(12))).segments
    assert len(segment.kernels) <= 3  # one for each size of block


def test_a_bundle_of_updates_and_totals(device, check, fused):
    def define(fd, *tensors):
        for x in tensors[:6]:
            fd.ops.copy_to(x, x * 2.0 + 1.0)
        for x in tensors[6:]:
            fd.add_output(fd.ops.sum(x))

    def eager(*tensors):
        for x in tensors[:6]:
            x.mul_(2).add_(1)
        return [x.sum() for x in tensors[6:]]

    run = fused(define)
    for grown in range(5):  # The last have symbolic sizes.
        shapes = [(size + grown, *rest) for size, *rest in [*SIZES, (40_000,), (90_000,), (50, 4), (60_000,)]]
        check(run, eager, lambda: [torch.randint(9, shape, device=device).float() for shape in shapes])


def test_a_bundle_keeps_reads_before_writes(device, check, fused):
    def define(fd, *tensors):
        for x in tensors:
            fd.add_output(fd.ops.flip(x, [0]) * 2.0)
            fd.ops.copy_to(x, x + 1.0)

    def eager(*tensors):
        return [(x.flip(0) * 2, x.add_(1))[0] for x in tensors]

    check(fused(define), eager, lambda: [torch.randn(shape, device=device) for shape in SIZES])


def test_a_horizontal_fusion_with_too_many_parameters_comes_apart():
    def define(ops, *tensors):
        return [ops.exp(x) for x in tensors]

    inputs = [meta(100 + n) for n in range(4)]
    assert len(explained(define, *inputs).kernels) == 1
    assert len(explained(define, *inputs, most_parameter_bytes=7 * 8).kernels) == 4


def test_a_long_cat_moves_its_pieces_at_most_twice():
    pieces = [meta(1024, 8 + n % 5 * 8) for n in range(200)]
    report = explained(lambda ops, *xs: [ops.cat([-x for x in xs], 1)], *pieces)
    assert report.nbytes <= 2 * report.floor_bytes


def test_a_sum_of_three_fuses_with_anything():
    def define(ops, a, b):
        return [ops.max(ops.sum((a - b) * (a - b), [2]), [1])]

    (segment,) = explained(define, meta(ROWS, 1, 3), meta(1, WIDTH, 3)).segments
    assert segment.nbytes == 4 * (4 * ROWS + 3 * WIDTH)
