import pytest
import torch

from fusionfe.executor.runtime import Kernel, cuda_runtime, emulator_available, emulator_runtime


@pytest.fixture
def emulator():
    if not emulator_available():
        pytest.skip("needs a C++ compiler")
    runtime = emulator_runtime()
    yield runtime
    runtime.seed = 0


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return cuda_runtime(0)


@pytest.fixture(params=["emulator", "gpu"])
def runtime(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def kernel():
    """Wraps a body, in which `t` is the thread's index in its block, and `i` that in the grid."""

    def make(declarations, body, threads=64, preamble="", **launch):
        codes = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
        codes["TensorMap"] = "T"
        parameters = "".join("P" if "*" in d else codes[d.split()[0]] for d in declarations.split(","))
        declarations = declarations.replace("TensorMap", "const __grid_constant__ TensorMap")
        source = (
            f'#include "vector.cuh"\n{preamble}\n'
            f'extern "C" __global__ void __launch_bounds__({threads}) example({declarations}) {{\n'
            f"const int t = threadIdx.x, i = blockIdx.x * {threads} + t;\n{body}\n}}\n"
        )
        return Kernel("example", source, parameters, threads, **launch)

    return make
