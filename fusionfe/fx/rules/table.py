"""The table of lowering rules.

A rule takes a `Result`, then the op's arguments with a `Value` for each tensor. It returns a value, or a
sequence of them for an op with several results. It need not convert or broadcast them to what was traced.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fusionfe import torch_private
from fusionfe.fx.traced import Size, shape_of
from fusionfe.fx.values import Recorder

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Result:
    """What the op gave when it was traced. `shape` and `dtype` are those of its first result."""

    recorder: Recorder
    traced: Any

    @property
    def _first(self) -> torch.Tensor:
        return self.traced if isinstance(self.traced, torch.Tensor) else self.traced[0]

    @property
    def shape(self) -> tuple[Size, ...]:
        return shape_of(self._first)

    @property
    def dtype(self) -> torch.dtype:
        return self._first.dtype


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    # Takes the op's traced arguments. It returns why the rule does not cover them, or None if it does.
    unless: Callable[..., str | None] | None
    # Whether the result shares the first argument's storage.
    is_view: bool


_RULES: dict[Any, Rule] = {}


def rule(
    names: str = "", *, unless: Callable[..., str | None] | None = None, is_view: bool = False
) -> Callable[[Function], Function]:
    """Register a rule for ops (`aten.add`) or single overloads (`aten.max.dim`), separated by spaces.

    A rule is also an op itself: a graph rewrite may make it the target of a node.
    """

    def register(lower: Function) -> Function:
        _RULES.update(dict.fromkeys([lower, *names.split()], Rule(lower, unless, is_view)))
        return lower

    return register


@functools.lru_cache(maxsize=4096)
def rule_for(target: Any) -> Rule | None:
    if torch_private.is_higher_order_op(target):
        return _RULES.get(f"higher_order.{target.__name__}")
    if not torch_private.is_op_overload(target):
        return _RULES.get(target)
    if torch_private.has_out_argument(target):
        return None
    name = str(target)
    return _RULES.get(name) or _RULES.get(name.rpartition(".")[0])


def ruled_ops(namespace: str) -> set[str]:
    """The names, such as `add`, of the namespace's ops that have a rule for some overload."""
    return {
        name.split(".")[1] for name in _RULES if isinstance(name, str) and name.startswith(f"{namespace}.")
    }
