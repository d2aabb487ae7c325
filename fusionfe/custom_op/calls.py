"""Turns a call of a definition into calls of torch ops, for whatever is tracing or dispatching them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.autodiff.definitions import derivatives_of, is_tracked, refuse_transforms
from fusionfe.custom_op import sharded
from fusionfe.custom_op.layouts import empty_like_results, shapes_for, stride_orders
from fusionfe.definition import Device, as_device
from fusionfe.executor.dispatch import executor_for
from fusionfe.fx.traced import SYMBOLIC, has_unknown_size
from fusionfe.options import compiler_options
from fusionfe.records.dtypes import Category, category, compute_dtype
from fusionfe.records.inputs import check_inputs, flatten_inputs, input_behind, needs_dispatcher
from fusionfe.records.op_form import (
    Form,
    base_of,
    computed_outputs,
    packed,
    scalars_that_can_be_tensors,
    unseeded_draws,
    written_inputs,
)
from fusionfe.records.program import Program, Record
from fusionfe.records.stored import program_of
from fusionfe.records.table import argument


@torch.fx.node.has_side_effect
def call_definition(
    definition: str,
    inputs: Sequence[Any],
    differentiable: bool = False,
    backend: str | None = None,
    device: Device = None,
    options: Sequence[tuple[str, Any]] = (),
    fuses_updates: bool = False,
) -> list[Tensor]:
    """Dynamo's graph has one call of this for a definition. AOTAutograd and export see the ops that it calls.

    `fuses_updates` says that the compiler joins a `copy_` to the kernel that makes its values, as ours does.
    """
    if not definition:
        raise NotImplementedError(
            "only a finished definition that fusionfe can store is a torch op: leave its `with` block first"
        )
    program, inputs = program_of(definition), list(flatten_inputs(inputs))
    form = Form(differentiable=differentiable, backend=backend, options=tuple(map(tuple, options)))  # type: ignore[arg-type]
    wanted = None if device is None else as_device(device)
    if not torch_private.is_tracing() and not any(map(needs_dispatcher, inputs)):
        return _run(program, inputs, form, wanted)
    if differentiable or any(isinstance(x, Tensor) and torch_private.is_transform_wrapper(x) for x in inputs):
        refuse_transforms(inputs)
    is_sharded = any(map(sharded.is_dtensor, inputs))
    has_layouts = not is_sharded and not any(isinstance(x, Tensor) and has_unknown_size(x) for x in inputs)
    where = check_inputs(program, _with_plain_numbers(program, inputs), wanted, layouts=has_layouts)
    form = form._replace(scalars_in_tensors=_move_scalars(program, inputs))
    if differentiable and is_tracked(inputs):
        derivatives_of(program, compiler_options(dict(options))).check_writes(inputs)

    shapes = shapes_for(program, inputs)
    draws = [_draw(r, math.prod(shapes.of(r.results[0])), where) for r in unseeded_draws(program)]
    if is_sharded:
        results = sharded.results_of(program, form, [*inputs, *draws])
    elif _writes_in_place(program, inputs, differentiable, fuses_updates):
        return _in_place(definition, form, inputs, draws, where)
    else:
        results = _functional(definition, form, inputs, draws, where)
    count = len(computed_outputs(program, form))
    for position, value in zip(written_inputs(program), results[count:]):
        _untracked(inputs[position]).copy_(_untracked(value))
    return _outputs(program, form, inputs, results[:count])


def _run(program: Program, inputs: list[Any], form: Form, device: torch.device | None) -> list[Tensor]:
    """A backend may also just run Dynamo's graph, which has 0-d tensors for numpy's numbers."""
    for position, (record, x) in enumerate(zip(program.inputs, inputs)):
        inputs[position] = x.item() if _is_number_in_tensor(record, x) else x
    options = compiler_options(dict(form.options))
    if form.differentiable:
        return list(derivatives_of(program, options).run(inputs))
    return executor_for(program, options).run(inputs, form.backend, device)


def _is_number_in_tensor(record: Record, x: Any) -> bool:
    return not record.types[0].is_tensor and isinstance(x, Tensor) and x.is_cpu and not x.ndim


def _with_plain_numbers(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """A number of the same category for each whose value is unknown."""
    examples = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    plain = [examples.get(type(x), x) for x in inputs]
    for position, (record, x) in enumerate(zip(program.inputs, inputs)):
        if _is_number_in_tensor(record, x):
            plain[position] = (True, 1, 1.0, 1j)[category(x.dtype)]
    return plain


def _move_scalars(program: Program, inputs: list[Any]) -> tuple[int, ...]:
    """Puts floats that change into 0-d tensors, and gives their positions. torch fixes an op's floats."""
    movable, moved = scalars_that_can_be_tensors(program), []
    for position, record in enumerate(program.inputs):
        x, dtype = inputs[position], record.types[0].dtype
        kind = category(dtype)
        is_unknown = isinstance(inputs[position], (Tensor, *SYMBOLIC)) and not record.types[0].is_tensor
        if not is_unknown or (type(x) is torch.SymInt and kind is Category.INTEGER):
            continue
        if position in movable and type(x) is not torch.SymBool:
            wide = x if isinstance(x, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * x
            inputs[position] = wide.to(dtype)
            moved.append(position)
        else:  # The graph is then compiled for this one value.
            inputs[position] = (bool, int, float, float)[kind](x.item() if isinstance(x, Tensor) else x)
    return tuple(moved)


def _draw(record: Record, count: Any, device: torch.device) -> Tensor:
    draw = torch.rand if record.op == "uniform" else torch.randn
    return draw([count], dtype=compute_dtype(record.types[0].dtype), device=device)


def _writes_in_place(program: Program, inputs: Sequence[Any], differentiable: bool, fuses: bool) -> bool:
    """Whether it takes `execute_`. Otherwise `execute` gives the new values, which are then copied."""
    if any(
        map(_draws_in_a_library, program.records)
    ):  # torch merges equal calls of an op that writes nothing.
        return True
    written = written_inputs(program)
    if not written or (differentiable and torch.is_grad_enabled()):
        return False
    dests = [record.args[0] for record in program.records if record.op == "copy_to"]
    dests = [dest for dest in dests if base_of(program, dest) in program.input_positions]
    is_partial = any(dest not in program.input_positions for dest in dests)
    return (
        not fuses or is_partial or len(_tied(inputs, written)) > len({_storage(inputs[i]) for i in written})
    )


def _draws_in_a_library(record: Record) -> bool:
    if record.op == "aten":
        return torch.Tag.nondeterministic_seeded in record.args[0].tags
    return record.op == "sdpfa_fwd" and argument(record, "dropout_p") is not None


def _storage(x: Tensor) -> int:
    return torch_private.storage_id()(x)


def _tied(inputs: Sequence[Any], written: Sequence[int]) -> list[int]:
    """The inputs on a storage that is written. torch keeps only written arguments on one memory."""
    storages = {_storage(inputs[position]) for position in written}
    return [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and _storage(x) in storages]


def _functional(
    definition: str, form: Form, inputs: Sequence[Any], draws: Sequence[Tensor], device: torch.device
) -> list[Tensor]:
    program = program_of(definition)
    values = computed_outputs(program, form) + [program.inputs[i].results[0] for i in written_inputs(program)]
    if not values:
        return []
    form = form._replace(orders=tuple(stride_orders(program, inputs, values)))
    tensors, *numbers = packed(program, form, inputs)
    tensors += draws
    untold = None if any(x.device == device for x in tensors) else device
    return torch.ops.fusionfe.execute.default(definition, form.text(), tensors, *numbers, untold)


def _in_place(
    definition: str, form: Form, inputs: Sequence[Any], draws: Sequence[Tensor], device: torch.device
) -> list[Tensor]:
    program = program_of(definition)
    tied, values = _tied(inputs, written_inputs(program)), computed_outputs(program, form)
    form = form._replace(in_place=tuple(tied))
    results = empty_like_results(program, inputs, values, stride_orders(program, inputs, values), device)
    tensors, *numbers = packed(program, form, inputs)
    written = [_untracked(inputs[position]) for position in tied]
    torch.ops.fusionfe.execute_.default(
        definition, form.text(), [*map(_untracked, tensors), *draws], *numbers, [*written, *results]
    )
    torch.autograd.graph.increment_version([inputs[position] for position in written_inputs(program)])
    return _outputs(program, form, inputs, results)


def _untracked(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def _outputs(program: Program, form: Form, inputs: Sequence[Any], results: Sequence[Tensor]) -> list[Tensor]:
    computed = dict(zip(computed_outputs(program, form), results))
    behind: list[Any] = [input_behind(program, value) for value in program.outputs]
    return [computed[x] if x in computed else inputs[i].detach() for x, i in zip(program.outputs, behind)]
