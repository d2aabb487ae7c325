"""Keeps traced graphs in the disk cache, and lets `torch.compiler.save_cache_artifacts` carry that cache."""

import contextlib
import logging
import pickle
import stat
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from fusionfe.backend.keys import Uncacheable, graph_key, sizes_among, source_files
from fusionfe.executor.runtime import disk_cache
from fusionfe.executor.runtime.stats import counts
from fusionfe.fx import pickling
from fusionfe.torch_private import compiling

_log = logging.getLogger("fusionfe.cache")
_MOST_VARIANTS = 8  # of one graph with symbolic sizes, which differ in their guards


class Slot:
    """Where the trace of one graph is kept. Make it before tracing, which adds guards."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], settings: object) -> None:
        self._sizes = sizes_among(inputs)
        self._other_guards = compiling.guards_beyond(self._sizes)
        self._key = None
        try:
            if version := disk_cache.code_version():
                self._key = disk_cache.digest(
                    (version, graph_key(module, inputs), settings, self._other_guards)
                )
        except Uncacheable as reason:
            _log.info("this graph is not cached: %s", reason)
        self._files = source_files(module)
        self._variant = 0

    @property
    def is_usable(self) -> bool:
        return self._key is not None

    def load(self) -> Any:
        """What was stored for sizes like these, or None. Dynamo takes over the guards that come with it."""
        for self._variant in range(_MOST_VARIANTS if self.is_usable else 0):  # noqa: B020
            entry = disk_cache.load((self._key, self._variant))
            if entry is None:
                return None
            guards, files, pickled = pickle.loads(entry)
            try:
                if compiling.adopt_guards(guards, self._sizes):
                    stored = pickling.loads(pickled, dict(zip(files, self._files)))
                    counts.graph_cache_hits += 1
                    return stored
            except Exception as error:  # It is traced again.
                _log.info("this graph's entry cannot be loaded: %r", error)
                return None
        return None

    def store(self, traced: object) -> None:
        """In place of the last entry that `load` looked for."""
        if not self.is_usable:
            return
        try:
            if compiling.guards_beyond(self._sizes) != self._other_guards:
                raise Uncacheable("tracing has assumed something of a float")
            entry = compiling.guards_on(self._sizes), self._files, pickling.dumps(traced)
        except Exception as error:  # Whatever cannot be pickled has its own way to say so.
            _log.info("this graph is not cached: %s", error)
        else:
            disk_cache.store((self._key, self._variant), pickle.dumps(entry))


class _Artifacts:
    """torch's archive of cache entries. It drops all if one is of a kind that it does not know, as ours
    would be before `import fusionfe`. So ours travel as AOTAutograd's, under names of their own."""

    def add(self, name: str, entry: bytes) -> None:
        compiling.record_artifact(f"fusionfe-{name}", entry)

    def find(self, name: str) -> list[bytes]:
        entries = []
        with contextlib.suppress(OSError):
            for path in compiling.loaded_artifacts(f"fusionfe-{name}").iterdir():
                # That folder may be in /tmp. Many users' umask lets their own group write.
                if disk_cache.is_private(path, others_write=stat.S_IWOTH):
                    entries.append(path.read_bytes())
        return entries


disk_cache.archives.append(_Artifacts())
