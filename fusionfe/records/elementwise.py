"""The element-wise ops. Each is described once: dtype rule, ATen reference and CUDA expression.

The table is the body of `ElementwiseOps`, so that each entry is also a method of `fd.ops`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fusionfe.records import formulas
from fusionfe.records.arguments import dsl_call
from fusionfe.records.dtypes import (
    DATA_TYPES,
    Category,
    category,
    complex_dtype,
    compute_dtype,
    convert_tensor,
    real_dtype,
)
from fusionfe.records.handles import ScalarLike, Value
from fusionfe.records.program import Program, Record, Type
from fusionfe.records.promotion import broadcast_dims, promote

if TYPE_CHECKING:
    from fusionfe.records.recorder import Recorder

CUDA_TYPES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "int",
    torch.int64: "i64",
    torch.uint64: "u64",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "Complex<float>",
    torch.complex128: "Complex<double>",
}


class Rule(enum.Enum):
    """How the result's dtype follows from the operands'."""

    PROMOTE = "the common dtype, with 8- and 16-bit floats widened to Float"
    FLOAT = "the common dtype, with Bool, integers and 8- and 16-bit floats turned into Float"
    SAME = "the dtype of the first operand"
    REAL = "the real dtype of the operand"
    TEST = "Bool"
    LOGICAL = "Bool, to which the operands are cast first"
    SELECT = "the common dtype of the two choices"
    COMPLEX = "the complex dtype of the operands"


PROMOTE, FLOAT, SAME, REAL, TEST, LOGICAL, SELECT, COMPLEX = Rule


def kind(dtype: torch.dtype) -> str:
    """b, i, f or c for the category, and u for UInt64, on which torch has few ops to check ours against."""
    return "u" if dtype is torch.uint64 else "bifc"[category(dtype)]


@dataclass(frozen=True)
class Elementwise:
    arity: int
    rule: Rule
    reference: Callable[..., torch.Tensor]
    cuda: str  # `<T>` stands for the C++ type of the compute dtype.
    kinds: str = "biufc"  # What it can compute in; see `kind`.
    ints: str | None = None  # The expression for integers and Bool, where it differs.
    bools: str | None = None
    scalars: int = 0  # This many last operands must be scalars, and have no say in the dtype.


class Signature(NamedTuple):
    """The dtypes of one use of an op. Only `result` can be an 8- or 16-bit float."""

    compute: torch.dtype  # Selects the expression.
    operands: tuple[torch.dtype, ...]  # What each operand is converted to first.
    yields: torch.dtype  # What the expression gives: `result`, or float32 if that is narrower.
    result: torch.dtype


def _method(op: Elementwise, method: Any, doc: str) -> Any:
    method.op = op
    method.__doc__ = f"{doc + ' ' if doc else ''}The result's dtype is {op.rule.value}."
    return method


def _unary(*spec: Any, doc: str = "", **options: Any) -> Callable[[ElementwiseOps, Value], Any]:
    def method(self: ElementwiseOps, x: Value, /) -> Any:
        return self._recorder.elementwise(method.__name__, (x,))

    return _method(Elementwise(1, *spec, **options), method, doc)


def _binary(*spec: Any, doc: str = "", **options: Any) -> Callable[[ElementwiseOps, Value, Value], Any]:
    def method(self: ElementwiseOps, a: Value, b: Value, /) -> Any:
        return self._recorder.elementwise(method.__name__, (a, b))

    return _method(Elementwise(2, *spec, **options), method, doc)


def _ternary(
    *spec: Any, doc: str = "", **options: Any
) -> Callable[[ElementwiseOps, Value, Value, Value], Any]:
    def method(self: ElementwiseOps, a: Value, b: Value, c: Value, /) -> Any:
        return self._recorder.elementwise(method.__name__, (a, b, c))

    return _method(Elementwise(3, *spec, **options), method, doc)


def _written_out(arity: int, *spec: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    return lambda method: _method(Elementwise(arity, *spec, **options), method, method.__doc__ or "")


class ElementwiseOps:
    """Operands are tensors, scalars or Python numbers. Scalars alone give a scalar."""

    _recorder: Recorder

    acos = _unary(FLOAT, torch.acos, "acos({0})")
    acosh = _unary(FLOAT, torch.acosh, "acosh({0})")
    asin = _unary(FLOAT, torch.asin, "asin({0})")
    asinh = _unary(FLOAT, torch.asinh, "asinh({0})")
    atan = _unary(FLOAT, torch.atan, "atan({0})")
    atanh = _unary(FLOAT, torch.atanh, "atanh({0})")
    cos = _unary(FLOAT, torch.cos, "cos({0})")
    cosh = _unary(FLOAT, torch.cosh, "cosh({0})")
    sin = _unary(FLOAT, torch.sin, "sin({0})")
    sinh = _unary(FLOAT, torch.sinh, "sinh({0})")
    tan = _unary(FLOAT, torch.tan, "tan({0})")
    tanh = _unary(FLOAT, torch.tanh, "tanh({0})")
    exp = _unary(FLOAT, torch.exp, "exp({0})")
    exp2 = _unary(FLOAT, torch.exp2, "exp2({0})")
    expm1 = _unary(FLOAT, torch.expm1, "expm1({0})")
    log = _unary(FLOAT, torch.log, "log({0})")
    log10 = _unary(FLOAT, torch.log10, "log10({0})")
    log1p = _unary(FLOAT, torch.log1p, "log1p({0})")
    log2 = _unary(FLOAT, torch.log2, "log2({0})")
    erf = _unary(FLOAT, torch.erf, "erf({0})", "f")
    erfc = _unary(FLOAT, torch.erfc, "erfc({0})", "f")
    erfinv = _unary(FLOAT, torch.erfinv, "erfinv({0})", "f")
    erfcinv = _unary(FLOAT, formulas.erfcinv, "erfcinv({0})", "f")
    lgamma = _unary(FLOAT, torch.lgamma, "lgamma({0})", "f")
    reciprocal = _unary(FLOAT, torch.reciprocal, "reciprocal({0})")
    rsqrt = _unary(FLOAT, torch.rsqrt, "rsqrt({0})")
    sqrt = _unary(FLOAT, torch.sqrt, "sqrt({0})")
    sigmoid = _unary(FLOAT, torch.sigmoid, "sigmoid({0})")

    neg = _unary(PROMOTE, torch.neg, "-{0}")
    abs = _unary(REAL, torch.abs, "fabs({0})", "bifc", ints="{0} < 0 ? -{0} : {0}", bools="{0}")
    ceil = _unary(SAME, torch.ceil, "ceil({0})", "biuf", ints="{0}")
    floor = _unary(SAME, torch.floor, "floor({0})", "biuf", ints="{0}")
    trunc = _unary(SAME, torch.trunc, "trunc({0})", "biuf", ints="{0}")
    round = _unary(SAME, torch.round, "rint({0})", "biuf", ints="{0}", doc="Ties go to even.")
    frac = _unary(SAME, formulas.frac, "{0} - trunc({0})", "biuf", ints="0", doc="x - trunc(x).")
    relu = _unary(SAME, torch.relu, "maximum<T>({0}, 0)", "bif")
    silu = _unary(SAME, formulas.silu, "silu({0})", "fc", doc="x * sigmoid(x).")
    sign = _unary(SAME, torch.sign, "({0} > 0) - ({0} < 0)", "bif", bools="{0}", doc="0 for NaN.")
    bitwise_not = _unary(SAME, torch.bitwise_not, "~{0}", "biu", bools="!{0}")
    real = _unary(REAL, torch.real, "real({0})", ints="{0}")
    imag = _unary(REAL, torch.imag, "imag({0})", "c")

    isfinite = _unary(TEST, torch.isfinite, "is_finite({0})", ints="true")
    isinf = _unary(TEST, torch.isinf, "is_inf({0})", ints="false")
    isnan = _unary(TEST, torch.isnan, "{0} != {0}", ints="false")
    isneginf = _unary(TEST, torch.isneginf, "is_inf({0}) && {0} < 0", "biuf", ints="false")
    isposinf = _unary(TEST, torch.isposinf, "is_inf({0}) && {0} > 0", "biuf", ints="false")
    isreal = _unary(TEST, torch.isreal, "imag({0}) == 0", ints="true")
    signbit = _unary(TEST, torch.signbit, "sign_bit({0})", "bif", ints="{0} < 0", bools="false")
    logical_not = _unary(LOGICAL, torch.logical_not, "!{0}")

    add = _binary(PROMOTE, formulas.add, "{0} + {1}", bools="{0} || {1}")
    sub = _binary(PROMOTE, formulas.sub, "{0} - {1}", bools="{0} != {1}")
    mul = _binary(PROMOTE, torch.mul, "{0} * {1}", bools="{0} && {1}")
    truediv = _binary(FLOAT, torch.true_divide, "{0} / {1}")
    div = _binary(
        PROMOTE, formulas.div, "{0} / {1}", "bifc", ints="int_div<T>({0}, {1})", doc="Integers truncate."
    )
    floordiv = _binary(
        PROMOTE, formulas.floordiv, "floor_div({0}, {1})", "bif", ints="int_floor_div<T>({0}, {1})"
    )
    fmod = _binary(
        PROMOTE, formulas.fmod, "fmod({0}, {1})", "bif", ints="int_mod<T>({0}, {1})", doc="Has the sign of a."
    )
    mod = _binary(PROMOTE, formulas.fmod, "fmod({0}, {1})", "bif", ints="int_mod<T>({0}, {1})", doc="C's %.")
    remainder = _binary(
        PROMOTE,
        formulas.remainder,
        "floor_mod({0}, {1})",
        "bif",
        ints="int_floor_mod<T>({0}, {1})",
        doc="Has the sign of b.",
    )
    pow = _binary(PROMOTE, torch.pow, "pow({0}, {1})", "bifc", ints="int_pow<T>({0}, {1})")
    maximum = _binary(PROMOTE, torch.maximum, "maximum<T>({0}, {1})", "bif", doc="NaN propagates.")
    minimum = _binary(PROMOTE, torch.minimum, "minimum<T>({0}, {1})", "bif", doc="NaN propagates.")
    atan2 = _binary(FLOAT, torch.atan2, "atan2({0}, {1})", "f")
    nextafter = _binary(PROMOTE, torch.nextafter, "nextafter({0}, {1})", "f", doc="Float or Double only.")
    complex = _binary(COMPLEX, torch.complex, "make_complex({0}, {1})", "f", doc="a + bi.")

    eq = _binary(TEST, torch.eq, "{0} == {1}")
    ne = _binary(TEST, torch.ne, "{0} != {1}")
    lt = _binary(TEST, torch.lt, "{0} < {1}", "bif")
    le = _binary(TEST, torch.le, "{0} <= {1}", "bif")
    gt = _binary(TEST, torch.gt, "{0} > {1}", "bif")
    ge = _binary(TEST, torch.ge, "{0} >= {1}", "bif")
    logical_and = _binary(LOGICAL, torch.logical_and, "{0} && {1}")
    logical_or = _binary(LOGICAL, torch.logical_or, "{0} || {1}")

    bitwise_and = _binary(PROMOTE, torch.bitwise_and, "{0} & {1}", "biu")
    bitwise_or = _binary(PROMOTE, torch.bitwise_or, "{0} | {1}", "biu")
    bitwise_xor = _binary(PROMOTE, torch.bitwise_xor, "{0} ^ {1}", "biu")
    bitwise_left_shift = _binary(PROMOTE, torch.bitwise_left_shift, "shift_left<T>({0}, {1})", "iu")
    bitwise_right_shift = _binary(
        PROMOTE, torch.bitwise_right_shift, "shift_right<T>({0}, {1})", "i", doc="Keeps the sign."
    )
    logical_right_shift = _binary(
        PROMOTE, formulas.logical_right_shift, "shift_in_zeros<T>({0}, {1})", "iu", doc="Fills with zeros."
    )
    gcd = _binary(PROMOTE, formulas.gcd, "int_gcd<T>({0}, {1})", "i")

    where = _ternary(SELECT, torch.where, "{0} ? {1} : {2}", doc="b where a is true, else c.")
    lerp = _ternary(
        PROMOTE, formulas.lerp, "interpolate({0}, {1}, {2})", ints="{0} + {2} * ({1} - {0})", doc="a+c(b-a)."
    )
    threshold = _ternary(
        SAME, formulas.threshold, "{0} <= {1} ? {2} : {0}", "bif", scalars=2, doc="c where a <= b, else a."
    )
    add_alpha = _ternary(PROMOTE, formulas.add_alpha, "{0} + {1} * {2}", scalars=1, doc="a + b * c.")
    sub_alpha = _ternary(PROMOTE, formulas.sub_alpha, "{0} - {1} * {2}", scalars=1, doc="a - b * c.")

    @_written_out(4, PROMOTE, formulas.addcmul, "{0} + {1} * {2} * {3}", scalars=1)
    def addcmul(self, a: Value, b: Value, c: Value, alpha: ScalarLike, /) -> Any:
        """a + b * c * alpha."""
        return self._recorder.elementwise("addcmul", (a, b, c, alpha))

    @_written_out(3, SAME, formulas.clamp, "minimum<T>(maximum<T>({0}, {1}), {2})", "bif", scalars=2)
    def clamp(self, x: Value, /, min: ScalarLike | None = None, max: ScalarLike | None = None) -> Any:
        """Limits x to scalar bounds. A missing bound is recorded as the dtype's extreme value."""
        return self._recorder.elementwise("clamp", (x, *self._recorder.bounds(x, min, max)))


ELEMENTWISE: dict[str, Elementwise] = {}
for _name, _function in list(vars(ElementwiseOps).items()):
    if hasattr(_function, "op"):
        _function.__name__, _function.__qualname__ = _name, f"ElementwiseOps.{_name}"
        ELEMENTWISE[_name] = _function.op
        setattr(ElementwiseOps, _name, dsl_call(_function))


def signature_for(name: str, types: Sequence[Type]) -> Signature:
    op = ELEMENTWISE[name]
    voters = types[: op.arity - op.scalars]
    if any(type.is_tensor for type in types[len(voters) :]):
        raise TypeError(f"the last {op.scalars} of {name}'s operands must be scalars, not tensors")
    if op.rule is SELECT:
        if types[0].dtype is not torch.bool:
            raise RuntimeError(f"Condition should be of DataType Bool, got {types[0].data_type}")
        voters = types[1:]

    common = torch.bool if op.rule is LOGICAL else promote(voters)
    if op.rule is FLOAT and category(common) < Category.FLOATING:
        common = torch.float32
    compute = compute_dtype(common)
    # The next float32 after a Half would round back to that Half.
    if kind(compute) not in op.kinds or (name == "nextafter" and compute is not common):
        raise RuntimeError(f"{name} is not defined for {DATA_TYPES[common]}")

    if op.rule in (TEST, LOGICAL):
        result = torch.bool
    elif op.rule is REAL:
        result = real_dtype(common)
    elif op.rule is COMPLEX:
        result = complex_dtype(compute)
    else:
        result = common if op.rule in (SAME, SELECT) else compute
    operands = (torch.bool if op.rule is SELECT else compute,) + (compute,) * (op.arity - 1)
    return Signature(compute, operands, compute_dtype(result), result)


@functools.lru_cache(maxsize=4096)
def result_type(name: str, types: tuple[Type, ...]) -> Type:
    dtype = signature_for(name, types).result
    return Type(
        dtype,
        broadcast_dims([type.dims for type in types]),
        is_tensor=any(type.is_tensor for type in types),
        is_index=dtype is torch.int64 and any(type.is_index for type in types),
    )


def signature(program: Program, record: Record) -> Signature:
    """The dtypes of an element-wise record, all of whose args are operands."""
    return signature_for(record.op, [program.type_of(arg) for arg in record.args])


def cuda_expression(name: str, compute: torch.dtype) -> str:
    """A template for `str.format`, whose arguments are variables or parenthesised literals.

    The value must be assigned to a variable of the type that the signature yields.
    """
    op = ELEMENTWISE[name]
    template = op.cuda
    if category(compute) < Category.FLOATING:
        template = (compute is torch.bool and op.bools) or op.ints or template
    return template.replace("<T>", f"<{CUDA_TYPES[compute]}>")


def evaluate(name: str, dtypes: Signature, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """The op in ATen. The result may share memory with an operand."""
    args = [convert_tensor(x, dtype) for x, dtype in zip(operands, dtypes.operands)]
    if dtypes.compute is torch.uint64:  # The ops that take it do not look at the sign.
        args = [x.view(torch.int64) if x.dtype is torch.uint64 else x for x in args]
    elif dtypes.compute is torch.bool and name not in ("where", "bitwise_not"):
        args = [x.to(torch.int32) for x in args]  # torch has little arithmetic on bool.
    return convert_tensor(ELEMENTWISE[name].reference(*args), dtypes.result)
