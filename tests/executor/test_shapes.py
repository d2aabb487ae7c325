"""Changing shapes: few kernels serve them all, rightly, and nothing piles up."""

import dataclasses
import gc
import sys

import pytest
import torch

import fusionfe
from benchmarks.checking import Checker
from benchmarks.shapes import general_executor, layer_norm_inputs, random_shapes
from benchmarks.workloads import MAIN
from benchmarks.workloads.row_norms import LayerNorm
from fusionfe import FusionDefinition
from fusionfe.executor import dispatch
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import target_named


@pytest.fixture
def device(device, backend):
    if backend == "reference":
        pytest.skip("it compiles nothing")
    return device


class PlanningOnly:
    """A runtime that notes sources, and neither compiles nor runs them."""

    target, device = target_named("h100"), torch.device("cpu")
    registers, spilled_bytes, resident_blocks = 32, 0, 1 << 20

    def __init__(self):
        self.sources, self.loads = set(), 0

    def load(self, kernels):
        sources = [kernel.source for kernel in kernels]
        self.sources.update(sources)
        self.loads += 1
        return [self] * len(sources)

    def current_target(self):
        return self.target

    def index_flag(self):
        return torch.zeros(1, dtype=torch.int32)

    def bind(self, blocks):
        return lambda *arguments: None

    def nothing(self, *arguments):
        return None

    empty = counters = current_device = nothing


@pytest.fixture
def planner(monkeypatch):
    runtime = PlanningOnly()
    monkeypatch.setattr(dispatch, "runtime_for", lambda backend, device: runtime)
    return runtime


def layer_norm():
    return Executor(LayerNorm((8, 256)).fusion("meta")[0].program)


def unwritten_inputs(shapes):
    memory = torch.empty(max(rows * columns for rows, columns in shapes), dtype=torch.bfloat16)
    return ([memory[: rows * n].view(rows, n), memory[:n], memory[:n]] for rows, n in shapes)


def test_200_shapes_need_few_kernels_and_little_planning(planner):
    executor = layer_norm()
    for inputs in unwritten_inputs(random_shapes(200)):
        executor.run(inputs)
    assert len(planner.sources) <= 30
    assert planner.loads <= 50


def test_only_the_sizes_that_vary_become_arguments(planner):
    executor = layer_norm()
    for inputs in unwritten_inputs([(rows, 768) for rows in range(4001, 4100)]):
        executor.run(inputs)
    general = [source for source in planner.sources if " size0" in source]
    assert len(planner.sources) - len(general) == 3
    assert len(general) == 1 and "768" in general[0]


def test_5000_shapes_leave_memory_bounded(planner):
    executor, blocks = layer_norm(), []
    shapes = [(4000 + i // 16, 1024 - 8 * (i % 16)) for i in range(5000)]
    for number, inputs in enumerate(unwritten_inputs(shapes), 1):
        executor.run(inputs)
        if number % 2500 == 0:
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 2000


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_5000_shapes_leave_no_memory_on_the_gpu():
    executor, before = layer_norm(), torch.cuda.memory_allocated()
    for inputs in layer_norm_inputs([(4000 + i // 16, 1024 - 8 * (i % 16)) for i in range(5000)], "cuda"):
        executor.run(inputs, "cuda")
    del inputs
    assert torch.cuda.memory_allocated() - before < 1 << 20


def test_layer_norm_is_right_at_the_edges_of_its_guards(device):
    executor, workload = layer_norm(), LayerNorm((8, 256))
    shapes = [(3, 64), (5, 72), (7, 80), (6, 400), (2, 512), (9, 392), (9, 520), (1, 512), (0, 512)]
    shapes += [(3, 401), (5, 403), (2, 511), (4, 513), (5, 1), (3, 64)]
    for rows, columns in shapes:
        inputs = dataclasses.replace(workload, shape=(rows, columns)).inputs(device)
        expected = workload.eager(*(x.float() for x in inputs))[0].bfloat16()
        torch.testing.assert_close(executor.run(inputs), [expected], atol=2e-2, rtol=2e-2)


def scaled(workload, by):
    """A small member of the family. All its sizes change with `by`, but few enough to share a plan."""
    shapes = {1: (1003 + by,), 2: (21 + by, 200 + 8 * by), 4: (5 + by, 48 - 8 * by, 7 + by, 7 - by)}
    shape = shapes[len(workload.shape)]
    if workload.operation.startswith("group_norm"):
        shape = (3 + by, 128, 5 + by, 8)
    elif workload.operation == "rope":
        shape = (2 + by, 3, 5 + by, 32)
    return dataclasses.replace(workload, shape=shape, target=None)


@pytest.mark.parametrize("family", dict.fromkeys(scaled(w, 0) for w in MAIN), ids=lambda w: w.family)
def test_general_kernels_are_right(device, family):
    executor = general_executor(family, family.inputs(device))
    for by in range(2):
        workload = scaled(family, by)
        checker = Checker(workload, workload.inputs(device))
        checker.check(lambda: executor.run(checker.inputs))


def test_views_follow_changing_sizes(device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        joined = fd.ops.pad(fd.ops.cat([x, y], 1), [1, 2])
        fd.add_output(fd.ops.reshape(fd.ops.permute(joined, [1, 0]), [-1]) * 2)
        fd.add_output(fd.ops.slice(x, [1, 0], x.shape()))
    executor = Executor(fd.program)
    for rows, left, right in [(2, 3, 4), (3, 4, 5), (4, 5, 6), (5, 6, 6), (7, 5, 5), (7, 3, 9), (3, 9, 2)]:
        x, y = torch.randn(rows, left + 3, device=device)[:, :left], torch.randn(rows, right, device=device)
        joined = torch.nn.functional.pad(torch.cat([x, y], 1), [1, 2])
        torch.testing.assert_close(executor.run([x, y]), [joined.t().flatten() * 2, x[1:]])


def test_sizes_that_were_always_equal_are_still_checked(device):
    executor = layer_norm()
    for inputs in layer_norm_inputs([(3, 64), (5, 72), (7, 80), (6, 400)], device):
        executor.run(inputs)
    x, weight, bias = inputs
    with pytest.raises(RuntimeError, match="392"):
        executor.run([x, weight[:392], bias])


def test_a_dynamic_model_stops_compiling(device, compiled):
    def function(x, weight):
        return torch.nn.functional.gelu(x @ weight).reshape(-1, 32) + 1

    model, weight, loaded = compiled(function, dynamic=True), torch.randn(16, 32, device=device), []
    for length in range(41, 56, 2):
        x = torch.randn(2, length, 16, device=device)
        torch.testing.assert_close(model(x, weight), function(x, weight))
        stats = fusionfe.stats()
        loaded.append(stats.compilations + stats.disk_cache_hits + stats.memory_cache_hits)
    assert loaded[3] == loaded[-1]
