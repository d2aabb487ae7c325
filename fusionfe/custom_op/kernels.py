"""What the dispatcher calls for the two ops: on real tensors, on fake ones, and for autograd."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusionfe import torch_private
from fusionfe.autodiff.definitions import derivatives_of, is_tracked
from fusionfe.custom_op.layouts import empty_like_results
from fusionfe.executor.dispatch import Executor, executor_for
from fusionfe.options import compiler_options
from fusionfe.records.inputs import run_device
from fusionfe.records.op_form import form_of, op_program, unpacked
from fusionfe.records.stored import program_of


@functools.lru_cache(maxsize=1024)
def _executor(definition: str, form: str) -> Executor:
    given = form_of(form)
    return executor_for(op_program(program_of(definition), given), compiler_options(dict(given.options)))


def execute(
    definition: str,
    form: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    device: torch.device | None,
    written: Sequence[Tensor] = (),
) -> list[Tensor]:
    given = form_of(form)
    inputs = unpacked(program_of(definition), given, tensors, integers, floats, written)
    return list(map(torch_private.not_a_view, _executor(definition, form).run(inputs, given.backend, device)))


def execute_in_place(*args: Any) -> None:
    *others, written = args
    execute(*others, None, written)  # type: ignore[call-arg]


def empty_results(definition: str, form: str, *args: Any) -> list[Tensor]:
    *lists, device = args
    source, given = program_of(definition), form_of(form)
    program, inputs = op_program(source, given), unpacked(source, given, *lists)
    return empty_like_results(program, inputs, program.outputs, given.orders, run_device(inputs, device))


def execute_with_autograd(definition: str, form: str, *args: Any) -> list[Tensor]:
    """Without `differentiable` the results have no history, as those of `fd.execute` have none."""
    op, given = torch.ops.fusionfe.execute.default, form_of(form)
    if not (given.differentiable and is_tracked(args[0])):
        with torch_private.below_autograd():
            return op(definition, form, *args)
    *lists, device = args
    program = program_of(definition)
    derivatives = derivatives_of(program, compiler_options(dict(given.options)))
    inputs = unpacked(program, given, *lists)[: len(program.inputs)]
    with torch_private.below_autograd():
        results = op(definition, given._replace(kept=tuple(x.index for x in derivatives.kept)).text(), *args)
    outputs, first_kept = len(program.outputs), len(results) - len(derivatives.kept)
    tracked = derivatives.attach(results[:outputs], inputs, results[first_kept:], run_device(inputs, device))
    return [*tracked, *results[outputs:first_kept]]
