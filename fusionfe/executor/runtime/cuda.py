"""Runs kernels on a GPU, on torch's current stream."""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.executor.runtime.arguments import ArgumentBuffer
from fusionfe.executor.runtime.driver import Context, api, call, check, launch_config
from fusionfe.executor.runtime.interface import COUNTERS, Kernel, LoadedKernel, Runtime
from fusionfe.executor.runtime.module_cache import ModuleCache
from fusionfe.executor.runtime.nvrtc import Cubin, compile_cubin
from fusionfe.executor.runtime.stats import counts

UNLOAD_BATCH = 256
"""Unloading has to wait for the device, so modules that nobody holds are left until there are so many."""

_PORTABLE_CLUSTER = 8


@functools.cache
def cuda_runtime(device_index: int) -> Runtime:
    torch.cuda.init()
    return CudaRuntime(device_index)


class CudaRuntime:
    def __init__(self, index: int) -> None:
        self.index = index
        self.device = torch.device("cuda", index)
        self.context = Context(index)
        self.target = self.context.describe()
        self.current_device, self.current_stream, self._allocate = torch_private.cuda_entry_points()
        # A CUDA graph may be replayed at any later time, so its kernels stay loaded for good.
        self.captured: set[_Module] = set()
        self._modules = ModuleCache(lambda kernel: compile_cubin(kernel.source, self.target.arch), self._open)
        self._abandoned: list[Any] = []
        self._counters: dict[int, torch.Tensor] = {}
        flag = ctypes.c_int32.from_address(self.context.allocate_pinned(4))
        flag.value = 0
        with torch.inference_mode(False):
            self._index_flag = torch.frombuffer(flag, dtype=torch.int32)

    def load(self, kernels: Sequence[Kernel]) -> list[LoadedKernel]:
        return [
            _CudaKernel(self, module, kernel) for module, kernel in zip(self._modules.get(kernels), kernels)
        ]

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.current_device() == self.index:
            return self._allocate(tuple(shape), tuple(strides), dtype)  # It refuses a torch.Size.
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def counters(self) -> torch.Tensor:
        stream = self.current_stream(self.index)
        if stream and self.capturing():
            return self._zero_counters()  # A graph may be replayed on any stream, beside any other launch.
        counters = self._counters.get(stream)
        return self._counters.setdefault(stream, self._zero_counters()) if counters is None else counters

    def index_flag(self) -> torch.Tensor:
        return self._index_flag

    def capturing(self) -> bool:
        """Never true on the default stream, whose handle is 0, so hot paths look at that first."""
        if self.current_device() == self.index:
            return torch_private.is_capturing()
        with torch.cuda.device(self.index):
            return torch_private.is_capturing()

    def _zero_counters(self) -> torch.Tensor:
        return self.empty((COUNTERS,), (1,), torch.int32).zero_()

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
        self.registers: int = module.registers
        self.spilled_bytes: int = module.spilled_bytes
        with runtime.context.entered():
            module.allow(kernel)

    @functools.cached_property
    def resident_blocks(self) -> int:
        kernel, function = self._kernel, self._module.function
        with self._runtime.context.entered():
            if kernel.cluster > 1:
                config = launch_config(kernel, kernel.cluster, stream=0)
                failed, clusters = api().cuOccupancyMaxActiveClusters(function, config)
                return 0 if failed else clusters * kernel.cluster
            failed, blocks = api().cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function, kernel.threads, kernel.shared_bytes
            )
            return 0 if failed else blocks * self._runtime.target.sms

    def bind(self, blocks: int) -> Callable[..., None]:
        runtime, module, kernel = self._runtime, self._module, self._kernel
        index, current_device, current_stream = runtime.index, runtime.current_device, runtime.current_stream
        function, threads, shared_bytes = module.function, kernel.threads, kernel.shared_bytes

        if kernel.cluster == 1 and not kernel.cooperative:
            launch_plain = api().cuLaunchKernel

            def enqueue(stream: int, arguments: int) -> Any:
                return launch_plain(
                    function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, arguments, 0
                )[0]
        else:
            launch_configured = api().cuLaunchKernelEx
            # A config is never changed once made, so threads can share it.
            config_for = functools.lru_cache(64)(functools.partial(launch_config, kernel, blocks))

            def enqueue(stream: int, arguments: int) -> Any:
                return launch_configured(config_for(stream), function, arguments, 0)[0]

        def run(arguments: int) -> None:
            stream = current_stream(index)
            if stream and runtime.capturing():
                runtime.captured.add(module)
            # Asking for the current context costs too much. If it was the wrong one, the driver refuses.
            if current_device() != index or enqueue(stream, arguments):
                with runtime.context.entered():
                    check(enqueue(stream, arguments), f"a launch of {blocks} blocks of {kernel.name}")
            counts.launches += 1

        return _packer(runtime, kernel.parameters)(run)


@functools.lru_cache(1024)
def _packer(runtime: CudaRuntime, parameters: str) -> Callable[[Callable[[int], None]], Callable[..., None]]:
    """Turns a function of packed arguments into one of tensors and numbers. Generated, to have no loop."""

    class PerThread(threading.local):
        def __init__(self) -> None:
            self.buffer = ArgumentBuffer(parameters)
            if runtime.current_device() == runtime.index:
                runtime.context.adopt_thread()

    names = [f"a{i}" for i in range(len(parameters))]
    values = [f"0 if {a} is None else {a}.data_ptr()" if p == "P" else a for a, p in zip(names, parameters)]
    text = f"""
def wrap(run):
    def launch({", ".join(names)}):
        buffer = per_thread.buffer
        pack_into(buffer.values, 0, {", ".join(values)})
        run(buffer.address)
    return launch
"""
    scope: dict[str, Any] = {"per_thread": PerThread(), "pack_into": struct.Struct(parameters).pack_into}
    exec(compile(text, "<fusionfe launch>", "exec"), scope)
    return scope["wrap"]
