"""Random definitions. Each step takes the builder and a tensor, and returns the tensors that it makes."""

import math

import torch

from fusionfe import DataType
from fusionfe.records.table import VIEWS
from tests.fuzz.builder import DTYPES, MOST_ELEMENTS, Builder
from tests.fuzz.cases import Input

aten = torch.ops.aten
_STEPS = {}
_UNARY = [
    *["neg", "abs", "relu", "tanh", "sigmoid", "exp", "sin"] * 3,
    *["cos", "erf", "silu", "sqrt", "rsqrt", "log", "log1p", "reciprocal", "floor", "ceil", "round", "trunc"],
    *["frac", "sign", "bitwise_not", "logical_not", "isnan", "isfinite", "real"],
]
_BINARY = [
    *["add", "sub", "mul"] * 8,
    *["maximum", "minimum", "truediv", "div"] * 2,
    *["eq", "ne", "lt", "ge", "logical_and", "logical_or", "bitwise_and", "bitwise_xor", "remainder", "fmod"],
]
_BIT_DTYPES = [torch.uint8, torch.int16, torch.int32, torch.int64] * 6 + [torch.float8_e8m0fnu]
_CODES = [(torch.float8_e4m3fn, 448.0), (torch.float8_e5m2, 57344.0), (torch.float4_e2m1fn_x2, 6.0)]


def step(weight, rank=0):
    """`rank` is the least that the step's tensor must have."""

    def register(function):
        _STEPS[function] = weight, rank
        return function

    return register


def random_case(rng, start=None):
    """`start` names one of the functions that start a definition."""
    b = Builder(rng)
    starts = {f.__name__: f for f in (skinny_product, large_product, depthwise, all_pairs)}
    # Left to chance, these would seldom meet tensors that are large enough for their schedules.
    if start or b.chance(0.16):
        _keep(b, starts[start or rng.choice(list(starts))](b))
    elif b.chance(0.45):
        x = b.input(b.large_shape(), rng.choice([torch.float32, torch.bfloat16, None]))
        steps = [group_norm, batch_norm, norm, norm_backward, transposed_operand, reduction, loss, masked]
        steps += [
            scan,
            scan,
            ranking,
            scatter,
            stacked_norms,
            quantised,
            transposed_result,
            *[nested_totals] * 2 * (x.ndim > 2),
        ]
        _keep(b, rng.choice(steps)(b, x))
    else:
        b.input(b.new_shape())
    weights = [weight * rng.choice([0.2, 1, 1, 3]) for weight, _ in _STEPS.values()]
    limit = rng.choice([2, 4, 6, 9, 12, 16, 25, 40])
    for _ in range(60):
        if len(b.fd.program.records) - len(b.inputs) >= limit:
            break
        (function,) = rng.choices(list(_STEPS), weights)
        x = b.pick(lambda x: x.ndim >= _STEPS[function][1])
        if x is not None:
            _keep(b, function(b, x))
    _finish(b)
    return b.case()


def _keep(b, made):
    made = made if isinstance(made, list | tuple) else [made] * (made is not None)
    b.tensors += [y for y in made if b.numel(y) <= MOST_ELEMENTS and y.ndim <= 6]


def _finish(b):
    for x in b.arguments:
        if b.chance(0.1) and _is_writable(b, x):
            source = b.pick(lambda y: b.fits(y, b.shape(x)) and _converts(y, x.type.dtype))
            if all(record.args[1] is not x.operand for record in b.fd.program.updates):
                b.fd.add_output(source, alias_input=x)
    used = {arg for record in b.fd.program.records for arg in record.args[:3]}
    for x in b.tensors:
        is_unused = x.operand not in used and all(x is not y for y in b.arguments)
        if x is b.tensors[-1] or b.chance(0.85 if is_unused else 0.08):
            b.fd.add_output(x)


def _attempt(function, *args):
    """The DSL refuses some mixtures of dtypes, and then records nothing."""
    try:
        return function(*args)
    except RuntimeError:
        return None


def _converts(x, dtype):
    return dtype.is_complex or not x.type.dtype.is_complex


def _as_float(b, x):
    if x.type.dtype.is_complex:
        return b.ops.real(x)
    return x if x.type.dtype in (torch.float32, torch.float64) else b.ops.cast(x, DataType.Float)


def _some_dims(b, x):
    if b.chance(0.5):
        return sorted(b.rng.sample(range(x.ndim), b.rng.randint(1, x.ndim)))
    return b.rng.choice([[x.ndim - 1], [x.ndim - 1], [0], [d for d in range(x.ndim) if d != 1]])


def _number(b, x):
    if x.type.dtype.is_floating_point and b.chance(0.3):
        return b.scalar([b.rng.choice([0.5, -1.25, 0.1, 3.0]) for _ in range(b.count)], DataType.Double)
    if x.ndim and b.chance(0.1):
        return x.size(b.rng.randrange(x.ndim))
    return b.rng.choice([2, -1, 0, 3] + [0.5, 1.0, -0.25, 0.3] * x.type.dtype.is_floating_point)


# Element-wise ops


@step(8)
def unary(b, x):
    name = b.rng.choice(["neg", "real", "imag", "abs"] if x.type.dtype.is_complex else _UNARY)
    if name in ("sqrt", "rsqrt", "log", "log1p") and b.chance(0.9):
        x = b.ops.abs(x) + 1
    return _attempt(getattr(b.ops, name), x)


@step(16)
def binary(b, x):
    y = _number(b, x) if b.chance(0.25) else b.partner(x)
    is_complex = any(hasattr(v, "type") and v.type.dtype.is_complex for v in (x, y))
    name = b.rng.choice(["add", "sub", "mul", "eq"] if is_complex else _BINARY)
    return _attempt(getattr(b.ops, name), *((y, x) if b.chance(0.3) else (x, y)))


@step(4)
def ternary(b, x):
    x, ops = _as_float(b, x), b.ops
    y = b.partner(x, x.type.dtype)
    return b.rng.choice(
        [
            lambda: ops.where(ops.gt(y, 0), x, _number(b, x)),
            lambda: ops.where(b.partner(x, torch.bool), x, y),
            lambda: ops.lerp(x, y, 0.25),
            lambda: ops.addcmul(x, y, x, 0.5),
            lambda: ops.clamp(x, -1, 1.5),
            lambda: ops.pow(x, b.rng.choice([2, 3])),
        ]
    )()


@step(5)
def cast(b, x):
    return b.ops.cast(x, b.rng.choice([dtype for dtype in DTYPES if _converts(x, dtype)]))


def _divides(count, size):
    return all(n % count == 0 for n in size)


@step(3, rank=1)
def bitcast(b, x):
    dtype = b.rng.choice([dtype for dtype in (*_BIT_DTYPES, *DTYPES) if dtype is not torch.bool])
    # It is open whether wider elements at an address that torch would refuse are a view or a copy.
    starts = (y.offset * y.dtype.itemsize for calls in b.inputs for y in calls if isinstance(y, Input))
    if dtype.itemsize > x.type.dtype.itemsize and any(start % dtype.itemsize for start in starts):
        x = b.ops.clone(x)
    if _divides(max(dtype.itemsize // x.type.dtype.itemsize, 1), b.shape(x)[-1]):
        return b.ops.bitcast(x, dtype)
    return None


@step(3, rank=1)
def quantised(b, x):
    """With a scale for each block of the last dim, and perhaps two values to a byte."""
    ops, (*rows, width), x = b.ops, b.shape(x), _as_float(b, x)
    block = b.rng.choice([n for n in (1, 2, 8, 16, 16, 32, 32, 128) if _divides(n, width)][-3:])
    if block in (16, 32) and b.chance(0.5):
        dtype = DataType.Float4_e2m1fn if block == 16 else DataType.Float8_e4m3fn
        x = ops.cast(x, DataType.Float)
        values, scales = ops.nv_block_quantize(x, None, block == 16 and b.chance(0.5), block, dtype)
    else:
        blocks = ops.reshape(x, b.extents([*rows, tuple(n // block for n in width), b.fixed(block)]))
        dtype, limit = b.rng.choice(_CODES[: 2 + (block > 1)])
        scales = ops.max(ops.abs(blocks), [-1], True) / limit
        values = ops.cast(ops.clamp(blocks / scales, -limit, limit), dtype)
    if values.type.dtype is torch.float4_e2m1fn_x2:
        return [scales, *[ops.cast(values, DataType.Float)] * b.chance(0.3), ops.bitcast(values, torch.uint8)]
    return [scales, *[ops.stride_order(values, list(range(values.ndim)))] * b.chance(0.3), values]


@step(2)
def factory(b, x):
    rng, ops, shape = b.rng, b.ops, b.shape(x)
    if shape and b.chance(0.4):
        made = ops.iota(b.extent(shape[-1]), rng.choice([0, -3]), rng.choice([1, 2]), DataType.Int32)
    elif b.chance(0.3):
        made = ops.full(b.extents(shape), 2, rng.choice(DTYPES))
    else:
        draw = rng.choice([ops.uniform, ops.uniform, ops.normal])
        made = draw(0.0, 1.0, b.extents(shape), rng_seed=7, rng_offset=rng.randrange(3))
    return [made, ops.add(x, made)]


# Reductions and norms


@step(12, rank=1)
def reduction(b, x):
    dims, keepdim = _some_dims(b, x), b.chance(0.5)
    names = ["sum"] * 6 + ["var_mean", "var", "welford"]
    if not x.type.dtype.is_complex:
        names += ["max", "max", "min", "prod"] + ["argmax", "argmin"] * (min(b.product(b.shape(x))) > 0)
    name = b.rng.choice(names)
    if name == "welford":
        return b.ops.welford(x, dims)
    if name in ("var", "var_mean"):
        return getattr(b.ops, name)(x, dims, b.rng.randint(0, 1), keepdim)
    return getattr(b.ops, name)(x, dims, keepdim)


@step(10, rank=1)
def norm(b, x, dims=None):
    ops, dims, dtype = b.ops, dims or _some_dims(b, x), x.type.dtype
    x, statistics = _as_float(b, x), []
    kind = b.rng.choice(["layer", "layer", "rms", "softmax", "softmax", "centre", "centre"])
    if kind == "layer":
        statistics = var, mean = ops.var_mean(x, dims, 0, True)
        y = (x - mean) * ops.rsqrt(var + 0.01)
    elif kind == "rms":
        y = x * ops.rsqrt(ops.sum(x * x, dims, True) + 1)
    elif kind == "softmax":
        shifted = x - ops.max(x, dims, True)
        terms = ops.exp(shifted)
        statistics = [ops.sum(terms, dims, True)]
        y = terms / statistics[0] if b.chance(0.5) else shifted - ops.log(statistics[0])
    else:
        y = x - b.rng.choice([ops.sum, ops.sum, ops.max])(x, dims, True)
    if b.chance(0.5):
        y = y * b.partner(y, y.type.dtype)
    return [*statistics[: b.rng.randint(0, 2)], ops.cast(y, dtype) if dtype.is_floating_point else y]


@step(2, rank=1)
def stacked_norms(b, x):
    dims, x = _some_dims(b, x), _as_float(b, x)
    return norm(b, norm(b, x + b.input(b.shape(x), x.type.dtype), dims)[-1], dims)


@step(3, rank=3)
def nested_totals(b, x):
    """As in group norm's backward: totals of totals, which all elements then need."""
    ops, x, dims = b.ops, _as_float(b, x), b.rng.sample(range(1, x.ndim), x.ndim - 1)
    cut = b.rng.randrange(1, len(dims))
    inner = ops.sum(x * b.input(b.shape(x), x.type.dtype), sorted(dims[:cut]), True)
    total = b.rng.choice([ops.sum, ops.sum, ops.max])(
        inner * b.partner(inner, x.type.dtype), sorted(dims), True
    )
    return [*[ops.sum(inner, [0])] * b.chance(0.5), x - total]


@step(2, rank=2)
def loss(b, x):
    """A total over rows that each use a total of their own."""
    ops, x = b.ops, _as_float(b, x)
    rows = _some_dims(b, x)
    centred = x - b.rng.choice([ops.sum, ops.max])(x, rows, True)
    dims = sorted({*rows, *_some_dims(b, x)})
    return b.rng.choice([ops.sum, ops.sum, ops.max, ops.min])(centred * b.partner(x, x.type.dtype), dims)


@step(4, rank=2)
def norm_backward(b, x):
    """Sums along rows and across them."""
    ops, x = b.ops, _as_float(b, x)
    cut = b.rng.randrange(1, x.ndim)
    rows, across = list(range(cut, x.ndim)), list(range(cut > 1 and b.chance(0.4), cut))
    grad, weight = (b.input(shape, x.type.dtype) for shape in (b.shape(x), b.shape(x)[cut:]))
    scaled = grad * weight
    return [ops.sum(grad * x, across), ops.sum(grad, across), scaled - x * ops.sum(scaled * x, rows, True)]


@step(3, rank=2)
def group_norm(b, x):
    shape, dim = b.shape(x), b.rng.choice([1, x.ndim - 1])
    groups = b.rng.choice([n for n in (1, 2, 3, 4, 4, 8, 8, 16) if math.gcd(*shape[dim]) % n == 0])
    split = [b.fixed(groups), tuple(size // groups for size in shape[dim])]
    y = b.ops.reshape(_as_float(b, x), b.extents([*shape[:dim], *split, *shape[dim + 1 :]]))
    dims = [d for d in range(1, y.ndim) if d != dim]
    y = y - b.rng.choice([b.ops.sum(y, dims, True), b.ops.var_mean(y, dims, 0, True)[1]])
    y = b.ops.reshape(y, b.extents(shape))
    return y * b.partner(y, y.type.dtype)


@step(2, rank=2)
def batch_norm(b, x):
    last = b.chance(0.5)
    vectors = [b.input([b.shape(x)[-1 if last else 1]], torch.float32) for _ in range(4)]
    if not all(_is_writable(b, vector) for vector in vectors[2:]):
        vectors[2:] = None, None
    return b.ops.batch_norm(_as_float(b, x), *vectors, 0.125, 0.01, True, last)[::-1]


# Views and other movement


@step(9)
def reshape(b, x):
    rng, shape = b.rng, b.shape(x)
    for _ in range(rng.randint(1, 3)):
        dim = rng.randrange(len(shape) + 1)
        if b.chance(0.5) or dim == len(shape):
            shape[dim : dim + 2] = [b.product(shape[dim : dim + 2])]
        else:
            factor = rng.choice([n for n in range(1, 65) if math.gcd(*shape[dim]) % n == 0])
            pair = [b.fixed(factor), tuple(size // factor for size in shape[dim])]
            shape[dim : dim + 1] = pair[:: rng.choice([1, -1])]
    free = rng.randrange(len(shape)) if min(b.product(shape)) and b.chance(0.7) else None
    return b.ops.reshape(x, [-1 if dim == free else b.extents([size])[0] for dim, size in enumerate(shape)])


@step(6, rank=2)
def permute(b, x):
    order = b.rng.sample(range(x.ndim), x.ndim)
    return b.ops.stride_order(x, order) if b.chance(0.2) else b.ops.permute(x, order)


@step(3, rank=2)
def transposed_operand(b, x):
    order = list(range(x.ndim))
    order.append(order.pop(b.rng.choice([x.ndim - 2, b.rng.randrange(x.ndim - 1)])))
    y = b.input([b.shape(x)[dim] for dim in order], x.type.dtype)
    total = b.ops.add(x, b.ops.permute(y, [order.index(dim) for dim in range(x.ndim)]))
    return b.ops.segment_set(total) if b.chance(0.5) else total


@step(2, rank=2)
def transposed_result(b, x):
    y = norm(b, x, [x.ndim - 1])[-1] if b.chance(0.6) else b.ops.add(x, x)
    return [*[y] * b.chance(0.4), b.ops.stride_order(y, b.rng.sample(range(x.ndim), x.ndim))]


@step(3, rank=1)
def computed_gather(b, x):
    """A roll, a pad that repeats the edge, or a resize."""
    ops, dim = b.ops, b.rng.randrange(x.ndim)
    if not min(b.shape(x)[dim]):
        return None
    size, shift = x.size(dim), b.rng.randint(0, 9)
    places = ops.iota(b.rng.choice([size, size + 3, size * 2]))
    halved = ops.cast(ops.maximum((places + 0.5) * 0.5 - 0.5, 0.0), DataType.Int)
    index = b.rng.choice([ops.fmod(places + shift, size), places - shift, halved + shift % 2])
    return ops.index_select(x, ops.clamp(index, 0, size - 1), dim)


@step(6, rank=1)
def part(b, x):
    rng, shape = b.rng, b.shape(x)
    dim = rng.randrange(x.ndim)
    if min(shape[dim]) and b.chance(0.2):
        return b.ops.select(x, rng.randrange(min(shape[dim])), dim)
    starts, ends, steps = [0] * x.ndim, [2**40] * x.ndim, [1] * x.ndim
    for d in {dim, rng.randrange(x.ndim)}:
        half = min(shape[d]) // 2
        starts[d] = rng.choice([0, 0, min(half, 1), half, rng.randint(0, half)])
        ends[d] = rng.choice([2**40, 2**40, -1 if half > 1 else 2**40, starts[d] + max(half, 1)])
        steps[d] = rng.choice([1, 1, 1, 1, 2, 3])
    return b.ops.strided_slice(x, starts, ends, steps)


@step(2, rank=1)
def stencil(b, x):
    """Combines a tensor with its own neighbours."""
    dim = b.rng.randrange(x.ndim)
    if not min(b.shape(x)[dim]):
        return None
    shift = b.rng.choice([1, -1])
    shifted = (
        b.ops.pad(x, [0, 0] * (x.ndim - 1 - dim) + [shift, -shift]) if b.chance(0.7) else b.ops.flip(x, [dim])
    )
    return b.ops.sub(x, shifted)


@step(4)
def broadcast(b, x):
    shape, places = b.shape(x), list(range(x.ndim))
    ones = [d for d in places if shape[d] == b.one and x.type.dims[d].broadcast]
    size = b.size(min(MOST_ELEMENTS // 2 // max(b.numel(x), 1), 300))
    if ones and b.chance(0.4):
        return b.ops.squeeze(x, ones)
    if ones and b.chance(0.5):
        shape[b.rng.choice(ones)] = size
    else:
        dim = b.rng.randint(0, x.ndim)
        shape.insert(dim, size if b.chance(0.7) else b.one)
        places = [d for d in range(len(shape)) if d != dim]
    return b.ops.broadcast_in_dim(x, b.extents(shape), places)


@step(3, rank=1)
def pad(b, x):
    widths = []
    for size in b.shape(x)[::-1][: b.rng.randint(1, 2)]:
        widths += [b.rng.choice([0, 1, 2, 4, 8, -min(min(size) // 2, 3)]) for _ in range(2)]
    return b.ops.pad(x, widths, 1.5 if x.type.dtype.is_floating_point else None)


@step(2, rank=1)
def masked(b, x):
    """Draws or look-ups, shifted so that their mask ends anywhere in a pack."""
    if b.chance(0.5):
        y = b.ops.uniform(0.0, 1.0, b.extents(b.shape(x)), rng_seed=7, rng_offset=0)
    elif (y := look_up(b, x)) is None:
        return None
    shift = min(b.rng.choice([1, 3, 4, 12, 20]), *b.shape(y)[-1])
    y = b.ops.pad(y, b.rng.choice([[shift, -shift], [-shift, shift], [shift, 0]]))
    y = b.ops.add(y, b.partner(y, x.type.dtype))
    return b.ops.cast(y, x.type.dtype)


@step(4, rank=1)
def cat(b, x):
    shape, dim = b.shape(x), b.rng.randrange(x.ndim)

    def joins(y):
        other = b.shape(y)
        return (y.type.dtype, y.ndim, other[:dim], other[dim + 1 :]) == (
            x.type.dtype,
            x.ndim,
            shape[:dim],
            shape[dim + 1 :],
        )

    pieces = [x, *(b.pick(joins) for _ in range(b.rng.choice([0, 1, 1, 1, 2, 4, 18 * (b.numel(x) < 500)])))]
    if b.chance(0.5):
        pieces.append(b.input([*shape[:dim], b.size(max(shape[dim])), *shape[dim + 1 :]], x.type.dtype))
    b.rng.shuffle(pieces)
    return b.ops.cat(pieces, dim)


@step(4)
def copy(b, x):
    if x.ndim > 1 and b.chance(0.25):
        return b.ops.triu(x, b.rng.randint(-2, 3))
    if x.ndim and b.chance(0.4):
        return b.ops.flip(x, _some_dims(b, x))
    return b.rng.choice([b.ops.clone, b.ops.set, b.ops.segment_set])(x)


@step(4, rank=1)
def look_up(b, x):
    rng, ops, shape = b.rng, b.ops, b.shape(x)
    dim, dtype = rng.randrange(x.ndim), rng.choice([torch.int64, torch.int64, torch.int32])
    if not min(shape[dim]):
        return None
    size = rng.choice([b.one, shape[dim], b.size(2 * max(shape[dim]))])
    kind = rng.choice(["gather", "take_along_axis", "index_select", "embedding", "argmax"])
    if kind == "argmax" and not x.type.dtype.is_complex:
        return ops.take_along_axis(x, ops.argmax(x, dim, True), dim)
    if kind == "embedding" and x.ndim == 2 and dim == 0:
        return ops.embedding_fwd(b.input([size, b.fixed(2)], dtype, shape[0]), x)
    if kind in ("gather", "take_along_axis"):
        return getattr(ops, kind)(x, b.input([*shape[:dim], size, *shape[dim + 1 :]], dtype, shape[dim]), dim)
    return ops.index_select(x, b.input([size], dtype, shape[dim]), dim)


@step(5, rank=1)
def scan(b, x):
    ops, dim, kind = b.ops, b.rng.randrange(x.ndim), b.rng.choice(["cumsum"] * 3 + ["cummax", "reversed"])
    x = _as_float(b, x) if x.type.dtype.is_complex or b.chance(0.5) else x
    if kind == "reversed":
        return ops.flip(ops.cumsum(ops.flip(x, [dim]), dim), [dim])
    return getattr(ops, kind)(x, dim)


@step(4, rank=1)
def ranking(b, x):
    dim, x = (
        b.rng.choice([x.ndim - 1, b.rng.randrange(x.ndim)]),
        _as_float(b, x) if x.type.dtype.is_complex else x,
    )
    if b.chance(0.5):
        return _attempt(b.ops.sort, x, dim, b.chance(0.5), True)
    return _attempt(
        b.ops.topk, x, min(b.rng.choice([1, 2, 5, 8, 20]), *b.shape(x)[dim]), dim, b.chance(0.5), True
    )


@step(5, rank=1)
def scatter(b, x):
    rng, ops, shape, dim = b.rng, b.ops, b.shape(x), b.rng.randrange(x.ndim)
    if not min(shape[dim]) or x.type.dtype.is_complex:
        return None
    count = rng.choice([b.size(4), shape[dim], b.size(3 * max(shape[dim]))])
    sizes = [*shape[:dim], count, *shape[dim + 1 :]]
    if max(b.product(sizes)) > MOST_ELEMENTS:
        return None
    source, dtype = b.input(sizes, x.type.dtype), rng.choice([torch.int64, torch.int32])
    if b.chance(0.4):
        index = b.input(sizes, dtype, shape[dim])
    else:
        index = vector = b.input([count], dtype, shape[dim])
        if dim == 0 and b.chance(0.4):
            return ops.index_put_accumulate(x, vector, source)
        index = ops.broadcast_in_dim(vector, source.shape(), [dim])
    reduce = rng.choice([None, "sum", "sum", "amax", "amin"])
    y = (
        ops.scatter_reduce(x, dim, index, source, reduce, b.chance(0.7))
        if reduce
        else ops.scatter(x, index, source, dim)
    )
    if b.chance(0.3) and _is_writable(b, x):
        _attempt(ops.copy_to, x, y)
        return None
    return y


@step(1, rank=1)
def library(b, x):
    x = _as_float(b, x)
    if max(b.shape(x)[-1]) > 1100:
        return None
    return b.ops.matmul(x, b.input([b.shape(x)[-1], b.size(16)], x.type.dtype))


# Work that reuses its operands. These start a definition, and make their own inputs.


def skinny_product(b):
    rng, ops, dtype = b.rng, b.ops, b.rng.choice([torch.bfloat16] * 3 + [torch.float16] * 2 + [torch.float32])
    rows = [tuple(min(n, 16) for n in b.size(rng.choice([1, 8, 16])))]
    rows = rows if b.chance(0.8) else [b.fixed(2), tuple(n // 2 for n in rows[0])]
    depth, count = tuple(8 * n for n in b.size(64)), tuple(n + 16 for n in b.size(64))
    x, results = b.input([*rows, depth], dtype), []
    if b.chance(0.4):
        x = norm(b, x, [x.ndim - 1])[-1]
    for _ in range(rng.choice([1, 1, 2, 3])):
        count = count if b.chance(0.6) else tuple(n + 16 for n in b.size(48))
        weight = b.input([count, depth], rng.choice([dtype, dtype, torch.int8, torch.uint8]))
        if weight.type.dtype == torch.uint8:
            weight = (ops.cast(ops.bitwise_and(weight, 15), dtype) - 8.0) * b.input([count, b.one], dtype)
        weight = ops.cast(weight, dtype) if weight.type.dtype != dtype else weight
        y = ops.linear(x, weight, b.input([count], dtype) if b.chance(0.3) else None)
        results += [y * results.pop() if results and b.shape(results[-1]) == b.shape(y) else y]
    return results


def large_product(b):
    rng, ops, dtype = b.rng, b.ops, b.rng.choice([torch.bfloat16, torch.float16])
    b.plain = b.chance(0.85)
    batch = [b.size(3)] if b.chance(0.3) else []
    rows = tuple(n + 17 for n in b.size(100 if batch else 300))
    depth, count = (tuple(8 * n for n in b.size(most)) for most in (40, 33))
    x, results = b.input([*batch, rows, depth], dtype), []
    for _ in range(rng.choice([1, 1, 2])):
        if b.chance(0.5):
            y = ops.linear(
                x, b.input([count, depth], dtype), b.input([count], dtype) if b.chance(0.6) else None
            )
        else:
            y = ops.matmul(x, b.input([*batch * b.chance(0.6), depth, count], dtype))
        if len(set(count)) == 1 and count[0] and b.chance(0.2):
            lead, half = y.ndim - 1, count[0] // 2
            halves = (
                ops.strided_slice(y, [0] * lead + [n], [2**40] * lead + [n + half], [1] * y.ndim)
                for n in (0, half)
            )
            results += [y, ops.mul(*halves)]
        else:
            is_alike = results and b.shape(results[-1]) == b.shape(y)
            results += [y, y * results[-1] if is_alike else y + b.partner(y, dtype)]
    return results


def depthwise(b):
    rng, rank = b.rng, b.rng.choice([1, 2, 2, 2])
    dtype, channels = rng.choice([torch.bfloat16, torch.float16, torch.float32]), rng.choice([2, 3, 4, 8, 12])
    window = [rng.choice([1, 2, 3, 3, 5]), rng.choice([2, 3, 3, 4, 5])][-rank:]
    strides, padding, dilation = (
        [rng.choice(c) for _ in window] for c in ((1, 1, 2, 3), (0, 1, 2), (1, 1, 1, 2))
    )
    spans = [(size - 1) * step + 1 for size, step in zip(window, dilation)]
    pixels = [tuple(max(n, span) for n in b.size(24 if rank == 2 else 130)) for span in spans]
    sizes = zip(pixels, spans, padding, strides)
    made = [tuple((n + 2 * edge - span) // step + 1 for n in size) for size, span, edge, step in sizes]
    first, order = [tuple(max(n, 1) for n in b.size(4)), b.fixed(channels)], [0, *range(2, rank + 2), 1]
    order = order if b.chance(0.6) else sorted(order)

    def image(pixels):
        x = b.input([[*first, *pixels][dim] for dim in order], dtype)
        return b.ops.permute(x, [order.index(dim) for dim in range(rank + 2)])

    def declared(shape):
        steps = [b.product(shape[d] for d in order[order.index(dim) + 1 :]) for dim in range(rank + 2)]
        return dtype, b.extents(shape), b.extents(steps)

    x, weight = image(pixels), b.input([b.fixed(n) for n in (channels, 1, *window)], dtype)
    settings = strides, padding, dilation, False, [0] * rank, channels
    if b.chance(0.5):
        return b.ops.aten(
            aten.convolution.default, [x, weight, None, *settings], {}, [declared(first + made)]
        )
    args = [image(made), x, weight, None, *settings, [True, True, False]]
    layouts = [declared(first + pixels), declared(b.shape(weight)), None]
    return b.ops.aten(aten.convolution_backward.default, args, {}, layouts)[:2]


def all_pairs(b):
    rng, ops, width = b.rng, b.ops, b.size(b.rng.choice([3, 8, 24]))
    left, right = (_as_float(b, b.input([b.size(64), width])) for _ in range(2))
    pairs = ops.broadcast(left, [False, True, False]), ops.broadcast(right, [True, False, False])
    d = rng.choice([ops.sub, ops.mul])(*pairs)
    total = rng.choice([ops.sum, ops.sum, ops.max])(
        d * d if b.chance(0.5) else d, [rng.choice([0, 2, 2])], True
    )
    if b.chance(0.3):
        return ops.sum(d * total, [1])
    return reduction(b, total) if b.chance(0.5) else total


# Writes


def _is_writable(b, x):
    """It is, or else a refusal is being tested."""
    positions, base = b.fd.program.input_positions, x.operand
    while (record := b.fd.program.producer(base)).op in VIEWS:
        if record.op == "bitcast":
            return False
        base = record.args[0]
    expanded = x.operand in positions and 0 in b.inputs[positions[x.operand]][0].strides
    return not (expanded or any(dim.expanded for dim in x.type.dims)) or b.chance(0.03)


@step(6)
def write(b, x):
    dest = b.rng.choice(b.arguments) if b.chance(0.6) else x
    for _ in range(b.rng.choice([0, 0, 1, 1, 2])):
        if dest.ndim and _is_writable(b, dest):
            dest = b.rng.choice([part, part, permute, reshape])(b, dest)
    if not _is_writable(b, dest):
        return None
    source = b.partner(dest)
    if b.chance(0.5):
        source = b.rng.choice([b.ops.add, b.ops.mul])(dest, source)
    if _converts(source, dest.type.dtype):
        b.ops.copy_to(dest, source)
    return dest if b.chance(0.5) and all(dest is not y for y in b.tensors) else None


@step(1)
def unrelated(b, x):
    """Work on tensors of their own, as in an optimiser's step."""
    made = []
    for _ in range(b.rng.randint(2, 4)):
        y = b.input(b.new_shape())
        result = b.rng.choice([unary, binary, write, *[reduction, look_up] * (y.ndim > 0)])(b, y)
        made += result if isinstance(result, list | tuple) else [result] * (result is not None)
    return made
