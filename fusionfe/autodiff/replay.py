"""The backward of a compiled graph under `create_graph=True`.

AOTAutograd's backward reads saved values that have no history, so its results cannot be differentiated.
This one derives Dynamo's graph instead, from the graph's inputs, which every forward therefore keeps.
"""

import contextlib
import copy
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusionfe import torch_private
from fusionfe.autodiff.derivatives import Differentiable, Tensors
from fusionfe.autodiff.inputs import InputKinds, KeptInputs
from fusionfe.fx.decompositions import decompositions
from fusionfe.fx.editing import outputs
from fusionfe.fx.program import Lowered
from fusionfe.fx.runner import Program
from fusionfe.fx.seeds import drawn_by, is_seed
from fusionfe.fx.traced import NORMS, is_random, op_name, tensors_in, traced
from fusionfe.options import CompilerOptions

_NUMBERS_KEPT = 16


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"create_graph=True is not supported for this compiled graph: {reason}")


class Call(NamedTuple):
    """What one run of the forward leaves behind."""

    inputs: KeptInputs
    random_states: list[Tensor] | None


class Draw(NamedTuple):
    op: Any
    origin: str | None  # the name of its node in Dynamo's graph


class Forward:
    """What a replay must know of a traced graph. It can be pickled, as it needs no fake values afterwards."""

    def __init__(
        self,
        module: GraphModule,
        forward: GraphModule,
        written: Sequence[int],
        unread: Iterable[int],
        lower: Callable[..., Lowered],
    ) -> None:
        """`module` is Dynamo's graph, and `forward` is AOTAutograd's, which updates the `written` inputs."""
        self._graph, self._lower = forward, lower
        inputs, own_inputs = (part.graph.find_nodes(op="placeholder") for part in (module, forward))
        draws = _draws_in(forward)
        self.written, self.unread = frozenset(written), frozenset(unread)
        self.wrapped_numbers = frozenset(i for i, node in enumerate(inputs) if _is_wrapped_number(node))
        self.tensors = sum(isinstance(traced(x), Tensor) for x in own_inputs)
        positions = {x: i for i, x in enumerate(own_inputs)}
        self.passed_on = [positions.get(x) for x in outputs(forward.graph)]  # the input that each result is
        self.draws = [Draw(drawn_by(node), torch_private.dynamo_origin(node)) for node in draws]
        self.devices = list({x.device for node in draws for x in tensors_in(traced(node))})
        self.grad_mode = torch.is_grad_enabled()  # Dynamo guards on it, as on autocast.
        kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        self.autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        self.obstacle = _find_obstacle(module, len(own_inputs), self.written, draws)

    @functools.cached_property
    def with_draws(self) -> Lowered:
        """All results stay, so that the graph is cut as before and each draw gets the same numbers."""
        module = GraphModule(self._graph, copy.deepcopy(self._graph.graph))
        (output,) = module.graph.find_nodes(op="output")
        output.args = ((*output.all_input_nodes, *_draws_in(module)),)
        return self._lower(module, "forward")

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return state | {"with_draws": self.with_draws} if self.draws and not self.obstacle else state


class Replay:
    def __init__(self, module: GraphModule, forward: Forward, options: CompilerOptions) -> None:
        self._module, self._forward, self._options = module, forward, options
        self._written, self._draws, self._devices = forward.written, forward.draws, forward.devices
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._saved_at: dict[int, int] = {}
        self._kinds: InputKinds | None = None
        self._function = functools.lru_cache(_NUMBERS_KEPT)(self._specialise)
        self.obstacle = forward.obstacle

    def learn(self, function: Any) -> None:
        """From the `autograd.Function` that AOTAutograd has made of the graph."""
        if not self.obstacle and torch_private.has_hidden_results(function):
            self.obstacle = (
                "it updates an input that needs a gradient, or returns several views of one tensor"
            )
        saved = torch_private.saved_for_backward(function, self._forward.passed_on)
        self._saved_at = {position: index for index, position in enumerate(saved) if position is not None}

    def random_states(self) -> list[Tensor] | None:
        """To be taken before the forward."""
        is_capturing = any(device.type == "cuda" for device in self._devices) and torch_private.is_capturing()
        return None if is_capturing else list(map(_random_state, self._devices))

    def keep(self, args: Sequence[Any], random_states: list[Tensor] | None) -> Call:
        self._kinds = self._kinds or InputKinds(args, self._written, self._forward.unread)
        return Call(KeptInputs(args, self._kinds, self._saved_at), random_states)

    def gradients(self, node: Any, call: Call, grads: Tensors) -> Tensors:
        """For each argument of the forward that made `node`."""
        if (changed := call.inputs.first_changed()) is not None:
            name = self._inputs[changed].name
            raise refusal(f"its input {name} has been modified in place since the forward")
        given, wanted = call.inputs.unpack(node), torch_private.wanted_gradients(node)
        positions = [i for i, x in enumerate(given) if isinstance(x, Tensor)]
        numbers = {i: x for i, x in enumerate(given) if not isinstance(x, Tensor)}
        numbers |= {i: given[i].item() for i in self._forward.wrapped_numbers}
        copied = self._written | {i for i in positions if given[i].is_inference()}  # Those cannot be saved.
        args = [x.clone() if i in copied else x for i, x in enumerate(given)]
        draws = self._draw_again(args, call.random_states) if self._draws else []
        function = self._function(tuple(numbers.items()))
        found = function.gradients(
            [args[i] for i in positions] + draws, [*wanted, *[False] * len(draws)], grads
        )
        by_position = dict(zip(positions, found))
        return [by_position.get(i) for i in range(len(args))]

    def _draw_again(self, args: Sequence[Any], states: list[Tensor] | None) -> list[Tensor]:
        if states is None:
            raise refusal("it draws random values while a CUDA graph is being captured")
        present = list(map(_random_state, self._devices))
        try:
            _set_random_states(self._devices, states)
            with torch.no_grad(), torch_private.without_autocast(), torch_private.outside_vmap():
                return list(self._forward_with_draws(list(args))[-len(self._draws) :])
        finally:
            _set_random_states(self._devices, present)

    @functools.cached_property
    def _forward_with_draws(self) -> Program:
        return self._forward.with_draws.start()

    def _specialise(self, numbers: tuple[tuple[int, Any], ...]) -> Differentiable:
        return Differentiable(functools.partial(self._evaluate, dict(numbers)), self._options, self._trace)

    def _evaluate(self, numbers: dict[int, Any], tensors: Tensors) -> Tensors:
        remaining, args = iter(tensors), []
        for position in range(len(self._inputs)):
            if position not in numbers:
                args.append(next(remaining).clone() if position in self._written else next(remaining))
            elif position in self._forward.wrapped_numbers:
                next(remaining)
                args.append(SimpleNamespace(item=functools.partial(numbers.get, position)))
            else:
                args.append(numbers[position])
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._forward.grad_mode))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The other kernels have one derivative only.
            for kind, dtype in self._forward.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            return [y if isinstance(y, Tensor) else None for y in _Run(self._module).run(*args)]

    def _trace(self, function: Callable[..., Tensors], tensors: Tensors) -> GraphModule:
        """Each random op gives way to the argument that holds what it drew in the forward."""
        pending: list[tuple[Draw, Tensor]] = []

        def with_draws(*fakes: Tensor) -> Tensors:
            pending[:] = zip(self._draws, fakes[self._forward.tensors :])
            return function(*fakes)

        def drawn(op: Any, *args: Any, **kwargs: Any) -> Tensor:
            own = [pair for pair in pending if pair[0].origin == _running.get()]
            if not own:  # The forward has dropped it as unused. Then so does the derivative.
                return NotImplemented
            (draw, values), like = own[0], args[0]
            shape = like.shape if isinstance(like, Tensor) else like
            if draw.op is not op or (isinstance(shape, Sequence) and tuple(shape) != values.shape):
                raise refusal(f"the random values of {op} cannot be drawn again")
            pending[:] = [pair for pair in pending if pair[0] is not draw]
            return values.clone()

        table = decompositions() | {op: functools.partial(drawn, op) for op, _ in self._draws}
        module = torch_private.trace_on_fakes(with_draws, tensors, table)
        module.graph.eliminate_dead_code(lambda node: not is_random(node.target) and node.is_impure())
        if unmatched := [draw.op for draw, _ in pending] + list(map(drawn_by, _draws_in(module))):
            raise refusal(f"the random values of {unmatched[0]} cannot be drawn again")
        return module


_running: ContextVar[str] = ContextVar("running")


class _Run(Interpreter):
    """Runs Dynamo's graph, with the name of the present node in `_running`."""

    def run_node(self, node: Node) -> Any:
        _running.set(node.name)
        return super().run_node(node)


def _find_obstacle(
    module: GraphModule, traced_inputs: int, written: Iterable[int], draws: list[Node]
) -> str | None:
    inputs = module.graph.find_nodes(op="placeholder")
    for node in module.graph.nodes:
        if torch_private.is_higher_order_op(node.target) or node.op == "call_module":
            return f"it calls {getattr(node.target, '__name__', node.target)}"
    if len(inputs) != traced_inputs:
        return "some of its inputs overlap or are tensor subclasses"
    if any(torch_private.is_wrapper_subclass(node.meta.get("example_value")) for node in inputs):
        return "some of its inputs are tensor subclasses"
    for position in written:
        if not _is_only_a_statistic(inputs[position]):
            return f"it updates its input {inputs[position].name} in place"
    for node in draws:
        if not isinstance(traced(node), Tensor) or torch_private.mutates_arguments(drawn_by(node)):
            return f"the random values of {op_name(node)} cannot be drawn again"
    return None


def _draws_in(module: GraphModule) -> list[Node]:
    """Attention is tagged as random. If it does drop out, its replay has a draw too many, and is refused."""
    return [
        node
        for node in module.graph.nodes
        if is_random(drawn_by(node)) and not is_seed(node) and "attention" not in op_name(node)
    ]


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_random_states(devices: Sequence[torch.device], states: Sequence[Tensor]) -> None:
    for device, state in zip(devices, states):
        if device.type == "cuda":
            torch.cuda.set_rng_state(state, device)
        else:
            torch.set_rng_state(state)


def _is_wrapped_number(node: Node) -> bool:
    """Dynamo passes a Python float that varies as a 0-d tensor."""
    is_tensor = isinstance(node.meta.get("example_value"), Tensor)
    return is_tensor and {(user.op, user.target) for user in node.users} == {("call_method", "item")}


def _is_only_a_statistic(node: Node) -> bool:
    """Whether no result depends on a written input, whose old value is then not needed."""
    for user in node.users:
        if user.target in NORMS:
            named = inspect.signature(user.target).bind(*user.args, **user.kwargs).arguments
            others = [x for name, x in named.items() if name not in ("running_mean", "running_var")]
            if named.get(NORMS[user.target]) is not True or any(x is node for x in others):
                return False
        elif user.target not in ("add_", operator.iadd) or user.args[0] is not node or user.users:
            return False
    return True
