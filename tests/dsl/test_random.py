"""Random numbers."""

import torch

from fusionfe import DataType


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
