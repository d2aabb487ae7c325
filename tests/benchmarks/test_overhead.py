"""The overhead benchmark, at a small scale, in the emulator and in one process."""

import functools
import json
import threading

from benchmarks import host, implementations, overhead, shapes, startup, timing, workloads
from benchmarks.workloads import simple
from benchmarks.workloads.row_norms import LayerNorm


def test_every_figure_is_measured(monkeypatch, tmp_path, capsys):
    lock = threading.Lock()  # Counts of compilations belong to a process.

    def in_turn(cache, function, *arguments):
        with lock:
            return function(*arguments)

    monkeypatch.setenv("FUSIONFE_BACKEND", "emulator")
    monkeypatch.setattr(overhead, "_isolated", in_turn)
    monkeypatch.setattr(overhead, "_use_cache", lambda cache: None)
    monkeypatch.setattr(overhead, "_DEPTHS", (16, 32))
    monkeypatch.setattr(host, "CALLS", 1)
    monkeypatch.setattr(workloads, "MAIN", [simple.SwiGlu((3, 5))])
    monkeypatch.setattr(shapes, "random_shapes", lambda count, seed=0: [(n, 64) for n in range(33, 53, 2)])
    overhead.main(["--peers", "--out", str(tmp_path)], device="cpu")

    printed = capsys.readouterr().out
    results = json.loads((tmp_path / "overhead.json").read_text())
    assert len(results) == 8, printed
    assert results["many shapes"]["within_guards"] >= 5
    assert printed.count("PASS") + printed.count("FAIL") == 8


def test_general_kernels_are_timed_beside_specialised_ones(monkeypatch, capsys):
    monkeypatch.setenv("FUSIONFE_BACKEND", "emulator")
    monkeypatch.setattr(timing, "device_us", functools.partial(next, iter([10.0, 11.0])))
    overhead.compare_general([simple.SwiGlu((3, 5))], "cpu")
    assert "FAIL general kernels take 1.100 times as long" in capsys.readouterr().out


def test_a_peer_that_fails_on_a_workload_keeps_its_other_first_calls(monkeypatch):
    good, bad = LayerNorm((2, 8)), LayerNorm((3, 8))
    monkeypatch.setattr(implementations, "prepare", lambda name, workload, _: lambda: 1 / (workload is good))
    assert list(startup.first_calls("eager", [bad, good], "cpu", float("inf"))["seconds"]) == [good.name]
