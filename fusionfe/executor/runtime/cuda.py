"""Runs kernels on a GPU, on torch's current stream."""

import contextlib
import ctypes
import dataclasses
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.executor.runtime.arguments import ArgumentBuffer, struct_format
from fusionfe.executor.runtime.driver import (
    CONFIG_FORMAT,
    Context,
    DeviceMemory,
    api,
    call,
    capture_id,
    check,
    green_context,
    launch_config,
    launch_function,
    sms_of,
)
from fusionfe.executor.runtime.interface import COUNTERS, Clock, Kernel, LoadedKernel, Runtime
from fusionfe.executor.runtime.module_cache import ModuleCache
from fusionfe.executor.runtime.nvrtc import Cubin, compile_cubin
from fusionfe.executor.runtime.stats import counts
from fusionfe.executor.runtime.timing import device_us
from fusionfe.target import Target

UNLOAD_BATCH = 256
"""Unloading has to wait for the device, so modules that nobody holds are left until there are so many."""

_PORTABLE_CLUSTER = 8
_OLDEST_ARCH = 70  # The first with acquiring loads and releasing atomics.
_WITHOUT_KERNELS = "set FUSIONFE_BACKEND=reference to run each op in torch instead"

_started: dict[int | None, "CudaRuntime"] = {}


@functools.cache
def cuda_runtime(device_index: int) -> Runtime:
    if torch.version.hip:
        raise RuntimeError(
            f"fusionfe's kernels need an NVIDIA GPU and this is a ROCm build of torch; {_WITHOUT_KERNELS}."
        )
    torch.cuda.init()
    _started[device_index] = runtime = CudaRuntime(device_index)
    return runtime


def green_sms(device_index: int | None) -> int | None:
    """How many SMs the device's current stream is confined to, if it is. This starts nothing."""
    runtime = _started.get(device_index)
    return runtime.green_sms() if runtime else None


class CudaRuntime:
    def __init__(self, index: int) -> None:
        self.index = index
        self.device = torch.device("cuda", index)
        self.clock: Clock | None = device_us
        self.context = Context(index)
        self.target = self.context.describe()
        if self.target.arch < _OLDEST_ARCH:
            raise RuntimeError(
                f"fusionfe's kernels need sm_{_OLDEST_ARCH} (Volta) or newer and {self.target.name} is "
                f"sm_{self.target.arch}; {_WITHOUT_KERNELS}."
            )
        self.current_device, self.current_stream, self.empty = torch_private.cuda_entry_points()
        # A CUDA graph may be replayed at any later time, so its kernels stay loaded for good.
        self.captured: set[_Module] = set()
        self._modules = ModuleCache(lambda kernel: compile_cubin(kernel.source, self.target.arch), self._open)
        self._abandoned: list[Any] = []
        # A model's steps get the same addresses from torch's allocator again and again.
        self.tensor_map = functools.lru_cache(4096)(self.context.tensor_map)
        self._counters: dict[tuple[int | None, ...], DeviceMemory] = {}  # by stream
        flag = ctypes.c_int32.from_address(self.context.allocate_pinned(4))
        flag.value = 0
        with torch_private.plain_tensors(), torch.inference_mode(False):
            self._index_flag = torch.frombuffer(flag, dtype=torch.int32)

    def green_sms(self) -> int | None:
        green = green_context(self.current_stream(self.index))
        return sms_of(green) if green else None

    def current_target(self) -> Target:
        if (sms := self.green_sms()) is None:
            return self.target
        return dataclasses.replace(
            self.target, sms=sms, max_cluster=min(self.target.max_cluster, _PORTABLE_CLUSTER)
        )

    def load(self, kernels: Iterable[Kernel]) -> list[LoadedKernel]:
        return [_CudaKernel(self, module, kernel) for kernel, module in self._modules.get(kernels)]

    def counters(self) -> DeviceMemory:
        stream = self.current_stream(self.index)
        # A graph may be replayed on any stream, beside any other launch, so it has counters of its own.
        # And each green context has its own default stream.
        key = (stream, capture_id(stream) if self.capturing() else None) if stream else (green_context(0),)
        return self._counters.get(key) or self._counters.setdefault(key, self._new_counters())

    def index_flag(self) -> torch.Tensor:
        return self._index_flag

    def capturing(self) -> bool:
        """Never true on the default stream, whose handle is 0, so hot paths look at that first."""
        if self.current_device() == self.index:
            return torch_private.is_capturing()
        with torch.cuda.device(self.index):
            return torch_private.is_capturing()

    def _new_counters(self) -> DeviceMemory:
        """Not from torch's allocator: its current pool may be a CUDA graph's, in which nothing may stay."""
        counters = self.context.allocate_zeros(COUNTERS)
        if counters is None and not self.capturing():
            torch.cuda.empty_cache()
            counters = self.context.allocate_zeros(COUNTERS)
        if counters is None:
            raise torch.OutOfMemoryError(f"{self.device} has no room for {4 * COUNTERS} bytes of counters")
        return counters

    def _open(self, kernel: Kernel, cubin: Cubin) -> "_Module":
        with self.context.entered():
            if len(self._abandoned) >= UNLOAD_BATCH and not self.capturing():
                handles, self._abandoned = self._abandoned, []
                call("cuCtxSynchronize")
                for handle in handles:
                    call("cuModuleUnload", handle)
            handle = call("cuModuleLoadData", cubin.image)
            module = _Module(call("cuModuleGetFunction", handle, kernel.name.encode()))
        weakref.finalize(module, lambda: self._abandoned.append(handle))
        return module


# Other statuses may be left over from another library's kernel.
_REFUSALS = (
    "INVALID_VALUE",
    "INVALID_CLUSTER_SIZE",
    "LAUNCH_OUT_OF_RESOURCES",
    "COOPERATIVE_LAUNCH_TOO_LARGE",
)


class LaunchError(RuntimeError):
    """The driver found fault with the shape of a launch."""


class _Module:
    """A loaded function, shared by kernels that differ only in how they are launched."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.registers = call("cuFuncGetAttribute", self._attribute("NUM_REGS"), function)
        self.spilled_bytes = call("cuFuncGetAttribute", self._attribute("LOCAL_SIZE_BYTES"), function)
        self._limits = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": 48 << 10, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 0}
        self._lock = threading.Lock()

    def allow(self, kernel: Kernel) -> None:
        """Opts in to what the kernel needs. If the device lacks it, occupancy is 0 and a launch fails."""
        needs = kernel.shared_bytes, int(kernel.cluster > _PORTABLE_CLUSTER)
        with self._lock:
            for (name, limit), need in zip(self._limits.items(), needs):
                if (
                    need > limit
                    and not api().cuFuncSetAttribute(self.function, self._attribute(name), need)[0]
                ):
                    self._limits[name] = need

    @staticmethod
    def _attribute(name: str) -> Any:
        return getattr(api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


class _CudaKernel:
    def __init__(self, runtime: CudaRuntime, module: _Module, kernel: Kernel) -> None:
        self._runtime = runtime
        self._module = module
        self._kernel = kernel
        self._config = launch_config(kernel)  # It owns the attributes that `_fields` point to.
        self._fields = struct.unpack(
            CONFIG_FORMAT, ctypes.string_at(self._config.getPtr(), struct.calcsize(CONFIG_FORMAT))
        )[1::2]
        self._function = ctypes.c_void_p.from_param(int(module.function))
        self._bind = _binder(runtime, kernel.parameters)
        self.registers: int = module.registers
        self.spilled_bytes: int = module.spilled_bytes
        with runtime.context.entered():
            module.allow(kernel)

    @property
    def resident_blocks(self) -> int:
        kernel, function = self._kernel, self._module.function
        if kernel.cooperative and not self._runtime.context.attribute("COOPERATIVE_LAUNCH"):
            return 0
        runtime = self._runtime
        sms = runtime.green_sms()
        with contextlib.nullcontext() if sms else runtime.context.entered():
            if kernel.cluster > 1:
                config = launch_config(kernel)
                config.hStream = runtime.current_stream(runtime.index) if sms else 0
                failed, clusters = api().cuOccupancyMaxActiveClusters(function, config)
                return 0 if failed else clusters * kernel.cluster
            failed, blocks = api().cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function, kernel.threads, kernel.shared_bytes
            )
            return 0 if failed else blocks * (sms or runtime.target.sms)

    def bind(self, blocks: int) -> Callable[..., None]:
        return self._bind(blocks, self._function, *self._fields, self._keep_if_captured, self._launch_again)

    def _keep_if_captured(self) -> None:
        if self._runtime.capturing():
            self._runtime.captured.add(self._module)

    def _launch_again(self, blocks: int, config: Any, pointers: Any, status: int) -> None:
        """Asking for the current context on each launch costs too much. The driver refuses a wrong one.

        A green context is never left, since its streams are not ordered with the primary context's.
        """
        if not self._runtime.green_sms():
            with self._runtime.context.entered():
                status = launch_function()(config, self._function, pointers, None)
        name = api().CUresult(status).name.removeprefix("CUDA_ERROR_")
        doing = f"a launch of {blocks} blocks of {self._kernel.name}"
        if name in _REFUSALS:
            raise LaunchError(f"CUDA error CUDA_ERROR_{name} in {doing}")
        check(status, doing)


@functools.lru_cache(1024)
def _binder(runtime: CudaRuntime, parameters: str) -> Callable[..., Callable[..., None]]:
    """Makes the launch functions of kernels with these parameters. They are generated, to have no loop."""

    class PerThread(threading.local):
        def __init__(self) -> None:
            buffer = ArgumentBuffer(parameters, prefix=CONFIG_FORMAT)
            self.buffer = buffer.values, ctypes.byref(buffer.values), ctypes.byref(buffer.pointers)
            if runtime.current_device() == runtime.index:
                runtime.context.adopt_thread()

    names = [f"a{i}" for i in range(len(parameters))]
    forms = {"P": "0 if {0} is None else {0}.data_ptr()", "T": "tensor_map({0}[0].data_ptr(), {0}[1])"}
    values = [forms.get(p, "{0}").format(a) for a, p in zip(names, parameters)]
    text = f"""
def bind(blocks, function, fields, more_fields, keep_if_captured, launch_again):
    def launch({", ".join(names)}):
        values, config, pointers = per_thread.buffer
        stream = current_stream({runtime.index})
        if stream:
            keep_if_captured()
        pack_into(values, 0, blocks, fields, stream, more_fields, {", ".join(values)})
        if status := enqueue(config, function, pointers, None):
            launch_again(blocks, config, pointers, status)
        counts.launches += 1
    return launch
"""
    scope: dict[str, Any] = {
        "counts": counts,
        "current_stream": runtime.current_stream,
        "enqueue": launch_function(),
        "pack_into": struct.Struct(CONFIG_FORMAT + struct_format(parameters)).pack_into,
        "per_thread": PerThread(),
        "tensor_map": runtime.tensor_map,
    }
    exec(compile(text, "<fusionfe launch>", "exec"), scope)
    return scope["bind"]
