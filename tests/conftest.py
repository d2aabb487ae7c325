"""Fixtures for all tests. Eager PyTorch is the oracle."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

os.environ.setdefault("FUSIONFE_VERIFY", "1")  # before fusionfe reads it

from fusionfe import FusionDefinition
from fusionfe.executor.runtime import emulator_available, emulator_runtime, target_named
from fusionfe.options import CompilerOptions

BACKENDS = [
    "reference",
    pytest.param(
        "emulator", marks=pytest.mark.skipif(not emulator_available(), reason="needs a C++ compiler")
    ),
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("FUSIONFE_CACHE_DIR"):
            patch.setenv("FUSIONFE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs the test once for each backend, which it makes the default."""
    monkeypatch.setenv("FUSIONFE_BACKEND", request.param)
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend == "cuda" else "cpu"


@pytest.fixture(params=BACKENDS[1:])
def hopper(request, monkeypatch):
    """A `device`, and `options` that generate every large product, for four SMs of an H100."""
    target = replace(target_named("h100"), sms=4)
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    options = CompilerOptions(fused_products=True, prices_products=False, planned_for=target)
    monkeypatch.setenv("FUSIONFE_BACKEND", request.param)
    monkeypatch.setattr("fusionfe.options.DEFAULT", options)
    monkeypatch.setattr("fusionfe.executor.dispatch.emulator_runtime", lambda: emulator_runtime(target))
    return SimpleNamespace(device="cuda" if request.param == "cuda" else "cpu", options=options)


@pytest.fixture
def compiled():
    """torch.compile with fusionfe as its backend; falling back to eager is an error."""
    torch.compiler.reset()
    yield lambda fn, **options: torch.compile(fn, backend="fusionfe", fullgraph=True, **options)
    torch.compiler.reset()


def _fused(define, static_sizes=False):
    recorded = []

    def run(*args):
        if not recorded:
            with FusionDefinition() as fd:
                define(fd, *[fd.from_pytorch(a, static_sizes=static_sizes) for a in args])
            recorded.append(fd)
        return recorded[0].execute(list(args))

    return run


@pytest.fixture
def fused():
    """fused(define) records define(fd, *tensors) on its first call and reuses that definition afterwards."""
    return _fused


def _as_list(result):
    if result is None:
        return []
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _compare(what, got, want, exact, tol):
    if exact or not want.is_floating_point():
        rtol, atol = 0, 0
    elif tol is not None:
        rtol, atol = tol, tol
    elif want.dtype == torch.float32:
        rtol, atol = 1e-4, 1e-5
    else:
        rtol, atol = None, None
    torch.testing.assert_close(
        got, want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
    if exact and want.is_floating_point():
        zero = want == 0
        assert torch.equal(got.signbit()[zero], want.signbit()[zero]), f"{what}: sign of zero"


def _check(run, eager, make, *, exact=False, tol=None):
    torch.manual_seed(1)
    args = _as_list(make())
    torch.manual_seed(1)
    eager_args = _as_list(make())

    want = _as_list(eager(*eager_args))
    got = _as_list(run(*args))

    assert len(got) == len(want), f"{len(got)} outputs, expected {len(want)}"
    for i, (g, w) in enumerate(zip(got, want)):
        _compare(f"output {i}", g, w, exact, tol)
    for i, (g, w) in enumerate(zip(args, eager_args)):
        if isinstance(w, torch.Tensor):
            _compare(f"input {i}", g, w, exact, tol)
            assert g.stride() == w.stride(), f"input {i}: strides changed"
            if w._base is not None:
                _compare(f"memory around input {i}", g._base, w._base, exact, tol)
    return got, args


@pytest.fixture
def check():
    """check(run, eager, make) compares outputs, inputs and the tensors the inputs are views of.

    make() is called once for each side, so strides, offsets and aliasing are the same on both.
    exact=True also compares the sign of zeros. Returns the outputs and arguments of run.
    """
    return _check
