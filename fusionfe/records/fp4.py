"""Conversions to and from packed fp4 in ATen, which has none. They go by the table of codes."""

import torch

from fusionfe.records.dtypes import FP4, convert_tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""Of the codes 0 to 7. The codes 8 to 15 are their negatives."""


def packed(x: torch.Tensor) -> torch.Tensor:
    """The nearest values, with ties to the even code. NaN becomes 6, as the hardware makes it."""
    x = convert_tensor(x, torch.float32).nan_to_num(MAGNITUDES[-1])
    size, codes = x.abs(), x.signbit().to(torch.uint8) * 8
    for code in range(1, len(MAGNITUDES)):
        tie = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes = codes + (size > tie if code % 2 else size >= tie)
    return (codes[..., ::2] + codes[..., 1::2] * 16).view(FP4)


def unpacked(x: torch.Tensor) -> torch.Tensor:
    """In float32."""
    pairs = x.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    size = torch.zeros_like(codes, dtype=torch.float32)
    for code, magnitude in enumerate(MAGNITUDES):
        size = size.masked_fill((codes & 7) == code, magnitude)
    return torch.where(codes < 8, size, -size)
