"""`FusionDefinition`: records a program and runs it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch.compiler import is_dynamo_compiling

from fusionfe import torch_private
from fusionfe.explain import Benchmark, Report, benchmark, definition_html
from fusionfe.explain.timing import REPEATS
from fusionfe.fusion import Device, Fusion, FusionExecutorCache, as_device, check_options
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


class FusionDefinition(Boundary):
    """A program of tensor operations, recorded once in a `with` block and then run on any fitting inputs.

    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(fd.ops.sum(fd.ops.exp(x), [1]))
    (y,) = fd.execute([torch.randn(8, 1024)])
    """

    fec: FusionExecutorCache
    """Exists from the first `execute` on."""

    # What fusionfe.compat varies.
    _module = "fusionfe"
    _handles = (Scalar, Tensor)
    _operators = Operators

    def __init__(self) -> None:
        if is_dynamo_compiling():
            import fusionfe.custom_op.dynamo  # noqa: F401 (It has the recording run outside the graph.)
        self._start(Fusion(Recorder(self._handles)))

    def _start(self, fusion: Fusion) -> None:
        self._fusion = fusion  # nvFuser's users delete this after they have assigned `fec`.
        self._recorder = fusion.recorder
        self.ops = self._operators(fusion.recorder)
        # Dynamo guards on this string, so equal definitions share a compiled graph. It cannot be made lazily.
        self._stored = stored.text_of(fusion.program) if fusion.recorder.finished else ""

    def __enter__(self) -> Self:
        if self._recorder.finished:
            self._start(Fusion(Recorder(self._handles)))
            vars(self).pop("fec", None)
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.finished = True
        self._stored = stored.text_of(self.program)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the program in the stored format, and nothing that was compiled or run."""
        made = ("_fusion", "_stored", "fake_inputs", "fec", "ops")
        return {name: value for name, value in vars(self).items() if name not in made}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(Fusion(self._recorder))

    @property
    def program(self) -> Program:
        """What has been recorded so far."""
        return self._recorder.program()

    @property
    def fusion(self) -> Fusion:
        return self.fec.fusion() if hasattr(self, "fec") else self._fusion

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
        fec = getattr(self, "fec", None) or self._make_fec()
        if options is not None:
            fec = fec.with_options(options)
        latest = fec.executor.latest
        if latest is not None and latest.fits(inputs, backend, None if device is None else as_device(device)):
            return latest.run(inputs, False)
        try:
            return fec.execute(inputs, backend, device=device)
        except RecordError as error:  # `fec` may have been assigned, and belong to an equal definition.
            raise Fusion(self._recorder).blame(error) from None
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

        `target` is "h100", "a100" or "b200". By default it is the inputs' GPU, or else an H100.
        """
        self._check_defined()
        return FusionExecutorCache(Fusion(self._recorder), options).explain(inputs, target)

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
        check_options(_enable_options, _disable_options)
        if save_repro_inputs:
            self.fake_inputs = torch_private.as_fakes(inputs)

    def _make_fec(self) -> FusionExecutorCache:
        self._check_defined()
        fec = FusionExecutorCache(self._fusion)
        if self._recorder.finished:
            self.fec = fec
        return fec
