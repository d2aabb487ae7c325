"""Large products join the work that reads their results, on sm_90."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fusionfe import DataType
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import compile_cubin, target_named
from fusionfe.executor.runtime.stats import counts
from fusionfe.executor.schedule.gemms import ROWS, tilings
from fusionfe.executor.schedule.schedule import Schedule, Staging
from fusionfe.options import CompilerOptions
from tests.executor.test_schedules import copies, recorded

F16, BF16 = torch.float16, torch.bfloat16
H100 = target_named("h100")
PRICED = CompilerOptions(fused_products=True, planned_for=H100)


def whole(*shape, dtype=BF16, most=2):
    """Their products and sums are exact in float32, in any order."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def check(define, inputs, hopper, kernels=1, calls=0, tolerance=0, **options):
    fd, options = recorded(define, inputs), replace(hopper.options, **options)
    report = fd.explain(inputs, options=options)
    assert (len(report.kernels), len(report.library_calls)) == (kernels, calls), str(report)
    own = copies(inputs, hopper.device)
    got, want = Executor(fd.program, options).run(own), fd.execute(inputs, backend="reference")
    for a, b in zip([*got, *own], [*want, *inputs], strict=True):
        torch.testing.assert_close(a.cpu(), b, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert a.stride() == b.stride()
    return report


def forced(height, width, in_turns, cluster, stages=3, band=2):
    def schedule(nest, default):
        if nest.gemms:
            tiled = tilings(nest, height, width, in_turns, cluster)
            return Schedule(tiled, ROWS, staging=Staging(depth=stages), band=band)

    return schedule


def narrow(fd, x, like):
    return fd.ops.cast(x, like.dtype())


def linear_relu(fd, x, weight, bias=None):
    fd.add_output(narrow(fd, fd.ops.relu(fd.ops.linear(x, weight, bias)), x))


def matmul_relu(fd, a, b):
    fd.add_output(narrow(fd, fd.ops.relu(fd.ops.matmul(a, b)), a))


def gated(fd, x, gate, up):
    fd.add_output(narrow(fd, fd.ops.relu(fd.ops.linear(x, gate)) * fd.ops.linear(x, up), x))


def column_sums(fd, x, weight, bias, residual):
    y = fd.ops.linear(x, weight, bias)
    z = fd.ops.relu(y) + residual
    for result in (y, narrow(fd, z, x), fd.ops.sum(z, [0])):
        fd.add_output(result)


TILES = [
    (128, 128, True),
    (64, 256, True),
    (64, 128, True),
    (128, 256, False),
    (256, 128, False),
    (128, 128, False),
]


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile_on_ragged_sizes(hopper, tile, cluster):
    inputs = [whole(645, 200), whole(392, 200), whole(392), whole(645, 392)]
    check(column_sums, inputs, hopper, kernels=2, force=forced(*tile, cluster))


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("right_across", [False, True])
@pytest.mark.parametrize("left_across", [False, True])
def test_each_transposition(hopper, left_across, right_across, dtype):
    a = whole(136, 264, dtype=dtype).T if left_across else whole(264, 136, dtype=dtype)
    b = whole(136, 328, dtype=dtype) if right_across else whole(328, 136, dtype=dtype).T
    check(matmul_relu, [a, b], hopper, force=forced(128, 256, False, 2) if dtype == F16 else None)


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("tile", [(128, 128, True), (128, 256, False)], ids=str)
def test_two_products_of_one_input_meet_in_a_tile(hopper, tile, across):
    weights = [whole(72, 200).T if across else whole(200, 72) for _ in range(2)]
    report = check(gated, [whole(300, 72), *weights], hopper, force=forced(*tile, 2))
    assert report.kernels[0].plan.startswith("2 large products")


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("across", [False, True])
def test_two_halves_of_one_product_meet_in_a_tile(hopper, across, is_kept):
    def define(fd, x, weight, bias):
        y = fd.ops.linear(x, weight, bias)
        fd.add_output(
            narrow(
                fd,
                fd.ops.relu(fd.ops.slice(y, [0, 0, 0], [3, 50, 136]))
                * fd.ops.slice(y, [0, 0, 136], [3, 50, 272]),
                x,
            )
        )
        if is_kept:
            fd.add_output(y)

    check(define, [whole(3, 50, 40), whole(40, 272).T if across else whole(272, 40), whole(272)], hopper)


def test_interleaved_halves(hopper):
    def define(fd, x, weight):
        y = fd.ops.linear(x, weight)
        pairs = fd.ops.reshape(y, [150, 136, 2])
        even, odd = (fd.ops.slice(pairs, [0, 0, n], [150, 136, n + 1]) for n in range(2))
        fd.add_output(fd.ops.relu(even) * odd)

    check(define, [whole(150, 40), whole(272, 40)], hopper)


@pytest.mark.parametrize(
    "shapes", [((3, 140, 72), (3, 72, 136)), ((2, 3, 70, 16), (2, 3, 16, 64)), ((140, 72), (3, 72, 128))]
)
def test_batches(hopper, shapes):
    calls = int(
        len(shapes[0]) == 2
    )  # The batch would be a part of the columns, which TMA cannot take as one dim.
    check(matmul_relu, [whole(*shape) for shape in shapes], hopper, calls=calls)


@pytest.mark.parametrize("dims", [[0, 1], [1], [2], [1, 2], [0, 2], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("op", ["sum", "max"])
def test_reductions_of_the_epilogue(hopper, op, dims):
    def define(fd, a, b):
        y = fd.ops.abs(fd.ops.matmul(a, b)) * -1 - 1  # The padding's would be the greatest.
        fd.add_output(getattr(fd.ops, op)(y, dims) * 2)

    force = forced(128, 256, False, 2) if op == "max" else None
    check(define, [whole(2, 150, 16), whole(2, 16, 200)], hopper, kernels=2, force=force)


def test_operands_that_broadcast_and_results_of_other_dtypes(hopper):
    def define(fd, x, weight, scale, gate, table, index):
        y = fd.ops.linear(x, weight) * scale + gate + fd.ops.index_select(table, index, 0)
        for result in (y, y > 1, fd.ops.cast(y, DataType.Float8_e4m3fn), fd.ops.cast(y, DataType.Double)):
            fd.add_output(result)

    operands = [
        whole(2, 70, 1),
        whole(2, 1, 136, dtype=torch.float32),
        whole(5, 70, 136),
        torch.tensor([4, 1]),
    ]
    check(define, [whole(2, 70, 24), whole(136, 24), *operands], hopper)


@pytest.mark.parametrize("tile", [(128, 128, True), (128, 256, False)], ids=str)
@pytest.mark.parametrize(
    "dtypes", [[BF16], [torch.float32], [BF16, torch.int8], [BF16, F16, BF16], [torch.float32] * 3], ids=str
)
def test_operands_of_the_epilogue_wait_in_registers_as_far_as_they_fit(hopper, dtypes, tile):
    def define(fd, a, b, *others):
        total = fd.ops.matmul(a, b)
        for other in others:
            total = total * 2 + other
        fd.add_output(total)

    inputs = [whole(300, 72), whole(72, 328), *(whole(300, 328, dtype=dtype, most=9) for dtype in dtypes)]
    check(define, inputs, hopper, force=forced(*tile, cluster=1))


def test_results_go_where_the_next_op_wants_them(hopper):
    def heads(fd, x, weight):
        y = fd.ops.permute(fd.ops.reshape(fd.ops.linear(x, weight), [2, 70, 4, 32]), [0, 2, 1, 3])
        fd.add_output(fd.ops.reshape(y, [8, 70, 32]))

    def transposed(fd, x, weight, other):
        fd.add_output(other + fd.ops.permute(fd.ops.linear(x, weight), [1, 0]))

    def flat(fd, x, weight, other):
        fd.add_output(other + fd.ops.reshape(fd.ops.linear(x, weight), [-1]))

    check(heads, [whole(140, 24), whole(128, 24)], hopper)
    check(transposed, [whole(136, 24), whole(150, 24), whole(150, 136)], hopper)
    check(flat, [whole(150, 24), whole(136, 24), whole(150 * 136)], hopper)


def test_the_bias_is_added_before_the_rounding(hopper):
    x, weight, bias = (
        torch.ones(128, 8).to(BF16),
        torch.zeros(128, 8).to(BF16),
        torch.full([128], -256.0).to(BF16),
    )
    weight[:, 0], weight[:, 1] = 256, 1  # bfloat16 has no 257.
    fd = recorded(linear_relu, [x, weight, bias])
    assert not fd.explain([x, weight, bias], options=hopper.options).library_calls
    (y,) = Executor(fd.program, hopper.options).run(copies([x, weight, bias], hopper.device))
    assert (y == 1).all()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_error_is_within_twice_eagers_and_repeats(hopper, dtype):
    def define(fd, x, weight, bias):
        y = fd.ops.gelu(fd.ops.linear(x, weight, bias))
        fd.add_output(narrow(fd, y, x))
        fd.add_output(fd.ops.sum(y, [0]))

    inputs = [
        (torch.randn(shape) / 4).to(hopper.device, dtype) for shape in ((130, 1000), (136, 1000), (136,))
    ]
    executor = Executor(recorded(define, inputs).program, hopper.options)
    first, again = executor.run(inputs), executor.run(inputs)
    exact, eager = F.gelu(F.linear(*(x.double() for x in inputs))), F.gelu(F.linear(*inputs))
    assert (first[0] - exact).norm() <= 2 * (eager - exact).norm()
    assert all(map(torch.equal, first, again))


def test_nan_stays_in_its_row_and_column(hopper):
    """Neither the padding of a step nor the memory beside the operands counts."""
    x, weight = (torch.full([140, 88], torch.nan).to(BF16)[2:138, 8:80] for _ in range(2))
    for operand in (x, weight):
        operand.copy_(whole(136, 72))[135, 71] = torch.nan
    check(linear_relu, [x, weight], hopper)


def test_an_input_is_updated_in_place(hopper):
    def accumulate(fd, x, weight, total):
        fd.ops.copy_to(total, total + fd.ops.linear(x, weight))

    def own_operand(fd, x, weight):
        fd.ops.copy_to(x, x + fd.ops.linear(x, weight))

    def swapped(fd, x, weight, other):
        y = fd.ops.linear(x, weight)
        fd.ops.copy_to(x, other)
        fd.add_output(y + x)

    check(accumulate, [whole(150, 24), whole(136, 24), whole(150, 144)[:, 8:]], hopper)
    check(own_operand, [whole(150, 136), whole(136, 136)], hopper, calls=1)
    fd, inputs = recorded(swapped, inputs := [whole(150, 136), whole(136, 136), whole(150, 136)]), inputs
    (y,) = Executor(fd.program, hopper.options).run(own := copies(inputs, hopper.device))
    assert torch.equal(y.cpu(), fd.execute(inputs, backend="reference")[0]) and torch.equal(
        own[0].cpu(), inputs[0]
    )


@pytest.mark.parametrize("retyped", [[0], [1], [0, 1]], ids=str)
def test_an_operand_that_is_a_bit_cast_goes_to_the_library(hopper, retyped):
    def define(fd, *operands):
        a, b = (fd.ops.bitcast(x, DataType.BFloat16) if i in retyped else x for i, x in enumerate(operands))
        matmul_relu(fd, a, b)

    inputs = [whole(256, 64), whole(64, 128)]
    check(define, [x.view(torch.int16) if i in retyped else x for i, x in enumerate(inputs)], hopper, calls=1)


def test_one_kernel_serves_many_sizes(hopper):
    def make(rows, depth, columns):
        return [whole(rows, depth), whole(columns, depth), whole(columns)]

    fd = recorded(linear_relu, make(8, 8, 8))
    executor = Executor(fd.program, replace(hopper.options, literal_shapes=1))
    for sizes in [(256, 64, 128), (701, 80, 272), (768, 192, 384), (515, 8, 520)]:
        inputs, calls = make(*sizes), counts.library_calls
        (got,) = executor.run(copies(inputs, hopper.device))
        assert counts.library_calls == calls
        assert torch.equal(got.cpu(), fd.execute(inputs, backend="reference")[0])
    assert len(executor._variants) == 2


def softmax(fd, x, weight):
    fd.add_output(fd.ops.softmax(fd.ops.linear(x, weight), -1))


def largest_index(fd, x, weight):
    fd.add_output(fd.ops.argmax(fd.ops.linear(x, weight), 1))


def kept_and_sliced(fd, x, weight):
    fd.add_output(y := fd.ops.linear(x, weight))
    fd.add_output(fd.ops.slice(y, [0, 0], [130, 64]) * 2)


def padded(fd, x, weight):
    fd.add_output(fd.ops.pad(fd.ops.linear(x, weight), [8, 8]) * 2)


def repeated(fd, x, weight, scales):
    fd.add_output(fd.ops.linear(x, weight) * scales)


@pytest.mark.parametrize(
    ("define", "make", "reason"),
    [
        (linear_relu, lambda: [whole(130, 20), whole(136, 20)], "aligned to 16 bytes"),
        (linear_relu, lambda: [whole(130, 32)[:, 1:25], whole(136, 24)], "aligned to 16 bytes"),
        (linear_relu, lambda: [whole(130, 48)[:, ::2], whole(136, 24)], "contiguous"),
        (linear_relu, lambda: [whole(130, 24), whole(131, 24)], "no multiple of 8"),
        (linear_relu, lambda: [whole(1, 24).expand(130, 24), whole(136, 24)], "several times|even steps"),
        (linear_relu, lambda: [whole(130, 0), whole(136, 0)], "nothing to add up"),
        (softmax, lambda: [whole(130, 24), whole(136, 24)], "before all rows are done"),
        (largest_index, lambda: [whole(130, 24), whole(136, 24)], "before all rows are done"),
        (kept_and_sliced, lambda: [whole(130, 24), whole(136, 24)], "only a part"),
        (padded, lambda: [whole(130, 24), whole(136, 24)], "padded"),
        (repeated, lambda: [whole(130, 24), whole(136, 24), whole(3, 1, 1)], "several times"),
    ],
)
def test_the_rest_stays_with_cublas(hopper, define, make, reason):
    assert re.search(reason, str(check(define, make(), hopper, calls=1, tolerance=1e-6)))


# Plans for a whole H100


def meta(*shapes, dtype=BF16):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def library_calls(define, inputs, **options):
    return len(recorded(define, inputs).explain(inputs, options=replace(PRICED, **options)).library_calls)


def test_products_are_priced():
    def plain(fd, x, weight):
        fd.add_output(fd.ops.linear(x, weight))

    assert library_calls(linear_relu, meta((8192, 1024), (4096, 1024))) == 0
    assert library_calls(gated, meta((4096, 4096), (11008, 4096), (11008, 4096))) == 0
    assert library_calls(plain, meta((8192, 1024), (4096, 1024))) == 1
    assert library_calls(linear_relu, meta((512, 1024), (1024, 1024))) == 1  # few tiles
    assert library_calls(linear_relu, meta((2304, 16384), (1024, 16384))) == 1  # a second wave for 12 of them


@pytest.mark.parametrize(
    "options",
    [
        *({"planned_for": target_named(card)} for card in ("a100", "b200", "rtx5090")),
        {"shared_gpu": True},
        {"fused_products": False},
    ],
)
def test_elsewhere_cublas_stays(options):
    assert library_calls(linear_relu, meta((8192, 1024), (4096, 1024)), **options) == 1


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_kernel_starts_with_all_registers_that_its_warpgroups_share_out(tile):
    """With fewer, those that multiply would wait for theirs for ever."""
    inputs = meta((8190, 1000), (4104, 1000), (4104,), (8190, 4104))
    options = replace(PRICED, prices_products=False, force=forced(*tile, 2))
    cubin = compile_cubin(
        recorded(column_sums, inputs).explain(inputs, options=options).kernels[0].source, 90
    )
    assert (cubin.registers, cubin.spilled_bytes) == (168, 0)
