"""`python -m fusionfe`."""

import torch

import fusionfe
from fusionfe import __main__ as doctor


def test_it_runs_a_kernel(capsys):
    assert doctor.main() == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and "matches torch" in printed
    assert printed.split()[:2] == ["fusionfe", fusionfe.__version__]


def test_it_says_how_to_mend_what_is_missing(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSIONFE_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(doctor, "emulator_available", lambda: False)
    monkeypatch.setattr(doctor, "_version", {"cuda-bindings": "13.0.1"}.get)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert doctor.main() == 0
    printed = " ".join(capsys.readouterr().out.split())
    for advice in ("cuda-bindings==12.*", "nvidia-smi", "g++", "[notebook]", "Set FUSIONFE_CACHE_DIR"):
        assert advice in printed


def test_a_wrong_result_fails(monkeypatch, capsys):
    monkeypatch.setattr(doctor.FusionDefinition, "execute", lambda self, inputs, backend: inputs)
    assert doctor.main() == 1
    assert "FAILED" in capsys.readouterr().out
