"""Records a definition while keeping the shapes of its tensors for several calls at once.

A size here is a tuple, with its value in each call. Dims whose tuples are equal can be lined up.
"""

import math

import torch

from fusionfe import DataType, FusionDefinition
from fusionfe.records.shapes import Shapes
from tests.fuzz.cases import Case, Input

DTYPES = [
    *[torch.float32] * 14,
    *[torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32] * 2,
    *[torch.int16, torch.int8, torch.uint8, torch.bool, torch.complex64, torch.complex128],
    *[torch.float8_e4m3fn, torch.float8_e5m2],
]
_SIZES = [
    1,
    2,
    2,
    3,
    3,
    4,
    4,
    5,
    6,
    7,
    8,
    8,
    12,
    16,
    16,
    17,
    24,
    31,
    32,
    33,
    40,
    49,
    64,
    64,
    96,
    128,
    130,
    256,
]
_LONG_SIZES = [259, 384, 512, 777, 1000, 1024, 1027, 2048, 4099, 8192, 12000, 20001]
MOST_ELEMENTS = 150_000


class Builder:
    def __init__(self, rng):
        self.rng = rng
        self.fd = FusionDefinition()
        self.ops = self.fd.ops
        self.count = rng.choice([1, 1, 1, 1, 1, 3, 3, 3, 4, 5])  # of calls
        self.inputs = []  # for each input, what each call passes
        self.tensors = []  # those that later ops may use
        self.arguments = []  # the inputs among them
        self.plain = rng.random() < 0.5  # Inputs are contiguous and aligned, as most are.
        self.static = self.count == 1 and rng.random() < 0.3
        self.one = self.fixed(1)
        self._known, self._shapes = 0, []

    def chance(self, probability):
        return self.rng.random() > 1 - probability

    def fixed(self, size):
        return (size,) * self.count

    def size(self, most=300):
        """A new size, of about `most` at most."""
        rng = self.rng
        sizes = _SIZES + _LONG_SIZES * 2 * (most > 300)
        base = rng.choice([size for size in sizes if size <= max(most, 1)])
        if self.chance(0.015):
            return tuple(rng.choice([0, base]) for _ in range(self.count))
        if self.count == 1 or self.chance(0.4):
            return self.fixed(base)
        step = rng.choice([1, 1, 2, 8, math.gcd(base, 64)])
        return tuple(max(base + step * rng.randint(-2, 3), step) for _ in range(self.count))

    def new_shape(self):
        room = self.rng.choice([60, 600, 6000, 20_000, 40_000])
        shape = []
        for _ in range(self.rng.choice([2, 2, 2, 2, 1, 1, 3, 3, 3, 4, 4, 5, 0])):
            shape.append(self.size(room))
            room //= max(*shape[-1], 1)
        self.rng.shuffle(shape)
        return shape

    def large_shape(self):
        """Like a batch of images with the channels first or last, or of sequences, or a matrix."""
        choices = self.rng.choice(
            [
                [(2, 5, 16), (8, 32, 48), (4, 7, 9, 49, 50)],
                [(2, 3), (20, 49, 256), (16, 24, 32, 64)],
                [(16, 40, 300), (16, 40, 64, 136)],
                [(1, 3, 9), (259, 1024, 1030, 4096)],
            ]
        )
        sizes = [self.rng.choice(entry) for entry in choices]
        varied = self.rng.randrange(len(sizes))
        extra = [self.rng.choice([0, 1, 8, 8, 16]) for _ in range(self.count)] if self.count > 1 else [0]
        return [tuple(n + more * (dim == varied) for more in extra) for dim, n in enumerate(sizes)]

    def shape(self, x):
        program = self.fd.program
        if self._known != len(program.records):
            calls = list(zip(*self.inputs)) or [()] * self.count
            self._shapes = [Shapes(program, lambda i: call[i].shape, call.__getitem__) for call in calls]
            self._known = len(program.records)
        return list(zip(*(shapes.of(x.operand) for shapes in self._shapes)))

    def product(self, sizes):
        return tuple(math.prod(values) for values in zip(self.one, *sizes))

    def numel(self, x):
        return max(self.product(self.shape(x)))

    def extent(self, size):
        """What an op takes for a size: a literal, the size of a tensor, or a new scalar input."""
        if len(set(size)) == 1 and not self.chance(0.03):
            return size[0]
        for x in self.tensors:
            if size in (shape := self.shape(x)):
                return x.size(shape.index(size))
        return self.scalar(size, DataType.Int)

    def extents(self, shape):
        return [1 if size == self.one else self.extent(size) for size in shape]

    def scalar(self, values, dtype):
        self.inputs.append(tuple(values))
        return self.fd.define_scalar(dtype)

    def input(self, shape, dtype=None, indexes=None):
        """A new input. Given a size, it holds indices into a dim of that size."""
        rng, rank = self.rng, len(shape)
        dtype = dtype or rng.choice(DTYPES)
        order, gaps, offset = list(range(rank)), [0] * rank, 0
        if self.chance(0.1 if self.plain else 0.4):
            rng.shuffle(order)
        if not self.plain:
            gaps = [rng.choice([0] * 12 + [1, 3, 8, None]) for _ in shape]  # None expands the dim.
            offset = rng.choice([0, 0, 0, 1, 2, 4, 7, 16])
        unit = 2 if not self.plain and self.chance(0.07) else 1
        memory, values = len(self.inputs), rng.choice(["quarters"] * 12 + ["normal"] * 6 + ["special"])
        twins = [
            calls
            for calls in self.inputs
            if isinstance(calls[0], Input) and calls[0].dtype is dtype and isinstance(calls[0].values, str)
        ]
        twin = rng.choice(twins) if twins and not indexes and self.chance(0.15) else None
        calls = []
        for number in range(self.count):
            sizes = tuple(size[number] for size in shape)
            strides, step = [0] * rank, unit
            for dim in reversed(order):
                if gaps[dim] is not None:
                    strides[dim], step = step, step * max(sizes[dim], 1) + gaps[dim]
            x = Input(dtype, sizes, tuple(strides), offset, memory, indexes[number] if indexes else values)
            if twin and self.chance(0.85):
                x = x._replace(memory=twin[number].memory, values=twin[number].values)
                x = twin[number] if twin[number].shape == sizes and self.chance(0.5) else x
            calls.append(x)
        self.inputs.append(tuple(calls))
        declared = [size[0] if self.static or size == self.one else -1 for size in shape]
        repeats = [all(x.strides[dim] == 0 for x in calls) and self.chance(0.5) for dim in range(rank)]
        tensor = self.fd.define_tensor(declared, [None if flag else False for flag in repeats], dtype)
        if not indexes:
            self.arguments.append(tensor)
            self.tensors.append(tensor)
        return tensor

    def pick(self, test=lambda x: True):
        """A tensor that passes the test, most often a recent one, or None."""
        fitting = [x for x in self.tensors if test(x)]
        if not fitting:
            return None
        return fitting[-1] if self.rng.random() < 0.55 else self.rng.choice(fitting)

    def fits(self, x, shape):
        """Whether x broadcasts to the shape."""
        dims = zip(reversed(self.shape(x)), reversed(x.type.dims), reversed(shape))
        return x.ndim <= len(shape) and all(a == b or (a == self.one and dim.broadcast) for a, dim, b in dims)

    def partner(self, x, dtype=None):
        """A tensor, old or new, that broadcasts to the shape of x."""
        shape = self.shape(x)
        others = [y for y in self.tensors if y is not x and self.fits(y, shape)]
        others = [y for y in others if dtype in (None, y.type.dtype)]
        if others and self.chance(0.65):
            return self.rng.choice(others)
        if self.chance(0.4):
            shape = [self.one if self.chance(0.4) else size for size in shape[self.rng.randint(0, 1) :]]
        return self.input(shape, dtype or (x.type.dtype if self.chance(0.7) else None))

    def case(self):
        lines = tuple(line.strip() for line in repr(self.fd).splitlines()[1:])
        schedules = self.rng.randrange(1, 10**6) if self.chance(0.75) else 0
        return Case(lines, tuple(zip(*self.inputs)), schedules, 3 if self.count > 4 else 1)
