"""Questions about the fake tensors and symbolic numbers that tracing leaves on a graph's nodes."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import map_arg

from fusionfe import torch_private

Size = int | torch.SymInt
Number = bool | int | float | torch.SymBool | torch.SymInt | torch.SymFloat
# For each norm, the argument that tells it to update the running statistics, and to ignore them.
NORMS = {F.batch_norm: "training", F.instance_norm: "use_input_stats"}
SYMBOLIC = (torch.SymBool, torch.SymInt, torch.SymFloat)


def traced(node: Node) -> Any:
    """What the node gave when it was traced."""
    return node.meta.get("val")


def arguments(node: Node, convert: Callable[[Node], Any] = traced) -> tuple[Any, Any]:
    return map_arg(node.args, convert), map_arg(node.kwargs, convert)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def plain(number: Any) -> Any:
    """A symbolic integer that has turned out to be constant becomes an int."""
    if isinstance(number, torch.SymInt):
        expression = torch_private.expression(number)
        if expression.is_Integer:
            return int(expression)
        # A guard on `n // 2`, made where it broadcasts, leaves the expression as it is.
        if example(number) == 1 and torch_private.guards_imply(number == 1):
            return 1
    return number


def shape_of(tensor: torch.Tensor) -> tuple[Size, ...]:
    return tuple(map(plain, tensor.shape))


def same(a: Any, b: Any) -> bool:
    """Whether two numbers are equal for every input. Unlike `==`, this adds no guard to the traced graph."""
    a, b = plain(a), plain(b)
    if isinstance(a, SYMBOLIC) and isinstance(b, SYMBOLIC):
        return bool(torch_private.expression(a) == torch_private.expression(b))
    return not isinstance(a, SYMBOLIC) and not isinstance(b, SYMBOLIC) and a == b


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_static(numbers: Sequence[Size]) -> bool:
    return all(isinstance(plain(number), int) for number in numbers)


def example(number: Any) -> Any:
    """The number's value in the traced call, or None if it depends on a tensor's contents."""
    return torch_private.example_value(number) if isinstance(number, SYMBOLIC) else number


class Formula:
    """A function of sizes, given as Python."""

    __name__ = "formula"

    def __init__(self, parameters: Sequence[str], source: str) -> None:
        self.parameters, self.source = parameters, source
        self._function = eval(f"lambda {', '.join(parameters)}: {source}", {"math": math, "torch": torch})

    def __call__(self, *values: Any) -> Any:
        return self._function(*values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.parameters, self.source)


@functools.lru_cache(maxsize=1024)
def formula(expression: Any, *symbols: Any) -> Formula:
    """A SymPy expression as a function of the values of `symbols`."""
    return Formula(tuple(map(str, symbols)), torch_private.python_source(expression))


def has_unknown_size(tensor: torch.Tensor) -> bool:
    """Whether a size or a stride depends on a tensor's contents."""
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    return any(example(number) is None for number in (*tensor.shape, *strides))


def unknown_symbols(value: Any) -> set[Any]:
    """Those in the sizes, strides and numbers of `value` that stand for something read from a tensor."""
    numbers = [
        n for x in leaves(value) for n in ((*x.shape, *x.stride()) if torch_private.has_strides(x) else (x,))
    ]
    return {
        s
        for n in numbers
        if isinstance(n, SYMBOLIC) and example(n) is None
        for s in torch_private.unbacked_symbols(n)
    }


def _estimate(number: Any) -> Any:
    return torch_private.example_with(number, 2) if example(number) is None else example(number)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dims from outermost to innermost. Of two with equal strides, one of size 1 lies inside."""
    sizes, strides = list(map(_estimate, tensor.shape)), list(map(_estimate, tensor.stride()))
    return sorted(range(tensor.ndim), key=lambda dim: (-strides[dim], sizes[dim] == 1))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a block of memory, with no gaps and no overlap."""
    known = torch_private.as_size_expression if has_unknown_size(tensor) else example
    sizes, strides = list(map(known, tensor.shape)), list(map(known, tensor.stride()))
    expected: Any = 1
    for dim in reversed(memory_order(tensor)):
        if sizes[dim] != 1 and strides[dim] != expected:
            return 0 in sizes
        expected = known(expected * sizes[dim])
    return True


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch computes results of this one."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def is_view(op: Any) -> bool:
    return bool(getattr(op, "is_view", False))


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def op_name(node: Node) -> str:
    """Such as `aten.add`: the op without its overload."""
    if torch_private.is_op_overload(node.target):
        return str(node.target).rpartition(".")[0]
    return getattr(node.target, "__name__", str(node.target))
