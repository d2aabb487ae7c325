"""Helpers for tests that compare a compiled function with eager."""

import pytest
import torch

# For tests of what happens around the kernels, to which emulating those would add only time.
without_emulator = pytest.mark.parametrize(
    "backend",
    [
        "reference",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
    indirect=True,
)


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(*shape, device=device).to(dtype).requires_grad_()


def ramp(like):
    """A fixed, non-uniform, contiguous gradient for `like`."""
    steps = torch.arange(like.numel(), device=like.device, dtype=torch.float32)
    return steps.cos().reshape(like.shape).to(like.dtype)


def with_grads(fn, module=None):
    """Extends fn to return its result followed by the gradients of its arguments and of `module`."""

    def run(*args):
        out = fn(*args)
        wanted = [a for a in args if isinstance(a, torch.Tensor) and a.requires_grad]
        wanted += list(module.parameters()) if module else []
        return (out, *torch.autograd.grad(out, wanted, ramp(out)))

    return run


def assert_as_eager(scenario, tol=1e-4, **options):
    """`scenario(wrap)` runs once with functions as they are, and once with them compiled."""
    results = []
    torch.compiler.reset()
    for wrap in (lambda fn: fn, lambda fn: torch.compile(fn, backend="fusionfe", **options)):
        torch.manual_seed(0)
        results.append(scenario(wrap))
    torch.compiler.reset()
    torch.testing.assert_close(results[1], results[0], rtol=tol, atol=tol)
