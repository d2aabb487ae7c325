"""Nodes that take bits as another dtype, and those that convert to and from packed fp4."""

from collections.abc import Sequence

import torch

from fusionfe.ir.graph import Map, Node
from fusionfe.ir.index import Index
from fusionfe.ir.nodes import apply, cast, own_index, position, reindex
from fusionfe.ir.sizes import Shape
from fusionfe.records.dtypes import FP4, INTEGER_OF_SIZE, is_narrow


def _carrier(dtype: torch.dtype) -> torch.dtype:
    """Kernels compute with narrow floats as float32, so their bits go through integers."""
    return INTEGER_OF_SIZE[dtype.itemsize] if is_narrow(dtype) else dtype


def _as(node: Node, dtype: torch.dtype) -> Node:
    if isinstance(node, Map) and node.name == "bitcast" and node.dtype != torch.bool:
        node = node.inputs[0] if node.inputs[0].dtype == dtype else node
    return node if node.dtype == dtype else apply("bitcast", node, dtype=dtype)


def bitcast(node: Node, dtype: torch.dtype) -> Node:
    """To a dtype of the same width."""
    return node if node.dtype == dtype else _as(_as(_as(node, _carrier(node.dtype)), _carrier(dtype)), dtype)


def joined(pieces: Sequence[Node], dtype: torch.dtype) -> Node:
    """The element that the pieces make when they lie side by side in memory."""
    carried = (bitcast(piece, _carrier(piece.dtype)) for piece in pieces)
    return bitcast(apply("join_bits", *carried, dtype=_carrier(dtype)), dtype)


def piece(node: Node, which: Index, dtype: torch.dtype) -> Node:
    """One of the elements of a narrower dtype that each of the node's consists of."""
    number = cast(position(node.shape, which), torch.int32)
    return bitcast(
        apply("piece_of", bitcast(node, _carrier(node.dtype)), number, dtype=_carrier(dtype)), dtype
    )


def to_fp4(node: Node, shape: Shape) -> Node:
    *outer, last = own_index(shape)
    pair = (reindex(cast(node, torch.float32), shape, [*outer, last * 2 + k]) for k in range(2))
    return bitcast(apply("pack_fp4", *pair, dtype=torch.uint8), FP4)


def from_fp4(node: Node, shape: Shape) -> Node:
    *outer, last = own_index(shape)
    pairs = bitcast(reindex(node, shape, [*outer, last // 2]), torch.uint8)
    return apply("unpack_fp4", pairs, cast(position(shape, last % 2), torch.int32), dtype=torch.float32)
