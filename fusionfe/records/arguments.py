"""Checks of the plain Python arguments of DSL calls, and the wording of their errors."""

import decimal
import functools
import numbers
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy

from fusionfe.records.dtypes import DataType
from fusionfe.records.program import SCALAR_TYPES, Const, Origin, describe_origin

Method = TypeVar("Method", bound=Callable[..., Any])

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_BOOL, _INT, _UINT = SCALAR_TYPES[DataType.Bool], SCALAR_TYPES[DataType.Int], SCALAR_TYPES[DataType.UInt64]
_DOUBLE, _COMPLEX = SCALAR_TYPES[DataType.Double], SCALAR_TYPES[DataType.ComplexDouble]
_NUMBER_TYPES: tuple[tuple[Any, type], ...] = (
    ((bool, numpy.bool_), bool),
    (numbers.Integral, int),
    ((numbers.Real, decimal.Decimal), float),
    (numbers.Complex, complex),
)


def user_origin(depth: int = 4) -> Origin:
    """The innermost call from outside this package. Frames below `depth` are ours, and costly to visit."""
    frame = sys._getframe(depth)
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def dsl_call(method: Method, name: str = "") -> Method:
    """Makes the errors of a DSL method name the call and the user's line."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (TypeError, RuntimeError) as error:
            _name_call(error, name or method.__name__)
            raise

    return cast(Method, call)


def atomic_call(method: Method) -> Method:
    """`dsl_call` for a method that may make several records. If it raises, none of them stays.

    It serves a function too, whose first parameter is the definition `fd`.
    """

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        recorder = (args[0] if args else kwargs["fd"])._recorder
        count = len(recorder.records)
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            recorder.truncate(count)
            if isinstance(error, (TypeError, RuntimeError)):
                _name_call(error, method.__name__)
            raise

    return cast(Method, call)


def _name_call(error: Exception, name: str) -> None:
    reason = str(error)
    if "\n  in " not in reason:  # Else an op that this one is made of has named itself.
        prefix = "incompatible function arguments: " if isinstance(error, TypeError) else ""
        error.args = (f"{prefix}{reason}\n  in {name}() at {describe_origin(user_origin(3))}",)


def plain_number(value: Any) -> Any:
    """A bool, int, float or complex for a number of any of Python's or numpy's types. All else stays."""
    if isinstance(value, numpy.ndarray) and not value.ndim:
        value = value[()]
    return next((plain(value) for types, plain in _NUMBER_TYPES if isinstance(value, types)), value)


def integer(value: Any, what: str) -> int:
    if type(value) is not int:
        if not isinstance(plain_number(value), int):
            raise TypeError(f"{what} must be an integer, got {value!r}")
        value = int(value)
    if not -(2**63) <= value < 2**63:
        raise TypeError(f"{what} must fit in 64 bits, got {value}")
    return value


def flag(value: Any, what: str) -> bool:
    if value is True or value is False:
        return value
    if not (isinstance(plain_number(value), int) and value in (0, 1)):
        raise TypeError(f"{what} must be a bool, got {value!r}")
    return bool(value)


def sequence(values: Any, what: str) -> Sequence[Any]:
    if isinstance(values, (list, tuple, range)):
        return values
    if isinstance(values, (Sequence, Iterator)) and not isinstance(values, (str, bytes)):
        return list(values)
    if isinstance(values, numpy.ndarray) and values.ndim == 1:
        return values.tolist()
    raise TypeError(f"{what} must be a list or a tuple, got {values!r}")


def integers(values: Any, what: str) -> tuple[int, ...]:
    values = sequence(values, what)
    for value in values:
        if type(value) is not int or not -(2**63) <= value < 2**63:
            return tuple([integer(value, what) for value in values])
    return tuple(values)


def wrap_dim(dim: Any, rank: int, context: str = "") -> int:
    dim = integer(dim, "a dim")
    if not -rank <= dim < rank:
        raise RuntimeError(f"{context}Tried to access out of boundary index {dim} of {rank} dims")
    return dim + rank if dim < 0 else dim


def wrap_dims(dims: Any, rank: int, context: str = "") -> tuple[int, ...]:
    dims = sequence(dims, "dims")
    wrapped = tuple([wrap_dim(dim, rank, context) for dim in dims])
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"dims must be unique, got duplicated entries in {list(dims)}")
    return wrapped


def check_sizes(sizes: Sequence[Any], least: int = -1) -> None:
    for i, size in enumerate(sizes):
        if type(size) is int and size < least:
            symbolic = "symbolic(-1), " if size < -1 else ""
            raise RuntimeError(
                f"The value {size} at index {i} was neither {symbolic}zero_element(0), broadcast(1), "
                "or static(>1)"
            )


def constant(value: Any) -> Const:
    """A number with the dtype that its type implies. As in torch, integers from 2**63 on are unsigned."""
    if type(value) is float:
        return Const(value, _DOUBLE)
    if type(value) is int:
        if not -(2**63) <= value < 2**64:
            raise TypeError(f"a constant must fit in 64 bits, got {value}")
        return Const(value, _INT if value < 2**63 else _UINT)
    if type(value) is bool:
        return Const(value, _BOOL)
    if type(value) is complex:
        return Const(value, _COMPLEX)
    if (number := plain_number(value)) is value:
        raise TypeError(f"expected a value of this definition or a number, got {type(value).__name__}")
    return constant(number)
