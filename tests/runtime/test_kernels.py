"""Hand-written kernels, which must give the same results in the emulator and on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from fusionfe.executor.runtime import compile_cubin
from fusionfe.executor.runtime.stats import stats

NARROW = {
    "half": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_e8m0": torch.float8_e8m0fnu,
}


def run(runtime, kernel, blocks, *arguments):
    runtime.load([kernel])[0].bind(blocks)(*arguments)


def dense(runtime, length, dtype=torch.float32):
    return runtime.empty((length,), (1,), dtype)


def assert_identical(actual, expected):
    actual, expected = actual.cpu().float(), expected.cpu().float()
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def test_each_kind_of_argument_arrives(runtime, kernel):
    body = "const double v[] = {double(a), b, double(c), d, double(e), double(f), double(!none)};"
    body += "if (t < 7) store(out + t, v[t]);"
    k = kernel("int a, double b, u32 c, float d, const float* none, i64 e, u64 f, double* out", body)
    out, before = dense(runtime, 7, torch.float64), stats().launches
    run(runtime, k, 1, -3, 0.1, 2**32 - 1, 1.5, None, -(2**40), 2**63, out)
    assert out.tolist() == [-3, 0.1, 2**32 - 1, 1.5, -(2**40), 2**63, 1]
    assert stats().launches == before + 1


@pytest.mark.parametrize("name", NARROW)
def test_narrow_types_convert_as_torch_does(runtime, kernel, name):
    dtype = NARROW[name]
    # Every tie of every type, and the floats on either side of it.
    ties = (torch.arange(2**20) << 12).int()
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    if name == "fp8_e8m0":  # torch 2.14 rounds these subnormals up, and 2.16 down.
        x[(x.abs() > 2.0**-127) & (x.abs() <= 1.5 * 2.0**-127)] = 0
    body = f"""
        const auto p = load_vector<4>(x + 4 * i);
        const float v[4] = {{p[0], p[1], p[2], p[3]}};
        const auto q = pack<{name}>(v);
        store_vector(y + 4 * i, q);
        UNROLL for (int j = 0; j < 4; j++) {{
          store(widened + 4 * i + j, q[j]);
          store(rounded + 4 * i + j, round_to<{name}>(v[j]));
          store(single + 4 * i + j, v[j]);
        }}"""
    k = kernel(f"const float* x, {name}* y, {name}* single, float* widened, float* rounded", body, 256)
    outputs = [dense(runtime, len(x), d) for d in (dtype, dtype, torch.float32, torch.float32)]
    run(runtime, k, len(x) // 1024, x.to(runtime.device), *outputs)
    for output in outputs:
        assert_identical(output, x.to(dtype))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bool", torch.bool),
        ("i8", torch.int8),
        ("i16", torch.int16),
        ("bf16", torch.bfloat16),
        ("float", torch.float32),
        ("i64", torch.int64),
        ("Pair", torch.complex128),
    ],
)
def test_packs_of_each_width_at_each_alignment(runtime, kernel, name, dtype):
    preamble = """
        struct Pair { double re, im; };
        template <int N, Hint HINT, class T> DEV void reverse(const T* from, T* to) {
          auto p = load_unaligned<N>(from);
          keep_packed(p);
          Wide<T> v[N];
          UNROLL for (int j = 0; j < N; j++) v[j] = p[N - 1 - j];
          store_vector<HINT>(to, pack<T>(v));
        }"""
    hints = {1: "LAST_USE", 2: "COHERENT", 4: "COHERENT", 8: "LAST_USE", 16: "CACHED"}
    body = "".join(
        f"reverse<{n}, {hint}>(x + t, y + {row * 512} + t * 16);"
        for row, (n, hint) in enumerate(hints.items())
    )
    x = torch.randint(-1, 1, (48,)) if dtype is torch.bool else torch.randint(-99, 99, (48,))
    x = (x * (1 + 2j) if dtype.is_complex else x).to(runtime.device, dtype)
    y = torch.zeros(5, 32, 16, dtype=dtype, device=runtime.device)
    run(runtime, kernel(f"const {name}* x, {name}* y", body, 32, preamble), 1, x, y)
    for row, n in enumerate(hints):
        assert torch.equal(y[row, :, :n], x.unfold(0, n, 1)[:32].flip(1)), n


def test_arithmetic_primitives(runtime, kernel):
    body = """if (t) return;
        const u32 a = u32(x), b = u32(x >> 32);
        const u64 n[] = {mul_wide(a, b), mul_high(a, b), mul_high(x, x), funnel_shift_right(a, b, 40)};
        const float f[] = {max_nan(y, NAN_F), min_nan(NAN_F, y), max_nan(y, -INF_F), min_nan(y, 1.f),
                           exp2_approx(y), exp2_approx(-50 * y), rcp_approx(y), divide_approx(1.f, y)};
        UNROLL for (int j = 0; j < 4; j++) store(integers + j, n[j]);
        UNROLL for (int j = 0; j < 8; j++) store(floats + j, f[j]);"""
    x, a, b = 0x7EDCBA98_F6543210, 0xF6543210, 0x7EDCBA98
    integers, floats = dense(runtime, 4, torch.int64), dense(runtime, 8)
    run(runtime, kernel("u64 x, float y, u64* integers, float* floats", body), 1, x, 3.0, integers, floats)
    assert integers.tolist() == [a * b, a * b >> 32, x * x >> 64, x >> 8 & 0xFFFFFFFF]
    expected = torch.tensor([torch.nan, torch.nan, 3, 1, 8, 0, 1 / 3, 1 / 3])
    assert_close(floats.cpu(), expected, rtol=3e-7, atol=0, equal_nan=True)


def test_functions_that_libm_lacks(runtime, kernel):
    body = """const double v = load(x + t);
        const double r[] = {erfinv(v), erfcinv(v + 1), erfcinv(exp(-600 * fabs(v))), erfcx(60 * fabs(v)),
                            rsqrt(v + 1), sinpi(5 * v), cospi(5 * v)};
        UNROLL for (int j = 0; j < 7; j++) store(y + 64 * j + t, r[j]);"""
    x, y = torch.linspace(-1, 1, 64, dtype=torch.float64), dense(runtime, 7 * 64, torch.float64)
    run(runtime, kernel("const double* x, double* y", body), 1, x.to(runtime.device), y)
    tail = -torch.special.ndtri((-600 * x.abs()).exp() / 2) / 2**0.5
    angle = 5 * torch.pi * x
    expected = [x.erfinv(), -x.erfinv(), tail, torch.special.erfcx(60 * x.abs()), (x + 1).rsqrt()]
    assert_close(y.cpu(), torch.cat([*expected, angle.sin(), angle.cos()]), rtol=1e-13, atol=1e-14)


def test_block_sum_with_threads_that_leave_early(runtime, kernel):
    body = """u32* sums = (u32*)shared_memory();
        if (t >= 96) return;
        u32 v = load(x + i);
        for (int d = 16; d; d /= 2) v += shuffle_xor(v, d);
        sums[t / 32] = shuffle(v, 5);
        __syncthreads();
        if (!t) store(y + blockIdx.x, sums[0] + sums[1] + sums[2]);"""
    x = torch.randint(1000, (9, 128), dtype=torch.int32, device=runtime.device)
    y = dense(runtime, 9, torch.int32)
    run(runtime, kernel("const u32* x, u32* y", body, 128, shared_bytes=12), 9, x, y)
    assert torch.equal(y, x[:, :96].sum(1).int())


def test_pipelined_copies_through_all_of_shared_memory(runtime, kernel):
    size = runtime.target.shared_per_block
    body = f"""auto* slots = (Vector<float, 8>*)(shared_memory() + {size - 4096});
        for (int stage = 0; stage < 2; stage++) {{
          copy_vector_async(slots + 64 * stage + t, x + 512 * stage + 8 * t);
          commit_copies();
        }}
        wait_copies<1>();
        store_vector(y + 8 * t, slots[t]);
        commit_copies(); wait_copies<0>();
        __syncthreads();
        store_vector(y + 512 + 8 * (63 - t), slots[127 - t]);"""
    [loaded] = runtime.load([kernel("const float* x, float* y", body, shared_bytes=size)])
    assert loaded.resident_blocks == runtime.target.sms
    x, y = torch.randn(1024, device=runtime.device), dense(runtime, 1024)
    loaded.bind(1)(x, y)
    assert torch.equal(x, y)


def cluster_sum(kernel, size):
    body = f"""u32* inbox = (u32*)shared_memory();
        cluster_arrive();
        const u32 mine = load(x + blockIdx.x);
        cluster_wait();
        if (t < {size}) store_to_peer(inbox + blockIdx.x % {size}, t, mine);
        cluster_sync();
        u32 sum = 0;
        for (int rank = 0; rank < {size}; rank++) sum += inbox[rank];
        store(y + i, sum);"""
    return kernel("const u32* x, u32* y", body, shared_bytes=4 * size, cluster=size)


def grid_sum(kernel):
    body = """if (!t) store(partials + blockIdx.x, load(x + blockIdx.x));
        __syncthreads();
        if (!t) {
          const u32 before = atomic_add(counters, blockIdx.x ? 1 : 0x80000001u - gridDim.x);
          while (!((load_acquire(counters) ^ before) >> 31)) {}
        }
        __syncthreads();
        u32 sum = 0;
        for (int b = 0; b < gridDim.x; b++) sum += load<COHERENT>(partials + b);
        store(y + i, sum);"""
    return kernel("const u32* x, u32* y, u32* partials, u32* counters", body, cooperative=True)


def test_clusters_exchange_values(runtime, kernel):
    if runtime.target.max_cluster == 1:
        pytest.skip("needs clusters")
    for size in (2, runtime.target.max_cluster):
        [loaded] = runtime.load([cluster_sum(kernel, size)])
        assert loaded.resident_blocks >= size
        x = torch.randint(1000, (3, size), dtype=torch.int32, device=runtime.device)
        y = dense(runtime, 3 * size * 64, torch.int32)
        loaded.bind(3 * size)(x, y)
        assert (y.view(3, -1) == x.sum(1, keepdim=True)).all()


def test_cooperative_grid_meets_at_a_barrier(runtime, kernel):
    [loaded] = runtime.load([grid_sum(kernel)])
    blocks = loaded.resident_blocks
    counter = torch.zeros(1, dtype=torch.int32, device=runtime.device)
    for _ in range(2):  # Which also brings the counter back to zero.
        x = torch.randint(1000, (blocks,), dtype=torch.int32, device=runtime.device)
        y = dense(runtime, blocks * 64, torch.int32)
        loaded.bind(blocks)(x, y, dense(runtime, blocks, torch.int32), counter)
        assert (y == x.sum()).all()
    assert counter.item() == 0


def test_last_block_sets_the_index_flag(runtime, kernel):
    body = "if (!t && atomic_wrapping_increment(counter, gridDim.x - 1) == gridDim.x - 1) store(flag, 7);"
    flag, counter = runtime.index_flag(), torch.zeros(1, dtype=torch.int32, device=runtime.device)
    run(runtime, kernel("u32* counter, int* flag", body), 100, counter, flag)
    assert counter.item() == 0  # This waits for the launch.
    assert flag.is_cpu and flag.item() == 7
    flag.zero_()


def test_threads_share_one_launch_function(runtime, kernel):
    launch = runtime.load([kernel("int* y, int value", "store(y + i, value);")])[0].bind(2)

    def fill(value):
        y = dense(runtime, 128, torch.int32)
        launch(y, value)
        return y.unique().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fill, range(200))) == [[value] for value in range(200)]


def test_graphs_replay_cluster_and_cooperative_launches(gpu, kernel):
    x = torch.zeros(4, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, z = dense(gpu, 256, torch.int32), dense(gpu, 256, torch.int32)
        run(gpu, grid_sum(kernel), 4, x, y, dense(gpu, 4, torch.int32), gpu.counters())
        if gpu.target.max_cluster > 1:
            run(gpu, cluster_sum(kernel, 4), 4, x, z)
    for value in (1, 2, 3):
        x.fill_(value)
        graph.replay()
        assert (y == 4 * value).all()
        assert gpu.target.max_cluster == 1 or (z == 4 * value).all()


@pytest.mark.parametrize("arch", [75, 80, 90])
def test_barriers_compile(kernel, arch):
    for k in [grid_sum(kernel)] + [cluster_sum(kernel, 16)] * (arch >= 90):
        assert compile_cubin(k.source, arch).spilled_bytes == 0
