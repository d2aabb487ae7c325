"""Keeps what autotuning has found for each kernel, in this process and in the disk cache."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusionfe.executor.codegen import Launch
from fusionfe.executor.runtime import disk_cache
from fusionfe.executor.schedule.schedule import Schedule
from fusionfe.ir.nest import Nest
from fusionfe.ir.sizes import Sym, value_of
from fusionfe.options import CompilerOptions


@dataclass(frozen=True)
class Tuning:
    """How the search for a kernel's schedule went. Times are on the device, with an empty L2 cache."""

    default_us: float = 0
    us: float = 0
    """The winner's time, or the default's if it won."""
    timed: int = 0
    """Schedules besides the default."""
    wrong: int = 0
    """Those that were dropped, since their results were not the default's."""
    seconds: float = 0
    failure: str | None = None
    """Why there was no search. A later process tries again."""

    @property
    def has_winner(self) -> bool:
        return self.us < self.default_us


@dataclass(frozen=True)
class Winner:
    """Each planning makes new axes, so the schedule has their places in the nest's order instead."""

    tuning: Tuning
    _schedule: Schedule | None = None  # None stands for the default

    @staticmethod
    def of(nest: Nest, schedule: Schedule, tuning: Tuning) -> Winner:
        return Winner(tuning, _with_axes(schedule, nest.order.index))

    def schedule_for(self, nest: Nest) -> Schedule:
        assert self._schedule
        return _with_axes(self._schedule, nest.order.__getitem__)


@dataclass(frozen=True, eq=False)
class TunedLaunch(Launch):
    """The first launch of a nest that has been tuned."""

    tuning: Tuning


def marked(launches: Sequence[Launch], tuning: Tuning) -> list[Launch]:
    first, *rest = launches
    return [TunedLaunch(first.kernel, first.operands, first.function, first.geometries, tuning), *rest]


def tuning_of(launch: Launch) -> Tuning | None:
    return launch.tuning if isinstance(launch, TunedLaunch) else None


def _with_axes(schedule: Schedule, new: Callable[[Any], Any]) -> Schedule:
    tilings = (replace(tiling, axes=tuple(map(new, tiling.axes))) for tiling in schedule.tilings)
    return replace(schedule, tilings=tuple(tilings))


def key_of(nest: Nest, default: Sequence[Launch], options: CompilerOptions) -> str:
    """Equal for nests that do the same work, such as those of a model's layers, in whichever program."""
    sizes = [value_of(axis.extent) for axis in nest.order]
    sizes += [operand.value for launch in default for operand in launch.operands if isinstance(operand, Sym)]
    sources = [launch.kernel.source for launch in default]
    return str(disk_cache.digest((sources, sizes, options.target, options.shared_gpu)))


_found: dict[str, Winner] = {}  # The disk may be full, or not ours to write.


def find(key: str) -> Winner | None:
    if key in _found or not (version := disk_cache.code_version()):
        return _found.get(key)
    entry = disk_cache.load(("winner", version, key))
    return _found.setdefault(key, pickle.loads(entry)) if entry else None


def keep(key: str, winner: Winner) -> None:
    _found[key] = winner
    if (version := disk_cache.code_version()) and not winner.tuning.failure:
        disk_cache.store(("winner", version, key), pickle.dumps(winner))
