"""Each call of a traced function gives eager's results and effects on tensors, or changes nothing."""

import collections
import copy
import dataclasses
import functools
import gc
import queue
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fusionfe.prims import execute, make_traced, reports

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")

SHIFT = None  # Globals that tests assign to
SCALE = 1.0


@pytest.fixture
def device():
    """Capture is the same for every backend, so the default one serves."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def as_eager(device):
    """as_eager(scenario, traces) runs scenario(wrap) with eager and with make_traced as `wrap`."""

    def run(scenario, traces=None):
        with torch.device(device):
            torch.manual_seed(0)
            expected = scenario(lambda fn: fn)
            torch.manual_seed(0)
            with reports() as found:
                actual = scenario(make_traced)
        assert not any(isinstance(x, FakeTensor) for x in tree_leaves(actual))
        assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
        assert traces is None or len(found) == traces

    return run


def thrice(run, *shape):
    return [run(torch.randn(shape)) for _ in range(3)]


# Captured tensors


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_captured_tensor_may_also_be_an_argument(as_eager, is_nested, is_hidden):
    def scenario(wrap):
        start = torch.ones(3)
        get = functools.cache(lambda: start) if is_hidden else lambda: start
        step, state = wrap(lambda given: 0.5 * (given[0] if is_nested else given) + get()), start
        for _ in range(3):
            state = step([state] if is_nested else state)
        return state, step([start] if is_nested else start)

    as_eager(scenario, traces=2)


def test_rebound_closures_and_globals_are_read_anew(as_eager):
    def scenario(wrap):
        global SHIFT
        results, run = [], wrap(lambda x: shifted(x) * factor + table["rows"][1])
        for _ in range(3):
            SHIFT, factor, table = torch.randn(3), torch.randn(3), {"rows": [None, torch.randn(3)]}
            results.append(run(torch.randn(3)))
        return results

    def shifted(x):
        return x + SHIFT

    as_eager(scenario, traces=1)


def test_python_values_that_the_function_reads_choose_the_trace(as_eager):
    def scenario(wrap):
        global SCALE
        options, array = types.SimpleNamespace(power=1, unrelated=0), np.ones(3, np.float32)
        run, results = wrap(lambda x: x**options.power * SCALE + torch.tensor(array)), []
        for scale, options.power, array[0] in [
            (1.0, 1, 1),
            (2.0, 1, 1),
            (2.0, 2, 1),
            (2.0, 2, 5),
            (1.0, 1, 1),
        ]:
            SCALE = scale
            options.unrelated = len(results)
            results.append(run(torch.randn(3)))
        return results

    as_eager(scenario, traces=4)


def test_identity_of_tensors_is_eagers(as_eager):
    def scenario(wrap):
        w = torch.ones(2)
        run = wrap(lambda a, b: a + (a is b) + 2 * (a is w))
        x, y = torch.randn(2), torch.randn(2)
        return run(x, y), run(x, x), run(w, y), run(x, y), run(w, w)

    as_eager(scenario, traces=4)


def test_a_hidden_tensor_is_read_anew_until_it_is_gone(as_eager):
    def scenario(wrap):
        get = functools.cache(lambda: torch.randn(3))
        run, x = wrap(lambda x: x + get()), torch.ones(3)
        get()
        results = [run(x), get().mul_(2).clone(), run(x)]
        get.cache_clear()
        get()
        return *results, run(x)

    as_eager(scenario, traces=2)


def test_functions_that_draw_in_python_or_use_an_iterator_run_on_every_call(as_eager):
    def scenario(wrap):
        random.seed(0)
        np.random.seed(0)
        rng = np.random.default_rng(0)
        batches = iter([torch.randn(2) for _ in range(3)])
        functions = [
            lambda x: x * random.random(),
            lambda x: x * np.random.rand(),
            lambda x: x * rng.random(),
            lambda x: x + next(batches),
        ]
        return [thrice(wrap(fn), 2) for fn in functions]

    as_eager(scenario)


def test_a_trace_keeps_no_tensor_or_module_alive():
    module, x = nn.Linear(2, 2), torch.ones(2)
    run = make_traced(lambda module, x: module(x))
    run(module, x)
    alive = [weakref.ref(value) for value in (module, module.weight, x)]
    del module, x
    gc.collect()
    assert [ref() for ref in alive] == [None] * 3


# Modules


class Caller:
    def __init__(self, module):
        self.parts = {"net": module}

    def step(self, x):
        return self.parts["net"](x)


def through_a_function(module):
    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return module(x)

    return Through.apply


ROUTES = {
    "module": lambda wrap, module: wrap(module),
    "forward": lambda wrap, module: wrap(module.forward),
    "closure": lambda wrap, module: wrap(lambda x: module(x)),
    "default": lambda wrap, module: wrap(lambda x, net=module: net(x)),
    "method": lambda wrap, module: wrap(Caller(module).step),
    "partial": lambda wrap, module: wrap(functools.partial(Caller.step, Caller(module))),
    "argument": lambda wrap, module: functools.partial(wrap(lambda net, x: net(x)), module),
    "decorated": lambda wrap, module: wrap(torch.no_grad()(module.__call__)),
    "function": lambda wrap, module: wrap(through_a_function(module)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_modules_present_state_is_read(as_eager, route):
    def scenario(wrap):
        module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU())
        run = ROUTES[route](wrap, module)
        results = thrice(run, 4, 3)
        module.load_state_dict({name: x * 2 for name, x in module.state_dict().items()}, assign=True)
        results += thrice(run, 4, 3)
        module[0].weight.data = torch.randn(3, 3)
        module[1].eval()
        results += thrice(run, 4, 3)
        module.train()
        return results, thrice(run, 4, 3), module.state_dict()

    as_eager(scenario, traces=2)


def hook_globally(module):
    return nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1)


EDITS = {
    "setting": lambda m: setattr(m[1], "negative_slope", 0.5),
    "no_bias": lambda m: setattr(m[0], "bias", None),
    "layer": lambda m: m.__setitem__(1, nn.Tanh()),
    "append": lambda m: m.append(nn.Tanh()),
    "tie": lambda m: setattr(m[2], "weight", m[0].weight),
    "hook": lambda m: m[0].register_forward_hook(lambda module, args, y: y * 2),
    "pre_hook": lambda m: m.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "global_hook": hook_globally,
    "forward": lambda m: setattr(m[1], "forward", torch.sin),
    "parametrize": lambda m: nn.utils.parametrize.register_parametrization(m[0], "weight", nn.Tanh()),
    "resize": lambda m: setattr(m[2].bias, "data", torch.ones(1)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_module_shows_in_the_next_call(as_eager, edit):
    def scenario(wrap):
        module = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(), nn.Linear(3, 3))
        run = wrap(module)
        results = thrice(run, 4, 3)
        handle = EDITS[edit](module)
        try:
            return results + thrice(run, 4, 3)
        finally:
            if isinstance(handle, torch.utils.hooks.RemovableHandle):
                handle.remove()

    as_eager(scenario, traces=2)


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x.sum(0)
        return x - self.total


class RunningMean(RunningSum):
    def forward(self, x):
        self.total = 0.9 * self.total + 0.1 * x.mean(0)
        return x - self.total


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.LSTMCell(3, 3), None

    def forward(self, x):
        self.state = tuple(part.detach() for part in self.cell(x, self.state))
        return self.state[0]


class WarmingUp(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return x * min(self.steps, 2)


def pruned():
    from torch.nn.utils import prune

    return prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5)


STATEFUL = {
    "plus_equals": (RunningSum, 1),
    "assigned": (RunningMean, 1),
    "recurrent": (Recurrent, 2),
    "python_counter": (WarmingUp, 3),
    "cumulative_batch_norm": (lambda: nn.BatchNorm1d(3, momentum=None), 1),
    "cumulative_sync_batch_norm": (lambda: nn.SyncBatchNorm(3, momentum=None), 1),
    "spectral_norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), 1),
    "spectral_norm_hook": (lambda: nn.utils.spectral_norm(nn.Linear(3, 3)), 1),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), 1),
    "weight_norm_hook": (lambda: nn.utils.weight_norm(nn.Linear(3, 3)), 1),
    "orthogonal": (lambda: nn.utils.parametrizations.orthogonal(nn.Linear(3, 3)), 1),
    "pruned": (pruned, 1),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_modules_state_advances_as_in_eager_and_stays_real(as_eager, name):
    build, traces = STATEFUL[name]

    def scenario(wrap):
        module = build()
        results = thrice(wrap(module), 4, 3)
        attributes = [x for x in tree_leaves(vars(module)) if isinstance(x, torch.Tensor)]
        return results, module.state_dict(), attributes, module(torch.randn(4, 3))

    as_eager(scenario, traces)


def test_a_cumulative_average_with_gradients_and_an_empty_batch(as_eager):
    def scenario(wrap):
        module = nn.BatchNorm1d(3, momentum=None)
        run = wrap(lambda x: torch.autograd.grad(module(x).sin().sum(), module.weight))
        return [run(torch.randn(rows, 3) + 1) for rows in (4, 0, 5, 4)], module.state_dict()

    as_eager(scenario, traces=3)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    "target", [[1, -1, 0], [[1, -1, 0], [2, 0, -1], [-1, 1, 1], [0, 1, 2]]], ids=["1d", "2d"]
)
def test_a_multilabel_loss_stops_at_the_end_of_its_targets(as_eager, target, reduction):
    def fn(x, target):
        loss = F.multilabel_margin_loss(x, target, reduction=reduction)
        return loss, torch.autograd.grad(loss.sum(), x)

    def scenario(wrap):
        classes = torch.tensor(target)
        return wrap(fn)(torch.randn(classes.shape, requires_grad=True), classes)

    as_eager(scenario)


def test_a_buffer_updated_in_place_stays_the_same_object():
    module = RunningSum()
    total = module.total
    make_traced(module)(torch.ones(2, 3))
    assert module.total is total and total.tolist() == [2, 2, 2]


def test_cached_parametrizations(as_eager):
    def scenario(wrap):
        module = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        run = wrap(module)
        results = thrice(run, 3)
        for _ in range(2):
            with nn.utils.parametrize.cached():
                results += thrice(run, 3)
        return results, module.state_dict()

    as_eager(scenario)


# Assignments and results


def test_tensors_that_a_hook_stores_are_each_calls_own(as_eager):
    def scenario(wrap):
        module, latest, history, recent = nn.Linear(3, 3), {}, [], collections.deque(maxlen=2)

        def keep(module, args, y):
            latest["y"] = y.detach()
            history.append((args[0], y * 2))
            recent.append(y + 1)

        module.register_forward_hook(keep)
        run = wrap(module)
        return thrice(run, 3), thrice(run, 3), latest, history, list(recent)

    as_eager(scenario, traces=2)


def test_assignments_to_closures_globals_classes_and_arguments(as_eager):
    def scenario(wrap):
        global SHIFT
        SHIFT = total = torch.zeros(3)

        @dataclasses.dataclass(slots=True)
        class Box:
            value: torch.Tensor

        class Registry:
            last = None

        def step(box, table, x):
            global SHIFT
            nonlocal total
            total, SHIFT, box.value = total + x, SHIFT - x, box.value * 2
            table["sums"][0] = table["sums"][0] + table.pop("extra")
            Registry.last = x * 3

        run, box, table = wrap(step), Box(torch.ones(3)), {"sums": [torch.zeros(3)]}
        for _ in range(4):
            table["extra"] = torch.randn(3)
            run(box, table, torch.randn(3))
        return total, SHIFT, box.value, table, Registry.last

    as_eager(scenario, traces=2)


def test_counters_and_logs_cause_no_new_trace():
    calls, log, counts, holder = 0, [], {"calls": 0}, types.SimpleNamespace(visits=0)

    def fn(x):
        nonlocal calls
        calls += 1
        counts["calls"] += 1
        holder.visits += 1
        log.append("called")
        return x + 1

    thrice(make_traced(fn), 3)
    assert (calls, log, counts, holder.visits) == (1, ["called"], {"calls": 1}, 1)


def test_tracing_on_every_call_is_reported_once():
    run = make_traced(WarmingUp())
    with pytest.warns(UserWarning, match="again on each call.*'steps'") as caught:
        for _ in range(10):
            run(torch.ones(1))
    assert [warning.filename for warning in caught] == [__file__]


def test_tensors_in_places_that_cannot_be_watched_are_real(as_eager):
    def scenario(wrap):
        mask, sent = functools.cache(lambda n: torch.ones(n, n).tril()), queue.SimpleQueue()
        results = thrice(wrap(lambda x: x * mask(3)), 3, 3) + thrice(wrap(lambda x: sent.put(x + 1) or x), 3)
        getters = thrice(wrap(lambda x: (lambda y: lambda: y)(x * 2)), 3)
        return results, mask(3), [sent.get_nowait() for _ in range(3)], [get() for get in getters]

    as_eager(scenario)


@dataclasses.dataclass(frozen=True)
class Result:
    y: torch.Tensor
    extras: dict


def test_results_are_rebuilt_for_each_call(as_eager):
    Pair = collections.namedtuple("Pair", ["a", "b"])

    def fn(x):
        return Result(x + 1, {"pair": Pair(x, x.max(0)), "size": x.shape}), torch.distributions.Normal(
            x * 2, 1, False
        )

    def scenario(wrap):
        results = thrice(wrap(fn), 3)
        return [
            (r.y, r.extras["pair"].a, r.extras["pair"].b.indices, r.extras["size"].numel(), normal.mean)
            for r, normal in results
        ]

    as_eager(scenario, traces=1)


def test_objects_that_were_given_come_back_themselves():
    module, items, x = nn.Linear(2, 2), [torch.ones(2)], torch.ones(2)
    run = make_traced(lambda items, x: (module, module.weight, items, x.add_(1)))
    for _ in range(2):
        assert all(a is b for a, b in zip(run(items, x), (module, module.weight, items, x), strict=True))


def test_a_torch_size_stays_one(as_eager):
    as_eager(lambda wrap: wrap(lambda x, size: x / size.numel())(torch.randn(3), torch.Size([2, 3])))


# Gradients


@pytest.mark.parametrize("is_argument", [True, False])
def test_present_gradients_are_read(as_eager, is_argument):
    def scenario(wrap):
        p = nn.Parameter(torch.zeros(3))
        step = wrap(lambda given=p: given.grad is not None and given.data.sub_(given.grad))
        for value in (1.0, None, 2.0):
            p.grad = value and torch.full_like(p, value)
            step(*[p] * is_argument)
        return p.detach()

    as_eager(scenario, traces=2)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, momentum=0.9),
        functools.partial(torch.optim.SGD, momentum=0.9, foreach=True),
        torch.optim.RMSprop,
        torch.optim.AdamW,
    ],
    ids=["sgd", "foreach", "rmsprop", "adamw"],
)
def test_a_training_step_with_a_stock_optimizer(as_eager, make):
    def scenario(wrap):
        module = nn.Linear(3, 2)
        optimizer = make(module.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            loss = module(x).square().mean()
            for p, grad in zip(module.parameters(), torch.autograd.grad(loss, list(module.parameters()))):
                p.grad = grad
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
            return loss

        run = wrap(step)
        losses = thrice(run, 4, 3)
        optimizer.param_groups[0]["lr"] = 0.01
        return (
            losses,
            thrice(run, 4, 3),
            module.state_dict(),
            module.bias.grad,
            optimizer.state_dict()["state"],
        )

    as_eager(scenario, traces=3)


@pytest.mark.parametrize("is_bound", [False, True])
def test_an_autograd_function_on_captured_tensors(as_eager, is_bound):
    def scenario(wrap):
        module, seen = nn.Linear(3, 3), torch.zeros(3)

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                ctx.save_for_backward(x, w)
                return x * w

            @staticmethod
            def backward(ctx, grad):
                x, w = ctx.saved_tensors
                seen.add_(grad)
                return grad * w, grad * x * module.weight[0]

        scale = Scale.apply if is_bound else lambda x, w: Scale.apply(x, w)
        run = wrap(lambda x: torch.autograd.grad(scale(x, module.bias).sin().sum(), module.bias))
        results = thrice(run, 3)
        module.bias, module.weight = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3, 3))
        return results, thrice(run, 3), seen

    if is_bound and torch.__version__ >= "2.14":
        with pytest.raises(RuntimeError, match="bound before the call"):
            scenario(make_traced)
    else:
        as_eager(scenario, traces=1)


def test_gradients_of_tied_weights_and_through_hooks(as_eager):
    def scenario(wrap):
        module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
        run = wrap(lambda x, w: torch.autograd.grad(checkpoint(module, x, use_reentrant=False).sum(), w))
        results = [run(torch.randn(3), module[0].weight)]
        module[2].weight = module[0].weight
        results.append(run(torch.randn(3), module[0].weight))
        module[0].weight.register_hook(lambda grad: grad * 2)
        results.append(run(torch.randn(3), module[0].weight))
        module[1].register_full_backward_hook(lambda module, grads, _: (-grads[0],))
        return results, run(torch.randn(3), module[0].weight)

    as_eager(scenario, traces=4)


def test_requires_grad_is_set_on_the_argument(as_eager):
    def scenario(wrap):
        x = torch.randn(3)
        return wrap(lambda x: torch.autograd.grad(x.requires_grad_().sin().sum(), x))(x), x.requires_grad

    as_eager(scenario)


def test_grad_modes_and_autocast_choose_the_trace(as_eager, device):
    def scenario(wrap):
        module, results = nn.Linear(4, 4, bias=False), []
        nn.init.eye_(module.weight)
        run = wrap(lambda x: (module(x), x + torch.is_grad_enabled()))
        for _ in range(2):
            for mode in (torch.enable_grad(), torch.no_grad(), torch.autocast(device, torch.bfloat16)):
                with mode:
                    results.append(run(torch.randn(2, 4)))
            with torch.inference_mode():
                results.append(run(torch.randn(2, 4)))
        return results

    as_eager(scenario, traces=4)


# Ops that do more than their schemas say


@torch.library.custom_op("fusionfe_tests::count_quietly", mutates_args=())
def count_quietly(x: torch.Tensor) -> torch.Tensor:
    x.add_(1)
    return x * 2


count_quietly.register_fake(lambda x: torch.empty_like(x))


@pytest.mark.parametrize(
    "write",
    [
        lambda x, mean, var: torch.batch_norm_update_stats(x, mean, var, 0.1),
        lambda x, mean, var: count_quietly(mean),
    ],
    ids=["batch_norm_update_stats", "custom"],
)
def test_an_undeclared_write_happens_and_in_order(as_eager, write):
    def observe(x, mean, var):
        before = mean + 1
        write(x, mean, var)
        return before, mean + 1

    def scenario(wrap):
        mean, var = torch.zeros(3), torch.ones(3)
        return thrice(wrap(lambda x: observe(x + 1, mean, var)), 4, 3), mean, var

    as_eager(scenario, traces=1)


def test_a_check_of_values_is_kept():
    with pytest.raises(torch.linalg.LinAlgError):
        make_traced(torch.linalg.cholesky)(-torch.eye(2))


# Values that torch reads


def test_a_stock_module_may_ask_about_a_tensors_contents(as_eager):
    def scenario(wrap):
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
        run, loss = (
            wrap(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)),
            wrap(nn.GaussianNLLLoss()),
        )
        causal, x = nn.Transformer.generate_square_subsequent_mask(3), torch.randn(3, 1, 4)
        results = [run(x, mask) for mask in (causal, causal.t().contiguous(), causal.clone())]
        results.append(loss(x, x + 1, x.abs()))
        with pytest.raises(ValueError, match="negative"):
            loss(x, x + 1, -x.abs())
        return results

    as_eager(scenario, traces=3)


def test_a_captured_tensor_as_the_bound_of_a_slice(as_eager):
    def scenario(wrap):
        count = torch.tensor(1)
        run = wrap(lambda x: x[:count] * 2)
        return thrice(run, 4), count.add_(1), thrice(run, 4)

    as_eager(scenario, traces=2)


def test_numpy_arrays_as_tensors(as_eager, device):
    def scenario(wrap):
        table = np.ones(5000, np.float32).repeat(4)
        run = wrap(lambda x: x + torch.from_numpy(table)[:3].to(device))
        results = thrice(run, 3)
        table += 1
        return results, thrice(run, 3)

    as_eager(scenario, traces=1)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FX cannot record a generator")
def test_a_function_that_seeds_a_generator(as_eager, device):
    def scenario(wrap):
        generator = torch.Generator(device).manual_seed(1)
        return thrice(wrap(lambda x: x + torch.rand(3, generator=generator.manual_seed(1))), 3)

    as_eager(scenario)


# Nesting and threads


def test_cond_and_compiled_functions_inside(as_eager):
    def scenario(wrap):
        w = torch.randn(3)
        scale = torch.compile(lambda x: x * w, backend="eager")

        def fn(x):
            return scale(torch.cond(x.sum() > 0, lambda x: x + w, lambda x: x - w, (x,)))

        run = wrap(fn)
        results = [run(torch.ones(3)), run(-torch.ones(3))]
        w = torch.randn(3)
        return results, run(torch.ones(3)), fn(torch.ones(3))

    as_eager(scenario, traces=1)


def test_traces_nest(as_eager):
    def scenario(wrap):
        module = nn.BatchNorm1d(3)
        inner = wrap(module)
        outer = wrap(lambda x: inner(x).relu())
        results = thrice(outer, 4, 3) + thrice(inner, 4, 3)
        module.eval()
        return results, thrice(outer, 4, 3), module.state_dict()

    as_eager(scenario, traces=3)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.jacrev, torch.func.jacfwd])
def test_torch_func_inside_and_outside(as_eager, transform):
    def scenario(wrap):
        w = torch.randn(2, 3)

        def fn(x):
            return (x * w).sin().sum()

        captured = wrap(lambda: transform(fn)(w))
        return thrice(wrap(transform(fn)), 2, 3), thrice(transform(wrap(fn)), 2, 3), captured(), captured()

    as_eager(scenario)


def test_calls_under_other_tracers_and_modes():
    run, x = make_traced(lambda x: (x @ x).sin()), torch.randn(3, 3)
    with FakeTensorMode() as mode:
        assert run(mode.from_tensor(x)).shape == (3, 3)
    with reports() as traces, FlopCounterMode(display=False):
        assert_close([run(x), run(x)], [(x @ x).sin()] * 2)
    assert len(traces) == 1
    for other in (make_fx(run)(x + 1), torch.compile(run, backend="eager", fullgraph=True), run):
        assert_close(other(x), (x @ x).sin())
    graph = make_fx(torch.cos)(x)
    assert_close(make_traced(lambda x: execute(graph, x) + 1)(x), x.cos() + 1)


def test_threads_take_turns():
    first_began, second_began = threading.Event(), threading.Event()

    def first(x):
        first_began.set()
        assert not second_began.wait(0.3)
        return x + 1

    def second(x):
        second_began.set()
        return x + 2

    with ThreadPoolExecutor(2) as pool:
        a = pool.submit(make_traced(first), torch.zeros(1))
        first_began.wait()
        b = pool.submit(make_traced(second), torch.zeros(1))
    assert (a.result().item(), b.result().item()) == (1, 2)
    assert torch.compile(nn.ReLU(), backend="eager")(torch.ones(1)) == 1


def test_another_thread_can_use_a_module_while_it_is_traced():
    module, x, seen = nn.Linear(2, 2), torch.ones(2), queue.SimpleQueue()

    def fn(x):
        y = module(x)
        thread = threading.Thread(target=lambda: seen.put(module(torch.ones(2))))
        thread.start()
        thread.join()
        return y

    assert_close(make_traced(fn)(x), seen.get_nowait())


# Refusals


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def assign_data(module, x):
    module.weight.data = module.weight.data - 1


def through_history(module, x):
    return torch.autograd.grad((module.doubled + module.weight).sum(), module.weight)


def checkpointed_dropout(module, x):
    y = checkpoint(lambda x: F.dropout(module(x)), x, use_reentrant=False)
    return torch.autograd.grad(y.sum(), module.weight)


REFUSALS = {
    r"\.data": assign_data,
    "set_": lambda module, x: x.set_(x + 1),
    "backward": lambda module, x: module(x).sum().backward(),
    "contents.*test_tracing.py": lambda module, x: x if module(x).sum() > 0 else -x,
    "numpy": lambda module, x: x.numpy(),
    "data_ptr": lambda module, x: x.data_ptr(),
    "lazy module": lambda module, x: module.lazy[0](x),
    "Doubling": lambda module, x: module.special + 1,
    "history": through_history,
    "checkpointed": checkpointed_dropout,
    "hook": lambda module, x: module.weight.register_hook(print),
    "digamma": lambda module, x: x.digamma(),
    "size of tensor|broadcast": lambda module, x: x + x[:3],
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(cause):
    module, x, log = nn.BatchNorm1d(3), torch.randn(4, 3), []
    module.lazy, module.special, module.doubled = [nn.LazyLinear(2)], Doubling([1.0]), module.weight * 2
    refused, ones = REFUSALS[cause], functools.cache(lambda: torch.ones(3))

    def fn(x):
        module.latest = module(x.add_(1))
        module.running_var = module.running_var * 2
        module.eps, module.weight.grad = 1.0, x[0]
        log.append(x * ones())
        return refused(module, x)

    before = copy.deepcopy((x, module.state_dict()))
    with pytest.raises(RuntimeError, match=cause):
        make_traced(fn)(x, executor="strictly_nvfuser")
    assert_close((x, module.state_dict()), before, rtol=0, atol=0)
    assert not hasattr(module, "latest") and (module.eps, module.weight.grad, log) == (1e-5, None, [])
    assert type(ones()) is torch.Tensor
