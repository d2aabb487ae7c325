"""Under the capability mode, torch's functions take and refuse the arguments that they do in eager."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fusionfe.prims import TorchRefsNvfuserCapabilityMode, execute

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def arguments(device):
    torch.manual_seed(0)
    return [torch.randn(4, 4, device=device), *(torch.rand(4, device=device) + 0.5 for _ in range(2))]


def graph_of(fn, args, tracing_mode="real"):
    with TorchRefsNvfuserCapabilityMode():
        return make_fx(fn, tracing_mode=tracing_mode)(*args)


# For each spelling, the nvprim that it must become, if any.
SPELLINGS = [
    ("var_mean", lambda x, m, v: torch.var_mean(x, 0)),
    ("var_mean", lambda x, m, v: torch.var_mean(x, 1)),
    ("var_mean", lambda x, m, v: torch.var_mean(x, -1, False, True)),
    ("var_mean", lambda x, m, v: torch.var_mean(x, False)),
    ("var_mean", lambda x, m, v: torch.var_mean(input=x, axis=(0,), keepdims=True, correction=2)),
    ("var_mean", lambda x, m, v: aten.var_mean(x, [1])),
    ("var_mean", lambda x, m, v: aten.var_mean.dim(x, [0], False)),
    ("native_batch_norm", lambda x, m, v: F.batch_norm(x, m, v, training=True, momentum=0.3)),
    ("native_batch_norm", lambda x, m, v: F.batch_norm(input=x, running_var=v, running_mean=m)),
    ("native_batch_norm", lambda x, m, v: F.batch_norm(x, None, None, m, v, True)),
    ("native_batch_norm", lambda x, m, v: torch.batch_norm(x, None, None, m, v, True, 0.1, 1e-5, True)),
    (
        "native_batch_norm",
        lambda x, m, v: torch.native_batch_norm(x, None, None, m, v, True, eps=1, momentum=1)[0],
    ),
    ("", lambda x, m, v: F.batch_norm(x[:0], m, v, training=True)),
    ("copy_to", lambda x, m, v: x.copy_(other=m, non_blocking=True)),
    ("", lambda x, m, v: x.copy_(2)),
    ("where", lambda x, m, v: (x > 0).where(x.t() > 0, m > 1)),
    ("var", lambda x, m, v: (x.var(1), x.var(True), x.std(0, False))),
    ("sum", lambda x, m, v: (x.sum(axis=1), x.sum(()), x.mean(0, True))),
    ("add", lambda x, m, v: (torch.add(x, 2, m), 1 - x, x.add_(other=v, alpha=2))),
    ("", lambda x, m, v: torch.mul(m, 2, out=v)),
    ("", lambda x, m, v: x.narrow(0, 1, 2).mul_(x[0])),
]


@pytest.mark.parametrize("tracing_mode", ["real", "symbolic", "inference"])
@pytest.mark.parametrize(("nvprim", "fn"), SPELLINGS)
def test_each_spelling_means_what_it_does_in_eager(device, nvprim, fn, tracing_mode):
    with torch.inference_mode(tracing_mode == "inference"):
        graph = graph_of(fn, arguments(device), tracing_mode.replace("inference", "real"))
    assert not nvprim or f"nvprims.{nvprim}." in graph.code
    ours, theirs = arguments(device), arguments(device)
    assert_close((execute(graph, *ours), ours), (fn(*theirs), theirs))


MISUSES = [
    lambda x, m, v: F.batch_norm(x, None, None),
    lambda x, m, v: F.batch_norm(x, m[:2], v[:2], training=True),
    lambda x, m, v: F.batch_norm(x, m, v[:2]),
    lambda x, m, v: F.batch_norm(x, m, v, m[:2], training=True),
    lambda x, m, v: F.batch_norm(x, m, None, training=True),
    lambda x, m, v: F.batch_norm(x[:1], m, v, training=True),
    lambda x, m, v: F.batch_norm(x, m, v, training=True, eps=-1.0),
    lambda x, m, v: F.batch_norm(x[0], m, v),
    lambda x, m, v: F.batch_norm(x.long(), m, v),
    lambda x, m, v: torch.var_mean(x, 2),
    lambda x, m, v: torch.var_mean(x, (0, 0)),
    lambda x, m, v: torch.var_mean(x.long()),
    lambda x, m, v: torch.var_mean(x, 0, True, correction=1),
    lambda x, m, v: m.copy_(x),
    lambda x, m, v: m[1:].add_(m[:-1]),
    lambda x, m, v: m.expand(4, 4).add_(1),
    lambda x, m, v: m.long().add_(0.5),
    lambda x, m, v: (x > 0) - (x > 1),
    lambda x, m, v: x.t().view(-1),
    lambda x, m, v: x.long().softmax(0),
    lambda x, m, v: torch.sin(a=x),
]


@pytest.mark.parametrize("fn", MISUSES)
def test_what_eager_refuses_is_refused_and_writes_nothing(device, fn):
    with contextlib.suppress(Exception):
        fn(*arguments(device))
        pytest.skip(f"torch {torch.__version__} allows it")
    with pytest.raises(Exception) as eager:
        fn(*arguments(device))
    args = arguments(device)
    with pytest.raises(eager.type):
        graph_of(fn, args)
    assert_close(args, arguments(device))


@pytest.mark.parametrize("op", [torch.native_batch_norm, torch.ops.nvprims.native_batch_norm])
def test_native_batch_norm_checks_its_statistics(device, op):
    """ATen's kernel would write out of bounds, or kill the process."""
    for statistics, training in [(lambda m: m[:2], True), (lambda m: None, False)]:
        args = arguments(device)
        with pytest.raises(RuntimeError, match="running_mean"):
            graph_of(
                lambda x, m, v: op(x, None, None, statistics(m), statistics(v), training, 0.1, 1e-5), args
            )
        assert_close(args, arguments(device))


def test_a_view_follows_its_inputs_offset(device):
    x = torch.randn(8, device=device)
    graph = graph_of(lambda x: x.narrow(0, 1, 2) * 2, [x[:4]])
    assert_close(execute(graph, x[4:]), x[5:7] * 2)
