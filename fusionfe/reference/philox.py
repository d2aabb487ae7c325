"""Random numbers as a pure function of seed, offset and element index. include/random.cuh is its twin.

Philox4x32-10 turns the key `seed` and the counter (`offset`, `block`) into four words. Element i of a draw,
in row-major order, takes word i % 4 of block i // 4; in float64 it takes pair i % 2 of block i // 2.
"""

import math
import threading
from typing import Any

import torch

from fusionfe.torch_private import is_capturing

_WORD = 0xFFFFFFFF
_TORCH_OFFSETS = 4  # How far one draw moves the offset of torch's generator.
_generator_lock = threading.Lock()


def next_state(device: torch.device) -> tuple[int, int, torch.Tensor | None]:
    """The seed and first offset for a run with unseeded random ops, the k-th of which adds k to the offset.

    The seed is one draw of torch's generator. A CUDA graph would replay a number passed by value, so during
    capture the GPU draws it, into the tensor returned. A replay then gets the values that a plain run would.
    """
    if device.type != "cuda":
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_()), 0, None
    if not torch.cuda.default_generators:
        torch.cuda.init()
    if is_capturing():
        return 0, 0, torch.empty(1, dtype=torch.int64, device=device).random_()
    return draw_on_host(torch.cuda.default_generators[device.index]), 0, None


def draw_on_host(generator: torch.Generator) -> int:
    """What `random_` would put in one int64 on the generator's GPU, worked out without a launch."""
    with _generator_lock:
        offset = generator.get_offset()
        generator.set_offset(offset + _TORCH_OFFSETS)
    counter = offset // _TORCH_OFFSETS
    high, low, _, _ = _rounds(generator.initial_seed(), counter & _WORD, counter >> 32, 0, 0)
    return (high << 32 | low) % 2**63


def _rounds(seed: Any, x0: Any, x1: Any, x2: Any, x3: Any) -> tuple[Any, ...]:
    """On ints, or on int64 tensors."""
    key0, key1 = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        a, b = x0 * 0xD2511F53, x2 * 0xCD9E8D57  # In tensors these wrap, which keeps all 64 bits.
        x0, x1, x2, x3 = (
            ((b >> 32) ^ x1 ^ key0) & _WORD,
            b & _WORD,
            ((a >> 32) ^ x3 ^ key1) & _WORD,
            a & _WORD,
        )
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return x0, x1, x2, x3


def philox(seed: int | torch.Tensor, offset: int, blocks: torch.Tensor) -> torch.Tensor:
    """The four words of each block, as int64 in a new last dim."""
    x0, x1 = torch.full_like(blocks, offset & _WORD), torch.full_like(blocks, (offset >> 32) & _WORD)
    return torch.stack(_rounds(seed, x0, x1, blocks & _WORD, (blocks >> 32) & _WORD), dim=-1)


def uniform(
    seed: int | torch.Tensor, offset: int, count: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The first `count` values in [0, 1), in float32 or float64."""
    per_block = 2 if dtype is torch.float64 else 4
    words = philox(seed, offset, torch.arange(-(-count // per_block), device=device)).flatten()
    if dtype is torch.float64:
        return (((words[1::2] << 21) | (words[::2] >> 11)).to(dtype) * 2.0**-53)[:count]
    return ((words >> 8).to(dtype) * 2.0**-24)[:count]


def normal(
    seed: int | torch.Tensor, offset: int, count: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The first `count` standard normal values: two from each two uniform ones, by Box and Muller."""
    u = uniform(seed, offset, count + count % 2, dtype, device).double()
    radius, angle = torch.sqrt(-2 * torch.log(1 - u[::2])), 2 * math.pi * u[1::2]
    return torch.stack((radius * angle.cos(), radius * angle.sin()), dim=-1).flatten()[:count].to(dtype)


DISTRIBUTIONS = {"uniform": uniform, "normal": normal}
