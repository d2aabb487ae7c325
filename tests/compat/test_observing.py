"""Profiles, timers and dumps."""

import dataclasses
import time

import pytest
import torch

from fusionfe.records.table import OPS


def product_and_softmax(module):
    with module.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], True)
        exp = fd.ops.exp(fd.ops.matmul(x, x))
        fd.add_output(exp / fd.ops.sum(exp, [1], True))
    return fd


@pytest.fixture
def x(backend, device):
    if backend == "reference":
        pytest.skip("it has no kernels")
    return torch.randn(16, 16, device=device) / 4


def test_profile(direct, x):
    fd = product_and_softmax(direct)
    for _ in range(2):
        with direct.PythonProfiler() as profiler:
            (out,) = fd.execute([x])
    torch.testing.assert_close(out, (x @ x).softmax(1))
    profile = profiler.profile
    product, softmax = profile.kernel_profiles
    assert (profile.segments, profile.input_bytes, profile.output_bytes) == (2, 1024, 1024)
    assert (product.scheduler, softmax.scheduler) == ("expr_eval", "inner_persistent")
    assert softmax.name == fd.explain([x]).kernels[0].name and softmax.block_str.endswith(", 1, 1]")
    assert min(product.time_ms, softmax.time_ms, profile.host_time_ms, softmax.effective_bandwidth_gbs) > 0
    assert profile.kernel_time_ms == product.time_ms + softmax.time_ms <= 1.001 * profile.cuda_evt_time_ms
    assert profile.compile_time_ms == 0

    fd.execute([x])
    assert direct.get_fusion_profile() is profile
    timer = direct.benchmark_utils.FusionProfileTimer()
    assert (timer(), timer()) == (0, profile.host_time_ms / 1e3)
    direct.reset_profiler()
    with pytest.raises(RuntimeError, match="no profile"):
        direct.get_fusion_profile()


def test_profile_tells_which_step_took_the_time(nvfuser, monkeypatch):
    monkeypatch.setenv("FUSIONFE_BACKEND", "emulator")
    slow = dataclasses.replace(OPS["matmul"], reference=lambda a, b: time.sleep(0.3) or a @ b)
    monkeypatch.setitem(OPS, "matmul", slow)
    fd = product_and_softmax(nvfuser)
    with pytest.raises(ValueError, match="profile=True"):
        fd.profile()
    fd.execute([torch.ones(3, 3)], profile=True)
    product, softmax = fd.profile().kernel_profiles
    assert softmax.time_ms < 300 <= product.time_ms and fd.profile().compile_time_ms > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cupti_timer(direct):
    fd, x = product_and_softmax(direct), torch.ones(16, 16, device="cuda")
    fd.execute([x])
    timer = direct.benchmark_utils.CuptiTimer()
    start, _, end = timer(), fd.execute([x]), timer()
    timer.cleanup()
    assert 0 < end - start < 1e-3


def test_profile_variable(direct, x, monkeypatch, capsys):
    monkeypatch.setenv("NVFUSER_PROF", "print.verbose")
    product_and_softmax(direct).execute([x])
    text = capsys.readouterr().out
    assert "matmul (expr_eval)" in text and "registers" in text


def test_dumps(direct, device, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NVFUSER_DUMP", "python_definition,segmented_fusion,cuda_to_file,ptx,id_model(a,b)")
    fd, x = product_and_softmax(direct), torch.ones(16, 16, device=device)
    for _ in range(2):
        fd.execute([x])
    text = capsys.readouterr().out
    assert [text.count(part) for part in (repr(fd), str(fd.explain([x])), ".visible .entry")] == [1, 1, 1]
    assert [path.read_text() for path in tmp_path.glob("*.cu")] == [fd.fec.get_cuda_kernel([x], True)]


def test_captured_dump(nvfuser, device, monkeypatch, capsys):
    monkeypatch.setenv("PYTORCH_NVFUSER_DUMP", "cuda_kernel")
    fd, x = product_and_softmax(nvfuser), torch.ones(16, 16, device=device)
    assert fd.debug_output() is None
    fd.execute([x], capture_debug_output=True)
    assert fd.cuda_code_for([x]) in fd.debug_output() and not capsys.readouterr().out
    fd.execute([x], print_repro=True)
    assert fd.debug_output() is None and "from nvfuser import" in capsys.readouterr().out
