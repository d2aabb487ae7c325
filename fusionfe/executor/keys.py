"""Recognises a call that is like an earlier one. The code is generated for each program, to have no loop."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.executor.runtime.cuda import green_sms
from fusionfe.options import has_peers
from fusionfe.records.dtypes import Category, category
from fusionfe.records.program import Program

BACKEND_VARIABLE = "FUSIONFE_BACKEND"

# `os.environ.get` would take a tenth of a whole call. This reads the dict behind it, for keys.
_environ: Any = os.environ
default_backend = functools.partial(_environ._data.get, _environ.encodekey(BACKEND_VARIABLE))

# A tensor whose storage has been freed has its offset for an address, and must not pass for an aligned one.
# Asking for the storage is slow, so only low addresses are doubted.
_ALIGNMENT = (
    "(address & 15 if (address := {0}.data_ptr()) > 0xFFFFFFFF"
    " or address and {0}.untyped_storage().nbytes() else -1)"
)

Key = tuple[Any, ...]

Fits = Callable[[Any, Any, Any], bool]
"""Takes a call's inputs, backend and device, unchecked. It may say no when it could have said yes."""


def surroundings() -> tuple[int | None, int | None, bool, bool]:
    """The current GPU, its stream's share of the SMs, and what decides the options. This starts nothing."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    return gpu, green_sms(gpu), has_peers(), torch.are_deterministic_algorithms_enabled()


class Keys:
    """`numbers` are the scalar inputs on whose values a launcher depends."""

    key: Callable[[Sequence[Any], str | None, torch.device | None], Key]
    """All that the choice of a launcher depends on, except overlaps. On bad inputs it may raise."""

    family: Callable[[Sequence[Any], str | None, torch.device | None], Key]
    """The key without sizes, strides and the values of numbers, which guards look at. It may raise too."""

    def __init__(self, program: Program, numbers: Collection[int] = ()) -> None:
        self.numbers = frozenset(numbers)
        types = {f"x{slot}": record.types[0] for slot, record in enumerate(program.inputs)}
        tensors = [x for x, type in types.items() if type.is_tensor]
        shared = ["backend", "device", "default_backend()"]
        shared += [_ALIGNMENT.format(x) for x in tensors]
        forms, layouts, values = [], [], []
        for slot, (x, type) in enumerate(types.items()):
            if type.is_tensor:
                forms += [f"type({x}), {x}.dtype, {x}.device, {x}.is_neg()"]
                forms += [f"{x}.is_conj()"] * type.dtype.is_complex
                layouts.append(f"{x}.shape, {x}.stride()")
            else:
                shared.append(f"type({x})")
                shared += [f"int({x}) >> 63"] * (category(type.dtype) is Category.INTEGER)  # Does it fit?
                values += [f"repr({x})"] * (slot in numbers)
        unpack, state = f"[{', '.join(types)}] = inputs", f"({', '.join(shared + values)})"
        text = f"""
def key(inputs, backend, device):
    {unpack}
    return {state}, surroundings(), {", ".join(forms + layouts)}

def family(inputs, backend, device):
    {unpack}
    return surroundings(), {", ".join(shared + forms + [f"{x}.ndim" for x in tensors])}

def tensors(inputs):
    {unpack}
    return [{", ".join(tensors)}]

def recogniser(state, have_layouts, where, current, find_overlaps, overlaps):
    def fits(inputs, backend, device):
        if type(inputs) is not list and type(inputs) is not tuple:
            return False
        try:
            {unpack}
            return (
                {state} == state
                {"".join(f"and not {x}.is_nested " for x in tensors)}
                and have_layouts({", ".join(tensors)})
                and where() == current
                and (find_overlaps is None or find_overlaps(inputs) == overlaps)
            )
        except Exception:
            return False
    return fits
"""
        self._scope: dict[str, Any] = {"surroundings": surroundings, "default_backend": default_backend}
        exec(compile(text, "<fusionfe keys>", "exec"), self._scope)
        self.key, self.family = self._scope["key"], self._scope["family"]

    def recogniser(
        self,
        inputs: Sequence[Any],
        key: Key,
        where: Callable[[], object],
        find_overlaps: Callable[[Sequence[Any]], object] | None,
        overlaps: object,
    ) -> Fits:
        """Recognises calls with this key and these overlaps, in a third of the time that a key takes."""
        have_layouts = torch_private.tensor_checker(self._scope["tensors"](inputs))
        return self._scope["recogniser"](key[0], have_layouts, where, where(), find_overlaps, overlaps)
