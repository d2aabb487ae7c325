"""Each fault that a GPU might hide is an error, or a wrong result, in the emulator."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from fusionfe.executor.runtime import CompileError, EmulatorError, emulator_runtime, target_named

FAULTS = [
    ("load(x + 64)", "out-of-bounds load of 4 bytes at byte 256 of parameter 0"),
    ("load(x - 1)", "out-of-bounds load of 4 bytes at byte -4 of parameter 0"),
    ("load((const int*)0)", "out-of-bounds load"),
    ("store_vector(y + 60, Vector<int, 8>{})", "out-of-bounds store of 16 bytes at byte 256 of parameter 1"),
    ("load_vector<4>(x + 2)", "misaligned load of 16 bytes"),
    ("store((int*)x, 1)", "const-breaking store"),
    ("store(y, 1); load_vector<2>(y)", "read of unwritten memory"),
    ("y[t] = *(volatile int*)64", "plain pointer"),
    ("shared[64] = 1", "shared memory overrun at byte 256 of 256"),
    ("y[t] = shared[1000]", "shared memory overrun at byte 4000"),
    ("shared[-1] = 1", "shared memory overrun at byte -4"),
    ("*(Vector<int, 4>*)(shared + 1) = {}", "misaligned access"),
    ("copy_async<16>(shared + 2, x)", "misaligned access of 16 bytes"),
    ("copy_async<16>(shared, x + 64)", "out-of-bounds load"),
    ("store_to_peer(shared, blockIdx.x ^ 1, 1)", "before a barrier has shown that it has started"),
    ("if (blockIdx.x) return; cluster_sync(); store_to_peer(shared, 1, 1)", "which has exited"),
    ("cluster_sync(); store_to_peer(shared, 2, 1)", "peer 2 of a cluster of 2"),
    ("cluster_wait()", "no arrival"),
    ("cluster_arrive(); cluster_arrive()", "two arrivals"),
    ("if (t) __syncthreads(); else shuffle(0, 0)", "deadlock.*1 threads wait at a shuffle, 63 at __sync"),
    ("if (t < 32) __syncthreads(); else cluster_sync()", "deadlock"),
    ("while (!load_acquire((const u32*)x)) {}", "deadlock.*64 spin"),
]


@pytest.mark.parametrize("fault", range(len(FAULTS)), ids=[code for code, _ in FAULTS])
def test_faults_raise(emulator, kernel, fault):
    cases = "".join(f"if (fault == {n}) {{ {code}; }}\n" for n, (code, _) in enumerate(FAULTS))
    body = f"u32* shared = (u32*)shared_memory();\n{cases}"
    k = kernel("const int* x, int* y, int fault", body, shared_bytes=256, cluster=2)
    launch = emulator.load([k])[0].bind(2)
    x, y = torch.zeros(256, dtype=torch.int32)[64:128], emulator.empty((64,), (1,), torch.int32)
    with pytest.raises(EmulatorError, match=f"kernel example: .*{FAULTS[fault][1]}"):
        launch(x, y, fault)
    launch(x, y, -1)  # The emulator is still usable.


def test_memory_counts_as_written_by_torch_or_an_earlier_kernel(emulator, kernel):
    launch = emulator.load([kernel("const u8* x, u8* y", "store(y + t, load(x + t));")])[0].bind(1)
    a, b, c = (emulator.empty((64,), (1,), torch.uint8) for _ in range(3))
    looks_unwritten = a.clone()
    launch(looks_unwritten, b)
    launch(b.view(8, 8), c)
    assert torch.equal(c, looks_unwritten)
    with pytest.raises(EmulatorError, match="unwritten"):
        launch(a.view(8, 8), c)
    launch(a.copy_(torch.arange(192, 256)), c)
    assert torch.equal(c, a)


@pytest.mark.parametrize(
    "steps",
    [
        ["shared[t] = v;", "__syncthreads();", "v = shared[t ^ 32];"],
        ["shared[t] = v; __syncthreads(); v = shared[t ^ 32];", "__syncthreads();", "shared[t] = 0;"],
        ["copy_async<4>(shared + t, x + i); commit_copies();", "wait_copies<0>();", "v = shared[t];"],
        [
            "cluster_sync(); store_to_peer(shared + t, blockIdx.x ^ 1, v);",
            "cluster_sync();",
            "v = shared[t]; cluster_sync();",
        ],
    ],
)
def test_a_dropped_wait_changes_the_result_under_every_seed(emulator, kernel, steps):
    before, wait, after = steps
    body = f"""u32* shared = (u32*)shared_memory();
        u32 v = load(x + i);
        {before} if (waits) {wait} {after}
        store(y + i, v);"""
    k = kernel("const u32* x, u32* y, int waits", body, shared_bytes=256, cluster=2)
    launch = emulator.load([k])[0].bind(2)
    x, y = torch.ones(128, dtype=torch.int32), torch.empty(128, dtype=torch.int32)
    for emulator.seed in range(10):
        for waits in (True, False):
            launch(x, y, waits)
            assert torch.equal(x, y) == waits


def test_the_seed_decides_the_order(emulator, kernel):
    launch = emulator.load([kernel("u32* next, int* y", "store(y + atomic_add(next, 1), i);")])[0].bind(4)

    def order(seed):
        emulator.seed = seed
        y = torch.empty(256, dtype=torch.int32)
        launch(torch.zeros(1, dtype=torch.int32), y)
        return y.tolist()

    assert order(1) == order(1) != order(2)
    assert sorted(order(3)) == list(range(256))


def test_launches_that_the_target_cannot_run_are_refused(emulator, kernel):
    k = kernel("int unused", "", threads=1024)
    for changes, blocks, message in [
        ({"cooperative": True}, 9, "only 8 are resident"),
        ({"cluster": 8}, 8, "tiny cannot run"),
        ({"shared_bytes": 16385}, 1, "tiny cannot run"),
        ({"cluster": 2}, 3, "cannot have 3 blocks"),
        ({}, 0, "cannot have 0 blocks"),
        ({"parameters": "q"}, 1, "parameters are 'i', not 'q'"),
    ]:
        with pytest.raises(EmulatorError, match=message):
            emulator.load([dataclasses.replace(k, **changes)])[0].bind(blocks)(0)
    [loaded] = emulator_runtime(target_named("h100")).load([dataclasses.replace(k, cluster=16)])
    assert loaded.resident_blocks == 256


def test_a_compile_error_carries_the_log(emulator, kernel):
    with pytest.raises(CompileError, match=r"(?s)bug in fusionfe.*no_such_name"):
        emulator.load([kernel("int unused", "no_such_name();")])


def test_portable_fibers(emulator):
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_the_seed"]
    compiler = os.environ.get("CXX", "c++") + " -DPORTABLE_FIBERS"
    result = subprocess.run(command, env={**os.environ, "CXX": compiler}, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.startswith("."), result.stdout
