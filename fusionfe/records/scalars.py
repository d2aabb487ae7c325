"""Arithmetic on scalars, done on the host: for sizes, and for the conditions that Python may branch on."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from fusionfe.records.dtypes import Category, category, convert_number, convert_tensor
from fusionfe.records.elementwise import evaluate, signature_for
from fusionfe.records.program import Operand, Record, Type

# Integer ops that stay symbolic. The divisions do for a non-negative dividend and a positive divisor.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "maximum": max,
    "minimum": min,
}
_DIVISIONS = {
    "floordiv": operator.floordiv,
    "remainder": operator.mod,
    "div": operator.floordiv,
    "mod": operator.mod,
    "fmod": operator.mod,
}


def scalar_value(
    record: Record, value_of: Callable[[Operand], Any], type_of: Callable[[Operand], Type]
) -> Any:
    """The result of a cast, a `set` or an element-wise op on scalars."""
    op, dtype = record.op, record.types[0].dtype
    operands = record.args[:1] if op == "cast" else record.args
    args, types = list(map(value_of, operands)), list(map(type_of, operands))
    are_integers = [category(type.dtype) is Category.INTEGER for type in types]
    if op == "set":
        return args[0]
    if dtype in (torch.int32, torch.int64) and all(are_integers):
        if op == "cast":
            return args[0]
        if op in _ARITHMETIC:
            return _ARITHMETIC[op](*args)
        if op in _DIVISIONS and args[1] > 0 and (op in ("floordiv", "remainder") or args[0] >= 0):
            return _DIVISIONS[op](*args)
    tensors = [
        torch.tensor(convert_number(int(x), type.dtype) if is_integer else x, dtype=type.dtype, device="cpu")
        for x, type, is_integer in zip(args, types, are_integers)
    ]
    if op == "cast":
        return convert_tensor(tensors[0], dtype).item()
    return evaluate(op, signature_for(op, types), tensors).item()
