"""The notebooks and the code in the debugging guide run, and the notebooks are kept with their outputs."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("FUSIONFE_BACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)

    def shown():
        """A display that raises only prints its traceback, and falls back to text."""
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return sum("text/html" in output.get("data", ()) for output in outputs)

    kept = shown()
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert shown() == kept > 0


def test_debugging_guide(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/debugging.md").read_text("utf-8"), re.DOTALL)
    exec("\n".join(blocks), {})
    assert (tmp_path / "report.html").exists()
