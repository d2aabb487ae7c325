"""Our own faults say so, carry a script that repeats them, and leave the definition usable."""

from pathlib import Path

import pytest
import torch

from fusionfe import FusionDefinition, InternalError
from fusionfe.executor import dispatch, pipeline
from fusionfe.executor.codegen.cuda import _Renderer
from fusionfe.executor.runtime import emulator_available

pytestmark = pytest.mark.skipif(not emulator_available(), reason="needs a C++ compiler")


def definition(length=1):
    dispatch._default_executor.cache_clear()
    with FusionDefinition() as fd:
        x, y, scale = fd.define_tensor([-1]), fd.define_tensor([-1]), fd.define_scalar()
        for _ in range(length):
            y = y * scale
        fd.ops.copy_to(x, y)
    return fd


def break_a_pass(patch):
    patch.setattr(pipeline, "segment", lambda *_: {}["missing"])


def _edit_source(patch, old, new):
    source = _Renderer.source
    patch.setattr(_Renderer, "source", lambda *args: source(*args).replace(old, new))


def break_the_source(patch):
    _edit_source(patch, "threadIdx", "no_such_name")


def break_the_kernel(patch):
    _edit_source(patch, "= threadIdx.x,", "= threadIdx.x - 99,")


@pytest.mark.parametrize("damage", [break_a_pass, break_the_source, break_the_kernel])
def test_script_repeats_the_fault(damage):
    fd, base = definition(), torch.arange(12.0)
    with pytest.MonkeyPatch.context() as patch:
        damage(patch)
        with pytest.raises(InternalError, match="bug in fusionfe, not in your program") as caught:
            fd.execute([base[1:9], base[2:10], 2.0], "emulator")
        assert caught.value.repro in str(caught.value)
        with pytest.raises(InternalError) as again:
            exec(caught.value.repro, {})
        assert again.value.repro == caught.value.repro
    exec(caught.value.repro, {})
    if damage is not break_the_kernel:
        assert torch.equal(base, torch.arange(12.0))
        fd.execute([base[1:9], base[2:10], 2.0], "emulator")
        assert base[1:9].tolist() == list(range(4, 20, 2))


def test_long_script_goes_to_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    break_a_pass(monkeypatch)
    with pytest.raises(InternalError) as caught:
        definition(100).execute([torch.ones(3), torch.ones(3), 2.0], "emulator")
    assert Path(str(caught.value).splitlines()[-1]).read_text() == caught.value.repro


def test_misuse_and_lack_of_memory_are_not_called_bugs(monkeypatch):
    fd, x = definition(), torch.ones(3)
    with pytest.raises(RuntimeError, match=r"(?s)cannot write sizes.*test_failure.py") as caught:
        fd.execute([x, torch.ones(4), 2.0], "emulator")
    assert not isinstance(caught.value, InternalError)

    def exhausted(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(pipeline, "load_best", exhausted)
        fd.execute([x, torch.ones(3), 2.0], "emulator")
    fd.execute([x, torch.ones(3), 2.0], "emulator")
    assert x.tolist() == [2, 2, 2]
