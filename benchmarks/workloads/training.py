"""Whole models with their losses. Each function takes `small`, which gives a version that a CPU can train."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    module: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[..., Tensor]  # of the module and the batch
    # With a rate at which eager's loss falls steadily. None if `loss` is the whole step, with no backward.
    optimizer: Callable[[Any], torch.optim.Optimizer] | None


def _adamw(small: bool) -> Callable[[Any], torch.optim.Optimizer]:
    return functools.partial(torch.optim.AdamW, lr=2e-3 if small else 1e-5)


def in_default_layout(make: Callable[[bool], Task], small: bool) -> Task:
    """The same model and images, not in channels-last."""
    task = make(small)
    task.module.to(memory_format=torch.contiguous_format)
    return replace(task, batch=tuple(x.contiguous() for x in task.batch))


def _classifier(module: nn.Module, shape: tuple[int, ...], optimizer: Any) -> Task:
    images = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    return Task(
        module.to(memory_format=torch.channels_last),
        (images, torch.randint(1000, shape[:1])),
        lambda module, images, labels: F.cross_entropy(module(images), labels),
        optimizer,
    )


def resnet50(small: bool) -> Task:
    from torchvision.models import resnet  # type: ignore[import-not-found]

    return _classifier(
        resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1]) if small else resnet.resnet50(),
        (8, 3, 64, 64) if small else (256, 3, 224, 224),
        functools.partial(torch.optim.SGD, lr=1e-4 if small else 2e-3, momentum=0.5),
    )


def from_timm(name: str, batch: int, small: bool, **options: Any) -> Task:
    import timm  # type: ignore[import-not-found]

    module = timm.create_model(name, **options)
    return _classifier(module, (2 if small else batch, 3, 224, 224), _adamw(False))


def _language(module: Any, shape: tuple[int, int], small: bool, masked: bool = False, **given: Any) -> Task:
    tokens = torch.randint(module.config.vocab_size, (2, 16) if small else shape)

    def loss(module: Any, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        return module(input_ids=tokens, attention_mask=mask, labels=tokens, **given).loss

    return Task(module, (tokens, torch.ones_like(tokens)) if masked else (tokens,), loss, _adamw(small))


def _transformer(name: str, head: str, **config: Any) -> Any:
    import transformers

    return getattr(transformers, name + head)(getattr(transformers, f"{name}Config")(**config))


def gpt2(small: bool, **call: Any) -> Task:
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 301, "bos_token_id": 0, "eos_token_id": 0}
    module = _transformer("GPT2", "LMHeadModel", **(sizes if small else {}))
    module.loss_type = "ForCausalLM"  # Finding this default logs a warning, which Dynamo cannot trace.
    return _language(module, (16, 1024), small, **call)


def llama(small: bool, **call: Any) -> Task:
    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    )
    sizes = (2, 32, 64, 4, 2, 256) if small else (4, 2048, 8192, 32, 8, 128256)
    module = _transformer("Llama", "ForCausalLM", **dict(zip(names.split(), sizes)))
    return _language(module, (4, 2048), small, **call)


def bert(small: bool) -> Task:
    tiny = {"hidden_size": 24, "intermediate_size": 48, "vocab_size": 301} if small else {}
    steady = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    module = _transformer("Bert", "ForMaskedLM", num_hidden_layers=1 if small else 4, **steady, **tiny)
    return _language(module, (32, 512), small)


def albert(small: bool) -> Task:
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    sizes = dict(zip(names.split(), (1, 32, 64, 2) if small else (6, 1024, 4096, 16)))
    return _language(_transformer("Albert", "ForMaskedLM", **sizes), (32, 512), small)


def bart(small: bool) -> Task:
    layers, width = (1, 32) if small else (3, 1024)
    sizes = {"encoder_layers": layers, "decoder_layers": layers, "d_model": width}
    module = _transformer("Bart", "ForConditionalGeneration", **sizes)
    return _language(module, (16, 512), small, use_cache=False)


def gptj(small: bool) -> Task:
    names = "n_layer n_embd n_head rotary_dim"
    sizes = dict(zip(names.split(), (1, 32, 2, 8) if small else (4, 2048, 16, 64)))
    return _language(_transformer("GPTJ", "ForCausalLM", **sizes), (8, 1024), small, use_cache=False)


def moe(small: bool) -> Task:
    names = "hidden_size num_experts moe_intermediate_size num_attention_heads vocab_size"
    sizes = dict(zip(names.split(), (32, 8, 16, 4, 256) if small else (1024, 32, 512, 16, 32000)))
    module = _transformer("Qwen3Moe", "ForCausalLM", num_hidden_layers=2, **sizes)
    return _language(module, (4, 1024), small, use_cache=False)


def mamba2(small: bool) -> Task:
    names = "hidden_size num_heads state_size chunk_size vocab_size"
    sizes = dict(zip(names.split(), (64, 2, 8, 8, 256) if small else (768, 24, 64, 64, 32000)))
    module = _transformer("Mamba2", "ForCausalLM", num_hidden_layers=2, n_groups=1, **sizes)
    return _language(module, (2, 1024), small, use_cache=False)


def gat(small: bool) -> Task:
    """Three layers of graph attention, with ten random edges to a node."""
    from torch_geometric.nn import GATConv  # type: ignore[import-not-found]

    def loss(layers: nn.ModuleList, x: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
        for layer in layers:
            x = F.elu(layer(x, edges))
        return F.cross_entropy(x, labels)

    nodes = 50 if small else 100_000
    return Task(
        nn.ModuleList(GATConv(128, 32, heads=4, add_self_loops=False) for _ in range(3)),
        (torch.randn(nodes, 128), torch.randint(nodes, (2, 10 * nodes)), torch.randint(128, (nodes,))),
        loss,
        _adamw(small),
    )


def linear_loss(small: bool) -> Task:
    """A language model's last layer alone."""
    tokens, width, classes = (16, 8, 100) if small else (8192, 2048, 128256)
    hidden = nn.Parameter(torch.randn(tokens, width))
    return Task(
        nn.ParameterList([hidden, nn.Linear(width, classes, bias=False).weight]),
        (torch.randint(classes, [tokens]),),
        lambda module, labels: F.cross_entropy(F.linear(module[0], module[1]), labels),
        _adamw(small),
    )


def linear_loss_bf16(small: bool) -> Task:
    """With the hidden states and the weight in bfloat16, and so their gradients too."""
    task = linear_loss(small)
    task.module.bfloat16()
    return task


def with_loss_of(library: str, make: Callable[[bool], Task], small: bool) -> Task:
    """A task of `linear_loss`, in a library that keeps no logits either."""

    def liger(module: Any, labels: Tensor) -> Tensor:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss  # type: ignore[import-not-found]

        return LigerFusedLinearCrossEntropyLoss()(module[1], module[0], labels)

    def cut_cross_entropy(module: Any, labels: Tensor) -> Tensor:
        from cut_cross_entropy import linear_cross_entropy  # type: ignore[import-not-found]

        return linear_cross_entropy(module[0].bfloat16(), module[1].bfloat16(), labels)

    return replace(make(small), loss={"liger": liger, "cut_cross_entropy": cut_cross_entropy}[library])


def flex_block(small: bool) -> Task:
    """Attention in a sliding window. The CPU has no backward for it."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length, width = (256, 64) if small else (4096, 1024)
    x = torch.randn(4, length, width)
    window = create_block_mask(
        lambda b, h, i, j: (i >= j) & (i - j < length // 4), None, None, length, length, x.device
    )

    def loss(layers: Any, x: Tensor) -> Tensor:
        q, k, v = layers[1](layers[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed: Any = flex_attention(q, k, v, block_mask=window)
        return (x + layers[2](mixed.transpose(1, 2).flatten(2))).square().mean()

    layers = nn.ModuleList([nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)])
    return Task(layers, (x,), loss, _adamw(small))


class _Residual(nn.Module):
    def __init__(self, given: int, made: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, made, 3, padding=1))
            for width in (given, made)
        )
        self.time = nn.Linear(256, made)
        self.skip = nn.Identity() if given == made else nn.Conv2d(given, made, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(F.silu(time))[..., None, None])


class _UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [(1, 1), (1, 2), (2, 2), (4, 2), (3, 1)]
        self.first = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.ModuleList(_Residual(given * width, made * width) for given, made in widths)
        self.last = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        fine = self.blocks[0](self.first(x), time)
        coarse = self.blocks[1](F.avg_pool2d(fine, 2), time)
        x = self.blocks[2](F.avg_pool2d(coarse, 2), time)
        for block, skipped in (self.blocks[3], coarse), (self.blocks[4], fine):
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skipped], 1), time)
        return self.last(x)


def unet(small: bool) -> Task:
    """As in diffusion models, and left in torch's default layout."""
    batch, side = (2, 8) if small else (32, 64)
    return Task(
        _UNet(32 if small else 128),
        (torch.randn(batch, 3, side, side), torch.randn(batch, 256)),
        lambda module, images, time: F.mse_loss(module(images, time), images),
        _adamw(False),
    )


def adamw(small: bool) -> Task:
    """Clipping and an optimiser's step, over parameters like GPT-2's."""
    width, layers = (8, 1) if small else (768, 12)
    layer = [shape for rows in (3, 1, 4) for shape in ((rows * width, width), (rows * width,))]
    layer += [(width, 4 * width), (width,), (width,), (width,)]
    module = nn.ParameterList(torch.randn(shape) for shape in [(50257, width), *layer * layers])
    parameters = list(module)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, lr=torch.tensor(1e-5), capturable=parameters[0].is_cuda)

    def update(_: nn.Module) -> Tensor:
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return parameters[1]

    return Task(module, (), update, None)
