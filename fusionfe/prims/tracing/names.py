"""Which attributes and variables a piece of code names, read from its bytecode."""

import dis
import functools
import re
import sys
from types import CodeType
from typing import NamedTuple

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fusionfe"}
_VARIABLE_OPS = ("_GLOBAL", "_DEREF", "_NAME", "_CLASSDEREF")

# A statement is matched as one letter for each instruction; see `_letter`.
_COUNTS = re.compile(r"v(a|cs)*(ya|cyys)?c\+w*!")  # `calls += 1`, `self.calls += 1`, `calls["f"] += 1`
_APPENDS = re.compile(r"[va](cs)*p")  # `log.append`, `self.log["f"].append`


class Names(NamedTuple):
    """Attributes appear as they are, and globals and closure variables as `variable` gives them."""

    mentioned: frozenset[str]
    read: frozenset[str]  # without those that are only counted up or appended to


def variable(name: str) -> str:
    return f"${name}"


def is_library(module_name: object) -> bool:
    """Whether it is code whose own globals are taken not to change."""
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    """Nested functions included. Bytecode that the patterns do not know counts as a read, which is safe."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    letters = "".join(map(_letter, instructions))
    unread = {i for match in _COUNTS.finditer(letters) for i in range(*match.span())}
    unread |= {match.start() for match in _APPENDS.finditer(letters)}
    mentioned, read = set(), set()
    for position, instruction in enumerate(instructions):
        if name := _name(instruction):
            mentioned.add(name)
            if position not in unread:
                read.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            mentioned |= inner.mentioned
            read |= inner.read
    return Names(frozenset(mentioned), frozenset(read))


def _name(instruction: dis.Instruction) -> str | None:
    value = instruction.argval
    if not isinstance(value, str) or not value.isidentifier():
        return None
    if instruction.opname.endswith(_VARIABLE_OPS):
        return variable(value)
    # A string constant may be on its way to `getattr`.
    return value if instruction.opname.endswith(("_ATTR", "_METHOD", "_CONST", "_FROM")) else None


def _letter(instruction: dis.Instruction) -> str:
    op = instruction.opname
    if op in ("LOAD_ATTR", "LOAD_METHOD"):
        return "p" if instruction.argval == "append" else "a"
    if op.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
        return "v"
    if op == "BINARY_OP":
        return {"+=": "+", "[]": "s"}.get(instruction.argrepr, ".")
    if op in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR"):
        return "!"
    return {"LOAD_CONST": "c", "LOAD_SMALL_INT": "c", "BINARY_SUBSCR": "s", "COPY": "y", "SWAP": "w"}.get(
        op, "."
    )
