"""A definition as an immutable, hashable value: one record for each call the user made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

import torch

from fusionfe.records.dtypes import DATA_TYPES, TORCH_DTYPES, DataType, Number


class Dim(NamedTuple):
    """What is known of one dim of a tensor while it is being recorded."""

    size: int  # -1 if known only at run time.
    broadcast: bool = False  # If its size is 1, it stretches to match another operand.
    expanded: bool = False  # One element stands for the whole dim: its stride is 0.

    @staticmethod
    def made(size: int, expanded: bool = False) -> Dim:
        """A dim that an op makes. Unlike an input's, it stretches if its size turns out to be 1."""
        return Dim(size, expanded or size in (1, -1), expanded and size != 1)

    @property
    def repeats(self) -> bool:
        """Whether all elements along this dim are known to be the same one."""
        return self.expanded or self.size == 1

    def dense(self) -> Dim:
        return Dim(self.size, self.broadcast and self.size in (1, -1)) if self.expanded else self


ONE = Dim.made(1)


class Type(NamedTuple):
    """The type of a tensor or a scalar."""

    dtype: torch.dtype
    dims: tuple[Dim, ...] = ()
    is_tensor: bool = True
    is_index: bool = False  # An int64 that the DSL calls DataType.Index.
    is_reduced: bool = False  # A reduction's result, which promotes like a tensor with dims even if 0-d.

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @property
    def data_type(self) -> DataType:
        return DataType.Index if self.is_index else DATA_TYPES[self.dtype]

    def with_dims(self, dims: Iterable[Dim]) -> Type:
        return Type(self.dtype, tuple(dims), True, self.is_index)

    @lru_cache(maxsize=1024)  # noqa: B019 (types are small values, and making one is slower than this)
    def with_data_type(self, data_type: DataType) -> Type:
        return Type(TORCH_DTYPES[data_type], self.dims, self.is_tensor, data_type is DataType.Index)

    def dense(self) -> Type:
        return self.with_dims(dim.dense() for dim in self.dims)


SCALAR_TYPES = {
    member: Type(dtype, (), False, member is DataType.Index) for member, dtype in TORCH_DTYPES.items()
}


class Ref:
    """The `index`-th value that a program computes. Get one from `ref`: equal ones are one object."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"ref({self.index})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ref, (self.index,)


_REFS: dict[int, Ref] = {}


@cache
def ref(index: int) -> Ref:
    return _REFS.setdefault(index, Ref(index))  # The cache alone could hand two threads two objects.


class Const:
    """A constant scalar. 0.0 and -0.0 differ, as do 1, 1.0 and True; NaN equals NaN."""

    __slots__ = ("_key", "type", "value")

    def __init__(self, value: Number, type: Type) -> None:
        self.value = value
        self.type = type
        is_plain = value and value == value and not isinstance(value, complex)
        self._key = (value if is_plain else repr(value), type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Const({self.value!r}, {self.type.data_type})"


Operand = Ref | Const
SizeEntry = int | Ref  # An entry of a shape, a slice bound or a pad width.


def substitute(arg: Any, replace: Callable[[Operand], Any]) -> Any:
    """`arg` with `replace` applied to each operand in it, however deep in tuples."""
    if isinstance(arg, tuple):
        return tuple(substitute(item, replace) for item in arg)
    return replace(arg) if isinstance(arg, (Ref, Const)) else arg


def refs_in(arg: Any) -> Iterator[Ref]:
    if isinstance(arg, Ref):
        yield arg
    elif isinstance(arg, tuple):
        for item in arg:
            yield from refs_in(item)


Origin = tuple[CodeType, int]  # The caller's code and bytecode offset, which are quicker to get than a line.


def describe_origin(origin: Origin) -> str:
    code, offset = origin
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, code.co_firstlineno)}"


class Record:
    """One call. `args` follow the parameters of the method named `op`, normalised.

    Tensors and scalars are `Ref` or `Const`, sizes are int or `Ref`, lists are tuples, and dims are not
    negative. `results` and `types` follow from `op` and `args`, so only those two are compared.

    `part_of` is the call of a composite op such as `softmax`, if that has made this record.
    """

    __slots__ = ("args", "op", "origin", "part_of", "results", "types")

    def __init__(
        self,
        op: str,
        args: tuple[Any, ...],
        results: tuple[Ref, ...],
        types: tuple[Type, ...],
        origin: Origin,
        part_of: Record | None = None,
    ) -> None:
        self.op = op
        self.args = args
        self.results = results
        self.types = types
        self.origin = origin
        self.part_of = part_of

    @property
    def line(self) -> str:
        """Where the user made the call, as "file:line"."""
        return describe_origin(self.origin)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and (self.op, self.args) == (other.op, other.args)

    def __hash__(self) -> int:
        return hash((self.op, self.args))

    def __repr__(self) -> str:
        return f"{self.results} = {self.op}{self.args}"


class RecordError(RuntimeError):
    """A call that cannot run on the given inputs.

    Equal programs share an executor, so the record may come from another definition. `position` lets the
    definition that was run name its own line.
    """

    def __init__(self, message: str, position: int = -1, reason: str = "") -> None:
        super().__init__(message)
        self.position = position
        self.reason = reason


class Program:
    """The records of a definition, in program order.

    Four ops mark its boundary:
        define_tensor(shape, contiguity, dtype, is_cpu, stride_order)
        define_scalar(dtype)
        add_output(output, alias_input or None)
        copy_to(dest, source), which has no result: `dest` itself stands for the new value.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = tuple(records)
        self._key = tuple([(record.op, record.args) for record in self.records])
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.records))

    @cached_property
    def calls(self) -> tuple[Record, ...]:
        """As the user made them: one record for each composite op, in place of its parts."""
        calls: list[Record] = []
        for record in self.records:
            if not calls or calls[-1] is not record.part_of:
                calls.append(record.part_of or record)
        known = {value for call in calls for value in call.results}
        # `fd.fusion.vals()` gives handles of the parts too, and whoever uses one needs it named.
        is_closed = all(value in known for call in calls for value in refs_in(call.args))
        return tuple(calls) if is_closed else self.records

    @cached_property
    def inputs(self) -> tuple[Record, ...]:
        return tuple(record for record in self.records if record.op in ("define_tensor", "define_scalar"))

    @cached_property
    def input_positions(self) -> dict[Ref, int]:
        return {record.results[0]: position for position, record in enumerate(self.inputs)}

    @cached_property
    def outputs(self) -> tuple[Ref, ...]:
        """What `execute` returns."""
        return tuple(r.args[0] for r in self.records if r.op == "add_output" and r.args[1] is None)

    @cached_property
    def updates(self) -> tuple[Record, ...]:
        """The `add_output(value, alias_input)` records. No input is the target of two."""
        return tuple(r for r in self.records if r.op == "add_output" and r.args[1] is not None)

    @cached_property
    def _values(self) -> list[tuple[Record, Type]]:
        return [(record, type) for record in self.records for type in record.types]

    def producer(self, value: Ref) -> Record:
        return self._values[value.index][0]

    def type_of(self, operand: Operand) -> Type:
        return operand.type if isinstance(operand, Const) else self._values[operand.index][1]

    def needed_by(
        self, records: Iterable[Record], follow: Callable[[Record], bool] = lambda record: True
    ) -> list[Record]:
        """`records` and the producers that they need, as far as `follow` accepts those, in program order."""
        pending = list(records)
        found = set(map(id, pending))
        while pending:
            for producer in map(self.producer, refs_in(pending.pop().args)):
                if id(producer) not in found and follow(producer):
                    found.add(id(producer))
                    pending.append(producer)
        return [record for record in self.records if id(record) in found]

    def error(self, record: Record, reason: str) -> RecordError:
        """The error to raise when `record` cannot run."""
        position = next(i for i, candidate in enumerate(self.records) if candidate is record)
        return RecordError(
            f"{reason}\n  in {(record.part_of or record).op}() at {record.line}", position, reason
        )
