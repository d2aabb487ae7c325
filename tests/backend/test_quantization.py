"""Quantisation under `torch.compile`: eager's bytes, in one pass."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.workloads.quantization import both_ways, mx, nvfp4, swizzled, to_fp8, transposed
from fusionfe.prims import reports

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


def blocks(x, size=128):
    return x.unflatten(-1, (-1, size))


def delayed(x):
    q = (x.float() * 37.1).clamp(-448, 448).to(E4M3)
    return q, q.t().contiguous(), x.abs().amax()


def swizzled_mx(x):
    values, scales = mx(x)
    return values, swizzled(scales)


def rounded_by_noise(x):
    noise = torch.arange(x.numel(), device=x.device, dtype=torch.int32).view(x.shape) * 40503 & 0xFFFF
    return (((x.float() * 1.3).view(torch.int32) + noise & -65536).view(torch.float32).bfloat16(),)


def moves(x):
    q, index = x.to(E4M3), torch.arange(x.shape[0], device=x.device).flip(0)
    q = torch.where(x > 0, q[index], q)
    return torch.cat([q, x.view(E4M3)], 1), x.abs().to(E8M0).float()


# With the kernels that each may take. A maximum over all is finished by a second one.
RECIPES = {
    "rows": (lambda x: to_fp8(x.relu(), -1), 1),
    "columns": (lambda x: to_fp8(x, 0), 1),
    "1x128": (lambda x: to_fp8(blocks(x), -1), 1),
    "128x128": (lambda x: to_fp8(x.view(-1, 128, 2, 128), (1, 3)), 1),
    "both ways": (both_ways(lambda x: to_fp8(blocks(x), -1)), 1),
    "mx both ways": (both_ways(mx), 1),
    "mx down columns": (transposed(mx), 1),
    "delayed": (delayed, 2),
    "mx": (swizzled_mx, 1),
    "nvfp4": (nvfp4, 1),
    "noise": (rounded_by_noise, 1),
    "moves": (moves, 2),
}


def as_bytes(x):
    return x.reshape(-1).view(torch.uint8) if x.dtype is not FP4 else x.view(torch.uint8)


@pytest.mark.parametrize("name", RECIPES)
def test_bytes_are_eagers(compiled, device, name):
    function, kernels = RECIPES[name]
    x = (torch.randn(128, 256, device=device) * torch.logspace(-3, 1.5, 256, device=device)).bfloat16()
    x[3, :128] = 0
    with reports() as found:
        results = compiled(function)(x)
    for got, want in zip(results, function(x), strict=True):
        assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
        assert torch.equal(as_bytes(got), as_bytes(want))
    assert not found[0].left_to_aten
    (definition,) = found[0].definitions
    assert len(definition.explain([x], target="h100").kernels) <= kernels


@pytest.mark.parametrize("quantise", [lambda x: to_fp8(blocks(x), -1), nvfp4], ids=["fp8", "fp4"])
def test_a_norm_shares_the_kernel(compiled, quantise):
    x = torch.randn(64, 1024).bfloat16()
    with reports() as found:
        compiled(lambda x: quantise(F.rms_norm(x, [1024])))(x)
    assert len(found[0].definitions[0].explain([x], target="h100").kernels) == 1


@pytest.mark.parametrize("width", [512, 1160])
def test_rows_that_are_centred_first(compiled, device, width):
    def function(x):
        return to_fp8(x - x.amin(-1, keepdim=True), -1)

    x = torch.randn(1100 if device == "cuda" else 140, width, device=device).bfloat16()
    for got, want in zip(compiled(function)(x), function(x), strict=True):
        assert torch.equal(as_bytes(got), as_bytes(want))


def test_gradients_of_a_gate_are_quantised_with_no_temporary(compiled):
    def function(grad, gate, up):
        return [to_fp8(y, (0, 1))[0] for y in (grad * F.silu(gate), grad * up * gate.sigmoid())]

    with reports() as found:
        compiled(function)(*torch.randn(3, 64, 256).bfloat16())
    assert "allocate bfloat16" not in found[0].explain()[0].stages["executable"]


def test_views_of_another_dtype_share_memory(compiled, device):
    def function(x):
        bits = x.view(torch.int32)
        x.mul_(2)
        bits[0] &= 0x7FFFFFFF
        return bits, bits.view(torch.uint8)[:, 3::4] + 1

    ours = compiled(function, dynamic=True)
    for rows in (4, 4, 4, 9):
        x = torch.randn(rows, 6, device=device)
        twin = x.clone()
        got = ours(x)
        torch.testing.assert_close((*got, x), (*function(twin), twin), rtol=0, atol=0)
        assert got[0].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("seen_as", [E4M3, torch.uint8], ids=str)
def test_an_fp8_cache_is_updated_in_place(compiled, device, seen_as):
    def update(cache, x, index):
        cache.view(seen_as)[index] = x.to(E4M3).view(seen_as)

    cache, x = torch.zeros(512, 32, device=device).to(E4M3), torch.randn(2, 32, device=device)
    twin, index = cache.clone(), torch.tensor([7, 3], device=device)
    with reports() as found:
        compiled(update)(cache, x, index)
    update(twin, x, index)
    assert torch.equal(as_bytes(cache), as_bytes(twin))
    assert not found[0].left_to_aten
    assert not any("512" in report.stages["loop nests"].split(":")[0] for report in found[0].explain())


def test_scaled_mm_gets_its_layouts_from_the_quantising_kernels(compiled, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the GPU lacks fp8")

    def function(x, weight, scale):
        a, b = ((t * scale).to(E4M3) for t in (x, weight))
        return torch._scaled_mm(a, b.t().contiguous().t(), scale, scale, out_dtype=torch.bfloat16).relu()

    inputs = [torch.randn(shape, device=device) for shape in ((32, 64), (64, 48), ())]
    with reports() as found:
        torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
    assert [x.op for x in found[0].left_to_aten] == ["aten._scaled_mm"]
    (report,) = found[0].explain()
    assert len(report.kernels) <= 3
