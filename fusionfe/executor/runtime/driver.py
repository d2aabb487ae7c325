"""The CUDA driver API: checked calls, and a device's context and description."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fusionfe.executor.runtime.interface import Boxes, Kernel, Target


@functools.cache
def api() -> Any:
    """cuda-bindings' module, whose functions return a status and then their results."""
    from cuda.bindings import driver

    return driver


def check(status: Any, doing: str) -> None:
    if status:
        raise RuntimeError(f"CUDA error {api().CUresult(status).name} in {doing}")


def call(function: str, *arguments: object) -> Any:
    """Returns the function's one result, if it has one."""
    status, *results = getattr(api(), function)(*arguments)
    check(status, function)
    return results[0] if results else None


@functools.cache
def launch_function() -> Callable[..., int]:
    """cuLaunchKernelEx itself. To convert its arguments, the bindings take three times as long as ctypes."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(call("cuGetProcAddress", b"cuLaunchKernelEx", 12000, 0)))


@functools.cache
def _green_context_function() -> Callable[..., int] | None:
    """cuStreamGetGreenCtx, through ctypes since hot paths call it. Drivers before 12.4 lack it."""
    status, address, _ = api().cuGetProcAddress(b"cuStreamGetGreenCtx", 12040, 0)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    return None if status or not address else prototype(int(address))


def green_context(stream: int) -> int | None:
    """The one that a stream's work runs in. For the default stream, that is the current one."""
    function, handle = _green_context_function(), ctypes.c_void_p()
    return None if function is None or function(stream, handle) else handle.value


def sms_of(green: int) -> int:
    kind = api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    return int(call("cuGreenCtxGetDevResource", api().CUgreenCtx(green), kind).sm.smCount)


def capture_id(stream: int) -> int:
    """Of the graph capture that the stream is part of. No other capture in the process has the same."""
    status, _, number, *_ = api().cuStreamGetCaptureInfo(stream)
    check(status, "cuStreamGetCaptureInfo")
    return int(number)


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """Memory from the driver, of which torch's allocator knows nothing."""

    address: int

    def data_ptr(self) -> int:
        return self.address


class Context:
    """A device's primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        call("cuInit", 0)
        self._device = call("cuDeviceGet", index)
        self._handle = call("cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._handle)
        try:
            yield
        finally:
            api().cuCtxPopCurrent()

    def adopt_thread(self) -> None:
        """Becomes current on a thread that has no context, as the runtime API would have it."""
        if not int(call("cuCtxGetCurrent")):
            call("cuCtxSetCurrent", self._handle)

    def allocate_pinned(self, size: int) -> int:
        """Host memory that kernels reach at the same address. It is never freed."""
        with self._beside_captures():
            flags = api().CU_MEMHOSTALLOC_PORTABLE | api().CU_MEMHOSTALLOC_DEVICEMAP
            return int(call("cuMemHostAlloc", size, flags))

    def allocate_zeros(self, words: int) -> DeviceMemory | None:
        """32-bit zeros that are ready for any stream, and never freed. None if there is no room."""
        with self._beside_captures():
            status, address = api().cuMemAlloc(4 * words)
            if status == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                return None
            check(status, "cuMemAlloc")
            # On a stream of its own, the fill neither joins a capture nor waits for the caller's work.
            stream = call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                call("cuMemsetD32Async", address, 0, words, stream)
                call("cuStreamSynchronize", stream)
            finally:
                api().cuStreamDestroy(stream)
        return DeviceMemory(int(address))

    @contextlib.contextmanager
    def _beside_captures(self) -> Iterator[None]:
        """To allocate or wait would end a graph capture on any thread, were this one's mode not relaxed."""
        relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.entered():
            mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", mode)

    def tensor_map(self, address: int, boxes: Boxes) -> bytes:
        """With a swizzle of 128 bytes, and zeros outside the tensor. To a copy, float16 is as bfloat16."""
        driver, (start, sizes, strides, rows) = api(), boxes
        with self.entered():
            encoded = call(
                "cuTensorMapEncodeTiled",
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                len(sizes),
                address + 2 * start,
                [driver.cuuint64_t(size) for size in sizes],
                [driver.cuuint64_t(2 * stride) for stride in strides],
                [driver.cuuint32_t(size) for size in (64, rows, 1)],
                [driver.cuuint32_t(1) for _ in sizes],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        return ctypes.string_at(encoded.getPtr(), 128)

    def attribute(self, name: str) -> int:
        which = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call("cuDeviceGetAttribute", which, self._device)

    def describe(self) -> Target:
        attribute = self.attribute
        major = attribute("COMPUTE_CAPABILITY_MAJOR")
        # Two transfers a clock, which comes in kHz. A copy reaches about nine tenths of that (H100: 91%).
        peak = 2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        return Target(
            name=call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode(),
            arch=10 * major + attribute("COMPUTE_CAPABILITY_MINOR"),
            sms=attribute("MULTIPROCESSOR_COUNT"),
            threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks_per_sm=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            registers_per_sm=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
            shared_per_sm=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            # Only the data-centre chips go beyond the portable size.
            max_cluster=1 if major < 9 else 16 if major in (9, 10) else 8,
            bandwidth=0.91 * peak or 2e11,  # Some integrated GPUs report no memory clock.
        )


CONFIG_FORMAT = "I28sP16s"
"""A `CUlaunchConfig` for `struct`: the number of blocks, more fields, the stream, and the other fields."""


def launch_config(kernel: Kernel) -> Any:
    """A `CUlaunchConfig` for one cluster on the default stream."""
    ids = api().CUlaunchAttributeID
    attributes = []
    if kernel.cluster > 1:
        cluster = api().CUlaunchAttribute()
        cluster.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = kernel.cluster, 1, 1
        attributes.append(cluster)
    if kernel.cooperative:
        cooperative = api().CUlaunchAttribute()
        cooperative.id = ids.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        cooperative.value.cooperative = 1
        attributes.append(cooperative)
    if kernel.is_dependent:
        early = api().CUlaunchAttribute()
        early.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)

    config = api().CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = kernel.cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = kernel.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
