"""The process-wide numbering of definitions in the first two generations, and its file."""

import atexit
import os
import tempfile
import threading
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

from fusionfe.compat.fusion import Fusion
from fusionfe.definition import FusionDefinition
from fusionfe.executor.runtime.disk_cache import cache_root
from fusionfe.records import stored
from fusionfe.records.program import Program

_lock = threading.RLock()


class FusionCache:
    """Equal definitions get one id. When it is full, the oldest is forgotten."""

    _instance: ClassVar["FusionCache | None"] = None

    def __init__(self) -> None:
        self._max_fusions = 16384
        self._clear()

    def _clear(self) -> None:
        self._ids: dict[Program, int] = {}
        self._fusions: dict[int, Fusion] = {}
        self._hits: Counter[int] = Counter()
        self._next_id = self._lookups = 0

    @classmethod
    def get(
        cls,
        max_fusions: int | None = None,
        selected_device: int | None = None,
        load_from_default_workspace: bool = True,
    ) -> "FusionCache":
        with _lock:
            if cls._instance is None:
                cls._instance = cls()
                if load_from_default_workspace and _default_file().is_file():
                    try:
                        cls._instance.deserialize(_default_file())
                    except (OSError, RuntimeError) as error:
                        warnings.warn(f"ignoring the saved definitions: {error}", stacklevel=2)
            if max_fusions is not None:
                cls._instance._max_fusions = max(max_fusions, 1)
            return cls._instance

    @classmethod
    def reset(cls) -> None:
        with _lock:
            cls.get(load_from_default_workspace=False)._clear()

    def enter(self, fusion: Fusion) -> int:
        program = fusion.program
        with _lock:
            self._lookups += 1
            if (known := self._ids.get(program)) is not None:
                self._hits[known] += 1
                return known
            return self._add(self._next_id, fusion)

    def _add(self, number: int, fusion: Fusion) -> int:
        while len(self._ids) >= self._max_fusions:
            oldest = self._ids.pop(next(iter(self._ids)))
            del self._fusions[oldest], self._hits[oldest]
        self._ids[fusion.program], self._fusions[number], self._next_id = number, fusion, number + 1
        return number

    def fusion(self, number: int) -> Fusion:
        if number not in self._fusions:
            raise RuntimeError(f"the cache has no fusion with the id {number}")
        return self._fusions[number]

    def num_fusions(self) -> int:
        return len(self._ids)

    def stats(self) -> str:
        hits = self._hits.total()
        lines = [f"Total Fusions: {len(self._ids)}", "Cache Hits by Fusion Id:"]
        lines += [f"\t{number} -> {self._hits[number]} hits" for number in self._fusions]
        rate = 100 * hits / max(self._lookups, 1)
        return "\n".join([*lines, f"Cache Lookups: {self._lookups} Cache Hits: {hits} Hit Rate: {rate:g}%\n"])

    def print_stats(self) -> None:
        print(self.stats(), end="")

    def serialize(self, filename: str | os.PathLike[str]) -> None:
        """Saves the definitions and their ids. Kernels are in fusionfe's disk cache already."""
        with _lock:
            text = stored.dumps({number: fusion.program for number, fusion in self._fusions.items()})
        with tempfile.NamedTemporaryFile("w", dir=Path(filename).parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, filename)

    def deserialize(self, filename: str | os.PathLike[str]) -> None:
        """Replaces the contents. The file is data: nothing in it is run as Python."""
        data = Path(filename).read_bytes()
        try:
            fusions = [(number, _record_again(calls)) for number, calls in stored.loads(data).items()]
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RuntimeError(f"{filename} is not a file that fusionfe's serialize() wrote") from error
        with _lock:
            self._clear()
            for number, fusion in fusions:
                self._add(number, fusion)


def _record_again(calls: list[Any]) -> Fusion:
    with FusionDefinition() as fd:
        stored.record_calls(fd, calls)
    return fd.fusion


def _default_file() -> Path:
    return Path(cache_root(), "definitions.json")


def serialize() -> None:
    """Saves the cache where the next process's first `FusionCache.get()` finds it."""
    _default_file().parent.mkdir(parents=True, exist_ok=True)
    FusionCache.get().serialize(_default_file())


def enable_automatic_serialization() -> None:
    atexit.unregister(serialize)
    atexit.register(serialize)


def disable_automatic_serialization() -> None:
    atexit.unregister(serialize)
