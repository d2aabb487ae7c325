"""TMA, mbarriers and wgmma, each alone. Their twins in the emulator must do as an sm_90 does."""

from dataclasses import replace

import pytest
import torch

from fusionfe.executor.runtime import EmulatorError, compile_cubin, emulator_runtime, target_named
from fusionfe.executor.runtime.interface import Boxes

BF16, F16 = torch.bfloat16, torch.float16
# A box of up to 256 rows for each operand, and then a barrier.
SHARED = """
char* a = shared_memory() + (-shared_address(shared_memory()) & 1023);
char* b = a + 32768;
u64* barrier = (u64*)(b + 32768);
if (t == 0) mbarrier_init(barrier, 1);
cluster_sync();
"""


@pytest.fixture
def emulator(emulator):
    """With an H100's shared memory."""
    return emulator_runtime(replace(target_named("h100"), sms=4))


@pytest.fixture
def sm_90(runtime):
    if runtime.target.arch != 90:
        pytest.skip("needs sm_90")
    return runtime


@pytest.fixture
def launch(kernel):
    def run(runtime, declarations, body, *arguments, cluster=1):
        settings = {"preamble": '#include "gemm.cuh"', "shared_bytes": 67000, "cluster": cluster}
        k = kernel(declarations, f"{SHARED}{body}\ncluster_sync();", 128, **settings)
        compile_cubin(k.source, 90)
        runtime.load([k])[0].bind(cluster)(*arguments)

    return run


def zeros(runtime, *shape, dtype=BF16):
    return runtime.empty((torch.Size(shape).numel(),), (1,), dtype).zero_().view(shape)


def whole(runtime, *shape, dtype=BF16):
    return zeros(runtime, *shape, dtype=dtype).copy_(torch.randint(-9, 10, shape))


def boxes_of(x, rows):
    x = x if x.ndim == 3 else x[None]
    return x, Boxes(0, tuple(x.shape[::-1]), (x.stride(1), x.stride(0)), rows)


@pytest.mark.parametrize("peers", [1, 2])
def test_a_box_is_swizzled_and_padded_with_zeros(sm_90, launch, peers):
    body = f"""
    if (t == 0) mbarrier_arrive_expecting(barrier, 2048);
    if (i == 0) copy_box<{peers}>(a, &map, 8, 3, 1, barrier);
    mbarrier_wait(barrier, 0);
    store_vector(out + 8 * i, shared_vector<8>((bf16*)a + 8 * t));
    """
    x, out = whole(sm_90, 2, 14, 56), zeros(sm_90, peers, 16, 8, 8)
    launch(sm_90, "TensorMap map, bf16* out", body, boxes_of(x, 16), out, cluster=peers)
    box = torch.nn.functional.pad(x[1, 3:, 8:].cpu(), (0, 16, 0, 5)).view(16, 8, 8)
    rows, pieces = torch.arange(16)[:, None], torch.arange(8)
    assert torch.equal(out.cpu(), box[rows, pieces ^ rows % 8].expand(out.shape))


def test_a_barrier_goes_through_phases_with_its_peers_arrivals(sm_90, launch):
    body = """
    for (int turn = 0; turn < 6 && t == 0; turn++) {
      if (turn % 2 != blockIdx.x) continue;
      mbarrier_wait(barrier, (turn + 3) / 2 % 2);
      store(out + atomic_add(count, 1u), turn);
      mbarrier_arrive_at_peer(barrier, blockIdx.x ^ 1);
    }
    sync_warp();
    """
    out, count = (zeros(sm_90, n, dtype=torch.int32) for n in (6, 1))
    launch(sm_90, "int* out, u32* count", body, out, count, cluster=2)
    assert out.tolist() == [0, 1, 2, 3, 4, 5]


def fetch(name, rows, is_across):
    if not is_across:
        return f"copy_box<1>({name}, &{name}_map, 0, 0, 0, barrier);"
    return (
        f"for (int r = 0; r < {rows}; r += 64) copy_box<1>({name} + 128 * r, &{name}_map, r, 0, 0, barrier);"
    )


@pytest.mark.parametrize(
    ("columns", "dtype", "a_across", "b_across"),
    [(128, BF16, False, False), (256, F16, False, True), (256, BF16, True, False), (128, F16, True, True)],
)
def test_a_product_of_boxes(sm_90, launch, columns, dtype, a_across, b_across):
    a_flag, b_flag = int(a_across), int(b_across)
    body = f"""
    if (t == 0) {{
      mbarrier_arrive_expecting(barrier, {128 * (64 + columns)});
      {fetch("a", 64, a_across)}
      {fetch("b", columns, b_across)}
    }}
    float sums[{columns // 2}];
    UNROLL for (float& sum : sums) sum = 1, pin(sum);
    mbarrier_wait(barrier, 0);
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; k++)
      wgmma<{columns}, {int(dtype == BF16)}, {a_flag}, {b_flag}>(
          sums, descriptor<{a_flag}>(a, k), descriptor<{b_flag}>(b, k));
    wgmma_commit();
    wgmma_wait<0>();
    UNROLL for (int n = 0; n < {columns // 2}; n++) {{
      const int row = t / 32 * 16 + t % 32 / 4 + n / 2 % 2 * 8, column = n / 4 * 8 + t % 4 * 2 + n % 2;
      pin(sums[n]), store(out + row * {columns} + column, sums[n]);
    }}
    """
    a, b = (whole(sm_90, rows, 64, dtype=dtype) for rows in (64, columns))
    maps = [
        boxes_of(x.T.contiguous(), 64) if is_across else boxes_of(x, len(x))
        for x, is_across in ((a, a_across), (b, b_across))
    ]
    out = zeros(sm_90, 64, columns, dtype=torch.float32)
    launch(sm_90, "TensorMap a_map, TensorMap b_map, float* out", body, *maps, out)
    assert torch.equal(out.cpu(), 1 + a.cpu().float() @ b.cpu().float().T)


def test_matrices_are_stored_by_rows(sm_90, launch):
    body = """
    const int words[] = {t, t + 1000, t + 2000, t + 3000};
    store_matrices(a + 16 * t, words);
    sync_warp();
    store_vector(out + 4 * t, shared_vector<4>((int*)a + 4 * t));
    """
    out = zeros(sm_90, 4, 4, 32, dtype=torch.int32)
    launch(sm_90, "int* out", body, out)
    assert torch.equal(out.cpu(), (torch.arange(128).view(4, 1, 32) + 1000 * torch.arange(4)[:, None]).int())


COPY = "if (t == 0) mbarrier_arrive_expecting(barrier, 16384), copy_box<1>(a, &map, 0, 0, 0, barrier);"
MULTIPLY = "wgmma<128, 1, 0, 0>(sums, descriptor<0>(a, 0), descriptor<0>(a, 0)); wgmma_commit();"
FAULTS = [
    ("mbarrier_arrive(barrier + 1)", "not initialised"),
    ("mbarrier_arrive_expecting(barrier, 16)", "more arrivals"),
    ("mbarrier_wait(barrier, 0)", "deadlock"),
    (f"{COPY.replace('16384', '16400')} mbarrier_wait(barrier, 0)", "deadlock"),
    ("copy_box<1>(a + 128, &map, 0, 0, 0, barrier)", "multiple of 1024"),
    ("copy_box<1>(b + 31744, &map, 0, 0, 0, barrier)", "shared memory overrun"),
    ("copy_box<1>(a, &map, 4, 0, 0, barrier)", "multiple of 16 bytes"),
    (f"{COPY} __syncthreads(); wgmma_fence(); {MULTIPLY}", "nobody has waited for"),
    (f"{COPY} mbarrier_wait(barrier, 0); {MULTIPLY}", "no fence"),
]


@pytest.mark.parametrize("fault", range(len(FAULTS)), ids=[message for _, message in FAULTS])
def test_faults_raise(emulator, launch, fault):
    cases = "".join(f"if (fault == {n}) {{ {code}; }}\n" for n, (code, _) in enumerate(FAULTS))
    arguments = (
        "TensorMap map, int fault",
        f"float sums[64] = {{}};\n{cases}",
        boxes_of(whole(emulator, 128, 64), 128),
    )
    with pytest.raises(EmulatorError, match=FAULTS[fault][1]):
        launch(emulator, *arguments, fault)
    launch(emulator, *arguments, -1)  # The emulator is still usable.


def test_what_is_read_too_early_is_nan(emulator, launch):
    body = f"""
    float sums[64] = {{}};
    {COPY}
    __syncthreads();
    store(out + t, *(float*)a);
    __syncthreads();
    mbarrier_wait(barrier, 0);
    wgmma_fence();
    {MULTIPLY}
    store(out + 128 + t, sums[0]);
    wgmma_wait<0>();
    store(out + 256 + t, sums[0]);
    """
    out = zeros(emulator, 3, 128, dtype=torch.float32)
    launch(emulator, "TensorMap map, float* out", body, boxes_of(whole(emulator, 128, 64), 128), out)
    assert out[:2].isnan().all() and out[2].isfinite().all()
