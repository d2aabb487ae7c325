"""`differentiable`: a definition as a function that takes part in autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.autodiff.derivatives import Differentiable, has_tangent
from fusionfe.autodiff.evaluation import Evaluation, is_shift
from fusionfe.definition import FusionDefinition
from fusionfe.executor.dispatch import executor_for
from fusionfe.options import CompilerOptions, Options, compiler_options
from fusionfe.records.inputs import flatten_inputs
from fusionfe.records.program import Program, Record, RecordError, Ref, ref, refs_in
from fusionfe.records.reduction_kinds import WELFORD
from fusionfe.records.table import OPS, RANDOM, TAGGED, VIEWS, Tag
from fusionfe.reference.evaluator import may_overlap

# The record of an embedding leaves out the options that change its gradient.
_REFUSED = ("aten", "embedding_fwd", "grouped_mm", "sdpfa_fwd", "sdpfa_bwd", "nextafter")
_PRODUCTS = TAGGED[Tag.PRODUCT]
_SHAPES_KEPT = 64


def differentiable(
    fd: FusionDefinition, *, options: Options | None = None
) -> Callable[..., tuple[Tensor, ...]]:
    """`fd` as a function of its inputs, whose tuple of outputs can be differentiated any number of times."""
    if not isinstance(fd, FusionDefinition):
        raise TypeError(f"differentiable takes a FusionDefinition, got {type(fd).__name__}")
    return torch.compiler.disable(_Definition(fd.program, compiler_options(options)).run)


class _Definition:
    def __init__(self, program: Program, options: CompilerOptions) -> None:
        if not program.outputs:
            raise ValueError("the definition has no output to differentiate")
        self._program, self._options = program, options
        self._needed = program.needed_by(map(program.producer, program.outputs), _is_tensor)
        for record in self._needed:
            if record.op in _REFUSED:
                raise program.error(record, f"{record.op} cannot be differentiated")
        read = [record.results[0] for record in self._needed if record.op == "define_tensor"]
        self._read = [program.input_positions[value] for value in read]
        kept = self._worth_keeping()
        self._writes = self._find_writes(kept)
        self._given = [*read, *kept]
        self._keeping = _also_returning(program, kept)
        self._executors = executor_for(program, options), executor_for(self._keeping, options)
        self._function = functools.lru_cache(_SHAPES_KEPT)(self._specialise)

    def run(self, *args: Any) -> tuple[Tensor, ...]:
        inputs = flatten_inputs(args)
        if torch_private.in_func_transform():
            raise NotImplementedError("a definition cannot run inside a torch.func transform such as vmap")
        if has_tangent(inputs):
            raise NotImplementedError("a definition has no forward-mode derivative")
        is_tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
        if not is_tracked or len(inputs) != len(self._program.inputs):
            return tuple(self._execute(inputs, keep=False))
        self._check_writes(inputs)
        read = [inputs[i].clone() if i in self._writes else inputs[i] for i in self._read]
        results, count = self._execute(inputs, keep=True), len(self._program.outputs)
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        function = self._function(key, repr(key), results[0].device)  # 0.0 and -0.0 differ.
        return tuple(function.attach(_apart(results[:count], inputs), [*read, *results[count:]]))

    def _execute(self, inputs: Sequence[Any], keep: bool) -> list[Tensor]:
        try:
            with torch.no_grad():
                return self._executors[keep].run(inputs)
        except RecordError as error:  # The executor may belong to an equal definition.
            raise self._keeping.error(self._keeping.records[error.position], error.reason) from None

    def _specialise(self, inputs: Sequence[Any], _: str, device: torch.device) -> Differentiable:
        with torch_private.without_callers_modes():
            return Differentiable(
                Evaluation(self._program, self._needed, self._given, inputs, device), self._options
            )

    def _base(self, value: Ref) -> Ref:
        while (record := self._program.producer(value)).op in VIEWS:
            value = record.args[0]
        return value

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

    def _check_writes(self, inputs: Sequence[Any]) -> None:
        tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        for position in self._writes.keys() & tensors.keys():
            written, problem = tensors[position], None
            if written.requires_grad:
                problem = "requires a gradient"
            elif any(may_overlap(written, tensors[i]) for i in self._read if i != position and i in tensors):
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
