"""Every family's definition computes what its torch function does, and moves the bytes it should."""

import dataclasses
import pickle
import statistics
import sys

import pytest

import fusionfe
from benchmarks import implementations, timing
from benchmarks.checking import Checker
from benchmarks.workloads import MAIN, SECOND, SETS, THIRD, TorchFunction, select

# The floors of the main set in microseconds, on an H100 that copies 3.056 TB/s.
FLOORS = [88, 231, 132, 89, 307, 88, 88, 88, 88, 176, 176, 269, 344, 66, 176, 88, 176, 132, 99, 132, 198]
FLOORS += [67, 17, 34, 101, 25, 88, 67, 17, 34, 101, 25, 88]


def tiny(workload, rows=3):
    shape = {1: (1003,), 2: (rows, 37), 3: (rows, 7, 5), 4: (rows, 6, 5, 7), 5: (rows, 4, 3, 5, 3)}
    shape = shape[len(workload.shape)]
    if workload.operation.startswith("group_norm"):
        shape = (rows, 96, 3, 5)
    elif workload.operation == "rope":
        shape = (rows, 2, 5, 14)
    return dataclasses.replace(workload, shape=shape, target=None)


def each(workloads):
    return pytest.mark.parametrize("workload", dict.fromkeys(workloads), ids=lambda workload: workload.name)


def test_floors_and_targets_of_the_main_set():
    assert [round(w.floor_bytes(w.inputs("meta")) / 3.056e6) for w in MAIN] == FLOORS
    assert round(statistics.geometric_mean(w.target for w in MAIN), 2) == 0.84


def test_names_are_unique_and_only_the_main_set_has_targets():
    assert len({w.name for w in SETS["all"]}) == len(MAIN + SECOND + THIRD) == 33 + 110 + 57
    assert all(w.target is None for w in SECOND)


def test_select():
    assert [w.size for w in select(["^softmax/"], "main")] == ["65536x1024", "4096x32768", "1024x131072"]
    assert [w.name for w in select(["^rms_norm/.*fp16", "adamw"])] == [
        "adamw_f32/33554432",
        "rms_norm/8192x5120/fp16",
    ]
    with pytest.raises(ValueError, match="matches 'sofmax'"):
        select(["softmax", "sofmax"])


def test_inputs_follow_the_seed():
    workload = tiny(select(["cross_entropy_mean_bwd"])[0])
    first, again, other = (workload.inputs("cpu", seed) for seed in (1, 1, 2))
    assert all(a.equal(b) for a, b in zip(first, again))
    assert not first[1].equal(other[1])


@each([*map(tiny, MAIN + SECOND), *(tiny(w, rows=1) for w in SECOND if w.shape[0] == 1)])
def test_definition_matches_eager(workload, device):
    fd, inputs = workload.fusion(device)
    Checker(workload, inputs).check(lambda: fd.execute(inputs))


@each(tiny(w) for w in SETS["all"] if w.channels_last)
def test_definition_for_nvfuser_with_the_channel_last(workload, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfuser_direct", fusionfe)
    inputs = workload.inputs("cpu")
    Checker(workload, inputs).check(implementations.prepare("nvfuser", workload, inputs))


def small(workload):
    return dataclasses.replace(
        workload, shape=workload.small if isinstance(workload, TorchFunction) else (5, 24)
    )


@each(map(small, THIRD + SETS["quantization"][::6] + SETS["products"][::4]))
def test_third_set_matches_eager(workload, monkeypatch):
    monkeypatch.setenv("FUSIONFE_BACKEND", "reference")
    workload = pickle.loads(pickle.dumps(workload))
    inputs = workload.inputs("cpu")
    Checker(workload, inputs).check(implementations.prepare("fusionfe", workload, inputs))


@pytest.mark.parametrize(
    ("name", "floor"),
    [("rope 16384", 124), ("int4 8x", 20), ("product swiglu", 696), ("x96x384", 126), ("both ways", 89)],
)
def test_floors_of_the_third_set(name, floor):
    (workload,) = select([name], "third")
    moved = workload.floor_bytes(workload.inputs("meta"))
    assert timing.floor_us(moved, 3.05e12, workload.flops) == pytest.approx(floor, rel=0.01)


@pytest.mark.parametrize("workload", MAIN, ids=lambda workload: workload.name)
def test_main_workloads_are_fused_whole(workload):
    fd, inputs = workload.fusion("meta")
    report = fd.explain(inputs, "h100")
    assert not report.library_calls
    assert len(report.segments) == 1 and len(report.kernels) <= 2
