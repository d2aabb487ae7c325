"""Generates the Python function that runs a host program."""

import keyword
from collections.abc import Callable, Iterable
from typing import Any

from fusionfe.fx.host import Host, Kind, Step, Variable

Program = Callable[[list[Any]], Any]
"""A function of one list of arguments, which it empties so that each is freed after its last use."""


def runner_for(host: Host) -> Program:
    scope: dict[str, Any] = {str(name): value for name, value in host.constants.items()}
    lines = [f"[{', '.join(host.inputs)}] = arguments", "arguments.clear()"]

    def text(value: Any) -> str:
        if isinstance(value, Variable):
            return value
        if isinstance(value, dict):
            return f"{{{', '.join(f'{text(key)}: {text(item)}' for key, item in value.items())}}}"
        if isinstance(value, (list, tuple)):
            items = "".join(f"{text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if type(value) in (int, bool, type(None)):
            return repr(value)
        scope[name := f"c{len(scope)}"] = value
        return name

    def free(variables: Iterable[Variable], number: int) -> None:
        if dead := [x for x in variables if host.last_uses[x] == number]:
            lines.append(f"del {', '.join(dead)}")

    def call(step: Step) -> str:
        named = [
            f"**{text({name: x})}" if keyword.iskeyword(name) else f"{name}={text(x)}"
            for name, x in step.kwargs.items()
        ]
        return f"{text(step.target)}({', '.join([*map(text, step.args), *named])})"

    free(host.inputs, -1)
    for number, step in enumerate(host.steps):
        if step.kind is Kind.FUSED:  # The list is the only owner of each input that is not needed again.
            lines.append(f"result = {text(list(step.args))}")
            free(step.reads, number)
            lines.append(f"result = {text(step.target)}(result)")
        else:
            lines.append(f"result = {call(step)}")
            free(step.reads, number)
        lines += [f"{x} = result{'' if i is None else [i]}" for i, x in step.results.items()]
        lines.append("del result")
        free(step.results.values(), number)
    lines.append(f"return {text(host.outputs)}")
    source = "\n    ".join(["def run(arguments):", *lines])
    exec(compile(source, "<fusionfe graph>", "exec"), scope)
    return scope.pop("run")
