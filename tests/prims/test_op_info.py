"""The ops that we lower, forward and backward, against eager on the samples of torch's OpInfo database.

By default a seeded share runs: three samples of each op on a GPU, and of some of the ops without one.
FUSIONFE_OPINFO_SAMPLES=N runs every op on N samples of each dtype, and FUSIONFE_OPINFO_SAMPLES=all on all.
"""

import functools
import os
import random
import tomllib
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from fusionfe.prims import make_traced, reports

NAMES = {
    k: v.split() for k, v in tomllib.loads(Path(__file__).with_name("op_info_names.toml").read_text()).items()
}
ASKED = os.environ.get("FUSIONFE_OPINFO_SAMPLES")
SHARES = {"reference": 3, "emulator": 8, "cuda": 1}  # one op in this many
OTHER_DTYPES = [
    torch.bfloat16,
    torch.int64,
    torch.float16,
    torch.int32,
    torch.bool,
    torch.float64,
    torch.uint8,
    torch.complex64,
]
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
TOLERANCES |= {dtype.to_complex(): TOLERANCES[dtype] for dtype in (torch.float32, torch.float64)}
EXCUSES = (
    "empty tensor",
    "window has more",
    "more than one value",
    "pools integers",
    "float32 and float64 only",
    "it runs on cpu",
    "it gives no tensor",  # a check of the operands, as eager makes
)

pytestmark = pytest.mark.filterwarnings("ignore")


@functools.cache
def database():
    # The import would otherwise forbid all later tests to set torch.backends' flags.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def chosen_samples(op, device):
    """float32 and one other dtype that the op supports, or as many as asked for."""
    rng = random.Random(op.full_name)
    dtypes = [dtype for dtype in [torch.float32, *OTHER_DTYPES] if op.supports_dtype(dtype, device)]
    if "bilinear" in op.full_name:  # torch's tracing rounds uint8 images otherwise than its kernel.
        dtypes = [dtype for dtype in dtypes if dtype.is_floating_point]
    reals = [dtype for dtype in dtypes if not dtype.is_complex]
    some = [*reals[:1], *rng.sample(reals[1:], min(1, len(reals[1:])))]
    some += dtypes[len(reals) :] if op.full_name in NAMES["complex"] else []
    for dtype in dtypes if ASKED else some:
        is_inexact = dtype.is_floating_point or dtype.is_complex
        grad = op.supports_autograd and is_inexact and dtype in op.supported_backward_dtypes(device)
        samples = list(op.sample_inputs(device, dtype, requires_grad=grad))
        count = (
            len(samples) if ASKED == "all" else min(int(ASKED or 1 + (dtype == torch.float32)), len(samples))
        )
        yield from ((dtype, sample) for sample in rng.sample(samples, count))


def results_and_gradients(op, *arguments):
    x, args, kwargs = arguments
    results = tree_leaves(op.op(x, *args, **kwargs))
    wanted = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and t.requires_grad]
    roots = [t for t in results if isinstance(t, torch.Tensor) and t.requires_grad]
    if not roots or not wanted:
        return results
    # Multiples of 1/4 are the same in every dtype.
    seeds = [
        (torch.arange(t.numel(), device=t.device) % 7 / 4 - 0.5).reshape(t.shape).to(t.dtype) for t in roots
    ]
    seeds = [seed * (1 - 0.5j) if seed.is_complex() else seed for seed in seeds]
    return results + [
        g for g in torch.autograd.grad(roots, wanted, seeds, allow_unused=True) if g is not None
    ]


def fresh(sample, widen=None):
    """Copies of the sample's arguments, with float32 in place of the dtype `widen`."""

    def copy(x):
        if not isinstance(x, torch.Tensor):
            return torch.float32 if widen and x is widen else x
        if x.dtype is widen:
            return x.detach().float().requires_grad_(x.requires_grad)
        return x if x.requires_grad or x._base is not None else x.clone()

    return tree_map(copy, (sample.input, sample.args, sample.kwargs))


def remove_ties(x):
    """Their order is unspecified. Tells whether the dtype has enough values."""
    x.detach().copy_(torch.randperm(x.numel()).view(x.shape) - x.numel() // 2)
    return len(x.detach().double().unique()) == x.numel()


def assert_as_good(got, want, exact, dtype):
    if not isinstance(want, torch.Tensor) or not (want.is_floating_point() or want.is_complex()):
        return torch.testing.assert_close(got, want, rtol=0, atol=0)
    rtol = atol = max(TOLERANCES[want.dtype], TOLERANCES.get(dtype, 0))
    if exact is not None and got.shape == want.shape and want.numel():
        # In 16 bits eager rounds more often than we do. So an element may be near eager's or the float32
        # result, and may be off by a rounding of the largest terms, unless eager overflowed on the way.
        atol = max(atol, torch.finfo(dtype).eps * want.abs().nan_to_num(0, 0, 0).max().item())
        is_near = torch.isclose(got.cdouble(), exact.cdouble(), rtol=rtol, atol=atol, equal_nan=True)
        want = torch.where(is_near | (exact.isfinite() & ~want.isfinite()), got.to(want.dtype), want)
    return torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", NAMES["fused"] + NAMES["mixed"])
def test_matches_eager(name, backend, device):
    if not ASKED and zlib.crc32(name.encode()) % SHARES[backend]:
        pytest.skip("not in the seeded share")
    if name not in database():
        pytest.skip(f"torch {torch.__version__} has no such entry")
    run = functools.partial(results_and_gradients, database()[name])
    for dtype, sample in chosen_samples(database()[name], device):
        if name == "_softmax_backward_data" and sample.args[0].dtype != dtype:
            continue  # Eager refuses this sample.
        if name == "__rmod__" and not dtype.is_floating_point:
            sample.input[sample.input == 0] = 1  # Eager has no defined remainder by zero.
        if name == "logcumsumexp" and dtype.itemsize == 2 and sample.input.abs().max() > 1000:
            continue  # torch's backward exponentiates differences of such values, rounded to 16 bits.
        if name in ("complex", "view_as_complex") and dtype == torch.float16:
            continue  # complex32 is left to ATen.
        if name == "index_fill" and torch.__version__ < "2.13" and torch.is_tensor(sample.args[-1]):
            continue  # torch cannot trace the size of the `_unique` in that value's gradient.
        if name == "renorm" and dtype.is_complex and sample.args[0] == torch.inf:
            continue  # Eager's gradient is NaN: it compares magnitudes that it has rounded differently.
        is_unstable = name in ("topk", "sort", "argsort", "msort") and not sample.kwargs.get("stable")
        if is_unstable and not remove_ties(sample.input):
            continue
        want = run(*fresh(sample))
        if not any(isinstance(x, torch.Tensor) and x.device.type == device for x in (sample.input, *want)):
            continue  # A factory that was given no device.
        exact = run(*fresh(sample, dtype)) if dtype in (torch.float16, torch.bfloat16) else [None] * len(want)
        with reports() as found:
            got = make_traced(run)(*fresh(sample))
        # A GPU scans in another order than eager, which beside large values shows in the third digit.
        is_gpu_scan = (name, device, dtype) == ("logcumsumexp", "cuda", torch.float32)
        try:
            if is_gpu_scan and sample.input.abs().max() > 1000:
                truth = run(sample.input.detach().double().requires_grad_(), sample.args, sample.kwargs)
                for ours, eagers, true in zip(got, want, truth, strict=True):
                    assert (ours - true).norm() <= 2 * (eagers - true).norm() + 1e-4
            else:
                for results in zip(got, want, exact, strict=True):
                    assert_as_good(*results, dtype)
            if name in NAMES["complex" if dtype.is_complex else "fused"]:
                assert not [x for x in found[0].left_to_aten if not any(e in x.reason for e in EXCUSES)]
        except AssertionError as error:
            error.add_note(f"{dtype}: {sample.summary()}")
            raise
