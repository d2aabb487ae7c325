"""Equality of programs, and shapes worked out from symbolic sizes."""

import pytest
import sympy
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.executor.dispatch import executor_for
from fusionfe.records.layout import compute_tensor_descriptor, overlaps_itself
from fusionfe.records.shapes import Shapes, slice_range


def scaled_by(constant):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * constant)
    return fd.program


def test_equal_programs_share_an_executor_wherever_they_were_recorded():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.define_tensor([-1]), fd.define_scalar(2.0)))
    assert executor_for(fd.program) is executor_for(scaled_by(2.0))
    assert fd.program.records[1] == scaled_by(2.0).records[1]
    assert fd.program.records[1].line != scaled_by(2.0).records[1].line


def test_constants_that_python_calls_equal_stay_apart():
    constants = [0.0, -0.0, 0, False, 0j, complex(0, -0.0), 1, 1.0, True, float("nan")]
    assert len(set(map(scaled_by, constants))) == len(constants)
    assert scaled_by(float("nan")) == scaled_by(float("nan"))


def test_sizes_stay_symbolic():
    rows, columns = sympy.symbols("rows columns", integer=True, positive=True)
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        scale = fd.define_scalar(DataType.Int)
        m, n = x.shape()
        centred = x - fd.ops.broadcast_in_dim(fd.ops.sum(x, [1]) * scale, [m, n], [0])
        joined = fd.ops.cat([centred, fd.ops.pad(x, [0, 0, 1, 2])], 0)
        flat = fd.ops.reshape(joined, [(m * 2 + 3) * n])
    shapes = Shapes(fd.program, lambda i: (rows, columns), lambda i: pytest.fail("no size needs this"))
    assert shapes.of(joined.operand) == (2 * rows + 3, columns)
    assert shapes.of(flat.operand) == ((2 * rows + 3) * columns,)


def test_size_from_a_long_chain_and_from_a_float():
    with FusionDefinition() as fd:
        length = fd.ops.cast(fd.ops.ceil(fd.define_scalar() * 2), DataType.Int)
        for _ in range(5000):
            length = length + 1
        x = fd.ops.iota(length / -7 * -1)
    assert Shapes(fd.program, None, lambda i: 1.6).of(x.operand) == (5004 // 7,)


def test_slice_range_is_pythons():
    for size in (0, 1, 5):
        for start in range(-7, 8):
            for end in range(-7, 8):
                for step in (1, 2, 3):
                    expected = range(size)[start:end:step]
                    assert slice_range(size, start, end, step) == (expected.start, len(expected))


@pytest.mark.parametrize(
    ("sizes", "strides", "expected"),
    [
        ((4, 1, 6), (6, 6, 1), ([True, None, True], [2, 1, 0])),
        ((5, 3), (0, 1), ([None, True], [1, 0])),
        ((3, 5), (1, 4), ([False, True], [0, 1])),
        ((2, 3, 4, 5), (60, 1, 15, 3), ([True] * 4, [3, 0, 2, 1])),
    ],
)
def test_tensor_descriptor(sizes, strides, expected):
    assert compute_tensor_descriptor(sizes, strides) == expected


def test_overlap_within_a_tensor_is_exact():
    for sizes, strides in zip(torch.randint(5, (300, 3)).tolist(), torch.randint(9, (300, 3)).tolist()):
        offsets = torch.arange(100).as_strided(sizes, strides)
        assert overlaps_itself(sizes, strides) == (offsets.unique().numel() < offsets.numel())
