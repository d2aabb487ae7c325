"""`fd.segment`: cuts a program into definitions that each run as one segment.

The real segmenter works on the core graph, where the user's calls are no longer visible. So this cuts the
list of records, each time after the longest run that the segmenter keeps in one piece.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusionfe.definition import FusionDefinition
from fusionfe.explain import explain_outlines
from fusionfe.options import Options
from fusionfe.records.inputs import Outline, check_inputs, host_values, outlines
from fusionfe.records.layout import expanded_strides
from fusionfe.records.program import Const, Operand, Program, Record, Ref, refs_in, substitute
from fusionfe.records.replay import call_again
from fusionfe.records.shapes import Shapes


class Piece(NamedTuple):
    """A definition, and the values of the whole program that it takes and gives."""

    definition: FusionDefinition
    inputs: list[Ref]
    outputs: list[Ref]


class _Cutter:
    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.program = program
        self.device = check_inputs(program, inputs)
        self.shapes = Shapes(program, lambda slot: inputs[slot].shape, inputs.__getitem__)
        self.given = dict(zip(program.input_positions, outlines(inputs)))
        self.ending = [record for record in program.records if record.op == "add_output"]
        # Inputs, scalars and what comes from CPU tensors alone are recorded again wherever they are needed.
        cpu_inputs = [r.results[0] for r in program.inputs if r.op == "define_tensor" and r.args[3]]
        scalars = [ref for r in program.records for ref in r.results if not program.type_of(ref).is_tensor]
        self.repeated = {*self.given, *scalars, *host_values(program, cpu_inputs)}
        self.work = [r for r in program.needed_by(self.ending) if not self.repeated.issuperset(r.results)]

    def closure(self, records: Sequence[Record]) -> list[Record]:
        return self.program.needed_by(records, lambda record: record.results[0] in self.repeated)

    def piece(self, start: int, end: int, fd: FusionDefinition) -> Piece:
        is_last = end == len(self.work)
        handles: dict[Operand, Any] = {}
        inputs: list[Ref] = []

        def handle(operand: Operand) -> Any:
            if isinstance(operand, Const):
                return fd.define_scalar(operand.value, operand.type.data_type)
            if operand not in handles:
                inputs.append(operand)
                handles[operand] = self.declare(fd, operand)
            return handles[operand]

        with fd:
            for record in self.closure(self.work[start:end] + self.ending * is_last):
                handles.update(
                    zip(record.results, call_again(fd, record.op, substitute(record.args, handle)))
                )
                inputs += [result for result in record.results if result in self.given]
            if is_last:
                return Piece(fd, inputs, list(self.program.outputs))
            later = {ref for r in self.closure(self.work[end:] + self.ending) for ref in refs_in(r.args)}
            outputs = [ref for record in self.work[start:end] for ref in record.results if ref in later]
            for ref in outputs:
                fd.add_output(handles[ref])
        return Piece(fd, inputs, outputs)

    def declare(self, fd: FusionDefinition, ref: Ref) -> Any:
        type = self.program.type_of(ref)
        x = fd.define_tensor(type.sizes, [None if d.expanded else False for d in type.dims], type.data_type)
        if x.type.dims != type.dims:  # Unlike an input's, a slice's run-time sizes stretch if they are 1.
            ends = [x.size(dim) if size == -1 else size for dim, size in enumerate(type.sizes)]
            x = fd.ops.slice(x, [0] * type.rank, ends)
        # A product of one factor brings back the way in which a reduction's result promotes.
        return fd.ops.prod(x, 0, dtype=type.data_type) if type.is_reduced else x

    def outline(self, ref: Ref) -> Any:
        if ref in self.given:
            return self.given[ref]
        type, shape = self.program.type_of(ref), self.shapes.of(ref)
        strides = expanded_strides(shape, range(type.rank), [dim.expanded for dim in type.dims])
        return Outline(shape, strides, type.dtype, self.device, 0)

    def is_one_segment(self, start: int, end: int) -> bool:
        piece = self.piece(start, end, FusionDefinition())
        report = explain_outlines(piece.definition.program, list(map(self.outline, piece.inputs)))
        return len(report.segments) <= 1


def cut(program: Program, inputs: Sequence[Any], new: Callable[[], FusionDefinition]) -> list[Piece]:
    if any(record.op == "copy_to" for record in program.records):
        raise NotImplementedError("fusionfe cannot segment a definition that uses copy_to")
    cutter = _Cutter(program, inputs)
    ends, count = [0], len(cutter.work)
    while ends[-1] < count:
        start = ends[-1]
        fits, too_long = (count, count) if cutter.is_one_segment(start, count) else (start + 1, count)
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            fits, too_long = (middle, too_long) if cutter.is_one_segment(start, middle) else (fits, middle)
        ends.append(fits)
    return [cutter.piece(start, end, new()) for start, end in itertools.pairwise(ends) if len(ends) > 2]


def run_pieces(
    program: Program,
    pieces: Sequence[Piece],
    inputs: Sequence[Any],
    backend: str | None,
    device: Any,
    options: Options | None,
) -> list[torch.Tensor]:
    device = check_inputs(program, inputs, device)
    values = dict(zip(program.input_positions, inputs))
    for piece in pieces:
        outputs = piece.definition.execute(
            [values[ref] for ref in piece.inputs], backend, device=device, options=options
        )
        values.update(zip(piece.outputs, outputs))
    return outputs
