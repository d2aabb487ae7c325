"""Models whose kernels are so short that the GPU waits for the host."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[], Tensor]
Compile = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]

# Each step of a decoder takes a place in its cache.
PROMPT, MOST_STEPS = 128, 384


@dataclass(frozen=True)
class Model:
    bind: Callable[[Compile], Step]  # Each step that it gives starts from the same state.
    outcome: Callable[[Tensor], list[Tensor]] = lambda value: [value.clone()]  # what is compared with eager


def _decode(batch: int, small: bool) -> Model:
    """One token of a Llama of a billion parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    )
    sizes = (1, 32, 64, 4, 2, 1000) if small else (16, 2048, 8192, 32, 8, 128256)
    config = LlamaConfig.from_dict({**dict(zip(names.split(), sizes)), "tie_word_embeddings": True})
    torch.set_default_dtype(torch.bfloat16)
    try:
        model: Any = LlamaForCausalLM(config).eval()
    finally:
        torch.set_default_dtype(torch.float32)
    cache, token = StaticCache(config, max_cache_len=PROMPT + MOST_STEPS), torch.randint(1000, (batch, 1))
    with torch.no_grad():
        model(torch.randint(1000, (batch, PROMPT)), past_key_values=cache)

    def bind(compile_: Compile) -> Step:
        own = copy.deepcopy(cache)
        for layer in own.layers:
            for x in filter(torch.is_tensor, vars(layer).values()):
                torch._dynamo.mark_static_address(x)
        return torch.no_grad()(compile_(lambda: model(token, past_key_values=own).logits))

    return Model(bind)


def bert(small: bool, layers: int = 12) -> Any:
    from transformers import BertConfig, BertModel

    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    return (
        BertModel(BertConfig.from_dict(sizes if small else {"num_hidden_layers": layers})).eval().bfloat16()
    )


def _bert_b1(small: bool) -> Model:
    model, tokens = bert(small), torch.randint(1000, (1, 128))
    return Model(lambda compile_: torch.no_grad()(compile_(lambda: model(tokens).last_hidden_state)))


def _resnet18_small(small: bool) -> Model:
    """Forward and backward under bf16 autocast, on 64 images of 32x32 pixels."""
    import timm  # type: ignore[import-not-found]

    model = timm.create_model("resnet18").to(memory_format=torch.channels_last)
    images = torch.randn(4 if small else 64, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, images.shape[:1])

    def bind(compile_: Compile) -> Step:
        loss_of = compile_(lambda: F.cross_entropy(model(images), labels))

        def step() -> Tensor:
            model.zero_grad()
            with torch.autocast(images.device.type, torch.bfloat16):
                loss = loss_of()
            loss.backward()
            return loss

        return step

    return Model(bind, lambda loss: [loss.detach().clone(), model.fc.weight.grad.clone()])


MODELS: dict[str, Callable[[bool], Model]] = {
    "decode_b1": lambda small: _decode(1, small),
    "decode_b16": lambda small: _decode(16, small),
    "bert_b1": _bert_b1,
    "resnet18_small": _resnet18_small,
}
