"""Cuts a host program into the runs of steps that a CUDA graph can hold, and the steps between them."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.fx.host import Fused, Host, Kind, Step, Variable, variables_in
from fusionfe.fx.placement import SOLVERS
from fusionfe.fx.traced import is_view

GPU = "cuda"

# They only launch: a custom op, a user's Triton kernel or attention. Others branch or have effects.
_PLAIN_HIGHER_ORDER_OPS = {
    "auto_functionalized",
    "auto_functionalized_v2",
    "triton_kernel_wrapper_functional",
}
_PLAIN_HIGHER_ORDER_OPS |= {"flex_attention", "flex_attention_backward"}
_READS_ON_HOST = "it reads a value on the host"


@dataclass(eq=False)
class Run:
    """Steps that one CUDA graph can hold."""

    device: torch.device | None = None
    steps: list[Step] = field(default_factory=list)
    # For each result, the variables from outside the run whose memory it may share.
    roots: dict[Variable, set[Variable]] = field(default_factory=dict)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        shared = self.roots_of(_aliased(step))
        self.roots.update(dict.fromkeys(step.results.values(), shared))

    def roots_of(self, variables: Collection[Variable]) -> set[Variable]:
        return {root for name in variables for root in self.roots.get(name, (name,))}

    @property
    def written(self) -> set[Variable]:
        return self.roots_of([name for step in self.steps for name in step.writes])

    @property
    def addressed(self) -> set[Variable]:
        """Variables from outside whose whole storage may matter, as it does to `as_strided`."""
        names: list[Variable] = []
        for step in self.steps:
            if isinstance(step.target, Fused):
                names += (
                    step.reads if any("as_strided" in str(op) for op in _library_ops(step.target)) else []
                )
            elif "as_strided" in step.op or step.op == "storage_offset":
                names += step.reads[:1]
        return self.roots_of(names)


def cut(host: Host, failed: Mapping[Any, str]) -> Iterator[Run | tuple[Step, str | None]]:
    """Runs, and other steps with the reason to report. `failed` has targets on which a capture has failed."""
    run = Run()
    for step in host.steps:
        device = next((device for device in step.devices if device.type == GPU), None)
        reason = failed.get(identity(step)) or _obstacle(step)
        # Arithmetic on the host can go ahead of the GPU's work, and must not split it.
        is_pure = step.kind is not Kind.FUSED and not step.writes and _is_builtin(step)
        if device is None and is_pure and run.roots.keys().isdisjoint(step.reads):
            yield step, reason if step.kind is Kind.CALL and step.devices else None
            continue
        if run.steps and (reason or (device and run.device != device)):
            yield run
            run = Run()
        if reason:
            yield step, reason
        else:
            run.device = run.device or device
            run.add(step)
    if run.steps:
        yield run


def identity(step: Step) -> Any:
    """Equal for steps that do the same, as in the layers of a model."""
    return step.target.executor if isinstance(step.target, Fused) else step.target


def program_of(run: Run, host: Host) -> Host:
    """The run as a program of its own, which gives the results that the rest of `host` needs."""
    reads = dict.fromkeys(name for step in run.steps for name in step.reads if name not in run.roots)
    end = host.steps.index(run.steps[-1])
    outputs = [name for name in run.roots if host.last_uses[name] > end]
    constants = {name: host.constants[name] for name in reads if name in host.constants}
    return Host(tuple(name for name in reads if name not in constants), constants, tuple(run.steps), outputs)


def only_for_backward(host: Host, first_saved: int) -> frozenset[Variable]:
    """The results from `first_saved` on and their bases, unless the user gets them too."""
    outputs: Sequence[Any] = host.outputs
    visible, saved = set(variables_in(outputs[:first_saved])), set(variables_in(outputs[first_saved:]))
    for step in reversed(host.steps):
        for names in (visible, saved):
            if not names.isdisjoint(step.results.values()):
                names.update(_aliased(step))
    return frozenset(saved - visible)


def with_portable_attention(host: Host) -> Host:
    """Lets a backward run uncaptured after a forward that was captured."""
    backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
    steps = (
        replace(x, target=_efficient_attention_backward) if x.target is backward else x for x in host.steps
    )
    return replace(host, steps=tuple(steps))


def _efficient_attention_backward(*args: Any, **kwargs: Any) -> Any:
    """Its seed and offset are on the GPU if they were made during a capture, and must be so only in one."""
    *tensors, seed, offset, dropout = args[:10]
    if dropout and seed.is_cuda and not torch_private.is_capturing():
        seed, offset = seed.cpu(), offset.cpu()
    backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
    return backward(*tensors, seed, offset, dropout, *args[10:], **kwargs)


def _library_ops(fused: Fused) -> list[Any]:
    return [record.args[0] for record in fused.definition.program.records if record.op == "aten"]


def _is_builtin(step: Step) -> bool:
    if torch_private.is_op_overload(step.target):
        return step.target.namespace in ("aten", "prims")
    return not torch_private.is_higher_order_op(step.target)


def _aliased(step: Step) -> Sequence[Variable]:
    """The operands whose memory its results may share."""
    if (
        step.kind is Kind.VIEW
        or step.target is operator.getitem
        or is_view(step.target)
        or "unsafe" in step.op
    ):
        return step.reads[:1]
    return step.writes if step.kind is Kind.CALL else ()


def _obstacle(step: Step) -> str | None:
    if any(device.type != GPU for device in step.devices):
        return "it works on the CPU"
    if len(step.devices) > 1:
        return "it uses several devices"
    if isinstance(step.target, Fused):
        return next(filter(None, map(_op_obstacle, _library_ops(step.target))), None)
    if step.kind is not Kind.CALL or (not step.devices and _is_builtin(step)):
        return None
    if torch_private.is_higher_order_op(step.target):
        writes_are_known = step.op == "triton_kernel_wrapper_mutation" and bool(step.writes)
        if step.op not in _PLAIN_HIGHER_ORDER_OPS and not writes_are_known:
            return "it branches on the host, or has a side effect"
        return _op_obstacle(step.args[0]) if step.args else None
    if not torch_private.is_op_overload(step.target):
        return None
    if not step.devices:
        return "it has a side effect"
    if step.kwargs.get("generator") is not None:
        return "it has a generator of its own"
    return _READS_ON_HOST if step.makes_unknown_size else _op_obstacle(step.target)


def _op_obstacle(op: Any) -> str | None:
    if not torch_private.is_op_overload(op):
        return None
    name = str(op)
    if "c10d" in name or "dtensor" in name:
        return "it is a collective"
    if torch.Tag.data_dependent_output in op.tags or any(part in name for part in (*SOLVERS, "linalg_check")):
        return _READS_ON_HOST
    if torch.Tag.cudagraph_unsafe in op.tags:
        return "it is tagged cudagraph_unsafe"
    if torch.Tag.inplace_view in op.tags or op.namespace in ("inductor", "streams", "fsdp", "profiler"):
        return "it has a side effect"
    if op.namespace == "aten" and any(part in name for part in ("rnn", "lstm", "gru", "ctc_loss")):
        return "cuDNN keeps state for it"
    return None
