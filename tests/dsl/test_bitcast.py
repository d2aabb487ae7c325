"""`bitcast` is torch's `view(dtype)`, and moving a narrow float keeps its bits."""

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.records.dtypes import DATA_TYPES, FP4, copyable
from tests.dsl.test_programs import rebuilt

DTYPES = [dtype for dtype in DATA_TYPES if dtype is not torch.bool]
NARROW = [dtype for dtype in DTYPES if dtype.is_floating_point and dtype.itemsize < 4]


def random_bits(dtype, device, rows=9, nbytes=96):
    """Every byte occurs, so there are NaNs of all kinds."""
    return (torch.randperm(rows * nbytes, device=device) % 256).byte().view(rows, nbytes).view(dtype)


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert torch.equal(*(copyable(x).contiguous().view(torch.uint8) for x in (got, want)))


@pytest.mark.parametrize("source", [torch.uint8, torch.half, torch.float32, torch.complex128], ids=str)
def test_to_every_dtype(fused, device, source):
    def define(fd, x):
        for dtype in DTYPES:
            fd.add_output(fd.ops.clone(fd.ops.bitcast(x, dtype)))

    x = random_bits(source, device)
    for got, dtype in zip(fused(define)(x), DTYPES, strict=True):
        assert_same_bits(got, x.view(dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_moves_keep_the_bits_of_narrow_floats(fused, backend, device, dtype):
    def define(fd, x, y):
        joined = fd.ops.cat([x, fd.ops.bitcast(y, dtype)], 1)
        fd.add_output(fd.ops.stride_order(fd.ops.flip(joined, [0]), [0, 1]))
        fd.add_output(fd.ops.bitcast(x, DataType.Int32) + 0)

    x, y = random_bits(dtype, device, 32), random_bits(torch.float32, device, 32)
    moved, words = fused(define)(x, y)
    bits = torch.cat([x.view(torch.uint8), y.view(torch.uint8)], 1).flip(0)
    assert_same_bits(moved, bits.view(dtype))
    assert_same_bits(words, x.view(torch.int32))


def test_it_is_a_view_where_the_strides_allow(device):
    x = torch.randn(6, 8, device=device)
    with FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        pairs = fd.ops.bitcast(fd.ops.slice(t, [1, 2], [5, 6]), DataType.ComplexFloat)
        copied = fd.ops.bitcast(fd.ops.permute(t, [1, 0]), DataType.Int)
        fd.ops.copy_to(t, t * 2)
        for result in (pairs, fd.ops.imag(pairs), copied):
            fd.add_output(result)
    assert rebuilt(fd).program == fd.program
    old = x.clone()
    pairs, parts, copied = fd.execute([x])
    assert (pairs.data_ptr(), pairs.stride()) == (x[1, 2].data_ptr(), (4, 1))
    assert torch.equal(parts, old[1:5, 3:6:2] * 2)
    assert torch.equal(copied, old.T.contiguous().view(torch.int64))


def test_a_16_bit_result_is_rounded_first(fused, device):
    x = torch.randn(40, 16, device=device)
    run = fused(
        lambda fd, x: fd.add_output(fd.ops.bitcast(fd.ops.cast(x * 3, torch.bfloat16), torch.int32) >> 1)
    )
    for rows in (40, 7, 0, 33, 21):
        assert torch.equal(run(x[:rows])[0], (x[:rows] * 3).bfloat16().view(torch.int32) >> 1)


def test_wider_elements_of_an_unaligned_input(fused, device):
    x = random_bits(torch.uint8, device).flatten()[1:]

    def define(fd, x):
        words = fd.ops.bitcast(fd.ops.slice(x, [3], [403]), DataType.Int32)
        fd.add_output(words)
        fd.add_output(words + 1)

    words, more = fused(define)(x)
    assert words.data_ptr() == x[3].data_ptr()
    assert torch.equal(words, x[3:403].view(torch.int32))
    assert torch.equal(more, words + 1)


@pytest.mark.parametrize(
    "message, call",
    [
        ("multiple of 2", lambda fd, x: fd.ops.bitcast(x, DataType.Double)),
        ("at least one dim", lambda fd, x: fd.ops.bitcast(fd.ops.sum(x), DataType.UInt8)),
        ("cannot write through", lambda fd, x: fd.ops.copy_to(fd.ops.bitcast(x, DataType.Int32), x)),
        ("add is not defined", lambda fd, x: fd.ops.bitcast(x, FP4) + 1),
        ("sum is not defined", lambda fd, x: fd.ops.sum(fd.ops.bitcast(x, FP4))),
        ("cast first", lambda fd, x: fd.ops.copy_to(fd.define_tensor([4, 3], dtype=FP4), x)),
    ],
)
def test_misuse_names_the_line(message, call):
    with FusionDefinition() as fd, pytest.raises(RuntimeError, match=f"(?s){message}.*test_bitcast.py"):
        call(fd, fd.define_tensor([4, 3]))
