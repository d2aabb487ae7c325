"""C++ for types, constants, indices and scalar expressions, and the parameters that they need."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fusionfe.executor.codegen.kernel_ir import AnyLane, Array, Counters, Element, Result, TensorMap, Vector
from fusionfe.executor.codegen.precision import SATURATE, approximate_name
from fusionfe.executor.codegen.words import WORD_OPS
from fusionfe.ir.expr import (
    DRAWS,
    Clamped,
    Expr,
    GeneratorState,
    Holds,
    Literal,
    Load,
    Mask,
    Op,
    Parameter,
    Placeholder,
    Position,
)
from fusionfe.ir.graph import CallerMemory, Initial, Write
from fusionfe.ir.index import Atom, Axis, Clamp, Div, Index, Loaded
from fusionfe.ir.layout import Buffer
from fusionfe.ir.nest import TAP
from fusionfe.ir.sizes import Size, Sym, same, value_of
from fusionfe.records.dtypes import FP4, Number, compute_dtype, is_narrow
from fusionfe.records.elementwise import CUDA_TYPES, cuda_expression

_NARROW_TYPES = {
    torch.float16: "half",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
    torch.float8_e8m0fnu: "fp8_e8m0",
    FP4: "fp4_pair",
}
# Ops of the kernel IR that are a plain call, with the header of each.
_FUNCTIONS = {
    **dict.fromkeys(("pack_fp4", "unpack_fp4"), "bits.cuh"),
    **dict.fromkeys(("warp_uniform", "band_row", "band_column"), "gemm.cuh"),
    **dict.fromkeys(
        ("divisor_scale", "scaled_divisor", "divisor_reciprocal", "shared_quotient"), "quotient.cuh"
    ),
}
_APPROXIMATIONS = {
    approximate_name("exp"): "exp_approx({0})",
    approximate_name("div"): "divide_approx({0}, {1})",
    approximate_name("truediv"): "divide_approx({0}, {1})",
    approximate_name("reciprocal"): "divide_approx(1.0f, {0})",
    approximate_name("sigmoid"): "sigmoid_approx({0})",
    approximate_name("silu"): "{0} * sigmoid_approx({0})",
    approximate_name("tanh"): "tanh_approx({0})",
    approximate_name("erf"): "erf_approx({0})",
}


@dataclass(frozen=True)
class Magic:
    """The constant with which a kernel divides by a size that it learns at launch."""

    divisor: Sym


@dataclass(frozen=True)
class Service:
    """What the launcher supplies itself: "counters", "index_flag", "seed", "offset" or "seed_tensor"."""

    name: str


Operand: TypeAlias = Buffer | Sym | Magic | Parameter | Service | TensorMap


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


class Values:
    """`names` has the code for each variable, array and evaluated expression that is in scope."""

    def __init__(self, wide_indices: bool, is_dependent: bool) -> None:
        # What a restricted pointer only reads counts as constant, and could be loaded before the wait.
        self.restrict = "" if is_dependent else " __restrict__"
        self.index_type = "i64" if wide_indices else "int"
        self.headers = {"index.cuh"}
        self.parameters: dict[object, tuple[str, str, str, Operand]] = {}  # type, name, format, value
        self.names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def stored_type(self, dtype: torch.dtype) -> str:
        if dtype.is_complex:
            self.headers.add("complex.cuh")
        return _NARROW_TYPES.get(dtype) or CUDA_TYPES[dtype]

    def value_type(self, dtype: torch.dtype) -> str:
        return "float" if dtype is torch.float32 else self.stored_type(compute_dtype(dtype))

    # Parameters

    def parameter(self, value: Operand, type: str, format: str, stem: str, key: object = None) -> str:
        key = value if key is None else key
        if key not in self.parameters:
            name = stem if isinstance(value, Service) else self.fresh(stem)
            self.parameters[key] = (type, name, format, value)
        return self.parameters[key][1]

    def pointer(self, buffer: Buffer, written: bool = False) -> str:
        """Written buffers must come first, so that an input that is updated has one pointer for both uses."""
        if isinstance(buffer, Array):
            return self.names[buffer]
        buffer = buffer.target if isinstance(buffer, Initial) else buffer
        type = f"{'' if written else 'const '}{self.stored_type(buffer.dtype)}*{self.restrict}"
        stem = "inout" if isinstance(buffer, Write) else "out" if written else "in"
        return self.parameter(
            buffer, type, "P", stem, ("input", buffer.slot) if isinstance(buffer, CallerMemory) else None
        )

    def source_address(self, e: Load | Vector) -> str:
        """A load of a narrow float's bits has another dtype than its buffer."""
        cast = "" if e.dtype == e.buffer.dtype else f"(const {self.stored_type(e.dtype)}*)"
        return self.address(cast + self.pointer(e.buffer), e.offset)

    def workspace(self, buffer: Buffer) -> str:
        """Words through which blocks meet."""
        if isinstance(buffer, Counters):
            return self.parameter(Service("counters"), "u32*", "P", "counters")
        return self.parameter(buffer, "u32*", "P", "partials")

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return self.parameter(
            size, self.index_type, "i" if self.index_type == "int" else "q", "size", str(size)
        )

    # Indices

    def index(self, index: Index) -> str:
        parts = []
        for atom, c in sorted(index.terms.items(), key=lambda term: -value_of(term[1])):
            sign, c = ("-", -c) if isinstance(c, int) and c < 0 else ("+", c)
            parts.append(f"{sign} {self._atom(atom)}" + ("" if same(c, 1) else f" * {self.size(c)}"))
        if not same(index.constant, 0) or not parts:
            parts.append(f"+ {self.size(index.constant)}".replace("+ -", "- "))
        return " ".join(parts).removeprefix("+ ")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return self.names[atom]
        if isinstance(atom, Loaded):
            is_narrower = self.index_type == "i64" and atom.value.dtype == torch.int32
            return f"i64({self.name(atom.value)})" if is_narrower else self.name(atom.value)
        numerator = self.index(atom.of)
        if isinstance(atom, Clamp):
            return (
                f"clamp_index<{self.index_type}>({numerator}, {self.size(atom.low)}, {self.size(atom.high)})"
            )
        arguments = [numerator if self.index_type == "int" else f"i64({numerator})", self.size(atom.by)]
        if isinstance(atom.by, Sym) and self.index_type == "int":
            arguments.append(self.parameter(Magic(atom.by), "u64", "Q", "magic", f"magic {atom.by}"))
        return f"{'udiv' if isinstance(atom, Div) else 'umod'}({', '.join(arguments)})"

    def condition(self, mask: Mask) -> str:
        return " && ".join(map(self.comparison, mask)) or "true"

    def comparison(self, condition: Index) -> str:
        """`condition >= 0`, with no term negative."""
        left = Index({atom: c for atom, c in condition.terms.items() if value_of(c) > 0})
        right = left - condition + condition.constant
        if not right.terms:
            return f"{self.index(left)} >= {self.size(-condition.constant)}"
        return f"{self.index(right)} < {self.index(left + condition.constant + 1)}"

    def address(self, pointer: str, offset: Index) -> str:
        code = self.index(offset)
        return pointer if code == "0" else f"{pointer} + ({code})" if " " in code else f"{pointer} + {code}"

    def place(self, array: Array, offset: Index, width: int = 1) -> str:
        """The element, state or vector of an array, as something that can be assigned."""
        if array.width and array.start is not None:
            return f"shared_vector<{width}>({self.address(self.names[array], offset)})"
        if array.width > 1:
            assert width == array.width, "registers hold whole vectors"
            offset = Index({atom: c // width for atom, c in offset.terms.items()}, offset.constant // width)
        return f"{self.names[array]}[{self.index(offset)}]"

    # Expressions

    def name(self, e: Expr) -> str:
        if not isinstance(e, Literal):
            return self.names[e]
        self.value_type(e.dtype)  # for its header
        return constant(e.value, e.dtype)

    def _by_lane(self, lane: Axis, mask: Mask) -> str:
        outer, self.names[lane] = self.names.get(lane, ""), "lane"
        condition = self.condition(mask)
        self.names[lane] = outer
        return f"[&]({self.index_type} lane) {{ return {condition}; }}"

    def vector(self, e: Load | Vector) -> str:
        """As it lies in memory. A `Load` is a vector of one element."""
        width = int(e.lane.extent) if isinstance(e, Vector) else 1
        if isinstance(e.buffer, Array):
            place = self.place(e.buffer, e.offset, width)
            is_bits = is_narrow(e.buffer.dtype) and e.dtype != e.buffer.dtype
            return f"retyped<{self.stored_type(e.dtype)}>({place})" if is_bits else place
        address = self.source_address(e)
        if isinstance(e, Vector) and any(e.lane in condition.atoms() for condition in e.mask):
            return f"load_lanes<{width}>({address}, {self._by_lane(e.lane, e.mask)})"
        function = "load_unaligned" if isinstance(e, Vector) and not e.is_aligned else "load_vector"
        code = f"{function}<{width}>({address})"
        return (
            f"{self.condition(e.mask)} ? {code} : Vector<{self.stored_type(e.dtype)}, {width}>{{}}"
            if e.mask
            else code
        )

    def code(self, e: Expr) -> str:
        type = self.value_type(e.dtype)
        match e:
            case Op():
                return self._operation(e, type)
            case Element():
                return f"{self.names[e.vector]}[{self.index(e.index)}]"
            case Result():
                return f"{self.vector(e.states)}.{e.path}"
            case Load(buffer=Array() as array):
                return self.vector(e) + ("[0]" if array.width else "")
            case Load():
                code = f"load({self.source_address(e)})"
                return f"{self.condition(e.mask)} ? {code} : {type}{{}}" if e.mask else code
            case Placeholder():
                return f"{'later.' * e.is_later}m{e.number}"
            case Position():
                return f"{type}({self.index(e.index)})"
            case Holds():
                return self.condition(e.mask)
            case AnyLane():
                return f"any_lane<{e.lane.extent}>({self._by_lane(e.lane, e.mask)})"
            case Clamped():
                flag = self.parameter(Service("index_flag"), "int*", "P", "index_flag")
                arguments = f"{self.name(e.value)}, {self.size(e.extent)}, {self.condition(e.mask)}, {flag}"
                return f"checked_index<{type}>({arguments})"
            case Parameter():
                return self.parameter(e, type, "d" if e.dtype.is_floating_point else "q", "scalar")
        assert isinstance(e, GeneratorState)
        given = self.parameter(Service(e.field), "u64", "Q", e.field)
        if e.field == "offset":
            return given
        drawn = self.parameter(Service("seed_tensor"), "const u64*", "P", "seed_tensor")
        return f"{drawn} ? load({drawn}) : {given}"

    def _with_bits(self, e: Op, names: list[str]) -> str:
        self.headers.add("bits.cuh")
        new, old = self.stored_type(e.dtype), self.stored_type(e.inputs[0].dtype)
        if e.name == "bitcast":
            return (
                f"bits_of<{new}, {old}>({names[0]})"
                if is_narrow(e.inputs[0].dtype)
                else f"with_bits<{new}>({names[0]})"
            )
        operands = ", ".join(names)
        return f"{e.name}<{new}, {old}>({f'{{{operands}}}' if e.name == 'join_bits' else operands})"

    def _operation(self, e: Op, type: str) -> str:
        names = [self.name(value) for value in e.inputs]
        if e.name in DRAWS:
            self.headers.add("random.cuh")
            return f"{e.name}_{type}(philox({', '.join(names[:3])}), {names[3]})"
        if e.name == TAP:
            return f"fmaf({', '.join(names)})"
        if e.name in WORD_OPS:
            return f"{e.name}<{self.stored_type(e.inputs[0].dtype)}>({', '.join(names[1:])})"
        if e.name in _APPROXIMATIONS:
            self.headers.add("approximate.cuh")
            return _APPROXIMATIONS[e.name].format(*names)
        if e.name == SATURATE:
            return names[0]
        if e.name in _FUNCTIONS:
            self.headers.add(_FUNCTIONS[e.name])
            return f"{e.name}({', '.join(names)})"
        if e.name in ("bitcast", "join_bits", "piece_of"):
            return self._with_bits(e, names)
        self.headers.add("math.cuh")
        compute = compute_dtype(e.inputs[-1].dtype)
        if e.name != "cast":
            return cuda_expression(e.name, compute).format(*names)
        code = names[0] if compute == compute_dtype(e.dtype) else f"convert<{type}>({names[0]})"
        is_exact = e.dtype.itemsize == 2 and e.inputs[0].dtype in (torch.int8, torch.uint8)
        return (
            f"round_to<{self.stored_type(e.dtype)}>({code})" if is_narrow(e.dtype) and not is_exact else code
        )
