"""The objects that a call can reach, each known by its path from the function or the arguments.

The walk goes through containers, closures and bound methods, and through the attributes and globals that
the code on its way names. It leaves guards: conditions under which the objects at those paths, in a later
call, would give the same trace. A tensor is whatever lies at its path then, so nothing here keeps one alive.
"""

import enum
import functools
import random
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fusionfe import torch_private
from fusionfe.prims.tracing.names import is_library, names_in, variable

MISSING: Any = object()
PINNED = "{c[0]}()"  # the step to a tensor that is known only by a weak reference
_MOST_ITEMS = 4096  # A longer container is data, which would make every call slow to check.
_MOST_ARRAY_BYTES = 1 << 16
_PLAIN: tuple[type, ...] = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)
_CONTAINERS = (tuple, list, deque, dict, set, frozenset)
# Library classes that hold a user's settings or tensors. Others, such as locks and loggers, stay closed.
_OPEN_LIBRARIES = ("torch.nn.", "torch.optim.", "torch.distributions.", "torch.ao.", "torch.amp.")
_OPEN_LIBRARIES += ("types.", "argparse.", "collections.")  # type: ignore[assignment]
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NOT_CALLED = {*_CONSTRUCTORS, "__repr__", "__str__", "__dir__", "__del__", "__init_subclass__"}
_NOT_CALLED |= {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__"}
_CALLED_BY_TORCH = ("forward", "backward", "setup_context", "jvp", "vmap")
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
}


@dataclass(eq=False, slots=True)
class Path:
    """One step from `parent`. In `step` and `guards`, `{v}` is a value and `{c[i]}` one of `constants`."""

    value: Any
    parent: "Path | None"
    step: str
    key: Any = None
    name: str = ""  # the last attribute or variable on the way
    is_argument: bool = False  # or in lists, tuples and dicts that are
    guards: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    children: list["Path"] = field(default_factory=list)
    same_as: "Path | None" = None  # the path by which the object was first reached
    is_shared: bool = False  # whether a later path leads here too

    def guard(self, condition: str, *constants: Any) -> None:
        self.guards.append((condition, constants))


def is_plain(value: Any) -> bool:
    """Whether its type and `repr` say all about it."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_plain, value))
    return type(value) in _PLAIN or isinstance(value, (np.number, np.bool_))


def is_open(kind: type) -> bool:
    """Whether the walk looks at the attributes of its instances."""
    if issubclass(kind, (enum.Enum, type, torch.Tensor)):
        return False
    module = kind.__module__
    return (
        issubclass(kind, torch.nn.Module)
        or not is_library(module)
        or f"{module}.".startswith(_OPEN_LIBRARIES)
    )


def _is_method_in_c(value: Any) -> bool:
    """Such as `log.append`, or `total.add_` of a tensor."""
    return type(value) is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType | None)


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and repr(a) == repr(b)  # 1, 1.0 and True differ, and so do 0.0 and -0.0.


class State:
    """`paths` has parents before children. `holders` are the objects that a function could assign to."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.paths: list[Path] = []
        self.first: dict[int, Path] = {}  # by the id of the value
        # The keys are attributes. None stands for all the items of a container.
        self.holders: dict[Path, set[str] | None] = {}
        self.globals: dict[Path, set[str]] = {}  # of which only the named ones are watched
        self.unguarded: str | None = None  # why a trace can serve only one call, if so
        self.caches: list[Any] = []  # the functions under `functools.lru_cache`
        self._mentioned: set[str] = set()
        self._read: set[str] = set()
        self._work: deque[Callable[[], Any]] = deque()
        self._waiting: dict[tuple[str, bool], list[Callable[[], Any]]] = defaultdict(list)
        self._classes: set[type] = set()
        self._computes_names = False
        self._unnamed: list[Callable[[], Any]] = []

        self._mention(_CALLED_BY_TORCH, _CALLED_BY_TORCH)
        self.args = self.add(args, None, "args", is_argument=True)
        self.kwargs = self.add(kwargs, None, "kwargs", is_argument=True)
        self.add(fn, None, "fn")
        self._finish()

    def add(
        self,
        value: Any,
        parent: Path | None,
        step: str,
        key: Any = None,
        name: str = "",
        is_argument: bool = False,
    ) -> Path:
        path = Path(value, parent, step, key, name or (parent.name if parent else ""), is_argument)
        self.paths.append(path)
        if parent:
            parent.children.append(path)
        self._work.append(lambda: self._visit(path))
        return path

    def add_gradient(self, tensor: Path) -> None:
        self.add(tensor.value.grad, tensor, "{v}.grad", name="grad")
        self._finish()

    def pin(self, tensor: torch.Tensor) -> Path:
        """For a tensor that came by a way that the walk does not know: the same object, while it lives."""
        path = self.add(tensor, None, PINNED, weakref.ref(tensor))
        self._finish()
        return path.same_as or path

    def give_up(self, reason: str) -> None:
        """Something that matters could change without a guard showing it."""
        self.unguarded = self.unguarded or reason

    def close(self) -> None:
        """Lets go of all values. Paths form cycles, which would keep them until the next collection."""
        for path in self.paths:
            path.value = None
        self._waiting.clear()
        self._unnamed.clear()

    def is_read(self, path: Path) -> bool:
        """A counter or a log that the code only adds to has no bearing on the results."""
        return not path.name or path.is_shared or path.name in self._read

    def reads(self, name: str) -> bool:
        return name in self._read

    # Names

    def _finish(self) -> None:
        while self._work:
            self._work.popleft()()

    def _when(self, name: str, action: Callable[[], Any], *, read: bool = False) -> None:
        if not name or name in (self._read if read else self._mentioned):
            self._work.append(action)
        else:
            self._waiting[name, read].append(action)

    def _mention(self, mentioned: Any, read: Any) -> None:
        for known, names, is_read in ((self._mentioned, mentioned, False), (self._read, read, True)):
            for name in sorted(set(names) - known):
                known.add(name)
                self._work.extend(self._waiting.pop((name, is_read), ()))

    def _scan(self, code: types.CodeType, is_users: bool) -> None:
        names = names_in(code)
        if not is_users:  # Its variables are not the user's of the same name.
            attributes = [name for name in names.mentioned if name.isidentifier()]
            self._mention(attributes, attributes)
            return
        self._mention(*names)
        if not names.read.isdisjoint((variable("getattr"), variable("vars"), "__dict__")):
            self._computes_names = True
            self._work.extend(self._unnamed)
            self._unnamed.clear()

    # Objects

    def _visit(self, path: Path) -> None:
        value, kind = path.value, type(path.value)
        if is_plain(value):
            path.guard("type({v}) is {c[0]}", kind)
            self._when(path.name, lambda: self._guard_value(path), read=True)
            return
        if (first := self.first.setdefault(id(value), path)) is not path:
            path.same_as, first.is_shared = first, True
            # The first path may have been one that only counts or appends.
            self._when(path.name, lambda: self._mention([first.name], [first.name]), read=True)
            return
        if isinstance(value, torch.Tensor):
            self._visit_tensor(path)
        elif isinstance(value, type):
            self._visit_class(path)
        elif kind is types.FunctionType:
            self._visit_function(path)
        elif isinstance(value, types.ModuleType):
            self._guard_identity(path)
            if not is_library(value.__name__):
                self._visit_attributes(path)
        elif _is_method_in_c(value):
            path.guard("type({v}) is {c[0]} and {v}.__name__ == {c[1]}", kind, value.__name__)
            self.add(value.__self__, path, "{v}.__self__")
        elif kind is weakref.ref:
            path.guard("type({v}) is {c[0]}", kind)
            self.add(value(), path, "{v}()")
        elif kind in _PARTS:
            path.guard("type({v}) is {c[0]}", kind)
            for part in _PARTS[kind]:
                self.add(getattr(value, part), path, f"{{v}}.{part}")
        elif isinstance(value, _CONTAINERS) or is_open(kind):
            path.guard("type({v}) is {c[0]}", kind)
            if isinstance(value, _CONTAINERS):
                self._visit_items(path)
            if is_open(kind) and kind not in (OrderedDict, defaultdict, deque):
                self._visit_instance(path)
        else:
            self._visit_closed(path)

    def _guard_value(self, path: Path) -> None:
        is_unique = path.value is None or type(path.value) is bool
        path.guards.clear()
        path.guard("{v} is {c[0]}" + ("" if is_unique else " or {c[1]}({v}, {c[0]})"), path.value, _same)

    def _guard_empty(self, path: Path) -> None:
        if type(path.value) is OrderedDict:  # Each module has several for its hooks, so one test must do.
            path.guards.clear()
            path.guard("{v} == {c[0]}", {})
        else:
            path.guard("not {v}")

    def _guard_identity(self, path: Path) -> None:
        try:
            path.guard("{v} is {c[0]}() is not None", weakref.ref(path.value))
        except TypeError:
            path.guard("{v} is {c[0]}", path.value)

    def _visit_closed(self, path: Path) -> None:
        value = path.value
        self._guard_identity(path)
        if isinstance(value, np.ndarray) and value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
            path.guard("{v}.shape == {c[0]} and {v}.tobytes() == {c[1]}", value.shape, value.tobytes())
        elif path.is_argument and not (callable(value) or isinstance(value, enum.Enum)):
            self.give_up(f"it is given a {type(value).__name__}")
        elif isinstance(value, (random.Random, np.random.Generator, np.random.RandomState)):
            self.give_up("it draws random numbers in Python")
        elif isinstance(value, Iterator):
            self._when(variable("next"), lambda: self.give_up("it may advance an iterator"))
        elif hasattr(type(value), "cache_info"):
            self.caches.append(value)

    def _visit_tensor(self, path: Path) -> None:
        path.guard("type({v}) is {c[0]}", type(path.value))
        if vars(path.value):
            self._visit_attributes(path)
        if hooks := torch_private.gradient_hooks(path.value):
            self.add(hooks, path, "{c[0]}({v})", torch_private.gradient_hooks)

    def _visit_items(self, path: Path) -> None:
        value = path.value
        if not isinstance(value, (tuple, frozenset)):
            self.holders[path] = None
        if isinstance(value, (list, deque)):
            self._when(path.name, lambda: self._follow_items(path), read=True)
        else:
            self._follow_items(path)

    def _follow_items(self, path: Path) -> None:
        value = path.value
        if len(value) > _MOST_ITEMS:
            path.guard("{v} is {c[0]} and len({v}) == {c[1]}", value, len(value))
            if path.is_argument:
                self.give_up(f"it is given a container of more than {_MOST_ITEMS} items")
        elif not value:
            self._when(path.name, lambda: self._guard_empty(path), read=True)
        elif isinstance(value, dict) and all(type(key) in (str, int) for key in value):
            self._when(path.name, lambda: path.guard("list({v}) == {c[0]}", list(value)), read=True)
            # Unlike indexing, `get` adds nothing to a defaultdict.
            for key, item in list(dict.items(value)):
                self.add(item, path, "get({v}, {c[0]}, MISSING)", key, is_argument=path.is_argument)
        elif isinstance(value, dict):
            self.add(tuple(value.items()), path, "tuple({v}.items())")
        elif isinstance(value, (set, frozenset)):
            self.add(tuple(value), path, "tuple({v})")
        else:
            path.guard(f"len({{v}}) == {len(value)}")
            for position, item in enumerate(list(value)):
                self.add(item, path, "{v}[{c[0]}]", position, is_argument=path.is_argument)

    def _visit_instance(self, path: Path) -> None:
        kind = type(path.value)
        self._visit_bases(kind)
        if isinstance(getattr(path.value, "__dict__", None), dict):
            self._visit_attributes(path)
        slots = {
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        }
        if slots and path not in self.holders:
            self.holders[path] = slots
        for name in sorted(slots):
            self._attribute(path, name, getattr(path.value, name, MISSING), "getattr({v}, {c[0]}, MISSING)")

    def _visit_attributes(self, owner: Path) -> None:
        attributes = vars(owner.value)
        path = self._namespace(attributes, owner, "{v}.__dict__")
        if not isinstance(owner.value, types.ModuleType):
            path.guard(f"len({{v}}) == {len(attributes)}")
        for name, value in list(attributes.items()):
            if (
                isinstance(name, str)
                and not name.startswith("__")
                and name not in torch_private.MODULE_BOOKKEEPING
            ):
                self._attribute(path, name, value, "{v}[{c[0]}]")

    def _namespace(self, names: dict[str, Any], owner: Path | None, step: str) -> Path:
        path = Path(names, owner, step, names if owner is None else None)
        self.paths.append(path)
        self.holders[path] = None
        return path

    def _attribute(self, owner: Path, name: str, value: Any, step: str) -> None:
        is_done = False

        def follow() -> None:
            nonlocal is_done
            if not is_done:
                is_done = True
                self.add(value, owner, step, name, name)

        def follow_as_read() -> None:
            if name not in self._mentioned:
                self._mention([name], [name])

        self._when(name, follow)
        if isinstance(value, (torch.Tensor, torch.nn.Module)):  # torch's hooks compute the names of these.
            follow()
        elif name.startswith("_") or callable(value):
            return
        elif self._computes_names:
            follow_as_read()
        else:
            self._unnamed.append(follow_as_read)

    # Code

    def _visit_class(self, path: Path) -> None:
        path.guard("{v} is {c[0]}", path.value)
        self._visit_bases(path.value)
        for base in path.value.__mro__:
            if not is_library(base.__module__):
                for name in vars(base).keys() & _CONSTRUCTORS:
                    self.add(vars(base)[name], None, "{c[0]}", vars(base)[name])

    def _visit_bases(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes:
                self._classes.add(base)
                self._visit_members(base)
                if base is torch.nn.Module:
                    for names, used in torch_private.globals_of_modules():
                        self._visit_globals(names, used)

    def _visit_members(self, kind: type) -> None:
        path = Path(kind, None, "{c[0]}", kind)
        self.paths.append(path)
        is_users = not is_library(kind.__module__)
        if is_users:
            self.holders[path] = {name for name in vars(kind) if not name.startswith("__")}
        for name, member in list(vars(kind).items()):
            is_special = name.startswith("__") and name.endswith("__")
            if is_special and (name in _NOT_CALLED or not isinstance(member, types.FunctionType)):
                continue
            # An FX graph's code is the `forward` of a class that torch makes.
            if is_users or (name == "forward" and issubclass(kind, torch.fx.GraphModule)):
                action: Any = functools.partial(self.add, member, path, "{v}.__dict__[{c[0]}]", name, name)
            else:
                action = functools.partial(self._scan_library_member, member)
            if is_special:
                self._mention([name], [name])
            self._when(name, action)

    def _scan_library_member(self, member: Any) -> None:
        for part in _PARTS.get(type(member), ()):
            self._scan_library_member(getattr(member, part))
        while isinstance(member, types.FunctionType):
            self._scan(member.__code__, is_users=False)
            member = getattr(member, "__wrapped__", None)

    def _visit_function(self, path: Path) -> None:
        fn = path.value
        code, is_users = fn.__code__, not is_library(fn.__globals__.get("__name__"))
        path.guard("type({v}) is {c[0]} and {v}.__code__ is {c[1]}", types.FunctionType, code)
        self._scan(code, is_users)
        for position, (name, cell) in enumerate(zip(code.co_freevars, fn.__closure__ or ())):
            if name == "__class__":  # for `super()`
                continue
            name = variable(name) if is_users else "__closure__"
            self._mention([name], [] if is_users else [name])
            self._visit_cell(Path(cell, path, f"{{v}}.__closure__[{position}]", name=name))
        if not is_users:
            return
        self._mention(["__defaults__"], ["__defaults__"])
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, part):
                self.add(getattr(fn, part), path, f"{{v}}.{part}", name="__defaults__")
        self._visit_attributes(path)
        used = [name[1:] for name in names_in(code).mentioned if not name.isidentifier()]
        used = [name for name in sorted(used) if name not in code.co_freevars]
        path.guard("id({v}.__globals__) == {c[0]}", id(fn.__globals__))
        self._visit_globals(fn.__globals__, used, is_users=True)

    def _visit_cell(self, path: Path) -> None:
        self.paths.append(path)
        if (first := self.first.setdefault(id(path.value), path)) is not path:
            path.same_as = first
            return
        self.holders[path] = {"cell_contents"}
        if (value := read(path.value, "cell_contents")) is not MISSING:
            self.add(value, path, "{v}.cell_contents")

    def _visit_globals(self, names: dict[str, Any], used: Any, is_users: bool = False) -> None:
        path = next((path for path in self.globals if path.value is names), None)
        path = path or self._namespace(names, None, "{c[0]}")
        watched = self.globals.setdefault(path, set())
        for name in used:
            if name not in watched:
                watched.add(name)
                if not is_users:
                    self._mention([variable(name)], [variable(name)])
                if name in names:
                    self.add(names[name], path, "{v}[{c[0]}]", name, variable(name))


def read(holder: Any, attribute: str) -> Any:
    try:
        return vars(holder)[attribute] if isinstance(holder, type) else getattr(holder, attribute)
    except (AttributeError, KeyError, ValueError):  # The last is an empty cell's.
        return MISSING
