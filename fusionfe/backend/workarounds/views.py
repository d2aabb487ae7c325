"""Takes from Dynamo's graph what AOTAutograd would get wrong about views.

It may lay the strides and offset of an updated argument's new value, which is dense, over the argument.
And for `view.detach()` beside `view`, it applies the view ops a second time.
torch 2.11 and 2.13 need this; `tests/backend/test_workarounds.py` shows when it can go.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fusionfe import torch_private
from fusionfe.backend.workarounds.pitfalls import RESHAPES, Untraceable, aliases, name_of, tensor_of
from fusionfe.fx.traced import formula, has_unknown_size, is_dense, is_static, plain, same

Reader = Callable[[Sequence[Any]], Any]  # of the graph's arguments, followed by its results; picklable
_MAY_COPY = ("contiguous", *RESHAPES)


def keep_copies(module: GraphModule, written: Sequence[int]) -> None:
    """A reshape that must copy an updated argument could become a view of its new value."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    updated = {inputs[position] for position in written}
    for node in [n for n in graph.nodes if name_of(n) in _MAY_COPY and n.args and aliases(n) == [n]]:
        if not updated.isdisjoint(aliases(node.args[0])):
            with graph.inserting_before(node):
                reshaped = graph.node_copy(node)
            del reshaped.meta["example_value"]
            node.op, node.target, node.args, node.kwargs = "call_method", "clone", (reshaped,), {}
            module.recompile()


def take_out_views(module: GraphModule, written: Sequence[int]) -> dict[int, Reader]:
    """By position, how to make each such result. The graph returns None in its place."""
    inputs = module.graph.find_nodes(op="placeholder")
    (output,) = module.graph.find_nodes(op="output")
    results = output.args[0] if isinstance(output.args[0], (tuple, list)) else ()
    views = {}
    if written:
        symbols = _symbols(inputs)
        views = {i: view for i, node in enumerate(results) if (view := _view(node, inputs, symbols))}
    rest = {i: y for i, y in enumerate(map(tensor_of, results)) if y is not None and i not in views}
    tracked = {_place(y): len(inputs) + i for i, y in rest.items() if y.requires_grad}
    for i, y in rest.items():
        if not y.requires_grad and _place(y) in tracked:
            views[i] = functools.partial(_detached, tracked[_place(y)])
    if views:
        output.args = (tuple(None if i in views else node for i, node in enumerate(results)),)
        module.recompile()
    return views


def with_views(compiled: Callable[..., Any], views: dict[int, Reader]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        results = compiled(*args)
        known = [*args, *results]
        return [views[i](known) if i in views else y for i, y in enumerate(results)]

    return run if views else compiled


def _place(x: Tensor) -> Hashable:
    """Equal for tensors with the same elements. Comparing it adds no guard."""
    return torch_private.storage_id()(x), _meaning(x), str(_numbers(x))


def _meaning(x: Tensor) -> Hashable:
    return x.dtype, x.is_conj(), x.is_neg()


def _detached(position: int, known: Sequence[Any]) -> Tensor:
    return known[position].detach()


def _view(result: Any, inputs: list[Node], symbols: dict[Any, Reader]) -> Reader | None:
    """None for a result that is no view of an argument, or that AOTAutograd has to make."""
    chain = aliases(result)
    if not chain or chain[-1] not in inputs or any("as_strided" in name_of(node) for node in chain):
        return None
    x, y = (node.meta["example_value"] for node in (chain[-1], result))
    position, is_tracked = inputs.index(chain[-1]), y.requires_grad
    if y is x:
        return operator.itemgetter(position)
    if torch_private.is_wrapper_subclass(x):
        return None
    numbers = y.storage_offset() - x.storage_offset(), *y.shape, *y.stride()
    readers = [reader for number in numbers if (reader := _reader(plain(number), symbols))]
    is_plain = _meaning(x) == _meaning(y) and (not is_tracked or torch_private.is_tracked_view(y, x))
    if not is_plain or len(readers) < len(numbers):
        # It repeats view ops with literal arguments, and a dense argument is laid out as its new value is.
        if is_static(numbers) or (same(x.storage_offset(), 0) and not has_unknown_size(x) and is_dense(x)):
            return None
        raise Untraceable("a returned view of an updated slice")
    return functools.partial(_strided, position, is_tracked, y.ndim, readers)


def _strided(
    position: int, is_tracked: bool, rank: int, readers: list[Reader], args: Sequence[Any]
) -> Tensor:
    base = args[position] if is_tracked else args[position].detach()
    offset, *layout = (read(args) for read in readers)
    return base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset)


def _reader(number: Any, symbols: dict[Any, Reader]) -> Reader | None:
    if isinstance(number, int):
        return functools.partial(_constant, number)
    expression = torch_private.expression(number)
    needed = sorted(expression.free_symbols, key=str)
    if not symbols.keys() >= set(needed):
        return None
    return functools.partial(
        _worked_out, formula(expression, *needed), [symbols[symbol] for symbol in needed]
    )


def _constant(number: int, _: Sequence[Any]) -> int:
    return number


def _worked_out(function: Callable[..., Any], readers: list[Reader], args: Sequence[Any]) -> Any:
    return function(*(read(args) for read in readers))


def _symbols(inputs: list[Node]) -> dict[Any, Reader]:
    """Where the arguments give the value of each symbol."""
    found: dict[Any, Reader] = {}
    for position, node in enumerate(inputs):
        for index, number in enumerate(_numbers(node.meta.get("example_value"))):
            if isinstance(number, torch.SymInt):
                found[torch_private.expression(number)] = functools.partial(_read, position, index)
    return found


def _read(position: int, index: int, args: Sequence[Any]) -> Any:
    return _numbers(args[position])[index]


def _numbers(x: Any) -> Sequence[Any]:
    return (*x.shape, *x.stride(), x.storage_offset()) if torch_private.has_strides(x) else (x,)
