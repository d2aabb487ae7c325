"""0-d CPU tensors beside tensors on another device, for which meta tensors stand in."""

import pytest
import torch

from fusionfe import FusionDefinition
from fusionfe.records.inputs import check_inputs

INPUTS = [torch.ones(3, device="meta"), torch.ones(())]


def program(define, is_cpu=True):
    with FusionDefinition() as fd:
        define(fd, fd.define_tensor([-1]), fd.define_tensor([], is_cpu=is_cpu))
    return fd.program


def test_cpu_tensor_must_be_declared():
    def define(fd, x, host):
        fd.add_output(x * -host)

    assert check_inputs(program(define), INPUTS) == torch.device("meta")
    with pytest.raises(RuntimeError, match="is_cpu=True"):
        check_inputs(program(define, is_cpu=False), INPUTS)


@pytest.mark.parametrize(
    "define",
    [
        lambda fd, x, host: fd.add_output(-host),
        lambda fd, x, host: fd.add_output(fd.ops.sum(x), host),
        lambda fd, x, host: fd.ops.copy_to(fd.ops.set(host), fd.ops.sum(x)),
    ],
)
def test_cpu_tensor_is_only_read(define):
    with pytest.raises(RuntimeError, match="CPU tensors alone"):
        check_inputs(program(define), INPUTS)
    assert check_inputs(program(define), [torch.ones(3), torch.ones(())]) == torch.device("cpu")


def returning_the_cpu_input():
    with FusionDefinition() as fd:
        x, host = fd.define_tensor([-1]), fd.define_tensor([], is_cpu=True)
        for output in (x * host, host, fd.ops.set(host)):
            fd.add_output(output)
    return fd


@pytest.mark.parametrize(
    ("device", "backend"), [("meta", "reference"), ("cuda", "reference"), ("cuda", "cuda")]
)
def test_a_returned_cpu_tensor_comes_back_on_the_cpu(device, backend):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    fd = returning_the_cpu_input()
    for host in torch.tensor([2.0, 3.0, 4.0]):
        scaled, *others = fd.execute([torch.ones(3, device=device), host], backend)
        assert scaled.device.type == device
        assert [(x.device.type, x.data_ptr()) for x in others] == [("cpu", host.data_ptr())] * 2


def test_a_returned_cpu_tensor_costs_no_kernel():
    report = returning_the_cpu_input().explain(INPUTS)
    assert (len(report.kernels), report.nbytes) == (1, 2 * 3 * 4)
