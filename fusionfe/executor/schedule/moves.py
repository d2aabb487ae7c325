"""Narrow floats that are only moved travel as integers. That needs no conversion, and keeps every NaN."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from fusionfe.ir.expr import Expr, Load, Op
from fusionfe.ir.nest import Nest, Store
from fusionfe.records.dtypes import INTEGER_OF_SIZE, is_narrow


def _is(e: Expr, name: str) -> bool:
    return isinstance(e, Op) and e.name == name


def _bits_finder() -> Callable[[Expr, torch.dtype], Expr | None]:
    @functools.cache
    def moved_bits(e: Expr, dtype: torch.dtype) -> Expr | None:
        """The bits of the value in `dtype`, if some of them are at hand without a conversion."""
        integer = INTEGER_OF_SIZE[dtype.itemsize]
        if isinstance(e, Load) and e.dtype == dtype:
            return Load(integer, e.buffer, e.offset, e.mask)
        if _is(e, "bitcast") and e.dtype == dtype:
            return e.operands[0]
        if _is(e, "cast") and {e.dtype, e.operands[0].dtype} == {dtype, torch.float32}:
            return moved_bits(e.operands[0], dtype)
        if not _is(e, "where") or not any(found := [moved_bits(x, dtype) for x in e.operands[1:]]):
            return None
        rounded = (x if x.dtype == dtype else Op(dtype, "cast", (x,)) for x in e.operands[1:])
        choices = (bits or Op(integer, "bitcast", (x,)) for bits, x in zip(found, rounded))
        return Op(integer, "where", (e.operands[0], *choices))

    return moved_bits


def with_moves_as_bits(nest: Nest) -> Nest:
    """A load or a store then has an integer value of its buffer's width.

    Converting 16-bit floats costs little, so those change only in a nest that looks at bits.
    """
    has_bitcast = any(_is(e, "bitcast") for e in nest.exprs)

    def is_wanted(store: Store) -> bool:
        dtype = store.buffer.dtype
        return is_narrow(dtype) and not store.combine and (has_bitcast or dtype.itemsize == 1)

    moved_bits = _bits_finder()

    def without_conversion(e: Expr) -> Expr:
        is_narrowed = _is(e, "bitcast") and is_narrow(e.operands[0].dtype)
        return (is_narrowed and moved_bits(e.operands[0], e.operands[0].dtype)) or e

    if has_bitcast:
        nest = nest.rewritten(nest.axes, {}, without_conversion)
    stores = tuple(
        replace(store, value=bits)
        if is_wanted(store) and (bits := moved_bits(store.value, store.buffer.dtype))
        else store
        for store in nest.stores
    )
    return nest if stores == nest.stores else Nest(nest.axes, stores)
