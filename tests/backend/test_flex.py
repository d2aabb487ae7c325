"""`flex_attention` goes to Inductor, and all around it is fused as usual."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fusionfe.torch_private import compiling
from tests.backend.scenarios import leaf, with_grads, without_emulator

pytestmark = [without_emulator, pytest.mark.filterwarnings("ignore:flex_attention called without")]


def reasons(graphs):
    return [(x.op, x.reason) for graph in graphs for x in graph.left_to_aten]


def test_layers_with_a_captured_tensor_and_a_ragged_block_mask(device, compiled, check, graphs, monkeypatch):
    slopes = torch.tensor([0.1, 0.4], device=device)
    blocks = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 20), None, None, 45, 45, device=device)
    compile_, asked = compiling.compile_with_inductor, []
    monkeypatch.setattr(compiling, "compile_with_inductor", lambda *x: asked.append(x) or compile_(*x))

    def fn(q, k, v):
        def biased(score, b, h, i, j):
            return score + slopes[h] * (j - i)

        for _ in range(2):
            q = flex_attention(q * 0.5, k, v, score_mod=biased, block_mask=blocks).tanh()
        return q

    check(compiled(fn), fn, lambda: [torch.randn(1, 2, 45, 16, device=device) for _ in range(3)], tol=1e-3)
    assert reasons(graphs) == [("flex_attention", "Inductor compiles it")] * 2 and len(asked) == 1
    assert graphs[0].fused == {"aten.mul": 2, "aten.tanh": 2}


def test_without_inductor_it_warns_once_and_says_the_cost(device, compiled, check, graphs, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no compiler\nand more")

    def fn(q):
        q = flex_attention(q, q, q, score_mod=lambda score, *_: score * 2)
        return flex_attention(q, q, q, score_mod=lambda score, *_: score * 3)

    monkeypatch.setattr(compiling, "compile_with_inductor", refuse)
    with pytest.warns(UserWarning, match=r"\(no compiler\).*0\.08 MB") as caught:
        check(compiled(fn), fn, lambda: torch.randn(1, 2, 100, 16, device=device), tol=1e-3)
    assert sum("Inductor could not" in str(x.message) for x in caught) == 1
    assert all("stores all the scores" in reason for _, reason in reasons(graphs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_reach_a_captured_tensor(device, compiled, check, graphs, dynamic):
    if device == "cpu":
        pytest.skip("the CPU has no backward for it")

    def fn(x, bias):
        q, k, v = x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        out, lse = flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[j], return_lse=True)
        return out.sin() + lse[..., None]

    run = compiled(fn, dynamic=dynamic)
    for length in (200, 168) if dynamic else (200,):
        make = lambda: (leaf(2, length, 96, device=device), leaf(length, device=device))  # noqa: E731
        check(with_grads(run), with_grads(fn), make, tol=2e-3)
    handed = {op for op, reason in reasons(graphs) if reason == "Inductor compiles it"}
    assert handed == {"flex_attention", "flex_attention_backward"}
