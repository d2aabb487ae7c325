"""What the host does for a traced graph, as plain data: definitions, and the eager calls between them."""

import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusionfe.definition import FusionDefinition
from fusionfe.executor.dispatch import executor_for
from fusionfe.fx.recording import blame
from fusionfe.options import CompilerOptions
from fusionfe.records.program import RecordError


class Variable(str):
    """The name of an input, a constant or a step's result. It is an identifier."""

    __slots__ = ()


class Kind(enum.Enum):
    NUMBER = enum.auto()  # It depends only on numbers, sizes and strides.
    VIEW = enum.auto()  # Its place in its first operand depends only on numbers, sizes and strides.
    FUSED = enum.auto()  # The target, such as a `Fused`, takes the args as one list, which it empties.
    CALL = enum.auto()


@dataclass(frozen=True, eq=False)
class Step:
    kind: Kind
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: Mapping[int | None, Variable] = field(default_factory=dict)  # by index, or None for the whole
    writes: tuple[Variable, ...] = ()
    devices: frozenset[torch.device] = frozenset()  # where it works, as traced
    op: str = ""
    line: str = ""  # of the traced program
    makes_unknown_size: bool = False  # one that depends on a tensor's contents

    @functools.cached_property
    def reads(self) -> list[Variable]:
        return list(dict.fromkeys(variables_in([self.args, self.kwargs])))


@dataclass(frozen=True, eq=False)
class Host:
    inputs: tuple[Variable, ...]
    constants: Mapping[Variable, Any]
    steps: tuple[Step, ...]
    outputs: Any  # variables and literals, in containers

    @functools.cached_property
    def last_uses(self) -> dict[Variable, int]:
        """The number of the last step that needs each variable. It is -1 for an unused input."""
        last = dict.fromkeys(self.inputs, -1)
        for number, step in enumerate(self.steps):
            last.update(dict.fromkeys([*step.reads, *step.results.values()], number))
        return last | dict.fromkeys([*variables_in(self.outputs), *self.constants], len(self.steps))

    def take(self, arguments: list[Any]) -> dict[Variable, Any]:
        """The values with which the first step starts. The list is emptied."""
        given = zip(self.inputs, arguments, strict=True)
        values = {**self.constants, **{name: x for name, x in given if self.last_uses[name] >= 0}}
        arguments.clear()
        return values

    def run_step(self, number: int, values: dict[Variable, Any]) -> None:
        """The slow way to run a program. It drops from `values` what is not needed again."""
        step = self.steps[number]
        args, kwargs = replace_leaves((list(step.args), step.kwargs), Variable, values.__getitem__)
        for name in step.reads:
            if self.last_uses[name] == number:
                del values[name]
        result = step.target(args) if step.kind is Kind.FUSED else step.target(*args, **kwargs)
        for index, name in step.results.items():
            if self.last_uses[name] > number:
                values[name] = result if index is None else result[index]

    def finish(self, first: int, values: dict[Variable, Any]) -> Any:
        """Runs the steps from `first` on."""
        for number in range(first, len(self.steps)):
            self.run_step(number, values)
        return replace_leaves(self.outputs, Variable, values.__getitem__)


def variables_in(value: Any) -> Iterator[Variable]:
    if isinstance(value, Variable):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from variables_in(item)


def replace_leaves(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """With plain containers, and `replace(x)` for each `x` of this type in them."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {key: replace_leaves(item, kind, replace) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [replace_leaves(item, kind, replace) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


class Fused:
    """Runs one definition on a list of inputs, which it empties. `calls` is as in `Recorded`."""

    def __init__(
        self,
        definition: FusionDefinition,
        calls: Sequence[tuple[str, str]],
        device: torch.device,
        options: CompilerOptions,
        examples: list[Any] | None,
    ) -> None:
        self.definition, self.calls, self.device = definition, calls, device
        self.examples = examples  # the numbers and `Outline`s that tracing saw, if it knew them all
        self.executor = executor_for(definition.program, options)

    def __call__(self, inputs: list[Any]) -> list[torch.Tensor]:
        try:
            return self.executor.run(inputs, None, self.device, consume=True)
        except RecordError as error:
            message = blame(error.reason, *self.calls[error.position])
            raise RecordError(message, error.position, error.reason) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.definition, self.calls, self.device, self.executor.options, self.examples)
