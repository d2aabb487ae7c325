"""What the runtime keeps between calls does not depend on the mode or memory pool of the first one."""

import os
import subprocess
import sys

import pytest
import torch

from fusionfe import FusionDefinition

_FIRST_CALLS = """
import contextlib, sys, torch, fusionfe
from torch._subclasses import FakeTensorMode

device = sys.argv[1]
with fusionfe.FusionDefinition() as fd:
    fd.add_output(fd.ops.sum(fd.define_tensor([-1]) * 2, [0]))
x = torch.ones(1 << 16, device=device)
with contextlib.suppress(RuntimeError), torch.inference_mode(), FakeTensorMode():
    fd.execute([torch.empty(1 << 16, device=device)])
with contextlib.suppress(RuntimeError), FakeTensorMode(allow_non_fake_inputs=True):
    fd.execute([x])
[total] = fd.execute([x])
assert type(total) is torch.Tensor and total.item() == 2 << 16
"""


def test_a_first_call_on_fake_tensors_harms_no_later_one(runtime):
    backend = "cuda" if runtime.device.type == "cuda" else "emulator"
    command = [sys.executable, "-c", _FIRST_CALLS, runtime.device.type]
    run = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"FUSIONFE_BACKEND": backend}
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.usefixtures("gpu")
def test_a_split_sum_inside_inductors_cuda_graphs():
    """Inductor raises if anything stays alive in its graphs' private pool."""
    x = torch.randn(16384, 1024, device="cuda")
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.from_pytorch(x), [0]))

    @torch.library.custom_op("fusionfe_tests::column_sums", mutates_args=())
    def column_sums(x: torch.Tensor) -> torch.Tensor:
        return fd.execute([x], "cuda")[0]

    column_sums.register_fake(lambda x: x.new_empty(x.shape[1]))
    run = torch.compile(lambda x: column_sums(x), mode="reduce-overhead")
    for _ in range(4):
        torch.testing.assert_close(run(x), x.sum(0), atol=1e-2, rtol=1e-3)
