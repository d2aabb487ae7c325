"""Writes one Python function for a whole host program, with the launches of its definitions inline."""

import functools
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fusionfe import torch_private
from fusionfe.executor.launcher import Writer
from fusionfe.executor.temporaries import Block
from fusionfe.fx.host import Host, Kind, Step, Variable, variables_in
from fusionfe.fx.specialising import Folded, Inlined, Plan, is_opaque, temporaries_of


def write(host: Host, plans: Sequence[Plan]) -> Callable[[Sequence[Plan]], Any]:
    """Gives a function that takes plans of this structure, one for each step, and gives the program."""
    return _GraphWriter(host, plans).write()


def _resume(host: Host, number: int, variables: Mapping[Any, Any]) -> Any:
    """Finishes a run in which an eager call has given something unlike what it gave when it was observed."""
    return host.finish(number, {**host.constants, **variables})


class _GraphWriter:
    def __init__(self, host: Host, plans: Sequence[Plan]) -> None:
        self.host, self.plans = host, plans
        self.writer = Writer(has_run=True)
        self.writer.scope.update({str(name): value for name, value in host.constants.items()})
        self.lines, self.once = self.writer.lines, self.writer.once
        self.temporaries = temporaries_of(host, plans)
        self.blocks: dict[Variable, Block] = {}  # of those that are alive

    def write(self) -> Any:
        host, number = self.host, 0
        self.lines += [f"[{', '.join(host.inputs)}] = arguments", "arguments.clear()"]
        self.free(host.inputs, -1)
        while number < len(host.steps):
            step, plan = host.steps[number], self.plans[number]
            if isinstance(plan, Folded):
                number = self.fold(number)
            elif isinstance(plan, Inlined):
                self.inline(number, step, plan)
            else:
                self.call(number, step)
            for name in [name for name in self.blocks if self.temporaries[name] <= number]:
                self.writer.temporaries.free(self.blocks.pop(name))
            number += 1
        self.lines.append(f"return {self.text(host.outputs)}")
        return self.writer.define("plans", "arguments", self.writer.body(), "<fusionfe graph>")

    def text(self, value: Any) -> str:
        if isinstance(value, Variable) or type(value) in (int, bool, type(None)):
            return str(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.text(key)}: {self.text(item)}' for key, item in value.items())}}}"
        if isinstance(value, (list, tuple)):
            items = "".join(f"{self.text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self.writer.constant(value)

    def bound(self, code: str) -> str:
        self.once.append(f"{(name := self.writer.fresh('p'))} = {code}")
        return name

    def free(self, variables: Iterable[Variable], number: int) -> None:
        self.lines.append([name for name in variables if self.host.last_uses[name] == number])

    def call(self, number: int, step: Step) -> None:
        if is_opaque(step):
            self.writer.temporaries.forget()
        target = self.text(torch_private.quickest_call(step.target))
        if step.kind is Kind.FUSED:  # The list is the only owner of each input that is not needed again.
            self.lines.append(f"result = {self.text(list(step.args))}")
            self.free(step.reads, number)
            self.lines.append(f"result = {target}(result)")
        else:
            named = [
                f"**{self.text({name: x})}" if keyword.iskeyword(name) else f"{name}={self.text(x)}"
                for name, x in step.kwargs.items()
            ]
            self.lines.append(f"result = {target}({', '.join([*map(self.text, step.args), *named])})")
            self.free(step.reads, number)
        self.lines += [f"{name} = result{'' if i is None else [i]}" for i, name in step.results.items()]
        self.lines.append(["result"])
        self.free(step.results.values(), number)

    def fold(self, first: int) -> int:
        """Makes the last of a chain of views that serve only each other, and gives its number."""
        steps, last = self.host.steps, first
        while self.only_feeds_next(last):
            last += 1
        shape, strides = (self.bound(f"plans[{last}].{field}") for field in ("shape", "strides"))
        offset = self.bound(f"sum(plan.offset for plan in plans[{first}:{last + 1}])")
        self.lines.append(
            f"{steps[last].results[None]} = reinterpret({steps[first].args[0]}, {shape}, {strides}, {offset})"
        )
        self.free(steps[first].reads, first)
        for number in range(first + 1, last + 1):
            self.free(dict.fromkeys(variables_in([steps[number].args[1:], steps[number].kwargs])), number)
        return last

    def only_feeds_next(self, number: int) -> bool:
        view, steps = self.host.steps[number].results[None], self.host.steps
        is_next = self.host.last_uses[view] == number + 1 < len(steps)
        return is_next and isinstance(self.plans[number + 1], Folded) and steps[number + 1].args[0] == view

    def inline(self, number: int, step: Step, plan: Inlined) -> None:
        doubts = []
        if plan.unknown:
            doubts.append(
                f"{self.bound(f'plans[{number}].layouts.match')}({self.text(plan.unknown)}) is None"
            )
        if plan.launcher.find_overlaps:
            find, found = (self.bound(f"plans[{number}].launcher.{x}") for x in ("find_overlaps", "overlaps"))
            doubts.append(f"{find}({self.text(step.args)}) != {found}")
        if doubts:
            resume = self.writer.constant(functools.partial(_resume, self.host, number))
            self.lines.append(f"if {' or '.join(doubts)}: return {resume}(locals())")
        self.once.append(f"inputs, shapes, strides = plans[{number}].sizes()")
        self.lines += [f"x{slot} = {self.text(name)}" for slot, name in enumerate(step.args)]
        self.free(step.reads, number)
        given = {slot: self.blocks[name] for slot, name in enumerate(step.args) if name in self.blocks}
        blocks = self.writer.add(plan.loaded, list(step.results.values()), given, self.temporaries)
        self.blocks.update({Variable(name): block for name, block in blocks.items()})
        self.free(step.results.values(), number)
