"""The dtypes that a traced op may have inside a definition."""

import torch
from torch.fx import Node

from fusionfe.fx.traced import is_view, op_name
from fusionfe.records.dtypes import FP4

SCALED_PRODUCTS = {
    f"aten._scaled_{name}{version}" for name in ("mm", "grouped_mm") for version in ("", "_v2")
}

_PLAIN = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PLAIN |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}

_COPIES = "cat clone copy_ embedding flip gather index _unsafe_index index_select lift_fresh_copy repeat rev"
_MOVES = f"""{_COPIES} constant_pad_nd convert_element_type copy copy_to _to_copy where
    diagonal_scatter select_scatter slice_scatter index_copy index_put _unsafe_index_put
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided fill full full_like
    scalar_tensor _efficientzerotensor new_zeros zero zeros zeros_like"""
_ARITHMETIC = """abs add angle complex conj_physical _conj_physical div mul neg polar pow reciprocal rsub sub
    true_divide acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 rsqrt sigmoid
    sin sinh sqrt tan tanh eq ne isfinite isinf isnan any mean prod sum index_add scatter_add"""


def _ops(names: str) -> set[str]:
    return {f"{namespace}.{name}" for name in names.split() for namespace in ("aten", "prims")}


# torch has no arithmetic on 8-bit floats, and cannot even convert fp4.
_OPS = {
    FP4: _ops(_COPIES) | SCALED_PRODUCTS,
    **dict.fromkeys(
        (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu), _ops(_MOVES) | SCALED_PRODUCTS
    ),
    **dict.fromkeys((torch.complex64, torch.complex128), _ops(_MOVES) | _ops(_ARITHMETIC)),
}


def allows(node: Node, dtype: torch.dtype) -> bool:
    if dtype not in _OPS:
        return dtype in _PLAIN
    name = op_name(node)
    accumulates = name.endswith("index_put") and any(node.args[3:])
    takes_any = is_view(node.target) or name.startswith("fusionfe.")  # A definition has checked its own.
    return takes_any or (name in _OPS[dtype] and (dtype.is_complex or not accumulates))
