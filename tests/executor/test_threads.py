"""Threads share executors, launchers and kernels, each on a stream of its own."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusionfe import DataType, FusionDefinition

THREADS = 8


@pytest.fixture(autouse=True)
def _switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def on_threads(work, device):
    """Calls `work` with each thread's number, all at once."""
    start = threading.Barrier(THREADS)

    def run(number):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            start.wait()
            return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_threads_record_compile_and_run_one_program_on_their_own_shapes(device):
    def work(number):
        for step in range(20):
            with FusionDefinition() as fd:
                x, scale = fd.define_tensor([-1, -1], True), fd.define_scalar(DataType.Double)
                fd.add_output(fd.ops.sum(x * scale, [1]) - 0.25)
            rows, scale = 33 + 2 * number + step % 2, float(number * 100 + step)
            (sums,) = fd.execute([torch.ones(rows, 64, device=device), scale])
            assert sums.tolist() == [64 * scale - 0.25] * rows

    on_threads(work, device)


def test_streams_share_no_workspace_or_counter(device):
    size = 1 << (22 if device == "cuda" else 15)  # Enough for the sum to be split over blocks.
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor([size], True, DataType.Int), [0]))

    def work(number):
        x = torch.full((size,), number + 1, device=device)
        sums = [fd.execute([x])[0] for _ in range(200 if device == "cuda" else 3)]
        return torch.stack(sums).unique().tolist()

    assert on_threads(work, device) == [[size * (number + 1)] for number in range(THREADS)]


def test_threads_draw_different_numbers(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.uniform(0.0, 1.0, [8]))
    draws = on_threads(
        lambda _: [tuple(fd.execute([], device=device)[0].tolist()) for _ in range(10)], device
    )
    assert len({draw for thread in draws for draw in thread}) == THREADS * 10
