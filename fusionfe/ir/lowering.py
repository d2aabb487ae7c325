"""From records to the core graph, for inputs of given layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fusionfe.ir import nodes
from fusionfe.ir.dag import post_order
from fusionfe.ir.expr import Expr, GeneratorState, Op, Parameter, literal
from fusionfe.ir.graph import Argument, Call, Formula, Graph, Map, Node, View
from fusionfe.ir.index import ZERO, Index, Loaded, at
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.limits import check_limits
from fusionfe.ir.memory import Memory, Value, fresh
from fusionfe.ir.nodes import apply, cast, constant, own_index, widened
from fusionfe.ir.sizes import Shape, product, same_shape
from fusionfe.ir.views import VIEWS, common_order, expanded, reduced_order, view_layout
from fusionfe.records.calls import library_function
from fusionfe.records.dtypes import Category, category, compute_dtype, real_dtype
from fusionfe.records.elementwise import ELEMENTWISE, signature
from fusionfe.records.inputs import input_behind
from fusionfe.records.layout import memory_order
from fusionfe.records.library import LIBRARY
from fusionfe.records.program import Const, Operand, Program, Record, Ref, refs_in
from fusionfe.records.shapes import Shapes

_REDUCTIONS = ("sum", "prod", "max", "min", "argmax", "argmin", "var", "var_mean", "welford")
_SCATTERS = ("scatter", "index_put_accumulate")

NumberOf = Callable[[int, bool], Any]
"""Gives the value of a scalar input, from its slot and whether it is declared as an integer."""


def lower(program: Program, arguments: Sequence[Argument | None], number: NumberOf) -> Graph:
    """`arguments` has None for inputs passed by value, and one object for inputs that are one tensor."""
    check_limits(program)
    return _Lowering(program, arguments, number).run()


def _passed(slot: int, dtype: torch.dtype) -> Node:
    if dtype.is_complex:
        parts = (
            Formula(torch.float64, (), Parameter(torch.float64, slot, part)) for part in ("real", "imag")
        )
        return cast(apply("complex", *parts, dtype=torch.complex128), dtype)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return cast(Formula(wide, (), Parameter(wide, slot, "real")), dtype)


def _as_expr(scalar: Node) -> Expr:
    done: dict[Node, Expr] = {}
    for node in post_order([scalar], lambda node: node.operands):
        if isinstance(node, Map):
            done[node] = Op(node.dtype, node.name, tuple(done[operand] for operand in node.inputs))
        else:
            assert isinstance(node, Formula)
            done[node] = node.value
    return done[scalar]


def _region(value: Value) -> int | None:
    contents = value.storage.contents
    return contents.region if isinstance(contents, Argument) else None


class _Lowering:
    def __init__(self, program: Program, arguments: Sequence[Argument | None], number: NumberOf) -> None:
        self.program, self.arguments = program, arguments
        self.shapes = Shapes(
            program,
            lambda slot: getattr(arguments[slot], "layout", Layout((), ())).shape,
            lambda slot: number(slot, category(program.inputs[slot].types[0].dtype) is Category.INTEGER),
        )
        self.memory = Memory()
        self.values: dict[Ref, Value] = {}
        self.inputs: dict[Argument, Value] = {}
        self.draws = 0

    def run(self) -> Graph:
        contents: dict[Ref, Node | Buffer] = {}
        for record in self.program.records:
            with self._blaming(record):
                self.values.update(zip(record.results, self._lower(record)))
            contents.update((ref, self.values[ref].storage.contents) for ref in record.results)
        dests: dict[Ref, list[Value]] = {}
        for record in self.program.updates:
            dests.setdefault(record.args[0], []).append(self.values[record.args[1]])
        updated = {_region(dest) for values in dests.values() for dest in values}
        outputs = {ref: self._output(ref, dests.get(ref, ()), updated) for ref in self.program.outputs}
        updates = [(record, self.node(record.args[0])) for record in self.program.updates]
        for record, source in updates:
            with self._blaming(record):
                self.memory.write(self.values[record.args[1]], source)
        views = self.memory.outputs([outputs[ref] for ref in self.program.outputs])
        return Graph(tuple(self.memory.effects), views, self.draws, contents)

    @contextmanager
    def _blaming(self, record: Record) -> Iterator[None]:
        try:
            yield
        except NotImplementedError:
            raise
        except RuntimeError as error:
            raise self.program.error(record, str(error)) from error

    def _output(self, ref: Ref, dests: Sequence[Value], updated: set[int | None]) -> Value:
        """`add_output` writes this value into `dests`, and any values into the regions `updated`."""
        value, dtype = self.values[ref], self.program.type_of(ref).dtype
        slot = input_behind(self.program, ref)
        if slot is not None and self.arguments[slot] is None:  # A 0-d CPU tensor comes back on the CPU.
            return fresh(Argument(dtype, value.layout, slot, slot, dtype.itemsize), dtype, value.layout)
        if ref in self.program.input_positions and value.storage.dtype == dtype:
            return value
        for dest in dests:
            if (dest.shape, dest.storage.dtype) == (value.shape, dtype):
                return dest
        # A view of an updated input stands for the values from before.
        if value.storage.dtype != dtype or (_region(value) is not None and _region(value) in updated):
            order = common_order([value.layout], len(value.shape))
            return fresh(self.node(ref), dtype, Layout.dense(value.shape, order))
        return value

    def node(self, operand: Operand, shape: Shape | None = None) -> Node:
        """The operand's present value. Given a shape, a tensor with dims is stretched or cut to it."""
        if isinstance(operand, Const):
            return constant(operand.value, operand.type.dtype)
        value = self.values[operand]
        if shape is not None and value.shape and not same_shape(value.shape, shape):
            value = value.through(expanded(value.layout, shape))
        node, dtype = self.memory.read(value), self.program.type_of(operand).dtype
        return node if dtype.is_floating_point else cast(node, dtype)  # An Index input may be int32.

    def wide(self, operand: Operand, dtype: torch.dtype) -> Node:
        return cast(self.node(operand), compute_dtype(dtype))

    def _lower(self, record: Record) -> Sequence[Value]:
        op, args = record.op, record.args
        if op == "add_output":
            return []
        if op == "copy_to":
            self.memory.write(self.values[args[0]], self.node(args[1]))
            return []
        if op in ("define_tensor", "define_scalar"):
            return [self._input(self.program.input_positions[record.results[0]], record.types[0].dtype)]
        if op in ("shape", "size"):
            sizes = (nodes.size_value(self.shapes.value(result)) for result in record.results)
            return [fresh(size, torch.int64, Layout((), ())) for size in sizes]
        if op in LIBRARY:
            return self._call(record)
        if op in VIEWS and isinstance(args[0], Ref):
            return [self._view(record)]

        # Dims along which a result only repeats itself are computed once, and expanded.
        shape = self.shapes.of(record.results[0])
        compact = tuple(
            min(size, 1) if dim.expanded else size for dim, size in zip(record.types[0].dims, shape)
        )
        layouts = [self.values[ref].layout for ref in refs_in(args)]
        order: Sequence[int] = range(len(shape))
        if op in _REDUCTIONS:
            order = reduced_order(layouts[0], args[1], len(shape))
            results = [self._restore_dims(node, args[1], compact) for node in self._reduce(record)]
        elif op in ELEMENTWISE or op in ("set", "cast", "clone", "segment_set", "flip"):
            order = common_order(layouts, len(shape))
            results = [self._map(record, compact)]
        else:
            results = [getattr(self, f"_{op}")(record.types[0].dtype, compact, *args)]
        layout = Layout.dense(compact, order)
        results = [nodes.broadcast(node, compact) for node in results]
        if op == "segment_set":
            results = [self.memory.seal(results[0], layout)]
        strides = tuple(
            0 if dim.expanded else stride for dim, stride in zip(record.types[0].dims, layout.strides)
        )
        return [
            fresh(node, t.dtype, layout).through(Layout(shape, strides))
            for node, t in zip(results, record.types)
        ]

    def _input(self, slot: int, dtype: torch.dtype) -> Value:
        argument = self.arguments[slot]
        if argument is None:
            return fresh(_passed(slot, dtype), dtype, Layout((), ()))
        return self.inputs.setdefault(argument, fresh(argument, argument.dtype, argument.layout))

    def _view(self, record: Record) -> Value:
        value = self.values[record.args[0]]
        if layout := view_layout(record, value.layout, self.shapes):
            return value.through(layout)
        order = memory_order(record.args[1]) if record.op == "stride_order" else None
        copy = fresh(self.memory.read(value), value.storage.dtype, Layout.dense(value.shape, order))
        return copy.through(Layout.dense(self.shapes.of(record.results[0]), order))

    def _call(self, record: Record) -> list[Value]:
        operands = list(dict.fromkeys(refs_in(record.args)))
        checked = {record.args[1]: self._checked_index(record)} if record.op in _SCATTERS else {}
        arguments = tuple(checked.get(ref) or self._call_argument(ref) for ref in operands)
        function = library_function(self.program, record, operands)
        layouts = [Layout.dense(self.shapes.of(result)) for result in record.results]
        if record.op == "aten":
            declared = (self.shapes.values(entry[2]) for entry in record.args[3] if entry)
            layouts = [Layout(layout.shape, strides) for layout, strides in zip(layouts, declared)]
        results = tuple(Buffer(type.dtype, layout) for type, layout in zip(record.types, layouts))
        name = str(record.args[0]) if record.op == "aten" else record.op
        self.memory.effects[Call(name, function, arguments, results)] = None
        return [fresh(result, result.dtype, result.layout) for result in results]

    def _checked_index(self, record: Record) -> View:
        """A scatter's index, clamped and reported like a gather's. ATen would assert on the device."""
        index, dtype = self.node(record.args[1]), self.program.type_of(record.args[1]).dtype
        size = self.shapes.of(record.args[0])[record.args[3] if record.op == "scatter" else 0]
        if size == 0 and product(index.shape) != 0:
            raise RuntimeError("every index is out of range for a dim that is empty")
        least = 0 if record.op == "scatter" else -size
        shifted = apply("sub", cast(index, torch.int64), nodes.size_value(least))
        valid = nodes.position((size - least,), own_index((size - least,))[0] + least)
        clamped = nodes.reindex(valid, index.shape, [at(Loaded(shifted, size - least))])
        return self.memory.expose(fresh(cast(clamped, dtype), dtype, Layout.dense(index.shape)))

    def _call_argument(self, ref: Ref) -> Any:
        type = self.program.type_of(ref)
        if type.is_tensor:
            value = self.values[ref]
            if value.storage.dtype != type.dtype:
                value = fresh(self.node(ref), type.dtype, Layout.dense(value.shape))
            return self.memory.expose(value)
        if type.dtype == torch.float64 and ref in self.program.input_positions:
            return Parameter(type.dtype, self.program.input_positions[ref], "real")
        return self.shapes.value(ref)

    def _map(self, record: Record, shape: Shape) -> Node:
        if record.op in ELEMENTWISE:
            dtypes = signature(self.program, record)
            inputs = (cast(self.node(arg, shape), dtype) for arg, dtype in zip(record.args, dtypes.operands))
            return apply(record.op, *inputs, dtype=dtypes.yields)
        x = self.node(record.args[0], shape)
        if record.op == "flip":
            index = enumerate(own_index(shape))
            return nodes.reindex(
                x, shape, [i * -1 + (shape[d] - 1) if d in record.args[1] else i for d, i in index]
            )
        return cast(x, record.types[0].dtype) if record.op == "cast" else x

    def _reduce(self, record: Record) -> list[Node]:
        op, (source, dims, *options), dtype = record.op, record.args, record.types[0].dtype
        x = self.node(source)
        if op in ("argmax", "argmin"):
            return [nodes.reduced(op, widened(x), dims, "index")]
        if op in ("max", "min"):
            return [nodes.reduced(op, widened(x), dims)]
        if op in ("sum", "prod"):
            x = widened(x if dtype == self.program.type_of(source).dtype else cast(x, dtype))
            exact = not dtype.is_floating_point and not dtype.is_complex
            total = nodes.reduced(op, cast(x, torch.int64) if exact else x, dims)
            return [cast(total, dtype) if exact else total]

        x = widened(x) if x.dtype.is_floating_point or x.dtype.is_complex else cast(x, torch.float64)
        real = real_dtype(x.dtype)
        parts = [apply(part, x, dtype=real) for part in ("real", "imag")] if x.dtype.is_complex else [x]
        means, spreads = (
            [nodes.reduced("moments", part, dims, name) for part in parts] for name in ("mean", "squares")
        )
        mean = apply("complex", *means, dtype=x.dtype) if x.dtype.is_complex else means[0]
        squares = apply("add", *spreads) if x.dtype.is_complex else spreads[0]
        count = product(x.shape[dim] for dim in dims)
        if op == "welford":
            return [mean, cast(squares, compute_dtype(record.types[1].dtype)), nodes.size_value(count)]
        return [apply("truediv", squares, nodes.size_value(max(count - options[0], 0), real)), mean]

    @staticmethod
    def _restore_dims(node: Node, dims: Sequence[int], shape: Shape) -> Node:
        """A reduction's result in its recorded shape, which may keep the reduced dims."""
        index = [
            i for dim, i in enumerate(own_index(shape)) if dim not in dims or len(shape) == len(node.shape)
        ]
        return nodes.reindex(node, shape, index[: len(node.shape)])

    # The remaining ops. Each takes the result's dtype and shape, and the record's args.

    def _full(self, dtype: torch.dtype, shape: Shape, _: Any, value: Operand, *rest: Any) -> Node:
        return cast(self.node(value), dtype)

    def _iota(
        self, dtype: torch.dtype, shape: Shape, _: Any, start: Operand, step: Operand, *rest: Any
    ) -> Node:
        wide = compute_dtype(dtype) if dtype.is_floating_point or dtype.is_complex else torch.int64
        result = cast(nodes.position(shape, own_index(shape)[0]), wide)
        for name, operand, neutral in (("mul", step, 1), ("add", start, 0)):
            if not isinstance(operand, Const) or operand.value != neutral:
                result = apply(name, result, self.wide(operand, wide))
        return cast(result, dtype)

    def _draw(
        self, name: str, dtype: torch.dtype, shape: Shape, seed: Operand | None, counter: Operand | None
    ) -> Node:
        state: list[Expr]
        if seed is not None and counter is not None:
            state = [_as_expr(cast(self.node(operand), torch.uint64)) for operand in (seed, counter)]
        else:
            first, ordinal = GeneratorState(torch.uint64, "offset"), literal(self.draws, torch.uint64)
            state = [GeneratorState(torch.uint64, "seed"), Op(torch.uint64, "add", (first, ordinal))]
            self.draws += 1
        return nodes.drawn(name, compute_dtype(dtype), shape, *state)

    def _uniform(self, dtype: torch.dtype, shape: Shape, *args: Any) -> Node:
        u, low, high = (
            self._draw("uniform", dtype, shape, *args[3:5]),
            self.wide(args[0], dtype),
            self.wide(args[1], dtype),
        )
        if (nodes.known_value(low), nodes.known_value(high)) != (0, 1):
            u = apply("add", apply("mul", u, apply("sub", high, low)), low)
        elif u.dtype == dtype:
            return u
        at_top = apply("eq", widened(cast(u, dtype)), widened(cast(high, dtype)), dtype=torch.bool)
        return cast(apply("where", at_top, low, u), dtype)

    def _normal(self, dtype: torch.dtype, shape: Shape, *args: Any) -> Node:
        z = self._draw("normal", dtype, shape, *args[3:5])
        return cast(
            apply("add", apply("mul", z, self.wide(args[1], dtype)), self.wide(args[0], dtype)), dtype
        )

    def _pad(self, dtype: torch.dtype, shape: Shape, source: Ref, widths: Any, value: Operand) -> Node:
        x, before = self.node(source), self.shapes.values(widths)[::2]
        starts = [0] * (len(shape) - len(before)) + list(reversed(before))
        return nodes.padded(x, shape, starts, cast(cast(self.node(value), dtype), x.dtype))

    def _cat(self, dtype: torch.dtype, shape: Shape, sources: Sequence[Ref], dim: int) -> Node:
        return nodes.joined([self.node(source) for source in sources], dim)

    def _triu(self, dtype: torch.dtype, shape: Shape, source: Ref, diagonal: Any) -> Node:
        x, index = self.node(source), own_index(shape)
        above = index[-1] - index[-2] - self.shapes.value(diagonal)
        return nodes.reindex(x, shape, index, [above], constant(0, x.dtype))

    def _look_up(self, x: Node, shape: Shape, index: Sequence[Index], dim: int, chosen: Node) -> Node:
        loaded = at(Loaded(cast(chosen, torch.int64), x.shape[dim]))
        return nodes.reindex(
            x, shape, [loaded if d == dim else ZERO if x.shape[d] == 1 else i for d, i in enumerate(index)]
        )

    def _gather(self, dtype: torch.dtype, shape: Shape, source: Ref, index: Ref, dim: int) -> Node:
        return self._look_up(self.node(source), shape, own_index(shape), dim, self.node(index, shape))

    _take_along_axis = _gather

    def _index_select(self, dtype: torch.dtype, shape: Shape, source: Ref, index: Ref, dim: int) -> Node:
        chosen, here = self.node(index), own_index(shape)
        chosen = nodes.reindex(chosen, shape, [here[dim]] * len(chosen.shape))
        return self._look_up(self.node(source), shape, here, dim, chosen)

    def _embedding_fwd(self, dtype: torch.dtype, shape: Shape, index: Ref, weight: Ref) -> Node:
        here = own_index(shape)
        return self._look_up(
            self.node(weight), shape, here[-2:], 0, nodes.reindex(self.node(index), shape, here[:-1])
        )
