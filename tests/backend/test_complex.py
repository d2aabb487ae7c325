"""Complex numbers under `torch.compile`."""

import pytest
import torch

from fusionfe.prims import reports


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)


def mixed(x, turns):
    z = torch.polar(x[..., ::2].abs() + 1, x[..., 1::2]) / (turns[:, None].conj() + 2j)
    return z.abs() * z.angle() + (z * z.conj()).sum(-1, keepdim=True).real + z.exp().imag


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [rotary, mixed])
def test_forward_and_backward_are_fused(compiled, device, function, dynamic):
    def results(function):
        y = function(x, turns)
        return y, *torch.autograd.grad(y, (x, turns), torch.ones_like(y).cumsum(-1))

    x = torch.randn(2, 5, 3, 16, device=device, requires_grad=True)
    turns = torch.randn(5, 8, dtype=torch.complex64, device=device).mul(0.3).requires_grad_()
    with reports() as found:
        got = results(compiled(function, dynamic=dynamic))
    torch.testing.assert_close(got, results(function), rtol=1e-4, atol=1e-3)
    assert [report.left_to_aten for report in found] == [(), ()]


def test_rotary_embedding_is_one_kernel_of_whole_vectors(compiled):
    x, turns = torch.randn(2, 64, 4, 128).bfloat16(), torch.randn(64, 64, dtype=torch.complex64)
    with reports() as found:
        compiled(rotary)(x, turns)
    (definition,) = found[0].definitions
    (kernel,) = definition.explain([x, turns], target="h100").kernels
    assert "load_vector<8>" in kernel.source
    assert "load(" not in kernel.source


def conjugate_operand(z):
    return z.conj() * 2, z.conj(), torch.view_as_real(z.conj().resolve_conj())


def write_to_a_part(z):
    before = z.real * 1
    z.imag.mul_(2)
    return before + z.imag, torch.view_as_real(z)


def write_to_the_conjugate(z):
    z.conj().add_(1j)
    return (z + 1,)


def beside_an_fft(z):
    return (torch.fft.ifft(torch.fft.fft(z * z.conj()) * z).real + 1,)


@pytest.mark.parametrize(
    "function", [conjugate_operand, write_to_a_part, write_to_the_conjugate, beside_an_fft]
)
def test_views_and_writes(compiled, device, function):
    ours = compiled(function)
    for _ in range(3):
        z = torch.randn(4, 6, dtype=torch.complex64, device=device)
        twin = z.clone()
        torch.testing.assert_close((*ours(z), z), (*function(twin), twin), rtol=1e-4, atol=1e-4)
