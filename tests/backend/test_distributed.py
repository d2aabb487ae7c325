"""DDP, FSDP2 and DTensor, on two gloo ranks of this machine. Each rank runs this file as a script."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fusionfe
from fusionfe.executor.runtime import emulator_available
from fusionfe.prims import reports

RANKS, WIDTH = 2, 520  # A weight is just over 1 MB, the smallest bucket of DDP.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x + F.gelu(self.norm(self.linear(x)))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, x):
        return self.blocks(x)


def assert_trains_as_one_process(module, run):
    reference = Network()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (module, reference)]
    for _ in range(3):
        batches = torch.randn(RANKS, 4, WIDTH)
        run(batches[dist.get_rank()]).square().mean().backward()
        reference(batches).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for got, want in zip(module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.full_tensor() if hasattr(got, "full_tensor") else got, want)


def check_ddp(mesh):
    # Dynamo splits the graph at the buckets.
    module = nn.parallel.DistributedDataParallel(Network(), bucket_cap_mb=1)
    assert_trains_as_one_process(module, torch.compile(module, backend="fusionfe"))


def check_fsdp(mesh):
    from torch.distributed.fsdp import fully_shard

    module = Network()
    for block in module.blocks:
        block.compile(backend="fusionfe")
        fully_shard(block, mesh=mesh)
    assert_trains_as_one_process(fully_shard(module, mesh=mesh), module)


def check_dtensor(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def fn(x, up, down):
        y = F.gelu(x @ up) @ down
        return (y.redistribute(mesh, [Replicate()]) if hasattr(y, "redistribute") else y).softmax(1)

    run = torch.compile(fn, backend="fusionfe", fullgraph=True)
    torch.manual_seed(0)
    whole = [torch.randn(shape, requires_grad=True) for shape in [(4, 8), (8, 12), (12, 8)]]
    parts = [
        distribute_tensor(copy.deepcopy(t), mesh, [p])
        for t, p in zip(whole, [Replicate(), Shard(1), Shard(0)])
    ]
    want = torch.autograd.grad(fn(*whole).square().sum(), whole)
    for retained in ([False], [True, False]):
        loss = run(*parts).square().sum()
        for retain_graph in retained:
            got = torch.autograd.grad(loss, parts, retain_graph=retain_graph)
            torch.testing.assert_close([g.full_tensor() for g in got], want, rtol=1e-4, atol=1e-4)


def run_rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for check in (check_ddp, check_fsdp, check_dtensor):
        torch.compiler.reset()
        launches = fusionfe.stats().launches
        with reports() as graphs:
            check(mesh)
        assert {graph.kind for graph in graphs} == {"forward", "backward"}
        left = {x.op for graph in graphs for x in graph.left_to_aten if x.reason != "it is a collective"}
        assert left <= {"aten.mm", "aten.addmm"}, left
        assert check is not check_ddp or len(graphs) > 2
        assert os.environ["FUSIONFE_BACKEND"] == "reference" or fusionfe.stats().launches > launches
        print(check.__name__, "passed", flush=True)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_two_ranks(tmp_path):
    environment = os.environ | {
        "FUSIONFE_BACKEND": "emulator" if emulator_available() else "reference",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
    }
    commands = [[sys.executable, __file__, str(rank), str(tmp_path / "store")] for rank in range(RANKS)]
    ranks = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands
    ]
    try:
        assert [rank.communicate(timeout=300)[0].count("passed") for rank in ranks] == [3] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
