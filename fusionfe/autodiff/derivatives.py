"""Derivatives of any order, fused. Each is traced from torch's own formulas, and is itself differentiable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fusionfe import torch_private
from fusionfe.autodiff.batching import for_each_sample
from fusionfe.fx.decompositions import decompositions
from fusionfe.fx.program import lower
from fusionfe.fx.runner import Program
from fusionfe.options import CompilerOptions

Tensors = Sequence[Any]  # Some may be None.
Pure = Callable[[Tensors], Tensors]
Trace = Callable[[Callable[..., Tensors], Tensors], Any]
_LAYOUTS_KEPT = 16


def _trace(function: Callable[..., Tensors], tensors: Tensors) -> Any:
    return torch_private.trace_on_fakes(function, tensors, decompositions())


class Differentiable:
    """A function in torch's ops, from a list of tensors to another, that writes to none of them."""

    def __init__(self, function: Pure, options: CompilerOptions, trace: Trace = _trace) -> None:
        self._function = function
        self._options = options
        self._trace = trace
        self._derivatives: dict[Any, Differentiable] = {}
        self._programs: dict[Any, Program] = {}

    def __call__(self, inputs: Tensors, kind: str = "backward") -> Tensors:
        """`kind` is what reports call its graph."""
        if torch_private.is_tracing() or any(map(_has_no_values, inputs)):
            with torch_private.without_autocast():  # Its ops join the trace, or give shapes.
                return self._function(inputs)
        results = self._run(inputs, kind)
        return self.attach(results, inputs) if torch.is_grad_enabled() else results

    def gradients(self, inputs: Tensors, wanted: Sequence[bool], grads: Tensors) -> Tensors:
        """For each input its gradient or None, given those of the results. In grad mode they have a graph."""
        if any(map(torch_private.is_batched, grads)):
            return for_each_sample(functools.partial(self.gradients, inputs, wanted), grads, len(inputs))
        key = tuple(wanted), tuple(grad is not None for grad in grads)
        if not all(map(any, key)):
            return [None] * len(inputs)
        if key not in self._derivatives:
            function = functools.partial(_pull_back, self._function, *key)
            self._derivatives[key] = type(self)(function, self._options, self._trace)
        return self._derivatives[key]([*inputs, *(grad for grad in grads if grad is not None)])

    def attach(self, results: Tensors, inputs: Tensors) -> Tensors:
        """Gives autograd history to `results`, which must be this function's values at `inputs`."""
        return _Node.apply((self, results), *inputs)

    def _run(self, inputs: Tensors, kind: str = "backward") -> Tensors:
        with torch.no_grad(), torch_private.without_autocast():
            plain = list(map(_in_memory, inputs))
            key = tuple((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device) for x in plain)
            program = self._programs.get(key)
            if program is None:
                with torch_private.without_callers_modes():
                    module = self._trace(lambda *fakes: self._function(fakes), [x.detach() for x in plain])
                    program = lower(module, kind, options=self._options)
                self._programs = dict([*self._programs.items(), (key, program)][-_LAYOUTS_KEPT:])
            return program(plain)


def _has_no_values(x: Tensor) -> bool:
    return x.is_meta or torch_private.fake_mode_of(x) is not None


def _in_memory(x: Tensor) -> Tensor:
    """A trace serves all tensors of one layout, so it must not learn that some are zeros or negated."""
    return torch.zeros_like(x) if torch_private.is_zero_tensor(x) else x.resolve_conj().resolve_neg()


def has_tangent(values: Sequence[Any]) -> bool:
    return torch_private.in_dual_level() and any(
        torch_private.has_strides(x) and unpack_dual(x).tangent is not None for x in values
    )


def refuse_tangents(grads: Tensors) -> None:
    if has_tangent(grads):
        raise NotImplementedError(
            "a fused backward has no forward-mode derivative, but its gradient has a tangent; "
            "differentiate it with create_graph=True instead"
        )


def _pull_back(function: Pure, wanted: Sequence[bool], given: Sequence[bool], args: Tensors) -> Tensors:
    """The vector-Jacobian product. `args` are the function's inputs, and then the given gradients."""
    # An input that already requires a gradient is a leaf of the next higher derivative.
    inputs = [x.detach().requires_grad_() if w and not x.requires_grad else x for x, w in zip(args, wanted)]
    with torch.enable_grad():
        results = [y for y, is_given in zip(function(inputs), given, strict=True) if is_given]
    pairs = [(y, grad) for y, grad in zip(results, args[len(wanted) :]) if y is not None and y.requires_grad]
    if not pairs:
        return [None] * len(wanted)
    outputs, grads = zip(*pairs)
    leaves = [x for x, w in zip(inputs, wanted) if w]
    found = iter(
        torch.autograd.grad(outputs, leaves, grads, create_graph=torch.is_grad_enabled(), allow_unused=True)
    )
    return [next(found) if w else None for w in wanted]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[Differentiable, Tensors], *inputs: Tensor) -> Any:
        ctx.function, results = known
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(None if y is None else y.detach() for y in results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> Any:
        refuse_tangents(grads)
        return None, *ctx.function.gradients(ctx.saved_tensors, torch_private.wanted_gradients(ctx), grads)
