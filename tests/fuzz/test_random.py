"""A seeded share of the campaigns, and proof that their comparison can fail."""

import functools
import random

import pytest
import torch
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from fusionfe.executor.codegen.cuda import _Renderer
from fusionfe.executor.runtime import emulator_available
from fusionfe.executor.segment import hazards, segmenter
from tests.fuzz import checking, definitions, programs, running
from tests.fuzz.bounds import Bounded
from tests.fuzz.cases import Case, Input, arguments

BACKEND = "cuda" if torch.cuda.is_available() else "emulator"
pytestmark = pytest.mark.skipif(BACKEND != "cuda" and not emulator_available(), reason="needs a C++ compiler")


@settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
@given(st.randoms(use_true_random=False))
def test_definitions_that_hypothesis_can_shrink(rng):
    case = definitions.random_case(rng)
    note(case.script(BACKEND))
    checking.check(case, BACKEND)


@pytest.mark.parametrize("seed", range(40))
def test_definitions(seed):
    case = definitions.random_case(random.Random(seed))
    print(case.script(BACKEND))
    checking.check(case, BACKEND)


@pytest.mark.parametrize("seed", range(12))
def test_definitions_with_large_products(seed):
    case = definitions.random_case(random.Random(seed), "large_product")
    print(case.script(BACKEND))
    checking.check(case, BACKEND)


@pytest.mark.parametrize("seed", range(24))
def test_torch_programs(seed):
    program = programs.random_program(random.Random(seed))
    print(program.script(BACKEND))
    running.check(program, BACKEND)


VECTOR = Input(torch.float64, (300,), (1,), 0, 0, "normal")


def _forgets_updates(graph, inputs):
    return lambda *args: graph(*(x.clone() if isinstance(x, torch.Tensor) else x for x in args))


def _draws_twice(graph, inputs):
    def run(*args):
        first, second = graph(*args), graph(*args)
        return [a.detach() + (b - b.detach()) if a.requires_grad else a for a, b in zip(first, second)]

    return run


@pytest.mark.parametrize(
    ("compiler", "lines", "setup", "message"),
    [
        (_forgets_updates, ["count.add_(1)", "t = x0 * 2"], ("count = torch.ones(())",), "state 0 is off"),
        (_draws_twice, ["t = dropout(x0.sin() + 2, 't'); masks['t'] = t != 0"], (), "gradient 0 is off"),
    ],
)
def test_lost_state_and_another_mask_are_caught(compiler, lines, setup, message, monkeypatch):
    program = programs.Program((*lines, "out.append(t)"), ((VECTOR,),), (0,), setup, derivative="first")
    running.check(program, BACKEND)
    monkeypatch.setitem(running.WAYS, "compile", functools.partial(running.Compiled, compiler=compiler))
    with pytest.raises(running.Mismatch, match=message):
        running.check(program, BACKEND)


def test_script_of_a_torch_program_runs():
    program = programs.Program(("out.append(x0 * 2)",), ((VECTOR,),), way="make_traced")
    exec(program.script(BACKEND), {})


def matrix_case(*lines, values="normal", shape=(70, 1000)):
    x = Input(torch.float32, shape, (shape[1], 1), 0, 0, values)
    return Case(("x = fd.define_tensor([-1, -1])", *lines), ((x,),), 0, 3)


def test_script_runs():
    exec(definitions.random_case(random.Random(0)).script(BACKEND), {})


def test_a_missed_hazard_is_caught(monkeypatch):
    case = matrix_case("fd.ops.copy_to(x, fd.ops.flip(x, [0]))")
    checking.check(case)
    for module in (hazards, segmenter):
        monkeypatch.setattr(module, "races", lambda nest: [])
    with pytest.raises(AssertionError, match="memory 0"):
        checking.check(case)


@pytest.mark.parametrize("values", ["quarters", "normal"])
def test_a_dropped_term_is_caught(values, monkeypatch):
    case = matrix_case("fd.add_output(fd.ops.sum(fd.ops.exp(x), [1]))", values=values, shape=(70, 99))
    checking.check(case)
    source = _Renderer.source
    monkeypatch.setattr(_Renderer, "source", lambda *args: source(*args).replace("< 99", "< 98"))
    with pytest.raises(AssertionError, match="output 0"):
        checking.check(case)


def test_only_elements_near_a_step_are_excused():
    case = matrix_case("fd.add_output(fd.ops.cast(fd.ops.exp(x) * 8, DataType.Int))")
    oracle = Bounded(case.definition().program, arguments(case.calls[0])[0])
    bound = oracle.bound(oracle.run()[0])
    assert 0 < bound.isinf().sum() < 50
    assert not bound[bound.isfinite()].any()
