"""Misuse is refused with the type and phrase that nvFuser's users know, and with the user's line."""

import pytest
import torch

from fusionfe import DataType, FusionDefinition

INCOMPATIBLE = "incompatible function arguments"


def other_tensor():
    return FusionDefinition().define_tensor([2])


BAD_CALLS = [
    (TypeError, INCOMPATIBLE, lambda fd, x: fd.ops.add(x, "1")),
    (TypeError, INCOMPATIBLE, lambda fd, x: fd.ops.add(x, torch.ones(1))),
    (TypeError, INCOMPATIBLE, lambda fd, x: fd.ops.sum(x, axis=0)),
    (TypeError, INCOMPATIBLE, lambda fd, x: fd.ops.sum(x, [0.0])),
    (TypeError, INCOMPATIBLE, lambda fd, x: fd.ops.clamp(x, x, x)),
    (TypeError, INCOMPATIBLE, lambda fd, x: fd.define_tensor([2**63])),
    (TypeError, INCOMPATIBLE, lambda fd, x: fd.ops.aten(torch.add, [x, x], {}, [None])),
    (NotImplementedError, "uint16", lambda fd, x: fd.ops.cast(x, torch.uint16)),
    (RuntimeError, r"was neither symbolic\(-1\)", lambda fd, x: fd.define_tensor([-2])),
    (RuntimeError, "Length of contiguity argument", lambda fd, x: fd.define_tensor([2], [True, True])),
    (RuntimeError, "duplicated stride_order entries", lambda fd, x: fd.ops.stride_order(x, [0, -2])),
    (RuntimeError, "stride_order argument is out of range", lambda fd, x: fd.ops.stride_order(x, [0, 2])),
    (RuntimeError, "0-d tensor", lambda fd, x: fd.define_tensor([2], is_cpu=True)),
    (RuntimeError, "Tried to access out of boundary index", lambda fd, x: fd.ops.sum(x, [2])),
    (RuntimeError, "Tried to access out of boundary index", lambda fd, x: x.size(-3)),
    (RuntimeError, "No reduction axis", lambda fd, x: fd.ops.sum(x, [])),
    (RuntimeError, "unique", lambda fd, x: fd.ops.permute(x, [1, -1])),
    (RuntimeError, "greater than or equal to 0", lambda fd, x: fd.ops.slice(x, [-1, 0], [1, 1])),
    (RuntimeError, "equal to start_indices", lambda fd, x: fd.ops.slice(x, [2, 0], [1, 1])),
    (RuntimeError, "strides must be of const size 1", lambda fd, x: fd.ops.slice(x, [0, 0], [1, 1], [2, 1])),
    (RuntimeError, "does not match slice dimensions", lambda fd, x: fd.ops.slice(x, [0], [1])),
    (RuntimeError, "must be positive", lambda fd, x: fd.ops.strided_slice(x, [0, 0], [1, 1], [0, 1])),
    (RuntimeError, "Total element counts", lambda fd, x: fd.ops.reshape(x, [5, -1])),
    (RuntimeError, "A maximum of one value of -1", lambda fd, x: fd.ops.reshape(x, [-1, -1])),
    (RuntimeError, "Squeeze dim is outside of Tensor size", lambda fd, x: fd.ops.squeeze(x, [2])),
    (RuntimeError, "not a broadcast dim", lambda fd, x: fd.ops.squeeze(x, [0])),
    (RuntimeError, "cannot be expanded", lambda fd, x: fd.ops.expand(x, [3, 8])),
    (RuntimeError, "Invalid dimension to cat", lambda fd, x: fd.ops.cat([x, x], 2)),
    (RuntimeError, "Unexpected number of dimensions", lambda fd, x: fd.ops.cat([x, fd.ops.sum(x, 0)])),
    (RuntimeError, "Invalid number of padding widths", lambda fd, x: fd.ops.pad(x, [1])),
    (RuntimeError, "pad value must have the same dtype", lambda fd, x: fd.ops.pad(x, [1, 1], 1j)),
    (RuntimeError, "Condition should be of DataType Bool", lambda fd, x: fd.ops.where(x, x, x)),
    (RuntimeError, "length must be integer", lambda fd, x: fd.ops.iota(2.5)),
    (RuntimeError, "step value must not equal zero", lambda fd, x: fd.ops.iota(2, 0, 0)),
    (RuntimeError, "only create floating point", lambda fd, x: fd.ops.uniform(0, 1, [], dtype=DataType.Int)),
    (RuntimeError, "sizes 3 and 4 do not match", lambda fd, x: x + fd.ops.permute(x, [1, 0])),
    (RuntimeError, "cannot write sizes", lambda fd, x: fd.ops.copy_to(fd.ops.sum(x, 0), x)),
    (RuntimeError, "only an input", lambda fd, x: fd.add_output(x, -x)),
    (RuntimeError, "already updated", lambda fd, x: [fd.add_output(-x, x) for _ in range(2)]),
    (RuntimeError, "only tensors", lambda fd, x: fd.add_output(x.size(0))),
    (RuntimeError, "another definition", lambda fd, x: fd.ops.add(x, other_tensor())),
    (
        RuntimeError,
        "changes its arguments",
        lambda fd, x: fd.ops.aten(torch.ops.aten.neg_.default, [x], {}, [None]),
    ),
]


@pytest.mark.parametrize(("error", "phrase", "call"), BAD_CALLS)
def test_bad_call(error, phrase, call):
    with pytest.raises(error, match=phrase) as caught, FusionDefinition() as fd:
        call(fd, fd.define_tensor([3, 4]))
    assert f"at {__file__}:" in str(caught.value)


def test_lifecycle():
    fd = FusionDefinition()
    with pytest.raises(NotImplementedError, match="Fusion does not exist!"):
        fd.execute([])
    with fd:
        x = fd.define_tensor([])
    with pytest.raises(NotImplementedError, match="Fusion is empty!"):
        fd.execute([torch.ones(())])
    with pytest.raises(RuntimeError, match="Attempting to add to a completed definition!"):
        fd.ops.neg(x)
    with pytest.raises(NotImplementedError, match="cutlass_nvfp4_grouped_mm"):
        fd.ops.cutlass_nvfp4_grouped_mm(x, x, x, x)
    with fd:
        fd.add_output(-fd.define_tensor([]))
    assert fd.execute(iter([torch.ones(())]), backend="reference")[0].item() == -1
    with pytest.raises(AssertionError, match="must be a CUDA device"):
        fd.execute([torch.ones(())], device="meta")


BAD_INPUTS = [
    ("Expected 3 inputs, but got 2", lambda x: [x]),
    ("Expected input 1 to be an at::Tensor but got scalar", lambda x: [1.0, 2]),
    ("Expected input 2 to be a scalar but got a tensor", lambda x: [x, x]),
    ("input 2 .* is not compatible with the expected data type", lambda x: [x, 2.5]),
    ("input 1 to be bound to a tensor of dtype torch.float32.*float64", lambda x: [x.double(), 2]),
    ("input 1 to be bound to a tensor of rank 2.*rank 1", lambda x: [x[0], 2]),
    ("input 1 .* Tried to bind to a constant value 4 as 3", lambda x: [x[:, :3].contiguous(), 2]),
    ("input 1 .* stride mismatch with contiguity info", lambda x: [x.T, 2]),
    ("input 1 to be a strided tensor.*sparse_coo", lambda x: [x.to_sparse(), 2]),
    (r"input \d to be on .*meta", lambda x: [x.to("meta"), 2]),
    ("sizes 4 and 1 do not match", lambda x: [x[:1], 2]),
    ("Total element counts", lambda x: [x, 3]),
]


@pytest.mark.parametrize(("phrase", "spoil"), BAD_INPUTS)
def test_bad_input_writes_nothing(device, phrase, spoil):
    with FusionDefinition() as fd:
        state, x = fd.define_tensor([-1, -1]), fd.define_tensor([-1, 4], True)
        fd.ops.copy_to(state, state + 1)
        fd.add_output(fd.ops.reshape(state + x, [fd.define_scalar(DataType.Int), -1]))
    state, x = torch.zeros(4, 4, device=device), torch.ones(4, 4, device=device)
    fd.execute([state, x, 2])
    with pytest.raises(RuntimeError, match=phrase):
        fd.execute([state, *spoil(x)])
    assert (state == 1).all()


def test_error_names_the_line_of_the_definition_that_ran(device):
    first, second = FusionDefinition(), FusionDefinition()
    with first:
        first.add_output(first.ops.reshape(first.define_tensor([-1]), [7]))
    with second:
        second.add_output(second.ops.reshape(second.define_tensor([-1]), [7]))
    for fd in (first, second):
        with pytest.raises(RuntimeError, match="in reshape") as caught:
            fd.execute([torch.ones(6, device=device)])
        assert str(caught.value).endswith(fd.program.records[1].line)


def test_destination_that_overlaps_itself_is_refused_before_any_write(device):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.ops.copy_to(a, a + 1)
        fd.add_output(a, alias_input=b)
    a, base = torch.zeros(3, 3, device=device), torch.zeros(9, device=device)
    for strides in ((0, 1), (2, 1)):
        with pytest.raises(RuntimeError, match="overlap"):
            fd.execute([a, base.as_strided((3, 3), strides)])
    assert not a.any() and not base.any()


@pytest.mark.parametrize("index", [-1, 3])
def test_reference_refuses_an_index_out_of_range(index):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.ops.copy_to(x, x + 1)
        fd.add_output(fd.ops.gather(x, fd.define_tensor([-1], dtype=DataType.Int), 0))
    x = torch.zeros(3)
    with pytest.raises(RuntimeError, match=f"index {index} is out of range"):
        fd.execute([x, torch.tensor([0, index])], backend="reference")
    assert not x.any()
