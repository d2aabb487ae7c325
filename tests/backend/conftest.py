import pytest
import torch

import fusionfe
from fusionfe.prims import reports


@pytest.fixture
def graphs():
    """The reports of the graphs that the test compiles."""
    with reports() as found:
        yield found


@pytest.fixture
def left_to_aten(backend, graphs):
    """A set of the ops that the test may leave to ATen. Afterwards, all else must have run as kernels."""
    allowed, launches = set(), fusionfe.stats().launches
    yield allowed
    assert graphs
    # Beside a GPU, the arithmetic on a Python float stays on the CPU.
    ops = [x.op for graph in graphs for x in graph.left_to_aten if x.reason != "it runs on cpu"]
    left = {op.removeprefix("aten.") for op in ops}
    assert {"attention" if "attention" in op else op for op in left} <= allowed
    if backend != "reference" and (not left or any(graph.fused for graph in graphs)):
        assert fusionfe.stats().launches > launches


@pytest.fixture
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
