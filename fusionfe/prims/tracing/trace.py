"""One trace of a function: when it serves a call, and how it runs."""

import gc
import random
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fusionfe import torch_private
from fusionfe.prims.decompositions import decompositions
from fusionfe.prims.nvprims import MEANINGS
from fusionfe.prims.program import lower
from fusionfe.prims.traced import op_name
from fusionfe.prims.tracing.capture import Capture, Refusal
from fusionfe.prims.tracing.effects import Change, Snapshot, Template, Templates, set_attribute
from fusionfe.prims.tracing.names import is_library
from fusionfe.prims.tracing.reader import compile_reader
from fusionfe.prims.tracing.state import Path, State

# They update running statistics, though their schemas do not say so.
_UNDECLARED_WRITERS = {
    f"aten.{name}"
    for name in (
        "batch_norm_update_stats",
        "batch_norm_gather_stats",
        "batch_norm_gather_stats_with_counts",
        "cudnn_batch_norm",
        "miopen_batch_norm",
    )
}


@dataclass
class Trace:
    """`run(match(fn, args, kwargs))` does what `fn(*args, **kwargs)` would, unless `match` gives None."""

    is_reusable: bool = False
    input_count: int = 0  # The graph's inputs come first among the values that `match` gives.
    reader: Any = None
    has_same_layouts: Any = None
    differentiated: list[int] = field(default_factory=list)
    program: Any = None
    result: Any = None
    effects: list[tuple[Callable[..., None], Template, Template, Template]] = field(default_factory=list)
    escaped: list[Tensor] = field(default_factory=list)  # fake tensors, for the last results of the graph

    def match(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> list[Any] | None:
        given = self.reader(fn, args, kwargs)
        if given is None or not self.has_same_layouts(*given[: self.input_count]):
            return None
        if self.differentiated and _descendants(given[: self.input_count], self.differentiated):
            return None
        return given

    def run(self, given: list[Any]) -> Any:
        with torch.no_grad(), torch_private.without_autocast():
            outputs = self.program(given[: self.input_count])
        if self.escaped:
            for fake, real in zip(self.escaped, outputs[-len(self.escaped) :]):
                torch_private.make_real(fake, real)
        made: dict[int, Any] = {}
        for apply, *operands in self.effects:
            apply(*[operand(given, outputs, made) for operand in operands])
        return self.result(given, outputs, made)


def trace(fn: Callable[..., Any], args: Any, kwargs: Any, strict: bool) -> tuple[Trace, list[Any]]:
    """Also gives what `match` would for this call. If it raises, the user's objects are as they were."""
    tracer = _Tracer(fn, args, kwargs)
    try:
        # A mode of the user's, such as a counter of FLOPs, is there for the real run.
        with torch_private.without_modes(), torch.autograd.set_multithreading_enabled(False):
            module = torch_private.trace_on_fakes(lambda: tracer.record(), [], decompositions() | MEANINGS)
        tracer.finish_graph(module)
        tracer.trace.program = lower(module, "prims", strict=strict)
    except BaseException as error:
        for undo in reversed(tracer.undo):
            undo()
        if reason := _reason(error):
            name = getattr(fn, "__qualname__", type(fn).__name__)
            raise RuntimeError(f"fusionfe cannot trace {name}: {reason}{_users_line(error)}") from error
        raise
    return tracer.trace, tracer.given


class _Tracer:
    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.trace = Trace()
        self.given: list[Any] = []
        self.undo: list[Callable[[], None]] = []  # for the changes that are still in the user's objects
        self._fn = fn
        self._states = [State(fn, args, kwargs)]  # `record` takes it, so that its fake tensors can die.
        self._originals: dict[Path, Any] = {}  # the containers of arguments that were copied
        self._fakes: list[tuple[weakref.ref[Tensor], Node]] = []

    def record(self) -> list[Any]:
        """Runs under tracing, and gives the graph's outputs."""
        state = self._states.pop()
        capture = Capture(state)
        args, kwargs = (self._with_stand_ins(path, state, capture) for path in (state.args, state.kwargs))
        snapshot, seeds = Snapshot(state), _random_state()
        try:
            with capture.active():
                result = self._fn(*args, **kwargs)
        finally:
            changes = snapshot.changes()
            self.undo = [change.undo for change in changes]
        state.is_guarded &= seeds == _random_state()

        templates = Templates(state, list(capture.fakes), capture.paths)
        self.trace.result = templates.of(result)
        self._add_effects([*changes, *_changed_tensors(capture)], state, templates)
        self._add_guards(state, capture, list(templates.wanted))
        self.given = [self._originals.get(path, path.value) for path in templates.wanted]
        self._originals.clear()
        self._fakes = [(weakref.ref(fake), node) for fake, node in torch_private.traced_tensors()]
        outputs = templates.outputs
        state.close()
        return outputs

    def _with_stand_ins(self, path: Path, state: State, capture: Capture) -> Any:
        """An argument with fake tensors, so that the real ones show if the function also captures them."""
        value, kind = path.value, type(path.value)
        if path.same_as or path.is_shared:  # Then `is` must go on telling the truth.
            return value
        if isinstance(value, Tensor):
            return value if path.children or vars(value) else capture.argument(path)
        children = [child for child in path.children if child.is_argument]
        if kind not in (tuple, list, dict) or not children:
            return value
        items = [self._with_stand_ins(child, state, capture) for child in children]
        if all(item is self._originals.get(child, child.value) for item, child in zip(items, children)):
            return value
        self._originals[path] = value
        path.value = dict(zip(value, items)) if kind is dict else kind(items)
        state.first[id(path.value)] = path
        return path.value

    def _add_effects(self, changes: list[Change], state: State, templates: Templates) -> None:
        """Assignments of tensors are taken back, to be made by each call. Python's other effects stay."""
        staying = []
        for change in changes:
            was_guarded, tensors_seen = state.is_guarded, templates.tensors_seen
            key, new = templates.of(change.key), templates.of(change.new)
            if change.is_repeated or templates.tensors_seen > tensors_seen or change.path in self._originals:
                self.trace.effects.append((change.apply, templates.at(change.path), key, new))
                change.undo()
            else:
                staying.append(change.undo)
                state.is_guarded = was_guarded and change.is_tally
        self.undo = staying

    def _add_guards(self, state: State, capture: Capture, wanted: list[Path]) -> None:
        paths, trace = list(capture.fakes), self.trace
        tensors = [path.value for path in paths]
        trace.input_count = len(paths)
        trace.differentiated = [paths.index(path) for path in capture.differentiated]
        for x in _descendants(tensors, trace.differentiated):
            # Fake tensors keep the way from a view to its base, but no other history.
            if not any(torch_private.is_view_of(x, tensors[position]) for position in trace.differentiated):
                raise Refusal(
                    "autograd.grad would have to go back through the history of a tensor that was computed "
                    "before the call; compute it inside the function, or detach it"
                )
            state.is_guarded = False
        trace.is_reusable = state.is_guarded and all(map(torch_private.has_strides, tensors))
        if not trace.is_reusable:
            return
        for path, x in zip(paths, tensors):
            # `as_strided` records an absolute offset.
            path.guard("not {v}.is_nested and {v}.storage_offset() == {c[0]}", x.storage_offset())
            if path.is_argument:  # It fails early when a function has a trace for each of many sizes.
                path.guard("{v}.shape == {c[0]}", x.shape)
            if x.requires_grad and trace.differentiated and not torch_private.gradient_hooks(x):
                path.guard("not {c[0]}({v})", torch_private.gradient_hooks)
        # Objects that were two must stay two if they are tensors, or if one of them is assigned to.
        distinct = [path for path in state.first.values() if isinstance(path.value, Tensor)]
        if trace.effects:
            distinct += [path for path in state.holders if path.parent]
        elif len(distinct) == len(paths):  # The check of the layouts sees to it.
            distinct = []
        distinct = list({id(path.value): path for path in distinct}.values())
        trace.reader = compile_reader(state, wanted, distinct)
        with torch_private.without_modes():
            trace.has_same_layouts = torch_private.tensor_checker(tensors)

    def finish_graph(self, module: GraphModule) -> None:
        """Adds outputs for the fake tensors that are still alive, in places that the walk does not see."""
        graph = module.graph
        if any(fake() is not None for fake, _ in self._fakes):
            gc.collect()
        if escaped := [(fake, node) for alive, node in self._fakes if (fake := alive()) is not None]:
            self.trace.escaped, self.trace.is_reusable = [fake for fake, _ in escaped], False
            (output,) = graph.find_nodes(op="output")
            output.args = ([*output.args[0], *(node for _, node in escaped)],)
        for node in graph.nodes:
            if node.op == "get_attr" and torch_private.fake_mode_of(getattr(module, node.target, None)):
                raise Refusal("it uses a fake tensor that is none of this call's, such as a view's `_base`")
            if node.op == "call_function" and _may_have_effects(node):
                node.meta["has_effects"] = True


def _changed_tensors(capture: Capture) -> list[Change]:
    """What was done to the inputs, beside writes to their memory."""
    assigned = [(path, "grad", value) for path, value in capture.gradients.items()]
    for path, fake in capture.fakes.items():
        if fake.is_leaf and path.value.is_leaf and fake.requires_grad != path.value.requires_grad:
            assigned.append((path, "requires_grad", fake.requires_grad))
        hooks = [len(torch_private.gradient_hooks(x) or ()) for x in (fake, path.value)]
        if hooks[0] != hooks[1]:
            raise Refusal("it leaves a hook on a tensor that it was given; register that outside")
    return [
        Change(path, set_attribute, name, new, lambda: None, is_repeated=True) for path, name, new in assigned
    ]


def _may_have_effects(node: Node) -> bool:
    """Nothing is known of a custom op's writes, and an op without results is there for its checks."""
    if not torch_private.is_op_overload(node.target):
        return False
    if node.target.namespace not in ("aten", "prims", "profiler"):  # type: ignore[union-attr]
        return True
    return op_name(node) in _UNDECLARED_WRITERS or op_name(node) == "aten._linalg_check_errors"


def _descendants(tensors: list[Tensor], positions: list[int]) -> list[Tensor]:
    """The tensors whose autograd history holds one of those at `positions`."""
    computed = [x for x in tensors if x.grad_fn is not None]
    if not computed:
        return []
    wanted = [tensors[position] for position in positions if tensors[position].requires_grad]
    edges = {tuple(torch.autograd.graph.get_gradient_edge(x)[:2]) for x in wanted}
    found = []
    for x in computed:
        seen: set[Any] = set()
        stack: list[Any] = [x.grad_fn]
        while stack and seen.isdisjoint(edges):
            earlier = [edge for edge in stack.pop().next_functions if edge[0] and edge not in seen]
            seen.update(earlier)
            stack += [node for node, _ in earlier]
        if not seen.isdisjoint(edges):
            found.append(x)
    return found


def _random_state() -> Any:
    """A function that draws in Python, or seeds torch, has to run on every call."""
    with torch_private.without_modes():
        generator = torch.default_generator.get_state().numpy().tobytes()
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(x).tobytes() for x in numpy_state.values()], generator


def _reason(error: BaseException) -> str | None:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, torch_private.data_dependence_errors()):
        return "Python needs a value or a size that depends on a tensor's contents; try torch.where"
    if op := torch_private.op_without_fake_kernel(error):
        return f"{op} has no kernel for fake tensors; see torch.library.register_fake"
    return None


def _users_line(error: BaseException) -> str:
    """The innermost line of the user's, or else of a stock module's."""
    frames = [
        (frame.f_globals.get("__name__", ""), frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    chosen = [x for x in frames if not is_library(x[0])] or [
        x for x in frames if x[0].startswith("torch.nn.")
    ]
    return f" ({chosen[-1][1].f_code.co_filename}, line {chosen[-1][2]})" if chosen else ""
