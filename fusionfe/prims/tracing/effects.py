"""What a traced function returned and assigned, as templates that each call fills with its own tensors."""

import enum
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.fx.traced import SYMBOLIC
from fusionfe.prims.tracing.names import variable
from fusionfe.prims.tracing.state import MISSING, Path, State, is_open, is_plain, read

# It takes the values that the reader gave, the graph's results, and the objects made so far in this call.
Template = Callable[[list[Any], Any, dict[int, Any]], Any]


class Templates:
    """`wanted` grows by the paths that the templates need, and `outputs` by the graph's results."""

    def __init__(self, state: State, wanted: list[Path], inputs: dict[int, Path]) -> None:
        self.wanted = {path: position for position, path in enumerate(wanted)}
        self.outputs: list[Any] = []
        self.tensors_seen = 0
        self._state = state
        self._inputs = inputs  # by the id of the fake tensor
        self._done: dict[int, tuple[Any, Template, bool]] = {}
        self._begun: set[int] = set()

    def at(self, path: Path) -> Template:
        position = self.wanted.setdefault(path, len(self.wanted))
        return lambda given, outputs, made: given[position]

    def of(self, value: Any) -> Template:
        if is_plain(value) or value is MISSING or isinstance(value, (type, enum.Enum)):
            return _constant(value)
        if id(value) not in self._done:
            before = self.tensors_seen
            self._done[id(value)] = value, self._new(value), self.tensors_seen > before
        _, template, has_tensors = self._done[id(value)]
        self.tensors_seen += has_tensors
        return template

    def _new(self, value: Any) -> Template:
        self.tensors_seen += isinstance(value, (torch.Tensor, *SYMBOLIC))
        if path := self._inputs.get(id(value)) or self._state.first.get(id(value)):
            return self.at(path)
        if isinstance(value, torch.Tensor) and not torch_private.fake_mode_of(value):
            return self.at(self._state.pin(value))
        if isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return self._output(value)
        if id(value) not in self._begun:  # Otherwise it contains itself.
            self._begun.add(id(value))
            if template := self._container(value):
                return _once(id(value), template)
        # This very object serves one call. Any fake tensor in it will be found alive, and made real.
        self._state.give_up(f"it returns or stores a new {type(value).__name__}")
        return _constant(value)

    def _output(self, value: Any) -> Template:
        position = len(self.outputs)
        self.outputs.append(value)
        if isinstance(value, torch.nn.Parameter):
            trains = value.requires_grad
            return _once(
                id(value), lambda given, outputs, made: torch.nn.Parameter(outputs[position], trains)
            )
        return lambda given, outputs, made: outputs[position]

    def _container(self, value: Any) -> Template | None:
        kind = type(value)
        if kind in (tuple, list, torch.Size):
            members = [self.of(item) for item in value]
            return lambda *call: kind([item(*call) for item in members])
        if kind is dict:
            entries = [(self.of(key), self.of(item)) for key, item in value.items()]
            return lambda *call: {key(*call): item(*call) for key, item in entries}
        if not is_open(kind) and not isinstance(value, (tuple, dict, set, frozenset, slice)):
            return None
        try:
            make, args, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
        except Exception:  # It cannot be copied, and each class has its own way to say so.
            return None
        parts = self.of([args, state, list(items or ()), list(pairs or ())])
        return lambda *call: _rebuilt(make, *parts(*call))


def _constant(value: Any) -> Template:
    return lambda given, outputs, made: value


def _once(key: int, template: Template) -> Template:
    """An object that is both returned and stored must be one object."""

    def make(given: list[Any], outputs: Any, made: dict[int, Any]) -> Any:
        if key not in made:
            made[key] = template(given, outputs, made)
        return made[key]

    return make


def _rebuilt(make: Any, args: Any, state: Any, items: list[Any], pairs: list[Any]) -> Any:
    """Follows pickle's protocol."""
    value = make(*args)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(value).update(attributes)
        for name, item in slots.items():
            object.__setattr__(value, name, item)
    for item in items:
        value.append(item)
    for key, item in pairs:
        value[key] = item
    return value


# Assignments


def set_item(holder: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


def set_attribute(holder: Any, name: str, value: Any) -> None:
    kind: Any = type if isinstance(holder, type) else object
    if value is MISSING:
        kind.__delattr__(holder, name)
    else:
        kind.__setattr__(holder, name, value)


def _refill(holder: Any, _: None, items: list[Any]) -> None:
    holder.clear()
    (holder.extend if isinstance(holder, (list, deque)) else holder.update)(items)


def _extend(holder: Any, _: None, items: list[Any]) -> None:
    holder.extend(items)


@dataclass
class Change:
    """`apply(holder, key, new)` makes it, for the holder at `path`."""

    path: Path
    apply: Callable[[Any, Any, Any], None]
    key: Any
    new: Any
    undo: Callable[[], None]
    is_tally: bool = False  # of a counter or a log that the code never reads
    is_repeated: bool = False  # by every call, even if it assigns no tensor


class Snapshot:
    """Shallow copies of a state's holders, from before the function runs."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._before = {path: self._contents(path) for path in state.holders}

    def _contents(self, path: Path) -> Any:
        holder, attributes = path.value, self._state.holders[path]
        if attributes is not None:
            return {name: read(holder, name) for name in attributes}
        if path in self._state.globals:
            return {name: holder.get(name, MISSING) for name in self._state.globals[path]}
        return dict(holder.items()) if isinstance(holder, dict) else list(holder)

    def changes(self) -> list[Change]:
        found: list[Change] = []
        for path, before in self._before.items():
            after = self._contents(path)
            if isinstance(before, dict):
                for key in before | after:
                    new = after.get(key, MISSING)
                    if new is not before.get(key, MISSING) and not isinstance(
                        new, ModuleType
                    ):  # An import stays.
                        found.append(self._assignment(path, key, before, new))
            elif len(before) != len(after) or not _begins_with(after, before):
                found.append(self._update(path, before, after))
        return found

    def _assignment(self, path: Path, key: Any, before: dict[Any, Any], new: Any) -> Change:
        holder, state = path.value, self._state
        apply = set_item if state.holders[path] is None else set_attribute

        def undo() -> None:
            apply(holder, key, before.get(key, MISSING))
            if new is MISSING and apply is set_item and path not in state.globals:  # Restores the order.
                _refill(holder, None, [(k, holder[k]) for k in before | holder if k in holder])

        if path.name:  # a container or a cell
            is_read = state.is_read(path)
        else:
            is_read = path.is_argument or state.reads(variable(key) if path in state.globals else key)
        return Change(path, apply, key, new, undo, not is_read, isinstance(before.get(key), torch.Tensor))

    def _update(self, path: Path, before: list[Any], after: list[Any]) -> Change:
        holder, is_tally = path.value, not self._state.is_read(path)
        if isinstance(holder, (list, deque)) and _begins_with(after, before):
            apply, new = _extend, after[len(before) :]
        elif is_tally and isinstance(holder, deque):  # It is full, so appending has pushed items out.
            apply, new = (
                _extend,
                after[next(n for n in range(len(after))[::-1] if _ends_with(before, after[:n])) :],
            )
        else:
            apply, new = _refill, after
        return Change(path, apply, None, new, lambda: _refill(holder, None, before), is_tally)


def _begins_with(items: list[Any], start: list[Any]) -> bool:
    return len(items) >= len(start) and all(a is b for a, b in zip(items, start))


def _ends_with(items: list[Any], end: list[Any]) -> bool:
    return _begins_with(items[::-1], end[::-1])
