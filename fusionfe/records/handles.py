"""The objects that stand for tensors and scalars while a definition is recorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusionfe.records.arguments import dsl_call, plain_number
from fusionfe.records.dtypes import DataType, Number
from fusionfe.records.program import Operand, Ref, Type

if TYPE_CHECKING:
    from fusionfe.records.recorder import Recorder


def _unary(op: str) -> Callable[[Val], Any]:
    return dsl_call(lambda self: self.recorder.elementwise(op, (self,)), op)


def _binary(op: str) -> Callable[[Val, Val | Number], Any]:
    return dsl_call(lambda self, other: self.recorder.elementwise(op, (self, other)), op)


def _reflected(op: str) -> Callable[[Val, Number], Any]:
    return dsl_call(lambda self, other: self.recorder.elementwise(op, (other, self)), op)


class Val:
    """A tensor or a scalar of a definition.

    Python's operators record ops. As in nvFuser, `/` is `div` and `%` is `mod`, which truncate integers,
    and `==` tells whether two handles stand for one value. Python can branch on a comparison only if it is
    of constants and fixed sizes.
    """

    __slots__ = ("operand", "recorder", "type")
    __array_ufunc__ = None  # So that `numpy.float32(1) < x` is left to x.

    def __init__(self, recorder: Recorder, operand: Operand, type: Type) -> None:
        self.recorder = recorder
        self.operand = operand
        self.type = type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Val) and self.operand is other.operand and self.recorder is other.recorder

    def __hash__(self) -> int:
        return id(self.operand)

    def __bool__(self) -> bool:
        return self.recorder.truth(self)

    def dtype(self) -> DataType:
        return self.type.data_type

    def is_tensor(self) -> bool:
        return self.type.is_tensor

    def is_symbolic(self) -> bool:
        """Whether the value is known only at run time."""
        return isinstance(self.operand, Ref)

    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("bitwise_not")
    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _binary("mod"), _reflected("mod")
    __pow__, __rpow__ = _binary("pow"), _reflected("pow")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _binary("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _binary("bitwise_right_shift"), _reflected("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")


class Scalar(Val):
    """A constant, a scalar input, a size, or arithmetic on those."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        """Scalars whose values are known, such as fixed sizes, compare as those numbers do."""
        if super().__eq__(other):
            return True
        number = other.recorder.known_value(other) if isinstance(other, Scalar) else plain_number(other)
        return isinstance(number, Number) and self.recorder.known_value(self) == number

    __hash__ = Val.__hash__

    def __repr__(self) -> str:
        value = f"s{self.operand.index}" if isinstance(self.operand, Ref) else repr(self.operand.value)
        return f"Scalar({value}, {self.dtype()})"


class Tensor(Val):
    """A tensor whose rank and dtype are fixed, and whose sizes may be known only at run time."""

    __slots__ = ()
    operand: Ref

    @property
    def ndim(self) -> int:
        return len(self.type.dims)

    def shape(self) -> list[Scalar]:
        return self.recorder.shape(self)

    @dsl_call
    def size(self, dim: int) -> Scalar:
        return self.recorder.size(self, dim)

    def __repr__(self) -> str:
        return f"Tensor(tv{self.operand.index}, {list(self.type.sizes)}, {self.dtype()})"


ScalarLike = Scalar | Number
SizeLike = Scalar | int
ValLike = Val | Number
