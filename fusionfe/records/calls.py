"""Library calls as generated functions. A model makes hundreds a step, so each has to add little."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.records.library import conformed
from fusionfe.records.program import Const, Program, Record, Ref
from fusionfe.records.table import reference_of

# Frequent ops that always allocate their result, beside their operands.
FRESH = {f"aten.{name}.default" for name in ("mm", "bmm", "addmm", "baddbmm")}


def product_with_out(record: Record) -> tuple[Callable[..., Any], int] | None:
    """For a plain matrix product, a function of its first so many operands and of the keyword `out`."""
    if record.op != "aten" or str(record.args[0]) not in FRESH:
        return None
    op, args, kwargs, _ = record.args
    is_plain = not kwargs and all(isinstance(arg, Ref) for arg in args) and len(set(args)) == len(args)
    return (torch_private.quickest_call(op), len(args)) if is_plain else None


def library_function(program: Program, record: Record, operands: Sequence[Ref]) -> Callable[..., Any]:
    """`call_library` for one record, as a function of the values of its operands.

    Results nearly always come as they should. That takes far less time to check than `conformed` does.
    """
    scope: dict[str, Any] = {
        "Tensor": torch.Tensor,
        "conformed": functools.partial(conformed, record),
        "storage": torch_private.storage_id(),
    }
    names = {operand: f"a{i}" for i, operand in enumerate(operands)}

    def text(arg: Any) -> str:
        if isinstance(arg, Ref):
            return names[arg]
        if isinstance(arg, tuple):
            return f"({''.join(f'{text(item)}, ' for item in arg)})"
        name = f"c{len(scope)}"
        scope[name] = arg.value if isinstance(arg, Const) else arg
        return name

    if record.op == "aten":
        op, args, kwargs, wanted = record.args
        named = f"**{{{', '.join(f'{text(name)}: {text(arg)}' for name, arg in kwargs)}}}"
        function = text(torch_private.quickest_call(op))
        call = f"{function}({', '.join([*map(text, args), *[named] * bool(kwargs)])})"
    else:
        wanted = record.types
        call = f"{text(reference_of(record))}({', '.join(map(text, record.args))})"

    is_fresh = record.op == "aten" and str(record.args[0]) in FRESH
    kept = {f"r{i}": entry for i, entry in enumerate(wanted) if entry}
    conditions = []
    for (r, entry), type in zip(kept.items(), record.types):
        layout = f"{r}.is_contiguous()"
        if record.op == "aten":
            layout = f"{r}.shape == {text(entry[1])} and {r}.stride() == {text(entry[2])}"
        conditions += [f"type({r}) is Tensor", f"{r}.dtype is {text(type.dtype)}", layout]
        if not is_fresh:
            conditions += [f"not {r}.storage_offset()", f"not {r}.is_neg()"]
        if type.dtype.is_complex:
            conditions.append(f"not {r}.is_conj()")
    given = "".join(f"storage({names[x]}), " for x in operands if program.type_of(x).is_tensor)
    made = f"{{{', '.join(f'storage({r})' for r in kept)}}}"
    if kept and not is_fresh:
        conditions += [f"len({made}) == {len(kept)}"] * (len(kept) > 1) + [f"{made}.isdisjoint(({given}))"]
    source = f"""
def function({", ".join(names.values())}):
    results = {call}
    flat = results if isinstance(results, (tuple, list)) else (results,)
    if len(flat) == {len(wanted)}:
        [{", ".join(f"r{i}" for i in range(len(wanted)))}] = flat
        if {" and ".join(conditions) or True}:
            return [{", ".join(kept)}]
    return conformed({text(record.args)}, results)
"""
    exec(_compiled(source), scope)
    return scope.pop("function")


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    """Constants are not in the text, so a model's layers share it."""
    return compile(source, "<fusionfe library call>", "exec")
