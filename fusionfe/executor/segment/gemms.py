"""Takes a large product out of cuBLAS's hands, into the nest that reads its result."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fusionfe.executor.schedule.gemms import SLAB
from fusionfe.executor.schedule.heuristics.gemms import library_bytes
from fusionfe.executor.schedule.schedule import Infeasible
from fusionfe.executor.schedule.search import cost
from fusionfe.executor.segment.hazards import Step, races
from fusionfe.executor.segment.inline import with_affine_axes
from fusionfe.executor.segment.merge import Refusal
from fusionfe.ir.expr import Expr, Gemm, Load
from fusionfe.ir.graph import Call, View
from fusionfe.ir.index import ZERO, Axis, Index, at, offset, unflatten
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.nest import Nest, Store
from fusionfe.ir.sizes import Size, product, same, value_of
from fusionfe.options import CompilerOptions
from fusionfe.records.program import refs_in

_WITHOUT_BIAS = ("matmul", "aten.mm.default", "aten.bmm.default")
_BIAS_FIRST = ("aten.addmm.default", "aten.baddbmm.default")
_MOST_INSTRUCTIONS = 200  # of an epilogue
_MOST_ACCESSES = 8  # of full size
_STAYS_IN_L2 = 24 << 20  # A smaller result costs its reader next to nothing.
_LEAST_GAIN = 0.03  # of the product's time, since the prices are estimates


class Operands(NamedTuple):
    """Of `left @ right + bias`, with torch's broadcasting."""

    left: View
    right: View
    bias: View | None


def operands_of(step: Step, options: CompilerOptions) -> Operands | None:
    """If it is a library call for a product that could be generated."""
    # A kernel gives each SM a fixed share of the tiles, so it would take twice as long if one SM were held.
    is_allowed = options.target.arch == 90 and not (options.shared_gpu or options.batch_invariant)
    if not (options.fused_products and is_allowed):
        return None
    if (
        not isinstance(step, Call)
        or not step.record
        or step.name not in (*_WITHOUT_BIAS, *_BIAS_FIRST, "linear")
    ):
        return None
    args, keywords = step.record.args[1:3] if step.record.op == "aten" else (step.record.args, ())
    given = dict(zip(dict.fromkeys(refs_in(step.record.args)), step.arguments))
    views = [given.get(arg) for arg in args if arg is not None]
    (result,) = step.results
    if keywords or result.dtype not in (torch.float16, torch.bfloat16) or result.layout.numel == 0:
        return None
    plain = [
        view for view in views if isinstance(view, View) and view.dtype == result.dtype and not view.retyping
    ]
    if len(plain) < len(views):
        return None
    left, right, *bias = plain[1:] + plain[:1] if step.name in _BIAS_FIRST else plain
    if min(len(left.layout.shape), len(right.layout.shape)) < 2:
        return None
    if step.name == "linear":
        shape, strides = right.layout.shape[::-1], right.layout.strides[::-1]
        right = View(right.buffer, Layout(shape, strides, right.layout.offset))
    return Operands(left, right, bias[0] if bias else None)


def _element(view: View, index: list[Index]) -> Load:
    layout = view.layout
    own = [ZERO if size == 1 else i for size, i in zip(layout.shape[::-1], index[::-1])][::-1]
    return Load(view.dtype, view.buffer, offset(own, layout.strides, layout.offset), ())


def _product_at(load: Load, operands: Operands, depth: Axis) -> Gemm:
    layout = load.buffer.layout
    index, dims = [ZERO] * len(layout.shape), layout.moving_dims()
    for dim, digit in zip(dims, unflatten(load.offset, [layout.shape[dim] for dim in dims])):
        index[dim] = digit
    *batch, row, column = index
    left = _element(operands.left, [*batch, row, at(depth)])
    right = _element(operands.right, [*batch, at(depth), column])
    bias = _element(operands.bias, index) if operands.bias else None
    return Gemm(load.dtype, left, right, bias, depth, load.buffer)


def _cover(loads: list[Load], buffer: Buffer) -> bool:
    """Whether they take each element once, as one load of it all does, or one of each half."""
    first, *others = sorted((load.offset for load in loads), key=lambda index: value_of(index.constant))
    runs = [(step, axis.extent) for axis, step in first.terms.items() if isinstance(axis, Axis)]
    if len(others) > 1 or len(runs) < len(first.terms) or any((other - first).terms for other in others):
        return False
    runs += [((other - first).constant, 2) for other in others]
    covered: Size = 1
    for step, count in sorted(runs, key=lambda run: value_of(run[0])):
        if not same(step, covered):
            return False
        covered = covered * count
    return same(first.constant, 0) and same(covered, buffer.layout.numel)


def with_product(result: Buffer, operands: Operands, reader: Nest, is_needed: bool) -> Nest:
    """`reader`, which computes what it loaded of `result`. It stores that too if it `is_needed` elsewhere."""
    loads = [load for load in reader.loads if load.buffer is result]
    if not set(loads).isdisjoint(x for gemm in reader.gemms for x in gemm.operands):
        raise Refusal("one product needs all of the other's results")
    if any(load.mask or load.operands for load in loads) or not same(result.layout.span, result.layout.numel):
        raise Refusal("the product's result is padded or gathered")
    if is_needed and not _cover(loads, result):
        raise Refusal("only a part of the product's result is read here")
    length = operands.left.layout.shape[-1]
    if length <= 1:
        raise Refusal("the product has nothing to add up")
    depth = next((gemm.axis for gemm in reader.gemms if same(gemm.axis.extent, length)), Axis(length, "k"))
    products: dict[Expr, Expr] = {load: _product_at(load, operands, depth) for load in loads}
    nest = reader.rewritten(reader.axes, {}, lambda e: products.get(e, e))
    stores = [Store(result, load.offset, products[load]) for load in loads if is_needed]
    nest = with_affine_axes(Nest(nest.axes, (*stores, *nest.stores)))
    if races(nest):
        raise Refusal("a thread would overwrite an input that another still reads")
    if nest.instructions > _MOST_INSTRUCTIONS or len(nest.large) > _MOST_ACCESSES:
        raise Refusal("the kernel would be too large")
    return nest


def check_gain(
    result: Buffer, operands: Operands, reader: Nest, nest: Nest, options: CompilerOptions
) -> None:
    """Refuses the joined `nest` unless it can run, and is faster than the library call and `reader`."""
    try:
        joined = cost(nest, options)
    except Infeasible as reason:
        raise Refusal(str(reason)) from None
    if not options.prices_products:
        return
    # This is the one guard, so that symbolic sizes which become small get cuBLAS again.
    if product(axis.extent for axis in nest.axes) < 4 * SLAB * SLAB * options.target.sms:
        raise Refusal("the product has too few tiles to fill the GPU")
    flops = 2 * value_of(result.layout.numel * operands.left.layout.shape[-1])
    moved = sum(Buffer(view.dtype, view.layout).nbytes for view in filter(None, operands)) + result.nbytes
    library = library_bytes(flops, moved, options)
    apart = cost(reader, options) - result.nbytes * (result.nbytes < _STAYS_IN_L2)
    if joined > apart + (1 - _LEAST_GAIN) * library:
        raise Refusal("cuBLAS and a kernel of its own are faster")
