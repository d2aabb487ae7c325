"""The pieces that all HTML displays are made of. They need no script and load nothing.

A parameter named `content` takes HTML. All others take text, and escape it.
"""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

_COLOURS = 8  # as in style.css


class Display(ABC):
    """Prints in a terminal, shows in a notebook, and saves as a page."""

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def content(self) -> str:
        """The HTML, without its style sheet."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return styled(self.content())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained HTML file, which follows the reader's light or dark theme."""
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
            '<meta name="color-scheme" content="light dark"><title>fusionfe</title>'
        )
        body = (
            f'<body style="max-width: 1280px; margin: 24px auto; padding: 0 16px">{self._repr_html_()}</body>'
        )
        Path(path).write_text(f'<!doctype html>\n<html lang="en"><head>{head}</head>{body}</html>\n', "utf-8")


@functools.cache
def _style() -> str:
    return Path(__file__).with_name("style.css").read_text(encoding="utf-8")


def styled(content: str) -> str:
    return f'<div class="ffe tex2jax_ignore mathjax_ignore"><style>{_style()}</style>{content}</div>'


def box(kind: str, *content: str) -> str:
    return f'<div class="{escape(kind)}">{"".join(content)}</div>'


def line(text: str, kind: str = "line") -> str:
    return box(kind, escape(text))


def span(text: str, kind: str) -> str:
    return f'<span class="{escape(kind)}">{escape(text)}</span>'


def colour(segment: int) -> str:
    """The class that gives an element, and all inside it, a segment's colour."""
    return f"hue{segment % _COLOURS}"


def badge(segment: int) -> str:
    return span(str(segment), f"badge {colour(segment)}")


def fold(summary_content: str, content: str, kind: str = "", is_open: bool = False) -> str:
    opening = f'<details class="{escape(kind)}"{" open" * is_open}>'
    return f"{opening}<summary>{summary_content}</summary>{content}</details>"


def figures(pairs: Iterable[tuple[str, str]]) -> str:
    """Each pair is a value and its caption."""
    return box("figures", *(box("", span(value, "value"), " ", span(name, "quiet")) for value, name in pairs))


def table(heads: Sequence[str], rows_content: Iterable[Sequence[str]], kind: str = "") -> str:
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    rows = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows_content)
    return box("wide", f'<table class="{escape(kind)}"><tr>{head}</tr>{rows}</table>')


def code(source: str, language: str) -> str:
    """Highlighted, if Pygments is installed."""
    try:
        from pygments import formatters, highlight, lexers
    except ImportError:
        return f"<pre>{escape(source)}</pre>"
    formatter = formatters.HtmlFormatter(nowrap=True, classprefix="t-")
    return f"<pre>{highlight(source, lexers.get_lexer_by_name(language), formatter)}</pre>"
