"""Scans along any axis, of any length, with their neighbours in the same kernel."""

import pickle

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import target_named
from fusionfe.options import CompilerOptions
from tests.executor.test_schedules import check, recorded

# On so small a device, these sizes need the schedules of large tensors.
SMALL = CompilerOptions(planned_for=target_named("tiny"))


def exact(*shape, dtype=torch.float32):
    """Sums of these do not round."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.fixture
def device(backend, device):
    if backend == "reference":
        pytest.skip("it is the oracle")
    return device


@pytest.mark.parametrize(
    ("words", "shape", "dim"),
    [
        ("along rows", (37, 72), 1),
        ("along rows", (40, 1031), 1),
        ("along rows", (9, 9000), 1),
        ("to a tile", (150_004,), 0),
        ("down columns: 1 thread", (300, 3), 1),
        ("down columns", (3, 301, 40), 1),
        ("down columns", (2, 700, 7), 1),
        ("to a tile", (20_000, 4), 0),
    ],
    ids=str,
)
def test_running_sums(device, words, shape, dim):
    inputs = [exact(*shape)]
    fd = recorded(lambda fd, x: fd.add_output(fd.ops.cumsum(x * 2.0, dim) + x), inputs)
    (segment,) = fd.explain(inputs, options=SMALL).segments
    assert words in segment.kernels[-1].plan
    check(Executor(fd.program, SMALL), fd, inputs, device)


def recurrence(fd, a, b, dim=1, reverse=False):
    """h[t] = a[t] * h[t - 1] + b[t]."""
    results = fd.ops.associative_scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (a, b), dim, reverse)
    fd.add_output(results[1])


@pytest.mark.parametrize(("shape", "dim"), [((5, 200), 1), ((200, 24), 0), ((1, 40_000), 1)], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_combining_function_that_does_not_commute(device, shape, dim, reverse):
    a, b = exact(*shape).sign(), exact(*shape)
    fd = recorded(lambda fd, a, b: recurrence(fd, a, b, dim, reverse), [a, b])
    assert len(fd.explain([a, b], options=SMALL).segments) == 1
    check(Executor(fd.program, SMALL), fd, [a, b], device)


def test_the_reference_is_the_recurrence():
    a, b = torch.randn(2, 3, 11, dtype=torch.float64)
    h, want = 0, []
    for t in range(11):
        want.append(h := a[:, t] * h + b[:, t])
    torch.testing.assert_close(
        recorded(recurrence, [a, b]).execute([a, b], "reference")[0], torch.stack(want, 1)
    )


@pytest.mark.parametrize("width", [192, 3000])
def test_reductions_before_and_after(device, width):
    def define(fd, x):
        running = fd.ops.cumsum(x - fd.ops.max(x, [1], keepdim=True), 1)
        fd.add_output(running - fd.ops.min(running, [1], keepdim=True))

    inputs = [exact(20, width)]
    fd = recorded(define, inputs)
    assert len(fd.explain(inputs, options=SMALL).kernels) == 1
    check(Executor(fd.program, SMALL), fd, inputs, device)


def test_sizes_that_vary(device):
    fd = recorded(lambda fd, x: fd.add_output(fd.ops.cummax(x, 0)), [exact(5, 8)])
    executor = Executor(fd.program, CompilerOptions(planned_for=SMALL.planned_for, literal_shapes=1))
    for rows in (5, 700, 701, 30_000, 31_001):
        check(executor, fd, [torch.randn(rows, 8) + torch.arange(rows)[:, None] / 50], device)


def test_the_combining_function_prints_and_is_stored():
    fd = recorded(recurrence, [exact(2, 3), exact(2, 3)])
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(str(fd), scope)
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    assert again.program == fd.program == pickle.loads(pickle.dumps(fd)).program


@pytest.mark.parametrize(
    ("combine", "message"),
    [
        (lambda ops, x: lambda a, b: a + x, "only its arguments"),
        (lambda ops, x: lambda a, b: ops.broadcast(a, [True]), "only element-wise"),
        (lambda ops, x: lambda a, b: 1.0, "must be a tensor"),
        (lambda ops, x: "add", "must be a function"),
    ],
)
def test_a_bad_combining_function_records_nothing(combine, message):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        with pytest.raises((RuntimeError, TypeError), match=f"(?s){message}.*test_scans.py"):
            fd.ops.associative_scan(combine(fd.ops, x), x, 0)
    assert len(fd.program.records) == 1
