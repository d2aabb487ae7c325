"""Capture into CUDA graphs, and replay."""

import gc

import pytest
import torch

from fusionfe import FusionDefinition
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import cuda, cuda_runtime, module_cache
from fusionfe.options import DEFAULT
from tests.executor.forcing import forcing, rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _on_the_gpu(monkeypatch):
    monkeypatch.setenv("FUSIONFE_BACKEND", "cuda")


def capture(call, warm=True):
    if warm:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()
    return graph, outputs


def centred(x, options=DEFAULT):
    with FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        fd.add_output(t - fd.ops.max(t, [1], keepdim=True))
    return Executor(fd.program, options)


SCHEDULES = {
    "block": rows(4, 256),
    "cluster": rows(4, 256, split=4, cluster=True, shared=8),
    "cooperative": rows(4, 256, split=4, shared=8),
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_replays_see_new_data(kind):
    if kind == "cluster" and cuda_runtime(0).target.max_cluster == 1:
        pytest.skip("needs clusters")
    x = torch.randn(4, 16384, device="cuda")
    executor = centred(x, forcing(SCHEDULES[kind]))
    graph, (y,) = capture(lambda: executor.run([x]))
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, x - x.amax(1, keepdim=True))
        assert torch.equal(executor.run([x])[0], y)


def test_the_first_call_may_be_the_captured_one():
    x = torch.randn(3, 1234, device="cuda")
    executor = centred(x)
    graph, (y,) = capture(lambda: executor.run([x]), warm=False)
    graph.replay()
    assert torch.equal(y, x - x.amax(1, keepdim=True))


def test_updates_temporaries_and_library_calls_replay():
    x, total = torch.ones(1024, 1024, device="cuda"), torch.zeros((), device="cuda")
    with FusionDefinition() as fd:
        t, running = fd.from_pytorch(x), fd.from_pytorch(total)
        fd.ops.copy_to(running, running + fd.ops.sum(fd.ops.matmul(t * 2, t) / 2048, [0, 1]))
    graph, _ = capture(lambda: fd.execute([x, total]))
    total.zero_()
    for _ in range(3):
        graph.replay()
    assert total.item() == 3 * 1024**2


def test_each_replay_draws_afresh_and_follows_the_seed():
    with FusionDefinition() as fd:
        for _ in range(2):
            fd.add_output(fd.ops.uniform(0.0, 1.0, [4096]))
    graph, outputs = capture(lambda: fd.execute([], device="cuda"))

    def replays(seed):
        torch.manual_seed(seed)
        draws = []
        for _ in range(3):
            graph.replay()
            draws += [y.clone() for y in outputs]
        return torch.stack(draws)

    first, again, other = replays(1), replays(1), replays(2)
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).unique(dim=0)) == 12
    assert (first.mean(1) - 0.5).abs().max() < 0.03


def test_a_graph_outlives_the_caches(monkeypatch):
    monkeypatch.setattr(module_cache, "MAX_MODULES", 1)
    monkeypatch.setattr(cuda, "UNLOAD_BATCH", 1)
    x = torch.randn(5, 520, device="cuda")
    graph, (y,) = capture(lambda: centred(x).run([x]))
    for count in (2, 3, 4):
        centred(x).run([x[:count]])
        gc.collect()
    graph.replay()
    assert torch.equal(y, x - x.amax(1, keepdim=True))
