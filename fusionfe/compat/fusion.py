"""nvFuser's two objects behind a definition: `fd.fusion` and `fd.fec`."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusionfe.definition import Device, executor_of, run_checked
from fusionfe.executor.runtime.sources import headers_of
from fusionfe.explain import Report, explain, explain_outlines
from fusionfe.options import Options
from fusionfe.records.arguments import dsl_call
from fusionfe.records.dtypes import convert_number
from fusionfe.records.handles import Tensor, Val
from fusionfe.records.inputs import Outline, flatten_inputs, outlines
from fusionfe.records.layout import expanded_strides, memory_order
from fusionfe.records.printing import format_program
from fusionfe.records.program import Program, Record
from fusionfe.records.recorder import Recorder

# They steer parts of nvFuser that fusionfe does not have, so they are checked and change nothing.
_OPTIONS = {
    "enable": """cutlass_scheduler fast_math fuse_matmul fuse_multiple_matmuls host_ir_jit host_ir_lowering
        id_model id_model_extra_validation insert_resharding_after io_to_lower_precision kernel_db
        kernel_debug kernel_lineinfo kernel_profile memory_promotion multicast_protocol p2p_protocol
        parallel_serde reuse_zeroed_memory static_fusion_count tma_inner_persistent tma_pointwise
        tma_reduction wait_debugger warn_register_spill ws_normalization""",
    "disable": """compile_to_sass contig_indexing expr_simplify fallback fma greedy_scheduler
        grouped_grid_welford_outer_opt index_hoist infer_contiguity kernel_reuse magic_zero matmul_expr_eval
        multidevice nvrtc_caching nvtx parallel_compile predicate_elimination python_inline_definitions
        resize_scheduler reuse_mismatched_type_registers var_name_remapping welford_vectorization""",
}
_EXAMPLE_SIZE = 1024


class Fusion:
    """What a definition has recorded. Fusions are equal if the same calls were made."""

    __slots__ = ("recorder",)

    def __init__(self, recorder: Recorder | None = None) -> None:
        self.recorder = recorder or Recorder()

    @property
    def program(self) -> Program:
        return self.recorder.program()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fusion) and self.recorder.records == other.recorder.records

    def inputs(self) -> list[Val]:
        return [self.recorder.handle(record.results[0]) for record in self.program.inputs]

    def outputs(self) -> list[Val]:
        """Those that `execute` returns, and those that it writes into inputs."""
        return [self.recorder.handle(r.args[0]) for r in self.recorder.records if r.op == "add_output"]

    def vals(self) -> set[Val]:
        return {self.recorder.handle(ref) for record in self.recorder.records for ref in record.results}

    def add_input(self, input: Val) -> None:
        """Only checks: a value is an input from the moment it is declared."""
        if not any(Val.__eq__(known, input) for known in self.inputs()):
            raise RuntimeError("only a result of define_tensor or define_scalar(dtype) can be an input")

    @dsl_call
    def add_output(self, output: Tensor, alias_input: Tensor | None = None) -> None:
        self.recorder.output(output, alias_input)

    def print_math(self, from_outputs_only: bool = True) -> str:
        """All the records, as Python."""
        return format_program(self.program)

    def print_kernel(self) -> str:
        """The CUDA source for dense inputs in which each run-time size is 1024 and each scalar is 1."""
        program = self.program
        return kernel_source(explain_outlines(program, [_example(record) for record in program.inputs]))


class FusionExecutorCache:
    """Runs a fusion, and shows the code that it runs."""

    __slots__ = ("_fusion", "executor")

    def __init__(self, fusion: Fusion, options: Options | None = None) -> None:
        self._fusion = fusion
        self.executor = executor_of(fusion.program, options)

    def fusion(self) -> Fusion:
        return self._fusion

    def execute(
        self,
        inputs: Iterable[Any],
        backend: str | None = None,
        *,
        device: Device = None,
        _enable_options: Sequence[str] | None = (),
        _disable_options: Sequence[str] | None = (),
    ) -> list[torch.Tensor]:
        """As `FusionDefinition.execute`."""
        if _enable_options or _disable_options:
            check_options(_enable_options, _disable_options)
        return run_checked(self.executor, self._fusion.program, inputs, backend, device)

    def explain(self, inputs: Iterable[Any], target: str | None = None) -> Report:
        """As `FusionDefinition.explain`."""
        return explain(self._fusion.program, flatten_inputs(inputs), target, self.executor.options)

    def explain_latest(self) -> Report:
        """The report for the inputs that this fusion, or an equal one, last ran on."""
        if self.executor.latest is None:
            raise RuntimeError("this fusion has not been executed yet")
        return explain_outlines(self._fusion.program, self.executor.latest.inputs, self.executor.options)

    def is_compiled(self, inputs: Iterable[Any], device: Device = 0) -> bool:
        """Whether a launcher is ready for tensors with these sizes, strides, dtypes and devices."""
        wanted = _tensors(outlines(flatten_inputs(inputs)))
        return any(_tensors(known) == wanted for known in self.executor.known_inputs())

    def get_cuda_kernel(self, inputs: Iterable[Any], intrinsic_code: bool = False, device: Device = 0) -> str:
        """The source of every kernel for these inputs. `intrinsic_code` adds the headers' text."""
        return kernel_source(self.explain(inputs), intrinsic_code)

    def get_scheduled_ir(
        self, inputs: Iterable[Any], tensor_transforms: bool = False, device: Device = 0
    ) -> str:
        """The segments and their schedules."""
        return str(self.explain(inputs))

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        return str(self.explain_latest())


def check_options(enable: Sequence[str] | None, disable: Sequence[str] | None) -> None:
    for kind, names in (("enable", enable), ("disable", disable)):
        for name in names or ():
            if name not in _known_options(kind):
                raise RuntimeError(f"Unrecognized {kind}_option: {name}")


@functools.cache
def _known_options(kind: str) -> frozenset[str]:
    return frozenset(_OPTIONS[kind].split())


def kernel_source(report: Report, with_headers: bool = False) -> str:
    source = "\n".join(kernel.source for kernel in report.kernels)
    unused = headers_of(source) if with_headers else {}
    while unused:  # Each header goes where it is first included.
        source = re.sub(r'#include "([\w.]+)"\n', lambda found: unused.pop(found[1], ""), source, count=1)
    return re.sub(r'#pragma once\n|#include ".*"\n', "", source) if with_headers else source


def _tensors(inputs: Sequence[Any]) -> list[Outline]:
    return [x for x in inputs if isinstance(x, Outline)]


def _example(record: Record) -> Any:
    type = record.types[0]
    if not type.is_tensor:
        return convert_number(1, type.dtype)
    shape = tuple(_EXAMPLE_SIZE if size == -1 else size for size in type.sizes)
    strides = expanded_strides(shape, memory_order(record.args[4]), [dim.expanded for dim in type.dims])
    return Outline(shape, strides, type.dtype, torch.device("meta"), 0)
