"""Turns a state's paths and guards into one Python function, which is all that a warm call runs of them."""

import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

from fusionfe.prims.tracing.state import MISSING, Path, State

_CODE = (FunctionType, BuiltinFunctionType, type, property, staticmethod, classmethod)
_TEMPLATE = """
def reader(fn, args, kwargs):
    try:
        {}
    except (LookupError, AttributeError, ValueError):  # A path leads nowhere.
        return None
"""


def _is_installed_code(path: Path) -> bool:
    """A function or class that is a global or a class member in an installed package.

    A model of transformers reaches thousands, and checking that none was patched would take milliseconds.
    """
    root = path.parent
    if (
        root is None
        or root.parent
        or not isinstance(root.key, (dict, type))
        or not isinstance(path.value, _CODE)
    ):
        return False
    name = root.value.get("__name__") if isinstance(root.value, dict) else root.value.__module__
    file = getattr(sys.modules.get(str(name)), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file


def _checked(state: State, wanted: list[Path]) -> list[Path]:
    skipped: set[Path] = set()
    for path in state.paths:
        if path.parent in skipped or _is_installed_code(path):
            skipped.add(path)
    needed: set[Path] = set()
    stack = [
        *wanted,
        *(path for path in state.paths if (path.guards or path.same_as) and path not in skipped),
    ]
    while stack:
        if (path := stack.pop()) not in needed:
            needed.add(path)
            stack += filter(None, (path.parent, path.same_as))
    return [path for path in state.paths if path in needed]


def compile_reader(state: State, wanted: list[Path], distinct: list[Path]) -> Callable[..., Any]:
    """A function of `fn`, `args` and `kwargs`. It gives the values at `wanted`, or None if a guard fails."""
    scope: dict[str, Any] = {"MISSING": MISSING, "get": dict.get}
    paths = _checked(state, wanted)
    names = {path: f"v{position}" for position, path in enumerate(paths)}
    distinct = [path for path in distinct if path in names]

    def source(text: str, path: Path | None, constants: Any) -> str:
        keys = [f"c{len(scope) + position}" for position in range(len(constants))]
        scope.update(zip(keys, constants))  # The user's keys and values never become source text.
        return text.format(v=names.get(path), c=keys)  # type: ignore[arg-type]

    lines = []
    for path in paths:
        lines.append(f"{names[path]} = {source(path.step, path.parent, [path.key])}")
        conditions = [source(condition, path, constants) for condition, constants in path.guards]
        lines += [f"if not ({condition}): return None" for condition in conditions]
    lines += [f"if {names[x]} is not {names[x.same_as]}: return None" for x in paths if x.same_as]
    if len(distinct) > 1:
        ids = ", ".join(f"id({names[path]})" for path in distinct)
        lines.append(f"if len({{{ids}}}) != {len(distinct)}: return None")
    lines.append(f"return [{', '.join(names[path] for path in wanted)}]")
    exec(_TEMPLATE.format("\n        ".join(lines)), scope)
    return scope.pop("reader")
