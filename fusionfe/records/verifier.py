"""Checks a program that may have been made or changed by other means than the DSL's methods."""

import warnings

from fusionfe.records.program import Program, Record, refs_in, substitute
from fusionfe.records.replay import Scratch, call_again
from fusionfe.records.table import OPS


class MalformedProgram(ValueError):
    """No calls of the DSL would have recorded this."""


def verify(program: Program) -> None:
    """A program is well formed if each of its calls, made again, gives the same record and types.

    So the ops' own checks and type rules are the specification, and there is no second one to keep true.
    """
    scratch, values = Scratch(), 0
    with warnings.catch_warnings(action="ignore"):  # The user has seen them.
        for position, record in enumerate(program.records):
            if problem := _problem(record, scratch, values):
                raise MalformedProgram(f"record {position}, {record!r}, {problem}")
            values += len(record.results)


def _problem(record: Record, scratch: Scratch, values: int) -> str | None:
    recorder = scratch._recorder
    if record.op not in OPS:
        return "has an op that is not in the table"
    if len(record.args) != len(OPS[record.op].parameters):
        return f"must have the args {', '.join(OPS[record.op].parameters)}"
    if any(not 0 <= operand.index < values for operand in refs_in(record.args)):
        return "uses a value that no earlier record gives"
    count = len(recorder.records)
    try:
        call_again(scratch, record.op, substitute(record.args, recorder.handle))
    except (RuntimeError, TypeError, ValueError) as error:
        return f"is refused by its op: {str(error).splitlines()[0]}"
    again = recorder.records[count:]
    if again != [record]:
        return f"is not in normal form, which is {again}"
    if again[0].results != record.results:
        return f"must have the results {again[0].results}"
    if again[0].types != record.types:
        return f"must have the types {again[0].types}, not {record.types}"
    return None
