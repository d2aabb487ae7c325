"""Quantisation by blocks, recorded as the simpler ops that it is made of."""

import functools
from typing import Any

import torch

from fusionfe.records import fp4
from fusionfe.records.arguments import atomic_call, flag, integer
from fusionfe.records.dtypes import DataType, to_data_type
from fusionfe.records.handles import Tensor
from fusionfe.records.ops.indexing import IndexingOps
from fusionfe.records.scaled_products import TILE

_BLOCK_SIZES = {DataType.Float4_e2m1fn_x2: 16, DataType.Float8_e4m3fn: 32}
_LARGEST_FP8 = 448.0


class QuantizationOps(IndexingOps):
    @atomic_call
    def nv_block_quantize(
        self,
        input: Tensor,
        global_scale: Tensor | None = None,
        swizzle_block_scales: bool = False,
        block_size: int = 16,
        dtype: DataType | torch.dtype = DataType.Float4_e2m1fn,
    ) -> tuple[Tensor, Tensor]:
        """The values and scales of blocks along the last dim: NVFP4, or with Float8_e4m3fn MXFP8."""
        self._recorder.tensor(input, "input")
        self._recorder.optional_tensor(global_scale, "global_scale")
        dtype, swizzles = to_data_type(dtype), flag(swizzle_block_scales, "swizzle_block_scales")
        if input.dtype() not in (DataType.Float, DataType.Half, DataType.BFloat16) or not input.ndim:
            raise RuntimeError(
                f"the input must have dims, and be Float, Half or BFloat16, got {input.dtype()}"
            )
        if dtype not in _BLOCK_SIZES:
            raise RuntimeError(f"dtype must be Float4_e2m1fn or Float8_e4m3fn, got {dtype}")
        if integer(block_size, "block_size") != _BLOCK_SIZES[dtype]:
            raise RuntimeError(f"the block size of {dtype} must be {_BLOCK_SIZES[dtype]}, got {block_size}")
        if dtype is DataType.Float8_e4m3fn and (global_scale is not None or swizzles):
            raise RuntimeError("MXFP8 takes no global scale and no swizzle")
        if global_scale is not None and (global_scale.ndim or global_scale.dtype() is not DataType.Float):
            raise RuntimeError("global_scale must be a 0-d tensor of DataType.Float")
        if (width := input.type.sizes[-1]) != -1 and width % block_size:
            raise RuntimeError(f"the last dim must be a multiple of {block_size}, but has size {width}")

        *rows, columns = sizes = self._sizes(input)
        count = columns // block_size if isinstance(columns, int) else self.floordiv(columns, block_size)
        blocks = self.cast(self.reshape(input, [*rows, count, block_size]), DataType.Float)
        largest = self.max(self.abs(blocks), [-1], keepdim=True)
        if dtype is DataType.Float8_e4m3fn:
            scales = self._power_above(self.truediv(largest, _LARGEST_FP8))
            values = self.clamp(self.mul(blocks, self.reciprocal(scales)), -_LARGEST_FP8, _LARGEST_FP8)
        else:
            wanted = self.truediv(largest, fp4.MAGNITUDES[-1])
            wanted = wanted if global_scale is None else self.mul(wanted, global_scale)
            scales = self.cast(self.minimum(wanted, _LARGEST_FP8), DataType.Float8_e4m3fn)
            factor = self.truediv(1.0 if global_scale is None else global_scale, scales)
            values = self.mul(blocks, self.where(self.eq(scales, 0.0), 0.0, factor))
        scales = self.stride_order(self.reshape(scales, [*rows, count]), [])
        values = self.stride_order(self.cast(self.reshape(values, sizes), dtype), [])
        return values, self._swizzled(scales) if swizzles else scales

    def _sizes(self, x: Tensor) -> list[Any]:
        return [self.size(x, dim) if size == -1 else size for dim, size in enumerate(x.type.sizes)]

    def _power_above(self, x: Tensor) -> Tensor:
        """The least e8m0 that is not below a Float magnitude, or else the greatest."""
        bits = self.bitcast(x, DataType.Int32)
        exponent = self.minimum(self.bitwise_right_shift(self.add(bits, (1 << 23) - 1), 23), 254)
        exponent = self.where(self.isnan(x), 255, self.where(self.le(x, 2.0**-127), 0, exponent))
        return self.bitcast(self.cast(exponent, DataType.UInt8), DataType.Float8_e8m0fnu)

    def _swizzled(self, scales: Tensor) -> Tensor:
        """Padded to whole tiles, which lie one after the other. In each, rows 32 apart are neighbours."""
        *outer, columns = self._sizes(scales)
        rows = functools.reduce(self.mul, outer, 1)
        down, across = (self.floordiv(self.add(size, n - 1), n) for size, n in zip((rows, columns), TILE))
        whole = [self.mul(down, TILE[0]), self.mul(across, TILE[1])]
        widths = [0, self.sub(whole[1], columns), 0, self.sub(whole[0], rows)]
        tiles = self.reshape(
            self.pad(self.reshape(scales, [rows, columns]), widths), [down, 4, 32, across, 4]
        )
        return self.reshape(self.permute(tiles, [0, 3, 2, 1, 4]), whole)
