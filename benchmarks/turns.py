"""Runs jobs in processes side by side, and pauses all the others while one of them takes a timing."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

Alone = Callable[[], contextlib.AbstractContextManager[None]]


def side_by_side(work: Callable[..., Any], jobs: Iterable[Any], most: int) -> Iterator[tuple[Any, Any]]:
    """Each job with the result of `work(*job, alone)`, or None if it died. `with alone():` takes a turn."""
    context, waiting = multiprocessing.get_context("spawn"), list(jobs)
    running: dict[Any, tuple[Any, Any]] = {}  # by connection
    try:
        while waiting or running:
            while waiting and len(running) < most:
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(work, job := waiting.pop(0), theirs))
                process.start()
                theirs.close()
                running[ours] = job, process
            connection: Any = wait(list(running))[0]
            kind, result = _receive(connection)
            if kind == "turn":
                others = [process for key, (_, process) in running.items() if key is not connection]
                _signal(others, signal.SIGSTOP)
                with contextlib.suppress(OSError):
                    connection.send(None)
                _receive(connection)
                _signal(others, signal.SIGCONT)
            else:
                job, process = running.pop(connection)
                _signal([process], signal.SIGKILL)  # Tearing torch down takes seconds.
                process.join()
                yield job, result
    finally:
        _signal([process for _, process in running.values()], signal.SIGKILL)


def _receive(connection: Connection) -> tuple[str, Any]:
    try:
        return connection.recv()
    except (EOFError, OSError):
        return "result", None


def _signal(processes: Iterable[Any], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)
            os.killpg(process.pid, number)


def _serve(work: Callable[..., Any], job: Any, connection: Connection) -> None:
    os.setpgid(0, 0)  # so that its compilers' processes pause with it

    @contextlib.contextmanager
    def alone() -> Iterator[None]:
        connection.send(("turn", None))
        connection.recv()
        try:
            yield
        finally:
            connection.send(("done", None))

    connection.send(("result", work(*job, alone)))
