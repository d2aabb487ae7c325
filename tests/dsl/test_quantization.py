"""fp4, exact quotients, `nv_block_quantize` and scaled products."""

import itertools
import math

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.executor.runtime import compile_cubin
from fusionfe.executor.runtime.nvrtc import compile_ptx
from tests.dsl.test_programs import rebuilt

E4M3, E5M2, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
TABLE = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
EXTREMES = [
    0.0,
    1e-45,
    1e-40,
    2.0**-127,
    1.2e-38,
    1e-30,
    2.0**-32,
    0.7,
    2.0**32,
    1e30,
    3e38,
    math.inf,
    math.nan,
]


def code_of(value):
    if math.isnan(value):
        return 7
    nearest = min(range(8), key=lambda code: (abs(TABLE[code] - min(abs(value), 6)), code % 2))
    return nearest + 8 * (math.copysign(1, value) < 0)


def packed(x):
    codes = torch.tensor([code_of(value) for value in x.flatten().tolist()], dtype=torch.uint8).view(x.shape)
    return codes[..., ::2] + 16 * codes[..., 1::2]


def unpacked(pairs):
    pairs = pairs.view(torch.uint8).cpu().long()
    return torch.tensor(TABLE)[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]


def around(x):
    """With both neighbours of each value, and with either sign."""
    x = torch.cat([x, x.nextafter(torch.tensor(0.0)), x.nextafter(torch.tensor(math.inf))])
    return torch.cat([x, -x])


def assert_same_codes(got, want):
    """The sign and payload of a NaN are open."""
    got, want = got.cpu(), want.cpu()
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    same = got.view(torch.uint8) == want.view(torch.uint8)
    assert (same | (got.float().isnan() & want.float().isnan())).all()


def swizzled(scales):
    rows, columns = scales.shape
    result = torch.zeros(-(-rows // 128) * 128, -(-columns // 4) * 4, dtype=torch.uint8)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    tile = r // 128 * (result.shape[1] // 4) + c // 4
    result.view(-1)[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales.view(torch.uint8).cpu()
    return result.view(scales.dtype)


def blocks_with_extremes(rows, columns, block):
    x = torch.randn(rows, columns) * torch.logspace(-4, 3, rows)[:, None]
    x[0, :block] = 0
    for row, value in enumerate(EXTREMES, 1):
        x[row, :block] = x[row, :block].sign() * value
        x[row, block] = value
    return x


def test_every_fp4_code(fused, device):
    def define(fd, x, pairs):
        fd.add_output(fd.ops.cast(x, DataType.Float4_e2m1fn))
        fd.add_output(fd.ops.cast(pairs, DataType.Float))

    x = around(torch.cat([torch.arange(0, 8, 0.25), torch.tensor(EXTREMES)]))
    pairs = torch.arange(256).byte().view(FP4)
    codes, values = fused(define)(x.to(device), pairs.to(device))
    assert codes.dtype is FP4
    assert torch.equal(codes.view(torch.uint8).cpu(), packed(x))
    assert torch.equal(values.cpu().view(torch.int32), unpacked(pairs).view(torch.int32))


def test_sizes_of_single_fp4_values_are_halved(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cast(fd.define_tensor([3, 8], True, DataType.Float4_e2m1fn), DataType.Half))
    pairs = torch.randint(256, (3, 4), device=device).byte().view(FP4)
    assert torch.equal(fd.execute([pairs])[0].cpu(), unpacked(pairs).half())


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("clamps", [True, False], ids=["clamped", "plain"])
def test_quotients_beside_every_tie_round_as_in_eager(fused, device, dtype, clamps):
    limit = torch.finfo(dtype).max
    codes = torch.arange(128).byte().view(dtype).float()
    ties = torch.cat([(codes[1:] + codes[:-1]) / 2, codes])
    scales = torch.cat([around(torch.tensor(EXTREMES)), torch.randn(200).mul(20).exp()])[:, None]
    x = torch.stack([around(torch.cat([ties * scale, torch.tensor(EXTREMES)])) for scale in scales])

    def define(fd, x, scales):
        fd.add_output(fd.ops.cast(fd.ops.clamp(x / scales, -limit, limit) if clamps else x / scales, dtype))

    x, scales = x.to(device), scales.to(device)
    assert_same_codes(
        fused(define)(x, scales)[0],
        (x / scales).clamp(-limit, limit).to(dtype) if clamps else (x / scales).to(dtype),
    )


def quantizer(x, *args, **options):
    with FusionDefinition() as fd:
        for result in fd.ops.nv_block_quantize(*map(fd.from_pytorch, (x, *args)), **options):
            fd.add_output(result)
    return fd


@pytest.mark.parametrize("shape, swizzle", [((20, 48), False), ((128, 64), True), ((130, 48), True)])
def test_nvfp4(device, shape, swizzle):
    x, overall = blocks_with_extremes(*shape, 16).bfloat16(), torch.tensor(1.7)
    blocks = x.float().unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(-1) / 6 * overall).clamp(max=448).to(E4M3)
    factors = torch.where(scales.float() == 0, 0, overall / scales.float())

    inputs = [x.to(device), overall.to(device)]
    fd = quantizer(*inputs, swizzle_block_scales=swizzle)
    assert rebuilt(fd).program == fd.program
    got_values, got_scales = fd.execute(inputs)
    assert torch.equal(got_values.view(torch.uint8).cpu(), packed((blocks * factors[..., None]).flatten(1)))
    assert_same_codes(got_scales, swizzled(scales) if swizzle else scales)


def test_mxfp8(device):
    x = blocks_with_extremes(20, 96, 32)
    blocks = x.unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(-1) / 448).double().log2().ceil().clamp(-127, 127).exp2()
    values, got_scales = quantizer(x, block_size=32, dtype=E4M3).execute([x.to(device)])
    assert got_scales.dtype is E8M0
    torch.testing.assert_close(got_scales.cpu().float().double(), scales, rtol=0, atol=0, equal_nan=True)
    assert_same_codes(values, (blocks / scales[..., None]).float().clamp(-448, 448).to(E4M3).flatten(1))


@pytest.mark.parametrize("swizzle", [False, True])
def test_nvfp4_reads_its_input_once(swizzle):
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    (kernel,) = quantizer(x, swizzle_block_scales=swizzle).explain([x], target="h100").kernels
    assert compile_cubin(kernel.source, 80).spilled_bytes == 0
    assert "cvt.rn.satfinite.e2m1x2.f32" in compile_ptx(kernel.source, 100)
    assert compile_cubin(kernel.source, 100).spilled_bytes == 0


def test_blackwell_unpacks_in_hardware():
    x = torch.empty(4096, dtype=FP4, device="meta")
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cast(fd.from_pytorch(x), DataType.BFloat16))
    (kernel,) = fd.explain([x], target="h100").kernels
    assert "cvt.rn.f16x2.e2m1x2" in compile_ptx(kernel.source, 100)
    assert compile_cubin(kernel.source, 100).spilled_bytes == 0


@pytest.mark.parametrize(
    "message, options",
    [
        ("must be 16", {"block_size": 32}),
        ("must be 32", {"dtype": E4M3}),
        ("no swizzle", {"dtype": E4M3, "block_size": 32, "swizzle_block_scales": True}),
        ("dtype must be", {"dtype": torch.half}),
    ],
)
def test_other_formats_are_refused(message, options):
    with pytest.raises(RuntimeError, match=f"(?s){message}.*test_quantization.py"):
        quantizer(torch.empty(4, 64), **options)


def needs(device, capability):
    if device == "cuda" and torch.cuda.get_device_capability() < capability:
        pytest.skip("the GPU lacks the format")


def assert_near(got, want):
    assert got.shape == want.shape
    assert (got.cpu().float() - want.cpu()).norm() < 5e-3 * want.norm().cpu()


@pytest.mark.parametrize("by_row, has_bias", list(itertools.product([False, True], repeat=2)))
def test_scaled_mm(fused, device, by_row, has_bias):
    needs(device, (9, 0))
    a, b = torch.randn(48, 64, device=device), torch.randn(64, 32, device=device).to(E4M3)
    scales = [torch.rand(shape if by_row else (), device=device) + 0.5 for shape in ((48, 1), (1, 32))]
    extras = [torch.randn(shape, device=device) for shape in ((), (32,), ())] * has_bias

    def define(fd, a, b, *others):
        result, *unused = fd.ops.scaled_mm(fd.ops.cast(a, E4M3), b, *others)
        assert unused == [None, None]
        fd.add_output(result)

    (got,) = fused(define)(a, b, *scales, *extras)
    want = (a.to(E4M3).float() * scales[0]) @ (b.float() * scales[1])
    assert got.dtype is torch.bfloat16
    assert_near(got, extras[0] * want + extras[2] * extras[1] if has_bias else want)


def test_product_of_nvfp4_operands(fused, device):
    def define(fd, x, weight):
        (a, a_scales), (b, b_scales) = (fd.ops.nv_block_quantize(t, None, True) for t in (x, weight))
        fd.add_output(fd.ops.scaled_mm(a, fd.ops.permute(b, [1, 0]), a_scales, b_scales)[0])

    inputs = [torch.randn(rows, 64, device=device) for rows in (130, 32)]
    if device == "cuda" and torch.cuda.get_device_capability() < (10, 0):
        with pytest.raises(RuntimeError, match="fp4 products need a GPU of compute capability 10"):
            fused(define)(*inputs)
        return
    quantized = (quantizer(x).execute([x]) for x in inputs)
    a, b = (unpacked(values) * scales.cpu().float().repeat_interleave(16, 1) for values, scales in quantized)
    assert_near(fused(define)(*inputs)[0], a @ b.T)


@pytest.mark.parametrize("split", "mnk")
def test_scaled_grouped_mm(fused, device, split):
    needs(device, (9, 0))
    ends, groups = [16, 64], [slice(0, 16), slice(16, 64)]
    a, b = (torch.randn((2,) * (split == batched) + (64, 64), device=device).to(E4M3) for batched in "nm")
    by_row = torch.rand((2,) * (split != "m") + (64, 1), device=device) + 0.5
    by_column = torch.rand((2,) * (split != "n") + (1, 64), device=device) + 0.5
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    run = fused(lambda fd, *inputs: fd.add_output(fd.ops.grouped_mm(*inputs, dtype=DataType.BFloat16)[0]))
    x, y = a.float() * by_row, b.float() * by_column
    if split == "m":
        want = torch.cat([x[group] @ y[i] for i, group in enumerate(groups)])
    elif split == "n":
        want = torch.cat([x[i] @ y[:, group] for i, group in enumerate(groups)], 1)
    else:
        want = torch.stack([x[i, :, group] @ y[i, group] for i, group in enumerate(groups)])
    assert_near(run(a, b, offsets, by_row, by_column)[0], want)
