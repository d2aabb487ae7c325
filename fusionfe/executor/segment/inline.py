"""Turns each anchor and each effect into a nest of its own, by inlining down to the anchors below it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from fusionfe.executor.segment.anchors import choose_anchors
from fusionfe.ir.dag import post_order
from fusionfe.ir.expr import (
    Clamped,
    Expr,
    Field,
    Folded,
    Holds,
    Load,
    Mask,
    Op,
    Ordered,
    Position,
    Reduced,
    RowOp,
    RowResult,
    literal,
    rewrite,
    walk,
)
from fusionfe.ir.graph import (
    Along,
    Call,
    Formula,
    Graph,
    Initial,
    Map,
    Node,
    Part,
    Ranges,
    Read,
    Reduce,
    Reindex,
    Scatter,
    Segments,
    Stored,
)
from fusionfe.ir.index import (
    ZERO,
    Axis,
    Div,
    Index,
    Loaded,
    Mod,
    at,
    axes_over,
    dimensions,
    flatten,
    offset,
    open_conditions,
)
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.nest import Nest, Store, memory_order, points
from fusionfe.ir.reduction_order import dims_in_order
from fusionfe.ir.sizes import exact_quotient, value_of
from fusionfe.options import CompilerOptions
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

_Element = tuple[Node, tuple[Index, ...], Mask]


@dataclass
class _Inliner:
    homes: dict[Node, Buffer] = field(default_factory=dict)

    def element(self, node: Node, index: Sequence[Index]) -> Expr:
        root: _Element = (node, tuple(index), ())
        done: dict[_Element, Expr] = {}
        stack = [root]
        while stack:
            result = done.get(stack[-1]) or self._step(stack[-1], done)
            if isinstance(result, Expr):
                done[stack.pop()] = result
            else:
                stack += result
        return done[root]

    def _step(self, element: _Element, done: dict[_Element, Expr]) -> Expr | list[_Element]:
        """The element's expression, or the elements that it needs first."""
        node, index, mask = element

        def beside(operand: Node) -> _Element:
            return (operand, index, mask) if operand.shape else (operand, (), ())

        def load(buffer: Buffer, layout: Layout) -> Expr:
            return Load(node.dtype, buffer, offset(index, layout.strides, layout.offset), mask)

        if node in self.homes:
            return load(self.homes[node], self.homes[node].layout)
        if isinstance(node, Read):
            return load(node.buffer, node.layout)
        if isinstance(node, Map):
            inputs = [beside(operand) for operand in node.inputs]
            missing = [e for e in inputs if e not in done]
            return missing or Op(node.dtype, node.name, tuple(done[e] for e in inputs))
        here = dict(zip(dimensions(node.shape), index))
        if isinstance(node, Formula):
            return rewrite([node.value], here)[node.value] if node.value.axes else node.value

        assert isinstance(node, Reindex)
        if missing := [e for e in map(beside, node.gathered) if e not in done]:
            return missing

        def clamped(atom: Loaded) -> Loaded:
            return Loaded(Clamped(torch.int64, done[beside(atom.value)], atom.extent, mask), atom.extent)

        conditions = open_conditions(condition.substitute(here) for condition in node.mask)
        branches = []
        if conditions is not None:
            inner = tuple(i.substitute(here, clamped) for i in node.index)
            branches.append((node.source, inner, tuple(dict.fromkeys(mask + conditions))))
        if conditions != () and node.otherwise:
            branches.append(beside(node.otherwise))
        if missing := [e for e in branches if e not in done]:
            return missing
        if conditions and node.otherwise:
            return Op(node.dtype, "where", (Holds(torch.bool, conditions), *(done[e] for e in branches)))
        return done[branches[0]] if branches else literal(0, node.dtype)

    def segments(self, node: Segments, index: Sequence[Index]) -> Expr:
        folds, combine = (
            (self._folded(node.kind, term, index) for term in node.terms),
            REDUCTION_KINDS[node.kind].combine,
        )
        return functools.reduce(lambda a, b: Op(node.dtype, str(combine), (a, b)), folds)

    def _folded(self, kind: str, node: Ranges, index: Sequence[Index]) -> Expr:
        start, end, *gap = (self.element(bound, index[:1]) for bound in node.bounds)
        length, dtype = (node.order or node.source).shape[0], start.dtype
        axis = Axis(length, "j")
        place: Expr
        place, count = (
            Op(dtype, "add", (start, Position(dtype, Index({axis: 1})))),
            Op(dtype, "sub", (end, start)),
        )
        if gap:
            width = Op(dtype, "sub", (gap[1], gap[0]))
            is_before = Op(torch.bool, "lt", (place, gap[0]))
            place = Op(dtype, "where", (is_before, place, Op(dtype, "add", (place, width))))
            count = Op(dtype, "sub", (count, width))
        if node.order:
            place = self.element(node.order, [at(Loaded(place, length))])
            place = place if place.dtype == dtype else Op(dtype, "cast", (place,))
        value = self.element(node.source, [at(Loaded(place, node.source.shape[0])), *index[1:]])
        return Folded(value.dtype, kind, value, axis, count)

    def scatter(self, node: Scatter, buffer: Buffer) -> Nest:
        """An index out of range is reported, and stores nothing."""
        axes = axes_over(node.index.shape)
        index, size = [at(axis) for axis in axes], node.shape[node.dim]
        chosen, ends = self.element(node.index, index), (Position(torch.int64, ZERO + n) for n in (0, size))
        tests: list[Expr] = [Op(torch.bool, name, (chosen, end)) for name, end in zip(("ge", "lt"), ends)]
        tests += [self.element(node.keep, index)] if node.keep else []
        place = [
            *index[: node.dim],
            at(Loaded(Clamped(torch.int64, chosen, size, ()), size)),
            *index[node.dim + 1 :],
        ]
        store = Store(
            buffer,
            offset(place, buffer.layout.strides, buffer.layout.offset),
            self.element(node.source, index),
            tuple(at(Loaded(test, 2)) - 1 for test in tests),
            node.combine,
            node.is_atomic,
            flatten(index, node.index.shape),
        )
        return with_affine_axes(Nest(tuple(axis for axis in axes if axis.extent != 1), (store,)))


def _nest(
    axes: list[Axis], kept: list[Axis], results: list[tuple[Expr, Buffer | Node]], mask: Mask = ()
) -> Nest:
    """A nest that stores each result over the `kept` axes, in its buffer or in a temporary for its node."""
    live = [axis for axis in axes if axis.extent != 1]
    stores = []
    for value, buffer in results:
        if isinstance(buffer, Node):
            order = memory_order(live, [e for e in walk([value]) if isinstance(e, Load)])
            dims = [kept.index(axis) for axis in order if axis in kept and axis in value.axes]
            buffer = Stored(value.dtype, Layout.dense(buffer.shape, dims), buffer)
        stores.append(
            Store(buffer, offset(map(at, kept), buffer.layout.strides, buffer.layout.offset), value, mask)
        )
    used = frozenset().union(*(store.axes for store in stores))
    return with_affine_axes(
        Nest(tuple(axis for axis in live if axis in used or axis not in kept), tuple(stores))
    )


def with_affine_axes(nest: Nest) -> Nest:
    while (split := _affine_split(nest)) is not None:
        nest = split
    return nest


def _affine_split(nest: Nest) -> Nest | None:
    """The nest with one axis split in two so that a division goes away, if there is such an axis."""
    for atom in (atom for load in nest.loads for atom in load.offset.atoms()):
        if isinstance(atom, Div | Mod):
            for axis, c in atom.of.terms.items():
                inner = exact_quotient(atom.by, c)
                if (
                    axis not in nest.axes
                    or not isinstance(axis, Axis)
                    or inner is None
                    or value_of(inner) <= 1
                ):
                    continue
                outer = exact_quotient(axis.extent, inner)
                if outer is not None and value_of(outer) > 1:
                    high, low = Axis(outer), Axis(inner)
                    axes = [new for old in nest.axes for new in ((high, low) if old is axis else (old,))]
                    return nest.rewritten(axes, {axis: at(high) * inner + at(low)})
    return None


def _in_two_steps(nest: Nest, totals: set[Buffer], options: CompilerOptions) -> list[Nest]:
    """A reduction over many rows that uses each row's own total first reduces each row.

    That step can join the kernel that makes the totals, as a loss joins its softmax.
    """
    if not nest.reductions or nest.nbytes < options.launch_bytes or options.batch_invariant:
        return [nest]
    (state,), store = nest.reductions, nest.stores[0]
    missing = (frozenset(nest.axes) - load.axes for load in nest.loads if load.buffer in totals)
    row = next((axes for axes in missing if axes < state.over and points(axes) >= options.shortest_row), None)
    if row is None or not REDUCTION_KINDS[state.kind].combine:
        return [nest]
    assert isinstance(store.buffer, Stored)
    rest = tuple(axis for axis in nest.order if axis not in row)
    buffer = Stored(state.dtype, Layout.dense(tuple(axis.extent for axis in rest)), store.buffer.source)
    place = offset(map(at, rest), buffer.layout.strides)

    def total(value: Expr, over: frozenset[Axis]) -> Expr:
        return Field(state.dtype, Reduced(state.dtype, state.kind, (value,), over), "value")

    first = Nest(nest.axes, (Store(buffer, place, total(state.inputs[0], row)),))
    value = total(Load(state.dtype, buffer, place, ()), state.over - row)
    own = [Axis(axis.extent) for axis in rest]
    return [first, Nest(rest, (replace(store, value=value),)).rewritten(own, dict(zip(rest, map(at, own))))]


def initial_steps(graph: Graph, options: CompilerOptions) -> list[Nest | Call]:
    """In an order in which they could run."""
    effects = [e for e in graph.effects if isinstance(e, Call) or e.layout.numel != 0]
    roots = [e.source for e in effects if not isinstance(e, Call)]
    nodes = post_order(roots, lambda node: node.operands)
    stored = {e.source: e for e in reversed(effects) if isinstance(e, Stored) and not e.sealed}
    anchors = choose_anchors(nodes, roots, stored)
    parts: dict[Node, list[Part]] = {}
    for node in nodes:
        if isinstance(node, Part):
            parts.setdefault(node.state, []).append(node)

    inliner = _Inliner()
    steps: list[Nest | Call] = []
    filled: set[Buffer] = set()
    totals: set[Buffer] = set()  # of reductions

    def add(node: Node, targets: Sequence[Buffer | Node]) -> Nest:
        if isinstance(node, Scatter | Segments) and isinstance(
            targets[0], Node
        ):  # Their loads suggest no order.
            targets = [Stored(node.dtype, Layout.dense(node.shape), node)]
        if isinstance(node, Scatter) and node not in inliner.homes:
            (target,) = targets
            assert isinstance(target, Buffer)
            if node.base:
                add(node.base, [Initial(node.dtype, target.layout, target)])
            steps.append(nest := inliner.scatter(node, target))
            filled.add(target)
            return nest
        mask: Mask = ()
        shape = node.inputs[0].shape if isinstance(node, Reduce) else node.shape
        axes = kept = axes_over(shape)
        index = [at(axis) for axis in axes]
        values: list[Expr]
        if isinstance(node, Reduce):
            kept = [axis for dim, axis in enumerate(axes) if dim not in node.dims]
            over = frozenset(axes[dim] for dim in node.dims if shape[dim] != 1)
            state = Reduced(
                node.dtype, node.kind, tuple(inliner.element(i, index) for i in node.inputs), over
            )
            if options.batch_invariant:
                dims = dims_in_order(node)
                position = flatten([index[dim] for dim in dims], [shape[dim] for dim in dims])
                state = Ordered(state.dtype, state.kind, state.inputs, over, position)
            values = [Field(part.dtype, state, part.name) for part in parts[node]]
        elif isinstance(node, Along):
            row = RowOp(
                node.dtype, tuple(inliner.element(i, index) for i in node.inputs), index[node.dim], node.how
            )
            values = [RowResult(part.dtype, row, int(part.name)) for part in parts[node]]
            mask = open_conditions([index[node.dim] * -1 + (parts[node][0].shape[node.dim] - 1)]) or ()
        elif isinstance(node, Segments) and node not in inliner.homes:
            values = [inliner.segments(node, index)]
        else:
            values = [inliner.element(node, index)]
        nest = _nest(axes, kept, list(zip(values, targets)), mask)
        if len(nest.taps) > 1 and node not in inliner.homes and any(map(nest.is_transposed, nest.large)):
            nest = _nest(axes, kept, [(values[0], node)])  # A second step turns it round.
        steps.extend(_in_two_steps(nest, totals, options))
        totals.update(store.buffer for store in nest.stores if nest.reductions)
        filled.update(store.buffer for store in nest.stores)
        return nest

    seen: set[Node] = set()
    for effect in effects:
        if isinstance(effect, Call):
            steps.append(effect)
            continue
        for node in post_order([effect.source], lambda node: () if node in seen else node.operands):
            if node not in seen and (
                isinstance(node, Reduce | Along) or (node in anchors and node not in inliner.homes)
            ):
                results: Sequence[Node] = parts[node] if isinstance(node, Reduce | Along) else [node]
                nest = add(node, [stored.get(result, result) for result in results])
                inliner.homes.update(zip(results, (store.buffer for store in nest.stores)))
            seen.add(node)
        if effect not in filled:
            add(effect.source, [effect])
    return steps
