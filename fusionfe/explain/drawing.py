"""Draws boxes and arrows as SVG. Graphviz only places them: it sees sizes, and never any text."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

from fusionfe.explain import markup

MOST_BOXES = 600  # Beyond this a layout takes many seconds, and nobody could follow it.
_POINTS = 72  # to one of Graphviz's inches
_LINE = 13
_LONGEST = 40  # characters
_MOST_NUMBERS = 3


@dataclass(frozen=True)
class Box:
    head: str
    detail: str
    sources: tuple[int, ...]  # the keys of the boxes with an arrow to this one
    segments: tuple[int, ...] = ()
    kind: Literal["work", "port", "free"] = "work"  # A port is an input or an output.
    note: str = ""  # It also makes the box stand out.
    tooltip: str = ""

    @functools.cached_property
    def rows(self) -> list[tuple[str, str]]:
        """The class and the text of each."""
        rows = [("head", self.head), ("quiet", self.detail), ("note", self.note)]
        return [(kind, t if len(t) <= _LONGEST else t[: _LONGEST - 1] + "…") for kind, t in rows if t]

    @property
    def size(self) -> tuple[float, float]:
        width = max(len(text) * (7.3 if kind == "head" else 6.1) for kind, text in self.rows)
        return width + 22, _LINE * len(self.rows) + 9


def _layout(boxes: Mapping[int, Box]) -> list[list[str]]:
    """The words of each line of Graphviz's "plain" output."""
    from pygraphviz import AGraph

    # The limits bound the time that large graphs take, at some cost in straightness.
    effort = "nslimit=2; mclimit=0.3;" if len(boxes) > 100 else ""
    lines = [
        f'ranksep=0.24; nodesep=0.2; {effort} node [shape=box, fixedsize=true, label=""]; edge [dir=none];'
    ]
    used = {source for box in boxes.values() for source in box.sources}
    for key, box in boxes.items():
        lines.append(f"{key} [width={box.size[0] / _POINTS:.3f}, height={box.size[1] / _POINTS:.3f}];")
        for source in filter(boxes.__contains__, box.sources):
            # Arrows to and from dead ends give way, or a deep graph would drift sideways.
            lines.append(f"{source} -> {key} [weight={4 if key in used and boxes[source].sources else 1}];")
    plain = AGraph(string=f"digraph {{ {' '.join(lines)} }}").draw(format="plain", prog="dot")
    return [row.split() for row in plain.decode().replace("\\\n", "").splitlines()]


def _arrow(points: Sequence[complex]) -> str:
    def text(*corners: complex) -> str:
        return " ".join(f"{z.real:.1f},{z.imag:.1f}" for z in corners)

    tip = points[-1]
    back = next((z - tip for z in reversed(points) if abs(z - tip) > 2), -1j)
    back *= 6 / abs(back)
    head = text(tip, tip + back * (1 + 0.45j), tip + back * (1 - 0.45j))
    curve = f"M{text(points[0])}C{text(*points[1:])}"
    return f'<path class="edge" d="{curve}"/><polygon class="tip" points="{head}"/>'


def _box(box: Box, centre: complex) -> str:
    width, height = box.size
    left, top, radius = -width / 2, -height / 2, 14 if box.kind == "port" else 5
    parts = [
        f"<title>{escape(box.tooltip)}</title>",
        f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{height}" rx="{radius}"/>',
    ]
    for row, (kind, text) in enumerate(box.rows, 1):
        parts.append(f'<text class="{kind}" y="{top + 1.5 + row * _LINE}">{escape(text)}</text>')
    x = left - 5
    for place, segment in enumerate(box.segments[: _MOST_NUMBERS + 1]):
        text = "…" if place == _MOST_NUMBERS else str(segment)
        wide = 7 + 6 * len(text)
        parts.append(
            f'<g class="number {markup.colour(segment)}">'
            f'<rect x="{x:.1f}" y="{top - 8}" width="{wide}" height="13" rx="6.5"/>'
            f'<text x="{x + wide / 2:.1f}" y="{top + 2}">{text}</text></g>'
        )
        x += wide + 1
    classes = [box.kind, *map(markup.colour, box.segments[:1]), *["marked"] * bool(box.note)]
    shift = f"translate({centre.real:.1f} {centre.imag:.1f})"
    return f'<g class="{" ".join(classes)}" transform="{shift}">{"".join(parts)}</g>'


def draw(boxes: Mapping[int, Box]) -> str:
    """The picture, or a line that says why there is none."""
    if not boxes:
        return ""
    if len(boxes) > MOST_BOXES:
        return markup.line(f"No picture: it would have {len(boxes):,} boxes.", "line quiet")
    try:
        (_, _, *extent), *rows = _layout(boxes)
    except ImportError:
        return markup.line("For a picture of the graph, install fusionfe's notebook extra.", "line quiet")
    width, height = (float(inches) * _POINTS for inches in extent)

    def point(x: str, y: str) -> complex:
        return complex(float(x) * _POINTS, height - float(y) * _POINTS)

    arrows, drawn = [], []
    for kind, *words in rows:
        if kind == "node":
            drawn.append(_box(boxes[int(words[0])], point(*words[1:3])))
        elif kind == "edge":
            numbers = words[3 : 3 + 2 * int(words[2])]
            arrows.append(_arrow(list(map(point, numbers[::2], numbers[1::2]))))
    width, height = round(width) + 20, round(height) + 16
    # A wide picture shrinks a little, and then scrolls.
    fit = f"max-width: 100%; min-width: {width * 3 // 4}px"
    svg = f'<svg width="{width}" height="{height}" viewBox="-10 -11 {width} {height}" style="{fit}">'
    return markup.box("picture", svg, *arrows, *drawn, "</svg>")
