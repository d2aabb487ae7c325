"""Every op on every dtype it takes, on strided, 0-d and empty tensors of awkward values.

Generated kernels must agree with the reference evaluator, and so must the definition that `repr` rebuilds.
"""

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.records import verify
from fusionfe.records.dtypes import DATA_TYPES, FP4, compute_dtype, convert_number
from fusionfe.records.elementwise import ELEMENTWISE
from fusionfe.records.ops import Operators
from fusionfe.records.table import COMPOSITES, LIBRARY
from tests.dsl.test_programs import flatten, rebuilt
from tests.samples import assert_same, operand_grid, special_values

# x is a matrix, i holds indices of its columns, and s is a scalar of x's category.
ON_MATRICES = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), "(x, 1)"),
    **dict.fromkeys(("gather", "take_along_axis"), "(x, i, 1)"),
    "argsort": "(x, 1, stable=True)",
    "sort": "(x, 1, stable=True)[1]",
    "associative_scan": "(ops.maximum, x, 1)",
    "scatter_reduce": "(x, 1, i, x, 'sum')",
    "topk": "(x, 2, sorted=True)[0]",
    "permute": "(x, [1, 0])",
    "stride_order": "(x, [1, 0])",
    "slice": "(x, [0, 1], [x.size(0), 3])",
    "strided_slice": "(x, [1, 0], [9, -1], [2, 2])",
    "select": "(x, 2, 1)",
    "flip": "(x, [1])",
    "triu": "(x, 1)",
    "pad": "(x, [2, -2], s)",
    "cat": "([x, x], 1)",
    "index_select": "(x, ops.iota(4, 3, -1), 1)",
    "embedding_fwd": "(i, ops.permute(x, [1, 0]))",
    "scatter": "(x, i, x, 1)",
    "index_put_accumulate": "(x, ops.iota(x.size(0)), x)",
    "matmul": "(x, ops.permute(x, [1, 0]))",
    "linear": "(x, x)",
    "grouped_mm": "(x, ops.permute(x, [1, 0]), ops.iota(2, 1, 3, DataType.Int32))",
    "batch_norm": "(ops.permute(x, [1, 0]), None, None, None, None, 0.1, 1e-5, True)[1]",
    "iota": "(x.size(0), 1, 2, x.dtype())",
}
ON_ANY_RANK = {
    **dict.fromkeys(("set", "segment_set", "clone"), "(x)"),
    **dict.fromkeys(("sum", "prod", "max", "min", "argmax", "argmin"), "(x, [-1])"),
    **dict.fromkeys(("var", "var_mean", "welford"), "(x, [-1])"),
    **dict.fromkeys(("rand_like", "randn_like"), "(x, rng_seed=1, rng_offset=2)"),
    **dict.fromkeys(
        ("uniform", "normal"), "(1.0, 2.0, x.shape(), rng_seed=3, rng_offset=4, dtype=x.dtype())"
    ),
    "cast": "(x, DataType.ComplexDouble)",
    "full": "(x.shape(), s, x.dtype())",
    "reshape": "(x, [-1, 1])",
    "expand": "(x, [2, *x.shape()])",
    "broadcast": "(x, [True] + [False] * x.ndim)",
    "broadcast_in_dim": "(x, [*x.shape(), 3], range(x.ndim))",
    "squeeze": "(ops.expand(x, [1, *x.shape()]), [0])",
    "copy_to": "(ops.clone(x), ops.full([], s, x.dtype()))",
}
# Their dtypes do not vary, or they have tests of their own.
ELSEWHERE = {"shape", "size", "aten", "sdpfa_fwd", "sdpfa_bwd"}
ELSEWHERE |= {"bitcast", "nv_block_quantize", "scaled_mm", "scaled_product"}
# Where both zeros meet, also as a sum's start and its one term, either may result.
EITHER_ZERO = {"maximum", "minimum", "clamp", "relu", "max", "min", "sum", "var_mean", "welford"}

each_dtype = pytest.mark.parametrize("dtype", [dtype for dtype in DATA_TYPES if dtype is not FP4], ids=str)


def test_no_op_is_left_out():
    recording = {name for name in dir(Operators) if hasattr(getattr(Operators, name), "__wrapped__")}
    assert recording == {*ELEMENTWISE, *ON_MATRICES, *ON_ANY_RANK, *ELSEWHERE, *COMPOSITES}


def elementwise_calls():
    for name, op in ELEMENTWISE.items():
        args = ["x", "y", "z"][: op.arity - op.scalars] + ["1", "2"][: op.scalars]
        yield name, "(ops.cast(z, DataType.Bool), x, y)" if name == "where" else f"({', '.join(args)})"


def record(calls, inputs):
    """One definition of all the calls that take these inputs, and the op behind each output."""

    def define(calls):
        with FusionDefinition() as fd:
            scope = {name: fd.from_pytorch(x) for name, x in inputs.items()}
            s = convert_number(2, compute_dtype(inputs["x"].dtype))
            scope |= {"ops": fd.ops, "DataType": DataType, "s": s}
            results = [(op, x) for op, args in calls for x in flatten([eval(f"ops.{op}{args}", scope)])]
            for _, result in results:
                fd.add_output(result)
        return fd, [op for op, _ in results]

    def takes(op, args):
        try:
            fd = define([(op, args)])[0]
            if op in LIBRARY:  # It takes what torch does, on this device and on the CPU.
                fd.execute(list(inputs.values()), "reference")
                fd.execute([strided(x.cpu()) for x in inputs.values()], "reference")
        except RuntimeError as error:
            refusals = ("is not defined for", "cannot be ordered", "only create floating", "does not suit")
            assert op in LIBRARY or any(phrase in str(error) for phrase in refusals)
            return False
        return True

    return define([call for call in calls if takes(*call)])


def agree(calls, inputs, device, layouts):
    fd, ops = record(calls, {name: layouts[0](x.to(device)) for name, x in inputs.items()})
    assert rebuilt(fd).program == fd.program
    verify(fd.program)
    for layout in layouts:
        outputs = fd.execute([layout(x.to(device)) for x in inputs.values()])
        expected = fd.execute([layout(x) for x in inputs.values()], "reference")
        for op, got, want in zip(ops, outputs, expected, strict=True):
            assert_same(got, want, op)
            if want.is_floating_point() and op not in EITHER_ZERO and op not in LIBRARY:
                got, want = got.cpu().double(), want.cpu().double()
                assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0]), f"{op}: sign of zero"


def strided(x):
    """Column-major, with gaps, and off any alignment."""
    room = torch.empty(x.shape[1], 2 * x.shape[0] + 1, dtype=x.dtype, device=x.device)
    return room[:, 1::2].T.copy_(x)


def empty(x):
    return strided(x)[:0]


@pytest.fixture
def device(backend, device):
    if backend == "reference":
        pytest.skip("it is the oracle")
    return device


@each_dtype
def test_elementwise_ops(device, dtype):
    count = len(special_values(dtype))
    inputs = {name: x.view(count, count) for name, x in zip("xyz", operand_grid(dtype, 3))}
    agree(list(elementwise_calls()), inputs, device, [strided, empty])


@each_dtype
def test_other_ops(device, dtype):
    values = special_values(dtype)
    x = torch.stack([values[k % len(values)] for k in range(24)]).view(6, 4)
    inputs = {"x": x, "i": torch.rand(6, 4).argsort(1)}
    agree([*ON_MATRICES.items(), *ON_ANY_RANK.items()], inputs, device, [strided, empty])


@each_dtype
def test_ops_on_0d_tensors(device, dtype):
    values = special_values(dtype)
    grid = torch.stack([values[k % len(values)] for k in range(len(values) + 5)])
    inputs = {"x": grid, "y": grid[2:], "z": grid[5:]}
    layouts = [lambda x, k=k: x[k].clone() for k in range(len(values))]
    agree([*elementwise_calls(), *ON_ANY_RANK.items()], inputs, device, layouts)
