"""The parts of `benchmarks.thunder` that need neither Thunder nor a GPU."""

import sys

import pytest

from benchmarks import thunder

WORKER = """
import json, sys
print("noise")
print("reply: " + json.dumps({"fusions": 3, "error": 0.0, "first_step_s": 1.0}), flush=True)
for turn, line in enumerate(sys.stdin):
    print("reply: " + json.dumps({"step_ms": int(line) * %d + turn, "eager_ms": 50}), flush=True)
"""


@pytest.mark.parametrize("name", thunder.MODELS)
def test_check_passes_eager_and_not_a_wrong_gradient(name):
    model = thunder.MODELS[name](small=True)
    inputs = model.draw()
    thunder.check_step(model, model, *inputs)
    model.head.weight.register_hook(lambda grad: grad * 1.1)
    with pytest.raises(AssertionError, match=r"gradient of head\.weight"):
        thunder.check_step(model, model, *inputs)


def test_workers_take_turns_and_one_may_fail():
    codes = {
        ("convnet", "fusionfe"): WORKER % 1,
        ("convnet", "nvfuser"): WORKER % 2,
        ("transformer", "nvfuser"): "raise SystemExit(1)",
    }
    results = thunder.measure({key: [sys.executable, "-c", code] for key, code in codes.items()}, 3, 10)
    assert [result and result["step_ms"] for result in results.values()] == [11, 21, None]
    assert thunder.report(results).endswith("failed\nPASS convnet: 0.524 of nvFuser's step time")
