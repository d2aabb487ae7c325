"""Result dtypes, against what nvFuser 0.2.36 gave. There, T is a tensor, Z a 0-d one and S a scalar."""

import csv
from pathlib import Path

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.records.dtypes import TORCH_DTYPES, convert_number

with (Path(__file__).parent / "nvfuser-dtypes.csv").open() as file:
    ROWS = [(row["op"], row["operands"].split(), row["result"]) for row in csv.DictReader(file)]

REDUCTIONS = ("sum", "prod", "max", "min", "var", "var_mean", "welford")
SCANS = ("cumsum", "cumprod", "cummax")


def result_dtypes(op, operands):
    fd = FusionDefinition()
    args = []
    for kind, name in (operand.split(":") for operand in operands):
        dtype = DataType[name]
        args.append(
            fd.define_scalar(dtype) if kind == "S" else fd.define_tensor([-1] * (kind == "T"), dtype=dtype)
        )
    args += [[0]] if op in REDUCTIONS else [0] if op in SCANS else []
    try:
        results = getattr(fd.ops, op)(*args)
    except RuntimeError:
        return "RuntimeError"
    return " ".join(x.dtype().name for x in (results if isinstance(results, tuple) else [results]))


def torch_refuses(op, operands):
    name = {"mod": "fmod", "erfcinv": "erfinv"}.get(op, op)
    function = torch.nn.functional.silu if op == "silu" else getattr(torch, name)
    tensor = torch.ones(2, dtype=TORCH_DTYPES[DataType[operands[0][2:]]])
    try:
        function(*[tensor] * len(operands))
    except (RuntimeError, TypeError):
        return True
    return False


def allowed_difference(op, operands, theirs, ours):
    names = {operand[2:] for operand in operands}
    if theirs == "RuntimeError":
        has_half = bool(names & {"Half", "BFloat16"})
        bool_as_int = operands == ["T:Bool", "S:Int"] and ours == "Int"
        return bool_as_int or (has_half and (ours == "ComplexFloat" or op == "var_mean"))
    if ours == "RuntimeError":
        return torch_refuses(op, operands)
    if op in ("var", "var_mean", "welford") and not names & {"Half", "BFloat16", "Float", "Double"}:
        (name,) = names
        mean = name if "Complex" in name else "Double"
        var = mean.removeprefix("Complex")
        return ours == {"var": var, "var_mean": f"{var} {mean}", "welford": f"{mean} {var} Index"}[op]
    return False


def test_result_dtypes_equal_nvfusers():
    assert len(ROWS) == 1591
    results = [(op, operands, theirs, result_dtypes(op, operands)) for op, operands, theirs in ROWS]
    assert [row for row in results if row[2] != row[3] and not allowed_difference(*row)] == []


def test_sizes_promote_to_index():
    fd = FusionDefinition()
    x = fd.define_tensor([-1], dtype=DataType.Int32)
    assert (x.size(0) * 2).dtype() is DataType.Index
    assert (x + x.size(0)).dtype() is DataType.Int32


def test_full_reduction_promotes_like_a_tensor_with_dims():
    fd = FusionDefinition()
    x, total = fd.define_tensor([-1]), fd.ops.sum(fd.define_tensor([-1], dtype=DataType.Double))
    assert (x + total).dtype() is DataType.Double
    assert (x + fd.ops.neg(total)).dtype() is DataType.Float


def test_float8_computes_as_float():
    fd = FusionDefinition()
    a, b = (fd.define_tensor([-1], dtype=d) for d in (DataType.Float8_e4m3fn, DataType.Float8_e5m2))
    assert [x.dtype() for x in (a + a, a * b, abs(a))] == [DataType.Float, DataType.Float, a.dtype()]


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (-2.9, torch.int32, -2),
        (2**31, torch.int32, -(2**31)),
        (-1, torch.uint8, 255),
        (2**63 - 1, torch.int64, 2**63 - 1),
        (0.1, torch.bfloat16, 0.10009765625),
        (0.5j, torch.bool, True),
    ],
)
def test_constants_are_converted(value, dtype, expected):
    assert convert_number(value, dtype) == expected
