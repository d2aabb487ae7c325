"""Autotuning. In the emulator the tests supply the clock, and on a GPU it is the real one."""

import itertools
import re
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusionfe
from fusionfe import DataType, Options
from fusionfe.executor import tuning, winners
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import cuda_runtime, disk_cache, emulator_available, emulator_runtime, progress
from fusionfe.executor.runtime.emulator.runtime import _EmulatedKernel
from fusionfe.executor.tuning import search, trial
from fusionfe.options import CompilerOptions
from fusionfe.prims import reports
from tests.dsl.test_gemms import column_sums, whole
from tests.executor.test_schedules import backward_inputs, norm_backward, recorded, softmax

TUNED = Options(autotune=True)
UNVERIFIED = CompilerOptions(autotune=True, verify=False)  # Only then are executables stored.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Clock:
    """On it, each kernel text has a time of its own. By default the first is slow and the third is best."""

    def __init__(self):
        self.launched, self.times, self.calls = [], {}, 0
        self.next_times = itertools.chain([100, 90, 50], itertools.repeat(95))

    def __call__(self, function, repeats):
        self.calls += 1
        start = len(self.launched)
        function()
        if (key := tuple(self.launched[start:])) not in self.times:
            self.times[key] = next(self.next_times)
        return self.times[key]

    @property
    def fastest(self):
        return list(min(self.times, key=self.times.get))


@pytest.fixture(autouse=True)
def _nothing_tuned(monkeypatch):
    """Kernels stay in the disk cache, but no winner or executable of another test is found."""
    version = uuid.uuid4().hex
    monkeypatch.setattr(disk_cache, "code_version", lambda: version)
    monkeypatch.setattr(winners, "_found", {})


@pytest.fixture
def clock(monkeypatch):
    if not emulator_available():
        pytest.skip("needs a C++ compiler")
    clock, launch = Clock(), _EmulatedKernel._launch
    monkeypatch.setenv("FUSIONFE_BACKEND", "emulator")
    monkeypatch.setattr(emulator_runtime(), "clock", clock)
    monkeypatch.setattr(
        _EmulatedKernel,
        "_launch",
        lambda self, *args: clock.launched.append(self._kernel) or launch(self, *args),
    )
    monkeypatch.setattr(tuning, "SMALLEST", 1024)
    monkeypatch.setattr(search, "MOST_TRIED", 3)
    monkeypatch.setattr(search, "SECONDS", 600)
    return clock


def launched_by(clock, function, *args):
    clock.launched.clear()
    return function(*args), list(clock.launched)


def softmax_case():
    inputs = [torch.randn(24, 512)]
    return recorded(softmax, inputs), inputs


def test_the_fastest_is_used_from_the_first_call_on(clock):
    fd, inputs = softmax_case()
    executor, before = Executor(fd.program, UNVERIFIED), fusionfe.stats()
    (first,), launched = launched_by(clock, executor.run, inputs)
    assert launched[-1:] == clock.fastest and len(clock.times) == 4
    assert fusionfe.stats().launches == before.launches + 1
    assert fusionfe.stats().tuned_kernels == before.tuned_kernels + 1
    assert executor.kept_launcher(inputs, None).loaded  # The next call has nothing to plan.
    (second,), launched = launched_by(clock, executor.run, inputs)
    assert launched == clock.fastest and torch.equal(first, second)
    torch.testing.assert_close(first, inputs[0].softmax(1))

    report = fd.explain(inputs, "tiny", options=TUNED)
    assert report.kernels[0].source == clock.fastest[0].source != fd.explain(inputs, "tiny").kernels[0].source
    assert re.search(
        r"Autotuned: 50.* the best of 3 other schedules, where the default takes 100", str(report)
    )
    assert "Autotuned" in report._repr_html_()
    assert not fd.explain(inputs, "tiny").kernels[0].tuning
    assert not fd.explain(inputs, "a100", options=TUNED).kernels[0].tuning


@pytest.mark.parametrize("hopper", ["emulator"], indirect=True)
def test_a_large_product_is_tuned_and_found_again(clock, hopper, monkeypatch):
    monkeypatch.setattr(emulator_runtime(hopper.options.target), "clock", clock)
    inputs = [whole(150, 24), whole(136, 24), whole(136), whole(150, 136)]
    fd, options = recorded(column_sums, inputs), replace(hopper.options, autotune=True, verify=False)
    for is_stored in (False, True):
        winners._found.clear()
        hits = fusionfe.stats().executable_cache_hits
        results, launched = launched_by(clock, Executor(fd.program, options).run, inputs)
        assert launched[-2:] == clock.fastest and len(clock.times) == 4
        assert fusionfe.stats().executable_cache_hits == hits + is_stored
        assert all(map(torch.equal, results, fd.execute(inputs, backend="reference")))
    assert not fd.explain(inputs, options=options).kernels[0].tuning.wrong


KINDS = {
    "window": (lambda x, w: F.conv2d(x, w, padding=1, groups=16), [(5, 16, 64, 64), (16, 1, 3, 3)]),
    "pairs": (lambda a, b: (a[:, None] - b).square().sum(2).amin(1), [(1024, 3), (256, 3)]),
    "short scan": (lambda x: x.cumsum(1), [(160_000, 7)]),
    "long scan": (lambda x: x.cumsum(1), [(8, 2048)]),
    "sort": (lambda x: x.sort().values, [(32, 128)]),
    "few rows": (lambda x, w: F.linear(x, w).relu(), [(2, 512), (256, 512)]),
    "pieces": (lambda *xs: torch.cat([x.sin() for x in xs]), [(64, 128)] * 6),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_gets_its_winner(clock, compiled, monkeypatch, kind):
    """The first three are scheduled along the axes of an unrolled nest."""
    monkeypatch.setattr(search, "MOST_TRIED", 2)
    function, shapes = KINDS[kind]
    inputs = [torch.randn(shape) for shape in shapes]
    run = compiled(function, options={"autotune": True})
    first = run(*inputs)
    second, launched = launched_by(clock, run, *inputs)
    assert min(clock.times.values()) < 100 and all(kernel in launched for kernel in clock.fastest)
    torch.testing.assert_close([first, second], [function(*inputs)] * 2, atol=1e-4, rtol=1e-4)


def test_a_gain_within_the_noise_keeps_the_default(clock):
    clock.next_times = itertools.chain([100], itertools.repeat(99))
    fd, inputs = softmax_case()
    _, launched = launched_by(clock, Executor(fd.program, UNVERIFIED).run, inputs)
    assert launched[-1].source == fd.explain(inputs, "tiny").kernels[0].source
    assert "none of 3 other schedules" in str(fd.explain(inputs, "tiny", options=TUNED))


def test_a_lucky_time_does_not_win(clock, monkeypatch):
    def lucky_once(function, repeats):
        us = clock(function, repeats)
        clock.times = {key: 120 if time < 100 else time for key, time in clock.times.items()}
        return us

    monkeypatch.setattr(emulator_runtime(), "clock", lucky_once)
    fd, inputs = softmax_case()
    Executor(fd.program, UNVERIFIED).run(inputs)
    assert not fd.explain(inputs, "tiny", options=TUNED).kernels[0].tuning.has_winner


def test_a_later_process_finds_the_winner_and_a_damaged_one_is_found_again(clock):
    fd, inputs = softmax_case()
    with disk_cache.recording() as entries:
        Executor(fd.program, UNVERIFIED).run(inputs)

    def in_a_new_process(options):
        winners._found.clear()
        calls, hits = clock.calls, fusionfe.stats().executable_cache_hits
        _, launched = launched_by(clock, Executor(fd.program, options).run, inputs)
        assert launched[-1:] == clock.fastest
        return clock.calls > calls, fusionfe.stats().executable_cache_hits > hits

    assert in_a_new_process(UNVERIFIED) == (False, True)
    verified = replace(UNVERIFIED, verify=True)
    assert in_a_new_process(verified) == (False, False)
    (name,) = (name for name, entry in entries.items() if b"Winner" in entry)
    disk_cache._path(name).write_bytes(entries[name][:-9])
    assert in_a_new_process(verified) == (True, False)


@pytest.mark.parametrize("fault", ["a wrong value", "a missing store"])
def test_a_schedule_with_other_results_is_dropped(clock, monkeypatch, fault):
    launches_of = search.launches_of

    def broken(geometry):
        (launch,) = launches_of(geometry)
        old, new = (
            ("= exp(", "= 1.01f * exp(") if fault == "a wrong value" else ("  store", "  if (block) store")
        )
        assert old in launch.kernel.source
        return [replace(launch, kernel=replace(launch.kernel, source=launch.kernel.source.replace(old, new)))]

    monkeypatch.setattr(search, "launches_of", broken)
    monkeypatch.setattr(search, "MOST_TRIED", 1)
    fd, inputs = softmax_case()
    torch.testing.assert_close(Executor(fd.program, UNVERIFIED).run(inputs), [inputs[0].softmax(1)])
    report = fd.explain(inputs, "tiny", options=TUNED)
    assert (report.kernels[0].tuning.wrong, report.kernels[0].tuning.timed) == (1, 0)
    assert "1 more gave other results" in str(report)


def noisy_step(fd, x, rate, index, table):
    noise = fd.ops.uniform(0.0, 1.0, x.shape())
    fd.ops.copy_to(x, moved := x - rate * noise)
    product = fd.ops.matmul(moved, fd.ops.permute(table, [1, 0]))
    fd.add_output(fd.ops.scatter_reduce(product, 1, index, product * 2.0, "amax"))


def noisy_case(device, rows=32):
    def make():
        torch.manual_seed(3)
        x = torch.randn(rows, 131, device=device)[:, 1:129]  # unaligned, with gaps
        return [x, 0.5, torch.randint(64, (rows, 64), device=device), torch.randn(64, 128, device=device)]

    with fusionfe.FusionDefinition() as fd:
        x, _, index, table = make()
        x, rate = fd.from_pytorch(x), fd.define_scalar(dtype=DataType.Double)
        noisy_step(fd, x, rate, fd.from_pytorch(index), fd.from_pytorch(table))
    return fd, make


def check_that_tuning_leaves_no_trace(fd, make):
    def outcome(options):
        inputs, calls = make(), fusionfe.stats().library_calls
        results = Executor(fd.program, options).run(inputs)
        draw = torch.rand(4, device=inputs[0].device)
        return results, inputs[0]._base, inputs[0]._version, draw, fusionfe.stats().library_calls - calls

    before = fusionfe.stats().tuned_kernels
    torch.testing.assert_close(outcome(CompilerOptions(autotune=True)), outcome(CompilerOptions()))
    assert fusionfe.stats().tuned_kernels >= before + 2


def test_updates_draws_and_library_calls_happen_once(clock, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIED", 2)
    check_that_tuning_leaves_no_trace(*noisy_case("cpu"))


def test_symbolic_sizes_and_a_second_launch(clock):
    """The guards are the winner's alone, so other sizes need no search."""
    fd = recorded(norm_backward, backward_inputs(50, 264))
    executor = Executor(fd.program, CompilerOptions(autotune=True, literal_shapes=0))
    executor.history = [{}]
    for rows in (50, 54):
        inputs, before = backward_inputs(rows, 264), fusionfe.stats().tuned_kernels
        got, launched = launched_by(clock, executor.run, inputs)
        torch.testing.assert_close(got, fd.execute(inputs, "reference"), atol=2e-2, rtol=2e-2)
        assert launched[-2:] == clock.fastest and fusionfe.stats().tuned_kernels - before == (rows == 50)


def test_equal_kernels_share_a_search_and_only_the_largest_get_one(clock, monkeypatch):
    def define(fd, x, small):
        for _ in range(3):
            x = fd.ops.segment_set(fd.ops.sin(x))
        fd.add_output(x)
        fd.add_output(fd.ops.sum(small, [0]))

    monkeypatch.setattr(tuning, "MOST_KERNELS", 1)
    inputs, before = [torch.randn(8192), torch.randn(2048)], fusionfe.stats().tuned_kernels
    fd = recorded(define, inputs)
    fd.validate(inputs, options=TUNED)
    assert fusionfe.stats().tuned_kernels == before + 1
    tuned = [bool(kernel.tuning) for kernel in fd.explain(inputs, "tiny", options=TUNED).kernels]
    assert sorted(tuned) == [False, True, True, True]


def test_the_search_ends_when_its_time_is_up_and_shows_a_bar(clock, monkeypatch, capsys):
    monkeypatch.setattr(search, "MOST_TRIED", 200)
    monkeypatch.setattr(search, "cores", lambda: 2)
    monkeypatch.setattr(search.Search, "_seconds", property(lambda self: 200 * len(clock.times)))
    monkeypatch.setattr(progress, "AFTER_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fd, inputs = softmax_case()
    Executor(fd.program, UNVERIFIED).run(inputs)
    assert 3 <= len(clock.times) <= 5 and "fusionfe: tuning kernels" in capsys.readouterr().err


def test_a_capture_leaves_tuning_to_a_later_call(clock, monkeypatch):
    fd, inputs = softmax_case()
    executor = Executor(fd.program, UNVERIFIED)
    with monkeypatch.context() as patch:
        patch.setattr(emulator_runtime(), "capturing", lambda: True)
        got, launched = launched_by(clock, executor.run, inputs)
    assert len(launched) == 1 and not clock.calls
    torch.testing.assert_close(got, executor.run(inputs))
    assert clock.calls


def test_without_memory_the_call_goes_on_and_a_later_process_tries_again(clock, monkeypatch):
    def no_room(*args, **kwargs):
        raise torch.OutOfMemoryError

    fd, inputs = softmax_case()
    with (
        monkeypatch.context() as patch,
        pytest.warns(RuntimeWarning, match="has not tuned fused_.*no memory"),
    ):
        patch.setattr(trial.Trial, "checked", no_room)
        torch.testing.assert_close(Executor(fd.program, UNVERIFIED).run(inputs), [inputs[0].softmax(1)])
    assert "Not autotuned" in str(fd.explain(inputs, "tiny", options=TUNED))
    winners._found.clear()
    assert launched_by(clock, Executor(fd.program, UNVERIFIED).run, inputs)[1][-1:] == clock.fastest


def test_it_keeps_batch_invariance(clock):
    fd, inputs = softmax_case()
    both = Options(autotune=True, batch_invariant=True)
    assert torch.equal(
        *(fd.execute(inputs, options=each)[0] for each in (both, replace(both, autotune=False)))
    )
    found = fd.explain(inputs, "tiny", options=both).kernels[0].tuning
    assert found.has_winner and not found.wrong


@pytest.mark.parametrize(
    ("settings", "tunes"),
    [
        ({"mode": "max-autotune"}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, True),
        ({"options": {"max_autotune": True}}, True),
        ({"options": {"autotune": True}}, True),
        ({"options": {"max_autotune": True, "autotune": False}}, False),
        ({"mode": "reduce-overhead"}, False),
    ],
    ids=str,
)
def test_modes_of_torch_compile(compiled, monkeypatch, settings, tunes):
    monkeypatch.setenv("FUSIONFE_BACKEND", "reference")
    with reports() as graphs:
        compiled(lambda x: x.sin() * 2, **settings)(torch.randn(4))
    assert [graph.options.autotune for graph in graphs] == [tunes]


def check_training(compiled, x, mode):
    def loss(x):
        return (x.softmax(1) * x).sum(1)

    run, before = compiled(loss, mode=mode), fusionfe.stats().tuned_kernels
    for _ in range(4):
        torch.testing.assert_close(
            *(torch.autograd.grad(f(x).sum(), x) for f in (run, loss)), atol=1e-4, rtol=1e-3
        )
    assert fusionfe.stats().tuned_kernels >= before + 2


def test_a_forward_and_its_backward(clock, compiled, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIED", 1)
    check_training(compiled, torch.randn(16, 256, requires_grad=True), "max-autotune-no-cudagraphs")


def test_without_a_clock_nothing_is_tuned(backend):
    if backend == "cuda":
        pytest.skip("a GPU has one")
    inputs, before = [torch.randn(256, 512)], fusionfe.stats().tuned_kernels
    recorded(softmax, inputs).validate(inputs, options=TUNED)
    assert fusionfe.stats().tuned_kernels == before
    with pytest.raises(TypeError, match="autotune must be True or False, got 'yes'"):
        Options(autotune="yes")


def test_the_manuals_example(backend):
    page = (Path(__file__).parents[2] / "docs/tuning.md").read_text("utf-8")
    if backend != ("cuda" if torch.cuda.is_available() else "emulator"):
        pytest.skip("the example chooses its own device")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})


@needs_gpu
class TestOnAGpu:
    @pytest.fixture(autouse=True)
    def _short(self, monkeypatch):
        monkeypatch.delenv("FUSIONFE_BACKEND", raising=False)
        monkeypatch.setattr(search, "SECONDS", 1.0)

    def test_a_poor_default_is_beaten(self, monkeypatch):
        """Planned for one SM, a long sum has too few blocks."""
        monkeypatch.setattr(search, "SECONDS", 4.0)
        x = torch.randn(1 << 25, device="cuda").add_(1)
        fd = recorded(lambda fd, x: fd.add_output(fd.ops.sum(x, [0])), [x])
        target = replace(cuda_runtime(0).target, sms=1)
        options = CompilerOptions(autotune=True, planned_for=target)
        torch.testing.assert_close(fd.execute([x], options=options), [x.sum()], atol=0, rtol=1e-4)
        found = fd.explain([x], options=options).kernels[0].tuning
        assert found.us < 0.8 * found.default_us and not found.wrong

    def test_benchmark_reports_the_tuned_kernels(self):
        inputs = [x.cuda() for x in backward_inputs(8192, 1024)]
        result = recorded(norm_backward, inputs).benchmark(inputs, repeats=3, options=TUNED)
        found = result.report.kernels[0].tuning
        assert found.timed and not found.wrong and all(step.us for step in result.steps)

    def test_updates_draws_and_library_calls_happen_once(self):
        check_that_tuning_leaves_no_trace(*noisy_case("cuda", 4096))

    def test_max_autotune(self, compiled):
        check_training(compiled, torch.randn(512, 1024, device="cuda", requires_grad=True), "max-autotune")

    def test_a_first_call_inside_a_capture(self):
        x = torch.randn(2048, 1000, device="cuda")
        fd, graph = recorded(softmax, [x]), torch.cuda.CUDAGraph()
        (want,), before = fd.execute([x]), fusionfe.stats().tuned_kernels
        with torch.cuda.graph(graph):
            (got,) = fd.execute([x], options=TUNED)
        graph.replay()
        assert torch.equal(got, want) and fusionfe.stats().tuned_kernels == before
        torch.testing.assert_close(fd.execute([x], options=TUNED), [want])
        assert fusionfe.stats().tuned_kernels == before + 1
