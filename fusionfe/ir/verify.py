"""Checks that a core graph or a loop nest is well formed. `FUSIONFE_VERIFY=1` turns all verifiers on."""

from __future__ import annotations

from fusionfe.ir import graph
from fusionfe.ir.dag import post_order
from fusionfe.ir.expr import Field, Load, Reduced, RowOp, RowResult
from fusionfe.ir.index import Axis, Index, dimensions
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Nest
from fusionfe.ir.sizes import Shape, value_of


class Malformed(AssertionError):
    """A stage broke a rule of its own form. That is a fault of fusionfe's."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Malformed(otherwise)


def _values(shape: Shape) -> list[int]:
    """The present sizes, since verifying must add no guard."""
    return list(map(value_of, shape))


def _own_axes(node: graph.Node, indices: tuple[Index, ...]) -> bool:
    own = {(axis.serial, value_of(axis.extent)) for axis in dimensions(node.shape)}
    axes = (atom for index in indices for atom in index.atoms() if isinstance(atom, Axis))
    return all((axis.serial, value_of(axis.extent)) in own for axis in axes)


def _verify_node(node: graph.Node) -> None:
    shape, kind = _values(node.shape), type(node).__name__
    for operand in node.operands:
        require(
            isinstance(operand, graph.Reduce | graph.Along) == isinstance(node, graph.Part),
            "only a Part reads a Reduce",
        )
    match node:
        case graph.Read():
            require(shape == _values(node.layout.shape), "a Read has another shape than its layout")
            require(node.dtype == node.buffer.dtype, "a Read has another dtype than its buffer")
        case graph.Map():
            require(
                all(_values(x.shape) in (shape, []) for x in node.inputs), f"the shapes of {node.name} differ"
            )
        case graph.Reindex():
            require(len(node.index) == len(node.source.shape), "a Reindex needs an index for each dim")
            require(_own_axes(node, (*node.index, *node.mask)), f"a {kind} uses axes that are not its own")
        case graph.Along():
            require(
                all(_values(x.shape) == shape for x in node.inputs), "a scan or a sort needs equal shapes"
            )
        case graph.Segments():
            require(
                shape[1:] == _values(node.terms[0].source.shape)[1:], "segments keep all dims but the first"
            )
        case graph.Scatter():
            require(_values(node.index.shape) == _values(node.source.shape), "each value needs an index")
        case graph.Reduce():
            kept = [size for dim, size in enumerate(_values(node.inputs[0].shape)) if dim not in node.dims]
            require(shape == kept, "a Reduce must have the dims that it keeps")


def verify_graph(core: graph.Graph) -> None:
    """Shapes and dtypes agree, and all memory is an input or is made by an earlier effect."""
    made: set[Buffer] = set()
    seen: set[graph.Node] = set()

    def check(buffer: Buffer) -> None:
        require(isinstance(buffer, graph.Argument) or buffer in made, "a buffer is read before it is made")

    for effect in core.effects:
        if isinstance(effect, graph.Call):
            for view in effect.views:
                check(view.buffer)
            made.update(effect.results)
            continue
        for node in post_order([effect.source], lambda node: () if node in seen else node.operands):
            if node not in seen:
                seen.add(node)
                _verify_node(node)
                if isinstance(node, graph.Read):
                    check(node.buffer)
        require(effect.source.dtype == effect.dtype, "an effect has another dtype than its source")
        require(
            _values(effect.source.shape) == _values(effect.layout.shape),
            "an effect has another shape than its source",
        )
        made.add(effect)
    for view in core.outputs:
        check(view.buffer)


def verify_nest(nest: Nest) -> None:
    """Only its own axes appear, and each store's value is one for its element."""
    axes = set(nest.axes)
    require(len(axes) == len(nest.axes), "a nest has an axis twice")
    bound = {fold.axis for fold in nest.folds} | {gemm.axis for gemm in nest.gemms}
    for e in nest.exprs:
        require(e.axes - bound <= axes, "a value varies with an axis that its nest lacks")
        require(
            not isinstance(e, Reduced) or e.over <= axes, "a reduction is over an axis that its nest lacks"
        )
        require(
            not isinstance(e, Load) or e.dtype == e.buffer.dtype, "a load has another dtype than its buffer"
        )
        for operand in e.operands:
            require(isinstance(operand, Reduced) == isinstance(e, Field), "only a Field reads a reduction")
            require(isinstance(operand, RowOp) == isinstance(e, RowResult), "only a RowResult reads a RowOp")
    for store in nest.stores:
        require(store.axes <= axes, "a store varies with an axis that its nest lacks")
        require(store.value.axes <= store.axes, "several values are stored to one element")
        is_wider = store.combine and not store.is_atomic
        require(
            is_wider or store.value.dtype == store.buffer.dtype, "a store has another dtype than its buffer"
        )
    written = {store.buffer for store in nest.stores}
    require(written.isdisjoint(nest.reads), "a nest loads what it stores itself")
