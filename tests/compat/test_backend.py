"""`backend="nvfuser"` without the real nvFuser: fusionfe's own DSL receives the translated calls."""

import sys

import pytest
import torch

import fusionfe
from fusionfe import DataType, FusionDefinition
from fusionfe.executor import nvfuser
from tests.samples import assert_same


@pytest.fixture
def translated(monkeypatch):
    monkeypatch.setattr(nvfuser, "real_nvfuser", lambda: fusionfe)
    return lambda fd: nvfuser.translate.__wrapped__(fd.program)


def test_ops_that_nvfuser_lacks_are_spelt_in_those_it_has(translated):
    with FusionDefinition() as fd:
        ops, x, n = fd.ops, fd.define_tensor([-1, -1]), fd.define_tensor([-1], dtype=DataType.Int32)
        before = x + 1
        ops.copy_to(x, n // -3)
        results = [before, x, ops.clone(x), before // 0.3, ops.add_alpha(n, n, 2), ops.sub_alpha(x, n, 0.5)]
        results += [ops.strided_slice(before, [-2, 0], [9, -1], [1, 1]), ops.iota(3, 1, 2, DataType.Float)]
        for result in results:
            fd.add_output(result)
    theirs = translated(fd)
    lacking = {"copy_to", "floordiv", "clone", "add_alpha", "sub_alpha", "strided_slice"}
    assert lacking.isdisjoint(record.op for record in theirs.program.records)
    x, n = torch.randn(3, 8), torch.arange(-4, 4, dtype=torch.int32)
    for got, want in zip(*(d.execute([x.clone(), n], "reference") for d in (theirs, fd)), strict=True):
        assert_same(got, want)


def test_write_through_a_view_is_refused(translated):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.ops.copy_to(fd.ops.permute(x, [1, 0]), x)
    with pytest.raises(NotImplementedError, match=f"writes to a view.*\n.*{__file__}"):
        translated(fd)


def test_real_one_is_found_behind_ours(names, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "_real_nvfuser_direct", raising=False)
    monkeypatch.setattr(sys, "path", [fusionfe.compat.NAMES_FOLDER])
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([]))
    with pytest.raises(ImportError, match="`nvfuser` extra"):
        fd.execute([torch.ones(())], "nvfuser")

    package = tmp_path / "nvfuser_direct"
    package.mkdir()
    (package / "__init__.py").write_text("from .part import IS_REAL")
    (package / "part.py").write_text("IS_REAL = True")
    sys.path.append(str(tmp_path))
    try:
        assert nvfuser.real_nvfuser().IS_REAL and not hasattr(sys.modules["nvfuser_direct"], "IS_REAL")
    finally:
        del sys.modules["_real_nvfuser_direct"], sys.modules["_real_nvfuser_direct.part"]
