import os
import time

from benchmarks.turns import side_by_side


def append_to(path, name, alone):
    """One job keeps writing. The other watches the file in its turn, and then lets the first one end."""
    if name == "dies":
        os._exit(1)
    if name == "writes":
        while not path.with_suffix(".end").exists():
            with path.open("a") as file:
                file.write("x")
        return "written"
    while not path.exists():
        time.sleep(0.01)
    with alone():
        time.sleep(0.1)
        before = path.stat().st_size
        time.sleep(0.1)
        grown = path.stat().st_size - before
    path.with_suffix(".end").touch()
    return grown


def test_other_jobs_pause_during_a_turn(tmp_path):
    jobs = [(tmp_path / "log", name) for name in ("writes", "dies", "watches")]
    results = {name: result for (_, name), result in side_by_side(append_to, jobs, 2)}
    assert results == {"writes": "written", "dies": None, "watches": 0}
