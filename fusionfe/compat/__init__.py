"""Runs code written for nvFuser unchanged: call `install()`, or `python -m fusionfe.compat script.py`."""

import importlib
import sys
from pathlib import Path

from fusionfe import torch_private

__all__ = ["install"]

NAMES_FOLDER = str(Path(__file__).parent / "names")
"""Holds the modules `nvfuser` and `nvfuser_direct`, which Python finds once it is on `sys.path`."""

_PACKAGES = ("nvfuser", "nvfuser_direct")


class Installation:
    """Undoes `install` on `uninstall()`, or at the end of a `with` block."""

    def __init__(self, is_first: bool) -> None:
        self._is_first = is_first

    def uninstall(self) -> None:
        if self._is_first:
            self._is_first = False
            sys.path[:] = [path for path in sys.path if path != NAMES_FOLDER]
            for name in [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]:
                del sys.modules[name]
            torch_private.set_extension_submodule("_nvfuser", None)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstall()


def install() -> Installation:
    """Makes `nvfuser`, `nvfuser_direct` and `torch._C._nvfuser` import fusionfe, even if nvFuser is there."""
    imported = [sys.modules[name] for name in _PACKAGES if sys.modules.get(name)]
    for module in imported:
        if str(Path(getattr(module, "__file__", None) or "").parent) != NAMES_FOLDER:
            raise RuntimeError(f"the real {module.__name__} is already imported: call install() before that")
    if sys.path[:1] != [NAMES_FOLDER]:
        sys.path.insert(0, NAMES_FOLDER)
    for name in _PACKAGES:  # Once imported, they stay ours whatever is later put first on the path.
        importlib.import_module(name)
    torch_private.set_extension_submodule("_nvfuser", sys.modules["nvfuser._C"])
    return Installation(is_first=not imported)
