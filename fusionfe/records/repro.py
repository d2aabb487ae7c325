"""A script that records a definition and runs it on random inputs like given ones."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.records.dtypes import FP4
from fusionfe.records.inputs import is_vector
from fusionfe.records.printing import format_number
from fusionfe.torch_private import fake_mode_of

_MADE_AS = {torch.float8_e8m0fnu: torch.float32, torch.uint64: torch.int64, FP4: torch.uint8}


def repro_script(function: str, module: str, inputs: Sequence[Any] | None) -> str:
    """`function` is a definition's repr, and `module` is where to import the DSL from."""
    name = function.split("(")[0].split()[-1]
    lines = ["# CUDA devices:"]
    lines += [f"#  {i}: {torch.cuda.get_device_name(i)}" for i in range(torch.cuda.device_count())]
    lines += [f"# torch version: {torch.__version__}", f"# cuda version: {torch.version.cuda}"]
    lines += ["import torch", f"from {module} import FusionDefinition, DataType", function.rstrip("\n")]
    lines += ["with FusionDefinition() as fd:", f"    {name}(fd)"]
    if inputs is not None:
        lines += ["", "inputs = [", *(f"    {_input(x)}," for x in inputs), "]", "fd.execute(inputs)"]
    return "\n".join(lines) + "\n"


def _input(x: Any) -> str:
    if is_vector(x):
        return f"[{', '.join(map(_input, x))}]"
    if not isinstance(x, torch.Tensor):
        return format_number(x)
    shape, strides = tuple(x.shape), x.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if x.numel() else 0
    is_plain = strides == torch.empty(shape, device="meta").stride()
    dtype = _MADE_AS.get(x.dtype, x.dtype)
    text = f"torch.testing.make_tensor({shape if is_plain else (span,)}, dtype={dtype}, device='{x.device}'"
    if not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool):
        # Integers are often indices, which have to stay in range. Zero always is.
        has_values = span and dtype is x.dtype and not x.is_meta and fake_mode_of(x) is None
        text += f", low={int(x.min())}, high={int(x.max()) + 1}" if has_values else ", low=0, high=1"
    text += ")" if dtype is x.dtype else f").{'view' if x.dtype is FP4 else 'to'}({x.dtype})"
    return text if is_plain else f"{text}.as_strided({shape}, {strides})"
