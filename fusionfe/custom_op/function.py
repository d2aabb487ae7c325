"""`differentiable`: a definition as a function that takes part in autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusionfe import torch_private
from fusionfe.autodiff.definitions import Derivatives
from fusionfe.custom_op import calls
from fusionfe.definition import FusionDefinition
from fusionfe.options import Options, as_pairs, compiler_options
from fusionfe.records import stored
from fusionfe.records.inputs import NeedsDispatcher, flatten_inputs
from fusionfe.records.program import Program


def differentiable(
    fd: FusionDefinition, *, options: Options | None = None
) -> Callable[..., tuple[Tensor, ...]]:
    """`fd` as a function of its inputs, whose tuple of outputs can be differentiated any number of times."""
    if not isinstance(fd, FusionDefinition):
        raise TypeError(f"differentiable takes a FusionDefinition, got {type(fd).__name__}")
    return DifferentiableDefinition(fd.program, options)


class DifferentiableDefinition:
    """It never changes, so it is its own copy. A pickle has the program in the stored format."""

    def __init__(self, program: Program, options: Any) -> None:
        self._run = torch.compiler.disable(Derivatives(program, compiler_options(options)).run)
        self._program, self._stored, self._options = program, stored.text_of(program), as_pairs(options)

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:
        if is_dynamo_compiling():
            from fusionfe.custom_op.dynamo import call_definition

            return tuple(call_definition(self._stored, list(args), True, None, None, self._options))
        inputs = flatten_inputs(args)
        if not torch_private.is_tracing():
            try:
                return self._run(inputs)
            except NeedsDispatcher:
                pass
        return tuple(calls.call_definition(self._stored, inputs, True, None, None, self._options))

    def __deepcopy__(self, memo: Any) -> "DifferentiableDefinition":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"definition": stored.dumps({0: self._program}), "options": dict(self._options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        DifferentiableDefinition.__init__(self, stored.program_of(state["definition"]), state["options"])
