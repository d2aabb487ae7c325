import contextlib

import pytest
import torch

import fusionfe
from fusionfe import FusionDefinition, torch_private
from fusionfe.executor import dispatch
from fusionfe.executor.runtime import emulator_available, emulator_runtime, timing
from fusionfe.explain import benchmarking


def recorded(inputs):
    with FusionDefinition() as fd:
        x, weight = map(fd.from_pytorch, inputs)
        fd.add_output(fd.ops.tanh(fd.ops.matmul(x, weight)))
        fd.ops.copy_to(x, fd.ops.segment_set(x + fd.ops.uniform(0.0, 1.0, x.shape())) * 2)
    return fd


def test_without_a_gpu_there_are_only_floors():
    inputs = [torch.empty(4096, 256, device="meta"), torch.empty(256, 128, device="meta")]
    result = recorded(inputs).benchmark(inputs)
    assert result.us is result.speedup is result.share_of_floor is None
    assert [step.nbytes for step in result.steps] == [segment.nbytes for segment in result.report.segments]
    assert "Not timed" in str(result) and "Not timed" in result._repr_html_()
    with pytest.raises(ValueError, match="repeats"):
        recorded(inputs).benchmark(inputs, repeats=0)


class CountingEvent:
    """On this clock a launch takes 10 microseconds, and nothing else takes any."""

    def __init__(self, enable_timing):
        self.launches = None

    def record(self):
        self.launches = fusionfe.stats().launches

    def elapsed_time(self, end):
        return (end.launches - self.launches) / 100


@pytest.mark.skipif(not emulator_available(), reason="needs a C++ compiler")
def test_each_step_gets_its_own_time(monkeypatch):
    ones = torch.ones
    inputs = [torch.randn(8, 16), torch.randn(16, 4)]
    monkeypatch.setattr(benchmarking, "check_inputs", lambda *arguments: torch.device("cuda", 0))
    monkeypatch.setattr(dispatch, "runtime_for", lambda *arguments: emulator_runtime())
    monkeypatch.setattr(torch.cuda, "Event", CountingEvent)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.random, "fork_rng", contextlib.nullcontext)
    monkeypatch.setattr(torch_private, "keep_gpu_busy", lambda cycles: None)
    monkeypatch.setattr(timing, "_FLUSH_BYTES", 4)
    monkeypatch.setattr(torch, "ones", lambda size, dtype, device: ones(size))
    fd, before = recorded(inputs), inputs[0].clone()

    result = fd.benchmark(inputs, lambda *inputs: [fd.execute(inputs) for _ in range(3)], repeats=3)
    launches = len(result.report.kernels)
    assert [(step.name, step.us) for step in result.steps] == [
        (segment.name, 10 * len(segment.kernels)) for segment in result.report.segments
    ]
    assert (result.us, result.speedup) == pytest.approx((10 * launches, 3))
    assert "3.00x eager's speed" in str(result) and "fused_tanh" in result._repr_html_()
    assert torch.equal(inputs[0], before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    inputs = [torch.randn(16384, 1024, device="cuda"), torch.randn(1024, 128, device="cuda")]
    before, state = inputs[0].clone(), torch.cuda.get_rng_state()
    result = recorded(inputs).benchmark(inputs, repeats=5)
    assert sum(step.us for step in result.steps) == pytest.approx(result.us, rel=0.3)
    assert 0.02 < result.share_of_floor < 1 < result.speedup
    assert torch.equal(inputs[0], before) and torch.equal(torch.cuda.get_rng_state(), state)
