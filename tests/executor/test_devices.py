"""Kernels are planned for the GPU that is really there: a part of one, or one that other streams use too."""

import pytest
import torch
import torch.nn.functional as F

from fusionfe import FusionDefinition, Options
from fusionfe.executor.runtime import Kernel, cuda_runtime, target_named
from tests.executor.test_schedules import batch_norm, recorded, softmax

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAYOUTS = [torch.channels_last, torch.contiguous_format]


def norm(x):
    return F.batch_norm(x, None, None, training=True).relu()


def images(layout, device="cuda"):
    return torch.randn(256, 64, 56, 56, device=device, dtype=torch.bfloat16).contiguous(memory_format=layout)


@needs_gpu
@pytest.mark.parametrize("layout", LAYOUTS, ids=["grid barrier", "clusters of 16"])
@pytest.mark.parametrize("entry", ["stream", "context"])
def test_a_green_context_of_16_sms(compiled, layout, entry):
    """The kernels must fit it, and run in the order of its stream."""
    run, x, fresh = compiled(norm), images(layout), images(layout)
    run(x)
    want = norm(fresh)
    green = torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()

    def late():
        torch.cuda._sleep(40_000_000)
        x.copy_(fresh)
        return run(x).cpu()

    if entry == "stream":
        with torch.cuda.stream(green.Stream()):
            got = late()
    else:
        green.set_context()
        try:
            got = late()
        finally:
            green.pop_context()
    torch.testing.assert_close(got, want.cpu(), atol=0.05, rtol=0.05)


@needs_gpu
def test_a_split_sum_inside_inductors_cuda_graphs():
    """Its counters must not lie in the graphs' private pool."""
    x = torch.randn(16384, 1024, device="cuda")
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.from_pytorch(x), [0]))

    @torch.library.custom_op("devices::column_sums", mutates_args=())
    def column_sums(x: torch.Tensor) -> torch.Tensor:
        return fd.execute([x])[0]

    column_sums.register_fake(lambda x: x.new_empty(x.shape[1]))
    run = torch.compile(lambda x: column_sums(x), mode="reduce-overhead")
    for _ in range(4):
        torch.testing.assert_close(run(x), x.sum(0), atol=1e-2, rtol=1e-3)


def needs_all_of_it(define, inputs, **settings):
    report = recorded(define, inputs).explain(inputs, "h100", options=Options(**settings))
    return any(kernel.cooperative for kernel in report.kernels)


@pytest.mark.parametrize("name", ["batch norm", "softmax"])
def test_no_kernel_needs_all_of_a_shared_gpu(name, monkeypatch):
    if name == "softmax":
        case = softmax, [torch.empty(2, 1 << 24, device="meta")]
    else:
        case = batch_norm, [images(torch.channels_last, "meta"), *torch.empty(3, 64, device="meta")]
    assert needs_all_of_it(*case) and not needs_all_of_it(*case, shared_gpu=True)
    monkeypatch.setattr("fusionfe.options.has_peers", lambda: True)
    assert not needs_all_of_it(*case) and needs_all_of_it(*case, shared_gpu=False)


def holding_16_sms(cycles):
    """Starts a kernel on another stream, as NCCL does, and gives the event of its end."""
    runtime = cuda_runtime(0)
    source = 'extern "C" __global__ void hold(long long n) { for (n += clock64(); clock64() < n;); }'
    (kernel,) = runtime.load([Kernel("hold", source, "q", 1024, runtime.target.shared_per_block)])
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel.bind(16)(cycles)
        return torch.cuda.current_stream().record_event()


@needs_gpu
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_shared_gpu_does_not_wait_for_the_other_stream(compiled, layout):
    run, x = compiled(norm, options={"shared_gpu": True}), images(layout)
    run(x), holding_16_sms(1), torch.cuda.synchronize()
    end = holding_16_sms(2_000_000_000)
    got = run(x)
    torch.cuda.current_stream().synchronize()
    assert not end.query()
    torch.testing.assert_close(got, norm(x), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("name", ["h100", "a100", "tiny"])
def test_shared_memory_comes_in_units(name):
    target = target_named(name)
    for blocks in range(1, 8):
        most = target.shared_for(blocks)
        assert target.blocks_with(most) >= blocks
        assert most == target.shared_per_block or target.blocks_with(most + 1) < blocks
    assert target_named("h100").shared_for(5) == 45_568  # not 228 KB / 5 - 1 KB, which is 45,670
