"""Compiled code on disk, shared by all of a user's processes without locks.

An entry is a checksum and a payload, renamed into place when whole. Entries are spread over sixteen folders,
each with its share of the size limit, so that a write has only one of them to look through.
"""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import torch

from fusionfe.executor.runtime.stats import counts

MAX_BYTES = 512 << 20
_CHECKSUM_BYTES = 32
_PACKAGE = Path(__file__).parents[2]
_IMPORTED_AT = time.time()

_warned: set[str] = set()


class Archive(Protocol):
    """Takes entries to another machine."""

    def add(self, name: str, entry: bytes) -> None:
        """Gets each entry that is read or written."""

    def find(self, name: str) -> list[bytes]:
        """Is asked for those that the folder lacks."""


archives: list[Archive] = []


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, now or in an earlier process. The repr of `key` holds all that it depends on."""
    payload = load(key)
    if payload is None:
        store(key, payload := build())
    else:
        counts.disk_cache_hits += 1
    return payload


def load(key: object) -> bytes | None:
    name, entry = _name(key), None
    with contextlib.suppress(OSError):  # `put` will warn.
        entry = _read(_path(name))
    if entry is None:
        entry = next((x for archive in archives for x in archive.find(name) if _is_whole(name, x)), None)
        if entry is None:
            return None
        put(name, entry)
    for archive in archives:
        archive.add(name, entry)
    return entry[_CHECKSUM_BYTES:]


def store(key: object, payload: bytes) -> None:
    name = _name(key)
    entry = _checksum(name, payload) + payload
    put(name, entry)
    for archive in archives:
        archive.add(name, entry)


def put(name: str, entry: bytes) -> None:
    """Writes an entry as an archive has got it."""
    try:
        path = _path(name)
        _write(path, entry)
        _trim(path.parent)
    except OSError as error:
        _warn(cache_root(), error)


class _Recording(dict[str, bytes]):
    def add(self, name: str, entry: bytes) -> None:
        self[name] = entry

    def find(self, name: str) -> list[bytes]:
        return []


@contextlib.contextmanager
def recording() -> Iterator[dict[str, bytes]]:
    """After the `with` block, the dict has each entry that any thread has used in it."""
    found: dict[str, bytes] = {}
    archives.append(archive := _Recording())
    try:
        yield found
    finally:
        archives[:] = [x for x in archives if x is not archive]
        found.update(archive)


def is_recording() -> bool:
    return any(isinstance(archive, _Recording) for archive in archives)


def digest(key: object) -> str | None:
    """A short stand-in for a large key. None if it names an object by its address, which says nothing."""
    text = repr(key)
    return None if " at 0x" in text else hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


@functools.cache
def code_version() -> str | None:
    """Of fusionfe's source, torch and Python. None if the source is no longer what this process imported."""
    found = hashlib.sha256(
        repr((torch.__version__, torch.version.git_version, sys.version_info[:2])).encode()
    )
    files = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".cuh", ".h", ".cpp"))
    try:
        for path in files:
            found.update(path.relative_to(_PACKAGE).as_posix().encode() + path.read_bytes())
            if _IMPORTED_AT < path.stat().st_mtime <= time.time():
                return None
    except OSError:
        return None
    return found.hexdigest() if _PACKAGE / "__init__.py" in files else None


def checked_folder() -> Path:
    """Where the entries are. Raises `OSError` if none can be written there."""
    folder = _private_folder(cache_root())
    tempfile.TemporaryFile(dir=folder).close()
    return folder


def cache_root() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(os.environ.get("FUSIONFE_CACHE_DIR") or os.path.join(caches, "fusionfe"))


def _private_folder(root: str) -> Path:
    """Entries are code that will be run, so nobody else may be able to put one there."""
    user = os.getuid() if os.name == "posix" else None
    folder = Path(root, "kernels" if user is None else f"kernels-{user}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(folder):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def is_private(path: Path, others_write: int = 0o022) -> bool:
    status = path.lstat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & others_write)


def _name(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()


def _path(name: str) -> Path:
    return _private_folder(cache_root()) / name[0] / name


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _is_whole(name: str, entry: bytes) -> bool:
    return entry[:_CHECKSUM_BYTES] == _checksum(name, entry[_CHECKSUM_BYTES:])


def _read(path: Path) -> bytes | None:
    entry = path.read_bytes()
    if not _is_whole(path.name, entry):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # `_trim` goes by this time.
    return entry


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    # If this process is killed, its temporary file ages out as any unused entry does.
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(temporary, path)
    except OSError:
        Path(temporary).unlink(missing_ok=True)
        raise


def _trim(folder: Path) -> None:
    """Removes the least recently used entries. Other processes may be doing the same."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            status = entry.stat()
            entries.append((status.st_mtime_ns, status.st_size, entry.path))
    room = MAX_BYTES // 16
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            Path(path).unlink(missing_ok=True)


def _warn(root: str, error: OSError) -> None:
    if root not in _warned:
        _warned.add(root)
        warnings.warn(
            f"fusionfe cannot keep compiled kernels in {root} ({error}), so each process will compile them "
            "again. Set FUSIONFE_CACHE_DIR to a folder of your own.",
            RuntimeWarning,
            stacklevel=1,
        )
