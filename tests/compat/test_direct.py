"""What `nvfuser_direct` has beyond fusionfe's own definition."""

import unittest

import pytest
import torch

import fusionfe
from fusionfe import DataType
from tests.dsl.test_programs import PROGRAMS, flatten
from tests.samples import assert_same


def plus(module, constant):
    with module.FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.define_tensor([-1]), constant))
    return fd


def test_lru_cache(direct, device):
    cache = direct.LRUCache(max_fusions=2)
    first, second, _, _ = (cache.cache_compile(plus(direct, k).fusion) for k in (1, 2, 1, 3))
    fd = plus(direct, 1)
    fd.fec = cache.cache_compile(fd.fusion)
    del fd._fusion
    assert fd.fec is first and "add(tv0, 1)" in repr(fd)
    assert fd.execute([torch.ones(1, device=device)])[0].item() == 2
    assert cache.cache_compile(plus(direct, 2).fusion) is not second
    assert cache.num_fusions() == 2
    assert cache.stats().endswith("\t1 -> 2 hits\nCache Lookups: 6\nCache Hits: 2\nHit Rate: 33.3333%\n")


def test_validate_definition(direct):
    assert plus(direct, 1).validate_definition() == (True, None)
    assert direct.FusionDefinition().validate_definition()[1].startswith("Fusion does not exist!")


def test_module_level_forms(direct, device):
    fusion = direct.Fusion()
    guard = direct.FusionGuard(fusion)
    x = direct.define_tensor([-1])
    fusion.add_input(x)
    fusion.add_output(direct.ops.add(x, direct.define_scalar(1)))
    del guard
    assert isinstance(x, direct.TensorView) and fusion == plus(direct, 1).fusion
    assert direct.FusionExecutorCache(fusion).execute([torch.ones(1, device=device)])[0].item() == 2
    with pytest.raises(RuntimeError, match="no definition is open"):
        direct.ops.neg(x)
    assert not hasattr(direct.ops, "conv2d")


def test_ops_of_a_finished_definition_record_into_the_open_one(direct):
    earlier = plus(direct, 2)
    with direct.FusionDefinition() as fd:
        fd.add_output(earlier.ops.add(fd.define_tensor([-1]), 1))
    with earlier:
        earlier.add_output(earlier.ops.add(earlier.define_tensor([-1]), 1))
    assert fd.fusion == earlier.fusion == plus(direct, 1).fusion and fd.ops is direct.ops


def test_repr_is_spelt_as_in_nvfuser(direct):
    with direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], True, DataType.Half)
        y = fd.ops.mul(fd.ops.mul(x, 3.0), 0.1 + 0.2)
        fd.add_output(fd.ops.cast(fd.ops.sum(y, [-1]), DataType.Half))
    assert repr(fd).splitlines()[2:] == [
        "    tv1 = fd.ops.cast(tv0, dtype=DataType.Float)",
        "    tv2 = fd.ops.mul(tv1, 3.00000)",
        "    tv3 = fd.ops.mul(tv2, 0.30000000000000004)",
        "    tv4 = fd.ops.sum(tv3, dims=[1], dtype=DataType.Float)",
        "    tv5 = fd.ops.cast(tv4, dtype=DataType.Half)",
        "    fd.add_output(tv5)",
    ]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
@pytest.mark.parametrize("name", ["direct", "nvfuser"])
def test_repr_rebuilds_values_and_strides(request, name, program, monkeypatch):
    monkeypatch.setenv("FUSIONFE_BACKEND", "reference")
    module, inputs = request.getfixturevalue(name), PROGRAMS[program]()
    with module.FusionDefinition() as fd:
        for result in flatten(results for results, _ in program(fd)):
            fd.add_output(result)
    scope = {}
    exec(fd.repro_script_for(), scope)
    for got, want in zip(*(x.execute(inputs, device="cpu") for x in (scope["fd"], fd)), strict=True):
        assert_same(got, want, tol=0)
        assert got.stride() == want.stride()


def test_attention_takes_its_options_in_either_order(direct, nvfuser):
    def options(module, *args):
        fd = module.FusionDefinition()
        q = fd.define_tensor([-1] * 4)
        fd.ops.sdpfa_fwd(q, q, q, *(q if x == "tensor" else x for x in args))
        return [getattr(x, "value", x and "tensor") for x in fd.program.records[-1].args[3:]]

    for module in (direct, nvfuser):
        assert options(module, 0.5, True, None) == [None, None, 0.5, True, None]
        assert options(module, "tensor") == ["tensor", None, None, None, None]
        with pytest.raises(TypeError):
            options(module, 0.5, True, None, 1.0)
    assert options(direct, None, None, 0.5) == [None, None, 0.5, None, None]
    assert options(nvfuser, None, None, 0.5) == [None, None, None, None, 0.5]


def test_cpu_tensors_are_refused_only_where_nvfuser_could_run(direct, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("FUSIONFE_BACKEND", raising=False)
    with pytest.raises(ValueError, match="Found unsupported device cpu"):
        direct.FusionDefinition().from_pytorch(torch.ones(2))
    with pytest.raises(AssertionError, match="must be a CUDA device"):
        plus(direct, 1).execute([torch.ones(2)], device="cpu")
    monkeypatch.setenv("FUSIONFE_BACKEND", "reference")
    assert direct.FusionDefinition().from_pytorch(torch.ones(2)).ndim == 1


def test_thunders_cross_entropy(direct, device):
    """Its index passes through a float, and its other arguments come in forms that few scripts use."""
    logits, target = torch.randn(6, 9, device=device), torch.tensor([3, -100, 0, 8, 8, 1], device=device)
    with direct.FusionDefinition() as fd:
        ops = fd.ops
        x = fd.define_tensor(shape=(6, 9), contiguity=(True, True), stride_order=(1, 0), is_cpu=False)
        labels = fd.define_tensor(shape=(6,), contiguity=(True,), dtype=DataType.Int, stride_order=(0,))
        zero, counted = fd.define_scalar(0, dtype=DataType.Float), ops.ne(labels, -100)
        index = ops.broadcast_in_dim(ops.where(counted, labels, zero), [labels.shape()[-1], 1], [0])
        chosen = ops.reshape(ops.take_along_axis(x, index, dim=1), new_shape=[labels.size(0)])
        losses = ops.where(counted, ops.sub(ops.log(ops.sum(ops.exp(x), 1)), chosen), zero)
        fd.add_output(ops.div(ops.sum(losses), ops.cast(ops.sum(counted), dtype=DataType.Float)))
    fd.validate((logits, target), [torch.nn.functional.cross_entropy(logits, target)], _enable_options=[])


def test_pytorch_utils(direct):
    utils = direct.pytorch_utils
    assert [*map(utils.torch_dtype_to_nvfuser_dtype, (torch.int64, float))] == [DataType.Int, DataType.Double]
    assert utils.python_scalar_to_nvfuser_dtype(True) is DataType.Bool
    with pytest.raises(KeyError):
        utils.torch_dtype_to_nvfuser_dtype(torch.complex32)
    if torch.cuda.is_available():
        assert len(utils.DEVICE_PROPERTIES) == 14 and utils.DEVICE_PROPERTIES["gpu_peak_bandwidth_gbps"] > 10
    else:
        assert utils.DEVICE_PROPERTIES is None

    @utils.retry_on_oom_or_skip_test
    def hungry(failures):
        if failures:
            raise torch.OutOfMemoryError(failures.pop())
        return "done"

    assert hungry(["once"]) == "done"
    with pytest.raises(unittest.SkipTest):
        hungry(["once", "twice"])


@pytest.mark.parametrize("option", ["bias", "mask"])
@pytest.mark.parametrize("is_permuted", [False, True], ids=["declared", "permuted"])
def test_attention_with_a_bias_or_mask_keeps_the_querys_stride_order(direct, device, option, is_permuted):
    q = torch.randn(2, 5, 3, 8, device=device).transpose(1, 2)
    extra = torch.randn(2, 3, 5, 5, device=device)
    inputs = [q.transpose(1, 2) if is_permuted else q, extra if option == "bias" else extra > -2]

    def define(fd):
        x, y = map(fd.from_pytorch, inputs)
        x = fd.ops.permute(x * 1.0, [0, 2, 1, 3]) if is_permuted else x
        fd.add_output(fd.ops.sdpfa_fwd(x, x, x, **{option: y})[0])

    with direct.FusionDefinition() as theirs, fusionfe.FusionDefinition() as ours:
        define(theirs), define(ours)
    (got,), (row_major,) = theirs.execute(inputs), ours.execute(inputs)
    assert got.stride() == q.stride() and row_major.is_contiguous()
    torch.testing.assert_close(got, torch.nn.functional.scaled_dot_product_attention(q, q, q, inputs[1]))

    scope = {"FusionDefinition": direct.FusionDefinition, "DataType": fusionfe.DataType}
    exec(repr(theirs), scope)
    with direct.FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    assert again.program == theirs.program
