"""From records to the core graph, for inputs of given layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

# All but `nodes` are here to register their lowerings.
from fusionfe.ir import attention, convolutions, nodes, products, scans, scatters, sorts  # noqa: F401
from fusionfe.ir.expr import Parameter
from fusionfe.ir.graph import Argument, Call, Formula, Graph, Node, Read, View
from fusionfe.ir.layout import Buffer, Layout
from fusionfe.ir.limits import check_limits
from fusionfe.ir.memory import Memory, Value, fresh
from fusionfe.ir.nodes import apply, cast, constant, own_index
from fusionfe.ir.op_lowerings import OP_LOWERINGS, Site, lower_record
from fusionfe.ir.sizes import Shape, same_shape
from fusionfe.ir.views import VIEW_LOWERINGS, common_order, expanded, reduced_order
from fusionfe.options import CompilerOptions
from fusionfe.records.calls import library_function
from fusionfe.records.dtypes import Category, category
from fusionfe.records.inputs import input_behind
from fusionfe.records.program import Const, Operand, Program, Record, Ref, refs_in, substitute
from fusionfe.records.shapes import Shapes
from fusionfe.records.table import LIBRARY, OPS, REDUCTIONS, VIEWS, Tag, argument

NumberOf = Callable[[int, bool], Any]
"""Gives the value of a scalar input, from its slot and whether it is declared as an integer."""


def lower(
    program: Program, arguments: Sequence[Argument | None], number: NumberOf, options: CompilerOptions
) -> Graph:
    """`arguments` has None for inputs passed by value, and one object for inputs that are one tensor."""
    check_limits(program)
    return _Lowering(program, arguments, number, options).run()


def _passed(slot: int, dtype: torch.dtype) -> Node:
    if dtype.is_complex:
        parts = (
            Formula(torch.float64, (), Parameter(torch.float64, slot, part)) for part in ("real", "imag")
        )
        return cast(apply("complex", *parts, dtype=torch.complex128), dtype)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return cast(Formula(wide, (), Parameter(wide, slot, "real")), dtype)


def _region(value: Value) -> int | None:
    contents = value.storage.contents
    return contents.region if isinstance(contents, Argument) else None


def _with_kept_dims(node: Node, dims: Sequence[int], shape: Shape) -> Node:
    """A reduction's result in its recorded shape, which may keep the reduced dims."""
    index = [i for dim, i in enumerate(own_index(shape)) if dim not in dims or len(shape) == len(node.shape)]
    return nodes.reindex(node, shape, index[: len(node.shape)])


class _Lowering:
    def __init__(
        self,
        program: Program,
        arguments: Sequence[Argument | None],
        number: NumberOf,
        options: CompilerOptions,
    ) -> None:
        self.program, self.arguments, self.options = program, arguments, options
        self.shapes = Shapes(
            program,
            lambda slot: getattr(arguments[slot], "layout", Layout((), ())).shape,
            lambda slot: number(slot, category(program.inputs[slot].types[0].dtype) is Category.INTEGER),
        )
        self.memory = Memory()
        self.values: dict[Ref, Value] = {}
        self.inputs: dict[Argument, Value] = {}
        self.draws = 0
        self._called: dict[tuple[Any, ...], list[Node]] = {}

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
        return Graph(self.memory.needed_effects(views), views, self.draws, contents)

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
        if ref in self.program.input_positions and value.dtype == dtype:
            return value
        for dest in dests:
            if (dest.shape, dest.storage.dtype) == (value.shape, dtype):
                return dest
        # A view of an updated input stands for the values from before.
        if value.dtype != dtype or (_region(value) is not None and _region(value) in updated):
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
            return self._generated(record) or self._call(record)
        if op in VIEWS and isinstance(args[0], Const):  # a `set` of a constant
            return [fresh(self.node(args[0]), record.types[0].dtype, Layout((), ()))]
        if op in VIEWS:
            return [self._view(record)]

        # Dims along which a result only repeats itself are computed once, and expanded.
        shape = self.shapes.of(record.results[0])
        compact = tuple(
            min(size, 1) if dim.expanded else size for dim, size in zip(record.types[0].dims, shape)
        )
        layouts = [self.values[ref].layout for ref in refs_in(args)]
        order: Sequence[int] = range(len(shape))
        results = lower_record(Site(record, compact, self))
        if op in REDUCTIONS:
            dims = argument(record, "dims")
            order = reduced_order(layouts[0], dims, len(shape))
            results = [_with_kept_dims(node, dims, compact) for node in results]
        elif Tag.KEEPS_ORDER in OPS[op].tags:
            order = common_order(layouts, len(shape))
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
        source, *args = record.args
        value, shape = self.values[source], self.shapes.of(record.results[0])
        if record.op == "bitcast":
            return self._bitcast(value, record.types[0].dtype, shape)
        layout = VIEW_LOWERINGS[record.op](value.layout, shape, *substitute(tuple(args), self.shapes.value))
        if isinstance(layout, Layout):
            return value.through(layout)
        copy = fresh(self.memory.read(value), value.dtype, Layout.dense(value.shape, layout.order))
        return copy.through(Layout.dense(shape, layout.order))

    def _bitcast(self, value: Value, dtype: torch.dtype, shape: Shape) -> Value:
        if view := value.retyped(dtype, shape):
            return view
        copy = fresh(self.memory.read(value), value.dtype, Layout.dense(value.shape))
        nothing = nodes.broadcast(constant(0, dtype), shape)
        return copy.retyped(dtype, shape) or fresh(nothing, dtype, Layout.dense(shape))

    def _generated(self, record: Record) -> list[Value]:
        if record.op not in OP_LOWERINGS or not record.results:
            return []
        layouts = self._library_layouts(record)
        if any(layout.span != layout.numel for layout in layouts):
            return []
        results = lower_record(Site(record, layouts[0].shape, self))
        return [fresh(cast(x, t.dtype), t.dtype, at) for x, t, at in zip(results, record.types, layouts)]

    def _library_layouts(self, record: Record) -> list[Layout]:
        layouts = [Layout.dense(self.shapes.of(result)) for result in record.results]
        if record.op != "aten":
            return layouts
        declared = (self.shapes.values(entry[2]) for entry in record.args[3] if entry)
        return [Layout(layout.shape, strides) for layout, strides in zip(layouts, declared)]

    def in_memory(self, operand: Ref, order: Sequence[int] | None = None) -> Read:
        dtype, shape = self.program.type_of(operand).dtype, self.values[operand].shape
        if order is None:
            view = self._call_argument(operand)
            return Read(dtype, shape, view.buffer, view.layout)
        return self.memory.seal(cast(self.node(operand), dtype), Layout.dense(shape, order))

    def is_expanded(self, operand: Operand, dim: int) -> bool:
        return not isinstance(operand, Ref) or self.values[operand].layout.strides[dim] == 0

    def call(
        self, function: Callable[..., Any], operands: Sequence[Node], like: Sequence[Node]
    ) -> list[Node]:
        if (key := (function, *operands)) not in self._called:
            views = tuple(map(self._in_memory, operands))
            results = tuple(Buffer(x.dtype, Layout.dense(x.shape)) for x in like)
            self.memory.effects[Call(function.__name__, function, views, results)] = None
            self._called[key] = [Read(x.dtype, x.layout.shape, x, x.layout) for x in results]
        return self._called[key]

    def _in_memory(self, x: Node) -> View:
        if isinstance(x, Read) and x.layout == Layout.dense(x.shape):
            return View(x.buffer, x.layout)
        return self.memory.expose(fresh(x, x.dtype, Layout.dense(x.shape)))

    def _call(self, record: Record) -> list[Value]:
        operands = list(dict.fromkeys(refs_in(record.args)))
        arguments = tuple(map(self._call_argument, operands))
        function = library_function(self.program, record, operands)
        layouts = self._library_layouts(record)
        results = tuple(Buffer(type.dtype, layout) for type, layout in zip(record.types, layouts))
        name = str(record.args[0]) if record.op == "aten" else record.op
        self.memory.effects[Call(name, function, arguments, results, record)] = None
        return [fresh(result, result.dtype, result.layout) for result in results]

    def _call_argument(self, ref: Ref) -> Any:
        type = self.program.type_of(ref)
        if type.is_tensor:
            value = self.values[ref]
            if value.dtype != type.dtype:
                value = fresh(self.node(ref), type.dtype, Layout.dense(value.shape))
            return self.memory.expose(value)
        if type.dtype == torch.float64 and ref in self.program.input_positions:
            return Parameter(type.dtype, self.program.input_positions[ref], "real")
        return self.shapes.value(ref)
