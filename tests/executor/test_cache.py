"""An executor that has not run finds on disk what an earlier one has planned."""

import dataclasses

import pytest
import torch

import fusionfe
from fusionfe import DataType, FusionDefinition
from fusionfe.executor.dispatch import Executor
from fusionfe.options import DEFAULT
from tests.conftest import BACKENDS

pytestmark = pytest.mark.parametrize("backend", BACKENDS[1:], indirect=True)
OPTIONS = dataclasses.replace(DEFAULT, verify=False, literal_shapes=1)  # The verifier would have it planned.


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSIONFE_CACHE_DIR", str(tmp_path))


def hits():
    return fusionfe.stats().executable_cache_hits


def test_symbols_numbers_library_calls_and_updates_are_stored(device, check):
    with FusionDefinition() as fd:
        x, total = fd.define_tensor([-1, 5], contiguity=True), fd.define_tensor([5], contiguity=True)
        y = fd.ops.mul(fd.ops.matmul(x, fd.ops.permute(x, [1, 0])), fd.define_scalar(DataType.Double))
        fd.add_output(y)
        fd.add_output(fd.ops.add(total, fd.ops.sum(x, [0])), total)

    def eager(x, total, scale):
        total += x.sum(0)
        return x @ x.T * scale

    def run_on(options, scale, *rows):
        executor, before = Executor(fd.program, options), hits()
        for n in rows:
            make = lambda: (torch.randn(n, 5, device=device), torch.randn(5, device=device), scale)  # noqa: E731
            check(lambda *inputs: executor.run(inputs), eager, make)
        return hits() - before

    assert run_on(OPTIONS, 0.5, 7, 9) == 0
    assert run_on(OPTIONS, 1.5, 7, 9, 11) == 2
    assert run_on(dataclasses.replace(OPTIONS, shared_gpu=True), 0.5, 7) == 0


def test_a_number_that_is_a_size_is_part_of_the_key(device):
    with FusionDefinition() as fd:
        x, rows = fd.define_tensor([12], contiguity=True), fd.define_scalar(DataType.Int)
        fd.add_output(fd.ops.reshape(x, [rows, -1]))
    x, before = torch.arange(12.0, device=device), hits()
    for first in (2, 3, 2, 3):
        executor = Executor(fd.program, OPTIONS)
        for rows in (first, 6):
            torch.testing.assert_close(executor.run([x, rows]), [x.view(rows, -1)])
    assert hits() - before == 4
