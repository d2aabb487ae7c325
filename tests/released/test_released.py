"""The first release's two promises: its names still take their arguments, and its files still load.

`api.json` has each public name, with the name, the kind and the optionality of its parameters.
`definitions.json` was written by that release's `serialize`. Neither file may change.
"""

import dataclasses
import functools
import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusionfe
from fusionfe.compat.fusion_cache import FusionCache
from fusionfe.compat.legacy import FusionDefinition

HERE = Path(__file__).parent
API = json.loads((HERE / "api.json").read_text("utf-8"))


def look_up(name):
    """None for a field that only instances have."""
    module, _, path = name.rpartition(":")
    root, *parts = path.split(".")
    owner = getattr(importlib.import_module(module), root) if module else fusionfe.FusionDefinition()
    if not module and len(parts) > 1:
        return getattr(type(owner.ops), parts[1])
    for part in parts:
        is_field = dataclasses.is_dataclass(owner) and part in {f.name for f in dataclasses.fields(owner)}
        owner = None if is_field else getattr(owner, part)
    return owner


def calls(parameters):
    """The fullest and the barest call, each by position and by keyword wherever the parameters allowed it."""
    for wanted in (parameters, [p for p in parameters if not p[2]]):
        for by_position in (["POSITIONAL_ONLY"], ["POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"]):
            named = [(name, kind) for name, kind, _ in wanted if not kind.startswith("VAR")]
            args = [name for name, kind in named if kind in by_position or name == "self"]
            yield args, {name: name for name, _ in named if name not in args}


def problem(name, parameters):
    try:
        found = look_up(name)
        if parameters is None:
            return None
        signature = inspect.signature(found)
        for args, kwargs in calls(parameters):
            bound = signature.bind(*args, **kwargs).arguments
            for known, kind, _ in parameters:
                if kind == "POSITIONAL_OR_KEYWORD" and bound.get(known, known) != known:
                    return f"{known} has moved"
    except (AttributeError, ImportError, TypeError) as error:
        return str(error)
    lost = {kind for _, kind, _ in parameters if kind.startswith("VAR")}
    lost -= {p.kind.name for p in signature.parameters.values()}
    return f"it lost {lost}" if lost else None


def test_each_released_name_takes_its_arguments():
    # These took any arguments, and only raised.
    api = API | dict.fromkeys(("fd.ops.nv_block_quantize", "fd.ops.scaled_mm"))
    assert {name: found for name, entry in api.items() if (found := problem(name, entry))} == {}


@pytest.mark.parametrize(
    "changed",
    [
        lambda x, dim, extra: 0,
        lambda dim, x=0: 0,
        lambda x, axis=0: 0,
        lambda x, *, dim=0: 0,
        lambda x, dim: 0,
    ],
    ids=["new", "swapped", "renamed", "keyword only", "no default"],
)
def test_a_changed_signature_would_be_noticed(monkeypatch, changed):
    parameters = [["x", "POSITIONAL_OR_KEYWORD", False], ["dim", "POSITIONAL_OR_KEYWORD", True]]
    monkeypatch.setattr(fusionfe, "stats", lambda x, dim=0, more=0: 0)
    assert problem("fusionfe:stats", parameters) is None
    monkeypatch.setattr(fusionfe, "stats", changed)
    assert problem("fusionfe:stats", parameters)


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(FusionCache, "_instance", FusionCache())
    FusionCache.get().deserialize(HERE / "definitions.json")
    return FusionCache.get()


def test_stored_definitions_give_the_right_values(cache, device, check):
    randn = functools.partial(torch.randn, device=device)

    def scaled(x, average):
        var, mean = torch.var_mean(x.float(), 0)
        average.lerp_(mean, 0.1)
        return x.float() * var.rsqrt()

    def rearranged(x, index):
        joined = torch.cat([F.pad(x[1:5, :6], (1, 1), value=-1.0), x])
        return joined.reshape(5, 2, 8).permute(2, 0, 1)[:, index].cumsum(0), (x @ x.T).topk(2).values

    def run(number):
        return lambda *inputs: FusionDefinition(number).execute(inputs)

    check(run(0), scaled, lambda: (randn(9, 5).bfloat16(), randn(5)))
    check(run(1), rearranged, lambda: (randn(6, 8), torch.tensor([4, 0, 0, 2], device=device)))


def test_they_are_written_as_they_were(cache, tmp_path):
    cache.serialize(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (HERE / "definitions.json").read_text()
