"""A definition inside a traced graph: its records join those of its neighbours."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.fx.rules.table import Result, rule
from fusionfe.fx.traced import same, shape_of
from fusionfe.fx.values import Recorder, Value
from fusionfe.records.op_form import form_of, op_program, unpacked
from fusionfe.records.program import Ref, Type, substitute
from fusionfe.records.replay import call_again
from fusionfe.records.stored import program_of


def _has_settings(definition: str, form: str, *_: Any) -> str | None:
    given = form_of(form)
    return "it has a backend or options of its own" if given.backend or given.options else None


@rule("fusionfe.execute", unless=_has_settings)
def _execute(
    out: Result,
    definition: str,
    form: str,
    tensors: Sequence[Value],
    integers: Sequence[Any],
    floats: Sequence[float],
    device: torch.device | None,
) -> list[Value]:
    recorder, source, given = out.recorder, program_of(definition), form_of(form)._replace(orders=())
    program, fd = op_program(source, given), recorder.definition
    inputs = iter(unpacked(source, given, tensors, integers, floats))
    handles: dict[Any, Any] = {}

    def handle(operand: Any) -> Any:
        return handles[operand] if isinstance(operand, Ref) else fd._recorder.handle(operand)

    for record in program.records:
        if record.op in ("define_tensor", "define_scalar"):
            handles[record.results[0]] = _as_declared(recorder, next(inputs), record.types[0])
        elif record.op != "add_output":
            handles.update(zip(record.results, call_again(fd, record.op, substitute(record.args, handle))))
    return [
        Value(recorder, handles[value], shape_of(like), like.dtype)
        for value, like in zip(program.outputs, out.traced)
    ]


def _as_declared(recorder: Recorder, x: Any, type: Type) -> Any:
    if not type.is_tensor:  # The cast also keeps it from being a constant, of which ops ask more.
        return recorder.ops.cast(recorder.scalar(x), type.data_type)
    x, shape = x.to(type.dtype), x.shape
    for dim, declared in enumerate(type.dims):
        if declared.expanded and not same(shape[dim], 0):
            x = x.narrow(dim, 0, 1)
    return recorder.ops.set(x.expand(shape).handle)
