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
