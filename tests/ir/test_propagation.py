"""Indices that are computed from positions become index algebra, and read the elements that they did."""

import random

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.ir import nodes
from fusionfe.ir.index import dimensions
from fusionfe.ir.propagation import as_index

COUNT = 37
STEPS = {
    torch.int64: {
        "add": (torch.add, [-40, -3, 5]),
        "mul": (torch.mul, [-1, 2, 3]),
        "div": (lambda a, b: a.div(b, rounding_mode="trunc"), [2, 3, -2]),
        "floordiv": (torch.floor_divide, [2, 5, -3]),
        "fmod": (torch.fmod, [7, -7]),
        "remainder": (torch.remainder, [7, 16, -4]),
        "maximum": (torch.maximum, [0, 9]),
        "minimum": (torch.minimum, [3, 20]),
        "abs": (torch.abs, None),
    },
    torch.float32: {
        "sub": (torch.sub, [0.5, 7.25, 0.1, 2.0**24]),
        "mul": (torch.mul, [0.5, -0.75, 1 / 3]),
        "truediv": (torch.div, [4.0, 0.5, 3.0]),
        "maximum": (torch.maximum, [0.0, 2.5]),
        "floor": (torch.floor, None),
        "ceil": (torch.ceil, None),
        "trunc": (torch.trunc, None),
    },
}


def test_against_eager():
    rng, found = random.Random(0), 0
    (axis,) = dimensions((COUNT,))
    for _ in range(1500):
        node, want = nodes.position((COUNT,), nodes.own_index((COUNT,))[0]), torch.arange(COUNT)
        for _ in range(rng.randrange(1, 7)):
            dtype = rng.choice([node.dtype, node.dtype, *STEPS])
            name, (function, numbers) = rng.choice(list(STEPS[dtype].items()))
            others = [rng.choice(numbers)] if numbers else []
            node = nodes.apply(name, nodes.cast(node, dtype), *(nodes.constant(n, dtype) for n in others))
            want = function(want.to(dtype), *(torch.tensor(n, dtype=dtype) for n in others))
        if index := as_index(nodes.cast(node, torch.int64), 50):
            found += 1
            assert [index.evaluate({axis: i}) for i in range(COUNT)] == want.long().tolist()
            assert 0 <= want.long().min() <= want.long().max() < 50
    assert found > 400


INDICES = {
    "a roll": lambda ops, i, n: ops.fmod(i + 5, n),
    "an edge pad": lambda ops, i, n: ops.clamp(i - 3, 0, n - 1),
    "a reflection": lambda ops, i, n: n - 1 - ops.abs(n - 1 - ops.abs(i - 3)),
    "a resize": lambda ops, i, n: ops.cast(ops.maximum((i + 0.5) * 0.5 - 0.5, 0.0), DataType.Int),
}


def gather_at(index):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.index_select(x, index(fd.ops, fd.ops.iota(x.size(1) + 6), x.size(1)), 1))
    return fd


@pytest.mark.parametrize("name", INDICES)
def test_no_index_is_checked(device, name):
    fd = gather_at(INDICES[name])
    for width in (10, 11, 26, 18, 7):  # The last two get kernels that take their sizes as arguments.
        x = torch.randn(3, width, device=device)
        assert torch.equal(fd.execute([x])[0].cpu(), fd.execute([x.cpu()], backend="reference")[0])
    assert "checked" not in fd.explain([x], "h100").stages["loop nests"]


def test_one_that_may_be_out_of_range_is_still_checked():
    assert "checked" in gather_at(lambda ops, i, n: i).explain([torch.ones(3, 9)]).stages["loop nests"]


def test_pointer_jumping_plans_in_linear_size():
    """A gather whose source is its own index must not double the code."""

    def source_length(steps):
        parents = torch.empty(1024, dtype=torch.int64, device="meta")
        with FusionDefinition() as fd:
            t = fd.from_pytorch(parents)
            for _ in range(steps):
                t = fd.ops.gather(t, t, 0)
            fd.add_output(t)
        return sum(len(kernel.source) for kernel in fd.explain([parents], target="h100").kernels)

    assert source_length(12) < 8 * source_length(6)
    assert source_length(48) < 6 * source_length(12)
