"""A graph that was traced before comes from the disk, and behaves as a fresh one does."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusionfe
from fusionfe.backend import saved
from fusionfe.executor.runtime import disk_cache, emulator_available
from fusionfe.prims import reports
from fusionfe.torch_private import compiling
from tests.backend.scenarios import leaf, with_grads, without_emulator

PACKAGE = Path(fusionfe.__file__).parent


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSIONFE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def traces(monkeypatch):
    """Gains an item whenever AOTAutograd runs."""
    calls, run = [], compiling.aot_autograd
    monkeypatch.setattr(compiling, "aot_autograd", lambda *a, **k: calls.append(1) or run(*a, **k))
    return calls


def anew(fn, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="fusionfe", fullgraph=True, **settings)


def gate(x, w):
    return torch.sigmoid(x @ w) * x


@without_emulator
def test_a_loaded_graph_keeps_its_reports_and_its_second_derivative(device, traces):
    def fn(x, w):
        return F.dropout(torch.digamma(x @ w + 40) * x, 0.5).square().sum()

    def penalty():
        torch.manual_seed(3)
        x, w = leaf(3, 4, device=device), leaf(4, 4, device=device)
        with reports() as graphs:
            y = anew(fn)(x, w)
            first = [torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2)]
        (grad,) = torch.autograd.grad(y, x, create_graph=True)
        torch.testing.assert_close(first, [grad, grad])
        return str(graphs), [y, grad, *torch.autograd.grad(grad.square().sum(), (x, w))]

    fresh, loaded = penalty(), penalty()
    assert len(traces) == 1
    assert loaded[0] == fresh[0] and "backward graph" in fresh[0] and __file__ in fresh[0]
    torch.testing.assert_close(loaded[1], fresh[1], rtol=0, atol=0)


@without_emulator
def test_a_loaded_graph_is_guarded_on_overlap(device, traces, check):
    def fn(a, b):
        a.add_(1)
        return a * b

    def apart():
        return torch.randn(6, device=device), torch.randn(6, device=device)

    def shifted():
        base = torch.randn(8, device=device)
        return base[:6], base[2:]

    check(anew(fn), fn, apart)
    check(run := anew(fn), fn, apart)
    assert len(traces) == 1
    check(run, fn, shifted)
    # Nor is the entry taken when the first call overlaps, and the entry of that is not taken for others.
    for make in (shifted, shifted, apart):
        check(anew(fn), fn, make)
    assert len(traces) == 3


@without_emulator
def test_guards_that_tracing_added_come_with_the_entry(device, traces, check):
    def fn(x):
        return F.adaptive_avg_pool1d(x, 2).sin()  # It is traced otherwise if the length is even.

    def run_on(*lengths):
        run = with_grads(anew(fn, dynamic=True))
        for length in lengths:
            check(run, with_grads(fn), lambda: leaf(3, length, device=device))

    run_on(8, 7, 12)
    count = len(traces)
    assert count > 1
    run_on(7, 12, 8)
    assert len(traces) == count


def test_what_changes_the_trace_misses(traces, monkeypatch):
    def attend(q, scale=2.0):
        return F.scaled_dot_product_attention(q, q, q) * scale

    def misses(*args, **settings):
        before = len(traces)
        anew(attend, **settings)(*args)
        return len(traces) > before

    q = torch.randn(1, 2, 4, 8)
    assert misses(q) and not misses(q.clone())
    assert misses(q, 3.0) and misses(q.double()) and misses(q.transpose(1, 2))
    assert misses(q, options={"shared_gpu": True}) and misses(q, mode="max-autotune-no-cudagraphs")
    for context in (
        sdpa_kernel(SDPBackend.MATH),
        torch.autocast("cpu"),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        with context:
            assert misses(q)
    assert not misses(q)
    monkeypatch.setattr(disk_cache, "code_version", lambda: "another")
    assert misses(q)


def test_a_model_that_is_edited_misses_and_one_that_is_moved_names_its_new_file(tmp_path, traces):
    def run(folder, op):
        (tmp_path / folder).mkdir(exist_ok=True)
        (path := tmp_path / folder / "model.py").write_text(f"def fn(x):\n    return x.{op}()\n")
        with reports() as graphs:
            got = anew(runpy.run_path(str(path))["fn"])(x := torch.rand(4))
        torch.testing.assert_close(got, getattr(x, op)())
        assert f'File "{path}", line 2' in str(graphs)

    run("here", "digamma")
    run("there", "digamma")
    assert len(traces) == 1
    run("there", "i0")
    assert len(traces) == 2


def test_a_custom_op_is_traced_again_as_its_backward_may_have_changed():
    op = torch.library.custom_op(
        "cache_test::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    for factor in (2.0, 3.0):
        op.register_autograd(lambda ctx, grad: grad * factor)
        anew(lambda x: op(x).sum())(x := torch.ones(2, requires_grad=True)).backward()
        assert x.grad.tolist() == [factor, factor]


def test_a_damaged_entry_is_made_again(folder, traces, check):
    def run():
        check(anew(gate), gate, lambda: (torch.randn(3, 4), torch.randn(4, 4)))

    run()
    (entry,) = folder.glob("*/?/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    run()
    run()
    assert len(traces) == 2


def test_any_change_to_the_source_changes_the_version(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_PACKAGE", copy := shutil.copytree(PACKAGE, tmp_path / "fusionfe"))
    version = disk_cache.code_version.__wrapped__
    found = [version()]
    assert found == [disk_cache.code_version()]
    for path in (copy / "fx" / "decompositions.py", next(copy.rglob("*.cuh"))):
        path.write_text(path.read_text() + "\n")
        assert version() is None  # This process runs the older text.
        os.utime(path, (0, 0))
        found.append(version())
    assert len(set(found) - {None}) == 3


@pytest.fixture
def save(tmp_path):
    """save(fn, *args) compiles ahead of time, and gives a function that loads the file."""

    def load():
        torch.compiler.reset()
        with open(tmp_path / "saved", "rb") as file:
            return torch.compiler.load_compiled_function(file)

    def save(fn, *args):
        anew(fn).aot_compile((args, {})).save_compiled_function(str(tmp_path / "saved"))
        return load

    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield save


@without_emulator
def test_a_saved_function_trains_and_updates(device, save, check, traces):
    def fn(x, w, total, other):
        total.add_(x.detach().sum(0))
        return torch.nn.functional.max_pool1d(gate(x, w), 2) + other.sum(), total[1:]

    def make(overlap=False):
        total = torch.randn(4, device=device)
        return (
            leaf(3, 4, device=device),
            leaf(4, 4, device=device),
            total,
            total[:] if overlap else total.clone(),
        )

    def training(run):
        def step(*args):
            y, view = run(*args)
            return y, view, *torch.autograd.grad(y.square().sum(), args[:2])

        return step

    loaded = save(fn, *make())()
    check(training(loaded), training(fn), make)
    with pytest.warns(UserWarning, match="overlap otherwise than when it was saved"):
        check(training(loaded), training(fn), lambda: make(overlap=True))
    assert len(traces) == 1


def test_a_saved_function_is_refused_by_another_version_or_card(save, monkeypatch):
    monkeypatch.setattr("fusionfe.backend.keys.cards", lambda module: {0: "a V100"})
    load = save(gate, torch.randn(3, 4), torch.randn(4, 4))
    with pytest.raises(RuntimeError, match=r"compiled for a V100 as cuda:0.*compile it again"):
        load()
    monkeypatch.setattr(saved, "card", lambda index: "a V100")
    load()
    monkeypatch.setattr(disk_cache, "code_version", lambda: "another")
    with pytest.raises(RuntimeError, match=r"another version.*compile it again"):
        load()


SCRIPT = """
import dataclasses, json, pathlib, sys, torch
way, device, blob, file = sys.argv[1], sys.argv[2], pathlib.Path("artifacts"), "function"
if way == "artifacts":
    assert torch.compiler.load_cache_artifacts(blob.read_bytes()) and "fusionfe" not in sys.modules
import fusionfe
torch._dynamo.config.enable_aot_compile = True
if way != "first":
    import fusionfe.executor.cache, fusionfe.torch_private.compiling
    fusionfe.executor.cache.compile_program = fusionfe.torch_private.compiling.aot_autograd = None

def loss(x, w):
    return torch.nn.functional.dropout(x @ w, 0.25).square().sum()

torch.manual_seed(0)
x, w = torch.randn(3, 4, device=device), torch.randn(4, 4, device=device, requires_grad=True)
function = torch.compile(loss, backend="fusionfe", fullgraph=True)
if way == "saved":
    function = torch.compiler.load_compiled_function(open(file, "rb"))
(gradient,) = torch.autograd.grad(function(x, w), w)
print(json.dumps([gradient.tolist(), dataclasses.asdict(fusionfe.stats())]))
if way == "first":
    blob.write_bytes(torch.compiler.save_cache_artifacts()[0])
    function.aot_compile(((x, w), {})).save_compiled_function(file)
"""


def test_a_later_process_traces_plans_and_compiles_nothing(tmp_path):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not emulator_available():
        pytest.skip("needs a GPU or a C++ compiler")
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(way, caches):
        environment = os.environ | {
            "FUSIONFE_BACKEND": "cuda" if device == "cuda" else "emulator",
            "FUSIONFE_CACHE_DIR": str(tmp_path / caches / "fusionfe"),
            "FUSIONFE_VERIFY": "0",
            "PYTHONHASHSEED": str(len(way)),
            "PYTHONPATH": str(PACKAGE.parent),
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / caches / "torch"),
        }
        command = [sys.executable, "script.py", way, device]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))

    gradient, first = run("first", "one")
    assert first["launches"] and first["compilations"] and not first["graph_cache_hits"]
    for way, caches in (("second", "one"), ("artifacts", "two"), ("saved", "three")):
        again, counts = run(way, caches)
        assert again == gradient and counts["launches"] == first["launches"]
        assert (counts["compilations"], counts["executable_cache_hits"]) == (0, 2), way


def test_a_guard_with_an_or_excuses_no_other(compiled):
    def function(x):
        y = x.unflatten(1, (-1, 24))
        return y.float() / y.abs().amax(-1, keepdim=True).float(), x.t().unflatten(1, (-1, 24)).abs()

    ours = compiled(function, dynamic=True)
    for shape in [(48, 24), (72, 48)]:
        x = torch.randn(shape).half()
        torch.testing.assert_close(ours(x), function(x))
