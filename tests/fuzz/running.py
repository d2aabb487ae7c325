"""Runs a torch program in eager and through one of fusionfe's ways in, and compares all that they leave."""

import functools
import os
import warnings
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import torch
import torch._functorch.config
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fusionfe import prims
from tests.fuzz import prelude
from tests.fuzz.cases import arguments

DERIVATIVES = {
    "first": "one backward",
    "second": "the gradient of a function of the gradients",
    "twice": "two backwards through a retained graph",
    "batched": "is_grads_batched",
    "of_sign": "a backward from `sgn`, whose gradient is a zero tensor without memory",
    "checkpointed": "one backward, with the call inside an eager checkpoint",
    "forward": "forward-mode tangents",
}
# How the messages of the documented refusals read.
_REFUSALS = ("fusionfe cannot trace", "create_graph=True is not supported for this compiled graph")


class Mismatch(AssertionError):
    pass


def overlaps(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _weights(y, phase=0):
    return (torch.arange(y.numel(), dtype=y.dtype, device=y.device) + phase).cos().view(y.shape)


def _gradients(kind, outputs, leaves):
    outputs = [y for y in outputs if y.requires_grad]
    if not outputs or not leaves:
        return []
    grad = functools.partial(torch.autograd.grad, inputs=leaves, materialize_grads=True)
    weights = [_weights(y) for y in outputs]
    if kind == "batched":
        stacked = [torch.stack([w, w.square()]) for w in weights]
        found = torch.autograd.grad(outputs, leaves, stacked, allow_unused=True, is_grads_batched=True)
        return [x.new_zeros(2, *x.shape) if g is None else g for g, x in zip(found, leaves)]
    if kind == "of_sign":
        return [
            g + x.detach()
            for g, x in zip(grad([outputs[0].sgn(), *outputs[1:]], grad_outputs=weights), leaves)
        ]
    first = grad(
        outputs, grad_outputs=weights, create_graph=kind == "second", retain_graph=kind in ("second", "twice")
    )
    if kind == "twice":
        return [*first, *grad(outputs, grad_outputs=[_weights(y, 1) for y in outputs])]
    if kind == "second":  # The leaves keep it differentiable where the gradients are constants.
        return [*first, *grad(sum(g.square().sum() + x.sum() for g, x in zip(first, leaves)))]
    return list(first)


class Side:
    """A program with modules and tensors of its own, which last from call to call. By itself, in eager."""

    plain = True

    def __init__(self, program, device):
        self.program, self.device, self.count = program, device, 0
        self.scope = prelude.names(self.plain) | {"__name__": prelude.__name__}
        torch.default_generator.manual_seed(0)
        exec("\n".join(program.setup), self.scope)
        for name, x in self.scope.items():
            if isinstance(x, (nn.Module, torch.Tensor)):
                self.scope[name] = x.to(device, torch.float64)
        parameters = ", ".join(f"x{i}" for i in range(len(program.calls[0])))
        body = "".join(
            f"    {line}\n" for line in ("out, masks = [], {}", *program.lines, "return out, masks")
        )
        exec(f"def program({parameters}):\n{body}", self.scope)
        self.function = self.scope["program"]
        self.run = self.step

    def modules(self):
        return [x for x in self.scope.values() if isinstance(x, nn.Module)]

    def state(self):
        tensors = [x for x in self.scope.values() if isinstance(x, torch.Tensor)]
        return tensors + [x for module in self.modules() for x in (*module.parameters(), *module.buffers())]

    def inputs(self, call):
        inputs, memories = arguments(call, self.device)
        if self.program.derivative != "forward":
            for (
                i
            ) in self.program.with_grad:  # Eager loses the gradient of a leaf that is a view, once updated.
                inputs[i] = inputs[i].detach().requires_grad_()
        return inputs, memories

    def step(self, *inputs):
        """The outputs, the dropout masks and the derivatives."""
        kind, function = self.program.derivative, self.function
        if kind == "forward":
            return self._with_tangents(list(inputs))
        if kind == "checkpointed":
            function = functools.partial(checkpoint, function, use_reentrant=False)
        with getattr(torch, self.program.grad_mode)():
            outputs, masks = function(*inputs)
        leaves = [inputs[i] for i in self.program.with_grad]
        leaves += [parameter for module in self.modules() for parameter in module.parameters()]
        return outputs, masks, _gradients(kind, outputs, leaves) if kind else []

    def _with_tangents(self, inputs):
        with forward_ad.dual_level():
            for i in self.program.with_grad:
                inputs[i] = forward_ad.make_dual(inputs[i].clone(), _weights(inputs[i]))
            outputs, masks = self.function(*inputs)
            pairs = [forward_ad.unpack_dual(y) for y in outputs]
            tangents = [torch.zeros_like(y) if tangent is None else tangent.clone() for y, tangent in pairs]
            return [y for y, _ in pairs], masks, tangents

    def call(self, call, masks=None):
        """With `masks`, dropout keeps the elements that they name."""
        if self.count:
            exec("\n".join(self.program.between), self.scope)
        self.count += 1
        if masks:
            self.scope["dropout"] = lambda x, name: x * masks[name] * 2
        inputs, memories = self.inputs(call)
        self.latest = call
        outputs, masks, gradients = self.run(*inputs)
        found = {"output": outputs, "memory": memories, "gradient": gradients, "state": self.state()}
        return found | {"masks": masks}


class Compiled(Side):
    plain = False

    def __init__(self, program, device, compiler="fusionfe"):
        super().__init__(program, device)
        torch.compiler.reset()
        self.function = torch.compile(self.function, backend=compiler)

    def call(self, call, masks=None):
        with torch._functorch.config.patch(activation_memory_budget=self.program.budget):
            return super().call(call)


class Traced(Side):
    """The derivatives are taken inside the traced function."""

    def __init__(self, program, device):
        super().__init__(program, device)
        self.scope["cond"] = torch.cond  # Python cannot branch on a traced value.
        self.scope["while_loop"] = torch.while_loop
        torch.compiler.reset()
        self.run = self._run
        self.traced = prims.make_traced(self.step)

    def _run(self, *inputs):
        before = [x.detach().clone() for x in (*inputs, *self.state())]
        try:
            return self.traced(*inputs)
        except RuntimeError as error:
            if not all(type(x) in (torch.Tensor, nn.Parameter) for x in self.state()):
                raise Mismatch("a failed trace has left a fake tensor behind") from None
            if not all(map(torch.equal, before, (*inputs, *self.state()))):
                raise Mismatch("a failed trace has changed a tensor") from None
            raise error


class UnderTheMode(Side):
    """Each call is traced by `make_fx` on real tensors, whose values are put back, and the graph is run."""

    def __init__(self, program, device, ours=True):
        super().__init__(program, device)
        self.run, self.ours = self._run, ours

    def _run(self, *inputs):
        before = [(x, x.data, x.detach().clone()) for x in self.state()]
        with prims.TorchRefsNvfuserCapabilityMode() if self.ours else nullcontext():
            graph = make_fx(lambda *xs: self.step(*xs), _error_on_data_dependent_ops=False)(
                *self.inputs(self.latest)[0]
            )
        for x, data, values in before:
            x.data = data.copy_(values)
        with torch.no_grad():
            return prims.execute(graph, *inputs) if self.ours else graph(*inputs)


WAYS = {"compile": Compiled, "make_traced": Traced, "capability_mode": UnderTheMode}


def _differences(got, want):
    for name in ("output", "memory", "gradient", "state"):
        if len(got[name]) != len(want[name]):
            yield f"{len(got[name])} {name}s, expected {len(want[name])}"
        # A gradient that is a small difference of large terms has their error.
        scale = max((x.abs().max().item() for x in want[name]), default=0) if name == "gradient" else 0
        for number, (a, b) in enumerate(zip(got[name], want[name])):
            if type(a) is not type(b):
                yield f"{name} {number} is a {type(a).__name__}, expected a {type(b).__name__}"
            elif a.shape != b.shape or a.dtype != b.dtype:
                yield f"{name} {number} is {a.dtype} {list(a.shape)}, expected {b.dtype} {list(b.shape)}"
            elif not (gap := (a - b).abs().max().item()) <= 1e-8 * (1 + max(b.abs().max().item(), scale)):
                yield f"{name} {number} is off by {gap}"
    for name, mask in got["masks"].items():
        if mask.numel() >= 256 and not 0.25 < mask.double().mean() < 0.75:
            yield f"dropout {name} keeps {mask.double().mean():.0%}"
    sharing = [
        [[overlaps(a, b) for b in (*side["memory"], *kept)] for a in kept]
        for side in (got, want)
        for kept in [(*side["output"], *side["state"])]
    ]
    if sharing[0] != sharing[1]:
        yield f"outputs and state share memory as {sharing[0]}, expected {sharing[1]}"


def _compare(program, make_side, device):
    side, eager = make_side(program, device), Side(program, device)
    for number, call in enumerate(program.calls):
        got = side.call(call)
        if difference := next(_differences(got, eager.call(call, got["masks"])), None):
            raise Mismatch(f"call {number}: {difference}")


def _failure(program, make_side, device):
    try:
        _compare(program, make_side, device)
    except Exception as error:
        return error
    return None


def _excuse(program, device, error):
    """Why the error is none of fusionfe's making, if so."""
    is_wrong = isinstance(error, Mismatch)
    if not is_wrong and any(words in str(error) for words in _REFUSALS):
        return "refused with the cause"
    if _failure(program, Side, device):
        return "refused by eager"
    if program.way == "capability_mode" and _failure(
        program, functools.partial(UnderTheMode, ours=False), device
    ):
        return "beyond make_fx"
    if program.way == "compile":
        # Values that Dynamo gets wrong are lost before any backend. Those that AOTAutograd does are not.
        compiler = "eager" if is_wrong else "aot_eager"
        theirs = _failure(program, functools.partial(Compiled, compiler=compiler), device)
        if type(theirs) is type(error):
            return "wrong in Dynamo alone" if is_wrong else "refused by torch's tracing"
    return None


def check(program, backend="emulator"):
    """Raises if fusionfe differs from eager, or if it fails where torch's own tracing does not."""
    device = "cuda" if backend == "cuda" else "cpu"
    with mock.patch.dict(os.environ, FUSIONFE_BACKEND=backend), warnings.catch_warnings(action="ignore"):
        with prims.reports() as graphs:
            error = _failure(program, WAYS[program.way], device)
        if error is None:
            return Counter(
                {program.way: 1, "with derivatives": int(bool(program.derivative)), "graphs": len(graphs)}
            )
        if excuse := _excuse(program, device, error):
            return Counter({excuse: 1})
    raise error
