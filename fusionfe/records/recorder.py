"""Collects the records of one definition, and turns handles into operands and back."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionfe.records.arguments import constant, integer, sequence, user_origin, wrap_dim
from fusionfe.records.dtypes import FP4, Category, DataType, Number, category, extremes
from fusionfe.records.elementwise import result_type
from fusionfe.records.handles import Scalar, Tensor, Val
from fusionfe.records.program import (
    SCALAR_TYPES,
    Const,
    Operand,
    Program,
    Record,
    Ref,
    SizeEntry,
    Type,
    describe_origin,
    ref,
    refs_in,
)
from fusionfe.records.promotion import check_fits
from fusionfe.records.scalars import scalar_value
from fusionfe.records.table import VIEWS

_INDEX = SCALAR_TYPES[DataType.Index]
_INTEGER_TESTS = ("mod", "fmod", "remainder", "bitwise_and")  # `if size % 2:` is never a test for None.
_TAKE_FP4 = {
    *"define_tensor add_output shape size cast clone segment_set copy_to aten scaled_product".split(),  # noqa: SIM905
    *"cat flip gather take_along_axis index_select embedding_fwd".split(),  # noqa: SIM905
}
_FINISHED = "Attempting to add to a completed definition!"


class Recorder:
    __slots__ = ("_has_fp4", "_producers", "_program", "_updated", "finished", "handles", "records")

    def __init__(self, handles: tuple[type[Scalar], type[Tensor]] = (Scalar, Tensor)) -> None:
        self.handles: tuple[Any, Any] = handles  # Indexed by `Type.is_tensor`.
        self.records: list[Record] = []
        self.finished = False
        self._updated: set[Ref] = set()
        self._producers: list[Record] = []
        self._program: Program | None = None
        self._has_fp4 = False

    def program(self) -> Program:
        """What has been recorded so far."""
        if self.finished and self._program is None:
            self._program = Program(self.records)
        return self._program or Program(self.records)

    def __deepcopy__(self, memo: Any) -> "Recorder":
        """Records never change, so the copy shares them, and with them the user's lines."""
        twin = Recorder(self.handles)
        twin.records, twin.finished = list(self.records), self.finished
        twin._updated, twin._producers = set(self._updated), list(self._producers)
        twin._has_fp4 = self._has_fp4
        return twin

    def record(self, op: str, args: tuple[Any, ...], type: Type) -> Any:
        """Appends a call that has one result, and returns its handle."""
        if self.finished:
            raise RuntimeError(_FINISHED)
        if self._has_fp4 or type.dtype is FP4:
            self._check_fp4(op, args, (type,))
        result = ref(len(self._producers))
        record = Record(op, args, (result,), (type,), user_origin())
        self.records.append(record)
        self._producers.append(record)
        return self.handles[type.is_tensor](self, result, type)

    def record_many(self, op: str, args: tuple[Any, ...], types: Sequence[Type]) -> list[Any]:
        if self.finished:
            raise RuntimeError(_FINISHED)
        if self._has_fp4 or op == "aten":
            self._check_fp4(op, args, types)
        results, handles = [], []
        for index, type in enumerate(types, len(self._producers)):
            results.append(ref(index))
            handles.append(self.handles[type.is_tensor](self, results[-1], type))
        record = Record(op, args, tuple(results), tuple(types), user_origin())
        self.records.append(record)
        self._producers += [record] * len(types)
        return handles

    def _check_fp4(self, op: str, args: tuple[Any, ...], types: Sequence[Type]) -> None:
        """An element is a pair of values, so it can be moved or converted, and no more."""
        operands = [self.handle(x).type.dtype is FP4 for x in refs_in(args)]
        if not any(operands) and all(type.dtype is not FP4 for type in types):
            return
        self._has_fp4 = True
        if op not in _TAKE_FP4 and op not in VIEWS:
            raise RuntimeError(f"{op} is not defined for DataType.Float4_e2m1fn_x2; cast it first")
        if op in ("copy_to", "add_output") and not all(operands):
            raise RuntimeError("a write cannot convert to or from DataType.Float4_e2m1fn_x2; cast first")

    def truncate(self, count: int) -> None:
        """Forgets all but the first `count` records."""
        while len(self.records) > count:
            record = self.records.pop()
            del self._producers[len(self._producers) - len(record.results) :]
            if record.op == "add_output":
                self._updated.discard(record.args[1])

    def handle(self, operand: Operand) -> Any:
        if isinstance(operand, Const):
            return self.handles[False](self, operand, operand.type)
        record = self._producers[operand.index]
        type = record.types[record.results.index(operand)]
        return self.handles[type.is_tensor](self, operand, type)

    def output(self, value: Tensor, alias_input: Tensor | None) -> None:
        if isinstance(value, Scalar):
            raise RuntimeError("only tensors can be outputs; ops.full makes one of a scalar")
        if alias_input is None:
            self.record_many("add_output", (self.tensor(value, "output"), None), ())
        else:
            self.update(alias_input, value)

    def update(self, dest: Tensor, value: Tensor) -> None:
        """Records an alias output: `value` is written into the input `dest` after all else is read."""
        args = self.tensor(value, "output"), self.tensor(dest, "alias_input")
        if self.producer(dest).op != "define_tensor":
            raise RuntimeError("only an input of the definition can be updated by an output; see copy_to")
        if dest.operand in self._updated:
            raise RuntimeError("this input is already updated by another output; see copy_to")
        check_fits(value.type, dest.type)
        self.record_many("add_output", args, ())
        self._updated.add(dest.operand)

    def producer(self, x: Tensor) -> Record:
        return self._producers[x.operand.index]

    def first_operand(self, x: Tensor) -> Tensor:
        """The tensor that the producer of `x` took first."""
        return self.handle(self.producer(x).args[0])

    def uncast(self, x: Tensor) -> Tensor:
        """What `x` is a cast of, or else `x`."""
        return self.first_operand(x) if self.producer(x).op == "cast" else x

    # What Python may ask of a handle

    def known_value(self, x: Scalar) -> Number | None:
        """The value of a scalar that follows from constants and fixed sizes alone."""
        known: dict[Operand, Any] = {}

        def value_of(operand: Operand) -> Any:
            return operand.value if isinstance(operand, Const) else known.get(operand)

        pending = [x.operand]
        while pending:
            operand = pending[-1]
            if isinstance(operand, Ref) and operand not in known:
                record = self._producers[operand.index]
                if record.op == "define_scalar":
                    return None
                if record.op in ("shape", "size"):
                    dim = record.args[1] if record.op == "size" else record.results.index(operand)
                    known[operand] = self.handle(record.args[0]).type.dims[dim].size
                    if known[operand] == -1:
                        return None
                elif missing := [ref for ref in refs_in(record.args) if ref not in known]:
                    pending += missing
                    continue
                else:
                    known[operand] = scalar_value(record, value_of, lambda x: self.handle(x).type)
            pending.pop()
        return value_of(x.operand)

    def truth(self, x: Val) -> bool:
        """A condition gives its value, or raises if that is not known. Any other handle is true."""
        is_bool = x.type.dtype is torch.bool
        if isinstance(x, Tensor):
            while is_bool and self.producer(x).op in VIEWS:
                x = self.first_operand(x)
            if not is_bool or self.producer(x).op == "define_tensor":
                return True
        elif isinstance(x.operand, Const):
            return not is_bool or bool(x.operand.value)
        elif isinstance(x, Scalar):
            if (value := self.known_value(x)) is not None:
                return bool(value)
            if not is_bool and self._producers[x.operand.index].op not in _INTEGER_TESTS:
                return True
        raise TypeError(
            f"Python cannot branch on {x!r}, whose value is known only when the definition runs. Choose with "
            f"ops.where(condition, a, b), or test for a missing value with `is None`\n"
            f"  in a condition at {describe_origin(user_origin(2))}"
        )

    # Arguments

    def value(self, x: Any) -> Val:
        """A handle of this definition, given one or a number."""
        if not isinstance(x, Val):
            return self.handle(constant(x))
        if x.recorder is not self:
            raise RuntimeError(f"{x!r} belongs to another definition")
        return x

    def tensor(self, x: Any, what: str = "the operand") -> Ref:
        if not isinstance(x, Tensor):
            raise TypeError(f"{what} must be a tensor of this definition, got {type(x).__name__}")
        if x.recorder is not self:
            raise RuntimeError(f"{x!r} belongs to another definition")
        return x.operand

    def optional_tensor(self, x: Any, what: str) -> Ref | None:
        return None if x is None else self.tensor(x, what)

    def scalar(self, x: Any, what: str) -> Val:
        if isinstance(x, Tensor):
            raise TypeError(f"{what} must be a scalar, got a tensor")
        return self.value(x)

    def optional_scalar(self, x: Any, what: str) -> Operand | None:
        return None if x is None else self.scalar(x, what).operand

    def size_entry(self, x: Any, what: str) -> SizeEntry:
        if not isinstance(x, Scalar):
            return integer(x, what)
        if category(x.type.dtype) is not Category.INTEGER:
            raise RuntimeError(f"{what} must be integer, got a scalar of {x.dtype()}")
        operand = self.value(x).operand
        return operand if isinstance(operand, Ref) else int(operand.value.real)

    def sizes(self, values: Any, what: str) -> tuple[SizeEntry, ...]:
        return tuple([self.size_entry(x, what) for x in sequence(values, what)])

    def bounds(self, x: Any, low: Any, high: Any) -> list[Val]:
        """Bounds for values of x's dtype. Missing ones, and constants beyond it, become its extremes."""
        least, greatest = extremes(self.value(x).type.dtype.to_real())
        bounds = []
        for bound, default in ((low, least), (high, greatest)):
            bound = self.scalar(default if bound is None else bound, "a bound")
            if isinstance(bound.operand, Const) and bound.operand.value.real < least.real:
                bound = self.value(least)
            elif isinstance(bound.operand, Const) and bound.operand.value.real > greatest.real:
                bound = self.value(greatest)
            bounds.append(bound)
        return bounds

    # The ops that handles offer too

    def elementwise(self, op: str, args: tuple[Any, ...]) -> Any:
        operands: list[Operand] = []
        types = []
        for arg in args:
            if not isinstance(arg, Val):
                arg = constant(arg)
                operands.append(arg)
            else:
                operands.append((arg if arg.recorder is self else self.value(arg)).operand)
            types.append(arg.type)
        return self.record(op, tuple(operands), result_type(op, tuple(types)))

    def shape(self, x: Tensor) -> list[Scalar]:
        args = (self.tensor(x),)
        return self.record_many("shape", args, (_INDEX,) * x.ndim) if x.ndim else []

    def size(self, x: Tensor, dim: int) -> Scalar:
        return self.record("size", (self.tensor(x), wrap_dim(dim, x.ndim)), _INDEX)
