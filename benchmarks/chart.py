"""A chart of how near each implementation comes to the memory floor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .implementations import OURS
from .measure import Json
from .report import TITLES, measured
from .verdicts import geometric_mean, of_floor

# The background is transparent, so every colour is a mid-tone that stands out from white and from black.
_INK = "#7a828c"
_ACCENT = "#1f9e6e"
_MARKERS = {
    "eager": ("x", _INK),
    "inductor": ("o", "#3d8be0"),
    "tuned": ("D", "#9a6fe0"),
    "nvfuser": ("^", "#e0812e"),
}
_STYLE = {
    "font.size": 9,
    "svg.hashsalt": "fusionfe",
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
}


def draw(cases: Sequence[Json], subtitle: str, path: Path) -> None:
    """Writes a bar for fusionfe and a marker for each peer, a row a case. The suffix picks the format."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = _figure(cases, subtitle)
        # Without a date, the same results give the same file.
        figure.savefig(path, transparent=True, dpi=130, bbox_inches="tight", metadata={"Date": None})


def _figure(cases: Sequence[Json], subtitle: str) -> Figure:
    figure = Figure(figsize=(7.5, 0.25 * len(cases) + 0.8))
    axes = figure.add_axes((0, 0, 1, 1))
    rows = [-1.6, *range(len(cases))]
    shares = {}
    for name in measured(cases):
        values = [of_floor(case, name) for case in cases]
        shares[name] = [(row, v) for row, v in zip(rows, [geometric_mean(values), *values]) if v]
    right = max([1.0, *(value for points in shares.values() for _, value in points)]) + 0.09

    legend: list[Any] = []
    for name, points in shares.items():
        ys, xs = [row for row, _ in points], [value for _, value in points]
        if name == OURS:
            legend.append(axes.barh(ys, xs, 0.68, color=_ACCENT, alpha=0.4, label=TITLES[name]))
            axes.vlines(xs, [y - 0.34 for y in ys], [y + 0.34 for y in ys], _ACCENT, linewidth=2.5)
            for y, x in points:
                axes.text(right, y, f"{x:.0%}", color=_ACCENT, weight="bold", ha="right", va="center")
        else:
            marker, color = _MARKERS[name]
            label = "Inductor, tuned" if name == "tuned" else TITLES[name]
            legend.append(axes.scatter(xs, ys, 22, color, marker=marker, lw=1.1, zorder=3, label=label))

    axes.set_yticks(rows, ["Geometric mean", *(f"{case['family']}  {case['size']}" for case in cases)])
    axes.get_yticklabels()[0].set_fontweight("bold")
    axes.set(xlim=(0, right), ylim=(len(cases) - 0.3, -2.4), axisbelow=True)
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Time to read each input and write each output once, over measured time")
    axes.grid(axis="x", color=_INK, alpha=0.2)
    axes.axvline(1, color=_INK, linewidth=0.9, linestyle=(0, (3, 3)), zorder=1)
    axes.tick_params(length=0, pad=6)
    axes.spines[:].set_visible(False)
    axes.legend(handles=legend, loc="lower left", bbox_to_anchor=(-0.01, 1), ncols=len(legend), frameon=False)
    above: dict[str, Any] = {"xy": (0, 1), "xycoords": "axes fraction", "textcoords": "offset points"}
    axes.annotate("Speed as a share of the memory floor", xytext=(0, 46), size=13, weight="bold", **above)
    axes.annotate(subtitle, xytext=(0, 30), **above)
    return figure
