"""From its third call on, a graph runs as one function that is written for its arguments' layouts."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import fusionfe
from fusionfe.executor.dispatch import Executor, runtime_for
from fusionfe.fx.program import lower
from fusionfe.torch_private import trace_on_fakes

WARM = 3

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def _needs_kernels(backend):
    if backend == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def dispatches(monkeypatch):
    """A list that grows whenever a definition has to look for its launcher."""
    calls, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    return calls


def warm(function, *args):
    for _ in range(WARM):
        function(*args)


def program_of(function, *args):
    """Without Dynamo, whose guards would keep other layouts away."""
    program = lower(trace_on_fakes(function, args, {}), "inference")
    return torch.no_grad()(lambda *args: program(list(args)))


def decode_step(x, w, cache, position):
    for layer in range(2):
        q, k = (x @ w[layer].t()).relu().view(1, 1, 2, 16).transpose(1, 2).chunk(2, -1)
        cache[layer].index_copy_(2, position, k)
        x = x + F.scaled_dot_product_attention(q, cache[layer], cache[layer]).transpose(1, 2).reshape(1, 16)
    return x


def test_a_warm_call_dispatches_nothing_and_earlier_results_stay(compiled, device, dispatches):
    w = torch.randn(2, 32, 16, device=device)
    ours, theirs = ([torch.zeros(1, 2, 8, 8, device=device) for _ in range(2)] for _ in range(2))
    step, got, want = compiled(decode_step), [], []
    for number in range(6):
        if number == WARM:
            dispatches.clear()
            launches = fusionfe.stats().launches
        x, position = torch.randn(1, 16, device=device), torch.tensor([number], device=device)
        got.append(step(x, w, ours, position))
        want.append(decode_step(x, w, theirs, position))
    assert not dispatches and fusionfe.stats().launches > launches
    torch.testing.assert_close([got, ours], [want, theirs], rtol=1e-4, atol=1e-4)


def test_each_size_of_a_dynamic_graph_is_served(compiled, device, dispatches):
    def function(x, w):
        y = (x * 2)[1:].t()[None, None]
        return F.scaled_dot_product_attention(y, y, y).sum(-1) @ w / x.shape[0]

    step, w = compiled(function, dynamic=True), torch.randn(8, 8, device=device)
    for round in range(WARM + 1):
        dispatches.clear()
        for rows in (9, 17, 25, 33, 41, 49):
            x = torch.randn(rows, 8, device=device)
            torch.testing.assert_close(step(x, w), function(x, w), rtol=1e-4, atol=1e-4)
        assert not dispatches or round < WARM


def test_other_strides_alignments_and_overlaps_are_noticed(device):
    def function(x, y):
        return x.copy_(y.t() + 1) * 2

    def cases():
        torch.manual_seed(1)
        a, b = torch.randn(2, 65, device=device)
        x, y = a[:64].view(8, 8), b.clone()[:64].view(8, 8)
        return [(x, y), (x, y.t()), (a[1:].view(8, 8), y), (x, x), (x, a[1:].view(8, 8))]

    program = program_of(function, *cases()[0])
    for (x, y), (eager_x, eager_y) in zip(cases(), cases()):
        for _ in range(WARM + 1):
            torch.testing.assert_close([program(x, y), x], [function(eager_x, eager_y), eager_x])


def test_freed_memory_is_refused(device):
    x = torch.randn(64, device=device)
    program = program_of(lambda x: x + 1, x)
    warm(program, x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="to have memory"):
        program(x)


def test_an_eager_result_may_change_its_layout(device):
    transposes = False

    @torch.library.custom_op(f"warm_calls::fickle_{device}", mutates_args=("count",))
    def fickle(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        count.add_(1)
        return x.t().contiguous().t() if transposes else x.clone()

    fickle.register_fake(lambda x, count: torch.empty_like(x))

    def function(x, count):
        y = x + 1
        return fickle(y[:, 1:] * 2, count) + y[:, :8], y

    x, count = torch.randn(8, 9, device=device), torch.zeros((), device=device)
    program = program_of(function, x, count)
    warm(program, x, count)
    transposes = True
    got = program(x, count)
    assert count.item() == WARM + 1
    torch.testing.assert_close(got, function(x, count))


def test_a_region_that_is_called_with_several_sizes(compiled, device, dispatches):
    @torch.compiler.nested_compile_region
    def region(x, count):
        return (x * count).cumsum(0)[: x.shape[0] - 1]

    def function(x):
        return region(region(x, 3), x.shape[0]) + region(x, 3)[1:]

    step, x = compiled(function, dynamic=True), torch.randn(9, 4, device=device)
    warm(step, x)
    dispatches.clear()
    torch.testing.assert_close(step(x), function(x))
    assert not dispatches


def test_a_parameter_may_change_its_layout(compiled, device):
    """Dynamo does not always look at the parameters of a module whose attributes are the same objects."""
    model = torch.nn.LayerNorm((4, 6), device=device).requires_grad_(False)
    step, x = compiled(model), torch.randn(3, 4, 6, device=device)
    warm(step, x)
    model.weight.data = torch.randn(6, 4, device=device).t()
    torch.testing.assert_close(step(x), model(x))


def test_a_python_float_is_read_on_each_call(compiled, device):
    step, x = compiled(lambda x, scale: x * scale), torch.randn(64, device=device)
    for number in range(7):
        torch.testing.assert_close(step(x, number + 0.5), x * (number + 0.5))


def test_temporaries_share_memory_and_nothing_outlives_the_call(device, monkeypatch):
    def function(x, w):
        for _ in range(6):
            x = (x @ w).sin()
        return x

    w = torch.randn(24, 24, device=device) / 5
    runtime, made = runtime_for("cuda" if device == "cuda" else "emulator", w.device), []
    empty = runtime.empty

    def counted(*args):
        made.append(weakref.ref(x := empty(*args)))
        return x

    monkeypatch.setattr(runtime, "empty", counted)
    x = torch.randn(24, 24, device=device)
    program = program_of(function, x, w)
    warm(program, x, w)
    made.clear()
    torch.testing.assert_close(program(x, w), function(x, w), rtol=1e-4, atol=1e-4)
    assert len(made) == 1 and made[0]() is None
