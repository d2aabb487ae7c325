"""Shrunk cases that campaigns found. They are written out, so that new steps do not change them."""

# ruff: noqa: E501

import pytest
import torch

from tests.fuzz import checking
from tests.fuzz.cases import Case, Input
from tests.fuzz.test_random import BACKEND, pytestmark  # noqa: F401

FOUND = {
    "a window's tile is the whole nest": Case(
        (
            "import torch",
            "tv0 = fd.define_tensor(shape=[1, -1, -1], contiguity=[None, False, False], dtype=DataType.Float)",
            "tv1 = fd.define_tensor(shape=[-1, 1, -1], contiguity=[False, None, False], dtype=DataType.Float)",
            "tv2 = fd.define_tensor(shape=[1, -1, -1], contiguity=[None, False, False], dtype=DataType.Float)",
            "tv3 = fd.ops.permute(tv0, [0, 2, 1])",
            "tv4 = fd.ops.permute(tv2, [0, 2, 1])",
            "tv6, tv5, _ = fd.ops.aten(torch.ops.aten.convolution_backward.default, [tv4, tv3, tv1, None, [3], [1], [1], False, [0], 2, [True, True, False]], {}, [[torch.float32, [1, 2, 4], [8, 1, 2]], [torch.float32, [2, 1, 4], [4, 1, 1]], None])",
            "fd.add_output(tv5)",
        ),
        (
            (
                Input(torch.float32, (1, 4, 2), (8, 2, 1), 0, 0, "quarters"),
                Input(torch.float32, (2, 1, 4), (4, 4, 1), 0, 1, "quarters"),
                Input(torch.float32, (1, 1, 2), (2, 2, 1), 0, 2, "quarters"),
            ),
        ),
        0,
        1,
    ),
    "a load that takes a window of memory heeds no mask": Case(
        (
            "import torch",
            "tv0 = fd.define_tensor(shape=[-1, -1, -1, -1], contiguity=[False, False, False, False], dtype=DataType.BFloat16)",
            "tv1 = fd.ops.permute(tv0, [0, 3, 1, 2])",
            "tv2 = fd.define_tensor(shape=[-1, 1, -1, -1], contiguity=[False, None, False, False], dtype=DataType.BFloat16)",
            "tv3 = fd.define_tensor(shape=[-1, -1, -1, -1], contiguity=[False, False, False, False], dtype=DataType.BFloat16)",
            "tv4 = fd.ops.permute(tv3, [0, 3, 1, 2])",
            "s0 = fd.ops.size(tv0, 1)",
            "s1 = fd.ops.size(tv0, 2)",
            "s2 = fd.define_scalar(None, dtype=DataType.Int)",
            "s3 = fd.define_scalar(None, dtype=DataType.Int)",
            "tv5, tv6, _ = fd.ops.aten(torch.ops.aten.convolution_backward.default, [tv4, tv1, tv2, None, [3, 1], [2, 0], [1, 1], False, [0, 0], 12, [True, True, False]], {}, [[torch.bfloat16, [2, 12, s0, s1], [s2, 1, s3, 12]], [torch.bfloat16, [12, 1, 3, 3], [9, 1, 3, 1]], None])",
            "fd.add_output(tv5)",
            "fd.add_output(tv6)",
        ),
        (
            (
                Input(torch.bfloat16, (2, 8, 6, 12), (576, 72, 12, 1), 0, 0, "quarters"),
                Input(torch.bfloat16, (12, 1, 3, 3), (9, 9, 3, 1), 0, 1, "normal"),
                Input(torch.bfloat16, (2, 4, 4, 12), (1, 96, 2, 8), 0, 2, "quarters"),
                576,
                72,
            ),
        ),
        964686,
        1,
    ),
    "an index that came through a tile is checked": Case(
        (
            "tv0 = fd.define_tensor(shape=[-1, -1, -1], contiguity=[False, False, False], dtype=DataType.Float)",
            "tv1, tv2, tv3 = fd.ops.welford(tv0, [0])",
            "tv15 = fd.define_tensor(shape=[-1, -1, -1], contiguity=[False, False, False], dtype=DataType.Float)",
            "tv17 = fd.ops.strided_slice(tv15, [0, 0, 12], [1, 1099511627776, -1], [1, 1, 1])",
            "tv18 = fd.ops.reshape(tv17, [1, 20, 1, 11])",
            "tv20, tv21 = fd.ops.var_mean(tv18, [1, 3], correction=0, keepdim=True)",
            "tv22 = fd.ops.sub(tv18, tv21)",
            "tv23 = fd.ops.reshape(tv22, [1, 20, 11])",
            "tv26 = fd.define_tensor(shape=[1, -1, -1], contiguity=[None, False, None], dtype=DataType.Float)",
            "tv27 = fd.define_tensor(shape=[1, -1, -1], contiguity=[None, False, False], dtype=DataType.Int)",
            "tv28 = fd.ops.scatter(tv23, tv27, tv26, 2)",
            "fd.add_output(tv1)",
            "fd.add_output(tv3)",
            "fd.add_output(tv28)",
        ),
        (
            (
                Input(torch.float32, (3, 20, 24), (552, 1, 23), 1, 0, "normal"),
                Input(torch.float32, (3, 20, 24), (480, 24, 1), 1, 3, "quarters"),
                Input(torch.float32, (1, 20, 2), (20, 1, 0), 0, 5, "quarters"),
                Input(torch.int64, (1, 20, 2), (1, 1, 20), 0, 6, 11),
            ),
        ),
        209107,
        1,
    ),
    "scratch leaves no room for a grid's blocks": Case(
        (
            "tv0 = fd.define_tensor(shape=[9, 4096], contiguity=[False, False], dtype=DataType.Int)",
            "tv2 = fd.define_tensor(shape=[9, 4096], contiguity=[False, False], dtype=DataType.Float)",
            "tv3 = fd.ops.add(tv0, tv2)",
            "tv5 = fd.ops.sum(tv3, dims=[1], keepdim=True)",
            "tv8 = fd.ops.mul(tv3, tv5)",
            "tv16 = fd.ops.max(tv8, dims=[0], keepdim=True)",
            "tv17 = fd.ops.sub(tv8, tv16)",
            "tv19 = fd.ops.sum(tv17, dims=[0], keepdim=True)",
            "fd.add_output(tv19)",
        ),
        (
            (
                Input(torch.int64, (9, 4096), (4096, 1), 16, 0, "normal"),
                Input(torch.float32, (9, 4096), (4099, 1), 1, 1, "normal"),
            ),
        ),
        0,
        1,
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_found(name):
    checking.check(FOUND[name], BACKEND)
