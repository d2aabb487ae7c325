"""Prints a program as the Python function that records it again."""

import math
from textwrap import indent
from typing import Any

import torch

from fusionfe.records.arguments import constant, plain_number
from fusionfe.records.dtypes import Number
from fusionfe.records.program import Const, Program, Record, Ref
from fusionfe.records.table import entry_for, named
from fusionfe.torch_private import is_op_overload


def format_program(program: Program, name: str = "nvfuser_fusion", printer: "Printer | None" = None) -> str:
    """The text needs only `FusionDefinition` and `DataType` in scope."""
    printer = printer or Printer()
    lines = [printer.statement(record) for record in program.calls] or ["pass"]
    if any(record.op == "aten" for record in program.records):
        lines.insert(0, "import torch")
    return f"def {name}(fd : FusionDefinition) -> None :\n" + indent("\n".join(lines), "    ") + "\n"


def format_number(value: Number) -> str:
    value = plain_number(value)
    if isinstance(value, complex):
        return f"complex({format_number(value.real)}, {format_number(value.imag)})"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


class Printer:
    def __init__(self) -> None:
        self.names: dict[Ref, str] = {}
        self._counts = {"tv": 0, "s": 0}

    def statement(self, record: Record) -> str:
        functions = [self._function(arg) for arg in record.args if isinstance(arg, Program)]
        return "\n".join([*functions, self._assignment(record)])

    def _function(self, program: Program) -> str:
        """The combining function of a scan."""
        outer, count = self.names, len(program.outputs)
        self.names = {r.results[0]: f"{'ab'[n // count]}[{n % count}]" for n, r in enumerate(program.inputs)}
        lines = [self._assignment(record) for record in program.records[2 * count :] if record.results]
        lines.append(f"return {self._text(program.outputs)}")
        self.names = outer
        return "def combine(a, b):\n" + indent("\n".join(lines), "    ")

    def _assignment(self, record: Record) -> str:
        call = self._call(record)
        for result, type in zip(record.results, record.types):
            self.names[result] = self._new_name(result, type.is_tensor)
        names = [self.names[result] for result in record.results]
        if not names:
            return call
        if record.op == "aten":
            kept = iter(names)
            names = [next(kept) if entry else "_" for entry in record.args[3]]
        is_list = record.op in ("aten", "shape", "associative_scan")
        return f"{', '.join(names)}{',' if is_list and len(names) == 1 else ''} = {call}"

    def _new_name(self, result: Ref, is_tensor: bool) -> str:
        prefix = "tv" if is_tensor else "s"
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def _call(self, record: Record) -> str:
        op, args = record.op, record.args
        if op == "define_tensor":
            options = named(op, args)
            if options["stride_order"] == tuple(reversed(range(len(options["shape"])))):
                del options["stride_order"]
            return f"fd.define_tensor({', '.join(f'{key}={self._text(x)}' for key, x in options.items())})"
        if op == "define_scalar":
            return f"fd.define_scalar(None, dtype={args[0]})"
        if op == "add_output":
            alias = "" if args[1] is None else f", alias_input={self._text(args[1])}"
            return f"fd.add_output({self._text(args[0])}{alias})"
        if op == "aten":
            kwargs = ", ".join(f"{key!r}: {self._text(x)}" for key, x in args[2])
            overload, positional, results = (self._text(args[i]) for i in (0, 1, 3))
            return f"fd.ops.aten({overload}, {positional}, {{{kwargs}}}, {results})"
        texts = []
        for parameter, arg in zip(entry_for(op).parameters.values(), args):
            if parameter.default is parameter.empty:
                texts.append(self._text(arg))
            elif type(arg) is not type(parameter.default) or arg != parameter.default:
                texts.append(f"{parameter.name}={self._text(arg)}")
        return f"fd.ops.{op}({', '.join(texts)})"

    def _text(self, arg: Any) -> str:
        if isinstance(arg, Ref):
            return self.names[arg]
        if isinstance(arg, Const):
            if constant(arg.value) == arg:
                return self._text(arg.value)
            return f"fd.define_scalar({self._text(arg.value)}, dtype={arg.type.data_type})"
        if isinstance(arg, tuple):
            return f"[{', '.join(map(self._text, arg))}]"
        if isinstance(arg, Program):
            return "combine"
        if isinstance(arg, (float, complex)):
            return format_number(arg)
        if isinstance(arg, torch.device):
            return f"torch.device({str(arg)!r})"
        return f"torch.ops.{arg}" if is_op_overload(arg) else repr(arg)
