"""The text that docs/architecture.md shows for each stage is what the compiler prints.

`python -m tests.explain.test_architecture` writes it anew.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/architecture.md"
SHOWN = re.compile(r"(<!-- ([\w ]+) -->\n```text\n).*?```", re.DOTALL)


def current_page():
    text, scope = PAGE.read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], scope)
    stages = scope["stages"]
    assert [stage for _, stage in SHOWN.findall(text)] == list(stages)
    stages["CUDA"] = stages["CUDA"][stages["CUDA"].index('extern "C"') :]
    return SHOWN.sub(lambda match: f"{match[1]}{stages[match[2]].rstrip()}\n```", text)


def test_the_stages_are_current():
    assert PAGE.read_text("utf-8") == current_page()


def test_the_files_that_the_manual_names_exist():
    files = [
        f"/{path.relative_to(ROOT)}"
        for top in ("fusionfe", "tests", "examples")
        for path in (ROOT / top).rglob("*.*")
    ]
    for page in set(PAGE.parent.glob("*.md")) - {PAGE.with_name("nvfuser.md")}:  # That names nvFuser's too.
        for name in re.findall(r"`([\w/]+\.(?:py|cuh))`", page.read_text("utf-8")):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name} names {name}"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
