"""The kernel IR as text."""

from __future__ import annotations

from collections.abc import Iterator

from fusionfe.executor.codegen import kernel_ir as ir
from fusionfe.ir.expr import Expr, Load
from fusionfe.ir.index import Index
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Store
from fusionfe.ir.printing import Names, dtype_name


class _Names(Names):
    def buffer(self, buffer: Buffer) -> str:
        if isinstance(buffer, ir.Array):
            return self.numbered(buffer, buffer.name)
        return "counters" if isinstance(buffer, ir.Counters) else super().buffer(buffer)

    def operand(self, operand: Load | Index | ir.TensorMap) -> str:
        if isinstance(operand, ir.TensorMap):
            return f"tensor_map({self.buffer(operand.buffer)})"
        return self.expression(operand) if isinstance(operand, Load) else self.index(operand)

    def expression(self, e: Expr) -> str:
        match e:
            case ir.Result():
                return f"{self.expression(e.states)}.{e.path}"
            case ir.Element():
                return f"{self.value(e.vector)}[{self.index(e.index)}]"
            case ir.AnyLane():
                return f"any({self.condition(e.mask)})"
            case ir.Vector():
                place = f"{self.buffer(e.buffer)}[{self.index(e.offset)} +: {e.lane.extent}]"
                return place + ("" if e.is_aligned else " unaligned") + self.where(e.mask)
        return super().expression(e)


def _allocation(array: ir.Array, names: _Names) -> str:
    element = dtype_name(array.dtype)
    if isinstance(array.states, ir.StateType):
        element = f"({', '.join(kind for kind, _ in array.states.members)})"
    elif array.states:
        element = names.row_op(array.states.combine) if isinstance(array.states, ir.ScanType) else "key"
    space = "registers" if array.start is None else f"shared memory at {array.start}"
    return f"{names.buffer(array)}: {element}[{array.length}] in {space}"


def _line(statement: ir.Statement, names: _Names) -> str:
    match statement:
        case ir.Let():
            return f"{names.value(statement.value)} = {names.expression(statement.evaluated)}"
        case ir.Define(axis=axis):
            value = names.index(statement.index)
            return (
                f"{names.axis(axis)} = {f'min({value}, {axis.extent - 1})' if statement.clamped else value}"
            )
        case ir.For():
            end = names.value(statement.limit) if statement.limit else statement.axis.extent
            return f"{statement.kind.value} {names.axis(statement.axis)} < {end}:"
        case ir.If():
            clauses = [
                " or ".join(names.condition((index,)) for index in clause) for clause in statement.condition
            ]
            return f"if {' and '.join(f'({c})' if ' or ' in c and len(clauses) > 1 else c for c in clauses)}:"
        case ir.Allocate():
            return _allocation(statement.array, names)
        case Store():
            return names.store(statement)
        case ir.StoreVector(target=target, values=values):
            place = f"{names.buffer(target.buffer)}[{names.index(target.offset)} +: {values.length}]"
            sign = f"atomic {statement.atomic}=" if statement.atomic else "="
            return f"{place} {sign} {names.buffer(values)}{names.where(target.mask)}"
        case ir.Copy():
            verb = "copy_async" if statement.asynchronous else "copy"
            return f"{verb} {names.expression(statement.source)} to {names.expression(statement.target)}"
        case ir.Prefetch():
            length = f"{statement.nbytes} bytes at " * bool(statement.nbytes)
            return f"prefetch {length}{names.expression(statement.source)}"
        case ir.Wait():
            return f"wait for all but {names.index(statement.pending)} commits"
        case ir.Accumulate():
            inputs = (names.value(x) if isinstance(x, Expr) else names.buffer(x) for x in statement.inputs)
            return f"{names.expression(statement.states)}.{statement.member} += {', '.join(inputs)}"
        case ir.Construct():
            return f"{names.expression(statement.states)} = ({', '.join(map(names.value, statement.inputs))})"
        case ir.ShareCount():
            return f"share the count of {names.expression(statement.states)}.{statement.member}"
        case ir.Barrier():
            return "barrier" if statement.kind == "block" else statement.kind
        case ir.Collective():
            call = f"{statement.name}({', '.join(map(names.operand, statement.operands))})"
            return f"exit unless {call}" if statement.may_exit else call
    return type(statement).__name__.lower()


def _lines(body: ir.Body, names: _Names, indent: str) -> Iterator[str]:
    for statement in body:
        yield indent + _line(statement, names)
        if isinstance(statement, ir.For | ir.If):
            yield from _lines(statement.body, names, indent + "  ")


def format_body(body: ir.Body) -> str:
    return "\n".join(_lines(body, _Names(), ""))


def format_function(function: ir.Function, buffers: Names) -> str:
    """Global buffers keep the names that they have in `buffers`."""
    names = _Names(buffers)
    variables = (f"{names.axis(axis)} < {axis.extent}" for axis in (function.block, function.thread))
    return "\n".join(
        [f"kernel {function.name}({', '.join(variables)}):", *_lines(function.body, names, "  ")]
    )
