"""Definitions on DTensors, on two gloo ranks of this machine. Each rank runs this file as a script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import fusionfe
from fusionfe import DataType, FusionDefinition
from fusionfe.prims import reports

RANKS = 2


def collectives(graphs):
    return [x.op for graph in graphs for x in graph.left_to_aten if "c10d" in x.op and "wait" not in x.op]


def kernels(graphs):
    return sum(len(report.kernels) for graph in graphs for report in graph.explain())


def norm(name):
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([-1, -1, -1], contiguity=True), fd.define_tensor([-1])
        fd.add_output(getattr(fd.ops, name)(x, [-1], weight, eps=fd.define_scalar()))
    return fd


def check_norms(shard):
    from torch.distributed.tensor import Shard

    # Neither 5 rows nor 11 columns divide evenly.
    for name, shape, dim in (
        ("rms_norm", (3, 4, 12), 1),
        ("layer_norm", (5, 3, 12), 0),
        ("rms_norm", (3, 4, 12), 2),
        ("layer_norm", (3, 4, 11), 2),
    ):
        whole = [torch.randn(shape, requires_grad=True), torch.randn(shape[2], requires_grad=True)]
        x, weight = shard(whole[0], dim), shard(whole[1], 0 if dim == 2 else None)
        want, grad = getattr(F, name)(whole[0], shape[2:], whole[1], eps=0.1), torch.randn(shape)
        with reports() as graphs:
            (y,) = fusionfe.differentiable(norm(name))(x, weight, 0.1)
        assert y.placements == (Shard(dim),)
        assert bool(collectives(graphs)) == (dim == 2) and not any(
            "gather" in op for op in collectives(graphs)
        ), (name, dim, str(graphs[0]))
        assert dim == 2 or kernels(graphs) == 1
        assert_close(y.full_tensor(), want)
        got = torch.autograd.grad(y, (x, weight), shard(grad, dim))
        assert_close([g.full_tensor() for g in got], torch.autograd.grad(want, whole, grad))
        with reports() as graphs:
            for _ in range(2):
                (y,) = norm(name).execute([x, weight, 0.1])
        assert len(graphs) == 1 and not y.requires_grad
        assert_close(y.full_tensor(), want)


def check_compiled(shard):
    function = fusionfe.differentiable(norm("rms_norm"))
    whole = [torch.randn(2, 4, 12, requires_grad=True), torch.randn(12, requires_grad=True)]
    parts = shard(whole[0], 2), shard(whole[1], 0)

    def run(x, weight):
        return function(x.sin(), weight, 0.1)[0]

    got, want = torch.compile(run, backend="fusionfe", fullgraph=True)(*parts).full_tensor(), run(*whole)
    assert_close(got, want)
    grads = torch.autograd.grad(got.square().sum(), parts)
    assert_close([g.full_tensor() for g in grads], torch.autograd.grad(want.square().sum(), whole))


def check_updates_factories_and_draws(shard):
    with FusionDefinition() as fd:
        x, total, ops = fd.define_tensor([-1, -1]), fd.define_tensor([-1]), fd.ops
        masked = ops.where(ops.iota(x.size(1)) < 3, x, 0.0)
        fd.add_output(total + ops.sum(masked, [0]), alias_input=total)
        ops.copy_to(x, ops.softmax(x, 1))
        fd.add_output(ops.argmax(x, [1]))
        fd.add_output(x + ops.rand_like(x))
    whole = [torch.randn(6, 8), torch.randn(8)]
    parts = [shard(whole[0], 0), shard(whole[1], 0)]
    (largest, noisy), (want, _) = fd.execute(parts), fd.execute(whole)
    assert_close([t.full_tensor() for t in (largest, *parts)], [want, *whole])
    noise = noisy.full_tensor() - whole[0]
    assert noise.unique().numel() == 48 and noise.min() > -1e-6 and noise.max() < 1 + 1e-6


def check_refusals(shard):
    x = shard(torch.ones(2, 4, 6), 0)
    with pytest.raises(RuntimeError, match="input 1 to be a DTensor"):
        norm("rms_norm").execute([x, torch.ones(6), 0.1])
    with FusionDefinition() as fd:
        t = fd.define_tensor([-1, -1, -1])
        fd.ops.copy_to(fd.ops.select(t, 0, 0), fd.ops.full([], 0.0, DataType.Float))
    with pytest.raises(RuntimeError, match="copy_to needs a dest that is no view"):
        fd.execute([x])
    assert x.full_tensor().all()


CHECKS = (check_norms, check_compiled, check_updates_factories_and_draws, check_refusals)


def run_rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def shard(x, dim):
        part = distribute_tensor(x.detach().clone(), mesh, [Replicate() if dim is None else Shard(dim)])
        return part.requires_grad_(x.requires_grad)

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for check in CHECKS:
        torch.manual_seed(0)
        check(shard)
        print(check.__name__, "passed", flush=True)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_two_ranks(tmp_path):
    environment = os.environ | {
        "FUSIONFE_BACKEND": "reference",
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
        assert [rank.communicate(timeout=300)[0].count("passed") for rank in ranks] == [len(CHECKS)] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
