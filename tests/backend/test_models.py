"""Small versions of the benchmark's models follow eager's loss, with nothing memory-bound left to ATen."""

import json

import pytest
import torch
import torch.nn.functional as F

from benchmarks import models

pytest.importorskip("transformers")


def small_resnet(small):
    """transformers' bottleneck ResNet, as torchvision does not import beside every build of torch."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
    images = torch.randn(8, 3, 24, 24).contiguous(memory_format=torch.channels_last)
    return models.Task(
        ResNetForImageClassification(config).to(memory_format=torch.channels_last),
        (images, torch.randint(10, [8])),
        lambda module, images, labels: F.cross_entropy(module(images).logits, labels),
        lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    )


@pytest.mark.parametrize("model", models.SETS["main"])
def test_loss_follows_eager(model, backend, device, compiled, monkeypatch, request):
    if backend == "reference":
        pytest.skip("the emulator checks the same lowering")
    left_to_aten = request.getfixturevalue("left_to_aten")
    left_to_aten.update(["mm", "bmm", "addmm", "convolution", "convolution_backward", "attention"])
    left_to_aten.add("embedding_dense_backward")
    monkeypatch.setitem(models.MODELS, "resnet50", (small_resnet, None))
    histories = []
    for compiler in ("eager", "fusionfe"):
        task = models.build(model, device, small=True)
        histories.append(torch.tensor(models.losses(task, models.stepper(task, compiler))))
    want, got = histories
    assert want[-1] < 0.9 * want[0]
    torch.testing.assert_close(got, want, rtol=models.LOSS_TOLERANCE, atol=0)


def test_benchmark_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    options = f"--small --device cpu --compilers eager,fusionfe --steps 1 --profile 3 --out {tmp_path}"
    assert models.main(["llama", *options.split()]) == 0
    assert "llama: loss follows eager's" in capsys.readouterr().out
    figures = json.loads((tmp_path / "models.json").read_text())["models"]["llama"]["fusionfe"]
    assert figures["step_ms"] > 0 and len(figures["losses"]) == 20 and "aten.mm" in figures["left_to_aten"]
