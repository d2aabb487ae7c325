"""nvFuser's names, through `install()` and through the command."""

import importlib
import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import fusionfe.compat
from fusionfe.compat.__main__ import main
from fusionfe.executor.runtime import emulator_available
from tests.dsl.test_manual import MANUAL, code_of

SCRIPTS = sorted((Path(__file__).parent / "scripts").glob("*.py"))
MODULES = """nvfuser nvfuser._C nvfuser.pytorch_utils nvfuser.nvfuser_version nvfuser.benchmark_utils
    nvfuser.contrib.nn nvfuser.contrib.nn.normalization nvfuser_direct nvfuser_direct.pytorch_utils
    nvfuser_direct.nvfuser_direct_version nvfuser_direct.benchmark_utils nvfuser_direct.multidevice
    nvfuser_direct.ops torch._C._nvfuser"""


def command(*arguments):
    environment = dict(os.environ, PYTHONPATH=str(Path(fusionfe.__file__).parents[1]))
    if not torch.cuda.is_available() and emulator_available():
        environment["FUSIONFE_BACKEND"] = "emulator"
    arguments = [sys.executable, "-m", "fusionfe.compat", *arguments]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script_of_each_generation(script):
    done = command(script)
    assert (done.returncode, done.stdout) == (0, "fusions: 1\n"), done.stderr


def test_module_gets_its_arguments_and_its_children_get_the_names(tmp_path, monkeypatch):
    child = "import nvfuser.contrib.nn as m, torch; print(m.__name__, torch.cuda.is_initialized())"
    (tmp_path / "parent.py").write_text(
        f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}])\n"
        "print(__name__, sys.argv[1:])\nsys.exit(3)"
    )
    monkeypatch.chdir(tmp_path)
    done = command("-m", "parent", "-h", "x")
    assert (done.returncode, done.stdout) == (3, "nvfuser.contrib.nn False\n__main__ ['-h', 'x']\n"), (
        done.stderr
    )


@pytest.mark.parametrize("arguments", [[], ["-m"], ["no/such/script.py"]])
def test_bad_command(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage:" in capsys.readouterr().err


def test_names_come_and_go(no_names):
    path = list(sys.path)
    with fusionfe.compat.install():
        with fusionfe.compat.install():
            pass
        for name in MODULES.split():
            assert importlib.import_module(name) and importlib.util.find_spec(name)
        assert torch._C._nvfuser.DataType is fusionfe.DataType
    assert sys.path == path and not hasattr(torch._C, "_nvfuser")
    assert not {"nvfuser", "nvfuser.contrib", "nvfuser_direct", "torch._C._nvfuser"} & sys.modules.keys()


def test_too_late(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfuser_direct", types.ModuleType("nvfuser_direct"))
    with pytest.raises(RuntimeError, match="already imported"):
        fusionfe.compat.install()


def test_older_spellings_stay_out_of_the_core(names):
    fd = fusionfe.FusionDefinition()
    x = fd.define_tensor([-1])
    assert not any(map(hasattr, (fd, fd, fd.ops, x), ("define_constant", "segment", "view", "index")))
    with pytest.raises(TypeError):
        fd.ops.sum(x, axes=[0])


def test_version(direct, nvfuser):
    from nvfuser_direct.nvfuser_direct_version import Version
    from packaging import version as packaging

    found = direct.version()
    assert isinstance(found, str) and found is nvfuser.__version__
    assert found == "0.2.36" and found == "0.2.36.0+git7e04d26" and found != "0.2.3"
    assert "0.2.4" < found < Version("0.10") and found > "0.2.36.dev1"
    assert found >= packaging.Version("0.2.34") and not found <= packaging.Version("0.2.34")


def test_what_is_unsupported_imports_and_raises_on_use(direct):
    from nvfuser_direct import KernelExecutor, ParallelType, execute_with_dtensors, idm, multidevice

    assert ParallelType.mesh_x is ParallelType.mesh_x
    with direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1])
    for feature, use in [
        ("manual scheduling", KernelExecutor),
        ("manual scheduling", lambda: fd.sched.inline_most()),
        ("manual scheduling", lambda: x.split(0, 4)),
        ("manual scheduling", lambda: fd.manual_execute([])),
        ("multi-GPU", lambda: multidevice.DeviceMesh([0])),
        ("multi-GPU", lambda: execute_with_dtensors(fd, [])),
        ("introspection", lambda: idm.IdModel(fd.fusion)),
        ("CUTLASS", lambda: direct.nvf_cutlass.nvfp4_scaled_mm()),
        ("grouped_block", lambda: direct.FusionDefinition().ops.nv_grouped_block_quantize(x)),
    ]:
        with pytest.raises(NotImplementedError, match=feature):
            use()


def test_code_of_the_page_on_moving_over(names, device):
    with torch.device(device):
        exec(code_of(MANUAL.with_name("nvfuser.md")), {})
