"""CUDA graphs as they behave, on the CPU: a replay knows only the addresses and numbers of its capture."""

import dataclasses
import weakref

import torch

from fusionfe.backend.cudagraphs import partition, recording, streams
from fusionfe.backend.cudagraphs.copying import buffer_like, flat, on_storage, unowned_storage
from fusionfe.executor.runtime import emulator_runtime
from fusionfe.executor.runtime.stats import counts, stats

capturing = False


def storages_of(values):
    return [x.untyped_storage() if isinstance(x, torch.Tensor) else None for x in values]


class Graph:
    def __init__(self, run, inputs, results, buffers, pool_memory):
        self.run = weakref.WeakMethod(run)  # A real graph keeps nothing of ours alive.
        self.buffers, self.pool_memory = buffers, pool_memory
        with torch.inference_mode(False):
            self.inputs = [
                on_storage(unowned_storage(x), x) if isinstance(x, torch.Tensor) else x for x in inputs
            ]
        given = {storage.data_ptr() for storage in storages_of(inputs) if storage is not None}
        self.results = [
            x if x is not None and x.data_ptr() not in given else None for x in storages_of(results)
        ]
        pool_memory += [storage for storage in self.results if storage is not None]

    def replay(self):
        for storage in self.pool_memory:  # Any other graph's results may lie where this one works.
            storage.fill_(255)
        before = stats()
        for storage, new in zip(self.results, storages_of(self.run()(list(self.inputs)))):
            if storage is not None and storage.nbytes():
                storage.copy_(new)
        for name, value in dataclasses.asdict(before).items():
            setattr(counts, name, value)


class Stream(streams.Stream):
    bandwidth = 3e12

    def allocator(self):
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)

    def index_flag(self):
        return emulator_runtime().index_flag()

    def obstacle(self, draws):
        return None

    def filled_buffer(self, x):
        """The capture has to run, for want of another way to its results' layouts."""
        self.buffers.append(buffer := buffer_like(x))
        flat(buffer).copy_(flat(x))
        return buffer

    def capture(self, pool, make_inputs, run):
        global capturing
        self.buffers = []
        inputs = make_inputs()
        kept = [(storage, storage.clone()) for storage in storages_of(inputs) if storage is not None]
        try:
            capturing = True
            with torch.random.fork_rng([]):
                results = run(list(inputs))
        finally:
            capturing = False
            for storage, contents in kept:
                storage.copy_(contents)
        graph = Graph(run, inputs, results, self.buffers, pool.owner.pool_memory if pool.owner else [])
        pool.owner = pool.owner or graph
        return graph, inputs, results


def install(monkeypatch):
    stream = Stream(torch.device("cpu"))
    monkeypatch.setattr(partition, "GPU", "cpu")
    monkeypatch.setattr(streams, "current", lambda device: stream)
    monkeypatch.setattr(recording, "buffer_like", stream.filled_buffer)
