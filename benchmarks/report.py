"""The results as text: a compact table for a terminal, and markdown for the docs."""

import itertools
import statistics
from collections.abc import Sequence

from fusionfe.explain.words import columns

from . import variants
from .implementations import OURS, PEERS, VARIANTS
from .measure import Json
from .verdicts import (
    Verdict,
    behind_peer,
    geometric_mean,
    judge,
    misses_target,
    of_floor,
    ours_failed,
    speedup,
    split,
    time_us,
)

TITLES = {OURS: "fusionfe", "eager": "Eager", "inductor": "Inductor", "tuned": "Tuned", "nvfuser": "nvFuser"}
_WIDTH = 128
_MAX_ERRORS = 8


def measured(cases: Sequence[Json]) -> list[str]:
    """The implementations that have a cell in any of the cases, ours first."""
    return [name for name in (OURS, *PEERS) if any(name in case["cells"] for case in cases)]


def setting(results: Json) -> str:
    bandwidth = f"copy bandwidth {results['bandwidth'] / 1e12:.2f} TB/s"
    return f"{results['device']}, torch {results['torch']}, {bandwidth}, median of {results['repeats']}"


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _us(us: float | None) -> str:
    return _figure(us, ".0f" if us and us >= 99.95 else ".1f")


def _cell(case: Json, name: str) -> str:
    cell = case["cells"].get(name, {})
    return (
        cell["error"].partition(":")[0].upper()
        if "error" in cell and "us" not in cell
        else _us(cell.get("us"))
    )


def _mean_of_floor(cases: Sequence[Json], name: str) -> str:
    return _figure(geometric_mean(of_floor(case, name) for case in cases), ".0%")


def _mean_speedup(cases: Sequence[Json]) -> str:
    return _figure(geometric_mean(map(speedup, cases)), ".2f")


def _launches(case: Json) -> str:
    cell = case["cells"].get(OURS, {})
    return _figure(cell.get("launches"), "d") + (
        f"+{cell['library_calls']}" if cell.get("library_calls") else ""
    )


def _target(case: Json) -> str:
    return _us(case["target_us"]) if case.get("target_us") else _figure(case["target"], ".0%")


def _first_calls(cases: Sequence[Json]) -> str:
    parts = []
    for name in measured(cases):
        cells = [case["cells"][name] for case in cases if time_us(case, name)]
        if cells and name != "eager":
            median = statistics.median(cell["first_call_s"] for cell in cells)
            parts.append(f"{name} {median:.2f} s")
    return "Median first call: " + (", ".join(parts) or "none")


def _text_table(cases: Sequence[Json], with_targets: bool) -> list[str]:
    peers = [name for name in measured(cases) if name != OURS]
    width = max(17, *(len(case["size"]) + 1 for case in cases))

    def line(
        label: str, ours: str, reached: str, target: str, times: Sequence[str], gain: str, end: str
    ) -> str:
        row = f"{label:<{width}}{ours:>7}{reached:>5}" + (f"{target:>5}" if with_targets else "")
        return (row + "".join(f"{t:>7}" for t in times) + f"{gain:>6} {end}").rstrip()

    lines = [line("", "ours", "flr", "tgt", [name[:6] for name in peers], "gain", "launches")]
    for family, members in itertools.groupby(cases, lambda case: case["family"]):
        lines.append(family)
        for case in members:
            marks = " T" * misses_target(case) + " P" * behind_peer(case)
            percents = _figure(of_floor(case, OURS), ".0%"), _target(case)
            times, gain = [_cell(case, name) for name in peers], _figure(speedup(case), ".2f")
            lines.append(
                line(f" {case['size']}", _cell(case, OURS), *percents, times, gain, _launches(case) + marks)
            )
    means = [_mean_of_floor(cases, name) for name in peers]
    lines.append(line("geometric mean", "", _mean_of_floor(cases, OURS), "", means, _mean_speedup(cases), ""))
    return [*lines, _first_calls(cases), ""]


def _errors(cases: Sequence[Json]) -> list[str]:
    lines = [
        f"{name} {case['name']} {' '.join(error.split())}"[:_WIDTH]
        for name in (*measured(cases), *VARIANTS)
        for case in cases
        if (error := case["cells"].get(name, {}).get("error"))
    ]
    more = len(lines) - _MAX_ERRORS
    return lines[:_MAX_ERRORS] + ([f"{more} more errors are in the JSON file"] if more > 0 else [])


def _verdicts(results: Json) -> list[Verdict]:
    return [*judge(results), *variants.judge(results["cases"])]


def text(results: Json) -> str:
    """What matters most comes last, where a terminal leaves it in view."""
    main, second, third, swept, quantization = split(results)
    lines = []
    for cases in filter(None, (second, swept, quantization, third, main)):
        lines += _text_table(cases, with_targets=cases is main or cases is third)
    for table in variants.tables(results["cases"]):
        lines += [*columns(table), ""]
    lines += [
        f"Microseconds. {setting(results)}.",
        "flr: floor over our time. gain: best peer's time over ours. +n: library calls. "
        "T: misses its target. P: behind a peer.",
        *_errors(results["cases"]),
        *(f"{v.state:<8}{v.criterion}: {v.detail}" for v in _verdicts(results)),
    ]
    return "\n".join(lines)


def _markdown_table(cases: Sequence[Json], with_targets: bool) -> list[str]:
    names = measured(cases)
    target = ["Target"] if with_targets else []
    header = [
        "Workload",
        "Shape",
        "Floor",
        *(TITLES[n] for n in names),
        "Of floor",
        *target,
        "Gain",
        "Launches",
    ]
    rows = [header, ["---"] * 2 + ["--:"] * (len(header) - 2)]
    for case in cases:
        fastest = min(names, key=lambda name: time_us(case, name) or float("inf"))
        times = [f"**{_cell(case, name)}**" if name == fastest else _cell(case, name) for name in names]
        percents = [_figure(of_floor(case, OURS), ".0%"), *(_target(case) for _ in target)]
        figures = [
            _us(case.get("floor_us")),
            *times,
            *percents,
            _figure(speedup(case), ".2f"),
            _launches(case),
        ]
        rows.append([case["family"], case["size"], *figures])
    means = [*(_mean_of_floor(cases, name) for name in names), f"**{_mean_of_floor(cases, OURS)}**"]
    rows.append(["**Geometric mean**", "", "", *means, *("" for _ in target), _mean_speedup(cases), ""])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    ahead = [case for case in cases if (speedup(case) or 1) < 1]
    losses = [f"{case['name']} ({1 / (speedup(case) or 1) - 1:.1%})" for case in ahead]
    lines += ["", f"Where fusionfe takes longer than its best peer: {', '.join(losses) or 'nowhere'}."]
    if failed := [case["name"] for case in cases if ours_failed(case)]:
        lines += ["", f"fusionfe failed, and the means leave out: {', '.join(failed)}."]
    return [*lines, "", _first_calls(cases) + ".", ""]


def markdown(results: Json) -> str:
    main, second, third, swept, quantization = split(results)
    lines = [
        f"Device time in microseconds: {setting(results)}. Gain is the best peer's time over fusionfe's.",
        "",
    ]
    if main:
        lines += ["### Main set", "", *_markdown_table(main, True)]
    if second:
        lines += ["### Second set", "", *_markdown_table(second, False)]
    if third:
        lines += ["### Third set", "", *_markdown_table(third, True)]
    if swept:
        lines += ["### Sweeps", "", *_markdown_table(swept, False)]
    if quantization:
        lines += ["### Quantization set", "", *_markdown_table(quantization, False)]
    for heads, *rows in variants.tables(results["cases"]):
        rule = ["---"] + ["--:"] * (len(heads) - 1)
        lines += [f"### {heads[2]}", "", *(f"| {' | '.join(row)} |" for row in (heads, rule, *rows)), ""]
    lines += ["| Criterion | Result | |", "|---|---|---|"]
    lines += [f"| {v.criterion} | {v.state} | {v.detail} |" for v in _verdicts(results)]
    return "\n".join(lines) + "\n"
