"""Makes a recorded call again, on any object that has the DSL's methods."""

from collections.abc import Sequence
from typing import Any

from fusionfe.records.ops import Operators
from fusionfe.records.ops.boundary import Boundary
from fusionfe.records.recorder import Recorder
from fusionfe.records.table import Tag, entry_for, named


class Scratch(Boundary):
    """An open definition that only records."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self.ops = Operators(self._recorder)


def call_again(fd: Any, name: str, args: Sequence[Any]) -> list[Any]:
    """The handles of the results. `args` are a record's, with handles of `fd` for its operands."""
    op, given = entry_for(name), named(name, args)
    if name == "aten":
        given["kwargs"] = dict(given["kwargs"])
    elif name == "add_output" and given["alias_input"] is None:
        del given["alias_input"]  # The real nvFuser takes no None.
    keywords = {key: given.pop(key) for key, p in op.parameters.items() if p.kind is p.KEYWORD_ONLY}
    results = getattr(fd if Tag.BOUNDARY in op.tags else fd.ops, name)(*given.values(), **keywords)
    if name == "copy_to":  # It returns its destination, which is no new value.
        return []
    return [x for x in (results if isinstance(results, (list, tuple)) else [results]) if x is not None]
