"""fusionfe with an option changed, beside its default: the tables, and the verdicts."""

import statistics
from collections.abc import Sequence

from .implementations import AUTOTUNED, OURS, UNFUSED, VARIANTS
from .measure import Json
from .verdicts import Verdict, geometric_mean, ratio, time_us

# Two timings of one kernel may differ by this much.
NOISE_RATIO, NOISE_US = 1.02, 0.3
POOR_DEFAULT = 1.1
FUSED_RATIO, FUSED_GAIN = 1.03, 1.15


def _gain(case: Json, name: str) -> float | None:
    return ratio(time_us(case, OURS), time_us(case, name))


def _having(cases: Sequence[Json], name: str) -> list[Json]:
    return [case for case in cases if name in case["cells"]]


def failed(case: Json) -> bool:
    return any("error" in case["cells"].get(name, {}) for name in VARIANTS)


def tables(cases: Sequence[Json]) -> list[list[list[str]]]:
    """One for each variant that was measured, as rows of cells. The first row has the heads."""

    def figure(value: float | None, digits: int = 1) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    found = []
    for name in VARIANTS:
        if not (own := _having(cases, name)):
            continue
        rows = [["Row", "Default", name.capitalize(), "Speed", "Launches", "First call, s"]]
        for case in own:
            cell = case["cells"][name]
            us = cell["error"].partition(":")[0].upper() if "error" in cell else figure(cell["us"])
            rest = (
                figure(_gain(case, name), 2),
                figure(cell.get("launches"), 0),
                figure(cell.get("first_call_s")),
            )
            rows.append([case["name"], figure(time_us(case, OURS)), us, *rest])
        seconds = [case["cells"][name]["first_call_s"] for case in own if time_us(case, name)]
        mean = figure(geometric_mean(_gain(case, name) for case in own), 2)
        median = figure(statistics.median(seconds) if seconds else None)
        found.append([*rows, ["Geometric mean; median", "", "", mean, "", median]])
    return found


def judge(cases: Sequence[Json]) -> list[Verdict]:
    return [*_judge_autotuning(_having(cases, AUTOTUNED)), *_judge_fused_products(_having(cases, UNFUSED))]


def _judge_fused_products(own: Sequence[Json]) -> list[Verdict]:
    if not (timed := [case for case in own if _gain(case, UNFUSED)]):
        return []
    slower = [case["name"] for case in timed if (_gain(case, UNFUSED) or 0) > FUSED_RATIO]
    fused = [c for c in timed if c["cells"][OURS]["library_calls"] < c["cells"][UNFUSED]["library_calls"]]
    mean = geometric_mean(ratio(time_us(case, UNFUSED), time_us(case, OURS)) for case in fused) or 0
    criteria = [
        (f"none over {FUSED_RATIO}x cuBLAS's", not slower, ", ".join(slower) or f"{len(timed)} measured"),
        ("half of the rows fuse", 2 * len(fused) >= len(timed), f"{len(fused)} of {len(timed)}"),
        (f"those are {FUSED_GAIN}x as fast", mean >= FUSED_GAIN, f"{mean:.2f}x"),
    ]
    state = "PASS" if len(timed) == len(own) else "PARTIAL"
    return [Verdict(f"fused: {text}", state if holds else "FAIL", detail) for text, holds, detail in criteria]


def _judge_autotuning(own: Sequence[Json]) -> list[Verdict]:
    if not own:
        return []
    times = {
        c["name"]: (time_us(c, OURS) or 0, time_us(c, AUTOTUNED) or 0) for c in own if _gain(c, AUTOTUNED)
    }
    slower = [name for name, (default, us) in times.items() if us > default * NOISE_RATIO + NOISE_US]
    poor = [name for name, (default, us) in times.items() if default > us * POOR_DEFAULT]
    criteria = {
        f"autotuned: none over {NOISE_RATIO}x the default + {NOISE_US} us": slower,
        f"autotuned: no default takes over {POOR_DEFAULT}x as long": poor,
    }
    state = "PASS" if len(times) == len(own) else "PARTIAL"
    return [
        Verdict(criterion, "FAIL" if missed else state, ", ".join(missed) or f"{len(times)} measured")
        for criterion, missed in criteria.items()
    ]
