"""Checks that a kernel's IR is well formed."""

from __future__ import annotations

from fusionfe.executor.codegen import kernel_ir as ir
from fusionfe.ir.expr import Field, Folded, Gemm, Literal, Load, Reduced, RowResult
from fusionfe.ir.index import Axis, Index
from fusionfe.ir.nest import Store
from fusionfe.ir.verify import require


def _indices(statement: ir.Statement) -> list[Index]:
    match statement:
        case ir.Let():
            return list(statement.evaluated.indices)
        case ir.Define():
            return [statement.index]
        case ir.If():
            return [index for clause in statement.condition for index in clause]
        case Store():
            return list(statement.address.indices)
        case ir.StoreVector():
            return list(statement.target.indices)
        case ir.Copy():
            return [*statement.target.indices, *statement.source.indices]
        case ir.Accumulate() | ir.Construct() | ir.ShareCount():
            return [statement.states.offset]
        case ir.Prefetch():
            return [statement.source.offset]
        case ir.Wait():
            return [statement.pending]
        case ir.Collective():
            given = (o for o in statement.operands if not isinstance(o, ir.TensorMap))
            return [o.offset if isinstance(o, Load) else o for o in given]
    return []


def _axes(index: Index) -> set[Axis]:
    return {atom for atom in index.atoms() if isinstance(atom, Axis)}


def _verify(
    body: ir.Body, function: ir.Function, scope: set[object], by_thread: set[Axis], is_divergent: bool
) -> None:
    """`by_thread` are the variables in which a block's threads differ."""
    scope = set(scope)
    for statement in body:
        what = type(statement).__name__
        lanes = [
            e.lane
            for e in (getattr(statement, "source", None), getattr(statement, "value", None))
            if isinstance(e, ir.Vector | ir.AnyLane)
        ]
        axes = set().union(*map(_axes, _indices(statement))).difference(lanes)
        require(axes <= scope, f"a {what} uses variables that are not defined: {axes - scope}")
        for value in ir.used_values(statement):
            require(
                isinstance(value, Literal) or value in scope, f"a {what} uses a value that is not evaluated"
            )
        for buffer in (*ir.read_buffers(statement), *ir.written_buffers(statement)):
            require(
                not isinstance(buffer, ir.Array) or buffer in scope,
                f"a {what} uses an array that is not allocated",
            )
        match statement:
            case ir.Let():
                require(
                    not isinstance(statement.evaluated, Field | Reduced | RowResult | Folded | Gemm),
                    "a reduction has not been lowered",
                )
                scope.add(statement.value)
            case ir.Define():
                scope.add(statement.axis)
                by_thread = by_thread | {statement.axis} if axes & by_thread else by_thread - {statement.axis}
            case ir.Allocate(array=array):
                require(
                    array.start is None or array.end <= function.shared_bytes,
                    "an array lies outside shared memory",
                )
                scope.add(array)
            case ir.For():
                is_constant = isinstance(statement.axis.extent, int)
                require(
                    is_constant or statement.kind in (ir.Loop.SERIAL, ir.Loop.RAGGED),
                    "a loop of unknown length is unrolled",
                )
                _verify(
                    statement.body,
                    function,
                    scope | {statement.axis},
                    by_thread - {statement.axis},
                    is_divergent or statement.limit is not None,
                )
            case ir.If():
                _verify(statement.body, function, scope, by_thread, is_divergent or bool(axes & by_thread))
            case ir.Barrier() | ir.Collective(is_alone=False):
                require(not is_divergent, f"only some of a block's threads reach a {what}")


def verify(function: ir.Function) -> None:
    """All is defined before its use, and all of a block's threads reach each barrier and collective."""
    _verify(function.body, function, {function.thread, function.block}, {function.thread}, False)
