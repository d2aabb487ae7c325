"""The cards that `explain` knows by name."""

import pytest
import torch

from benchmarks import cards
from benchmarks.workloads import MAIN
from fusionfe.executor.runtime import cuda_runtime, target_named
from fusionfe.executor.runtime.targets import CARDS

# One card for each architecture. Other tests compile for the A100, the H100 and the B200.
COMPILED = ["t4", "l4", "rtx5090"]
HARDEST = ["^layer_norm_bwd/16384x4096", "^softmax/1024x131072", "^batch_norm_relu_nhwc/256x64x56x56"]


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_the_main_set_is_planned_within_the_cards_limits(card):
    for workload in MAIN[::3]:
        fd, inputs = workload.fusion("meta")
        report = fd.explain(inputs, card.name)
        assert report.target == card.name and report.kernels and not report.library_calls
        for kernel in report.kernels:
            assert kernel.shared_bytes <= card.shared_per_block and kernel.cluster <= card.max_cluster
            per_sm = min(card.threads_per_sm // kernel.threads, card.blocks_with(kernel.shared_bytes))
            assert not kernel.cooperative or kernel.blocks <= card.sms * per_sm, workload.name


def test_kernels_compile_for_other_architectures(capsys):
    """`python -m benchmarks.cards` compiles all the rows, for all the cards."""
    assert cards.main([*HARDEST, "--cards", ",".join(COMPILED)]) == 0
    assert cards.main(["qk norm", "--set", "third", "--cards", "t4"]) == 0
    assert [line.split(": ")[1] for line in capsys.readouterr().out.splitlines()] == ["compiles"] * 4


def test_names():
    assert target_named("RTX 4090") is target_named("rtx4090")
    fd, inputs = MAIN[0].fusion("meta")
    with pytest.raises(ValueError, match=r"unknown target 'v100'.*'t4'.*'rtx5090'"):
        fd.explain(inputs, "v100")
    with pytest.raises(TypeError, match="the name of a card"):
        fd.explain(inputs, 90)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_table_agrees_with_the_driver():
    real = cuda_runtime(0).target
    named = [card for card in CARDS if card.name in real.name.lower().replace("rtx ", "rtx").split()]
    if not named:
        pytest.skip(f"{real.name} is not in the table")
    limits = ("arch", "threads_per_sm", "shared_per_sm", "shared_per_block", "max_cluster")
    assert [getattr(named[0], limit) for limit in limits] == [getattr(real, limit) for limit in limits]
