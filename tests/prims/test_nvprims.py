"""The nvprims, the rule of every prim, and the ways to get a graph of nvprims."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._prims.context import TorchRefsMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusionfe.fx.rules import ruled_ops
from fusionfe.prims import TorchRefsNvfuserCapabilityMode, execute, make_traced, to_nvprims

nvprims, prims = torch.ops.nvprims, torch.ops.prims
strictly = functools.partial(execute, executor="strictly_nvfuser")


def namespaces(graph):
    return {node.target.namespace for node in graph.graph.nodes if hasattr(node.target, "namespace")}


def made_like(x):
    return {"dtype": x.dtype, "device": x.device, "requires_grad": False}


# How to call the prims that take more than one or two tensors. x and y are 4x6, between 0 and 1.
UNIFORM_STRIDE = {"stride": [1]} if "stride" in str(prims.uniform.default._schema) else {}  # since torch 2.11
CALLS = {
    "acosh": lambda op, x, y: op(x + 1),
    "amax": lambda op, x, y: op(x, [1]),
    "amin": lambda op, x, y: op(x, [0, 1]),
    "as_strided_scatter": lambda op, x, y: op(x, y.t(), [6, 4], [1, 6], 0),
    "broadcast_in_dim": lambda op, x, y: op(x, [4, 3, 6], [0, 2]),
    "cat": lambda op, x, y: op([x, y], 1),
    "cbrt": lambda op, x, y: op(x - y),
    "clone": lambda op, x, y: op(x.t(), memory_format=torch.contiguous_format),
    "collapse": lambda op, x, y: op(x.t(), 0, 1),
    "collapse_view": lambda op, x, y: op(x, 0, 1),
    "convert_element_type": lambda op, x, y: op(x, torch.bfloat16),
    "copy_strided": lambda op, x, y: op(x, [1, 4]),
    "device_put": lambda op, x, y: op(x, x.device),
    "empty": lambda op, x, y: op([4, 6], **made_like(x)).copy_(x),
    "empty_permuted": lambda op, x, y: op([4, 6], [1, 0], **made_like(x)).copy_(x),
    "empty_strided": lambda op, x, y: op([4, 6], [1, 4], **made_like(x)).copy_(x),
    "fill": lambda op, x, y: op(x, 2.5),
    "full": lambda op, x, y: op([2, 3], 1.5, **made_like(x)),
    "full_like": lambda op, x, y: op(x, 1.5, **made_like(x)),
    "iota": lambda op, x, y: op(5, start=3, step=-2, **made_like(x.long())),
    "normal": lambda op, x, y: op([4000], mean=3.0, std=0.5, **made_like(x)).mean().round(),
    "prod": lambda op, x, y: op(x, [0]),
    "reshape": lambda op, x, y: op(x.t(), [3, 8]),
    "rev": lambda op, x, y: op(x, [1]),
    "scalar_tensor": lambda op, x, y: op(2.5, dtype=x.dtype, device=x.device),
    "signbit": lambda op, x, y: op(x - y).int(),  # Its traced dtype is not its real one.
    "split_dim": lambda op, x, y: op(x, 1, 2),
    "squeeze": lambda op, x, y: op(x[None], [0]),
    "sum": lambda op, x, y: op(x, [1]),
    "transpose": lambda op, x, y: op(x, [1, 0]),
    "uniform": lambda op, x, y: op(
        [9], low=2.0, high=3.0, dtype=x.dtype, device=x.device, **UNIFORM_STRIDE
    ).floor(),
    "var": lambda op, x, y: op(x, [0], 0.5),
    "where": lambda op, x, y: op(x > y, x, y),
}
ON_INTEGERS = ("bitwise", "shift", "gcd")
NAMES = [name for name in sorted(ruled_ops("prims")) if hasattr(nvprims, name)]


def call(namespace, name, x, y):
    op = getattr(namespace, name).default
    if name in CALLS:
        return CALLS[name](op, x, y) * 1
    operands = [(t * 9).long() for t in (x, y)] if name.startswith(ON_INTEGERS) else [x, y]
    return op(*operands[: len(op._schema.arguments)]) * 1


@pytest.mark.parametrize("names", [NAMES[i : i + 16] for i in range(0, len(NAMES), 16)], ids=lambda n: n[0])
def test_every_nvprim_means_its_prim(device, names):
    def each(namespace, x, y):
        return {name: call(namespace, name, x, y) for name in names}

    args = torch.rand(4, 6, device=device), torch.rand(4, 6, device=device)
    want = each(prims, *args)
    torch.testing.assert_close(each(nvprims, *args), want, equal_nan=True)
    got = make_traced(functools.partial(each, nvprims))(*args, executor="strictly_nvfuser")
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_integer_division_truncates(device):
    a, b = torch.tensor([7, -7], device=device), torch.tensor([2, 2], device=device)
    assert make_traced(prims.div)(a, b).tolist() == [3, -3]


@pytest.mark.parametrize(
    "layout",
    [([2, 3], [6, 2], 7), ([3, 4], [1, 6], 2), ([4, 4], [2, 1], 3), ([2, 5], [0, 5], 1), ([1], [1], 5)],
    ids=str,
)
def test_as_strided_of_an_intermediate(device, check, layout):
    def fn(x):
        return [prims.as_strided(x.sin(), *layout) + 1 for _ in range(2)]  # The second comes from a cache.

    run = functools.partial(make_traced(fn), executor="strictly_nvfuser")
    check(run, fn, lambda: torch.randn(6, 4, device=device).t())


def norms(x, mean, var, weight):
    y = torch.ops.aten.native_batch_norm.default(x, weight, weight, mean, var, True, 0.1, 1e-5)[0]
    return F.group_norm(y, 2, weight).softmax(1), F.layer_norm(y, [5])


def norm_arguments(device):
    return [torch.randn(3, 4, 5, device=device), *(torch.rand(4, device=device) for _ in range(3))]


def test_prims_are_lowered_to_nvprims(device, check):
    def fn(x, mean, var, weight):
        return torch.ops.aten.native_batch_norm.default(x, weight, weight, mean, var, True, 0.1, 1e-5)[0]

    args = norm_arguments(device)
    with TorchRefsMode():
        graph = make_fx(fn)(*args)
    lowered = to_nvprims(graph)
    assert "prims" in namespaces(graph) and namespaces(lowered) == {"nvprims"}
    assert lowered.code.count("nvprims.copy_to") == 2
    check(lowered, fn, lambda: norm_arguments(device))
    check(functools.partial(strictly, lowered), fn, lambda: norm_arguments(device))


def test_norms_in_prims(device, check):
    args = norm_arguments(device)
    with TorchRefsMode():
        graph = make_fx(norms)(*args)
    check(functools.partial(strictly, graph), norms, lambda: norm_arguments(device))


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
def test_capability_mode(device, check, tracing_mode):
    def fn(x, mean, var, weight):
        y = F.batch_norm(x, mean, var, weight, training=True)
        spread, center = torch.var_mean(y, [1], correction=0, keepdim=True)
        weight.copy_(mean.sigmoid())
        return (y - center) * spread.rsqrt()

    args = norm_arguments(device)
    with TorchRefsNvfuserCapabilityMode():
        graph = make_fx(fn, tracing_mode=tracing_mode)(*args)
    assert all(
        f"nvprims.{name}" in graph.code for name in ("native_batch_norm", "var_mean", "copy_to", "rsqrt")
    )
    assert tracing_mode == "symbolic" or namespaces(graph) == {"nvprims"}
    check(functools.partial(strictly, graph), fn, lambda: norm_arguments(device))


def test_capability_mode_keeps_what_nvprims_cannot_express():
    x, leaf = torch.rand(3), torch.rand(3, requires_grad=True)
    with TorchRefsNvfuserCapabilityMode(skip_ops=["torch.sigmoid"]):
        graph = make_fx(
            lambda t, w: (torch.sigmoid(t.digamma()).cos(), torch.autograd.grad(w.tanh().sum(), w))
        )(x, leaf)
    assert all(
        op in graph.code for op in ("aten.digamma", "aten.sigmoid", "nvprims.cos", "aten.tanh_backward")
    )


def test_nvprims_have_no_derivative():
    with pytest.raises(RuntimeError, match="backwards not supported"):
        nvprims.sin(torch.ones(1, requires_grad=True)).backward()
