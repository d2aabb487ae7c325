"""The handles and the spellings of ops in the first two generations."""

import functools
from collections.abc import Callable
from typing import Any

from fusionfe.compat import definition
from fusionfe.records import handles
from fusionfe.records.arguments import atomic_call, dsl_call, plain_number, wrap_dim
from fusionfe.records.dtypes import DataType
from fusionfe.records.program import Ref


class Vector(list[Any]):
    """The scalars of a shape."""

    @property
    def size(self) -> int:
        return len(self)

    @dsl_call
    def at(self, index: int) -> Any:
        return self[wrap_dim(index, len(self))]


class _Handle(handles.Val):
    __slots__ = ()

    @property
    def index(self) -> int:
        """The number of the value in its definition; -1 for a constant."""
        return self.operand.index if isinstance(self.operand, Ref) else -1

    def _compare(self, op: str, other: Any) -> Any:
        if isinstance(other, handles.Val) and self.is_tensor() != other.is_tensor():
            return getattr(Operators(self.recorder), op)(self, other)
        return super().__eq__(other) == (op == "eq")

    def __eq__(self, other: object) -> Any:
        return self._compare("eq", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("ne", other)

    __hash__ = handles.Val.__hash__

    def __getattr__(self, name: str) -> Any:
        """For some weeks of 2023, ops were methods too."""
        if name.startswith("_") or not hasattr(Operators, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return functools.partial(getattr(Operators(self.recorder), name), self)


class Scalar(_Handle, handles.Scalar):
    __slots__ = ()


class Tensor(_Handle, handles.Tensor):
    __slots__ = ()

    def shape(self) -> Vector:
        return Vector(super().shape())


def renaming(method: Callable[..., Any], **new_names: str) -> Any:
    """`method`, also under older keywords."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        renamed = {new_names.get(name, name): value for name, value in kwargs.items()}
        if len(renamed) < len(kwargs):
            raise TypeError(f"incompatible function arguments: {method.__name__} got one argument twice")
        return method(*args, **renamed)

    return call


def _with_positional_dtype(draw: Callable[..., Any]) -> Any:
    @functools.wraps(draw)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and isinstance(args[3], DataType):
            return draw(self, *args[:3], dtype=args[3], **kwargs)
        return draw(self, *args, **kwargs)

    return call


_Current = definition.Operators


class Operators(_Current):
    _attention_has_bias = False

    sum, prod, max, min, var, var_mean = (
        renaming(getattr(_Current, name), axes="dims", axis="dims")
        for name in ("sum", "prod", "max", "min", "var", "var_mean")
    )
    gather, take_along_axis, scatter, triu = (
        renaming(getattr(_Current, name), arg1="arg", input="arg")
        for name in ("gather", "take_along_axis", "scatter", "triu")
    )
    broadcast_in_dim = renaming(_Current.broadcast_in_dim, output_shape="shape")
    full = renaming(_Current.full, size="shape", arg="fill_value")
    sdpfa_bwd = renaming(_Current.sdpfa_bwd, log_sumexp="logsumexp")
    uniform = _with_positional_dtype(_Current.uniform)
    normal = _with_positional_dtype(_Current.normal)

    def reshape(self, arg: Any, *args: Any, original_shape: Any = None, **kwargs: Any) -> Any:
        """The new shape comes last. The original one, which came before it, says nothing new."""
        has_original = len(args) + len(kwargs) == 2
        return super().reshape(arg, *args[has_original:], **kwargs)

    view = reshape

    def squeeze(self, arg: Any, *args: Any, original_shape: Any = None, **kwargs: Any) -> Any:
        if "dim" in kwargs:
            kwargs["dims"] = kwargs.pop("dim")
        if args and ("dims" in kwargs or (len(args) > 1 and not isinstance(plain_number(args[1]), bool))):
            original_shape, args = args[0], args[1:]
        if original_shape is None:
            return super().squeeze(arg, *args, **kwargs)
        return self._squeeze_sized(arg, *args, **kwargs)

    @atomic_call
    def _squeeze_sized(self, arg: Any, dims: Any) -> Any:
        """With an original shape, a dim that was declared as -1 could be squeezed too."""
        self._recorder.tensor(arg)
        dims = [wrap_dim(dim, arg.ndim) for dim in ([dims] if isinstance(plain_number(dims), int) else dims)]
        if not all(arg.type.dims[dim].broadcast for dim in dims):
            arg = self.reshape(arg, [1 if dim in dims else size for dim, size in enumerate(arg.shape())])
        return super().squeeze(arg, dims)

    def shape(self, arg: Any) -> Vector:
        return Vector(super().shape(arg))

    def tensor_sizes(self, arg: Any) -> list[Any]:
        return super().shape(arg)

    def at(self, arg: Any, index: int) -> Any:
        return Vector(arg).at(index)


class FirstOperators(Operators):
    """In a definition that is opened as `FusionDefinition(fusion)`."""

    def div(self, a: Any, b: Any, /) -> Any:
        return self.truediv(a, b)
