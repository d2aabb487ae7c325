"""`nvfuser.pytorch_utils` and `nvfuser_direct.pytorch_utils`."""

import functools
import gc
import unittest
from collections.abc import Callable
from typing import Any

import torch

from fusionfe.executor.runtime.driver import api, call
from fusionfe.records.dtypes import DATA_TYPES, DataType, Number

_DATA_TYPES: dict[Any, DataType] = {
    **DATA_TYPES,
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}
_ATTRIBUTES = {
    "max_threads_per_block": "MAX_THREADS_PER_BLOCK",
    "smem_bytes_per_block": "MAX_SHARED_MEMORY_PER_BLOCK",
    "regs_per_block": "MAX_REGISTERS_PER_BLOCK",
    "clock_rate_khz": "CLOCK_RATE",
    "l2_bytes": "L2_CACHE_SIZE",
    "mem_clock_khz": "MEMORY_CLOCK_RATE",
    "mem_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
    "max_threads_per_sm": "MAX_THREADS_PER_MULTIPROCESSOR",
}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    return _DATA_TYPES[dtype]


def python_scalar_to_nvfuser_dtype(a: Number) -> DataType:
    return _DATA_TYPES[type(a)]


def retry_on_oom_or_skip_test(test: Callable[..., Any]) -> Callable[..., Any]:
    """A test that runs out of GPU memory gets a second try with an empty cache, and is then skipped."""

    @functools.wraps(test)
    def run(*args: Any, **kwargs: Any) -> Any:
        for _ in range(2):
            try:
                return test(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            gc.collect()  # Outside the handler, whose traceback holds the test's tensors.
            torch.cuda.empty_cache()
        raise unittest.SkipTest(reason)

    return run


def get_device_properties() -> dict[str, Any]:
    """Of the current GPU."""
    index = torch.cuda.current_device()
    known, device = torch.cuda.get_device_properties(index), call("cuDeviceGet", index)
    properties: dict[str, Any] = {
        "name": known.name,
        "compute_capability_major": known.major,
        "compute_capability_minor": known.minor,
        "gmem_bytes": known.total_memory,
        "sm_count": known.multi_processor_count,
    }
    for key, name in _ATTRIBUTES.items():
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        properties[key] = call("cuDeviceGetAttribute", attribute, device)
    # Two transfers a clock.
    properties["peak_bandwidth_gbps"] = 2 * properties["mem_clock_khz"] * properties["mem_bus_width"] / 8e6
    return {f"gpu_{key}": value for key, value in properties.items()}


def __getattr__(name: str) -> Any:
    if name != "DEVICE_PROPERTIES":  # Worked out on first use, as it starts CUDA.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, get_device_properties() if torch.cuda.is_available() else None)
