"""The ops that are recorded as others: they match torch, print and store as called, and cost no more."""

import inspect

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fusionfe
from fusionfe import DataType, FusionDefinition
from fusionfe.compat.fusion_cache import FusionCache
from fusionfe.prims import reports
from fusionfe.records import verify

INF = float("inf")


def matrix(device):
    return [torch.randn(6, 70, device=device) * 3]


def cube(device):
    return [torch.randn(4, 5, 6, device=device)]


def affine(*shape):
    return lambda device: [*cube(device), *torch.randn(2, *shape, device=device)]


def classes(*shape, weighted=False):
    def make(device):
        target = torch.randint(7, shape, device=device)
        target.view(-1)[1::3] = -100
        logits = torch.randn(*shape[:1], 7, *shape[1:], device=device) * 3
        return [logits, target, *([torch.rand(7, device=device) + 0.5] if weighted else [])]

    return make


def probabilities(device):
    return [*cube(device), cube(device)[0].softmax(1), torch.rand(5, device=device)]


def loss(make, **options):
    return (
        lambda ops, *args: ops.cross_entropy(*args, **options),
        lambda *args: F.cross_entropy(*args, **options),
        make,
    )


MAIN = {
    "mean": (lambda ops, x: ops.mean(x, [1]), lambda x: x.mean(1), matrix),
    "softmax": (lambda ops, x: ops.softmax(x, -1), lambda x: x.softmax(-1), matrix),
    "log_softmax": (lambda ops, x: ops.log_softmax(x, dim=1), lambda x: x.log_softmax(1), matrix),
    "logsumexp": (lambda ops, x: ops.logsumexp(x, [1]), lambda x: x.logsumexp(1), matrix),
    "rms_norm": (
        lambda ops, x, w, _: ops.rms_norm(x, [6], w),
        lambda x, w, _: F.rms_norm(x, [6], w),
        affine(6),
    ),
    "layer_norm": (
        lambda ops, x, w, b: ops.layer_norm(x, [5, 6], w, b, 0.1),
        lambda x, w, b: F.layer_norm(x, [5, 6], w, b, 0.1),
        affine(5, 6),
    ),
    "gelu": (lambda ops, x: ops.gelu(x), F.gelu, matrix),
    "cross_entropy": loss(classes(9)),
}
CASES = MAIN | {
    "mean of all": (lambda ops, x: ops.mean(x), torch.mean, cube),
    "mean kept": (lambda ops, x: ops.mean(x, range(0, 3, 2), True), lambda x: x.mean((0, 2), True), cube),
    "mean of a number": (lambda ops, x: ops.mean(ops.sum(x)), torch.sum, cube),
    "softmax of two dims": (
        lambda ops, x: ops.softmax(x, dims=numpy.array([1, 2])),
        lambda x: x.flatten(1).softmax(1).view_as(x),
        cube,
    ),
    "softmax in Double": (
        lambda ops, x: ops.softmax(x, [0], torch.float64),
        lambda x: x.softmax(0, torch.float64),
        cube,
    ),
    "logsumexp of all": (lambda ops, x: ops.logsumexp(x), lambda x: x.logsumexp((0, 1, 2)), cube),
    "logsumexp kept": (lambda ops, x: ops.logsumexp(x, 1, True), lambda x: x.logsumexp(1, True), cube),
    "rms_norm of any size": (lambda ops, x: ops.rms_norm(x, [-1, -1]), lambda x: F.rms_norm(x, [5, 6]), cube),
    "rms_norm by a size": (
        lambda ops, x: ops.rms_norm(x, [x.size(2)], eps=0.5),
        lambda x: F.rms_norm(x, [6], eps=0.5),
        cube,
    ),
    "layer_norm by last dims": (
        lambda ops, x: ops.layer_norm(x, [1, 2]),
        lambda x: F.layer_norm(x, [5, 6]),
        cube,
    ),
    "layer_norm of channels": (
        lambda ops, x, w, b: ops.layer_norm(x, weight=w, bias=b, dims=[1]),
        lambda x, w, b: F.layer_norm(x.mT, [5], w, b).mT,
        affine(5),
    ),
    "gelu by tanh": (lambda ops, x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"), matrix),
    "loss of one sample": loss(classes()),
    "loss of each pixel": loss(classes(3, 2, 4), reduction="none", label_smoothing=0.1),
    "weighted loss": loss(classes(9, weighted=True), label_smoothing=0.2),
    "summed loss": loss(classes(9, weighted=True), reduction="sum"),
    "loss of probabilities": loss(probabilities, label_smoothing=0.1),
}


def define(record, inputs):
    with FusionDefinition() as fd:
        fd.add_output(record(fd.ops, *map(fd.from_pytorch, inputs)))
    return fd


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_torchs(name, backend, device):
    if backend == "emulator" and name not in MAIN:
        pytest.skip("its parts are compiled elsewhere")
    record, eager, make = CASES[name]
    inputs = make(device)
    fd = define(record, inputs)
    verify(fd.program)
    assert_close(fd.execute(inputs)[0], eager(*inputs))
    has_class_weights = "loss" in name and len(inputs) == 3  # torch has no gradient for those.
    leaves = [x.requires_grad_() for x in inputs[: 2 if has_class_weights else 3] if x.is_floating_point()]
    got, want = (
        torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)
        for y in (fusionfe.differentiable(fd)(*inputs)[0], eager(*inputs))
    )
    assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "cross_entropy"])
def test_second_derivatives_with_a_constant_shift(name):
    record, _, make = CASES[name]
    x, *others = make("cpu")
    x = x[:, :7].double().requires_grad_()
    function = fusionfe.differentiable(define(record, [x, *others]))
    assert torch.autograd.gradgradcheck(lambda x: function(x, *others), [x], fast_mode=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "cross_entropy"])
def test_the_backward_finds_no_maximum_again(name):
    record, _, make = CASES[name]
    inputs = make("cpu")
    (y,) = fusionfe.differentiable(define(record, inputs))(inputs[0].requires_grad_(), *inputs[1:])
    with reports() as graphs:
        y.backward(torch.randn_like(y))
    (graph,) = graphs
    assert not graph.left_to_aten and not any("max" in op for op in graph.fused)
    assert sum(len(report.kernels) for report in graph.explain()) == 1


@pytest.mark.parametrize("name", CASES)
def test_it_prints_and_is_stored_as_it_was_called(name, tmp_path):
    record, _, make = CASES[name]
    fd = define(record, make("cpu"))
    called = set(inspect.getsource(record).replace("(", " ").replace(".", " ").split())
    printed = [line.partition("fd.ops.")[2].partition("(")[0] for line in repr(fd).splitlines()]
    assert any(printed) and set(filter(None, printed)) <= called

    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), scope)
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    cache = FusionCache()
    cache.enter(fd.fusion)
    cache.serialize(tmp_path / "saved")
    cache.deserialize(tmp_path / "saved")
    for fusion in (again.fusion, cache.fusion(0)):
        assert fusion == fd.fusion and fusion.print_math() == repr(fd)


def test_the_printed_call_has_the_users_arguments():
    fd = define(lambda ops, x, w, b: ops.gelu(ops.layer_norm(x, [6], w, eps=0.5), "tanh"), affine(6)("cpu"))
    assert repr(fd).splitlines()[-3:] == [
        "    tv3 = fd.ops.layer_norm(tv0, normalized_shape=[6], weight=tv1, eps=0.5)",
        "    tv4 = fd.ops.gelu(tv3, approximate='tanh')",
        "    fd.add_output(tv4)",
    ]


def _total(ops, x):
    top = ops.max(x, [1], True)
    exp = ops.exp(x - top)
    return top, exp, ops.sum(exp, [1], True)


def _softmax(ops, x):
    _, exp, total = _total(ops, x)
    return exp * ops.reciprocal(total)


def _logsumexp(ops, x):
    top, _, total = _total(ops, x)
    return ops.log(total) + top


def _layer_norm(ops, x):
    var, mean = ops.var_mean(x, [1], 0, True)
    return (x - mean) * ops.rsqrt(var + 1e-5)


def _losses(ops, x, y):
    return _logsumexp(ops, x) - ops.take_along_axis(x, ops.broadcast(y, [False, True]), 1)


BY_HAND = {
    "mean": (lambda ops, x, y: ops.mean(x, 1), lambda ops, x, y: ops.sum(x, [1]) / x.size(1)),
    "softmax": (lambda ops, x, y: ops.softmax(x, 1), lambda ops, x, y: _softmax(ops, x)),
    "log_softmax": (lambda ops, x, y: ops.log_softmax(x, 1), lambda ops, x, y: x - _logsumexp(ops, x)),
    "logsumexp": (lambda ops, x, y: ops.logsumexp(x, 1), lambda ops, x, y: _logsumexp(ops, x)),
    "rms_norm": (
        lambda ops, x, y: ops.rms_norm(x, [-1]),
        lambda ops, x, y: x * ops.rsqrt(ops.sum(x * x, [1], True) / x.size(1) + 1e-5),
    ),
    "layer_norm": (lambda ops, x, y: ops.layer_norm(x, [-1]), lambda ops, x, y: _layer_norm(ops, x)),
    "gelu": (lambda ops, x, y: ops.gelu(x), lambda ops, x, y: x * 0.5 * (ops.erf(x * 0.7071) + 1)),
    "each loss": (lambda ops, x, y: ops.cross_entropy(x, y, reduction="none"), _losses),
    "mean loss": (
        lambda ops, x, y: ops.cross_entropy(x, y),
        lambda ops, x, y: ops.sum(_losses(ops, x, y)) / x.size(0),
    ),
}


@pytest.mark.parametrize("shape", [(8192, 1024), (512, 131072)])
@pytest.mark.parametrize("name", BY_HAND)
def test_it_takes_as_many_kernels_and_sweeps_as_its_spelling_by_hand(name, shape):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    inputs = [x, torch.empty(shape[0], dtype=torch.int64, device="meta")]
    ours, by_hand = (define(record, inputs).explain(inputs).kernels for record in BY_HAND[name])
    assert len(ours) == len(by_hand)
    loops = [sum(kernel.source.count("for (") for kernel in kernels) for kernels in (ours, by_hand)]
    assert 0 < loops[0] <= loops[1] or name == "gelu"


@pytest.mark.parametrize("name", MAIN)
def test_narrow_floats_give_float(name):
    record, eager, make = MAIN[name]
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in make("cpu")]
    (got,) = define(record, inputs).execute(inputs)
    assert_close(got, eager(*(x.float() if x.is_floating_point() else x for x in inputs)))


def test_infinities_and_empty_dims(device):
    x = torch.tensor([[-INF, -INF, -INF], [1, -INF, 2], [INF, 0, 1], [1e30, 1e30, 0], [torch.nan, 0, INF]])
    with FusionDefinition() as fd:
        t = fd.define_tensor([-1, -1])
        for op in (fd.ops.logsumexp, fd.ops.softmax, fd.ops.log_softmax, fd.ops.mean):
            fd.add_output(op(t, 1))
    for rows in (x, x[:, :0]):
        want = [rows.logsumexp(1), rows.softmax(1), rows.log_softmax(1), rows.mean(1)]
        assert_close(fd.execute([rows.to(device)]), want, equal_nan=True, check_device=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, x, y: ops.softmax(x), "give the dim"),
        (lambda ops, x, y: ops.softmax(x, 2), "out of boundary index 2"),
        (lambda ops, x, y: ops.mean(x, dtype=DataType.Int), "must be a floating one"),
        (lambda ops, x, y: ops.gelu(x, "fast"), "approximate must be"),
        (lambda ops, x, y: ops.gelu(torch.ones(3)), "must be a tensor of this definition"),
        (lambda ops, x, y: ops.layer_norm(x, [0]), "other dims are given as dims="),
        (lambda ops, x, y: ops.rms_norm(x, [8], x), "weight must have 1 dims"),
        (lambda ops, x, y: ops.cross_entropy(x, ops.cast(y, DataType.Float)), "target must be integers"),
        (lambda ops, x, y: ops.cross_entropy(x, y, reduction="batchmean"), "reduction must be"),
    ],
)
def test_a_refusal_names_the_call_and_records_nothing(call, message):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, 8]), fd.define_tensor([-1], dtype=DataType.Int)
        with pytest.raises((TypeError, RuntimeError), match=message) as caught:
            call(fd.ops, x, y)
    name = inspect.getsource(call).partition("ops.")[2].partition("(")[0]
    assert f"in {name}() at {__file__}" in str(caught.value)
    assert all(
        record.part_of is None and record.op in ("define_tensor", "cast") for record in fd.program.records
    )


def test_sizes_are_checked_on_each_call():
    fd = define(lambda ops, x: ops.layer_norm(x, [70]), matrix("cpu"))
    with pytest.raises(RuntimeError, match=r"size 9 .* 70\n  in layer_norm\(\)"):
        fd.execute([torch.ones(6, 9)])
