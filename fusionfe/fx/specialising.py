"""Watches one run of a host program, to find what later runs with the same layouts need not work out again.

A tensor is *known* while its layout and alignment must be as they were in that run, and a number while its
value must be. That holds for tensor and int arguments, which the caller checks, and follows for results step
by step. An eager call's result is known only once it has been checked.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.executor.dispatch import Launcher
from fusionfe.executor.keys import surroundings
from fusionfe.executor.launcher import Loaded, has_custom_op
from fusionfe.fx.host import Fused, Host, Kind, Step, Variable, replace_leaves, variables_in
from fusionfe.fx.layouts import Layouts, is_plain_tensor
from fusionfe.ir.graph import CallerMemory
from fusionfe.records.inputs import Outline


@dataclass(frozen=True, eq=False)
class Inlined:
    """A definition whose launches are written into the graph's function."""

    loaded: Loaded
    launcher: Launcher
    unknown: tuple[Variable, ...]  # inputs that `layouts` must match
    layouts: Layouts

    def sizes(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The `inputs`, `shapes` and `strides` of the executable's symbols and guards."""
        inputs = self.launcher.inputs
        shapes = [x.shape if isinstance(x, Outline) else () for x in inputs]
        return inputs, shapes, [x.strides if isinstance(x, Outline) else () for x in inputs]


@dataclass(frozen=True, eq=False)
class Folded:
    """A view that is made from its strides alone."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from its operand


Plan = Inlined | Folded | None


def structure_of(plans: Sequence[Plan]) -> Hashable:
    """Equal for plans that differ only in sizes, which one function can serve."""
    return tuple(
        (plan.loaded, plan.unknown, bool(plan.launcher.find_overlaps))
        if isinstance(plan, Inlined)
        else bool(plan)
        for plan in plans
    )


def is_opaque(step: Step) -> bool:
    """Whether it may do more than make results and write elements: resize a tensor, or change the stream."""
    if step.kind is not Kind.CALL:
        return step.kind is Kind.FUSED and not isinstance(step.target, Fused)
    if not torch_private.is_op_overload(step.target):
        return bool(step.devices) or torch_private.is_higher_order_op(step.target)
    may_resize = torch.Tag.inplace_view in step.target.tags or torch_private.has_out_argument(step.target)
    return (
        step.target.namespace not in ("aten", "prims")
        or may_resize
        or step.op in ("aten.set_", "aten.resize_", "aten.resize_as_")
    )


def _escaping(host: Host) -> set[Variable]:
    """Views that must share their base's version counter, as they are written, returned or given away."""
    found = set(variables_in(host.outputs))
    for step in reversed(host.steps):
        found.update(step.writes)
        passes_on = step.kind is not Kind.FUSED and not found.isdisjoint(step.results.values())
        if is_opaque(step) or (passes_on and (step.kind is Kind.VIEW or _may_alias(step))):
            found.update(step.reads)
    return found


def temporaries_of(host: Host, plans: Sequence[Plan]) -> dict[Variable, int]:
    """Definitions' results that nothing can hold on to, each with the last step that needs its memory."""
    escaping = _escaping(host)
    owners: dict[Variable, Variable] = {}
    for step, plan in zip(host.steps, plans):
        if isinstance(plan, Inlined):
            executable = plan.loaded.executable
            may_keep = any(map(has_custom_op, executable.steps))
            may_keep |= any(isinstance(view.buffer, CallerMemory) for view in executable.outputs)
            owners.update({name: name for name in step.results.values()})
        else:
            may_keep = step.kind is Kind.FUSED or (step.kind is Kind.CALL and _may_alias(step))
        if may_keep:
            escaping.update(step.reads)
        elif step.kind is Kind.VIEW and step.args[0] in owners:
            owners.update(dict.fromkeys(step.results.values(), owners[step.args[0]]))
    held = {owner for name, owner in owners.items() if name in escaping}
    last: dict[Variable, int] = {}
    for name, owner in owners.items():
        if owner not in held:
            last[owner] = max(last.get(owner, 0), host.last_uses[name])
    return last


def _may_alias(step: Step) -> bool:
    return not torch_private.is_op_overload(step.target) or step.target.is_view or "unsafe" in step.op


class Observer:
    def __init__(self, host: Host, arguments: list[Any]) -> None:
        self.plans: list[Plan] = []
        self._host = host
        self._values = host.take(arguments)
        self._escaping = _escaping(host)
        self._numbers = {name for name, x in self._values.items() if isinstance(x, int)}
        self._tensors = {name for name in host.inputs if is_plain_tensor(self._values.get(name))}

    def run(self) -> Any:
        for number, step in enumerate(self._host.steps):
            self.plans.append(self._step(number, step))
        return self._host.finish(len(self.plans), self._values)

    @property
    def where(self) -> Callable[[], object]:
        """The plans hold only while this gives what it gives now."""
        found = {plan.launcher.where for plan in self.plans if isinstance(plan, Inlined)}
        return found.pop() if len(found) == 1 else surroundings if found else tuple

    def _step(self, number: int, step: Step) -> Plan:
        values, results = self._values, step.results.values()
        is_known = all(name in self._tensors or name in self._numbers for name in step.reads)
        plan = self._inlined(step) if isinstance(step.target, Fused) else None
        base = values[step.args[0]] if step.kind is Kind.VIEW and is_known else None
        self._host.run_step(number, values)
        if plan:
            self._tensors.update(plan.unknown, results)
        elif is_opaque(step):
            self._tensors.clear()
        elif step.kind is Kind.NUMBER and is_known:
            self._numbers.update(results)
        elif base is not None and all(_is_view_of(values.get(name), base) for name in results):
            self._tensors.update(results)
            if list(step.results) == [None] and self._escaping.isdisjoint(results):
                view = values[step.results[None]]
                return Folded(tuple(view.shape), view.stride(), view.storage_offset() - base.storage_offset())
        return plan

    def _inlined(self, step: Step) -> Inlined | None:
        executor, inputs = step.target.executor, replace_leaves(step.args, Variable, self._values.__getitem__)
        launcher = executor.kept_launcher(inputs, step.target.device)
        if launcher is None or launcher.loaded is None:
            return None
        for slot, (name, x) in enumerate(zip(step.args, inputs)):
            # A number that is read from a tensor may later be too large for its type, or decide a size.
            is_free = type(x) in (float, bool) and slot not in executor.deciding_numbers
            is_known = name in self._numbers or not isinstance(name, Variable)
            if not (is_known or is_free or is_plain_tensor(x)):
                return None
        unknown = [x for x in step.reads if is_plain_tensor(self._values[x]) and x not in self._tensors]
        return Inlined(launcher.loaded, launcher, tuple(unknown), Layouts([self._values[x] for x in unknown]))


def _is_view_of(view: Any, base: torch.Tensor) -> bool:
    storage = torch_private.storage_id()
    return is_plain_tensor(view) and view.dtype == base.dtype and storage(view) == storage(base)
