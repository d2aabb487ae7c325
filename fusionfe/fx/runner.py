"""Runs a host program. Calls that repeat an earlier one's layouts get a function that is written for them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from fusionfe import torch_private
from fusionfe.executor.keys import default_backend
from fusionfe.fx.host import Host
from fusionfe.fx.layouts import Layouts, picker
from fusionfe.fx.specialising import Observer, structure_of
from fusionfe.fx.writing import write

Program = Callable[[list[Any]], Any]
"""A function of one list of arguments, which it empties so that each is freed after its last use."""

_MOST_KEYS = 256
_MOST_LAYOUTS = 8  # for each key
_MOST_FUNCTIONS = 16  # Each serves all the sizes that its kernels do.


class _Specialised(NamedTuple):
    layouts: Layouts
    where: Callable[[], object]
    here: object
    run: Program


class Runner:
    """A `Program`. A first call dispatches each definition, and a second is observed for the later ones."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._numbers: Callable[[Sequence[Any]], Hashable] | None = None
        self._specialised: dict[Hashable, list[_Specialised]] = {}  # by the arguments that are ints
        self._functions: dict[Hashable, Callable[..., Program]] = {}

    @functools.cached_property
    def general(self) -> Program:
        plans = [None] * len(self.host.steps)
        return write(self.host, plans)(plans)

    def __call__(self, arguments: list[Any]) -> Any:
        if self._numbers is None:
            self._numbers = picker([position for position, x in enumerate(arguments) if isinstance(x, int)])
        key = repr(self._numbers(arguments)), default_backend()
        known = self._specialised.get(key)
        if known is None:
            self._specialised[key] = []
            if len(self._specialised) > _MOST_KEYS:
                self._specialised.pop(next(iter(list(self._specialised))), None)
            return self.general(arguments)
        if not torch_private.runs_plainly():
            return self.general(arguments)
        for layouts, where, here, run in known:
            if layouts.match(arguments) is not None and where() == here:
                return run(arguments)
        return self._observe(arguments, known) if len(known) < _MOST_LAYOUTS else self.general(arguments)

    def _observe(self, arguments: list[Any], known: list[_Specialised]) -> Any:
        layouts = Layouts(arguments)
        observer = Observer(self.host, arguments)
        results = observer.run()
        structure = structure_of(observer.plans)
        if structure not in self._functions and len(self._functions) < _MOST_FUNCTIONS:
            self._functions[structure] = write(self.host, observer.plans)
        bind = self._functions.get(structure)
        run = bind(observer.plans) if bind else self.general
        known.append(_Specialised(layouts, observer.where, observer.where(), run))
        return results
