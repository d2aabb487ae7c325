"""Element-wise ops on scalars, against eager, and in their corner cases."""

import pytest
import torch
import torch.nn.functional as F

from fusionfe import DataType, FusionDefinition
from fusionfe.records.dtypes import DATA_TYPES
from fusionfe.records.elementwise import ELEMENTWISE
from tests.samples import assert_same, special_values

DTYPES = [dtype for dtype in DATA_TYPES if dtype is not torch.float4_e2m1fn_x2]


def all_ops(fd, values, scalars, condition):
    """Applies each op that takes these operands."""
    results = {}
    for name, op in ELEMENTWISE.items():
        args = values[: op.arity - op.scalars] + scalars[: op.scalars]
        try:
            results[name] = getattr(fd.ops, name)(*([condition, *values[:2]] if name == "where" else args))
        except RuntimeError as error:
            assert "is not defined for" in str(error)
    return results


def agree(fd, inputs, names, device):
    inputs = [x.to(device) if isinstance(x, torch.Tensor) else x for x in inputs]
    on_cpu = [x.cpu() if isinstance(x, torch.Tensor) else x for x in inputs]
    expected = fd.execute(on_cpu, backend="reference", device="cpu")
    for name, got, want in zip(names, fd.execute(inputs, device=device), expected, strict=True):
        assert_same(got, want, name)


@pytest.mark.parametrize("numbers", [(0.75, -2.5, 3.0), (-7, 2, 5), (0.5 - 1j, 2 + 1j, 0.25j)], ids=str)
def test_ops_on_scalars_alone(device, numbers):
    dtype = {float: DataType.Double, int: DataType.Int, complex: DataType.ComplexDouble}[type(numbers[0])]
    with FusionDefinition() as fd:
        values = [fd.define_scalar(dtype) for _ in numbers]
        results = all_ops(fd, values, values[1:], fd.define_scalar(DataType.Bool))
        for result in results.values():
            assert not result.is_tensor()
            fd.add_output(fd.ops.full([], result, result.dtype()))
    agree(fd, [*numbers, True], results, device)


EAGER = {
    "erfcinv": lambda x: torch.erfinv(1 - x),
    "silu": F.silu,
    "truediv": torch.true_divide,
    "floordiv": torch.floor_divide,
    "mod": torch.fmod,
    "where": lambda a, b, c: torch.where(a > 0, a, b),
    "clamp": lambda a, b, c: a.clamp(1, 2),
    "threshold": lambda a, b, c: F.threshold(a, 1, 2),
    "add_alpha": lambda a, b, c: torch.add(a, b, alpha=1),
    "sub_alpha": lambda a, b, c: torch.sub(a, b, alpha=1),
    "addcmul": lambda a, b, c, d: torch.addcmul(a, b, c),
}


def test_reference_is_eager():
    tensors = list(torch.randn(4, 500, dtype=torch.float64) * 2)
    with FusionDefinition() as fd:
        values = list(map(fd.from_pytorch, tensors))
        results = all_ops(fd, values, [1, 2], values[0] > 0)
        for result in results.values():
            fd.add_output(result)
    for name, got in zip(results, fd.execute(tensors, backend="reference")):
        eager = EAGER.get(name) or getattr(torch, name)
        assert_same(got, eager(*tensors[: ELEMENTWISE[name].arity]), name)


def test_integer_corner_cases(device, fused):
    least = -(2**31)

    def define(fd, a, b):
        for op in (
            "div",
            "floordiv",
            "remainder",
            "pow",
            "gcd",
            "logical_right_shift",
            "bitwise_right_shift",
        ):
            fd.add_output(getattr(fd.ops, op)(a, b))

    a, b = torch.tensor([[least, -7, 5, -1, -6], [-1, 2, 0, -3, 40]], dtype=torch.int32, device=device)
    assert [x.tolist() for x in fused(define)(a, b)] == [
        [least, -3, 0, 0, 0],
        [least, -4, 0, 0, -1],
        [0, 1, 0, -1, 34],
        [0, 49, 1, -1, 0],
        [1, 1, 5, 1, 2],
        [0, 2**30 - 2, 5, 0, 0],
        [-1, -2, 5, -1, -1],
    ]


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts(device, dtype):
    x = torch.tensor([0, 1, 2.75, 0.3, 17, 100.5]).to(dtype)
    specials = special_values(dtype)
    floats = [d for d in (torch.float64, torch.float16, torch.bfloat16, torch.bool) if not dtype.is_complex]
    with FusionDefinition() as fd:
        for handle, targets in ((fd.from_pytorch(x), DTYPES), (fd.from_pytorch(specials), floats)):
            for target in targets:
                fd.add_output(fd.ops.cast(handle, DATA_TYPES[target]))
    agree(fd, [x, specials], DTYPES + floats, device)


def test_operators_and_numbers(device, check, fused):
    def formula(x, n):
        bits = ((n & 6) | 1) ^ (~n << 2) ^ (64 >> (n & 3))
        return -x + 1, 2 - x * 3, 1 / x, abs(x) ** 1.5, 2**x, x // 0.5, n // 3, bits, x < 0, x >= n

    def define(fd, x, n):
        for result in formula(x, n):
            fd.add_output(result)

    check(
        fused(define), formula, lambda: (torch.randn(40, device=device), torch.arange(-20, 20, device=device))
    )


def test_clamp_with_missing_and_huge_bounds(device, check, fused):
    def define(fd, x, n):
        for result in (
            fd.ops.clamp(x, None, 0.5),
            fd.ops.clamp(x, min=0),
            fd.ops.clamp(n, 2.7, float("inf")),
        ):
            fd.add_output(result)

    def make():
        return special_values(torch.float32).to(device), special_values(torch.int32).to(device)

    check(fused(define), lambda x, n: (x.clamp(max=0.5), x.clamp(min=0), n.clamp(min=2)), make)


@pytest.mark.parametrize("shapes", [((), ()), ((0, 3), (3,)), ((4, 1), (5,)), ((2, 1, 3), ())], ids=str)
def test_broadcasting(device, check, fused, shapes):
    def define(fd, a, b):
        fd.add_output(fd.ops.atan2(a, b))

    check(fused(define), torch.atan2, lambda: [torch.randn(shape, device=device) for shape in shapes])
