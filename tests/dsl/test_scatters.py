"""Scatters by atomics and by sorting, in fresh memory and in place."""

import re

import pytest
import torch

from fusionfe import FusionDefinition
from fusionfe.executor.dispatch import Executor
from fusionfe.options import CompilerOptions
from tests.dsl.test_scans import exact
from tests.executor.test_schedules import check, recorded

BF16, F32 = torch.bfloat16, torch.float32
WAYS = {"atomics": CompilerOptions(), "sorted": CompilerOptions(deterministic=True)}


@pytest.fixture
def device(backend, device):
    if backend == "reference":
        pytest.skip("it is the oracle")
    return device


def by_rows(reduce, include_self=True):
    def define(fd, x, index, source):
        places = fd.ops.broadcast_in_dim(index, source.shape(), [0])
        fd.add_output(fd.ops.scatter_reduce(x, 0, places, source * source - 2.0, reduce, include_self))

    return define


@pytest.mark.parametrize(
    ("way", "reduce", "include_self", "dtype"),
    [
        ("atomics", "sum", True, F32),
        ("atomics", "mean", False, BF16),
        ("atomics", "amax", False, F32),
        ("atomics", "amin", True, torch.float64),
        ("atomics", "prod", True, torch.int32),
        ("sorted", "sum", False, BF16),
        ("sorted", "mean", True, F32),
    ],
    ids=str,
)
def test_rows(device, way, reduce, include_self, dtype):
    inputs = [exact(30, 8, dtype=dtype), torch.randint(25, (70,)), exact(70, 8, dtype=dtype)]
    fd = recorded(by_rows(reduce, include_self), inputs)
    assert ("atomic" in fd.explain(inputs, options=WAYS[way]).stages["loop nests"]) == (way == "atomics")
    check(Executor(fd.program, WAYS[way]), fd, inputs, device)


@pytest.mark.parametrize("way", WAYS)
def test_an_index_for_each_element(device, way):
    inputs = [exact(4, 9, 5), torch.randint(9, (3, 20, 5)), exact(3, 22, 6)]
    fd = recorded(lambda fd, x, i, v: fd.add_output(fd.ops.scatter_reduce(x, 1, i, v, "sum")), inputs)
    check(Executor(fd.program, WAYS[way]), fd, inputs, device)


@pytest.mark.parametrize(
    ("columns", "dtype"),
    [(1, F32), (3, F32), (4, F32), (24, F32), (2, torch.float64), (1, torch.int64)],
    ids=str,
)
def test_lanes_that_add_to_one_row(device, columns, dtype):
    index = (torch.rand(1001) ** 8 * 30).long()
    inputs = [exact(30, columns, dtype=dtype), index, exact(1001, columns, dtype=dtype)]
    fd = recorded(by_rows("sum"), inputs)
    check(Executor(fd.program, WAYS["atomics"]), fd, inputs, device)


def test_a_few_rows_take_most_values(device):
    index = torch.where(torch.rand(9000) < 0.8, 7, (torch.rand(9000) ** 4 * 40).long()) - 40
    inputs = [exact(40, 4), index, exact(9000, 4)]
    fd = recorded(lambda fd, *xs: fd.add_output(fd.ops.index_put_accumulate(*xs)), inputs)
    check(Executor(fd.program), fd, inputs, device)


def test_a_large_result_with_mostly_short_ranges(device):
    """A thread then takes several vectors. The last block has fewer, and the first meets the long ranges."""
    rows = 130_003 if device == "cuda" else 3_603
    index = (torch.rand(rows + 500) ** 3 * rows).long()
    inputs = [exact(rows, 264), index, exact(len(index), 264)]
    fd = recorded(by_rows("sum"), inputs)
    plans = fd.explain(inputs, "h100" if device == "cuda" else "tiny", options=WAYS["sorted"]).kernels
    assert "4 a thread" in plans[-1].plan
    check(Executor(fd.program, WAYS["sorted"]), fd, inputs, device)


def test_extremes_keep_nan_and_the_order_of_negatives(device):
    values = torch.tensor([-1, -3, torch.nan, 2, -torch.nan, -5, 4, -2, torch.inf, -torch.inf]).to(device)
    x, index = torch.tensor([-2, 0, 0, 0, -torch.nan]).to(device), (torch.arange(10) // 2).to(device)
    for reduce in ("amax", "amin"):
        fd = recorded(
            lambda fd, x, i, v: fd.add_output(fd.ops.scatter_reduce(x, 0, i, v, reduce)), [x, index, values]
        )
        want = x.cpu().scatter_reduce(0, index.cpu(), values.cpu(), reduce)
        torch.testing.assert_close(fd.execute([x, index, values])[0].cpu(), want, equal_nan=True)


def test_the_last_of_equal_indices_wins_once_torch_must_be_deterministic(device):
    inputs = [x.to(device) for x in (torch.zeros(6, 50), torch.randint(5, (900, 50)), torch.randn(900, 50))]
    fd = recorded(lambda fd, *xs: fd.add_output(fd.ops.scatter(*xs, 0)), inputs)
    fd.execute(inputs)
    torch.use_deterministic_algorithms(True)
    try:
        (got,) = fd.execute(inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    x, index, values = (x.cpu() for x in inputs)
    assert torch.equal(got.cpu(), x.scatter(0, index, values))


@pytest.mark.parametrize(("reduce", "dtype"), [(None, BF16), ("sum", F32), ("sum", BF16)], ids=str)
def test_in_place(device, reduce, dtype):
    def define(fd, cache, index, new):
        layer, places = fd.ops.select(cache, 1, 0), fd.ops.broadcast_in_dim(index, new.shape(), [0])
        new = fd.ops.cast(new + fd.ops.index_select(layer, index, 0), cache.dtype())
        scattered = (
            fd.ops.scatter_reduce(layer, 0, places, new, reduce)
            if reduce
            else fd.ops.scatter(layer, places, new, 0)
        )
        fd.ops.copy_to(layer, scattered)
        fd.add_output(fd.ops.sum(fd.ops.select(layer, 9, 0), [0]))

    index = torch.tensor([9, 500, 9 if reduce else 3])
    inputs = [exact(2, 1000, 16, dtype=dtype), index, exact(3, 16, dtype=dtype)]
    fd = recorded(define, inputs)
    assert fd.explain(inputs).nbytes < inputs[0].nbytes / 20
    check(Executor(fd.program), fd, inputs, device)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bad", [-1, 30])
def test_an_index_out_of_range_stores_nothing(device, way, bad):
    with FusionDefinition() as fd:
        x, index, values = (
            fd.define_tensor([-1]),
            fd.define_tensor([-1], dtype=torch.int64),
            fd.define_tensor([-1]),
        )
        fd.ops.copy_to(x, fd.ops.scatter_reduce(x, 0, index, values, "sum"))
    inputs = [t.to(device) for t in (torch.zeros(30), torch.tensor([4, bad, 5, 6]), torch.ones(4))]
    with pytest.raises(IndexError, match="out of range"):
        fd.execute(inputs, options=WAYS[way])
        inputs[0].cpu()  # A GPU reports it at the next call.
        fd.execute(inputs, options=WAYS[way])
    assert inputs[0].nonzero().flatten().tolist() == [4, 5, 6]


def test_messages_are_never_stored_and_scatters_share_their_sort():
    def define(fd, h, source, target, weight):
        for scale in (weight, weight * weight):
            messages = fd.ops.index_select(h, source, 0) * scale
            fd.add_output(fd.ops.index_put_accumulate(h, target, messages))

    edges = [torch.empty(1 << 22, dtype=torch.int64, device="meta") for _ in range(2)]
    inputs = [torch.empty(100_000, 64, device="meta"), *edges, torch.empty(1 << 22, 1, device="meta")]
    report = recorded(define, inputs).explain(inputs)
    assert report.library_calls == ["sort", "searchsorted"]
    assert max(segment.nbytes for segment in report.segments) < (1 << 22) * 64


def _picked(fd, x, index):
    return fd.ops.index_select(x, index, 0)


def _spread(fd, x, index):
    return fd.ops.broadcast_in_dim(index, [index.size(0), x.size(1)], [0])


ALL_INDEXED = {
    "sparse sums": lambda fd, x, i: fd.ops.index_put_accumulate(x, i, _picked(fd, x, i)),
    "atomics": lambda fd, x, i: fd.ops.scatter_reduce(x, 0, _spread(fd, x, i), _picked(fd, x, i), "sum"),
    "sums of rows": lambda fd, x, i: fd.ops.sum(_picked(fd, x, i), [1]),
    "sums of columns": lambda fd, x, i: fd.ops.sum(_picked(fd, x, i), [0]),
    "bags": lambda fd, x, i: fd.ops.sum(fd.ops.reshape(_picked(fd, x, i), [10, 7, 48]), [1]),
}


@pytest.mark.parametrize("name", ALL_INDEXED)
def test_threads_run_along_rows_that_only_an_index_reaches(device, name):
    """No access has a stride along the entries, and neighbours there are a whole row apart."""
    inputs = [exact(900, 48), torch.randint(900, (70,))]
    fd = recorded(lambda fd, x, i: fd.add_output(ALL_INDEXED[name](fd, x, i)), inputs)
    loops = re.findall(r"^for .*:$", fd.explain(inputs).stages["loop nests"], re.MULTILINE)
    assert loops[-1].endswith("< 48:")
    check(Executor(fd.program), fd, inputs, device)
