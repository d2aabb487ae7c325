"""Keeps executables in the disk cache, so that a later process plans nothing."""

import contextlib
import dataclasses
import io
import pickle
from typing import Any

from fusionfe.executor.codegen import Launch
from fusionfe.executor.executable import Executable
from fusionfe.executor.kernels import can_run
from fusionfe.executor.pipeline import compile_program
from fusionfe.executor.runtime import disk_cache
from fusionfe.executor.runtime.interface import Kernel, LoadedKernel, Runtime
from fusionfe.executor.runtime.stats import counts
from fusionfe.executor.signature import Signature
from fusionfe.executor.winners import tuning_of
from fusionfe.ir.dag import Interned
from fusionfe.ir.graph import Call, CallerMemory
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import Size, Sym
from fusionfe.options import CompilerOptions
from fusionfe.records.calls import library_function
from fusionfe.records.program import Program, Record, refs_in

Compiled = tuple[Executable, dict[Launch, LoadedKernel]]


def _keys(program: Program, signature: Signature, options: CompilerOptions) -> tuple[object, ...]:
    """One without the values of scalar inputs and one with them, as only planning shows whether they matter.

    They have the present sizes even where those are symbols. Sizes guide the choice of schedules, so results
    would otherwise depend, in their last bits, on which process came first.
    """
    version = None if options.verify or options.force else disk_cache.code_version()
    key = version and disk_cache.digest((version, program, options, signature.tensors_key()))
    return ((key,), (key, signature.numbers_key())) if key else ()


def is_stored(program: Program, signature: Signature, options: CompilerOptions) -> bool:
    return any(map(disk_cache.load, _keys(program, signature, options)))


def load_or_compile(
    program: Program, signature: Signature, runtime: Runtime, options: CompilerOptions
) -> Compiled:
    """As `compile_program`, but a loaded launch has no kernel IR and no geometries."""
    if not (keys := _keys(program, signature, options)):
        return compile_program(program, signature, runtime, options)
    general, specific = keys
    for entry in filter(None, map(disk_cache.load, keys)):
        if loaded := _load(entry, program, signature, runtime):
            counts.executable_cache_hits += 1
            return loaded
    executable, kernels = compile_program(program, signature, runtime, options)
    if any(tuning and tuning.failure for tuning in map(tuning_of, kernels)):
        return executable, kernels
    with contextlib.suppress(Exception):  # What cannot be stored is planned again next time.
        file = io.BytesIO()
        _Pickler(file, program).dump((executable, signature.seen, signature.numbers))
        disk_cache.store(specific if signature.numbers else general, file.getvalue())
    return executable, kernels


def _load(entry: bytes, program: Program, signature: Signature, runtime: Runtime) -> Compiled | None:
    executable, seen, numbers = _Unpickler(entry, program).load()
    launches = executable.launches
    kernels = dict(zip(launches, runtime.load([launch.kernel for launch in launches])))
    if not all(map(can_run, kernels, kernels.values())):  # Another compiler may take more registers.
        return None
    signature.seen, signature.numbers = seen, numbers
    return executable, kernels


class _LoadedLaunch(Launch):
    def __init__(self, kernel: Kernel, operands: tuple[Any, ...], blocks: Size) -> None:
        vars(self).update(kernel=kernel, operands=operands, geometries=(), _blocks=blocks)

    def __repr__(self) -> str:
        return f"Launch({self.kernel.name})"

    @property
    def blocks(self) -> Size:
        return vars(self)["_blocks"]


class _Pickler(pickle.Pickler):
    """Leaves out the program, the core graph and the kernel IR, all of which an executable reaches."""

    def __init__(self, file: io.BytesIO, program: Program) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._positions = {id(record): position for position, record in enumerate(program.records)}

    def reducer_override(self, value: Any) -> Any:
        match value:
            case Launch():
                return _LoadedLaunch, (value.kernel, value.operands, value.blocks)
            case Call(record=Record()):
                return _call, (
                    _Position(self._positions[id(value.record)]),
                    value.name,
                    value.arguments,
                    value.results,
                )
            case CallerMemory():
                return _reduced(value, CallerMemory)
            case Buffer():
                return _reduced(value, Buffer)
            case Sym():  # Its hash differs between processes.
                return Sym, (value.terms, value.value, value.guards)
        return _reduced(value, type(value)) if isinstance(type(value), Interned) else NotImplemented

    def persistent_id(self, value: Any) -> int | None:
        return int(value) if type(value) is _Position else None


class _Position(int):
    """Of a record. It is loaded as the program and that record."""


def _call(origin: tuple[Program, Record], name: str, arguments: Any, results: Any) -> Call:
    program, record = origin
    function = library_function(program, record, list(dict.fromkeys(refs_in(record.args))))
    return Call(name, function, arguments, results, record)


def _reduced(value: Any, kind: Any) -> tuple[Any, ...]:
    return kind, tuple(getattr(value, field.name) for field in dataclasses.fields(kind) if field.init)


class _Unpickler(pickle.Unpickler):
    def __init__(self, entry: bytes, program: Program) -> None:
        super().__init__(io.BytesIO(entry))
        self._program = program

    def persistent_load(self, position: int) -> tuple[Program, Record]:
        return self._program, self._program.records[position]
