"""What tensor nodes and scalar expressions share: identity as equality, and walks without recursion."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar
from weakref import ref

T = TypeVar("T", bound=Hashable)


class _Instances(dict[tuple[Any, ...], ref[Any]]):
    """Dead entries are dropped in bulk. A `WeakValueDictionary`'s callbacks took a tenth of all planning."""

    lock = threading.Lock()
    limit = 0

    def add(self, key: tuple[Any, ...], instance: Any) -> Any:
        """Another thread may have come first."""
        with self.lock:
            known = self.setdefault(key, ref(instance))()
            if known is None:
                self[key] = ref(known := instance)
            if len(self) > self.limit:
                keys = list(self)
                while keys:  # The latest first, since a key keeps its operands alive.
                    if self[last := keys.pop()]() is None:
                        del self[last]
                self.limit = 3 * len(self) + 1024
        return known


_instances = _Instances()


class Interned(type):
    """For dataclasses: equal positional arguments give one object, which removes common subexpressions."""

    __match_args__: tuple[str, ...]

    def __call__(cls, *arguments: Any) -> Any:
        key = (cls, *arguments)
        known = _instances.get(key)
        if known is not None and (instance := known()) is not None:
            return instance
        instance = object.__new__(cls)  # type: ignore[arg-type]
        instance.__dict__.update(zip(cls.__match_args__, arguments, strict=True))  # Their `__init__` is slow.
        if finish := getattr(instance, "__post_init__", None):
            finish()
        return _instances.add(key, instance)


def post_order(
    roots: Iterable[T], operands: Callable[[T], Collection[T]], stop: Callable[[T], Any] | None = None
) -> list[T]:
    """All that the roots reach without passing a `stop`, each once, operands first."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                if (below := operands(item)) and not (stop and stop(item)) and not seen.issuperset(below):
                    path.append(item)
                    pending.append(iter(below))
                    break
                order.append(item)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
