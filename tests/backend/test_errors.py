"""An error in a compiled graph names the user's line, and never torch's source."""

import os

import pytest
import torch
from torch import nn

from tests.backend.scenarios import without_emulator

pytestmark = [without_emulator, pytest.mark.usefixtures("no_tf32")]


@pytest.mark.parametrize("through", ["index", "module"])
def test_an_index_out_of_range(device, compiled, through):
    if device == "cuda":
        pytest.skip("kernels report an index without a line")
    table = nn.Embedding(4, 2)

    def fn(x, index):
        return x[index] if through == "index" else table(index)

    with pytest.raises((IndexError, RuntimeError)) as caught:
        compiled(fn)(torch.randn(4), torch.tensor([9]))
    assert os.path.dirname(torch.__file__) not in str(caught.value)
    assert f'{__file__}", line {fn.__code__.co_firstlineno + 1}' in str(caught.value)


def test_strict_names_the_line_that_calls_a_stock_module(device, compiled):
    layer = nn.Linear(4, 4, device=device)
    with pytest.raises(RuntimeError, match=r"aten\.addmm: .*test_errors\.py"):
        compiled(lambda x: layer(x), options={"strict": True})(torch.ones(2, 4, device=device))
