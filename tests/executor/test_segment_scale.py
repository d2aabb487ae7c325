"""Planning takes time in proportion to the program, and the stated limits hold."""

import cProfile
import pstats

import pytest
import torch

from fusionfe import FusionDefinition
from fusionfe.ir import limits


def chain(ops, x, y):
    return ops.abs(ops.tanh(y * 1.01) + x)


def residual_norm(ops, x, y):
    var, mean = ops.var_mean(y, [1], 0, True)
    return y + ops.tanh((y - mean) * ops.rsqrt(var + 1e-5) * 1.5)


def stencil(ops, x, y):
    return y + ops.pad(y, [1, -1]) - ops.pad(y, [-1, 1]) + ops.pad(y, [0, 0, 1, -1])


def shuffle(ops, x, y):
    return ops.reshape(ops.permute(y, [1, 0]), [35, 33]) + 1


def shared_weight(ops, x, y):
    return y + ops.relu(ops.cumsum(y * x, 1))


def stacked(layer, count):
    with FusionDefinition() as fd:
        x = y = fd.define_tensor([35, 33], contiguity=True)
        while y.operand.index < count:
            y = layer(fd.ops, x, y)
        fd.add_output(y)
    return fd


def planning_work(fd):
    """In function calls, which unlike seconds do not depend on what else the machine is doing."""
    profile = cProfile.Profile()
    profile.runcall(fd.explain, [torch.empty(35, 33, device="meta")])
    return pstats.Stats(profile).total_calls


SHORT_STACKS = {chain: 500, residual_norm: 120, stencil: 50, shuffle: 40, shared_weight: 50}


@pytest.mark.parametrize("layer", SHORT_STACKS)
def test_ten_times_the_ops(layer):
    count = SHORT_STACKS[layer]
    assert planning_work(stacked(layer, 10 * count)) < 15 * planning_work(stacked(layer, count))


@pytest.mark.parametrize("layer", [stencil, shuffle])
def test_stacked_views_are_right(layer, backend, device):
    fd, x = stacked(layer, 36), torch.randint(-3, 4, (35, 33), device=device).float()
    assert torch.equal(fd.execute([x])[0], fd.execute([x], "reference")[0])


def test_a_thousand_inputs(device):
    inputs = [torch.full((8,), float(n), device=device) for n in range(1000)]
    with FusionDefinition() as fd:
        tensors = [fd.from_pytorch(x) for x in inputs]
        fd.add_output(sum(tensors[1:], tensors[0]))
        for x in tensors[:200]:
            fd.add_output(x + 1, alias_input=x)
    assert fd.execute(inputs)[0].tolist() == [999 * 500] * 8
    assert [x[7].item() for x in inputs] == [n + (n < 200) for n in range(1000)]


def test_rank_limit(backend, device):
    def run(rank):
        x = torch.arange(2.0**8, device=device).view([2, 1, 1, 1] * 8 + [1] * (rank - 32))
        with FusionDefinition() as fd:
            y = fd.from_pytorch(x)
            fd.add_output(fd.ops.sum(fd.ops.permute(y, range(rank)[::-1]) * 2, [0, 3]))
        return fd, x

    fd, x = run(limits.MOST_DIMS)
    assert fd.execute([x])[0].sum().item() == 255 * 256
    fd, x = run(limits.MOST_DIMS + 1)
    with pytest.raises(RuntimeError, match=r"(?s)can have 32 dims.*test_segment_scale.py"):
        fd.explain([x])


def test_op_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_RECORDS", 50)
    with pytest.raises(RuntimeError, match=r"can have 50 ops.*split it"):
        planning_work(stacked(chain, 60))
