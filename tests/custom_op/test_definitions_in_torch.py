"""A definition is an ordinary part of a torch program. `fd.execute` in eager is the oracle, or else torch."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusionfe
from fusionfe import DataType, FusionDefinition
from fusionfe.compat import direct, legacy
from fusionfe.prims import make_traced, reports

COMPILERS = ["fusionfe", "aot_eager", "eager"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def define(record, kind=FusionDefinition):
    with kind() as fd:
        record(fd, fd.ops)
    return fd


def kernels(graphs, kind=None):
    return sum(len(x.kernels) for graph in graphs if kind in (None, graph.kind) for x in graph.explain())


def normalise(fd, ops):
    x = fd.define_tensor([-1, -1])
    fd.add_output(x * ops.rsqrt(ops.sum(x * x, [1], keepdim=True) / x.size(1)))


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fd = define(normalise)
        self.function = fusionfe.differentiable(self.fd)

    def forward(self, x):
        return self.function(x.sin())[0] * 2


def scaled(x):
    return x.sin() * x.sin().square().mean(1, keepdim=True).rsqrt() * 2


def gradient(function, x):
    return torch.autograd.grad(function(x).cos().sum(), x)


def step(fd, ops):
    """An optimiser's: it updates two inputs from their old values, and returns the size of the step."""
    weight, velocity, grad = (fd.define_tensor([-1, -1]) for _ in range(3))
    new = velocity * 0.9 + grad
    fd.add_output(weight - new * fd.define_scalar(DataType.Double), alias_input=weight)
    fd.add_output(new, alias_input=velocity)
    fd.add_output(ops.sum(new * velocity, [1]))


def write_row(fd, ops):
    cache, row, other = fd.define_tensor([-1, -1]), fd.define_tensor([-1]), fd.define_tensor([-1, -1])
    ops.copy_to(ops.select(cache, fd.define_scalar(DataType.Int), 0), row)
    fd.add_output(ops.sum(other, [1]))


def dropout(fd, ops):
    x = fd.define_tensor([-1, -1])
    fd.add_output(ops.where(ops.rand_like(x) < 0.5, x * x, 0.0))


# torch.compile


def test_a_definition_fuses_with_its_neighbours(device, compiled):
    fd, x = define(normalise), torch.randn(8, 64, device=device)
    with reports() as graphs:
        assert_close(compiled(lambda x: fd.execute([x.sin()])[0] * 2)(x), scaled(x))
    assert kernels(graphs) == 1 and not graphs[0].left_to_aten


@pytest.mark.parametrize("compiler", COMPILERS)
def test_training_under_fullgraph_with_changing_sizes(device, compiler):
    counter = CompileCounterWithBackend(compiler)
    run = torch.compile(Scaled(), backend=counter, fullgraph=True, dynamic=True)
    with reports() as graphs:
        for shape in (5, 33), (9, 20):
            x = torch.randn(shape, device=device, requires_grad=True)
            assert_close(gradient(run, x), gradient(scaled, x), atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1
    assert compiler != "fusionfe" or kernels(graphs, "forward") == kernels(graphs, "backward") == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="on the CPU, Inductor takes half a minute")
def test_inductor_trains_through_it_and_updates_in_place():
    module, fd = Scaled(), define(step)

    def both(x, *state):
        return module(x), fd.execute([*state, 0.1])[0]

    run = torch.compile(both, fullgraph=True, dynamic=True)
    x = torch.randn(5, 7, device="cuda", requires_grad=True)
    ours = [torch.randn(7, 5, device="cuda").T for _ in range(3)]
    theirs = copy.deepcopy(ours)
    got, want = run(x, *ours), both(x, *theirs)
    assert_close((got, ours), (want, theirs))
    assert_close(*(torch.autograd.grad(y[0].cos().sum(), x) for y in (got, want)))


@pytest.mark.parametrize("compiler", COMPILERS)
def test_updates_with_a_rate_that_changes(device, compiler):
    fd, counter = define(step), CompileCounterWithBackend(compiler)

    def update(*args):
        fd.execute(args)  # Its result is unused, and it must run all the same.

    run = torch.compile(update, backend=counter, fullgraph=True)
    ours = [torch.randn(4, 6, device=device, requires_grad=not i) for i in range(3)]
    theirs, version = copy.deepcopy(ours), ours[0]._version
    with reports() as graphs:
        for rate in 0.1, 0.2, 0.3, 0.4, 0.5:
            run(*ours, rate)
            update(*theirs, rate)
    assert_close(ours, theirs)
    assert counter.frame_count <= 3 and ours[0]._version > version
    assert not any(graph.left_to_aten for graph in graphs if device == "cpu")


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_partial_write_is_seen_through_another_input(device, compiler):
    fd = define(write_row)
    run = torch.compile(
        lambda cache, row, at: fd.execute([cache, row, cache[1:], at])[0], backend=compiler, fullgraph=True
    )
    cache = torch.zeros(5, 3, device=device)
    for at in 2, 3, 4:
        totals = run(cache, torch.full((3,), float(at), device=device), at)
    assert totals.tolist() == [0, 6, 9, 12] and cache[:, 0].tolist() == [0, 0, 2, 3, 4]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_running_statistics_are_updated_once_in_training(device, compiler):
    def record(fd, ops):
        x, mean, var = fd.define_tensor([-1, -1]), fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(ops.batch_norm(x, None, None, mean, var, 0.1, 1e-5, True)[0])

    function = fusionfe.differentiable(define(record))
    run = torch.compile(lambda *args: function(*args)[0], backend=compiler, fullgraph=True, dynamic=True)
    x = torch.randn(9, 4, device=device, requires_grad=True)
    ours, theirs = ([torch.zeros(4, device=device), torch.ones(4, device=device)] for _ in range(2))
    got = gradient(lambda x: run(x, *ours), x)
    assert_close((got, ours), (gradient(lambda x: F.batch_norm(x, *theirs, training=True), x), theirs))


@pytest.mark.parametrize("compiler", ["fusionfe", "aot_eager"])
def test_the_backward_reads_the_old_value_of_an_updated_input(compiler):
    def record(fd, ops):
        x, scale = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(x * scale)
        fd.add_output(scale + 1, alias_input=scale)

    function = fusionfe.differentiable(define(record))
    x, scale = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    torch.compile(lambda *args: function(*args), backend=compiler, fullgraph=True)(x, scale)[
        0
    ].sum().backward()
    assert x.grad.tolist() == [2] * 3 and scale.tolist() == [3] * 3


def test_equal_definitions_share_a_graph_and_others_do_not():
    def times(factor):
        return define(lambda fd, ops: fd.add_output(fd.define_tensor([-1]) * factor))

    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(lambda fd, x: fd.execute([x])[0], backend=counter, fullgraph=True)
    assert [run(times(factor), torch.ones(2))[0].item() for factor in (-1, -1, -2, -1)] == [-1, -1, -2, -1]
    assert counter.frame_count == 2


@pytest.mark.parametrize("compiler", COMPILERS)
def test_sizes_and_numbers_of_any_kind_are_inputs(compiler):
    def record(fd, ops):
        x, shape = fd.define_tensor([-1]), fd.define_vector(2)
        flag, low, scale = (fd.define_scalar(t) for t in (DataType.Bool, DataType.Double, DataType.Float))
        fd.add_output(ops.where(flag, ops.clamp(ops.reshape(x, shape), low) * scale, 0.0))
        fd.add_output(x)

    fd = define(record)

    def call(x, scale):
        return fd.execute((x, [2, x.size(0) // 2], True, 0, scale), options=fusionfe.Options())

    run = torch.compile(call, backend=compiler, fullgraph=True, dynamic=True)
    for size, scale in (8, 0.5), (12, numpy.float32(3)), (6, 2):
        x = torch.randn(size)
        assert_close(got := run(x, scale), call(x, scale))
        assert got[1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("compiler", ["fusionfe", "aot_eager"])
def test_each_call_draws_anew_and_the_backward_has_its_values(device, compiler):
    function = fusionfe.differentiable(define(dropout))

    def twice(x):
        return function(x)[0], checkpoint(lambda x: function(x)[0].sin(), x, use_reentrant=False)

    x = torch.full((20, 20), 0.5, device=device, requires_grad=True)
    a, b = torch.compile(twice, backend=compiler, fullgraph=True)(x)
    assert 150 < a.count_nonzero() < 250 and not torch.equal(a != 0, b != 0)
    (grad,) = torch.autograd.grad(a.sum() + b.asin().sum(), x)
    assert_close(grad, (a != 0).float() + (b != 0).float())


def test_a_second_derivative_through_a_compiled_definition(compiled):
    def penalty(function, x):
        (grad,) = torch.autograd.grad(function(x).cos().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    x = torch.randn(4, 9, requires_grad=True)
    assert_close(penalty(compiled(Scaled()), x), penalty(scaled, x), atol=1e-3, rtol=1e-3)


def test_execute_gives_no_history_under_tracing_either(compiled):
    fd, x = define(normalise), torch.randn(3, 4, requires_grad=True)
    assert not compiled(lambda x: fd.execute([x])[0])(x).requires_grad


def test_its_own_options_are_kept(compiled):
    fd, x = define(normalise), torch.randn(3, 4)
    with reports() as graphs:
        got = compiled(lambda x: fd.execute([x], options=fusionfe.Options(shared_gpu=True)))(x)
    assert_close(got, fd.execute([x]))
    assert [x.op for x in graphs[0].left_to_aten] == ["fusionfe.execute"]


@pytest.mark.parametrize("kind", [direct.FusionDefinition, legacy.FusionDefinition])
def test_nvfusers_classes_compile_and_pickle(kind, compiled):
    fd, x = define(normalise, kind), torch.randn(3, 4)
    want = fd.execute([x])
    assert_close(compiled(lambda x: fd.execute([x], device=x.device))(x), want)
    twin = pickle.loads(pickle.dumps(fd))
    assert type(twin) is kind and repr(twin) == repr(fd)
    assert_close(twin.execute([x]), want)


def test_a_definition_that_is_recorded_on_each_call_is_recorded_outside_the_graph():
    def function(x):
        y = x.sin()
        return define(normalise).execute([y])[0] * 2

    counter, x = CompileCounterWithBackend("eager"), torch.randn(3, 4)
    torch._dynamo.utils.clear_compilation_metrics()
    run = torch.compile(function, backend=counter)
    for _ in range(3):
        assert_close(run(x), scaled(x))
    assert counter.frame_count <= 3
    assert not any("records" in x.co_filename for x in torch._dynamo.utils.get_compilation_metrics())


def test_a_bad_input_names_the_declaration(compiled):
    fd = define(normalise)
    with pytest.raises(RuntimeError, match=rf"of rank 2.*\s*.*define_tensor\(\) at .*{Path(__file__).name}"):
        compiled(lambda x: fd.execute([x]))(torch.ones(3))


def test_a_partial_write_is_one_call_on_the_callers_tensor(compiled):
    fd, cache = define(write_row), torch.zeros(5, 3)
    with reports() as graphs:
        compiled(lambda *args: fd.execute([*args, 1]))(cache, torch.ones(3), torch.ones(5, 3))
    (call,) = graphs[0].left_to_aten
    assert call.op == "fusionfe.execute_" and Path(__file__).name in call.line and not graphs[0].fused
    assert cache.sum(1).tolist() == [0, 3, 0, 0, 0]


def test_an_update_fuses_with_its_neighbours(compiled):
    fd = define(step)
    with reports() as graphs:
        compiled(lambda a, b, c: fd.execute([a, b, c.sin(), 0.1]))(*(torch.randn(30, 400) for _ in range(3)))
    assert kernels(graphs) == 1 and not graphs[0].left_to_aten


def test_inside_subgraphs_and_on_rows_that_depend_on_data(compiled):
    module, x = Scaled(), torch.randn(6, 5, requires_grad=True)
    region = torch.compiler.nested_compile_region(lambda x: module(x))
    run = compiled(lambda x: module(region(x)[x[:, 0] > 0]))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got = gradient(run, x)
    assert_close(got, gradient(lambda x: scaled(scaled(x)[x[:, 0] > 0]), x), atol=1e-4, rtol=1e-4)


def test_vmap_is_refused():
    fd = define(normalise)
    with pytest.raises(NotImplementedError, match=r"torch\.func transform"):
        torch.vmap(lambda x: fd.execute([x])[0])(torch.ones(2, 3, 4))


def test_make_traced_fuses_it(device):
    fd, x = define(normalise), torch.randn(8, 64, device=device)
    run = make_traced(lambda x: fd.execute([x.sin()])[0] * 2)
    for _ in range(2):
        assert_close(run(x := x + 1, executor="strictly_nvfuser"), scaled(x))


# Checkpointing, export, and tensors without values


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_eager_checkpointing(device, use_reentrant):
    x = torch.randn(5, 33, device=device, requires_grad=True)
    checkpoint(Scaled(), x, use_reentrant=use_reentrant).cos().sum().backward()
    assert_close(x.grad, gradient(scaled, x)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_sizes_and_has_gradients(device, strict):
    x, free = torch.randn(8, 64, device=device), torch.export.Dim.DYNAMIC
    program = torch.export.export(Scaled(), (x,), dynamic_shapes=[(free, free)], strict=strict)
    assert torch.ops.fusionfe.execute.default in {node.target for node in program.graph.nodes}
    x = torch.randn(3, 10, device=device, requires_grad=True)
    assert_close(program.module()(x), scaled(x))
    assert_close(gradient(program.module(), x), gradient(scaled, x), atol=1e-4, rtol=1e-4)
    assert_close(program.run_decompositions().module()(x), scaled(x))


def test_fake_and_meta_tensors_give_shapes_and_strides(device):
    module = Scaled()
    module.fd.execute([torch.ones(7, 3, device=device).T])  # A launcher for the same layout is ready.

    def check(x):
        (y,) = module.fd.execute(iter([x]))
        assert (y.shape, y.stride(), y.device, type(y)) == ((3, 7), (1, 3), x.device, type(x))
        assert gradient(module, x.requires_grad_())[0].shape == (3, 7)

    check(torch.empty(7, 3, device="meta").T)
    with FakeTensorMode():
        check(torch.empty(7, 3, device=device).T)


@pytest.mark.parametrize("record", [normalise, step, write_row, dropout])
def test_opcheck_accepts_the_ops(record, device):
    fd = define(record)
    x, y, z = (torch.randn(6, 4, device=device).T for _ in range(3))
    inputs = {step: [x, y, z, 0.1], write_row: [x, y[0].clone(), z, 1]}.get(record, [x])
    call = fd.execute if len(inputs) > 1 else lambda inputs: fusionfe.differentiable(fd)(*inputs)
    graph = make_fx(lambda inputs: call(inputs), tracing_mode="fake", pre_dispatch=True)(inputs).graph
    (node,) = [node for node in graph.nodes if str(node.target).startswith("fusionfe.")]

    def example(node):
        like = node.meta["val"]
        if not isinstance(like, torch.Tensor):
            return like
        return (
            torch.empty_strided(like.shape, like.stride(), device=device)
            .normal_()
            .requires_grad_(len(inputs) == 1)
        )

    results = torch.library.opcheck(node.target, torch.fx.node.map_arg(node.args, example))
    assert set(results.values()) == {"SUCCESS"}


# Copies


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_that_has_run_can_be_duplicated(device, duplicate):
    module, x = Scaled(), torch.randn(8, 64, device=device, requires_grad=True)
    module(x), module.fd.execute([x], save_repro_inputs=True)
    module.fd.note = "mine"
    twin = duplicate(module)
    assert_close(gradient(twin, x), gradient(scaled, x), atol=1e-4, rtol=1e-4)
    assert twin.fd is not module.fd and repr(twin.fd) == repr(module.fd) and twin.fd.note == "mine"


def test_a_pickle_has_the_stored_format_and_nothing_compiled(device):
    def record(fd, ops):
        x = fd.define_tensor([3, 4])
        (wide,) = ops.aten(
            torch.ops.aten.cumsum.default, [x, 0], {"dtype": torch.float64}, [(torch.float64, [3, 4], [4, 1])]
        )
        fd.add_output(ops.softmax(wide, 1))

    fd, x = define(record), torch.randn(3, 4, device=device)
    before, want = pickle.dumps(fd), fd.execute([x])
    assert pickle.dumps(fd) == before and b'"fusionfe definitions 1"' in before and b'"softmax"' in before
    assert_close(pickle.loads(before).execute([x]), want)


class Stepping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scaled, self.step = Scaled(), define(step)
        self.register_buffer("weight", torch.zeros(3, 5))
        self.register_buffer("velocity", torch.ones(3, 5))

    def forward(self, x):
        return self.step.execute([self.weight, self.velocity, self.scaled(x), 0.5])[0] + self.weight.sum()


LOADER = """
import pickle, sys, torch, fusionfe
module, x, want = torch.load(sys.argv[1] + "/module.pt", weights_only=False)
exported = torch.export.load(sys.argv[1] + "/exported.pt2").module()
for run in exported, module:
    torch.testing.assert_close([run(x), run(x)], want)
"""


def test_an_exported_program_and_a_pickled_module_run_in_a_new_process(tmp_path):
    module, x = Stepping(), torch.randn(3, 5)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "exported.pt2")
    twin = copy.deepcopy(module)
    torch.save((module, x, [twin(x), twin(x)]), tmp_path / "module.pt")
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    subprocess.run(
        [sys.executable, "-c", LOADER, tmp_path], env=os.environ | {"PYTHONPATH": paths}, check=True
    )
