"""Takes a graph of Dynamo's through AOTAutograd, and lowers the halves that come of it."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import GraphModule

from fusionfe import torch_private
from fusionfe.autodiff.autograd import with_full_backward
from fusionfe.autodiff.inputs import unread_inputs
from fusionfe.autodiff.replay import Forward, Replay
from fusionfe.backend.cudagraphs import with_cuda_graphs
from fusionfe.backend.passes.logits import unroll_chunks
from fusionfe.backend.passes.mutations import mutate_in_place
from fusionfe.backend.passes.partition import Freedoms, partition, rewrite_for_inference
from fusionfe.backend.passes.updates import update_in_place
from fusionfe.backend.workarounds.overlap import writes_overlap
from fusionfe.backend.workarounds.pitfalls import Untraceable, tracked_aliases, written_inputs
from fusionfe.backend.workarounds.saving import backward_buffers
from fusionfe.backend.workarounds.substitutes import without_regions
from fusionfe.fx.decompositions import decompositions
from fusionfe.fx.program import Lowered, lowered
from fusionfe.fx.report import CudaGraphReport, publish, publish_fallback
from fusionfe.fx.runner import Program
from fusionfe.options import CompilerOptions
from fusionfe.torch_private import compiling


@dataclass(frozen=True)
class Settings:
    """What the user gave to `torch.compile`."""

    strict: bool
    fuse_random: bool
    options: CompilerOptions
    given: str  # the mode and all the options, for the cache's key
    cuda_graphs: bool = False
    inductor: Mapping[str, Any] = field(default_factory=dict)  # its own options, for `flex_attention`


class Half:
    """A forward, backward or inference graph, as AOTAutograd calls it. Only the arguments are stored."""

    def __init__(self, lowered: Lowered, cuda_graphs: bool = False, first_saved: int | None = None) -> None:
        self.lowered = lowered
        self._cuda_graphs, self._first_saved = cuda_graphs, first_saved
        self._program: Program | None = None
        if lowered.report.kind != "backward":  # A backward may never run.
            self._start()

    def _start(self) -> Program:
        if self._cuda_graphs:
            publish(replace(self.lowered.report, cuda_graphs=(report := CudaGraphReport())))
            self._program = with_cuda_graphs(self.lowered.host, self._first_saved, report)
        else:
            self._program = self.lowered.start()
        return self._program

    def __call__(self, arguments: list[Any]) -> Any:
        return (self._program or self._start())(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Half, (self.lowered, self._cuda_graphs, self._first_saved)


@dataclass(frozen=True)
class Traced:
    """What has become of a graph, for one way in which its arguments overlap."""

    written: Sequence[int]  # the positions of the arguments that it may write to
    problem: str | None = None  # what tracing would get wrong, so that the graph runs in eager
    function: Callable[..., Any] | None = None  # AOTAutograd's, which cannot be stored
    entry: Any = None  # from which AOTAutograd makes that function again
    halves: Sequence[Half] = ()
    forward: Forward | None = None  # if there is a backward

    def as_data(self) -> "Traced":
        return replace(self, function=None)

    def start(self, module: GraphModule, settings: Settings) -> Callable[..., Any]:
        if self.problem:
            return in_eager(module, self.problem, settings)
        function = self.function or compiling.aot_function(self.entry)
        return (
            with_full_backward(function, Replay(module, self.forward, settings.options))
            if self.forward
            else function
        )


def in_eager(module: GraphModule, what: str, settings: Settings) -> Callable[..., Any]:
    problem = f"torch's tracing would get {what} wrong"
    if settings.strict:
        raise RuntimeError(problem)
    warnings.warn(f"fusionfe runs this graph in eager: {problem}", stacklevel=1)
    publish_fallback(module.graph, problem)
    return without_regions(module).forward


def trace(module: GraphModule, inputs: Sequence[Any], settings: Settings, to_store: bool = False) -> Traced:
    """With `to_store` the backward is lowered at once, and there is an `entry` if there can be one."""
    count = len(inputs)  # torch keeps the compilers below for good, so they must not hold the inputs.
    written: Sequence[int] = range(count)
    # Where AOTAutograd merges overlapping arguments, it makes such results from the wrong tensor.
    if tracked_aliases(module.graph) and writes_overlap(inputs, written_inputs(module.graph)):
        return Traced(written, "an update of overlapping arguments beside results that share memory")
    forward: GraphModule | None = None  # if there is a backward
    unread: list[int] = []
    halves: list[Half] = []
    is_whole = True
    freedoms = Freedoms(settings.fuse_random, not settings.options.batch_invariant, not settings.cuda_graphs)
    lower = functools.partial(
        lowered, fuse_random=settings.fuse_random, options=settings.options, inductor=settings.inductor
    )

    def compile_half(kind: str, half: GraphModule, _: Any) -> Half:
        nonlocal written, forward, unread
        first_saved = compiling.first_saved_result() if kind == "forward" else None
        if kind == "forward":
            forward, unread = half, unread_inputs(half.graph, first_saved or 0)
        elif kind == "inference":
            rewrite_for_inference(half.graph, freedoms)
        if kind == "backward":  # Nothing says which of its inputs overlap.
            mutate_in_place(half.graph, None)
        else:
            mutate_in_place(half.graph, compiling.results_on_inputs())
            update_in_place(half.graph, compiling.results_on_inputs(), settings.strict)
        unroll_chunks(half.graph)  # Last, as it adds up in place.
        flags = compiling.written_inputs() if kind != "backward" else None
        # The positions differ where AOTAutograd has merged aliases or unwrapped subclasses.
        if flags is not None and (len(flags) == count or not any(flags)):
            written = [position for position, flag in enumerate(flags) if flag]
        halves.append(Half(lower(half, kind, strict=settings.strict), settings.cuda_graphs, first_saved))
        return halves[-1]

    def compile_backward(half: GraphModule, inputs: Any) -> Program:
        nonlocal is_whole
        try:
            return compile_half("backward", half, inputs)
        except Exception as error:  # It concerns only those who run the backward.
            is_whole = False
            return functools.partial(_raise, error)

    try:
        function, entry = compiling.aot_autograd(
            module,
            inputs,
            to_store,
            fw_compiler=functools.partial(compile_half, "forward"),
            bw_compiler=compile_backward,
            inference_compiler=functools.partial(compile_half, "inference"),
            partition_fn=functools.partial(partition, freedoms=freedoms),
            decompositions=decompositions(settings.fuse_random),
        )
    except Untraceable as what:
        return Traced((), str(what))
    except torch_private.errors_that_dynamo_skips() as error:
        publish_fallback(
            module.graph, f"torch cannot trace it or its backward: {type(error).__name__}: {error}"
        )
        raise
    traced = Traced(written, None, function, entry if is_whole else None, halves)
    if forward is None:
        return traced
    is_one_to_one = len(forward.graph.find_nodes(op="placeholder")) == count
    buffers = backward_buffers(forward.graph) if is_one_to_one else []
    if buffers and writes_overlap(inputs, buffers):  # AOTAutograd merges only what the forward writes to.
        return Traced([*written, *buffers], "a backward's update of overlapping arguments")
    return replace(
        traced, written=[*written, *buffers], forward=Forward(module, forward, written, unread, lower)
    )


def _raise(error: Exception, _: Any) -> Any:
    raise error
