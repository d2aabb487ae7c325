"""The spellings in which nvFuser prints definitions, as far as they lose nothing."""

import math
from typing import Any

from fusionfe.records.dtypes import DATA_TYPES, DataType
from fusionfe.records.elementwise import ELEMENTWISE, DtypeRule, dtypes_of
from fusionfe.records.printing import Printer
from fusionfe.records.program import Program, Record, Ref, ref

_KEYWORDS = {"cast": "dtype", "permute": "dims", "squeeze": "dims", "broadcast": "is_broadcast_dim"}


class LegacyPrinter(Printer):
    def _new_name(self, result: Ref, is_tensor: bool) -> str:
        return f"{'T' if is_tensor else 'S'}{result.index}"


class DirectPrinter(Printer):
    """Shows the casts of type promotion and the dtype of sums, and floats to six digits if that is exact."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        self._unused = sum(len(record.results) for record in program.records)

    def statement(self, record: Record) -> str:
        op, args, lines = record.op, list(record.args), []
        if op in ("sum", "prod") and args[3] is DataType.Null:
            args[3] = record.types[0].data_type
        if op in ELEMENTWISE and ELEMENTWISE[op].rule in (DtypeRule.PROMOTE, DtypeRule.FLOAT, DtypeRule.TEST):
            for i, dtype in enumerate(dtypes_of(self._program, record).operands):
                type = self._program.type_of(args[i])
                if type.is_tensor and type.dtype is not dtype:
                    cast, args[i] = (args[i], DATA_TYPES[dtype]), ref(self._unused)
                    lines.append(super().statement(Record("cast", cast, (args[i],), (type,), record.origin)))
                    self._unused += 1
        lines.append(super().statement(Record(op, tuple(args), record.results, record.types, record.origin)))
        return "\n".join(lines)

    def _call(self, record: Record) -> str:
        text = super()._call(record)
        if record.op in _KEYWORDS and isinstance(record.args[0], Ref):
            return text.replace(", ", f", {_KEYWORDS[record.op]}=", 1)
        return text

    def _text(self, arg: Any) -> str:
        if isinstance(arg, float) and math.isfinite(arg) and float(f"{arg:#.6g}") == arg:
            return f"{arg:#.6g}"
        return super()._text(arg)
