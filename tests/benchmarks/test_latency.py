"""The benchmark of host-bound models, on tiny ones and in one process."""

import json

import pytest
import torch

from benchmarks import latency


def test_a_model_is_checked_and_timed(monkeypatch, tmp_path, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setattr(latency, "run_jobs", lambda jobs, _: {name: job()() for name, job in jobs.items()})
    small = ["--small", "--device", "cpu", "--steps", "1", "--out", str(tmp_path)]
    assert latency.main(["decode_b1", "--modes", "default", "--compilers", "fusionfe", *small]) == 0
    torch.compiler.reset()
    cell = json.loads((tmp_path / "latency.json").read_text())["decode_b1 default"]["fusionfe"]
    assert len(cell["runs"]) == latency.RUNS and cell["gap"] < latency.TOLERANCE
    assert "decode_b1 default: fusionfe" in capsys.readouterr().out


def test_a_miss_and_a_wrong_result_are_said():
    cells = {"fusionfe": {"ms": 0.9, "gap": 0.5}, "inductor": {"ms": 1.0, "gap": 0.0}}
    assert "(WRONG by 50.0%)" in latency.describe("bert_b1 default", cells)
    assert "0.900 (MISSES 0.85)" in latency.describe("bert_b1 default", cells)
    assert "0.900 (meets 1.0)" in latency.describe("bert_b1 reduce-overhead", cells)
