"""CUDA text to a cubin. This needs neither a GPU nor a driver."""

import functools
import re
import struct
from dataclasses import dataclass
from typing import Any

from fusionfe.executor.runtime.disk_cache import cached
from fusionfe.executor.runtime.sources import BATCH_INVARIANT, CompileError, headers_of, macro_options
from fusionfe.executor.runtime.stats import counts

_FIGURES = struct.Struct("<II")  # They come before the image in the cache.
_TEGRA_ARCHS = (72, 87, 101)  # Their code runs on no other chip.


@dataclass(frozen=True)
class Cubin:
    image: bytes
    registers: int
    spilled_bytes: int  # local memory a thread: spills, and arrays that could not stay in registers


def _compatible_arch(arch: int) -> int:
    """The newest that NVRTC knows whose code runs on sm_<arch>: sm_100 for sm_103, under CUDA 12.8."""
    known = _known_archs()
    if arch in known:
        return arch
    if earlier := [a for a in known if a // 10 == arch // 10 and a < arch and a not in _TEGRA_ARCHS]:
        return max(earlier)
    age, cuda = ("old", "an older") if arch < min(known) else ("new", "a newer")
    raise RuntimeError(
        f"NVRTC {version()[0]}.{version()[1]} cannot compile for sm_{arch}, which is too {age} for it; "
        f"install a build of torch for {cuda} CUDA."
    )


@functools.cache
def _known_archs() -> tuple[int, ...]:
    return tuple(_call("nvrtcGetSupportedArchs")[0])


def _options(source: str, arch: int) -> tuple[str, ...]:
    # wgmma needs the target of that very chip, and so do conversions of fp4 from Blackwell on.
    is_specific = (arch >= 100 and arch in _known_archs()) or "hopper.cuh" in headers_of(source)
    options: tuple[str, ...] = (
        f"-arch=sm_{_compatible_arch(arch)}{'a' * is_specific}",
        "-std=c++17",
        "--fmad=false" if BATCH_INVARIANT in source else "--fmad=true",
        "--ptxas-options=-v",
        *macro_options(),
    )
    if version() >= (12, 9):
        options += ("--no-cache",)  # Or NVRTC would start the driver, to keep a second copy in its cache.
    return options


def compile_ptx(source: str, arch: int) -> str:
    """For reading. It is not cached."""
    return _compile(source, headers_of(source), _options(source, arch), "PTX").image.rstrip(b"\0").decode()


def compile_cubin(source: str, arch: int) -> Cubin:
    """Compiles for sm_<arch>, unless the disk cache has the result."""
    headers, options = headers_of(source), _options(source, arch)

    def build() -> bytes:
        cubin = _compile(source, headers, options)
        return _FIGURES.pack(cubin.registers, cubin.spilled_bytes) + cubin.image

    entry = cached(("nvrtc", version(), options, headers, source), build)
    return Cubin(entry[_FIGURES.size :], *_FIGURES.unpack_from(entry))


def version() -> tuple[int, ...]:
    return tuple(_call("nvrtcVersion"))


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # Loads the library.
    except (ImportError, RuntimeError, OSError) as error:
        raise RuntimeError(
            "fusionfe could not load NVRTC. CUDA builds of torch bring it, and `cuda-bindings` must have "
            "the same major version as their CUDA. With a CPU build, run `pip install nvidia-cuda-nvrtc`."
        ) from error
    return nvrtc


def _call(function: str, *arguments: object) -> list[Any]:
    status, *results = getattr(_nvrtc(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results


def _fetch(what: str, program: object) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program)[0])
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _compile(source: str, headers: dict[str, str], options: tuple[str, ...], form: str = "CUBIN") -> Cubin:
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    [program] = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", len(headers), texts, names)
    try:
        counts.compilations += 1
        [failed] = _nvrtc().nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if failed:
            raise CompileError("NVRTC", source, log)
        image = _fetch(form, program)
    finally:
        _call("nvrtcDestroyProgram", program)

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return Cubin(image, largest(r"Used (\d+) registers"), largest(r"(\d+) bytes stack frame"))
