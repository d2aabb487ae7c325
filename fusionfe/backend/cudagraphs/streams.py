"""torch's capture and memory pools. Nothing else in this package needs a GPU."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from fusionfe import torch_private
from fusionfe.executor.pipeline import without_collector
from fusionfe.executor.runtime import cuda_runtime, driver
from fusionfe.reference import philox


class Graph(Protocol):
    def replay(self) -> None: ...


class Loan:
    """Results that stay in a pool's memory. It tells whether anything else still refers to them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors
        self._users = torch_private.counter_of_users(self.tensors)
        self._own = 0

    def settle(self) -> None:
        """To be called when nothing else does."""
        self._own = self._users()

    def is_returned(self) -> bool:
        return self._users() == self._own


class Pool:
    """Memory that graphs share. A replay may overwrite all of it, so it must wait until nothing is lent."""

    def __init__(self) -> None:
        self.owner: Any = None  # the first graph; torch frees the memory with the last
        self.loan: Loan | None = None

    def is_free(self) -> bool:
        return self.loan is None or self.loan.is_returned()


class Stream:
    """The pools of graphs that are replayed on one stream, and so one after the other."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lent: set[int] = set()  # addresses at which graphs leave results that they lend
        self._scratch: Callable[[], Pool | None] = lambda: None
        self._lending: list[weakref.ref[Pool]] = []

    def scratch_pool(self) -> Pool:
        """For graphs that lend nothing, so that it is always free."""
        pool = self._scratch() or Pool()
        self._scratch = weakref.ref(pool)
        return pool

    def lending_pool(self) -> Pool:
        pools = [pool for ref in self._lending if (pool := ref())]
        if not any(pool.is_free() for pool in pools):
            pools.append(Pool())
        self._lending = list(map(weakref.ref, pools))
        return next(pool for pool in pools if pool.is_free())

    @property
    def bandwidth(self) -> float:
        return cuda_runtime(self.device.index).target.bandwidth

    def allocator(self) -> Callable[..., torch.Tensor]:
        """A function of sizes, strides and a dtype. It needs the device to be the current one."""
        return cuda_runtime(self.device.index).empty

    def index_flag(self) -> torch.Tensor:
        return cuda_runtime(self.device.index).index_flag()

    def obstacle(self, draws: bool) -> str | None:
        """Why nothing can be captured in this process, or nothing that has fused random ops."""
        uncached = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"
        if uncached or torch.cuda.get_allocator_backend() != "native":
            return "memory pools need torch's own caching allocator"
        if draws and not _draws_as_the_host_does(self.device):
            return "with this version of torch, a replay would draw other values than a plain run"
        return None

    def capture(
        self, pool: Pool, make_inputs: Callable[[], list[Any]], run: Callable[[list[Any]], list[Any]]
    ) -> tuple[Graph, list[Any], list[Any]]:
        """The graph, and its inputs and results. What the two functions allocate lies in the pool."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # The allocator cannot free its cache during a capture.
        # To collect another graph would invalidate the capture.
        with torch.cuda.stream(self._side_stream), without_collector():
            self._reserve_workspaces()
            with torch.inference_mode(False):  # It makes the generator's state, which each replay updates.
                graph.capture_begin(pool.owner and pool.owner.pool(), capture_error_mode="thread_local")
            try:
                inputs = make_inputs()
                results = run(list(inputs))
                graph.capture_end()
            except BaseException:
                self._abandon(graph)
                raise
        torch.cuda.synchronize(self.device)
        pool.owner = pool.owner or graph
        return graph, inputs, results

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        """Not one of torch's, which other threads may be given too. Their work would be captured."""
        with driver.Context(self.device.index).entered():
            handle = driver.call("cuStreamCreate", int(driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING))
        return torch.cuda.ExternalStream(int(handle), self.device)

    @functools.cached_property
    def _workspace_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def _reserve_workspaces(self) -> None:
        """cuBLAS's would else be made in the graph's pool. In this one they stay ours if torch drops them."""
        with torch_private.allocating_in_pool(self.device.index, self._workspace_pool):
            x = torch.zeros(16, 16, dtype=torch.float16, device=self.device)
            torch.addmm(x[0], x @ x, x)

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """torch cannot end a capture that has been invalidated, and leaves its allocator and generator stuck.

        So an empty capture takes its place.
        """
        api, handle = driver.api(), self._side_stream.cuda_stream
        status = api.cuStreamIsCapturing(handle)[1]
        if status == api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
            api.cuStreamEndCapture(handle)
            driver.call(
                "cuStreamBeginCapture", handle, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )
        if status != api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                graph.capture_end()


_streams: dict[tuple[int, int], Stream] = {}


def current(device: torch.device) -> Stream | None:
    """None while the caller captures a graph of its own, or confines the stream to a part of the GPU."""
    runtime: Any = cuda_runtime(device.index)
    handle = runtime.current_stream(device.index)
    if (handle and runtime.capturing()) or runtime.green_sms():
        return None
    return _streams.get((device.index, handle)) or _streams.setdefault((device.index, handle), Stream(device))


@functools.cache
def _draws_as_the_host_does(device: torch.device) -> bool:
    """A checkpoint or `create_graph` may repeat uncaptured what a replay has drawn, and must get the same."""
    generator = torch.Generator(device).manual_seed(2**40 + 1)
    generator.set_offset(offset := 2**36 + 8)
    drawn = torch.empty(1, dtype=torch.int64, device=device).random_(generator=generator).item()
    after = generator.get_offset()
    generator.set_offset(offset)
    return philox.draw_on_host(generator) == drawn and generator.get_offset() == after
