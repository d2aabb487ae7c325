"""An order for the dims of a reduction that suits memory, and does not depend on the dims that it keeps."""

from fusionfe.ir.graph import Map, Node, Read, Reduce, Reindex
from fusionfe.ir.index import dimensions
from fusionfe.ir.sizes import value_of

_Point = tuple[int, ...]


def dims_in_order(reduction: Reduce) -> list[int]:
    """Outermost first, as they lie in the first operand that has them all.

    The heaviest operand would not do, since which that is changes with the size of a batch.
    """
    source = reduction.inputs[0]
    dims = [dim for dim in reduction.dims if source.shape[dim] != 1]
    # The origin, and a step from it along each reduced dim.
    points = [tuple(int(d == dim) for d in range(len(source.shape))) for dim in (None, *dims)]
    stack: list[tuple[Node, list[_Point]]] = [(source, points)] if len(dims) > 1 else []
    seen: set[Node] = set()
    while stack:
        node, points = stack.pop()
        if node in seen or points[0] in points[1:]:
            continue
        seen.add(node)
        if isinstance(node, Read):
            strides = [value_of(stride) for stride in node.layout.strides]
            origin, *offsets = (sum(i * stride for i, stride in zip(point, strides)) for point in points)
            steps = {dim: abs(offset - origin) for dim, offset in zip(dims, offsets)}
            if all(steps.values()):
                return sorted(dims, key=lambda dim: -steps[dim])
        elif isinstance(node, Map):
            stack += [(x, points) for x in reversed(node.inputs) if x.shape]
        elif isinstance(node, Reindex):
            places = [dict(zip(dimensions(node.shape), point)) for point in points]
            stack.append((node.source, [tuple(i.evaluate(place) for i in node.index) for place in places]))
    return sorted(dims)
