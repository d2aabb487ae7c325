"""The first two generations."""

import pytest
import torch

from fusionfe import DataType
from fusionfe.compat.normalization import NamedAxis, norm_fusion_forward
from tests.samples import assert_same


def negation(nvfuser, rank=1):
    with nvfuser.FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([-1] * rank))
    return fd


OLD_AND_NEW = [
    ("ops.sum(x, axes=[0], keepdim=True)", "ops.sum(x, [0], True)"),
    ("ops.min(x, axis=-1)", "ops.min(x, [2])"),
    ("ops.var(x, axes=[0], correction=0)", "ops.var(x, [0], 0)"),
    ("ops.reshape(x, [2, 1, 3], [6])", "ops.reshape(x, [6])"),
    ("ops.reshape(x, [2, 1, 3], new_shape=[6])", "ops.reshape(x, new_shape=[6])"),
    ("ops.view(x, original_shape=[2, 1, 3], new_shape=[6])", "ops.reshape(x, [6])"),
    ("ops.squeeze(x, [2, 1, 3], [1])", "ops.squeeze(x, [1])"),
    ("ops.squeeze(x, [2, 1, 3], 1)", "ops.squeeze(x, dims=[1])"),
    ("ops.squeeze(x, original_shape=[2, 1, 3], dim=1)", "ops.squeeze(x, [1], False)"),
    ("ops.triu(input=x)", "ops.triu(x)"),
    ("ops.gather(arg1=x, index=x, dim=0)", "ops.gather(x, x, 0)"),
    ("ops.full(size=[2], arg=fd.define_constant(1.0), dtype=Half)", "ops.full([2], 1.0, Half)"),
    ("ops.uniform(0, 1, fd.define_vector([2, 3]), Half)", "ops.uniform(0, 1, [2, 3], dtype=Half)"),
    ("ops.at(ops.shape(x), -1)", "ops.tensor_sizes(x)"),
    ("x.relu().add(x).sum([0]).cast(Half)", "ops.cast(ops.sum(ops.add(ops.relu(x), x), [0]), Half)"),
    ("x == fd.define_scalar(2)", "ops.eq(x, 2)"),
    ("fd.define_scalar(2) != x", "ops.ne(2, x)"),
    ("fd.define_tensor(2, Half)", "fd.define_tensor([-1, -1], False, Half)"),
    ("fd.define_tensor(symbolic_sizes=[1], contiguous=[True])", "fd.define_tensor([1])"),
    ("fd.define_vector(size=2)", "[fd.define_scalar(Int) for _ in 'ab']"),
    ("fd.add_output(x, [0, 1, 2])", "fd.add_output(ops.stride_order(x, [0, 1, 2]))"),
    ("fd.add_output(-x, ops.cast(x, Double))", "fd.add_output([-x, ops.cast(x, Double)][0], x)"),
]


@pytest.mark.parametrize(("old", "new"), OLD_AND_NEW)
def test_older_spelling(nvfuser, old, new):
    def program(code):
        with nvfuser.FusionDefinition() as fd:
            eval(code, {"fd": fd, "ops": fd.ops, "x": fd.define_tensor([2, 1, 3]), **DataType.__members__})
        return fd.program

    assert program(old) == program(new)


def test_handles(nvfuser):
    with nvfuser.FusionDefinition() as fd:
        x, s, y = fd.define_tensor([-1, 3]), fd.define_scalar(), fd.define_tensor([-1])
        fd.add_output(x * s)
        shape = x.shape()
    assert [*map(type, (x, s, shape, shape[-1]))] == [nvfuser.Tensor, nvfuser.Scalar, nvfuser.Vector, type(s)]
    assert (x == x, x == y, x != y, len({x, y, s})) == (True, False, True, 3)
    assert (shape.size, y.index) == (2, 2)
    assert (fd.inputs(), fd.outputs(), fd.extents()) == ([0, 1, 2], [3], [-1, -2, -3])
    with pytest.raises(RuntimeError, match="out of boundary"):
        shape.at(2)
    assert isinstance(fd.ops, nvfuser.FusionDefinition.Operators)


def test_what_only_the_first_generation_does(nvfuser, device):
    fusion = nvfuser._C.Fusion()
    assert not fusion.defined()
    with nvfuser._C.FusionDefinition(fusion) as fd:
        a = fd.define_tensor([2, 1], [1, 1], DataType.Int)
        b = fd.define_tensor([], [], DataType.Int, is_cpu=True)
        fd.add_output(fd.ops.div(fd.ops.squeeze(a, [2, 1], 1), b))
        fd.add_output(fd.ops.squeeze(fd.define_tensor(2), [1, 2], 0))
    inputs = [torch.tensor([[7], [-1]], device=device), torch.tensor(2), torch.ones(1, 2, device=device)]
    assert [x.tolist() for x in fusion.execute(inputs)] == [[3.5, -0.5], [1, 1]]
    assert str(fd).startswith("def nvfuser_fusion_id0(fd : FusionDefinition) -> None :\n    T0 = ")


def test_compute_contiguity(nvfuser):
    layout = [2, 1, 3, 4, 5], [15, 9, 5, 0, 1]
    assert nvfuser.compute_contiguity(*layout) == [True, None, True, None, True]
    assert nvfuser._C.compute_contiguity(*layout) == (True, True, False, False, True)
    assert nvfuser.compute_contiguity([3, 4], [1, 3]) == [False, False]


def test_ids(nvfuser):
    assert nvfuser.FusionDefinition().id() is None
    assert "nvfuser_incomplete_fusion" in repr(nvfuser.FusionDefinition())
    assert [negation(nvfuser, rank).id() for rank in (1, 2, 1)] == [0, 1, 0]
    reopened = nvfuser.FusionDefinition(1)
    assert reopened.program == negation(nvfuser, 2).program
    assert repr(reopened).startswith("\ndef nvfuser_fusion_id1(")
    assert "Cache Lookups: 4 Cache Hits: 2" in nvfuser.FusionCache.get().stats()
    with pytest.raises(RuntimeError, match="no fusion with the id 2"):
        nvfuser.FusionDefinition(2)
    with pytest.raises(RuntimeError, match="max_length"), nvfuser.FusionDefinition(max_length=1) as fd:
        fd.add_output(fd.define_tensor([]))


def test_full_cache_forgets_the_oldest(nvfuser):
    try:
        cache = nvfuser.FusionCache.get(max_fusions=2)
        assert [negation(nvfuser, rank).id() for rank in (1, 2, 3, 2, 1)] == [0, 1, 2, 1, 3]
        assert cache.num_fusions() == 2
    finally:
        nvfuser.FusionCache.get(max_fusions=16384)


def test_serialization(nvfuser, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSIONFE_CACHE_DIR", str(tmp_path / "new"))
    negation(nvfuser)
    with nvfuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, 1], dtype=DataType.Half)
        noise = fd.ops.uniform(0, 1, x.shape(), rng_seed=fd.define_scalar(DataType.Int), rng_offset=1)
        fd.add_output(fd.ops.var_mean(noise, [0])[1] * complex(float("nan"), -0.0))
        fd.add_output(fd.ops.clamp(x, None, fd.define_scalar(0.1, DataType.Half)), x)
    nvfuser.serialize()
    monkeypatch.setattr(nvfuser.FusionCache, "_instance", None)
    assert nvfuser.FusionDefinition(1).program == fd.program
    assert negation(nvfuser, 5).id() == 2

    (tmp_path / "damaged").write_text('{"format": 3')
    with pytest.raises(RuntimeError, match="not a file that"):
        nvfuser.FusionCache.get().deserialize(tmp_path / "damaged")
    assert nvfuser.FusionCache.get().num_fusions() == 3


def test_subclass(nvfuser, device):
    class Scheduled(nvfuser.FusionDefinition):
        rank = None

        def definition(self):
            self.define_scalar()
            self.add_output(-self.define_tensor([-1] * self.rank))

        def schedule(self):
            pytest.fail("it cannot be honoured")

    fd, inputs = Scheduled(), [1.0, torch.ones(1, device=device)]
    with pytest.raises(TypeError):
        fd.execute(inputs)
    fd.rank = 1
    with pytest.warns(UserWarning, match="manual scheduling"):
        assert fd.execute(inputs)[0].item() == -1
    assert fd.last_cuda_code() == fd.cuda_code_for(inputs) and "__global__" in fd.last_cuda_code()
    assert fd.last_scheduled_fusion_ir() == fd.scheduled_fusion_ir_for(inputs)
    assert "fd.ops.neg(T1)" in fd.fusion_ir()
    with pytest.raises(NotImplementedError, match="definition"):
        nvfuser.FusionDefinition().execute([])


def test_segments(nvfuser, device):
    with nvfuser.FusionDefinition() as fd:
        x, w, state = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        scale = fd.define_scalar() * fd.define_tensor([], is_cpu=True) / x.size(1)
        fd.ops.exp(x)
        y = fd.ops.matmul(x * scale, w) + fd.ops.sum(fd.ops.cast(x, DataType.Double))
        fd.add_output(fd.ops.segment_set(y) * scale)
        fd.add_output(x)
        fd.add_output(state + fd.ops.max(y, 0), state)

    def run(rows):
        torch.manual_seed(rows)
        tensors = [torch.randn(shape, device=device) for shape in ((rows, 5), (5, 3), (3,))]
        return [*fd.execute([*tensors, 0.5, torch.tensor(3.0)]), tensors[2]]

    whole = [run(4), run(7)]
    inputs = [torch.randn(shape, device=device) for shape in ((4, 5), (5, 3), (3,))]
    segments = fd.segment([*inputs, 0.5, torch.tensor(3.0)])
    assert segments is fd.segments and len(segments) >= 4
    for got, want in zip(run(4) + run(7), whole[0] + whole[1], strict=True):
        assert_same(got, want)
    for segment in segments:
        assert len(segment.fec.explain_latest().segments) <= 1
    assert negation(nvfuser).segment([inputs[2]]) == []


def test_segments_take_other_sizes_and_options_and_only_they_get_ids(nvfuser, monkeypatch):
    monkeypatch.setenv("FUSIONFE_BACKEND", "reference")
    with nvfuser.FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1, -1])
        column = fd.ops.reshape(fd.ops.segment_set(fd.ops.cumsum(x, 0)), [-1, 1])
        fd.add_output(fd.ops.cumsum(fd.ops.segment_set(fd.ops.cumsum(column, 1)) + y, 1))
    segments = fd.segment([torch.ones(1), torch.ones(1, 2)])
    assert nvfuser.FusionCache.get().num_fusions() == 1 + len({piece.id() for piece in segments}) > 2
    for rows in (1, 3):
        x, y = torch.randn(rows), torch.randn(3, 2)
        assert_same(fd.execute([x, y])[0], (x.cumsum(0)[:, None] + y).cumsum(1))
    with pytest.raises(RuntimeError, match="Unrecognized enable_option"):
        fd.execute([x, y], _enable_options=["speed"])


def compare_norm(ours, eager, tensors, dtype):
    results = []
    for function in (ours, eager):
        leaves = [x.detach().clone().requires_grad_() for x in tensors]
        out = function(*leaves)
        grad = torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(dtype)
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
    for got, want in zip(*results, strict=True):
        assert_same(got.detach(), want.detach(), tol=1e-4 if dtype is torch.float32 else 4e-2)


@pytest.mark.parametrize(
    ("shape", "dtype", "affine", "tracks"),
    [
        ((3, 4, 9), torch.float32, False, False),
        ((2, 4, 5, 3), torch.float32, True, True),
        ((1, 4, 3, 2, 3), torch.bfloat16, True, True),
    ],
)
def test_instance_norm(nvfuser, device, shape, dtype, affine, tracks):
    name = f"InstanceNorm{len(shape) - 2}d"
    options = {"affine": affine, "track_running_stats": tracks, "device": device, "dtype": dtype}
    ours, eager = (
        getattr(nvfuser.contrib.nn, f"{name}NVFuser")(4, **options),
        getattr(torch.nn, name)(4, **options),
    )
    x = torch.randn(shape, device=device).to(dtype) + 1
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

    def call(module):
        return lambda x, *p: torch.func.functional_call(module, dict(zip(("weight", "bias"), p)), x)

    for training in (True, False):
        parameters = list(torch.randn(2 * affine, 4, device=device).to(dtype))
        compare_norm(call(ours.train(training)), call(eager.train(training)), [x, *parameters], dtype)
        for got, want in zip(ours.buffers(), eager.buffers(), strict=True):
            assert_same(got, want)
    with pytest.raises(ValueError, match=f"expected {x.ndim}D input"):
        ours(x[0])


@pytest.mark.parametrize("axis", ["BATCH", "CHANNEL"])
def test_norm_function_with_other_axes_and_unbiased_variance(nvfuser, device, axis):
    from nvfuser.contrib.nn.normalization import NamedAxis, NormNVFuserFunction

    def ours(x, weight, bias):
        return NormNVFuserFunction.apply(
            x, weight, bias, None, None, True, 0.1, 1e-5, True, [NamedAxis[axis]]
        )

    def eager(x, weight, bias):
        var, mean = torch.var_mean(x, (1, 2) if axis == "BATCH" else (0, 2), keepdim=True)
        return (x - mean) * (var + 1e-5).rsqrt() * weight[:, None] + bias[:, None]

    compare_norm(ours, eager, [torch.randn(s, device=device) for s in ((3, 4, 5), 4, 4)], torch.float32)


@pytest.mark.parametrize("axes", ["CHANNEL", "BATCH CHANNEL"])
def test_contrib_norms_keep_their_statistics_when_refused_or_empty(nvfuser, axes, monkeypatch):
    monkeypatch.setenv("FUSIONFE_BACKEND", "reference")
    inputs = [torch.randn(0, 3, 4), torch.ones(3), torch.ones(3)]
    with nvfuser.FusionDefinition() as fd:
        x, mean, var = map(fd.from_pytorch, inputs)

        def norm(var):
            numbers = fd.define_scalar(1e-5), True, fd.define_scalar(0.1), False, DataType.Float
            named = [NamedAxis[name] for name in axes.split()]
            return norm_fusion_forward(fd, inputs, x, None, None, mean, var, *numbers, stat_axes=named)

        with pytest.raises(RuntimeError, match="only an input"):
            norm(var * 2)
        fd.add_output(norm(var)[0])
    fd.execute(inputs, "reference")
    assert inputs[1].tolist() == inputs[2].tolist() == [1] * 3
