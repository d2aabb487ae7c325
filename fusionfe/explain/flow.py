"""A program as the boxes of a picture: its inputs, its tensor ops and its outputs."""

import os
from collections.abc import Callable, Sequence

from fusionfe.executor.signature import write_targets
from fusionfe.explain.drawing import Box
from fusionfe.records.printing import Printer
from fusionfe.records.program import Program, Record, Ref, refs_in
from fusionfe.records.table import VIEWS


def _op_name(record: Record) -> str:
    return str(record.args[0]).removesuffix(".default") if record.op == "aten" else record.op


def boxes_of(
    program: Program,
    shape_of: Callable[[Ref], Sequence[int]] | None = None,
    segments: Sequence[tuple[int, ...]] | None = None,
) -> dict[int, Box]:
    """By the position of the record. Arithmetic on sizes and constants is left out."""
    printer, targets = Printer(), write_targets(program)
    written = set(targets.values())
    latest: dict[Ref, int] = {}  # the box that made a value, or last wrote to it
    boxes: dict[int, Box] = {}
    outputs = 0

    def typed(ref: Ref) -> str:
        type = program.type_of(ref)
        dtype = str(type.dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "f")
        if not type.is_tensor:
            return f"{printer.names[ref]} {dtype}"
        sizes = ("?" if size < 0 else str(size) for size in (shape_of(ref) if shape_of else type.sizes))
        return f"{printer.names[ref]} {dtype}[{','.join(sizes)}]"

    for position, record in enumerate(program.records):
        op, tooltip = record.op, f"{printer.statement(record)}\n{os.path.basename(record.line)}"
        sources = tuple(dict.fromkeys(latest[ref] for ref in refs_in(record.args) if ref in latest))
        homes = segments[position] if segments else ()
        results = record.results
        if op in ("define_tensor", "define_scalar"):
            slot = program.input_positions[results[0]]
            note = "updated in place" * (slot in written)
            box = Box(f"input {slot}", typed(results[0]), (), (), "port", note, tooltip)
        elif op == "add_output" and record.args[1] is None:
            forwarded = program.input_positions.get(record.args[0])
            note = "" if forwarded is None else f"input {forwarded}, forwarded"
            box = Box(f"output {outputs}", typed(record.args[0]), sources, (), "port", note, tooltip)
            outputs += 1
        elif op in ("add_output", "copy_to"):
            dest = record.args[op == "add_output"]
            note = f"writes input {targets[position]}" if position in targets else ""
            box = Box(
                "copy_to" if op == "copy_to" else "alias output",
                typed(dest),
                sources,
                homes,
                "work",
                note,
                tooltip,
            )
            results = (dest,) if op == "copy_to" else ()
        elif op in ("shape", "size") or not (sources or any(type.is_tensor for type in record.types)):
            continue
        else:
            is_free = op in VIEWS or (segments is not None and not homes)
            detail = "".join(map(typed, results[:1])) + f" +{len(results) - 1}" * (len(results) > 1)
            box = Box(_op_name(record), detail, sources, homes, "free" if is_free else "work", "", tooltip)
        boxes[position] = box
        latest.update(dict.fromkeys(results, position))
    return boxes
