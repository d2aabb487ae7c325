"""`execute` and `make_traced`, as in `torch._prims.executor`, with the nvFuser executors."""

import functools
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from fusionfe import torch_private
from fusionfe.prims.decompositions import decompositions
from fusionfe.prims.nvprims import MEANINGS, TorchRefsNvfuserCapabilityMode
from fusionfe.prims.program import lower

_EXECUTORS = ("aten", "nvfuser", "strictly_nvfuser")
# `allow_single_op_fusion` changes nothing: a lone op always runs as a generated kernel.
_PARAMETERS = ("use_python_fusion_cache", "allow_single_op_fusion")
_TRACES_KEPT = 64  # for each function or graph
_pytree = torch_private.pytree()


def execute(
    gm: GraphModule,
    *args: Any,
    executor: str = "nvfuser",
    executor_parameters: Mapping[str, Any] | None = None,
) -> Any:
    """Runs a graph of prims, nvprims and ATen ops. "strictly_nvfuser" raises if an op cannot be fused."""
    if not isinstance(gm, GraphModule):
        raise TypeError(f"execute takes a torch.fx.GraphModule, got {type(gm).__name__}; see make_traced")
    traces = _graph_traces.setdefault(gm, _Traces())
    return traces.run(gm.forward, (gm.code, _training_flags(gm)), args, {}, executor, executor_parameters)


def make_traced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with the keywords `executor` and `executor_parameters` of `execute`.

    It is traced on fake tensors, once for each combination of layouts and of other arguments' values.
    """
    if not callable(fn):
        raise TypeError(f"make_traced takes a function, got {type(fn).__name__}")
    traces = _Traces()

    @functools.wraps(fn, updated=())
    def traced(*args: Any, executor: str = "nvfuser", executor_parameters: Any = None, **kwargs: Any) -> Any:
        return traces.run(fn, _training_flags(fn), args, kwargs, executor, executor_parameters)

    return traced


def _training_flags(fn: Callable[..., Any]) -> tuple[bool, ...]:
    return tuple(module.training for module in fn.modules()) if isinstance(fn, torch.nn.Module) else ()


class _Traces:
    """The programs of one function, the least recently used first."""

    def __init__(self) -> None:
        self._programs: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self._lock = threading.Lock()

    def run(
        self, fn: Callable[..., Any], state: Hashable, args: Any, kwargs: Any, executor: str, parameters: Any
    ) -> Any:
        if executor not in _EXECUTORS:
            raise ValueError(f"executor must be one of {', '.join(_EXECUTORS)}, got {executor!r}")
        if unknown := [name for name in parameters or () if name not in _PARAMETERS]:
            raise ValueError(f"unknown executor parameter {unknown[0]!r}; there are {', '.join(_PARAMETERS)}")
        if executor == "aten":
            return fn(*args, **kwargs)
        leaves, structure = _pytree.tree_flatten((args, kwargs))
        tensors = list({id(x): x for x in leaves if isinstance(x, torch.Tensor)}.values())
        use_cache = (parameters or {}).get("use_python_fusion_cache", True)
        key = _signature(leaves, tensors, (structure, state, executor)) if use_cache else None
        with self._lock:
            program = self._programs.pop(key, None)
        program = program or _compile(fn, leaves, structure, tensors, strict=executor == "strictly_nvfuser")
        if key is not None:
            with self._lock:
                self._programs[key] = program
                if len(self._programs) > _TRACES_KEPT:
                    self._programs.popitem(last=False)
        with torch.no_grad(), torch_private.without_autocast():
            return program(tensors)


_graph_traces: "weakref.WeakKeyDictionary[GraphModule, _Traces]" = weakref.WeakKeyDictionary()
_BY_VALUE = (type(None), bool, int, float, complex, str, torch.Size)
_BY_VALUE += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]


def _signature(leaves: list[Any], tensors: list[torch.Tensor], context: Hashable) -> Hashable | None:
    """All that a trace depends on, or None if an argument could change without showing it."""
    positions = {id(x): position for position, x in enumerate(tensors)}
    if not all(id(x) in positions or isinstance(x, _BY_VALUE) for x in leaves):
        return None
    if any(x.layout != torch.strided for x in tensors):
        return None
    return (
        context,
        tuple(positions[id(x)] if id(x) in positions else repr(x) for x in leaves),  # 1, 1.0 and True differ.
        tuple(
            (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_conj(), x.is_neg())
            for x in tensors
        ),
        tuple(x.storage_offset() for x in tensors),  # as_strided records an absolute offset.
        (torch.is_grad_enabled(), torch.get_default_dtype()),
        tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")),
    )


class _Captures(TorchFunctionMode):
    """Swaps the real tensors that a traced function reaches for fake ones, so that tracing changes none."""

    def __init__(self) -> None:
        self.originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the id of the fake one

    def fake(self, x: torch.Tensor) -> torch.Tensor:
        if torch_private.fake_mode_of(x):
            return x
        fake = torch_private.as_fake(x)
        self.originals[id(fake)] = fake, x
        return fake

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward):
            raise RuntimeError(
                "a traced function cannot call backward(); return torch.autograd.grad(...) instead"
            )
        args, kwargs = _pytree.tree_map_only(torch.Tensor, self.fake, (args, kwargs or {}))
        return func(*args, **kwargs)


def _compile(
    fn: Callable[..., Any], leaves: list[Any], structure: Any, tensors: list[torch.Tensor], strict: bool
) -> Callable[[list[torch.Tensor]], Any]:
    captures = _Captures()
    returned: list[Any] = []  # the leaves, with `...` for each that the graph gives, and then their structure

    def flat_function(*fakes: torch.Tensor) -> list[Any]:
        fake_of = {id(real): fake for real, fake in zip(tensors, fakes)}
        args, kwargs = _pytree.tree_unflatten([fake_of.get(id(x), x) for x in leaves], structure)
        with captures:
            results, result_structure = _pytree.tree_flatten(fn(*args, **kwargs))
        from_graph = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
        returned[:] = [... if isinstance(x, from_graph) else x for x in results] + [result_structure]
        return [
            captures.fake(x) if isinstance(x, torch.Tensor) else x
            for x in results
            if isinstance(x, from_graph)
        ]

    module = torch_private.trace_on_fakes(flat_function, tensors, decompositions() | MEANINGS)
    for node in module.graph.find_nodes(op="get_attr"):
        if captured := captures.originals.get(id(operator.attrgetter(node.target)(module))):
            delattr(module, node.target)
            setattr(module, node.target, captured[1])
    program = lower(module, "prims", strict=strict)
    *template, result_structure = returned

    def run(inputs: list[torch.Tensor]) -> Any:
        results = iter(program(inputs))
        return _pytree.tree_unflatten([next(results) if x is ... else x for x in template], result_structure)

    return run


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
