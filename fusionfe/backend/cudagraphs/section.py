"""Decides, call by call, whether a run of steps is replayed, captured, or run as in the default mode."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusionfe import torch_private
from fusionfe.backend.cudagraphs import partition, streams
from fusionfe.backend.cudagraphs.copying import nbytes
from fusionfe.backend.cudagraphs.costs import Work, measured, why_no_gain
from fusionfe.backend.cudagraphs.recording import Recording, Roles, Uncapturable
from fusionfe.backend.cudagraphs.streams import Stream
from fusionfe.executor.keys import default_backend
from fusionfe.executor.signature import Overlaps, overlap_finder
from fusionfe.fx.host import Fused, Host, Kind, Step, Variable
from fusionfe.fx.layouts import Addresses, Layouts, is_number, is_plain_tensor, picker
from fusionfe.fx.report import CudaGraphReport
from fusionfe.fx.runner import Program, Runner
from fusionfe.options import has_peers
from fusionfe.records.table import RANDOM

MOST_SHAPES = 64  # that one section captures; the values of Python numbers count as part of a shape
MOST_CAPTURES = 256  # in a section's life, for all shapes and sets of parameters
MOST_LOANS = 4  # calls with one shape whose saved activations wait in a graph's memory at the same time
_MOST_WAITING = 256  # shapes, and sets of parameters for each, that are remembered until they come again

# A replay and its copies must not mix with another thread's, and torch captures one graph at a time.
_lock = threading.RLock()
_static_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def with_cuda_graphs(host: Host, first_saved: int | None, report: CudaGraphReport) -> Program:
    """If `host` is a forward, its results from `first_saved` on are for the backward."""
    saved = frozenset() if first_saved is None else partition.only_for_backward(host, first_saved)
    return _sectioned(partition.with_portable_attention(host), _Shared(report, saved))


@dataclass(frozen=True)
class _Shared:
    """By the sections of a graph."""

    report: CudaGraphReport
    saved: frozenset[Variable]
    failed: dict[Any, str] = field(default_factory=dict)


def _sectioned(host: Host, shared: _Shared) -> Program:
    steps: list[Step] = []
    for part in partition.cut(host, shared.failed):
        if not isinstance(part, partition.Run):
            step, reason = part
            steps.append(step)
            if reason:
                _note(shared.report, [step], reason)
        elif part.device is None:
            steps += part.steps
        else:
            program = partition.program_of(part, host)
            section = Section(program, part, shared)
            steps.append(Step(Kind.FUSED, section, program.inputs, results=dict(enumerate(program.outputs))))
    runner = Runner(Host(host.inputs, host.constants, tuple(steps), host.outputs))
    return runner if any(isinstance(step.target, Fused) for step in steps) else runner.general


@dataclass(eq=False)
class _Shape:
    """The calls of a section that have the same stream, layouts and numbers."""

    stream: Stream
    layouts: Layouts
    find_overlaps: Callable[[Sequence[Any]], Overlaps] | None
    latest: tuple[Addresses, Overlaps] = ((), ())  # of the latest call, if overlaps matter
    recordings: list[Recording] = field(default_factory=list)
    # By the static arguments' addresses: all storages and addresses of the latest call that had no graph.
    seen: dict[Hashable, list[tuple[weakref.ref[torch.UntypedStorage], int]]] = field(default_factory=dict)
    changing: set[int] = field(default_factory=set)  # arguments that have differed between such calls
    refused: set[tuple[bool, bool]] = field(default_factory=set)  # whether it lends, and whether it borrows
    # cuBLAS and cuDNN have handles and plans for each thread, which they cannot make during a capture.
    warm_threads: set[int] = field(default_factory=set)
    work: Work | None = None


class _Call(NamedTuple):
    arguments: list[Any]
    shape: _Shape
    addresses: Addresses
    overlaps: Overlaps


class _StepFailed(Exception):
    def __init__(self, step: Step) -> None:
        self.step = step


class Section:
    """A `Program`. It captures a call that is like an earlier one, which has warmed up the libraries."""

    def __init__(self, host: Host, run: partition.Run, shared: _Shared) -> None:
        assert run.device is not None
        self._host, self._device, self._shared = host, run.device, shared
        written, addressed = run.written, run.addressed
        self._written = frozenset(i for i, name in enumerate(host.inputs) if name in written)
        self._addressed = [i for i, name in enumerate(host.inputs) if name in addressed]
        self._lendable = frozenset(i for i, name in enumerate(host.outputs) if name in shared.saved)
        self._uncaptured: Program = Runner(host)
        self._is_split = False
        self._numbers: Callable[[Sequence[Any]], Hashable] | None = None
        self._shapes: dict[Hashable, list[_Shape]] = {}
        self._new_keys: dict[Hashable, bool] = {}
        self._captures = 0

    def __call__(self, arguments: list[Any]) -> Any:
        if self._device.type == "cuda" and torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self(arguments)
        stream = None if self._is_split else streams.current(self._device)
        if stream is None or (self._addressed and not self._has_whole_storages(arguments)):
            return self._uncaptured(arguments)
        with _lock:
            is_fleeting = self._is_fleeting(key := self._key(arguments, stream))
        if is_fleeting:
            return self._uncaptured(arguments)
        with _lock:
            if torch_private.runs_plainly():
                call = self._recognise(arguments, key, stream)
                # Under saved-tensor hooks the user sees what is saved, and wants its memory back.
                lends = bool(self._lendable) and not torch_private.has_saved_tensor_hooks()
                if recording := self._recording_for(call, lends):
                    self._shared.report.replays += 1
                    return recording.replay(arguments)
            else:  # It can only warm up. AOTAutograd makes each first call under a mode.
                with torch_private.without_modes():
                    self._choose_pinned(call := self._recognise(arguments, key, stream))
        if threading.get_ident() in call.shape.warm_threads:
            return self._uncaptured(arguments)
        results, call.shape.work = measured(self._uncaptured, self._host, arguments)
        call.shape.warm_threads.add(threading.get_ident())
        return results

    def _has_whole_storages(self, arguments: Sequence[Any]) -> bool:
        """Only then is a copy as good as the tensor itself."""
        tensors = [arguments[i] for i in self._addressed if is_plain_tensor(arguments[i])]
        if all(x.untyped_storage().nbytes() == nbytes(x) for x in tensors):
            return True
        _note(
            self._shared.report, self._host.steps, "it addresses the storage around an input that is a slice"
        )
        return False

    def _key(self, arguments: Sequence[Any], stream: Stream) -> Hashable:
        if self._numbers is None:
            self._numbers = picker([i for i, x in enumerate(arguments) if is_number(x) or x is None])
        return repr(self._numbers(arguments)), stream, default_backend(), has_peers()

    def _is_fleeting(self, key: Hashable) -> bool:
        """Once many keys have come and gone, as those of a step count do, a new one gets no attention."""
        if key in self._shapes or self._new_keys.pop(key, False) or len(self._shapes) < MOST_SHAPES:
            return False
        self._new_keys[key] = True
        if len(self._new_keys) > _MOST_WAITING:
            del self._new_keys[next(iter(self._new_keys))]
            _note(self._shared.report, self._host.steps, "its sizes or Python numbers keep changing")
        return True

    def _recognise(self, arguments: list[Any], key: Hashable, stream: Stream) -> _Call:
        for shape in self._shapes.get(key, ()):
            if (addresses := shape.layouts.match(arguments)) is not None:
                break
        else:
            self._forget_oldest_shape()
            plain = [x if is_plain_tensor(x) else None for x in arguments]
            shape = _Shape(stream, Layouts(arguments), overlap_finder(plain, self._device, self._written))
            self._shapes.setdefault(key, []).append(shape)
            addresses = tuple(arguments[position].data_ptr() for position in shape.layouts.in_memory)
        if shape.find_overlaps and addresses != shape.latest[0]:
            shape.latest = addresses, shape.find_overlaps(arguments)
        return _Call(arguments, shape, addresses, shape.latest[1])

    def _forget_oldest_shape(self) -> None:
        if sum(map(len, self._shapes.values())) >= MOST_SHAPES + _MOST_WAITING:
            key, shape = next((key, x) for key, xs in self._shapes.items() for x in xs if not x.recordings)
            self._shapes[key].remove(shape)
            if not self._shapes[key]:
                del self._shapes[key]

    def _recording_for(self, call: _Call, lends: bool) -> Recording | None:
        """At best, one that lends what it may, and copies nothing in that another has lent."""
        serving = [x for x in call.shape.recordings if x.serves(call.addresses, call.overlaps)]
        free = [x for x in serving if (lends or not x.lends) and x.pool.is_free()]
        if lends and not any(x.lends for x in free):
            lends = sum(x.lends for x in serving) < MOST_LOANS
        for recording in free:
            if recording.lends == lends and call.shape.stream.lent.isdisjoint(
                recording.copied(call.addresses)
            ):
                return recording
        return self._record(call, lends) or (free[0] if free else None)

    def _record(self, call: _Call, lends: bool) -> Recording | None:
        shape, stream = call.shape, call.shape.stream
        circumstances = lends, not stream.lent.isdisjoint(call.addresses)
        if circumstances in shape.refused:
            return None
        pinned = self._choose_pinned(call)
        if pinned is None or threading.get_ident() not in shape.warm_threads:
            return None
        roles = Roles(pinned, self._written, self._lendable if lends else (), call.overlaps)
        try:
            if reason := self._reason_not_to_capture(call, roles):
                raise Uncapturable(reason)
            self._captures += 1
            pool = stream.lending_pool() if lends else stream.scratch_pool()
            recording = Recording(stream, pool, self._run_for_capture, call.arguments, shape.layouts, roles)
        except _StepFailed as failure:
            self._split(failure.step, failure.__cause__)
        except (Uncapturable, RuntimeError) as error:
            shape.refused.add(circumstances)
            _note(self._shared.report, self._host.steps, _first_line(error))
        else:
            if lends and not recording.lends:  # All that it saves shares memory with a result or an input.
                self._lendable = frozenset()
            self._shared.report.captures += 1
            shape.recordings.append(recording)
            return recording
        return None

    def _choose_pinned(self, call: _Call) -> list[int] | None:
        """The arguments that a graph should use where they are. None if no earlier call was like this."""
        shape, positions = call.shape, call.shape.layouts.in_memory
        tensors = [call.arguments[position] for position in positions]
        storages = [x.untyped_storage() for x in tensors]
        # A backward gets aliases of some of them, which have no mark.
        _static_storages.update(
            storage for x, storage in zip(tensors, storages) if torch_private.is_static(x)
        )
        overlapping = {position for position, _, _ in call.overlaps}
        static = {
            position: address
            for position, address, storage in zip(positions, call.addresses, storages)
            if storage in _static_storages or address in shape.stream.lent or position in overlapping
        }
        key, now = tuple(static.items()), list(zip(map(weakref.ref, storages), call.addresses))
        earlier, shape.seen[key] = shape.seen.pop(key, None), now
        if len(shape.seen) > _MOST_WAITING:
            del shape.seen[next(iter(shape.seen))]
        if earlier is None:
            return None
        for position, (ref, address), (old_ref, old_address) in zip(positions, now, earlier):
            if ref() is not old_ref() or address != old_address:
                shape.changing.add(position)
        # A tensor that comes again, such as a cache of keys, is likely to keep coming.
        return [position for position in positions if position in static or position not in shape.changing]

    def _reason_not_to_capture(self, call: _Call, roles: Roles) -> str | None:
        for x in call.arguments:
            if not (x is None or is_number(x) or (is_plain_tensor(x) and x.device == self._device)):
                return "an input is not a number or a plain tensor on the GPU"
        shape, shapes = call.shape, [x for shapes in self._shapes.values() for x in shapes]
        for other in shapes:
            other.recordings = [x for x in other.recordings if not x.is_orphaned()]
        if not shape.recordings and sum(bool(x.recordings) for x in shapes) >= MOST_SHAPES:
            return f"{MOST_SHAPES} other shapes have been captured"
        if self._captures >= MOST_CAPTURES:
            return f"it has been captured {MOST_CAPTURES} times"
        assert shape.work is not None
        sizes = {position: nbytes(call.arguments[position]) for position in shape.layouts.in_memory}
        return why_no_gain(shape.work, sizes, roles, shape.stream.bandwidth) or shape.stream.obstacle(
            self._draws()
        )

    def _run_for_capture(self, arguments: list[Any]) -> list[Any]:
        host = self._host
        values = host.take(arguments)
        for number, step in enumerate(host.steps):
            try:
                host.run_step(number, values)
            except (IndexError, torch.OutOfMemoryError):  # Neither is this step's doing.
                raise
            except Exception as error:
                raise _StepFailed(step) from error
        return host.finish(len(host.steps), values)

    def _split(self, step: Step, error: BaseException | None) -> None:
        """From now on the step runs between two sections. If it is at fault anywhere, it raises there."""
        self._shared.failed[partition.identity(step)] = f"its capture failed: {_first_line(error)}"
        self._uncaptured, self._is_split = _sectioned(self._host, self._shared), True
        self._shapes.clear()

    def _draws(self) -> bool:
        fused = (step.target for step in self._host.steps if isinstance(step.target, Fused))
        return any(record.op in RANDOM for x in fused for record in x.definition.program.records)


def _note(report: CudaGraphReport, steps: Sequence[Step], reason: str) -> None:
    """Names the first and the last op. Of a lone definition it names any custom ops, the likely cause."""
    calls = [call for step in steps if step.devices or len(steps) == 1 for call in _calls_of(step)]
    custom = [call for call in calls if not call[0].startswith(("aten.", "prims."))]
    calls = custom if custom and len(steps) == 1 else calls or [("a definition", "")]
    report.note(" to ".join(dict.fromkeys([calls[0][0], calls[-1][0]])), reason, calls[0][1])


def _calls_of(step: Step) -> list[tuple[str, str]]:
    if isinstance(step.target, Fused):
        return [call for call in step.target.calls if "." in call[0]]
    return [(step.op, step.line)]


def _first_line(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0]
