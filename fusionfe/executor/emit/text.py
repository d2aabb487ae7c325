"""The text of one kernel as it grows: statements, fresh names, parameters, headers and shared memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fusionfe.ir.expr import Parameter
from fusionfe.ir.graph import CallerMemory, Write
from fusionfe.ir.layout import Buffer
from fusionfe.ir.sizes import Size, Sym
from fusionfe.records.dtypes import Number, compute_dtype
from fusionfe.records.elementwise import CUDA_TYPES

_NARROW_TYPES = {
    torch.float16: "half",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
    torch.float8_e8m0fnu: "fp8_e8m0",
}


@dataclass(frozen=True)
class Magic:
    """The constant with which a kernel divides by a size that it learns at launch."""

    divisor: Sym


@dataclass(frozen=True)
class Service:
    """What the launcher supplies itself: "counters", "index_flag", "seed", "offset" or "seed_tensor"."""

    name: str


Operand: TypeAlias = Buffer | Sym | Magic | Parameter | Service


def is_narrow(dtype: torch.dtype) -> bool:
    """Stored in 16 bits or fewer, and computed as float."""
    return dtype in _NARROW_TYPES


def constant(value: Number, dtype: torch.dtype) -> str:
    """C++ for a value of the type in which `dtype` is computed."""
    dtype = compute_dtype(dtype)
    if dtype.is_complex:
        parts = (constant(part, dtype.to_real()) for part in (value.real, value.imag))
        return f"{CUDA_TYPES[dtype]}{{{', '.join(parts)}}}"
    if dtype == torch.bool:
        return str(bool(value)).lower()
    if isinstance(value, int):
        if dtype == torch.int32 and value > -(2**31):
            return str(value) if value >= 0 else f"({value})"
        return f"{CUDA_TYPES[dtype]}({value if abs(value) < 2**31 else f'{value % 2**64:#x}ull'})"
    assert isinstance(value, float)
    if math.isfinite(value):
        text = repr(value) if dtype == torch.float64 else f"{_shortest_float(value)}f"
    else:
        text = "NAN_F" if math.isnan(value) else "INF_F" if value > 0 else "-INF_F"
        text = f"double({text})" if dtype == torch.float64 else text
    return f"({text})" if text.startswith("-") else text


def _shortest_float(value: float) -> str:
    import numpy

    return str(numpy.float32(value))


class Text:
    def __init__(self, wide_indices: bool) -> None:
        self.index_type = "i64" if wide_indices else "int"
        self.lines: list[str] = []
        self.types: list[str] = []  # declarations that precede the kernel
        self.headers = {"index.cuh"}
        self.parameters: dict[object, tuple[str, str, str, Operand]] = {}  # type, name, format, value
        self.shared_bytes = 0
        self.tickets: Size = 0  # counters in use for finding the last block of a group
        self._depth = 1
        self._counts: Counter[str] = Counter()

    def line(self, text: str = "") -> None:
        self.lines.append("  " * self._depth + text if text else "")

    @contextmanager
    def block(self, opening: str | None, closing: str = "}") -> Iterator[None]:
        """Braces after `opening`, or none if that is None."""
        if opening is None:
            yield
            return
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line(closing)

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def stored_type(self, dtype: torch.dtype) -> str:
        if dtype.is_complex:
            self.headers.add("complex.cuh")
        return _NARROW_TYPES.get(dtype) or CUDA_TYPES[dtype]

    def value_type(self, dtype: torch.dtype) -> str:
        return self.stored_type(compute_dtype(dtype))

    def parameter(self, value: Operand, type: str, format: str, stem: str, key: object = None) -> str:
        key = value if key is None else key
        if key not in self.parameters:
            name = stem if isinstance(value, Service) else self.fresh(stem)
            self.parameters[key] = (type, name, format, value)
        return self.parameters[key][1]

    def declare(self, buffer: Buffer, written: bool) -> None:
        """Written buffers come first, so that an input that is updated has one pointer for both uses."""
        type = f"{'' if written else 'const '}{self.stored_type(buffer.dtype)}* __restrict__"
        stem = "inout" if isinstance(buffer, Write) else "out" if written else "in"
        self.parameter(buffer, type, "P", stem, self._key(buffer))

    def pointer(self, buffer: Buffer) -> str:
        return self.parameters[self._key(buffer)][1]

    @staticmethod
    def _key(buffer: Buffer) -> object:
        return ("input", buffer.slot) if isinstance(buffer, CallerMemory) else buffer

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return self.parameter(size, self.index_type, "i" if self.index_type == "int" else "q", "n", str(size))

    def divide(self, function: str, numerator: str, divisor: Size) -> str:
        """`function` is "udiv" or "umod"."""
        arguments = [numerator, self.size(divisor)]
        if isinstance(divisor, Sym) and self.index_type == "int":
            arguments.append(self.parameter(Magic(divisor), "u64", "Q", "magic", f"magic {divisor}"))
        return f"{function}({', '.join(arguments)})"

    def shared(self, type: str, name: str, nbytes: int, plus: str = "") -> str:
        """Declares a pointer to a new piece of the shared arena."""
        self.line(f"auto* {name} = ({type}*)(shared_memory() + {self.shared_bytes}){plus};")
        self.shared_bytes += -(-nbytes // 16) * 16
        return name

    def source(self, comment: str, name: str, bounds: str) -> str:
        parameters = ",\n    ".join(
            f"{type} {parameter}" for type, parameter, _, _ in self.parameters.values()
        )
        return "\n".join(
            [
                f"// {comment}",
                *(f'#include "{header}"' for header in sorted(self.headers)),
                "",
                *self.types,
                f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(\n    {parameters}) {{',
                *self.lines,
                "}\n",
            ]
        )
