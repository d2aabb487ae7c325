"""`python -m fusionfe`: says what is installed, runs one kernel, and tells how to mend what is missing."""

import platform
import sys
import textwrap
import warnings
from collections.abc import Callable
from importlib import metadata

import torch

from fusionfe import FusionDefinition, __version__
from fusionfe.executor.runtime import cuda_runtime, disk_cache, emulator_available, nvrtc
from fusionfe.explain import words


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _gpus() -> str:
    if torch.version.hip:
        raise RuntimeError("This is a ROCm build of torch, and fusionfe's kernels need an NVIDIA GPU.")
    if not torch.version.cuda:
        raise RuntimeError(
            "This build of torch has no CUDA. For a GPU, install one from pytorch.org that does."
        )
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"torch sees none. Check that `nvidia-smi` shows a GPU and CUDA {torch.version.cuda} or newer, "
            "and that CUDA_VISIBLE_DEVICES does not hide it."
        )
    target, others = cuda_runtime(torch.cuda.current_device()).target, torch.cuda.device_count() - 1
    first = f"{target.name}, sm_{target.arch}, {target.sms} SMs, about {words.size(target.bandwidth)}/s"
    return first + f"; and {others} more" * bool(others)


def _bindings() -> str:
    version, wanted = _version("cuda-bindings"), (torch.version.cuda or "").partition(".")[0]
    if version is None:
        raise RuntimeError(f"Run `pip install 'cuda-bindings=={wanted or 13}.*'`.")
    if wanted and version.partition(".")[0] != wanted:
        raise RuntimeError(
            f"{version} does not match torch's CUDA {wanted}. Run `pip install 'cuda-bindings=={wanted}.*'`."
        )
    return version


def _emulator() -> str:
    if not emulator_available():
        raise RuntimeError(
            "It runs kernels without a GPU, and needs Linux and g++ (or a compiler named in CXX)."
        )
    return "available"


def _cache() -> str:
    try:
        folder = disk_cache.checked_folder()
    except OSError as error:
        raise RuntimeError(f"{error}. Set FUSIONFE_CACHE_DIR to a folder of your own.") from error
    sizes = [path.stat().st_size for path in folder.glob("*/*")]
    return f"{folder}, {words.count(len(sizes), 'file')}, {words.size(sum(sizes))}"


def _displays() -> str:
    versions = {name: _version(name) for name in ("pygraphviz", "pygments")}
    if not all(versions.values()):
        raise RuntimeError(
            "For graphs and highlighting, run `pip install '.[notebook]'` in fusionfe's folder."
        )
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _kernel() -> str:
    backend = "cuda" if torch.cuda.is_available() else "emulator" if emulator_available() else "reference"
    x = torch.randn(64, 1000, device="cuda" if backend == "cuda" else "cpu")
    with FusionDefinition() as fd:
        terms = fd.ops.exp(fd.from_pytorch(x))
        fd.add_output(terms / fd.ops.sum(terms, [1], keepdim=True))
    torch.testing.assert_close(fd.execute([x], backend), [x.softmax(1)])
    where = {"cuda": "on the GPU", "emulator": "in the emulator", "reference": "as ATen ops, with no kernel"}
    return f"a softmax ran {where[backend]}, and matches torch"


def _show(name: str, check: Callable[[], str], verdict: str = "MISSING") -> bool:
    try:
        text, passed = check(), True
    except Exception as error:
        advice = textwrap.fill(str(error), 80, break_long_words=False, break_on_hyphens=False)
        text, passed = f"{verdict}. {advice}".replace("\n", "\n" + " " * 15), False
    print(f"{name:<15}{text}", flush=True)
    return passed


def main() -> int:
    """Returns 1 if the kernel fails."""
    _show("fusionfe", lambda: __version__)
    _show("Python", platform.python_version)
    _show("torch", lambda: str(torch.__version__))
    if sys.platform != "darwin":  # Neither exists for macOS.
        _show("cuda-bindings", _bindings)
        _show("NVRTC", lambda: ".".join(map(str, nvrtc.version())))
    _show("GPU", _gpus, "none")
    _show("emulator", _emulator)
    _show("displays", _displays)
    _show("cache", _cache, "UNUSABLE")
    with warnings.catch_warnings(action="ignore"):  # They would repeat the lines above.
        return int(not _show("kernel", _kernel, "FAILED"))


if __name__ == "__main__":
    sys.exit(main())
