"""The sets of workloads: the main one, a second that looks for cliffs, and a third of other kinds of work."""

import re
from collections.abc import Sequence

import torch

from . import channel_norms, row_norms, simple, softmax
from .base import DropoutWorkload, Workload
from .functions import TorchFunction
from .ordering import ORDERING
from .products import PRODUCTS
from .quantization import QUANTIZATION
from .reuse import REUSE
from .third import THIRD

__all__ = [
    "MAIN",
    "SECOND",
    "SETS",
    "SWEEPS",
    "THIRD",
    "DropoutWorkload",
    "TorchFunction",
    "Workload",
    "select",
]

MAIN: list[Workload] = [
    simple.BiasGelu((16384, 4096), target=0.95),
    simple.SwiGlu((8192, 14336), target=0.98),
    simple.TransposeAdd((8192, 8192), target=0.98),
    simple.Rope((4, 32, 4096, 128), target=0.98),
    simple.AdamW((33554432,), target=0.98),
    simple.SumRows((16384, 8192), target=0.98),
    simple.SumColumns((16384, 8192), target=0.95),
    simple.SumAll((16384, 8192), target=0.95),
    softmax.Softmax((65536, 1024), target=0.98),
    softmax.Softmax((4096, 32768), target=0.95),
    softmax.Softmax((1024, 131072), target=0.92),
    softmax.CrossEntropy((8192, 50257), target=0.95),
    softmax.CrossEntropy((4096, 128256), target=0.95),
    row_norms.LayerNorm((65536, 768), target=0.98),
    row_norms.LayerNorm((16384, 8192), target=0.98),
    row_norms.LayerNorm((16384, 4099), target=0.80),
    row_norms.AddRmsNorm((16384, 4096), target=0.96),
    row_norms.DropoutAddLayerNorm((16384, 4096), target=0.80),
    row_norms.LayerNormBackward((65536, 768), target=0.88),
    row_norms.LayerNormBackward((16384, 4096), target=0.90),
    row_norms.LayerNormBackward((8192, 12288), target=0.86),
    channel_norms.BatchNormRelu((256, 64, 56, 56), target=0.78),
    channel_norms.BatchNormRelu((256, 256, 14, 14), target=0.72),
    channel_norms.BatchNormRelu((256, 2048, 7, 7), target=0.50),
    channel_norms.BatchNormBackward((256, 64, 56, 56), target=0.65),
    channel_norms.BatchNormBackward((256, 256, 14, 14), target=0.70),
    channel_norms.GroupNormSilu((32, 512, 64, 64), target=0.90),
    channel_norms.BatchNormRelu((256, 64, 56, 56), channels_last=True, target=0.68),
    channel_norms.BatchNormRelu((256, 256, 14, 14), channels_last=True, target=0.65),
    channel_norms.BatchNormRelu((256, 2048, 7, 7), channels_last=True, target=0.75),
    channel_norms.BatchNormBackward((256, 64, 56, 56), channels_last=True, target=0.62),
    channel_norms.BatchNormBackward((256, 256, 14, 14), channels_last=True, target=0.60),
    channel_norms.GroupNormSilu((32, 512, 64, 64), channels_last=True, target=0.80),
]

_ROW_FAMILIES: list[type[Workload]] = [
    softmax.Softmax,
    softmax.SoftmaxBackward,
    row_norms.LayerNorm,
    row_norms.LayerNormBackward,
    row_norms.RmsNorm,
    row_norms.RmsNormBackward,
]
_ROW_CASES = [
    ((1, 4096), torch.bfloat16),
    ((16, 4096), torch.bfloat16),
    ((512, 1600), torch.bfloat16),
    ((1048576, 8), torch.bfloat16),
    ((262144, 64), torch.bfloat16),
    ((8192, 5120), torch.bfloat16),
    ((8192, 5120), torch.float32),
    ((8192, 5120), torch.float16),
    ((4096, 18433), torch.bfloat16),
    ((16, 1048576), torch.bfloat16),
]
_BATCH_NORM_CASES = [
    ((64, 256, 56, 56), torch.bfloat16),
    ((64, 256, 56, 56), torch.float32),
    ((64, 512, 28, 28), torch.bfloat16),
    ((64, 1024, 14, 14), torch.bfloat16),
    ((64, 2048, 7, 7), torch.bfloat16),
    ((8, 24, 113, 113), torch.bfloat16),
    ((2, 64, 4, 4), torch.bfloat16),
]

SECOND: list[Workload] = [
    *(family(shape, dtype) for family in _ROW_FAMILIES for shape, dtype in _ROW_CASES),
    *(
        family(shape, dtype, channels_last)
        for family in (channel_norms.BatchNormAddRelu, channel_norms.BatchNormAddReluBackward)
        for channels_last in (False, True)
        for shape, dtype in _BATCH_NORM_CASES
    ),
    *(
        family(shape, channels_last=channels_last)
        for family in (channel_norms.GroupNormSilu, channel_norms.GroupNormSiluBackward)
        for channels_last in (False, True)
        for shape in [(2, 320, 64, 64), (16, 1280, 16, 16), (1, 128, 512, 512)]
    ),
    channel_norms.InstanceNorm((2, 32, 128, 128, 128)),
    channel_norms.InstanceNormBackward((2, 32, 128, 128, 128)),
    simple.BiasGeluBackward((16384, 3072)),
    *(
        family(shape)
        for family in (softmax.MeanCrossEntropy, softmax.MeanCrossEntropyBackward)
        for shape in [(4096, 50257), (16, 151936)]
    ),
    softmax.CausalSoftmaxDropout((8, 12, 1024, 1024)),
    simple.SumMiddle((64, 4096, 48)),
    simple.SumMiddle((4096, 3, 1024)),
]

SWEEPS = ("ordering", "products", "reuse")
"""The sets that vary one kind of work, and in which no row may lose to a peer."""

SETS = {
    "main": MAIN,
    "second": SECOND,
    "third": THIRD,
    "ordering": ORDERING,
    "products": PRODUCTS,
    "quantization": QUANTIZATION,
    "reuse": REUSE,
    "all": MAIN + SECOND + THIRD,
}


def select(filters: Sequence[str] = (), which: str = "all") -> list[Workload]:
    """A set's workloads whose name, such as `softmax/4096x32768`, has one of these regular expressions."""
    for pattern in filters:
        if not any(re.search(pattern, workload.name) for workload in SETS[which]):
            raise ValueError(f"no workload of the set {which!r} matches {pattern!r}")
    return [w for w in SETS[which] if not filters or any(re.search(pattern, w.name) for pattern in filters)]
