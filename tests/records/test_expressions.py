"""Each CUDA expression, on each dtype it takes, against its ATen reference, with no compiler pass between."""

import pytest
import torch

from fusionfe import FusionDefinition
from fusionfe.executor.runtime import Kernel, compile_cubin, cuda_runtime, emulator_runtime
from fusionfe.records.dtypes import convert_tensor
from fusionfe.records.elementwise import CUDA_TYPES, ELEMENTWISE, cuda_expression, dtypes_of, evaluate
from fusionfe.reference import philox
from tests.samples import INF, NAN, assert_same, operand_grid

THREADS = 320


@pytest.fixture
def runtime(backend):
    if backend == "reference":
        pytest.skip("runs kernels")
    return cuda_runtime(0) if backend == "cuda" else emulator_runtime()


def kernel_for(inputs, statements):
    """Thread i reads element i of each input into a0, a1..., and stores each (dtype, expression)."""
    parameters = [f"const {CUDA_TYPES[x.dtype]}* in{k}" for k, x in enumerate(inputs)]
    parameters += [f"{CUDA_TYPES[dtype]}* out{k}" for k, (dtype, _) in enumerate(statements)]
    lines = ["const int i = threadIdx.x;", f"if (i >= {len(inputs[0])}) return;"]
    lines += [f"const auto a{k} = in{k}[i];" for k in range(len(inputs))]
    lines += [f"out{k}[i] = {expression};" for k, (_, expression) in enumerate(statements)]
    source = '#include "complex.cuh"\n#include "random.cuh"\n'
    source += f'extern "C" __global__ void apply({", ".join(parameters)}) {{\n' + "\n".join(lines) + "\n}\n"
    return Kernel("apply", source, "P" * len(parameters), THREADS)


def run(runtime, inputs, statements):
    outputs = [runtime.empty((len(inputs[0]),), (1,), dtype) for dtype, _ in statements]
    (loaded,) = runtime.load([kernel_for(inputs, statements)])
    loaded.bind(1)(*[x.to(runtime.device) for x in inputs], *outputs)
    return outputs


def uses(dtype, inputs):
    """(name, statement, expected) for each op that computes in `dtype`, and for each cast from it."""
    for name, op in ELEMENTWISE.items():
        order = [4, 0, 1] if name == "where" else range(op.arity)
        fd = FusionDefinition()
        try:
            getattr(fd.ops, name)(*[fd.define_scalar(inputs[k].dtype) for k in order])
        except RuntimeError:
            continue
        dtypes = dtypes_of(fd.program, fd.program.records[-1])
        if dtypes.compute is dtype:
            expression = cuda_expression(name, dtype).format(*[f"a{k}" for k in order])
            yield name, (dtypes.yields, expression), evaluate(name, dtypes, [inputs[k] for k in order])
    for to, type_name in CUDA_TYPES.items():
        yield f"cast to {to}", (to, f"convert<{type_name}>(a5)"), convert_tensor(inputs[5], to)


def operands(dtype):
    grid = operand_grid(dtype, 4)
    castable = grid[0]
    if dtype.is_floating_point or dtype.is_complex:  # A cast of a float is defined only within range.
        castable = torch.where((castable.real >= 0) & (castable.real < 100), castable, 3.75)
    return [*grid, torch.arange(len(grid[0])) % 3 == 0, castable]


@pytest.mark.parametrize("dtype", CUDA_TYPES, ids=str)
def test_expressions_equal_their_references(runtime, dtype):
    inputs = operands(dtype)
    names, statements, expected = zip(*uses(dtype, inputs))
    for name, got, want in zip(names, run(runtime, inputs, statements), expected):
        assert_same(got, want, name)


@pytest.mark.parametrize("dtype", CUDA_TYPES, ids=str)
def test_expressions_compile_with_nvrtc(dtype):
    inputs = operands(dtype)
    statements = [statement for _, statement, _ in uses(dtype, inputs)]
    assert compile_cubin(kernel_for(inputs, statements).source, 90).image


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_functions_on_the_axes_and_at_infinity(runtime, dtype):
    parts = torch.tensor([0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -3.0, 1e-20, -1e20, INF, -INF, NAN])
    z = torch.view_as_complex(torch.cartesian_prod(parts, parts)).to(dtype)
    names = ["sqrt", "log", "asinh", "atanh", "acosh", "abs", "isinf", "isfinite", "isnan"]
    # One element at a time, torch calls the C library, whose special cases are standard.
    expected = [torch.stack([getattr(torch, name)(x) for x in z]) for name in names]
    statements = [
        (want.dtype, cuda_expression(name, dtype).format("a0")) for name, want in zip(names, expected)
    ]
    for name, got, want in zip(names, run(runtime, [z], statements), expected):
        if want.is_complex():  # The sign of an infinite part is not always specified next to a NaN.
            got, want = (torch.view_as_real(x.cpu()) for x in (got, want))
            got, want = (torch.where(want.isnan().any(1, keepdim=True), x.abs(), x) for x in (got, want))
        assert_same(got, want, name)


def test_floats_beyond_an_integer_range_saturate(runtime):
    x = torch.tensor([INF, -INF, 3e30, -3e30])
    as_int, as_long = run(
        runtime, [x], [(torch.int32, "convert<int>(a0)"), (torch.int64, "convert<i64>(a0)")]
    )
    assert as_int.tolist() == [2**31 - 1, -(2**31)] * 2
    assert as_long.tolist() == [2**63 - 1, -(2**63)] * 2


SEED, OFFSET = 0xFEDCBA9876543210, 0x123456789
DRAWS = [(name, dtype) for name in ("uniform", "normal") for dtype in (torch.float32, torch.float64)]
DRAW_STATEMENTS = [
    (dtype, f"{name}_{CUDA_TYPES[dtype]}(philox({SEED}ull, {OFFSET}ull, a0 / {n}), a0 % {n})")
    for name, dtype in DRAWS
    for n in [16 // dtype.itemsize]
]


def test_random_functions_equal_their_twins(runtime):
    for (name, dtype), got in zip(DRAWS, run(runtime, [torch.arange(301)], DRAW_STATEMENTS)):
        want = getattr(philox, name)(SEED, OFFSET, 301, dtype, torch.device("cpu"))
        assert_same(got, want, name, tol=0 if name == "uniform" else None)


def test_random_functions_stay_in_registers():
    assert compile_cubin(kernel_for([torch.arange(301)], DRAW_STATEMENTS).source, 90).spilled_bytes == 0
