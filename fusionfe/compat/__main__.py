"""Runs a program as `python` would, with nvFuser's module names standing for fusionfe."""

import os
import runpy
import sys
from collections.abc import Sequence

from fusionfe.compat import NAMES_FOLDER, install

_USAGE = "usage: python -m fusionfe.compat (script.py | -m module | -c code) [arguments]"


def main(arguments: Sequence[str]) -> None:
    first, *rest = arguments or [""]
    if first in ("-h", "--help"):
        print(_USAGE, __doc__, sep="\n\n")
        return
    is_script = first not in ("-m", "-c")
    if not (os.path.exists(first) if is_script else rest):
        problem = f"cannot open {first!r}\n" if is_script and first else ""
        print(problem + _USAGE, file=sys.stderr)
        sys.exit(2)

    if is_script and os.path.isfile(first) and not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(first))
    install()
    # Child processes, such as pytest's workers, get the names too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [NAMES_FOLDER, os.environ.get("PYTHONPATH")]))
    if is_script:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    main(sys.argv[1:])
