"""The element-wise ops. Each needs only a dtype rule, an ATen reference and a CUDA expression.

The entries are the body of `ElementwiseOps`, so that each is also a method of `fd.ops`.
"""

from __future__ import annotations

import enum
import functools
import operator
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
from fusionfe.records.handles import ScalarLike, ValLike
from fusionfe.records.program import Operand, Program, Record, Type
from fusionfe.records.promotion import broadcast_dims, promote
from fusionfe.records.table import LONG, MEDIUM, TAGGED, OpDef, Tag, register

if TYPE_CHECKING:
    from fusionfe.records.recorder import Recorder
    from fusionfe.records.shapes import Shape, Shapes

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


class DtypeRule(enum.Enum):
    """How the result's dtype follows from the operands'."""

    PROMOTE = "the common dtype, with 8- and 16-bit floats widened to Float"
    FLOAT = "the common dtype, with Bool, integers and 8- and 16-bit floats turned into Float"
    SAME = "the dtype of the first operand"
    REAL = "the real dtype of the operand"
    TEST = "Bool"
    LOGICAL = "Bool, to which the operands are cast first"
    SELECT = "the common dtype of the two choices"
    COMPLEX = "the complex dtype of the operands"


PROMOTE, FLOAT, SAME, REAL, TEST, LOGICAL, SELECT, COMPLEX = DtypeRule


def dtype_letter(dtype: torch.dtype) -> str:
    """b, i, f or c for the category, and u for UInt64, on which torch has few ops to check ours against."""
    return "u" if dtype is torch.uint64 else "bifc"[category(dtype)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Elementwise(OpDef):
    arity: int
    rule: DtypeRule
    reference: Callable[..., torch.Tensor]
    cuda: str  # `<T>` stands for the C++ type of the compute dtype.
    dtypes: str  # What it can compute in; see `dtype_letter`.
    ints: str | None = None  # The expression for integers and Bool, where it differs.
    bools: str | None = None
    scalars: int = 0  # This many last operands must be scalars, and have no say in the dtype.
    on_sizes: Callable[..., Any] | None = None  # The op on symbolic integers. It may give up with None.


ELEMENTWISE: dict[str, Elementwise] = TAGGED[Tag.ELEMENTWISE]


class OpDtypes(NamedTuple):
    """The dtypes of one use of an op. Only `result` can be an 8- or 16-bit float."""

    compute: torch.dtype  # Selects the expression.
    operands: tuple[torch.dtype, ...]  # What each operand is converted to first.
    yields: torch.dtype  # What the expression gives: `result`, or float32 if that is narrower.
    result: torch.dtype


def _broadcast_shape(shapes: Shapes, *operands: Operand) -> Shape:
    return shapes.broadcast([shapes.dims(operand) for operand in operands])


def _dividing(divide: Callable[[Any, Any], Any], truncates: bool) -> Callable[[Any, Any], Any]:
    """Symbolic sizes divide as Python does. That is C's result too, unless an operand is negative."""
    return lambda a, b: divide(a, b) if b > 0 and (not truncates or a >= 0) else None


def _entry(
    method: Any,
    arity: int,
    rule: DtypeRule,
    reference: Callable[..., torch.Tensor],
    cuda: str,
    dtypes: str = "biufc",
    doc: str = "",
    stepped: bool = False,
    **facts: Any,
) -> Any:
    """The method, with its facts. It enters the table below, once the class has given it a name."""
    tags = {Tag.ELEMENTWISE, Tag.KEEPS_ORDER}
    if stepped or rule in (TEST, LOGICAL):
        tags.add(Tag.STEPPED)
    facts.update(arity=arity, rule=rule, reference=reference, cuda=cuda, dtypes=dtypes, tags=frozenset(tags))
    method.facts = facts
    doc = doc or method.__doc__
    method.__doc__ = f"{doc + ' ' if doc else ''}The result's dtype is {rule.value}."
    return method


def _unary(*spec: Any, **facts: Any) -> Callable[[ElementwiseOps, ValLike], Any]:
    def method(self: ElementwiseOps, x: ValLike, /) -> Any:
        return self._recorder.elementwise(method.__name__, (x,))

    return _entry(method, 1, *spec, **facts)


def _binary(*spec: Any, **facts: Any) -> Callable[[ElementwiseOps, ValLike, ValLike], Any]:
    def method(self: ElementwiseOps, a: ValLike, b: ValLike, /) -> Any:
        return self._recorder.elementwise(method.__name__, (a, b))

    return _entry(method, 2, *spec, **facts)


def _ternary(*spec: Any, **facts: Any) -> Callable[[ElementwiseOps, ValLike, ValLike, ValLike], Any]:
    def method(self: ElementwiseOps, a: ValLike, b: ValLike, c: ValLike, /) -> Any:
        return self._recorder.elementwise(method.__name__, (a, b, c))

    return _entry(method, 3, *spec, **facts)


def _written_out(arity: int, *spec: Any, **facts: Any) -> Callable[[Callable[..., Any]], Any]:
    return lambda method: _entry(method, arity, *spec, **facts)


class ElementwiseOps:
    """Operands are tensors, scalars or Python numbers. Scalars alone give a scalar."""

    _recorder: Recorder

    acos = _unary(FLOAT, torch.acos, "acos({0})", cost=LONG)
    acosh = _unary(FLOAT, torch.acosh, "acosh({0})", cost=LONG)
    asin = _unary(FLOAT, torch.asin, "asin({0})", cost=LONG)
    asinh = _unary(FLOAT, torch.asinh, "asinh({0})", cost=LONG)
    atan = _unary(FLOAT, torch.atan, "atan({0})", cost=LONG)
    atanh = _unary(FLOAT, torch.atanh, "atanh({0})", cost=LONG)
    cos = _unary(FLOAT, torch.cos, "cos({0})", cost=LONG)
    cosh = _unary(FLOAT, torch.cosh, "cosh({0})", cost=LONG)
    sin = _unary(FLOAT, torch.sin, "sin({0})", cost=LONG)
    sinh = _unary(FLOAT, torch.sinh, "sinh({0})", cost=LONG)
    tan = _unary(FLOAT, torch.tan, "tan({0})", cost=LONG)
    tanh = _unary(FLOAT, torch.tanh, "tanh({0})", cost=MEDIUM)
    exp = _unary(FLOAT, torch.exp, "exp({0})", cost=MEDIUM)
    exp2 = _unary(FLOAT, torch.exp2, "exp2({0})", cost=MEDIUM)
    expm1 = _unary(FLOAT, torch.expm1, "expm1({0})", cost=MEDIUM)
    log = _unary(FLOAT, torch.log, "log({0})", cost=MEDIUM)
    log10 = _unary(FLOAT, torch.log10, "log10({0})", cost=MEDIUM)
    log1p = _unary(FLOAT, torch.log1p, "log1p({0})", cost=MEDIUM)
    log2 = _unary(FLOAT, torch.log2, "log2({0})", cost=MEDIUM)
    erf = _unary(FLOAT, torch.erf, "erf({0})", "f", cost=LONG)
    erfc = _unary(FLOAT, torch.erfc, "erfc({0})", "f", cost=LONG)
    erfinv = _unary(FLOAT, torch.erfinv, "erfinv({0})", "f", cost=LONG)
    erfcinv = _unary(FLOAT, formulas.erfcinv, "erfcinv({0})", "f", cost=LONG)
    lgamma = _unary(FLOAT, torch.lgamma, "lgamma({0})", "f", cost=LONG)
    reciprocal = _unary(FLOAT, torch.reciprocal, "reciprocal({0})", cost=MEDIUM)
    rsqrt = _unary(FLOAT, torch.rsqrt, "rsqrt({0})", cost=MEDIUM)
    sqrt = _unary(FLOAT, torch.sqrt, "sqrt({0})", cost=MEDIUM)
    sigmoid = _unary(FLOAT, torch.sigmoid, "sigmoid({0})", cost=MEDIUM)

    neg = _unary(PROMOTE, torch.neg, "-{0}", on_sizes=operator.neg)
    abs = _unary(REAL, torch.abs, "fabs({0})", "bifc", ints="{0} < 0 ? -{0} : {0}", bools="{0}")
    ceil = _unary(SAME, torch.ceil, "ceil({0})", "biuf", ints="{0}", stepped=True)
    floor = _unary(SAME, torch.floor, "floor({0})", "biuf", ints="{0}", stepped=True)
    trunc = _unary(SAME, torch.trunc, "trunc({0})", "biuf", ints="{0}", stepped=True)
    round = _unary(SAME, torch.round, "rint({0})", "biuf", ints="{0}", doc="Ties go to even.", stepped=True)
    frac = _unary(
        SAME, formulas.frac, "{0} - trunc({0})", "biuf", ints="0", doc="x - trunc(x).", stepped=True
    )
    relu = _unary(SAME, torch.relu, "maximum<T>({0}, 0)", "bif")
    silu = _unary(SAME, formulas.silu, "silu({0})", "fc", doc="x * sigmoid(x).", cost=MEDIUM)
    sign = _unary(
        SAME, torch.sign, "({0} > 0) - ({0} < 0)", "bif", bools="{0}", doc="0 for NaN.", stepped=True
    )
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

    add = _binary(PROMOTE, formulas.add, "{0} + {1}", bools="{0} || {1}", on_sizes=operator.add)
    sub = _binary(PROMOTE, formulas.sub, "{0} - {1}", bools="{0} != {1}", on_sizes=operator.sub)
    mul = _binary(PROMOTE, torch.mul, "{0} * {1}", bools="{0} && {1}", on_sizes=operator.mul)
    truediv = _binary(FLOAT, torch.true_divide, "{0} / {1}", cost=MEDIUM)
    div = _binary(
        PROMOTE,
        formulas.div,
        "{0} / {1}",
        "bifc",
        ints="int_div<T>({0}, {1})",
        doc="Integers truncate.",
        on_sizes=_dividing(operator.floordiv, truncates=True),
        cost=MEDIUM,
    )
    floordiv = _binary(
        PROMOTE,
        formulas.floordiv,
        "floor_div({0}, {1})",
        "bif",
        ints="int_floor_div<T>({0}, {1})",
        on_sizes=_dividing(operator.floordiv, truncates=False),
        stepped=True,
    )
    fmod = _binary(
        PROMOTE,
        formulas.fmod,
        "fmod({0}, {1})",
        "bif",
        ints="int_mod<T>({0}, {1})",
        doc="Has the sign of a.",
        on_sizes=_dividing(operator.mod, truncates=True),
        stepped=True,
    )
    mod = _binary(
        PROMOTE,
        formulas.fmod,
        "fmod({0}, {1})",
        "bif",
        ints="int_mod<T>({0}, {1})",
        doc="C's %.",
        stepped=True,
        on_sizes=_dividing(operator.mod, truncates=True),
    )
    remainder = _binary(
        PROMOTE,
        formulas.remainder,
        "floor_mod({0}, {1})",
        "bif",
        ints="int_floor_mod<T>({0}, {1})",
        doc="Has the sign of b.",
        on_sizes=_dividing(operator.mod, truncates=False),
        stepped=True,
    )
    pow = _binary(PROMOTE, torch.pow, "pow({0}, {1})", "bifc", ints="int_pow<T>({0}, {1})", cost=LONG)
    maximum = _binary(
        PROMOTE, torch.maximum, "maximum<T>({0}, {1})", "bif", doc="NaN propagates.", on_sizes=max
    )
    minimum = _binary(
        PROMOTE, torch.minimum, "minimum<T>({0}, {1})", "bif", doc="NaN propagates.", on_sizes=min
    )
    atan2 = _binary(FLOAT, torch.atan2, "atan2({0}, {1})", "f", cost=LONG)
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
        SAME,
        formulas.threshold,
        "{0} <= {1} ? {2} : {0}",
        "bif",
        scalars=2,
        doc="c where a <= b, else a.",
        stepped=True,
    )
    add_alpha = _ternary(PROMOTE, formulas.add_alpha, "{0} + {1} * {2}", scalars=1, doc="a + b * c.")
    sub_alpha = _ternary(PROMOTE, formulas.sub_alpha, "{0} - {1} * {2}", scalars=1, doc="a - b * c.")

    @_written_out(4, PROMOTE, formulas.addcmul, "{0} + {1} * {2} * {3}", scalars=1)
    def addcmul(self, a: ValLike, b: ValLike, c: ValLike, alpha: ScalarLike, /) -> Any:
        """a + b * c * alpha."""
        return self._recorder.elementwise("addcmul", (a, b, c, alpha))

    @_written_out(3, SAME, formulas.clamp, "minimum<T>(maximum<T>({0}, {1}), {2})", "bif", scalars=2)
    def clamp(self, x: ValLike, /, min: ScalarLike | None = None, max: ScalarLike | None = None) -> Any:
        """Limits x to scalar bounds. A missing bound is recorded as the dtype's extreme value."""
        return self._recorder.elementwise("clamp", (x, *self._recorder.bounds(x, min, max)))


for _name, _function in list(vars(ElementwiseOps).items()):
    if hasattr(_function, "facts"):
        _function.__name__, _function.__qualname__ = _name, f"ElementwiseOps.{_name}"
        register(
            Elementwise(name=_name, method=_function, shape=_broadcast_shape, **vars(_function).pop("facts"))
        )
        setattr(ElementwiseOps, _name, dsl_call(_function))


def dtypes_for(name: str, types: Sequence[Type]) -> OpDtypes:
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
    if dtype_letter(compute) not in op.dtypes or (name == "nextafter" and compute is not common):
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
    return OpDtypes(compute, operands, compute_dtype(result), result)


@functools.lru_cache(maxsize=4096)
def result_type(name: str, types: tuple[Type, ...]) -> Type:
    dtype = dtypes_for(name, types).result
    return Type(
        dtype,
        broadcast_dims([type.dims for type in types]),
        is_tensor=any(type.is_tensor for type in types),
        is_index=dtype is torch.int64 and any(type.is_index for type in types),
    )


def dtypes_of(program: Program, record: Record) -> OpDtypes:
    """The dtypes of an element-wise record, all of whose args are operands."""
    return dtypes_for(record.op, [program.type_of(arg) for arg in record.args])


def cuda_expression(name: str, compute: torch.dtype) -> str:
    """A template for `str.format`, whose arguments are variables or parenthesised literals.

    The value must be assigned to a variable of the type that `OpDtypes.yields` names.
    """
    op = ELEMENTWISE[name]
    template = op.cuda
    if category(compute) < Category.FLOATING:
        template = (compute is torch.bool and op.bools) or op.ints or template
    return template.replace("<T>", f"<{CUDA_TYPES[compute]}>")


def evaluate(name: str, dtypes: OpDtypes, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """The op in ATen. The result may share memory with an operand."""
    args = [convert_tensor(x, dtype) for x, dtype in zip(operands, dtypes.operands)]
    if dtypes.compute is torch.uint64:  # The ops that take it do not look at the sign.
        args = [x.view(torch.int64) if x.dtype is torch.uint64 else x for x in args]
    elif dtypes.compute is torch.bool and name not in ("where", "bitwise_not"):
        args = [x.to(torch.int32) for x in args]  # torch has little arithmetic on bool.
    return convert_tensor(ELEMENTWISE[name].reference(*args), dtypes.result)
