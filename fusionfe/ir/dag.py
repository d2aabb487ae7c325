"""What tensor nodes and scalar expressions share: identity as equality, and walks without recursion."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T", bound=Hashable)

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Equal positional arguments give the same object, which removes common subexpressions."""

    def __call__(cls, *arguments: Any) -> Any:
        key = (cls, *arguments)
        instance = _instances.get(key)
        if instance is None:
            instance = _instances.setdefault(key, super().__call__(*arguments))
        return instance


def post_order(roots: Iterable[T], operands: Callable[[T], Collection[T]]) -> list[T]:
    """All that the roots reach, each once, operands first."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                if below := operands(item):
                    path.append(item)
                    pending.append(iter(below))
                    break
                order.append(item)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
