"""What a `torch.compile` backend needs of AOTAutograd, its partitioner, its caches and Inductor."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from fusionfe.torch_private import (
    example_value,
    fake_mode_of,
    function_modes,
    is_transforming,
    is_view,
    tracing_lock,
    without_autocast,
)


def inductor_modes() -> list[str]:
    from torch._inductor import list_mode_options

    return list(list_mode_options())


def inductor_options() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def inductor_uses_cuda_graphs(mode: str | None) -> bool:
    from torch._inductor import config, list_mode_options

    return bool((list_mode_options(mode) if mode else {}).get("triton.cudagraphs", config.triton.cudagraphs))


def inductor_autotunes(mode: str | None, options: Mapping[str, Any]) -> bool:
    """Whether the mode or the options ask for it. A global setting is meant for Inductor alone."""
    from torch._inductor import list_mode_options

    given = {**(list_mode_options(mode) if mode else {}), **options}
    return bool(given.get("max_autotune", given.get("max-autotune")))


def inductor_falls_back_for_random() -> bool:
    """The global setting with which programs ask compiled code for eager's random values."""
    from torch._inductor import config

    return bool(config.fallback_random)


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of Inductor's options that a call of `torch.compile` sets."""
    from torch._inductor import list_mode_options

    named = {name.replace("-", "_"): value for name, value in options.items()}
    known = set(inductor_options() if named else ())
    return (list_mode_options(mode) if mode else {}) | {name: x for name, x in named.items() if name in known}


def compile_with_inductor(module: Any, fakes: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A function of one list for a functional graph, from inside a backend. Dynamo takes over its guards.

    It empties the list, unless it is for `aot_compile`. Only then can it be pickled.
    """
    from torch._functorch import config as functorch
    from torch._inductor import compile_fx, config, standalone_compile

    mode, is_ahead = next(filter(None, map(fake_mode_of, fakes))), compiles_ahead_of_time()
    codes: list[Any] = []

    def compile_and_keep(*args: Any, **kwargs: Any) -> Any:
        codes.append(compile_fx.compile_fx_inner(*args, **kwargs))
        return codes[-1]

    settings = {"remat_using_tags_for_fwd_loss_bwd_graph": False, "enable_autograd_cache": is_ahead}
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        config.patch({**options, "triton.cudagraphs": False}),
        functorch.patch({name: x for name, x in settings.items() if hasattr(functorch, name)}),
        torch.fx.traceback.preserve_node_meta(enable=False),
        torch.no_grad(),
        without_autocast(),
    ):
        with mode:
            fakes = [x.detach() if isinstance(x, torch.Tensor) else x for x in fakes]
        if is_ahead:
            return _Artifact(
                standalone_compile(module, fakes, dynamic_shapes="from_tracing_context", aot=True)
            )
        # AOTAutograd's wrapper, which has nothing to do here, would hold every operand to the end.
        compile_fx.compile_fx(module, fakes, inner_compile=compile_and_keep)
    (code,) = codes
    return code


class _Artifact:
    def __init__(self, compiled: Any) -> None:
        from torch._inductor.standalone_compile import AOTCompiledArtifact

        self._compiled = (
            AOTCompiledArtifact.deserialize(compiled) if isinstance(compiled, bytes) else compiled
        )

    def __call__(self, operands: list[Any]) -> Any:
        return self._compiled(*operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Artifact, (self._compiled.serialize(),)


def aot_autograd(graph: Any, inputs: Sequence[Any], to_store: bool, **stages: Any) -> tuple[Any, Any]:
    """The compiled function, and with `to_store` an entry for `aot_function` where there can be one.

    Each compiler gives a function of one list, which it may empty. The entry holds those functions.
    """
    from torch._dynamo.backends import common
    from torch._functorch import config

    # From torch 2.13 on, a gradient is copied into its output's strides, and lost where those overlap.
    values = (
        node.meta.get("example_value") for node in graph.graph.find_nodes(op="output")[0].all_input_nodes
    )
    may_overlap = any(isinstance(x, torch.Tensor) and is_view(x) and not x.is_contiguous() for x in values)
    settings = {"guess_tangent_strides_as_outputs": False} if may_overlap else {}
    # This pass is for a graph that holds its own backward, but refuses a checkpointed dropout in any other.
    remat = "remat_using_tags_for_fwd_loss_bwd_graph"
    if hasattr(config, remat) and not any(node.target is torch.autograd.grad for node in graph.graph.nodes):
        settings[remat] = False
    for name in [name for name in stages if name.endswith("compiler")]:
        stages[name] = _output_code_compiler(stages[name], to_store)
    taking: Any = _taking_entries(graph) if to_store else nullcontext([])
    with config.patch(settings), taking as entries:
        function = common.aot_autograd(keep_inference_input_mutations=True, **stages)(graph, inputs)
    if not entries:
        return function, None
    entry, metadata = entries[0], entries[0].runtime_metadata
    entry.aot_joint_graph_str = entry.aot_forward_graph_str = entry.aot_backward_graph_str = None  # for logs
    # Made from an entry, the function would pass neither the graph's own tensors nor the tokens of effects.
    passes_more = (
        entry.sanitized_aot_config.num_params_buffers or metadata.tokens or metadata.num_backward_tokens
    )
    return function, None if passes_more else entry


def _output_code_compiler(compiler: Callable[..., Any], to_store: bool) -> Any:
    from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler

    def compile_half(*args: Any) -> Any:
        return _output_code(compiler(*args))

    return SerializableAOTDispatchCompiler(_output_code_class(), compile_half) if to_store else compile_half


def _output_code(function: Callable[..., Any]) -> Any:
    return _output_code_class()(function)


@functools.cache
def _output_code_class() -> Any:
    from torch._inductor.output_code import OutputCode

    class Code(OutputCode):
        def __init__(self, function: Callable[..., Any]) -> None:
            self.function, self._boxed_call = function, True

        def __call__(self, inputs: Sequence[Any]) -> Any:
            return self.function(inputs)

        def __reduce__(self) -> tuple[Any, ...]:
            return _output_code, (self.function,)

        def post_compile(self, *_: Any, **__: Any) -> None:
            pass

    return Code


@contextmanager
def _taking_entries(graph: Any) -> Iterator[list[Any]]:
    """AOTAutograd finds nothing in its cache for this graph, and the list gets what it would store there."""
    from unittest.mock import patch

    from torch._functorch import config
    from torch._functorch._aot_autograd import autograd_cache

    cache, own_key = autograd_cache.AOTAutogradCache, "fusionfe"
    make_key, look_up, save = autograd_cache.autograd_cache_key, cache._lookup, cache.save
    entries: list[Any] = []

    def key_of(module: Any, *args: Any, **kwargs: Any) -> Any:
        return (own_key, []) if module is graph else make_key(module, *args, **kwargs)

    def found(key: str, *args: Any, **kwargs: Any) -> Any:
        return None if key == own_key else look_up(key, *args, **kwargs)

    def taken(key: str, entry: Any, *args: Any, **kwargs: Any) -> Any:
        return entries.append(entry) if key == own_key else save(key, entry, *args, **kwargs)

    settings = ("enable_autograd_cache", "bundled_autograd_cache", "force_non_lazy_backward_lowering")
    with (
        tracing_lock(),
        config.patch(dict.fromkeys(settings, True)),
        patch.object(autograd_cache, "autograd_cache_key", key_of),
        patch.object(cache, "_lookup", staticmethod(found)),
        patch.object(cache, "save", staticmethod(taken)),
    ):
        yield entries


def aot_function(entry: Any) -> Callable[..., Any]:
    """The function that `aot_autograd` gave with this entry. Its guards are the caller's business."""
    entry = copy.copy(entry)
    entry.guards_expr = None
    function = entry.wrap_post_compile([], entry.sanitized_aot_config, {})
    return lambda *args: function(list(args))


def compiles_ahead_of_time() -> bool:
    """Whether `aot_compile` has called the backend."""
    from torch._functorch import config

    sign = "force_non_lazy_backward_lowering" if torch.__version__ < "2.11" else "bypass_autograd_cache_key"
    return bool(getattr(config, sign, False) and config.bundled_autograd_cache)


def serializable_callable() -> Any:
    """The base class of what a backend gives to `aot_compile`."""
    from torch._dynamo.aot_compile_types import SerializableCallable

    return SerializableCallable


def may_cache_trace() -> bool:
    """No if the user has turned torch's caches off, or for a part of a graph that DDP has split."""
    from torch._functorch._aot_autograd.autograd_cache import should_use_local_autograd_cache

    context = torch._guards.TracingContext.try_get()
    if context is None or context.fakify_first_call or getattr(context, "ddp_optimizer_ctx", None):
        return False
    return should_use_local_autograd_cache() and not (is_transforming() or traces_backward_again())


def tracing_settings() -> object:
    """torch's global state that changes what AOTAutograd traces, or how it partitions that."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch.fx.experimental import _config as fx

    backends, cuda = torch.backends, torch.backends.cuda
    autocast = [(x, torch.get_autocast_dtype(x)) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)]
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    # Its settings for caches change no trace, and `aot_compile` sets some.
    partitioner = [
        x for x in functorch.get_config_copy().items() if "cache" not in x[0] and "lazy" not in x[0]
    ]
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        (autocast, torch.is_autocast_cache_enabled(), torch.get_default_dtype(), function_modes()),
        (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        (*attention, cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        torch._C._get_sdp_priority_order(),
        (backends.cudnn.enabled, backends.cudnn.deterministic, backends.mkldnn.enabled),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        (dynamo.capture_scalar_outputs, dynamo.capture_dynamic_output_shape_ops, dynamo.specialize_float),
        (fx.backed_size_oblivious, torch.compiler.config.cache_key_tag),
        partitioner,
    )


def is_static_input(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo knows it as a parameter, a buffer or a tensor marked with `mark_static_address`."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def has_checkpoint_policy(module: torch.fx.GraphModule) -> bool:
    """Whether a function of the user's chooses what this checkpointed region saves."""
    return "_checkpoint_context_fn" in module.meta


def calls_users_code(function: Any) -> bool:
    """Whether a Python function of torch's in Dynamo's graph may stand for one of the user's."""
    homes = ("torch._dynamo", "torch._higher_order_ops", "torch._library", "torch.distributed", "torch.utils")
    return function.__module__.startswith(homes)


def symbols_of(sizes: Sequence[torch.SymInt]) -> set[Any]:
    """Under their first names, and under those that they have since turned out equal to."""
    return {x for size in sizes for x in (size.node._expr, size.node.expr) if x.is_Symbol}


def _guards() -> list[Any]:
    context = torch._guards.TracingContext.try_get()
    mode = context.fake_mode if context else None
    return mode.shape_env.guards if mode and mode.shape_env else []


def guards_on(sizes: Sequence[torch.SymInt]) -> str | None:
    """All that tracing has assumed of these sizes so far, for `adopt_guards`."""
    symbols = symbols_of(sizes)
    guards = [guard for guard in _guards() if guard.expr.free_symbols <= symbols]
    if not sizes:
        return None
    # torch joins guards by `and` with no parentheses, so one with an `or` would excuse all that follow it.
    choices = [guard for guard in guards if "|" in str(guard.expr)]
    groups = [[guard for guard in guards if "|" not in str(guard.expr)], *([guard] for guard in choices)]
    parts = (sizes[0].node.shape_env.produce_guards_expression(sizes, guards=group) for group in groups)
    return " and ".join(f"({part})" for part in parts if part) or None


def guards_beyond(sizes: Sequence[torch.SymInt]) -> list[str]:
    """What tracing has assumed of other symbols, such as floats."""
    symbols = symbols_of(sizes)
    return [str(guard.expr) for guard in _guards() if not guard.expr.free_symbols <= symbols]


def adopt_guards(guards: str | None, sizes: Sequence[torch.SymInt]) -> bool:
    """Whether they hold for the present values of the sizes. If so, Dynamo checks them from now on."""
    if guards is None:
        return True
    holds = sizes[0].node.shape_env.evaluate_guards_expression
    return bool(holds(guards, [int(example_value(size)) for size in sizes]) and holds(guards, sizes))


def record_artifact(key: str, content: bytes) -> None:
    """For `torch.compiler.save_cache_artifacts`, as an entry of AOTAutograd's cache."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheArtifact
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), key, content)


def loaded_artifacts(key: str) -> Path:
    """The folder in which `torch.compiler.load_cache_artifacts` leaves a file for each such entry."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    return Path(AOTAutogradCache._get_tmp_dir_for_key(key))


@contextmanager
def telling_partitioner(
    fused: Sequence[Any],
    cheap: Sequence[Any],
    is_move: Callable[[torch.fx.Node], bool],
    is_free: Callable[[torch.fx.Node], bool],
) -> Iterator[None]:
    """Beyond the ops on its own lists, it takes the `fused` for fusible, and may compute the `cheap` again.

    It prices a saved tensor 10% higher for each node between it and the backward; moves then do not count.
    None of its heuristics keeps it from computing a free node again.
    """
    from unittest.mock import patch

    from torch._functorch import partitioners
    from torch.utils._ordered_set import OrderedSet

    ops, solve = partitioners.get_default_op_list(), partitioners.solve_min_cut
    ops.fusible_ops.update(getattr(op, "overloadpacket", op) for op in (*fused, *cheap))
    ops.recomputable_ops.update(getattr(op, "overloadpacket", op) for op in cheap)

    def solve_as_told(graph: Any, info: Any, options: Any, dont_ban: Any = None, **others: Any) -> Any:
        for node in filter(info.is_required_fw, reversed(graph.nodes)):
            distances = (user.dist_from_bw + (not is_move(user)) for user in node.users)
            node.dist_from_bw = min(distances, default=node.dist_from_bw)
        return solve(
            graph, info, options, OrderedSet([*(dont_ban or ()), *filter(is_free, graph.nodes)]), **others
        )

    with (
        tracing_lock(),
        patch.object(partitioners, "get_default_op_list", lambda: ops),
        patch.object(partitioners, "solve_min_cut", solve_as_told),
    ):
        yield


def has_memory_budget() -> bool:
    """Whether the user has asked the partitioner to trade time for memory."""
    from torch._functorch import config

    return config.activation_memory_budget < 1


def min_cut_partition(joint: Any, inputs: Any, **options: Any) -> Any:
    """Without torch's CSE, which merges some random ops, and saving bases instead of their views."""
    from torch._functorch import config
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    for node in joint.graph.find_nodes(op="placeholder"):
        size = node.meta.get("val")
        # Under the name that it had before it turned out equal to another, torch 2.16 does not pass it on.
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node._expr != size.node.expr:
            node.meta["val"] = size.node.shape_env.create_symintnode(size.node.expr, hint=size.node.hint)
    with config.patch(cse=False, recompute_views=True):
        return min_cut_rematerialization_partition(joint, inputs, **options)


def inputs_written_afterwards(joint: torch.fx.Graph) -> list[torch.fx.Node]:
    """The placeholders whose new values the graph returns, for AOTAutograd to copy into them."""
    outputs = joint.find_nodes(op="output")[0].meta.get("desc", ())
    written = [getattr(output, "mutated_input", None) for output in outputs]
    return [x for x in joint.find_nodes(op="placeholder") if x.meta.get("desc") in filter(None, written)]


def traces_backward_again() -> bool:
    """Whether compiled autograd is on, which gives a backward graph to Dynamo."""
    from torch._dynamo import compiled_autograd, config

    return bool(config.compiled_autograd or compiled_autograd.compiled_autograd_enabled)


def results_on_inputs() -> list[int]:
    """The positions of the results that AOTAutograd will replace by an input or a view of one.

    They are those of the forward or inference graph that it is compiling. In doubt there are none.
    """
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if metadata is None or metadata.tokens:
        return []
    parts = (*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta)
    if any(hasattr(part, "attrs") for part in parts):  # A subclass is several tensors there.
        return []
    results = enumerate(metadata.output_info, metadata.num_mutated_inp_runtime_indices)
    return [i for i, info in results if info.output_type.name in ("alias_of_input", "is_input")]


def written_inputs() -> list[bool] | None:
    """Inside a forward compiler: for each input of the graph, whether the function writes to it."""
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return None
    return [info.mutates_data or info.mutates_metadata for info in context.fw_metadata.input_info]


def first_saved_result() -> int | None:
    """Inside a forward compiler: from this position on, the graph's results are only for the backward."""
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    return None if metadata is None else metadata.num_forward


def is_in_backward(node: torch.fx.Node) -> bool:
    """Whether a node of a joint graph was traced during the backward."""
    tag = node.meta.get("partitioner_tag")
    if tag is None:  # The backward of an `autograd.Function` is not tagged, but all of the forward is.
        return next(iter(node.graph.nodes)).meta.get("partitioner_tag") == "is_forward"
    return tag in ("is_backward", "must_be_in_backward")


def is_gradient(placeholder: torch.fx.Node) -> bool:
    """Whether an input of a joint graph is the gradient of a result."""
    return "tangents" in str(placeholder.target)


def add_backward_input(joint: torch.fx.Graph, value: Any) -> torch.fx.Node:
    """A placeholder that the partitioner takes for a gradient, so that only the backward has it."""
    with joint.inserting_after(joint.find_nodes(op="placeholder")[-1]):
        node = joint.placeholder(f"tangents_extra_{len(joint.find_nodes(op='placeholder'))}")
    node.meta["val"] = value
    return node


def save_by_reference(result: torch.fx.Node) -> None:
    """Keeps a saved tensor from saved-tensor hooks and from the version check, from torch 2.11 on."""
    result.meta["saved_tensor_with_no_vc_check"] = True
