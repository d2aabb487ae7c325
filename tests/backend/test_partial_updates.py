"""Writing a few elements of a large input costs bytes in proportion to them, however it is spelled."""

import pytest
import torch

import fusionfe.prims
from fusionfe.executor.runtime import emulator_available

# The rewrite is the same for every backend, so one that runs kernels is enough.
BACKEND = "cuda" if torch.cuda.is_available() else "emulator" if emulator_available() else "reference"
pytestmark = pytest.mark.parametrize("backend", [BACKEND], indirect=True)


def one_row(cache, x, at):
    cache[1, 2, 5] = x[0, 0].sin()


def slice_of_a_slice(cache, x, at):
    cache[:1, :, 5:6] = x.sin()


def two_slices(cache, x, at):
    cache[0, :, 5:6] = x.sin()
    cache[1, :, 9:10] += x.cos()


def read_between_writes(cache, x, at):
    cache[0, :, 5:6] = x
    cache[0, :, 5:7] *= cache[:, :, 4:6].sum(0)
    cache[1, :, 1:4] = cache[0, :, 5:8]


def shift_a_window(cache, x, at):
    cache[:, :, 1:8] = cache[:, :, :7].clone()


def through_transposes_and_reshapes(cache, x, at):
    cache.transpose(1, 2)[0, 3].mul_(2)
    cache.view(-1, 128)[7] = 1
    cache.unsqueeze(0)[0, 1].flatten()[3:90:4].zero_()


def through_splits(cache, x, at):
    cache.chunk(2, 2)[0][0, :, :1].copy_(x)
    cache.unbind(0)[1][:, 2].add_(1)


def diagonal(cache, x, at):
    cache.diagonal(1, 2, 3).fill_(2)


def by_strides(cache, x, at):
    cache.as_strided((8, 128), (256, 1), 64).copy_(x[:, 0])


def index_in_a_layer(cache, x, at):
    cache[0, :, at] = x.sin()


def index_copy_in_a_layer(cache, x, at):
    cache[1].index_copy_(1, at, x.sin())


def index_through_a_flat_view(cache, x, at):
    cache.view(-1, 128)[at] = x[0].sin()


def index_twice(cache, x, at):
    cache[:, :, at] = x.sin()
    cache[:, :, at + 1] = x.cos()


def index_by_scatter(cache, x, at):
    cache.scatter_(2, at.expand(2, 8, 1, 128), x.sin().expand(2, 8, 1, 128))


SPELLINGS = [
    *(one_row, slice_of_a_slice, two_slices, read_between_writes, shift_a_window),
    *(through_transposes_and_reshapes, through_splits, diagonal, by_strides),
    *(index_in_a_layer, index_copy_in_a_layer, index_through_a_flat_view, index_twice, index_by_scatter),
]


def each(functions):
    return pytest.mark.parametrize("update", functions, ids=lambda function: function.__name__)


@pytest.fixture
def moves_few_bytes(device, check, left_to_aten):
    """Compares `wrap(step)` with eager on a cache of 4.2 MB, and holds it to a quarter of that."""
    left_to_aten.update(["index_put_", "index_copy_", "scatter_"])

    def make():
        cache, x = torch.randn(2, 8, 512, 128, device=device), torch.randn(8, 1, 128, device=device)
        return cache, x, torch.tensor([5], device=device)

    def run(wrap, step):
        with fusionfe.prims.reports() as graphs:
            wrapped = wrap(step)
            results, arguments = check(wrapped, step, make, tol=1e-4)
            with torch.profiler.profile(profile_memory=True) as profile:
                wrapped(*arguments)
        assert 0 < sum(report.nbytes for graph in graphs for report in graph.explain()) < 1e6
        # This sees a copy that is made between definitions.
        assert max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()) < 1e6
        return results, arguments

    return run


def then_read(update):
    def step(cache, x, at):
        update(cache, x, at)
        return cache[:, :, :12].sum(-1)

    return step


@each(SPELLINGS)
def test_update_moves_few_bytes(moves_few_bytes, compiled, update):
    moves_few_bytes(compiled, then_read(update))


@each([two_slices, through_transposes_and_reshapes, through_splits, index_in_a_layer])
def test_with_dynamic_shapes(moves_few_bytes, compiled, update):
    moves_few_bytes(lambda step: compiled(step, dynamic=True), then_read(update))


@each([two_slices, read_between_writes, diagonal, index_twice])
def test_in_make_traced(moves_few_bytes, update):
    moves_few_bytes(fusionfe.prims.make_traced, then_read(update))


def test_in_training(moves_few_bytes, compiled, device):
    weight = torch.randn(128, device=device, requires_grad=True)

    def step(cache, x, at):
        y = x * weight
        two_slices(cache, y.detach(), at)
        return y.tanh()

    moves_few_bytes(compiled, step)


def test_the_cache_and_its_views_may_be_returned(moves_few_bytes, compiled):
    def step(cache, x, at):
        two_slices(cache, x, at)
        return cache, cache[1, :, :10]

    (whole, part), (cache, *_) = moves_few_bytes(compiled, step)
    assert whole is cache and part.data_ptr() == cache[1].data_ptr()


def test_a_position_that_changes_compiles_twice(compiled, device, graphs):
    def step(cache, new, position):
        cache[:, position : position + 1] = new * 2
        return cache[:, : position + 1].sum(1)

    run, new = compiled(step), torch.randn(4, 1, 16, device=device)
    ours, eagers = torch.zeros(4, 4096, 16, device=device), torch.zeros(4, 4096, 16, device=device)
    for position in range(2, 7):
        torch.testing.assert_close(run(ours, new, position), step(eagers, new, position))
    assert torch.equal(ours, eagers) and len(graphs) == 2
    assert sum(report.nbytes for report in graphs[1].explain()) < ours.nbytes / 100


def test_one_token_is_one_small_kernel(compiled, device, graphs):
    def step(cache, new):
        cache[:, :, 77:78] = new * 2
        return new.sum(-1)

    compiled(step)(*(torch.zeros(8, 8, n, 128, dtype=torch.bfloat16, device=device) for n in (512, 1)))
    (report,) = graphs[0].explain()
    assert len(report.kernels) == 1 and report.nbytes < 40_000


def old_part_read_later(x, y):
    new = torch.select_scatter(x, y[0], 0, 1)
    result = x[1] - new[1] * 2
    x.copy_(new)
    return result


def old_whole_read_later(x, y):
    new = torch.select_scatter(x, y[0], 0, 1)
    result = x * new
    x.copy_(new)
    return result


def swap_of_rows(x, y):
    x.copy_(torch.select_scatter(torch.select_scatter(x, x[1], 0, 0), x[0], 0, 1))


def scatter_that_is_dropped(x, y):
    result = torch.select_scatter(x, y[0], 0, 2).sin()
    x[1] = y[1]
    return result


def change_outside_the_part_that_is_kept(x, y):
    changed = torch.select_scatter(x, y[0], 0, 2)
    x.copy_(torch.select_scatter(x, changed[1], 0, 1))


def scatter_into_an_expanded_view(x, y):
    x.copy_(torch.select_scatter(x.expand(2, 4, 4), y, 0, 0)[1])


def transposed_on_the_way(x, y):
    x.copy_(torch.select_scatter(x, y[0], 0, 1).t())


def result_is_a_tensor_of_its_own(x, y):
    new = torch.select_scatter(x, y[0], 0, 1)
    x.copy_(new)
    return new


def inputs_trade_parts(x, y):
    kept = x[0].clone()
    x[0] = y[1]
    y[1] = kept
    y[2:, :2] = x[:2, 2:]


def other_input_takes_the_old_values(x, y):
    y.copy_(x)
    x[1:3] = 0


def through_another_dtype(x, y):
    x.view(torch.int32)[1].bitwise_and_(0x7FFF0000)


@each(
    [
        *(old_part_read_later, old_whole_read_later, swap_of_rows, scatter_that_is_dropped),
        *(change_outside_the_part_that_is_kept, scatter_into_an_expanded_view, transposed_on_the_way),
        *(result_is_a_tensor_of_its_own, inputs_trade_parts, other_input_takes_the_old_values),
        through_another_dtype,
    ]
)
def test_readers_see_the_values_that_eagers_do(compiled, check, device, update):
    def make():
        return torch.randn(4, 4, device=device), torch.randn(6, 5, device=device).t()[1:, :4]

    results, (x, _) = check(compiled(update), update, make)
    assert all(result.data_ptr() != x.data_ptr() for result in results)


def test_the_backward_reads_the_cache_as_the_forward_left_it(compiled, device):
    def step(cache, x):
        cache[1] = x.detach()
        return (cache.sin() * x).sum()

    gradients = []
    for function in (step, compiled(step)):
        cache, x = torch.ones(3, 4, device=device), torch.arange(4.0, device=device).requires_grad_()
        loss = function(cache, x) + function(cache, x * 2)
        gradients.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*gradients)


def test_several_writes_and_reads_in_the_dsl(backend):
    inputs = [torch.empty(2, 8, 2048, 128, device="meta"), torch.empty(8, 1, 128, device="meta")]
    with fusionfe.FusionDefinition() as fd:
        cache, x = map(fd.from_pytorch, inputs)
        for start in (3, 4, 9):
            part = fd.ops.slice(cache, [0, 0, start, 0], [2, 8, start + 2, 128])
            fd.ops.copy_to(part, fd.ops.flip(part, [2]) + x)
        fd.add_output(fd.ops.sum(fd.ops.slice(cache, [0, 0, 0, 0], [2, 8, 12, 128]), [3]))
    assert fd.explain(inputs, "h100").nbytes < 1e6
