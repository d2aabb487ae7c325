"""What autograd needs of a definition: what to save, which updates it allows, and its derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.autodiff.derivatives import Differentiable, has_tangent
from fusionfe.autodiff.evaluation import Evaluation, is_shift, outline_of
from fusionfe.executor.dispatch import executor_for
from fusionfe.options import CompilerOptions
from fusionfe.records.inputs import needs_dispatcher
from fusionfe.records.op_form import base_of
from fusionfe.records.program import Program, Record, RecordError, Ref, ref, refs_in
from fusionfe.records.reduction_kinds import WELFORD
from fusionfe.records.table import OPS, RANDOM, TAGGED, Tag
from fusionfe.reference.evaluator import may_overlap

# The record of an embedding leaves out the options that change its gradient.
_REFUSED = ("aten", "embedding_fwd", "grouped_mm", "sdpfa_fwd", "sdpfa_bwd", "nextafter")
_PRODUCTS = TAGGED[Tag.PRODUCT]
_SHAPES_KEPT = 64


def is_tracked(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def refuse_transforms(inputs: Sequence[Any]) -> None:
    if torch_private.in_func_transform():
        raise NotImplementedError("a definition cannot run inside a torch.func transform such as vmap")
    if has_tangent(inputs):
        raise NotImplementedError("a definition has no forward-mode derivative")


class Derivatives:
    def __init__(self, program: Program, options: CompilerOptions) -> None:
        if not program.outputs:
            raise ValueError("the definition has no output to differentiate")
        self._program, self._options = program, options
        self._needed = program.needed_by(map(program.producer, program.outputs), _is_tensor)
        for record in self._needed:
            if record.op in _REFUSED:
                raise program.error(record, f"{record.op} cannot be differentiated")
        self._kept = self._worth_keeping()
        self._read = [program.input_positions[r.results[0]] for r in self._needed if r.op == "define_tensor"]
        self._writes = self._find_writes(self._kept)
        # The op copies an updated input itself. A partitioner would repeat a `clone`, after the update.
        self.kept = [*self._kept, *(program.inputs[i].results[0] for i in self._read if i in self._writes)]
        self._keeping = _also_returning(program, self._kept)
        self._executors = executor_for(program, options), executor_for(self._keeping, options)
        self._function = functools.lru_cache(_SHAPES_KEPT)(self._specialise)

    def run(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """The definition's outputs, with their history, for tensors in memory."""
        refuse_transforms(inputs)
        if not is_tracked(inputs) or len(inputs) != len(self._program.inputs):
            return tuple(self._execute(inputs, keep=False))
        self.check_writes(inputs)
        saved = [inputs[i].clone() if i in self._writes else inputs[i] for i in self._read]
        results, count = self._execute(inputs, keep=True), len(self._program.outputs)
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        function = self._function(key, repr(key), results[0].device)  # 0.0 and -0.0 differ.
        return tuple(function.attach(_apart(results[:count], inputs), [*saved, *results[count:]]))

    def attach(
        self, outputs: Sequence[Tensor], inputs: Sequence[Any], kept: Sequence[Tensor], device: torch.device
    ) -> Sequence[Tensor]:
        """Gives history to the torch op's outputs. `kept` has the values that `self.kept` names."""
        old = iter(kept[len(self._kept) :])
        read = [next(old) if i in self._writes else inputs[i] for i in self._read]
        pairs = list(zip(self._program.inputs, inputs))
        numbers = [x for record, x in pairs if isinstance(x, Tensor) and not record.types[0].is_tensor]
        key = tuple(outline_of(record, x) for record, x in pairs)
        is_symbolic = any(
            isinstance(n, torch.SymInt) for x in key for n in (x if isinstance(x, tuple) else [x])
        )
        function = (self._specialise if is_symbolic else self._function)(key, repr(key), device)
        return function.attach(outputs, [*read, *kept[: len(self._kept)], *numbers])

    def _execute(self, inputs: Sequence[Any], keep: bool) -> list[Tensor]:
        try:
            with torch.no_grad():
                return self._executors[keep].run(inputs)
        except RecordError as error:  # The executor may belong to an equal definition.
            raise self._keeping.error(self._keeping.records[error.position], error.reason) from None

    def _specialise(self, inputs: Sequence[Any], _: str, device: torch.device) -> Differentiable:
        values = [record.results[0] for record in self._program.inputs]
        numbers = [value for value, x in zip(values, inputs) if x is None]
        given = [*(values[i] for i in self._read), *self._kept, *numbers]
        return Differentiable(Evaluation(self._program, self._needed, given, inputs, device), self._options)

    def _base(self, value: Ref) -> Ref:
        return base_of(self._program, value)

    def _find_writes(self, kept: Sequence[Ref]) -> dict[int, Record]:
        """By the position of the input. Updates stay outside autograd, so no output may depend on one."""
        program, needed = self._program, set(map(id, self._needed))
        writes = {self._base(record.args[1]): record for record in program.updates}
        read_later = set(map(self._base, [*program.outputs, *kept]))
        for record in reversed(program.records):
            if record.op == "copy_to":
                writes[base := self._base(record.args[0])] = record
                if base in read_later:
                    raise program.error(
                        record, "a copy_to into a value that is still needed cannot be differentiated"
                    )
            elif id(record) in needed:
                read_later.update(map(self._base, refs_in(record.args)))
        return {i: writes[value] for value, i in program.input_positions.items() if value in writes}

    def check_writes(self, inputs: Sequence[Any]) -> None:
        tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        for position in self._writes.keys() & tensors.keys():
            written, problem = tensors[position], None
            if written.requires_grad:
                problem = "requires a gradient"
            elif any(_may_overlap(written, tensors[i]) for i in self._read if i != position and i in tensors):
                problem = "overlaps another input"
            if problem:
                reason = f"input {position} is updated in place and {problem}, which cannot be differentiated"
                raise self._program.error(self._writes[position], reason)

    def _worth_keeping(self) -> list[Ref]:
        """Draws cannot be repeated, sums are small, and products are costly. All else is repeated."""
        returned = set(map(self._base, self._program.outputs))
        return [
            value
            for record in self._needed
            for value, type in zip(record.results, record.types)
            if record.op in RANDOM
            or is_shift(record)
            or (OPS[record.op].kind is WELFORD and type.dtype.is_floating_point)
            or ((record.op == "sum" or record.op in _PRODUCTS) and value not in returned)
        ]


derivatives_of = functools.lru_cache(maxsize=1024)(Derivatives)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    if needs_dispatcher(a) or needs_dispatcher(b):  # They have no addresses.
        return torch_private.storage_id()(a) == torch_private.storage_id()(b)
    return may_overlap(a, b)


def _is_tensor(record: Record) -> bool:
    return record.types[0].is_tensor


def _also_returning(program: Program, values: Sequence[Ref]) -> Program:
    """The new outputs share memory with none of the others, which the user may overwrite."""
    records = list(program.records)
    count = sum(len(record.results) for record in records)
    for value in values:
        producer = program.producer(value)
        if producer.op not in _PRODUCTS:
            type = program.type_of(value).dense()
            records.append(Record("clone", (value,), (ref(count),), (type,), producer.origin))
            value, count = ref(count), count + 1
        records.append(Record("add_output", (value, None), (), (), producer.origin))
    return Program(records)


def _apart(outputs: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """Autograd would not know that a write to one output changes an input or another output."""
    storage = torch_private.storage_id()
    taken = {storage(x) for x in inputs if isinstance(x, Tensor)}
    results = []
    for x in outputs:
        results.append(x.detach().clone() if storage(x) in taken else x)
        taken.add(storage(x))
    return results
