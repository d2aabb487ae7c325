"""Plans and compiles the benchmarks' kernels for each card that `explain` knows. It needs no GPU.

python -m benchmarks.cards [filter ...] [--set third] [--cards t4,l4]
"""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from fusionfe import FusionDefinition
from fusionfe.executor.kernels import TOLERATED_SPILL
from fusionfe.executor.runtime import compile_cubin, target_named
from fusionfe.executor.runtime.module_cache import build_all
from fusionfe.executor.runtime.targets import CARDS
from fusionfe.fx.host import Fused
from fusionfe.records.inputs import Outline

from . import implementations, workloads


class _Traced(Exception):
    """Ends a compiled function's first call before it does any work."""


def definitions_of(workload: workloads.Workload) -> list[tuple[FusionDefinition, list[Any]]]:
    """Each with meta inputs. A torch function is traced on CPU tensors whose memory is never touched."""
    if not isinstance(workload, workloads.TorchFunction):
        return [workload.fusion("meta")]
    inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in workload.inputs("meta")]
    with (
        mock.patch.object(Fused, "__init__", autospec=True, side_effect=Fused.__init__) as made,
        mock.patch.object(Fused, "__call__", side_effect=_Traced),
        contextlib.suppress(_Traced),
    ):
        implementations.prepare(implementations.OURS, workload, inputs)()
    calls = (call.args[0] for call in made.call_args_list)
    return [(call.definition, [_on_meta(x) for x in call.examples]) for call in calls]


def _on_meta(x: Any) -> Any:
    if not isinstance(x, Outline):
        return x
    return torch.empty(1 << 56, dtype=x.dtype, device="meta").as_strided(x.shape, x.strides, x.offset)


def _verdicts(workload: workloads.Workload, cards: Sequence[str]) -> dict[str, str]:
    calls, verdicts = definitions_of(workload), {}
    for card in cards:
        try:
            kernels = [kernel for fd, inputs in calls for kernel in fd.explain(inputs, card).kernels]
            cubins = build_all(lambda kernel: compile_cubin(kernel.source, kernel.arch), kernels)
        except Exception as error:
            verdicts[card] = f"FAILS ({error!r:.200})"
        else:
            if (spilled := max((cubin.spilled_bytes for cubin in cubins), default=0)) > TOLERATED_SPILL:
                verdicts[card] = f"first choice spills {spilled} bytes"
            elif not kernels:
                verdicts[card] = "no kernel"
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
