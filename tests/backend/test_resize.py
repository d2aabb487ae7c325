"""Resizes read the pixels that eager reads, in each mode and for every factor."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from fusionfe.prims import make_traced
from tests.backend.scenarios import assert_as_eager, leaf, with_grads, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


def test_nearest_that_leaves_one_size_unchanged(device, compiled, check):
    """A fractional factor that rounds to the old size picks the pixels that eager picks."""

    def fn(x):
        return F.interpolate(x, scale_factor=(1.2, 1.75), mode="nearest")

    check(compiled(fn), fn, lambda: torch.randn(1, 2, 4, 8, device=device), exact=True)


def test_by_a_reciprocal_factor_with_dynamic_length(device, compiled, check):
    """Shrinking audio by 1/hop gives eager's length when the length is symbolic."""

    def fn(x):
        return F.interpolate(x, scale_factor=1 / 300, mode="linear")

    run = compiled(fn, dynamic=True)
    for frames in (7, 396, 41):
        check(run, fn, lambda: torch.randn(1, 2, frames * 300, device=device), tol=2e-2)


def test_features_to_a_length_given_per_call(device, compiled, check):
    """Input and output lengths both change from call to call."""

    def fn(x, length):
        return F.interpolate(x.mT, size=length, mode="linear", align_corners=True).mT

    run = compiled(fn)
    for old, new in [(20, 13), (17, 11), (9, 30), (14, 1)]:
        check(with_grads(run), with_grads(fn), lambda: (leaf(1, old, 6, device=device), new))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_grid_sample_keeps_coordinate_precision(device, compiled, dtype):
    """Sampling a wide image is as close to the float64 answer as eager's float32 one, rounded."""

    def fn(image, grid):
        return F.grid_sample(image, grid, align_corners=False, padding_mode="border")

    image = torch.randn(1, 2, 6, 300, device=device).to(dtype)
    grid = (torch.rand(1, 5, 40, 2, device=device) * 2.2 - 1.1).to(dtype)
    exact = fn(image.double(), grid.double())
    allowed = max(2 * (fn(image, grid) - exact).abs().max().item(), 1e-2 if dtype != torch.float32 else 1e-4)
    assert (compiled(fn)(image, grid) - exact).abs().max().item() <= allowed


def test_side_is_the_root_of_a_dynamic_size(device, compiled, check):
    """A side length worked out with a square root follows the number of pixels."""

    def fn(x):
        side = int(math.sqrt(x.shape[1] // 3))
        faces = x.reshape(x.shape[0], 3, side, side)
        return torch.cat([faces.roll(1, 1)[:, :, -1:], faces, faces.roll(-1, 1)[:, :, :1]], 2) * 2

    run = compiled(fn)
    for side in (8, 4, 6):
        check(run, fn, lambda: torch.randn(2, 3 * side * side, device=device))


FACTORS = {
    "nearest": [(1, 41), (1, 1.2), (2, (2.1, 1.1)), (2, (3, 47)), (3, (1.1, 2, 0.7))],
    "nearest-exact": [(1, 41), (1, 1.2), (2, (2.1, 0.6)), (2, (2, 3))],
    "linear": [(1, 1.2), (1, 2.1)],
    "bilinear": [(2, (1.2, 1.1)), (2, (1.2, 2.6))],
    "bicubic": [(2, (1.2, 1.1)), (2, (0.6, 2.1))],
    "trilinear": [(3, (1.2, 1.7, 1))],
    "area": [(2, (1.2, 0.6))],
}


@pytest.mark.parametrize(
    "mode, dynamic", [*((mode, False) for mode in FACTORS), ("nearest", True), ("linear", True)]
)
def test_factors_that_aten_treats_apart(device, compiled, check, mode, dynamic):
    """It ignores some factors where the size comes out equal or doubled, and 1/41 is too small in float32."""
    for rank, factor in FACTORS[mode][: 1 if dynamic else None]:

        def fn(x):
            return F.interpolate(x, scale_factor=factor, mode=mode)

        torch.compiler.reset()
        run = compiled(fn)
        for size in (4, 11)[: 1 + dynamic]:
            check(
                with_grads(run), with_grads(fn), lambda: leaf(2, 3, *[size] * rank, device=device), tol=1e-4
            )


SPELLINGS = {
    "module": nn.Upsample(scale_factor=(1.2, 41)),
    "deprecated": lambda x: F.upsample_nearest(x, scale_factor=(1.2, 41)),
    "op": lambda x: torch.ops.aten.upsample_nearest2d(x, None, [1.2, 41.0]),
    "overload": lambda x: torch.ops.aten.upsample_bilinear2d.default(
        x, [4, 4], False, scales_w=1.2, scales_h=1.1
    ),
    "checkpoint": lambda x: checkpoint(lambda t: F.interpolate(t, None, 1.2), x, use_reentrant=False),
    "vmap": lambda x: torch.vmap(lambda t: F.interpolate(t, scale_factor=(1.2, 41)))(x[:, None]),
    "jvp": lambda x: torch.func.jvp(lambda t: F.interpolate(t.sin(), scale_factor=1.2), (x,), (x * 2,))[1],
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling(device, compiled, check, name):
    fn = SPELLINGS[name]
    check(with_grads(compiled(fn)), with_grads(fn), lambda: leaf(2, 3, 4, 4, device=device), tol=1e-4)


@pytest.mark.parametrize("dtype, mode", [(torch.uint8, "bilinear"), (torch.float64, "nearest")], ids=str)
def test_dtypes_with_kernels_of_their_own(device, compiled, check, dtype, mode):
    if device == "cuda" and dtype == torch.uint8:
        pytest.skip("eager has no such kernel")

    def fn(x):
        return F.interpolate(x, size=(82, 94), mode=mode)

    check(compiled(fn), fn, lambda: torch.randint(256, (1, 3, 6, 14), device=device).to(dtype), exact=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_traced_function_reads_the_same_pixels(device, check, mode):
    fn = with_grads(nn.Upsample(scale_factor=(1.2, 41), mode=mode))
    check(make_traced(fn), fn, lambda: leaf(2, 3, 4, 4, device=device), tol=1e-3)


def test_second_derivative(device):
    def scenario(wrap):
        x = leaf(1, 2, 4, 4, device=device)
        y = wrap(lambda x: F.interpolate(x.sin(), scale_factor=(1.2, 1.7), mode="bilinear").square())(x)
        return grad(grad(y.sum(), x, create_graph=True)[0].square().sum(), x)

    assert_as_eager(scenario, 1e-3)
