"""One trace of a function: when it serves a call, and how it runs."""

import functools
import gc
import random
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fusionfe import torch_private
from fusionfe.fx.decompositions import decompositions
from fusionfe.fx.program import lower
from fusionfe.options import CompilerOptions
from fusionfe.prims.nvprims import MEANINGS
from fusionfe.prims.tracing.capture import Capture, Refusal
from fusionfe.prims.tracing.conditions import Condition, may_have_effects
from fusionfe.prims.tracing.effects import Change, Snapshot, Template, Templates, set_attribute
from fusionfe.prims.tracing.names import is_library
from fusionfe.prims.tracing.reader import compile_reader
from fusionfe.prims.tracing.state import PINNED, Path, State

_SEEDING = ("manual_seed", "manual_seed_all", "set_rng_state", "fork_rng")


@dataclass
class Trace:
    """`run(match(fn, args, kwargs))` does what `fn(*args, **kwargs)` would, unless `match` gives None."""

    unguarded: str | None = None  # why it serves only the call that made it, if so
    input_count: int = 0  # The graph's inputs come first among the values that `match` gives.
    reader: Any = None
    has_same_layouts: Any = None
    differentiated: list[int] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    constants: list[Tensor] = field(default_factory=list)  # kept alive for the reader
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
        if self.conditions and any(x.evaluate(given) != x.value for x in self.conditions):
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


def _batch_norm(decomposition: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """With the strides of ATen's CPU kernel, on which the views of a graph of real tensors rely."""
    results = decomposition(x, *args)
    if results is NotImplemented or not x.is_cpu:
        return results
    return results[0].contiguous(memory_format=torch_private.suggested_layout(x)), *results[1:]


def _decompositions() -> dict[Any, Callable[..., Any]]:
    table, op = decompositions() | MEANINGS, torch.ops.aten.native_batch_norm.default
    return table | {op: functools.partial(_batch_norm, table[op])}


def trace(
    fn: Callable[..., Any], args: Any, kwargs: Any, strict: bool, options: CompilerOptions
) -> tuple[Trace, list[Any]]:
    """Also gives what `match` would for this call. If it raises, the user's objects are as they were."""
    tracer = _Tracer(fn, args, kwargs)
    try:
        # A mode of the user's, such as a counter of FLOPs, is there for the real run.
        with torch_private.without_modes(), torch.autograd.set_multithreading_enabled(False):
            module = torch_private.trace_on_fakes(lambda: tracer.record(), [], _decompositions())
        tracer.finish_graph(module)
        tracer.trace.program = lower(module, "prims", strict=strict, options=options)
    except BaseException as error:
        tracer.take_back()
        if reason := _reason(error):
            name = getattr(fn, "__qualname__", type(fn).__name__)
            raise RuntimeError(f"fusionfe cannot trace {name}: {reason}{_users_line(error)}") from error
        raise
    if not tracer.trace.unguarded:
        with torch_private.without_modes():
            tracer.trace.has_same_layouts = torch_private.tensor_checker(
                tracer.given[: tracer.trace.input_count]
            )
    return tracer.trace, tracer.given


class _Tracer:
    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.trace = Trace()
        self.given: list[Any] = []
        self._undo: list[Callable[[], None]] = []  # for the changes that are still in the user's objects
        self._caches: list[tuple[Any, int]] = []
        self._fn = fn
        self._states = [State(fn, args, kwargs)]  # `record` takes it, so that its fake tensors can die.
        self._originals: dict[Path, Any] = {}  # the containers of arguments that were copied
        self._fakes: list[tuple[weakref.ref[Tensor], Node]] = []

    def record(self) -> list[Any]:
        """Runs under tracing, and gives the graph's outputs."""
        state = self._states.pop()
        self._caches = [(cache, cache.cache_info().misses) for cache in state.caches]
        capture = Capture(state)
        args, kwargs = (self._with_stand_ins(path, state, capture) for path in (state.args, state.kwargs))
        snapshot, seeds = Snapshot(state), _random_state()
        try:
            with capture.active(), torch_private.inlining_compiled_functions():
                result = self._fn(*args, **kwargs)
        finally:
            changes = snapshot.changes()
            self._undo = [change.undo for change in changes]
        if seeds != _random_state() or any(map(state.reads, _SEEDING)):
            state.give_up("it seeds a generator, or draws random numbers in Python")

        templates = Templates(state, list(capture.fakes), capture.paths)
        self.trace.result = templates.of(result)
        self._add_effects([*changes, *_changed_tensors(capture)], state, templates)
        self._add_guards(state, capture, list(templates.wanted))
        self.given = [self._originals.get(path, path.value) for path in templates.wanted]
        self._originals.clear()
        self._fakes = [(weakref.ref(fake), node) for fake, node in torch_private.UnfinishedGraph().tensors()]
        outputs = templates.outputs
        state.close()
        return outputs

    def take_back(self) -> None:
        for undo in reversed(self._undo):
            undo()
        for cache, misses in self._caches:
            if cache.cache_info().misses != misses:  # It may hold a fake tensor now.
                cache.cache_clear()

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
            unguarded, tensors_seen = state.unguarded, templates.tensors_seen
            key, new = templates.of(change.key), templates.of(change.new)
            if change.is_repeated or templates.tensors_seen > tensors_seen or change.path in self._originals:
                self.trace.effects.append((change.apply, templates.at(change.path), key, new))
                change.undo()
            else:
                staying.append(change.undo)
                state.unguarded = unguarded
                if not change.is_tally:
                    name = change.path.name.lstrip("$") or change.key
                    state.give_up(f"it changes the Python value {name!r}")
        self._undo = staying

    def _add_guards(self, state: State, capture: Capture, wanted: list[Path]) -> None:
        paths, trace = list(capture.fakes), self.trace
        tensors = [path.value for path in paths]
        trace.input_count, trace.conditions = len(paths), capture.conditions
        trace.differentiated = [paths.index(path) for path in capture.differentiated]
        if trace.differentiated and _gives_history_to_shared_memory(capture):
            raise Refusal(
                "it writes values that need a gradient to one of several tensors on the same memory, and "
                "then differentiates; pass their base, and make the views inside"
            )
        for x in _descendants(tensors, trace.differentiated):
            # Fake tensors keep the way from a view to its base, but no other history.
            if not any(torch_private.is_view_of(x, tensors[position]) for position in trace.differentiated):
                raise Refusal(
                    "autograd.grad would have to go back through the history of a tensor that was computed "
                    "before the call; compute it inside the function, or detach it"
                )
            state.give_up("it differentiates through a view that was made before the call")
        for path, fake in capture.fakes.items():
            # What `torch.from_numpy` gave during the call dies with it, but serves as a constant.
            if (
                path.step == PINNED
                and torch_private.borrows_memory(path.value)
                and not torch_private.was_written(fake)
            ):
                trace.constants.append(path.value)
        if not all(map(torch_private.has_strides, tensors)):
            state.give_up("it uses a tensor without strides")
        trace.unguarded = state.unguarded
        if trace.unguarded:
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

    def finish_graph(self, module: GraphModule) -> None:
        """Adds outputs for the fake tensors that are still alive, in places that the walk does not see."""
        graph = module.graph
        if any(fake() is not None for fake, _ in self._fakes):
            gc.collect()
        if escaped := [(fake, node) for alive, node in self._fakes if (fake := alive()) is not None]:
            self.trace.escaped = [fake for fake, _ in escaped]
            self.trace.unguarded = "it leaves a tensor in an object that cannot be watched"
            (output,) = graph.find_nodes(op="output")
            output.args = ([*output.args[0], *(node for _, node in escaped)],)
        for node in graph.nodes:
            if node.op == "get_attr" and torch_private.fake_mode_of(getattr(module, node.target, None)):
                raise Refusal(
                    "it uses a tensor that no op of the trace made, as `as_subclass` and `_base` give"
                )
            if node.op == "call_function" and may_have_effects(node):
                node.meta["has_effects"] = True


def _gives_history_to_shared_memory(capture: Capture) -> bool:
    """In eager the other views of the base gain that history too. Their stand-ins do not."""
    fakes = {path: fake for path, fake in capture.fakes.items() if torch_private.has_strides(path.value)}
    storage = torch_private.storage_id()
    sharers = Counter(storage(path.value) for path in fakes)
    return any(
        fake.grad_fn is not None and not path.value.requires_grad and sharers[storage(path.value)] > 1
        for path, fake in fakes.items()
    )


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
    if isinstance(error, NotImplementedError) and str(torch.Generator) in str(error):
        return f"torch {torch.__version__} cannot record an op that is given a `generator`"
    return None


def _users_line(error: BaseException) -> str:
    """The innermost line of the user's, or else of a stock module's."""
    users = stock = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module, place = frame.f_globals.get("__name__", ""), f" ({frame.f_code.co_filename}, line {line})"
        if not is_library(module):
            users = place
        elif module.startswith("torch.nn."):
            stock = place
    return users or stock
