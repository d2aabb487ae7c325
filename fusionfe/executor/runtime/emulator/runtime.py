"""The emulator as a `Runtime`: CPU tensors in, checked launches, errors as exceptions."""

import ctypes
import functools
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from fusionfe.executor.runtime.arguments import ArgumentBuffer, struct_format
from fusionfe.executor.runtime.emulator.build import POISON, Library, build_kernel, build_scheduler
from fusionfe.executor.runtime.interface import (
    COUNTERS,
    MOST_BLOCKS,
    Boxes,
    Clock,
    Kernel,
    LoadedKernel,
    Target,
)
from fusionfe.executor.runtime.module_cache import ModuleCache
from fusionfe.executor.runtime.stats import counts
from fusionfe.executor.runtime.targets import target_named
from fusionfe.torch_private import plain_tensors


class EmulatorError(RuntimeError):
    """A kernel did something that would fail, hang or give garbage on a GPU."""


class _Buffer(ctypes.Structure):  # As in memory.h.
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("begin", "end", "storage", "storage_end", "written")),
        *((name, ctypes.c_int) for name in ("parameter", "writable")),
    )


class _Launch(ctypes.Structure):  # As in scheduler.cpp.
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "arguments", "buffers")),
        *((name, ctypes.c_int) for name in ("buffer_count", "blocks", "threads", "shared_bytes")),
        *((name, ctypes.c_int) for name in ("cluster", "cooperative", "is_dependent")),
        ("seed", ctypes.c_uint64),
        ("error", ctypes.c_char * 512),
    )


# The scheduler's state is global, so launches take turns, as they do on one stream.
_launching = threading.Lock()
_libraries = ModuleCache(build_kernel, lambda kernel, image: Library(image))
# For each storage from `empty`, a flag for each byte: has a kernel written it?
_written: weakref.WeakKeyDictionary[torch.UntypedStorage, np.ndarray] = weakref.WeakKeyDictionary()


def emulator_runtime(target: Target | None = None) -> "EmulatorRuntime":
    return _runtime_for(target or target_named("tiny"))


@functools.cache
def _runtime_for(target: Target) -> "EmulatorRuntime":
    return EmulatorRuntime(target)


@functools.cache
def _scheduler() -> Library:
    library = Library(build_scheduler())
    library.symbols.emulator_run.restype = ctypes.c_bool
    return library


class EmulatorRuntime:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.device = torch.device("cpu")
        self.clock: Clock | None = None  # Its own times say nothing of a GPU's.
        self.seed = 0
        """With the kernel's text, decides the order in which blocks, warps and threads run."""
        with plain_tensors(), torch.inference_mode(False):
            self._index_flag = torch.zeros(1, dtype=torch.int32, device=self.device)
            self._counters = torch.zeros(COUNTERS, dtype=torch.int32, device=self.device)

    def load(self, kernels: Iterable[Kernel]) -> list[LoadedKernel]:
        _scheduler()  # Built now, it is no part of the first launch's time.
        return [_EmulatedKernel(self, library, k) for k, library in _libraries.get(kernels)]

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        with plain_tensors():  # As on a GPU, whose allocations no mode sees.
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        ctypes.memmove(storage.data_ptr(), POISON.to_bytes(2, "little") * (size // 2 + 1), size)
        _written[storage] = np.zeros(size, np.uint8)
        return tensor

    def current_target(self) -> Target:
        return self.target

    def current_device(self) -> None:
        return None

    def capturing(self) -> bool:
        return False

    def counters(self) -> torch.Tensor:
        return self._counters

    def index_flag(self) -> torch.Tensor:
        return self._index_flag


class _EmulatedKernel:
    registers = 32  # The host's compiler cannot tell. With so few, they never limit occupancy.
    spilled_bytes = 0

    def __init__(self, runtime: EmulatorRuntime, library: Library, kernel: Kernel) -> None:
        self._runtime = runtime
        self._library = library
        self._kernel = kernel
        library.symbols.emulator_signature.restype = ctypes.c_char_p
        self._signature = library.symbols.emulator_signature().decode()
        if self._signature.replace("C", "P") != kernel.parameters.replace("I", "i").replace("Q", "q"):
            raise self._error(f"its parameters are {self._signature!r}, not {kernel.parameters!r}")

    @property
    def resident_blocks(self) -> int:
        kernel, target = self._kernel, self._runtime.target
        if (
            kernel.threads not in range(32, 1025, 32)
            or kernel.shared_bytes > target.shared_per_block
            or kernel.cluster > target.max_cluster
        ):
            return 0
        per_sm = min(
            target.blocks_per_sm,
            target.threads_per_sm // kernel.threads,
            target.blocks_with(kernel.shared_bytes),
        )
        return per_sm * target.sms // kernel.cluster * kernel.cluster

    def bind(self, blocks: int) -> Callable[..., None]:
        return functools.partial(self._launch, blocks)

    def _launch(self, blocks: int, *values: Any) -> None:
        kernel = self._kernel
        self._check_grid(blocks)
        if len(values) != len(kernel.parameters):
            raise TypeError(f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(values)}")
        numbers, spans = list(values), []
        for i, (code, value) in enumerate(zip(self._signature, values)):
            if code in "PC":
                numbers[i] = 0 if value is None else value.data_ptr()
                if value is not None and value.numel():
                    spans.append(self._span(i, value, writable=code == "P"))
            elif code == "T":
                numbers[i] = self._tensor_map(*value)
                spans.append(self._span(i, value[0], writable=False))
        arguments = ArgumentBuffer(kernel.parameters)
        struct.pack_into(struct_format(kernel.parameters), arguments.values, 0, *numbers)
        buffers = (_Buffer * len(spans))(*spans)
        launch = _Launch(
            entry=ctypes.cast(self._library.symbols.emulator_entry, ctypes.c_void_p),
            arguments=ctypes.addressof(arguments.pointers),
            buffers=ctypes.addressof(buffers),
            buffer_count=len(spans),
            blocks=blocks,
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
            cluster=kernel.cluster,
            cooperative=kernel.cooperative,
            is_dependent=kernel.is_dependent,
            seed=zlib.crc32(f"{self._runtime.seed} {kernel.source}".encode()),
        )
        with _launching:
            if not _scheduler().symbols.emulator_run(ctypes.byref(launch)):
                self._runtime.counters().numpy().fill(0)  # The kernel may have stopped inside a grid barrier.
                raise self._error(launch.error.decode())
        counts.launches += 1

    def _check_grid(self, blocks: int) -> None:
        kernel, resident = self._kernel, self.resident_blocks
        if not resident:
            raise self._error(
                f"{self._runtime.target.name} cannot run clusters of {kernel.cluster} blocks with "
                f"{kernel.threads} threads and {kernel.shared_bytes} bytes of shared memory each"
            )
        if not 0 < blocks <= MOST_BLOCKS or blocks % kernel.cluster:
            raise self._error(f"a grid cannot have {blocks} blocks in clusters of {kernel.cluster}")
        if kernel.cooperative and blocks > resident:
            raise self._error(f"a cooperative grid of {blocks} blocks, of which only {resident} are resident")

    def _tensor_map(self, tensor: torch.Tensor, boxes: Boxes) -> bytes:
        """As in machine.h, for what the driver would take."""
        start, sizes, strides, rows = boxes
        first, steps = tensor.data_ptr() + 2 * start, [2 * stride for stride in strides]
        is_aligned = not any(nbytes % 16 for nbytes in (first, *steps))
        if not (
            is_aligned and 0 < rows <= 256 and 0 < min(sizes) <= max(sizes) <= 2**32 and max(steps) < 2**40
        ):
            raise self._error(f"TMA cannot copy {boxes} from address {tensor.data_ptr():#x}")
        return struct.pack("6Qi", first, *sizes, *steps, rows)

    def _span(self, parameter: int, tensor: torch.Tensor, writable: bool) -> _Buffer:
        if not tensor.is_cpu:
            raise self._error(f"parameter {parameter} is on {tensor.device}, not on the CPU")
        elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        storage = tensor.untyped_storage()
        written = _written.get(storage)
        return _Buffer(
            begin=tensor.data_ptr(),
            end=tensor.data_ptr() + elements * tensor.element_size(),
            storage=storage.data_ptr(),
            storage_end=storage.data_ptr() + storage.nbytes(),
            # The flags no longer apply to a storage that has been resized.
            written=written.ctypes.data if written is not None and len(written) == storage.nbytes() else None,
            parameter=parameter,
            writable=writable,
        )

    def _error(self, message: str) -> EmulatorError:
        return EmulatorError(f"kernel {self._kernel.name}: {message}")
