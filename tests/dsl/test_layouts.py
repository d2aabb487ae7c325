"""Strides, alignment and memory formats of inputs and outputs."""

import pytest
import torch

from fusionfe import DataType, FusionDefinition

SIDE = 1024  # A race between thread blocks only shows when there are many blocks.


# Reuse of one definition


def test_one_definition_across_shapes_and_strides(device, check):
    """A definition with free sizes and strides stays right as both change between calls."""
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape=[-1, -1], contiguity=[False, False], dtype=DataType.Float)
        fd.add_output(fd.ops.neg(x))
        fd.add_output(fd.ops.sum(x, [1]))

    for make in (
        lambda: torch.randn(16, 64, device=device),
        lambda: torch.randn(64, 16, device=device).t(),
        lambda: torch.randn(16, 128, device=device)[:, ::2],
        lambda: torch.randn(16, 67, device=device)[:, :64],
        lambda: torch.randn(64, 16, device=device),
        lambda: torch.randn(3, 2051, device=device),
        lambda: torch.randn(5, 1, device=device),
        lambda: torch.randn(16, 64, device=device),
    ):
        check(lambda x: fd.execute([x]), lambda x: (-x, x.sum(1)), make, tol=2e-4)


# Alignment


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_unaligned_input_after_an_aligned_one(device, check, fused, dtype):
    """Inputs that differ only in the alignment of their first element all give right results."""

    def define(fd, x):
        fd.add_output(fd.ops.neg(fd.ops.cast(x, dtype=DataType.Float)))

    n = SIDE * SIDE // 2
    run = fused(define)
    for offset in (0, 1, 2, 3, 4, 0):
        check(
            run,
            lambda x: -x.float(),
            lambda: torch.randn(n + 8, device=device).to(dtype)[offset : offset + n],
            exact=True,
        )


def test_operands_with_different_innermost_dimensions(device, check, fused):
    """A broadcast operand stored column-major combines with a row-major one and is returned."""

    def define(fd, table, x):
        wide = fd.ops.broadcast(table, [True, False, False])
        fd.add_output(fd.ops.add(wide, x))
        fd.add_output(wide)

    def make():
        return torch.randn(68, 130, device=device).t(), torch.randn(5, 130, 68, device=device)

    check(fused(define), lambda table, x: (table + x, table[None]), make)


# Memory formats


def test_channels_last_mixed_with_contiguous(device, check, fused):
    """Operands in different memory formats are paired by logical index."""

    def define(fd, a, b):
        product = fd.ops.mul(a, b)
        fd.add_output(product)
        fd.add_output(fd.ops.sum(product, [0, 2, 3]))

    def make():
        a = torch.randn(3, 8, 5, 8, device=device).contiguous(memory_format=torch.channels_last)
        return a, torch.randn(3, 8, 5, 8, device=device)

    check(fused(define), lambda a, b: (a * b, (a * b).sum((0, 2, 3))), make, tol=1e-4)


# 64-bit indexing


def test_few_elements_at_offsets_beyond_int32(device, check):
    """The index width follows the largest offset, not the element count or an earlier call."""
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape=[-1, -1], contiguity=[False, True], dtype=DataType.Bool)
        fd.add_output(fd.ops.cast(x, dtype=DataType.Float))

    def make(row_stride):
        x = torch.empty_strided((3, 32), (row_stride, 1), dtype=torch.bool, device=device)
        return x.copy_(torch.rand(3, 32, device=device) > 0.5)

    for row_stride in (64, 2**30 + 64):  # The second reserves 2 GiB and touches 96 bytes of it.
        check(lambda x: fd.execute([x]), lambda x: x.float(), lambda: make(row_stride), exact=True)


# Layouts of outputs


def test_results_keep_the_memory_order_on_which_operands_agree(device, fused):
    def define(fd, last, plain, bias):
        shifted = last + fd.ops.broadcast(bias, [True, False, True, True])
        wide = fd.ops.expand(bias, [6, -1])
        for result in (shifted, fd.ops.sum(last, [0]), last * plain, -wide, fd.ops.clone(wide)):
            fd.add_output(result)
        fd.add_output(fd.ops.stride_order(-plain, [0, 1, 3, 2]))

    plain = torch.randn(2, 3, 4, 5, device=device)
    last = plain.contiguous(memory_format=torch.channels_last)
    strides = [x.stride() for x in fused(define)(last, plain, torch.randn(3, device=device))]
    assert strides == [last.stride(), (1, 15, 3), plain.stride(), (0, 1), (3, 1), (1, 2, 30, 6)]


def test_a_view_shares_its_base_though_an_equal_result_lies_between(device, fused):
    def define(fd, x):
        base = -x
        for result in (base, -x, fd.ops.reshape(base, [2, 3])):
            fd.add_output(result)

    base, equal, view = fused(define)(torch.randn(6, device=device))
    assert view.data_ptr() == base.data_ptr() != equal.data_ptr()


def test_views_share_storage_and_copies_do_not(device, fused):
    def define(fd, x):
        ops = fd.ops
        views = x, ops.set(x), ops.permute(x, [1, 0]), ops.reshape(x, [-1]), ops.stride_order(x, [1, 0])
        for result in (*views, ops.clone(x), ops.real(x), ops.stride_order(x, [0, 1]), -x, -x):
            fd.add_output(result)

    x = torch.randn(3, 4, device=device, requires_grad=True)
    outputs = fused(define)(x)
    assert {y.data_ptr() for y in outputs[:5]} == {x.data_ptr()}
    assert len({y.data_ptr() for y in outputs[4:]}) == 6
    assert not any(y.requires_grad for y in outputs)


def test_index_input_takes_both_widths(device, check):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1], dtype=DataType.Index) * 2**40)
    for dtype in (torch.int32, torch.int64):
        check(
            lambda x: fd.execute([x]),
            lambda x: x.long() * 2**40,
            lambda: torch.arange(5, device=device).to(dtype),
        )
