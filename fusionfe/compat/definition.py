"""What the definitions of all generations add to fusionfe's own: nvFuser's refusals, dumps and profiles."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusionfe import definition
from fusionfe.compat import dumps, profiling
from fusionfe.compat.fusion import Fusion
from fusionfe.compat.modules import SCHEDULING, missing, refusal
from fusionfe.definition import Device, as_device, blamed
from fusionfe.executor.keys import BACKEND_VARIABLE
from fusionfe.options import Options, compiler_options
from fusionfe.records import ops
from fusionfe.records.dtypes import DataType, Number
from fusionfe.records.handles import Scalar, Tensor
from fusionfe.records.inputs import Outline, flatten_inputs, outlines
from fusionfe.records.program import RecordError, refs_in
from fusionfe.records.recorder import Recorder


def _is_on_gpu() -> bool:
    """nvFuser's rules against CPU tensors hold only where it could run itself."""
    return torch.cuda.is_available() and os.environ.get(BACKEND_VARIABLE) not in ("emulator", "reference")


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """A flag for each dim of a tensor that is taken as row-major, with None for size 1 or stride 0."""
    if len(sizes) != len(strides):
        raise RuntimeError(f"got {len(sizes)} sizes but {len(strides)} strides")
    flags: list[bool | None] = []
    dense = 1
    for size, stride in zip(reversed(sizes), reversed(strides)):
        flags.append(None if size == 1 or stride == 0 else stride == dense)
        dense = dense if flags[-1] is None else size * stride
    return flags[::-1]


def _stride_order_of(x: Tensor) -> list[int]:
    """As nvFuser infers it: declared orders carry through the ops that keep a tensor's dims."""
    dims = list(range(x.ndim))  # For each dim of the tensor asked about, that of x.
    while True:
        record = x.recorder.producer(x)
        if record.op in ("define_tensor", "stride_order"):
            return [record.args[-1][dim] for dim in dims]
        operands = [x.recorder.handle(ref) for ref in refs_in(record.args)]
        alike = [y for y in operands if isinstance(y, Tensor) and y.ndim == x.ndim]
        if record.op == "reshape" or not alike:
            return [x.ndim - 1 - dim for dim in dims]
        if record.op == "permute":
            dims = [record.args[1][dim] for dim in dims]
        x = min(alike, key=lambda y: sum(dim.repeats for dim in y.type.dims))


class Operators(ops.Operators):
    _attention_has_bias = True

    def sdpfa_fwd(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Before 0.2.35 there was no bias or mask, and Thunder 0.2.6 calls all versions so."""
        given = [x for x in args[:2] if x is not None]
        has_bias = isinstance(given[0], Tensor) if given else self._attention_has_bias or len(args) > 3
        if args and not has_bias:
            args = (None, None, *args)
        output, *others = super().sdpfa_fwd(query, key, value, *args, **kwargs)
        if any(x is not None for x in self._recorder.producer(output).args[3:5]):  # a bias or a mask
            order = _stride_order_of(query)
            if order != sorted(order, reverse=True):
                output = self.stride_order(output, order)
        return output, *others

    def stride_order(self, arg: Tensor, stride_order: Sequence[int]) -> Tensor:
        """Adds nothing to the same call by `sdpfa_fwd`, so that a printed definition records itself again."""
        recorder = self._recorder
        is_ours = isinstance(arg, Tensor) and arg.recorder is recorder
        if (
            is_ours
            and recorder.producer(arg).op == "stride_order"
            and isinstance(stride_order, (list, tuple))
        ):
            is_attention = recorder.producer(recorder.first_operand(arg)).op == "sdpfa_fwd"
            if is_attention and tuple(stride_order) == recorder.producer(arg).args[1]:
                return arg
        return super().stride_order(arg, stride_order)


class Definition(definition.FusionDefinition):
    _operators = Operators

    sched = missing("fd.sched", SCHEDULING)
    manual_execute = refusal("manual_execute", SCHEDULING)
    manual_validate = refusal("manual_validate", SCHEDULING)

    def __init__(self) -> None:
        super().__init__()
        self._dumps, self._profiling = dumps.requested(), dumps.requested("NVFUSER_PROF")
        self._dumped: set[tuple[Outline, ...]] = set()
        self._has_device_input = False

    def _start(self, recorder: Recorder) -> None:
        super()._start(recorder)
        self._fusion = Fusion(recorder)  # nvFuser's users delete this after they have assigned `fec`.

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._has_device_input = any(
            r.op == "define_tensor" and not r.args[3] for r in self._recorder.records
        )

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.ndim and _is_on_gpu():
            raise ValueError(
                f"Found unsupported device {tensor.device} for a tensor with dims. Move it to a GPU, or set "
                f"{BACKEND_VARIABLE}=reference to run on the CPU"
            )
        return super().from_pytorch(tensor, static_sizes)

    def define_constant(self, value: Number, dtype: DataType | None = None) -> Scalar:
        return self.define_scalar(value, dtype)

    def execute(
        self, inputs: Iterable[Any], backend: str | None = None, *, device: Device = None, **options: Any
    ) -> list[torch.Tensor]:
        if device is None:
            if not self._has_device_input and self._recorder.finished and not backend and _is_on_gpu():
                device = "cuda"
        elif torch.compiler.is_dynamo_compiling():
            pass  # The op checks the device.
        elif type(device) is not int and as_device(device).type != "cuda" and _is_on_gpu():
            raise AssertionError(f"device must be a CUDA device, got {device}")
        if self._dumps:
            inputs = flatten_inputs(inputs)
            self._dump(inputs)
        if self._profiling or profiling.state.profilers:
            return self._execute_profiled(flatten_inputs(inputs), backend, device, **options)
        return super().execute(inputs, backend, device=device, **options)

    def _show(self, text: str) -> None:
        print(text, flush=True)

    def _dump(self, inputs: Sequence[Any]) -> None:
        """Once for each layout of the inputs, which is when nvFuser would compile."""
        layouts = tuple(x for x in outlines(inputs) if isinstance(x, Outline))
        if layouts not in self._dumped:
            for text in dumps.dump(self._dumps, repr(self), self.explain(inputs)):
                self._show(text)
            self._dumped.add(layouts)

    def _execute_profiled(
        self,
        inputs: Sequence[Any],
        backend: str | None,
        device: Device,
        options: Options | None = None,
        **theirs: Any,
    ) -> list[torch.Tensor]:
        self._take_options(inputs, **theirs)
        program = self._executor(None).program
        try:
            outputs, profile = profiling.run_profiled(
                program,
                inputs,
                backend,
                None if device is None else as_device(device),
                compiler_options(options),
            )
        except RecordError as error:
            raise blamed(self.program, error) from None
        profile.fusion_id, profile.verbose = self._fusion_id(), "print.verbose" in self._profiling
        if any(entry.startswith("print") for entry in self._profiling):
            self._show(str(profile))
        return outputs

    def _fusion_id(self) -> int:
        return 0
