"""Arithmetic on scalars, done on the host: for sizes, and for the conditions that Python may branch on."""

from collections.abc import Callable
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.records.dtypes import Category, category, convert_number, convert_tensor
from fusionfe.records.elementwise import ELEMENTWISE, dtypes_for, evaluate
from fusionfe.records.program import Operand, Record, Type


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
        on_sizes = ELEMENTWISE[op].on_sizes
        if on_sizes and (size := on_sizes(*args)) is not None:
            return size
    numbers = [
        convert_number(int(x), t.dtype) if whole else x for x, t, whole in zip(args, types, are_integers)
    ]
    with torch_private.outside_tracing():
        tensors = [torch.tensor(x, dtype=type.dtype, device="cpu") for x, type in zip(numbers, types)]
        if op == "cast":
            return convert_tensor(tensors[0], dtype).item()
        return evaluate(op, dtypes_for(op, types), tensors).item()
