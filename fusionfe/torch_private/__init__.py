"""Every use of a private torch API is in this package. Importing it must stay cheap."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch


def is_capturing() -> bool:
    """Whether the current device's current stream is being captured into a CUDA graph."""
    return torch._C._cuda_isCurrentStreamCapturing()


def cuda_entry_points() -> tuple[Callable[[], int], Callable[[int], int], Callable[..., torch.Tensor]]:
    """The C functions that every launch calls, unwrapped. Only CUDA builds of torch have them.

    They give the current device's index; the handle of a device's current stream (40 times as fast as
    `torch.cuda.current_stream()`); and an unwritten tensor on the current device, from a tuple of sizes,
    a tuple of strides and a dtype.
    """
    return (
        torch._C._cuda_getDevice,
        torch._C._cuda_getCurrentRawStream,
        torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
    )


def tensor_checker(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells in one C call whether its arguments have the types, dispatch keys, dtypes and layouts of these.

    It also says no to one tensor given twice, and in another grad or autocast mode. It holds no tensor.
    It must never see a nested tensor, on which it aborts the process.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def reinterpret() -> Callable[[torch.Tensor, tuple[int, ...], tuple[int, ...], int], torch.Tensor]:
    """A function like `as_strided` that takes a fifth of the time. Its offset counts from the tensor's own.

    It checks nothing, no mode sees it, and its result has a version counter of its own.
    """
    return torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


# Frequent ops whose Python bindings take the overload's own arguments.
_BOUND_OPS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "index_copy_"}
_BOUND_OPS |= {f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")}


def quickest_call(op: Any) -> Any:
    """A function that does what the op does. A binding parses its arguments microseconds sooner."""
    if is_op_overload(op) and op.namespace == "aten":
        name, _, overload = op.__name__.partition(".")
        if name in _BOUND_OPS and overload == "default":
            return getattr(torch._C.TensorBase if name.endswith("_") else torch._C._VariableFunctions, name)
    return op


def runs_plainly() -> bool:
    """Whether neither autograd, autocast nor a dispatch mode sees the ops that this thread calls."""
    return not (
        torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or torch._C._len_torch_dispatch_stack()
    )


def keep_gpu_busy(cycles: int) -> None:
    """Queues a kernel that only spins."""
    torch.cuda._sleep(cycles)


def set_extension_submodule(name: str, module: Any) -> None:
    """Makes `module` importable as a submodule of torch's C extension. None removes it."""
    if module is None:
        del sys.modules[f"torch._C.{name}"], vars(torch._C)[name]
    else:
        sys.modules[f"torch._C.{name}"] = vars(torch._C)[name] = module


def scaled_mm(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype)


def scaled_grouped_mm(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return torch._scaled_grouped_mm(a, b, scale_a, scale_b, offsets, out_dtype=torch.bfloat16)


def is_op_overload(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def is_op_packet(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverloadPacket)


def mutates_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float,
) -> tuple[torch.Tensor, ...]:
    """The output, the log-sum-exp and the two tensors of random state, for 4-d CUDA operands."""
    results = torch.ops.aten._scaled_dot_product_flash_attention(
        query, key, value, dropout_p, is_causal, scale=scale
    )
    return results[0], results[1], results[6], results[7]


def flash_attention_backward(
    tensors: list[torch.Tensor], dropout_p: float, is_causal: bool, state: list[torch.Tensor], scale: float
) -> tuple[torch.Tensor, ...]:
    """`tensors` are the output's gradient, query, key, value, output and log-sum-exp."""
    lengths = tensors[1].shape[2], tensors[2].shape[2]
    return torch.ops.aten._scaled_dot_product_flash_attention_backward(
        *tensors, None, None, *lengths, dropout_p, is_causal, *state, scale=scale
    )


# Operators and symbolic numbers, for the front ends


def has_out_argument(op: Any) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Those of a call that the op's schema says it writes to."""
    named = bound_arguments(op, args, kwargs)
    return [named.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


def bound_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, without the defaults."""
    return {parameter.name: x for parameter, x in zip(op._schema.arguments, args)} | dict(kwargs)


def result_count(op: Any) -> int:
    return len(op._schema.returns)


def unwrapped_call(
    op: Any, wrapped: Mapping[str, Any], viewed: Callable[[int, dict[str, Any]], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The op's own args and kwargs, from the kwargs of `auto_functionalized_v2`.

    `viewed(index, view)` makes a written argument from one of `_all_bases`. `view` is empty, or has "alias",
    or "slice_dim", "slice_start" and "slice_end", or "size", "stride" and "storage_offset".
    """
    kinds = ("alias", "slice_dim", "slice_start", "slice_end", "size", "stride", "storage_offset")

    def written(stem: str) -> Any:
        if f"{stem}_length" in wrapped:
            length = wrapped[f"{stem}_length"]
            return None if length is None else [written(f"{stem}_{i}") for i in range(length)]
        index = wrapped[f"{stem}_base_index"]
        view = {kind: wrapped[f"{stem}_{kind}"] for kind in kinds if f"{stem}_{kind}" in wrapped}
        return None if index is None else viewed(index, view)

    args, kwargs = [], {}
    for parameter in op._schema.arguments:
        is_written = parameter.alias_info and parameter.alias_info.is_write
        value = (
            written(f"_{parameter.name}")
            if is_written
            else wrapped.get(parameter.name, parameter.default_value)
        )
        if parameter.kwarg_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return tuple(args), kwargs


def schema_text(op: Any) -> str:
    """Such as `sin(Tensor self) -> Tensor`."""
    return str(op._schema).partition("::")[2]


def expression(number: Any) -> Any:
    """The SymPy expression of a SymInt, SymFloat or SymBool."""
    return number.node.expr


def example_value(number: Any) -> Any:
    return number.node.hint


def unbacked_symbols(number: Any) -> set[Any]:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return set(free_unbacked_symbols(number.node.expr))


def free_symbols(values: Sequence[Any]) -> set[Any]:
    """Those in the layouts of the tensors, and in the numbers."""
    from torch.fx.experimental import symbolic_shapes

    return set(symbolic_shapes.free_symbols(list(values)))


def example_with(number: Any, unknown: int) -> int:
    """Its value in the traced call, had each number that was read from a tensor been `unknown`."""
    import sympy

    sizes = number.node.shape_env
    known = getattr(sizes, "backed_var_to_val", None)  # `var_to_val` before torch 2.11
    values = dict.fromkeys(number.node.expr.free_symbols, sympy.Integer(unknown))
    return int(number.node.expr.xreplace(values | (sizes.var_to_val if known is None else known)))


def as_size_expression(size: Any) -> Any:
    """In a form that `==` can compare. Strides have `max(1, size)`, which matters only in an empty tensor."""
    import sympy

    def is_clamp(part: Any) -> bool:
        return type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args

    formula = sympy.sympify(size.node.expr if isinstance(size, torch.SymInt) else size)
    return formula.replace(is_clamp, lambda clamp: clamp.args[clamp.args[0] == 1]).expand()


def guards_imply(condition: Any) -> bool:
    """It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def python_source(symbolic: Any) -> str:
    """A SymPy expression as Python, which may name the modules `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(symbolic))


# Tracing


def stock_decompositions(extra: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """torch's decompositions to its core ops, and those that it has for the `extra` ops."""
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

    return {**_core_aten_decompositions_post_autograd(), **get_decompositions(extra)}


def python_dispatcher() -> AbstractContextManager[Any]:
    """Composite ops then trace as under `torch.compile`: batch norm declares its writes, for one."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def fake_mode_of(tensor: Any) -> Any:
    """The mode of a fake tensor, or None for a real one."""
    return getattr(tensor, "fake_mode", None)


def was_written(tensor: torch.Tensor) -> bool:
    """Whether an in-place op has, or may have, changed the tensor or a view of it."""
    return tensor.is_inference() or tensor._version != 0


def without_modes() -> AbstractContextManager[Any]:
    """Ops then run for real, and no trace in progress sees them."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


@contextmanager
def plain_tensors() -> Iterator[None]:
    """For state that outlives a call: no mode or transform of the caller's sees it or changes its type."""
    with without_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def outside_tracing() -> AbstractContextManager[Any]:
    """For working out a number with tensors. It costs next to nothing unless a mode is active."""
    return plain_tensors() if has_dispatch_mode() else nullcontext()


count_dispatch_modes = torch._C._len_torch_dispatch_stack
"""Unwrapped, as every call of a definition asks."""


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def below_autograd() -> AbstractContextManager[Any]:
    """An op's autograd kernel calls the op again inside this."""
    return torch._C._AutoDispatchBelowAutograd()


def as_fakes(values: Sequence[Any]) -> list[Any]:
    """The values, with fake tensors of a new mode for the tensors."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode = FakeTensorMode()
    return [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in values]


@contextmanager
def isolated_fake_mode() -> Iterator[None]:
    """New tensors are fake, and no trace in progress sees what is done with them."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with without_modes(), FakeTensorMode():
        yield


def trace_on_fakes(
    function: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    decompositions: dict[Any, Callable[..., Any]],
) -> Any:
    from torch.fx.experimental.proxy_tensor import make_fx

    with python_dispatcher():
        return make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(*tensors)


def trace_again(
    run: Callable[..., Any], fakes: Sequence[Any], decompositions: dict[Any, Callable[..., Any]]
) -> Any:
    """For an interpreter of a traced graph, inside the mode of its fake tensors. Source lines are kept."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with python_dispatcher(), torch.fx.traceback.preserve_node_meta():
        return make_fx(lambda *args: run(*args), decompositions)(*fakes)


def pytree() -> Any:
    from torch.utils import _pytree

    return _pytree


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def has_storage(tensor: torch.Tensor) -> bool:
    """Sparse tensors have none, nor do those that `torch.func` wraps."""
    return torch._C._has_storage(tensor)


def has_strides(x: object) -> bool:
    """Whether it is a tensor that a storage, strides and an offset describe."""
    return isinstance(x, torch.Tensor) and has_storage(x) and x.layout == torch.strided and not x.is_nested


def suggested_layout(tensor: torch.Tensor) -> torch.memory_format:
    """The memory format that ATen gives the result of a convolution or a resize of this tensor."""
    from torch._prims_common import suggest_memory_format

    return suggest_memory_format(tensor)


BASE_GETTER = torch.Tensor._base.__get__  # type: ignore[union-attr]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def is_tracked_view(view: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether the view's gradient goes to `x` by the formulas of view ops alone."""
    if view._base is not (x if x._base is None else x._base):
        return False
    return torch._C._autograd._get_creation_meta(view).name in ("DEFAULT", "MULTI_OUTPUT_NODE")


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors hold it, and one more for the Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def storage_id() -> Callable[[torch.Tensor], int]:
    """A function, unwrapped for speed, whose result is equal for tensors on one storage."""
    return torch._C._storage_id  # type: ignore[attr-defined]


def clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Also where its elements have gaps between them, or overlap."""
    from torch._prims_common import clone_preserve_strides

    return clone_preserve_strides(tensor)


def not_a_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, which autograd does not know as a view.

    It refuses updates of a view that was made without grad mode, and gives one its base's `requires_grad`.
    """
    return tensor if tensor._base is None else tensor.detach()


def prims_executor_module() -> Any:
    import torch._prims.executor

    return torch._prims.executor


def prims_context_module() -> Any:
    """It has `TorchRefsMode`, in which torch's functions run as their definitions in prims."""
    import torch._prims.context

    return torch._prims.context


def has_reference(function: Any) -> bool:
    """Whether it is an ATen op, or a function that torch has also written in prims."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(function).startswith("aten.")
    return function in prims_context_module().torch_to_refs_map()


def definition_in_prims(op: Any) -> Callable[..., Any] | None:
    """Under `TorchRefsMode`, it comes down to prims as far as they go."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def is_composite(op: Any) -> bool:
    """Whether eager runs it as other ops, which `op.decompose` calls."""
    return is_op_overload(op) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "CompositeImplicitAutograd"
    )


def refusing_backward(op: Any) -> Callable[..., Any]:
    """An autograd kernel for `op` whose backward raises."""
    from torch._prims_common.wrappers import backwards_not_supported

    return backwards_not_supported(op)


# make_traced


def tracing_lock() -> AbstractContextManager[Any]:
    """FX keeps a trace's state in globals. This is `torch.compile`'s lock, so that it waits its turn too."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_tracing() -> bool:
    """Whether this thread is under Dynamo, `make_fx` or a mode of fake tensors."""
    if torch.compiler.is_dynamo_compiling():
        return True
    keys = torch._C._TorchDispatchModeKey
    return has_dispatch_mode() and any(
        torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)
    )


def function_modes() -> list[Any]:
    """What tells the active torch function modes apart. A default device is one of them."""
    if not torch._C._len_torch_function_stack():
        return []
    return [(type(x), getattr(x, "device", None)) for x in torch.overrides._get_current_function_mode_stack()]


def without_torch_function() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


class UnfinishedGraph:
    """The graph that `make_fx` is recording. Its methods also work in the middle of an op."""

    def __init__(self) -> None:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        mode: Any = get_proxy_mode()
        self._tracer = mode.tracer
        self._fake_mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        self.root = self._tracer.root  # It holds the constants.

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ops run for real, with autograd and `torch.func` as they were when tracing began."""
        with torch._C._ForceDispatchKeyGuard(*self._keys), without_modes(), without_torch_function():
            yield

    def add_input(self, real: torch.Tensor) -> torch.Tensor:
        """Gives the fake tensor that stands for the new last input."""
        from torch.fx.experimental.proxy_tensor import track_tensor_tree

        graph = self._tracer.graph
        inputs = graph.find_nodes(op="placeholder")
        with self.paused():
            fake = self._fake_mode.from_tensor(real, static_shapes=True)
            with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before(None):
                proxy = self._tracer.create_proxy("placeholder", f"input_{len(inputs)}", (), {})
            track_tensor_tree(fake, proxy, constant=None, tracer=self._tracer)
        return fake

    def node_of(self, fake: torch.Tensor) -> torch.fx.Node | None:
        slot = self._tracer.tensor_tracker.get(fake)
        return None if slot is None else slot.proxy.node

    def tensors(self) -> list[tuple[torch.Tensor, torch.fx.Node]]:
        """The fake tensors that are alive, each with the node that gives its value."""
        return [(x, slot.proxy.node) for x, slot in self._tracer.tensor_tracker.items() if fake_mode_of(x)]


def inlining_compiled_functions() -> AbstractContextManager[Any]:
    """Under `make_fx`, what `torch.compile` wraps then runs as plain Python."""
    from torch._dynamo import config

    return config.patch(error_on_nested_fx_trace=False)


def make_real(fake: torch.Tensor, real: torch.Tensor) -> None:
    """Turns the fake tensor's Python object into an alias of the real one, wherever it is held."""
    is_parameter = isinstance(fake, torch.nn.Parameter)
    trains = is_parameter and fake.requires_grad
    torch._C._swap_tensor_impl(fake, real.detach().requires_grad_(trains))
    fake.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor
    vars(fake).clear()


def intercepting_ops(handler: Callable[[Any, Any, Any], Any]) -> Any:
    """A dispatch mode, which calls `handler(op, args, kwargs)` in place of each op."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Intercepting(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Otherwise Dynamo would skip the frame of a `cond`, now and ever after.

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handler(op, args, kwargs or {})  # type: ignore[attr-defined]

    mode: Any = Intercepting()
    mode.handler = handler  # not in the class, which only the garbage collector frees
    return mode


@contextmanager
def intercepting_apply(handler: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """In this thread, `handler(apply, args, kwargs)` runs for each `autograd.Function`, which no mode sees.

    Hold `tracing_lock`. From torch 2.14 on, `apply` is written in C, and one that was bound before escapes.
    """
    functions = torch.autograd.function
    is_python = isinstance(vars(functions.Function)["apply"], classmethod)
    base: Any = functions._SingleLevelFunction if is_python else functions.Function
    handlers, outer = {threading.get_ident(): handler}, vars(base).get("apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        original, handler = super(base, cls).apply, handlers.get(threading.get_ident())
        return handler(original, args, kwargs) if handler else original(*args, **kwargs)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        handlers.clear()
        if outer is None:
            del base.apply
        else:
            base.apply = outer


# Attributes of an `nn.Module` that matter only when a hook or a buffer is added, which shows by itself.
MODULE_BOOKKEEPING = {"_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_is_full_backward_hook"}
MODULE_BOOKKEEPING |= {"_forward_pre_hooks_with_kwargs", "_non_persistent_buffers_set"}


def globals_of_modules() -> list[tuple[dict[str, Any], list[str]]]:
    """The global variables that bear on what any `nn.Module` does: their namespaces and names."""
    hooks = [f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")]
    caching = ["_cache_enabled", "_cache"]
    return [(vars(torch.nn.modules.module), hooks), (vars(torch.nn.utils.parametrize), caching)]


def gradient_hooks(tensor: torch.Tensor) -> Any:
    """A dict of those that `register_hook` added, or None."""
    return tensor._backward_hooks


def borrows_memory(tensor: torch.Tensor) -> bool:
    """Whether its memory belongs to something else, such as a numpy array."""
    return has_strides(tensor) and not tensor.untyped_storage().resizable()


def is_view_of(view: torch.Tensor, base: torch.Tensor) -> bool:
    return view._base is base


def is_transform_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` made it, around another tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def overrides_ops(kind: type) -> bool:
    """Whether a tensor subclass has a `__torch_function__` or a `__torch_dispatch__` of its own."""
    off = torch._C._disabled_torch_function_impl, torch._C._disabled_torch_dispatch_impl
    return any(
        vars(base).get(name, off[0]) not in off
        for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]
        for name in ("__torch_function__", "__torch_dispatch__")
    )


def is_recomputing() -> bool:
    """Whether a checkpointed region is running for the second time."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")


def data_dependence_errors() -> tuple[type[Exception], ...]:
    """What tracing raises when it needs a tensor's values."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode


def errors_that_dynamo_skips() -> tuple[type[Exception], ...]:
    """If a backend raises one of these, the frame runs in eager with only a line in the log."""
    from torch._dynamo.exc import exceptions_allowed_to_be_fallback

    return exceptions_allowed_to_be_fallback


def op_without_fake_kernel(error: BaseException) -> Any:
    from torch._subclasses.fake_tensor import UnsupportedOperatorException

    return error.func if isinstance(error, UnsupportedOperatorException) else None


# CUDA graphs


def is_static(x: object) -> bool:
    """Whether it is a parameter, or has been marked by `mark_static_address`, as Dynamo marks buffers."""
    return isinstance(x, torch.nn.Parameter) or getattr(x, "_dynamo_static_input_type", None) is not None


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """It does not own the memory."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


def counter_of_users(tensors: Sequence[torch.Tensor]) -> Callable[[], int]:
    """A function whose result is higher while Python or C++ holds one of them, or its memory."""
    storages = {x.untyped_storage() for x in tensors}
    handles = [storage._cdata for storage in storages]
    of_tensor, of_storage = torch.Tensor._use_count, torch._C._storage_Use_Count  # type: ignore[attr-defined]

    def count() -> int:
        in_python = sum(map(sys.getrefcount, tensors)) + sum(map(sys.getrefcount, storages))
        return in_python + sum(map(of_tensor, tensors)) + sum(map(of_storage, handles))

    return count


def foreach_copy(destinations: Any, sources: Any) -> None:
    torch._foreach_copy_(destinations, sources)


@contextmanager
def allocating_in_pool(device_index: int, pool: Any) -> Iterator[None]:
    """This thread allocates from a pool of CUDA graphs, which is then never freed."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device_index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device_index, pool)


# torch.compile

BACKEND_REGISTRY = "torch._dynamo.backends.registry"


def offer_backend(registry: Any, name: str, location: str) -> None:
    """Adds a backend as an installed entry point would. Registering the function would clash with one."""
    from importlib.metadata import EntryPoint

    registry._BACKENDS.setdefault(name, EntryPoint(name, location, "torch_dynamo_backends"))


def keep_dynamo_out_of(modules: Sequence[str]) -> None:
    """It then compiles none of their frames, and breaks the graph at a call of one of their functions."""
    from torch._dynamo import trace_rules

    for module in modules:
        trace_rules.add(module)


# Autograd and transforms


def next_autograd_serial() -> int:
    """Autograd nodes that this thread makes from now on have at least this `autograd_serial`."""
    return torch.autograd._get_sequence_nr()


def autograd_serial(node: Any) -> int:
    return int(node._sequence_nr())


def compiled_function_of(node: Any) -> Any:
    """The `autograd.Function` subclass of a node that AOTAutograd made, else None."""
    function = getattr(node, "_forward_cls", None)
    return function if hasattr(function, "_aot_id") else None


def keep_saved_tensors(compiled_function: Any) -> None:
    """Says that the backward overwrites no saved tensor, without which AOTAutograd refuses `retain_graph`."""
    compiled_function.metadata.bw_donated_idxs = []


def has_hidden_results(compiled_function: Any) -> bool:
    """Whether it returns more than the graph does: new values of inputs, or the bases of views."""
    metadata = compiled_function.metadata
    return bool(metadata.num_mutated_inp_runtime_indices or metadata.num_intermediate_bases)


def version_of(tensor: torch.Tensor) -> int | None:
    """A count of the writes to a tensor, which inference tensors do not have."""
    return None if tensor.is_inference() else tensor._version


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:
        return list(map(version_of, tensors))


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def wanted_gradients(node: Any) -> list[bool]:
    """For each tensor argument of an `autograd.Function`, whether the running backward uses its gradient."""

    def is_wanted(earlier: Any) -> bool:
        try:
            return earlier is not None and torch._C._will_engine_execute_node(earlier)
        except RuntimeError:  # It refuses the very leaves that `autograd.grad` was asked for.
            return True

    return [is_wanted(earlier) for earlier, _ in node.next_functions]


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return in_func_transform() or in_dual_level()


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_higher_order_op(op: object) -> bool:
    """Such an op holds a graph: a checkpointed region, a condition, or a user's `autograd.Function`."""
    return isinstance(op, torch._ops.HigherOrderOperator)


def is_wrapper_subclass(value: object) -> bool:
    return hasattr(value, "__tensor_flatten__")


def saved_for_backward(compiled_function: Any, results: Sequence[Any]) -> Sequence[Any]:
    """Those of the forward graph's results that are the `saved_tensors` of the function's node."""
    metadata = compiled_function.metadata
    checked = getattr(metadata, "tensors_saved_for_backwards_with_vc_check_slice", None)
    return results[checked or metadata.tensors_saved_for_backwards_slice]


def dynamo_origin(node: torch.fx.Node) -> str | None:
    """The name of the node of Dynamo's graph that a node of AOTAutograd's was traced from."""
    origins = node.meta.get("from_node") or ()
    while origins and origins[0].from_node:
        origins = origins[0].from_node
    return origins[0].name if origins else None


def is_tracing_subgraph() -> bool:
    """Whether `make_fx` is in the body of a higher-order op, such as a branch of `cond`."""
    from torch.fx.experimental import proxy_tensor

    tracer = proxy_tensor._CURRENT_MAKE_FX_TRACER
    return tracer is not None and tracer.parent_tracer is not None


def in_dual_level() -> bool:
    """Whether tensors can have forward-mode tangents now."""
    return torch.autograd.forward_ad._current_level >= 0


def is_batched(x: object) -> bool:
    """Whether it is one of `torch.vmap`'s tensors, or of the older vmap behind `is_grads_batched`."""
    functorch = torch._C._functorch
    return isinstance(x, torch.Tensor) and (
        functorch.is_batchedtensor(x) or functorch.is_legacy_batchedtensor(x)
    )


@contextmanager
def outside_vmap() -> Iterator[None]:
    """For work on ordinary tensors. Either vmap would refuse a random op even on those."""
    older = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]
    with torch._C._ExcludeDispatchKeyGuard(older), torch._C._DisableFuncTorch():
        yield


def is_zero_tensor(x: object) -> bool:
    """Autograd gives such tensors, all zeros and without memory, as the derivative of `sgn` for one."""
    return isinstance(x, torch.Tensor) and x._is_zerotensor()


@contextmanager
def without_callers_modes() -> Iterator[None]:
    """For making what outlives the call: no mode, saved-tensor hook or inference mode shapes or sees it."""
    with ExitStack() as stack:
        stack.enter_context(without_modes())
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        suspend_hooks = torch._C._autograd._saved_tensors_hooks_set_tracing
        stack.callback(suspend_hooks, suspend_hooks(True))
        yield
