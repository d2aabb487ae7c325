"""Renders the kernel IR as CUDA C++. It decides nothing: each statement becomes its own line or block."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fusionfe.executor.codegen import kernel_ir as ir
from fusionfe.executor.codegen.cuda_values import Operand, Values
from fusionfe.executor.codegen.precision import saturates
from fusionfe.executor.runtime.interface import Kernel
from fusionfe.executor.runtime.sources import BATCH_INVARIANT
from fusionfe.ir.expr import Expr, Literal, Load, walk
from fusionfe.ir.index import Axis, Index
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import Store
from fusionfe.records.dtypes import is_narrow
from fusionfe.records.reduction_kinds import REDUCTION_KINDS

_PRAGMAS = {ir.Loop.SERIAL: "NO_UNROLL", ir.Loop.RAGGED: "UNROLL_SOME"}
_IS_NAME = re.compile(r"\w+(\[\w+\])?(\.m\d+\.\w+)?").fullmatch  # as short as a name for it would be


def _are_bits(dtype: torch.dtype, buffer: Buffer) -> bool:
    return is_narrow(buffer.dtype) and not dtype.is_floating_point


class _Renderer(Values):
    def __init__(self, function: ir.Function) -> None:
        super().__init__(function.wide_indices, function.is_dependent)
        self.function = function
        self.hints = dict(function.hinted)
        self.lines: list[str] = []
        self.structs: list[str] = []
        self.types: dict[object, str] = {}
        self.variables: list[str] = []  # the names in scope
        self.depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def declare(self, axis: Axis) -> str:
        """A variable has the name of its axis, unless one in scope has that already."""
        name = axis.name
        while name in self.variables:
            name += "_"
        self.variables.append(name)
        self.names[axis] = name
        return name

    def body(self, body: ir.Body) -> None:
        names, variables = dict(self.names), len(self.variables)
        for statement in body:
            _RENDERERS[type(statement)](self, statement)
        self.names = names
        del self.variables[variables:]

    def _let(self, let: ir.Let) -> None:
        e = let.evaluated
        if isinstance(e, ir.Vector):
            code, name = self.vector(e), self.fresh("x")
            self.line(f"auto {name} = {code};")
            if isinstance(e.buffer, ir.Array) and e.buffer.stays_packed:
                self.line(f"keep_packed({name});")
        elif not _IS_NAME(name := self.code(e)):
            code, name = name, self.fresh("v")
            self.line(f"const {self.value_type(let.value.dtype)} {name} = {code};")
        self.names[let.value] = name

    def _define(self, define: ir.Define) -> None:
        code, type = self.index(define.index), self.index_type
        if define.clamped:
            code = f"min({type}({code}), {type}({self.size(define.axis.extent - 1)}))"
        self.line(f"const {type} {self.declare(define.axis)} = {code};")

    def _for(self, loop: ir.For) -> None:
        outer = self.names.get(loop.axis, "")
        name, pragma = self.declare(loop.axis), _PRAGMAS.get(loop.kind, "UNROLL")
        end = self.name(loop.limit) if loop.limit else self.size(loop.axis.extent)
        with self.block(f"{pragma} for ({self.index_type} {name} = 0; {name} < {end}; {name}++)"):
            self.body(loop.body)
        self.names[loop.axis] = outer
        self.variables.pop()

    def _if(self, branch: ir.If) -> None:
        clauses = (" || ".join(map(self.comparison, clause)) for clause in branch.condition)
        many = len(branch.condition) > 1
        with self.block(f"if ({' && '.join(f'({c})' if many and '||' in c else c for c in clauses)})"):
            self.body(branch.body)

    def _scan_type(self, states: ir.ScanType) -> str:
        if states not in self.types:
            name = self.types[states] = self.fresh("Running")
            outer, self.lines, self.depth = (self.lines, self.depth), [], 2
            names = dict(self.names)
            for e in walk(states.combine):
                if not isinstance(e, Literal):
                    self._let(ir.Let(e))
            self.line(f"*this = {{{', '.join(map(self.name, states.combine))}}};")
            self.names = names
            (self.lines, self.depth), lines = outer, self.lines
            self.structs += [
                f"struct alignas({max(4, *(e.dtype.itemsize for e in states.combine))}) {name} {{"
            ]
            self.structs += [
                f"  {self.value_type(e.dtype)} m{n} = {{}};" for n, e in enumerate(states.combine)
            ]
            self.structs += [f"  DEV void merge(const {name}& later) {{", *lines, "  }", "};\n"]
        return self.types[states]

    def _state_type(self, states: ir.StateType | ir.ScanType | ir.KeyType) -> str:
        """A struct, so that its members share their shuffles and barriers."""
        if isinstance(states, ir.KeyType):
            return (
                f"SortKey<{self.value_type(states.dtype)}, {str(states.descending).lower()}, {states.nbytes}>"
            )
        if isinstance(states, ir.ScanType):
            return self._scan_type(states)
        if states not in self.types:
            self.headers.add("reduce.cuh")
            name = self.types[states] = self.fresh("State")
            word = max(REDUCTION_KINDS[kind].word_bytes(dtype) for kind, dtype in states.members)
            self.structs += [
                f"struct alignas({word}) {name} {{",
                *(
                    f"  {REDUCTION_KINDS[kind].struct}<{self.value_type(dtype)}> m{n};"
                    for n, (kind, dtype) in enumerate(states.members)
                ),
                f"  DEV void merge(const {name}& other) {{",
                *(f"    m{n}.merge(other.m{n});" for n in range(len(states.members))),
                "  }",
                "};\n",
            ]
        return self.types[states]

    def _allocate(self, allocate: ir.Allocate) -> None:
        array = allocate.array
        name = self.names[array] = self.fresh(array.name)
        if array.start is not None:
            type = self._state_type(array.states) if array.states else self.stored_type(array.dtype)
            self.line(f"auto* {name} = ({type}*)(shared_memory() + {array.start});")
        elif array.width:
            type = f"Vector<{self.stored_type(array.dtype)}, {array.width}>"
            self.line(f"{type} {name}[{array.length // array.width}];")
        else:
            type = self._state_type(array.states) if array.states else self.value_type(array.dtype)
            self.line(f"{type} {name}[{array.length}];")

    def _guarded(self, target: Load, statement: str) -> None:
        self.line(f"if ({self.condition(target.mask)}) {statement}" if target.mask else statement)

    def _updater(self, kind: str, dtype: torch.dtype, is_atomic: bool) -> str:
        self.headers.add("scatter.cuh")
        return f"update{'_atomic' * is_atomic}<{REDUCTION_KINDS[kind].struct}<{self.value_type(dtype)}>>"

    def _packed(self, function: str, values: str, dtype: torch.dtype, buffer: Buffer, saturated: bool) -> str:
        type = self.stored_type(buffer.dtype)
        if not saturated and not _are_bits(dtype, buffer):
            return f"{function}<{type}>({values})"
        packed_as = f"Saturated<{type}>" if saturated else self.stored_type(dtype)
        return f"retyped<{type}>({function}<{packed_as}>({values}))"

    def _packed_one(self, store: Store) -> str:
        value = store.value
        return self._packed("pack_one", self.name(value), value.dtype, store.buffer, saturates(value))

    def _store(self, store: Store) -> None:
        buffer, value = store.buffer, self.name(store.value)
        if not isinstance(buffer, ir.Array):
            function, address = "store", self.address(self.pointer(buffer), store.offset)
            if store.combine:
                function = self._updater(store.combine, store.value.dtype, store.is_atomic)
            elif saturates(store.value) or _are_bits(store.value.dtype, buffer):
                function, value = "store_vector", self._packed_one(store)
            self._guarded(
                store.address, f"{function}({address}, {f'{{{value}}}' if store.is_atomic else value});"
            )
            return
        if buffer.width:
            value = self._packed_one(store)
        self._guarded(store.address, f"{self.place(buffer, store.offset)} = {value};")

    def _store_vector(self, store: ir.StoreVector) -> None:
        target, buffer = store.target, store.target.buffer
        value = self._packed("pack", self.names[store.values], store.values.dtype, buffer, store.saturates)
        if isinstance(buffer, ir.Array):
            self._guarded(target, f"{self.place(buffer, target.offset, store.values.length)} = {value};")
            return
        if store.atomic:
            function, address = (
                self._updater(store.atomic, buffer.dtype, True),
                self.address(self.pointer(buffer), target.offset),
            )
            self._guarded(target, f"{function}({address}, {self.names[store.values]});")
            return
        hint = f"<{self.hints[buffer]}>" if buffer in self.hints else ""
        self._guarded(
            target, f"store_vector{hint}({self.address(self.pointer(buffer), target.offset)}, {value});"
        )

    def _copy(self, copy: ir.Copy) -> None:
        source, array = copy.source, copy.target.buffer
        assert isinstance(array, ir.Array)
        target = self.place(
            array, copy.target.offset, int(source.lane.extent) if isinstance(source, ir.Vector) else 1
        )
        if copy.asynchronous:
            self.line(f"copy_vector_async(&{target}, {self.source_address(source)});")
        else:
            self.line(f"{target} = {self.vector(source)};")

    def _commit(self, _: ir.Commit) -> None:
        self.line("commit_copies();")

    def _wait(self, wait: ir.Wait) -> None:
        if wait.pending.terms:
            self.line(
                f"wait_copies_up_to<{min(int(wait.pending.bounds[1]), 7)}>({self.index(wait.pending)});"
            )
        else:
            self.line(f"wait_copies<{wait.pending.constant}>();")

    def _accumulate(self, add: ir.Accumulate) -> None:
        inputs = (f"{{{self.name(x)}}}" if isinstance(x, Expr) else self.names[x] for x in add.inputs)
        function = "add<1>" if isinstance(add.inputs[0], Expr) else "add"
        self.line(f"{self.vector(add.states)}.m{add.member}.{function}({', '.join(inputs)});")

    def _construct(self, construct: ir.Construct) -> None:
        self.line(f"{self.vector(construct.states)} = {{{', '.join(map(self.name, construct.inputs))}}};")

    def _share_count(self, share: ir.ShareCount) -> None:
        first, count = f"({self._operand(share.states)})", f"m{share.member}.count"
        loop = f"UNROLL for (int lane = 1; lane < {share.count}; lane++)"
        self.line(f"{loop} {first}[lane].{count} = {first}->{count};")

    def _barrier(self, barrier: ir.Barrier) -> None:
        self.line(f"{'__syncthreads' if barrier.kind == 'block' else barrier.kind}();")

    def _prefetch(self, prefetch: ir.Prefetch) -> None:
        address = self.address(self.pointer(prefetch.source.buffer), prefetch.source.offset)
        self.line(f"prefetch({address}{f', {prefetch.nbytes}' * bool(prefetch.nbytes)});")

    def _operand(self, operand: Load | Index | ir.TensorMap) -> str:
        if isinstance(operand, ir.TensorMap):
            return "&" + self.parameter(operand, "const __grid_constant__ TensorMap", "T", "map")
        if not isinstance(operand, Load):
            return self.index(operand)
        buffer = operand.buffer
        return self.address(
            self.names[buffer] if isinstance(buffer, ir.Array) else self.workspace(buffer), operand.offset
        )

    def _collective(self, call: ir.Collective) -> None:
        self.headers.add(call.header)
        code = f"{call.name}({', '.join(map(self._operand, call.operands))})"
        self.line(f"if (!{code}) return;" if call.may_exit else f"{code};")

    def _exit(self, _: ir.Exit) -> None:
        self.line("return;")

    def source(self) -> str:
        function = self.function
        for statement in ir.actions(function.body):
            if isinstance(statement, Store | ir.StoreVector):
                (buffer,) = ir.written_buffers(statement)
                if not isinstance(buffer, ir.Array):
                    self.pointer(buffer, written=True)
        thread, block = self.declare(function.thread), self.declare(function.block)
        self.line(f"const {self.index_type} {thread} = threadIdx.x, {block} = blockIdx.x;")
        self.body(function.body)
        parameters = ",\n    ".join(f"{type} {name}" for type, name, _, _ in self.parameters.values())
        bounds = f"__launch_bounds__({function.thread.extent}, {function.blocks_per_sm})"
        return "\n".join(
            [
                f"// {function.comment}",
                *([BATCH_INVARIANT] if function.batch_invariant else []),
                *(f'#include "{header}"' for header in sorted(self.headers)),
                "",
                *self.structs,
                f'extern "C" __global__ void {bounds} {function.name}(\n    {parameters}) {{',
                *self.lines,
                "}\n",
            ]
        )


_RENDERERS: dict[type, Callable[[_Renderer, Any], None]] = {
    ir.Let: _Renderer._let,
    ir.Define: _Renderer._define,
    ir.For: _Renderer._for,
    ir.If: _Renderer._if,
    ir.Allocate: _Renderer._allocate,
    Store: _Renderer._store,
    ir.StoreVector: _Renderer._store_vector,
    ir.Copy: _Renderer._copy,
    ir.Commit: _Renderer._commit,
    ir.Wait: _Renderer._wait,
    ir.Accumulate: _Renderer._accumulate,
    ir.Construct: _Renderer._construct,
    ir.ShareCount: _Renderer._share_count,
    ir.Barrier: _Renderer._barrier,
    ir.Prefetch: _Renderer._prefetch,
    ir.Collective: _Renderer._collective,
    ir.Exit: _Renderer._exit,
}


def render(function: ir.Function) -> tuple[Kernel, tuple[Operand, ...]]:
    """The kernel, and what each of its parameters stands for."""
    renderer = _Renderer(function)
    source = renderer.source()
    _, _, formats, operands = zip(*renderer.parameters.values())
    threads = int(function.thread.extent)
    shape = threads, function.shared_bytes, function.cluster, function.cooperative, function.is_dependent
    return Kernel(function.name, source, "".join(formats), *shape), operands
