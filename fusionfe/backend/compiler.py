"""From a graph of Dynamo's, through AOTAutograd, to fusions."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from fusionfe import torch_private
from fusionfe.autodiff.autograd import with_full_backward
from fusionfe.autodiff.derivatives import has_tangent
from fusionfe.autodiff.replay import Replay
from fusionfe.backend.passes.attention import simplify_attention
from fusionfe.backend.passes.partition import partition
from fusionfe.backend.passes.rewrites import speed_up
from fusionfe.backend.passes.updates import update_in_place
from fusionfe.backend.workarounds.overlap import guarded_on_overlap, writes_overlap
from fusionfe.backend.workarounds.pitfalls import (
    Untraceable,
    check_updates,
    name_of,
    tracked_aliases,
    written_inputs,
)
from fusionfe.backend.workarounds.saving import backward_buffers
from fusionfe.backend.workarounds.substitutes import substitute_calls
from fusionfe.backend.workarounds.views import keep_copies, take_out_views, with_views
from fusionfe.fx.decompositions import decompositions
from fusionfe.fx.program import lower


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: Any = None,
) -> Callable[..., Any]:
    """The backend. It takes Inductor's modes and options, so that a program needs no other change."""
    options = options or {}
    if mode is not None and mode not in torch_private.inductor_modes():
        raise ValueError(f"unknown mode {mode!r}; the fusionfe backend takes those of Inductor")
    for name in options:
        if name != "strict" and name.replace("-", "_") not in torch_private.inductor_options():
            raise ValueError(
                f"unknown option {name!r}; the fusionfe backend takes 'strict' and those of Inductor"
            )
    strict = bool(options.get("strict"))
    original = copy.deepcopy(module.graph)
    try:
        check_updates(module.graph)
        written = written_inputs(module.graph)
        keep_copies(module, written)
        views = take_out_views(module, written)
    except Untraceable as what:
        return _in_eager(module, str(what), strict)
    fuse_random = not options.get("fallback_random", torch_private.inductor_falls_back_for_random())
    simplify_attention(module)
    substitute_calls(module)
    trace = functools.partial(_trace, module, strict=strict, fuse_random=fuse_random)
    compiled = with_views(guarded_on_overlap(trace, example_inputs), views)
    return _carrying_tangents(compiled, module, original, strict)


def _carrying_tangents(
    compiled: Callable[..., Any], module: GraphModule, original: Graph, strict: bool
) -> Callable[..., Any]:
    """Tracing does not see forward-mode tangents, and Dynamo does not guard on them."""
    names = {name_of(node).lstrip("_") for node in original.nodes}
    eager = functools.cache(
        lambda: _in_eager(GraphModule(module, original), "a forward-mode tangent", strict)
    )

    def run(*args: Any) -> Any:
        if not torch_private.in_dual_level():
            return compiled(*args)
        is_dual = has_tangent(args)
        if is_dual and "unpack_dual" in names:  # Dynamo has taken the tangent for None.
            raise NotImplementedError(
                "a compiled function cannot unpack the forward-mode tangent of an argument; "
                "call unpack_dual on its result"
            )
        return eager()(*args) if is_dual or "make_dual" in names else compiled(*args)

    return run


def _in_eager(module: GraphModule, what: str, strict: bool) -> Callable[..., Any]:
    problem = f"torch's tracing would get {what} wrong"
    if strict:
        raise RuntimeError(problem)
    warnings.warn(f"fusionfe runs this graph in eager: {problem}", stacklevel=1)
    return module.forward


def _trace(
    module: GraphModule, inputs: Sequence[Any], strict: bool, fuse_random: bool
) -> tuple[Callable[..., Any], Sequence[int]]:
    """The compiled function, and the positions of the arguments that it may write to."""
    count = len(inputs)  # torch keeps the compilers below for good, so they must not hold the inputs.
    written: Sequence[int] = range(count)
    # Where AOTAutograd merges overlapping arguments, it makes such results from the wrong tensor.
    if tracked_aliases(module.graph) and writes_overlap(inputs, written_inputs(module.graph)):
        update = "an update of overlapping arguments beside results that share memory"
        return _in_eager(module, update, strict), written
    forward: GraphModule | None = None  # if there is a backward

    def compile_half(kind: str, half: GraphModule, _: Any) -> Any:
        nonlocal written, forward
        if kind == "forward":
            forward = half
        elif kind == "inference":
            speed_up(half.graph)
        if kind != "backward":  # Nothing says which of a backward's inputs overlap.
            update_in_place(half.graph, torch_private.results_on_inputs(), strict)
        flags = torch_private.written_inputs() if kind != "backward" else None
        # The positions differ where AOTAutograd has merged aliases or unwrapped subclasses.
        if flags is not None and (len(flags) == count or not any(flags)):
            written = [position for position, flag in enumerate(flags) if flag]
        program = lower(half, kind, strict=strict, fuse_random=fuse_random)
        return torch_private.accepts_boxed_arguments(lambda arguments: program(arguments))

    compiled = torch_private.aot_autograd(
        module,
        inputs,
        fw_compiler=functools.partial(compile_half, "forward"),
        bw_compiler=functools.partial(compile_half, "backward"),
        inference_compiler=functools.partial(compile_half, "inference"),
        partition_fn=functools.partial(partition, fuse_random=fuse_random),
        decompositions=decompositions(fuse_random),
    )
    if forward is None:
        return compiled, written
    is_one_to_one = len(forward.graph.find_nodes(op="placeholder")) == count
    buffers = backward_buffers(forward.graph) if is_one_to_one else []
    if buffers and writes_overlap(inputs, buffers):  # AOTAutograd merges only what the forward writes to.
        compiled = _in_eager(module, "a backward's update of overlapping arguments", strict)
    else:
        compiled = with_full_backward(compiled, Replay(module, forward, written, fuse_random))
    return compiled, [*written, *buffers]
