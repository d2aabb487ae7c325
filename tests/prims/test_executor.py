"""`execute`, `make_traced` and `install`."""

import copy
import gc
import weakref

import pytest
import torch
import torch._prims.executor as stock
import torch.nn.functional as F
from torch._prims.context import TorchRefsMode
from torch.fx.experimental.proxy_tensor import make_fx

import fusionfe
from fusionfe.prims import execute, install, make_traced, reports


def strictly(fn):
    traced = make_traced(fn)
    return lambda *args: traced(*args, executor="strictly_nvfuser")


# Batch norm


def batch_norm_arguments(device, dtype, layout, requires_grad=False):
    x = (torch.randn(6, 8, 5, 4, device=device) * 2 + 1).to(dtype).contiguous(memory_format=layout)
    mean, var, weight, bias = (torch.rand(8, device=device) + 0.5 for _ in range(4))
    return (
        x.requires_grad_(requires_grad),
        mean,
        var,
        *(t.requires_grad_(requires_grad) for t in (weight, bias)),
    )


each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
each_layout = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)


@each_dtype
@each_layout
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_advances_its_statistics_once_a_call(backend, device, dtype, layout, training):
    def fn(*args):
        return F.batch_norm(*args, training=training, momentum=0.3)

    run, ours = strictly(fn), batch_norm_arguments(device, dtype, layout)
    theirs = copy.deepcopy(ours)
    for _ in range(3):
        launches = fusionfe.stats().launches
        torch.testing.assert_close(run(*ours), fn(*theirs), check_stride=True)
        torch.testing.assert_close(ours, theirs)
        assert backend == "reference" or fusionfe.stats().launches - launches in (1, 2)


@each_dtype
@each_layout
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_backward(device, check, dtype, layout, training):
    def fn(grad, x, mean, var, weight, bias):
        y = F.batch_norm(x, mean, var, weight, bias, training=training)
        return y, *torch.autograd.grad(y, (x, weight, bias), grad)

    def make():
        args = batch_norm_arguments(device, dtype, layout, requires_grad=True)
        return torch.randn_like(args[0]), *args

    def in_float(grad, x, *rest):
        # Eager's own bf16 kernel rounds each term of the weight's gradient before it sums them.
        y, grad_x, *grads = fn(grad.float(), x.float(), *rest)
        return y.to(dtype), grad_x.to(dtype), *grads

    check(strictly(fn), in_float, make, tol=1e-4 if dtype == torch.float32 else 1e-2)


def test_batch_norm_whose_result_is_unused_still_updates(device, check):
    def fn(x, mean, var, weight, bias):
        torch.native_batch_norm(x, weight, bias, mean, var, True, 0.1, 1e-5)

    check(strictly(fn), fn, lambda: batch_norm_arguments(device, torch.float32, torch.contiguous_format))


def test_module_buffers_advance_once_a_call(device):
    reference = torch.nn.BatchNorm1d(3).to(device)
    module = copy.deepcopy(reference)
    run = strictly(module)
    for training in (True, True, False):
        x = torch.randn(7, 3, device=device)
        module.train(training)
        torch.testing.assert_close(run(x), reference.train(training)(x))
        torch.testing.assert_close(module.state_dict(), reference.state_dict())


# Writes


def copy_between_inputs(a, b):
    return a.copy_(b), b


def copy_of_a_returned_value(a, b):
    value = b.sin()
    return value, a.copy_(value)


def two_copies_in_a_row(a, b):
    first = a.copy_(b.sin())
    between = a + 1
    return first, between, a.copy_(a.cos()), a[1]


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


def broadcast_and_convert(a, b):
    return a.copy_((b[0] * 4).to(torch.int32))


def in_place_ops_on_views(a, b):
    a[1:].mul_(b[:-1])
    a[:, 0] = 3
    a.t().add_(1).clamp_(max=2)
    return a.sum(0)


def in_place_ops_on_an_intermediate(a, b):
    c = a * b
    row, before = c[1], c.clone()
    c[:, ::2].zero_()
    c.diagonal().add_(1)
    return before, row + 1, c, row


def in_place_op_without_a_rule(a, b):
    c = a + 1
    row = c[0]
    c.cumsum_(1).unsqueeze_(0)
    b.t_()
    return row * 2, c * b[0, 0]


def sharing(tensors):
    storages = [t.untyped_storage().data_ptr() for t in tensors]
    return [
        (storages.index(storage), t.storage_offset(), t.stride()) for storage, t in zip(storages, tensors)
    ]


WRITERS = [copy_between_inputs, copy_of_a_returned_value, two_copies_in_a_row, swap, broadcast_and_convert]
WRITERS += [in_place_ops_on_views, in_place_ops_on_an_intermediate, in_place_op_without_a_rule]


@pytest.mark.parametrize("fn", WRITERS)
def test_writes_match_eager_in_values_and_storage(device, check, fn):
    def make():
        return [torch.randn(4, 6, device=device) for _ in range(2)]

    got, args = check(make_traced(fn) if fn is in_place_op_without_a_rule else strictly(fn), fn, make)
    eager_args = make()
    want = fn(*eager_args)
    assert sharing([*args, *got]) == sharing([*eager_args, *(want if isinstance(want, tuple) else [want])])


@pytest.mark.parametrize("fn", WRITERS[:3])
def test_writes_in_a_graph_of_prims(device, check, fn):
    def make():
        return [torch.randn(4, 6, device=device) for _ in range(2)]

    with TorchRefsMode():
        graph = make_fx(fn)(*make())
    assert "prims.copy_to" in graph.code
    check(lambda *args: execute(graph, *args, executor="strictly_nvfuser"), fn, make)


def test_arguments_that_alias(device, check):
    def fn(a, b):
        before = b * 1
        a.add_(1)
        return before, b * 2

    run = strictly(fn)
    for shift in (10, 0, 3):
        check(
            run,
            fn,
            lambda: [base[i : i + 8] for base in [torch.randn(20, device=device)] for i in (0, shift)],
        )
    check(run, fn, lambda: [torch.randn(8, device=device)] * 2)


def test_views_launch_nothing(device):
    x, launches = torch.randn(4, 6, device=device), fusionfe.stats().launches
    same, view = strictly(lambda t: (t, t.t()[1:].unsqueeze(0)))(x)
    assert same is x and sharing([x, view]) == sharing([x, x.t()[1:].unsqueeze(0)])
    assert fusionfe.stats().launches == launches


# Dtypes and layouts


def test_rounding_follows_casts_and_results(device, check):
    def fn(x, y):
        product = x * y
        return product, product - x, (x + y).float(), (x / y) == 0.3, x.float().half().float()

    check(
        strictly(fn), fn, lambda: [torch.randn(300, device=device).bfloat16() for _ in range(2)], exact=True
    )


def test_a_logistic_loss_in_16_bits_is_rounded_once(device):
    logits = torch.linspace(-9, -1, 64, device=device).bfloat16()
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    got = strictly(lambda x: loss(x, torch.zeros_like(x), reduction="none"))(logits)
    torch.testing.assert_close(got, logits.float().exp().log1p().bfloat16())


def test_results_have_eagers_strides(device):
    def fn(x, y):
        return (
            x + y,
            y + x,
            (x * 2).permute(2, 0, 1)[::2],
            x.sum(1),
            torch.cat([x, y]),
            x[:1].expand_as(y).sin(),
        )

    x, y = torch.randn(5, 3, 4, device=device).permute(1, 2, 0), torch.randn(3, 4, 5, device=device)
    torch.testing.assert_close(strictly(fn)(x, y), fn(x, y), check_stride=True)


# Arguments, caching and errors


def test_keyword_and_nested_arguments(device):
    def fn(pair, *, options):
        return {
            "sum": pair[0] * options["scale"] + options["shift"],
            "rest": [pair[1].sum(options["dim"]), "text"],
        }

    pair = torch.randn(3, 4, device=device), torch.randn(3, 4, device=device)
    options = {"scale": 2.5, "shift": torch.randn(4, device=device), "dim": 1}
    got, want = make_traced(fn)(pair, options=options), fn(pair, options=options)
    assert got["rest"].pop() == want["rest"].pop()
    torch.testing.assert_close(got, want)


def test_tracing_is_cached_by_layouts_and_values():
    run, x = make_traced(lambda t, n: t * n), torch.arange(6).reshape(2, 3)
    with reports() as traces:
        for args, count in [
            ((x, 1), 1),
            ((x + 1, 1), 1),
            ((x, 1.0), 2),
            ((x.t(), 1), 3),
            ((x, 2), 4),
            ((x, 1), 4),
        ]:
            torch.testing.assert_close(run(*args), args[0] * args[1])
            assert len(traces) == count
        run(x, 1, executor_parameters={"use_python_fusion_cache": False, "allow_single_op_fusion": True})
        assert len(traces) == 5


def test_captured_tensors_are_read_anew_and_written_once(device):
    total, step = torch.zeros(3, device=device), torch.ones(3, device=device)
    run = strictly(lambda: total.add_(step))
    run()
    step.fill_(10)
    assert run() is total
    assert total.tolist() == [11] * 3


def test_execute_follows_an_edited_graph_and_does_not_keep_it():
    x = torch.randn(3)
    graph = make_fx(lambda t: t.sin())(x)
    torch.testing.assert_close(execute(graph, x), x.sin())
    list(graph.graph.nodes)[1].target = torch.ops.aten.cos.default
    graph.recompile()
    torch.testing.assert_close(execute(graph, x), x.cos())
    alive = weakref.ref(graph)
    del graph
    gc.collect()
    assert alive() is None


def test_only_the_strict_executor_refuses_an_op(device):
    def fn(x):
        return x.add_(1).median(0).values

    x = torch.zeros(3, device=device)
    with pytest.raises(RuntimeError, match=r"aten\.median: there is no rule"):
        strictly(fn)(x)
    assert make_traced(fn)(x).item() == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: make_traced(torch.sin)(x, executor="fast"), ValueError, "executor must be one of"),
        (lambda x: make_traced(torch.sin)(x, executor_parameters={"a": 1}), ValueError, "parameter 'a'"),
        (lambda x: execute(torch.sin, x), TypeError, "takes a torch.fx.GraphModule"),
        (lambda x: make_traced(x), TypeError, "takes a function"),
        (
            lambda x: make_traced(lambda t: t.sum().backward())(x.requires_grad_()),
            RuntimeError,
            "autograd.grad",
        ),
        (
            lambda x: make_traced(lambda t: t.long().add_(0.5))(x),
            RuntimeError,
            "cannot be written to torch.int64",
        ),
    ],
)
def test_bad_calls(call, error, message):
    x = torch.ones(3)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [1, 1, 1]


def test_graph_follows_its_training_flags(device):
    graph, x = (
        torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Dropout(1.0))),
        torch.ones(3, device=device),
    )
    assert execute(graph, x).tolist() == [0] * 3
    assert execute(graph.eval(), x).tolist() == [1] * 3


def test_install_is_reversible(device):
    originals, x = (stock.execute, stock.make_traced), torch.zeros(3, device=device)
    graph = make_fx(lambda t: t + 1)(x)
    with install(), reports() as traces:
        assert stock.execute(graph, x, executor="strictly_nvfuser").tolist() == [1] * 3
        assert stock.make_traced(lambda t: t.add_(1))(x, executor="nvfuser").tolist() == [1] * 3
        assert stock.make_traced(torch.neg)(x).tolist() == stock.execute(graph, x - 3).tolist()
        assert len(traces) == 2
        assert (
            torch._prims.context.TorchRefsNvfuserCapabilityMode
            is fusionfe.prims.TorchRefsNvfuserCapabilityMode
        )
    assert (stock.execute, stock.make_traced) == originals
    assert not hasattr(torch._prims.context, "TorchRefsNvfuserCapabilityMode")
    with pytest.raises(ValueError, match="nvfuser"):
        stock.execute(graph, x, executor="nvfuser")
