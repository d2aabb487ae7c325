"""Indices that are out of range, and tensors that are more than their memory."""

import pytest
import torch

from fusionfe import FusionDefinition

LOOK_UPS = {
    "gather": lambda ops, x, i: ops.gather(x, ops.broadcast(i, [False, True]), 0),
    "index_select": lambda ops, x, i: ops.index_select(x, i, 0),
    "embedding": lambda ops, x, i: ops.embedding_fwd(i, x),
    "of a computed tensor": lambda ops, x, i: ops.index_select(ops.flip(x * 2, [0]), i, 0),
    "scatter": lambda ops, x, i: ops.scatter(x, ops.broadcast(i, [False, True]), 7.0, 0),
    "index_put": lambda ops, x, i: ops.index_put_accumulate(x, i, ops.slice(x, [0, 0], [3, 8])),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_an_index_out_of_range_is_reported(name, backend, device):
    def inputs(wrong):
        return [torch.arange(40.0, device=device).view(5, 8), torch.tensor([1, wrong, 0], device=device)]

    with FusionDefinition() as fd:
        fd.add_output(LOOK_UPS[name](fd.ops, *map(fd.from_pytorch, inputs(0))))
    for wrong in (5, -6, 2**40):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            fd.execute(inputs(wrong))
            torch.cuda.synchronize()  # On a GPU, the next call finds out.
            fd.execute(inputs(0))
    valid = inputs(-5 if name == "index_put" else 4)
    assert torch.equal(fd.execute(valid)[0], fd.execute(valid, "reference")[0])


def test_an_index_that_is_padded_away_is_not_looked_at(device, check, fused):
    def define(fd, x, index):
        fd.add_output(fd.ops.pad(fd.ops.index_select(x, index - 1, 0), [2, 2]))

    check(
        fused(define),
        lambda x, index: torch.nn.functional.pad(x[index - 1], [2, 2]),
        lambda: (torch.randn(5, device=device), torch.tensor([1, 5], device=device)),
    )


def test_idle_threads_report_no_index(device, check, fused):
    def define(fd, x):
        fd.add_output(x - fd.ops.take_along_axis(x, fd.ops.argmax(x, [1], True), 1))

    check(fused(define), lambda x: x - x.amax(1, True), lambda: torch.randn(3, 40, device=device))


def _inference(x):
    with torch.inference_mode():
        return x.clone()


@pytest.mark.parametrize("kind", [torch.conj, torch._neg_view, torch.nn.Parameter, _inference])
def test_special_tensors_are_read_and_updated(kind, device):
    x = kind(torch.randn(4, 6, dtype=torch.complex64, device=device))
    old = x.detach().clone()
    with FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        fd.add_output(fd.ops.sum(handle, [1]))
        fd.ops.copy_to(handle, handle * 2j)
    with torch.inference_mode(x.is_inference()):
        (total,) = fd.execute([x])
    torch.testing.assert_close(total, old.sum(1))
    torch.testing.assert_close(x.detach(), old * 2j)
