"""Plans and compiles the benchmarks' kernels for each card that `explain` knows. It needs no GPU.

python -m benchmarks.cards [filter ...] [--set third] [--cards t4,l4]
"""

import argparse
import sys
from collections.abc import Sequence

from fusionfe.executor.runtime import compile_cubin, target_named
from fusionfe.executor.runtime.module_cache import build_all
from fusionfe.executor.runtime.targets import CARDS

from . import workloads
from .sweep import definitions_of

_TOLERATED_SPILL = 64  # bytes; with more, `execute` goes on to the next schedule


def _verdicts(workload: workloads.Workload, cards: Sequence[str]) -> dict[str, str]:
    calls, verdicts = definitions_of(workload, "meta"), {}
    for card in cards:
        try:
            kernels = [kernel for fd, inputs in calls for kernel in fd.explain(inputs, card).kernels]
            cubins = build_all(lambda kernel: compile_cubin(kernel.source, kernel.arch), kernels)
        except Exception as error:
            verdicts[card] = f"FAILS ({error!r:.200})"
        else:
            if (spilled := max((cubin.spilled_bytes for cubin in cubins), default=0)) > _TOLERATED_SPILL:
                verdicts[card] = f"first choice spills {spilled} bytes"
    return verdicts


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a workload cannot be compiled for some card."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("filters", nargs="*")
    parser.add_argument("--set", default="main", choices=workloads.SETS)
    parser.add_argument("--cards", default=",".join(card.name for card in CARDS))
    options = parser.parse_args(arguments)
    try:
        cards = [target_named(name).name for name in options.cards.split(",")]
        chosen = workloads.select(options.filters, options.set)
    except ValueError as error:
        parser.error(str(error))
    failed = False
    for workload in chosen:
        notes = [f"{card}: {verdict}" for card, verdict in _verdicts(workload, cards).items()]
        print(f"{workload.name}: {'; '.join(notes) or 'compiles'}", flush=True)
        failed |= any("FAILS" in note for note in notes)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
