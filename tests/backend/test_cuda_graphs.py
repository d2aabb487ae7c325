"""The modes that ask for CUDA graphs. Without a GPU, capture and replay are simulated."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusionfe
from fusionfe.backend.cudagraphs import costs, partition, recording, section, streams
from fusionfe.fx.host import Host, Kind, Step, Variable
from tests.backend import simulated_graphs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_the_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)], indirect=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    monkeypatch.delenv("FUSIONFE_BACKEND", raising=False)
    if request.param == "cpu":
        simulated_graphs.install(monkeypatch)
    return request.param


@pytest.fixture
def graphed(compiled, monkeypatch):
    """Compiles with CUDA graphs, even where they would not pay."""
    monkeypatch.setattr(section, "why_no_gain", lambda *_: None)
    return lambda function, **options: compiled(function, mode="reduce-overhead", **options)


@pytest.fixture
def copied_in(monkeypatch):
    """The shapes of the inputs that graphs copy."""
    shapes, buffer_like = [], recording.buffer_like
    monkeypatch.setattr(recording, "buffer_like", lambda x: shapes.append(x.shape) or buffer_like(x))
    return shapes


def tally(graphs):
    """The captures and replays of each graph."""
    return [(x.cuda_graphs.captures, x.cuda_graphs.replays) for x in graphs if x.cuda_graphs]


def reasons(graphs):
    return [(x.op, x.reason) for graph in graphs for x in graph.cuda_graphs.not_captured]


def mlp(device, *between):
    return nn.Sequential(nn.Linear(8, 16), *between, nn.Tanh(), nn.Linear(16, 4), nn.Sigmoid()).to(device)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "captures"),
    [
        ({"mode": "reduce-overhead"}, True),
        ({"mode": "max-autotune"}, True),
        ({"options": {"triton.cudagraphs": True}}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, False),
        ({}, False),
    ],
)
def test_settings_that_ask_for_graphs(compiled, device, graphs, monkeypatch, settings, captures):
    monkeypatch.setenv("FUSIONFE_BACKEND", "emulator" if device == "cpu" else "cuda")  # They count launches.
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8))).to(device).requires_grad_(False)
    step = compiled(model, **settings)
    for _ in range(3):
        close(step(x := torch.randn(2, 8, device=device)), model(x))
    assert tally(graphs) == [(1, 2)] if captures else graphs[0].cuda_graphs is None
    assert ("CUDA graphs: 1 capture, 2 replays" in str(graphs)) == captures


def test_a_graph_from_the_disk_cache_is_captured_too(graphed, device, graphs):
    model = mlp(device)
    for _ in range(2):
        torch.compiler.reset()
        step = graphed(model)
        for _ in range(4):
            step(torch.randn(3, 8, device=device)).sum().backward()
    assert tally(graphs) == [(1, 3), (1, 2)] * 2


def test_results_are_ordinary_tensors_that_no_later_call_changes(graphed, device, graphs):
    def function(x, n):
        y = (x * n).cumsum(1)
        return y, y[1:].t(), y.view(torch.int32), x[0], x.sum(0).expand(2, 8), y[:0], x > 0, n + 1

    step = graphed(function, dynamic=True)
    inputs = [torch.randn(5, 8, device=device) for _ in range(5)]
    got = [step(x, 4) for x in inputs]
    for x, results in zip(inputs, got):
        close(results[:2] + results[3:], (want := function(x, 4))[:2] + want[3:])
        assert torch.equal(results[2], results[0].view(torch.int32))
        assert results[3].data_ptr() == x.data_ptr()
        assert results[1].data_ptr() == results[0][1:].data_ptr()
    assert got[-1][0].resize_(100).numel() == 100
    assert tally(graphs) == [(1, 4)]


def test_inputs_of_any_layout_are_copied_in(graphed, device, graphs):
    def function(a, b, c, d):
        return (a @ b).sin() + c + d

    def inputs():
        wide = torch.randn(4, 9, device=device)
        return wide[:, 1:5], wide[:, 5:].t(), wide[0, :4].expand(4, 4), torch.arange(5, device=device)[1:]

    step = graphed(function)
    for _ in range(4):
        close(step(*(args := inputs())), function(*args))
    assert tally(graphs) == [(1, 3)]


def test_static_tensors_are_not_copied_and_a_move_is_noticed(graphed, device, graphs, copied_in):
    model, bias = mlp(device, nn.BatchNorm1d(16)).eval(), torch.randn(4, device=device)
    torch._dynamo.mark_static_address(bias, guard=False)
    function = torch.no_grad()(lambda x: model(x) + bias)
    step = graphed(function)

    def check():
        for _ in range(3):
            close(step(x := torch.randn(3, 8, device=device)), function(x))

    check()
    model[0].weight.data.mul_(2)
    check()
    assert tally(graphs) == [(1, 5)]
    old = weakref.ref(model[0].weight.untyped_storage())
    model[0].weight = nn.Parameter(torch.randn(16, 8, device=device))
    check()
    model[3].weight.data = torch.randn(4, 16, device=device)
    check()
    assert tally(graphs) == [(3, 9)] and set(copied_in) == {(3, 8)}
    gc.collect()
    assert old() is None


def test_layers_that_share_a_graph_each_get_a_capture(graphed, device, graphs, copied_in):
    layers = [mlp(device).requires_grad_(False) for _ in range(3)]
    steps = [graphed(layer) for layer in layers]
    for _ in range(3):
        for layer, step in zip(layers, steps):
            close(step(x := torch.randn(3, 8, device=device)), layer(x))
    assert tally(graphs) == [(3, 6)] and set(copied_in) == {(3, 8)}


def test_updates_reach_the_callers_tensors(graphed, device, graphs, copied_in):
    def function(total, cache, x, row):
        total.add_(x.sum())
        cache.index_copy_(0, row, x[None])
        x.mul_(2)
        return cache.sum(0) + total

    step = graphed(function)
    ours, theirs = ([torch.zeros((), device=device), torch.zeros(6, 4, device=device)] for _ in range(2))
    for number in range(6):
        base, row = torch.randn(8, device=device), torch.tensor([number], device=device)
        eager_base, versions = base.clone(), [x._version for x in (*ours, base)]
        close(step(*ours, base[::2], row), function(*theirs, eager_base[::2], row))
        close([*ours, base], [*theirs, eager_base])
        assert all(x._version > version for x, version in zip((*ours, base), versions))
        assert row._version == 0
    assert tally(graphs) == [(1, 5)] and set(copied_in) == {(4,), (1,)}
    for _ in range(4):  # A state that has been used in place is replaced on each call.
        ours = [x.clone() for x in ours]
        close([step(*ours, base[::2], row), ours], [function(*theirs, eager_base[::2], row), theirs])
    assert tally(graphs) == [(2, 9)]


def test_as_strided_sees_the_storage_around_a_slice(graphed, device, graphs):
    def function(x):
        return (x.as_strided((2, 2), (1, 2), 1) * 2).cumsum(0)

    step = graphed(function)
    for _ in range(3):
        close(step(x := torch.randn(8, device=device)), function(x))
    assert tally(graphs) == [(1, 2)]
    for _ in range(3):
        close(step(x := torch.randn(12, device=device)[4:]), function(x))
    assert tally(graphs) == [(1, 2)] and "addresses the storage" in reasons(graphs)[0][1]


def test_a_custom_op_that_writes_is_captured(graphed, device, graphs):
    @torch.library.custom_op(f"cuda_graphs::accumulate_{device}", mutates_args=("total",))
    def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
        total.add_(x)

    def function(total, x):
        accumulate(total, x.cumsum(0))
        return total * 2

    step = graphed(function)
    for _ in range(4):
        total, x = (torch.randn(8, device=device) for _ in range(2))
        close([step(total_ := total.clone(), x), total_], [function(total, x), total])
    assert tally(graphs) == [(1, 3)]


def test_updates_of_overlapping_arguments(graphed, device):
    def function(x, y):
        x.add_(1)
        return (x * y).cumsum(0)

    step = graphed(function)
    for overlap in (False, False, False, True, True, True, True, False):
        base = torch.randn(16, device=device)
        eager_base, start = base.clone(), 4 if overlap else 8
        got = step(base[:8], base[start : start + 8])
        close([got, base], [function(eager_base[:8], eager_base[start : start + 8]), eager_base])


def test_python_numbers_are_never_stale(graphed, device, graphs):
    def function(x, scale, count):
        return (x * scale).cumsum(0) + count

    step, x = graphed(function), torch.randn(8, device=device)
    for scale, count in [(0.5, 2), *[(1.5, 3)] * 3, *[(2.5, 3)] * 3, *[(2.5, 4)] * 3, (1.5, 3), (-1.5, 7)]:
        close(step(x, scale, count), function(x, scale, count))
    assert tally(graphs)[-1][1] >= 6


def test_a_number_that_keeps_changing_is_reported(graphed, device, graphs, monkeypatch):
    monkeypatch.setattr(section, "MOST_SHAPES", 2)
    monkeypatch.setattr(section, "_MOST_WAITING", 3)
    step, x = graphed(lambda x, count: x.cumsum(0) + count, dynamic=True), torch.randn(8, device=device)
    for count in [*range(2, 10), *[10] * 4]:
        close(step(x, count), x.cumsum(0) + count)
    assert tally(graphs) == [(1, 2)] and "keep changing" in reasons(graphs)[0][1]


def test_replays_draw_what_the_default_mode_draws(compiled, graphed, device, graphs):
    def function(x):
        return F.dropout(x, 0.5).cumsum(0) + torch.randn_like(x) + torch.poisson(x * 5) + torch.rand_like(x)

    def draws(step, seed):
        torch.manual_seed(seed)
        return torch.stack([*(step(x) for _ in range(4)), torch.rand(64, device=device)])

    x, step = torch.ones(64, device=device), graphed(function)
    first, again, other = draws(step, 1), draws(step, 1), draws(step, 2)
    assert tally(graphs) == [(1, 11)]
    assert torch.equal(first, again) and len(torch.cat([first, other]).unique(dim=0)) == 10
    assert torch.equal(first, draws(compiled(function), 1))


def test_inference_mode_and_no_grad_may_alternate(graphed, device):
    model = mlp(device)
    step = graphed(model)
    for mode in [torch.inference_mode] * 3 + [torch.no_grad] * 3 + [torch.inference_mode]:
        with mode():
            close(y := step(x := torch.randn(3, 8, device=device)), model(x))
            assert y.is_inference() == (mode is torch.inference_mode)


# Training


def test_saved_activations_are_not_copied(graphed, device, graphs, copied_in):
    model = mlp(device)
    eager, step, losses = copy.deepcopy(model), graphed(lambda x: model(x).sum()), []
    for _ in range(6):
        x = torch.randn(3, 8, device=device)
        losses.append((step(x), eager(x).sum()))
        for loss in losses[-1]:
            loss.backward()  # The gradients accumulate.
        close(gradients(model), gradients(eager))
    close(*zip(*losses))
    assert tally(graphs) == [(1, 5), (1, 4)] and set(copied_in) == {(3, 8), ()}


@pytest.mark.parametrize("count", [2, section.MOST_LOANS + 3])
def test_several_forwards_before_their_backwards(graphed, device, graphs, count):
    model = mlp(device)
    eager, step = copy.deepcopy(model), graphed(model)
    for round in range(5):
        inputs = torch.randn(count, 3, 8, device=device).unbind()
        for run, module in ((step, model), (eager, eager)):
            module.zero_grad()
            results = [run(x.clone()) for x in inputs]
            for number, y in sorted(enumerate(results), reverse=bool(round % 2)):
                (y * (number + 1)).sum().backward()
        close(gradients(model), gradients(eager))
    (captures, replays), (_, backward_replays) = tally(graphs)
    assert captures == min(count, section.MOST_LOANS + 1) and replays == 5 * count - 1
    assert backward_replays >= 3 * count


def test_a_retained_graph_survives_later_calls_and_the_compiled_function(graphed, device):
    model = mlp(device)
    step, x = graphed(lambda x: model(x).sum()), torch.randn(3, 8, device=device)
    parameters = list(model.parameters())
    for _ in range(3):
        step(x).backward()
    loss, want = step(x), torch.autograd.grad(model(x).sum(), parameters)
    got = []
    for _ in range(3):
        got.append(torch.autograd.grad(loss, parameters, retain_graph=True))
        step(torch.randn_like(x)).backward()
    del step
    torch.compiler.reset()
    gc.collect()
    close([*got, torch.autograd.grad(loss, parameters)], [want] * 4)


@pytest.mark.parametrize("hold", [lambda x: x, torch.detach, lambda x: x.untyped_storage()])
def test_a_saved_activation_that_the_user_holds_stays(graphed, device, hold):
    step = graphed(mlp(device))
    for _ in range(3):
        y = step(torch.randn(3, 8, device=device))
        held = [hold(x) for x in y.grad_fn.saved_tensors]
        y.sum().backward()
    want = [x.tolist() for x in held]
    step(torch.randn(3, 8, device=device)).sum().backward()
    assert [x.tolist() for x in held] == want


@pytest.mark.parametrize("way", ["checkpoint", "offload", "create_graph"])
def test_dropout_is_the_same_when_it_is_repeated(compiled, graphed, device, graphs, way):
    model = mlp(device, nn.Dropout(0.5))

    def run(step):
        torch.manual_seed(0)
        found = []
        for _ in range(4):
            x = torch.randn(3, 8, device=device, requires_grad=True)
            if way == "offload":
                with torch.autograd.graph.save_on_cpu():
                    y = step(x)
            else:
                y = checkpoint(step, x, use_reentrant=False) if way == "checkpoint" else step(x)
            found += [y, *torch.autograd.grad(y.sum(), x, create_graph=way == "create_graph")]
        return found

    got = run(graphed(model))
    assert tally(graphs)[0][1] >= 3
    close(got, run(compiled(model)))


def test_twenty_steps_with_dropout_and_batch_norm(compiled, graphed, device, graphs):
    def losses(compile_):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(8 * 36, 5)).to(device)
        optimiser, found = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
        step = compile_(lambda x, y: F.cross_entropy(model(x), y))
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            for _ in range(20):
                optimiser.zero_grad()
                found.append(
                    step(torch.randn(4, 3, 8, 8, device=device), torch.randint(5, (4,), device=device))
                )
                found[-1].backward()
                optimiser.step()
        return found, model.state_dict()

    got = losses(graphed)
    assert tally(graphs) == [(1, 19), (1, 18)]
    torch.testing.assert_close(got, losses(compiled), rtol=0, atol=0)


@pytest.mark.parametrize("rate", [0.01, torch.tensor(0.01)])
def test_a_compiled_optimiser_follows_its_schedule(device, graphed, rate):
    def train(compile_):
        torch.manual_seed(0)
        model = mlp(device)
        optimiser = torch.optim.AdamW(model.parameters(), lr=copy.deepcopy(rate))
        schedule, step = (
            torch.optim.lr_scheduler.StepLR(optimiser, 3, 0.5),
            compile_(lambda: optimiser.step()),
        )
        for _ in range(8):
            optimiser.zero_grad()
            model(torch.randn(3, 8, device=device)).sum().backward()
            step()
            schedule.step()
        return model.state_dict()

    close(
        train(lambda step: torch.compile(step, backend="fusionfe", mode="reduce-overhead")),
        train(lambda x: x),
    )


def test_training_across_a_graph_break(device, graphs, graphed):
    first, second = mlp(device), nn.Linear(4, 4).to(device)
    parameters = [*first.parameters(), *second.parameters()]

    def function(x):
        y = first(x)
        torch._dynamo.graph_break()
        return second(y).tanh().sum()

    step = torch.compile(function, backend="fusionfe", mode="reduce-overhead")
    for _ in range(5):
        x = torch.randn(3, 8, device=device)
        close(torch.autograd.grad(step(x), parameters), torch.autograd.grad(function(x), parameters))
    assert sorted(tally(graphs)) == [(1, 3), (1, 3), (1, 4), (1, 4)]


def test_pools_go_with_the_function(device, graphed, monkeypatch):
    pools, pool_type = weakref.WeakSet(), streams.Pool
    monkeypatch.setattr(streams, "_streams", {})
    monkeypatch.setattr(streams, "Pool", lambda: pools.add(pool := pool_type()) or pool)
    model = mlp(device)
    step = graphed(lambda x: model(x).square().mean())
    for _ in range(4):
        step(torch.randn(3, 8, device=device)).backward()
    assert len(pools) == 2
    del step
    torch.compiler.reset()
    gc.collect()
    assert not pools


# What is not captured


def test_a_read_on_the_host_runs_between_captured_parts(graphed, device, graphs):
    def function(x):
        y = x.cumsum(0).sin()
        return (x.cumsum(1) * y.argmax().item() + y[y > 0].sum()).cumsum(0)

    step = graphed(function)
    for _ in range(4):
        close(step(x := torch.randn(4, 4, device=device)), function(x))
    assert ("aten._local_scalar_dense", "it reads a value on the host") in reasons(graphs)
    assert "not captured: aten._local_scalar_dense: it reads a value on the host (File" in str(graphs)
    assert tally(graphs)[0][1] >= 3


@pytest.mark.parametrize("is_tagged", [True, False])
def test_a_custom_op_that_cannot_be_captured(graphed, device, graphs, is_tagged):
    tags = [torch.Tag.cudagraph_unsafe] if is_tagged else []

    @torch.library.custom_op(f"cuda_graphs::on_host_{device}_{is_tagged}", mutates_args=(), tags=tags)
    def on_host(x: torch.Tensor) -> torch.Tensor:
        if x.is_cpu and simulated_graphs.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        return torch.from_numpy(x.cpu().numpy() * 2).to(x.device)

    on_host.register_fake(torch.empty_like)

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def function(x):
        return attend(on_host(attend(x.sin()))).cos()

    step = graphed(function)
    for _ in range(6):
        close(step(x := torch.randn(1, 1, 8, 8, device=device)), function(x))
    ((op, reason),) = reasons(graphs)
    assert "on_host" in op and ("cudagraph_unsafe" if is_tagged else "its capture failed") in reason
    assert tally(graphs)[0][0] == 2


def test_work_on_the_cpu_goes_ahead_of_a_run_unless_it_needs_its_results():
    aten, cpu, gpu = torch.ops.aten, torch.device("cpu"), torch.device("cuda", 0)

    def step(result, op, operand, *devices):
        results = {None: Variable(result)}
        return Step(Kind.CALL, op, (Variable(operand),), {}, results, (), frozenset(devices), str(op))

    steps = (
        step("a", aten.sin.default, "x", gpu),
        step("b", aten.exp.default, "n", cpu),
        step("c", aten.cos.default, "a", gpu),
        step("d", aten._to_copy.default, "c", gpu, cpu),
        step("e", aten.tan.default, "a", gpu),
        step("f", aten.tan.default, "z", torch.device("cuda", 1)),
    )
    parts = partition.cut(Host((), {}, steps, ()), {})
    names = [
        "".join(x.results[None] for x in part.steps) if isinstance(part, partition.Run) else part[1]
        for part in parts
    ]
    assert names == ["it works on the CPU", "ac", "it works on the CPU", "e", "f"]


def test_a_graph_that_would_gain_nothing_is_not_captured(compiled, device, graphs):
    step = compiled(lambda x: x.sin() + 1, mode="reduce-overhead")
    for _ in range(3):
        close(step(x := torch.randn(8, device=device)), x.sin() + 1)
    assert tally(graphs) == [(0, 0)] and "would gain nothing" in reasons(graphs)[0][1]


def test_copies_are_weighed_against_launches():
    work, large = costs.Work(10, 10, [1024]), {0: 1 << 30, 1: 1024}
    assert "cost more than its launches" in costs.why_no_gain(
        work, large, recording.Roles([1], (), (), ()), 3e12
    )
    assert costs.why_no_gain(work, large, recording.Roles([0], (), (), ()), 3e12) is None


def test_shapes_beyond_the_bound_run_uncaptured(graphed, device, graphs, monkeypatch):
    monkeypatch.setattr(section, "MOST_SHAPES", 3)
    monkeypatch.setattr(section, "_MOST_WAITING", 4)
    model = mlp(device).requires_grad_(False)
    step, results = graphed(model, dynamic=True), []
    for rows in [*range(2, 14), 2, 3, 4]:
        results += [(step(x), model(x)) for x in (torch.randn(rows, 8, device=device) for _ in range(3))]
    close(*zip(*results))
    assert tally(graphs) == [(3, 15)] and "3 other shapes" in reasons(graphs)[0][1]


def test_threads_do_not_see_each_others_results(graphed, device, graphs):
    model = mlp(device).requires_grad_(False)
    step, results = graphed(model), []
    for _ in range(2):
        step(torch.randn(3, 8, device=device))
    inputs = [[torch.randn(3, 8, device=device) for _ in range(20)] for _ in range(3)]
    threads = [
        threading.Thread(target=lambda xs=xs: results.extend([(x, step(x)) for x in xs])) for xs in inputs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    close([y for _, y in results], [model(x) for x, _ in results])
    assert tally(graphs) == [(1, 61)]


def test_generate_with_a_static_cache_gives_eagers_tokens(graphed, device, graphs):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=97, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device).eval()
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    prompts = [torch.randint(3, 97, (2, 5), device=device) for _ in range(2)]
    want = [model.generate(prompt, **settings) for prompt in prompts]
    compile_config = transformers.CompileConfig(backend="fusionfe", mode="reduce-overhead", fullgraph=True)
    compile_config._compile_all_devices = True
    settings |= {"cache_implementation": "static", "compile_config": compile_config}
    assert torch.equal(
        torch.stack([model.generate(prompt, **settings) for prompt in prompts]), torch.stack(want)
    )
    assert sum(replays for _, replays in tally(graphs)) >= 18


# What only a GPU shows


@on_the_gpu
def test_a_replay_is_one_launch_and_counts_its_kernels(graphed, device):
    step, x = graphed(mlp(device).requires_grad_(False)), torch.randn(3, 8, device=device)
    launches = []
    for _ in range(3):
        before = fusionfe.stats().launches
        step(x)
        launches.append(fusionfe.stats().launches - before)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(x)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if "Launch" in event.name]
    assert names == ["cudaGraphLaunch"] and launches == [2, 2, 2]


@on_the_gpu
def test_cpu_work_in_a_gpu_graph(graphed, device, graphs):
    def function(x, offset):
        y = x.cumsum(0).sin().cpu().sort().values.to(x.device)
        return (y + offset.exp().to(x.device)).cumsum(1)

    step = graphed(function)
    for _ in range(4):
        close(step(*(args := (torch.randn(4, 4, device=device), torch.randn(4)))), function(*args))
    assert {reason for _, reason in reasons(graphs)} == {"it works on the CPU"} and tally(graphs) == [(2, 6)]


@on_the_gpu
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_with_dropout(compiled, graphed, device, graphs, kernel):
    def function(q):
        return F.scaled_dot_product_attention(q * 2, q + 1, q.sin(), dropout_p=0.3).float().square().sum()

    def run(step):
        torch.manual_seed(0)
        inputs = [torch.randn(2, 2, 64, 64, device=device).half().requires_grad_() for _ in range(5)]
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, kernel)):
            return [(y := step(q), torch.autograd.grad(y, q)) for q in inputs]

    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    got = run(graphed(function))
    assert [captures for captures, _ in tally(graphs)] == [1, 1]
    torch.testing.assert_close(got, run(compiled(function)), rtol=1e-2, atol=1e-2)


@on_the_gpu
def test_side_streams_and_the_callers_own_capture(graphed, device, graphs):
    model = mlp(device).requires_grad_(False)
    step, x = graphed(model), torch.randn(3, 8, device=device)
    torch.cuda.synchronize()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for _ in range(3):
                close(step(x), model(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step(x)
    x.normal_()
    graph.replay()
    close(y, model(x))
    assert tally(graphs) == [(2, 4)]


@on_the_gpu
def test_an_index_out_of_range_is_reported_after_a_replay(graphed, device):
    step, table = graphed(lambda table, i: F.embedding(i, table).cumsum(0)), torch.randn(8, 4, device=device)
    for index in (1, 2, 3, 99):
        step(table, torch.tensor([index, 0], device=device))
    torch.cuda.synchronize()
    with pytest.raises(IndexError):
        step(table, torch.tensor([1, 0], device=device))


@on_the_gpu
def test_shapes_share_their_memory_and_it_goes_with_the_function(graphed, device, graphs, monkeypatch):
    # Dynamo keeps what follows a graph break among a module's globals, and so an earlier test's pools.
    monkeypatch.setattr(streams, "_streams", {})

    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    model = nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256)).to(device)
    step, sizes = graphed(lambda x: model(x).square().mean(), dynamic=True), []
    for rows in range(2048, 2048 - 24 * 8, -8):
        for _ in range(4):
            model.zero_grad()
            step(torch.randn(rows, 256, device=device)).backward()
        sizes.append(reserved())
    assert [captures for captures, _ in tally(graphs)] == [24, 24] and sizes[-1] <= sizes[2] + (8 << 20)
    del step
    torch.compiler.reset()
    assert reserved() <= sizes[-1] - (64 << 20)
