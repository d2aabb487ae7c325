"""The combining function of a scan, as a program of its own on tensors without dims."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionfe.records.dtypes import DATA_TYPES, compute_dtype, convert_number, convert_tensor
from fusionfe.records.elementwise import ELEMENTWISE, dtypes_of, evaluate
from fusionfe.records.handles import Tensor
from fusionfe.records.program import Const, Operand, Program, Record, Ref, Type, substitute
from fusionfe.records.recorder import Recorder

_MOVES = ("cast", "clone", "set")


def _element(recorder: Recorder, dtype: torch.dtype) -> Tensor:
    return recorder.record("define_tensor", ((), (), DATA_TYPES[dtype], False, ()), Type(dtype))


def record_combine(
    recorder: Recorder, combine: Callable[[list[Tensor], list[Tensor]], Any], dtypes: Sequence[torch.dtype]
) -> Program:
    """The function records on the user's definition, from which its records are then taken out."""
    start = len(recorder.records)
    try:
        earlier, later = ([_element(recorder, compute_dtype(dtype)) for dtype in dtypes] for _ in range(2))
        results = combine(earlier, later)
        if len(results) != len(dtypes):
            raise RuntimeError(f"combine must give a result for each of {len(dtypes)} operands")
        operands = [recorder.tensor(x, "each result of combine") for x in results]
        return _renumbered(recorder.records[start:], 2 * len(dtypes), operands)
    finally:
        recorder.truncate(start)


def _renumbered(records: Sequence[Record], inputs: int, results: Sequence[Ref]) -> Program:
    own, new = Recorder(), dict[Ref, Ref]()

    def renumber(operand: Operand) -> Operand:
        if isinstance(operand, Ref) and operand not in new:
            raise RuntimeError("combine may use only its arguments and constants; make that value an operand")
        return new[operand] if isinstance(operand, Ref) else operand

    for position, record in enumerate(records):
        is_constant = record.op == "full" and not record.args[0]
        if (
            position >= inputs
            and record.op not in ELEMENTWISE
            and record.op not in _MOVES
            and not is_constant
        ):
            raise RuntimeError(f"combine may use only element-wise ops, and {record.op} is not one")
        args = substitute(record.args, renumber)
        new[record.results[0]] = own.record(record.op, args, record.types[0]).operand
    for result in results:
        own.record_many("add_output", (renumber(result), None), ())
    return Program(own.records)


def check_combine(program: Program, dtypes: Sequence[torch.dtype]) -> None:
    """For one that comes from a stored definition."""
    given = [record.types[0] for record in program.inputs]
    if given != [Type(compute_dtype(dtype)) for dtype in dtypes] * 2 or len(program.outputs) != len(dtypes):
        raise RuntimeError("combine was recorded for other operands")


def _combined(program: Program, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    values: dict[Operand, torch.Tensor] = {r.results[0]: x for r, x in zip(program.inputs, operands)}

    def load(operand: Operand) -> torch.Tensor:
        if not isinstance(operand, Const):
            return values[operand]
        return operands[0].new_full(
            (), convert_number(operand.value, operand.type.dtype), dtype=operand.type.dtype
        )

    for record in program.records[len(operands) :]:
        if record.op in ELEMENTWISE:
            result = evaluate(record.op, dtypes_of(program, record), list(map(load, record.args)))
        elif record.results:
            result = convert_tensor(load(record.args[record.op == "full"]), record.types[0].dtype)
        values.update(dict.fromkeys(record.results, result) if record.results else {})
    return [convert_tensor(values[ref], x.dtype).expand_as(x) for ref, x in zip(program.outputs, operands)]


def scanned(
    program: Program, operands: Sequence[torch.Tensor], dim: int, reverse: bool
) -> list[torch.Tensor]:
    """In ATen. Each round combines twice as many elements as the one before."""
    xs = [x.to(compute_dtype(x.dtype)) for x in operands]
    xs = [x.flip(dim) for x in xs] if reverse else xs
    length, reach = xs[0].shape[dim], 1
    while reach < length:
        shifted = [x.narrow(dim, start, length - reach) for start in (0, reach) for x in xs]
        xs = [torch.cat([x.narrow(dim, 0, reach), y], dim) for x, y in zip(xs, _combined(program, shifted))]
        reach *= 2
    return [convert_tensor(x.flip(dim) if reverse else x, like.dtype) for x, like in zip(xs, operands)]
