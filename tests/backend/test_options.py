"""Each front end hands the user's options to every definition that it runs."""

import pytest
import torch

import fusionfe
from fusionfe import FusionDefinition, Options
from fusionfe.executor.dispatch import Executor
from fusionfe.prims import execute, make_traced, reports
from tests.backend.scenarios import leaf, without_emulator


@pytest.fixture
def shared(monkeypatch):
    """shared() gives the values of `shared_gpu` among the executors that ran since its last call."""
    seen, run = [], Executor.run
    monkeypatch.setattr(
        Executor, "run", lambda self, *a, **k: seen.append(self.options) or run(self, *a, **k)
    )

    def values():
        found = {options.shared_gpu for options in seen}
        seen.clear()
        return found

    return values


def wave(x):
    return x.sin().square().sum()


def derivatives(fn, x):
    (first,) = torch.autograd.grad(fn(x), x, create_graph=True)
    return *torch.autograd.grad(fn(x), x), *torch.autograd.grad(first.sum(), x)


@without_emulator
def test_torch_compile(device, compiled, shared):
    x = leaf(5, device=device)
    for value in (True, False):
        run = compiled(wave, options={"shared_gpu": value, "triton.cudagraphs": False, "max_autotune": True})
        with reports() as graphs:
            torch.testing.assert_close(derivatives(run, x), derivatives(wave, x))
        assert shared() == {value}
        assert all(graph.explain() for graph in graphs)


def test_prims_executor(shared):
    x, traced, module = torch.randn(5), make_traced(wave), torch.fx.symbolic_trace(wave)
    for value in (True, None, True):
        parameters = {"shared_gpu": value, "use_python_fusion_cache": True}
        torch.testing.assert_close(traced(x, executor_parameters=parameters), wave(x))
        torch.testing.assert_close(execute(module, x, executor_parameters=parameters), wave(x))
        assert shared() == {value}


def test_differentiable(shared):
    with FusionDefinition() as fd:
        y = fd.ops.sin(fd.define_tensor([-1]))
        fd.add_output(fd.ops.sum(fd.ops.mul(y, y), [0]))
    function, x = fusionfe.differentiable(fd, options=Options(shared_gpu=True)), leaf(5, device="cpu")
    torch.testing.assert_close(derivatives(lambda x: function(x)[0], x), derivatives(wave, x))
    assert shared() == {True}
    with pytest.raises(TypeError, match=r"options must be a fusionfe\.Options"):
        fusionfe.differentiable(fd, options=True)


def test_a_wrong_option_is_named(compiled):
    x = torch.randn(5)
    with pytest.raises(Exception, match=r"unknown option 'shared'.*'shared_gpu'"):
        compiled(wave, options={"shared": True})(x)
    with pytest.raises(Exception, match="shared_gpu must be True, False or None"):
        compiled(wave, options={"shared_gpu": "yes"})(x)
    with pytest.raises(TypeError, match="shared_gpu must be True, False or None"):
        make_traced(wave)(x, executor_parameters={"shared_gpu": "yes"})
