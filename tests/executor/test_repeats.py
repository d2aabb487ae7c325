"""Steps that do the same work on other memory share their generated kernels, and no others do."""

import pytest
import torch

from fusionfe import DataType
from fusionfe.executor import kernels
from fusionfe.executor.dispatch import Executor
from fusionfe.options import CompilerOptions
from tests.executor.test_schedules import copies, recorded

OPTIONS = CompilerOptions(launch_bytes=1024)


@pytest.fixture
def generated(backend, device, monkeypatch):
    """Runs a definition against the reference, and tells how many kernels were generated for it."""
    if backend == "reference":
        pytest.skip("it is the oracle")
    made, generate = [], kernels.generate
    monkeypatch.setattr(kernels, "generate", lambda *given: made.append(given) or generate(*given))

    def run(define, inputs, options=OPTIONS):
        fd, own = recorded(define, inputs), copies(inputs, device)
        made.clear()
        got, want = Executor(fd.program, options).run(own), fd.execute(inputs, backend="reference")
        torch.testing.assert_close([x.cpu() for x in (*got, *own)], [*want, *inputs], rtol=1e-4, atol=1e-4)
        return len(made)

    return run


def layer(fd, x, weight, eps=1e-5):
    """Its sums over rows and columns need a workspace and a second launch."""
    y = x * fd.ops.rsqrt(fd.ops.sum(x * x, [1], keepdim=True) + eps) * weight
    fd.add_output(fd.ops.sum(y, [0]))
    return fd.ops.segment_set(y)


def layers(fd, x, *weights):
    x = fd.ops.segment_set(x + 1)
    for weight in weights:
        x = layer(fd, x, weight)
    fd.add_output(x)


def test_more_layers_generate_no_more(generated):
    x, weights = torch.randn(96, 64), [torch.randn(64) for _ in range(6)]
    assert generated(layers, [x, *weights]) == generated(layers, [x, *weights[:1]])


@pytest.mark.parametrize("other", ["alignment", "stride", "dtype"])
def test_an_operand_that_lies_otherwise_gets_its_own_kernel(generated, other):
    x, weight = torch.randn(96, 64), torch.randn(64)
    unlike = {"alignment": torch.randn(65)[1:], "stride": torch.randn(128)[::2], "dtype": weight.half()}[
        other
    ]
    assert generated(layers, [x, weight, unlike]) > generated(layers, [x, weight, weight + 1])


def test_constants_and_scalars_tell_steps_apart(generated):
    def define(fd, x, weight):
        for eps in 0.5, 2.0, fd.ops.cast(fd.ops.size(x, 0), DataType.Double):
            x = layer(fd, fd.ops.segment_set(x + 1), weight, eps)
        fd.add_output(x)

    generated(define, [torch.randn(96, 64), torch.randn(64)])


def test_updates_go_to_their_own_inputs(generated):
    def define(fd, x, *states):
        for state in states:
            fd.ops.copy_to(state, state * 0.5 + fd.ops.sum(x, [0]))
            x = fd.ops.segment_set(x * state)
        fd.add_output(x)

    generated(define, [torch.randn(40, 64), *(torch.randn(64) for _ in range(4))])


def test_a_result_takes_over_only_memory_that_no_repeat_still_reads(generated):
    def define(fd, x):
        steps = [fd.ops.segment_set(x + n) for n in (1, 2)]
        for kept in steps:
            doubled = fd.ops.segment_set(kept * 2)
            fd.add_output(fd.ops.sum(doubled * kept, [1]))

    generated(define, [torch.randn(40, 64)], CompilerOptions(launch_bytes=1024, smallest_donation=1))
