"""`FusionDefinition`: records a program and runs it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy
import torch

from fusionfe import torch_private
from fusionfe.explain import Benchmark, Report, benchmark, definition_html
from fusionfe.explain.timing import REPEATS
from fusionfe.fusion import Device, Fusion, FusionExecutorCache, as_device, check_options
from fusionfe.records.arguments import check_sizes, constant, dsl_call, flag, integer, integers, sequence
from fusionfe.records.dtypes import DataType, Number, convert_number, to_data_type
from fusionfe.records.handles import Scalar, Tensor
from fusionfe.records.inputs import flatten_inputs
from fusionfe.records.layout import check_stride_order, compute_tensor_descriptor, memory_order
from fusionfe.records.ops import Operators
from fusionfe.records.printing import format_program
from fusionfe.records.program import SCALAR_TYPES, Const, Dim, Program, RecordError, Type
from fusionfe.records.recorder import Recorder
from fusionfe.records.repro import repro_script
from fusionfe.validation import check_outputs, evaluate_apart

_BOOLS = (bool, numpy.bool_)


class FusionDefinition:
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
        self._start(Fusion(Recorder(self._handles)))

    def _start(self, fusion: Fusion) -> None:
        self._fusion = fusion  # nvFuser's users delete this after they have assigned `fec`.
        self._recorder = fusion.recorder
        self.ops = self._operators(fusion.recorder)

    def __enter__(self) -> Self:
        if self._recorder.finished:
            self._start(Fusion(Recorder(self._handles)))
            vars(self).pop("fec", None)
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.finished = True

    @property
    def program(self) -> Program:
        """What has been recorded so far."""
        return Program(self._recorder.records)

    @property
    def fusion(self) -> Fusion:
        return self.fec.fusion() if hasattr(self, "fec") else self._fusion

    def __repr__(self) -> str:
        return format_program(self.program)

    def _repr_html_(self) -> str:
        return definition_html(self.program)

    # Inputs and outputs

    @dsl_call
    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """Declares the next input, in one of two forms.

        define_tensor(shape, contiguity=False, dtype=DataType.Float, is_cpu=False, stride_order=[])
            A size of -1 is known only at run time, and a size of 1 broadcasts. `stride_order[i]` is the
            rank of dim i in memory, with 0 innermost. `contiguity` is one bool, or a flag for each dim in
            memory order, where None marks an expanded dim.

        define_tensor(sizes, strides, dtype=DataType.Float, static_sizes=False, is_cpu=False)
            Takes the layout from an example. Sizes other than 1 may change unless `static_sizes`.
        """
        second: Sequence[Any] = ()
        if len(args) > 1 and not isinstance(args[1], _BOOLS):
            second = sequence(args[1], "contiguity")
            args = (args[0], second, *args[2:])
        has_strides = bool(second) and all(x is not None and not isinstance(x, _BOOLS) for x in second)
        if has_strides or "strides" in kwargs or "static_sizes" in kwargs:
            return self._tensor_like(*args, **kwargs)
        return self._tensor(*args, **kwargs)

    @dsl_call
    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        """Declares the next input, with the dtype and layout of `tensor`."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"expected a torch.Tensor, got {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout is not torch.strided:
            raise RuntimeError(f"{'nested' if tensor.is_nested else tensor.layout} tensors are not supported")
        sizes, static_sizes = tensor.shape, static_sizes is not False and flag(static_sizes, "static_sizes")
        args, declared = _declare_like(
            sizes, tensor.stride(), static_sizes, tensor.dtype, not sizes and tensor.is_cpu
        )
        return self._recorder.record("define_tensor", args, declared)

    def _tensor(
        self,
        shape: Sequence[int],
        contiguity: Sequence[bool | None] | bool = False,
        dtype: DataType | torch.dtype = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] | None = (),
    ) -> Tensor:
        if isinstance(contiguity, _BOOLS):
            contiguity = bool(contiguity)
        else:
            contiguity = tuple(
                [x if x is None else flag(x, "contiguity") for x in sequence(contiguity, "contiguity")]
            )
        order = () if stride_order is None else integers(stride_order, "stride_order")
        args, type = _declare(
            integers(shape, "shape"), contiguity, to_data_type(dtype), flag(is_cpu, "is_cpu"), order
        )
        return self._recorder.record("define_tensor", args, type)

    def _tensor_like(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType | torch.dtype = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> Tensor:
        example = integers(sizes, "sizes"), integers(strides, "strides"), flag(static_sizes, "static_sizes")
        args, type = _declare_like(*example, to_data_type(dtype), flag(is_cpu, "is_cpu"))
        return self._recorder.record("define_tensor", args, type)

    @dsl_call
    def define_scalar(
        self,
        value: Number | DataType | torch.dtype | None = None,
        dtype: DataType | torch.dtype | None = None,
    ) -> Scalar:
        """Given a number, a constant. Given only a dtype (by default Double), the next input."""
        if isinstance(value, (DataType, torch.dtype)) and dtype is None:
            value, dtype = None, value
        if value is None:
            dtype = to_data_type(DataType.Double if dtype is None else dtype)
            return self._recorder.record("define_scalar", (dtype,), SCALAR_TYPES[dtype])
        if dtype is None or dtype is DataType.Null:
            number = constant(value)
        else:
            type = SCALAR_TYPES[to_data_type(dtype)]
            number = Const(
                convert_number(value if isinstance(value, int) else constant(value).value, type.dtype), type
            )
        return self._recorder.handle(number)

    @dsl_call
    def define_vector(self, size: int) -> list[Scalar]:
        """Declares `size` Int inputs, which `execute` takes as one list."""
        if integer(size, "size") < 0:
            raise RuntimeError(f"the size of a vector must not be negative, got {size}")
        return [self.define_scalar(DataType.Int) for _ in range(size)]

    @dsl_call
    def add_output(self, output: Tensor, alias_input: Tensor | None = None) -> None:
        """Makes `execute` return `output`, or else write it into `alias_input` after all else is read."""
        self._recorder.output(output, alias_input)

    # Running

    def execute(
        self,
        inputs: Iterable[Any],
        backend: str | None = None,
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] | None = (),
        _disable_options: Sequence[str] | None = (),
    ) -> list[torch.Tensor]:
        """Runs the program on tensors and numbers, in the order declared, and returns its outputs.

        `backend` is "cuda", "emulator", "reference" or "nvfuser". `device` is needed only if no input tells
        it. `save_repro_inputs` prepares for `last_repro_script`. nvFuser's options change nothing.
        """
        if save_repro_inputs or _enable_options or _disable_options:
            inputs = flatten_inputs(inputs)
            self._take_options(inputs, save_repro_inputs, _enable_options, _disable_options)
        fec = getattr(self, "fec", None) or self._make_fec()
        latest = fec.executor.latest
        if latest is not None and latest.fits(inputs, backend, None if device is None else as_device(device)):
            return latest.run(inputs, False)
        try:
            return fec.execute(inputs, backend, device=device)
        except RecordError as error:  # `fec` may have been assigned, and belong to an equal definition.
            raise Fusion(self._recorder).blame(error) from None

    def explain(self, inputs: Iterable[Any], target: str | None = None) -> Report:
        """What `execute` would do with these CUDA, CPU or meta tensors. Nothing is run.

        `target` is "h100", "a100" or "b200". By default it is the inputs' GPU, or else an H100.
        """
        self._check_defined()
        return FusionExecutorCache(Fusion(self._recorder)).explain(inputs, target)

    def benchmark(
        self, inputs: Iterable[Any], eager: Callable[..., object] | None = None, repeats: int = REPEATS
    ) -> Benchmark:
        """Times each kernel on copies of CUDA inputs. For other tensors it gives only the floors of an H100.

        The speed-up is over `eager(*inputs)`, or by default over the recorded ops, each run by ATen.
        """
        self._check_defined()
        return benchmark(self.program, flatten_inputs(inputs), eager, repeats)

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


@functools.lru_cache(maxsize=1024)
def _declare(
    shape: tuple[int, ...],
    contiguity: tuple[bool | None, ...] | bool,
    dtype: DataType,
    is_cpu: bool,
    stride_order: tuple[int, ...],
) -> tuple[tuple[Any, ...], Type]:
    """The args and the type of a define_tensor record."""
    check_sizes(shape)
    if is_cpu and shape:
        raise RuntimeError(f"only a 0-d tensor can be declared with is_cpu=True, got {len(shape)} dims")
    flags = (contiguity,) * len(shape) if isinstance(contiguity, bool) else contiguity
    if len(flags) != len(shape):
        raise RuntimeError(f"Length of contiguity argument must be {len(shape)}, got {list(flags)}")
    stride_order = check_stride_order(stride_order, len(shape))
    by_dim = {dim: None if shape[dim] == 1 else x for dim, x in zip(memory_order(stride_order), flags)}
    dims = [Dim.made(size, expanded=True) if by_dim[i] is None else Dim(size) for i, size in enumerate(shape)]
    return (shape, tuple(by_dim.values()), dtype, is_cpu, stride_order), SCALAR_TYPES[dtype].with_dims(dims)


@functools.lru_cache(maxsize=1024)
def _declare_like(
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    static_sizes: bool,
    dtype: DataType | torch.dtype,
    is_cpu: bool,
) -> tuple[tuple[Any, ...], Type]:
    check_sizes(sizes, least=0)
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = tuple(size if static_sizes or size == 1 else -1 for size in sizes)
    return _declare(shape, tuple(contiguity), to_data_type(dtype), is_cpu, tuple(stride_order))
