"""The reference evaluator, extended to say how far a correct kernel may be from each element.

A bound is 0 where the bits must agree, and infinite where rounding can lead anywhere: after a comparison of
two values that are nearly equal, say. So an ill-conditioned element raises no alarm, and widens no tolerance
for its neighbours.
"""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F

from fusionfe.records import fp4
from fusionfe.records.dtypes import FP4, compute_dtype, convert_tensor
from fusionfe.records.elementwise import ELEMENTWISE, dtypes_of, evaluate
from fusionfe.records.program import Const, Ref
from fusionfe.records.table import named
from fusionfe.reference.evaluator import Evaluator

_UNKNOWN = math.inf
_ROUNDED = {
    *("exp", "exp2", "expm1", "log", "log1p", "log2", "sqrt", "rsqrt", "reciprocal", "div", "truediv", "pow"),
    *("sin", "cos", "tanh", "atan", "erf", "sigmoid", "silu"),
}
_CONTRACTED = {"mul", "lerp", "add_alpha", "sub_alpha", "addcmul"}  # Their products may go unrounded.
_SAWTOOTH = {"frac", "fmod", "remainder", "floordiv"}
_JUMPS_AT_ZERO = {"reciprocal": 0, "rsqrt": 0, "pow": 0, "signbit": 0, "div": 1, "truediv": 1}  # by operand
_COPIES = {"reshape", "stride_order", "clone", "segment_set"}


def wide(x):
    return x.to(compute_dtype(x.dtype)).to(torch.complex128 if x.is_complex() else torch.float64)


def distance(a, b):
    """Zero between equal infinities and between NaNs, and infinite between those and anything else."""
    if not (a.is_floating_point() or a.is_complex()):
        return torch.where(a == b, 0, _UNKNOWN).double()
    a, b = wide(a), wide(b)
    gap = (a - b).abs().nan_to_num(_UNKNOWN, _UNKNOWN)
    return gap.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _ulps(count, size, dtype):
    """So many rounding errors in values of this size. Approximate instructions flush subnormal numbers."""
    info = torch.finfo(dtype)
    return (count * info.eps * size + info.tiny).masked_fill(~(size < info.max / 4), _UNKNOWN)


def _is_coarse(x):
    """A multiple of 1/16 under 16: sums and products of up to three are exact in float32."""
    parts = torch.view_as_real(wide(x)) if x.is_complex() else wide(x)[..., None]
    return ((parts * 16).frac().eq(0) & parts.abs().lt(16)).all(-1)


def _ends(x, bound):
    """The least and the greatest value that a kernel may hold for x."""
    if not x.is_floating_point() or not bound.any():
        return [x]
    return [(wide(x) + sign * bound).to(compute_dtype(x.dtype)) for sign in (-1, 1)]


def _terms(count):
    """How many rounding errors a sum of so many terms may gather, in any sensible order."""
    return min(count + 4, 20 + math.sqrt(count))


def _serial_drift(x, dim):
    """The error of adding the terms one by one, as eager does down a column on a GPU.

    Where they are all equal, its roundings lean one way and outgrow `_terms`.
    """
    terms = x.to(compute_dtype(x.dtype))
    with np.errstate(all="ignore"):
        serial = torch.from_numpy(np.cumsum(terms.numpy(), dim))
    return distance(serial, wide(terms).cumsum(dim))


class Bounded(Evaluator):
    """Each storage has a shadow that holds its elements' bounds, so views and writes need no rules."""

    def __init__(self, program, inputs):
        super().__init__(program, inputs, torch.device("cpu"))
        self._shadows = {}

    def bound(self, x):
        storage = x.untyped_storage()
        if not x.numel():
            return torch.zeros(x.shape, dtype=torch.float64)
        if storage.data_ptr() not in self._shadows:  # Holding the storage keeps its address taken.
            shadow = torch.zeros(storage.nbytes() // x.itemsize, dtype=torch.float64)
            self._shadows[storage.data_ptr()] = storage, shadow, x.dtype
        _, shadow, dtype = self._shadows[storage.data_ptr()]
        if dtype is not x.dtype:  # A bitcast, through which nothing is written.
            shadow = _as_bits(torch.empty(0, dtype=dtype).set_(storage), shadow, x.dtype)
        return shadow.as_strided(x.shape, x.stride(), x.storage_offset())

    def _set(self, x, bound):
        distinct = tuple(slice(None if stride else 1) for stride in x.stride())
        bound = bound.nan_to_num(_UNKNOWN, _UNKNOWN).expand(x.shape)[distinct]
        if not (x.is_floating_point() or x.is_complex()):
            bound = torch.where(bound > 0, _UNKNOWN, 0)
        self.bound(x)[distinct].copy_(bound.clone())

    def _operand(self, operand):
        x = self.raw(operand)
        return x, self.bound(x)

    def compute(self, record):
        op, args = record.op, record.args
        if op == "copy_to":
            bound = _converted(*self._operand(args[1]), self.raw(args[0]).dtype)
            super().compute(record)
            self._set(self.raw(args[0]), bound)
            return []
        results = super().compute(record)
        if op in ("linear", "aten") or (op == "matmul" and results[0].itemsize == 2):
            return self._bilinear(record, results)
        for x, bound in zip(results, self._bounds(record, results)):
            self._set(x, bound.reshape(x.shape) if bound.numel() == x.numel() else bound)
        return results

    def _bilinear(self, record, results):
        """A product or a convolution, made again in float64, since ATen's may sum in 16 bits."""

        def again(convert):
            def value(arg):
                if isinstance(arg, tuple):
                    return list(map(value, arg))
                return convert(*self._operand(arg)) if isinstance(arg, Ref) else getattr(arg, "value", arg)

            function = record.args[0] if record.op == "aten" else getattr(F, record.op, torch.matmul)
            made = function(*value(record.args[1] if record.op == "aten" else record.args))
            return made[: len(results)] if isinstance(made, tuple) else [made]

        exact, size, most, count = map(
            again,
            [
                lambda x, bound: wide(x),
                lambda x, bound: wide(x).abs(),
                lambda x, bound: wide(x).abs() + bound,
                lambda x, bound: torch.ones_like(wide(x)),
            ],
        )
        for y, value, least, greatest, terms in zip(results, exact, size, most, count):
            if y.numel():
                y.copy_(value)
                own = _ulps(_terms(int(terms.max())), least, torch.float32)
                if record.op == "linear" and record.args[2]:  # A library may round before it adds the bias.
                    own = own + _ulps(1, wide(self.raw(record.args[2])).abs(), y.dtype)
                if record.op == "aten" and not all(x.isfinite().all() for x in size):
                    own = own + _UNKNOWN  # Whether the zeros of the padding meet an infinity is not fixed.
                self._set(y, _unrounded(greatest - least + own, y))
        return results

    def output(self, ref):
        x = super().output(ref)
        if not any(x is self.raw(update.args[1]) for update in self.program.updates):
            self._set(x, _converted(*self._operand(ref), x.dtype))
        return x

    def finish(self):
        updates = [(self.raw(r.args[1]), *self._operand(r.args[0])) for r in self.program.updates]
        bounds = [(dest, _converted(x, bound, dest.dtype)) for dest, x, bound in updates]
        outputs = super().finish()
        for dest, bound in bounds:
            self._set(dest, bound)
        return outputs

    def _bounds(self, record, results):
        """One for each result, or none if the results are exact or are views."""
        op, args = record.op, record.args
        if not results or not results[0].numel() or op in ("define_tensor", "define_scalar", "full"):
            return []
        result = results[0]
        if op in ELEMENTWISE:
            operands = [self._operand(arg) for arg in args]
            return [_elementwise(op, dtypes_of(self.program, record), operands, result)]
        if op in ("uniform", "normal"):
            return [_ulps(32, wide(result).abs() + 4, result.dtype)]
        if op == "cat":
            return [torch.cat([self._operand(piece)[1] for piece in args[0]], args[1])]
        if op in ("iota", "shape", "size") or isinstance(args[0], Const):
            return []
        x, bound = self._operand(args[0])
        if op in _REDUCTIONS:
            dims = args[1]
            x, bound = (t.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)) for t in (x, bound))
            bounds = _REDUCTIONS[op](x, bound, record) if x.shape[-1] else []
            return [_unrounded(b.reshape(y.shape), y) for b, y in zip(bounds, results)]
        if op in ("gather", "take_along_axis", "index_select", "embedding_fwd"):
            return [self._looked_up(op, args, result.shape)]
        match op:
            case "cast" if FP4 in (x.dtype, result.dtype):
                return [_packed(x, bound) if result.dtype is FP4 else bound.repeat_interleave(2, -1)]
            case "bitcast" if not _share(x, result):
                return [_as_bits(x.flatten(), bound.flatten(), result.dtype)]
            case "cast":
                return [_converted(x, bound, result.dtype)]
            case "flip":
                return [bound.flip(args[1])]
            case "triu":
                return [bound.triu(self.shapes.value(args[1]))]
            case "pad":
                return [_padded(bound, self.shapes.values(args[1]))]
            case "cumsum" if x.is_floating_point():
                own = _ulps(_terms(x.shape[args[1]]), wide(x).abs().cumsum(args[1]), compute_dtype(x.dtype))
                return [_unrounded(bound.cumsum(args[1]) + own + _serial_drift(x, args[1]), result)]
            case "cummax":
                return [bound.cummax(args[1]).values]
            case "sort" | "topk":
                return _ranked(x, bound, results, args[1 + (op == "topk")], is_stable=op == "sort")
            case "scatter" | "scatter_reduce" | "index_put_accumulate":
                return [self._scattered(record, result)]
            case "cumsum":
                return [bound.cumsum(args[1])]
            case "matmul":
                y, other = self._operand(args[1])
                a, b = wide(x).abs(), wide(y).abs()
                return [(a + bound) @ other + bound @ b + _ulps(_terms(x.shape[-1]), a @ b, result.dtype)]
        return [bound] if op in _COPIES and not _share(x, result) else []

    def _scattered(self, record, result):
        given = named(record.op, record.args)
        (x, bound), (source, doubt) = (
            self._operand(record.args[0]),
            self._operand(given.get("src", given.get("value"))),
        )
        index, dim = self.raw(given["index"]).long(), given.get("dim", 0)
        index = index.view(-1, *[1] * (x.ndim - 1)).expand(source.shape) if index.ndim < x.ndim else index
        counts = torch.zeros_like(bound).scatter_add(dim, index, torch.ones_like(doubt))
        bound = bound.scatter_add(dim, index, doubt)
        if record.op == "scatter":  # Any of the values for one place may win.
            return bound.masked_fill(counts > 1, _UNKNOWN)
        if given.get("reduce", "sum") != "sum" or not x.is_floating_point():
            return bound
        size = wide(x).abs().scatter_add(dim, index, wide(source).abs())
        return _unrounded(bound + _ulps(counts, size, compute_dtype(x.dtype)), result)

    def _looked_up(self, op, args, shape):
        source, index = args[1::-1] if op == "embedding_fwd" else args[:2]
        bound, (index, doubt) = self._operand(source)[1], self._operand(index)
        if op == "embedding_fwd":
            return bound[index.long()] + doubt[..., None]
        dim = args[2]
        if op == "index_select":
            index, doubt = (t.reshape(-1, *[1] * (len(shape) - dim - 1)) for t in (index, doubt))
        if op == "take_along_axis":
            bound = bound.expand(*shape[:dim], -1, *shape[dim + 1 :])
        return bound.gather(dim, index.long().expand(shape)) + doubt


def _ranked(x, bound, results, dim, is_stable):
    """An error moves no rank's value further than itself, but may change any index. So may a tie in top-k."""
    doubt = bound.amax(dim, keepdim=True).expand(results[0].shape)
    if is_stable:
        return [doubt, doubt]
    x, values = (wide(t).nan_to_num(math.inf, math.inf, -math.inf).movedim(dim, -1) for t in (x, results[0]))
    has_ties = ((values[..., None] == x[..., None, :]).sum(-1) > 1).movedim(-1, dim)
    return [doubt, doubt + has_ties]


def _as_bits(x, bound, dtype):
    """For a vector seen as another dtype. A kernel's NaN may have other bits, and its zero another sign."""
    unknown = bound > 0
    if x.dtype is not FP4 and (x.is_floating_point() or x.is_complex()):
        parts = torch.view_as_real(wide(x)) if x.is_complex() else wide(x)[:, None]
        unknown = unknown | (parts.isnan() | (parts == 0)).any(1)
    by_byte = unknown.repeat_interleave(x.itemsize)
    whole = by_byte[: len(by_byte) // dtype.itemsize * dtype.itemsize]
    return torch.where(whole.view(-1, dtype.itemsize).any(1), _UNKNOWN, 0).double()


def _packed(x, bound):
    unknown = (bound.isinf() | (wide(x) == 0)).unflatten(-1, (-1, 2)).any(-1)
    for end in _ends(x, bound):
        unknown = unknown | (fp4.packed(end).view(torch.uint8) != fp4.packed(x).view(torch.uint8))
    return torch.where(unknown, _UNKNOWN, 0).double()


def _share(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _padded(bound, widths):
    grown = F.pad(bound, [max(width, 0) for width in widths])
    return F.pad(grown, [min(width, 0) for width in widths])


def _unrounded(bound, result):
    """Kernels may keep in float32 what the reference rounds to 16 bits."""
    if compute_dtype(result.dtype) is result.dtype:
        return bound
    return bound + _ulps(1, wide(result).abs() + bound, result.dtype)


def _converted(x, bound, dtype):
    result = convert_tensor(x, dtype)
    unknown = bound.isinf()
    if dtype is torch.bool:
        unknown = unknown | ((bound > 0) & ~(wide(x).abs() > bound))
    elif not dtype.is_floating_point and not dtype.is_complex and (x.is_floating_point() or x.is_complex()):
        real, info = wide(x).real, torch.iinfo(dtype)  # C++ leaves the values out of range undefined.
        unknown = unknown | ~((real - bound >= info.min) & (real + bound < min(info.max, 2**53)))
    elif dtype.is_floating_point and dtype.itemsize == 1:
        unknown = unknown | ~(wide(x).abs() + bound <= torch.finfo(dtype).max)
    if x.is_complex():
        unknown = unknown | (bound > 0)
    gap = torch.zeros_like(bound)
    for end in _ends(x, bound):
        gap = gap.maximum(distance(convert_tensor(end, dtype), result))
    return gap.masked_fill(unknown, _UNKNOWN)


def _elementwise(op, dtypes, operands, result):
    """Ops are monotonic over a short interval, or else listed here, so the corners have the extremes."""
    values, bounds = (torch.broadcast_tensors(*side) for side in zip(*operands))
    dtypes = dtypes._replace(result=dtypes.yields)
    gap = torch.zeros(result.shape, dtype=torch.float64)
    inexact = sum(bounds) > 0
    if inexact.any() or dtypes.result is not result.dtype:
        for corner in itertools.product(*(_ends(*operand) for operand in operands)):
            gap = gap.maximum(distance(evaluate(op, dtypes, corner), result))

    unknown = sum(bounds).isinf()
    if op == "where":
        unknown = (bounds[0] + torch.where(values[0], bounds[1], bounds[2])).isinf()
    if op in _SAWTOOTH or any(x.is_complex() for x in values):
        unknown = unknown | inexact
    if op in ("sin", "cos", "silu"):
        unknown = unknown | (bounds[0] > 0.1)
    if op in ("eq", "ne", "threshold"):
        unknown = unknown | (inexact & ~((wide(values[0]) - wide(values[1])).abs() > 2 * sum(bounds)))
    for x, bound, dtype in zip(values, bounds, dtypes.operands):
        if dtype is torch.bool:
            unknown = unknown | (_converted(x, bound, dtype) > 0)
    if compute_dtype(dtypes.compute).is_floating_point or dtypes.compute.is_complex:
        if op in _JUMPS_AT_ZERO:  # Even an exact zero may have either sign after a reduction.
            unknown = unknown | (wide(values[_JUMPS_AT_ZERO[op]]).abs() <= bounds[_JUMPS_AT_ZERO[op]])
        if dtypes.compute.is_complex:
            unknown = unknown | ~sum(map(wide, values)).isfinite()
            if op == "sigmoid":  # On overflow, torch gives NaN on the CPU and 0 on a GPU.
                unknown = unknown | result.isnan()
        if result.dtype is not torch.bool:
            gap = _unrounded(gap, result).where(gap > 0, 0) + _own_error(
                op, values, inexact, result, gap, dtypes
            )
    return gap.masked_fill(unknown, _UNKNOWN)


def _own_error(op, values, inexact, result, gap, dtypes):
    size = wide(result).abs() + gap
    if op in _ROUNDED or (op == "abs" and dtypes.compute.is_complex):
        grows = wide(values[0]).abs().clamp(max=128) if op in ("exp", "sigmoid", "silu") else 0
        error = _unrounded(_ulps(8 + 2 * grows, size, dtypes.compute), result)
    elif op in _CONTRACTED:
        if op != "mul":
            size = size + 2 * math.prod(wide(x).abs().clamp(min=1) for x in values)
        coarse = torch.stack([_is_coarse(x) for x in values]).all(0)
        error = _ulps(2, size, dtypes.compute).masked_fill(coarse & ~inexact, 0)
    else:
        error = _ulps(1, size, dtypes.compute).masked_fill(~inexact | (op not in ("add", "sub")), 0)
    return error.masked_fill(wide(result).isnan() & ~inexact & (op not in _CONTRACTED), 0)


# Reductions take rows, and their bounds.


def _sum(x, bound, record):
    dtype = compute_dtype(record.types[0].dtype)
    if not dtype.is_floating_point and not dtype.is_complex:
        return [bound.sum(-1)]
    size = (wide(x).abs() + bound).sum(-1)
    exact = (wide(x).real * 256).frac().eq(0).all(-1) & (size < 2**16) & ~bound.any(-1) & (not x.is_complex())
    return [bound.sum(-1) + _ulps(_terms(x.shape[-1]), size, dtype).masked_fill(exact, 0)]


def _prod(x, bound, record):
    if not x.is_floating_point():
        return [bound.sum(-1)]
    x, dtype = wide(x).abs(), compute_dtype(x.dtype)
    size = (x + bound).prod(-1)
    leaves_range = ~((x + bound).where(x + bound != 0, 1).log2().abs().sum(-1) < 100)
    return [(size - x.prod(-1) + _ulps(x.shape[-1], size, dtype)).masked_fill(leaves_range, _UNKNOWN)]


def _extreme(x, bound, record):
    if not x.is_floating_point():
        return [bound.sum(-1)]
    x = wide(x) * (1 if record.op.endswith("max") else -1)
    best, place = x.max(-1, keepdim=True)
    reach = bound.gather(-1, place)
    rivals = ~(x + bound < best - reach)
    doubt = bound.where(rivals, 0).amax(-1)
    is_clear = record.op.startswith("arg") & (rivals.sum(-1) == 1)
    return [doubt.masked_fill(is_clear, 0)]


def _moments(x, bound, record):
    dtype = compute_dtype(x.dtype) if x.is_floating_point() or x.is_complex() else torch.float64
    x, count = wide(x), x.shape[-1]
    deviation = (x - x.mean(-1, keepdim=True)).abs()
    rounding = _ulps(_terms(count), x.abs().amax(-1), dtype)
    mean = bound.mean(-1) + rounding
    slack = bound + mean[..., None]
    squares = (slack * (2 * deviation + slack)).sum(-1) + _ulps(
        _terms(count), deviation.square().sum(-1), dtype
    )
    if record.op == "welford":
        return [mean, squares]
    return [squares / max(count - record.args[2], 0), mean]


_REDUCTIONS = {
    "sum": _sum,
    "prod": _prod,
    **dict.fromkeys(("max", "min", "argmax", "argmin"), _extreme),
    **dict.fromkeys(("var", "var_mean", "welford"), _moments),
}
