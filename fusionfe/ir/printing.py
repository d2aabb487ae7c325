"""The core graph and loop nests as text. Names count up in order of appearance, so the text is repeatable."""

from __future__ import annotations

from collections import Counter

import torch

from fusionfe.ir import expr, graph
from fusionfe.ir.dag import post_order
from fusionfe.ir.expr import Expr, Mask
from fusionfe.ir.index import Atom, Axis, Clamp, Div, Index, Loaded
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.nest import Nest, Store
from fusionfe.ir.sizes import Shape, same, value_of


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _sizes(sizes: Shape) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def format_layout(layout: Layout) -> str:
    """Nothing for a row-major one."""
    strides = "" if layout.matches(Layout.dense(layout.shape)) else f" strides {_sizes(layout.strides)}"
    return strides + ("" if same(layout.offset, 0) else f" from {layout.offset}")


class Names:
    """With `buffers`, buffers have the same names as there."""

    def __init__(self, buffers: Names | None = None) -> None:
        self._buffers = buffers or self
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()

    def numbered(self, thing: object, stem: str, bare_first: bool = False) -> str:
        if thing not in self._names:
            count = self._counts[stem]
            self._names[thing] = f"{stem}{count}" if not bare_first else f"{stem}_{count}" if count else stem
            self._counts[stem] += 1
        return self._names[thing]

    def axis(self, axis: Axis) -> str:
        if axis.serial < 0:  # It stands for a tensor's own dim.
            return f"d{~axis.serial}"
        return self.numbered(axis, axis.name, bare_first=axis.name != "a")

    def buffer(self, buffer: Buffer) -> str:
        return (
            f"x{buffer.slot}"
            if isinstance(buffer, graph.CallerMemory)
            else self._buffers.numbered(buffer, "t")
        )

    def value(self, e: Expr | graph.Node) -> str:
        return (
            e.text if isinstance(e, expr.Literal) else self.numbered(e, "v" if isinstance(e, Expr) else "%")
        )

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return self.axis(atom)
        if isinstance(atom, Loaded):
            return self.value(atom.value)
        of = self.index(atom.of)
        if isinstance(atom, Clamp):
            return f"clamp({of}, {atom.low}, {atom.high})"
        return f"({f'({of})' if ' ' in of else of} {'//' if isinstance(atom, Div) else '%'} {atom.by})"

    def index(self, index: Index) -> str:
        terms = sorted(index.terms.items(), key=lambda term: -value_of(term[1]))
        parts = [self._atom(atom) if same(c, 1) else f"{c}*{self._atom(atom)}" for atom, c in terms]
        if not parts or not same(index.constant, 0):
            parts.append(str(index.constant))
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")

    def condition(self, mask: Mask) -> str:
        def comparison(index: Index) -> str:
            left = Index({atom: c for atom, c in index.terms.items() if value_of(c) > 0})
            right = left - index + index.constant
            if right.terms:
                return f"{self.index(right)} < {self.index(left + index.constant + 1)}"
            return f"{self.index(left)} >= {-index.constant}"

        return " and ".join(map(comparison, mask))

    def where(self, mask: Mask) -> str:
        return f" if {self.condition(mask)}" if mask else ""

    def expression(self, e: Expr) -> str:
        """One step of it: its operands appear by name."""
        match e:
            case expr.Op():
                name = dtype_name(e.dtype) if e.name == "cast" else e.name
                return f"{name}({', '.join(map(self.value, e.inputs))})"
            case expr.Load():
                return f"{self.buffer(e.buffer)}[{self.index(e.offset)}]{self.where(e.mask)}"
            case expr.Reduced():
                over = ", ".join(sorted(map(self.axis, e.over)))
                return f"{e.kind}({', '.join(map(self.value, e.inputs))}) over ({over})"
            case expr.Field():
                return f"{self.value(e.state)}.{e.name}"
            case expr.RowOp():
                inputs = ", ".join(map(self.value, e.inputs))
                return f"{self.row_op(e.how)}({inputs}) along {self.index(e.position)}"
            case expr.RowResult():
                return f"{self.value(e.state)}.{e.number}"
            case expr.Folded():
                return f"{e.kind}({self.value(e.value)}) over {self.axis(e.axis)} < {self.value(e.count)}"
            case expr.Gemm():
                inputs = ", ".join(map(self.value, e.arguments))
                return f"gemm({inputs}) over {self.axis(e.axis)} < {e.axis.extent}"
            case expr.Position():
                return self.index(e.index)
            case expr.Holds():
                return self.condition(e.mask)
            case expr.Clamped():
                return f"checked({self.value(e.value)} < {e.extent}){self.where(e.mask)}"
            case expr.Parameter():
                return f"x{e.slot}.{e.part}"
            case expr.GeneratorState():
                return f"generator.{e.field}"
        return self.value(e)

    def row_op(self, how: tuple[Expr, ...] | expr.Ranking) -> str:
        if isinstance(how, expr.Ranking):
            return f"{'largest' if how.descending else 'least'}<{how.count}>"
        return f"scan<{', '.join(dict.fromkeys(e.name for e in expr.walk(how) if isinstance(e, expr.Op)))}>"

    def store(self, store: Store) -> str:
        target = f"{self.buffer(store.buffer)}[{self.index(store.offset)}]"
        sign = f"{'atomic ' * store.is_atomic}{store.combine or ''}="
        return f"{target} {sign} {self.value(store.value)}{self.where(store.mask)}"

    def view(self, view: graph.View) -> str:
        whole = view.layout == view.buffer.layout and not view.retyping
        seen_as = f" from byte {view.retyping.start} as {dtype_name(view.dtype)}" if view.retyping else ""
        return (
            self.buffer(view.buffer)
            + seen_as
            + ("" if whole else f"{_sizes(view.layout.shape)}{format_layout(view.layout)}")
        )

    def call(self, call: graph.Call) -> str:
        operands = ", ".join(map(self.view, call.views))
        return f"{', '.join(map(self.buffer, call.results))} = {call.name}({operands})"


def format_nest(nest: Nest, names: Names) -> str:
    loops = ", ".join(f"{names.axis(axis)} < {axis.extent}" for axis in nest.order)
    values = (e for e in nest.exprs if not isinstance(e, expr.Literal))
    lines = [*(f"{names.value(e)} = {names.expression(e)}" for e in values), *map(names.store, nest.stores)]
    return "\n  ".join([f"for {loops}:" if loops else "once:", *lines])


def _ranges(term: graph.Ranges, names: Names) -> str:
    places = ":".join(map(names.value, term.bounds))
    return f"{names.value(term.source)}[{f'{names.value(term.order)}[{places}]' if term.order else places}]"


def _node(node: graph.Node, names: Names) -> str:
    match node:
        case graph.Read():
            return f"read {names.buffer(node.buffer)}{format_layout(node.layout)}"
        case graph.Formula():
            steps = [
                e for e in expr.walk([node.value]) if e is not node.value and not isinstance(e, expr.Literal)
            ]
            given = ", ".join(f"{names.value(e)} = {names.expression(e)}" for e in steps)
            return names.expression(node.value) + (f" where {given}" if given else "")
        case graph.Map():
            return f"{node.name}({', '.join(map(names.value, node.inputs))})"
        case graph.Reindex():
            otherwise = f" else {names.value(node.otherwise)}" if node.otherwise else ""
            index = ", ".join(map(names.index, node.index))
            return f"{names.value(node.source)}[{index}]{names.where(node.mask)}{otherwise}"
        case graph.Reduce():
            return f"{node.kind}({', '.join(map(names.value, node.inputs))}) over dims {list(node.dims)}"
        case graph.Along():
            return (
                f"{names.row_op(node.how)}({', '.join(map(names.value, node.inputs))}) along dim {node.dim}"
            )
        case graph.Segments():
            return f"{node.kind}({', '.join(_ranges(term, names) for term in node.terms)})"
        case graph.Scatter():
            base = names.value(node.base) if node.base else "in place"
            target = f"{base}[dim {node.dim} at {names.value(node.index)}]"
            keep = f" if {names.value(node.keep)}" if node.keep else ""
            return f"{target} {node.combine or ''}= {names.value(node.source)}{keep}"
    assert isinstance(node, graph.Part)
    return f"{names.value(node.state)}.{node.name}"


def format_graph(core: graph.Graph, names: Names) -> str:
    lines = []
    seen: set[graph.Node] = set()
    for effect in core.effects:
        if isinstance(effect, graph.Call):
            lines.append(names.call(effect))
            continue
        for node in post_order([effect.source], lambda node: () if node in seen else node.operands):
            if node not in seen:
                text = _node(node, names)
                lines.append(f"{names.value(node)}: {dtype_name(node.dtype)}{_sizes(node.shape)} = {text}")
                seen.add(node)
        verb = "write" if isinstance(effect, graph.Write) else "store"
        lines.append(
            f"{verb} {names.value(effect.source)} to {names.buffer(effect)}{format_layout(effect.layout)}"
        )
    return "\n".join([*lines, f"return {', '.join(map(names.view, core.outputs))}".rstrip()])
