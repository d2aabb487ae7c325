"""The third generation, `nvfuser_direct`: its definition, its caches and its module-level forms."""

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Self

from fusionfe.compat.definition import Definition
from fusionfe.compat.fusion import Fusion, FusionExecutorCache
from fusionfe.compat.modules import INTROSPECTION, MULTI_GPU, SCHEDULING, new_module, refusal
from fusionfe.compat.printing import DirectPrinter
from fusionfe.records.handles import Scalar, Tensor
from fusionfe.records.inputs import flatten_inputs
from fusionfe.records.printing import format_program
from fusionfe.records.program import Program
from fusionfe.reference import validation


class TensorView(Tensor):
    __slots__ = ()


for _feature, _names in {
    SCHEDULING: """axis cache_after cache_before inner_split merge outer_split reorder rfactor
        set_allocation_domain set_memory_type split swizzle""",
    INTROSPECTION: "definition domain get_logical_domain get_loop_domain get_root_domain has_root uses",
    MULTI_GPU: "set_device_mesh",
}.items():
    for _name in _names.split():
        setattr(TensorView, _name, refusal(f"TensorView.{_name}", _feature))


class _Open(threading.local):
    """The definitions that are being recorded on this thread, the innermost last."""

    def __init__(self) -> None:
        self.definitions: list[FusionDefinition] = []


_open = _Open()


class FusionDefinition(Definition):
    _module = "nvfuser_direct"
    _handles = (Scalar, TensorView)

    def __enter__(self) -> Self:
        _open.definitions.append(self)
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        _open.definitions.remove(self)
        super().__exit__(*exception)
        self.ops = open_ops  # In nvFuser any `fd.ops` serves the definition that is open.

    def validate_definition(self) -> tuple[bool, str | None]:
        """Whether there is something to execute, and if not, why."""
        try:
            self._check_defined()
            FusionExecutorCache(self.fusion)
        except NotImplementedError as error:
            return False, str(error)
        return True, None

    def __repr__(self) -> str:
        return translate_fusion(self.fusion)


class FusionGuard:
    """For as long as it lives, the module-level forms record into `fusion`."""

    def __init__(self, fusion: Fusion) -> None:
        definition = FusionDefinition()
        fusion.recorder.handles = definition._handles
        definition._start(fusion.recorder)
        _open.definitions.append(definition)
        weakref.finalize(self, _open.definitions.remove, definition)


def _innermost() -> FusionDefinition:
    if not _open.definitions:
        raise RuntimeError("no definition is open: call this inside `with FusionDefinition() as fd:`")
    return _open.definitions[-1]


def _op_of_open_definition(name: str) -> Callable[..., Any]:
    if name.startswith("_") or not hasattr(FusionDefinition._operators, name):
        raise AttributeError(f"there is no op {name!r}")
    return lambda *args, **kwargs: getattr(_innermost().ops, name)(*args, **kwargs)


open_ops: Any = new_module("nvfuser_direct.ops", __getattr__=_op_of_open_definition)


def define_tensor(*args: Any, **kwargs: Any) -> Tensor:
    return _innermost().define_tensor(*args, **kwargs)


def define_scalar(*args: Any, **kwargs: Any) -> Scalar:
    return _innermost().define_scalar(*args, **kwargs)


def translate_fusion(fusion: Fusion) -> str:
    program = fusion.program
    return format_program(program, printer=DirectPrinter(program))


def get_val_tolerances(fusion: Fusion, args: Iterable[Any]) -> list[tuple[float, float]]:
    return validation.tolerances(fusion.program, flatten_inputs(args))


def validate_with_auto_inferred_outputs(
    fusion: Fusion, fusion_outputs: Iterable[Any], args: Iterable[Any]
) -> None:
    program, inputs = fusion.program, flatten_inputs(args)
    references = validation.evaluate_apart(program, inputs, None)
    validation.check_outputs(program, inputs, list(fusion_outputs), references)


class LRUCache:
    """Gives equal fusions one `fec`. They would share their kernels without it."""

    def __init__(self, max_fusions: int) -> None:
        if max_fusions < 1:
            raise RuntimeError(f"max_fusions must be at least 1, got {max_fusions}")
        self._max_fusions = max_fusions
        self._entries: OrderedDict[Program, tuple[FusionExecutorCache, int]] = OrderedDict()
        self._lookups = self._hits = 0
        self._lock = threading.Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        program = fusion.program
        with self._lock:
            is_known = program in self._entries
            fec, hits = self._entries.pop(program) if is_known else (FusionExecutorCache(fusion), -1)
            self._entries[program] = fec, hits + 1
            if len(self._entries) > self._max_fusions:
                self._entries.popitem(last=False)
            self._lookups += 1
            self._hits += is_known
        return fec

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        """In nvFuser's format, for those who parse it."""
        lines = [f"Max Fusions Allowed: {self._max_fusions}"]
        if not self._entries:
            return f"{lines[0]}\nThe fusion cache is empty.\n"
        lines += [
            f"Total Fusions in Cache: {len(self._entries)}",
            f"Total Unique Fusions Compiled: {self._lookups - self._hits}",
            "Cache Hits by LRU ordering:",
            *(f"\t{i} -> {hits} hits" for i, (_, hits) in enumerate(reversed(self._entries.values()))),
            f"Cache Lookups: {self._lookups}",
            f"Cache Hits: {self._hits}",
            f"Hit Rate: {100 * self._hits / self._lookups:g}%",
        ]
        return "\n".join(lines) + "\n"


class LruFusionCache:
    """Decorates a function that returns a definition, which then gets its `fec` from an `LRUCache`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, record: Callable[..., Any]) -> Any:
        @functools.wraps(record)
        def cached(*args: Any, **kwargs: Any) -> Any:
            fd = record(*args, **kwargs)
            if not hasattr(fd, "fec"):
                fd.fec = self.cache.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return cached
