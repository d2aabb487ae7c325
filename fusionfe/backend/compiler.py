"""The `torch.compile` backend: rewrites a graph of Dynamo's, and loads its trace or makes one."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, GraphModule

from fusionfe import torch_private
from fusionfe.autodiff.derivatives import has_tangent
from fusionfe.backend import keys, saved
from fusionfe.backend.cache import Slot
from fusionfe.backend.passes.attention import simplify_attention
from fusionfe.backend.tracing import Settings, Traced, in_eager, trace
from fusionfe.backend.workarounds.overlap import OverlapGuard
from fusionfe.backend.workarounds.pitfalls import (
    Untraceable,
    check_custom_gradients,
    check_updates,
    name_of,
    written_inputs,
)
from fusionfe.backend.workarounds.substitutes import substitute_calls
from fusionfe.backend.workarounds.views import Reader, keep_copies, take_out_views, with_views
from fusionfe.options import NAMES, options_among
from fusionfe.torch_private import compiling


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: Any = None,
) -> Callable[..., Any]:
    """The backend. It takes Inductor's modes and options, so that a program needs no other change."""
    settings = _settings(options or {}, mode)
    is_ahead = compiling.compiles_ahead_of_time()
    graph = _compile(module, example_inputs, settings, is_ahead)
    if not is_ahead:
        return graph.start()
    halves = [half.lowered for half in graph.traced.halves]
    contents = functools.partial(saved.contents, graph.as_data, halves, keys.cards(module))
    return saved.Saveable(graph.start(), contents)


def _settings(options: Mapping[str, Any], mode: Any) -> Settings:
    if mode is not None and mode not in compiling.inductor_modes():
        raise ValueError(f"unknown mode {mode!r}; the fusionfe backend takes those of Inductor")
    own = ("strict", *NAMES)
    for name in options:
        if name not in own and name.replace("-", "_") not in compiling.inductor_options():
            raise ValueError(
                f"unknown option {name!r}; the fusionfe backend takes {', '.join(map(repr, own))} "
                "and those of Inductor"
            )
    fuse_random = not options.get("fallback_random", compiling.inductor_falls_back_for_random())
    return Settings(
        bool(options.get("strict")),
        fuse_random,
        options_among({"autotune": compiling.inductor_autotunes(mode, options), **options}),
        repr((mode, sorted(options.items()))),
        bool(options.get("triton.cudagraphs", compiling.inductor_uses_cuda_graphs(mode))),
        compiling.inductor_settings(mode, options),
    )


@dataclass(frozen=True)
class _Graph:
    """All that a compiled function is made from."""

    module: GraphModule  # as rewritten
    original: Graph
    settings: Settings
    traced: Traced
    views: dict[int, Reader]
    guard: OverlapGuard | None  # None if the graph cannot be traced at all
    can_trace: bool = True  # Tracing needs the fake values, which are not saved.

    def as_data(self) -> "_Graph":
        if self.traced.entry is None and not self.traced.problem:
            raise RuntimeError(
                "its graph holds a tensor or has an op with an ordered side effect, or its backward "
                "cannot be compiled"
            )
        return replace(self, traced=self.traced.as_data(), can_trace=False)

    def start(self) -> Callable[..., Any]:
        module, settings = self.module, self.settings
        compiled = self.traced.start(module, settings)
        if self.guard is None:
            return compiled
        can_trace = self.can_trace  # The function must not hold `self`, whose entry is large.

        def retrace(args: Sequence[Any]) -> Callable[..., Any]:
            if _reads_floats(module):  # Outside Dynamo, tracing has no value for one.
                return in_eager(module, "a new overlap of arguments beside a float that varies", settings)
            if can_trace:
                return trace(module, args, settings).start(module, settings)
            return in_eager(module, "arguments that overlap otherwise than when it was saved", settings)

        compiled = with_views(self.guard.around(compiled, retrace), self.views)
        return _carrying_tangents(compiled, module, self.original, settings)


def _reads_floats(module: GraphModule) -> bool:
    """Dynamo passes a float that varies as a 0-d tensor."""
    reads = module.graph.find_nodes(op="call_method", target="item")
    return any(node.all_input_nodes[0].op == "placeholder" for node in reads)


def _put_arguments_first(graph: Graph) -> None:
    """torch 2.11 may declare a size that an `autograd.Function` needs after an earlier use of it."""
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        body.prepend(node)


def _compile(module: GraphModule, inputs: Sequence[Any], settings: Settings, is_ahead: bool) -> _Graph:
    _put_arguments_first(module.graph)
    original = copy.deepcopy(module.graph)
    try:
        check_updates(module.graph)
        check_custom_gradients(module.graph)
        written = written_inputs(module.graph)
        keep_copies(module, written)
        views = take_out_views(module, written)
    except Untraceable as what:
        return _Graph(module, original, settings, Traced((), str(what)), {}, None)
    simplify_attention(module)
    substitute_calls(module)
    slot = Slot(module, inputs, settings)
    traced = slot.load()
    if traced is None:
        traced = trace(module, inputs, settings, to_store=slot.is_usable or is_ahead)
        if traced.entry is not None:
            slot.store(traced.as_data())
    return _Graph(module, original, settings, traced, views, OverlapGuard(inputs, traced.written))


def _carrying_tangents(
    compiled: Callable[..., Any], module: GraphModule, original: Graph, settings: Settings
) -> Callable[..., Any]:
    """Tracing does not see forward-mode tangents, and Dynamo does not guard on them."""
    names = {name_of(node).lstrip("_") for node in original.nodes}
    eager = functools.cache(
        lambda: in_eager(GraphModule(module, original), "a forward-mode tangent", settings)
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
