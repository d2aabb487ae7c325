"""The backward gets from the forward only what it cannot work out in passing."""

import pytest
import torch
import torch.nn.functional as F

from tests.backend.scenarios import leaf, with_grads, without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


def large_saved(run, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        run(*args)
    return list({x.data_ptr(): x.dtype for x in saved if x.numel() >= args[0].numel()}.values())


def norm_of_a_wider_copy(x):
    return F.layer_norm(x.float(), [16]).bfloat16()


def gated_norm(x):
    y = F.silu(F.batch_norm(x.float(), None, None, training=True))
    return (y * y.mean((2, 3), keepdim=True).sigmoid()).bfloat16()


def one_norm_twice(x):
    return (F.group_norm(x.float(), 2) * F.group_norm(x.float(), 2).sum()).bfloat16()


def rounded_log_softmax(x):
    labels = torch.arange(x.numel() // 16, device=x.device) % 16
    return F.nll_loss(x.clone().view(-1, 4, 16).view(-1, 16).log_softmax(-1).float(), labels)


@pytest.mark.parametrize("fn", [norm_of_a_wider_copy, gated_norm, one_norm_twice, rounded_log_softmax])
def test_only_the_16_bit_input_is_saved(device, compiled, check, fn):
    def make():
        return leaf(2, 4, 16, 16, device=device, dtype=torch.bfloat16)

    run = compiled(fn)
    check(with_grads(run), with_grads(fn), make, tol=3e-2)
    assert large_saved(run, make()) == [torch.bfloat16]
