"""The version of nvFuser that fusionfe stands in for. Callers choose their code paths by it."""

import functools
import re


def _key(version: object) -> tuple[tuple[int, ...], bool]:
    found = re.match(r"v?(\d+(?:\.\d+)*)([-._]?(?:a|b|rc|dev))?", str(version))
    if not found:
        raise ValueError(f"{version!r} is not a version")
    return tuple(map(int, re.sub(r"(\.0+)+$", "", found[1]).split("."))), not found[2]


def _comparison(name: str) -> object:
    return functools.partialmethod(lambda a, b: getattr(_key(a), name)(_key(b)))


class Version(str):
    """Compares as a version, with a string or with any object that prints as one. `+...` is ignored."""

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (  # type: ignore[assignment]
        _comparison(f"__{name}__") for name in ("eq", "ne", "lt", "le", "gt", "ge")
    )
    __hash__ = str.__hash__


NvfuserVersion = Version
__version__ = Version("0.2.36+fusionfe")


def version() -> Version:
    return __version__
