"""Decodes with a Llama-shaped model in plain torch, and prints tokens a second and the share of the floor.

    python examples/decode.py --bits 4

The weights are random. On a GPU the model has the shape of Llama 3 8B, and without one it is tiny. The floor
is the time to read the weights that a token needs, at the bandwidth of a copy.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusionfe  # noqa: F401 (It registers the backend.)

DTYPE, GROUP = torch.bfloat16, 128


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int


LLAMA_3_8B, TINY = Shape(32, 4096, 14336, 32, 8, 128256), Shape(2, 128, 256, 4, 2, 256)


class Linear(nn.Module):
    """With 8 bits, each row has a scale. With 4, a byte has two weights, and each 128 have a scale."""

    def __init__(self, inputs: int, outputs: int, bits: int) -> None:
        super().__init__()
        self.bits, spread = bits, inputs**-0.5
        if bits == 16:
            weight, scale = torch.randn(outputs, inputs, dtype=DTYPE).mul_(spread), None
        elif bits == 8:
            weight = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
            scale = torch.rand(outputs, dtype=DTYPE).add_(0.5).mul_(spread / 73)
        else:
            weight = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
            scale = torch.randn(outputs, inputs // GROUP, 1, dtype=DTYPE).mul_(spread / 4.6)
        self.weight, self.scale = nn.Buffer(weight), None if scale is None else nn.Buffer(scale)

    def forward(self, x: Tensor) -> Tensor:
        if self.bits == 16:
            return F.linear(x, self.weight)
        if self.bits == 8:
            return F.linear(x, self.weight.to(x.dtype)) * self.scale
        values = torch.stack([self.weight & 15, self.weight >> 4], -1).flatten(1).to(x.dtype) - 8
        return F.linear(x, (values.unflatten(1, (-1, GROUP)) * self.scale).flatten(1))


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, shape: Shape, bits: int, batch: int, length: int) -> None:
        super().__init__()
        width, self.depth = shape.width, shape.width // shape.heads
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5, dtype=DTYPE) for _ in range(2))
        self.query, self.output = (Linear(width, width, bits) for _ in range(2))
        self.key, self.value = (Linear(width, shape.key_heads * self.depth, bits) for _ in range(2))
        self.gate, self.up = (Linear(width, shape.hidden, bits) for _ in range(2))
        self.down = Linear(shape.hidden, width, bits)
        cache = batch, shape.key_heads, length, self.depth
        self.keys, self.values = (nn.Buffer(torch.zeros(cache, dtype=DTYPE)) for _ in range(2))

    def forward(self, x: Tensor, position: Tensor, angles: Tensor, seen: Tensor) -> Tensor:
        h = self.norms[0](x)
        q, k, v = (f(h).view(len(x), -1, 1, self.depth) for f in (self.query, self.key, self.value))
        self.keys.index_copy_(2, position, rotated(k, angles))
        self.values.index_copy_(2, position, v)
        # The heads that share their keys are the rows of one query.
        q = rotated(q, angles).view(len(x), k.shape[1], -1, self.depth)
        x = x + self.output(F.scaled_dot_product_attention(q, self.keys, self.values, seen).flatten(1))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Model(nn.Module):
    def __init__(self, shape: Shape, bits: int, batch: int, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width, dtype=DTYPE)
        self.layers = nn.ModuleList(Layer(shape, bits, batch, length) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5, dtype=DTYPE)
        self.head = Linear(shape.width, shape.vocabulary, bits)
        self.frequencies = nn.Buffer(torch.logspace(0, -1, shape.width // shape.heads // 2, base=500_000))
        self.places = nn.Buffer(torch.arange(length))

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        x, angles = self.embedding(tokens), position * self.frequencies
        seen = torch.where(self.places <= position, 0, -torch.inf).to(DTYPE)[None]
        for layer in self.layers:
            x = layer(x, position, angles, seen)
        return self.head(self.norm(x))

    def weight_bytes(self) -> int:
        return sum(b.nbytes for m in self.modules() if isinstance(m, Linear) for b in m.buffers())


def seconds_each(call: Callable[[], object], count: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    for _ in range(3):
        call()
    wait()
    began = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - began) / count


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bits", type=int, choices=(16, 8, 4), default=16, help="of each weight")
    parser.add_argument("--batch", type=int, default=1, help="sequences")
    parser.add_argument("--length", type=int, default=128, help="tokens in the cache, and so to be decoded")
    options = parser.parse_args()
    if min(options.batch, options.length) < 1:
        parser.error("--batch and --length must be at least 1")
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = Model(LLAMA_3_8B if on_gpu else TINY, options.bits, options.batch, options.length)
        tokens, position = torch.ones(options.batch, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
        source = torch.zeros(1 << (30 if on_gpu else 24), dtype=torch.uint8)

    @torch.compile(backend="fusionfe", mode="reduce-overhead", fullgraph=True)
    def step(tokens: Tensor, position: Tensor) -> Tensor:
        logits = model(tokens, position)
        tokens.copy_(logits.argmax(-1))
        position.copy_((position + 1) % options.length)
        return logits

    expected = model(tokens, position).float()
    error = (step(tokens, position) - expected).norm() / expected.norm()
    print(f"The logits differ from eager's by {error:.1%} of their norm.")
    seconds = seconds_each(lambda: step(tokens, position), options.length)
    if not on_gpu:
        print("There is no GPU: a tiny model runs op by op in ATen, so the speed says nothing of fusionfe's.")
    floor = model.weight_bytes() / (2 * source.nbytes) * seconds_each(source.clone, 20)
    print(f"{options.batch / seconds:.0f} tokens a second, {floor / seconds:.0%} of the floor.")


if __name__ == "__main__":
    main()
