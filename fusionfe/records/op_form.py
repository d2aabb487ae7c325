"""A program as a torch op has to be: its results share no memory, have known strides, and depend on no state.

`Form` says how one call of the op differs from the definition, and `op_program` records that variant.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusionfe import torch_private
from fusionfe.records.dtypes import DataType, compute_dtype, convert_number
from fusionfe.records.elementwise import ELEMENTWISE, dtypes_of
from fusionfe.records.handles import Tensor
from fusionfe.records.inputs import input_behind
from fusionfe.records.program import Program, Record, Ref, ref, refs_in, substitute
from fusionfe.records.replay import Scratch, call_again
from fusionfe.records.table import RANDOM, VIEWS, argument

_OFFSET_VIEWS = ("slice", "strided_slice", "select")


class Form(NamedTuple):
    """The op takes it as JSON. Exported programs hold that, so a field can be added but not changed."""

    orders: tuple[tuple[int, ...], ...] = ()  # the stride order of each result; if none, whatever comes
    scalars_in_tensors: tuple[int, ...] = ()  # the scalar inputs that are given as 0-d CPU tensors
    in_place: tuple[int, ...] | None = None  # For `execute_`: the inputs that are in its list `written`.
    differentiable: bool = False
    kept: tuple[int, ...] = ()  # values for the backward, by index; of an input, the old one
    backend: str | None = None
    options: tuple[tuple[str, Any], ...] = ()

    def text(self) -> str:
        return json.dumps({name: x for name, x in self._asdict().items() if x != self._field_defaults[name]})


@functools.lru_cache(maxsize=4096)
def form_of(text: str) -> Form:
    def frozen(x: Any) -> Any:
        return tuple(map(frozen, x)) if isinstance(x, list) else x

    return Form(**{name: frozen(x) for name, x in json.loads(text).items()})


def base_of(program: Program, value: Ref) -> Ref:
    while (record := program.producer(value)).op in VIEWS:
        value = record.args[0]
    return value


def written_inputs(program: Program) -> list[int]:
    dests = [r.args[1] for r in program.updates] + [r.args[0] for r in program.records if r.op == "copy_to"]
    bases = {base_of(program, dest) for dest in dests}
    return [position for value, position in program.input_positions.items() if value in bases]


def unseeded_draws(program: Program) -> list[Record]:
    """The op is given their standard values, so that torch knows of each draw and can repeat or save it."""
    return [r for r in program.records if r.op in RANDOM and argument(r, "rng_seed") is None]


def computed_outputs(program: Program, form: Form) -> list[Ref]:
    """An output that is an input is no result of the op, unless autograd must see it."""
    return [x for x in program.outputs if form.differentiable or input_behind(program, x) is None]


def scalars_that_can_be_tensors(program: Program) -> set[int]:
    """The scalar inputs that reach only operands which might as well be 0-d tensors."""
    needed: set[Ref] = set()
    for record in reversed(program.records):
        is_needed = not needed.isdisjoint(record.results) and not record.types[0].is_tensor
        free = int(record.op in ("cast", "set", "pow"))  # A constant exponent is far cheaper.
        if record.op in ELEMENTWISE and not free:
            free = len(record.args) - ELEMENTWISE[record.op].scalars
        needed.update(refs_in(record.args[0 if is_needed else free :]))
    scalars = (x for x in program.input_positions if not program.type_of(x).is_tensor and x not in needed)
    return {program.input_positions[x] for x in scalars}


@functools.lru_cache(maxsize=1024)
def op_program(program: Program, form: Form) -> Program:
    """It takes the definition's inputs, then a vector for each unseeded draw.

    It returns the computed outputs, the new value of each written input, and the kept values. With
    `form.in_place` it returns nothing: it updates its inputs, and takes one more for each computed output.
    """
    with torch_private.plain_tensors():
        return _Variant(program, form).program()


class _Variant(Scratch):
    def __init__(self, program: Program, form: Form) -> None:
        super().__init__()
        self._source, self._form = program, form
        self._values: dict[Ref, Any] = {}
        self._given: set[Ref] = set()  # the storages that the caller has, or gets
        self._updates: dict[Ref, Tensor] = {}

    def program(self) -> Program:
        source, form, records = self._source, self._form, self._recorder.records
        for position, record in enumerate(source.inputs):
            self._values[record.results[0]] = self._declare(record, position in form.scalars_in_tensors)
            records[-1].origin = record.origin
        declared = dict(self._values)
        draws = {
            record.results[0]: self.define_tensor([-1], True, compute_dtype(record.types[0].dtype))
            for record in unseeded_draws(source)
        }
        if form.in_place is None:
            dests = (base_of(source, record.args[0]) for record in source.records if record.op == "copy_to")
            for dest in dict.fromkeys(dest for dest in dests if dest in source.input_positions):
                self._values[dest] = self.ops.clone(self._values[dest])
        for record in source.records:
            start = len(records)
            self._values.update(zip(record.results, self._repeat(record, draws)))
            for new in records[start:]:
                new.origin, new.part_of = record.origin, record.part_of
        self._finish(declared)
        program = Program(records)
        program.calls = program.records  # `part_of` names the values of the definition, not these.
        return program

    def _declare(self, record: Record, is_in_tensor: bool) -> Any:
        if is_in_tensor:
            return self.define_tensor([], dtype=record.types[0].data_type, is_cpu=True)
        if record.op == "define_scalar":
            return self.define_scalar(*record.args)
        # Tracing has checked the contiguity, and a compiler may still change it.
        shape, contiguity, *others = record.args
        return self._tensor(shape, [x if x is None else False for x in contiguity], *others)

    def _handle(self, operand: Any) -> Any:
        return self._values[operand] if isinstance(operand, Ref) else self._recorder.handle(operand)

    def _repeat(self, record: Record, draws: dict[Ref, Tensor]) -> Sequence[Any]:
        if record.op in ("define_tensor", "define_scalar"):
            return []
        args = substitute(record.args, self._handle)
        if record.op == "add_output":
            if record.args[1] is not None:
                self._updates[record.args[1]] = args[0]
            return []
        if record.op in RANDOM and record.results[0] in draws:
            return [self._scaled(record, args, draws[record.results[0]])]
        if record.op in ELEMENTWISE and self._form.scalars_in_tensors:
            return [self._elementwise(record, list(args))]
        return call_again(self, record.op, args)

    def _elementwise(self, record: Record, args: list[Any]) -> Any:
        """A scalar that has become a tensor must not have more say in the dtype than it had."""
        for i, dtype in enumerate(dtypes_of(self._source, record).operands):
            if isinstance(args[i], Tensor) and not self._source.type_of(record.args[i]).is_tensor:
                args[i] = self.ops.cast(args[i], dtype)
        (result,), wanted = call_again(self, record.op, args), record.types[0].data_type
        return result if result.dtype() is wanted else self.ops.cast(result, wanted)

    def _scaled(self, record: Record, args: Sequence[Any], standard: Tensor) -> Tensor:
        ops, dtype = self.ops, record.types[0].data_type
        a, b = (ops.cast(x, standard.dtype()) for x in args[:2])
        values = ops.reshape(standard, args[2])
        if record.op == "normal":
            return ops.cast(values * b + a, dtype)
        values = ops.cast(values * (b - a) + a, dtype)
        return ops.where(ops.eq(values, ops.cast(b, dtype)), ops.cast(a, dtype), values)

    def _finish(self, declared: dict[Ref, Any]) -> None:
        source, form, ops = self._source, self._form, self.ops
        results = [self._values[x] for x in computed_outputs(source, form)]
        if form.in_place is not None:
            for dest, value in self._updates.items():
                self.add_output(value, self._values[dest])
            for x in results:
                self.add_output(x, self.define_tensor([-1] * x.ndim, dtype=x.dtype()))
            return
        for position in written_inputs(source):
            old = self._values[dest := source.inputs[position].results[0]]
            new = self._updates.get(dest, old)
            results.append(ops.expand(ops.cast(self._stretching(new), old.dtype()), old.shape()))
        results += [declared.get(value, self._values[value]) for value in map(ref, form.kept)]
        self._given.update(record.results[0] for record in Program(self._recorder.records).inputs)
        for i, x in enumerate(results):
            x = self._apart(x)
            if form.orders and x.ndim:
                x = ops.stride_order(x, form.orders[i] if i < len(form.orders) else [])
            self.add_output(x)

    def _stretching(self, x: Tensor) -> Tensor:
        """An update broadcasts any dim of size 1, however that was declared."""
        return (
            x
            if all(dim.broadcast or dim.size != -1 for dim in x.type.dims)
            else self.ops.reshape(x, x.shape())
        )

    def _apart(self, x: Tensor) -> Tensor:
        """At the start of a storage of its own."""
        base, has_offset = x, False
        while (op := self._recorder.producer(base).op) in VIEWS:
            base, has_offset = self._recorder.first_operand(base), has_offset or op in _OFFSET_VIEWS
        if has_offset or base.operand in self._given:
            return self.ops.clone(x)
        self._given.add(base.operand)
        return x


# The op has a list for each type of argument.


def packed(program: Program, form: Form, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[float]]:
    """The tensors that are only read, the integers and the floats among the definition's inputs."""
    tensors, integers, floats = [], [], []
    for position, (record, x) in enumerate(zip(program.inputs, inputs)):
        dtype = record.types[0].dtype
        if record.types[0].is_tensor or position in form.scalars_in_tensors:
            tensors += [] if position in (form.in_place or ()) else [x]
        elif dtype.is_complex:
            floats += [complex(x).real, complex(x).imag]
        elif dtype.is_floating_point:
            floats.append(float(x))
        else:
            integers.append(x if isinstance(x, torch.SymInt) else convert_number(int(x), torch.int64))
    return tensors, integers, floats


def unpacked(
    program: Program,
    form: Form,
    tensors: Sequence[Any],
    integers: Sequence[Any],
    floats: Sequence[float],
    written: Sequence[Any] = (),
) -> list[Any]:
    """The inputs of `op_program`."""
    reads, writes, whole, real = iter(tensors), iter(written), iter(integers), iter(floats)
    inputs = []
    for position, record in enumerate(program.inputs):
        type = record.types[0]
        if type.is_tensor or position in form.scalars_in_tensors:
            inputs.append(next(writes if position in (form.in_place or ()) else reads))
        elif type.dtype.is_complex:
            inputs.append(complex(next(real), next(real)))
        elif type.dtype.is_floating_point:
            inputs.append(next(real))
        elif type.data_type in (DataType.Bool, DataType.UInt64):
            inputs.append(convert_number(int(next(whole)), type.dtype))
        else:
            inputs.append(next(whole))
    return [*inputs, *reads, *writes]
