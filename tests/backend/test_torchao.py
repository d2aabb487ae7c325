"""torchao as a client, where it is installed: its float8 training and its MX casts."""

import pytest
import torch

from fusionfe.prims import reports

pytest.importorskip("torchao")
pytestmark = pytest.mark.filterwarnings("ignore")

FORMATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2]


def assert_same_bytes(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))


def spread(device):
    x = torch.randn(128, 256, device=device) * torch.logspace(-6, 3, 128, device=device)[:, None]
    return x.index_fill(0, torch.tensor(3, device=device), 0).bfloat16()


@pytest.mark.parametrize("mode", ["FLOOR", "RCEIL", "EVEN"])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_mx_casts(compiled, device, dtype, mode):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    def cast(x):
        return to_mx(x, dtype, 32, ScaleCalculationMode[mode], is_swizzled_scales=mode == "RCEIL")

    x = spread(device)
    with reports() as found:
        assert_same_bytes(compiled(cast)(x), cast(x))
    assert not found[0].left_to_aten
    assert [len(report.kernels) for report in found[0].explain()] == [1]


def test_mx_casts_still_leave_their_clamp_to_the_compiler(compiled):
    """Once they do not, `workarounds/saturation.py` can go."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    x = torch.full((1, 32), 1.99)
    assert (
        torch.compile(lambda x: to_mx(x, torch.float8_e5m2, 32), backend="eager")(x)[1].float().isinf().all()
    )


def test_nvfp4_cast(compiled, device):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    x = spread(device)
    with reports() as found:
        assert_same_bytes(compiled(nvfp4_quantize)(x), nvfp4_quantize(x))
    assert not found[0].left_to_aten
