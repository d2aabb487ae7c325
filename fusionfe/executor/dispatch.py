"""Finds the executor of a program, and for each call the launcher that fits its inputs."""

from __future__ import annotations

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusionfe.executor.cache import is_stored, load_or_compile
from fusionfe.executor.failure import internal_error, is_our_fault
from fusionfe.executor.keys import BACKEND_VARIABLE, Fits, Key, Keys, surroundings
from fusionfe.executor.launcher import Bind, Loaded, Run, Watch, launcher_for
from fusionfe.executor.nvfuser import nvfuser_launcher
from fusionfe.executor.pipeline import compile_program
from fusionfe.executor.runtime import (
    EmulatorError,
    LaunchError,
    Runtime,
    cuda_runtime,
    emulator_runtime,
)
from fusionfe.executor.signature import (
    History,
    Overlaps,
    Signature,
    in_memory,
    is_aligned,
    overlap_finder,
    overlaps_of,
    written_slots,
)
from fusionfe.executor.tuning import tuning_run
from fusionfe.options import DEFAULT, CompilerOptions
from fusionfe.records.inputs import NeedsDispatcher, check_inputs, needs_dispatcher, outlines
from fusionfe.records.layout import with_strides
from fusionfe.records.program import Program
from fusionfe.records.table import TAGGED, Tag
from fusionfe.reference.evaluator import run_reference
from fusionfe.torch_private import is_zero_tensor, plain_tensors

BACKENDS = ("cuda", "emulator", "reference", "nvfuser")

_MOST_KEPT_INPUTS = 4096  # over all of a program's launchers, whose size goes with its number of inputs
_MOST_VARIANTS = 128
_MOST_HISTORY = 16
_NOT_AS_DECLARED = (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError)


def runtime_for(backend: str | None, device: torch.device) -> Runtime | None:
    """None stands for the reference evaluator."""
    backend = backend or ("cuda" if device.type == "cuda" else "reference")
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: expected one of {', '.join(map(repr, BACKENDS))}")
    if backend == "reference":
        return None
    if device.type != ("cuda" if backend == "cuda" else "cpu"):
        raise RuntimeError(f"the {backend} backend cannot run tensors on {device}")
    return cuda_runtime(device.index) if backend == "cuda" else emulator_runtime()


class _Kind(NamedTuple):
    """What a variant takes for granted, besides overlaps and its guards."""

    runtime: Runtime
    options: CompilerOptions  # resolved
    forms: tuple[tuple[torch.dtype, bool] | None, ...]  # For each input in memory: is it also aligned?


class _Variant(NamedTuple):
    kind: _Kind
    overlaps: Overlaps
    loaded: Loaded
    bind: Bind
    runs_anywhere: bool  # on its device: on any share of that, and whether or not torch must be deterministic


@dataclass(slots=True)
class Launcher:
    """For one key. The key cannot tell overlaps, which depend on addresses."""

    fits: Fits
    run: Run
    find_overlaps: Callable[[Sequence[Any]], Overlaps] | None
    overlaps: Overlaps
    inputs: list[Any]  # their outlines, for reports on the latest call
    loaded: Loaded | None = None  # if `run` does nothing but run this
    where: Callable[[], object] = surroundings  # It fits only while this gives what it gives now.


def _never_fits(inputs: Any, backend: Any, device: Any) -> bool:
    return False


class Executor:
    """Runs one program with one set of options.

    A call takes the first of these that works: the latest launcher; one that is kept under the call's key;
    a new one from a compiled variant whose guards hold; compiling a variant.
    """

    def __init__(
        self, program: Program, options: CompilerOptions = DEFAULT, watch: Watch | None = None
    ) -> None:
        self.program = program
        self._watch = watch
        self.latest: Launcher | None = None
        self.history: History = []
        self.options = options
        self._written = written_slots(program)
        self._launchers: OrderedDict[Key, Launcher] = OrderedDict()
        self._families: dict[Key, _Kind] = {}  # of calls whose inputs passed the checks
        self._most_launchers = max(_MOST_KEPT_INPUTS // max(len(program.inputs), 4), 8)
        self._variants: list[_Variant] = []
        self._lock = threading.RLock()

    @functools.cached_property
    def _keys(self) -> Keys:
        return Keys(self.program)

    def run(
        self,
        inputs: Sequence[Any],
        backend: str | None = None,
        device: torch.device | None = None,
        consume: bool = False,
    ) -> list[torch.Tensor]:
        """With `consume`, `inputs` is a list that the caller gives up, so that dead tensors go early."""
        launcher = self.latest
        if launcher is None or not launcher.fits(inputs, backend, device):
            try:
                launchers = self._launchers  # Before the key, since another thread may replace both.
                key = self._keys.key(inputs, backend, device)
                launcher = launchers.get(key)
            except _NOT_AS_DECLARED:
                key, launcher = None, None  # The inputs are not as declared, and the check will say how.
            if launcher is None or (
                launcher.find_overlaps and launcher.find_overlaps(inputs) != launcher.overlaps
            ):
                return self._run_first(inputs, backend, device, consume, key)
            self.latest = launcher
        return launcher.run(inputs, consume)

    def _run_first(
        self,
        inputs: Sequence[Any],
        backend: str | None,
        device: torch.device | None,
        consume: bool,
        key: Key | None,
    ) -> list[torch.Tensor]:
        """A launch that the device refuses is refused the first time, so later calls need no handler."""
        history = self.history
        run = None
        # Guards hold only for sizes and strides that are as declared, so a known family needs no more checks.
        if key is not None and (kind := self._families.get(self._keys.family(inputs, backend, device))):
            run = self._rebind(inputs, key, kind)
        run = run or self.prepare(inputs, backend, device)
        launcher = self.latest
        try:
            return run(inputs, consume)
        except (EmulatorError, LaunchError) as error:
            given = inputs or (launcher.inputs if launcher else ())
            where = torch.device("cuda" if isinstance(error, LaunchError) else "cpu")
            raise internal_error(error, self.program, given, where, history) from error

    def prepare(self, inputs: Sequence[Any], backend: str | None, wanted: torch.device | None) -> Run:
        """Checks the inputs and compiles for them. Nothing runs."""
        if any(map(needs_dispatcher, inputs)):
            raise NeedsDispatcher(inputs)
        device = check_inputs(self.program, inputs, wanted)
        if any(map(is_zero_tensor, inputs)):  # Autograd gives those, and they have no memory to read.
            return lambda inputs, consume: self._run_resolved(inputs, backend, wanted)
        chosen = backend or os.environ.get(BACKEND_VARIABLE)
        if chosen == "nvfuser":
            launcher = Launcher(
                _never_fits, nvfuser_launcher(self.program, device), None, (), outlines(inputs)
            )
            with self._lock:
                return self._keep(self._keys.key(inputs, backend, wanted), launcher)
        runtime = runtime_for(chosen, device)
        if runtime is None:
            evaluate = functools.partial(_evaluate, self.program, device)
            self.latest = Launcher(_never_fits, evaluate, None, (), outlines(inputs))
            return evaluate
        tensors = {slot: x for slot, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        for slot, x in tensors.items():
            if x.numel() and not _has_memory(x):
                reason = f"Expected input {slot} to have memory, but got a {type(x).__name__} without"
                raise self.program.error(self.program.inputs[slot], reason)
        if lazy := {slot for slot, x in tensors.items() if x.is_neg() or x.is_conj()}:
            for slot, _, _ in overlaps_of(inputs, device, self._written):
                if slot in lazy:  # Its copy would not see the update.
                    reason = (
                        f"input {slot} is a conjugate or negative view that shares memory with an input "
                        "which is updated; pass its resolve_conj().resolve_neg()"
                    )
                    raise self.program.error(self.program.inputs[slot], reason)
            return lambda inputs, consume: self._run_resolved(inputs, backend, wanted)

        forms = tuple((x.dtype, is_aligned(x)) if in_memory(x, device) else None for x in inputs)
        kind = _Kind(runtime, self.options.resolved(runtime.current_target()), forms)
        with self._lock:
            run = self._rebind(inputs, self._keys.key(inputs, backend, wanted), kind)
            if run is None and (first := self._tuning_run(inputs, kind)):
                return functools.partial(self._run_and_tune, first, runtime, backend, wanted)
            if run is None:
                self._compile(inputs, kind)
                run = self._rebind(inputs, self._keys.key(inputs, backend, wanted), kind)
            assert run is not None, "the guards refuse the inputs that they were made for"
            # An empty tensor has no address, so it looks like one whose memory is gone.
            if len(self._families) < _MOST_VARIANTS and all(x.numel() for x in tensors.values()):
                self._families[self._keys.family(inputs, backend, wanted)] = kind
        return run

    def _rebind(self, inputs: Sequence[Any], key: Key, kind: _Kind) -> Run | None:
        """Makes and keeps a launcher, if a variant's guards hold."""
        runtime = kind.runtime
        find_overlaps = overlap_finder(inputs, runtime.device, self._written)
        overlaps = find_overlaps(inputs) if find_overlaps else ()
        shapes = [x.shape if form else () for x, form in zip(inputs, kind.forms)]
        strides = [x.stride() if form else () for x, form in zip(inputs, kind.forms)]
        with self._lock:
            for other, shared, loaded, bind, runs_anywhere in self._variants:
                if other == kind and shared == overlaps and (run := bind(inputs, shapes, strides)):
                    is_current = runtime.current_device() == runtime.device.index
                    if not is_current:
                        run = functools.partial(_run_on, runtime.device, run)
                    where = runtime.current_device if runs_anywhere else surroundings
                    fits = self._keys.recogniser(inputs, key, where, find_overlaps, overlaps)
                    launcher = Launcher(fits, run, find_overlaps, overlaps, outlines(inputs), where=where)
                    launcher.loaded = loaded if is_current else None
                    return self._keep(key, launcher)
        return None

    def _keep(self, key: Key, launcher: Launcher) -> Run:
        if len(self._launchers) >= self._most_launchers:
            self._launchers.popitem(last=False)
        self.latest = self._launchers[key] = launcher
        return launcher.run

    def kept_launcher(self, inputs: Sequence[Any], device: torch.device) -> Launcher | None:
        """The one that `run` would take, for a caller that goes on to recognise such calls itself."""
        try:
            launchers = self._launchers
            launcher = launchers.get(self._keys.key(inputs, None, device))
        except _NOT_AS_DECLARED:
            return None
        if launcher and launcher.find_overlaps and launcher.find_overlaps(inputs) != launcher.overlaps:
            return None
        return launcher

    @property
    def deciding_numbers(self) -> frozenset[int]:
        """The scalar inputs on whose values the choice of a launcher depends."""
        return self._keys.numbers

    def known_inputs(self) -> list[list[Any]]:
        """The outlines of the calls for which a launcher is kept."""
        with self._lock:
            return [launcher.inputs for launcher in self._launchers.values()]

    @contextmanager
    def _planning(self, inputs: Sequence[Any], kind: _Kind) -> Iterator[tuple[Signature, Overlaps]]:
        device = kind.runtime.device
        overlaps = overlaps_of(inputs, device, self._written)
        signature = Signature(inputs, device, overlaps, self.history, kind.options.literal_shapes)
        try:
            with plain_tensors():
                yield signature, overlaps
        except Exception as error:
            if is_our_fault(error):
                raise internal_error(error, self.program, inputs, device, self.history) from error
            raise

    def _tuning_run(self, inputs: Sequence[Any], kind: _Kind) -> Run | None:
        if not (kind.options.autotune and kind.runtime.clock):
            return None
        with self._planning(inputs, kind) as (signature, _):
            if is_stored(self.program, signature, kind.options):
                return None
            return tuning_run(self.program, inputs, signature, kind.runtime, kind.options)

    def _run_and_tune(
        self,
        run: Run,
        runtime: Runtime,
        backend: str | None,
        device: torch.device | None,
        inputs: Any,
        consume: bool,
    ) -> list[torch.Tensor]:
        """The variant is planned anew, since a search leaves guards for all the schedules that it tries."""
        if runtime.current_device() != runtime.device.index:
            run = functools.partial(_run_on, runtime.device, run)
        outputs = run(inputs, False)
        if not runtime.capturing():  # Nothing was tuned then, which is left to a later call.
            self.prepare(inputs, backend, device)
        if consume:
            inputs.clear()
        return outputs

    def _compile(self, inputs: Sequence[Any], kind: _Kind) -> None:
        runtime = kind.runtime
        with self._planning(inputs, kind) as (signature, overlaps):
            # A watcher may look at schedules, which are not stored.
            build = compile_program if self._watch else load_or_compile
            executable, kernels = build(self.program, signature, runtime, kind.options)
            loaded = Loaded(executable, kernels, runtime, self._watch)
            bind = launcher_for(loaded)
        runs_anywhere = not executable.needs_residency and runtime.current_target() == runtime.target
        runs_anywhere &= not any(record.op in TAGGED[Tag.SCATTER] for record in self.program.records)
        self._variants = [
            *self._variants[1 - _MOST_VARIANTS :],
            _Variant(kind, overlaps, loaded, bind, runs_anywhere),
        ]
        if signature.seen not in self.history:
            self.history = [*self.history[1 - _MOST_HISTORY :], signature.seen]
        if not signature.numbers <= self._keys.numbers:
            self._keys = Keys(self.program, signature.numbers | self._keys.numbers)
            self._launchers = OrderedDict()

    def _run_resolved(
        self, inputs: Sequence[Any], backend: str | None, device: torch.device | None
    ) -> list[torch.Tensor]:
        """Conjugate and negative views hold other values than their memory does, so kernels get copies."""
        with torch.no_grad():
            plain = [_resolved(x) for x in inputs]
            outputs = self.run(plain, backend, device)
            for slot in self._written:
                if plain[slot] is not inputs[slot]:
                    inputs[slot].copy_(plain[slot])
        return outputs


def _evaluate(program: Program, device: torch.device, inputs: Sequence[Any], _: bool) -> list[torch.Tensor]:
    return run_reference(program, inputs, device)


def _run_on(device: torch.device, run: Run, inputs: Sequence[Any], consume: bool) -> list[torch.Tensor]:
    with torch.cuda.device(device):
        return run(inputs, consume)


def _resolved(x: Any) -> Any:
    if is_zero_tensor(x):
        return torch.zeros_like(x)
    if not isinstance(x, torch.Tensor) or not (x.is_neg() or x.is_conj()):
        return x
    return with_strides(x, x.stride(), [x])


def _has_memory(x: torch.Tensor) -> bool:
    try:
        return x.data_ptr() != 0 and x.untyped_storage().nbytes() > 0
    except RuntimeError:
        return False


def executor_for(program: Program, options: CompilerOptions = DEFAULT) -> Executor:
    """Equal programs with equal options share one executor."""
    return (
        _default_executor(program)
        if options is DEFAULT or options == DEFAULT
        else _executor(program, options)
    )


# Hashing the options would add a microsecond to each recording.
_default_executor = functools.lru_cache(maxsize=4096)(Executor)
_executor = functools.lru_cache(maxsize=4096)(Executor)
