"""How the types of element-wise operands combine: dtype promotion and broadcasting."""

from collections.abc import Sequence

import torch

from fusionfe.records.dtypes import Category, category, complex_dtype, wider
from fusionfe.records.program import ONE, Dim, Type


def promote(types: Sequence[Type]) -> torch.dtype:
    """The common dtype of some operands.

    Tensors with dims outrank 0-d tensors, which outrank scalars, and a lower tier counts only if its
    category is higher. Unlike in torch it then brings its own width, so Int times a Python float is Double.
    """
    tiers: dict[int, torch.dtype] = {}
    for type in types:
        tier = 2 if type.dims or type.is_reduced else int(type.is_tensor)
        pair = tiers.get(tier, type.dtype), type.dtype
        # Among integer scalars UInt64 wins, as in C, so that a constant from 2**63 on can meet any of them.
        is_unsigned = not tier and torch.uint64 in pair and max(map(category, pair)) is Category.INTEGER
        tiers[tier] = torch.uint64 if is_unsigned else wider(*pair)
    result, *higher_tiers = (tiers[tier] for tier in sorted(tiers))
    for dtype in higher_tiers:
        if category(dtype) >= category(result):
            result = dtype
        elif dtype.is_floating_point:
            result = complex_dtype(dtype)
    return result


def match_dims(dims: Sequence[Dim]) -> Dim:
    """The dim that results from lining up `dims`, of which those of size 1 stretch."""
    full = [dim for dim in dims if dim.size != 1]
    if not full:
        return ONE
    fixed = {dim.size for dim in full} - {-1}
    if len(fixed) > 1:
        raise RuntimeError(f"sizes {' and '.join(map(str, sorted(fixed)))} do not match and cannot broadcast")
    size = fixed.pop() if fixed else -1
    if all(dim.expanded for dim in full):
        return Dim.made(size, expanded=True)
    return Dim(size, size == -1 and all(dim.broadcast for dim in full))


def broadcast_dims(operands: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
    """The dims of an element-wise result. Ranks line up on the right."""
    rank = max(map(len, operands))
    return tuple(match_dims([dims[i] for dims in operands if len(dims) >= -i]) for i in range(-rank, 0))


def check_fits(source: Type, dest: Type) -> None:
    """Refuses a source that is already known not to broadcast to its destination."""
    pairs = zip(reversed(source.sizes), reversed(dest.sizes))
    if source.rank > dest.rank or any(size not in (1, -1, room) and room != -1 for size, room in pairs):
        raise RuntimeError(f"cannot write sizes {list(source.sizes)} into {list(dest.sizes)}")
