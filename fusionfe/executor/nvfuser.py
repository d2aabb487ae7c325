"""`backend="nvfuser"`: makes a program's calls again in the real nvFuser, to check or time against it."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fusionfe.executor.launcher import Run
from fusionfe.records.dtypes import TORCH_DTYPES, DataType, convert_number
from fusionfe.records.program import Const, Program, Record, Ref
from fusionfe.records.replay import call_again
from fusionfe.records.table import VIEWS

_NAME = "nvfuser_direct"
_PACKAGE = Path(__file__).resolve().parents[1]


def _is_ours(path: str) -> bool:
    return Path(path).resolve().is_relative_to(_PACKAGE)


def real_nvfuser() -> ModuleType:
    """`nvfuser_direct`, also while fusionfe.compat answers to that name."""
    imported = sys.modules.get(_NAME)
    if imported and not _is_ours(getattr(imported, "__file__", None) or "/"):
        return imported
    if alias := sys.modules.get(f"_real_{_NAME}"):
        return alias
    spec = importlib.machinery.PathFinder.find_spec(_NAME, [path for path in sys.path if not _is_ours(path)])
    if spec is None or spec.origin is None:
        raise ImportError(
            'backend="nvfuser" needs the real nvFuser. Install the `nvfuser` extra, which needs torch 2.10',
            name=_NAME,
        )
    if not any(map(_is_ours, sys.path)):
        return importlib.import_module(_NAME)
    spec = importlib.util.spec_from_file_location(f"_real_{_NAME}", spec.origin)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def nvfuser_launcher(program: Program, device: torch.device) -> Run:
    if device.type != "cuda":
        real_nvfuser()  # If it is missing, that is the first thing to say.
        raise RuntimeError(f"the nvfuser backend cannot run tensors on {device}")
    execute = translate(program).execute
    return lambda inputs, consume: execute(inputs, device=device.index)


@functools.lru_cache(maxsize=256)
def translate(program: Program) -> Any:
    """nvFuser's `FusionDefinition` of the program. What nvFuser refuses raises its own error."""
    module = real_nvfuser()
    fd = module.FusionDefinition().__enter__()
    try:
        _Translation(program, module, fd).run()
    finally:
        fd.__exit__(None, None, None)  # Given the exception, it would print it.
    return fd


class _Translation:
    """An op for which nvFuser has another spelling, or none, has a method here."""

    def __init__(self, program: Program, module: ModuleType, fd: Any) -> None:
        self.program, self.fd, self.ops, self.data_types = program, fd, fd.ops, module.DataType
        self.declared: dict[Ref, Any] = {}
        self.written: dict[Ref, Any] = {}  # nvFuser's graph is functional, so later reads take these.

    def run(self) -> None:
        effects = [record for record in self.program.records if not record.results]
        for record in self.program.needed_by([*self.program.inputs, *effects]):
            args = self.argument(record.args)
            if method := getattr(self, f"_{record.op}", None):
                results = method(record, *args)
                results = results if isinstance(results, tuple) else [results]
            elif hasattr(self.ops, record.op) or hasattr(self.fd, record.op):
                results = call_again(self.fd, record.op, args)
            else:
                raise self.lacking(record, record.op)
            self.declared.update(zip(record.results, results))
        for dest, value in self.written.items():
            self.fd.add_output(value, self.declared[dest])

    def argument(self, arg: Any) -> Any:
        if isinstance(arg, Ref):
            return self.written[arg] if arg in self.written else self.declared[arg]
        if isinstance(arg, Const):
            return self.fd.define_scalar(arg.value, self.argument(arg.type.data_type))
        if isinstance(arg, DataType):
            if not hasattr(self.data_types, arg.name):
                raise NotImplementedError(f"nvFuser has no {arg}")
            return getattr(self.data_types, arg.name)
        return [self.argument(item) for item in arg] if isinstance(arg, tuple) else arg

    def lacking(self, record: Record, what: str) -> NotImplementedError:
        return NotImplementedError(f"nvFuser has no {what}\n  in {record.op}() at {record.line}")

    def scalar(self, entry: Any) -> Any:
        return self.fd.define_scalar(entry) if isinstance(entry, int) else entry

    def as_recorded(self, record: Record, value: Any) -> Any:
        return self.ops.cast(value, self.argument(record.types[0].data_type))

    def _add_output(self, record: Record, value: Any, dest: Any) -> None:
        if dest is None:
            self.fd.add_output(self.declared[record.args[0]])
        else:
            self.fd.add_output(value, self.declared[record.args[1]])

    def _copy_to(self, record: Record, old: Any, source: Any) -> None:
        dest = record.args[0]
        is_viewed = any(other.op in VIEWS and other.args[0] is dest for other in self.program.records)
        if is_viewed or dest not in self.program.input_positions:
            raise self.lacking(record, "writes to a view, to a viewed input or to a computed tensor")
        dest_type, source_type = map(self.program.type_of, record.args)
        if source_type.sizes != dest_type.sizes:
            source = self.ops.expand(source, old.shape())
        self.written[dest] = self.ops.cast(self.ops.set(source), self.argument(dest_type.data_type))

    def _clone(self, record: Record, x: Any) -> Any:
        return self.ops.where(self.fd.define_scalar(True, self.data_types.Bool), x, x)  # `set` is a view.

    def _add_alpha(self, record: Record, a: Any, b: Any, alpha: Any) -> Any:
        return self.as_recorded(record, self.ops.add(a, self.ops.mul(b, alpha)))

    def _sub_alpha(self, record: Record, a: Any, b: Any, alpha: Any) -> Any:
        return self.as_recorded(record, self.ops.sub(a, self.ops.mul(b, alpha)))

    def _floordiv(self, record: Record, a: Any, b: Any) -> Any:
        whole = self.ops.div(self.ops.sub(a, self.ops.remainder(a, b)), b)
        return self.ops.round(whole) if record.types[0].dtype.is_floating_point else whole

    def _select(self, record: Record, x: Any, index: Any, dim: int) -> Any:
        return self.ops.select(x, self.scalar(index), dim)

    def _topk(self, record: Record, x: Any, k: Any, *options: Any) -> Any:
        k = self.scalar(k) if isinstance(k, int) else self.ops.cast(k, self.data_types.Int)
        return self.ops.topk(x, k, *options)

    def _strided_slice(self, record: Record, x: Any, starts: Any, ends: Any, steps: Sequence[Any]) -> Any:
        if any(step != 1 for step in record.args[3]):
            raise self.lacking(record, "slices with steps")

        def bound(dim: int, entry: Any) -> Any:
            """nvFuser counts only run-time bounds from the end."""
            is_negative = isinstance(entry, int) and entry < 0
            return self.ops.maximum(self.ops.add(x.size(dim), entry), 0) if is_negative else entry

        return self.ops.slice(x, *([bound(*pair) for pair in enumerate(side)] for side in (starts, ends)))

    def _iota(self, record: Record, length: Any, start: Any, step: Any, dtype: Any) -> Any:
        """nvFuser wants the start and the step in the category of the dtype."""
        wide = torch.float64 if TORCH_DTYPES[record.args[3]].is_floating_point else torch.int64
        start, step = (
            convert_number(arg.value, wide) if isinstance(arg, Const) else self.ops.cast(handle, dtype)
            for arg, handle in zip(record.args[1:3], (start, step))
        )
        return self.ops.iota(length, start, step, dtype)
