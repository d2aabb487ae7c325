"""The DSL's element types, and arithmetic on torch dtypes."""

import ctypes
import enum
import math

import torch

from fusionfe import torch_private

Number = bool | int | float | complex


class DataType(enum.Enum):
    """Element types. `Int` has 64 bits, `Index` is the type of sizes, and `Null` means "not given"."""

    Double = enum.auto()
    Float = enum.auto()
    Half = enum.auto()
    BFloat16 = enum.auto()
    Float8_e4m3fn = enum.auto()
    Float8_e5m2 = enum.auto()
    Float8_e8m0fnu = enum.auto()
    Float4_e2m1fn = enum.auto()
    Float4_e2m1fn_x2 = enum.auto()
    Int = enum.auto()
    Int32 = enum.auto()
    Int16 = enum.auto()
    Int8 = enum.auto()
    UInt8 = enum.auto()
    UInt64 = enum.auto()
    Index = enum.auto()
    Bool = enum.auto()
    ComplexFloat = enum.auto()
    ComplexDouble = enum.auto()
    Null = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and records are hashed on a hot path.

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


TORCH_DTYPES = {
    DataType.Double: torch.float64,
    DataType.Float: torch.float32,
    DataType.Half: torch.float16,
    DataType.BFloat16: torch.bfloat16,
    DataType.Float8_e4m3fn: torch.float8_e4m3fn,
    DataType.Float8_e5m2: torch.float8_e5m2,
    DataType.Float8_e8m0fnu: torch.float8_e8m0fnu,
    DataType.Float4_e2m1fn_x2: torch.float4_e2m1fn_x2,
    DataType.Int: torch.int64,
    DataType.Int32: torch.int32,
    DataType.Int16: torch.int16,
    DataType.Int8: torch.int8,
    DataType.UInt8: torch.uint8,
    DataType.UInt64: torch.uint64,
    DataType.Index: torch.int64,
    DataType.Bool: torch.bool,
    DataType.ComplexFloat: torch.complex64,
    DataType.ComplexDouble: torch.complex128,
}
DATA_TYPES = {dtype: member for member, dtype in TORCH_DTYPES.items() if member is not DataType.Index}

FP4 = torch.float4_e2m1fn_x2
"""Each element is a byte with two values, the first in its low bits. It has no value of its own: where one is
needed, to move the element, that is the byte."""

INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def to_data_type(dtype: DataType | torch.dtype) -> DataType:
    """The member that stands for `dtype`. Refuses types that no value can have."""
    if isinstance(dtype, DataType):
        if dtype in TORCH_DTYPES:
            return dtype
        if dtype is DataType.Float4_e2m1fn:  # As in torch, such values exist only in pairs.
            return DataType.Float4_e2m1fn_x2
        if dtype is DataType.Null:
            raise RuntimeError("a value cannot have the dtype DataType.Null")
    elif isinstance(dtype, torch.dtype):
        if dtype in DATA_TYPES:
            return DATA_TYPES[dtype]
    else:
        raise TypeError(f"expected a DataType, got {dtype!r}")
    raise NotImplementedError(f"fusionfe does not support {dtype}")


class Category(enum.IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3


def category(dtype: torch.dtype) -> Category:
    if dtype.is_floating_point:
        return Category.FLOATING
    if dtype.is_complex:
        return Category.COMPLEX
    return Category.BOOL if dtype is torch.bool else Category.INTEGER


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done: float32 for 8- and 16-bit floats."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def is_narrow(dtype: torch.dtype) -> bool:
    """Stored in 16 bits or fewer, and computed as float."""
    return dtype.is_floating_point and dtype.itemsize < 4


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def complex_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype is torch.float64 else torch.complex64


def wider(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """The common dtype of two operands of equal standing."""
    if a is b:
        return a
    low, high = sorted((a, b), key=category)
    if category(low) < Category.FLOATING and category(low) < category(high):
        return high
    if torch.uint64 in (a, b):
        raise RuntimeError(f"{DATA_TYPES[a]} and {DATA_TYPES[b]} have no common dtype; cast one of them")
    return torch.promote_types(compute_dtype(a), compute_dtype(b))


def extremes(dtype: torch.dtype) -> tuple[Number, Number]:
    """The least and the greatest value of a real dtype."""
    if dtype.is_floating_point:
        return -math.inf, math.inf
    if dtype is torch.bool:
        return False, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def convert_number(value: Number, dtype: torch.dtype) -> Number:
    """`value` as `dtype` holds it: floats are rounded, and integers truncated and wrapped."""
    if dtype is torch.bool:
        return bool(value)
    if dtype.is_complex:
        if dtype is torch.complex128:
            return complex(value)
        return _rounded(value, torch.complex128, dtype)
    if dtype is torch.float64:
        return float(value.real)
    if dtype is torch.float32:
        return ctypes.c_float(float(value.real)).value
    if dtype is FP4:
        return float(convert_number(value, torch.uint8).real)
    if dtype.is_floating_point:
        return _rounded(float(value.real), torch.float64, dtype)
    if not math.isfinite(value.real):
        raise RuntimeError(f"{value} cannot be converted to {DATA_TYPES[dtype]}")
    least = torch.iinfo(dtype).min
    return (int(value.real) - least) % (1 << 8 * dtype.itemsize) + least


def _rounded(value: Number, exact: torch.dtype, dtype: torch.dtype) -> Number:
    with torch_private.outside_tracing():
        return torch.tensor(value, dtype=exact, device="cpu").to(dtype).item()


def convert_tensor(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, without torch's warning about the imaginary part and its gaps around 8-bit floats."""
    if x.dtype is dtype:
        return x
    if x.is_complex() and not dtype.is_complex and dtype is not torch.bool:
        x = x.real
    if FP4 in (x.dtype, dtype):
        return x.view(torch.uint8).to(dtype) if x.dtype is FP4 else x.to(torch.uint8).view(FP4)
    return x.to(compute_dtype(x.dtype)).to(dtype)


def copyable(x: torch.Tensor) -> torch.Tensor:
    """A view of x that torch can copy, which it cannot do with fp4."""
    return x.view(torch.uint8) if x.dtype is FP4 else x


def for_accumulating(x: torch.Tensor) -> torch.Tensor:
    """x in the dtype that is accumulated in: at least float32, or else int64."""
    return x.to(compute_dtype(x.dtype) if x.is_floating_point() or x.is_complex() else torch.int64)
