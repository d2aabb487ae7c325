"""A Llama block that torchao has converted to float8 training, under fusionfe, Inductor and eager PyTorch.

A step is the forward and backward pass in bf16, without the optimiser. This needs torchao.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RECIPES = ("tensorwise", "rowwise")
_HEAD = 128


class Block(nn.Module):
    """Of Llama 3 8B, if `width` is 4096."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        sizes = {"q": width, "k": width // 4, "v": width // 4, "out": width}
        sizes |= dict.fromkeys(("gate", "up"), width * 7 // 2)
        self.linears = nn.ModuleDict({name: nn.Linear(width, n, bias=False) for name, n in sizes.items()})
        self.linears["down"] = nn.Linear(sizes["up"], width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        def rotated(t: Tensor) -> Tensor:
            pairs = torch.view_as_complex(t.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(3).to(t.dtype)

        linears, h = self.linears, self.attention_norm(x)
        q, k, v = (linears[name](h).unflatten(-1, (-1, _HEAD)) for name in "qkv")
        heads = (t.transpose(1, 2) for t in (rotated(q), rotated(k), v))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + linears["out"](attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + linears["down"](F.silu(linears["gate"](h)) * linears["up"](h))


def build(recipe: str, device: str, width: int, tokens: int) -> tuple[nn.Module, list[Tensor]]:
    """The block, and its input, rotations and target. They are the same on every call."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    with torch.device(device):
        block = Block(width).bfloat16()
        x = torch.randn(4, tokens, width).bfloat16()
        angles = torch.arange(tokens)[:, None, None] * torch.logspace(0, -5, _HEAD // 2)
    convert_to_float8_training(block, config=Float8LinearConfig.from_recipe_name(recipe))
    return block, [x.requires_grad_(), torch.polar(torch.ones_like(angles), angles), x.detach().roll(1, -1)]


def stepper(block: nn.Module, batch: list[Tensor], compiler: str) -> Callable[[], Tensor]:
    def loss_of(x: Tensor, turns: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(block(x, turns).float(), target.float())

    run = loss_of if compiler == "eager" else torch.compile(loss_of, backend=compiler, fullgraph=True)

    def step() -> Tensor:
        block.zero_grad()
        batch[0].grad = None
        loss = run(*batch)
        loss.backward()
        return loss.detach()

    return step
