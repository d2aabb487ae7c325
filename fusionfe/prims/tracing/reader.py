"""Turns a state's paths and guards into one Python function, which is all that a warm call runs of them."""

from collections.abc import Callable
from typing import Any

from fusionfe.prims.tracing.state import MISSING, Path, State

_TEMPLATE = """
def reader(fn, args, kwargs):
    try:
        {}
    except (LookupError, AttributeError, ValueError):  # A path leads nowhere.
        return None
"""


def compile_reader(state: State, wanted: list[Path], distinct: list[Path]) -> Callable[..., Any]:
    """A function of `fn`, `args` and `kwargs`. It gives the values at `wanted`, or None if a guard fails."""
    scope: dict[str, Any] = {"MISSING": MISSING, "get": dict.get}
    names = {path: f"v{position}" for position, path in enumerate(state.paths)}

    def source(text: str, path: Path | None, constants: Any) -> str:
        keys = [f"c{len(scope) + position}" for position in range(len(constants))]
        scope.update(zip(keys, constants))  # The user's keys and values never become source text.
        return text.format(v=names.get(path), c=keys)  # type: ignore[arg-type]

    lines = []
    for path in state.paths:
        lines.append(f"{names[path]} = {source(path.step, path.parent, [path.key])}")
        conditions = [source(condition, path, constants) for condition, constants in path.guards]
        lines += [f"if not ({condition}): return None" for condition in conditions]
    lines += [f"if {names[x]} is not {names[x.same_as]}: return None" for x in state.paths if x.same_as]
    if len(distinct) > 1:
        ids = ", ".join(f"id({names[path]})" for path in distinct)
        lines.append(f"if len({{{ids}}}) != {len(distinct)}: return None")
    lines.append(f"return [{', '.join(names[path] for path in wanted)}]")
    exec(_TEMPLATE.format("\n        ".join(lines)), scope)
    return scope.pop("reader")
