"""`FusionDefinition`: records a program and runs it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy
import torch
from torch.compiler import is_dynamo_compiling

from fusionfe import torch_private
from fusionfe.executor.dispatch import Executor, executor_for
from fusionfe.executor.runtime.timing import REPEATS
from fusionfe.explain import Benchmark, Report, benchmark, definition_html, explain
from fusionfe.options import Options, as_pairs, compiler_options
from fusionfe.records import stored
from fusionfe.records.handles import Scalar, Tensor
from fusionfe.records.inputs import NeedsDispatcher, flatten_inputs
from fusionfe.records.ops import Operators
from fusionfe.records.ops.boundary import Boundary
from fusionfe.records.printing import format_program
from fusionfe.records.program import Program, RecordError
from fusionfe.records.recorder import Recorder
from fusionfe.records.repro import repro_script
from fusionfe.reference.validation import check_outputs, evaluate_apart
from fusionfe.torch_private import count_dispatch_modes

if TYPE_CHECKING:
    from fusionfe.compat.fusion import Fusion, FusionExecutorCache

Device = int | str | torch.device | None


class FusionDefinition(Boundary):
    """A program of tensor operations, recorded once in a `with` block and then run on any fitting inputs.

    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(fd.ops.sum(fd.ops.exp(x), [1]))
    (y,) = fd.execute([torch.randn(8, 1024)])
    """

    # What fusionfe.compat varies.
    _module = "fusionfe"
    _handles = (Scalar, Tensor)
    _operators = Operators

    def __init__(self) -> None:
        if is_dynamo_compiling():
            import fusionfe.custom_op.dynamo  # noqa: F401 (It has the recording run outside the graph.)
        self._start(Recorder(self._handles))

    def _start(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._executors: dict[Options | None, Executor] = {}
        self._fec: FusionExecutorCache | None = None
        self.ops = self._operators(recorder)
        # Dynamo guards on this string, so equal definitions share a compiled graph. It cannot be made lazily.
        self._stored = stored.text_of(recorder.program()) if recorder.finished else ""

    def __enter__(self) -> Self:
        if self._recorder.finished:
            self._start(Recorder(self._handles))
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.finished = True
        self._stored = stored.text_of(self.program)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the program in the stored format, and nothing that was compiled or run."""
        made = ("_executors", "_fec", "_fusion", "_stored", "fake_inputs", "ops")
        return {name: value for name, value in vars(self).items() if name not in made}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(self._recorder)

    @property
    def program(self) -> Program:
        """What has been recorded so far."""
        return self._recorder.program()

    def __repr__(self) -> str:
        return format_program(self.program)

    def _repr_html_(self) -> str:
        return definition_html(self.program)

    # Running

    def execute(
        self,
        inputs: Iterable[Any],
        backend: str | None = None,
        *,
        device: Device = None,
        options: Options | None = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] | None = (),
        _disable_options: Sequence[str] | None = (),
    ) -> list[torch.Tensor]:
        """Runs the program on tensors and numbers, in the order declared, and returns its outputs.

        `backend` is "cuda", "emulator", "reference" or "nvfuser". `device` is needed only if no input tells
        it. `save_repro_inputs` prepares for `last_repro_script`. nvFuser's own options change nothing.
        """
        if is_dynamo_compiling() or (count_dispatch_modes() and torch_private.is_tracing()):
            return self._call_op(inputs, backend, device, options)
        if save_repro_inputs or _enable_options or _disable_options:
            inputs = flatten_inputs(inputs)
            self._take_options(inputs, save_repro_inputs, _enable_options, _disable_options)
        executor = (options is None and self._executors.get(None)) or self._executor(options)
        latest = executor.latest
        if latest is not None and latest.fits(inputs, backend, None if device is None else as_device(device)):
            return latest.run(inputs, False)
        try:
            return run_checked(executor, self.program, inputs, backend, device)
        except NeedsDispatcher as signal:
            inputs = signal.inputs
        return self._call_op(inputs, backend, device, options)

    def _call_op(
        self, inputs: Iterable[Any], backend: str | None, device: Device, options: Options | None
    ) -> list[torch.Tensor]:
        if is_dynamo_compiling():
            from fusionfe.custom_op.dynamo import call_definition
        else:
            from fusionfe.custom_op.calls import call_definition

            self._check_defined()
            inputs = flatten_inputs(inputs)
        return call_definition(self._stored, list(inputs), False, backend, device, as_pairs(options))

    def explain(
        self, inputs: Iterable[Any], target: str | None = None, *, options: Options | None = None
    ) -> Report:
        """What `execute` would do with these CUDA, CPU or meta tensors. Nothing is run.

        `target` is "t4", "a100", "l4", "l40s", "rtx4090", "h100", "h200", "b200" or "rtx5090". By default it
        is the inputs' GPU, or else an H100.
        """
        self._check_defined()
        return explain(
            self.program, flatten_inputs(inputs), target, executor_of(self.program, options).options
        )

    def benchmark(
        self,
        inputs: Iterable[Any],
        eager: Callable[..., object] | None = None,
        repeats: int = REPEATS,
        *,
        options: Options | None = None,
    ) -> Benchmark:
        """Times each kernel on copies of CUDA inputs. For other tensors it gives only the floors of an H100.

        The speed-up is over `eager(*inputs)`, or by default over the recorded ops, each run by ATen.
        """
        self._check_defined()
        return benchmark(self.program, flatten_inputs(inputs), eager, repeats, compiler_options(options))

    def validate(
        self,
        inputs: Iterable[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """`execute`, and an `AssertionError` unless the outputs match the references.

        By default those come from the reference evaluator. The tolerance grows with the length of sums and
        the narrowness of dtypes on the way to an output. Integers must be equal.
        """
        self._check_defined()
        args, program = flatten_inputs(inputs), self.program
        if reference_outputs is None:
            reference_outputs = evaluate_apart(program, args, None if device is None else as_device(device))
        outputs = self.execute(args, device=device, **kwargs)
        check_outputs(program, args, outputs, reference_outputs)
        return outputs

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that records this definition, and runs it on random tensors laid out like `inputs`."""
        return repro_script(repr(self), self._module, inputs)

    def last_repro_script(self) -> str:
        """The script for the inputs of the last `execute(..., save_repro_inputs=True)`."""
        if getattr(self, "fake_inputs", None) is None:
            raise AssertionError(
                "fd.last_repro_script() cannot provide a repro without an earlier "
                "fd.execute(inputs, save_repro_inputs=True)"
            )
        return self.repro_script_for(self.fake_inputs)

    def _check_defined(self) -> None:
        if not self._recorder.records and not self._recorder.finished:
            raise NotImplementedError("Fusion does not exist! Record it in `with FusionDefinition() as fd:`")

    def _take_options(
        self,
        inputs: Sequence[Any],
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] | None = (),
        _disable_options: Sequence[str] | None = (),
    ) -> None:
        from fusionfe.compat.fusion import check_options

        check_options(_enable_options, _disable_options)
        if save_repro_inputs:
            self.fake_inputs = torch_private.as_fakes(inputs)

    def _executor(self, options: Options | None) -> Executor:
        key = options if options is None or isinstance(options, Options) else compiler_options(options)
        executor = self._executors.get(key)
        if executor is None:
            self._check_defined()
            executor = executor_of(self._fec.executor.program if self._fec else self.program, key)
            if self._recorder.finished:
                self._executors[key] = executor
        return executor

    # nvFuser's objects, which are made when they are asked for

    @property
    def fusion(self) -> "Fusion":
        from fusionfe.compat.fusion import Fusion

        return self._fec.fusion() if self._fec else Fusion(self._recorder)

    @property
    def fec(self) -> "FusionExecutorCache":
        """Exists from the first `execute` on. One that is assigned runs in place of this definition."""
        from fusionfe.compat.fusion import FusionExecutorCache

        if self._fec is None:
            if not self._executors:
                raise AttributeError("a definition has no fec before its first execute")
            self._fec = FusionExecutorCache(self.fusion)
        return self._fec

    @fec.setter
    def fec(self, fec: "FusionExecutorCache") -> None:
        self._fec, self._executors = fec, {None: fec.executor}

    @fec.deleter
    def fec(self) -> None:
        self._fec, self._executors = None, {}


def executor_of(program: Program, options: Options | None) -> Executor:
    if not any(record.op in ("add_output", "copy_to") for record in reversed(program.records)):
        raise NotImplementedError("Fusion is empty! It has no outputs and updates nothing")
    return executor_for(program, compiler_options(options))


def run_checked(
    executor: Executor, program: Program, inputs: Iterable[Any], backend: str | None, device: Device
) -> list[torch.Tensor]:
    """For arguments as users give them. Errors name the lines of `program`."""
    args = flatten_inputs(inputs)
    if device is not None:
        device = as_device(device)
        if device.type == "cpu" and not all(x.is_cpu for x in args if isinstance(x, torch.Tensor)):
            raise AssertionError("device must be a CUDA device, unless all the tensors are on the CPU")
    try:
        return executor.run(args, backend, device)
    except RecordError as error:
        raise blamed(program, error) from None


def blamed(program: Program, error: RecordError) -> RecordError:
    """Equal programs share an executor, so its errors may name a line of another definition."""
    return program.error(program.records[error.position], error.reason)


@functools.lru_cache(maxsize=64)
def as_device(device: int | str | torch.device) -> torch.device:
    device = (
        torch.device("cuda", int(device))
        if isinstance(device, (int, numpy.integer))
        else torch.device(device)
    )
    if device.type not in ("cuda", "cpu"):
        raise AssertionError(f"device must be a CUDA device, or the CPU for CPU tensors, got {device}")
    return device
