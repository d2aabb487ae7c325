"""A bar on stderr, once a wait is long and somebody may be watching."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

AFTER_SECONDS = 2.0

Show = Callable[[float], None]
"""Takes how many are done."""


@contextmanager
def progress(doing: str, total: int) -> Iterator[Show]:
    if sys.stderr is None or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda done: None
        return
    from tqdm import tqdm

    form = "fusionfe: {desc} {bar:24} {n:.0f}/{total} [{elapsed}<{remaining}]"
    with tqdm(desc=doing, total=total, bar_format=form, delay=AFTER_SECONDS, leave=False, miniters=0) as bar:
        yield lambda done: bar.update(done - bar.n)
