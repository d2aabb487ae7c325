"""Sorts and top-k give what a stable sort in torch gives."""

import pytest
import torch

from tests.executor.test_schedules import recorded

BF16, F32 = torch.bfloat16, torch.float32


def awkward(shape, dtype, device):
    """With ties, and whichever of NaN, the infinities and -0.0 the dtype has."""
    x = (torch.randn(shape) * 20).round()
    if dtype.is_floating_point:
        for value in (torch.nan, torch.inf, -torch.inf, -0.0):
            x[torch.rand(shape) < 4 / max(shape)] = value
    return x.to(dtype).to(device)


def assert_ranked(got, x, dim, descending, count):
    values, indices = (
        y.narrow(dim, 0, count) for y in x.cpu().sort(dim=dim, descending=descending, stable=True)
    )
    torch.testing.assert_close(got[0].cpu(), values, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[1].cpu(), indices)
    assert torch.equal(got[0].cpu().signbit()[values == 0], values.signbit()[values == 0])


@pytest.fixture
def device(backend, device):
    if backend == "reference":
        pytest.skip("ATen's top-k breaks ties in its own way")
    return device


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "descending"),
    [
        ((70, 3), 1, F32, False),
        ((9, 256), 1, F32, True),
        ((5, 100), 1, BF16, False),
        ((5, 100), 1, BF16, True),
        ((2, 777), 1, torch.float16, False),
        ((50, 6), 0, torch.float64, True),
        ((3, 300), 1, torch.int64, False),
        ((3, 40), 1, torch.int8, True),
        ((2, 4001), 1, F32, True),
        ((3000,), 0, BF16, False),
        ((1500, 3), 0, torch.float64, False),
    ],
    ids=str,
)
def test_sort(device, shape, dim, dtype, descending):
    x = awkward(shape, dtype, device)
    fd = recorded(lambda fd, x: [fd.add_output(y) for y in fd.ops.sort(x, dim, descending)], [x])
    assert len(fd.explain([x]).kernels) == 1
    assert_ranked(fd.execute([x]), x, dim, descending, shape[dim])


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "largest"),
    [
        ((37, 128), 8, F32, True),
        ((5, 60), 1, BF16, True),
        ((3, 900), 5, F32, False),
        ((4, 200), 50, F32, True),
        ((2, 4000), 2500, F32, True),
        ((2, 20_011), 50, F32, True),
        ((2, 20_011), 20, BF16, False),
        ((1, 30_000), 3, torch.int32, False),
    ],
    ids=str,
)
def test_topk(device, shape, k, dtype, largest):
    x = awkward(shape, dtype, device)
    fd = recorded(lambda fd, x: [fd.add_output(y) for y in fd.ops.topk(x, k, 1, largest)], [x])
    assert not fd.explain([x]).library_calls
    assert_ranked(fd.execute([x]), x, 1, largest, k)


def test_the_least_of_a_row_that_is_nearly_all_nan(device):
    x = torch.full((1, 20_000), torch.nan, device=device)
    x[0, 19_000], x[0, 9_000] = torch.inf, 3
    fd = recorded(lambda fd, x: [fd.add_output(y) for y in fd.ops.topk(x, 4, 1, False)], [x])
    assert_ranked(fd.execute([x]), x, 1, False, 4)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_code_of_an_8_bit_float(device, dtype):
    """Among them are NaNs with the sign bit set, which ATen's sort on a GPU puts first."""
    x = torch.randperm(256).to(torch.uint8).view(dtype).to(device)
    fd = recorded(lambda fd, x: [fd.add_output(y) for y in fd.ops.sort(x, 0)], [x])
    assert not fd.explain([x]).library_calls
    values, indices = fd.execute([x])
    assert_ranked((values.float(), indices), x.float(), 0, False, 256)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 32_768), F32), ((200, 15_000), BF16), ((2, 15_001), torch.int64)]
)
def test_rows_that_fill_a_cluster(shape, dtype):
    x = awkward(shape, dtype, "cuda")
    fd = recorded(lambda fd, x: [fd.add_output(y) for y in fd.ops.sort(x, 1)], [x])
    assert not fd.explain([x], target="h100").library_calls
    assert_ranked(fd.execute([x]), x, 1, False, shape[1])


def test_a_long_row_goes_to_aten():
    x = torch.empty(2, 100_000, device="meta")
    assert recorded(lambda fd, x: fd.add_output(fd.ops.argsort(x, 1)), [x]).explain([x]).library_calls == [
        "argsort"
    ]
