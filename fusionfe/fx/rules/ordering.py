"""Scans and sorts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusionfe.fx.editing import outputs
from fusionfe.fx.rules.table import Result, rule, rule_for
from fusionfe.fx.traced import Size, arguments, is_random, op_name, same, same_shape, traced, widened
from fusionfe.fx.values import Value, replaced


def _is_trivial(x: Value) -> bool:
    return not x.ndim or any(same(size, 0) for size in x.shape)


def _cumulative(op: str, out: Result, x: Value, dim: int, **_: Any) -> Value:
    x = (x if x.traced.dtype == out.dtype else x.rounded().to(out.dtype)).wide()
    return x if _is_trivial(x) else x.copied(op, x.shape, dim)


def _scanned(combine: Any, operands: list[Value], dim: int) -> list[Value]:
    recorder = operands[0].recorder
    handles = recorder.ops.associative_scan(combine, [x.handle for x in operands], dim)
    return [Value(recorder, handle, x.shape, x.dtype) for handle, x in zip(handles, operands)]


def _running_extreme(op: str, test: str, out: Result, x: Value, dim: int) -> list[Value]:
    """The last of equal elements gives the index, and so does the last NaN."""
    if _is_trivial(x):
        return [x, out.recorder.full(x.shape, 0, torch.int64)]
    ops, x, dim = out.recorder.ops, x.rounded().wide(), dim % x.ndim
    is_short = isinstance(x.shape[dim], int) and x.shape[dim] < 2**31
    places = out.recorder.iota(x.shape[dim], torch.int32 if is_short else torch.int64)

    def combine(earlier: Any, later: Any) -> list[Any]:
        wins = ops.logical_or(getattr(ops, test)(later[0], earlier[0]), ops.ne(later[0], later[0]))
        return [ops.where(wins, b, a) for a, b in zip(earlier, later)]

    # Where the indices are not used, the plain scan is all that remains.
    return [x.copied(op, x.shape, dim), _scanned(combine, [x, places.broadcast(x.shape, [dim])], dim)[1]]


rule("aten.cumsum.default")(functools.partial(_cumulative, "cumsum"))
rule("aten.cumprod.default")(functools.partial(_cumulative, "cumprod"))
rule("aten.cummax.default")(functools.partial(_running_extreme, "cummax", "ge"))
rule("aten.cummin.default")(functools.partial(_running_extreme, "cummin", "le"))


@rule("aten.logcumsumexp.default")
def _logcumsumexp(out: Result, x: Value, dim: int) -> Value:
    """It carries the maximum and the sum relative to that, which needs one exponential a step."""
    if _is_trivial(x):
        return x
    ops, x = out.recorder.ops, x.wide()

    def combine(earlier: Any, later: Any) -> list[Any]:
        (a, a_sum), (b, b_sum) = earlier, later
        scale = ops.where(ops.eq(a, b), 1.0, ops.exp(-ops.abs(a - b)))
        return [ops.maximum(a, b), ops.where(a > b, a_sum + b_sum * scale, a_sum * scale + b_sum)]

    peak, total = _scanned(combine, [x, out.recorder.full(x.shape, 1, x.dtype)], dim)
    return peak + total.map("log")


_ALSO_ELEMENTWISE = {"aten._to_copy", "aten.clone", "aten.scalar_tensor", "prims.convert_element_type"}
_ALSO_ELEMENTWISE |= {"aten.full", "aten.full_like", "aten.zeros_like"}


def _is_elementwise(node: Node) -> bool:
    found, like = rule_for(node.target), traced(node)
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not found or is_random(node.target) or not (is_tagged or op_name(node) in _ALSO_ELEMENTWISE):
        return False
    if not isinstance(like, torch.Tensor) or like.is_complex():
        return False
    args, kwargs = arguments(node)
    return not (found.unless and found.unless(*args, **kwargs))


def _cannot_combine(body: GraphModule, xs: Sequence[torch.Tensor], extra: Sequence[Any]) -> str | None:
    if extra or not all(same_shape(x.shape, xs[0].shape) for x in xs):
        return "its function takes more than elements of tensors of one shape"
    inner = (node for node in body.graph.nodes if node.op not in ("placeholder", "output"))
    return None if all(map(_is_elementwise, inner)) else "its function is not made of element-wise ops"


@rule("higher_order.associative_scan", unless=_cannot_combine)
def _associative_scan(out: Result, body: GraphModule, xs: Sequence[Value], _: Any) -> list[Value]:
    """The body was traced on slices. Here its rules are applied to single elements."""
    recorder = out.recorder

    def combine(earlier: Any, later: Any) -> list[Any]:
        values: dict[Node, Value] = {}
        given = iter([*earlier, *later])
        for node in list(body.graph.nodes)[:-1]:
            like = traced(node)
            if found := rule_for(node.target):
                args, kwargs = arguments(node, values.__getitem__)
                element = torch.empty((), dtype=like.dtype, device="meta")
                handle = (
                    found.lower(Result(recorder, element), *args, **kwargs).to(widened(like.dtype)).handle
                )
            else:
                handle = next(given)
            values[node] = Value(recorder, handle, (), widened(like.dtype))
            values[node].traced = like
        return [values[node].handle for node in outputs(body.graph)]

    return _scanned(combine, [x.wide() for x in xs], 0)


def _with_indices(x: Value, handles: Any, shape: Any) -> list[Value]:
    return [Value(x.recorder, handle, shape, dtype) for handle, dtype in zip(handles, (x.dtype, torch.int64))]


@rule("aten.sort.default aten.sort.stable")
def _sort(out: Result, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Value]:
    x = x.rounded()
    return _with_indices(x, out.recorder.ops.sort(x.handle, dim, bool(descending), bool(stable)), x.shape)


@rule("aten.topk.default", unless=lambda x, *_, **__: None if x.ndim else "it selects from a single element")
def _topk(
    out: Result, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    x, recorder = x.rounded(), out.recorder
    handles = recorder.ops.topk(x.handle, recorder.scalar(k), dim, bool(largest), bool(sorted))
    return _with_indices(x, handles, replaced(x.shape, dim, k))
