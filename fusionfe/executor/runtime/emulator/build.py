"""Builds the scheduler and kernels into shared libraries, with the host's C++ compiler."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

from fusionfe.executor.runtime.disk_cache import cached
from fusionfe.executor.runtime.interface import Kernel
from fusionfe.executor.runtime.sources import (
    BATCH_INVARIANT,
    INCLUDE,
    CompileError,
    headers_of,
    macro_options,
)
from fusionfe.executor.runtime.stats import counts

POISON = 0xFFF5
"""Repeated through unwritten memory. It reads as NaN in half, bfloat16, float and double."""

_STACK_BYTES = 128 << 10

_FOLDERS = (Path(__file__).parent, INCLUDE)  # In this order, so that the host's primitives.cuh is found.
_OPTIONS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-asynchronous-unwind-tables"),
)
_SCHEDULER_OPTIONS = ("-O2", f"-DPOISON={POISON}", f"-DSTACK_BYTES={_STACK_BYTES}", "-pthread")
_KERNEL_OPTIONS = (
    "-O1",
    # A misaligned access to shared memory traps, as it does on a GPU.
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    # The fibers' stacks have no guard pages.
    f"-Werror=frame-larger-than={_STACK_BYTES // 2}",
    # Linking the C++ library would take a third of the time.
    *("-nodefaultlibs", "-lm", "-lc", "-lgcc"),
)


def emulator_available() -> bool:
    """Whether this machine has the C++ compiler that the emulator needs."""
    return _compiler() is not None


def build_scheduler() -> bytes:
    return _build('#include "scheduler.cpp"\n', _SCHEDULER_OPTIONS, is_kernel=False)


def build_kernel(kernel: Kernel) -> bytes:
    source = (
        f'#include "primitives.cuh"\n#line 1\n{kernel.source}\n'
        f'#define KERNEL ::{kernel.name}\n#include "entry.h"\n'
    )
    unfused = ("-ffp-contract=off",) if BATCH_INVARIANT in source else ()
    return _build(source, _KERNEL_OPTIONS + unfused + macro_options(), is_kernel=True)


class Library:
    """A shared library, loaded from its bytes, and closed when this object goes."""

    def __init__(self, image: bytes) -> None:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(image)
            file.flush()
            self.symbols = ctypes.CDLL(file.name)
        closer = weakref.finalize(self, ctypes.CDLL(None).dlclose, ctypes.c_void_p(self.symbols._handle))
        closer.atexit = False  # Another thread may be running it then.


def _compiler() -> tuple[str, ...] | None:
    if platform.system() != "Linux":
        return None
    commands = [shlex.split(os.environ.get("CXX", "")), ["g++"], ["c++"], ["clang++"]]
    return next((tuple(command) for command in commands if command and shutil.which(command[0])), None)


@functools.cache
def _identity(compiler: tuple[str, ...]) -> object:
    version = subprocess.run([*compiler, "--version"], capture_output=True, check=False).stdout
    return compiler, version, platform.machine(), platform.libc_ver()


def _build(source: str, options: tuple[str, ...], is_kernel: bool) -> bytes:
    compiler = _compiler()
    if compiler is None:
        raise RuntimeError("the emulator needs Linux and a C++ compiler: install g++, or name one in CXX")
    headers = headers_of(source, _FOLDERS)

    def build() -> bytes:
        counts.compilations += is_kernel
        with tempfile.TemporaryDirectory() as folder:
            for name, text in {**headers, "kernel.cpp": source}.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            command = [*compiler, "kernel.cpp", "-o", "kernel.so", *_OPTIONS, *options]
            result = subprocess.run(command, cwd=folder, capture_output=True, check=False)
            if result.returncode:
                raise CompileError(compiler[0], source, result.stderr.decode(errors="replace"))
            return Path(folder, "kernel.so").read_bytes()

    return cached(("emulator", _identity(compiler), _OPTIONS, options, headers, source), build)
