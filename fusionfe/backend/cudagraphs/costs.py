"""Estimates whether a replay, with its copies, is quicker than launching step by step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusionfe.backend.cudagraphs.copying import nbytes
from fusionfe.backend.cudagraphs.recording import Roles
from fusionfe.executor.runtime.stats import counts
from fusionfe.fx.host import Host, Kind
from fusionfe.fx.layouts import is_plain_tensor
from fusionfe.fx.runner import Program

# Microseconds of the host's time, beside an H100.
_LAUNCH, _LIBRARY_CALL, _REPLAY, _COPY, _COPIED_TENSOR = 5, 12, 15, 8, 1.5
_GAP = 1  # what a graph saves on the GPU between two kernels


class Work(NamedTuple):
    launches: int
    library_calls: int
    result_bytes: Sequence[int]


def measured(run: Program, host: Host, arguments: list[Any]) -> tuple[Any, Work]:
    """The results of one run, and what it did."""
    launches, calls = counts.launches, counts.library_calls
    results = run(arguments)
    eager = sum(step.kind is Kind.CALL and bool(step.devices) for step in host.steps)
    sizes = [nbytes(x) if is_plain_tensor(x) else 0 for x in results]
    return results, Work(counts.launches - launches, counts.library_calls - calls + eager, sizes)


def why_no_gain(work: Work, argument_bytes: Mapping[int, int], roles: Roles, bandwidth: float) -> str | None:
    copied_in = {i: size for i, size in argument_bytes.items() if i not in roles.pinned}
    copied_back = [size for i, size in copied_in.items() if i in roles.written]
    copied_out = [size for i, size in enumerate(work.result_bytes) if size and i not in roles.lendable]
    copies = [sizes for sizes in (list(copied_in.values()), copied_back, copied_out) if sizes]
    host_us = _LAUNCH * work.launches + _LIBRARY_CALL * work.library_calls
    if host_us <= _REPLAY + sum(_COPY + _COPIED_TENSOR * len(sizes) for sizes in copies):
        return "it launches so little that a replay would gain nothing"
    # The GPU is busy for at least this long, so it waits for the host for the rest at most.
    busy_us = (sum(argument_bytes.values()) + sum(work.result_bytes)) / bandwidth * 1e6
    copy_us = 2 * sum(map(sum, copies)) / bandwidth * 1e6
    if copy_us > max(host_us - busy_us, _GAP * (work.launches + work.library_calls)):
        return "copies of its inputs and results would cost more than its launches"
    return None
