"""What both compilers need beside a kernel's text: its headers and macros."""

import functools
import re
from pathlib import Path

import torch

from fusionfe.torch_private import plain_tensors

INCLUDE = Path(__file__).parents[1] / "codegen" / "include"

BATCH_INVARIANT = "#define BATCH_INVARIANT  // Compile with --fmad=false."
"""A kernel with this line gets no fused multiply-adds, since which products are fused depends on the code
around them. The headers then combine in the order of `schedule/fixed_order.py`."""

_INCLUDE_LINE = re.compile(r'^\s*#\s*include\s+"([\w.]+)"', re.MULTILINE)


class CompileError(RuntimeError):
    """A compiler refused text that fusionfe wrote."""

    def __init__(self, compiler: str, source: str, log: str) -> None:
        super().__init__(
            f"{compiler} could not compile a generated kernel. This is a bug in fusionfe, not in your "
            f"program: please report it with this error's `source`.\n{log}"
        )
        self.source = source
        self.log = log


@functools.cache
def _header(name: str, folders: tuple[Path, ...]) -> str | None:
    return next(((f / name).read_text(encoding="utf-8") for f in folders if (f / name).is_file()), None)


def headers_of(source: str, folders: tuple[Path, ...] = (INCLUDE,)) -> dict[str, str]:
    """The text of each header that `source` reaches, from the first folder that has one of that name."""
    headers: dict[str, str] = {}
    unread = [source]
    while unread:
        for name in _INCLUDE_LINE.findall(unread.pop()):
            if name not in headers and (text := _header(name, folders)) is not None:
                headers[name] = text
                unread.append(text)
    return headers


@functools.cache
def macro_options() -> tuple[str, ...]:
    """Makes the headers follow the installed torch where its versions differ."""
    with plain_tensors():
        too_large = torch.tensor(1000.0, dtype=torch.float32, device="cpu")
        return ("-DE4M3_OVERFLOWS_TO_NAN",) if too_large.to(torch.float8_e4m3fn).float().isnan() else ()
