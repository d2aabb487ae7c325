"""Compiled code on disk, shared by all of a user's processes without locks.

An entry is a checksum and a payload, renamed into place when whole. Entries are spread over sixteen folders,
each with its share of the size limit, so that a write has only one of them to look through.
"""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from fusionfe.executor.runtime.stats import counts

MAX_BYTES = 512 << 20
_CHECKSUM_BYTES = 32

_warned: set[str] = set()


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, now or in an earlier process. The repr of `key` holds all that it depends on."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    root = cache_root()
    try:
        path = _private_folder(root) / name[0] / name
    except OSError as error:
        _warn(root, error)
        return build()

    payload = _read(path)
    if payload is not None:
        counts.disk_cache_hits += 1
        return payload
    payload = build()
    try:
        _write(path, payload)
        _trim(path.parent)
    except OSError as error:
        _warn(root, error)
    return payload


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
    status = folder.lstat()
    if user is not None and (status.st_uid != user or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    payload = entry[_CHECKSUM_BYTES:]
    if entry[:_CHECKSUM_BYTES] != _checksum(path, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # `_trim` goes by this time.
    return payload


def _write(path: Path, payload: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    # If this process is killed, its temporary file ages out as any unused entry does.
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(path, payload) + payload)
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
