"""Recognises a list of values that is laid out like an earlier one, with no Python loop over them."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionfe import torch_private
from fusionfe.ir.layout import VECTOR_BYTES

Addresses = tuple[int, ...]
_LOW_ADDRESS = 0xFFFFFFFF


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `operator.itemgetter`, but it always gives a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    if not positions:
        return lambda values: ()
    (position,) = positions
    return lambda values: (values[position],)


def is_number(x: object) -> bool:
    return type(x) in (bool, int, float)


def is_plain_tensor(x: Any) -> bool:
    """Whether its layout and the bytes at its address are all there is to it."""
    return (
        torch_private.has_strides(x)
        and not torch_private.overrides_ops(type(x))
        and not (x.is_neg() or x.is_conj() or x.is_meta or x.is_quantized or torch_private.is_zero_tensor(x))
    )


class Layouts:
    """The types, dtypes, devices, sizes, strides and alignments of the plain tensors among some values."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.positions = [position for position, x in enumerate(values) if is_plain_tensor(x)]
        self.in_memory = [position for position in self.positions if values[position].numel()]
        self._count = len(values)
        # A checker says no to a tensor that it is given twice, so each occurrence goes to another.
        seen: Counter[int] = Counter()
        groups: dict[int, list[int]] = {}
        for position in self.positions:
            seen[id(values[position])] += 1
            groups.setdefault(seen[id(values[position])], []).append(position)
        self._checkers = [
            (torch_private.tensor_checker(pick(values)), pick) for pick in map(picker, list(groups.values()))
        ]
        self._pick = picker(self.in_memory)
        self._latest = tuple(map(torch.Tensor.data_ptr, self._pick(values)))
        self._alignments = self._alignments_of(values, self._latest)

    def match(self, values: Sequence[Any]) -> Addresses | None:
        """If the values are alike, the addresses of those `in_memory`."""
        if len(values) != self._count:
            return None
        for check, pick in self._checkers:
            if not check(*pick(values)):
                return None
        addresses = tuple(map(torch.Tensor.data_ptr, self._pick(values)))
        if addresses != self._latest:
            is_usual = (
                min(addresses) > _LOW_ADDRESS and not functools.reduce(operator.or_, addresses) % VECTOR_BYTES
            )
            if self._alignments != ([] if is_usual else self._alignments_of(values, addresses)):
                return None
            self._latest = addresses
        return addresses

    def _alignments_of(self, values: Sequence[Any], addresses: Addresses) -> list[int]:
        """Empty if all are aligned."""
        # A tensor whose storage has been freed has its offset for an address.
        found = [
            address % VECTOR_BYTES if address > _LOW_ADDRESS or x.untyped_storage().nbytes() else -1
            for address, x in zip(addresses, self._pick(values))
        ]
        return found if any(found) else []
