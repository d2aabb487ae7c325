"""Searches for a nest's fastest schedule: first among the heuristics' own, then near the best so far."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from fusionfe.executor.codegen import Launch
from fusionfe.executor.kernels import TOLERATED_SPILL, can_run, launches_of
from fusionfe.executor.runtime.interface import Runtime
from fusionfe.executor.runtime.module_cache import cores
from fusionfe.executor.schedule.geometry import Geometry
from fusionfe.executor.schedule.neighbours import neighbours
from fusionfe.executor.schedule.schedule import Infeasible, Schedule
from fusionfe.executor.schedule.search import geometries, is_promising
from fusionfe.executor.tuning.operands import Kernels
from fusionfe.executor.tuning.trial import Trial
from fusionfe.executor.winners import Tuning, Winner
from fusionfe.ir.nest import Nest
from fusionfe.options import CompilerOptions

SECONDS = 5.0  # for one kernel. What is being compiled by then is still timed.
MOST_TRIED = 200
_LEADERS = 3  # The search ends when the neighbours of so many have been tried, and they are timed again.
_MOST_AT_ONCE = 16
# A winner must gain both of these, each time that it is timed beside the default. Less may be noise.
_LEAST_GAIN, _LEAST_GAIN_US = 0.02, 0.2


class Search:
    def __init__(
        self, nest: Nest, default: Kernels, trial: Trial, runtime: Runtime, options: CompilerOptions
    ) -> None:
        assert runtime.clock
        self._trial, self._options = trial, options
        self._runtime, self._clock = runtime, runtime.clock
        self._own = list(geometries(nest, options))
        self._nest = self._own[0].nest  # If it is unrolled, it has other axes than `nest`.
        self._seen: set[Schedule] = set()
        self._texts = {_text(list(default))}
        self._ratios: dict[Schedule, float] = {}  # of their times to the default's
        self._kernels: dict[Schedule, Kernels] = {}
        self._wrong = 0
        used = {geometry.schedule for launch in default for geometry in launch.geometries}
        self._start = next((g.schedule for g in self._own if g.schedule in used), self._own[0].schedule)
        # Slow kernels are timed less often.
        self._repeats = min(max(int(20e3 / self._clock(trial.default, 3)), 3), 21)
        self._began = time.monotonic()

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def run(self, show: Callable[[float], None]) -> Winner:
        """`show` gets the share of the time that has passed."""
        at_once = min(max(cores(), 2), _MOST_AT_ONCE)
        while batch := dict(itertools.islice(self._candidates(), at_once)):
            self._try(batch)
            show(min(self._seconds / SECONDS, 1))
        return self._final()

    def _leaders(self, ratios: dict[Schedule, float]) -> list[Schedule]:
        return sorted(ratios, key=ratios.__getitem__)[:_LEADERS]

    def _candidates(self) -> Iterator[tuple[Schedule, list[Launch]]]:
        # A store's hint is left alone: it acts on the next kernel, which is not timed.
        nearby = (
            other
            for leader in self._leaders({self._start: 1.0} | self._ratios)
            for other in neighbours(leader)
            if other.store_hint == leader.store_hint
        )
        for schedule in itertools.chain((geometry.schedule for geometry in self._own), nearby):
            if self._seconds > SECONDS or len(self._texts) > MOST_TRIED:
                return
            if schedule in self._seen:
                continue
            self._seen.add(schedule)
            with suppress(Infeasible):
                geometry = Geometry(self._nest, schedule, self._options)
                if is_promising(geometry) and _text(launches := launches_of(geometry)) not in self._texts:
                    self._texts.add(_text(launches))
                    yield schedule, launches

    def _try(self, batch: dict[Schedule, list[Launch]]) -> None:
        loaded = iter(self._runtime.load([launch.kernel for launch in itertools.chain(*batch.values())]))
        repeats = min(self._repeats, 5)
        default_us = self._clock(self._trial.default, repeats)  # again, as the card's clocks may have moved
        for schedule, launches in batch.items():
            kernels = {launch: next(loaded) for launch in launches}
            if all(
                can_run(x, kernel) and kernel.spilled_bytes <= TOLERATED_SPILL
                for x, kernel in kernels.items()
            ):
                if launch := self._trial.checked(kernels):
                    self._ratios[schedule] = self._clock(launch, repeats) / default_us
                    self._kernels[schedule] = kernels
                else:
                    self._wrong += 1

    def _final(self) -> Winner:
        """The least of many noisy times is too good, so the leaders take turns with the default again."""
        leaders = (schedule for schedule in self._leaders(self._ratios) if self._ratios[schedule] < 1)
        launches = {s: launch for s in leaders if (launch := self._trial.checked(self._kernels[s]))}
        defaults: list[float] = []
        times: dict[Schedule, list[float]] = {schedule: [] for schedule in launches}
        for _ in range(2):
            defaults.append(self._clock(self._trial.default, self._repeats))
            for schedule, launch in launches.items():
                times[schedule].append(self._clock(launch, self._repeats))
        default_us = min(defaults)
        best = min(times, key=lambda schedule: max(times[schedule]), default=None)
        facts = len(self._ratios), self._wrong, self._seconds
        if best is None or default_us - max(times[best]) < max(_LEAST_GAIN * default_us, _LEAST_GAIN_US):
            return Winner(Tuning(default_us, default_us, *facts))
        return Winner.of(self._nest, best, Tuning(default_us, min(times[best]), *facts))


def _text(launches: list[Launch]) -> object:
    """Schedules often differ only in wishes that come to nothing."""
    return tuple((launch.kernel, str(launch.blocks)) for launch in launches)
