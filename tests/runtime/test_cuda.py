"""The GPU runtime on the real cuda-bindings, over a mock of the driver's library."""

import contextlib
import ctypes
import dataclasses
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fusionfe import torch_private
from fusionfe.executor.runtime import COUNTERS, cuda, module_cache, target_named
from fusionfe.executor.runtime.interface import Boxes

# A process loads one driver for good, so the first test runs the others in a process of their own.
MOCK = os.environ.get("FUSIONFE_TEST_MOCK_DRIVER")


if not MOCK:

    @pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
    def test_on_a_mock_driver(emulator, tmp_path):
        source, library = Path(__file__).with_name("mock_driver.cpp"), tmp_path / "libcuda.so.1"
        build = ["c++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library, "-ldl"]
        subprocess.run(build, check=True)
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestRuntime"]
        environment = {**os.environ, "FUSIONFE_TEST_MOCK_DRIVER": str(library)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_a_rocm_build_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match="need an NVIDIA GPU and this is a ROCm build"):
        cuda.cuda_runtime.__wrapped__(0)


@pytest.fixture
def mock(monkeypatch, kernel):
    driver = ctypes.CDLL(MOCK)
    driver.mock_launched.restype = ctypes.c_char_p
    driver.cuCtxSetCurrent(ctypes.c_void_p(1))
    state = SimpleNamespace(driver=driver, stream=0, capturing=False)
    entry_points = (
        lambda: max(driver.mock_context() - 1, 0),
        lambda index: state.stream,
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype).fill_(1),
    )
    monkeypatch.setattr(torch_private, "cuda_entry_points", lambda: entry_points)
    monkeypatch.setattr(torch_private, "is_capturing", lambda: state.capturing)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    state.runtime = cuda.CudaRuntime(0)
    state.launched = lambda: driver.mock_launched().decode()
    state.load = lambda body="", **launch: state.runtime.load(
        [kernel("int n, float* x, float a, double b", body, **launch)]
    )[0]
    return state


class TestRuntime:
    __test__ = bool(MOCK)

    def test_describes_the_device(self, mock):
        target, h100 = mock.runtime.target, target_named("h100")
        assert target.bandwidth == pytest.approx(h100.bandwidth, rel=0.01)
        assert dataclasses.replace(target, bandwidth=h100.bandwidth) == h100
        assert mock.runtime.index_flag().tolist() == [0]

    @pytest.mark.parametrize(
        ("launch", "resident", "expected"),
        [
            ({}, 32 * 132, "shared 0 cluster 1 cooperative 0"),
            ({"shared_bytes": 200000}, 32 * 132, "shared 200000 cluster 1 cooperative 0"),
            ({"cluster": 16, "shared_bytes": 64}, 7 * 16, "shared 64 cluster 16 cooperative 0"),
            ({"cooperative": True}, 32 * 132, "shared 0 cluster 1 cooperative 1"),
        ],
    )
    def test_launches_on_the_current_stream(self, mock, launch, resident, expected):
        loaded, x = mock.load(**launch), torch.zeros(1)
        assert (loaded.registers, loaded.spilled_bytes, loaded.resident_blocks) == (40, 8, resident)
        function = loaded.bind(48)
        for mock.stream, tensor, address in [(0, x, x.data_ptr()), (2**46, None, 0)]:
            function(-5, tensor, 1.5, 0.25)
            assert mock.launched() == f"48x64 {expected} stream {mock.stream}: -5 {address} 1.5 0.25"

    def test_a_tensor_map_follows_its_tensor(self, mock, kernel):
        k = kernel("int n, TensorMap map, float a, double b", "", preamble='#include "hopper.cuh"')
        function, boxes = mock.runtime.load([k])[0].bind(1), Boxes(8, (72, 5, 2), (80, 400), 128)
        first, second = torch.zeros(2, 1000, dtype=torch.bfloat16)
        mock.runtime.tensor_map(first.data_ptr(), boxes)
        assert mock.launched() == "type 9 sizes 72x5x2 strides 160 800 box 64x128x1 swizzle 3"
        for x in (first, second, first):
            function(-5, (x, boxes), 1.5, 0.25)
            assert mock.launched().endswith(f": -5 {x[8:].data_ptr()} 1.5 0.25")

    def test_a_smaller_kernel_of_the_same_source_takes_no_memory_away(self, mock):
        large, before = mock.load(shared_bytes=200000), mock.driver.mock_modules()
        mock.load(shared_bytes=100000)
        assert mock.driver.mock_modules() == before
        assert large.resident_blocks

    @pytest.mark.parametrize("launch", [{"shared_bytes": 300000}, {"cluster": 32}])
    def test_what_the_device_cannot_run(self, mock, launch):
        loaded = mock.load(**launch)
        assert loaded.resident_blocks == 0
        with pytest.raises(RuntimeError, match=r"CUDA_ERROR_INVALID_\w+ in a launch of 32 blocks of example"):
            loaded.bind(32)(0, None, 0, 0)
        assert mock.driver.mock_context() == 1

    def test_a_green_context_is_planned_for_and_never_left(self, mock):
        loaded = mock.load(cooperative=True)
        mock.driver.mock_green(16)
        mock.driver.cuCtxSetCurrent(ctypes.c_void_p(2))
        try:
            assert (mock.runtime.current_target().sms, mock.runtime.current_target().max_cluster) == (16, 8)
            with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_HANDLE"):
                loaded.bind(3)(7, None, 0, 0)
            mock.driver.cuCtxSetCurrent(ctypes.c_void_p(1))
            assert loaded.resident_blocks == 32 * 16
        finally:
            mock.driver.mock_green(0)
        assert mock.runtime.current_target() == mock.runtime.target

    def test_a_device_without_cooperative_launches(self, mock):
        mock.driver.mock_cooperative(0)
        resident = [mock.load(cooperative=flag).resident_blocks for flag in (True, False)]
        mock.driver.mock_cooperative(1)
        assert resident == [0, 32 * 132]

    @pytest.mark.parametrize(("before", "after"), [(0, 1), (2, 2)], ids=["no context", "another device"])
    def test_from_another_thread(self, mock, before, after):
        def work():
            mock.driver.cuCtxSetCurrent(ctypes.c_void_p(before))
            loaded = mock.load()
            assert loaded.resident_blocks
            loaded.bind(3)(7, None, 0, 0)
            return mock.launched()[-7:], mock.driver.mock_context()

        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(work).result() == ("7 0 0 0", after)

    def test_threads_do_not_share_arguments(self, mock):
        function = mock.load().bind(1)

        def work(n):
            function(n, None, 0, 0)
            return int(mock.launched().split()[-4])

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(3000))) == list(range(3000))

    @pytest.mark.parametrize("first", [0, 2], ids=["first launch is plain", "first launch is captured"])
    def test_counters_belong_to_a_stream_or_a_graph(self, mock, first):
        mock.runtime.empty = None  # What torch allocates may land in a graph's private pool.
        places, seen = [(0, 0), (8, 0), (8, 1), (16, 1), (8, 2)], {}
        for mock.stream, capture in places[first:] + places:
            mock.capturing = bool(capture)
            mock.driver.mock_capture(capture)
            address = mock.runtime.counters().data_ptr()
            assert ctypes.string_at(address, 4 * COUNTERS) == bytes(4 * COUNTERS)
            assert seen.setdefault((mock.stream, capture), address) == address
        assert len(set(seen.values())) == len(places)
        assert mock.driver.mock_context() == 1

    def test_counters_take_memory_that_torch_has_cached(self, mock, monkeypatch):
        mock.driver.mock_memory_is_full(1)
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            mock.runtime.counters()
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: mock.driver.mock_memory_is_full(0))
        assert mock.runtime.counters().data_ptr()

    def test_no_state_is_made_under_the_callers_mode(self, mock):
        with torch.inference_mode(), torch._subclasses.FakeTensorMode():
            runtime = cuda.CudaRuntime(0)
            counters = runtime.counters()
        assert type(runtime.index_flag()) is torch.Tensor and not runtime.index_flag().is_inference()
        mock.load().bind(1)(0, counters, 0, 0)
        assert mock.launched().endswith(f"0 {runtime.counters().data_ptr()} 0 0")

    def test_a_card_that_is_too_old(self, mock):
        mock.driver.mock_arch(61)
        try:
            with pytest.raises(RuntimeError, match=r"need sm_70 .* is sm_61; set FUSIONFE_BACKEND=reference"):
                cuda.CudaRuntime(0)
        finally:
            mock.driver.mock_arch(90)

    def test_modules_are_unloaded_unless_held_or_captured(self, mock, monkeypatch):
        monkeypatch.setattr(module_cache, "MAX_MODULES", 1)
        monkeypatch.setattr(cuda, "UNLOAD_BATCH", 1)
        before = mock.driver.mock_modules()
        held = mock.load("// held").bind(1)
        mock.stream, mock.capturing = 8, True
        mock.load("// captured").bind(1)(0, None, 0, 0)
        mock.capturing = False
        for n in range(4):
            mock.load(f"// {n}").bind(1)(0, None, 0, 0)
            gc.collect()
        held(0, None, 0, 0)
        assert (
            mock.driver.mock_modules() == before + 4
        )  # With the last two, of which one awaits the next load.
