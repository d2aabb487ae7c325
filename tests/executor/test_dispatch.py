"""A warm call must notice whatever has changed since the last one, and hold no memory that it need not."""

import gc
import os
import signal
import subprocess
import sys
import warnings
import weakref

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusionfe
from fusionfe import DataType, FusionDefinition
from fusionfe.executor.dispatch import Executor
from fusionfe.executor.runtime import emulator_available
from fusionfe.options import CompilerOptions

aten = torch.ops.aten
needs_emulator = pytest.mark.skipif(not emulator_available(), reason="needs a C++ compiler")


@pytest.fixture
def device(device, backend):
    if backend == "reference":
        pytest.skip("it keeps nothing between calls")
    return device


def scaled_sum():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(x + y * fd.define_scalar(DataType.Int))
    return fd


def test_layouts_may_change_from_call_to_call(device):
    fd, memory = scaled_sum(), torch.randn(200, device=device)
    x, y = memory[:64].view(8, 8), memory[64:128].view(8, 8)
    others = [y, y.t(), memory[65:129].view(8, 8), x, y._neg_view(), torch.nn.Parameter(y)]
    for other in others * 2:
        for scale, inputs in [(2, [x, y, 2]), (-3, (x, other, -3)), (1, iter([x, other, True]))]:
            expected = x + (y if scale == 2 else other) * scale
            torch.testing.assert_close(fd.execute(inputs), [expected])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[..., :3].contiguous(), "sizes"),
        (lambda x: x[:, ::2], "stride"),
        (lambda x: x.transpose(0, 1), "stride"),
        (lambda x: x[None], "rank"),
    ],
)
def test_declarations_hold_after_sizes_have_become_symbols(device, spoil, message):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1, -1, 4], True) + 1)
    for rows in range(3, 10):
        fd.execute([torch.ones(rows, 2 * rows, 4, device=device)])
    with pytest.raises(RuntimeError, match=message):
        fd.execute([spoil(torch.ones(11, 22, 4, device=device))])


def freed(x, offset=0):
    x = x.new_empty(offset + x.numel())[offset:].view(x.shape)
    x.untyped_storage().resize_(0)
    return x


def nested(x):
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor(list(x))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: [x, x.double(), 2], "dtype"),
        (lambda x: [x, x[0], 2], "rank"),
        (lambda x: [x, x.to("meta"), 2], "to be on"),
        (lambda x: [x, x.to_sparse(), 2], "strided"),
        (lambda x: [x, nested(x), 2], "nested"),
        (lambda x: [x, freed(x), 2], "memory"),
        (lambda x: [x, freed(x, 4), 2], "memory"),
        (lambda x: [x, None, 2], "NoneType"),
        (lambda x: [x, x + 1, 2.0], "not compatible"),
        (lambda x: [x, x + 1, 2**63], "64 bits"),
        (lambda x: [x, x + 1, x], "scalar"),
        (lambda x: [x, x + 1], "Expected 3 inputs"),
    ],
)
def test_bad_inputs_are_refused_after_good_ones(device, spoil, message):
    fd, x = scaled_sum(), torch.ones(8, 8, device=device)
    fd.execute([x, x + 1, 2])
    with pytest.raises(RuntimeError, match=message):
        fd.execute(spoil(x))


@needs_emulator
def test_the_backend_may_change_from_call_to_call(monkeypatch):
    fd, inputs = scaled_sum(), [torch.ones(8, 8), torch.ones(8, 8), 2]
    for default, backend, launches in [
        ("emulator", None, 1),
        ("reference", None, 0),
        ("reference", "emulator", 1),
        ("emulator", "reference", 0),
    ] * 2:
        monkeypatch.setenv("FUSIONFE_BACKEND", default)
        before = fusionfe.stats().launches
        fd.execute(inputs, backend)
        assert fusionfe.stats().launches - before == launches


def test_overlaps_may_change_from_call_to_call(device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1], True), fd.define_tensor([-1], True)
        fd.ops.copy_to(x, x + 1)
        fd.add_output(y * 2)
    for start in [16, 0, 16, 4, 8, 0, 4]:
        memory, eager = (torch.arange(24.0, device=device) for _ in range(2))
        eager[:8] += 1
        (doubled,) = fd.execute([memory[:8], memory[start : start + 8]])
        assert torch.equal(doubled, eager[start : start + 8] * 2) and torch.equal(memory, eager)


def test_a_size_given_as_a_scalar_may_change(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.iota(fd.define_scalar(DataType.Int), 0, 1))
    for size in [3, 5, 3, 7, 9, 11, 1, 0, 11]:
        assert fd.execute([size], device=device)[0].tolist() == list(range(size))


def test_a_float_scalar_may_come_as_any_kind_of_number(device):
    x = torch.ones(4, device=device)
    with FusionDefinition() as fd:
        operands = [fd.from_pytorch(x), fd.ops.mul(fd.define_scalar(DataType.Double), 2.0)]
        fd.add_output(*fd.ops.aten(aten.mul.Scalar, operands, {}, [(x.dtype, (4,), (1,))]))
    for number in [2, 2.5, numpy.float32(3.5), 3, 4, 5, 6, 6.5]:
        assert fd.execute([x, number])[0].tolist() == [2 * number] * 4


def test_a_negative_view_of_updated_memory_is_refused(device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1], True), fd.define_tensor([-1], True)
        fd.ops.copy_to(x, x + 1)
        fd.add_output(y * 2)
    memory = torch.ones(16, device=device)
    assert fd.execute([memory[:8], memory[8:]._neg_view()])[0].tolist() == [-2] * 8
    with pytest.raises(RuntimeError, match="resolve_neg"):
        fd.execute([memory[:8], memory[:8]._neg_view()])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_need_not_be_on_the_current_gpu():
    fd = scaled_sum()
    for current, index in [(0, 1), (1, 1), (1, 0), (0, 0)] * 2:
        x = torch.randn(8, 8, device=index)
        with torch.cuda.device(current):
            torch.testing.assert_close(fd.execute([x, x + 1, 2]), [x + (x + 1) * 2])
            assert torch.cuda.current_device() == current


class Watching(TorchDispatchMode):
    """Notes, at each matrix product, which of the tensors are still alive."""

    def __init__(self, tensors):
        super().__init__()
        self.storages = [weakref.ref(x.untyped_storage()) for x in tensors]
        self.alive = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.mm.default:
            self.alive.append([storage() is not None for storage in self.storages])
        return func(*args, **kwargs or {})


def test_consumed_inputs_are_freed_after_their_last_use(device):
    with FusionDefinition() as fd:
        a, b, c, _ = (fd.define_tensor([-1, -1], True) for _ in range(4))
        fd.add_output(fd.ops.matmul(fd.ops.matmul(a * 2, b), c))
    executor = Executor(fd.program)
    with Watching([]):
        torch.ones(1)  # A mode's first op imports much of torch, which leaves its callers' frames in cycles.
    gc.disable()
    try:
        for size in [4, 4, 8, 4]:  # Compiling, the latest launcher, compiling again, a launcher by its key.
            inputs = [torch.ones(size, size, device=device) for _ in range(4)]
            with Watching(inputs) as watch:
                (result,) = executor.run(inputs, consume=True)
            assert watch.alive == [[False, True, True, False], [False, False, True, False]]
            assert inputs == [] and result.unique().tolist() == [2 * size**2]
    finally:
        gc.enable()


DONATING = CompilerOptions(smallest_donation=0)
KEEPERS = {
    "nobody": lambda x: None,
    "the tensor": lambda x: x,
    "a view": lambda x: x[3:],
    "the storage": lambda x: x.untyped_storage(),
}


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("flipped", [False, True])
def test_a_result_takes_over_only_memory_that_nobody_else_has(backend, device, keeper, flipped):
    if backend == "reference":
        pytest.skip("the reference evaluator allocates as ATen does")
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], True)
        fd.add_output(x + (fd.ops.flip(x, [0]) if flipped else 999.0))
    before = torch.arange(1000.0, device=device)
    inputs = [before.clone()]
    address, kept = inputs[0].data_ptr(), KEEPERS[keeper](inputs[0])
    (result,) = Executor(fd.program, DONATING).run(inputs, consume=True)
    assert torch.equal(result, before + (before.flip(0) if flipped else 999))
    assert (result.data_ptr() == address) == (kept is None and not flipped)
    if kept is not None:
        storage = kept if keeper == "the storage" else kept.untyped_storage()
        assert torch.equal(before.new_empty(0).set_(storage), before)


def test_a_result_takes_over_only_an_operand_that_it_waits_for(device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1], True), fd.define_tensor([-1], True)
        fd.add_output(y * 2)
        fd.add_output(x + y)
    y = torch.arange(1000.0, device=device)
    inputs = [y + 1, y]
    address = inputs[0].data_ptr()
    doubled, total = Executor(fd.program, DONATING).run(inputs, consume=True)
    assert torch.equal(doubled, 2 * y) and torch.equal(total, 2 * y + 1)
    assert doubled.data_ptr() != address


@pytest.mark.parametrize(
    ("op", "args", "strides"),
    [
        (aten.neg.default, [], (4, 1)),
        (aten.neg.default, [], (1, 4)),
        (aten.t.default, [], (1, 4)),
        (aten.dropout.default, [0.5, False], (4, 1)),  # It returns its argument.
    ],
)
def test_library_results_have_their_own_memory_and_the_declared_strides(device, op, args, strides):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    with FusionDefinition() as fd:
        fd.add_output(*fd.ops.aten(op, [fd.from_pytorch(x), *args], {}, [(x.dtype, (4, 4), strides)]))
    (y,) = fd.execute([x])
    assert torch.equal(y, op(x, *args)) and y.stride() == strides
    assert y.data_ptr() != x.data_ptr() and not y.requires_grad


def test_library_calls_ignore_autocast(device):
    x = torch.randn(8, 8, device=device)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.matmul(*[fd.from_pytorch(x)] * 2))
    with torch.autocast(device, torch.bfloat16):
        (y,) = fd.execute([x])
        assert (x @ x).dtype is torch.bfloat16
    assert torch.equal(y, x @ x)


def test_a_program_with_hundreds_of_inputs(device):
    with FusionDefinition() as fd:
        first, *others = [fd.define_tensor([4], True) for _ in range(600)]
        fd.ops.copy_to(first, first + others[-1])
        for x in others:
            fd.add_output(x)
    inputs = list(torch.ones(600, 4, device=device))
    for _ in range(2):
        outputs = fd.execute(inputs)
    assert inputs[0].tolist() == [3] * 4
    assert [y.data_ptr() for y in outputs] == [x.data_ptr() for x in inputs[1:]]


SCRIPT = """
import os, signal, sys, torch
before = set(sys.modules)
import fusionfe
heavy = {"cuda.bindings", "sympy", "torch._dynamo", "pygments"} & (set(sys.modules) - before)
assert not heavy and not torch.cuda.is_initialized(), heavy

x = torch.arange(8.0, device="cuda" if torch.cuda.is_available() else "cpu")
with fusionfe.FusionDefinition() as fd:
    fd.add_output(fd.ops.sum(fd.from_pytorch(x), [0]))
if sys.argv[1:] == ["die"]:
    os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
print(fd.execute([x], "cuda" if x.is_cuda else "emulator")[0].item(), fusionfe.stats().compilations)
"""


@needs_emulator
def test_a_second_process_compiles_nothing_though_another_died_writing_the_cache(tmp_path):
    def process(*arguments):
        environment = {**os.environ, "FUSIONFE_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", SCRIPT, *arguments]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)

    assert process("die").returncode == -signal.SIGKILL
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    assert [process().stdout for _ in range(2)] == ["28.0 1\n", "28.0 0\n"]
