"""Random numbers."""

import pytest
import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.reference.philox import philox
from tests.samples import assert_same


def test_broadcast_random_vector_is_drawn_once(device, fused):
    """A random vector broadcast over rows is the same in every row and fresh on every call."""

    def define(fd, x):
        lo, hi = fd.define_scalar(0.0), fd.define_scalar(1.0)
        noise = fd.ops.uniform(lo, hi, [fd.ops.size(x, 1)], dtype=DataType.Float)
        fd.add_output(fd.ops.add(x, fd.ops.broadcast(noise, [True, False])))

    run, zeros = fused(define), torch.zeros(130, 515, device=device)
    (first,), (second,) = run(zeros), run(zeros)
    assert torch.equal(first, first[:1].expand_as(first))
    assert first[0].unique().numel() > 500
    assert (first[0] == second[0]).sum() < 5
    assert not zeros.any()


@pytest.mark.parametrize(
    ("seed", "offset", "block", "words"),
    [  # Known answers of Philox4x32-10, published with Random123.
        (0, 0, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (2**64 - 1, 2**64 - 1, -1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0A4093822,
            0x85A308D3243F6A88,
            0x0370734413198A2E,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox(seed, offset, block, words):
    assert philox(seed, offset, torch.tensor(block)).tolist() == words


@pytest.mark.parametrize("dtype", [DataType.Float, DataType.Double, DataType.BFloat16], ids=str)
def test_seeded_draws(device, dtype):
    with FusionDefinition() as fd:
        seed, offset = fd.define_vector(2)
        fd.add_output(fd.ops.uniform(2.0, 4.0, [101, 99], rng_seed=seed, rng_offset=offset, dtype=dtype))
        fd.add_output(fd.ops.normal(-1.0, 2.0, [101, 99], rng_seed=seed, rng_offset=offset + 1, dtype=dtype))
    state = torch.get_rng_state()
    uniform, normal = fd.execute([-5, 2**40], device=device)
    assert torch.equal(state, torch.get_rng_state())
    for got, want in zip((uniform, normal), fd.execute([-5, 2**40], "reference", device="cpu")):
        assert_same(got, want)
    assert uniform.min() >= 2 and uniform.max() < 4
    moments = [*torch.std_mean(uniform.double()), *torch.std_mean(normal.double())]
    assert [x.item() for x in moments] == pytest.approx([3**-0.5, 3, 2, -1], abs=0.08)


def test_unseeded_draws_follow_torchs_seed_and_never_merge(device, fused):
    def define(fd, x):
        for op in (fd.ops.rand_like, fd.ops.rand_like, fd.ops.randn_like):
            fd.add_output(op(x))

    run, x = fused(define), torch.empty(1, device=device).expand(500)
    torch.manual_seed(7)
    first = run(x)
    torch.manual_seed(7)
    assert all(map(torch.equal, first, run(x)))
    assert torch.cat(first).unique().numel() > 1490
