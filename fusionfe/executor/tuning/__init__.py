"""Autotuning, inside a program's first call: each kernel is tuned when its turn comes, and then launched.

So its operands are real ones, no library call or random draw is repeated, and that call gives the bits that
later ones will.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.executor import winners
from fusionfe.executor.codegen import Launch
from fusionfe.executor.executable import link
from fusionfe.executor.kernels import candidates, load_best
from fusionfe.executor.launcher import Loaded, Run, launcher_for
from fusionfe.executor.pipeline import segmented, without_collector
from fusionfe.executor.runtime import Runtime
from fusionfe.executor.runtime.progress import Show, progress
from fusionfe.executor.runtime.stats import counts
from fusionfe.executor.signature import Signature, in_memory
from fusionfe.executor.tuning.operands import Kernels, Values, name_of, operands_of
from fusionfe.executor.tuning.search import Search
from fusionfe.executor.tuning.trial import Trial
from fusionfe.ir.graph import Call
from fusionfe.ir.nest import Nest, points
from fusionfe.options import CompilerOptions
from fusionfe.records.program import Program

__all__ = ["tuning_run"]

MOST_KERNELS = 24  # of a program: the largest, where equal ones count once
SMALLEST = 256 << 10  # bytes moved, or points; less takes no longer than any launch

_lock = threading.Lock()  # Two searches would spoil each other's times.


def _size(nest: Nest) -> int:
    return max(nest.nbytes, points(nest.axes))


@dataclass
class _Tuner:
    runtime: Runtime
    options: CompilerOptions
    show: Show = lambda done: None
    done: set[str] = field(default_factory=set)

    def launch(self, nest: Nest, key: str, default: Kernels, values: Values) -> None:
        kernels = default
        if not self.runtime.capturing():
            with _lock, torch_private.plain_tensors():
                if winners.find(key) is None:
                    winners.keep(key, self._searched(nest, default, values))
                    counts.tuned_kernels += 1
            self.done.add(key)
            self.show(len(self.done))
            (kernels,) = load_best([nest], self.runtime, self.options)
        values.bound(kernels)()

    def _searched(self, nest: Nest, default: Kernels, values: Values) -> winners.Winner:
        """Earlier kernels of the call have run, so a failure here must not end it."""
        try:
            trial = Trial(nest, values, default, is_exact=self.options.batch_invariant)
            search = Search(nest, default, trial, self.runtime, self.options)
            return search.run(lambda share: self.show(len(self.done) + share))
        except torch.OutOfMemoryError:
            failure = "there was no memory for copies of its results"
        except Exception as error:
            if self.options.verify:
                raise
            failure = f"the search failed with {error!r:.200}"
        name = next(iter(default)).kernel.name
        warnings.warn(f"fusionfe has not tuned {name}, because {failure}", RuntimeWarning, stacklevel=1)
        return winners.Winner(winners.Tuning(failure=failure))


@dataclass(frozen=True)
class _StandIn:
    """For a `LoadedKernel`, in the launcher. It takes the operands that all schedules of a nest share."""

    tuner: _Tuner
    nest: Nest
    key: str
    default: Kernels

    def launch(self) -> Launch:
        return replace(next(iter(self.default)), operands=operands_of(self.nest, self.default))

    def bind(self, blocks: int) -> Callable[..., None]:
        names = list(map(name_of, operands_of(self.nest, self.default)))

        def launch(*given: Any) -> None:
            values = Values(dict(zip(names, given, strict=True)), self.tuner.runtime)
            self.tuner.launch(self.nest, self.key, self.default, values)

        return launch


def _untuned(steps: Sequence[object], options: CompilerOptions) -> dict[Nest, str]:
    """The nests that are worth tuning and have not been, with their keys."""
    defaults = replace(options, autotune=False)
    keys: dict[Nest, str] = {}
    chosen: set[str] = set()
    for nest in sorted((s for s in steps if isinstance(s, Nest) and _size(s) >= SMALLEST), key=_size)[::-1]:
        key = winners.key_of(nest, next(candidates(nest, defaults)), options)
        if key in chosen or len(chosen) < MOST_KERNELS:
            chosen.add(key)
            keys[nest] = key
    return {nest: key for nest, key in keys.items() if winners.find(key) is None}


def tuning_run(
    program: Program, inputs: Sequence[Any], signature: Signature, runtime: Runtime, options: CompilerOptions
) -> Run | None:
    """What runs the program once on these inputs, and tunes it. None if nothing is left to tune."""
    with without_collector():
        graph, segments, options = segmented(program, signature, options)
        steps = [segment.step for segment in segments]
        if not (untuned := _untuned(steps, options)):
            return None
    generated = [step for step in steps if not isinstance(step, Call)]
    tuner = _Tuner(runtime, options)
    loaded: dict[object, Any] = dict(zip(generated, load_best(generated, runtime, options)))
    for nest, key in untuned.items():
        stand_in = _StandIn(tuner, nest, key, loaded[nest])
        loaded[nest] = {stand_in.launch(): stand_in}
    work = [step if isinstance(step, Call) else list(loaded[step]) for step in steps]
    # A result that took over an operand's memory would be one tensor to the trials, and they copy it.
    executable = link(graph, steps, work, signature, replace(options, smallest_donation=1 << 62))
    kernels = {launch: kernel for each in loaded.values() for launch, kernel in each.items()}
    tensors = [x if in_memory(x, runtime.device) else None for x in inputs]
    layouts = (
        [() if x is None else x.shape for x in tensors],
        [() if x is None else x.stride() for x in tensors],
    )
    bound = launcher_for(Loaded(executable, kernels, runtime))(inputs, *layouts)
    assert bound is not None, "the guards refuse the inputs that they were made for"

    def run(inputs: Sequence[Any], consume: bool) -> list[torch.Tensor]:
        with progress("tuning kernels", len(set(untuned.values()))) as tuner.show:
            return bound(inputs, consume)

    return run
