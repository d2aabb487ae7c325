"""The commands from end to end, on the CPU with a stand-in for the GPU timer."""

import dataclasses
import functools
import json
import multiprocessing
import os
import time
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import (
    caches,
    host,
    implementations,
    measure,
    publish,
    report,
    timing,
    variants,
    verdicts,
    workloads,
)
from benchmarks.workloads import row_norms, simple
from fusionfe import Options

TINY = [simple.SwiGlu((3, 5), target=0.9), simple.SumRows((3, 5), target=0.9), row_norms.RmsNorm((3, 5))]


@pytest.fixture
def run(monkeypatch, tmp_path):
    # Forked processes inherit the stand-ins.
    monkeypatch.setattr(measure, "_PROCESSES", multiprocessing.get_context("fork"))
    monkeypatch.setattr(timing, "copy_bandwidth", lambda: 1e7)
    monkeypatch.setattr(timing, "device_us", lambda fn, repeats: 10.0)
    monkeypatch.setenv("FUSIONFE_BACKEND", "reference")
    monkeypatch.setitem(workloads.SETS, "main", TINY)

    def run(*arguments):
        status = command.main(["--peers", "eager", "--out", str(tmp_path), *arguments], device="cpu")
        return status, json.loads((tmp_path / "results.json").read_text())["cases"]

    return run


def sabotage(monkeypatch, victim, call):
    prepare = implementations.prepare

    def patched(name, workload, inputs):
        return call if (name, workload) == (victim, TINY[1]) else prepare(name, workload, inputs)

    monkeypatch.setattr(implementations, "prepare", patched)


def test_run(run, capsys):
    status, cases = run("swiglu", "rms")
    assert status == 0
    assert [case["name"] for case in cases] == ["swiglu/3x5", "rms_norm/3x5"]
    assert cases[0]["floor_us"] == pytest.approx(9.0)
    ours = cases[0]["cells"]["fusionfe"]
    assert (ours["us"], ours["launches"], ours["library_calls"]) == (10.0, 0, 0)
    assert "PARTIAL main: geometric mean at least 85% of the floor: 90.0%" in capsys.readouterr().out


@pytest.mark.parametrize("victim", ["fusionfe", "eager"])
@pytest.mark.parametrize(
    ("call", "word"),
    [(lambda: [torch.zeros(3)], "wrong"), (lambda: 1 / 0, "failed"), (lambda: os._exit(9), "died")],
)
@pytest.mark.parametrize("jobs", ["1", "3"])
def test_a_failure_stays_in_its_cell(run, monkeypatch, capsys, victim, call, word, jobs):
    sabotage(monkeypatch, victim, call)
    status, cases = run("--jobs", jobs)
    assert status == (victim == "fusionfe")
    assert cases[1]["cells"].pop(victim)["error"].startswith(word)
    assert [cell["us"] for case in cases for cell in case["cells"].values()] == [10.0] * 5
    assert word.upper() in capsys.readouterr().out


def test_a_hang_stays_in_its_cell(run, monkeypatch):
    monkeypatch.setattr(caches, "PATIENCE_SECONDS", 3)
    sabotage(monkeypatch, "eager", lambda: time.sleep(60))
    _, cases = run("--jobs", "2")
    assert [cell.get("us") for cell in cases[1]["cells"].values()] == [10.0, None]


def test_no_other_worker_runs_during_a_timing(run, monkeypatch):
    timers = multiprocessing.Value("i", 0, lock=False)

    def device_us(fn, repeats):
        timers.value += 1
        time.sleep(0.03)
        most, timers.value = timers.value, timers.value - 1
        return float(most)

    monkeypatch.setattr(timing, "device_us", device_us)
    _, cases = run("--jobs", "3")
    assert [cell["us"] for case in cases for cell in case["cells"].values()] == [1.0] * 6


def test_a_death_during_a_timing_wakes_the_others(run, monkeypatch):
    def device_us(fn, repeats):
        return os._exit(9) if fn()[0].shape == (3,) else 10.0

    monkeypatch.setattr(timing, "device_us", device_us)
    _, cases = run("--jobs", "3")
    assert [cell.get("us") for case in cases for cell in case["cells"].values()] == [
        10,
        10,
        None,
        None,
        10,
        10,
    ]


def test_a_cell_that_runs_out_of_memory_beside_others_is_tried_again(run, monkeypatch, tmp_path):
    def call():
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return TINY[1].eager(*TINY[1].inputs("cpu"))

    sabotage(monkeypatch, "fusionfe", call)
    status, cases = run("--jobs", "2")
    assert status == 0 and cases[1]["cells"]["fusionfe"]["us"] == 10.0


@pytest.mark.skipif(torch.cuda.is_available(), reason="Dynamo cannot start CUDA in the forked workers")
def test_third_set(run, monkeypatch, capsys, tmp_path):
    rows = [dataclasses.replace(w, shape=w.small) for w in workloads.select(["^update", "n-body"], "third")]
    monkeypatch.setitem(workloads.SETS, "third", rows)
    status, cases = run("--set", "third", "--jobs", "2", "--autotune")
    assert status == 0
    assert [list(case["cells"]) for case in cases] == [
        ["fusionfe", "autotuned", "eager"],
        ["fusionfe", "autotuned"],
    ]
    assert "FAIL    third: each row meets its target: 1 miss" in capsys.readouterr().out
    publish.main([str(tmp_path / "results.json")])
    row = "| update | cache 1 of 4096 tokens | - | **10.0** | 10.0 | - | 5.7 | 1.00 |"
    assert row in (tmp_path / "kernels.md").read_text()


def test_variants_beside_the_default(run, monkeypatch, capsys, tmp_path):
    def device_us(fn, repeats):
        options = fn.keywords.get("options", Options())
        if options.autotune:
            return 8.0 if len(fn.args[0]) == 2 else 11.0  # SwiGLU has two inputs.
        return 20.0 if options.batch_invariant else 10.0

    monkeypatch.setattr(timing, "device_us", device_us)
    status, cases = run("swiglu", "sum_rows", "--autotune", "--batch-invariant", "--jobs", "2")
    assert status == 0 and list(cases[0]["cells"]) == ["fusionfe", "autotuned", "invariant", "eager"]
    printed = capsys.readouterr().out
    assert "FAIL    autotuned: none over 1.02x the default + 0.3 us: sum_rows/3x5" in printed
    assert "FAIL    autotuned: no default takes over 1.1x as long: swiglu/3x5" in printed
    publish.main([str(tmp_path / "results.json")])
    page = (tmp_path / "kernels.md").read_text()
    assert "| swiglu/3x5 | 10.0 | 8.0 | 1.25 |" in page and "| swiglu/3x5 | 10.0 | 20.0 | 0.50 |" in page

    sabotage(monkeypatch, "autotuned", functools.partial(lambda inputs: [torch.zeros(3)], []))
    assert run("sum_rows", "--autotune")[0] == 1


def test_verdicts_on_fused_products():
    def case(name, us, calls):
        cells = {"unfused": {"us": 100, "library_calls": 1}, "fusionfe": {"us": us, "library_calls": calls}}
        return {"name": name, "cells": cells}

    def verdicts(*cases):
        return [(verdict.state, verdict.detail) for verdict in variants.judge(cases)]

    passing = [("PASS", "2 measured"), ("PASS", "1 of 2"), ("PASS", "1.25x")]
    assert verdicts(case("a", 80, 0), case("b", 102, 1)) == passing
    failing = [("FAIL", "a"), ("FAIL", "1 of 3"), ("FAIL", "0.96x")]
    assert verdicts(case("a", 104, 0), case("b", 100, 1), case("c", 50, 1)) == failing


def test_no_case_starts_after_the_time_limit(run):
    assert run("--seconds", "-1") == (0, [])


def test_a_process_that_gets_nowhere_is_not_started_for_ever(run, monkeypatch):
    monkeypatch.setattr(timing, "copy_bandwidth", lambda: os._exit(3))
    with pytest.raises(RuntimeError, match="status 3"):
        run()


@pytest.mark.parametrize("arguments", [["nothing"], ["("], ["--peers", "xla"], ["--repeats", "0"]])
def test_bad_arguments(run, arguments):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)


def test_each_inductor_variant_compiles_every_shape(monkeypatch):
    compiled = []

    def backend(wrapper, graph, inputs, **keywords):
        compiled.append(wrapper.config.get("coordinate_descent_tuning", False))
        return graph

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", backend)
    shapes = range(2, 12)  # more than dynamo's recompile limit
    for width in shapes:
        workload = simple.SwiGlu((2, width))
        for name in ("inductor", "tuned"):
            implementations.prepare(name, workload, workload.inputs("cpu"))()
    assert compiled == [False, True] * len(shapes)


def test_host(tmp_path):
    assert host.main(["--peers", "eager", "--calls", "1", "--out", str(tmp_path)], device="cpu") == 0
    times = json.loads((tmp_path / "host.json").read_text())
    assert list(times) == ["fusionfe", "eager", "fusionfe, recorded again"]
    assert min(times.values()) > 0


@pytest.fixture
def results():
    """A full run that meets every criterion."""

    def case(workload):
        times = {"fusionfe": 100.0, "eager": 1234.5, "inductor": 150.0}
        times |= {"tuned": 140.0, "nvfuser": 130.0} if workload.target else {}
        cells = {name: {"us": us, "first_call_s": 0.5} for name, us in times.items()}
        cells["fusionfe"] |= {"launches": 1, "library_calls": 0}
        facts = {key: getattr(workload, key) for key in measure.FACTS}
        return facts | {"floor_us": 99.0, "cells": cells}

    cases = [case(workload) for workload in workloads.MAIN + workloads.SECOND]
    return {
        "device": "NVIDIA H100 80GB HBM3",
        "torch": "2.11",
        "bandwidth": 3e12,
        "repeats": 21,
        "cases": cases,
    }


@pytest.mark.parametrize(
    ("prefix", "name", "change", "states"),
    [
        ("swiglu", "fusionfe", {}, "PPPPPPP"),
        ("swiglu", "fusionfe", {"us": 102.0}, "PFPPPPP"),
        ("swiglu", "nvfuser", {"us": 97.2}, "PPPPPPP"),
        ("swiglu", "nvfuser", {"us": 97.0}, "PPFPPPP"),
        ("swiglu", "nvfuser", {"us": None, "error": "failed"}, "PP?PPPP"),
        ("swiglu", "fusionfe", {"us": None, "error": "wrong"}, "FFFFFPP"),
        ("swiglu", "fusionfe", {"library_calls": 1, "launches": 3}, "PPPFPPP"),
        ("batch_norm_relu", "fusionfe", {"launches": 3}, "PPPPFPP"),
        ("", "fusionfe", {"us": 126.0}, "FFPPPFP"),
        ("sum_middle", "eager", {"us": 86.2}, "PPPPPPP"),
        ("sum_middle", "eager", {"us": 86.0}, "PPPPPPF"),
    ],
)
def test_verdicts(results, prefix, name, change, states):
    for case in results["cases"]:
        if case["name"].startswith(prefix):
            case["cells"][name] |= change
    letters = {"PASS": "P", "FAIL": "F", "PARTIAL": "?"}
    assert "".join(letters[verdict.state] for verdict in verdicts.judge(results)) == states


def test_the_table_of_a_full_run_is_compact(results):
    for case in results["cases"]:
        case["cells"]["eager"] = {"error": "failed: " + "long\n" * 100}
    text = report.text(results)
    assert len(text) < 12_000
    assert max(map(len, text.splitlines())) < 130
    assert "tuned 0.50 s" in text


def test_publish(results, tmp_path):
    results["cases"][0]["cells"]["tuned"]["us"] = 80.0
    (tmp_path / "results.json").write_text(json.dumps(results))
    publish.main([str(tmp_path / "results.json")])
    markdown = (tmp_path / "kernels.md").read_text()
    assert (
        "| bias_gelu | 16384x4096 | 99.0 | 100 | 1234 | 150 | **80.0** | 130 | 99% | 95% | 0.80 | 1 |"
        in markdown
    )
    assert "best peer: bias_gelu/16384x4096 (25.0%)." in markdown
    assert ElementTree.parse(tmp_path / "kernels.svg").getroot().tag.endswith("svg")
