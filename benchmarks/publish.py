"""Turns the JSON file of a run, finished or not, into markdown tables and a chart."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from . import chart, report, verdicts


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path, help="the results.json of a run")
    parser.add_argument("--out", type=Path, help="where kernels.md and kernels.svg go (default: beside it)")
    options = parser.parse_args(arguments)
    results = json.loads(options.results.read_text())
    if not results["cases"]:
        parser.error(f"{options.results} holds no cases")
    folder = options.out or options.results.parent
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernels.md").write_text(report.markdown(results))
    first_set = next(filter(None, verdicts.split(results)))
    chart.draw(
        [case for case in first_set if "floor_us" in case], report.setting(results), folder / "kernels.svg"
    )
    print(report.text(results))


if __name__ == "__main__":
    main()
