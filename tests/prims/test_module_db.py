"""Each module of torch's `module_db`, called three times through `make_traced`, in training and in eval.

By default a seeded share runs. FUSIONFE_MODULE_SAMPLES=N runs N samples of every module, and
FUSIONFE_MODULE_SAMPLES=all runs them all. Add `-s` to see the counts.
"""

import collections
import copy
import functools
import os
import random
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from fusionfe.prims import make_traced, reports

ASKED = os.environ.get("FUSIONFE_MODULE_SAMPLES")
SHARES = {"reference": 4, "emulator": 40, "cuda": 1}  # one module in this many
# The modules that may be refused, and what the message must say. The manual lists them.
REFUSED = {"Lazy": "lazy module", "CTCLoss": "tensor's contents"}

pytestmark = pytest.mark.filterwarnings("ignore")


@functools.cache
def database():
    # The import would otherwise forbid all later tests to set torch.backends' flags.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_modules import module_db

    return module_db


def fresh(value):
    return tree_map(lambda x: x.detach().clone() if isinstance(x, torch.Tensor) else x, value)


def random_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


def compare(module, call, device):
    twin, traced = copy.deepcopy(module), make_traced(module)
    with reports() as traces:
        for _ in range(3):
            ours, theirs, state = fresh(call), fresh(call), random_state(device)
            want = twin(*theirs[0], **theirs[1])
            draws = not torch.equal(state, random_state(device))
            got = traced(*ours[0], **ours[1])
            if draws:  # Fused random ops draw other values.
                got, want = (tree_map(torch.zeros_like, x) for x in (got, want))
            assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
            assert_close(module.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5, equal_nan=True)
            for x, y in zip(tree_leaves(ours), tree_leaves(theirs)):
                if isinstance(x, torch.Tensor) and not draws:
                    assert_close(x, y, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert len(traces) == 1
    return "matched in shapes and state, with other random values" if draws else "matched"


def outcome(info, sample, training, device):
    made = sample.constructor_input
    module = info.module_cls(*made.args, **made.kwargs).to(device, torch.float32).train(training)
    call = sample.forward_input.args, sample.forward_input.kwargs
    cause = next(
        (cause for name, cause in REFUSED.items() if info.module_cls.__name__.startswith(name)), None
    )
    try:
        return compare(module, call, device)
    except RuntimeError as error:
        if cause is None or cause not in str(error):
            raise
    if cause == REFUSED["Lazy"]:
        module(*call[0], **call[1])
        compare(module, call, device)
    return f"refused: {cause}"


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
def test_modules_match_eager_or_are_refused(backend, device, training, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    rng, counts, failures = random.Random(f"{backend} {training}"), collections.Counter(), []
    for info in database() if ASKED else rng.sample(database(), len(database()) // SHARES[backend]):
        samples = info.module_inputs_func(
            info, device=device, dtype=torch.float32, requires_grad=False, training=training
        )
        samples = [sample for sample in samples if sample.forward_input is not None]
        for sample in samples if ASKED == "all" else rng.sample(samples, min(int(ASKED or 1), len(samples))):
            try:
                counts[outcome(info, sample, training, device)] += 1
            except Exception as error:
                failures.append(f"{info.name} {sample.desc}: {type(error).__name__}: {str(error)[:300]}")
    print(f"{len(database())} modules: {dict(counts)}")
    assert not failures, "\n".join(failures)
