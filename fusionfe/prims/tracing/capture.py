"""Gives each real tensor that a traced function uses a fake stand-in, and an input of the graph.

The user's modules and closures keep their real tensors all the while: the swap is made in each call of torch.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusionfe import torch_private
from fusionfe.fx.editing import reachable
from fusionfe.fx.resize import resize, resize_name
from fusionfe.fx.traced import is_random
from fusionfe.prims.tracing import functions
from fusionfe.prims.tracing.conditions import Condition, condition_on
from fusionfe.prims.tracing.names import is_library
from fusionfe.prims.tracing.state import Path, State

_pytree = torch_private.pytree()
_BATCH_NORMS = {kind.forward.__code__ for kind in (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm)}
_NO_VALUES = "it reads a tensor's memory with {}(), and tracing has no values"
_REFUSED: dict[Any, str] = {
    Tensor.backward: "it calls backward(); return torch.autograd.grad(...) instead",
    torch.autograd.backward: "it calls backward(); return torch.autograd.grad(...) instead",
    Tensor.data.__set__: "it assigns to a tensor's .data; write with copy_() under torch.no_grad()",  # type: ignore[attr-defined]
    Tensor.numpy: _NO_VALUES.format("numpy"),
    Tensor.__array__: _NO_VALUES.format("__array__"),
}


class Refusal(RuntimeError):
    """The function does something that a trace cannot repeat. Its text completes "cannot trace f: "."""


class Capture(TorchFunctionMode):
    """Make it and use it inside `torch_private.trace_on_fakes`."""

    def __init__(self, state: State) -> None:
        self.fakes: dict[Path, Tensor] = {}  # the graph's inputs, in order
        self.paths: dict[int, Path] = {}  # by the id of the fake tensor
        self.gradients: dict[Path, Any] = {}  # what was assigned to `.grad`
        self.differentiated: set[Path] = set()  # the inputs that `autograd.grad` was asked about
        self.conditions: list[Condition] = []
        self._state = state
        self._graph = torch_private.UnfinishedGraph()
        self._arguments: set[Path] = set()  # those of which the function has only the stand-in
        self._read_gradients: set[Path] = set()
        self._batches: Tensor | None = None

    def argument(self, path: Path) -> Tensor:
        fake = self._input(path)
        self._arguments.add(path)
        return fake

    def fake(self, x: Tensor) -> Tensor:
        if torch_private.fake_mode_of(x) or torch_private.is_transform_wrapper(x):
            return x
        path = self._state.first.get(id(x))
        if path is None or path in self._arguments:  # The function has its own way to this tensor.
            path = self._state.pin(x)
            self._arguments.discard(path)
        return self._input(path)

    def _input(self, path: Path) -> Tensor:
        if path not in self.fakes:
            with torch_private.without_torch_function():
                _check_input(path.value)
                fake = self.fakes[path] = self._graph.add_input(_without_base(path.value))
                for hook in (torch_private.gradient_hooks(path.value) or {}).values():
                    fake.register_hook(hook)
            self.paths[id(fake)] = path
        return self.fakes[path]

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            torch_private.intercepting_ops(self._dispatch),
            torch_private.intercepting_apply(self._call),
            self,
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # for `cond`; the graph that it makes then comes here
            return func(*args, **kwargs)
        if func in _REFUSED:
            raise Refusal(_REFUSED[func])
        if func is Tensor.data_ptr and not _is_stock(_caller()):
            raise Refusal(_NO_VALUES.format("data_ptr"))
        if func == torch_private.BASE_GETTER and not _is_stock(_caller()) and self._is_view_input(args[0]):
            raise Refusal("it reads the `_base` of a view that it was given; pass the base too")
        if func in (Tensor.__float__, Tensor.item) and _caller().f_code in _BATCH_NORMS:
            # With `momentum=None`, the count is read only to pass its reciprocal on as the momentum.
            self._batches = self.fake(args[0])
            return math.nan
        if func is F.batch_norm and self._batches is not None:
            func, kwargs, self._batches = (
                functions.cumulative_batch_norm,
                {**kwargs, "batches": self._batches},
                None,
            )
        if func in (Tensor.grad.__get__, Tensor.grad.__set__) and (path := self._path(args[0])):  # type: ignore[union-attr]
            return self._gradient(path, *args[1:])
        if name := resize_name(func):
            func = functools.partial(resize, name)
        if func is F.multilabel_margin_loss:
            func = functions.multilabel_margin_loss
        if func is torch.autograd.grad:
            wanted = _pytree.tree_leaves(args[1])
            paths = [path for x in wanted if isinstance(x, Tensor) and (path := self._path(x))]
            self.differentiated.update(paths)
            if paths and not _leaves_behind(args[0]).isdisjoint(id(path.value) for path in paths):
                raise Refusal(
                    "it differentiates a captured tensor through an `apply` that was bound before the call; "
                    "write `Function.apply(...)` there"
                )
        return self._call(func, args, kwargs)

    def _path(self, x: Tensor) -> Path | None:
        return self.paths.get(id(self.fake(x)))

    def _is_view_input(self, x: Tensor) -> bool:
        path = self._path(x)
        return path is not None and torch_private.is_view(path.value)

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        reals: dict[int, Tensor] = {}
        result = func(*self._swapped(args, reals), **self._swapped(kwargs, reals))
        return reals.get(id(result), result)  # `self.total += x` must assign the buffer itself.

    def _swapped(self, value: Any, reals: dict[int, Tensor]) -> Any:
        if isinstance(value, Tensor):
            fake = self.fake(value)
            if fake is not value:
                reals[id(fake)] = value
            return fake
        if type(value) not in (tuple, list, dict):
            return value
        old = list(value.values() if type(value) is dict else value)
        new = [self._swapped(item, reals) for item in old]
        if all(a is b for a, b in zip(old, new)):
            return value
        return dict(zip(value, new)) if type(value) is dict else type(value)(new)

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Sees what torch's function modes miss: a backward pass, and the operands of `torch.func`."""
        if op is torch.ops.aten.lift_fresh.default:  # Its operand is the constant of a `torch.tensor(...)`.
            return op(*args, **kwargs)
        if op is torch.ops.aten._local_scalar_dense.default:
            return self._item(args[0])
        if is_random(op) and torch_private.is_recomputing() and _draws(op, args, kwargs):
            raise Refusal("a checkpointed region draws random numbers, which its second run would not repeat")
        if getattr(op, "overloadpacket", None) is torch.ops.aten.set_ and self._path(args[0]):
            raise Refusal("it gives a tensor other memory with set_(); write with copy_()")
        return self._call(op, args, kwargs)

    def _item(self, x: Tensor) -> Any:
        """A symbol, but a plain value for a stock module's test, or a captured tensor in a slice's bounds."""
        fake = self.fake(x)
        symbol = torch.ops.aten._local_scalar_dense.default(fake)
        is_test = isinstance(symbol, torch.SymBool) and _is_stock(_caller())
        is_bound = isinstance(symbol, torch.SymInt) and fake is not x
        value = self._value(fake) if is_test or is_bound else None
        return symbol if value is None else value

    def _value(self, x: Tensor) -> Any:
        """The number in a tensor, if each call can work it out before it writes anything. Otherwise None."""
        node = self._graph.node_of(x)
        with self._graph.paused():
            condition = condition_on(self._graph.root, node) if node else None
            if condition is None:
                return None
            condition.value = condition.evaluate([path.value for path in self.fakes])
        if condition.value is not None:
            self.conditions.append(condition)
        return condition.value

    def _gradient(self, path: Path, *assigned: Any) -> Any:
        if assigned:
            self.fakes[path].grad = self._swapped(assigned[0], {})  # for torch's checks
            self.gradients[path] = assigned[0]
            return None
        if path in self.gradients:
            return self.gradients[path]
        if path not in self._read_gradients:
            self._read_gradients.add(path)
            self._state.add_gradient(path)
        return path.value.grad


def _leaves_behind(outputs: Any) -> set[int]:
    """The ids of the leaves that autograd reaches. A real tensor among them takes its fake's gradient."""
    roots = [x.grad_fn for x in _pytree.tree_leaves(outputs) if isinstance(x, Tensor) and x.grad_fn]
    nodes = reachable(roots, lambda node: [earlier for earlier, _ in node.next_functions if earlier])
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _caller() -> FrameType:
    """The frame that called the torch function."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_globals is globals() or frame.f_code.co_name.startswith("__torch_")):
        frame = frame.f_back
    return frame


def _is_stock(frame: FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__"))


def _without_base(x: Tensor) -> Tensor:
    """Autograd records a write to a view as one to its base, which is no input of the graph."""
    return x.detach() if torch_private.is_view(x) and not x.requires_grad else x


def _check_input(x: Tensor) -> None:
    if torch.nn.parameter.is_lazy(x):
        raise Refusal("a lazy module has not made its parameters yet; call it once in eager first")
    if x.is_nested or x.is_quantized:
        raise Refusal(f"it uses a {'nested' if x.is_nested else 'quantized'} tensor")
    if torch_private.overrides_ops(type(x)):
        raise Refusal(f"it uses a {type(x).__name__}, a tensor subclass that gives ops its own meaning")


def _draws(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random even without dropout."""
    return "attention" not in str(op) or bool(
        torch_private.bound_arguments(op, args, kwargs).get("dropout_p")
    )
