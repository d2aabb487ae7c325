import os
import subprocess
import sys
from pathlib import Path

from tests.dsl.test_manual import code_of

ROOT = Path(__file__).parents[1]


def test_the_demo_runs_and_says_where():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "examples/demo.py"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "unning" in done.stdout.splitlines()[0]
    assert "__global__" in done.stdout and "match eager" in done.stdout


def test_the_readme_runs():
    exec(code_of(ROOT / "README.md"), {})
