"""`execute` and `make_traced`, as in `torch._prims.executor`, with the nvFuser executors."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from fusionfe import torch_private
from fusionfe.options import DEFAULT, NAMES, CompilerOptions, options_among
from fusionfe.prims.mode import TorchRefsNvfuserCapabilityMode
from fusionfe.prims.tracing import Trace, trace

_EXECUTORS = ("aten", "nvfuser", "strictly_nvfuser")
# `allow_single_op_fusion` changes nothing: a lone op always runs as a generated kernel.
_PARAMETERS = ("use_python_fusion_cache", "allow_single_op_fusion", *NAMES)
_TRACES_KEPT = 64  # for each function or graph
_TRACES_BEFORE_WARNING = 8


def execute(
    gm: GraphModule,
    *args: Any,
    executor: str = "nvfuser",
    executor_parameters: Mapping[str, Any] | None = None,
) -> Any:
    """Runs a graph of prims, nvprims and ATen ops. "strictly_nvfuser" raises if an op cannot be fused."""
    if not isinstance(gm, GraphModule):
        raise TypeError(f"execute takes a torch.fx.GraphModule, got {type(gm).__name__}; see make_traced")
    traces = _graph_traces.get(gm) or _graph_traces.setdefault(gm, _Traces())
    return traces.run(gm.forward, args, {}, executor, executor_parameters)


def make_traced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with the keywords `executor` and `executor_parameters` of `execute`.

    It is traced on fake tensors, and again when a layout or a Python value that it reads has changed.
    """
    if not callable(fn):
        raise TypeError(f"make_traced takes a function, got {type(fn).__name__}")
    traces = _Traces()

    @functools.wraps(fn, updated=())
    def traced(*args: Any, executor: str = "nvfuser", executor_parameters: Any = None, **kwargs: Any) -> Any:
        return traces.run(fn, args, kwargs, executor, executor_parameters)

    return traced


class _Traces:
    """The traces of one function, each with the settings that it was made under, the latest used first."""

    def __init__(self) -> None:
        self._entries: tuple[tuple[object, Trace], ...] = ()  # replaced, never changed, for threads' sake
        self._thrown_away = 0

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, executor: str, parameters: Any) -> Any:
        if executor not in _EXECUTORS:
            raise ValueError(f"executor must be one of {', '.join(_EXECUTORS)}, got {executor!r}")
        if parameters and (unknown := [name for name in parameters if name not in _PARAMETERS]):
            raise ValueError(f"unknown executor parameter {unknown[0]!r}; there are {', '.join(_PARAMETERS)}")
        options = options_among(parameters) if parameters else DEFAULT
        # Inside another trace or a transform, the function becomes a part of that.
        if executor == "aten" or torch_private.is_tracing() or torch_private.is_transforming():
            return fn(*args, **kwargs)
        use_cache = not parameters or parameters.get("use_python_fusion_cache", True)
        settings = _settings(executor, options)
        found = self._find(settings, fn, args, kwargs) if use_cache else None
        if found is None:
            with torch_private.tracing_lock():
                # Another thread may have made the trace meanwhile.
                found = self._find(settings, fn, args, kwargs) if use_cache else None
                if found is None:
                    found = trace(fn, args, kwargs, executor == "strictly_nvfuser", options)
                    if use_cache:
                        self._keep(settings, found[0])
        return found[0].run(found[1])

    def _keep(self, settings: object, new: Trace) -> None:
        if not new.unguarded:
            self._entries = ((settings, new), *self._entries[: _TRACES_KEPT - 1])
            return
        self._thrown_away += 1
        if self._thrown_away == _TRACES_BEFORE_WARNING:
            message = f"fusionfe traces this function again on each call, which is slow, as {new.unguarded}"
            warnings.warn(message, stacklevel=4)

    def _find(self, settings: object, *call: Any) -> tuple[Trace, list[Any]] | None:
        if torch_private.has_dispatch_mode():  # It would count as a part of each tensor's layout.
            with torch_private.without_modes():
                return self._find(settings, *call)
        entries = self._entries
        for position, entry in enumerate(entries):
            if entry[0] == settings and (given := entry[1].match(*call)) is not None:
                if position and self._entries is entries:
                    self._entries = (entry, *entries[:position], *entries[position + 1 :])
                return entry[1], given
        return None


_graph_traces: "weakref.WeakKeyDictionary[GraphModule, _Traces]" = weakref.WeakKeyDictionary()


def _settings(executor: str, options: CompilerOptions) -> object:
    """The caller's choices and torch's global state, on which a trace depends."""
    return (
        executor,
        options,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch_private.function_modes(),
    )


class Installation:
    """Undoes `install` on `uninstall()`, or at the end of a `with` block."""

    def __init__(self) -> None:
        self._stock = stock = torch_private.prims_executor_module()
        self._originals: tuple[Any, Any] | None = (stock.execute, stock.make_traced)
        stock_execute, stock_make_traced = self._originals

        def execute_with_either(gm: GraphModule, *args: Any, executor: str = "aten", **options: Any) -> Any:
            return (stock_execute if executor == "aten" else execute)(gm, *args, executor=executor, **options)

        def make_traced_for_either(fn: Callable[..., Any]) -> Callable[..., Any]:
            theirs, ours = stock_make_traced(fn), make_traced(fn)

            def traced(
                *args: Any, executor: str = "aten", executor_parameters: Any = None, **kwargs: Any
            ) -> Any:
                if executor == "aten":
                    return theirs(*args, **kwargs)
                return ours(*args, executor=executor, executor_parameters=executor_parameters, **kwargs)

            return traced

        stock.execute, stock.make_traced = execute_with_either, make_traced_for_either
        self._modes = vars(torch_private.prims_context_module())
        self._adds_mode = TorchRefsNvfuserCapabilityMode.__name__ not in self._modes
        self._modes.setdefault(TorchRefsNvfuserCapabilityMode.__name__, TorchRefsNvfuserCapabilityMode)

    def uninstall(self) -> None:
        if self._originals:
            self._stock.execute, self._stock.make_traced = self._originals
            self._originals = None
            if self._adds_mode:
                self._modes.pop(TorchRefsNvfuserCapabilityMode.__name__, None)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstall()


def install() -> Installation:
    """Makes `execute` and `make_traced` of `torch._prims.executor` accept the nvFuser executors.

    It also puts `TorchRefsNvfuserCapabilityMode` back into `torch._prims.context`.
    """
    return Installation()
