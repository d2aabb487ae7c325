"""How depthwise convolutions and their gradients become nodes. All others are library calls.

A *tap* is one position in the window. Each is one "fma" of a shifted view, by which later stages know it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionfe.ir import nodes
from fusionfe.ir.graph import Node, Read
from fusionfe.ir.index import ZERO, Index
from fusionfe.ir.nest import MOST_TAPS, TAP
from fusionfe.ir.nodes import apply, cast, constant, own_index, widened
from fusionfe.ir.op_lowerings import Site, lowers_aten
from fusionfe.ir.sizes import Shape, Size, ceil_div, exact_quotient, product, value_of
from fusionfe.records.program import Const, Ref

F32 = torch.float32


@dataclass(frozen=True)
class _Window:
    """Each has an entry for each dim after the channels."""

    sizes: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def taps(self) -> Iterator[list[Index]]:
        return ([ZERO + i for i in tap] for tap in itertools.product(*map(range, self.sizes)))

    def _shifts(self, tap: Sequence[Index]) -> list[Index]:
        return [i * step - before for i, step, before in zip(tap, self.dilation, self.padding)]

    def under(self, x: Node, shape: Shape, result: Sequence[Index], tap: Sequence[Index]) -> Node:
        """The element of the input that a tap gives to the result at this index."""
        pixel = [i * step + shift for i, step, shift in zip(result[2:], self.strides, self._shifts(tap))]
        return _or_zero(x, shape, [*result[:2], *pixel], [])

    def over(self, grad: Node, shape: Shape, tap: Sequence[Index]) -> Node:
        """The element of the result to which a tap gives each element of the input, if there is one."""
        here = own_index(shape)
        spans = [i - shift for i, shift in zip(here[2:], self._shifts(tap))]
        pixel = [span // step for span, step in zip(spans, self.strides)]
        return _or_zero(
            grad, shape, [*here[:2], *pixel], [s % step * -1 for s, step in zip(spans, self.strides)]
        )


def _or_zero(x: Node, shape: Shape, index: Sequence[Index], mask: list[Index]) -> Node:
    edges = [edge for i, size in zip(index[2:], x.shape[2:]) for edge in (i, i * -1 + (size - 1))]
    return widened(nodes.reindex(x, shape, index, mask + edges, constant(0, x.dtype)))


def _window(site: Site, image: Ref, weights: Ref, settings: Sequence[Any]) -> _Window | None:
    """Unless a library call is needed, or does as well."""
    strides, padding, dilation, transposed, _, groups = settings
    x, weight = map(site.scope.shapes.of, (image, weights))
    rank = len(weight) - 2
    if transposed.value or len(x) != len(weight) or site.dtype not in (torch.float16, torch.bfloat16, F32):
        return None
    if not all(isinstance(n, int) for n in (*strides, *padding, *dilation, groups)):
        return None
    if not 1 < groups == x[1] == weight[0] or not 1 < product(weight[2:]) <= MOST_TAPS or rank > 2:
        return None
    options = site.scope.options
    # For channels-last images cuDNN is nearly as fast, and takes one launch where we take two.
    smallest = options.launch_bytes // (2 if _has_channels_last(site.scope.in_memory(image)) else 8)
    if options.batch_invariant or site.dtype.itemsize * product(x) <= smallest:
        return None
    steps = (list(values) * (rank // len(values)) for values in (strides, padding, dilation))
    return _Window(list(map(int, weight[2:])), *steps)


def _has_channels_last(x: Read) -> bool:
    return x.layout.moving_dims()[-1:] == [1]


def _source(site: Site, operand: Ref, like: Read | None = None) -> Read:
    """In memory, with no dim expanded, and with the channels where `like` has them."""
    x = site.scope.in_memory(operand)
    is_last, rank = _has_channels_last(like or x), len(x.shape)
    if _has_channels_last(x) == is_last and not any(map(x.layout.is_expanded, range(rank))):
        return x
    return site.scope.in_memory(operand, [0, *range(2, rank), 1] if is_last else range(rank))


def _weighted(site: Site, weight: Ref, source: Read, terms: Sequence[tuple[list[Index], Node]]) -> Node:
    """Where threads lie along the channels, the weights are first copied so that they do too."""
    rank = len(source.shape)
    weights = site.scope.in_memory(weight, [*range(1, rank), 0] if _has_channels_last(source) else None)
    total = constant(0, F32)
    for tap, term in terms:
        factor = nodes.reindex(weights, term.shape, [own_index(term.shape)[1], ZERO, *tap])
        total = apply(TAP, term, widened(factor), total)
    return total


@lowers_aten("convolution")
def _convolution(site: Site, x: Ref, weight: Ref, bias: Ref | None, *settings: Any) -> list[Node]:
    shape = site.shape
    if not (window := _window(site, x, weight, settings)):
        return []
    source, here = _source(site, x), own_index(shape)
    total = _weighted(
        site, weight, source, [(t, window.under(source, shape, here, t)) for t in window.taps()]
    )
    if bias is None:
        return [total]
    return [apply("add", total, nodes.reindex(widened(cast(site.node(bias), site.dtype)), shape, here[1:2]))]


def _part(size: Size, most: float) -> int:
    """The largest power of two, up to `most`, that divides the size."""
    return next(n for n in (64, 32, 16, 8, 4, 2, 1) if n == 1 or (n <= most and exact_quotient(size, n)))


def _weight_gradient(site: Site, window: _Window, grad: Read, x: Read) -> Node:
    """In two steps: the sums over parts of the batch, each for one block, and then the sum of those."""
    images, channels, rows, *rest = grad.shape
    # A block has about 32 channels if they lie side by side, and otherwise a warp has one.
    blocks = value_of(images * channels) / (32 if _has_channels_last(grad) else 4)
    wanted = 3 * site.scope.options.target.sms
    together, bands = _part(images, blocks / wanted), int(min(wanted / blocks, value_of(rows) / 4))
    height: Size = rows
    if bands > 1:  # The last band may end early.
        height = 1 << (-(-value_of(rows) // bands) - 1).bit_length()
    shape = (images // together, ceil_div(rows, height) if bands > 1 else 1, channels, *window.sizes)
    shape += (together, height, *rest)
    group, band, channel, *others = own_index(shape)
    tap, (image, row, *columns) = others[: len(window.sizes)], others[len(window.sizes) :]
    result = [group * together + image, channel, band * height + row, *columns]
    terms = window.under(x, shape, result, tap), _or_zero(grad, shape, result, [])
    swept = tuple(range(3 + len(tap), len(shape)))
    total = nodes.reduced("sum", nodes.reduced("sum", apply(TAP, *terms, constant(0, F32)), swept), (0, 1))
    here = own_index(shape := (channels, 1, *window.sizes))
    return nodes.reindex(total, shape, [here[0], *here[2:]])


@lowers_aten("convolution_backward")
def _convolution_backward(site: Site, grad: Ref, x: Ref, weight: Ref, _: Any, *rest: Any) -> list[Node]:
    *settings, wanted = rest
    shape, window = site.scope.shapes.of(x), _window(site, x, weight, settings)
    declared = [bool(entry) for entry in site.record.args[3]]
    if not window or any(
        needed and not (isinstance(w, Const) and w.value) for needed, w in zip(declared, wanted)
    ):
        return []
    source, results = _source(site, grad), []
    if declared[0]:
        # Backwards, so that the taps go forwards through memory.
        terms = [(tap, window.over(source, shape, tap)) for tap in window.taps()]
        results.append(_weighted(site, weight, source, terms[::-1]))
    if declared[1]:
        results.append(_weight_gradient(site, window, source, _source(site, x, like=source)))
    if declared[2]:
        results.append(nodes.reduced("sum", widened(source), (0, *range(2, len(shape)))))
    return results
