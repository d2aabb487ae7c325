"""The names that a random torch program may use."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint


class SumsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.save_for_backward(total)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0].add_(grad.detach().sum())
        return grad, None


class SumsItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        total.add_(x.mean())
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos(), None


class ScalesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        total.add_(1)
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5, None


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().mean()
        return x - self.total


def adding_to(total):
    def hook(grad):
        if grad is not None:
            total.add_(grad.detach().sum())
        return grad

    return hook


def untie(x):
    """Equal elements, and zeros, become clearly different."""
    return x + torch.arange(1, x.numel() + 1, dtype=x.dtype, device=x.device).sin().view(x.shape)


def replace_state(module):
    state = {name: x * 1.25 if x.is_floating_point() else x + 1 for name, x in module.state_dict().items()}
    module.load_state_dict(state, assign=True)


@torch.no_grad()
def scale_parameters(module):
    for parameter in module.parameters():
        parameter.mul_(0.9)


def _dropout(x, name):
    return F.dropout(x, 0.5)


def _cond(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


def _while_loop(goes_on, step, carried):
    while goes_on(*carried):
        carried = step(*carried)
    return carried


def _scan(step, carried, xs):
    ys = []
    for x in xs:
        carried, y = step(carried, x)
        ys.append(y)
    return carried, torch.stack(ys)


def names(plain):
    """With `plain`, Python's control flow stands in for higher-order ops, which compile even in eager."""
    helpers = [SumsItsGradient, SumsItsInput, ScalesInPlace, RunningSum, adding_to, untie]
    helpers += [replace_state, scale_parameters, checkpoint]
    found = {"torch": torch, "F": F, "nn": nn, "dropout": _dropout} | {x.__name__: x for x in helpers}
    if plain:
        return found | {
            "cond": _cond,
            "while_loop": _while_loop,
            "scan": _scan,
            "region": lambda block: block,
        }
    region = torch.compiler.nested_compile_region
    return found | {"cond": torch.cond, "while_loop": torch.while_loop, "scan": scan, "region": region}
