"""Where Python's own values meet a definition: conditions, numbers of every type, and calls that fail."""

import collections
import decimal
import enum
import fractions
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fusionfe import DataType, FusionDefinition

RUN_TIME_CONDITIONS = {
    "size": lambda fd, x: x.size(0) > 9,
    "chained": lambda fd, x: 0 < x.size(1) < x.size(0),
    "builtin max": lambda fd, x: max(x.size(0), 1),
    "odd": lambda fd, x: x.size(0) % 2,
    "number": lambda fd, x: fd.define_scalar() <= 0.5,
    "flag": lambda fd, x: fd.define_scalar(DataType.Bool),
    "negated": lambda fd, x: not fd.ops.eq(x.size(0), 4),
    "elements": lambda fd, x: x > 0,
    "numpy first": lambda fd, x: np.float32(0) < x,
    "any": lambda fd, x: fd.ops.max(fd.ops.isnan(x)),
    "viewed": lambda fd, x: fd.ops.permute((x > 0) & (x < 1), [1, 0]),
}


@pytest.mark.parametrize("condition", RUN_TIME_CONDITIONS.values(), ids=RUN_TIME_CONDITIONS)
def test_python_cannot_branch_on_a_recorded_value(condition):
    with FusionDefinition() as fd, pytest.raises(TypeError, match=r"ops\.where") as caught:
        bool(condition(fd, fd.define_tensor([-1, 4])))
    assert f"at {__file__}:" in str(caught.value)


@pytest.mark.parametrize(
    "condition",
    [
        lambda m, n, half: m > 9,
        lambda m, n, half: 2 < m <= n,
        lambda m, n, half: m * n // 4 >= 5,
        lambda m, n, half: m % 2,
        lambda m, n, half: (m > 3) & (n * half < 3),
        lambda m, n, half: max(m, n) - 5,
        lambda m, n, half: m == 4,
        lambda m, n, half: m + 1 != n,
        lambda m, n, half: half < 0.5,
    ],
)
@pytest.mark.parametrize("sizes", [(4, 5), (11, 1), (3, 8)])
def test_fixed_sizes_and_constants_give_their_real_answer(condition, sizes):
    with FusionDefinition() as fd:
        x = fd.ops.permute(-fd.define_tensor([-1, *sizes]), [1, 2, 0])
        assert bool(condition(x.size(0), x.shape()[1], fd.define_scalar(0.5))) == bool(condition(*sizes, 0.5))


def test_a_handle_is_still_a_test_for_none():
    with FusionDefinition() as fd:
        weight, mask = fd.define_tensor([-1]), fd.define_tensor([-1], dtype=DataType.Bool)
        scalars = [fd.define_scalar(), fd.define_scalar(0.0), weight.size(0), weight.size(0) * 2]
        assert all([weight, weight * 0, mask, fd.ops.broadcast(mask, [True, False]), *scalars])
        assert fd.define_scalar(True) and not fd.define_scalar(False)


# Numbers


class Count(enum.IntEnum):
    THREE = 3


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (np.float32(1) > 0, True),
        (np.array(False), False),
        (np.int8(3), 3),
        (np.uint64(3), 3),
        (np.array(3), 3),
        (Count.THREE, 3),
        (np.float16(0.5), 0.5),
        (np.longdouble(0.5), 0.5),
        (np.array(0.5, np.float32), 0.5),
        (fractions.Fraction(1, 2), 0.5),
        (decimal.Decimal("0.5"), 0.5),
        (np.complex64(2j), 2j),
    ],
    ids=repr,
)
def test_a_number_of_any_type_is_a_constant_and_an_input(device, given, plain):
    def define(number):
        with FusionDefinition() as fd:
            x, s = fd.define_tensor([-1]), fd.define_scalar(fd.define_scalar(number).dtype())
            fd.add_output(number * x + x * s + fd.define_scalar(number, DataType.ComplexDouble))
        return fd

    fd, x = define(given), torch.randn(3, device=device)
    assert repr(fd) == repr(define(plain))
    for number in (plain, given, given):
        assert_close(fd.execute([x, number]), [(2 * plain * x + plain).to(torch.complex64)])
    assert fd.repro_script_for([x, given]) == fd.repro_script_for([x, plain])


@pytest.mark.parametrize(
    "sizes",
    [
        np.array,
        lambda n: np.array(n, np.uint8),
        lambda n: list(np.array(n)),
        torch.Size,
        collections.deque,
        iter,
    ],
)
def test_sizes_and_flags_of_any_type(sizes):
    def define(sizes, number, flag):
        with FusionDefinition() as fd:
            x = fd.define_tensor(sizes([2, 6]), flag(True), stride_order=sizes([0, 1]))
            y = fd.define_tensor(sizes([2, 6]), sizes([6, 1]), static_sizes=flag(True))
            z = fd.define_tensor([2, 6], [flag(True), flag(False)])
            x = fd.ops.permute(fd.ops.reshape(fd.ops.cat([x, y, z], number(0)), sizes([4, 9])), sizes([1, 0]))
            x = fd.ops.pad(fd.ops.slice(x, sizes([1, 0]), sizes([5, 4])), sizes([1, 2]))
            fd.add_output(fd.ops.sum(x, number(1), keepdim=flag(True)))
            fd.add_output(fd.ops.var(x, sizes([0]), number(0), number(1)))
            fd.ops.aten(torch.ops.aten.roll.default, [x, np.array([1]), [number(0)]], {}, [None])
        return fd.program

    assert define(sizes, np.array, np.bool_) == define(sizes, np.int16, bool) == define(list, int, bool)


def test_a_vector_of_any_type_is_an_input(device):
    with FusionDefinition() as fd:
        m, n = fd.define_vector(np.int32(2))
        fd.add_output(fd.ops.reshape(fd.define_tensor([-1]), [m * n, -1]))
    x, pair = torch.randn(420, device=device), collections.namedtuple("Pair", "m n")
    for vector in ([14, 15], np.array([14, 15], np.int8), range(14, 16), pair(14, 15)):
        assert_close(fd.execute([vector, x]), [x.view(210, 2)])


BIG = {
    "hash": lambda x: x * 0x9E3779B97F4A7C15,
    "mask": lambda x: x & 0xFFFFFFFFFFFFFFFF,
    "sign": lambda x: (x ^ 2**63) + (2**64 - 1),
    "scale": lambda x: x.double() / 2**63,
    "fill": lambda x: torch.where(x > 2, x.float(), 2**63) + torch.full_like(x, 2**63, dtype=torch.float32),
}


@pytest.mark.parametrize("function", BIG.values(), ids=BIG)
def test_integer_constants_from_2_to_the_63(device, compiled, function):
    """Eager takes integers below 2**64."""
    x = torch.arange(5, device=device)
    assert_close(compiled(function)(x), function(x))


def test_integer_constants_from_2_to_the_63_in_a_definition(device):
    with FusionDefinition() as fd:
        x, seed, scale = (
            fd.define_tensor([-1], dtype=DataType.Int),
            *map(fd.define_scalar, [DataType.Int, None]),
        )
        fd.add_output(x * np.uint64(2**64 - 3) + seed * 2**63)
        fd.add_output(x * scale / 2**63)
        fd.add_output(fd.ops.uniform(0.0, 1.0, [9], rng_seed=2**64 - 1, rng_offset=0))
        fd.add_output(fd.ops.uniform(0.0, 1.0, [9], rng_seed=-1, rng_offset=0))
        with pytest.raises(TypeError, match="64 bits"):
            x + 2**64
    assert "18446744073709551613)" in repr(fd)
    x = torch.arange(5, device=device)
    hashed, scaled, first, second = fd.execute([x, 3, 2**63])
    assert_close([hashed, scaled, first], [x * -3 + -(2**63), x.double(), second])


def test_reshape_takes_a_floating_size(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(-fd.ops.reshape(x, [x.size(0) * 2.0, fd.ops.truediv(x.size(1), 2)]))
        fd.add_output(fd.ops.reshape(x, [fd.define_scalar(2.0), 4 / 2, -1]))
        with pytest.raises(TypeError, match="must be an integer"):
            fd.ops.reshape(x, [2.5, -1])
    for rows, columns in [(3, 4), (2, 10), (6, 2), (8, 6), (10, 6)]:
        x = torch.randn(rows, columns, device=device)
        assert_close(fd.execute([x]), [-x.view(2 * rows, -1), x.view(2, 2, -1)])


# Calls that fail

REFUSED = {
    "variance is no input": "batch_norm(x, None, None, v, doubled, 0.1, 1e-5, True)",
    "one statistic twice": "batch_norm(x, None, None, v, v, 0.1, 1e-5, True)",
    "norm type": "embedding_fwd(i, x, max_norm=1.0, norm_type='2')",
    "dim after a cast": "gather(x, x, 5)",
    "like integers": "rand_like(i)",
    "correction": "var(total, [0], correction=-1)",
    "warning as error": "cast(z, torch.float32)",
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_a_refused_call_records_nothing(call):
    with FusionDefinition() as fd, warnings.catch_warnings(action="error"):
        x, v, i = (
            fd.define_tensor([-1, -1]),
            fd.define_tensor([-1]),
            fd.define_tensor([-1], dtype=DataType.Int),
        )
        values = {"x": x, "v": v, "i": i, "doubled": v * 2, "total": fd.ops.sum(x), "z": x * 1j}
        before = fd.program
        with pytest.raises((RuntimeError, TypeError, UserWarning)):
            eval(f"ops.{call}", {"ops": fd.ops, "torch": torch, **values})
        assert fd.program == before
        fd.add_output(v + 1, v)
    mean = torch.zeros(3)
    fd.execute([torch.randn(4, 3), mean, torch.arange(2)])
    assert mean.tolist() == [1] * 3


@pytest.mark.parametrize("shape", [(0, 3, 2), (4, 3, 0), (4, 3, 2)])
def test_batch_norm_of_an_empty_batch_keeps_the_statistics(device, check, fused, shape):
    def define(fd, x, mean, var):
        fd.add_output(fd.ops.batch_norm(x, None, None, mean, var, 0.1, 1e-5, True)[0])

    def make():
        return torch.randn(shape, device=device), *torch.rand(2, 3, device=device).unbind()

    check(fused(define), lambda *args: F.batch_norm(*args, training=True), make)


@pytest.mark.parametrize(
    "failure",
    [
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
        RuntimeError("cusolver error: CUSOLVER_STATUS_EXECUTION_FAILED"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        torch.AcceleratorError("an illegal memory access was encountered"),
    ],
    ids=lambda error: str(error)[:12],
)
def test_a_failure_of_the_device_is_torchs_own_error(failure):
    class Failing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.matmul:
                raise failure
            return function(*args, **kwargs or {})

    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 2])
        fd.add_output(fd.ops.matmul(fd.ops.copy_to(x, x + 1), x))
    x = torch.zeros(2, 2)
    with pytest.raises(RuntimeError) as caught, Failing():
        fd.execute([x], "reference")
    assert caught.value is failure and not x.any()
