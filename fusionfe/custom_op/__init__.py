"""A definition as a torch op, for tracing, export, and tensors that have no memory of their own.

This module only defines the ops, so that `import fusionfe` is all that an exported program needs. It must
stay cheap to import.
"""

import functools
from typing import Any

import torch

__all__: list[str] = []

_LIBRARY = torch.library.Library("fusionfe", "FRAGMENT")
# `definition` is in the stored format, and `form` is a `records.op_form.Form`. As in `fd.execute`, a
# device is given only if no tensor tells it, so an exported program moves with its inputs.
_ARGUMENTS = "str definition, str form, Tensor[] tensors, SymInt[] integers, float[] floats"
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


@functools.cache
def _kernels() -> Any:
    from fusionfe.custom_op import kernels

    return kernels


_LIBRARY.define(f"execute({_ARGUMENTS}, Device? device) -> Tensor[]", tags=_TAGS)
_LIBRARY.impl("execute", lambda *args: _kernels().execute(*args), "CompositeExplicitAutograd")
_LIBRARY.impl("execute", lambda *args: _kernels().execute_with_autograd(*args), "Autograd")
torch.library.register_fake("fusionfe::execute", lambda *args: _kernels().empty_results(*args), lib=_LIBRARY)

# torch cannot functionalise an op that both writes and returns a list, so this one writes its outputs too.
_LIBRARY.define(f"execute_({_ARGUMENTS}, Tensor(a!)[] written) -> ()", tags=_TAGS)
_LIBRARY.impl("execute_", lambda *args: _kernels().execute_in_place(*args), "CompositeExplicitAutograd")
_LIBRARY.impl("execute_", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fusionfe::execute_", lambda *args: None, lib=_LIBRARY)
